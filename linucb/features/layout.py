"""The feature layout: which of a record's values make up its context, in which order and scale."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Floats
from linucb.data.decisions import CONTROL_FIELDS, DECIDED_FIELDS, KEPT_PREFIX
from linucb.data.limits import MAX_FEATURES, MAX_MAGNITUDE
from linucb.data.values import are_booleans, as_feature, as_text, as_vector, category_key, nested_value
from linucb.errors import UsageError


@dataclass(frozen=True)
class Layout:
    """An encoded context is the arm's own features, then the shared ones, in the order of these fields."""

    context: int = 0  # how many numbers the `context` field holds
    numeric: list[str] = field(default_factory=list)
    categorical: dict[str, list[str]] = field(default_factory=dict)  # column: its sorted values
    hashed: dict[str, int] = field(default_factory=dict)  # column: how many buckets
    intercept: bool = False
    shared_context: int = 0
    shared: list[str] = field(default_factory=list)
    scaling: dict[str, list[float]] = field(default_factory=dict)  # feature: [centre, scale]
    positions: int = 0  # one-hot features for the slots below a page's first; they come last of all
    # A shared-only model has `crossed` hashed features, and none of those above but the positions.
    crossed: int = 0
    visitor: list[str] = field(default_factory=list)  # patterns of the visitor's fields; none means all
    labels: list[str] = field(default_factory=list)  # fields whose numbers are categories
    missing: str = ""  # what stands in for a number that a record lacks: "mean", "zero", or nothing
    means: dict[str, float] = field(default_factory=dict)  # by feature, as the first run with "mean" found

    def __post_init__(self) -> None:
        if self.dimension > MAX_FEATURES:
            raise UsageError(
                f"that makes {self.dimension:,} features, and the limit is {MAX_FEATURES:,}"
                + self._advice_on_categories()
            )

    def _advice_on_categories(self) -> str:
        if not any(self.categorical.values()):
            return ""
        column = max(self.categorical, key=lambda column: len(self.categorical[column]))
        return (
            f". {column!r} has {len(self.categorical[column]):,} values or more: if it is an id, leave it "
            f"out of --categorical; otherwise use --hashed {column}:64"
        )

    @cached_property
    def own(self) -> int:
        if self.crossed:
            return self.crossed + self.positions
        one_hot = sum(map(len, self.categorical.values())) + sum(self.hashed.values())
        return self.context + len(self.numeric) + one_hot + self.intercept

    @cached_property
    def dimension(self) -> int:
        return self.own + self.shared_context + len(self.shared) + (0 if self.crossed else self.positions)

    @cached_property
    def names(self) -> list[str]:
        return [
            *(f"context[{i}]" for i in range(self.context)),
            *self.numeric,
            *(f"{column}={value}" for column, values in self.categorical.items() for value in values),
            *(f"{column}#{i}" for column, buckets in self.hashed.items() for i in range(buckets)),
            *(["intercept"] if self.intercept else []),
            *(f"shared_context[{i}]" for i in range(self.shared_context)),
            *self.shared,
            *(f"#{i}" for i in range(self.crossed)),
            *(f"slot={i + 1}" for i in range(self.positions)),
        ]

    @property
    def columns(self) -> list[str]:
        """The named columns that a record must have."""
        return [*self.numeric, *self.categorical, *self.hashed, *self.shared]

    @cached_property
    def number_places(self) -> list[tuple[str, int]]:
        """Each numeric column with its place in the encoded context."""
        first_shared = self.own + self.shared_context
        return [
            *((column, self.context + i) for i, column in enumerate(self.numeric)),
            *((column, first_shared + i) for i, column in enumerate(self.shared)),
        ]

    @cached_property
    def vector_places(self) -> dict[str, slice]:
        """Each list field in use with its places in the encoded context."""
        places = {
            "context": slice(0, self.context),
            "shared_context": slice(self.own, self.own + self.shared_context),
        }
        return {name: place for name, place in places.items() if place.stop > place.start}

    @property
    def scalable_places(self) -> list[int]:
        """The places that hold a record's own numbers, in ascending order."""
        listed = (place for part in self.vector_places.values() for place in range(part.start, part.stop))
        return sorted([*listed, *(place for _, place in self.number_places)])

    @cached_property
    def category_places(self) -> dict[str, dict[str, int]]:
        places, start = {}, self.context + len(self.numeric)
        for column, values in self.categorical.items():
            places[column] = {value: start + i for i, value in enumerate(values)}
            start += len(values)
        return places

    @cached_property
    def _category_keys(self) -> dict[str, tuple[bool, dict[str, int]]]:
        keys = {}
        for column, places in self.category_places.items():
            boolean = are_booleans(places)
            keys[column] = boolean, {category_key(value, boolean): place for value, place in places.items()}
        return keys

    def category_place(self, column: str, value: str) -> int:
        """By any spelling of the category. -1 for one that the model has not seen."""
        if (place := self.category_places[column].get(value)) is not None:
            return place
        boolean, places = self._category_keys[column]
        return places.get(category_key(value, boolean), -1)

    @cached_property
    def fills(self) -> list[float | None]:
        """By place, the raw value for a gap, or None where a gap is a fault."""
        if self.missing == "mean":
            return [self.means.get(name) for name in self.names]
        return [0.0 if self.missing else None] * self.dimension

    @property
    def lacks_means(self) -> bool:
        return self.missing == "mean" and any(self.fills[place] is None for place in self.scalable_places)

    @property
    def needs_a_look(self) -> bool:
        """Whether a batch must pass over its events once before it can encode them."""
        return bool(self.categorical) or self.lacks_means

    def filled(self, raw: Any, places: slice = slice(None)) -> Any:
        """Rows of raw values for these places, with their gaps filled if the model does that."""
        if self.missing:
            with suppress(TypeError, ValueError):  # whoever checks the rows says what is wrong with them
                values, fills = np.asarray(raw, np.float64), np.array(self.fills[places], np.float64)
                if values.shape[-1:] == fills.shape:
                    return np.where(np.isnan(values), fills, values)
        return raw

    @cached_property
    def _bucket_starts(self) -> dict[str, int]:
        starts, start = {}, self.own - self.intercept - sum(self.hashed.values())
        for column, buckets in self.hashed.items():
            starts[column] = start
            start += buckets
        return starts

    def bucket_place(self, column: str, value: str) -> int:
        return self._bucket_starts[column] + xxh3_64_intdigest(value.encode()) % self.hashed[column]

    @cached_property
    def _centres_and_scales(self) -> Floats:
        # By place, since a numeric column may have the name of the intercept or of a category.
        pairs = np.tile([0.0, 1.0], (self.dimension, 1))
        for place in self.scalable_places:
            pairs[place] = self.scaling.get(self.names[place], pairs[place])
        return pairs.T

    def position_place(self, slot: Any) -> Any:
        """For slots from 1. Those below the deepest that the model knows share its effect."""
        return self.dimension - self.positions - 1 + np.minimum(slot, self.positions)

    def finish(self, raw: Floats) -> Floats:
        """Set the intercept and scale the numbers of (..., dimension) raw values, in place."""
        if self.intercept:
            raw[..., self.own - 1] = 1.0
        if self.scaling:
            raw -= self._centres_and_scales[0]
            raw /= self._centres_and_scales[1]
        return raw

    @cached_property
    def _kept_names(self) -> list[tuple[str, str]]:
        """In a decision, `width` is the decision's own, and a feature of that name has another."""
        taken = *DECIDED_FIELDS, *CONTROL_FIELDS
        return [(column, KEPT_PREFIX + column) for column in self.columns if column in taken]

    def raw_values(self, record: Mapping[str, Any]) -> Floats:
        """One record's values before `finish`. A missing or unseen category is all zeros."""
        if kept := {column: record[name] for column, name in self._kept_names if name in record}:
            record = {**record, **kept}
        raw, fills = np.zeros(self.dimension), self.fills
        for name, places in self.vector_places.items():
            raw[places] = as_vector(record.get(name), name, places.stop - places.start, fills[places])
        for column, place in self.number_places:
            value = record.get(column)
            if type(value) not in (float, int) or not -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:  # type: ignore[operator]
                value = as_feature(nested_value(record, column), column, fills[place])
            raw[place] = value
        for column in self.categorical:
            text = as_text(nested_value(record, column), column)
            if text is not None and (place := self.category_place(column, text)) >= 0:
                raw[place] = 1.0
        for column in self.hashed:
            if (text := as_text(nested_value(record, column), column)) is not None:
                raw[self.bucket_place(column, text)] = 1.0
        return raw
