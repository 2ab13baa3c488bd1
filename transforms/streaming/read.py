"""From a topic's messages to blocks of events, rewards or requests."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import polars as pl
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.timestamp import Timestamp

from linucb.data.tally import Rejected
from linucb.data.times import END_OF_TIME, NO_TIME
from linucb.errors import UsageError
from linucb.io.formats.table import Table
from linucb.io.parsing.parser import Parser, RequestBlock
from linucb.io.reader import Parsed, Reader
from linucb.join.rules import LEARNED_BEFORE
from linucb.model.model import Model
from linucb.stream.brokers.messages import Format, table_of
from linucb.stream.brokers.topics import Pack, Topic
from transforms.base import PCollection, Stage
from transforms.coders import Block
from transforms.model_state import InitialModel
from transforms.reporting import METRICS_NAMESPACE, Alarm, report, reporting
from transforms.streaming.kafka import Kafka
from transforms.streaming.pubsub import PubSub

_BLOCK_BYTES = 2**22


class Read(NamedTuple):
    blocks: PCollection
    rejected: PCollection
    tally: PCollection


class ReadTopic(Stage):
    """Read a topic in blocks. Gives `Read`."""

    def __init__(self, broker: Kafka | PubSub, topic: Topic, format: Format, reader: Reader) -> None:
        super().__init__()
        self._broker, self._topic = broker, topic
        self._gather = Gather(format.asking(broker.registry), reader)

    def expand(self, begin: Any) -> Read:
        read = self._broker.read(begin, self._topic) | "Gather" >> reporting(beam.ParDo(self._gather), Block)
        return Read(read.main, read.rejected, read.tally)


class Gather(beam.DoFn):
    """From a bundle's `Pack`s to blocks. A block has its oldest message's time, as the watermark needs."""

    def __init__(self, format: Format, reader: Reader) -> None:
        self._format, self._reader, self._prefix = format, reader, reader.kind.prefix
        self._alarm = Alarm(f"{self._prefix}rejected")

    def start_bundle(self) -> None:
        self._packs: dict[str, Pack] = {}
        self._size, self._oldest = 0, END_OF_TIME

    def process(self, pack: Any, timestamp: Any = beam.DoFn.TimestampParam) -> Any:
        held = self._packs.get(pack.origin)
        self._packs[pack.origin] = held.extended(pack) if held else pack
        self._size += sum(map(len, pack.values))
        self._oldest = min(self._oldest, timestamp.micros)
        return self.finish_bundle() if self._size >= _BLOCK_BYTES else None

    def finish_bundle(self) -> Any:
        if not self._packs:
            return None
        packs, time = self._packs, Timestamp(micros=self._oldest)
        self.start_bundle()
        outputs = []
        for pack in packs.values():
            for block, rejected, counts in self._parse(pack):
                if block is not None:
                    outputs.append(GlobalWindows.windowed_value(block, time))
                for tag, value in ((output.tag, output.value) for output in report(counts, rejected)):
                    outputs.append(beam.pvalue.TaggedOutput(tag, GlobalWindows.windowed_value(value, time)))
                self._alarm.watch(counts[f"{self._prefix}read"], rejected)
        return outputs

    def _parse(self, pack: Pack) -> list[Parsed]:
        if (table := self._format.at_once(pack)) is not None:
            with suppress(UsageError):
                return list(self._blocks(table, pack))
        return self._parse_singly(pack)

    def _parse_singly(self, pack: Pack) -> list[Parsed]:
        try:
            return list(self._blocks(table_of(pack, self._format), pack))
        except UsageError as error:
            # Such as two spellings of one field. That would stop a file, but a stream must go on.
            if half := len(pack.values) // 2:
                parts = pack.part(slice(half)), pack.part(slice(half, None))
                return [parsed for part in parts for parsed in self._parse_singly(part)]
            source, shown = f"{pack.origin}{pack.positions[0]}", self._format.shown(pack.values[0])
            counts = {f"{self._prefix}read": 1, f"{self._prefix}rejected": 1}
            return [Parsed(None, [Rejected("bad_fields", str(error), source, shown)], counts)]

    def _blocks(self, table: Table, pack: Pack) -> Iterator[Parsed]:
        for block, rejected, counts in self._reader.parse(table):
            if isinstance(block, RequestBlock):
                block = _lightened(self._with_ids(block, pack) if pack.id_prefix else block)
            yield Parsed(block, rejected, counts)

    def _with_ids(self, block: RequestBlock, pack: Pack) -> RequestBlock:
        """A request without an id takes its message's, so that it is one event if it is answered twice."""
        own = Parser(block.table, self._reader.settings, self._reader.reading).ids(required=False)
        if not own.has_nulls():
            return block
        times = dict(zip(pack.positions, pack.times, strict=True))
        pairs = zip(own, block.table.positions.tolist(), strict=True)
        filled = [id_ or f"{pack.id_prefix}{position}-{times[position]}" for id_, position in pairs]
        return replace(block, requests=replace(block.requests, ids=filled))


def _lightened(block: RequestBlock) -> RequestBlock:
    """A decision takes its request's fields from the records, so the columns need carry only their names."""
    table = block.table
    if table.records is None:
        return block
    names = pl.DataFrame(dict.fromkeys(table.columns, pl.repeat(None, len(table), eager=True)))
    return replace(block, table=replace(table, frame=names))


class SkipHistory(Stage):
    """Drop the rows of `Events` or `Rewards` whose own time is `end` or earlier. A row with no time stays."""

    def __init__(self, end: int) -> None:
        super().__init__()
        self._end = end

    def expand(self, blocks: PCollection) -> PCollection:
        return blocks | "Skip" >> beam.FlatMap(_after, self._end).with_output_types(Block)


def _after(block: Any, end: int) -> Iterator[Any]:
    new = (block.times > end) | (block.times == NO_TIME)
    Metrics.counter(METRICS_NAMESPACE, "skipped_history").inc(int((~new).sum()))
    if new.any():
        yield block if new.all() else block.take(new)


class SkipLearned(Stage):
    """Leave out the `Events` that the first model may hold: those sent before the job `started`, with a time
    up to their arm's newest. When `joining` they are only marked, so that their rewards still find them.
    """

    def __init__(self, initial: InitialModel, started: int, *, joining: bool) -> None:
        super().__init__()
        self._arguments = initial, started, joining

    def expand(self, blocks: PCollection) -> PCollection:
        return blocks | "Skip" >> beam.FlatMap(_unlearned, *self._arguments).with_output_types(Block)


def _unlearned(
    events: Any, initial: Any, started: int, joining: bool, sent: Any = beam.DoFn.TimestampParam
) -> Iterator[Any]:
    if sent.micros > started:
        yield events
        return
    ends = np.array([_newest(initial.model, arm) for arm in events.names], np.int64)
    learned = (events.times != NO_TIME) & (events.times <= ends[events.codes])
    Metrics.counter(METRICS_NAMESPACE, "skipped_history").inc(int(learned.sum()))
    if joining:
        yield replace(events, weights=np.where(learned, LEARNED_BEFORE, events.weights))
    elif not learned.all():
        yield events.take(~learned)


def _newest(model: Model, arm: str) -> int:
    if model.settings.shared_only:
        return model.newest
    return model.arms[arm].ledger.newest if arm in model.arms else NO_TIME
