"""What a request's rules leave of its candidates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from linucb.data.arrays import Bools, Ints
from linucb.data.rules import Rules, bad_rule
from linucb.data.values import Features
from linucb.errors import BadRecord
from linucb.features.cells import category, flatten, tags
from linucb.features.settings import Catalogue
from linucb.model.posteriors.arms import NO_LIMITS, Lineup

_Cells = dict[str, dict[str, list[Any]]]  # by field and arm
_of_catalogue = WeakKeyDictionary[Catalogue, _Cells]()


def _cells(items: Mapping[str, Features]) -> _Cells:
    """The numbers of a list count as its tags."""
    found: _Cells = defaultdict(dict)
    for arm, features in items.items():
        for name, cell in flatten(features).items():
            field = name.rpartition("[")[0] if name.endswith("]") and name not in features else name
            found[field].setdefault(arm, []).append(cell)
    return dict(found)


class _Column(NamedTuple):
    numbers: dict[str, int]  # of each category
    codes: Ints  # (candidates, tags), with -1 past a candidate's last


class Left(NamedTuple):
    places: Ints  # among the candidates, with the pinned ones last
    limits: Ints  # as in a `Lineup`

    def of(self, lineup: Lineup) -> Lineup:
        spans = lineup.item_spans[self.places] if len(lineup.item_spans) else lineup.item_spans
        return Lineup(
            lineup.rows[self.places], lineup.positions[self.places], lineup.items, spans, self.limits
        )

    def for_top_slot(self) -> Ints:
        if not len(self.limits):
            return self.places
        free = int((self.limits[:, 0] < 0).sum())
        is_pinned = not free or (self.limits[:, 0] == 0).any()
        return self.places[free : free + 1] if is_pinned else self.places[:free]


class Shelf:
    """Some candidates, whose fields are read once for all the requests that have those candidates."""

    def __init__(
        self, names: Sequence[str], catalogue: Catalogue | None, features: Mapping[str, Features]
    ) -> None:
        """The `features` that a candidate brings take the place of the catalogue's."""
        self.names, self.catalogue, self.features = names, catalogue, features
        self._places = {arm: place for place, arm in enumerate(names)}
        self._columns: dict[tuple[str, bool], _Column] = {}

    def left_by(self, rules: Rules, retired: Set[str] = frozenset()) -> Left:
        allowed, pinned = np.ones(len(self.names), bool), [self._pinned(arm, retired) for _, arm in rules.pin]
        allowed[[self._places[arm] for arm in rules.exclude if arm in self._places] + pinned] = False
        for field, values in rules.where:
            allowed &= self._having(field, values)
        limits = NO_LIMITS
        if rules.pin or rules.max_per:
            limits = self._limits(rules, pinned)
            allowed &= (limits[:, 2::2] > 0).all(axis=1)
        places = np.append(np.flatnonzero(allowed), np.array(pinned, np.int64))
        if not len(places):
            raise BadRecord("no_candidates", "the request's exclude and where leave nothing to show")
        return Left(places, limits[places] if len(limits) else limits)

    def _pinned(self, arm: str, retired: Set[str]) -> int:
        if arm in retired:
            raise bad_rule(f"the pinned arm {arm!r:.60} is retired")
        if arm not in self._places:
            raise bad_rule(f"the pinned arm {arm!r:.60} is not among the candidates on offer")
        return self._places[arm]

    def _having(self, field: str, values: Sequence[str]) -> Bools:
        numbers, codes = self._column(field, split=True)
        wanted = np.zeros(len(numbers) + 1, bool)
        wanted[[numbers[key] for key in map(category, values) if key in numbers]] = True
        return np.asarray(wanted[codes].any(axis=1))

    def _limits(self, rules: Rules, pinned: list[int]) -> Ints:
        """The pinned arms take their groups' room first, wherever on the page they are."""
        parts, first = [np.full((len(self.names), 1), -1)], 0
        for field, most in rules.max_per:
            numbers, codes = self._column(field, split=False)
            taken = codes[pinned][codes[pinned] >= 0]
            rooms = most - np.bincount(taken, minlength=len(numbers) + 1)
            groups = np.where(codes < 0, -1, codes + first)
            parts.append(np.stack([groups, rooms[codes]], axis=2).reshape(len(codes), 2 * codes.shape[1]))
            first += len(numbers)
        limits = np.hstack(parts)
        limits[pinned] = -1
        limits[pinned, 0] = [slot for slot, _ in rules.pin]
        return limits

    @cached_property
    def _fields(self) -> tuple[_Cells, _Cells]:
        """The candidates' own, and the catalogue's."""
        if self.catalogue and self.catalogue not in _of_catalogue:
            _of_catalogue[self.catalogue] = _cells(self.catalogue.items)
        return _cells(self.features), _of_catalogue[self.catalogue] if self.catalogue else {}

    def _column(self, field: str, split: bool) -> _Column:
        """If `split`, text such as `sale, new` is each of its parts as well as itself."""
        if (column := self._columns.get((field, split))) is not None:
            return column
        own, listed = self._fields
        if field not in own and field not in listed:
            known = ", ".join(repr(name[:40]) for name in sorted({*own, *listed})[:12])
            cure = f"they have {known}" if known else "give a catalogue, or candidates with their features"
            raise bad_rule(f"no item has the field {field!r:.60}; {cure}")
        numbers: dict[str, int] = {}
        rows = []
        for arm in self.names:
            cells = (own if arm in self.features else listed).get(field, {}).get(arm, ())
            keys = {key for cell in cells for parted in {False, split} for key in tags(cell, parted)}
            rows.append([numbers.setdefault(key, len(numbers)) for key in keys])
        width = max(map(len, rows), default=0)
        codes = np.array([row + [-1] * (width - len(row)) for row in rows], np.int64)
        self._columns[field, split] = column = _Column(numbers, codes.reshape(len(rows), width))
        return column
