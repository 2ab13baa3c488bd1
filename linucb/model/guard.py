"""Keeping wild values from the learner: a batch's `Screen` and its verdict, and a stream's `Guard`."""

import shlex
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.events import Events
from linucb.data.tally import Rejected
from linucb.data.times import END_OF_TIME, NO_TIME, SECOND
from linucb.errors import LinUCBError
from linucb.features.changes import reencoded
from linucb.features.encoder import Encoder
from linucb.model.gauge import Gauge, outside
from linucb.model.ranges import (
    ENOUGH,
    FEATURE,
    LEAST_MAGNITUDE,
    NO_RANGES,
    ORDINARY,
    REWARD,
    Range,
    Ranges,
    ceiling,
    magnitudes,
)

HOLD = 600 * SECOND  # how long a stream waits for other values to judge a large one by
_LASTING = 20  # a run of this many outliers is a change of scale
_STARTING = 3  # during a run of this many a field's range stands still, or it would follow the change
_JUNK_SHARE = 0.02  # of a batch's events; more outliers than this are not a few bad records
_LEAP = 4  # magnitudes, as from any reward to 1,000 times as much
_SURE = 32  # values, before a worker trusts its own part of a batch


def changed_scale(name: str, usual: str) -> str:
    option = f"--feature-range {shlex.quote(name.removeprefix(FEATURE) + '=LOW,HIGH')}"
    return (
        f"the scale of the {name} has changed: many values are far outside {usual}. Mend their source or, "
        f"if they are right, give {'--reward-range LOW,HIGH' if name == REWARD else option}"
    )


def _trusted(ranges: Ranges, name: str, new: Ranges) -> Range:
    """Values within this need no second look."""
    if name in ranges.stated:
        return ranges.stated[name]
    is_sure = ranges.total(name) + new.total(name) >= _SURE
    limit = ceiling(max(0, ranges.top(name, new) or 0)) if is_sure else ORDINARY
    return -limit, limit


def _doubted(large: Mapping[str, Floats], ranges: Ranges, new: Ranges) -> list[str]:
    return [name for name, ends in large.items() if outside(ends, _trusted(ranges, name, new)).any()]


@dataclass(frozen=True)
class Seen:
    """What is known of a part of a batch. Parts merge in any order."""

    events: int = 0
    ranges: Ranges = NO_RANGES  # with the outliers
    passed: Mapping[str, float] = field(default_factory=dict)  # the largest size that went to the learner
    newest: Mapping[str, int] = field(default_factory=dict)  # the time of the last value that did
    periods: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # of the rewards of each magnitude

    def __add__(self, other: Self) -> Self:
        passed, newest = _greater(self.passed, other.passed), _greater(self.newest, other.newest)
        periods = dict(self.periods)
        for magnitude, (first, last) in other.periods.items():
            own = periods.get(magnitude, (first, last))
            periods[magnitude] = min(first, own[0]), max(last, own[1])
        return type(self)(self.events + other.events, self.ranges + other.ranges, passed, newest, periods)

    def rewards_leap(self) -> bool:
        """Whether many rewards of one size all come before many that are far larger."""
        counts = self.ranges.counts.get(REWARD, {})
        common = [magnitude for magnitude, count in counts.items() if count >= _LASTING]
        return any(
            high >= max(1, low + _LEAP) and self.periods[low][1] < self.periods[high][0]
            for low, high in product(common, common)
        )


def _periods(events: Events) -> dict[int, tuple[int, int]]:
    rows = np.flatnonzero(events.rewards)
    sizes, times = magnitudes(events.rewards[rows]) - LEAST_MAGNITUDE, events.times[rows]
    counts = np.bincount(sizes)
    first, last = np.full(len(counts), END_OF_TIME), np.full(len(counts), NO_TIME)
    np.minimum.at(first, sizes, times)
    np.maximum.at(last, sizes, times)
    return {
        int(size) + LEAST_MAGNITUDE: (int(first[size]), int(last[size])) for size in np.flatnonzero(counts)
    }


def _greater(left: Mapping[str, Any], right: Mapping[str, Any]) -> dict[str, Any]:
    return {**left, **{name: max(value, left.get(name, value)) for name, value in right.items()}}


class Screen:
    """Passes the usual events of one worker's part of a batch, and holds the others for the `Verdict`."""

    def __init__(self, encoder: Encoder, learned: Ranges) -> None:
        self._gauge, self._learned = Gauge(encoder), learned
        self.seen = Seen()

    def split(self, events: Events) -> tuple[Events, Events | None]:
        gauge, learned = self._gauge, self._learned
        large = gauge.large(events, learned.stated)
        doubted = _doubted(large, learned, self.seen.ranges)
        self.seen += Seen(len(events), gauge.count(events, doubted), periods=_periods(events))
        held = None
        rows = gauge.beyond(events, {name: _trusted(learned, name, self.seen.ranges) for name in doubted})
        if rows.any():
            events, held = events.take(~rows), events.take(rows)
            large = gauge.large(events)
        passed = {name: float(np.abs(ends).max()) for name, ends in large.items()}
        self.seen += Seen(passed=passed, newest=gauge.newest(events))
        return events, held


class Verdict:
    """Which values are outliers, by all of a batch and the model that it resumes."""

    def __init__(self, encoder: Encoder, learned: Ranges, seen: Seen) -> None:
        self._gauge, self._learned, self._seen = Gauge(encoder), learned, seen
        self._allowed = {name: learned.allowed(name, seen.ranges) for name in self._gauge.fields}

    @property
    def ranges(self) -> Ranges:
        """For the new model."""
        return (self._learned + self._seen.ranges.within(self._allowed)).of_fields(self._gauge.fields)

    def split(self, events: Events, fields: Iterable[str] | None = None) -> tuple[Events, list[Rejected]]:
        names = self._gauge.large(events, self._learned.stated) if fields is None else fields
        allowed = {name: self._allowed[name] for name in names}
        return self._gauge.split(events, allowed, self._learned, self._seen.ranges)

    def is_usual(self, rewards: Floats) -> Any:
        return ~outside(rewards, self._allowed[REWARD])

    def check_scale(self, held: Iterable[Events]) -> None:
        """Fail if some field's outliers are no accident."""
        learned, seen = self._learned, self._seen
        outliers, latest = Counter[str](), Counter[str]()
        for events in held:
            for name in self._gauge.large(events, learned.stated):
                times = events.times[outside(self._gauge.column(events, name), self._allowed[name])]
                outliers[name] += len(times)
                latest[name] += int((times > seen.newest.get(name, NO_TIME)).sum())
        for name in self._changed(outliers, latest):
            is_known = name in learned.stated or learned.total(name) >= ENOUGH
            usual = learned.describe(name, NO_RANGES) if is_known else "the size of the others"
            raise LinUCBError(f"{changed_scale(name, usual)}. Nothing was written")

    def _changed(self, outliers: Counter[str], latest: Counter[str]) -> Iterator[str]:
        seen = self._seen
        for name, count in outliers.items():
            too_many = min(_JUNK_SHARE * seen.events, seen.ranges.total(name) / 2)
            if latest[name] >= _LASTING or (count >= _LASTING and count > too_many):
                yield name
        for name, size in seen.passed.items():  # a worker saw so many outliers that it took them for usual
            if size > max(map(abs, self._allowed[name])):
                yield name
        alike = seen.ranges.within({REWARD: self._learned.same_scale(REWARD)}).total(REWARD)
        if seen.ranges.total(REWARD) - alike >= max(_LASTING, alike):
            yield REWARD
        if REWARD not in self._learned.stated and seen.rewards_leap():
            yield REWARD


class Judged(NamedTuple):
    events: Events | None
    rejected: list[Rejected]


class Guard:
    """A stream's judge. It holds a large value until its field has enough others, or for `HOLD`."""

    def __init__(self, encoder: Encoder, ranges: Ranges, state: Mapping[str, Any] | None = None) -> None:
        """`state` is from `to_json`, perhaps under other features."""
        self._encoder, self.gauge = encoder, Gauge(encoder)
        self.ranges = ranges.of_fields(self.gauge.fields)
        state = state or {}
        # By field: by how many its recent outliers outnumber its other values.
        self._runs: dict[str, int] = {
            name: run for name, run in state.get("runs", {}).items() if name in self.gauge.fields
        }
        self._held: Events | None = None
        self.due: int = state.get("due", END_OF_TIME)
        if "held" in state:
            held = Events.from_bytes(b64decode(state["held"]))
            self._held = reencoded(held, Encoder.of(**state["layout"]), encoder)

    def to_json(self) -> dict[str, Any]:
        state = {"ranges": self.ranges.to_json(), "runs": self._runs, "due": self.due}
        if self._held is None:
            return state
        return state | {"held": b64encode(self._held.to_bytes()).decode(), "layout": self._encoder.to_json()}

    def state_ranges(self, stated: Mapping[str, Range]) -> None:
        """A new range ends its field's alarm."""
        for name, pair in stated.items():
            if self.ranges.stated.get(name) != pair:
                self._runs.pop(name, None)
        self.ranges = self.ranges.stating(stated)

    @property
    def alarm(self) -> str:
        for name in sorted(self._runs):
            if self._runs[name] >= _LASTING:
                cause = changed_scale(name, self.ranges.describe(name, NO_RANGES))
                return f"{cause}. Until then their events are set aside"
        return ""

    def note(self, counted: Ranges, now: int) -> Judged:
        """Take the counts of ordinary events, which have gone to the learner by another way."""
        self.ranges += counted
        runs = {name: run - counted.total(name) for name, run in self._runs.items()}
        self._runs = {name: run for name, run in runs.items() if run > 0}
        return self.judge(None, now)

    def judge(self, new: Events | None, now: int) -> Judged:
        """What can be learned or rejected by now, of the `new` events and those that are held."""
        if not (parts := [part for part in (self._held, new) if part]):
            return Judged(None, [])
        events, gauge, ranges = Events.concat(parts), self.gauge, self.ranges
        large = gauge.large(events, ranges.stated)
        doubted = _doubted(large, ranges, NO_RANGES)
        counted = gauge.count(events, doubted)
        unknown = [
            name
            for name in doubted
            if now < self.due
            and name not in ranges.stated
            and ranges.total(name) + counted.total(name) < ENOUGH
        ]
        self._held, self.due = None, (min(self.due, now + HOLD) if unknown else END_OF_TIME)
        if unknown:
            rows = gauge.beyond(events, dict.fromkeys(unknown, (-ORDINARY, ORDINARY)))
            self._held, events = replace(events.take(rows), notes={}), events.take(~rows)
            counted = gauge.count(events, doubted)
        allowed = {}
        for name in {*doubted, *self._runs, *({REWARD} & large.keys())}:
            allowed[name] = self._follow(name, events, ranges.allowed(name, counted))
        kept, rejected = gauge.split(events, allowed, ranges, NO_RANGES if self.alarm else counted)
        counted = gauge.count(kept, doubted) if rejected else counted
        self.ranges += counted.of_fields(name for name in gauge.fields if self._runs.get(name, 0) < _STARTING)
        return Judged(kept or None, rejected)

    def _follow(self, name: str, events: Events, allowed: Range) -> Range:
        """Bring the field's run up to date. What is allowed is less during a change of scale."""
        low, high = self.ranges.same_scale(name)
        strict = max(low, allowed[0]), min(high, allowed[1])
        values = self.gauge.column(events, name)[np.argsort(events.times, kind="stable")]
        steps = np.where(outside(values[values != 0], strict), 1, -1)
        # A walk that cannot go below 0 ends as far above its lowest point as a free one does.
        walk = np.cumsum(np.append(self._runs.pop(name, 0), steps))
        if run := min(int(walk[-1] - walk.min(initial=0)), 2 * _LASTING):
            self._runs[name] = run
        return strict if run >= _LASTING else allowed
