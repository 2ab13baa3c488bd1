"""`Bandit` as a server uses it: the compiled paths, bad values, threads and reloading."""

import gc
import json
import logging
import math
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest
from pytest import approx

from linucb import BadRecord, Bandit, LinUCBError, UsageError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model
from tests.reference import assert_close, exact_means_and_widths
from tests.support import assert_is_ridge, explicit_ridge, inspected, random_events

EVENTS = random_events(300, 4, arms="abcde")


def taught(events, **options):
    bandit = Bandit(len(events[0]["context"]), **options)
    bandit.learn_many(*([event[name] for event in events] for name in ("arm", "context", "reward")))
    return bandit


@pytest.mark.parametrize("alpha", [0, 0.3, 5])
def test_choosing_between_events_follows_a_plain_linucb(tmp_path, alpha):
    random, arms = np.random.default_rng(1), list("abcdef")
    bandit, events = Bandit(4, alpha, 0.5), []
    bandit.warm_up()
    a, b = {arm: 0.5 * np.eye(4) for arm in arms}, {arm: np.zeros(4) for arm in arms}
    for turn in range(400):
        x = random.normal(size=4) + 1
        candidates = None if turn > 50 and turn % 3 else random.permutation(arms)[:4].tolist()
        scores = {
            arm: x @ np.linalg.solve(a[arm], b[arm]) + alpha * (x @ np.linalg.solve(a[arm], x)) ** 0.5
            for arm in candidates or {event["arm"] for event in events}
        }
        decision = bandit.choose(x if turn % 2 else x.tolist(), candidates)
        assert_close([decision.score, scores[decision.arm]], max(scores.values()))
        assert decision.model_version == len(events)
        for arm in (decision.arm, arms[turn % 6])[: turn % 3]:
            reward, weight = random.normal(), turn % 4 / 2
            bandit.learn(arm, x, reward, weight)
            a[arm] += weight * np.outer(x, x)
            b[arm] += weight * reward * x
            events.append({"arm": arm, "context": x, "reward": reward, "weight": weight})
    bandit.save(tmp_path / "model.avro")
    assert_is_ridge(tmp_path / "model.avro", events, 0.5)


@pytest.mark.parametrize("dimension", [1, 4, 33])
def test_a_large_block_and_single_requests_get_the_plain_answers(dimension):
    events = random_events(400, dimension, arms="abcdefgh")
    events += [event | {"arm": "twin"} for event in events if event["arm"] == "a"]
    bandit = taught(events, alpha=0.7)
    bandit.warm_up()
    x, ids = np.random.default_rng(2).normal(size=(2500, dimension)), [f"r{i}" for i in range(2500)]
    x[:20] = 0
    solutions = sorted(explicit_ridge(events).items())
    scores = np.array([x @ theta + 0.7 * (x @ a * x).sum(axis=1) ** 0.5 for _, (_, theta, a) in solutions])

    block = bandit.choose_many(x, event_ids=ids)
    assert_close(block.scores, scores.max(axis=0))
    assert_close(block.propensities, 1 / (scores > scores.max(axis=0) - 1e-9).sum(axis=0))
    ranked = bandit.choose_many(x, event_ids=ids, top_k=1)
    assert list(block.arms) == list(ranked.arms) == [decision.ranking[0].arm for decision in ranked]
    assert_close([block.means, block.widths], [ranked.means, ranked.widths])
    for row in range(300):
        single = bandit.choose(x[row], event_id=ids[row])
        assert single[:5] == approx(block[row][:5], abs=1e-9)


def test_many_events_between_choices_are_all_learned(tmp_path):
    events, bandit = random_events(5000, 200, arms="ab"), Bandit(200)
    for event in events:
        bandit.learn(event["arm"], event["context"], event["reward"])
    assert bandit.model_version == 5000
    bandit.save(tmp_path / "model.avro")
    assert_is_ridge(tmp_path / "model.avro", events)


@pytest.mark.parametrize("seed", range(12))
def test_columns_of_any_scale_match_exact_arithmetic(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(60, 4)) * 10.0 ** random.integers(-4, 7, 4) + 10.0 ** random.integers(-4, 10, 4)
    x[:, 3] = x[:, 2] + seed % 3 * random.normal(size=60)
    rewards, bandit = random.normal(size=60), Bandit(4)
    bandit.warm_up()
    for context, reward in zip(x, rewards, strict=True):
        bandit.learn("a", context, reward)
        bandit.choose(context)
    means, widths = exact_means_and_widths(x, rewards, x[:5])
    decisions = [bandit.choose(context) for context in x[:5]]
    assert [decision.mean for decision in decisions] == approx(means, abs=1e-6)
    assert [decision.width for decision in decisions] == approx(widths, rel=1e-4)


@pytest.mark.parametrize("likeness", [1, 1e-1, 2e-2, 1e-2, 1e-3, 1e-5, 1e-7, 0])
def test_a_large_block_is_exact_however_alike_its_columns_are(likeness):
    random = np.random.default_rng(3)
    x = random.normal(size=(400, 3))
    x[:, 2] = x[:, 1] + likeness * x[:, 2]
    x *= [1e-3, 1e7, 1e7]
    rewards, bandit = random.normal(size=400), Bandit(3)
    bandit.learn_many(["a"] * 400, x, rewards)
    means, widths = exact_means_and_widths(x, rewards, x[:5])
    decisions, tolerance = bandit.choose_many(x[:5]), 1e-11 if likeness >= 1e-3 else 1e-7
    assert decisions.means == approx(means, abs=tolerance)
    assert decisions.widths == approx(widths, rel=tolerance)


def test_rounding_does_not_decide():
    for gap, propensity in ((1e-12, 0.5), (1e-7, 1)):
        bandit = Bandit(1)
        bandit.warm_up()
        bandit.learn_many(["a", "b"], [[1], [1]], [1, 1 + gap])
        decisions = [bandit.choose([1], event_id=number) for number in range(40)]
        assert {decision.propensity for decision in decisions} == {propensity}
        assert len({decision.arm for decision in decisions}) == 1 / propensity
        assert all(
            bandit.choose([1], event_id=d.event_id, top_k=2).ranking[0].arm == d.arm for d in decisions
        )


def test_requests_without_ids_get_unique_ones():
    bandit = taught(EVENTS)
    many = [decision.event_id for _ in range(2) for decision in bandit.choose_many(np.ones((5, 4)))]
    assert len({*many, *(bandit.choose([1, 1, 1, 1]).event_id for _ in range(5))}) == 15


def test_a_block_of_records_is_read_as_each_record_alone():
    bandit = Bandit(1, alpha=1, half_life="1h")
    shown = {"candidates": ["b", "a"], "candidate_contexts": [[9], [1]], "timestamp": 0}
    bandit.learn_many(["a", "a"], [shown, {"context": [1], "timestamp": 3600}], [1, 0])
    requests = [shown, {"context": [2], "event_id": 5}, {"context": [3], "candidates": ["a"]}]
    first, second, third = bandit.choose_many(requests)
    assert (first.arm, first.score, first.timestamp) == ("b", 9, 0)
    assert (second.mean, second.event_id, third.mean) == (approx(0.4), "5", approx(0.6))


def test_the_id_and_time_columns_that_a_model_remembers_are_read(tmp_path):
    settings = Settings(Encoder.of(numeric=["age"]), columns={"event_id": "visit", "timestamp": "at"})
    ModelStore(tmp_path / "model.avro").save(Model(settings))
    bandit, request = Bandit.load(tmp_path / "model.avro"), {"age": 1, "visit": "v", "at": 60}
    for decision in (bandit.choose(request, ["a"]), *bandit.choose_many([request], ["a"])):
        assert (decision.event_id, decision.timestamp) == ("v", 60)
    assert bandit.choose(request | {"event_id": "own"}, ["a"]).event_id == "own"


def test_an_arm_is_text():
    bandit = Bandit(1)
    for arm in (7, "7", 7.0, np.int8(7), "007"):
        bandit.learn(arm, [1], 1)
    bandit.learn_many(np.array([7, 9]), [[1], [1]], [1, 1])
    assert bandit.arms == ["007", "7", "9"]
    assert bandit.choose([1], [7]).mean == approx(5 / 6)


def test_a_decision_record_is_strict_json_and_keeps_what_was_asked():
    context = np.ones(4, np.float32)
    time = datetime(2024, 5, 1, tzinfo=UTC)
    decision = taught(EVENTS).choose(context, np.array(["a"]), 12, timestamp=time)
    context[:] = 0
    record = json.loads(json.dumps(decision.to_record(), allow_nan=False))
    assert (record["event_id"], record["context"], record["candidates"]) == ("12", [1] * 4, ["a"])
    assert datetime.fromisoformat(record["timestamp"]) == time


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"context": [1, math.nan]}, "not_finite"),
        ({"context": np.array([1, math.inf])}, "not_finite"),
        ({"context": [1, 1e60]}, "not_finite"),
        ({"context": np.array([-1.1e50, 0, 1, 0])[::2]}, "not_finite"),
        ({"context": np.array([1, -np.inf])}, "not_finite"),
        ({"context": [1, 10**400]}, "not_a_number"),
        ({"context": [1, "x"]}, "not_a_number"),
        ({"context": [1, None]}, "missing_value"),
        ({"context": None}, "missing_value"),
        ({"context": [1]}, "wrong_length"),
        ({"context": np.ones((2, 2))}, "wrong_length"),
        ({"context": np.array(1.0)}, "wrong_type"),
        ({"context": "12"}, "wrong_type"),
        ({"arm": None}, "missing_arm"),
        ({"arm": ""}, "missing_arm"),
        ({"arm": math.nan}, "missing_arm"),
        ({"arm": ["a"]}, "wrong_type"),
        ({"reward": math.nan}, "not_finite"),
        ({"reward": None}, "missing_value"),
        ({"weight": math.nan}, "not_finite"),
        ({"timestamp": "yesterday"}, "bad_timestamp"),
        ({"timestamp": 1.7e12}, "future_timestamp"),
    ],
)
def test_a_bad_value_is_refused_and_changes_nothing(change, reason):
    bandit, good = Bandit(2), {"arm": "a", "context": [1, 0], "reward": 1.0}
    bandit.warm_up()
    bandit.learn(**good)
    with pytest.raises(BadRecord) as refusal:
        bandit.learn(**good | change)
    assert refusal.value.reason == reason
    if "context" in change:
        with pytest.raises(BadRecord):
            bandit.choose(change["context"])
    assert (bandit.model_version, bandit.choose([1, 0]).mean) == (1, approx(0.5))


@pytest.mark.parametrize(
    "change",
    [
        {"arms": ["a", None]},
        {"arms": ["a"]},
        {"contexts": [[1], [math.nan]]},
        {"contexts": [[1], [1, 2]]},
        {"contexts": [[1, 2], [1, 2]]},
        {"contexts": [1, 2]},
        {"rewards": [1, math.inf]},
        {"rewards": [[1], [1]]},
        {"rewards": [1, "x"]},
        {"weights": [1, -1]},
        {"timestamps": [0]},
    ],
)
def test_one_bad_event_refuses_its_whole_block(change):
    bandit = Bandit(1)
    with pytest.raises((BadRecord, UsageError)):
        bandit.learn_many(**{"arms": ["a", "b"], "contexts": [[1], [2]], "rewards": [1, 0]} | change)
    assert (bandit.model_version, bandit.arms) == (0, [])


@pytest.mark.parametrize(
    "options",
    [
        {"dimension": 0},
        {"dimension": 2.5},
        {"dimension": 2049},
        {"alpha": -1},
        {"alpha": math.nan},
        {"alpha": "theory"},
        {"ridge": 0},
        {"ridge": math.inf},
        {"epsilon": 1.5},
        {"policy": "greedy"},
        {"seed": 0.5},
        {"half_life": "1 fortnight"},
        {"arm_ttl": -1},
    ],
)
def test_a_wrong_setting_is_refused(options):
    with pytest.raises(UsageError):
        Bandit(**{"dimension": 2} | options)


def test_a_model_without_arms_needs_candidates():
    bandit = Bandit(1)
    bandit.learn_many([], [], [])
    with pytest.raises(BadRecord, match="no arms yet"):
        bandit.choose([1])
    assert (bandit.scores([1]), len(bandit.choose_many([]))) == ({}, 0)


def test_an_idle_arm_is_retired(tmp_path):
    bandit = Bandit(1, arm_ttl="1h")
    bandit.learn("old", [1], 9, timestamp=0)
    bandit.learn("a", [1], 1, timestamp=3600)
    assert bandit.choose([1]).arm == "old"
    bandit.learn("a", [1], 1, timestamp=3601)
    assert (bandit.choose([1]).arm, bandit.choose([1], ["old"]).mean) == ("a", 0)
    bandit.save(tmp_path / "model.avro")
    assert list(inspected(tmp_path / "model.avro")["arms"]) == ["a"]


def test_threads_lose_no_event(tmp_path):
    bandit = Bandit(4)
    bandit.warm_up()

    def serve(numbered):
        number, event = numbered
        bandit.learn(event["arm"], event["context"], event["reward"])
        if number % 100 == 0:
            bandit.save(tmp_path / "model.avro")
        return bandit.choose(event["context"]).event_id

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(serve, enumerate(EVENTS * 5)))) == 1500
    bandit.save(tmp_path / "model.avro")
    assert_is_ridge(tmp_path / "model.avro", EVENTS * 5)


def test_reload_takes_a_changed_file_and_drops_what_was_learned(tmp_path):
    path = tmp_path / "model.avro"
    taught(EVENTS[:10]).save(path)
    bandit = Bandit.load(path, alpha=0)
    bandit.learn("local", [1, 1, 1, 1], 1)
    assert (bandit.reload(), bandit.model_version) == (False, 11)
    taught(random_events(20, 2)).save(path)
    assert (bandit.reload(), bandit.reload(), bandit.arms) == (True, False, ["a", "b", "c"])
    decision = bandit.choose([1, 1])
    assert (decision.model_version, decision.score) == (20, decision.mean)
    with pytest.raises(UsageError, match="load"):
        Bandit(1).reload()


def test_a_watcher_keeps_its_model_while_the_file_is_unreadable(tmp_path, caplog):
    path, context = tmp_path / "model.avro", [1, 1, 1, 1]
    taught(EVENTS[:10]).save(path)
    eager, patient = Bandit.load(path, watch=0), Bandit.load(path, watch="1h")
    with caplog.at_level(logging.WARNING, "linucb"):
        for harm in (lambda: path.write_bytes(path.read_bytes()[:-30]), path.unlink):
            harm()
            assert [eager.choose(context).model_version for _ in range(3)] == [10] * 3
    damaged, missing = caplog.messages
    assert "damaged" in damaged and "no model at" in missing
    with pytest.raises(LinUCBError, match="no model at"):
        Bandit.load(path)
    taught(EVENTS[:20]).save(path)
    assert (eager.choose(context).model_version, patient.choose(context).model_version) == (20, 10)


@pytest.mark.parametrize("make", [np.array, lambda rows: [list(row) for row in rows]], ids=["array", "lists"])
def test_decisions_keep_their_requests_as_they_were(make):
    bandit, rows, arms = Bandit(2, shared_dimension=2), [[1.0, 2.0], [3.0, 4.0]], ["a", "b"]
    own, shared, listed = make(rows), make(rows), list(arms)
    per_candidate = {"candidates": listed, "candidate_contexts": own, "candidate_shared_contexts": shared}
    decisions = [
        bandit.choose_many(own, listed, shared_contexts=shared)[1],
        *bandit.choose_many([per_candidate]),
        bandit.choose(**per_candidate),
    ]
    block = bandit.choose_many(own, listed, shared_contexts=shared)
    own[1][0] = shared[1][0] = -1.0
    listed.pop()
    for decision in (block[1], decisions[0]):
        record = decision.to_record()
        assert (record["context"], record["shared_context"], record["candidates"]) == (rows[1], rows[1], arms)
    for decision in decisions[1:]:
        assert [decision.to_record()[name] for name in per_candidate] == [arms, rows, rows]


@pytest.mark.parametrize("ageing", [{"half_life": "10s"}, {"arm_ttl": "1m"}])
def test_a_time_ahead_of_the_clock_cannot_age_the_model(ageing):
    bandit = Bandit(1, **ageing)
    bandit.learn_many(["a"] * 999, [[1]] * 999, [1] * 999)
    with pytest.raises(BadRecord, match="ahead of the clock"):
        bandit.learn("b", [1], 0, timestamp=time.time() + 23 * 3600)
    with pytest.raises(BadRecord, match="ahead of the clock"):
        bandit.learn_many(["b"], [[1]], [0], timestamps=[time.time() + 3600])
    bandit.learn("b", [1], 0, timestamp=time.time() + 280)  # a clock that is a little fast counts as now
    assert bandit.scores([1])["a"].mean > 0.9


def test_an_ill_conditioned_arm_is_stepped_between_choices_too():
    random, bandit = np.random.default_rng(0), Bandit(2)
    x = random.normal(size=(300, 1)) * 1e3 + random.normal(size=(300, 2))
    rewards, weights = random.normal(size=300), np.append(np.ones(200), np.full(100, 4.0))
    bandit.learn_many(["a"] * 200, x[:200], rewards[:200])
    bandit.warm_up()
    for row in range(200, 300):
        bandit.learn("a", x[row], rewards[row], weights[row])
        decision = bandit.choose(x[0])
    (mean,), (width,) = exact_means_and_widths(x * weights[:, None] ** 0.5, rewards * weights**0.5, x[:1])
    assert (decision.mean, decision.width) == approx((mean, width), abs=1e-9)


def test_an_outdated_scorer_is_freed_without_the_garbage_collector():
    bandit = Bandit(dimension=1)
    bandit.learn("a", [1], 1)
    terms = weakref.ref(bandit._state.scorer().posterior)
    gc.disable()
    try:
        bandit.learn_many(["a"], [[1]], [0])
        bandit.choose([1])
        assert terms() is None
    finally:
        gc.enable()
