"""Business rules in a request, and each slot's own chance of showing an arm."""

from collections import Counter

import numpy as np
import pytest

from linucb import Bandit
from linucb.data.requests import FreshIds, Requests

WORTH = {"a": 0.9, "b": 0.8, "c": 0.7, "d": 0.6, "e": 0.5, "f": 0.4}


def taught(**options):
    """It prefers the arms in the order of their names."""
    bandit = Bandit(1, **{"alpha": 0.0} | options)
    bandit.learn_many([*WORTH] * 10, np.ones((60, 1)), [*WORTH.values()] * 10)
    return bandit


def marginals(bandit, page, count=1):
    requests = Requests(FreshIds(count), np.ones((count, 1)))
    return bandit._state.scorer().marginals(requests, list(page), np.tile(np.arange(len(page)), (count, 1)))


def test_marginals_of_certain_and_of_uniform_pages_are_exact():
    assert marginals(taught(), "acbz").tolist() == [[1, 0, 0, 0]]
    assert marginals(taught(), "abc").tolist() == [[1, 1, 1]]
    assert marginals(taught(policy="random"), "fab") == pytest.approx(np.full((1, 3), 1 / 6))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"epsilon": 0.4}, {"policy": "thompson", "alpha": 1.0}])
def test_marginals_are_the_frequencies_of_drawn_pages(options):
    bandit, count = taught(**options), 20_000
    pages = bandit.choose_many(np.ones((count, 1)), event_ids=range(count), slots=3)
    seen = Counter((slot, shown.arm) for page in pages for slot, shown in enumerate(page.slots))
    expected = [seen[pair] / count for pair in enumerate("bac")]
    assert marginals(bandit, "bac", 2000).mean(axis=0) == pytest.approx(expected, abs=0.012)
