"""Measuring blocks of encoded events against ranges, which are by field and in the user's units."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from linucb.data.arrays import Bools, Floats
from linucb.data.events import Events
from linucb.data.tally import Rejected
from linucb.data.times import NO_TIME
from linucb.errors import UsageError
from linucb.features.encoder import Encoder
from linucb.model.model import Model
from linucb.model.ranges import (
    ENOUGH,
    FEATURE,
    LEAST_MAGNITUDE,
    NO_RANGES,
    ORDINARY,
    REWARD,
    WEIGHT,
    Range,
    Ranges,
    magnitudes,
)

OUTLIER = "outlier"
_SAMPLE = 128  # rows of a block
_LEAST_EVENTS = 100  # the ledgers of a model with fewer say too little of its ranges


def outside(values: Floats, allowed: Range) -> Bools:
    return (values < allowed[0]) | (values > allowed[1])


class Gauge:
    def __init__(self, encoder: Encoder) -> None:
        self._places = np.array(encoder.numeric_places, np.int64)
        self._centres, self._scales = encoder.centres_and_scales.reshape(2, -1)[:, self._places]
        self.fields = [REWARD, WEIGHT, *(FEATURE + encoder.names[place] for place in self._places)]
        self._numbers = {name: number for number, name in enumerate(self.fields[2:])}

    def _unscaled(self, encoded: Floats, which: Any = slice(None)) -> Floats:
        centres = self._centres[which]
        values = encoded * self._scales[which] + centres
        return np.where(np.abs(values) > 1e-12 * np.abs(centres), values, 0.0)  # a zero comes back rounded

    def column(self, events: Events, name: str) -> Floats:
        if name in (REWARD, WEIGHT):
            return events.rewards if name == REWARD else events.weights
        number = self._numbers[name]
        return self._unscaled(events.contexts[:, self._places[number]], number)

    def _sample(self, events: Events) -> tuple[slice, Floats]:
        """Some rows, back from the last, and their values for every field."""
        rows = slice(None, None, -(len(events) // _SAMPLE | 1))
        numbers = self._unscaled(events.contexts[rows][:, self._places])
        return rows, np.column_stack([events.rewards[rows], events.weights[rows], numbers])

    def large(self, events: Events, stated: Collection[str] = ()) -> dict[str, Floats]:
        """The least and the greatest value of each field that has a large one, or is among the `stated`."""
        if not len(events):
            return {}
        contexts = events.contexts
        # Two passes over the whole block are several times as fast as two down its columns.
        numbers = self._unscaled(np.array([[contexts.min(initial=0)], [contexts.max(initial=0)]]))
        if (np.abs(numbers) > ORDINARY).any() or self._numbers.keys() & stated:
            numbers = self._unscaled(np.array([contexts.min(axis=0), contexts.max(axis=0)])[:, self._places])
        own = [[column.min(), column.max()] for column in (events.rewards, events.weights)]
        ends = np.vstack([own, numbers.T])
        found = zip(self.fields, ends, (np.abs(ends) > ORDINARY).any(axis=1), strict=True)
        return {name: pair for name, pair, is_large in found if is_large or name in stated}

    def count(self, events: Events, exact: Iterable[str] = ()) -> Ranges:
        """From a sample of the rows, except for the rewards, which may be rare, and the `exact` fields."""
        rows, sample = self._sample(events)
        places, fields = np.nonzero(sample)
        sizes = magnitudes(sample[places, fields]) - LEAST_MAGNITUDE
        width = int(sizes.max(initial=0)) + 1
        table = np.bincount(fields * width + sizes)
        counts: dict[str, dict[int, int]] = {}
        for cell in np.flatnonzero(table).tolist():
            own = counts.setdefault(self.fields[cell // width], {})
            own[cell % width + LEAST_MAGNITUDE] = int(table[cell]) * -rows.step
        for name in {REWARD, *exact} if rows.step < -1 else ():
            values = self.column(events, name)
            table = np.bincount(magnitudes(values[values != 0]) - LEAST_MAGNITUDE)
            counts[name] = {size: n for size, n in enumerate(table.tolist(), LEAST_MAGNITUDE) if n}
        return Ranges({name: own for name, own in counts.items() if own})

    def newest(self, events: Events) -> dict[str, int]:
        """The time of each field's last value that is not zero, from the rows that `count` takes."""
        rows, sample = self._sample(events)
        times = np.where(sample != 0, events.times[rows, None], NO_TIME).max(axis=0, initial=NO_TIME)
        times[0] = events.times.max(where=events.rewards != 0, initial=NO_TIME)
        return dict(zip(self.fields, times.tolist(), strict=True))

    def beyond(self, events: Events, allowed: Mapping[str, Range]) -> Bools:
        """The rows that have a value outside its field's range."""
        rows = np.zeros(len(events), bool)
        for name, pair in allowed.items():
            rows |= outside(self.column(events, name), pair)
        return rows

    def split(
        self, events: Events, allowed: Mapping[str, Range], ranges: Ranges, new: Ranges
    ) -> tuple[Events, list[Rejected]]:
        """The events within what is `allowed`, and the others as dead letters that describe the `ranges`."""
        rejected = []
        for name, pair in allowed.items():
            if not (rows := outside(values := self.column(events, name), pair)).any():
                continue
            usual = ranges.describe(name, new)
            records = events.take(rows).rejected(OUTLIER, "", rewarded=True)
            for letter, value in zip(records, values[rows].tolist(), strict=True):
                source = letter.source or letter.record["event_id"] or f"an event of {letter.record['arm']!r}"
                message = f"the {name} is {value:.12g}, which is outside {usual}"
                rejected.append(Rejected(OUTLIER, message, source, letter.record))
            events = events.take(~rows)
        return events, rejected

    def stated(self, reward: Range | None, others: Iterable[tuple[str, Range]]) -> dict[str, Range]:
        """From the options. The name of a list stands for all its entries."""
        stated = {REWARD: reward} if reward else {}
        for name, pair in others:
            fields = [own for own in self._numbers if FEATURE + name in (own, own.partition("[")[0])]
            if not fields and name != WEIGHT:
                raise UsageError(f"--feature-range names {name!r}, and the model has no such number")
            stated |= dict.fromkeys(fields or [WEIGHT], pair)
        return stated

    def first_ranges(self, model: Model | None) -> Ranges:
        """The model's. One that has none starts from the root mean square of each field, by its ledgers."""
        if model is None:
            return NO_RANGES
        if model.ranges.counts or model.events < _LEAST_EVENTS:
            return model.ranges
        ledgers = [snapshot.ledger for snapshot in model.arms.values()]
        if not (weight := sum(ledger.weight for ledger in ledgers)):
            return model.ranges
        squares = np.sum([np.square(ledger.triangle).sum(axis=0) for ledger in ledgers], axis=0)
        roots = np.sqrt(squares / weight)
        mean_weight = 0.0 if model.settings.half_life else weight / model.events
        sizes = np.array(
            [roots[-1], mean_weight, *np.hypot(roots[self._places] * self._scales, self._centres)]
        )
        found = zip(
            np.array(self.fields)[sizes > 0].tolist(), magnitudes(sizes[sizes > 0]).tolist(), strict=True
        )
        return Ranges({name: {magnitude: ENOUGH} for name, magnitude in found}, model.ranges.stated)
