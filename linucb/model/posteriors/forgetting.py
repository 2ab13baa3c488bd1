"""The posterior of a disjoint model with a half-life. docs/maths.md derives it.

Old events are not made lighter, but new ones heavier. An arm is brought to the common age only when need be.
"""

from typing import Any, NamedTuple

import numpy as np

from linucb.compiling import loop
from linucb.data.arrays import Floats
from linucb.model.posteriors import arms as disjoint
from linucb.model.posteriors.arms import (
    EPOCH,
    HALF_LIFE,
    RESIDUAL,
    REWARD_SUM,
    RIDGE,
    ROWS,
    SUMS,
    WEIGHT,
    Arms,
    add_to_totals,
    row_estimate,
    row_step,
)
from linucb.model.posteriors.disjoint import Posterior
from linucb.model.step import add, dot, times, transpose_times

# The newest event weighs GROWTH times as much as one at the time EPOCH. UNSETTLED marks a stale RESIDUAL.
_GROWTH, _UNSETTLED = range(2)
_OLDEST_FRAME = 1.1  # an arm that has aged by more is brought up to date, which keeps its bound tight
_LONGEST_HOP = 1024.0  # of ageing at once, which may cost that factor of float64's precision
_MOST_GROWTH = 2.0**200
_SERIES_TERMS, _SERIES_ERROR = 6, 1e-12


class _Ages(NamedTuple):
    frames: Floats  # for each arm, the growth at which its weights are the true ones
    theta_widths: Floats  # √(θᵀA⁻¹θ), which bounds how far more ridge moves its means
    clock: Floats
    square: Floats  # room for a matrix


@loop
def _hop(arms: Arms, row: int) -> float:
    return arms.more.clock[_GROWTH] / arms.more.frames[row]  # type: ignore[no-any-return]


@loop
def _age(arms: Arms, row: int) -> None:
    """Give the arm's events their present weights, while its ridge stays. It takes O(d³)."""
    factor, theta, notes, ages = arms.matrices[row], arms.thetas[row], arms.notes[row], arms.more
    d, square = len(theta), ages.square
    f, change = arms.work[0], arms.work[1][:d]
    while ages.frames[row] < ages.clock[_GROWTH]:
        frame = min(ages.clock[_GROWTH], ages.frames[row] * _LONGEST_HOP)
        hop = frame / ages.frames[row]
        extra = arms.state[RIDGE] * (hop - 1.0)
        # With L Lᵀ = I + extra · W Wᵀ, the factor of (A + extra · I)⁻¹ is L⁻¹W.
        for i in range(d):
            for j in range(i + 1):
                rest = extra * dot(factor[i], factor[j]) - dot(square[j][:j], square[i])
                square[i, j] = np.sqrt(1.0 + rest) if i == j else rest / square[j, j]
        for i in range(d):
            for j in range(i):
                add(factor[i], -square[i, j], factor[j])
            for j in range(d):
                factor[i, j] /= square[i, i]
        times(factor, theta, f)
        transpose_times(factor, -extra, f, change)
        notes[RESIDUAL] += extra * (dot(theta, theta) + dot(theta, change))
        add(theta, 1.0, change)
        stretch = np.sqrt(hop)
        for i in range(d):
            for j in range(d):
                factor[i, j] *= stretch
        for place in range(SUMS):
            notes[place] /= hop
        ages.frames[row] = frame
    ages.theta_widths[row] = np.sqrt(times(factor, theta, f))
    # The bounds are those of `Posterior._finish`.
    for i in range(d):
        for j in range(d):
            f[j] = factor[j, i]
        transpose_times(factor, 1.0, f, square[i])
        change[i] = 1.0 / np.sqrt(square[i, i])
    for i in range(d):
        total = 0.0
        for j in range(d):
            total += abs(square[i, j]) * change[j]
        arms.bounds[row, i] = total / change[i] * (1 + 1e-9)


@loop
def _estimate(arms: Arms, row: int, item: Floats, x: Floats) -> tuple[float, float]:
    """Ageing acts as extra ridge. While that is little, a few terms of Neumann's series are exact."""
    factor, theta, hop = arms.matrices[row], arms.thetas[row], _hop(arms, row)
    first, f, y = arms.work[2], arms.work[3], arms.work[4]
    if hop <= _OLDEST_FRAME:
        mean, last = dot(theta, x), first
        variance = size = times(factor, x, first)
        for _ in range(_SERIES_TERMS):
            if (hop - 1.0) ** 2 * size <= _SERIES_ERROR**2 * variance:
                return mean, variance * hop
            transpose_times(factor, arms.state[RIDGE] * (1.0 - hop), last, y)
            size, last = times(factor, y, f), f
            mean, variance = mean + dot(theta, y), variance + dot(first[: len(x)], f)
    _age(arms, row)
    return row_estimate(arms, row, x)


@loop
def _row_reach(arms: Arms, row: int, reach: float) -> float:
    hop = _hop(arms, row)
    return reach * np.sqrt(hop) + arms.state[RIDGE] * (hop - 1.0) * arms.more.theta_widths[row]  # type: ignore[no-any-return]


@loop
def _totals(arms: Arms, row: int, item: Floats) -> tuple[float, float]:
    return arms.notes[row, WEIGHT] / _hop(arms, row), arms.notes[row, REWARD_SUM] / _hop(arms, row)


@loop
def _settle(arms: Arms) -> None:
    """Sum the arms' residuals at their common age, by the same series."""
    if not arms.more.clock[_UNSETTLED]:
        return
    total, ridge, widths = 0.0, arms.state[RIDGE], arms.more.theta_widths
    for row in range(int(arms.state[ROWS])):
        notes, theta, hop = arms.notes[row], arms.thetas[row], _hop(arms, row)
        if (hop - 1.0) ** 3 * (ridge * widths[row]) ** 2 > _SERIES_ERROR * notes[RESIDUAL]:
            _age(arms, row)
            hop = 1.0
        extra = ridge * (hop - 1.0)
        total += (notes[RESIDUAL] + extra * dot(theta, theta) - (extra * widths[row]) ** 2) / hop
    arms.state[RESIDUAL], arms.more.clock[_UNSETTLED] = total, False


@loop
def _learn(arms: Arms, row: int, x: Floats, reward: float, weight: float, time: int) -> bool:
    clock = arms.more.clock
    growth = 2.0 ** ((time - arms.state[EPOCH]) / arms.state[HALF_LIFE])
    if not growth <= _MOST_GROWTH:
        return False
    if growth > clock[_GROWTH]:
        for place in range(RESIDUAL):
            arms.state[place] *= clock[_GROWTH] / growth
        clock[_GROWTH] = growth
    if _hop(arms, row) > _OLDEST_FRAME:
        _age(arms, row)
    in_frame = weight * growth / arms.more.frames[row]
    loss = row_step(arms, row, x, reward, in_frame)
    add_to_totals(arms.notes[row], x, reward, in_frame, loss)
    add_to_totals(arms.state, x, reward, weight * growth / clock[_GROWTH], loss)
    arms.more.theta_widths[row] = np.sqrt(times(arms.matrices[row], arms.thetas[row], arms.work[0]))
    clock[_UNSETTLED] = True
    return loss >= 0.0


class ForgettingPosterior(Posterior):
    loops = (
        (disjoint.estimate, _estimate),
        (disjoint.row_reach, _row_reach),
        (disjoint.totals, _totals),
        (disjoint.settle, _settle),
        (disjoint.learn, _learn),
    )

    def _start(self) -> dict[str, tuple[int, ...]]:
        settings, self.steppable = self.model.settings, True
        self._clock = np.array([1, False], np.float64)
        self._square = np.empty((settings.encoder.dimension,) * 2)
        return super()._start() | {"frames": (), "theta_widths": ()}

    def _packed(self, more: Any = ()) -> Arms:
        return super()._packed(
            _Ages(self._by_row["frames"], self._by_row["theta_widths"], self._clock, self._square)
        )

    def _solve(self, arm: str, row: int) -> None:
        super()._solve(arm, row)
        arms = self.arms
        arms.more.frames[row] = 1.0
        arms.more.theta_widths[row] = np.linalg.norm(arms.matrices[row] @ arms.thetas[row])
