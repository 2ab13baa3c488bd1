"""The Sherman-Morrison step, and the few operations on arrays that it and the scorer are made of."""

import numpy as np

from linucb.compiling import interpreted_as, long_loop, loop
from linucb.data.arrays import Floats

# A step loses about this factor of float64's precision; past it the ledger is asked instead.
GUARD = 1e6
REFUSED = -1.0  # by the guard, in place of a number that cannot be negative


@interpreted_as(lambda a, b: a @ b[: len(a)])
def dot(a: Floats, b: Floats) -> float:
    """Over the length of `a`."""
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@interpreted_as(lambda out, scale, source: np.add(part := out[: len(source)], scale * source, part))
def add(out: Floats, scale: float, source: Floats) -> None:
    for j in range(len(source)):
        out[j] += scale * source[j]


@interpreted_as(lambda matrix, x, out: (y := np.dot(matrix, x[: matrix.shape[1]], out[: len(matrix)])) @ y)
def times(matrix: Floats, x: Floats, out: Floats) -> float:
    """Sets `out` to Mx, and gives ‖Mx‖²."""
    rows = len(matrix)
    for four in range(rows // 4):  # whose sums do not wait for one another
        i, a, b, c, d = 4 * four, 0.0, 0.0, 0.0, 0.0
        for j in range(matrix.shape[1]):
            a += matrix[i, j] * x[j]
            b += matrix[i + 1, j] * x[j]
            c += matrix[i + 2, j] * x[j]
            d += matrix[i + 3, j] * x[j]
        out[i], out[i + 1], out[i + 2], out[i + 3] = a, b, c, d
    for i in range(rows - rows % 4, rows):
        out[i] = dot(matrix[i], x)
    return dot(out[:rows], out)


@interpreted_as(
    lambda matrix, scale, f, out: np.dot(scale * f[: len(matrix)], matrix, out[: matrix.shape[1]])
)
def transpose_times(matrix: Floats, scale: float, f: Floats, out: Floats) -> None:
    """Sets `out` to scale · Mᵀf. It skips the rows for which f is 0."""
    for j in range(matrix.shape[1]):
        out[j] = 0.0
    for i in range(matrix.shape[0]):
        if f[i] != 0.0:
            factor = scale * f[i]
            for j in range(matrix.shape[1]):
                out[j] += matrix[i, j] * factor


@interpreted_as(lambda m, scale, f, u: np.add(m, np.outer(scale * f[: len(m)], u[: m.shape[1]]), m))
def add_outer(matrix: Floats, scale: float, f: Floats, u: Floats) -> None:
    """Adds scale · f uᵀ. It skips the rows for which f is 0, as it is for features that no event has had."""
    for i in range(matrix.shape[0]):
        if f[i] != 0.0:
            factor = scale * f[i]
            for j in range(matrix.shape[1]):
                matrix[i, j] += factor * u[j]


@interpreted_as(lambda matrix, x: np.square(matrix * x[: matrix.shape[1]]).sum())
def _squared_products(matrix: Floats, x: Floats) -> float:
    total = 0.0
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            total += (matrix[i, j] * x[j]) ** 2
    return total


@loop
def sherman_morrison(
    a_inv: Floats, theta: Floats, x: Floats, reward: float, weight: float, u: Floats
) -> bool:
    """One event's update of `a_inv` and `theta`, in place, from the first len(theta) numbers of `x`.

    `u` is room to work in. False means that the update would lose too many digits, and was not made.
    """
    d, zeros, diagonal = len(theta), 0, 0.0
    for i in range(d):
        zeros += x[i] == 0.0
        diagonal += a_inv[i, i] * x[i] * x[i]
    if 2 * zeros <= d:
        times(a_inv, x, u)
    else:  # A⁻¹ is symmetric, so a sparse x needs few of its rows
        transpose_times(a_inv, 1.0, x, u)
    v, error = dot(u[:d], x), reward - dot(theta, x)
    if not (0.0 <= weight * v <= GUARD and weight * diagonal <= GUARD * weight * v):
        return False
    # Scaling u by the root keeps the update, and so A⁻¹, exactly symmetric.
    scale = np.sqrt(weight / (1.0 + weight * v))
    for i in range(d):
        u[i] *= scale
        theta[i] += u[i] * scale * error
    add_outer(a_inv, -1.0, u, u)
    return True


@loop
def potter(factor: Floats, x: Floats, weight: float, f: Floats, u: Floats) -> float:
    """The same step in Potter's square-root form, for W with A⁻¹ = WᵀW. It leaves θ to its caller.

    Gives weight / (1 + weight · xᵀA⁻¹x), or REFUSED. It works in `f`, and leaves the old A⁻¹x in `u`.
    """
    v = weight * times(factor, x, f)
    if not (v <= GUARD and weight * _squared_products(factor, x) <= GUARD * v):
        return REFUSED
    transpose_times(factor, 1.0, f, u)
    add_outer(factor, -weight / (1.0 + v + np.sqrt(1.0 + v)), f, u)
    return weight / (1.0 + v)


@long_loop
def step_arm(
    a_inv: Floats, theta: Floats, contexts: Floats, rewards: Floats, weights: Floats, u: Floats
) -> int:
    """Step one arm through its events. Gives how many were taken before the guard refused one."""
    for event in range(len(rewards)):
        if not sherman_morrison(a_inv, theta, contexts[event], rewards[event], weights[event], u):
            return event
    return len(rewards)
