"""The term of an automatic model: every usable column, in a basis that can follow curves and interactions."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Floats, Ints
from linucb.features.cells import Coded, rough_tags, tags
from linucb.features.columns import NUMBER, TAGS, UNUSED, Column, Picking
from linucb.features.term import Source, Term

TOGETHER, OTHERS = "columns together", "other values"
FINAL_SAMPLE = 1024  # records; an encoding that was fitted on fewer is fitted again
BASIS = "curves", "interactions", "other values"  # the groups beside the columns themselves
_BAND = 2.5  # the variance of a wave's phase over the visitors
_REACH = 20.0  # standard deviations, at which a number is cut off


@dataclass(frozen=True)
class Fitted(Term):
    """A term that is made from a sample of records, by `linucb.features.fitting`."""

    kind = "fitted"
    named = False
    option = "--use"

    columns: tuple[Column, ...] = ()
    use: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    fitted_on: int = 0  # records
    final: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(map(Column.of, self.columns)))
        object.__setattr__(self, "use", tuple(self.use))
        object.__setattr__(self, "ignore", tuple(self.ignore))

    @cached_property
    def picking(self) -> Picking:
        return Picking(self.use, self.ignore)

    @property
    def keys(self) -> list[Hashable]:
        """No entry of one fit means the same in another."""
        digest = xxh3_64_intdigest(repr(replace(self, final=True)).encode(errors="backslashreplace"))
        return [(digest, i) for i in range(self.size)]

    @property
    def summary(self) -> str:
        return f"an encoding of its own, {self.keys[0]}"


def known_columns(columns: tuple[Column, ...]) -> dict[str, Column]:
    """Less those that had only one value, which count as fields that appear later."""
    return {column.name: column for column in columns if not column.why.startswith("it had one value")}


class _Layout(NamedTuple):
    """An entry that comes from a number is (number − low) × slope, cut off at the bounds, less its offset."""

    places: dict[str, slice]  # by column
    groups: list[str]
    numbers: list[Column]
    entries: Ints  # the places of those entries
    sources: Ints  # the number that each comes from
    lows: Floats
    slopes: Floats
    floors: Floats
    ceilings: Floats
    gaps: list[tuple[int, int]]  # a number that may be missing, and the place that says so
    offsets: Floats  # the mean of every entry


@dataclass(frozen=True)
class Automatic(Fitted):
    """A number gives its standard score and a ramp between each two knots, and a category is one-hot.

    Then come `waves` random Fourier features of those, and `spare` entries into which new values are hashed.
    """

    kind = "automatic"

    ramps: int = 0  # at most, for each number
    waves: int = 0
    spare: int = 32

    @property
    def size(self) -> int:
        return len(self.groups)

    @cached_property
    def groups(self) -> list[str]:
        return self._layout.groups + ["interactions"] * self.waves + ["other values"] * self.spare

    @property
    def parts(self) -> list[tuple[str, slice]]:
        start, spare = len(self._layout.groups), self.size - self.spare
        together = [(TOGETHER, slice(start, spare))] if self.waves else []
        return [*self._layout.places.items(), *together, (OTHERS, slice(spare, self.size))]

    @property
    def names(self) -> list[str]:
        names = []
        for label, places in self.parts:
            values = column.values if (column := self._known.get(label)) else ()
            names += [f"{label}={value}" for value in values]
            names += [f"{label}~{i}" for i in range(places.stop - places.start - len(values))]
        return names

    @cached_property
    def _known(self) -> dict[str, Column]:
        return known_columns(self.columns)

    @cached_property
    def _layout(self) -> _Layout:
        places, groups, offsets = {}, list[str](), list[float]()
        numbers, entries, gaps = list[Column](), [], []
        for column in (column for column in self.columns if column.kind != UNUSED):
            start = len(groups)
            if column.kind == NUMBER:
                for group, offset, *line in self._entries_of(column):
                    entries.append((len(groups), len(numbers), *line))
                    groups.append(group)
                    offsets.append(offset)
                if column.gaps >= 0.01:
                    gaps.append((len(numbers), len(groups)))
                    groups.append("categories")
                    offsets.append(column.gaps)
                numbers.append(column)
            else:
                groups += ["categories"] * len(column.values)
                offsets += column.shares
            places[column.name] = slice(start, len(groups))
        table = np.array(entries, np.float64).reshape(-1, 6).T.copy()
        whole = table[:2].astype(np.int64)
        return _Layout(
            places,
            groups,
            numbers,
            whole[0],
            whole[1],
            table[2],
            table[3],
            table[4],
            table[5],
            gaps,
            np.array(offsets),
        )

    def _entries_of(self, column: Column) -> Iterator[tuple[str, float, float, float, float, float]]:
        """Each with its group, offset, low, slope and bounds."""
        yield "numbers", 0.0, column.centre, 1 / column.scale, -_REACH, _REACH
        if len(column.knots) > 2 and self.ramps > 1:
            kept = np.unique(np.linspace(0, len(column.knots) - 1, self.ramps + 1).round().astype(int))
            for low, high in zip(kept[:-1].tolist(), kept[1:].tolist(), strict=True):
                mean = 1 - (column.ranks[low] + column.ranks[high]) / 2
                yield (
                    "curves",
                    mean,
                    column.knots[low],
                    1 / (column.knots[high] - column.knots[low]),
                    0.0,
                    1.0,
                )

    @cached_property
    def _value_places(self) -> dict[str, dict[str, int]]:
        starts = {name: places.start for name, places in self._layout.places.items()}
        return {
            c.name: {v: starts[c.name] + i for i, v in enumerate(c.values)} for c in self.columns if c.values
        }

    @cached_property
    def _plain_places(self) -> dict[tuple[str, str], int]:
        """By column and text, for the commonest spellings of the known categories."""
        return {
            (name, text): place
            for name, places in self._value_places.items()
            for value, place in places.items()
            for text in (value, value.upper(), value.title())
            if self._places(name, self._known.get(name), text) == [(place, 1)]
        }

    @cached_property
    def _frequencies(self) -> tuple[Floats, Floats]:
        """(entries, waves), and the phases. They come from a hash, so they are the same in every release."""
        layout = self._layout
        weights = np.array([group != "curves" for group in layout.groups], np.float64)
        variances = np.where(np.array(layout.groups) == "numbers", 1.0, layout.offsets * (1 - layout.offsets))
        uniform = _uniform(2 * self.waves * len(weights) + self.waves)
        radii, angles = uniform[self.waves :].reshape(2, len(weights), self.waves)
        normal = np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * angles)
        spread = math.sqrt(_BAND / max(float(weights @ variances), 1e-9))
        return normal * weights[:, None] * spread, 2 * np.pi * uniform[: self.waves]

    def encode(self, source: Source, out: Floats) -> None:
        """For one record the time goes by the number of NumPy's calls, so those are few and simple."""
        layout, cells, x = self._layout, source.cells(), out.T
        given = [_numbers(column, cells.get(column.name), x) for column in layout.numbers]
        if given:
            lines = (np.array(given)[layout.sources].T - layout.lows) * layout.slopes
            out[layout.entries] = np.minimum(np.maximum(lines, layout.floors), layout.ceilings).T
            for number, place in layout.gaps:
                out[place] = given[number] != given[number]
        for name, cell in cells.items():
            column = self._known.get(name)
            if (column.kind not in (NUMBER, UNUSED)) if column else not self.picking.why_not(name):
                self._mark(name, column, cell, out)
        own = out[: len(layout.offsets)].T
        own -= layout.offsets
        if x.ndim > 1 or math.isnan(sum(given)):
            np.copyto(own, 0.0, where=np.isnan(own))  # a missing number counts as the usual one
        if self.waves:
            frequencies, phases = self._frequencies
            waves = np.cos(own @ frequencies + phases) - self._wave_means
            out[len(layout.offsets) : len(layout.offsets) + self.waves] = waves.T

    @cached_property
    def _wave_means(self) -> Floats:
        """As for normal inputs, whose variances the frequencies are scaled to."""
        return np.asarray(np.cos(self._frequencies[1]) * math.exp(-_BAND / 2))

    def _mark(self, name: str, column: Column | None, cell: Any, out: Floats) -> None:
        if type(cell) is str and (place := self._plain_places.get((name, cell))) is not None:
            out[place] += 1.0
            return
        if isinstance(cell, np.ndarray):
            values, codes = np.unique(cell, return_inverse=True)
            cell = Coded(values.tolist(), codes)
        if not isinstance(cell, Coded):
            for place, value in self._places(name, column, cell):
                out[place] += value
            return
        marks = [self._places(name, column, value) for value in cell.values]
        for turn in range(max(map(len, marks), default=0)):
            places, amounts = np.array(
                [own[turn] if turn < len(own) else (0, 0) for own in marks], np.int64
            ).T
            out[places[cell.codes], np.arange(len(cell.codes))] += amounts[cell.codes]

    def _places(self, name: str, column: Column | None, cell: Any) -> list[tuple[int, int]]:
        known, found = self._value_places.get(name, {}), []
        for tag in (tags(cell, column.kind == TAGS) if column else rough_tags(cell))[:32]:
            if (place := known.get(tag)) is not None:
                found.append((place, 1))
            else:
                digest = xxh3_64_intdigest(f"{name}\0{tag}".encode(errors="backslashreplace"))
                found.append((self.size - 1 - (digest >> 1) % self.spare, 1 - 2 * (digest & 1)))
        return found


def _numbers(column: Column, cell: Any, x: Floats) -> Any:
    if isinstance(cell, np.ndarray):
        return cell
    if isinstance(cell, Coded):
        return np.array(list(map(column.number, cell.values)))[cell.codes]
    return column.number(cell) if x.ndim == 1 else np.full(len(x), np.nan)


def _uniform(count: int) -> Floats:
    """Numbers between 0 and 1, by SplitMix64."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((((state ^ (state >> np.uint64(31))) >> np.uint64(11)) + 0.5) / 2**53)
