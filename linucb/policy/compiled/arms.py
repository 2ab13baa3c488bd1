"""An arm's mean and width, and how an event changes them, for each kind of model. See docs/maths.md."""

import numpy as np

from linucb.data.arrays import Floats
from linucb.model.kernels import GUARD, sherman_morrison
from linucb.policy.arrays import (
    CENTRE,
    EPOCH,
    FACTORED,
    FORCE,
    FRAME,
    GROWTH,
    HALF_LIFE,
    PULL,
    RESIDUAL,
    REWARD_SUM,
    RIDGE,
    ROWS,
    SHIFT,
    SIZES,
    UNFOLDED,
    UNSETTLED,
    WEIGHT,
    Arms,
    Waiting,
)
from linucb.policy.compiled import summing

_OLDEST_FRAME = 1.1  # an arm that has aged by more is brought up to date, which keeps its bound tight
_LONGEST_HOP = 1024.0  # of ageing at once, which may cost that factor of float64's precision
_MOST_GROWTH = 2.0**200
_SERIES_TERMS, _SERIES_ERROR = 6, 1e-12


@summing
def dot(a: Floats, b: Floats) -> float:
    """Over the length of `a`."""
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@summing
def _add(target: Floats, scale: float, source: Floats) -> None:
    for j in range(len(source)):
        target[j] += scale * source[j]


@summing
def _times(matrix: Floats, x: Floats, out: Floats) -> float:
    """Sets `out` to Mx, and gives ‖Mx‖²."""
    size = 0.0
    for i in range(matrix.shape[0]):
        total = 0.0
        for j in range(matrix.shape[1]):
            total += matrix[i, j] * x[j]
        out[i] = total
        size += total * total
    return size


@summing
def _back(matrix: Floats, scale: float, f: Floats, out: Floats) -> None:
    """Sets `out` to scale · Mᵀf."""
    for j in range(matrix.shape[1]):
        out[j] = 0.0
    for i in range(matrix.shape[0]):
        _add(out, scale * f[i], matrix[i])


@summing
def _potter(arms: Arms, factor: Floats, x: Floats, weight: float) -> float:
    """The Sherman-Morrison step in Potter's square-root form, for W with A⁻¹ = WᵀW.

    Gives weight / (1 + weight · xᵀA⁻¹x), or -1 if the guard refuses. Leaves the old A⁻¹x in `work[1]`.
    """
    f, u, diagonal = arms.work[0], arms.work[1][: len(factor)], 0.0
    v = weight * _times(factor, x, f)
    for i in range(len(factor)):
        for j in range(len(factor)):
            diagonal += (factor[i, j] * x[j]) ** 2
    if not (v <= GUARD and weight * diagonal <= GUARD * v):
        return -1.0
    _back(factor, 1.0, f, u)
    shrinking = -weight / (1.0 + v + np.sqrt(1.0 + v))
    for i in range(len(factor)):
        _add(factor[i], shrinking * f[i], u)
    return weight / (1.0 + v)


@summing
def _unexplained(arms: Arms, row: int, x: Floats, g: Floats) -> None:
    """Sets g to what the arm's own features leave of the shared ones, and `work[2]` to their inputs."""
    inputs, own = arms.work[2], arms.roots.shape[1]
    _times(arms.couplings[row], x, inputs)
    plain = len(x) - own
    for j in range(plain):
        g[j] = inputs[j]
    for i in range(arms.items.shape[1]):
        for j in range(own):
            g[plain + i * own + j] = arms.items[row, i] * inputs[plain + j]


@summing
def recentre(arms: Arms) -> None:
    """Take β's shift into every arm's θ."""
    shift, inputs, own = arms.beta[SHIFT], arms.work[2], arms.roots.shape[1]
    plain = arms.thetas.shape[1] - own
    for row in range(int(arms.state[ROWS])):
        for j in range(arms.couplings.shape[1]):
            inputs[j] = shift[j] if j < plain else 0.0
        for i in range(arms.items.shape[1]):
            _add(inputs[plain:], arms.items[row, i], shift[plain + i * own : plain + (i + 1) * own])
        for j in range(arms.couplings.shape[1]):
            _add(arms.thetas[row], inputs[j], arms.couplings[row, j])
    for j in range(len(shift)):
        arms.beta[CENTRE, j] += shift[j]
        arms.beta[SHIFT, j] = arms.beta[FORCE, j] = 0.0


@summing
def _age(arms: Arms, row: int) -> None:
    """Give the arm's events their present weights, while its ridge stays. It takes O(d³)."""
    factor, theta, notes, square = arms.matrices[row], arms.thetas[row], arms.notes[row], arms.square
    d = len(theta)
    f, change = arms.work[0], arms.work[1][:d]
    while notes[FRAME] < arms.state[GROWTH]:
        frame = min(arms.state[GROWTH], notes[FRAME] * _LONGEST_HOP)
        hop = frame / notes[FRAME]
        extra = arms.state[RIDGE] * (hop - 1.0)
        # With L Lᵀ = I + extra · W Wᵀ, the factor of (A + extra · I)⁻¹ is L⁻¹W.
        for i in range(d):
            for j in range(i + 1):
                rest = extra * dot(factor[i], factor[j]) - dot(square[j][:j], square[i])
                square[i, j] = np.sqrt(1.0 + rest) if i == j else rest / square[j, j]
        for i in range(d):
            for j in range(i):
                _add(factor[i], -square[i, j], factor[j])
            for j in range(d):
                factor[i, j] /= square[i, i]
        _times(factor, theta, f)
        _back(factor, -extra, f, change)
        notes[RESIDUAL] += extra * (dot(theta, theta) + dot(theta, change))
        _add(theta, 1.0, change)
        stretch = np.sqrt(hop)
        for i in range(d):
            for j in range(d):
                factor[i, j] *= stretch
        for place in range(RESIDUAL + 1):
            notes[place] /= hop
        notes[FRAME] = frame
    notes[PULL] = np.sqrt(_times(factor, theta, f))
    # The bound is that of `terms._diagonal_bounds`.
    for i in range(d):
        for j in range(d):
            f[j] = factor[j, i]
        _back(factor, 1.0, f, square[i])
        change[i] = 1.0 / np.sqrt(square[i, i])
    for i in range(d):
        total = 0.0
        for j in range(d):
            total += abs(square[i, j]) * change[j]
        arms.bounds[row, i] = total / change[i] * (1 + 1e-9)


@summing
def _aged_estimate(arms: Arms, row: int, x: Floats) -> tuple[float, float]:
    """Ageing acts as extra ridge. While that is little, a few terms of Neumann's series are exact."""
    factor, theta, first, f, y = (
        arms.matrices[row],
        arms.thetas[row],
        arms.work[2],
        arms.work[3],
        arms.work[4],
    )
    hop = arms.state[GROWTH] / arms.notes[row, FRAME]
    if hop <= _OLDEST_FRAME:
        mean, last = dot(theta, x), first
        variance = size = _times(factor, x, first)
        for _ in range(_SERIES_TERMS):
            if (hop - 1.0) ** 2 * size <= _SERIES_ERROR**2 * variance:
                return mean, variance * hop
            _back(factor, arms.state[RIDGE] * (1.0 - hop), last, y)
            size, last = _times(factor, y, f), f
            mean, variance = mean + dot(theta, y), variance + dot(first[: len(x)], f)
    _age(arms, row)
    return dot(theta, x), _times(factor, x, f)


@summing
def estimate(arms: Arms, row: int, x: Floats) -> tuple[float, float]:
    """The arm's mean and width."""
    mean, f = dot(x, arms.thetas[row]), arms.work[0]
    if arms.state[UNFOLDED]:
        g = arms.work[3][: len(arms.shared_root)]
        _unexplained(arms, row, x, g)
        mean += dot(g, arms.beta[SHIFT])
        variance = _times(arms.roots[row], x, f) + _times(arms.shared_root, g, f)
    elif arms.notes[row, FRAME] < arms.state[GROWTH]:
        mean, variance = _aged_estimate(arms, row, x)
    else:
        variance = _times(arms.matrices[row], x, f)
        if not arms.notes[row, FACTORED]:
            variance = dot(x, f)
    return mean, np.sqrt(max(variance, 0.0))


@summing
def settle(arms: Arms) -> None:
    """Sum the arms' residuals at their common age, by the same series."""
    total = 0.0
    for row in range(int(arms.state[ROWS])):
        notes, theta = arms.notes[row], arms.thetas[row]
        hop = arms.state[GROWTH] / notes[FRAME]
        if (hop - 1.0) ** 3 * (arms.state[RIDGE] * notes[PULL]) ** 2 > _SERIES_ERROR * notes[RESIDUAL]:
            _age(arms, row)
            hop = 1.0
        extra = arms.state[RIDGE] * (hop - 1.0)
        total += (notes[RESIDUAL] + extra * dot(theta, theta) - (extra * notes[PULL]) ** 2) / hop
    arms.state[RESIDUAL], arms.state[UNSETTLED] = total, 0.0


@summing
def _step(arms: Arms, row: int, x: Floats, reward: float, weight: float) -> float:
    """Gives what the event adds to the residual, or -1 if the guard refuses it."""
    theta, u, own = arms.thetas[row], arms.work[1], arms.roots.shape[1]
    error = reward - dot(theta, x)
    if not arms.notes[row, FACTORED]:
        if not sherman_morrison(arms.matrices[row], theta, x, reward, weight, u):
            return -1.0
        return abs(weight * error * (reward - dot(theta, x)))
    factor = arms.roots[row] if own else arms.matrices[row]
    g = arms.work[3][: len(arms.shared_root)]
    if own:
        _unexplained(arms, row, x, g)
    weight = _potter(arms, factor, x, weight)
    if weight < 0.0:
        return -1.0
    _add(theta, weight * error, u[: len(factor)])
    if own:  # a hybrid model, whose β learns what the arm's own features leave
        for i in range(arms.couplings.shape[1]):
            _add(arms.couplings[row, i], -weight * arms.work[2, i], u[:own])
        _add(arms.beta[FORCE], weight * error, g)
        error -= dot(g, arms.beta[SHIFT])
        weight = _potter(arms, arms.shared_root, g, weight)
        if weight < 0.0:
            return -1.0
        _add(arms.beta[SHIFT], weight * error, u[: len(g)])
        arms.state[UNFOLDED] = 1.0
    return weight * error * error


@summing
def step_through(arms: Arms, waiting: Waiting, start: int, stop: int) -> bool:
    """False if the guard refuses an event. The arms are then of no more use."""
    d, state = arms.thetas.shape[1], arms.state
    for event in range(start, stop):
        cells = waiting.rows[event]
        x, reward, weight, row = cells[:d], cells[d], cells[d + 1], int(cells[d + 2])
        notes = arms.notes[row]
        if state[HALF_LIFE]:
            growth = 2.0 ** ((waiting.times[event] - state[EPOCH]) / state[HALF_LIFE])
            if not growth <= _MOST_GROWTH:
                return False
            if growth > state[GROWTH]:
                for place in range(RESIDUAL):
                    state[place] *= state[GROWTH] / growth
                state[GROWTH] = growth
            if state[GROWTH] > _OLDEST_FRAME * notes[FRAME]:
                _age(arms, row)
            weight *= growth / notes[FRAME]
        loss = _step(arms, row, x, reward, weight)
        if loss < 0.0:
            return False
        present = notes[FRAME] / state[GROWTH]
        for place, amount in ((WEIGHT, weight), (REWARD_SUM, weight * reward), (SIZES, weight * dot(x, x))):
            notes[place] += amount
            state[place] += amount * present
        notes[RESIDUAL] += loss
        state[RESIDUAL] += loss
        if state[HALF_LIFE]:
            notes[PULL] = np.sqrt(_times(arms.matrices[row], arms.thetas[row], arms.work[0]))
            state[UNSETTLED] = 1.0
    return True


def catch_up(arms: Arms, waiting: Waiting, start: int, stop: int, level: bool) -> bool:
    """`step_through`. To `level` is to take β's shift and the ageing into every arm."""
    if not step_through(arms, waiting, start, stop):
        return False
    if level and arms.state[UNFOLDED]:
        recentre(arms)
    if level and arms.state[HALF_LIFE]:
        for row in range(int(arms.state[ROWS])):
            if arms.notes[row, FRAME] < arms.state[GROWTH]:
                _age(arms, row)
        settle(arms)
    return True
