"""A posterior as its loops see it, and a disjoint model's loops. Another kind replaces some of those."""

import math
from typing import Any, NamedTuple

import numpy as np

from linucb.compiling import exact_loop, interpreted_as, loop
from linucb.data.arrays import Floats, Ints
from linucb.data.limits import MAX_MAGNITUDE
from linucb.model.step import REFUSED, add, dot, potter, sherman_morrison, times

UNSEEN = 0  # the row of any arm that has no events
# The totals of an arm and of the model: Σ w, Σ w r, Σ w ‖x‖², and the least loss of the ridge regression.
WEIGHT, REWARD_SUM, SIZES, RESIDUAL, SUMS = range(5)
FACTORED, NOTES = SUMS, SUMS + 1  # in an arm's notes: whether its matrix is a factor
# Also in the state: how many rows and arms there are, and the time at which the rows' weights are true.
RIDGE, ROWS, OFFERED, HALF_LIFE, EPOCH, STATE = range(SUMS, SUMS + 6)
_CALIBRATED = 1 / 1.3  # under a learned prior σ × width is a standard deviation, and LinUCB adds one
_MOST_GROWTH = 1.02
_WIDE = 96  # features; with fewer, whole rows of a matrix are as quick as half of it
NO_LIMITS = np.empty((0, 0), np.int64)


class Arms(NamedTuple):
    """A row for each arm. Its mean is `thetas[row] @ x`, and its width √(xᵀMx), where its matrix M is A⁻¹.

    Where it is FACTORED, M is a factor from the ledger instead, and the width is ‖Mx‖.
    """

    thetas: Floats
    matrices: Floats
    bounds: Floats  # width² is at most bounds[row] @ x²
    notes: Floats
    state: Floats
    work: Floats  # room for a few vectors
    stride: int  # from one candidate's context to the next, where each has its own
    more: Any  # what another kind of posterior adds


class Lineup(NamedTuple):
    """The candidates of one request in order of name, or those of several end to end."""

    rows: Ints  # in the `Arms`
    positions: Ints  # where the request listed each
    items: Any  # encoded features, end to end
    item_spans: Ints  # (candidates, 2), where each one's start and stop; empty if none has any
    # Of one lineup with pins or `max_per`, whose pinned arms come last, by slot. A candidate's row is its
    # slot or -1, and then pairs of a group that it is in, or -1, and how many of that group may be chosen.
    limits: Ints = NO_LIMITS


class Waiting(NamedTuple):
    """Events that the ledgers have not had yet."""

    rows: Floats  # context, reward, weight, the arm's row
    times: Ints


@exact_loop
def reward_scale(state: Floats) -> tuple[float, float]:
    """What alpha "auto" is a multiple of, and the part of it that is the rewards' noise.

    While every reward is 0, so is every mean, and any number gives the same choices.
    """
    noise = state[RESIDUAL] / (state[WEIGHT] + 1.0)
    if not noise > 0.0:
        return 1.0, 1.0
    if state[RIDGE] == 0.0:  # a learned prior
        return min(_CALIBRATED * math.sqrt(noise), MAX_MAGNITUDE / 2), math.sqrt(noise)
    level = 0.0
    if state[SIZES] > 0.0:
        level = state[RIDGE] * (state[REWARD_SUM] / state[WEIGHT]) * (state[REWARD_SUM] / state[SIZES])
    return min(math.sqrt(noise + level), MAX_MAGNITUDE / 2), math.sqrt(noise)


@interpreted_as(lambda matrix, x: x @ matrix @ x)
def _quadratic(matrix: Floats, x: Floats) -> float:
    """xᵀMx, from half of a symmetric M, and without the rows for which x is 0."""
    total = 0.0
    for i in range(len(x)):
        if x[i] != 0.0:
            total += x[i] * (2 * dot(x[:i], matrix[i]) + matrix[i, i] * x[i])
    return total


@loop
def row_estimate(arms: Arms, row: int, x: Floats) -> tuple[float, float]:
    if len(x) >= _WIDE and not arms.notes[row, FACTORED]:
        return dot(x, arms.thetas[row]), _quadratic(arms.matrices[row], x)
    variance = times(arms.matrices[row], x, arms.work[0])
    if not arms.notes[row, FACTORED]:
        variance = dot(x, arms.work[0])
    return dot(x, arms.thetas[row]), variance


@loop
def row_step(arms: Arms, row: int, x: Floats, reward: float, weight: float) -> float:
    """Gives what the event adds to the residual, or REFUSED."""
    theta, u = arms.thetas[row], arms.work[1]
    error = reward - dot(theta, x)
    if not arms.notes[row, FACTORED]:
        if not sherman_morrison(arms.matrices[row], theta, x, reward, weight, u):
            return REFUSED
        return abs(weight * error * (reward - dot(theta, x)))
    gain = potter(arms.matrices[row], x, weight, arms.work[0], u)
    if gain == REFUSED:
        return REFUSED
    add(theta, gain * error, u[: len(theta)])
    return gain * error * error


@loop
def add_to_totals(totals: Floats, x: Floats, reward: float, weight: float, loss: float) -> None:
    totals[WEIGHT] += weight
    totals[REWARD_SUM] += weight * reward
    totals[SIZES] += weight * dot(x, x)
    totals[RESIDUAL] += loss


@loop
def step_through(arms: Arms, waiting: Waiting, start: int, stop: int) -> bool:
    """False if the guard refuses an event. The arms are then of no more use."""
    d = arms.thetas.shape[1]
    for event in range(start, stop):
        cells = waiting.rows[event]
        if not learn(arms, int(cells[d + 2]), cells[:d], cells[d], cells[d + 1], waiting.times[event]):
            return False
    return True


def _interpreted_bounds(arms: Arms, rows: Ints, positions: Ints, x: Floats, stride: int, out: Floats) -> None:
    contexts = x.reshape(-1, arms.stride)[positions] if stride else x
    out[0, : len(rows)] = (arms.thetas[rows] * contexts).sum(axis=1)
    out[1, : len(rows)] = (arms.bounds[rows] * contexts**2).sum(axis=1)


@interpreted_as(_interpreted_bounds)
def _means_and_bounds(arms: Arms, rows: Ints, positions: Ints, x: Floats, stride: int, out: Floats) -> None:
    for k in range(len(rows)):
        # Unsigned, so that no index is checked for counting from the end.
        row, start, mean, bound = np.uint64(rows[k]), np.uint64(positions[k] * stride), 0.0, 0.0
        for j in range(np.uint64(arms.stride)):
            value = x[start + np.uint64(j)]
            mean += arms.thetas[row, j] * value
            bound += arms.bounds[row, j] * value * value
        out[0, k], out[1, k] = mean, bound


# The loops from here on are those that another kind of posterior may replace.


@loop
def estimate(arms: Arms, row: int, item: Any, x: Floats) -> tuple[float, float]:
    """A candidate's mean, and the square of its width."""
    return row_estimate(arms, row, x)


@loop
def ceilings(arms: Arms, lineup: Lineup, x: Floats, stride: int, alpha: float, out: Floats) -> bool:
    """Sets `out[0]` to a bound on each mean + α·width, at the cost of d and not d². False if it has none."""
    if len(lineup.item_spans):
        return False
    rows = lineup.rows
    reach = common_reach(arms, len(rows), alpha)
    _means_and_bounds(arms, rows, lineup.positions, x, stride, out)
    for k in range(len(rows)):
        out[0, k] += row_reach(arms, rows[k], reach) * np.sqrt(out[1, k])
    return True


@loop
def common_reach(arms: Arms, count: int, alpha: float) -> float:
    """How many of its bounds a score may lie above the mean that its row gives."""
    return alpha


@loop
def row_reach(arms: Arms, row: int, reach: float) -> float:
    return reach


@loop
def totals(arms: Arms, row: int, item: Any) -> tuple[float, float]:
    """A candidate's weight and its sum of rewards."""
    return arms.notes[row, WEIGHT], arms.notes[row, REWARD_SUM]


@loop
def settle(arms: Arms) -> None:
    """Bring the model's RESIDUAL up to date."""


@loop
def learn(arms: Arms, row: int, x: Floats, reward: float, weight: float, time: int) -> bool:
    """Under a half-life, newer events weigh more. A learned prior should too, and may lag by a fiftieth."""
    if arms.state[HALF_LIFE]:
        growth = 2.0 ** ((time - arms.state[EPOCH]) / arms.state[HALF_LIFE])
        if not growth <= _MOST_GROWTH:
            return False
        weight *= growth
    loss = step(arms, row, x, reward, weight)
    add_to_totals(arms.notes[row], x, reward, weight, loss)
    add_to_totals(arms.state, x, reward, weight, loss)
    return loss >= 0.0


@loop
def step(arms: Arms, row: int, x: Floats, reward: float, weight: float) -> float:
    return row_step(arms, row, x, reward, weight)
