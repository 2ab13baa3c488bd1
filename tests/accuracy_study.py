"""How far the stepped model is from exact arithmetic: `python -m tests.accuracy_study [magic.csv.gz]`."""

import sys
from collections import Counter

import numpy as np
import polars as pl

from linucb import Bandit, Events, Snapshot, make_policy
from linucb.data.requests import FreshIds, Requests
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.model.learner import learner_of
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.policy.scorer import Scorer
from tests.reference import exact_means_and_widths

BLOCK, QUERIES, EVENTS = 512, 50, 10_000


def estimates(model, contexts):
    """The scorer's means and widths of every arm: (contexts, arms)."""
    scorer, count = Scorer(posterior_of(model), make_policy()), len(contexts)
    (rated,) = scorer.rate(Requests(FreshIds(count), contexts), [], np.full((count, 1), -1))
    return rated.means, rated.widths


def made_up():
    """Each case's contexts and rewards, by name."""
    random = np.random.default_rng(0)
    normal = random.normal(size=(EVENTS, 8))
    rewards = (random.random(EVENTS) < 1 / (1 + np.exp(-normal[:, 0]))).astype(float)
    seconds = 1.7e9 + 60.0 * np.arange(EVENTS)
    cases = {
        "standard normal columns": normal,
        "scales from 1e-3 to 1e6": normal * np.geomspace(1e-3, 1e6, 8),
        "epoch seconds and an intercept": np.column_stack([normal[:, :6], seconds, np.ones(EVENTS)]),
        "two columns of epoch seconds": np.column_stack([normal[:, :6], seconds, seconds + normal[:, 6]]),
    }
    return {name: (contexts, rewards) for name, contexts in cases.items()}


def magic(path):
    table = pl.read_csv(path, infer_schema_length=None)
    contexts = np.column_stack([table.drop("class").to_numpy(), np.ones(len(table))])
    return contexts, (table["class"] == table["class"][0]).to_numpy().astype(float)


def measure(contexts, rewards):
    """The learner's counts, and the largest error of a mean and relative error of a width.

    The errors are the worse of the job's, which learns in blocks, and a `Bandit`'s that chooses each time.
    """
    settings, queries = Settings(Encoder.of(context=contexts.shape[1])), contexts[:: len(contexts) // QUERIES]
    snapshot, counts = Snapshot.unseen("a", settings), Counter()
    for start in range(0, len(contexts), BLOCK):
        x, r = contexts[start : start + BLOCK], rewards[start : start + BLOCK]
        snapshot, more = learner_of(settings).step(snapshot, Events.of(["a"] * len(x), x, r))
        counts += more
    bandit = Bandit(contexts.shape[1])
    bandit.warm_up()
    for x, reward in zip(contexts, rewards, strict=True):
        bandit.learn(bandit.choose(x, ["a"]).arm, x, reward)
    served = bandit.choose_many(queries)
    scored_means, scored_widths = estimates(Model(settings, [snapshot]), queries)
    means, widths = exact_means_and_widths(contexts, rewards, queries)
    mean_error = np.abs(np.array([scored_means[:, 0], served.means]) - means).max()
    return counts, mean_error, np.abs(np.array([scored_widths[:, 0], served.widths]) / widths - 1).max()


if __name__ == "__main__":
    print("| data | stepped | summed | rebuilds | error of a mean | relative error of a width |")
    for name, case in (made_up() | ({"MAGIC": magic(sys.argv[1])} if sys.argv[1:] else {})).items():
        counts, *errors = measure(*case)
        cells = [f"{counts[kind]:,}" for kind in ("stepped", "summed", "rebuilds")]
        print("|", " | ".join([name, *cells, *(f"{error:.0e}" for error in errors)]), "|", flush=True)
