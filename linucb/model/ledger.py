"""The ledger: all that ridge regression needs to know of one arm's events, in a form that merges."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from linucb.data import packing
from linucb.data.arrays import Floats, Ints, pack_triangle, unpack_triangle
from linucb.data.events import Events
from linucb.data.times import NO_TIME, now
from linucb.features.changes import moved
from linucb.features.settings import Penalty

_ROWS_PER_CALL = 512  # stays in the processor's cache
# Summing x xᵀ loses about the trace of the inverse correlation matrix, as a factor of float64's precision.
_SUMMING_GUARD = 1e4
# The relative errors of a stepped θ and A⁻¹ that call for a repair.
_THETA_DRIFT, _INVERSE_DRIFT = 1e-10, 1e-8
_INFLATION = 1e5  # past it, a width from A⁻¹ has fewer than 11 digits


@dataclass(frozen=True, eq=False)
class Ledger:
    """`triangle` is R of the QR decomposition of the weighted rows `[context | reward]`, without the ridge.

    Unlike the sum of x xᵀ, R does not square the columns' condition number. Under a half-life the
    weights are those at the time `newest`.
    """

    triangle: Floats  # (dimension + 1, dimension + 1)
    count: int = 0
    weight: float = 0.0
    reward_sum: float = 0.0  # weighted
    newest: int = NO_TIME

    @classmethod
    def empty(cls, dimension: int) -> Self:
        return cls(np.zeros((dimension + 1, dimension + 1)))

    @property
    def dimension(self) -> int:
        return len(self.triangle) - 1

    def add(self, events: Events, half_life: int | None = None, rows: Ints | None = None) -> Self:
        """With the `rows` of the events, or all of them."""
        chosen = slice(None) if rows is None else rows
        # An event from a clock that runs ahead counts as of now, or it would age every other away.
        times, rewards = np.minimum(events.times[chosen], now()), events.rewards[chosen]
        newest = max(self.newest, int(times.max()))
        aged = self.aged(newest, half_life)
        weights = events.weights[chosen]
        if half_life:
            weights = weights * np.exp2((times - newest) / half_life)
        parts = partial(_weighted_parts, events.contexts, rows, rewards, weights)
        summed = _summed(parts()) if len(times) >= max(256, 4 * self.dimension) else None
        return type(self)(
            absorb(aged.triangle, map(np.column_stack, parts()) if summed is None else [summed]),
            self.count + len(times),
            aged.weight + float(weights.sum()),
            aged.reward_sum + float(weights @ rewards),
            newest,
        )

    def merge(self, other: Self, half_life: int | None = None) -> Self:
        """The ledger of both sets of events. Commutative and associative, up to rounding."""
        if other.dimension != self.dimension:
            raise ValueError(f"cannot merge ledgers of {self.dimension} and {other.dimension} features")
        newest = max(self.newest, other.newest)
        left, right = self.aged(newest, half_life), other.aged(newest, half_life)
        return type(self)(
            absorb(left.triangle, [right.triangle]),
            left.count + right.count,
            left.weight + right.weight,
            left.reward_sum + right.reward_sum,
            newest,
        )

    def aged(self, time: int, half_life: int | None) -> Self:
        """The same events with the weights that they have at `time`."""
        if not half_life or time <= self.newest:
            return self
        decay = 2.0 ** ((self.newest - time) / half_life)
        return type(self)(
            self.triangle * decay**0.5, self.count, self.weight * decay, self.reward_sum * decay, time
        )

    def agrees(self, a_inv: Floats, theta: Floats, penalty: Penalty) -> bool:
        """Whether a stepped A⁻¹ and θ still solve these events' regression. It takes O(d²).

        Errors are measured in A's own norm, so they are those of means and widths at any scale of columns.
        """
        upper, target = self.triangle[: len(theta), : len(theta)], self.triangle[: len(theta), -1]
        ridge, means = penalty.precisions[: len(theta)], penalty.means[: len(theta)]
        with np.errstate(all="ignore"):
            probe = np.cos(1 + np.arange(len(theta))) * np.sqrt(np.diagonal(a_inv))
            vectors = np.array([theta, probe])
            products = vectors @ upper.T @ upper + ridge * vectors
            gradient, error = products[0] - target @ upper - ridge * means, a_inv @ products[1] - probe
            drift = np.square(upper @ error).sum() + (ridge * error) @ error
            reward_squares = np.square(self.triangle[:, -1]).sum() + ridge @ means**2
            return bool(
                abs(gradient @ a_inv @ gradient) <= _THETA_DRIFT**2 * reward_squares
                and drift <= _INVERSE_DRIFT**2 * (probe @ products[1])
                and probe.all()
            )

    def is_well_conditioned(self, a_inv: Floats, penalty: Penalty) -> bool:
        """Whether xᵀA⁻¹x keeps enough digits. The measure is the mean variance inflation factor."""
        squares = np.square(self.triangle[:, : len(a_inv)]).sum(axis=0) + penalty.precisions[: len(a_inv)]
        return bool(squares @ np.diagonal(a_inv) <= _INFLATION * len(a_inv))

    def with_features(self, places: Ints) -> Self:
        """The same events with the features at these `places`. One at -1 is new, and was 0 in them all."""
        columns = moved(self.triangle, np.append(places, self.dimension))
        return replace(self, triangle=absorb(np.zeros((len(places) + 1,) * 2), [columns]))

    def amended(self, events: Events, rewards: Floats, half_life: int | None = None) -> Self:
        """With these `rewards` in place of those that the events were added with.

        The features' triangle U stays. Its last column z is fixed by Uᵀz = Σ w x r, and the corner by Σ w r².
        """
        weights = events.weights
        if half_life:
            weights = weights * np.exp2(np.minimum(events.times - self.newest, 0) / half_life)
        gains, triangle = weights * (rewards - events.rewards), self.triangle.copy()
        squares = np.square(triangle[:, -1]).sum() + gains @ (rewards + events.rewards)
        upper = triangle[:-1, :-1]
        sizes = np.linalg.norm(upper, axis=0)
        sizes[sizes == 0] = 1.0
        triangle[:-1, -1] += np.linalg.lstsq((upper / sizes).T, gains @ events.contexts / sizes, 1e-12)[0]
        triangle[-1, -1] = max(0.0, squares - np.square(triangle[:-1, -1]).sum()) ** 0.5
        return replace(self, triangle=triangle, reward_sum=self.reward_sum + float(gains.sum()))

    def totals(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("count", "weight", "reward_sum", "newest")}

    def to_bytes(self) -> bytes:
        return packing.pack(self.totals(), triangle=pack_triangle(self.triangle))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = packing.unpack(data)
        return cls(unpack_triangle(fields.pop("triangle")), **fields)


def _weighted_parts(
    contexts: Floats, rows: Ints | None, rewards: Floats, weights: Floats
) -> Iterator[tuple[Floats, Floats]]:
    """Contexts and rewards times the root of their weights, a few rows at a time."""
    roots = np.sqrt(weights) if (weights != 1).any() else None
    for start in range(0, len(rewards), _ROWS_PER_CALL):
        part = slice(start, start + _ROWS_PER_CALL)
        x = contexts[part] if rows is None else contexts.take(rows[part], axis=0)
        yield (x, rewards[part]) if roots is None else (x * roots[part, None], rewards[part] * roots[part])


def _summed(parts: Iterable[tuple[Floats, Floats]]) -> Floats | None:
    """A triangle that stands for many rows, by Cholesky: thrice as fast as QR, where it is as good.

    Within the guard the sum is right to 1e-12 of itself in every direction, so any sum of such blocks is too.
    """
    from scipy.linalg.blas import dgemm
    from scipy.linalg.lapack import dpotrf, dtrtri

    gram: Any = 0.0
    moments: Any = 0.0
    squares = 0.0
    with np.errstate(all="ignore"):
        for x, rewards in parts:
            # For few columns, BLAS's general product beats the symmetric one that NumPy would call.
            gram += dgemm(1.0, x.T, x.T, trans_b=True) if x.shape[1] <= 32 else x.T @ x
            moments += rewards @ x
            squares += float(rewards @ rewards)
        sizes = np.sqrt(np.diagonal(gram))
        lower, failed = dpotrf(gram / np.outer(sizes, sizes), lower=True)
        if failed:
            return None
        inverse, failed = dtrtri(lower, lower=True)
        if failed or not np.square(inverse).sum() <= _SUMMING_GUARD:
            return None
        explained = inverse @ (moments / sizes)
        triangle = np.zeros((len(gram) + 1, len(gram) + 1))
        triangle[:-1, :-1], triangle[:-1, -1] = lower.T * sizes, explained
        triangle[-1, -1] = max(0.0, squares - float(explained @ explained)) ** 0.5
    return triangle


def absorb(triangle: Floats, blocks: Iterable[Floats]) -> Floats:
    """R of `triangle` with the `blocks` of rows stacked under it."""
    from scipy.linalg.lapack import dtpqrt  # slow to import, and a process that only chooses needs none

    result = np.array(triangle, order="F")
    panel = min(len(triangle), 4 if len(triangle) <= 64 else 16)
    for rows in blocks:
        result = dtpqrt(0, panel, result, rows, overwrite_a=True)[0]
    return np.ascontiguousarray(result)


class Solution(NamedTuple):
    """Ridge regression on the first `own` columns of a triangle, whose last column is the reward."""

    theta: Floats  # (own,)
    factor: Floats  # (own, own): F, with A⁻¹ = F Fᵀ
    coupling: Floats  # (own, others): A⁻¹B, the other columns regressed on the first
    remainder: Floats  # (rows, others + 1): what the first columns leave of the others and the reward

    @property
    def a_inv(self) -> Floats:
        return self.factor @ self.factor.T


def solve(triangle: Floats, own: int, penalty: Penalty) -> Solution:
    prior = np.sqrt(penalty.precisions[:own, None]) * np.eye(own, triangle.shape[1])
    prior[:, -1] = np.diagonal(prior) * penalty.means[:own]
    stacked = np.vstack([triangle, prior])
    upper = np.asarray(np.linalg.qr(stacked, mode="r"))
    # On a triangular matrix LU does not pivot, so this is plain back substitution.
    solved = np.linalg.solve(upper[:own, :own], np.hstack([np.eye(own), upper[:own, own:]]))
    return Solution(solved[:, -1].copy(), solved[:, :own], solved[:, own:-1], upper[own:, own:])
