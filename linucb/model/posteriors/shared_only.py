"""The posterior of a shared-only model: one regression, whose context is a visitor crossed with an item."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from linucb.compiling import interpreted_as, loop
from linucb.data.arrays import Floats, Ints
from linucb.data.requests import ENTRY
from linucb.features.settings import Catalogue
from linucb.features.terms.cross import Cross, SparseContext, crossing, id_place, sparse_products
from linucb.model.learner import SHARED
from linucb.model.model import Model
from linucb.model.posteriors import arms as disjoint
from linucb.model.posteriors.arms import FACTORED, OFFERED, UNSEEN, Arms, Lineup, row_step
from linucb.model.posteriors.disjoint import Items, Posterior, end_to_end

_ROW = UNSEEN + 1
_REMEMBERED_ITEMS = 2**14
_MANY_ITEMS = 64  # fewer share too little for their ceilings to be quicker than their scores
_FEATURES = 256  # of the items, that are known at a time
_ROUNDING = 1e-9


class _Known(NamedTuple):
    """Room for what one visitor makes of the items' features, which are numbered as they are met."""

    keys: Ints  # with `codes`, a hash table from a feature's key to its number
    codes: Ints
    places: Any  # (features, visitor's entries), with `values`: z, its crossing with the visitor
    values: Floats
    means: Floats  # θᵀz
    pairs: Floats  # zᵀA⁻¹z' for two features, or NaN until it is needed
    own: Any  # the numbers of one item's features

    @classmethod
    def empty(cls) -> Self:
        table, square = np.empty((2, 2 * _FEATURES), np.int64), (_FEATURES, _FEATURES)
        crossings = np.empty(square, np.uint32), np.empty(square)
        rest = np.empty(_FEATURES), np.empty(square), np.empty(_FEATURES, np.uint32)
        return cls(table[0], table[1], *crossings, *rest)


class _Crossed(NamedTuple):
    spans: Ints
    context: SparseContext
    totals: Floats  # (2, dimension): an item's weight and its sum of rewards are those of its id's column
    known: _Known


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
def _code(arms: Arms, visitor: Any, item: Any, j: int, used: int) -> int:
    """The number of the item's feature j. A new one gets the next, after the `used` ones."""
    known, key = arms.more.known, item[j]["key"] if j else -1
    at = np.uint32(key & (2 * _FEATURES - 1))
    while known.codes[at] >= 0 and known.keys[at] != key:
        at = np.uint32((at + 1) & (2 * _FEATURES - 1))
    if known.codes[at] < 0:
        known.keys[at], known.codes[at], mean = key, used, 0.0
        for i in range(len(visitor)):
            place, sign = crossing(visitor, i, item, j, arms.more.spans)
            known.places[used, i], known.values[used, i] = place, sign * visitor[i]["value"]
            mean += arms.thetas[_ROW, place] * known.values[used, i]
        known.means[used] = mean
        for other in range(used + 1):
            known.pairs[used, other] = known.pairs[other, used] = np.nan
    return int(known.codes[at])


@loop
def _along(known: _Known, code: Any, count: int, row: Floats) -> float:
    """A feature's crossing with the visitor, times a row of A⁻¹."""
    total = 0.0
    for i in range(np.uint32(count)):
        total += row[known.places[code, i]] * known.values[code, i]
    return total


@loop
def _pair(known: _Known, code: Any, other: Any, count: int, matrix: Floats) -> Any:
    if np.isnan(known.pairs[code, other]):
        total = 0.0
        for i in range(count):
            total += known.values[other, i] * _along(known, code, count, matrix[known.places[other, i]])
        known.pairs[code, other] = known.pairs[other, code] = total
    return known.pairs[code, other]


@loop
def _ceilings(arms: Arms, lineup: Lineup, visitor: Any, stride: int, alpha: float, out: Floats) -> bool:
    """The scores themselves, but for rounding, from what each feature and each pair of them gives.

    Items share most of their features, so each of those is crossed with the visitor only once.
    """
    known, matrix, count, used = arms.more.known, arms.matrices[_ROW], len(visitor), _FEATURES
    if arms.notes[_ROW, FACTORED] or count > _FEATURES or len(lineup.rows) < _MANY_ITEMS:
        return False
    for k in range(len(lineup.rows)):
        item = lineup.items[lineup.item_spans[k, 0] : lineup.item_spans[k, 1]]
        if count * len(item) > 2 * len(matrix) or len(item) > _FEATURES:
            return False
        if used + len(item) > _FEATURES:
            for at in range(len(known.codes)):
                known.codes[at] = -1
            used = 0
        place = id_place(item, arms.more.spans)
        mean, squares, across = arms.thetas[_ROW, place], matrix[place, place], 0.0
        for j in range(len(item)):
            code, value = np.uint32(_code(arms, visitor, item, j, used)), item[j]["value"]
            known.own[j], used = code, max(used, np.int64(code) + 1)
            mean += value * known.means[code]
            if alpha:
                total = _along(known, code, count, matrix[place])
                for before in range(j):
                    total += _pair(known, code, known.own[before], count, matrix) * item[before]["value"]
                squares += value * value * _pair(known, code, code, count, matrix)
                across += 2 * value * total
        out[0, k] = mean + alpha * np.sqrt(abs(squares * (1 + _ROUNDING) + across))
    return True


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
        (disjoint.ceilings, _ceilings),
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
        context = SparseContext.of(encoder.dimension)
        self._crossed = _Crossed(self._cross.spans, context, totals, _Known.empty())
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
