"""The posterior of a disjoint model, on which the other kinds build."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any, ClassVar, NamedTuple

import numpy as np

from linucb.compiling import Replacements, kernel
from linucb.data.arrays import Floats, Ints
from linucb.features.settings import Catalogue
from linucb.model.model import Model
from linucb.model.posteriors.arms import (
    EPOCH,
    FACTORED,
    HALF_LIFE,
    NOTES,
    OFFERED,
    RIDGE,
    ROWS,
    STATE,
    SUMS,
    UNSEEN,
    Arms,
    Lineup,
    step_through,
)
from linucb.model.snapshot import Snapshot

Items = Sequence[bytes | None] | None  # each candidate's encoded features, where it brought any
_CACHE_NUMBERS = 2**18  # of a copy of some matrices, so that it stays in the processor's cache
_NO_ITEMS = np.empty(0), np.empty((0, 2), np.int64)


class Offer(NamedTuple):
    """Those of some candidates that are on offer, in order of name."""

    names: list[str]
    lineup: Lineup


class Posterior:
    """Holds each arm's θ and A⁻¹ in a row of `arms`, which events may step, and knows what is on offer."""

    loops: ClassVar[Replacements] = ()  # in place of those in `arms.py`
    counts_work: ClassVar[bool] = False  # whether it has any use for `prepare`
    keeps_rows: ClassVar[bool] = True  # whether an arm's estimates stay as they are while its snapshot does

    def __init__(self, model: Model, previous: "Posterior | None", catalogue: Catalogue | None) -> None:
        settings = model.settings
        self.model, self.catalogue, self.retired = model, catalogue, frozenset(settings.retired)
        self.events = model.events  # with those that it has been stepped through
        self.steppable = not settings.half_life or settings.prior is not None
        self.stepper = kernel(step_through, self.loops)
        self.rows = {arm: row for row, arm in enumerate(["", *model.arms])}
        self._state = np.zeros(STATE)
        self._state[[RIDGE, ROWS]] = 0.0 if settings.prior else settings.ridge, len(self.rows)
        self._state[[HALF_LIFE, EPOCH]] = settings.half_life or 0, model.newest
        self._work = np.empty((5, settings.encoder.dimension + settings.shared_count))
        self._by_row = {name: np.zeros((len(self.rows), *shape)) for name, shape in self._start().items()}
        self.arms = self._packed()
        kept = self._copy_rows(previous) if previous else set()
        self._solve_rows({arm: row for arm, row in self.rows.items() if row not in kept})
        self._state[:SUMS] = self._sums()
        self._offered = [arm for arm in self._arms_on_offer() if arm not in self.retired]
        self._joined: set[str] = set()  # the arms that have had their first events since
        self._offer_changed()

    def _start(self) -> dict[str, tuple[int, ...]]:
        """Sets up what the kind needs, and gives the shape of an arm's row in each array."""
        d = self.model.settings.encoder.dimension
        return {"thetas": (d,), "matrices": (d, d), "bounds": (d,), "notes": (NOTES,)}

    def _packed(self, more: Any = ()) -> Arms:
        rows = [self._by_row[name] for name in ("thetas", "matrices", "bounds", "notes")]
        return Arms(rows[0], rows[1], rows[2], rows[3], self._state, self._work, rows[0].shape[1], more)

    def _copy_rows(self, previous: "Posterior") -> set[int]:
        old, new = previous.model, self.model
        same_age = old.newest == new.newest or not new.settings.half_life
        if not (
            self.keeps_rows and (old.settings is new.settings or old.settings == new.settings) and same_age
        ):
            return set()
        same = [arm for arm in self.rows if arm in previous.rows and old.arms.get(arm) is new.arms.get(arm)]
        pairs = np.array([(self.rows[arm], previous.rows[arm]) for arm in same], np.int64).reshape(-1, 2)
        for name, array in self._by_row.items():
            for part in self._parts(pairs):
                array[part[:, 0]] = previous._by_row[name][part[:, 1]]
        return set(pairs[:, 0].tolist())

    def _solve_rows(self, rows: dict[str, int]) -> None:
        model, arms = self.model, self.arms
        for arm, row in rows.items():
            self._solve(arm, row)
            if arm in model.arms:
                ledger, theta = model.ledger(arm), arms.thetas[row]
                features = ledger.triangle[:, :-1]
                errors = features @ theta - ledger.triangle[:, -1]
                residual = errors @ errors + model.settings.penalty.of(theta[: model.settings.encoder.own])
                sizes = np.einsum("ij,ij", features, features)
                arms.notes[row, :SUMS] = ledger.weight, ledger.reward_sum, sizes, residual
        self._finish(np.fromiter(rows.values(), np.int64, len(rows)))

    def _solve(self, arm: str, row: int) -> None:
        """The learner's own θ and A⁻¹ serve, unless the arm has aged or A⁻¹ would keep too few digits."""
        settings, arms = self.model.settings, self.arms
        snapshot = self.model.arms.get(arm) or Snapshot.unseen(arm, settings)
        aged = settings.half_life and (settings.prior is None or snapshot.ledger.newest < self.model.newest)
        if not aged and snapshot.ledger.is_well_conditioned(snapshot.a_inv, settings.penalty):
            arms.thetas[row], arms.matrices[row] = snapshot.theta, snapshot.a_inv
        else:
            arms.thetas[row], arms.matrices[row] = self.model.estimator(arm)
            arms.notes[row, FACTORED] = True

    def _finish(self, rows: Ints) -> None:
        """Sets their bounds: a diagonal above A⁻¹, by Gershgorin's theorem on its correlations."""
        for part in self._parts(rows):
            a_invs, factored = self.arms.matrices[part], self.arms.notes[part, FACTORED] > 0
            a_invs[factored] = a_invs[factored].transpose(0, 2, 1) @ a_invs[factored]
            spreads = np.sqrt(np.maximum(np.diagonal(a_invs, axis1=1, axis2=2), np.finfo(float).tiny))
            self.arms.bounds[part] = (
                (np.abs(a_invs) @ (1 / spreads)[..., None])[..., 0] * spreads * (1 + 1e-9)
            )

    def _sums(self) -> Floats:
        return np.asarray(self.arms.notes[:, :SUMS].sum(axis=0))

    def _parts(self, rows: Ints) -> Iterator[Ints]:
        step = max(1, _CACHE_NUMBERS // (self.arms.thetas.shape[1] * self._work.shape[1]))
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def row(self, key: str) -> int:
        """For stepping through events of this key. A new arm is on offer from now on."""
        if key not in self.rows:
            self._add_rows([key])
        if not (self.catalogue or key in self.model.arms or key in self._joined or key in self.retired):
            self._joined.add(key)
            self._offered.append(key)
            self._offer_changed()
        return self.rows[key]

    def _add_rows(self, arms: Sequence[str]) -> None:
        first, count = len(self.rows), len(self.rows) + len(arms)
        self.rows.update(zip(arms, range(first, count), strict=True))
        if count > len(self.arms.thetas):
            for name, array in self._by_row.items():
                self._by_row[name] = np.zeros((count * 5 // 4, *array.shape[1:]))
                self._by_row[name][:first] = array[:first]
            self.arms = self._packed()
        for array in self._by_row.values():
            array[first:count] = array[UNSEEN]
        self._state[ROWS] = count
        self._offer_changed()

    def stepped(self, key: str) -> tuple[Floats, Floats] | None:
        """Its A⁻¹ and θ, if those are what its row holds."""
        arms, row = self.arms, self.rows[key]
        return None if arms.notes[row, FACTORED] else (arms.matrices[row].copy(), arms.thetas[row].copy())

    def _arms_on_offer(self) -> Iterable[str]:
        """For a request that lists no candidates."""
        return self.catalogue.items if self.catalogue else self.model.arms

    def _offer_changed(self) -> None:
        self._state[OFFERED] = len(self._offered)
        self._everything: Offer | None = None
        self._last: tuple[Any, Any] = None, None

    @property
    def has_offer(self) -> bool:
        return bool(self._offered)

    def offers(self, arm: str, item: bytes | None) -> bool:
        """With a catalogue, a candidate must be in it, or bring its own features."""
        return arm not in self.retired and (
            item is not None or not self.catalogue or arm in self.catalogue.items
        )

    def offer(self, names: Sequence[str] | None = None, items: Items = None) -> Offer:
        """Without `names`, every arm. The names are kept, and must not change afterwards."""
        if names is None:
            if self._everything is None:
                self._everything = self._lined_up(self._offered, None)
            return self._everything
        if items or names != self._last[0]:
            offer = self._lined_up(names, items)
            self._last = None if items else names, offer
        return self._last[1]  # type: ignore[no-any-return]

    def _lined_up(self, listed: Sequence[str], items: Items) -> Offer:
        order = sorted(range(len(listed)), key=listed.__getitem__)
        if self.retired or self.catalogue:
            order = [place for place in order if self.offers(listed[place], items[place] if items else None)]
        names = [listed[place] for place in order]
        encoded = self._items(names, [items[place] for place in order] if items else None)
        rows = np.fromiter(map(self.rows.get, names, repeat(UNSEEN)), np.int64, len(names))
        return Offer(names, Lineup(rows, np.array(order, np.int64), *encoded))

    def _items(self, names: list[str], items: Items) -> tuple[Any, Ints]:
        """A lineup's `items` and `item_spans`."""
        return _NO_ITEMS

    def prepare(self, candidates: int) -> None:
        """Is told how many candidates are about to be rated."""


def end_to_end(items: Sequence[bytes], kind: Any) -> tuple[Any, Ints]:
    """A lineup's `items`, as entries of that NumPy type, and its `item_spans`."""
    ends = np.fromiter(accumulate(map(len, items), initial=0), np.int64, len(items) + 1) // kind.itemsize
    spans = np.empty((len(items), 2), np.int64)
    spans[:, 0], spans[:, 1] = ends[:-1], ends[1:]
    return np.frombuffer(b"".join(items), kind), spans
