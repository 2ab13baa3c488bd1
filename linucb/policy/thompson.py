"""The chance that each of several independent normal draws is the largest.

There is no closed form past two. The policy draws its choice from these very numbers, so the logged
propensity is the true one, whatever the error of the integration.
"""

import numpy as np

from linucb.data.arrays import Floats
from linucb.policy import loader
from linucb.policy.arrays import GRID_POINTS, REACH, THOMPSON, Board

_CELLS_AT_ONCE = 2**19


def winning_chances(means: Floats, spreads: Floats) -> Floats:
    """For (n, candidates) means and standard deviations. Each row needs one spread above 0."""
    chances = np.empty(means.shape)
    if loader.compiler.is_worth(len(means), means.shape[1], 0, THOMPSON):
        logs = Board.of(means.shape[1], THOMPSON).logs
        given = (np.array(values, np.float64, order="C") for values in (means, spreads))
        loader.integrate_rows()(*given, logs, chances)
        return chances
    step = max(1, _CELLS_AT_ONCE // (GRID_POINTS * means.shape[1]))
    for start in range(0, len(means), step):
        rows = slice(start, start + step)
        chances[rows] = _integrate(means[rows], spreads[rows])
    return chances


def _integrate(means: Floats, spreads: Floats) -> Floats:
    from scipy.special import ndtr

    if means.shape[1] == 2:
        return np.asarray(ndtr((means - means[:, ::-1]) / np.hypot(spreads, spreads[:, ::-1])))
    spreads = np.maximum(spreads, 1e-7 * spreads.max(axis=1, keepdims=True))
    # The largest draw lies above `low`, and a candidate with a small spread can only win near there.
    # So the grid starts at `low`, as fine as the narrowest contender needs, and widens geometrically.
    low = (means - REACH * spreads).max(axis=1, keepdims=True)
    offsets = means - low
    tops = offsets + REACH * spreads
    contends = tops > 0
    unit = 8 * np.where(contends, spreads, np.inf).min(axis=1, keepdims=True)
    grid = unit * np.expm1(np.linspace(0, 1, GRID_POINTS) * np.log1p(tops.max(axis=1, keepdims=True) / unit))

    requests, candidates = np.nonzero(contends)
    logs = np.log(ndtr((grid[requests] - offsets[contends][:, None]) / spreads[contends][:, None]))
    joint = np.add.reduceat(logs, np.flatnonzero(np.diff(requests, prepend=-1)))
    # The chance that the largest draw falls in a cell is shared by how much each log CDF rises there.
    rises = np.diff(joint)
    mass_per_rise = np.divide(np.diff(np.exp(joint)), rises, out=np.zeros_like(rises), where=rises > 0)
    chances = np.zeros_like(means)
    chances[requests, candidates] = np.einsum("ij,ij->i", np.diff(logs), mass_per_rise[requests])
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))
