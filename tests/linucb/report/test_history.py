"""The reward over time."""

import numpy as np
import pytest

from linucb import Bandit
from linucb.io.store import ModelStore
from linucb.report.history import Period, RewardHistory


def model_of(bandit, folder):
    bandit.save(folder / "model.avro")
    return ModelStore(folder / "model.avro").load()


@pytest.mark.slow
@pytest.mark.parametrize("half_life", [None, "1h"])
def test_each_period_has_the_mean_of_its_own_rewards(tmp_path, half_life):
    bandit, history, chance = (
        Bandit(1, half_life=half_life),
        RewardHistory(tmp_path / "h"),
        np.random.default_rng(0),
    )
    old, batches = model_of(bandit, tmp_path), {}
    for time in range(1024, 1024 + 6000, 40):
        batches[time] = chance.normal(time, size=3)
        bandit.learn_many(chance.integers(6, size=3), np.ones((3, 1)), batches[time], timestamps=[time] * 3)
        history.add(old, old := model_of(bandit, tmp_path), time)
    history.add(old, model_of(Bandit(1), tmp_path), 8000)  # a roll back has learned nothing
    assert len(history.periods) == 94 and RewardHistory(tmp_path / "h").periods == history.periods
    for start, weight, reward in history.periods:
        own = np.concatenate([batch for time, batch in batches.items() if start <= time < start + 64])
        assert (weight, reward / weight) == pytest.approx((len(own), own.mean()))


@pytest.mark.parametrize(
    ("periods", "means"),
    [
        ([], []),
        ([(1, 10, 1), (2, 10, 3)], [(2, 0.2)]),
        ([(1, 60, 6), (2, 40, 24), (3, 200, 100), (4, 5, 5)], [(2, 0.3), (3, 0.5)]),
    ],
)
def test_a_light_period_joins_the_next_or_waits_for_it(tmp_path, periods, means):
    history = RewardHistory(tmp_path / "h")
    history.periods = [Period(*period) for period in periods]
    assert history.means() == means
