"""The compiled loops against the normal equations, and against themselves in the interpreter."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from pytest import approx

from linucb import Bandit, compiling
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.features.terms.cross import Cross
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.model.online import OnlineModel
from tests.reference import JointRidge, assert_close
from tests.support import ROOT, write_jsonl

ARMS = list("abcdefgh")
ITEMS = {arm: [place % 3 - 1.0, place / 4] for place, arm in enumerate(ARMS[:-1])}
MODELS = {
    "plain": Settings(Encoder.of(context=3), 0.5),
    "hybrid": Settings(Encoder.of(context=3, shared_context=2), 0.5),
    "items": Settings(
        Encoder.of(context=3, shared_context=2), 0.5, items=Items(Encoder.of(numeric=["p", "q"]), ITEMS)
    ),
    "ageing": Settings(Encoder.of(context=3), 0.5, half_life=50 * 10**6),
}
POLICIES = [
    {},
    {"alpha": 0},
    {"alpha": "auto", "epsilon": 0.4},
    {"alpha": "theory", "horizon": 100},
    {"policy": "epsilon-greedy"},
    {"policy": "thompson", "alpha": "auto", "epsilon": 0.1},
    {"policy": "ucb1"},
    {"policy": "random"},
    {"control": 0.5},
    {"control": 0.5, "control_policy": "first", "policy": "thompson"},
]


@contextmanager
def interpreted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "_WORTH_COMPILING", float("inf"))
        for module in ("policy.scorer", "model.posteriors.disjoint"):
            patch.setattr(f"linucb.{module}.kernel", compiling.Kernel)
        yield


def opened(folder, settings, **options):
    ModelStore(folder / "model.avro").save(Model(settings))
    bandit = Bandit.load(folder / "model.avro", **options)
    bandit.warm_up()
    return bandit


def request(random, settings):
    shared = {"shared_context": random.normal(size=2).tolist()} if settings.shared_count else {}
    return {"context": (random.normal(size=3) + 1).tolist(), **shared}


def assert_same(found, expected):
    assert (found.arm, found.group) == (expected.arm, expected.group)
    assert found[1:5] == approx(expected[1:5], abs=1e-9)
    for ours, theirs in ((found.ranking, expected.ranking), (found.slots, expected.slots)):
        assert [entry.arm for entry in ours or ()] == [entry.arm for entry in theirs or ()]
        assert np.array([entry[1:] for entry in ours or ()]) == approx(
            np.array([e[1:] for e in theirs or ()]), abs=1e-9
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_every_kind_of_model_is_stepped_exactly_between_choices(tmp_path, monkeypatch, kind):
    settings, random, events, seconds = MODELS[kind], np.random.default_rng(0), [], 0.0
    bandit, solved, learn = opened(tmp_path, settings, alpha=0.6), [], OnlineModel._learn
    monkeypatch.setattr(OnlineModel, "_learn", lambda *args: (solved.append(1), learn(*args)))

    def shared(arm, record):
        crossed = np.kron(ITEMS.get(arm, [0, 0]), record["context"]) if settings.items else []
        return [*record.get("shared_context", []), *crossed]

    for turn in range(300):
        seconds += random.choice([0.001, 1, 20, 900], p=[0.5, 0.4, 0.09, 0.01])
        event = request(random, settings) | {"timestamp": round(seconds - random.choice([0, 30]), 3)}
        event |= {"arm": ARMS[random.integers(min(8, 1 + turn // 20))], "weight": turn % 3 / 2 + 0.5}
        events.append(event | {"reward": random.normal() + event["context"][0]})
        bandit.learn(event["arm"], event, events[-1]["reward"], event["weight"])
        if turn == 150:
            bandit.save(tmp_path / "model.avro")
        ridge, asked = (
            JointRidge(events, ARMS, 0.5, shared, 50 * (kind == "ageing")),
            request(random, settings),
        )
        truth = {arm: ridge.mean_and_width(arm, asked) for arm in ARMS}
        decision = bandit.choose(asked, ARMS if turn % 2 else None)
        offered = ARMS if turn % 2 else {event["arm"] for event in events}
        assert_close([decision.mean, decision.width], truth[decision.arm])
        assert_close(decision.score, max(truth[arm][0] + 0.6 * truth[arm][1] for arm in offered))
        if turn % 37 == 0:
            assert_close([rating[2:] for rating in bandit.scores(asked, ARMS).values()], list(truth.values()))
    assert len(solved) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("options", POLICIES, ids=str)
@pytest.mark.parametrize("kind", [*MODELS, "shared-only"])
def test_one_request_a_block_and_the_interpreter_decide_alike(tmp_path, kind, options):
    settings, random = MODELS.get(kind) or Settings(Encoder.of(crossed=32)), np.random.default_rng(1)
    bandit, requests = opened(tmp_path, settings, **options), []
    for turn in range(40):
        record = request(random, settings) | {"event_id": turn}
        if turn % 3 or kind == "shared-only" or "control_policy" in options:
            record["candidates"] = random.permutation([*ARMS, "new"])[: (1, 2, 5, 9)[turn % 4]].tolist()
            if kind == "shared-only":
                record["candidates"][0] = {"arm": record["candidates"][0], "price": turn % 3, "tags": ["x"]}
            elif turn % 5 == 0:
                record["candidate_contexts"] = random.normal(size=(len(record["candidates"]), 3)).tolist()
        requests.append(record)
        bandit.learn(ARMS[turn % 6], request(random, settings), float(turn % 4 == 1), timestamp=turn / 4)
    shapes = [{}, {"top_k": 3}, {"slots": 3}, {"slots": 2, "top_k": 20}]
    singles = [[bandit.choose(record, **shape) for record in requests] for shape in shapes]
    blocks = [bandit.choose_many(requests, **shape) for shape in shapes]
    bandit.save(tmp_path / "model.avro")
    with interpreted():
        fresh = Bandit.load(tmp_path / "model.avro", **options)
        for shape, *found in zip(shapes, singles, blocks, strict=True):
            for one, many, expected in zip(*found, fresh.choose_many(requests, **shape), strict=True):
                assert_same(one, expected)
                assert_same(many, expected)


def test_a_changed_item_is_hashed_again():
    bandit, item = Bandit(shared_only=True, ridge=1), {"arm": "a", "new": True}
    bandit.warm_up()
    bandit.learn("a", {}, 1, arm_features={"new": True})
    first = bandit.choose({}, [item])
    item["new"] = 1  # equal in Python, but a number and not a category
    assert (first.mean, bandit.choose({}, [item]).mean) == approx((3 / 4, 2 / 4))
    assert first.to_record()["candidates"][0]["new"] is True


@pytest.mark.parametrize("alpha", [0, 0.3, 5])
def test_a_page_from_a_large_catalogue_has_the_best_of_all_its_items(tmp_path, alpha):
    """The titles are more features than the scorer keeps at a time, and the twins tie but for their ids."""
    random = np.random.default_rng(2)
    items = [
        {"arm": f"i{i}", "kind": f"k{i % 7}", "price": random.normal(), "tags": ["x", "y", "x"][: i % 4]}
        | ({"title": f"t{i}"} if i % 5 else {})
        for i in range(400)
    ]
    items += [item | {"arm": f"twin of {item['arm']}"} for item in items[:100]]
    bandit = Bandit(128, alpha, 1, shared_only=True, catalogue=write_jsonl(tmp_path / "items.jsonl", items))
    bandit.warm_up()
    for turn in range(150):
        visitor = {"device": f"d{turn % 3}", "age": random.normal()} if turn % 10 else {}
        scores = {arm: rating.score for arm, rating in bandit.scores(visitor).items()}
        page = bandit.choose(visitor, event_id=turn, slots=3)
        best = sorted(scores.values(), reverse=True)[:3]
        assert [scores[slot.arm] for slot in page.slots] == approx(best, abs=1e-8)
        assert page.slots == bandit.choose(visitor, event_id=turn, slots=3, top_k=500).slots
        bandit.learn(page.arm, visitor, random.normal())


def test_a_catalogue_is_hashed_once_for_all_the_models_that_are_loaded(tmp_path, monkeypatch):
    items = write_jsonl(tmp_path / "items.jsonl", [{"arm": arm, "kind": arm} for arm in ARMS])
    (learner := Bandit(128, ridge=1, shared_only=True)).save(tmp_path / "model.avro")
    (bandit := Bandit.load(tmp_path / "model.avro", 0, catalogue=items)).choose({})
    learner.learn("c", {}, 1, arm_features={"kind": "c"})
    learner.save(tmp_path / "model.avro")
    monkeypatch.setattr(Cross, "hash_item", None)
    assert bandit.reload() and bandit.choose({}).arm == "c"


def test_a_wide_model_has_the_widths_of_the_normal_equations():
    random, bandit = np.random.default_rng(3), Bandit(120, 1, 2)
    contexts = random.normal(size=(301, 120)) * (random.random((301, 120)) < 0.7)
    bandit.learn_many(["a"] * 300, contexts[1:], random.normal(size=300))
    bandit.warm_up()
    variance = contexts[0] @ np.linalg.solve(2 * np.eye(120) + contexts[1:].T @ contexts[1:], contexts[0])
    assert bandit.choose(contexts[0]).width == approx(variance**0.5, rel=1e-12)


@pytest.mark.slow
def test_a_servers_processes_work_on_while_one_of_them_compiles(tmp_path):
    program = """
import threading, numpy as np
from linucb import compiling
from linucb.model.step import step_arm

compiling.as_server(lambda notice: None)
from numba.core import event

kernel, theta, one = compiling.kernel(step_arm), np.zeros(1), np.ones(1)
with event.install_recorder("numba:compile") as compilations:
    kernel.run_block(compiling.NOW, np.eye(1), theta, np.eye(1), one, one, np.empty(1))
    print(round(theta[0], 9), kernel._compiled, end=" ")
    for thread in threading.enumerate()[1:]:
        thread.join()
print(kernel._compiled, bool(compilations.buffer))
"""
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "cwd": ROOT, "stdout": subprocess.PIPE}
    both = [subprocess.Popen([sys.executable, "-c", program], text=True, **options) for _ in range(2)]
    found = sorted(process.communicate()[0].strip() for process in both)
    assert found == ["0.5 False True False", "0.5 False True True"]
