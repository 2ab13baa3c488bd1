"""Cases small enough to check by hand, in `Bandit`. The job's test_cases.py has the same."""

import math
from collections import Counter

import pytest
from pytest import approx

from linucb import BadRecord, Bandit
from tests.support import inspected, read_jsonl, shared

HOUR = 3600


def taught(events, dimension=1, alpha=1, **options):
    bandit = Bandit(dimension, alpha, **options)
    for arm, context, reward in events:
        bandit.learn(arm, context, reward)
    return bandit


def test_the_width_shrinks_only_along_what_was_seen():
    bandit = taught([("a", [1, 0], 0)] * 100 + [("a", [0, 1], 0)], 2)
    widths = [bandit.scores(context)["a"].width for context in ([1, 0], [0, 1], [1, 1])]
    assert [width**2 for width in widths] == approx([1 / 101, 1 / 2, 1 / 101 + 1 / 2])


@pytest.mark.parametrize("one", [1.0, 1, True])
def test_alpha_multiplies_the_width(one):
    decision = taught([("a", [one], one)] * 3, alpha=2).choose([one])
    assert (decision.mean, decision.width, decision.score) == approx((0.75, 0.5, 1.75))


def test_the_ridge_holds_for_seen_and_unseen_arms():
    assert Bandit(1, alpha=1, ridge=4).choose([1], ["a"]).score == approx(0.5)
    assert taught([("a", [1], 1)], ridge=4).choose([1]).mean == approx(0.2)


def test_epoch_seconds_as_the_only_feature():
    decision = taught([("a", [1.7e9], reward) for reward in (1, 0, 0, 0)]).choose([1.7e9])
    assert (decision.mean, decision.width) == approx((0.25, 0.5))


@pytest.mark.parametrize("choosing", [False, True], ids=["at once", "choosing between events"])
@pytest.mark.parametrize("case", ["epoch-seconds", "price-twice", "two-timestamps"])
def test_unscaled_columns_match_exact_arithmetic(case, choosing):
    events = read_jsonl(shared(f"cases/unscaled/{case}.events.jsonl"))
    bandit = Bandit(len(events[0]["context"]))
    bandit.warm_up()
    for event in events:
        bandit.learn(event["arm"], event["context"], event["reward"])
        if choosing:
            bandit.choose(event["context"])
    for request in read_jsonl(shared(f"cases/unscaled/{case}.requests.jsonl")):
        decision = bandit.choose(request["context"])
        assert decision.mean == approx(request["expected_mean"], abs=1e-6)
        assert decision.width == approx(request["expected_width"], rel=1e-4)


def test_a_nan_never_reaches_the_model():
    bandit = taught([("a", [1, 0], 1)], 2)
    with pytest.raises(BadRecord):
        bandit.learn("a", [math.nan, 0], 1)
    assert bandit.choose([1, 0]).score == approx(1.20711, abs=1e-5)


def test_a_weight_counts_as_that_many_events():
    bandit = Bandit(1)
    bandit.learn("a", [1], 1, weight=10)
    with pytest.raises(BadRecord, match="negative"):
        bandit.learn("a", [1], 1, weight=-1)
    assert bandit.choose([1]).mean == approx(10 / 11)


def test_a_loaded_model_goes_on_learning(tmp_path):
    path = tmp_path / "model.avro"
    taught([("a", [1], 1), ("a", [1], 0)]).save(path)
    bandit = Bandit.load(path)
    bandit.learn("a", [1], 1)
    with pytest.raises(BadRecord, match="2 numbers where the model has 1"):
        bandit.learn("a", [1, 1], 1)
    bandit.save(path)
    arm = inspected(path)["arms"]["a"]
    assert (arm["theta"], arm["count"]) == ([approx(0.5)], 3)


def test_an_unseen_candidate_scores_the_length_of_the_context():
    assert taught([("a", [1, 0], 1)], 2).choose([3, 4], ["new"]).score == approx(5)


def test_only_a_candidate_is_chosen():
    bandit = taught([("best", [1], 9), ("b", [1], 0), ("c", [1], 0)], epsilon=0.5)
    assert {bandit.choose([1], ["b", "c"], event_id).arm for event_id in range(100)} == {"b", "c"}
    with pytest.raises(BadRecord, match="empty"):
        bandit.choose([1], [])


def test_tied_candidates_share_the_requests():
    bandit, ids = Bandit(1), [f"r{number}" for number in range(3000)]
    decisions = bandit.choose_many([[1]] * 3000, ["a", "b", "c"], ids)
    assert Counter(decisions.arms) == approx({"a": 1000, "b": 1000, "c": 1000}, abs=100)
    assert decisions.propensities == approx(1 / 3)
    assert [bandit.choose([1], ["c", "a", "b"], id_).arm for id_ in ids[:100]] == list(decisions.arms[:100])


def test_epsilon_is_spread_over_every_arm():
    bandit = taught([("a", [1], 1), ("b", [1], 0), ("c", [1], 0)], epsilon=0.3)
    decisions = bandit.choose_many([[1]] * 200, event_ids=range(200))
    assert {d.arm: d.propensity for d in decisions} == approx({"a": 0.8, "b": 0.1, "c": 0.1})


def test_an_unseen_arm_gains_from_the_shared_coefficients():
    bandit = Bandit(1, shared_dimension=1)
    bandit.learn("a", [1], 1, shared_context=[1])
    a, b = bandit.scores([1], ["a", "b"], shared_context=[1]).values()
    assert (a.mean, a.width**2, b.mean, b.width**2) == approx((2 / 3, 2 / 3, 1 / 3, 5 / 3))


@pytest.mark.parametrize("order", [1, -1])
def test_an_event_one_half_life_old_counts_half(order):
    bandit = Bandit(1, half_life="1h")
    for reward, time in [(1, 0), (0, HOUR)][::order]:
        bandit.learn("a", [1], reward, timestamp=time)
        mean = bandit.choose([1]).mean
    assert mean == approx(0.2)


def test_an_idle_arm_ages_too():
    bandit = Bandit(1, half_life="1h")
    bandit.learn("a", [1], 1, timestamp=0)
    assert bandit.scores([1])["a"].mean == approx(1 / 2)
    bandit.learn("b", [1], 1, timestamp=HOUR)
    assert bandit.scores([1])["a"].mean == approx(1 / 3)


def test_the_ridge_does_not_decay():
    bandit = Bandit(2, alpha=1, half_life="1h")
    bandit.learn("idle", [1, 1], 1, timestamp=0)
    for hour in range(2000):
        bandit.learn("a", [1, 0], 1, timestamp=hour * HOUR)
        if hour % 50 == 0:
            bandit.choose([1, 0])
    assert [rating.score for rating in bandit.scores([0, 1]).values()] == approx([1, 1])
    assert bandit.scores([1, 0])["a"].mean == approx(2 / 3)


def test_the_alpha_of_the_theory():
    bandit = Bandit(1, "theory", horizon=1000, delta=0.05)
    assert bandit.choose([1], list("abcde")).score == approx(2.4704, abs=1e-4)


def test_ucb1():
    events = [("a", [1], reward) for reward in (1, 0, 1, 0)] + [("b", [1], 0)]
    bandit = taught(events, policy="ucb1")
    assert [rating.score for rating in bandit.scores([7]).values()] == approx([1.1343, 1.2686], abs=1e-4)
    decision = bandit.choose([7], ["a", "b", "new"])
    assert (decision.arm, decision.propensity, decision.to_record()["score"]) == ("new", 1, None)


def test_thompson():
    bandit = taught([("a", [1], 1)] * 3, policy="thompson")
    decisions = bandit.choose_many([[1]] * 50, ["a", "b"], range(50))
    assert {d.arm: d.propensity for d in decisions} == approx({"a": 0.7488, "b": 0.2512}, abs=1e-4)
