"""Reading files as blocks of events, requests and rewards."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np

from linucb.data.events import Events
from linucb.data.inputs import Input
from linucb.data.tally import Tally
from linucb.features.settings import Settings
from linucb.features.statistics import Statistics, completed
from linucb.io import files
from linucb.io.catalogue import open_catalogue
from linucb.io.formats.table import Table
from linucb.io.kinds import EventKind, Kind, RequestKind, RewardKind
from linucb.io.listing import Paths, list_files
from linucb.io.options import Reading, Training
from linucb.io.parsing.parser import RequestBlock
from linucb.io.parsing.schema import infer_settings
from linucb.io.parsing.terms import asked_terms
from linucb.io.reader import Log, Planner, Reader
from linucb.io.sampling import LogSample, fitted_to, needs_a_sample, with_prior_for
from linucb.join.rules import Rewards
from linucb.model.model import Model, check_arm_count
from linucb.model.snapshot import Snapshot
from transforms.base import PCollection, Stage, keyed, side, use_one_blas_thread
from transforms.read_model import ReadModel
from transforms.reporting import TALLY, report, reporting

_BLOCKS_AHEAD = 8  # for each thread, so that it works on while the learner steps through several


class EventLog(NamedTuple):
    events: PCollection  # blocks of `Events`
    settings: Any  # `Settings`, or a collection of the one that a first pass over the events finds
    resumed: PCollection | None  # the `Snapshot`s of the resumed model, with the features of `settings`
    inputs: PCollection  # every `Input` that the model will have learned
    rejected: PCollection
    tally: PCollection


class Blocks(NamedTuple):
    blocks: PCollection
    rejected: PCollection
    tally: PCollection


class ReadLog(Stage):
    """A `Log` as blocks of `block_type`, for a model with these `settings`. Gives `Blocks`.

    Where `settings` is a collection, columns are checked against the `known` settings, if given.
    `warnings` says what in the first records may be misread.
    """

    def __init__(
        self,
        log: Log,
        block_type: type,
        settings: Any,
        known: Settings | None = None,
        trained: Sequence[Input] = (),
    ) -> None:
        super().__init__()
        self.listing, self.settings, self._files, self._type = log.listing, settings, log.files(), block_type
        self._planner = Planner(log.kind, log.reading, trained=trained)
        known = settings if isinstance(settings, Settings) else known
        self.warnings = log.check(known) if known else []
        self.first_ids = log.first_ids(known or Settings()) if log.kind.is_joined else []

    def expand(self, begin: Any) -> Any:
        splits, tallies = self._plan(begin)
        read = self._parse(splits, self.settings)
        return Blocks(read.main, read.rejected, (*tallies, read.tally) | "Tally" >> beam.Flatten())

    def _plan(self, begin: Any) -> tuple[PCollection, list[PCollection]]:
        paths = begin | "Files" >> beam.Create(self._files)
        examined = paths | "Examine" >> reporting(beam.FlatMap(_examine, self._planner))
        alike = keyed(examined.main, str, Any) | "By first record" >> beam.GroupByKey()
        planned = alike | "Plan" >> reporting(beam.FlatMap(_plan, self._planner))
        return planned.main | "Spread splits" >> beam.Reshuffle(), [examined.tally, planned.tally]

    def _parse(self, splits: PCollection, settings: Any, threads: int = 1) -> Any:
        parse = beam.ParDo(_Parse(self._planner.kind, self._planner.reading, threads), side(settings))
        if threads > 1:
            splits = splits | "All splits" >> beam.combiners.ToList()
        return splits | "Parse" >> reporting(parse, self._type, inputs=Any)


def _tagged(found: Any) -> Any:
    return beam.pvalue.TaggedOutput(TALLY, found) if isinstance(found, Tally) else found


def _examine(file: Any, planner: Any) -> Iterator[Any]:
    yield _tagged(planner.examine(*file))


def _plan(group: Any, planner: Any) -> Iterator[Any]:
    yield from map(_tagged, planner.plan(group[1]))


def _read(reader: Reader, splits: Iterable[Any]) -> Iterator[Any]:
    """The blocks, and the progress at the end of each file."""
    for split in splits:
        for found in reader.read(split):
            if not isinstance(found, Input) or found.length == split.content.length:
                yield found


def _in_threads(sources: list[Iterator[Any]]) -> Iterator[Any]:
    """From each source in turn, while a thread for each works ahead."""
    with ExitStack() as stack:
        pools = [(source, stack.enter_context(ThreadPoolExecutor(1))) for source in sources]
        coming = deque((pool.submit(next, own, None), own, pool) for own, pool in pools * _BLOCKS_AHEAD)
        while coming:
            future, source, pool = coming.popleft()
            if (found := future.result()) is not None:
                coming.append((pool.submit(next, source, None), source, pool))
                yield found


class _Parse(beam.DoFn):
    """Reads a split or, with several `threads`, a list of them."""

    def __init__(self, kind: Kind, reading: Reading, threads: int) -> None:
        self._kind, self._reading, self._threads = kind, reading, threads
        self._arms: set[str] = set()

    def process(self, work: Any, settings: Any) -> Iterator[Any]:
        use_one_blas_thread()
        reader, threads = Reader(self._kind, settings, self._reading), self._threads
        if threads == 1:
            parts = _read(reader, [work])
        else:
            splits = sorted(work, key=lambda split: (split.rank, split.start))
            parts = _in_threads([_read(reader, splits[first::threads]) for first in range(threads)])
        for found in parts:
            if isinstance(found, Input):
                yield beam.pvalue.TaggedOutput("inputs", found)
                continue
            if isinstance(found.block, Events) and not (settings.arm_ttl or settings.shared_only):
                self._count_arms(found.block)
            if found.block is not None:
                yield found.block
            yield from report(found.counts, found.rejected)

    def _count_arms(self, events: Events) -> None:
        """An id column given as the arm is refused here, before each of its values has a matrix."""
        if not self._arms.issuperset(events.names):
            self._arms.update(events.names[code] for code in np.unique(events.codes))
            check_arm_count(len(self._arms))


class ReadRequests(ReadLog):
    """Files of requests as blocks, encoded for a model with these `settings`."""

    def __init__(
        self,
        paths: Paths,
        settings: Any,
        reading: Reading | None = None,
        *,
        known: Settings | None = None,
        alone: bool = False,
        paged: bool = False,
    ) -> None:
        super().__init__(
            Log(paths, RequestKind(alone, paged), reading or Reading()), RequestBlock, settings, known
        )


class ReadRewards(ReadLog):
    """Files of rewards as blocks. Of the `settings`, only the remembered column names matter."""

    def __init__(self, paths: Paths, settings: Any, reading: Reading | None = None) -> None:
        super().__init__(Log(paths, RewardKind(), (reading or Reading()).for_rewards()), Rewards, settings)


class ReadEvents(ReadLog):
    """Files of events as blocks, with the settings of the model that is to learn them. Gives `EventLog`.

    Each content is read once, and what the `resume` model has learned is left out. With `decisions`,
    records need an id and a timestamp and no reward, and go on to `JoinRewards`. With `with_ids`, blocks
    keep their event ids for `DropDuplicates`. An automatic encoding and a learned prior are fitted to a
    sample of the files, for which decisions need to be told their `rewards`. With several `threads`, one
    worker reads all the files in that many, which suits a runner that gives the next stages to one worker.
    """

    def __init__(
        self,
        paths: Paths,
        reading: Reading | None = None,
        training: Training | None = None,
        *,
        resume: str | None = None,
        decisions: bool = False,
        with_ids: bool = False,
        rewards: Paths = (),
        threads: int = 1,
    ) -> None:
        self._threads = threads
        reading, training = reading or Reading(), training or Training()
        self._resume = ReadModel(resume, rewritten=True) if resume else None
        model = self.resumed = self._resume.model if self._resume else None
        kind = EventKind(decisions, with_ids, known_arms=frozenset(model.arms if model else ()))
        log = Log(paths, kind, reading)
        if not model:
            log.refuse_if_empty("events")
        log.look_for([] if model else [term.field for term in asked_terms(training)])
        settings = infer_settings(training, reading, log.sample, model.settings if model else None)
        catalogue = (
            open_catalogue(training, settings, reading, keep=False)
            if settings.encoder.fitted or settings.shared_only
            else None
        )
        log.kind = replace(kind, catalogue=catalogue)
        if settings.prior or settings.encoder.fitted:
            start, sample = model.under(settings) if model else Model(settings), None
            if needs_a_sample(start):
                paths = list_files(rewards, reading.for_rewards().format).paths if rewards else []
                start = fitted_to(start, sample := LogSample(log.listing.paths, log.kind, reading, paths))
            settings = with_prior_for(start, sample)
        super().__init__(log, Events, settings)
        self._planner = Planner(
            EventKind(decisions, with_ids, catalogue=catalogue), reading, model.inputs if model else ()
        )
        self.visitor = log.visitor_fields(settings)
        self._standardize = training.standardize and model is None
        # Ids given as arms are refused now, since learning them up to the limit would take minutes.
        unlimited = settings.arm_ttl or settings.shared_only or reading.has_range
        if not unlimited and self._arms_keep_coming(log.sample):
            self._arms_keep_coming(files.tables(self.listing.paths, reading))

    def _arms(self, table: Table) -> list[str]:
        parser = self._planner.kind.parser(table, self.settings, self._planner.reading)
        return parser.texts(parser.field("arm")).drop_nulls().to_list()

    def _arms_keep_coming(self, tables: Iterable[Table]) -> bool:
        """Reads for as long as most events have a new arm, and raises at the limit."""
        arms: set[str] = set()
        records = 0
        for table in tables:
            arms.update(self._arms(table))
            check_arm_count(len(arms))
            records += len(table)
            if records > 2 * len(arms):
                return False
        return True

    def sampled_arms(self) -> list[str]:
        """The arms of the first events in each of a few files, from all over the log."""
        paths = self.listing.paths[:: -(-len(self.listing.paths) // 8)]
        tables = (table for path in paths for table in files.sample([path], self._planner.reading))
        return [arm for table in tables for arm in self._arms(next(table.slices(1000)))]

    def expand(self, begin: Any) -> EventLog:
        (splits, tallies), settings = self._plan(begin), self.settings
        if settings.encoder.needs_a_look or self._standardize:
            settings = (
                splits
                | "Measure"
                >> beam.Map(
                    _measure, Reader(self._planner.kind, settings, self._planner.reading), self._standardize
                )
                | "Merge statistics" >> beam.CombineGlobally(Statistics.merged)
                | "Complete the encoder" >> beam.Map(_complete, settings, self._standardize)
            )
        read = self._parse(splits, settings, self._threads)
        inputs, resumed = read.inputs, None
        if self._resume:
            old, stored = self._resume.model.settings, begin | "Resume" >> self._resume
            resumed = stored.snapshots | "Widen" >> beam.Map(_widened, old, side(settings)).with_output_types(
                Snapshot
            )
            earlier = begin | "Earlier inputs" >> beam.Create(
                self._planner.learned, reshuffle=False
            ).with_output_types(Any)
            inputs = (earlier, inputs) | "All inputs" >> beam.Flatten()
        tally = (*tallies, read.tally) | "Tally" >> beam.Flatten()
        return EventLog(read.main, settings, resumed, inputs, read.rejected, tally)


def _measure(split: Any, reader: Any, standardize: bool) -> Any:
    return reader.statistics(split, of_numbers=standardize)


def _complete(found: Any, settings: Any, standardize: bool) -> Any:
    return completed(settings, found, standardize)


def _widened(snapshot: Any, old: Any, settings: Any) -> Any:
    return snapshot.under(old, settings)
