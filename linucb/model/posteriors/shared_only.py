"""The posterior of a shared-only model: one regression, whose context is a visitor crossed with an item."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from linucb.compiling import interpreted_as, loop
from linucb.data.arrays import Floats, Ints
from linucb.data.requests import ENTRY
from linucb.features.settings import Catalogue
from linucb.features.terms.cross import Cross, SparseContext, id_place, sparse_products
from linucb.model.learner import SHARED
from linucb.model.model import Model
from linucb.model.posteriors import arms as disjoint
from linucb.model.posteriors.arms import FACTORED, OFFERED, UNSEEN, Arms, row_step
from linucb.model.posteriors.disjoint import Items, Posterior, end_to_end

_ROW = UNSEEN + 1
_REMEMBERED_ITEMS = 2**14


class _Crossed(NamedTuple):
    spans: Ints
    context: SparseContext
    totals: Floats  # (2, dimension): an item's weight and its sum of rewards are those of its id's column


def _interpreted_estimate(theta: Floats, matrix: Floats, factored: float, places: Any, x: Floats) -> Any:
    products = matrix[:, places] @ x
    return theta[places] @ x, products @ products if factored else products[places] @ x


@interpreted_as(_interpreted_estimate)
def _sparse_estimate(
    theta: Floats, matrix: Floats, factored: float, places: Any, x: Floats
) -> tuple[float, float]:
    mean, variance = 0.0, 0.0
    for i in range(len(x)):
        mean += theta[places[i]] * x[i]
    for i in range(len(theta) if factored else len(x)):
        row, total = np.uint32(i) if factored else places[i], 0.0
        for j in range(len(x) if factored else i):
            total += matrix[row, places[j]] * x[j]
        variance += total * total if factored else x[i] * (2 * total + matrix[row, row] * x[i])
    return mean, variance


@loop
def _estimate(arms: Arms, row: int, item: Any, visitor: Any) -> tuple[float, float]:
    x = arms.more.context
    count = sparse_products(visitor, item, arms.more.spans, x)
    factored = arms.notes[_ROW, FACTORED]
    return _sparse_estimate(
        arms.thetas[_ROW], arms.matrices[_ROW], factored, x.places[:count], x.values[:count]
    )


@loop
def _no_ceilings(
    arms: Arms, rows: Ints, positions: Ints, x: Any, stride: int, alpha: float, out: Floats
) -> int:
    """Never called, since every candidate has an item."""
    return 0


@loop
def _totals(arms: Arms, row: int, item: Any) -> tuple[float, float]:
    place = id_place(item, arms.more.spans)
    return arms.more.totals[0, place], arms.more.totals[1, place]


@loop
def _step(arms: Arms, row: int, x: Floats, reward: float, weight: float) -> float:
    for j in range(len(x)):
        arms.more.totals[0, j] += weight * x[j] * x[j]
        arms.more.totals[1, j] += weight * x[j] * reward
    return row_step(arms, row, x, reward, weight)


class SharedOnlyPosterior(Posterior):
    loops = (
        (disjoint.estimate, _estimate),
        (disjoint.ceilings, _no_ceilings),
        (disjoint.totals, _totals),
        (disjoint.step, _step),
    )
    keeps_rows = False

    def __init__(self, model: Model, previous: Posterior | None, catalogue: Catalogue | None) -> None:
        super().__init__(model, previous, catalogue)
        self._hashed: dict[str, bytes] = {}
        # Hashing a large catalogue takes far longer than solving the model.
        same = isinstance(previous, SharedOnlyPosterior) and previous._cross == self._cross
        if same and previous and previous.catalogue is catalogue and previous.retired == self.retired:
            self._everything = previous._everything

    def _start(self) -> dict[str, tuple[int, ...]]:
        encoder = self.model.settings.encoder
        (self._cross,), totals = encoder.of_kind(Cross), np.zeros((2, encoder.dimension))
        for triangle in (self.model.ledger(key).triangle for key in self.model.arms):
            totals[:] = np.square(triangle[:, :-1]).sum(axis=0), triangle[:, -1] @ triangle[:, :-1]
        self._crossed = _Crossed(self._cross.spans, SparseContext.of(encoder.dimension), totals)
        self.rows[SHARED] = _ROW
        return super()._start()

    def _packed(self, more: Any = ()) -> Arms:
        return super()._packed(self._crossed)._replace(stride=0)

    def _finish(self, rows: Ints) -> None:
        """It needs no bounds."""

    def row(self, key: str) -> int:
        return _ROW

    def _arms_on_offer(self) -> Iterable[str]:
        return self.catalogue.items if self.catalogue else ()

    def _offer_changed(self) -> None:
        super()._offer_changed()
        self._state[OFFERED] = 0  # it counts a request's candidates alone

    def _items(self, names: list[str], items: Items) -> tuple[Any, Ints]:
        if not (items and all(items)):
            items = [
                item or self._hash(arm) for arm, item in zip(names, items or [None] * len(names), strict=True)
            ]
        return end_to_end(items, ENTRY)  # type: ignore[arg-type]

    def _hash(self, arm: str) -> bytes:
        if (item := self._hashed.get(arm)) is None:
            item = self._cross.hash_item(arm, self.catalogue.items.get(arm) if self.catalogue else None)
            if len(self._hashed) < _REMEMBERED_ITEMS:
                self._hashed[arm] = item
        return item
