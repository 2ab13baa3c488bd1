"""The one reader of logs: for the batch jobs, both streams, and the commands that work in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from linucb.data.inputs import Input
from linucb.data.tally import EXPECTED_REASONS, Rejected, Tally
from linucb.errors import LinUCBError
from linucb.features.records import CrossEncoder, record_encoder
from linucb.features.settings import Settings
from linucb.features.statistics import Statistics, measuring
from linucb.io import files, progress
from linucb.io.catalogue import CatalogueFile
from linucb.io.formats.csv import HEADER_ADVICE
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table
from linucb.io.kinds import EventKind, Kind, RequestKind, RewardKind
from linucb.io.listing import Paths, format_of, list_files
from linucb.io.options import Reading
from linucb.io.parsing.fields import Fields
from linucb.io.parsing.parser import Parser, look_alike
from linucb.io.parsing.schema import check_named

EVENTS, REWARDS, REQUESTS = "events", "rewards", "requests"
_BLOCK_NUMBERS = 2**21  # a narrow table may encode to very wide contexts
_FAR_TABLES = 100  # about 200 MB of text
_NO_FILE = Split("", 0, 0, 0, 0)


class Parsed(NamedTuple):
    block: Any  # None where no record is left
    rejected: list[Rejected]
    counts: dict[str, int]


@dataclass(frozen=True)
class Reader:
    """Makes blocks of one `kind` for a model with these `settings`, and accounts for every record."""

    kind: Kind
    settings: Settings
    reading: Reading

    def read(self, split: Split) -> Iterator[Parsed | Input]:
        """The split's new records and, where progress is kept, the progress that they make."""
        last = None
        for table in files.read(split, self.reading):
            last = table if len(table) else last
            yield from self.parse(table.after(split.after), split)
        if split.content:
            yield progress.reached(split, last)

    def parse(self, table: Table, split: Split = _NO_FILE) -> Iterator[Parsed]:
        prefix = self.kind.prefix
        for parser in self._parsers(table):
            block, rejected = self.kind.block(parser, split), parser.rejected()
            read = len(parser.table) + len(parser.table.broken)
            faults = sum(record.reason not in EXPECTED_REASONS for record in rejected)
            counts = parser.counts | {f"{prefix}read": read, f"{prefix}rejected": faults}
            yield Parsed(block if parser.live.any() else None, rejected, counts)

    def statistics(self, split: Split, *, of_numbers: bool = True) -> Statistics | None:
        """Of the accepted events alone: a rejected record must not shape the model.

        Unless they are also `of_numbers`, only the blocks that may hold a new category are encoded.
        """
        encoder, total = self.settings.encoder, None
        reader = replace(self, settings=replace(self.settings, encoder=measuring(encoder)))
        for table in files.read(replace(split, again=True), self.reading):
            for parser in reader._parsers(table.after(split.after)):
                columns = {n: parser.texts(parser.feature(n, gaps=True)) for n in encoder.categories}
                known = total and all(
                    total.categories[n].issuperset(_distinct(c)) for n, c in columns.items()
                )
                if of_numbers or encoder.lacks_means or not known:
                    raw = self.kind.block(parser, split).contexts
                    found = {name: _distinct(column.filter(parser.live)) for name, column in columns.items()}
                    total = Statistics.merged([total, Statistics.of(raw, found) if len(raw) else None])
        return total

    def _parsers(self, table: Table) -> Iterator[Parser]:
        rows = _BLOCK_NUMBERS // max(1, self.kind.needs(self.settings).encoder.dimension)
        for part in table.slices(rows):
            yield self.kind.parser(part, self.settings, self.reading)


def _distinct(names: pl.Series) -> frozenset[str]:
    return frozenset(names.to_arrow().unique().drop_null().to_pylist())


class Log:
    """The files that a batch reads, with a `sample` of their first tables, or with `whole` of all."""

    def __init__(self, paths: Paths, kind: Kind, reading: Reading, *, whole: bool = False) -> None:
        self.listing, self.kind, self.reading = list_files(paths, reading.format), kind, reading
        self.sample = list((files.tables if whole else files.sample)(self.listing.paths, reading))
        broken = [record for table in self.sample for _, record in table.broken]
        # Where nothing at all is a record, the cause is the file and not its lines.
        if broken and not any(table.columns if not whole else len(table) for table in self.sample):
            advice = f". {HEADER_ADVICE}" if broken[0].reason == "bad_csv" else ""
            raise LinUCBError(f"no record could be read. {broken[0].source}: {broken[0].message}{advice}")
        check_named(self.sample, reading, kind.options())

    def look_for(self, names: Iterable[str]) -> None:
        """Add to the sample the first JSON record with each of these fields, which may be null for long."""
        if all(table.records is None for table in self.sample):
            return
        lacking = [name for name in names if "*" not in name and not any(t.find(name) for t in self.sample)]
        for table in islice(files.tables(self.listing.paths, self.reading), _FAR_TABLES if lacking else 0):
            for name, column in [(name, column) for name in lacking if (column := table.find(name))]:
                self.sample.append(
                    table.take(np.array([Fields(table, self.reading).present(column).argmax()]))
                )
                lacking.remove(name)
            if not lacking:
                return

    def first_ids(self, settings: Settings) -> list[str]:
        options = settings.rewards | self.reading.reward_options
        first = options.get("reward_id_column") if isinstance(self.kind, RewardKind) else None
        parsers = (self.kind.parser(next(t.slices(1000)), settings, self.reading) for t in self.sample[:5])
        return [name for parser in parsers for name in parser.keys(required=False, first=first).drop_nulls()]

    def visitor_fields(self, settings: Settings) -> list[str] | None:
        """Those that the first records have, if the model takes whatever fields a visitor has."""
        reader, tables = record_encoder(settings), (next(table.slices(100)) for table in self.sample)
        if not isinstance(reader, CrossEncoder) or reader.cross.visitor or settings.encoder.fitted:
            return None
        shown = (self.kind.parser(table, settings, self.reading).table for table in tables)
        return sorted(
            {
                name
                for table in shown
                for record in table.to_records()
                for name in reader.visitor_fields(record)
            }
        )

    def refuse_if_empty(self, what: str) -> None:
        if not any(len(table) + len(table.broken) for table in self.sample):
            raise LinUCBError(f"there are no {what} in {', '.join(self.listing.paths[:3])}")

    def check(self, settings: Settings) -> list[str]:
        """Refuse files that lack a column, and say what in the first records may be misread."""
        # JSON records are taken together, since each may lack a field.
        loose = [table for table in self.sample[:50] if table.records]
        records = [record for table in loose for record in (table.records or ())[:1000]]
        tables = [Table.of_records(records, loose[0].origin, range(len(records)))] if records else []
        headed = (table for table in self.sample if table.records is None)
        tables += [next(table.slices(10 if place else 1000)) for place, table in enumerate(headed)]
        for table in tables:
            self.kind.block(self.kind.parser(table, settings, self.reading, strict=True), _NO_FILE)
        return self.kind.warnings(tables, settings, self.reading)

    def files(self) -> list[tuple[int, str, str | None]]:
        """Each file's rank and path, with the reason if it is skipped."""
        every = dict.fromkeys(self.listing.paths) | self.listing.skipped
        return [(rank, path, why) for rank, (path, why) in enumerate(every.items())]


def check_spelled_alike(decision_ids: list[str], reward_ids: list[str]) -> None:
    """Given the `first_ids` of both sides of a join."""
    if pair := look_alike(decision_ids, reward_ids):
        raise LinUCBError(
            f"the ids do not match: the decisions have {pair[0]!r:.60} where the rewards have "
            f"{pair[1]!r:.60}. Export both as text, spelled alike"
        )


@dataclass(frozen=True)
class Planner:
    """From a log's files to its splits: `examine` each file, group them by key, and `plan` each group."""

    kind: Kind
    reading: Reading
    learned: Sequence[Input] = ()  # by the model that is resumed
    trained: Sequence[Input] = ()  # by the model that is evaluated

    def examine(self, rank: int, path: str, skipped: str | None) -> tuple[str, Any] | Tally:
        if skipped:
            return Tally.of_skipped(path, skipped)
        if self.kind.by_content and (file := progress.examine(path, self.reading)):
            return file.content.head, (rank, file)
        if not self.kind.by_content and (splits := files.plan(path, self.reading)):
            return str(rank), [replace(split, rank=rank) for split in splits]
        is_model = (self.reading.format or format_of(path) == "avro") and files.is_model(path)
        return Tally.of_skipped(path, "it is a model file" if is_model else "it holds no records")

    def plan(self, group: Iterable[Any]) -> Iterator[Split | Tally]:
        if not self.kind.by_content:
            yield from (split for splits in group for split in splits)
            return
        ranked = sorted(group, key=lambda pair: pair[0])
        ranks = {file.content.name: rank for rank, file in ranked}
        for found in progress.unread_of_all([file for _, file in ranked], self.learned, self.reading):
            if isinstance(found, Tally):
                yield found
                continue
            file, splits = found
            trained = tuple(progress.relatives(file, self.trained, self.reading)[0])
            yield from (replace(split, rank=ranks[split.path], trained=trained) for split in splits)


def stream_readers(
    settings: Settings,
    reading: Reading,
    *,
    joining: bool,
    catalogue: CatalogueFile | None = None,
    paged: bool = False,
) -> dict[str, Reader]:
    """For each of a stream's sources. The range of time is about the events alone."""
    return {
        EVENTS: Reader(EventKind(joining, catalogue=catalogue), settings, reading),
        REWARDS: Reader(RewardKind(), settings, reading.for_rewards()),
        REQUESTS: Reader(RequestKind(paged=paged), settings, reading.at_any_time()),
    }
