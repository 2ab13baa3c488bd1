"""A stream's decisions and rejected records, to a topic or a folder. Each is written at least once."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import apache_beam as beam
import orjson
import polars as pl
from xxhash import xxh3_64_hexdigest

from linucb.data.tally import Rejected
from linucb.errors import BadRecord
from linucb.io import storage
from linucb.io.formats.json_columns import JsonRecords
from linucb.io.formats.table import Table
from linucb.io.listing import REJECTED_SUFFIX
from linucb.io.parsing.decisions import DecisionBlock
from linucb.stream.brokers.messages import Format
from linucb.stream.brokers.topics import Outgoing, Topic
from transforms.base import PCollection, Stage
from transforms.reporting import report, reporting
from transforms.streaming.kafka import Kafka
from transforms.streaming.pubsub import PubSub

_SHORT_BYTES = 512
_FILE_BYTES = 2**24


class SendDecisions(Stage):
    """Send `DecisionBlock`s, keyed by event id. Gives, as `Rejected`, those that no message can hold."""

    def __init__(self, broker: Kafka | PubSub, sink: Topic | str, format: Format) -> None:
        super().__init__()
        self._broker, self._sink, self._format = broker, sink, format

    def expand(self, decisions: PCollection) -> PCollection:
        encode = beam.FlatMap(decision_messages, self._format, *_packing(self._broker, self._sink))
        encoded = decisions | "Encode" >> reporting(encode)
        refused = _send(encoded.main, self._broker, self._sink, ".jsonl")
        if refused is None:
            return encoded.rejected
        unsent = refused | "Refused" >> reporting(beam.FlatMap(_refused, str(self._sink)))
        return (encoded.rejected, unsent.rejected) | "Unsent" >> beam.Flatten()


class SendRejected(Stage):
    """Send `Rejected` records as JSON."""

    def __init__(self, broker: Kafka | PubSub, sink: Topic | str) -> None:
        super().__init__()
        self._broker, self._sink = broker, sink

    def expand(self, rejected: PCollection) -> None:
        encoded = rejected | "Encode" >> beam.FlatMap(rejected_message, *_packing(self._broker, self._sink))
        _send(encoded, self._broker, self._sink, REJECTED_SUFFIX)


def _packing(broker: Kafka | PubSub, sink: Topic | str) -> tuple[float, Any]:
    """The most bytes in a message, and the function that makes the sink's elements of messages."""
    return (broker.max_bytes, broker.pairs) if isinstance(sink, Topic) else (float("inf"), _lines)


def _lines(messages: Sequence[Outgoing]) -> Iterator[tuple[bytes, bytes]]:
    yield b"", b"".join(message.value + b"\n" for message in messages)


def _send(pairs: PCollection, broker: Kafka | PubSub, sink: Topic | str, suffix: str) -> PCollection | None:
    if isinstance(sink, Topic):
        pairs.element_type = beam.typehints.KV[bytes, bytes]
        return broker.write(pairs, sink)
    pairs | "Files" >> beam.ParDo(WriteLines(sink, suffix))
    return None


def decision_messages(block: Any, format: Any, limit: float, pairs: Any) -> Iterator[Any]:
    messages, rejected = [], []
    table = block.requests.table
    for id_, position, line in zip(
        block.requests.requests.ids[:], table.positions.tolist(), _decision_lines(block), strict=True
    ):
        try:
            key, value = id_.encode(), format.encode(line)
            if len(key) + len(value) > limit:
                raise BadRecord("record_too_large", f"its decision is past a message's {limit:,} bytes")
            messages.append(Outgoing(key, value))
        except BadRecord as fault:
            rejected.append(
                Rejected(fault.reason, str(fault), f"{table.origin}{position}", orjson.loads(line))
            )
    yield from pairs(messages)
    yield from report({"decisions_unsent": len(rejected)}, rejected)


def _decision_lines(block: DecisionBlock) -> list[bytes]:
    """Where a request's fields keep their names, they are copied from its message without being decoded."""
    table, restated = block.requests.table, block.requests.restated
    if isinstance(table.records, JsonRecords) and not table.holds_decisions:
        carried = [column for column in table.columns if column not in restated]
        if block.to_frame().columns[-len(carried) :] == carried:
            bare = replace(block.requests, table=Table(pl.DataFrame(), table.origin, table.positions))
            return table.records.after(replace(block, requests=bare).to_lines().splitlines(), restated)
    return block.to_lines().splitlines()


def _refused(pair: Any, topic: str) -> Iterator[Any]:
    message = f"its decision of {len(pair[1]):,} bytes is past the topic's max.message.bytes"
    rejected = Rejected("record_too_large", message, topic, {"event_id": pair[0].decode()})
    yield from report({"decisions_unsent": 1}, [rejected])


def rejected_message(record: Any, limit: float, pairs: Any) -> Iterator[Any]:
    """A broker would refuse a long one, and the job would fail on it for ever. Its source still finds it."""
    line = record.to_line()
    shorter = _cut_short(record, 0) if len(line) > _SHORT_BYTES else b""
    line = _cut_short(record, int(limit) // 16) if len(line) > limit else line.rstrip(b"\n")
    yield from pairs([Outgoing(xxh3_64_hexdigest(line + b"\n").encode(), line, shorter)])


def _cut_short(record: Rejected, characters: int) -> bytes:
    start = orjson.dumps(orjson.loads(record.to_line())["record"]).decode()[:characters]
    message = f"{record.message[:500]} (the record is cut short here)"
    return record._replace(message=message, record=start).to_line().rstrip(b"\n")


class WriteLines(beam.DoFn):
    """Writes a bundle's values as one whole file, before the runner counts the bundle as done."""

    def __init__(self, folder: str, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix

    def start_bundle(self) -> None:
        self._lines = bytearray()

    def process(self, pair: Any) -> None:
        self._lines += pair[1]
        if len(self._lines) >= _FILE_BYTES:
            self.finish_bundle()

    def finish_bundle(self) -> None:
        if self._lines:
            name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}{self._suffix}"
            private = self._suffix == REJECTED_SUFFIX
            storage.replace(storage.join(self._folder, name), bytes(self._lines), private=private)
            self.start_bundle()
