"""The usual size of the reward, the weight and each number, and the rule for what is far outside it.

A value's magnitude is 0 up to 100 and down to 25, and one more or less for each factor of 4. Zeros have none.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from linucb.data.arrays import Floats, Ints

REWARD, WEIGHT, FEATURE = "reward", "weight", "feature "  # a feature's field is this and its name
ORDINARY = 100.0  # a value up to this is never in doubt
ENOUGH = 12  # values that are not zero, to judge by
LEAST_MAGNITUDE = -24
_REACH = 4  # magnitudes above the top: a value is far outside from 256 to 1,024 times the largest usual one
_RUN = 2  # a magnitude this near the top raises it, so a heavy tail does and a ladder of junk does not
_MANY = 0.05  # so does one within reach that has this share of the values
_NEGLIGIBLE = 0.1  # so small a share of small values does not make the others wild

Counts = Mapping[int, int]  # of one field's values, by magnitude
Range = tuple[float, float]


def magnitudes(values: Floats) -> Ints:
    """Of values that are not zero."""
    return np.maximum(np.ceil(np.log2(np.abs(values) / ORDINARY) / 2), LEAST_MAGNITUDE).astype(np.int64)


def ceiling(magnitude: int) -> float:
    """The largest value of that magnitude."""
    return ORDINARY * 4.0**magnitude


def _at_rank(counts: Counts, rank: float) -> int:
    """The magnitude of the value that has so many below it."""
    for magnitude in sorted(counts):
        rank -= counts[magnitude]
        if rank < 0:
            break
    return magnitude


@dataclass(frozen=True)
class Ranges:
    """By field: how many of its values were of each magnitude, or the range that the user has `stated`."""

    counts: Mapping[str, Counts] = field(default_factory=dict)
    stated: Mapping[str, Range] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.counts or self.stated)

    def __add__(self, other: Self) -> Self:
        counts, stated = dict(self.counts), dict(self.stated)
        for name, theirs in other.counts.items():
            counts[name] = total = Counter(counts.get(name, {}))
            total.update(theirs)
        for name, (low, high) in other.stated.items():
            own = stated.get(name, (low, high))
            stated[name] = min(low, own[0]), max(high, own[1])
        return type(self)(counts, stated)

    def stating(self, stated: Mapping[str, Range]) -> Self:
        return replace(self, stated={**self.stated, **stated})

    def total(self, name: str) -> int:
        return sum(self.counts.get(name, {}).values())

    def top(self, name: str, new: Self) -> int | None:
        """The highest usual magnitude, among these learned values and the `new`. None if there are none."""
        counts = Counter(self.counts.get(name, {}))
        counts.update(new.counts.get(name, {}))
        if not counts:
            return None
        if (learned := self.total(name)) >= ENOUGH:
            top = _at_rank(self.counts[name], learned - ENOUGH)
        else:
            top = _at_rank(counts, _NEGLIGIBLE * counts.total())
        many = _MANY * counts.total()
        for magnitude in sorted(counts):
            if top < magnitude <= top + (_REACH if counts[magnitude] >= many else _RUN):
                top = magnitude
        return top

    def allowed(self, name: str, new: Self) -> Range:
        """Outside it, a value is an outlier."""
        if name in self.stated:
            return self.stated[name]
        top = self.top(name, new)
        limit = math.inf if top is None else ceiling(max(0, top + _REACH))
        return -limit, limit

    def same_scale(self, name: str) -> Range:
        """A tail may reach past this, but most values do so only after a change of scale.

        It is for rewards alone, since a feature may be a count that grows, or one busy visitor's.
        """
        if name != REWARD or name in self.stated or (total := self.total(name)) < ENOUGH:
            return -math.inf, math.inf
        median, high = (_at_rank(self.counts[name], share * total) for share in (0.5, 0.9))
        limit = ceiling(max(0, median + 3, high + 2))
        return -limit, limit

    def within(self, allowed: Mapping[str, Range]) -> Self:
        """Without the counts of outliers, which must not teach the range."""
        counts = dict(self.counts)
        for name in allowed.keys() & counts.keys():
            limit = max(map(abs, allowed[name]))
            counts[name] = {size: count for size, count in counts[name].items() if ceiling(size - 1) < limit}
        return replace(self, counts={name: kept for name, kept in counts.items() if kept})

    def of_fields(self, names: Iterable[str]) -> Self:
        wanted = set(names)
        counts = {name: counts for name, counts in self.counts.items() if name in wanted}
        return type(self)(counts, {name: pair for name, pair in self.stated.items() if name in wanted})

    def describe(self, name: str, new: Self) -> str:
        if name in self.stated:
            return "its stated range of {:g} to {:g}".format(*self.stated[name])
        return f"its usual size of up to about {ceiling(self.top(name, new) or 0):.2g}"

    def to_json(self) -> dict[str, Any]:
        counts = {name: sorted(self.counts[name].items()) for name in sorted(self.counts)}
        return {"counts": counts, "stated": dict(sorted(self.stated.items()))}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        counts = {name: dict(pairs) for name, pairs in stored.get("counts", {}).items()}
        return cls(counts, {name: (low, high) for name, (low, high) in stored.get("stated", {}).items()})


NO_RANGES = Ranges()
