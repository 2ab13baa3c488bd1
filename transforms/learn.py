"""The stateful learner."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.coders import BooleanCoder, BytesCoder
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindow, GlobalWindows
from apache_beam.utils.timestamp import MIN_TIMESTAMP, Timestamp

from linucb.data.arrays import groups
from linucb.data.events import RECORD, Events
from linucb.data.times import Duration, as_duration, now
from linucb.errors import UsageError
from linucb.features.settings import Settings
from linucb.model.learner import learner_of, load_step
from linucb.model.ledger import Ledger
from linucb.model.snapshot import Snapshot
from transforms._compat import LeanDoFn, lean_flat_map
from transforms.base import PCollection, Stage, is_streaming, keyed, side, use_one_blas_thread
from transforms.model_state import NO_MODEL, InitialModel
from transforms.per_process import OnePerProcess
from transforms.reporting import report, reporting

LEARN_MODES = ("auto", "per-event", "summed")
SNAPSHOTS = "snapshots"
_BUFFER_NUMBERS = 2**22
_EVENTS_PER_ARM = 4096  # worth the Python that it takes to pass an arm's block on
_LEAST_SAMPLE = 1000


class Learned(NamedTuple):
    snapshots: PCollection  # in batch, each arm's one `Snapshot`; in a stream, ever newer ones
    tally: PCollection


def hot_arms(sample: Sequence[str], workers: int) -> list[str]:
    """The arms whose key would hold back the job: each has over 1.5 workers' share of the events."""
    counts = Counter(sample if len(sample) >= _LEAST_SAMPLE else ())
    return sorted(arm for arm, count in counts.items() if count * workers > 1.5 * len(sample))


class LearnArms(Stage):
    """Key blocks of `Events` by arm, and learn each arm in a stateful DoFn. Gives `Learned`.

    `learn` is `per-event` (a Sherman-Morrison step for each event), `summed` (ledgers are made before the
    shuffle, and merged) or `auto`, which sums the `hot` arms and steps the rest. `resume` holds snapshots to
    start from. A stream may instead have an `initial` model, from which an arm is read at its first event.
    A stream publishes a changed arm as soon as it can, but once in a `snapshot_interval`, and drops idle arms
    by the watermark if it has an interval or is to `retire` them. A shared-only model is keyed by so many
    `shards` in place of arms, and its ledgers are merged where the snapshots meet. A batch's `amendments`
    correct the rewards of events in `resume`.
    """

    def __init__(
        self,
        settings: Any,
        *,
        resume: PCollection | None = None,
        initial: InitialModel | None = None,
        learn: str = "auto",
        hot: Collection[str] = (),
        snapshot_interval: Duration = 0,
        retire: bool = False,
        shards: int = 1,
        amendments: PCollection | None = None,
    ) -> None:
        super().__init__()
        self._shards, self._amendments = shards, amendments
        if learn not in LEARN_MODES:
            raise UsageError(f"learn must be one of {', '.join(LEARN_MODES)}, not {learn!r}")
        self._settings, self._resume, self._initial = settings, resume, initial
        self._summed = None if learn == "summed" else frozenset(hot if learn == "auto" else ())
        self._interval, self._retire = as_duration(snapshot_interval), retire

    def expand(self, events: PCollection) -> Learned:
        streaming, settings, resume = is_streaming(events), side(self._settings), self._resume
        if self._initial and not streaming:
            raise UsageError("`initial` is for a stream; give a batch `resume`")
        by_arm = keyed(
            events | "Key by arm" >> beam.ParDo(_KeyByArm(self._summed, streaming, self._shards), settings),
            str,
        )
        start = None
        if resume is not None and self._amendments is not None:
            of_arms = self._amendments | "Amendments by arm" >> beam.FlatMap(_amendments_by_arm, settings)
            amend = beam.Map(_amended, beam.pvalue.AsMultiMap(keyed(of_arms, str, Any)), settings)
            resume = resume | "Amend" >> amend.with_output_types(Snapshot)
        if resume is not None:
            resumed = keyed(resume | "Key resumed" >> lean_flat_map(_key_snapshot), str)
            if streaming:
                by_arm = keyed((resumed, by_arm) | "With resumed" >> beam.Flatten(), str)
            else:  # a side input is there before the first event, so that the steps go on from it
                start = beam.pvalue.AsMultiMap(resumed)
        several = events.pipeline.options.view_as(DirectOptions).direct_num_workers != 1
        if not streaming and several and self._summed is None:
            # The local runner gives a stage with state to one worker, and with it all that is fused to it.
            # It holds a shuffle in memory, so only ledgers are worth one.
            by_arm = keyed(by_arm | "Unfuse" >> beam.Reshuffle(), str)
        learner = _LearnArm(self._interval if streaming else None, self._initial, self._retire)
        learned = by_arm | "Learn" >> reporting(beam.ParDo(learner, settings, start), snapshots=Snapshot)
        snapshots = learned.snapshots
        if start is not None:
            changed = beam.pvalue.AsDict(snapshots | "Changed arms" >> beam.Map(_arm_and_count))
            unchanged = resume | "Unchanged" >> beam.FlatMap(_unless_in, changed).with_output_types(Snapshot)
            snapshots = (snapshots, unchanged) | "Every arm" >> beam.Flatten()
        return Learned(snapshots, learned.tally)


def _key_snapshot(snapshot: Any) -> Any:
    return [(snapshot.arm, snapshot)]


def _amendments_by_arm(amendment: Any, settings: Any) -> Iterator[Any]:
    events = learner_of(settings).keyed(amendment.events)
    for code, rows in groups(events.codes):
        yield events.names[code], (events.take(rows).to_bytes(), amendment.rewards[rows].tolist())


def _amended(snapshot: Any, amendments: Any, settings: Any) -> Any:
    for events, rewards in amendments[snapshot.arm]:
        snapshot = learner_of(settings).amend(snapshot, Events.from_bytes(events), np.array(rewards))
    return snapshot


def _arm_and_count(snapshot: Any) -> Any:
    return snapshot.arm, snapshot.count


def _unless_in(snapshot: Any, arms: Any) -> Any:
    return [] if snapshot.arm in arms else [snapshot]


class _KeyByArm(LeanDoFn):
    """Emits (arm, Events), or (arm, Ledger) for the `summed` arms; None stands for all.

    It gathers a bundle's blocks until each arm has enough events.
    """

    def __init__(self, summed: frozenset[str] | None, streaming: bool, shards: int) -> None:
        self._summed, self._streaming, self._shards = summed, streaming, shards

    def start_bundle(self) -> None:
        use_one_blas_thread()
        self._blocks: list[Events] = []
        self._waiting, self._latest = 0, MIN_TIMESTAMP
        self._arms: set[str] = set()
        self._ledgers: dict[str, Ledger] = {}

    def process(self, events: Any, settings: Any, timestamp: Any = beam.DoFn.TimestampParam) -> Iterator[Any]:
        self._settings: Settings = settings
        if self._streaming:  # where the learner retires an arm by it
            self._latest = max(self._latest, timestamp)
        if events.contexts.shape[1] != settings.encoder.dimension:
            raise UsageError(
                f"these events have {events.contexts.shape[1]} features, "
                f"and the model has {settings.encoder.dimension}"
            )
        events = learner_of(settings).keyed(events, self._shards)
        self._blocks.append(events)
        self._waiting += len(events)
        self._arms.update(events.names)
        arms, dimension = len(self._arms), settings.encoder.dimension
        room = max(_BUFFER_NUMBERS, arms * dimension**2) // (dimension + 4)  # or what the ledgers take anyway
        if self._waiting >= min(_EVENTS_PER_ARM * max(16, arms), room):
            if not (self._streaming or self._summed is None or settings.half_life):
                load_step()  # or the first arms of so many events would be left to the interpreter
            yield from self._split()

    def _split(self) -> Iterator[Any]:
        if not self._blocks:
            return
        blocks, settings = self._blocks, self._settings
        self._blocks, self._waiting = [], 0
        for arm, block in Events.by_arm(*blocks):
            if RECORD in block.notes or (self._summed is not None and arm not in self._summed):
                yield arm, block
            else:
                ledger = self._ledgers.get(arm) or Ledger.empty(settings.encoder.dimension)
                self._ledgers[arm] = ledger.add(block, settings.half_life)

    def finish_bundle(self) -> Iterator[Any]:
        for pair in [*self._split(), *self._ledgers.items()]:
            yield GlobalWindows.windowed_value(pair, self._latest)


class _Published(OnePerProcess):
    """When this worker last published each arm. It is no state, since forgetting it costs one snapshot."""

    def __init__(self) -> None:
        super().__init__()
        self.at: dict[str, int] = {}

    def output(self, snapshot: Snapshot) -> Any:
        self.at[snapshot.arm] = now()
        return beam.pvalue.TaggedOutput(SNAPSHOTS, snapshot)


class _LearnArm(LeanDoFn):
    """Holds one arm's A⁻¹, θ and ledger. Savepoints depend on the names of its state and timers."""

    ARM = ReadModifyWriteStateSpec("arm", BytesCoder())
    RESUMED = ReadModifyWriteStateSpec("resumed", BooleanCoder())
    UNPUBLISHED = ReadModifyWriteStateSpec("unpublished", BooleanCoder())
    END = TimerSpec("learn_end", TimeDomain.WATERMARK)
    PUBLISH = TimerSpec("learn_publish", TimeDomain.REAL_TIME)
    RETIRE = TimerSpec("learn_retire", TimeDomain.WATERMARK)

    def __init__(self, interval: int | None, initial: InitialModel | None, retire: bool) -> None:
        self._initial, self._retires = initial or NO_MODEL, retire or bool(interval)
        self._interval = interval  # None in batch, which publishes only at the end
        self._published = _Published()

    def process(
        self,
        element: Any,
        settings: Any,
        start: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        state: Any = beam.DoFn.StateParam(ARM),
        resumed: Any = beam.DoFn.StateParam(RESUMED),
        unpublished: Any = beam.DoFn.StateParam(UNPUBLISHED),
        end: Any = beam.DoFn.TimerParam(END),
        publish: Any = beam.DoFn.TimerParam(PUBLISH),
        retire: Any = beam.DoFn.TimerParam(RETIRE),
    ) -> Iterator[Any]:
        use_one_blas_thread()
        arm, news = element
        settings = self._initial.with_latest_prior(settings)
        learner, stored = learner_of(settings), state.read()
        if stored:
            snapshot = self._initial.revisions.snapshot(stored)
        elif self._initial.first and not resumed.read():  # an arm that has since expired starts afresh
            snapshot = self._initial.arm(arm) or Snapshot.unseen(arm, settings)
            resumed.write(True)
        else:
            snapshot = next(iter(() if start is None else start[arm]), None) or Snapshot.unseen(arm, settings)
        if isinstance(news, Events):
            snapshot, counts = learner.step(snapshot, news)
            yield from report({"learned": len(news), **counts})
        elif isinstance(news, Ledger):
            snapshot = learner.merge(snapshot, news)
            yield from report({"learned": news.count, "summed": news.count})
        elif news.expired:
            if news.version > snapshot.version and snapshot.count:
                yield from self._expire(state, snapshot)
            return
        elif resumed.read():  # a job restored from a savepoint may send its resumed model again
            return
        else:
            snapshot = learner.merge(snapshot, news.ledger) if stored else news
            resumed.write(True)
        state.write(self._initial.revisions.pack(snapshot))

        if self._interval is not None and now() >= self._published.at.get(arm, 0) + self._interval:
            yield self._published.output(snapshot)
        elif not unpublished.read():
            unpublished.write(True)
            end.set(GlobalWindow().max_timestamp())
            if self._interval is not None:
                publish.set(Timestamp(micros=self._published.at[arm] + self._interval))
        if self._retires and settings.arm_ttl:
            retire.set(Timestamp(micros=max(snapshot.ledger.newest, timestamp.micros) + settings.arm_ttl))

    @on_timer(END)
    def at_end(
        self,
        state: Any = beam.DoFn.StateParam(ARM),
        unpublished: Any = beam.DoFn.StateParam(UNPUBLISHED),
        publish: Any = beam.DoFn.TimerParam(PUBLISH),
    ) -> Iterator[Any]:
        if self._interval is not None:
            publish.clear()  # or Flink's drain never ends
        yield from self._publish(state, unpublished)

    @on_timer(PUBLISH)
    def at_interval(
        self, state: Any = beam.DoFn.StateParam(ARM), unpublished: Any = beam.DoFn.StateParam(UNPUBLISHED)
    ) -> Iterator[Any]:
        yield from self._publish(state, unpublished)

    @on_timer(RETIRE)
    def when_idle(
        self,
        timestamp: Any = beam.DoFn.TimestampParam,
        state: Any = beam.DoFn.StateParam(ARM),
    ) -> Iterator[Any]:
        # A drain fires every timer, also those whose time has not come.
        if timestamp.micros <= now() and (stored := state.read()):
            yield from self._expire(state, self._initial.revisions.snapshot(stored))

    def _publish(self, state: Any, unpublished: Any) -> Iterator[Any]:
        if unpublished.read() and (stored := state.read()):
            yield self._published.output(self._initial.revisions.snapshot(stored))
        unpublished.clear()

    def _expire(self, state: Any, snapshot: Snapshot) -> Iterator[Any]:
        state.clear()
        self._published.at.pop(snapshot.arm, None)
        yield beam.pvalue.TaggedOutput(SNAPSHOTS, replace(snapshot, expired=True))
        yield from report({"retired": 1})
