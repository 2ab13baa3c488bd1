"""From outcomes, through their sums, to estimates and a verdict."""

import json
from functools import reduce

import numpy as np
import pytest

from linucb.evaluation.evidence import Evidence, Overlap
from linucb.evaluation.sums import Outcomes, Sums
from linucb.evaluation.verdict import judge

ESTIMATES = ("logged", "ips", "snips", "dr", "difference", "mean_weight")


def outcomes(rewards, propensities, chances, means=0.0, expected=0.0, weights=1.0):
    columns = np.broadcast_arrays(rewards, propensities, chances, chances, means, expected, weights)
    return Outcomes(*np.array(columns, float))


def judged(found, clip=None, **evidence):
    return judge(Evidence(Sums.of(found, clip), len(found.rewards), **evidence), Overlap())


def mixed(count, seed=0):
    random = np.random.default_rng(seed)
    return outcomes(random.normal(3, 1, count), *random.uniform(0.1, 1, (5, count)))


def two_arms(count, picked_rate, other_rate, propensity=0.5):
    """The policy always picks one arm, which the log shows with this propensity."""
    random = np.random.default_rng(0)
    picked = np.arange(count) < count * propensity
    rewards = random.random(count) < np.where(picked, picked_rate, other_rate)
    return outcomes(rewards, np.where(picked, propensity, 1 - propensity), picked)


def assert_same(one, other, rel=1e-7):
    for name in (*ESTIMATES, "effective_sample_size"):
        assert getattr(one, name) == pytest.approx(getattr(other, name), rel=rel), name


@pytest.mark.parametrize("clip", [None, 2.0])
def test_the_estimates_are_their_textbook_formulas(clip):
    log = mixed(500)
    r, u, w = log.rewards, log.event_weights, np.minimum(log.chances / log.propensities, clip or np.inf)
    found = judged(log, clip)
    assert found.logged.value == pytest.approx(np.average(r, weights=u))
    assert found.ips.value == pytest.approx(np.average(w * r, weights=u))
    assert found.snips.value == pytest.approx(np.average(r, weights=u * w))
    assert found.dr.value == pytest.approx(np.average(log.expected + w * (r - log.means), weights=u))
    assert found.difference.value == pytest.approx(found.snips.value - found.logged.value)
    assert found.mean_weight.value == pytest.approx(np.average(log.chances / log.propensities, weights=u))
    assert found.effective_sample_size == pytest.approx((u * w).sum() ** 2 / ((u * w) ** 2).sum())
    assert found.clipped == (log.chances / log.propensities > w).sum()


@pytest.mark.parametrize("seed", range(5))
def test_sums_merge_in_any_order_to_those_of_the_whole(seed):
    random = np.random.default_rng(seed)
    columns = np.array(mixed(400, seed))
    columns = columns[:, np.argsort(columns[0])]  # so that the parts have different pivots
    columns[0] -= 2 * seed
    parts = [Sums.of(Outcomes(*part), 3) for part in np.split(columns, [1, 50, 51, 300], axis=1)]
    merged = reduce(Sums.merge, [parts[place] for place in random.permutation(5)])
    assert_same(judge(Evidence(merged), Overlap()), judged(Outcomes(*columns), 3))


@pytest.mark.parametrize("factor", [1e-200, 1e50])
def test_the_scale_of_event_weights_does_not_matter(factor):
    log = mixed(300)
    assert_same(judged(log._replace(event_weights=log.event_weights * factor)), judged(log))


def test_rewards_far_from_zero_keep_their_difference():
    log = two_arms(4000, 0.6, 0.4)
    far = judged(log._replace(rewards=log.rewards + 1e12))
    assert far.verdict == "better"
    assert far.difference == pytest.approx(judged(log).difference)


def test_the_largest_numbers_allowed_stay_finite():
    log = outcomes([1e50, -1e50, 0], [1e-15, 1, 1], 1, [-1e50, 1e50, 0], 1e50, [1e50, 1e-300, 1])
    assert json.loads(json.dumps(judged(log).to_json(), allow_nan=False))["verdict"] == "cannot tell"


def test_no_clicks_leave_room_for_some():
    found = judged(two_arms(2000, 0, 0))
    assert (found.verdict, found.reason[:17]) == ("cannot tell", "every reward is 0")
    assert found.logged == pytest.approx((0, 0, 1 - 0.025 ** (1 / 2000)), rel=1e-3)
    assert found.snips == pytest.approx((0, 0, 1 - 0.025 ** (1 / 1000)), rel=1e-3)


def test_a_policy_that_never_agrees_with_the_log_could_be_worth_anything():
    found = judged(outcomes([0, 1] * 200, 0.5, 0))
    assert (found.verdict, found.effective_sample_size, found.snips) == ("cannot tell", 0, (None, 0, 1))
    assert found.ips.low <= 0 and found.ips.high >= 1


def test_the_logged_policy_is_no_better_than_itself():
    found = judged(outcomes(np.random.default_rng(0).normal(size=10_000), 0.3, 0.3))
    assert found.verdict == "cannot tell"
    assert -0.002 < found.difference.low < 0 < found.difference.high < 0.002


def test_sharing_events_shows_a_difference_that_separate_intervals_hide():
    agree = outcomes(np.arange(9600) % 2, 1, 1)
    found = judged(Outcomes(*np.hstack([agree, two_arms(400, 0.75, 0.25)])))
    assert found.snips.low < found.logged.high
    assert found.verdict == "better"


def test_few_effective_samples_cannot_tell_however_clear_they_look():
    found = judged(two_arms(9900, 0.9, 0.1, propensity=0.01))
    assert found.difference.low > 0
    assert found.verdict == "cannot tell"
    assert "too few effective samples: 99," in found.reason


@pytest.mark.parametrize(("stated", "mean"), [(0.25, "2"), (1.0, "0.5")])
def test_wrong_propensities_cannot_tell(stated, mean):
    log = two_arms(50_000, 0.9, 0.1)
    found = judged(log._replace(propensities=np.full(50_000, stated)))
    assert found.verdict == "cannot tell"
    assert f"the mean weight is {mean} " in found.reason


def test_a_small_untried_share_blocks_only_the_verdict_that_it_could_overturn():
    arms = {"wanted": {"a": 99.2, "new": 0.8}, "tried": {"a", "b"}}
    assert judged(two_arms(100_000, 0.01, 0.002), **arms).verdict == "better"
    assert judged(two_arms(100_000, 0.002, 0.01)).verdict == "worse"
    found = judged(two_arms(100_000, 0.002, 0.01), **arms)
    assert found.verdict == "cannot tell"
    assert "has not tried up to 0.80%" in found.reason


def test_clipping_does_not_turn_a_worse_policy_into_a_better_one():
    # The policy gains where the log often agrees with it, and loses more where the log seldom does.
    log = Outcomes(*np.hstack([two_arms(20_000, 0.7, 0.3), two_arms(20_000, 0.05, 0.6, propensity=0.02)]))
    assert judged(log).verdict == "worse"
    clipped = judged(log, clip=2)
    assert clipped.difference.value > 0.1
    assert clipped.verdict == "cannot tell"
    assert "--clip" in clipped.reason
    assert clipped.snips.low < (0.7 + 0.05) / 2 < clipped.snips.high
    assert judged(log, clip=49).verdict == "worse"
