"""The arrays that a scorer shares with its compiled loops, and what their places mean."""

import math
from typing import NamedTuple, Self

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.data.limits import MAX_MAGNITUDE

UNSEEN = 0  # the row of any arm that has no events
# An arm's notes, and the first four also the model's state: Σ w, Σ w r, Σ w ‖x‖², and the ridge's least loss.
WEIGHT, REWARD_SUM, SIZES, RESIDUAL = range(4)
# Whether the arm's matrix is a factor; the GROWTH at which its weights are the true ones; and √(θᵀA⁻¹θ).
FACTORED, FRAME, PULL, NOTES = range(4, 8)
# Under a half-life, the newest event weighs GROWTH times as much as one at the time EPOCH.
ROWS, RIDGE, HALF_LIFE, EPOCH, GROWTH = range(4, 9)
# Whether events have outdated a hybrid model's `matrices`, or the RESIDUAL of a model with a half-life.
UNFOLDED, UNSETTLED, STATE = range(9, 12)
# The rows of `Arms.beta`: the β within the thetas, how far events have moved it since, and A₀ times that.
CENTRE, SHIFT, FORCE = range(3)

GREEDY, OPTIMISTIC, THOMPSON, COUNTING, UNIFORM = range(5)  # kinds of policy
TREATMENT, ANY, FIRST = range(3)  # who chooses: the policy, or a control group's baseline
UNDRAWN = -1.0  # a draw that has not been worked out, since most choices need none
UNDECIDED, GUARDED, UNSOUND = (
    -1,
    -2,
    -3,
)  # in place of a choice: it needs its draw, a rebuild, a sound context

GRID_POINTS = 128  # of Thompson sampling's integral
REACH = 5.5  # standard deviations; beyond lies 2e-8 of a normal's mass
MEAN, WIDTH, SCORE, CHANCE, MERIT, SPREAD, CEILING, PLACE, LINES = range(9)  # of `Board.lines`


class Arms(NamedTuple):
    """A row for each arm. Its mean is `thetas[row] @ x`, and its width √(xᵀMx), where its matrix M is A⁻¹.

    Where it is FACTORED, M is a factor from the ledger instead, and the width is ‖Mx‖.
    """

    thetas: Floats
    matrices: Floats
    bounds: Floats  # width² is at most bounds[row] @ x²
    notes: Floats
    roots: Floats  # these three are a hybrid model's `Parts`
    couplings: Floats
    items: Floats
    shared_root: Floats  # S, where β's covariance is SᵀS
    beta: Floats
    state: Floats
    work: Floats  # room for a few vectors
    square: Floats  # and for a matrix


class Waiting(NamedTuple):
    """Events that the ledgers have not had yet."""

    rows: Floats  # context, reward, weight, the arm's row
    times: Ints


class Rule(NamedTuple):
    """A policy as numbers."""

    kind: int
    alpha: float  # in units of the `reward_scale`, if `auto`
    auto: bool
    epsilon: float
    unit: float


class Board(NamedTuple):
    """Room to rate one request's candidates."""

    lines: Floats  # (LINES, candidates)
    logs: Floats  # (candidates + 2, GRID_POINTS), for Thompson sampling

    @classmethod
    def of(cls, count: int, kind: int) -> Self:
        return cls(np.empty((LINES, count)), np.empty((count + 2 if kind == THOMPSON else 0, GRID_POINTS)))


class Outcome(NamedTuple):
    """The answers to n requests with equally many candidates, as places among those."""

    draws: Floats  # (n, slots)
    picks: Ints  # (n, slots)
    chances: Floats  # (n, slots)
    ratings: Floats  # (n, 3): the first pick's score, mean and width
    ranked: Ints  # (n, top_k)
    ranked_ratings: Floats  # (n, top_k, 3)

    @classmethod
    def of(cls, count: int, slots: int, top_k: int) -> Self:
        page, ranking = (count, slots), (count, top_k)
        return cls(
            np.full(page, UNDRAWN),
            np.full(page, -1),
            np.empty(page),
            np.empty((count, 3)),
            np.full(ranking, -1),
            np.zeros((*ranking, 3)),
        )


def reward_scale(state: Floats) -> tuple[float, float]:
    """What alpha "auto" is a multiple of, and the part of it that is the rewards' noise.

    While every reward is 0, so is every mean, and any number gives the same choices.
    """
    noise = state[RESIDUAL] / (state[WEIGHT] + 1.0)
    if not noise > 0.0:
        return 1.0, 1.0
    level = 0.0
    if state[SIZES] > 0.0:
        level = state[RIDGE] * (state[REWARD_SUM] / state[WEIGHT]) * (state[REWARD_SUM] / state[SIZES])
    return min(math.sqrt(noise + level), MAX_MAGNITUDE / 2), math.sqrt(noise)
