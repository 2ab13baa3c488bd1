"""Whether a run's rewards have collapsed against the model's, as when a file of clicks is cut short."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from linucb.data.events import Events
from linucb.model.model import Model

_LEAST_EVENTS = 100  # a model with fewer has no usual rate
_LEAST_RUN = 10  # events; the mean of fewer is far from normal
_SIGMAS = 3.5  # chance alone gets so far once in 4,000 runs, or more seldom


class RewardSums(NamedTuple):
    weight: float = 0.0
    total: float = 0.0  # of weight × reward
    squares: float = 0.0  # of weight × reward²
    squared_weights: float = 0.0

    @classmethod
    def of_events(cls, events: Events) -> Self:
        weights, rewards = events.weights, events.rewards
        return cls(*map(float, (weights.sum(), weights @ rewards, weights @ rewards**2, weights @ weights)))

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """A ledger does not keep the squared weights, so an arm's weights are taken to be alike."""
        return cls.merged(
            cls(
                part.weight,
                part.reward_sum,
                np.square(part.triangle[:, -1]).sum(),
                part.weight**2 / part.count,
            )
            for part in map(model.ledger, model.arms)
            if part.count
        )

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        return cls(*(float(sum(column)) for column in zip(*parts, strict=True)))

    @property
    def mean(self) -> float:
        return self.total / self.weight


def collapse(run: RewardSums, usual: RewardSums, floor: float, ratio: float) -> str | None:
    """What to tell, if the run's mean reward is below that `ratio` of the usual, and by more than chance.

    Both are measured from the `floor`, which is the reward of a decision that gets none.
    """
    if run.weight**2 <= _LEAST_RUN * run.squared_weights:
        return None
    if usual.weight**2 <= _LEAST_EVENTS * usual.squared_weights or usual.mean <= floor:
        return None
    variance = max(0.0, *(part.squares / part.weight - part.mean**2 for part in (run, usual)))
    error = (variance * sum(part.squared_weights / part.weight**2 for part in (run, usual))) ** 0.5
    share = (run.mean - floor) / (usual.mean - floor)
    if share >= ratio or usual.mean - run.mean <= _SIGMAS * error:
        return None
    return (
        f"the reward rate has collapsed: this run's mean reward is {run.mean:.3g}, which is {share:.0%} of "
        f"the model's {usual.mean:.3g}. Check that the files of rewards are whole"
    )
