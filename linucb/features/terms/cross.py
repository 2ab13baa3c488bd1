"""A shared-only model's term: each of the visitor's features times each of the item's, and the item's id.

A model file depends on every hash here. docs/model-file.md spells them out.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import pairwise
from numbers import Real
from struct import Struct
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.compiling import kernel, loop
from linucb.data.arrays import Floats, Ints
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.requests import ENTRY
from linucb.data.values import ROW_NUMBERS, Features, as_number, as_text, category_key, plain_name
from linucb.errors import BadRecord, UsageError
from linucb.features.term import Source, Term

DEFAULT_DIMENSION = 512
MAX_VALUES = 2048  # of a visitor or an item, once flattened
entry = Struct("=qd").pack
_VISITOR, ITEM, _ID = range(3)  # seeds
_ROW_NUMBERS = tuple(map(plain_name, ROW_NUMBERS))


@dataclass(frozen=True)
class Cross(Term):
    kind = "cross"
    order = 6
    named = False
    option = "--shared-only"
    grouped: ClassVar[bool] = False  # whether each kind of product has places of its own

    dimension: int = DEFAULT_DIMENSION
    visitor: tuple[str, ...] = ()  # patterns of the visitor's fields; none means all
    labels: tuple[str, ...] = ()  # patterns of the fields whose numbers are categories

    def __post_init__(self) -> None:
        object.__setattr__(self, "visitor", tuple(self.visitor))
        object.__setattr__(self, "labels", tuple(self.labels))
        if self.dimension < 8:
            raise UsageError(f"a shared-only model needs 8 hashed features or more, not {self.dimension}")

    @property
    def size(self) -> int:
        return self.dimension

    @property
    def names(self) -> list[str]:
        return [f"#{i}" for i in range(self.dimension)]

    @property
    def keys(self) -> list[Hashable]:
        return [(self.kind, self.dimension, i) for i in range(self.dimension)]

    def encode(self, source: Source, out: Floats) -> None:
        """A visitor alone has no entries. With an item, `add` gives them."""

    def add(self, visitor: bytes, item: bytes, out: Floats) -> None:
        entries = np.frombuffer(visitor, ENTRY), np.frombuffer(item, ENTRY)
        seconds = 5e-6 * len(entries[0]) * len(entries[1])
        kernel(_add_products).run_block(seconds, *entries, self.spans, out)

    @cached_property
    def spans(self) -> Ints:
        """The first place and the number of places for the visitor alone, the item alone, both, and ids."""
        starts = [*group_starts(self.dimension), self.dimension]
        spans = [(low, high - low) for low, high in pairwise(starts)]
        return np.array(spans if self.grouped else [(1, starts[3] - 1)] * 3 + spans[3:], np.int64)

    @property
    def groups(self) -> list[str]:
        ids = self.dimension // 4
        return ["constant", *["visitor and item"] * (self.dimension - ids - 1), *["item's id"] * ids]

    def is_label(self, name: str) -> bool:
        return any(fnmatchcase(name, label) for label in self.labels)

    def visitor_fields(self, request: Features, others: frozenset[str]) -> dict[str, Any]:
        """Those of a request's fields that are wanted, by their plain names. The `others` never are."""
        fields = {plain_name(str(name)): value for name, value in request.items()}
        while self.visitor and (opened := [name for name in fields if self._reaches_into(name, fields)]):
            for name in opened:
                fields |= {f"{name}.{plain_name(str(key))}": value for key, value in fields.pop(name).items()}
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in others and self._wants(name)
        }

    def _wants(self, name: str) -> bool:
        if not self.visitor:
            return not name.startswith(_ROW_NUMBERS)
        return name in self._exact or any(fnmatchcase(name, pattern) for pattern in self.visitor)

    @cached_property
    def _exact(self) -> frozenset[str]:
        return frozenset(self.visitor)

    def _reaches_into(self, name: str, fields: Features) -> bool:
        """Whether this is an object of which some fields are wanted, and not all."""
        inner = isinstance(fields[name], Mapping) and any(p.startswith(f"{name}.") for p in self.visitor)
        return inner and not self._wants(name)

    def hash_visitor(self, fields: Features) -> bytes:
        return self._hashed(fields, _VISITOR, 0)

    def hash_item(self, arm: str, features: Features | None) -> bytes:
        return self._hashed(features or {}, ITEM, key_of(_ID, arm, ""))

    def _hashed(self, features: Features, seed: int, first: int) -> bytes:
        entries = [entry(first, 1.0), *self._entries(features, seed)]
        if len(entries) > MAX_VALUES + 1:
            raise BadRecord(
                "record_too_large", f"a visitor or an item may have {MAX_VALUES:,} feature values"
            )
        return b"".join(entries)

    def _entries(self, features: Features, seed: int) -> list[bytes]:
        entries: list[bytes] = []
        self._flatten(features.items(), "", seed, entries)
        return entries

    def _flatten(self, fields: Iterable[tuple[Any, Any]], prefix: str, seed: int, out: list[bytes]) -> None:
        for field, value in fields:
            kind = type(value)
            if kind is str:
                if value:
                    out.append(entry(key_of(seed, prefix, field, value), 1.0))
            elif (kind is float or kind is int) and abs(value) <= MAX_MAGNITUDE and not self.labels:
                if value:
                    out.append(entry(key_of(seed, prefix, field), value))
            elif value is not None:
                self._flatten_other(value, prefix + plain_name(str(field)), seed, out)

    def _flatten_other(self, value: Any, name: str, seed: int, out: list[bytes]) -> None:
        if isinstance(value, Mapping):
            self._flatten(value.items(), f"{name}.", seed, out)
        elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            # Text is a set of tags, and numbers are a vector.
            places = ("" if isinstance(item, str | Mapping) else f"[{i}]" for i, item in enumerate(value))
            self._flatten(zip(places, value, strict=True), name, seed, out)
        elif isinstance(value, bool) or not isinstance(value, Real | Decimal) or self.is_label(name):
            self._flatten([("", as_text(value, name))], name, seed, out)
        elif value and value == value:  # a table's NaN is a missing value
            out.append(entry(key_of(seed, name, ""), as_number(value, name)))


def group_starts(dimension: int) -> list[int]:
    """Ids have the last quarter to themselves, so that many cannot drown the rest."""
    return [1, max(2, dimension // 16), max(3, dimension // 4), dimension - dimension // 4]


@lru_cache(maxsize=2**16, typed=True)
def key_of(seed: int, prefix: str, field: Any, category: str | None = None) -> int:
    text = prefix + plain_name(str(field)) + ("" if category is None else f"\0{category_key(category)}")
    return xxh3_64_intdigest(text.encode(errors="backslashreplace"), seed) >> 1


@loop
def crossing(visitor: Any, i: int, item: Any, j: int, spans: Ints) -> tuple[int, Any]:
    """The place and the sign of one entry times another. The two constants make the intercept, at 0."""
    mixed = np.uint64(visitor[i]["key"]) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= np.uint64(item[j]["key"] if j else 0)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits = np.int64(mixed >> np.uint64(32))
    group = 2 if i and j else 1 if j else 0
    place = spans[group, 0] + np.int64(np.uint32(bits >> 1) % np.uint32(spans[group, 1]))
    return place if i or j else 0, 1 - 2 * (bits & 1)


@loop
def _product(visitor: Any, i: int, item: Any, j: int, spans: Ints) -> tuple[int, float]:
    place, sign = crossing(visitor, i, item, j, spans)
    return place, visitor[i]["value"] * item[j]["value"] * sign


@loop
def id_place(item: Any, spans: Ints) -> int:
    return int(spans[3, 0] + item[0]["key"] % spans[3, 1])


@loop
def _add_products(visitor: Any, item: Any, spans: Ints, out: Floats) -> None:
    for i in range(len(visitor)):
        for j in range(len(item)):
            place, value = _product(visitor, i, item, j, spans)
            out[place] += value
    out[id_place(item, spans)] += 1.0


class SparseContext(NamedTuple):
    """Room for the few entries of a visitor times an item that are not 0."""

    places: Any  # unsigned, so that no index is checked for counting from the end
    values: Floats

    @classmethod
    def of(cls, size: int) -> Self:
        return cls(np.empty(size, np.uint32), np.empty(size))


@loop
def sparse_products(visitor: Any, item: Any, spans: Ints, out: SparseContext) -> int:
    """What `Cross.add` adds, where a place may be listed more than once. Gives how many there are."""
    count = len(visitor) * len(item)
    if count >= len(out.places):
        for place in range(len(out.places)):
            out.places[place], out.values[place] = place, 0.0
        _add_products(visitor, item, spans, out.values)
        return len(out.places)
    for i in range(len(visitor)):
        for j in range(len(item)):
            at = np.uint32(i * len(item) + j)
            out.places[at], out.values[at] = _product(visitor, i, item, j, spans)
    out.places[count], out.values[count] = id_place(item, spans), 1.0
    return count + 1
