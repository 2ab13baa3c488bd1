"""A logged propensity is the probability with which the choice was made."""

from collections import Counter

import numpy as np
import pytest
from pytest import approx
from scipy.special import ndtr

from linucb import Bandit, make_policy
from linucb.policy.thompson import GRID_POINTS, integrate
from tests.support import random_events

DRAWS = 20_000
CANDIDATES = ["a", "b", "c", "x", "y"]


def choices(ids=range(DRAWS), alpha=1, **options):
    bandit = Bandit(2, alpha, **options)
    for event in random_events(12, 2):
        bandit.learn(event["arm"], event["context"], event["reward"])
    return bandit.choose_many(np.tile([0.6, -0.4], (len(ids), 1)), CANDIDATES, ids), bandit


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "linucb", "alpha": 9},
        {"policy": "linucb", "epsilon": 0.25},
        {"policy": "epsilon-greedy"},
        {"policy": "thompson"},
        {"policy": "thompson", "alpha": 0.5, "epsilon": 0.2},
        {"policy": "ucb1"},
        {"policy": "ucb1", "epsilon": 0.5},
        {"policy": "random"},
    ],
    ids=str,
)
def test_frequencies_agree_with_propensities(options):
    decisions, _ = choices(**options)
    logged = dict(zip(decisions.arms, decisions.propensities, strict=True))
    assert len(logged) > 1 and sum(logged.values()) == approx(1)
    for arm, count in Counter(decisions.arms).items():
        assert count / DRAWS == approx(logged[arm], abs=4 * (logged[arm] * (1 - logged[arm]) / DRAWS) ** 0.5)


def test_the_seed_and_the_id_alone_fix_a_draw():
    ids = [f"r{number}" for number in range(2000)]
    arms = choices(ids, policy="random")[0].arms
    assert list(choices(ids[::-1], policy="random")[0].arms) == list(arms[::-1])
    assert np.mean(choices(ids, policy="random", seed=1)[0].arms == arms) == approx(1 / 5, abs=0.04)


@pytest.mark.parametrize("options", [{"policy": "epsilon-greedy", "epsilon": 0}, {"policy": "thompson"}])
def test_without_exploring_the_best_mean_wins(options):
    decisions, bandit = choices(range(20), alpha=0, **options)
    best = max(bandit.scores([0.6, -0.4], CANDIDATES).values(), key=lambda rating: rating.mean)
    assert {(decision.arm, decision.propensity) for decision in decisions} == {(best.arm, 1)}


def test_epsilon_has_a_default_only_where_it_is_the_policy():
    assert [make_policy(name).epsilon for name in ("linucb", "epsilon-greedy", "thompson")] == [0, 0.1, 0]


def test_ucb1_sees_an_event_at_once():
    bandit = Bandit(1, alpha=1, policy="ucb1")
    bandit.warm_up()
    for count in range(1, 5):
        bandit.learn("a", [1], count)
        assert bandit.choose([1]).score == approx((count + 1) / 2 + (np.log(count) / count) ** 0.5)


def integrated(means, spreads):
    """Each candidate's density times the others' distributions, on a fine grid of its own."""
    z = np.linspace(-8, 8, 40_001)
    density = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    return [
        ndtr((mean + spread * z[:, None] - np.delete(means, i)) / np.delete(spreads, i)).prod(axis=1)
        @ density
        for i, (mean, spread) in enumerate(zip(means, spreads, strict=True))
    ]


def winning_chances(means, spreads):
    chances = np.empty(len(means))
    integrate(
        np.array(means, float), np.array(spreads, float), np.empty((len(means) + 2, GRID_POINTS)), chances
    )
    return chances


@pytest.mark.parametrize("seed", range(20))
def test_thompsons_chances_match_an_independent_integral(seed):
    random, count = np.random.default_rng(seed), 2 + seed % 7
    spreads = 10.0 ** random.uniform(-(seed % 4), 0, count)
    means = random.normal(size=count) * np.median(spreads)
    assert winning_chances(means, spreads) == approx(integrated(means, spreads), abs=1e-3)


@pytest.mark.parametrize(
    ("means", "spreads", "chances"),
    [
        ([3], [1], [1]),
        ([0] * 500, [1] * 500, [1 / 500] * 500),
        ([0, 0, 0], [0, 0, 1], [0.25, 0.25, 0.5]),
        ([1, 0, 0], [0, 0, 1], [0.8413, 0, 0.1587]),
        ([1e9, 0, -1e9], [10, 10, 10], [1, 0, 0]),
    ],
)
def test_thompsons_chances_at_the_edges(means, spreads, chances):
    assert winning_chances(means, spreads) == approx(chances, abs=1e-3)
