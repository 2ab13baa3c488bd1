"""A shared-only model's features: each of the visitor's times each of the item's, and the item's id.

A model file depends on every hash here, and on `kernels.cross`, which gives them their places.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Floats, Ints
from linucb.data.decisions import CONTROL_FIELDS, DECIDED_FIELDS, ITEM_FIELDS, KEPT_PREFIX
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.requests import Hashed
from linucb.data.values import (
    ROW_NUMBERS,
    Features,
    as_candidates,
    as_number,
    as_text,
    candidate_features,
    category_key,
    plain_name,
)
from linucb.errors import BadRecord
from linucb.features.catalogue import Catalogue
from linucb.features.layout import Layout
from linucb.features.settings import Settings

DEFAULT_DIMENSION = 512
MAX_VALUES = 2048  # of a visitor or an item, once flattened
_STORED_VALUES = 2**19
_VISITOR, _ITEM, _ID = range(3)  # seeds
_STANDARD = {
    "arm",
    "reward",
    "event_id",
    "timestamp",
    "weight",
    "propensity",
    "candidates",
    "slot",
    *ITEM_FIELDS,
}
_ROW_NUMBERS = tuple(map(plain_name, ROW_NUMBERS))


def _name(prefix: str, field: Any) -> str:
    return prefix + plain_name(str(field))


@lru_cache(maxsize=2**16, typed=True)
def _key(seed: int, prefix: str, field: Any, category: str | None = None) -> int:
    text = _name(prefix, field) + ("" if category is None else f"\0{category_key(category)}")
    return xxh3_64_intdigest(text.encode(errors="backslashreplace"), seed) >> 1


def is_label(layout: Layout, name: str) -> bool:
    return any(fnmatchcase(name, label) for label in layout.labels)


def _flatten(fields: Iterable[tuple[Any, Any]], prefix: str, seed: int, layout: Layout, out: Hashed) -> None:
    keys, numbers = out
    for field, value in fields:
        kind = type(value)
        if kind is str:
            if value:
                keys.append(_key(seed, prefix, field, value))
                numbers.append(1.0)
        elif (kind is float or kind is int) and abs(value) <= MAX_MAGNITUDE and not layout.labels:
            if value:
                keys.append(_key(seed, prefix, field))
                numbers.append(value)
        elif value is not None:
            _flatten_other(value, _name(prefix, field), seed, layout, out)


def _flatten_other(value: Any, name: str, seed: int, layout: Layout, out: Hashed) -> None:
    if isinstance(value, Mapping):
        _flatten(value.items(), f"{name}.", seed, layout, out)
    elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        # Text is a set of tags, and numbers are a vector.
        places = ("" if isinstance(item, str | Mapping) else f"[{i}]" for i, item in enumerate(value))
        _flatten(zip(places, value, strict=True), name, seed, layout, out)
    elif isinstance(value, bool) or not isinstance(value, Real | Decimal) or is_label(layout, name):
        _flatten([("", as_text(value, name))], name, seed, layout, out)
    elif value and value == value:  # a table's NaN is a missing value
        out[0].append(_key(seed, name, ""))
        out[1].append(as_number(value, name))


def _hashed(features: Features, seed: int, layout: Layout, first: int) -> Hashed:
    """The first entry stands for a constant 1."""
    out: Hashed = [first], [1.0]
    _flatten(features.items(), "", seed, layout, out)
    if len(out[0]) > MAX_VALUES + 1:
        raise BadRecord("record_too_large", f"a visitor or an item may have {MAX_VALUES:,} feature values")
    return out


def hash_item(layout: Layout, arm: str, features: Features | None) -> Hashed:
    return _hashed(features or {}, _ITEM, layout, _key(_ID, arm, ""))


def hash_visitor(settings: Settings, record: Mapping[str, Any]) -> Hashed:
    return _hashed(visitor_fields(settings, record), _VISITOR, settings.layout, 0)


def visitor_fields(settings: Settings, record: Mapping[str, Any]) -> dict[str, Any]:
    """All of a request's or an event's fields that are not standard ones. A decision gives its request's."""
    fields = {plain_name(str(name)): value for name, value in record.items()}
    if "model_version" in fields:
        fields |= {name: fields.pop(KEPT_PREFIX + name, None) for name in (*DECIDED_FIELDS, *_STANDARD)}
        if fields.get("control_share") is not None:
            fields |= {name: fields.pop(KEPT_PREFIX + name, None) for name in CONTROL_FIELDS}
    others = _STANDARD.union(map(plain_name, settings.columns.values())) if settings.columns else _STANDARD
    wanted = settings.layout.visitor
    while (
        opened := [n for n, v in fields.items() if isinstance(v, Mapping) and _reaches_into(wanted, n)]
        if wanted
        else ()
    ):
        for name in opened:
            fields |= {f"{name}.{plain_name(str(inner))}": value for inner, value in fields.pop(name).items()}
    return {
        name: value
        for name, value in fields.items()
        if (any(fnmatchcase(name, w) for w in wanted) if wanted else not name.startswith(_ROW_NUMBERS))
        and name not in others
        and value is not None
    }


def _reaches_into(patterns: list[str], name: str) -> bool:
    """Whether some of this object's fields are wanted, and not all of it."""
    return any(p.startswith(f"{name}.") for p in patterns) and not any(fnmatchcase(name, p) for p in patterns)


def crossed_context(layout: Layout, visitor: Hashed, item: Hashed) -> Floats:
    from linucb.model.kernels import cross

    keys, numbers, item_keys, item_numbers = map(np.array, (*visitor, *item))
    places, values = cross(keys, numbers, item_keys, item_numbers, layout.crossed)
    return np.asarray(np.bincount(places, values, layout.dimension), np.float64)


class HashedItems(NamedTuple):
    """Item i has the entries from `starts[i]` to `starts[i + 1]`."""

    starts: Ints
    keys: Ints
    values: Floats

    @classmethod
    def of(cls, items: list[Hashed]) -> Self:
        keys, values = (list(chain.from_iterable(part)) for part in zip(*items, strict=True))
        return cls(np.cumsum([0, *(len(item[0]) for item in items)]), np.array(keys), np.array(values))


class ItemStore:
    """The candidates that have been hashed lately, known by their JSON: most requests list the same items."""

    def __init__(self, layout: Layout, catalogue: Catalogue | None) -> None:
        self._layout, self._catalogue = layout, catalogue
        self._clear()

    def _clear(self) -> None:
        self._known: dict[bytes, tuple[str, int, Any, bool]] = {}
        self._count = 0
        self.items = HashedItems(np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0))

    def find(self, candidates: list[Any]) -> list[tuple[str, int, Any, bool]] | None:
        """Each one's name, place in `items`, copy, and whether it is on offer. None if one is bad."""
        if self.items.starts[self._count] > _STORED_VALUES:
            self._clear()
        try:
            keys = list(map(orjson.dumps, candidates))
        except TypeError:
            keys = [b""] * len(candidates)
        found: list[Any] = list(map(self._known.get, keys))
        try:
            for place in [place for place, entry in enumerate(found) if not entry] if None in found else ():
                found[place] = entry = self._add(candidates[place])
                if keys[place] and b"null" not in keys[place]:  # which is also how infinity is written
                    self._known[keys[place]] = entry
        except BadRecord:
            return None
        return found

    def _add(self, candidate: Any) -> tuple[str, int, Any, bool]:
        (arm,), known = as_candidates([candidate]), self._catalogue.items if self._catalogue else {}
        features = candidate_features([candidate]).get(arm, known.get(arm))
        keys, values = hash_item(self._layout, arm, features)
        start, self._count = self.items.starts[self._count], self._count + 1
        if (end := start + len(keys)) > len(self.items.keys) or self._count == len(self.items.starts):
            self.items = HashedItems(*(np.resize(column, 2 * end) for column in self.items))
        self.items.starts[self._count], self.items.keys[start:end], self.items.values[start:end] = (
            end,
            keys,
            values,
        )
        return arm, self._count - 1, deepcopy(candidate), features is not None or not self._catalogue
