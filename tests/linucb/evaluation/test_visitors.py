"""The intervals of `evaluate` where visitors return, against a known truth."""

import numpy as np
import pytest

from linucb.evaluation.estimators import Estimators
from linucb.evaluation.sums import Outcomes, Sums


def visits(seed, visitors=200, count=4000):
    """The log is uniform over two arms. Each visitor has a rate for each arm, whose mean is 0.3."""
    random = np.random.default_rng(seed)
    habits, rates = random.lognormal(size=visitors), random.beta(0.6, 1.4, (visitors, 2))
    who, arms = random.choice(visitors, count, p=habits / habits.sum()), random.integers(2, size=count)
    rewards, ones = 1.0 * (random.random(count) < rates[who, arms]), np.ones(count)
    outcomes = Outcomes(rewards, ones / 2, 1.0 * arms, 1.0 * arms, 0.3 * ones, 0.3 * ones, ones)
    return outcomes, random.integers(1, 2**52, visitors)[who]


def coverage(named, logs=200):
    """Of SNIPS, and of its difference from the logged policy."""
    held = []
    for outcomes, keys in map(visits, range(logs)):
        found = Estimators(Sums.of(outcomes, visitors=keys if named else None))
        pairs = (found.snips, 0.3), (found.difference(0.0), 0.0)
        held.append([estimate.low <= truth <= estimate.high for estimate, truth in pairs])
    return np.mean(held, axis=0)


@pytest.mark.slow
def test_the_intervals_hold_only_if_a_visitor_is_one_draw():
    assert (coverage(named=True) >= 0.95).all() and (coverage(named=False) < 0.7).all()


def test_a_visitor_is_one_draw_across_blocks():
    outcomes, keys = visits(0)
    outcomes = outcomes._replace(rewards=outcomes.rewards + 5 + np.arange(4000) // 2000)
    keys[::7] = 0
    first, second = (
        Sums.of(Outcomes(*(column[rows] for column in outcomes)), visitors=keys[rows])
        for rows in (slice(2000), slice(2000, None))
    )
    whole, merged = Estimators(Sums.of(outcomes, visitors=keys)), Estimators(first.merge(second))
    assert merged.snips == pytest.approx(whole.snips) and merged.dr == pytest.approx(whole.dr)
    assert merged.effective_sample_size == pytest.approx(outcomes.chances.sum())
