"""The lift's statistics, against the textbook's formulas and simulated experiments."""

import numpy as np
import pytest

from linucb.evaluation.groups import SAMPLED_VISITORS, GroupSums, visitor_keys
from linucb.evaluation.lift import lift
from tests.lift_study import World, study


def decisions(count, visitors, seed=0, share=0.3):
    random = np.random.default_rng(seed)
    who = random.integers(visitors, size=count)
    control = (random.random(visitors) < share)[who]
    rewards = 2 + random.normal(size=visitors)[who] + random.normal(size=count) + 0.2 * ~control
    return control, rewards, np.full(count, share), visitor_keys(map(str, range(visitors)))[who]


def test_the_interval_is_the_mixture_boundary_times_the_cluster_robust_error():
    control, rewards, _, keys = columns = decisions(60_000, 6000)
    found, variance = lift(GroupSums.of(*columns)), 0.0
    for rows in (control, ~control):
        totals = np.bincount(
            np.unique(keys[rows], return_inverse=True)[1], rewards[rows] - rewards[rows].mean()
        )
        variance += totals @ totals / rows.sum() ** 2
    clock = control.mean() * (1 - control.mean()) * np.abs(rewards).sum() ** 2 / (rewards @ rewards) / 40
    reach = np.sqrt((1 + 1 / clock) * np.log((1 + clock) / 0.05**2) * variance)
    value, low, high = found.difference
    assert value == pytest.approx(rewards[~control].mean() - rewards[control].mean())
    assert [value - low, high - value] == pytest.approx([reach, reach], rel=0.07)
    assert found.lift.value == pytest.approx(value / rewards[control].mean())
    assert found.control.visitors == len(set(keys[control])) and found.warnings == []


def test_parts_add_up_in_any_order_and_survive_as_bytes():
    *columns, keys = decisions(120_000, 80_000)
    columns.append(np.where(np.arange(len(keys)) % 10, keys, 0))
    whole = GroupSums.of(*columns)
    parts = np.array_split(np.random.default_rng(0).permutation(len(keys)), 7)
    added = GroupSums.from_bytes(GroupSums().to_bytes())
    for rows in parts:
        added = GroupSums.from_bytes((GroupSums.of(*(c[rows] for c in columns)) + added).to_bytes())
    assert len(added.sample) == SAMPLED_VISITORS and (added.sample == whole.sample).all()
    assert added.unnamed == whole.unnamed
    assert lift(added).difference == pytest.approx(lift(whole).difference)
    named = columns[-1][~columns[0]]
    assert lift(added).treatment.visitors == pytest.approx(len(set(named)), rel=0.03)


def test_a_share_that_changes_with_the_season_makes_no_lift():
    """Pooled as they are, the control group would have most of its decisions in the good weeks."""
    random = np.random.default_rng(0)
    shares, rates = np.repeat([0.5, 0.05], 50_000), np.repeat([0.2, 0.05], 50_000)
    control, rewards = random.random(100_000) < shares, 1.0 * (random.random(100_000) < rates)
    found = lift(GroupSums.of(control, rewards, shares, np.zeros(100_000, np.int64)))
    assert rewards[control].mean() > 1.5 * rewards[~control].mean()
    assert (found.verdict, found.warnings) == ("cannot tell", []) and abs(found.lift.value) < 0.08


def test_lost_visitors_are_noticed_and_those_who_return_more_are_not():
    columns = decisions(40_000, 10_000)
    control, keys = columns[0], columns[3]
    lost = lift(GroupSums.of(*(c[~control | (keys % 5 > 0)] for c in columns)))
    assert lost.verdict == "cannot tell" and "sizes are off" in lost.warnings[0]
    loyal = lift(GroupSums.of(*(np.append(c, c[~control]) for c in columns)))
    assert (loyal.verdict, loyal.warnings) == ("better", [])


@pytest.mark.parametrize("scale", [1e-40, 1e40, -1.0])
def test_the_rewards_unit_changes_nothing(scale):
    control, rewards, *rest = decisions(20_000, 10_000)
    plain, scaled = (lift(GroupSums.of(control, k * rewards, *rest)) for k in (1.0, scale))
    assert sorted(np.array(scaled.difference) / scale) == pytest.approx(sorted(plain.difference))
    assert (plain.verdict, scaled.verdict) == ("better", "better" if scale > 0 else "worse")
    assert scaled.lift == (pytest.approx(plain.lift) if scale > 0 else (None, None, None))


def test_small_and_empty_experiments_give_no_verdict():
    def result(control, rewards):
        zeros = np.zeros(len(control), np.int64)
        return lift(GroupSums.of(np.array(control, bool), np.array(rewards, float), zeros + 0.5, zeros))

    assert "control group has no decisions" in lift(GroupSums()).reason
    assert "treatment group has no" in result([1], [1]).reason
    assert "needs 30 visitors" in result([1, 0] * 20, [0, 1] * 20).reason
    assert "every reward is 0" in result([1, 0] * 50, [0] * 100).reason
    clear = result([1, 0] * 100, [0, 1] * 100)
    assert (clear.verdict, clear.lift.value, clear.difference.value) == ("better", None, 1)


@pytest.mark.slow
def test_daily_looks_seldom_give_a_false_verdict_and_find_a_true_lift():
    assert sum(study(World(0.1, 1000, 0.5, visitors=500), 100)[:2]) <= 0.05
    assert sum(study(World(0.1, 1000, 0.5, visitors=500, named=False), 30)[:2]) > 0.2
    assert study(World(0.05, 2000, 0.5, lift=0.2), 30)[0] >= 0.9


def purchases(seed, gain, whale_in_control, visits=1):
    """The sums of 20,000 visitors, without and with one who spends 10,000 times the usual."""
    random = np.random.default_rng(seed)
    control = random.random(20_000) < 0.3
    bought = random.random(20_000) < 0.1 * np.where(control, 1, 1 + gain)
    spent, keys = 50 * bought * random.lognormal(sigma=0.5, size=20_000), random.integers(1, 2**52, 20_000)
    usual = GroupSums.of(control, spent, np.full(20_000, 0.3), keys)
    whale = (np.full(visits, value) for value in (whale_in_control, 500_000 / visits, 0.3, 7))
    return usual, GroupSums.from_bytes((usual + GroupSums.of(*whale)).to_bytes())


@pytest.mark.parametrize("visits", [1, 40])
@pytest.mark.parametrize("in_control", [False, True])
def test_one_visitor_who_spends_wildly_does_not_decide(in_control, visits):
    usual, found = map(lift, purchases(0, 0.4, in_control, visits))
    assert (usual.verdict, usual.warnings, found.verdict) == ("better", [], "better")
    assert found.lift.value == pytest.approx(usual.lift.value, abs=0.02)
    assert "500,000" in found.warnings[0] and "caps them" in found.warnings[0]


def test_capping_makes_no_false_verdicts():
    verdicts = [lift(purchases(seed, 0.0, seed % 2 == 0)[1]).verdict for seed in range(40)]
    assert verdicts.count("cannot tell") >= 38
