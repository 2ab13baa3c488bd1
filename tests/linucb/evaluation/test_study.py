"""The intervals and the verdict against known truth."""

import pytest

from tests.evaluation_study import DIFFERENT, ESTIMATES, NO_BETTER, Shelf


@pytest.mark.parametrize("name", NO_BETTER)
@pytest.mark.slow
def test_intervals_cover_and_an_equal_policy_is_seldom_preferred(name):
    world = NO_BETTER[name]
    # Where clicks are common the intervals are tight, and it takes more runs to tell 95% from 93%.
    shares = world.study(runs=1000 if world.rate == 0.3 else 200)
    assert min(shares[estimate] for estimate in ESTIMATES) >= 0.93
    assert max(shares["better"], shares["worse"]) <= 0.05


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_clear_difference_on_an_ample_log_is_found(name):
    world = DIFFERENT[name]
    right, wrong = ("better", "worse") if world.lift > 1 else ("worse", "better")
    shares = world.study(runs=60)
    assert shares[right] >= 0.9
    assert shares[wrong] == 0


@pytest.mark.slow
def test_random_pages_tell_twice_the_clicks_from_an_equal_policy():
    equal, twice = (Shelf(lift=lift).study(runs=40) for lift in (1, 2))
    assert twice["better"] >= 0.9 and equal["better"] <= 0.05
    assert min(shares[estimate] for shares in (equal, twice) for estimate in ESTIMATES) >= 0.9
