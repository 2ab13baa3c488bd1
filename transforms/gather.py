"""Gathering a stream's events before they are keyed by arm."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.coders import BytesCoder
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp

from linucb.data import packing
from linucb.data.arrays import Bools, Ints, groups, texts
from linucb.data.events import Events, hash_ids
from linucb.data.limits import MAX_ARMS
from linucb.data.times import SECOND, Duration, as_duration, now
from linucb.features.settings import Settings
from linucb.model.admission import Admission, arms_in_memory
from transforms._compat import LeanDoFn, lean_flat_map
from transforms.base import PCollection, Stage, keyed
from transforms.join import JoinedEvents
from transforms.model_state import NO_MODEL, InitialModel
from transforms.reporting import report, reporting

_GATHERED_BYTES = 48 * 2**20  # in a shard, and released in a bundle, whose output Flink holds on its heap
_HOLD_PER_ARM = 10_000  # microseconds; about three times what a visit to an arm takes on Flink
_BUSY, _BUSY_PER_FEATURE = 200, 4  # an arm's events in one block that are worth a visit of their own
_ADMITTED_FOR = 60 * SECOND


class GatherEvents(Stage):
    """Hold a stream's events for `interval`, and reject those of arms past the limit. Gives `JoinedEvents`.

    Among many arms a block has only a few events for each, and each visit to an arm costs its whole state.
    So a stream that lags holds them until it has caught up, but by at most its lag.
    The arms are dealt to `shards` by hash, and each shard takes its share of the limit. The events of a busy
    arm are not held, which saves them two trips between the runner and a worker.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        interval: Duration = 0,
        shards: int = 1,
        initial: InitialModel | None = None,
    ) -> None:
        super().__init__()
        self._shards, self._gather = shards, _Gather(settings, as_duration(interval), shards, initial)
        self._route = _Route(settings, initial if interval else None)

    def expand(self, events: PCollection) -> JoinedEvents:
        routed = events | "Route" >> reporting(beam.ParDo(self._route), Events, busy=Events)
        by_shard = keyed(routed.main | "Key by shard" >> lean_flat_map(_by_shard, self._shards), int)
        gathered = by_shard | "Gather" >> reporting(beam.ParDo(self._gather), Events)
        every = (gathered.main, routed.busy) | "With busy" >> beam.Flatten()
        return JoinedEvents(every, gathered.rejected, gathered.tally)


def _shards_of(arms: Any, shards: int) -> Ints:
    return hash_ids(texts(arms)) % shards


def _by_shard(events: Any, shards: int) -> Iterator[Any]:
    for shard, rows in groups(_shards_of(events.names, shards)[events.codes]):
        yield shard, events if len(rows) == len(events) else events.take(rows)


class _Route(LeanDoFn):
    """An arm goes past its shard only if it has lately been sent there, and the model is far from full."""

    def __init__(self, settings: Settings, initial: InitialModel | None) -> None:
        self._initial = None if settings.shared_only else initial
        self._dimension = settings.encoder.dimension
        self._since, self._sent = 0, set[str]()

    def process(self, events: Any) -> Iterator[Any]:
        if self._initial and (passing := self._passing(events, self._initial)[events.codes]).any():
            yield beam.pvalue.TaggedOutput("busy", events if passing.all() else events.take(passing))
            events = events.take(~passing)
        if len(events):
            yield events

    def _passing(self, events: Events, initial: InitialModel) -> Bools:
        """For each of the block's names."""
        counts = np.bincount(events.codes, minlength=len(events.names))
        passing = np.zeros(len(counts), bool)
        busy = np.flatnonzero(counts >= max(_BUSY, _BUSY_PER_FEATURE * self._dimension)).tolist()
        if busy and initial.arms_published() < _room(self._dimension, 1) // 2:
            if now() - self._since > _ADMITTED_FOR:
                self._since, self._sent = now(), set()
            passing[busy] = [events.names[code] in self._sent for code in busy]
            self._sent.update(events.names[code] for code in busy)
        return passing


def _room(dimension: int, shards: int) -> int:
    return min(MAX_ARMS // shards, arms_in_memory(dimension))


class _Held(NamedTuple):
    """What a shard's bag holds."""

    since: int
    size: int
    until: int  # when it is to be released, if that is after the interval

    @classmethod
    def read(cls, state: Any) -> "_Held":
        fields = packing.unpack(stored) if (stored := state.read()) else {"since": now()}
        return cls(*(fields.get(name, 0) for name in cls._fields))

    def write(self, state: Any) -> None:
        state.write(packing.pack(self._asdict()))


class _Gather(LeanDoFn):
    """Savepoints depend on the names of its state and timers."""

    BLOCKS = BagStateSpec("blocks", BytesCoder())
    HELD = ReadModifyWriteStateSpec("held", BytesCoder())
    ARMS = ReadModifyWriteStateSpec("arms", BytesCoder())
    RELEASE = TimerSpec("gather_release", TimeDomain.REAL_TIME)
    CAUGHT_UP = TimerSpec("gather_caught_up", TimeDomain.WATERMARK)
    END = TimerSpec("gather_end", TimeDomain.WATERMARK)

    def __init__(self, settings: Settings, interval: int, shards: int, initial: InitialModel | None) -> None:
        self._ttl, self._interval, self._shards = settings.arm_ttl, interval, shards
        self._initial = initial or NO_MODEL
        self._dimension = settings.encoder.dimension
        self._unlimited = settings.shared_only

    def start_bundle(self) -> None:
        self._released = 0

    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        blocks: Any = beam.DoFn.StateParam(BLOCKS),
        holding: Any = beam.DoFn.StateParam(HELD),
        arms: Any = beam.DoFn.StateParam(ARMS),
        release: Any = beam.DoFn.TimerParam(RELEASE),
        caught_up: Any = beam.DoFn.TimerParam(CAUGHT_UP),
        end: Any = beam.DoFn.TimerParam(END),
    ) -> Iterator[Any]:
        (shard, events), held = element, _Held.read(holding)
        if not self._interval:
            yield from self._release(shard, [events], blocks, holding, arms)
            return
        blocks.add(data := self._initial.revisions.pack(replace(events, ids=None, sources=None)))
        hold = min(now() - timestamp.micros, len(events.names) * self._shards * _HOLD_PER_ARM)
        size, until = held.size + len(data), max(held.until, held.since + hold)
        if not held.size:
            for timer in (release, caught_up):
                timer.set(Timestamp(micros=now() + self._interval))
            end.set(GlobalWindow().max_timestamp())
        if size >= _GATHERED_BYTES:
            release.set(Timestamp(micros=(until := now())))
        _Held(held.since, size, until).write(holding)

    @on_timer(CAUGHT_UP)
    def when_caught_up(
        self, holding: Any = beam.DoFn.StateParam(HELD), release: Any = beam.DoFn.TimerParam(RELEASE)
    ) -> None:
        if (held := _Held.read(holding)).size:
            held._replace(until=0).write(holding)
            release.set(Timestamp(micros=now()))

    @on_timer(RELEASE)
    def at_interval(
        self,
        shard: Any = beam.DoFn.KeyParam,
        blocks: Any = beam.DoFn.StateParam(BLOCKS),
        holding: Any = beam.DoFn.StateParam(HELD),
        arms: Any = beam.DoFn.StateParam(ARMS),
        release: Any = beam.DoFn.TimerParam(RELEASE),
    ) -> Iterator[Any]:
        held = _Held.read(holding)
        if held.until > now() or (self._released and self._released + held.size > _GATHERED_BYTES):
            release.set(Timestamp(micros=max(held.until, now())))
        else:
            self._released += held.size
            yield from self._release(shard, [], blocks, holding, arms)

    @on_timer(END)
    def at_end(
        self,
        shard: Any = beam.DoFn.KeyParam,
        blocks: Any = beam.DoFn.StateParam(BLOCKS),
        holding: Any = beam.DoFn.StateParam(HELD),
        arms: Any = beam.DoFn.StateParam(ARMS),
        release: Any = beam.DoFn.TimerParam(RELEASE),
    ) -> Iterator[Any]:
        release.clear()  # or Flink's drain never ends
        yield from self._release(shard, [], blocks, holding, arms)

    def _release(
        self, shard: int, parts: list[Events], blocks: Any, holding: Any, arms: Any
    ) -> Iterator[Any]:
        if holding.read():
            parts = [*map(self._initial.revisions.events, blocks.read()), *parts]
            blocks.clear()
            holding.clear()
        if not parts:
            return
        if self._unlimited:
            yield Events.concat(parts)
            return
        stored = arms.read()
        known = Admission(**packing.unpack(stored)) if stored else self._initial_arms(shard)
        room = _room(self._dimension, self._shards)
        before = len(known.arms), len(known.singles)
        events, rejected = known.admit(Events.concat(parts), room, self._ttl)
        if self._ttl or rejected or (len(known.arms), len(known.singles)) != before or not stored:
            arms.write(packing.pack(vars(known)))
        if len(events):
            yield events
        yield from report({"rejected": len(rejected)}, rejected)

    def _initial_arms(self, shard: int) -> Admission:
        every = list(first.arms.values()) if (first := self._initial.model) else []
        own = np.flatnonzero(_shards_of((snapshot.arm for snapshot in every), self._shards) == shard)
        snapshots = [every[place] for place in own]
        return Admission(
            {snapshot.arm: snapshot.ledger.newest for snapshot in snapshots},
            [snapshot.arm for snapshot in snapshots if snapshot.count == 1],
        )
