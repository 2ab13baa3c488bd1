"""The posterior of a hybrid model, in which every event also moves β. docs/maths.md derives it."""

from typing import Any, NamedTuple

import numpy as np

from linucb.compiling import loop
from linucb.data.arrays import Floats, Ints
from linucb.model.hybrid import Parts, Shared, folded, through
from linucb.model.posteriors import arms as disjoint
from linucb.model.posteriors.arms import FACTORED, RESIDUAL, ROWS, Arms, row_estimate
from linucb.model.posteriors.disjoint import Items, Posterior, end_to_end
from linucb.model.step import REFUSED, add, add_outer, dot, potter, times

# The rows of `beta`: the β that the thetas hold, how far events have moved it since, and that times A₀.
_CENTRE, _SHIFT, _WEIGHED_SHIFT = range(3)


class _Hybrid(NamedTuple):
    roots: Floats  # these three are each arm's `Parts`
    couplings: Floats
    items: Floats
    shared_root: Floats  # S, where β's covariance is SᵀS
    beta: Floats
    unfolded: Any  # one truth value: whether events have outdated the arms' matrices


@loop
def _unexplained(arms: Arms, row: int, item: Floats, x: Floats, g: Floats) -> None:
    """Sets g to what the arm's own features leave of the shared ones, and `work[2]` to their inputs."""
    inputs, own = arms.work[2], arms.more.roots.shape[1]
    times(arms.more.couplings[row], x, inputs)
    plain = len(x) - own
    for j in range(plain):
        g[j] = inputs[j]
    for i in range(len(item)):
        for j in range(own):
            g[plain + i * own + j] = item[i] * inputs[plain + j]


@loop
def _estimate(arms: Arms, row: int, item: Floats, x: Floats) -> tuple[float, float]:
    """A candidate brings an `item` if the table lacks it, and its row then holds none."""
    more = arms.more
    if not (more.unfolded[0] or len(item)):
        return row_estimate(arms, row, x)
    g = arms.work[3][: len(more.shared_root)]
    _unexplained(arms, row, item if len(item) else more.items[row], x, g)
    mean = dot(x, arms.thetas[row]) + dot(g, more.beta[_SHIFT])
    if len(item):
        plain = len(x) - more.roots.shape[1]
        mean += dot(g[plain:], more.beta[_CENTRE][plain:])
    return mean, times(more.roots[row], x, arms.work[0]) + times(more.shared_root, g, arms.work[0])


@loop
def _recentre(arms: Arms) -> None:
    """Take β's shift into every arm's θ."""
    more = arms.more
    shift, inputs, own = more.beta[_SHIFT], arms.work[2], more.roots.shape[1]
    plain = arms.thetas.shape[1] - own
    for row in range(int(arms.state[ROWS])):
        for j in range(more.couplings.shape[1]):
            inputs[j] = shift[j] if j < plain else 0.0
        for i in range(more.items.shape[1]):
            add(inputs[plain:], more.items[row, i], shift[plain + i * own : plain + (i + 1) * own])
        for j in range(more.couplings.shape[1]):
            add(arms.thetas[row], inputs[j], more.couplings[row, j])
    for j in range(len(shift)):
        more.beta[_CENTRE, j] += shift[j]
        more.beta[_SHIFT, j] = more.beta[_WEIGHED_SHIFT, j] = 0.0


@loop
def _common_reach(arms: Arms, count: int, alpha: float) -> float:
    """β's shift has moved no mean by more than `drift` widths."""
    drift: float = np.sqrt(abs(dot(arms.more.beta[_SHIFT], arms.more.beta[_WEIGHED_SHIFT])))
    if drift > alpha / 8 and 4 * count >= arms.state[ROWS]:
        _recentre(arms)
        return alpha
    return alpha + drift


@loop
def _step(arms: Arms, row: int, x: Floats, reward: float, weight: float) -> float:
    """The arm's own features learn first, and β then learns what they leave."""
    more, theta, f, u = arms.more, arms.thetas[row], arms.work[0], arms.work[1]
    own, error = more.roots.shape[1], reward - dot(theta, x)
    g = arms.work[3][: len(more.shared_root)]
    _unexplained(arms, row, more.items[row], x, g)
    gain = potter(more.roots[row], x, weight, f, u)
    if gain == REFUSED:
        return REFUSED
    add(theta, gain * error, u[:own])
    for j in range(own, len(x)):
        u[j] = 0.0
    add_outer(more.couplings[row], -gain, arms.work[2], u)
    add(more.beta[_WEIGHED_SHIFT], gain * error, g)
    error -= dot(g, more.beta[_SHIFT])
    gain = potter(more.shared_root, g, gain, f, u)
    if gain == REFUSED:
        return REFUSED
    add(more.beta[_SHIFT], gain * error, u[: len(g)])
    more.unfolded[0] = True
    return gain * error * error


class HybridPosterior(Posterior):
    """An arm's matrix has β's uncertainty folded in, so between events it is rated as a disjoint one."""

    loops = (disjoint.estimate, _estimate), (disjoint.common_reach, _common_reach), (disjoint.step, _step)
    counts_work = True
    keeps_rows = False

    def _start(self) -> dict[str, tuple[int, ...]]:
        assert self.model.shared is not None
        self._shared: Shared = self.model.shared
        self._beta = np.zeros((3, len(self._shared.beta)))
        self._beta[_CENTRE] = self._shared.beta
        self._shared_root, self._unfolded = np.array(self._shared.factor.T, order="C"), np.zeros(1, bool)
        self._rated, self._rated_since = 0, self.events  # how many candidates, since which count of events
        _, root, coupling, item = self._shared.parts("")
        return super()._start() | {"roots": root.shape, "couplings": coupling.shape, "items": item.shape}

    def _packed(self, more: Any = ()) -> Arms:
        roots, couplings, items = (self._by_row[name] for name in ("roots", "couplings", "items"))
        return super()._packed(
            _Hybrid(roots, couplings, items, self._shared_root, self._beta, self._unfolded)
        )

    def _solve(self, arm: str, row: int) -> None:
        arms, more = self.arms, self.arms.more
        arms.thetas[row], more.roots[row], more.couplings[row], more.items[row] = self._shared.parts(arm)
        arms.notes[row, FACTORED] = True

    def _finish(self, rows: Ints, change: int = _CENTRE) -> None:
        """Their thetas still lack that row of `beta`."""
        arms, more = self.arms, self.arms.more
        for part in self._parts(rows):
            parts = Parts(arms.thetas[part], more.roots[part], more.couplings[part], more.items[part])
            arms.matrices[part] = folded(parts, more.shared_root)
            arms.thetas[part] += through(parts, more.beta[change][None])[:, 0]
        super()._finish(rows)

    def _sums(self) -> Floats:
        sums = super()._sums()
        sums[RESIDUAL] = self._shared.residual
        return sums

    def _add_rows(self, arms: Any) -> None:
        super()._add_rows(arms)
        self._solve_rows({arm: self.rows[arm] for arm in arms if arm in self.model.settings.item_vectors})

    def _items(self, names: list[str], items: Items) -> tuple[Any, Ints]:
        """An item of the table gets its row when it is first offered."""
        known = self.model.settings.item_vectors
        if known and (new := [arm for arm in dict.fromkeys(names) if arm not in self.rows and arm in known]):
            self._add_rows(new)
        if not (items and any(items)):
            return super()._items(names, items)
        own = [b"" if arm in known else item or b"" for arm, item in zip(names, items, strict=True)]
        return end_to_end(own, np.dtype(np.float64))

    def prepare(self, candidates: int) -> None:
        """The matrices are folded again once the choices since the last event have cost as much."""
        self._rated = candidates + (self._rated if self._rated_since == self.events else 0)
        self._rated_since = self.events
        cost = len(self.rows) * (4 + 100_000 // (len(self._shared_root) ** 2 + 250))
        if self._rated > cost and self._unfolded[0]:
            self._finish(np.arange(len(self.rows)), _SHIFT)
            self._beta[_CENTRE] += self._beta[_SHIFT]
            self._beta[_SHIFT:], self._unfolded[0] = 0.0, False
