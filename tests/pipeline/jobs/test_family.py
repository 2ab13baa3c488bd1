"""Hybrid and forgetting models against one joint regression, retiring arms, and options that clash."""

import time

import numpy as np
import pytest

from linucb import Bandit
from tests.reference import JointRidge, assert_close, shuffled
from tests.support import (
    assert_is_ridge,
    attempt,
    inspected,
    linucb,
    random_events,
    read_jsonl,
    write_jsonl,
)

ARMS = ["a", "b", "c", "idle", "new", "unlisted"]
PRICES = {"a": 0.5, "b": -1.0, "c": 2.0, "idle": 0.1, "new": 1.5}
KINDS = {"a": "hat", "b": "shoe", "c": "hat", "idle": "shoe", "new": "shoe"}
ITEMS = [{"arm": arm, "price": PRICES[arm], "kind": KINDS[arm]} for arm in PRICES]


def with_shared(records, seed):
    extra = np.random.default_rng(seed).normal(size=(len(records), 2)).tolist()
    return [record | {"z0": z[0], "z1": z[1]} for record, z in zip(records, extra, strict=True)]


EVENTS = with_shared(random_events(20, arms=["idle"], seed=1) + random_events(400), 2)
EVENTS = [event | {"weight": 1 + i % 3} for i, event in enumerate(EVENTS)]
REQUESTS = with_shared([{"context": e["context"], "candidates": ARMS} for e in random_events(5, seed=3)], 4)


def plain(arm, record):
    return [record["z0"], record["z1"]]


def crossed(arm, record):
    item = [PRICES[arm], KINDS[arm] == "hat", KINDS[arm] == "shoe"] if arm in PRICES else [0, 0, 0]
    return np.outer(item, record["context"]).ravel()


def both(arm, record):
    return [*plain(arm, record), *crossed(arm, record)]


# For each: z, its source, and the half-life in seconds.
MODELS = {
    "shared_context": (plain, "field", None),
    "shared features": (plain, "columns", None),
    "item table": (crossed, "items", None),
    "forgetting": (None, "", 100),
    "all together": (both, "columns items", 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_shuffled_and_resumed_model_equals_one_joint_regression(tmp_path, kind):
    shared, sources, half_life = MODELS[kind]
    model, output = tmp_path / "model.avro", tmp_path / "out.jsonl"
    options = [
        *(["--shared-features", "z*"] if "columns" in sources else []),
        *(["--arm-features", write_jsonl(tmp_path / "items.jsonl", ITEMS)] if "items" in sources else []),
        *(["--half-life", f"{half_life}s"] if half_life else []),
    ]
    events, requests = (
        [record | ({"shared_context": plain("", record)} if sources == "field" else {}) for record in records]
        for records in (shuffled(EVENTS), REQUESTS)
    )
    first = write_jsonl(tmp_path / "1.jsonl", events[:150])
    linucb("train", first, "--model", model, "--ridge", 0.5, "--learn", "summed", *options)
    linucb(
        *("train", write_jsonl(tmp_path / "2.jsonl", events[150:300]), "--model", model, "--resume", model),
        *("--requests", write_jsonl(tmp_path / "requests.jsonl", requests), "--output", output, "--top-k", 6),
    )

    expected = JointRidge(events[:300], ARMS, 0.5, shared, half_life)
    assert_coefficients(model, expected)
    for request, decision in zip(requests, read_jsonl(output), strict=True):
        found = {rating["arm"]: (rating["mean"], rating["width"]) for rating in decision["ranking"]}
        assert_close([found[arm] for arm in ARMS], [expected.mean_and_width(arm, request) for arm in ARMS])

    bandit = Bandit.load(model)
    for event in events[300:]:
        bandit.learn(event["arm"], event, event["reward"], event["weight"])
        bandit.choose(requests[0])
    expected = JointRidge(events, ARMS, 0.5, shared, half_life)
    for request in requests:
        found = [(rating.mean, rating.width) for rating in bandit.scores(request).values()]
        assert_close(found, [expected.mean_and_width(arm, request) for arm in ARMS])
    bandit.save(model)
    assert_coefficients(model, expected)


def assert_coefficients(model, expected):
    described = inspected(model)
    assert list(described["arms"]) == ARMS[:4]
    assert_close(described.get("beta", []), expected.beta)
    for arm, found in described["arms"].items():
        assert_close(found["theta"], expected.theta(arm))


@pytest.mark.slow
def test_an_idle_arm_leaves_the_model_and_the_scorer(tmp_path):
    model, output = tmp_path / "model.avro", tmp_path / "out.jsonl"
    requests = write_jsonl(tmp_path / "requests.jsonl", [{"context": [1, 1, 1]}])
    linucb(
        *("train", write_jsonl(tmp_path / "1.jsonl", shuffled(EVENTS)), "--model", model),
        *("--arm-ttl", "5m", "--requests", requests, "--output", output, "--top-k", 9),
    )
    assert_is_ridge(model, EVENTS[20:])
    assert {rating["arm"] for rating in read_jsonl(output)[0]["ranking"]} == {"a", "b", "c"}

    # The model remembers the time to live, and an arm that comes back starts afresh.
    back = [EVENTS[0] | {"timestamp": 1_700_009_000}]
    linucb("train", write_jsonl(tmp_path / "2.jsonl", back), "--model", model, "--resume", model)
    assert_is_ridge(model, back)


@pytest.mark.slow
def test_a_retired_arm_takes_its_share_of_beta_along_in_the_job_and_in_bandit(tmp_path):
    model = tmp_path / "model.avro"
    log = write_jsonl(tmp_path / "1.jsonl", shuffled(EVENTS))
    linucb(
        "train", log, "--model", model, "--shared-features", "z*", "--arm-ttl", "5m", "--half-life", "100s"
    )
    assert_close(inspected(model)["beta"], JointRidge(EVENTS[20:], ARMS, 1, plain, 100).beta)

    bandit, late = Bandit.load(model), EVENTS[-1] | {"arm": "a", "timestamp": 1_700_000_800}
    bandit.learn("a", late, late["reward"], late["weight"])
    expected = JointRidge([*(e for e in EVENTS if e["arm"] == "a"), late], ARMS, 1, plain, 100)
    assert bandit.arms == ["a"]
    found = [(rating.mean, rating.width) for rating in bandit.scores(REQUESTS[0]).values()]
    assert_close(found, [expected.mean_and_width(arm, REQUESTS[0]) for arm in ARMS])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--alpha theory", "horizon"),
        ("--horizon 100", "theory"),
        ("--delta 0.1", "theory"),
        ("--alpha theory --horizon 100 --delta 1", "delta"),
        ("--alpha theory --horizon 100 --policy thompson", "thompson"),
        ("--alpha 2 --policy epsilon-greedy", "no effect"),
        ("--alpha 2 --policy random", "no effect"),
        ("--epsilon 0.1 --policy random", "epsilon"),
        ("--half-life 0", "longer than 0"),
        ("--arm-ttl 0", "longer than 0"),
        ("--half-life 1h", "timestamp"),
        ("--arm-ttl 1h", "timestamp"),
        ("--arm-categorical kind", "--arm-features"),
        ("--shared-features reward", "reward"),
    ],
)
def test_options_that_make_no_sense_get_one_message(tmp_path, options, cause):
    log = write_jsonl(tmp_path / "log.jsonl", [{"arm": "a", "context": [1], "reward": 1}])
    requests = "--requests", log, "--output", tmp_path / "out.jsonl"
    result = attempt("train", log, "--model", tmp_path / "model.avro", *requests, *options.split())
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize("ageing", ["--half-life", "--arm-ttl"])
def test_an_event_dated_hours_ahead_is_set_aside(tmp_path, ageing):
    events = [{"arm": "a", "reward": 1, "context": [1], "timestamp": time.time()}] * 999
    ahead = events[0] | {"arm": "b", "timestamp": time.time() + 23 * 3600}
    log, model = write_jsonl(tmp_path / "log.jsonl", [*events, ahead]), tmp_path / "model.avro"
    assert linucb("train", log, "--model", model, ageing, "1h")["reasons"] == {"future_timestamp": 1}
    assert_close(inspected(model)["arms"]["a"]["theta"], [0.999])
