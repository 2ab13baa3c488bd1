"""The mean reward over time, from what each new model file has learned beyond the one before."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from linucb.errors import LinUCBError
from linucb.io.atomic import replacing
from linucb.model.model import Model

_MOST_PERIODS = 120
_LONGEST_PERIOD = 2**15  # seconds, so that the history goes back for 45 days
_EVENTS_IN_A_POINT = 100


class Period(NamedTuple):
    start: int  # seconds since 1970
    weight: float
    reward: float


class RewardHistory:
    """Periods of equal length, which doubles whenever they become too many."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._length = 1  # seconds
        self.periods: list[Period] = []
        with suppress(OSError, ValueError, TypeError):
            length, periods = orjson.loads(path.read_bytes())
            self._length, self.periods = int(length), [Period(*period) for period in periods]

    def add(self, old: Model, new: Model, time: float) -> None:
        weight = reward = 0.0
        for arm, snapshot in new.arms.items():
            after, before = snapshot.ledger, old.arms[arm].ledger if arm in old.arms else None
            if before is None or before.count < after.count:
                before = before and before.aged(after.newest, new.settings.half_life)
                weight += after.weight - (before.weight if before else 0.0)
                reward += after.reward_sum - (before.reward_sum if before else 0.0)
        if weight <= 0 or new.settings.encoder != old.settings.encoder:
            return
        periods = [*self.periods, Period(int(time), weight, reward)]
        periods = [period for period in periods if time - period.start < _MOST_PERIODS * _LONGEST_PERIOD]
        while time - periods[0].start >= _MOST_PERIODS * self._length:
            self._length *= 2
        sums: dict[int, Period] = {}
        for period in periods:
            start = period.start - period.start % self._length
            _, weight, reward = sums.get(start, (start, 0.0, 0.0))
            sums[start] = Period(start, weight + period.weight, reward + period.reward)
        self.periods = sorted(sums.values())
        with suppress(LinUCBError), replacing(self._path) as file:  # a full disk costs only the picture
            file.write(orjson.dumps([self._length, [list(period) for period in self.periods]]))

    def means(self) -> list[tuple[int, float]]:
        """The mean of a few events is mostly noise, so a light period joins the next, or waits for it."""
        means: list[tuple[int, float]] = []
        weight = reward = 0.0
        for period in self.periods:
            weight += period.weight
            reward += period.reward
            if weight >= _EVENTS_IN_A_POINT or (not means and period is self.periods[-1]):
                means.append((period.start, reward / weight))
                weight = reward = 0.0
        return means
