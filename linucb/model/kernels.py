"""The loops that run once per event or item, compiled by Numba. Importing this module is slow."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np

from linucb.data.arrays import Floats, Ints

# A step loses about this factor of float64's precision; past it the ledger is asked instead.
GUARD = 1e6

_P = ParamSpec("_P")
_R = TypeVar("_R")


def cached(function: Callable[_P, _R], **options: Any) -> Callable[_P, _R]:
    result: Callable[_P, _R]
    try:
        result = numba.njit(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # no folder for the cache is writable, as in a read-only image
        result = numba.njit(error_model="numpy", **options)(function)
    return result


def _compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    # Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
    return cached(function, fastmath={"reassoc", "contract"})


@_compiled
def sherman_morrison(
    a_inv: Floats, theta: Floats, x: Floats, reward: float, weight: float, u: Floats
) -> bool:
    """One event's update of `a_inv` and `theta`, in place, from the first len(theta) numbers of `x`.

    `u` is room to work in. False means that the update would lose too many digits, and was not made.
    """
    d = len(theta)
    v, diagonal, error = 0.0, 0.0, reward
    zeros = 0
    for i in range(d):
        zeros += x[i] == 0.0
        u[i] = 0.0
    for i in range(d):
        if 2 * zeros <= d:
            total = 0.0
            for j in range(d):
                total += a_inv[i, j] * x[j]
            u[i] = total
        elif x[i] != 0.0:  # A⁻¹ is symmetric, so a sparse x needs few of its rows
            xi = x[i]
            for j in range(d):
                u[j] += a_inv[i, j] * xi
    for i in range(d):
        v += u[i] * x[i]
        diagonal += a_inv[i, i] * x[i] * x[i]
        error -= theta[i] * x[i]
    if not (0.0 <= weight * v <= GUARD and weight * diagonal <= GUARD * weight * v):
        return False
    # Scaling u by the root keeps the update, and so A⁻¹, exactly symmetric.
    scale = np.sqrt(weight / (1.0 + weight * v))
    for i in range(d):
        u[i] *= scale
        theta[i] += u[i] * scale * error
    for i in range(d):
        ui = u[i]
        for j in range(d):
            a_inv[i, j] -= ui * u[j]
    return True


@_compiled
def step_arm(a_inv: Floats, theta: Floats, contexts: Floats, rewards: Floats, weights: Floats) -> int:
    """Step one arm through its events. Gives how many were taken before the guard refused one."""
    u = np.empty(len(theta))
    for event in range(len(rewards)):
        if not sherman_morrison(a_inv, theta, contexts[event], rewards[event], weights[event], u):
            return event
    return len(rewards)


@_compiled
def _cross(
    visitor: Ints, numbers: Floats, item: Ints, values: Floats, dimension: int, places: Any, products: Floats
) -> int:
    """Sets the places and values of a visitor's features times an item's, and last of the item's id.

    Place 0 is the intercept. Ids have the last quarter to themselves, so that many cannot drown the rest.
    """
    count, ids = len(visitor) * len(item), dimension // 4
    for i in range(len(visitor)):
        for j in range(len(item)):
            mixed = np.uint64(visitor[i]) * np.uint64(0x9E3779B97F4A7C15) ^ np.uint64(item[j] if j else 0)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            bits = np.int64(mixed >> np.uint64(32))
            place = np.uint32(bits >> 1) % np.uint32(dimension - ids - 1)
            places[i * len(item) + j] = 1 + np.int64(place) if i or j else 0
            products[i * len(item) + j] = numbers[i] * values[j] * (1 - 2 * (bits & 1))
    places[count], products[count] = dimension - ids + item[0] % ids, 1.0
    return count + 1


@_compiled
def cross(visitor: Ints, numbers: Floats, item: Ints, values: Floats, dimension: int) -> tuple[Ints, Floats]:
    places, products = (
        np.empty(len(visitor) * len(item) + 1, np.int64),
        np.empty(len(visitor) * len(item) + 1),
    )
    _cross(visitor, numbers, item, values, dimension, places, products)
    return places, products


@_compiled
def crossed_estimates(
    visitor: Ints,
    numbers: Floats,
    starts: Ints,
    keys: Ints,
    values: Floats,
    items: Ints,
    dimension: int,
    theta: Floats,
    matrix: Floats,
    factored: bool,
    out: Floats,
) -> None:
    """Sets the first rows of `out` to these items' means and widths, and the places of their ids.

    Few of a context's numbers are not 0.
    """
    most = 0
    for item in items:
        most = max(most, starts[item + 1] - starts[item])
    places, x = np.empty(len(visitor) * most + 1, np.uint32), np.empty(len(visitor) * most + 1)
    for k, item in enumerate(items):
        own, mean, variance = slice(starts[item], starts[item + 1]), 0.0, 0.0
        count = _cross(visitor, numbers, keys[own], values[own], dimension, places, x)
        for i in range(count):
            mean += theta[places[i]] * x[i]
        for i in range(len(theta) if factored else count):
            row, total = np.uint32(i) if factored else places[i], 0.0
            for j in range(count if factored else i):
                total += matrix[row, places[j]] * x[j]
            variance += total * total if factored else x[i] * (2 * total + matrix[row, row] * x[i])
        out[0, k], out[1, k], out[2, k] = mean, np.sqrt(max(variance, 0.0)), places[count - 1]
