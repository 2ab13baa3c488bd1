"""An interval for a ratio of sums, Σa / Σb, that holds when a few events carry most of a sum.

Give each event a random weight E ~ Exp(1), as the Bayesian bootstrap does, and add one more event, the
most extreme that the log could have held. A bound is the quantile of ΣEa / ΣEb. For plain clicks that is
the Clopper-Pearson interval, so no clicks at all still leave room for some. The ratio is below t when
ΣE(a − tb) is below 0, and that sum is taken to be the shifted gamma with its first three cumulants. So
only sums of powers are needed, and those merge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaincinv, ndtri

from linucb.data.arrays import Floats

_EVENTS_AT_ONCE = 2048  # stays in the processor's cache


class Estimate(NamedTuple):
    value: float | None  # None where no event bears on it
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Moments:
    """Over events with k terms each: the sums of the terms, and of all products of two and of three."""

    first: Floats  # (k,)
    second: Floats  # (k, k)
    third: Floats  # (k, k, k)

    @classmethod
    def of(cls, terms: Floats) -> Self:
        """`terms` is (k, events)."""
        count = len(terms)
        left, right = np.triu_indices(count)
        products = np.zeros((len(left), count))
        for start in range(0, terms.shape[1], _EVENTS_AT_ONCE):
            part = terms[:, start : start + _EVENTS_AT_ONCE]
            products += (part[left] * part[right]) @ part.T
        third = np.empty((count, count, count))
        third[left, right] = third[right, left] = products
        return cls(terms.sum(axis=1), terms @ terms.T, third)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.first + other.first, self.second + other.second, self.third + other.third)

    def mapped(self, matrix: Floats) -> Self:
        """The moments of the terms `matrix @ terms`."""
        third = np.tensordot(matrix, matrix @ self.third @ matrix.T, 1)
        return type(self)(matrix @ self.first, matrix @ self.second @ matrix.T, third)


def ratio_interval(
    moments: Moments, extremes: Sequence[tuple[float, float]], confidence: float = 0.95
) -> Estimate:
    """For the moments of (a, b), with b ≥ 0 and Σb > 0. `extremes` are what one more event could add."""
    value = float(moments.first[0] / moments.first[1])
    level = (1 + confidence) / 2
    below, above = (
        _reach(
            moments.mapped(np.array([[sign, -sign * value], [0, 1]])),
            [(sign * (a - value * b), b) for a, b in extremes],
            level,
        )
        for sign in (-1, 1)
    )
    return Estimate(value, value - below, value + above)


def _reach(moments: Moments, extremes: Sequence[tuple[float, float]], level: float) -> float:
    """The upper bound of a ratio whose estimate is 0."""
    total = float(moments.first[1])
    aa, ab, _, bb = moments.second.ravel().tolist()
    aaa, aab, _, abb, _, _, _, bbb = moments.third.ravel().tolist()

    def quantile(t: float) -> float:
        extra = max(0.0, *(a - t * b for a, b in extremes))
        squares = aa - t * (2 * ab - t * bb) + extra**2
        cubes = aaa - t * (3 * aab - t * (3 * abb - t * bbb)) + extra**3
        return extra - t * total + _deviation(squares, cubes, level)

    step = quantile(0.0) / total
    if step <= 0:
        return 0.0
    while quantile(step) > 0:
        step *= 2
    return float(brentq(quantile, 0.0, step, xtol=1e-10 * step))


def _deviation(squares: float, cubes: float, level: float) -> float:
    """How far the quantile of ΣEc lies above its mean, given Σc² and Σc³."""
    if squares <= 0:
        return 0.0
    spread = math.sqrt(squares)
    # Only rounding takes it past 2, the skewness of a single exponential.
    skewness = max(-2.0, min(2.0, 2 * cubes / squares / spread))
    if abs(skewness) < 1e-4:
        return spread * float(ndtri(level))
    shape = 4 / skewness**2
    gamma = float(gammaincinv(shape, level if skewness > 0 else 1 - level))
    return spread * (gamma - shape) * skewness / 2
