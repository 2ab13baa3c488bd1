"""The sums from which servers on a broker show the job's match rate and lift."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.coders import BooleanCoder, BytesCoder, StrUtf8Coder
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindow, GlobalWindows
from apache_beam.utils.timestamp import Timestamp

from linucb.data.events import GROUP_NOTES, RECORD, Events
from linucb.data.times import Duration, as_duration, now
from linucb.errors import LinUCBError
from linucb.evaluation.groups import GroupSums
from linucb.evaluation.job_sums import JobSums, sums_path
from linucb.io import storage
from linucb.io.experiment_log import group_sums
from transforms.base import PCollection, Stage, keyed


class Summed(NamedTuple):
    events: PCollection
    sums: PCollection  # the bytes of `JobSums`


class SumGroups(Stage):
    """Sum the joined `Events` that have a group, and pass all on without its notes. Gives `Summed`."""

    def expand(self, events: PCollection) -> Summed:
        summing = beam.ParDo(_SumGroups()).with_output_types(Events, sums=bytes)
        summed = events | "Sum" >> summing.with_outputs("sums", main="main")
        return Summed(summed.main, summed.sums)


class _SumGroups(beam.DoFn):
    """A bundle at a time, since a page may lie in two of the blocks that a join closes together."""

    def start_bundle(self) -> None:
        self._grouped: list[Events] = []

    def process(self, events: Any, timestamp: Any = beam.DoFn.TimestampParam) -> Iterator[Any]:
        if "share" in events.notes:
            bare = replace(events.without_notes(RECORD), contexts=np.empty((len(events), 0)))
            self._grouped.append(bare.take(bare.notes["share"] > 0))
            self._time = timestamp
            events = replace(
                events, notes={n: note for n, note in events.notes.items() if n not in GROUP_NOTES}
            )
        yield events

    def finish_bundle(self) -> Iterator[Any]:
        if any(self._grouped):
            sums = JobSums(Counter(), group_sums(Events.concat(self._grouped)).to_bytes())
            yield beam.pvalue.TaggedOutput("sums", GlobalWindows.windowed_value(sums.to_bytes(), self._time))


class PublishSums(Stage):
    """Add the `sums` of `SumGroups` up with the `tallies`, and write them within `interval` of a change.

    Restored sums of the groups are dropped if they are of another `design`. `costs` are as in `GroupSums`.
    """

    def __init__(
        self,
        tallies: Sequence[PCollection],
        model: str,
        interval: Duration,
        design: str,
        costs: frozenset[str],
    ) -> None:
        super().__init__()
        self._tallies = tallies
        self._publish = _Publish(sums_path(model), as_duration(interval), design, costs)

    def expand(self, sums: PCollection) -> PCollection:
        count = beam.FlatMap(_wanted_counts).with_output_types(bytes)
        parts = [tally | f"Counts {number}" >> count for number, tally in enumerate(self._tallies)]
        on_one_key = [sums, *parts] | "All sums" >> beam.Flatten() | "To one key" >> beam.Map(_one_key)
        return keyed(on_one_key, int, bytes) | "Publish" >> beam.ParDo(self._publish)


def _wanted_counts(tally: Any) -> Iterator[bytes]:
    """Those that change when joins close or a record is rejected, and not with each block that is read."""
    wanted = {
        name: count
        for name, count in tally.counts.items()
        if name.startswith(("rewards_", "reason:", "not_shown")) and name != "rewards_read"
    }
    if wanted:
        yield JobSums(Counter(wanted)).to_bytes()


def _one_key(sums: Any) -> Any:
    return 0, sums


@dataclass(eq=False)
class _Publish(beam.DoFn):
    """Savepoints depend on the names of its state and timers."""

    path: str
    interval: int
    design: str
    costs: frozenset[str]

    COUNTS = ReadModifyWriteStateSpec("counts", BytesCoder())
    GROUPS = ReadModifyWriteStateSpec("groups", BytesCoder())
    DESIGN = ReadModifyWriteStateSpec("design", StrUtf8Coder())
    UNWRITTEN = ReadModifyWriteStateSpec("unwritten", BooleanCoder())
    WRITE = TimerSpec("sums_write", TimeDomain.REAL_TIME)
    END = TimerSpec("sums_end", TimeDomain.WATERMARK)

    def process(
        self,
        element: Any,
        counts: Any = beam.DoFn.StateParam(COUNTS),
        groups: Any = beam.DoFn.StateParam(GROUPS),
        design: Any = beam.DoFn.StateParam(DESIGN),
        unwritten: Any = beam.DoFn.StateParam(UNWRITTEN),
        write: Any = beam.DoFn.TimerParam(WRITE),
        end: Any = beam.DoFn.TimerParam(END),
    ) -> None:
        if design.read() != self.design:
            design.write(self.design)
            groups.clear()
        news = JobSums.from_bytes(element[1])
        if news.groups:
            parts = map(GroupSums.from_bytes, filter(None, (groups.read(), news.groups)))
            groups.write(replace(sum(parts, GroupSums()), costs=self.costs).to_bytes())
        else:
            counts.write(JobSums(_counts_in(counts) + news.counts).to_bytes())
        if not unwritten.read():
            unwritten.write(True)
            write.set(Timestamp(micros=now() + self.interval))
            end.set(GlobalWindow().max_timestamp())

    @on_timer(WRITE)
    def at_interval(
        self,
        counts: Any = beam.DoFn.StateParam(COUNTS),
        groups: Any = beam.DoFn.StateParam(GROUPS),
        unwritten: Any = beam.DoFn.StateParam(UNWRITTEN),
    ) -> None:
        self._write(counts, groups, unwritten)

    @on_timer(END)
    def at_end(
        self,
        counts: Any = beam.DoFn.StateParam(COUNTS),
        groups: Any = beam.DoFn.StateParam(GROUPS),
        unwritten: Any = beam.DoFn.StateParam(UNWRITTEN),
        write: Any = beam.DoFn.TimerParam(WRITE),
    ) -> None:
        write.clear()  # or Flink's drain never ends
        self._write(counts, groups, unwritten)

    def _write(self, counts: Any, groups: Any, unwritten: Any) -> None:
        if unwritten.read():
            unwritten.clear()
            try:
                storage.replace(self.path, JobSums(_counts_in(counts), groups.read() or b"").to_bytes())
            except LinUCBError as error:  # the next change tries again
                logging.error("linucb: the match rate and the lift are out of date: %s", error.args[-1])


def _counts_in(state: Any) -> Counter[str]:
    return JobSums.from_bytes(stored).counts if (stored := state.read()) else Counter()
