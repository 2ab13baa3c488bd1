"""The stage between the join and the learner, which sets events with wild values aside."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import apache_beam as beam
import numpy as np
from apache_beam.coders import StrUtf8Coder
from apache_beam.metrics import Metrics
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindow, GlobalWindows
from apache_beam.utils.timestamp import Timestamp

from linucb.data.events import Events
from linucb.data.times import END_OF_TIME, now
from linucb.features.settings import Settings
from linucb.join.batch import Amendment, Carried
from linucb.model.gauge import Gauge
from linucb.model.guard import Guard, Judged, Screen, Seen, Verdict
from linucb.model.learner import learner_of
from linucb.model.memory import check_memory
from linucb.model.ranges import REWARD, Range, Ranges
from linucb.model.snapshot import Snapshot
from transforms._compat import LeanDoFn, lean_flat_map
from transforms.base import PCollection, Stage, keyed, meet, side, use_one_blas_thread
from transforms.coders import Block
from transforms.learn import Learned
from transforms.model_state import InitialModel
from transforms.reporting import METRICS_NAMESPACE, report, reporting


class Screened(NamedTuple):
    events: PCollection  # those that were never in doubt
    held: PCollection  # those that the whole log has cleared, for `LearnHeld`
    ranges: PCollection  # the new model's `Ranges`
    amendments: PCollection | None
    carried: PCollection | None
    rejected: PCollection
    tally: PCollection


class ScreenEvents(Stage):
    """Judge a batch's `Events` by one another and by the `learned` ranges. Gives `Screened`.

    It also takes the outliers from a join's `amendments` and `carried`, and fails on a change of scale.
    """

    def __init__(
        self,
        settings: Any,
        learned: Ranges,
        amendments: PCollection | None = None,
        carried: PCollection | None = None,
    ) -> None:
        super().__init__()
        self._settings, self._learned = settings, learned
        self._amendments, self._carried = amendments, carried

    def expand(self, events: PCollection) -> Screened:
        settings, amendments, carried = side(self._settings), self._amendments, self._carried
        screened = events | "Screen" >> reporting(
            beam.ParDo(_Screen(self._learned), settings), Events, held=Events, seen=Any
        )
        verdict = (
            screened.seen
            | "Merge" >> beam.CombineGlobally(_merged)
            | "Decide" >> beam.Map(_verdict, settings, self._learned, beam.pvalue.AsIter(screened.held))
        )
        stages = [screened.held | "Judge" >> reporting(beam.FlatMap(_judge_held, side(verdict)), Events)]
        if amendments is not None:
            stages.append(amendments | "Judge amendments" >> reporting(beam.FlatMap(_amend, side(verdict))))
            amendments = stages[-1].main
        if carried is not None:
            carried = carried | "Judge carried" >> beam.Map(_carry, side(verdict))
        return Screened(
            screened.main,
            stages[0].main,
            verdict | "Ranges" >> beam.Map(_ranges),
            amendments,
            carried,
            [stage.rejected for stage in stages] | "Rejected" >> beam.Flatten(),
            [stage.tally for stage in stages] | "Tally" >> beam.Flatten(),
        )


class _Screen(beam.DoFn):
    def __init__(self, learned: Ranges) -> None:
        self._learned = learned

    def start_bundle(self) -> None:
        self._screen: Screen | None = None
        self._arms: set[str] = set()

    def process(self, events: Any, settings: Any) -> Iterator[Any]:
        if not (settings.shared_only or self._arms.issuperset(events.names)):
            self._arms.update(events.names[code] for code in np.unique(events.codes))
            check_memory(len(self._arms), settings)
        self._screen = self._screen or Screen(settings.encoder, self._learned)
        usual, held = self._screen.split(events)
        if usual:
            yield usual
        if held:
            yield beam.pvalue.TaggedOutput("held", held)

    def finish_bundle(self) -> Iterator[Any]:
        if self._screen:
            yield beam.pvalue.TaggedOutput("seen", GlobalWindows.windowed_value(self._screen.seen))


def _merged(parts: Any) -> Any:
    return sum(parts, Seen())


def _verdict(seen: Any, settings: Any, learned: Any, held: Any) -> Any:
    verdict = Verdict(settings.encoder, learned, seen)
    verdict.check_scale(held)
    return verdict


def _ranges(verdict: Any) -> Any:
    return verdict.ranges


def _outputs(judged: Judged) -> Iterator[Any]:
    if judged.events:
        yield judged.events
    if judged.rejected:
        yield from report({"rejected": len(judged.rejected)}, judged.rejected)


def _judge_held(events: Any, verdict: Any) -> Iterator[Any]:
    yield from _outputs(Judged(*verdict.split(events)))


def _amend(amendment: Any, verdict: Any) -> Iterator[Any]:
    """An event whose late reward is wild stays as it was learned."""
    events, rewards = amendment
    if (usual := verdict.is_usual(rewards)).any():
        yield Amendment(events.take(usual), rewards[usual])
    _, rejected = verdict.split(replace(events, rewards=rewards), [REWARD])
    count = len(rejected)
    yield from report({"rewards_rejected": count, "rewards_joined": -count, "amended": -count}, rejected)


def _carry(data: bytes, verdict: Any) -> bytes:
    carried = Carried.from_bytes(data)
    return replace(carried, decisions=verdict.split(carried.decisions)[0]).to_bytes()


class LearnHeld(Stage):
    """Step a batch's snapshots through the few `held` events, or add those up if `summed`. Gives `Learned`.

    They cannot join the others before `LearnArms`, since a runner would then store the whole log.
    """

    def __init__(self, held: PCollection, settings: Any, *, summed: bool = False) -> None:
        super().__init__()
        self._held, self._settings, self._summed = held, settings, summed

    def expand(self, snapshots: PCollection) -> Learned:
        settings = side(self._settings)
        by_arm = keyed(meet(snapshots, self._held) | "Key by arm" >> beam.FlatMap(_by_arm, settings), str)
        learn = reporting(beam.FlatMap(_learn_held, settings, self._summed), Snapshot)
        learned = by_arm | "Gather" >> beam.GroupByKey() | "Learn" >> learn
        return Learned(learned.main, learned.tally)


def _by_arm(part: Any, settings: Any) -> Any:
    return [(part.arm, part)] if isinstance(part, Snapshot) else learner_of(settings).keyed(part).by_arm()


def _learn_held(group: Any, settings: Any, summed: bool) -> Iterator[Any]:
    use_one_blas_thread()
    arm, parts = group[0], list(group[1])
    snapshot = next((part for part in parts if isinstance(part, Snapshot)), None)
    snapshot = snapshot or Snapshot.unseen(arm, settings)
    if blocks := [part for part in parts if isinstance(part, Events)]:
        events, learner = Events.concat(blocks), learner_of(settings)
        if summed:
            snapshot, counts = learner.sum(snapshot, events), {"summed": len(events)}
        else:
            snapshot, counts = learner.step(snapshot, events)
        yield from report({"learned": len(events), **counts})
    yield snapshot


class GuardStore(Protocol):
    """Keeps the guard for a runner whose own state does not outlive the process."""

    def guard(self) -> AbstractContextManager[Guard]: ...


class Guarded(NamedTuple):
    events: PCollection
    reports: PCollection | None  # for `WriteModel`: JSON with the `ranges` and the `alarm`, when they change
    rejected: PCollection
    tally: PCollection


class GuardEvents(Stage):
    """Judge a stream's `Events`, by the `stated` ranges and those that it learns. Gives `Guarded`.

    A block with only ordinary values goes straight on, and the guard's one key is sent its counts. With a
    `store`, the guard is there, and any element that is no block has it look at what it holds.
    """

    def __init__(
        self, settings: Settings, stated: Mapping[str, Range], initial: InitialModel, store: GuardStore | None
    ) -> None:
        super().__init__()
        self._settings, self._stated, self._initial, self._store = settings, stated, initial, store

    def expand(self, events: PCollection) -> Guarded:
        if self._store:
            with self._store.guard() as guard:
                guard.state_ranges(self._stated)
            judged = events | "Judge" >> reporting(lean_flat_map(_judge_in_store, self._store), Events)
            return Guarded(judged.main, None, judged.rejected, judged.tally)
        sort = beam.ParDo(_Sort(Gauge(self._settings.encoder), self._stated, self._initial))
        sorted_ = events | "Sort" >> reporting(sort, Events, doubted=Block)
        judge = beam.ParDo(_Judge(self._settings, self._stated, self._initial))
        on_one_key = keyed(sorted_.doubted | "To one key" >> lean_flat_map(_one_key), int)
        judged = on_one_key | "Judge" >> reporting(judge, Events, reports=Block)
        usual = (sorted_.main, judged.main) | "Usual" >> beam.Flatten()
        return Guarded(usual, judged.reports, judged.rejected, judged.tally)


def _judge_in_store(news: Any, store: Any) -> Iterator[Any]:
    with store.guard() as guard:
        judged = guard.judge(news if isinstance(news, Events) else None, now())
    yield from _outputs(judged)


def _one_key(news: Any) -> Any:
    return [(0, news)]


class _Sort(LeanDoFn):
    def __init__(self, gauge: Gauge, stated: Mapping[str, Range], initial: InitialModel) -> None:
        self._gauge, self._stated, self._initial = gauge, stated, initial

    def process(self, events: Any) -> Iterator[Any]:
        stated = _stated(self._initial, self._stated)
        large = self._gauge.large(events, stated)
        if large.keys() - stated.keys() or self._gauge.beyond(events, {n: stated[n] for n in large}).any():
            yield beam.pvalue.TaggedOutput("doubted", events)
        else:
            yield events
            yield beam.pvalue.TaggedOutput("doubted", json.dumps(self._gauge.count(events).to_json()))


def _stated(initial: InitialModel, given: Mapping[str, Range]) -> dict[str, Range]:
    return {**(initial.model.ranges.stated if initial.model else {}), **given}


class _Judge(LeanDoFn):
    """Savepoints depend on the names of its state and timers."""

    GUARD = ReadModifyWriteStateSpec("guard", StrUtf8Coder())
    RELEASE = TimerSpec("guard_release", TimeDomain.REAL_TIME)
    END = TimerSpec("guard_end", TimeDomain.WATERMARK)

    def __init__(self, settings: Settings, stated: Mapping[str, Range], initial: InitialModel) -> None:
        self._encoder, self._stated, self._initial = settings.encoder, stated, initial

    def process(
        self,
        element: Any,
        state: Any = beam.DoFn.StateParam(GUARD),
        release: Any = beam.DoFn.TimerParam(RELEASE),
        end: Any = beam.DoFn.TimerParam(END),
    ) -> Iterator[Any]:
        news, (guard, told) = element[1], self._open(state)
        due = guard.due
        if isinstance(news, Events):
            judged = guard.judge(news, now())
        else:
            judged = guard.note(Ranges.from_json(json.loads(news)), now())
        if guard.due == END_OF_TIME != due:
            release.clear()
        elif guard.due != due:
            release.set(Timestamp(micros=guard.due))
            end.set(GlobalWindow().max_timestamp())
        yield from self._close(state, guard, told, judged)

    @on_timer(RELEASE)
    def when_due(self, state: Any = beam.DoFn.StateParam(GUARD)) -> Iterator[Any]:
        yield from self._release(state)

    @on_timer(END)
    def at_end(
        self, state: Any = beam.DoFn.StateParam(GUARD), release: Any = beam.DoFn.TimerParam(RELEASE)
    ) -> Iterator[Any]:
        release.clear()  # or Flink's drain never ends
        yield from self._release(state)

    def _release(self, state: Any) -> Iterator[Any]:
        guard, told = self._open(state)
        yield from self._close(state, guard, told, guard.judge(None, END_OF_TIME))

    def _open(self, state: Any) -> tuple[Guard, str]:
        """Also the outline of the last report."""
        stored = json.loads(state.read() or "{}")
        if stored:
            ranges = Ranges.from_json(stored["ranges"])
        else:
            first = self._initial.model
            ranges = Gauge(first.settings.encoder if first else self._encoder).first_ranges(first)
        guard = Guard(self._encoder, ranges, stored)
        guard.state_ranges(self._stated)
        return guard, stored.get("told", "")

    def _close(self, state: Any, guard: Guard, told: str, judged: Judged) -> Iterator[Any]:
        ranges = guard.ranges
        # A report has the model file written, so counts are told again only when they have doubled.
        doublings = sum(count.bit_length() for counts in ranges.counts.values() for count in counts.values())
        outline = ascii((guard.alarm, sorted(ranges.stated.items()), doublings))
        state.write(json.dumps(guard.to_json() | {"told": outline}))
        yield from _outputs(judged)
        if guard.alarm and judged.rejected:
            Metrics.counter(METRICS_NAMESPACE, "alarm:changed_scale").inc()
        if outline != told:
            news = json.dumps({"ranges": ranges.to_json(), "alarm": guard.alarm})
            yield beam.pvalue.TaggedOutput("reports", news)
