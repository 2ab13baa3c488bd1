"""Cases small enough to check by hand, through the job. Arms are independent, so one job holds several."""

import math
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from pytest import approx

from tests.support import attempt, inspected, linucb, read_jsonl, shared, write_jsonl

HOUR = 3600


def event(arm, context, reward, **fields):
    return {"arm": arm, "context": context, "reward": reward, **fields}


def request(context, *candidates, **fields):
    return {"context": context, **({"candidates": candidates} if candidates else {}), **fields}


def run(folder, events, requests, *options):
    """Learn the events and answer the requests, at an α of 1 unless the options give another."""
    model, output, rejected = folder / "model.avro", folder / "out.jsonl", folder / "bad.jsonl"
    summary = linucb(
        *("train", write_jsonl(folder / "events.jsonl", events), "--model", model),
        *("--requests", write_jsonl(folder / "requests.jsonl", requests), "--output", output),
        *("--rejected", rejected, "--max-rejected", 1, "--alpha", 1, *options),
    )
    return SimpleNamespace(
        summary=summary, arms=inspected(model)["arms"], decisions=read_jsonl(output), bad=read_jsonl(rejected)
    )


def values(decisions, *names):
    return [decision[name] for decision in decisions for name in names]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    events = [
        *[event("often", [1, 0], 0)] * 100,
        event("often", [0, 1], 0),
        *(event("epoch", [1.7e9, 0], reward) for reward in (1, 0, 0, 0)),
        event("nan", [1, 0], 1),
        event("nan", [math.nan, 0], 1),
        event("weighted", [1, 0], 1, weight=10),
        event("weighted", [1, 0], 1, weight=-1),
        event("best", [1, 0], 100),
    ]
    requests = [
        *(request(context, "often", case="often") for context in ([1, 0], [0, 1], [1, 1])),
        request([1.7e9, 0], "epoch", case="epoch"),
        request([1, 0], "nan", case="nan"),
        request([3, 4], "new", case="unseen"),
        request([1, 0], case="any"),
        request([1, 0], "often", "weighted", case="listed"),
        request([1, 0], case="empty") | {"candidates": []},
        *(request([1, 0], *"xyz", case="tie", event_id=f"r{number}") for number in range(3000)),
        *(request([1, 0], *"zxy", case="again", event_id=f"r{number}") for number in range(100)),
    ]
    # The cases share a log, in which the epoch seconds would be outliers.
    result = run(tmp_path_factory.mktemp("plain"), events, requests, "--feature-range", "context=0,2e9")
    result.case = lambda name: [decision for decision in result.decisions if decision["case"] == name]
    return result


def test_the_width_shrinks_only_along_what_was_seen(plain):
    squares = [width**2 for width in values(plain.case("often"), "width")]
    assert squares == approx([1 / 101, 1 / 2, 1 / 101 + 1 / 2])


def test_epoch_seconds_as_the_only_feature(plain):
    assert values(plain.case("epoch"), "mean", "width") == approx([0.25, 0.5])


def test_a_nan_never_reaches_the_model(plain):
    assert values(plain.case("nan"), "score") == approx([1.20711], abs=1e-5)
    assert plain.arms["nan"]["count"] == 1
    assert sum(record["source"].endswith("events.jsonl:107") for record in plain.bad) == 1


def test_a_weight_counts_as_that_many_events(plain):
    assert plain.arms["weighted"]["theta"] == approx([10 / 11, 0])
    assert values(plain.bad, "reason").count("negative_weight") == 1


def test_an_unseen_candidate_scores_the_length_of_the_context(plain):
    assert values(plain.case("unseen"), "score") == approx([5])


def test_only_a_candidate_is_chosen(plain):
    assert values(plain.case("any") + plain.case("listed"), "arm") == ["best", "weighted"]
    assert not plain.case("empty")
    assert values(plain.bad, "reason").count("no_candidates") == 1


def test_tied_candidates_share_the_requests(plain):
    arms = values(plain.case("tie"), "arm")
    assert Counter(arms) == approx({"x": 1000, "y": 1000, "z": 1000}, abs=100)
    assert set(values(plain.case("tie"), "propensity")) == {1 / 3}
    assert values(plain.case("again"), "arm") == arms[:100]


@pytest.mark.slow
def test_alpha_multiplies_the_width_whatever_the_type_of_a_number(tmp_path):
    ones = {"float": 1.0, "integer": 1, "truth": True}
    events = [event(arm, [one], 1) for arm, one in ones.items()] * 3
    result = run(tmp_path, events, [request([one], arm) for arm, one in ones.items()], "--alpha", 2)
    assert values(result.decisions, "mean", "width", "score") == approx([0.75, 0.5, 1.75] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("learn", ["auto", "per-event", "summed"])
def test_the_ridge_holds_for_seen_and_unseen_arms(tmp_path, learn):
    result = run(tmp_path, [event("a", [1], 1)], [request([1], "new")], "--ridge", 4, "--learn", learn)
    assert result.arms["a"]["theta"] == approx([0.2])
    assert values(result.decisions, "score") == approx([0.5])


@pytest.mark.slow
@pytest.mark.parametrize("learn", ["per-event", "summed"])
@pytest.mark.parametrize("case", ["epoch-seconds", "price-twice", "two-timestamps"])
def test_unscaled_columns_match_exact_arithmetic(tmp_path, case, learn):
    events, requests = (
        read_jsonl(shared(f"cases/unscaled/{case}.{kind}.jsonl")) for kind in ("events", "requests")
    )
    events = [record | {"arm": case} for record in events]
    requests = [record | {"candidates": [case]} for record in requests]
    result = run(tmp_path, events, requests, "--learn", learn)
    assert values(result.decisions, "mean") == approx(values(requests, "expected_mean"), abs=1e-6)
    assert values(result.decisions, "width") == approx(values(requests, "expected_width"), rel=1e-4)
    assert result.summary["warnings"] == []
    assert result.summary["rebuilds"] == (1 if learn == "per-event" else 0)


@pytest.mark.slow
def test_resuming(tmp_path):
    model = tmp_path / "model.avro"
    first = write_jsonl(tmp_path / "first.jsonl", [event("a", [1], 1), event("a", [1], 0)])
    second = write_jsonl(tmp_path / "second.jsonl", [event("a", [1], 1)])
    wider = write_jsonl(tmp_path / "wider.jsonl", [event("a", [1, 1], 1)])
    linucb("train", first, "--model", model)
    before = model.read_bytes()

    for words, cause in (([second, "--half-life", "2d"], "half-life"), ([wider], "context length")):
        refused = attempt("train", *words, "--model", model, "--resume", model)
        assert (refused.code, cause in refused.err, model.read_bytes()) == (2, True, before)

    copy = shutil.copy(first, tmp_path / "renamed.jsonl")
    resumed = attempt("train", copy, second, "--model", model, "--resume", model)
    assert "renamed.jsonl" in resumed.err and "already learned" in resumed.err
    arm = inspected(model)["arms"]["a"]
    assert (arm["theta"], arm["count"]) == ([approx(0.5)], 3)


@pytest.mark.slow
def test_epsilon_is_spread_over_every_arm(tmp_path):
    events = [event("a", [1], 1), event("b", [1], 0), event("c", [1], 0)]
    result = run(tmp_path, events, [request([1], event_id=n) for n in range(200)], "--epsilon", 0.3)
    assert {d["arm"]: d["propensity"] for d in result.decisions} == approx({"a": 0.8, "b": 0.1, "c": 0.1})


@pytest.mark.slow
def test_an_unseen_arm_gains_from_the_shared_coefficients(tmp_path):
    requests = [request([1], arm, shared_context=[1]) for arm in "ab"]
    result = run(tmp_path, [event("a", [1], 1, shared_context=[1])], requests)
    assert values(result.decisions, "mean") == approx([2 / 3, 1 / 3])
    assert [width**2 for width in values(result.decisions, "width")] == approx([2 / 3, 5 / 3])


@pytest.mark.slow
def test_forgetting(tmp_path):
    pair = [(1, 1999 * HOUR), (0, 2000 * HOUR)]
    events = [
        *(event("forwards", [1, 0], reward, timestamp=time) for reward, time in pair),
        *(event("backwards", [1, 0], reward, timestamp=time) for reward, time in pair[::-1]),
        event("idle", [1, 0], 1, timestamp=1999 * HOUR),
        *(event("long", [1, 0], 1, timestamp=hour * HOUR) for hour in range(2001)),
    ]
    result = run(tmp_path, events, [request([0, 1], "long"), request([1, 0], "idle")], "--half-life", "1h")
    thetas = {arm: found["theta"][0] for arm, found in result.arms.items()}
    assert thetas == approx({"forwards": 0.2, "backwards": 0.2, "idle": 1 / 3, "long": 2 / 3})
    assert values(result.decisions, "mean", "width") == approx([0, 1, 1 / 3, (2 / 3) ** 0.5])


def test_the_alpha_of_the_theory(tmp_path):
    options = "--alpha", "theory", "--horizon", 1000, "--delta", 0.05
    result = run(tmp_path, [event(arm, [0], 0) for arm in "abcde"], [request([1])], *options)
    assert values(result.decisions, "score") == approx([2.4704], abs=1e-4)


def test_ucb1(tmp_path):
    events = [*(event("a", [1], reward) for reward in (1, 0, 1, 0)), event("b", [1], 0)]
    requests = [request([7]), request([7], "a", "b", "new")]
    known, unseen = run(tmp_path, events, requests, "--policy", "ucb1", "--top-k", 2).decisions
    assert {r["arm"]: r["score"] for r in known["ranking"]} == approx({"a": 1.1343, "b": 1.2686}, abs=1e-4)
    assert (known["arm"], unseen["arm"], unseen["score"]) == ("b", "new", None)


def test_thompson(tmp_path):
    requests = [request([1], "a", "b", event_id=number) for number in range(50)]
    result = run(tmp_path, [event("a", [1], 1)] * 3, requests, "--policy", "thompson")
    chances = {decision["arm"]: decision["propensity"] for decision in result.decisions}
    assert chances == approx({"a": 0.7488, "b": 0.2512}, abs=1e-4)
