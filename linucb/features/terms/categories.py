"""Text, as a one-hot vector."""

from collections.abc import Hashable, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Floats
from linucb.data.values import are_booleans, category_key
from linucb.features.cells import category
from linucb.features.term import Source, Term


def fold(text: str) -> str:
    """Whatever its case, spaces and Unicode form. In a column that was named, `none` is a category too."""
    return category(text) or text.strip().casefold()


@dataclass(frozen=True)
class Category(Term):
    """An entry for each of the `values`, which are sorted. Any other value is all zeros."""

    kind = "category"
    order = 2
    one_hot = True
    option = "--categorical"

    values: tuple[str, ...] = ()
    folded: bool = False

    def spelled(self, value: str) -> str:
        return fold(value) if self.folded else value

    @property
    def summary(self) -> str:
        return self.label

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def names(self) -> list[str]:
        return [f"{self.field}={value}" for value in self.values]

    @property
    def keys(self) -> list[Hashable]:
        return [(self.kind, self.field, value) for value in self.values]

    def encode(self, source: Source, out: Floats) -> None:
        source.mark(self.field, self._place, out)

    def _place(self, value: str) -> int:
        """By any spelling of the category."""
        if (place := self._places.get(value := self.spelled(value))) is not None:
            return place
        boolean, places = self._places_by_key
        return places.get(category_key(value, boolean), -1)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {value: place for place, value in enumerate(self.values)}

    @cached_property
    def _places_by_key(self) -> tuple[bool, dict[str, int]]:
        boolean = are_booleans(self.values)
        return boolean, {category_key(value, boolean): place for value, place in self._places.items()}

    def with_found(self, found: Set[str]) -> Self:
        """Also with one spelling of each new category."""
        found = set(map(self.spelled, found)) - {""}
        boolean = are_booleans([*found, *self.values])
        taken = {category_key(value, boolean) for value in self.values}
        spellings = {category_key(value, boolean): value for value in sorted(found)}
        new = (key if key in found else spellings[key] for key in spellings.keys() - taken)
        return replace(self, values=tuple(sorted([*self.values, *new])))


@dataclass(frozen=True)
class HashedField(Term):
    """For a column with too many values to list."""

    kind = "hashed"
    order = 3
    one_hot = True
    option = "--hashed"

    buckets: int = 1
    folded: bool = False

    @property
    def size(self) -> int:
        return self.buckets

    @property
    def names(self) -> list[str]:
        return [f"{self.field}#{i}" for i in range(self.buckets)]

    @property
    def keys(self) -> list[Hashable]:
        return [(self.kind, self.field, self.buckets, self.folded, i) for i in range(self.buckets)]

    def encode(self, source: Source, out: Floats) -> None:
        source.mark(self.field, self._place, out)

    def _place(self, value: str) -> int:
        return xxh3_64_intdigest((fold(value) if self.folded else value).encode()) % self.buckets
