"""What a scorer holds of each arm, in arrays that events can step."""

import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Self

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.model.hybrid import Parts, folded, through
from linucb.model.model import Model
from linucb.model.snapshot import Snapshot
from linucb.policy import loader
from linucb.policy.arrays import (
    CENTRE,
    EPOCH,
    FACTORED,
    FRAME,
    GROWTH,
    HALF_LIFE,
    NOTES,
    PULL,
    RESIDUAL,
    RIDGE,
    ROWS,
    STATE,
    UNFOLDED,
    UNSEEN,
    UNSETTLED,
    Arms,
)

_CACHE_NUMBERS = 2**18  # of one matrix product's result, so that it stays in the processor's cache
_BY_ROW = ("thetas", "matrices", "bounds", "notes", "roots", "couplings", "items")

Estimator = tuple[Floats, Floats, bool]  # θ, the matrix, and whether that is a factor


class Terms:
    """`rows` gives an arm's row in the `arms`. The first, whose name is "", stands for any without events."""

    def __init__(self, model: Model, others: Iterable[str] = (), previous: Self | None = None) -> None:
        """For the model's arms and the `others`. Those that `previous` has are not solved again."""
        settings, shared = model.settings, model.shared
        self._model, self.rows = model, {arm: row for row, arm in enumerate({"": 0, **model.arms})}
        for arm in others:
            self.rows.setdefault(arm, len(self.rows))
        count, d, k = len(self.rows), settings.layout.dimension, settings.shared_count
        parts = (
            shared.parts("")
            if shared
            else Parts(np.empty(d), np.empty((0, 0)), np.empty((0, d)), np.empty(0))
        )
        self.arms = arms = Arms(
            np.empty((count, d)),
            np.empty((count, d, d)),
            np.empty((count, d)),
            np.zeros((count, NOTES)),
            np.empty((count, *parts.root.shape)),
            np.empty((count, *parts.coupling.shape)),
            np.empty((count, *parts.item.shape)),
            np.array(shared.factor.T, order="C") if shared else np.empty((0, 0)),
            np.zeros((3, k)),
            np.zeros(STATE),
            np.empty((5, d + k)),
            np.empty((d, d) if settings.half_life else (0, 0)),
        )
        settled = count, settings.ridge, settings.half_life or 0, model.newest, 1
        arms.state[[ROWS, RIDGE, HALF_LIFE, EPOCH, GROWTH]] = settled
        kept, solved = {}, []
        if previous and _arms_stand_alone(previous._model, model):
            same = (arm for arm in self.rows if previous._model.arms.get(arm) is model.arms.get(arm))
            kept = {self.rows[arm]: previous.rows[arm] for arm in same if arm in previous.rows}
            for name in _BY_ROW:
                for part in self._parts(np.array([*kept, *kept.values()], np.int64).reshape(2, -1).T):
                    getattr(arms, name)[part[:, 0]] = getattr(previous.arms, name)[part[:, 1]]
        for arm, row in self.rows.items():
            if row not in kept:
                self._solve(arm, row)
                solved.append(row)
        arms.state[: RESIDUAL + 1] = arms.notes[:, : RESIDUAL + 1].sum(axis=0)
        if shared:
            arms.beta[CENTRE], arms.state[RESIDUAL] = shared.beta, shared.residual
        self._finish(np.array(solved, np.int64), arms.beta[CENTRE])
        self._levelled = 1.0  # the GROWTH that every row has reached
        self.spent = 0  # how many candidates have been rated since the last event
        # Held weakly: a cycle would keep every outdated model's matrices until a full collection.
        newcomer = partial(Terms._newcomer, weakref.proxy(self))
        self._newcomers = lru_cache(maxsize=1 + _CACHE_NUMBERS * 16 // d**2)(newcomer)

    def _solve(self, arm: str, row: int) -> None:
        model, arms = self._model, self.arms
        notes = arms.notes[row]
        notes[FACTORED] = notes[FRAME] = 1.0
        if model.shared:
            arms.thetas[row], arms.roots[row], arms.couplings[row], arms.items[row] = model.shared.parts(arm)
        else:
            snapshot = model.stepped(arm)
            if arm not in model.arms and not model.settings.half_life:
                snapshot = Snapshot.unseen(arm, model.settings)
            theta, matrix = (snapshot.theta, snapshot.a_inv) if snapshot else model.estimator(arm)
            arms.thetas[row], arms.matrices[row], notes[FACTORED] = theta, matrix, snapshot is None
            if model.settings.half_life:
                notes[PULL] = np.linalg.norm(matrix @ theta)
        if arm in model.arms:
            ledger, theta = model.ledger(arm), arms.thetas[row]
            features = ledger.triangle[:, :-1]
            errors = features @ theta - ledger.triangle[:, -1]
            residual = errors @ errors + model.settings.ridge * (theta @ theta)
            sizes = np.einsum("ij,ij", features, features)
            notes[: RESIDUAL + 1] = ledger.weight, ledger.reward_sum, sizes, residual

    def _parts(self, rows: Ints) -> Iterator[Ints]:
        """So few rows that copies of their matrices are small."""
        d, k = self.arms.thetas.shape[1], len(self.arms.shared_root)
        step = max(1, _CACHE_NUMBERS // (d * (d + k)))
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def _finish(self, rows: Ints, beta: Floats | None = None) -> None:
        """Work out their bounds and, in a hybrid model, their matrices. Their thetas still lack `beta`."""
        arms = self.arms
        for part in self._parts(rows):
            if self._model.shared:
                parts = Parts(arms.thetas[part], arms.roots[part], arms.couplings[part], arms.items[part])
                arms.matrices[part] = folded(parts, arms.shared_root)
                if beta is not None:
                    arms.thetas[part] += through(parts, beta[None])[:, 0]
            a_invs, factored = arms.matrices[part], arms.notes[part, FACTORED] > 0
            a_invs[factored] = a_invs[factored].transpose(0, 2, 1) @ a_invs[factored]
            arms.bounds[part] = _diagonal_bounds(a_invs)

    def add(self, arm: str) -> int:
        """The arm's row, which is made if it has none."""
        if (row := self.rows.setdefault(arm, len(self.rows))) < self.arms.state[ROWS]:
            return row
        if row == len(self.arms.thetas):
            grown = {name: _grown(getattr(self.arms, name)) for name in _BY_ROW}
            self.arms = self.arms._replace(**grown)
        for name in _BY_ROW:
            getattr(self.arms, name)[row] = getattr(self.arms, name)[UNSEEN]
        self.arms.state[ROWS] += 1
        if self.has_item(arm):
            self._solve(arm, row)
            self._finish(np.array([row]), self.arms.beta[CENTRE])
        return row

    def has_item(self, arm: str) -> bool:
        items = self._model.settings.items
        return bool(items and arm in items.vectors)

    def spend(self, candidates: int) -> None:
        """A hybrid model is folded again once the choices since its last event have cost as much."""
        self.spent += candidates
        if self.spent > len(self.rows) * (4 + 100_000 // (len(self.arms.shared_root) ** 2 + 250)):
            self.spent = 0
            self.level()

    def level(self) -> None:
        """After events, make each row give its arm's estimates by itself again, as NumPy needs it to."""
        state = self.arms.state
        if state[UNFOLDED] or state[UNSETTLED] or state[GROWTH] > self._levelled:
            self._levelled = state[GROWTH]
            loader.catch_up()(self.arms, loader.NO_EVENTS, 0, 0, True)
        if state[UNFOLDED]:
            self._finish(np.arange(len(self.rows)))
            self._newcomers.cache_clear()
            state[UNFOLDED] = 0.0

    def estimator(self, arm: str, item: tuple[float, ...] = ()) -> Estimator:
        """`item` holds the encoded features of an arm that the item table lacks."""
        arms, row = self.arms, self.rows.get(arm, UNSEEN)
        if item or (row == UNSEEN and self.has_item(arm)):
            return self._newcomers(arm, item)
        return arms.thetas[row], arms.matrices[row], bool(arms.notes[row, FACTORED])

    def _newcomer(self, arm: str, item: tuple[float, ...]) -> Estimator:
        assert self._model.shared is not None
        arms = self.arms
        parts = self._model.shared.parts(arm, np.array(item) if item else None)
        return parts.theta + through(parts, arms.beta[CENTRE][None])[0], folded(parts, arms.shared_root), True

    def estimate(self, contexts: Floats, rows: Ints) -> tuple[Floats, Floats]:
        """The means and widths of these arms for each context: (n, rows)."""
        arms, (count, d) = self.arms, contexts.shape
        means, variances = np.empty((2, count, len(rows)))
        step = max(1, _CACHE_NUMBERS // (max(count, 1) * d))
        for first in range(0, len(rows), step):
            columns = slice(first, first + step)
            part = _as_slice(rows[columns])
            products = (contexts @ arms.matrices[part].reshape(-1, d).T).reshape(count, -1, d)
            factored, means[:, columns] = arms.notes[part, FACTORED] > 0, contexts @ arms.thetas[part].T
            if not factored.all():
                variances[:, columns] = np.einsum("nkd,nd->nk", products, contexts)
            if factored.any():
                np.copyto(variances[:, columns], np.einsum("nkd,nkd->nk", products, products), where=factored)
        return means, np.sqrt(np.maximum(variances, 0.0))


def _as_slice(rows: Ints) -> slice | Ints:
    """Which spares a copy, where the rows follow each other."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _grown(array: Floats) -> Floats:
    grown = np.empty((len(array) * 5 // 4 + 1, *array.shape[1:]))
    grown[: len(array)] = array
    return grown


def _arms_stand_alone(old: Model, new: Model) -> bool:
    """Whether an arm with an unchanged snapshot also has unchanged estimates."""
    same_age = not new.settings.half_life or old.newest == new.newest
    return old.settings is new.settings and not new.settings.hybrid and same_age


def _diagonal_bounds(a_invs: Floats) -> Floats:
    """For each A⁻¹ a diagonal that dominates it, by Gershgorin's theorem on its correlations."""
    spreads = np.sqrt(np.maximum(np.diagonal(a_invs, axis1=1, axis2=2), np.finfo(float).tiny))
    return np.asarray((np.abs(a_invs) @ (1 / spreads)[..., None])[..., 0] * spreads * (1 + 1e-9))
