"""What a message holds: one record, as JSON or as Avro."""

import base64
import io
import json
import struct
from copy import copy
from datetime import datetime
from typing import Any, Protocol, Self

import fastavro
import numpy as np
import orjson

from linucb.data.tally import Rejected
from linucb.errors import BadRecord, UsageError
from linucb.io import storage
from linucb.io.formats import jsonl
from linucb.io.formats.json_columns import JsonRecords, of_json
from linucb.io.formats.table import Table
from linucb.io.options import Reading
from linucb.stream.brokers import columns
from linucb.stream.brokers.registry import Registry
from linucb.stream.brokers.topics import Pack

_HEADER = struct.Struct(">bI")


class Format(Protocol):
    def asking(self, registry: Registry | None) -> Self:
        """This format, with a registry for the schemas that it does not know."""

    def at_once(self, pack: Pack) -> Table | None:
        """All the messages, or None if any needs a look of its own."""

    def decode(self, value: bytes) -> dict[str, Any]:
        """Raises `BadRecord`."""

    def encode(self, line: bytes) -> bytes:
        """The message for a decision that is given as JSON. Raises `BadRecord`."""

    def shown(self, value: bytes) -> str:
        """A message that cannot be decoded, as text for its rejected record."""


def table_of(pack: Pack, format: Format) -> Table:
    """Message by message, so that a bad one costs only itself."""
    records, positions, broken = [], [], []
    for value, position in zip(pack.values, pack.positions, strict=True):
        try:
            if not value:
                raise BadRecord("empty_message", "the message has no value")
            records.append(format.decode(value))
            positions.append(position)
        except BadRecord as fault:
            rejected = Rejected(fault.reason, str(fault), f"{pack.origin}{position}", format.shown(value))
            broken.append((position, rejected))
    return Table.of_records(records, pack.origin, positions, broken)


class Json:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def asking(self, registry: Registry | None) -> Self:
        return self

    def at_once(self, pack: Pack) -> Table | None:
        frame = of_json(pack.values) if self._reading.encoding == "utf-8" else None
        if frame is None:
            return None
        return Table(frame, pack.origin, np.array(pack.positions), records=JsonRecords(pack.values))

    def decode(self, value: bytes) -> dict[str, Any]:
        try:
            text = value.decode(self._reading.encoding)
        except UnicodeError:
            raise BadRecord(
                "bad_encoding",
                f"it is not {self._reading.encoding} text; see --encoding, or --avro-schema for Avro",
            ) from None
        return jsonl.decode(text, self._reading)

    def encode(self, line: bytes) -> bytes:
        return line

    def shown(self, value: bytes) -> str:
        return value.decode(errors="backslashreplace")


class Avro:
    """Avro's binary encoding. With a `schema_id`, after the five bytes of a schema registry's header."""

    def __init__(self, path: str, schema_id: int | None = None) -> None:
        text = storage.read_bytes(storage.absolute(path))
        try:
            self._given: Any = json.loads(text)
            self._schema = fastavro.parse_schema(self._given)
            types = {field["name"]: field["type"] for field in self._given["fields"]}
        except Exception as error:  # fastavro raises whatever a wrong shape happens to lead to
            raise UsageError(f"{path} is not the Avro schema of a record: {error!s:.200}") from None
        self._types, self._typed_time = types, "timestamp-" in str(types.get("timestamp"))
        self._schema_id = schema_id
        self._header = b"" if schema_id is None else _HEADER.pack(0, schema_id)
        self._registry: Registry | None = None

    def asking(self, registry: Registry | None) -> Self:
        format = copy(self)
        format._registry = registry
        return format

    def _writers_schema(self, value: bytes) -> tuple[Any, Any]:
        """As it is written, and parsed."""
        if value.startswith(self._header):
            return self._given, self._schema
        if self._registry is None or len(value) < _HEADER.size or value[0]:
            raise BadRecord("bad_avro", f"it does not begin with the header of schema {self._schema_id}")
        return self._registry.schema(_HEADER.unpack_from(value)[1])

    def at_once(self, pack: Pack) -> Table | None:
        size = len(self._header)
        if not all(pack.values) or (size and len({value[:size] for value in pack.values}) > 1):
            return None
        try:
            written, _ = self._writers_schema(pack.values[0])
        except BadRecord:
            return None
        # Only a version that adds fields needs none of Avro's rules for resolving two schemas.
        types = {field["name"]: field["type"] for field in written["fields"]}
        if written["name"] != self._given["name"] or not self._types.items() <= types.items():
            return None
        frame = columns.of_avro(written, [value[size:] for value in pack.values] if size else pack.values)
        if frame is None:
            return None
        return Table(
            frame[[name for name in types if name in self._types]], pack.origin, np.array(pack.positions)
        )

    def decode(self, value: bytes) -> dict[str, Any]:
        _, written = self._writers_schema(value)
        body = io.BytesIO(value[len(self._header) :])
        try:
            wanted = None if written is self._schema else self._schema
            record: Any = fastavro.schemaless_reader(body, written, wanted)
        except Exception as error:  # as above, for damaged bytes
            raise BadRecord("bad_avro", f"it does not fit the schema: {error!r:.200}") from None
        if body.read(1):
            raise BadRecord("bad_avro", "it goes on after the record, so it has another schema")
        return dict(record)

    def encode(self, line: bytes) -> bytes:
        record, body = orjson.loads(line), io.BytesIO()
        if self._typed_time:
            record["timestamp"] = datetime.fromisoformat(record["timestamp"])
        try:
            fastavro.schemaless_writer(body, self._schema, record)
        except Exception as error:  # as above, for a wrong value
            raise BadRecord("bad_avro", f"it does not fit the output's schema: {error!s:.200}") from None
        return self._header + body.getvalue()

    def shown(self, value: bytes) -> str:
        return base64.b64encode(value).decode()
