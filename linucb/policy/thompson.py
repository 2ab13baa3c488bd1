"""The chance that each of several independent normal draws is the largest.

There is no closed form past two. The policy draws its choice from these very numbers, so the logged
propensity is the true one, whatever the error of the integration.
"""

import math

import numpy as np

from linucb.compiling import loop
from linucb.data.arrays import Floats

GRID_POINTS = 128
REACH = 5.5  # standard deviations; beyond lies 2e-8 of a normal's mass
_LOWEST, _HIGHEST, _STEPS = -6.0, 8.25, 256  # standard deviations, and the table's rows for each
_MANY, _NEGLIGIBLE = 4, -30.0  # candidates; the logarithm of a chance


def _taylor_table() -> Floats:
    """Four terms of ln Φ about each row's centre, good to 1e-13. Its slope h solves h' = −h (z + h)."""
    z = _LOWEST + (np.arange((_HIGHEST - _LOWEST) * _STEPS + 1) + 0.5) / _STEPS
    cdf = np.array([math.erfc(-value / 2**0.5) / 2 for value in z])
    h = [np.exp(-z * z / 2) / (2 * math.pi) ** 0.5 / cdf]
    for n in range(2):
        h.append(-(z * h[n] + (h[n - 1] if n else 0) + sum(h[i] * h[n - i] for i in range(n + 1))) / (n + 1))
    return np.column_stack([np.log(cdf), *(term / (n + 1) / _STEPS ** (n + 1) for n, term in enumerate(h))])


_TABLE = _taylor_table()


@loop
def _log_cdf(gap: float, scale: float) -> float:
    place = min(max(gap * scale - _LOWEST * _STEPS, 0.0), len(_TABLE) - 0.5)
    row = np.uint32(np.int32(place))
    t, c = place - row - 0.5, _TABLE[row]
    return c[0] + t * (c[1] + t * (c[2] + t * c[3]))  # type: ignore[no-any-return]


@loop
def _first_point(grid: Floats, offsets: Floats, spreads: Floats) -> int:
    """The largest of many draws is hardly ever low, so most of the grid can be left out."""
    low, high = 0, GRID_POINTS if len(offsets) >= _MANY else 0
    while high - low > 4:
        middle, joint = (low + high) // 2, 0.0
        for k in range(len(offsets)):
            joint += _log_cdf(grid[middle] - offsets[k], _STEPS / spreads[k])
        low, high = (middle, high) if joint < _NEGLIGIBLE else (low, middle)
    return low


@loop
def integrate(means: Floats, spreads: Floats, logs: Floats, chances: Floats) -> None:
    """It may raise the least of the `spreads`.

    The largest draw lies above `low`, and a candidate with a small spread can only win near there. So the
    grid starts at `low`, as fine as the narrowest contender needs, and widens geometrically. The chance that
    the largest draw falls in a cell is shared by how much each candidate's log CDF rises there.
    """
    count, widest, low, top, unit = len(means), 0.0, -np.inf, 0.0, np.inf
    if count == 2:
        gap = (means[0] - means[1]) / math.hypot(spreads[0], spreads[1]) / 2**0.5
        chances[0], chances[1] = math.erfc(-gap) / 2, math.erfc(gap) / 2
        return
    for k in range(count):
        widest = max(widest, spreads[k])
    for k in range(count):
        spreads[k] = max(spreads[k], 1e-7 * widest)
        low = max(low, means[k] - REACH * spreads[k])
    for k in range(count):
        chances[k] = means[k] - low  # its offset, until its chance is known
    for k in range(count):
        if chances[k] + REACH * spreads[k] > 0.0:
            top, unit = max(top, chances[k] + REACH * spreads[k]), min(unit, 8 * spreads[k])
    grid, joint, point = logs[count], logs[count + 1], 0.0
    growth = math.expm1(math.log1p(top / unit) / (GRID_POINTS - 1))
    for i in range(GRID_POINTS):
        grid[i], joint[i] = point, 0.0
        point += (point + unit) * growth
    first = _first_point(grid, chances[:count], spreads)
    grid, points = grid[first:], GRID_POINTS - first
    for k in range(count):
        if chances[k] + REACH * spreads[k] > 0.0:
            scale, offset, own = _STEPS / spreads[k], chances[k], logs[k]
            for i in range(points):
                own[i] = _log_cdf(grid[i] - offset, scale)
            for i in range(points):
                joint[i] += own[i]
    below, total = math.exp(joint[0]), 0.0
    for i in range(points - 1):
        rise, above = joint[i + 1] - joint[i], math.exp(joint[i + 1])
        grid[i], below = (above - below) / rise if rise > 0.0 else 0.0, above
    for k in range(count):
        chance = 0.0
        if chances[k] + REACH * spreads[k] > 0.0:
            for i in range(points - 1):
                chance += (logs[k, i + 1] - logs[k, i]) * grid[i]
        chances[k] = max(chance, 0.0)
        total += chances[k]
    for k in range(count):
        chances[k] /= total


@loop
def _never_called(means: Floats, spreads: Floats, logs: Floats, chances: Floats) -> None:
    pass


WITHOUT_INTEGRAL = ((integrate, _never_called),)  # the other policies then have less to compile
