"""The posterior of a shared-only model: one regression, whose context is a visitor crossed with an item."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from linucb.compiling import exact_loop, interpreted_as, loop
from linucb.data.arrays import Floats, Ints
from linucb.data.requests import ENTRY
from linucb.features.settings import Catalogue
from linucb.features.terms.cross import Cross, SparseContext, crossing, id_place, sparse_products
from linucb.model.learner import SHARED
from linucb.model.model import Model
from linucb.model.posteriors import arms as disjoint
from linucb.model.posteriors.arms import FACTORED, OFFERED, UNSEEN, Arms, Lineup, row_step
from linucb.model.posteriors.disjoint import Items, Posterior, end_to_end
from linucb.model.step import add

_ROW = UNSEEN + 1
_REMEMBERED_ITEMS = 2**14  # beyond those of a catalogue
_of_catalogue = WeakKeyDictionary[Catalogue, tuple[Cross, dict[str, bytes]]]()  # its items, hashed
_MANY_ITEMS = 64  # fewer share too little for their ceilings to be quicker than their scores
_FEATURES = 256  # of the items, that are known at a time
_TABLE, _FREE = 4 * _FEATURES, -2  # the size of their hash table, and what is no feature's key
_ROUNDING = 1e-9


class _Known(NamedTuple):
    """Room for what one visitor makes of the items' features, which are numbered as they are met."""

    keys: Ints  # with `codes`, a hash table from a feature's key to its number
    codes: Any
    places: Any  # (features, visitor's entries), with `values`: z, its crossing with the visitor
    values: Floats
    means: Floats  # θᵀz
    with_ids: Floats  # A⁻¹z, at the places of the ids
    pairs: Floats  # zᵀA⁻¹z' for two features, or NaN until it is needed
    own: Any  # the numbers of the features of the item in hand

    @classmethod
    def of(cls, ids: int) -> Self:
        table, square = (np.empty(_TABLE, np.int64), np.empty(_TABLE, np.uint32)), (_FEATURES, _FEATURES)
        crossings = np.empty(square, np.uint32), np.empty(square)
        rest = np.empty(_FEATURES), np.empty((_FEATURES, ids)), np.empty(square)
        return cls(*table, *crossings, *rest, np.empty(_FEATURES, np.uint32))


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
def _meet(arms: Arms, visitor: Any, item: Any, j: Any, code: int) -> None:
    """Works out what the item's feature j gives with this visitor."""
    known, first = arms.more.known, arms.more.spans[3, 0]
    with_ids, mean = known.with_ids[code], 0.0
    for place in range(len(with_ids)):
        with_ids[place] = 0.0
    for i in range(len(visitor)):
        place, sign = crossing(visitor, i, item, j, arms.more.spans)
        value = sign * visitor[i]["value"]
        known.places[code, i], known.values[code, i] = place, value
        mean += arms.thetas[_ROW, place] * value
        add(with_ids, value, arms.matrices[_ROW, place][first : first + len(with_ids)])
    known.means[code] = mean
    for other in range(code + 1):
        known.pairs[code, other] = known.pairs[other, code] = np.nan


@exact_loop
def _pair_up(known: _Known, size: int, count: int, matrix: Floats) -> None:
    """Works out those pairs of the item in hand that are not known yet."""
    for last in range(size):
        for before in range(last + 1):
            code, other = known.own[last], known.own[before]
            if np.isnan(known.pairs[code, other]):
                total = 0.0
                for i in range(count):
                    row, part = known.places[other, i], 0.0
                    for j in range(count):
                        part += matrix[row, known.places[code, j]] * known.values[code, j]
                    total += known.values[other, i] * part
                known.pairs[code, other] = known.pairs[other, code] = total


@exact_loop
def _variance(known: _Known, item: Any, among_ids: Any) -> float:
    """All but the square of the id, and a little more for rounding. NaN if a pair is not known."""
    variance = 0.0
    for j in range(np.uint64(len(item))):
        code, value = known.own[j], item[j]["value"]
        total = known.with_ids[code, among_ids] + (0.5 + _ROUNDING) * value * known.pairs[code, code]
        for before in range(j):
            total += known.pairs[code, known.own[before]] * item[before]["value"]
        variance += value * total
    return 2 * variance


@exact_loop
def _ceilings(arms: Arms, lineup: Lineup, visitor: Any, stride: int, alpha: float, out: Floats) -> bool:
    """The scores themselves, but for rounding, from what each feature and each pair of them gives.

    Items share most of their features, so each of those is crossed with the visitor only once.
    """
    known, matrix, used = arms.more.known, arms.matrices[_ROW], _FEATURES
    if arms.notes[_ROW, FACTORED] or len(visitor) > _FEATURES or len(lineup.rows) < _MANY_ITEMS:
        return False
    for k in range(len(lineup.rows)):
        item = lineup.items[lineup.item_spans[k, 0] : lineup.item_spans[k, 1]]
        if len(visitor) * len(item) > 2 * len(matrix) or len(item) > _FEATURES:
            return False
        if used + len(item) > _FEATURES:
            for place in range(_TABLE):
                known.keys[place] = _FREE
            used = 0
        own_id = np.uint32(id_place(item, arms.more.spans))
        mean, variance = arms.thetas[_ROW, own_id], 0.0
        for j in range(np.uint64(len(item))):
            key = item[j]["key"] if j else -1
            at = np.uint32(key & (_TABLE - 1))
            while known.keys[at] != key:
                if known.keys[at] == _FREE:
                    _meet(arms, visitor, item, np.int64(j), used)
                    known.keys[at], known.codes[at], used = key, used, used + 1
                else:
                    at = np.uint32((at + 1) & (_TABLE - 1))
            known.own[j] = code = known.codes[at]
            mean += item[j]["value"] * known.means[code]
        for _ in range(2 if alpha else 0):
            variance = matrix[own_id, own_id] + _variance(
                known, item, np.uint32(own_id - arms.more.spans[3, 0])
            )
            if not np.isnan(variance):
                break
            _pair_up(known, len(item), len(visitor), matrix)
        out[0, k] = mean + alpha * np.sqrt(abs(variance))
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
        self._most_hashed = _REMEMBERED_ITEMS + (len(catalogue.items) if catalogue else 0)
        if catalogue:  # hashing a large one takes far longer than solving the model
            cross, hashed = _of_catalogue.get(catalogue, (None, {}))
            self._hashed = hashed if cross == self._cross else {}
            _of_catalogue[catalogue] = self._cross, self._hashed
        same = isinstance(previous, SharedOnlyPosterior) and previous._cross == self._cross
        if same and previous and previous.catalogue is catalogue and previous.retired == self.retired:
            self._everything = previous._everything

    def _start(self) -> dict[str, tuple[int, ...]]:
        encoder = self.model.settings.encoder
        (self._cross,), totals = encoder.of_kind(Cross), np.zeros((2, encoder.dimension))
        for triangle in (self.model.ledger(key).triangle for key in self.model.arms):
            totals[:] = np.square(triangle[:, :-1]).sum(axis=0), triangle[:, -1] @ triangle[:, :-1]
        context = SparseContext.of(encoder.dimension)
        self._crossed = _Crossed(self._cross.spans, context, totals, _Known.of(self._cross.spans[3, 1]))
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
            if len(self._hashed) < self._most_hashed:
                self._hashed[arm] = item
        return item
