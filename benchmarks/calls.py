"""Times each way of calling `Bandit`, and prints {task: rates} as JSON. A folder names another version of it.

The plain choices, a ranking and the loop are first checked against the normal equations.
"""

import json
import sys
from functools import partial

import numpy as np

from benchmarks.work import (
    ARMS,
    BULK,
    DIMENSION,
    LEARNED_FIRST,
    MANY_ARMS,
    QUICK,
    SHARED,
    Ridge,
    Work,
    bulk_rates,
    make,
    single_rates,
)

sys.path[:0] = sys.argv[1:]

from linucb import Bandit  # noqa: E402

OWN = DIMENSION - SHARED
WORK = make(BULK)
START = Work(*(column[:LEARNED_FIRST] for column in WORK[:3]), WORK.thetas)
ROWS = [(x,) for x in START.contexts]
# A loop runs for long enough to include the emptying of its buffer into the ledgers.
LOOP_SECONDS = 0.2 if QUICK else 0.5


def trained(work=START, *, hybrid=False, **options):
    options["alpha"] = 1.0  # which every version takes alike
    if hybrid:
        bandit = Bandit(OWN, shared_dimension=SHARED, **options)
        bandit.learn_many(
            work.arms, work.contexts[:, :OWN], work.rewards, shared_contexts=work.contexts[:, OWN:]
        )
    else:
        bandit = Bandit(DIMENSION, **options)
        bandit.learn_many(work.arms, work.contexts, work.rewards)
    bandit.warm_up()
    return bandit


def loop(work=START, *, hybrid=False, **options):
    bandit = trained(work, hybrid=hybrid, **options)

    def plain(x):
        bandit.learn(bandit.choose(x).arm, x, 0.5)

    def shared(x, z):
        bandit.learn(bandit.choose(x, shared_context=z).arm, x, 0.5, shared_context=z)

    rows = [(x[:OWN], x[OWN:]) for x in START.contexts] if hybrid else ROWS
    rates = single_rates(shared if hybrid else plain, rows, LOOP_SECONDS)
    return [float(np.mean(rates))]


def check():
    bandit, ridge = trained(), Ridge().add(START)
    scores = ridge.scores(START.contexts)
    assert (bandit.choose_many(START.contexts).arms.astype(int) == scores.argmax(1)).all()
    for x, expected in zip(START.contexts[:100], scores, strict=False):
        assert [int(rating.arm) for rating in bandit.choose(x, top_k=3).ranking] == np.argsort(-expected)[
            :3
        ].tolist()
    for x in START.contexts[:100]:
        bandit.learn(arm := bandit.choose(x).arm, x, 0.5)
        assert int(arm) == ridge.scores(x[None]).argmax()
        ridge.add(Work(np.array([int(arm)]), x[None], np.array([0.5]), None))


def tasks():
    yield "learn_many", bulk_rates(lambda: Bandit(DIMENSION).learn_many(*WORK[:3]))
    bandit = trained()
    yield (
        "learn",
        single_rates(
            bandit.learn, list(zip(map(str, START.arms), START.contexts, START.rewards.tolist(), strict=True))
        ),
    )
    for task, many, options, given in (
        ("choose", "choose_many", {}, {}),
        ("epsilon", "many epsilon", {"epsilon": 0.05}, {}),
        ("top_k", "many top_k", {}, {"top_k": 3}),
        ("thompson", "many thompson", {"policy": "thompson"}, {}),
    ):
        bandit = trained(**options)
        yield task, single_rates(partial(bandit.choose, **given) if given else bandit.choose, ROWS)
        contexts = WORK.contexts[: 10_000 if task == "thompson" else None]
        bandit.choose_many(contexts[:5000], **given)
        yield many, bulk_rates(partial(bandit.choose_many, contexts, **given), len(contexts))
    bandit, names = trained(), [str(arm) for arm in range(ARMS)]
    pages = [(page,) for page in START.contexts.reshape(-1, ARMS, DIMENSION)]
    yield (
        "candidate_contexts",
        single_rates(lambda page: bandit.choose(None, names, candidate_contexts=page), pages),
    )
    bandit = trained(hybrid=True)
    yield "hybrid", single_rates(lambda x: bandit.choose(x[:OWN], shared_context=x[OWN:]), ROWS)
    yield "loop", loop()
    yield "hybrid loop", loop(hybrid=True)
    yield "half-life loop", loop(half_life="1h")
    many = make(BULK, arms=MANY_ARMS)
    yield "loop, many arms", loop(many)
    yield "hybrid loop, many arms", loop(many, hybrid=True)


if __name__ == "__main__":
    check()
    print(json.dumps(dict(tasks())))
