"""Avro. fastavro decompresses blocks, and polars decodes them into columns where it knows the types."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import fastavro
import numpy as np
import polars as pl
from fastavro.read import LOGICAL_READERS

from linucb.data.limits import MAX_RECORD_BYTES
from linucb.errors import LinUCBError
from linucb.io.formats.avro_lists import lift
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table, check_column_count
from linucb.io.options import Reading

_TABLE_BYTES = 2**22
_WORTH_LIFTING = 2**20  # bytes; a small file should not wait for Numba
_MARKER = bytes(16)
_PRIMITIVES = {"boolean", "int", "long", "float", "double", "string", "bytes"}
_PLAIN_LOGICAL_TYPES = {None, "date", "timestamp-millis", "timestamp-micros"}
_TIMES = {name for name in LOGICAL_READERS if "timestamp" in name or name == "int-date"}


@contextmanager
def _decoding(path: str) -> Iterator[None]:
    try:
        yield
    except LinUCBError:
        raise
    # Damaged bytes lead both decoders to raise nearly anything.
    except (Exception, pl.exceptions.PanicException) as error:
        raise LinUCBError(f"{path} is cut short, damaged or not an Avro file: {error!s:.200}") from None


def is_model(file: IO[bytes]) -> bool:
    """Also true of a model that is cut short within its header."""
    start = file.read(2**12)
    if not start.startswith(b"Obj\x01") or b"linucb.format" not in start:
        return False
    file.seek(0)
    try:
        with _decoding(""):
            return "linucb.format" in fastavro.block_reader(file).metadata
    except LinUCBError:
        return True


def plan(path: str, file: IO[bytes], size: int, split_bytes: int, reading: Reading) -> list[Split]:
    """Walk the blocks' headers, which also finds a file that is cut short."""
    splits, first, count = [], 1, 0
    with _decoding(path):
        fastavro.block_reader(file)
        start = offset = file.tell()
        file.seek(start - len(_MARKER))
        marker = file.read(len(_MARKER))
        while offset < size:
            count += fastavro.schemaless_reader(file, "long")  # type: ignore[operator, assignment]
            file.seek(fastavro.schemaless_reader(file, "long"), io.SEEK_CUR)  # type: ignore[arg-type]
            if file.read(len(marker)) != marker:
                raise ValueError(f"the block at byte {offset:,} does not end where it should")
            offset = file.tell()
            if offset - start >= split_bytes or offset >= size:
                splits.append(Split(path, start, offset, first, count))
                start, first = offset, count + 1
    return splits


def read(split: Split, file: IO[bytes], reading: Reading) -> Iterator[Table]:
    with _decoding(split.path):
        blocks = fastavro.block_reader(file)
        schema = json.loads(blocks.metadata["avro.schema"])
        if not isinstance(schema, dict) or schema["type"] != "record":
            raise LinUCBError(f"{split.path} holds plain Avro values, not records with named fields")
        check_column_count(len(schema["fields"]), split.path)
        columnar = all(_is_plain(field["type"]) or _is_enum(field["type"]) for field in schema["fields"])
        most = 2 * _TABLE_BYTES if columnar else _TABLE_BYTES  # records in Python take far more room
        file.seek(split.start)
        first, count, size, parts = split.first, 0, 0, []
        for block in blocks:
            data = block.bytes_.getvalue()  # type: ignore[attr-defined]
            if len(data) > MAX_RECORD_BYTES * max(1, block.num_records):
                raise LinUCBError(
                    f"{split.path} has a record past the limit of 16 MB, near record {first + count}"
                )
            parts.append(data)
            count, size = count + block.num_records, size + len(data)
            done = file.tell() >= split.stop
            if count and (size >= most or done or count >= (split.peek or count + 1)):
                origin, positions = f"{split.name}, record ", np.arange(first, first + count)
                if columnar:
                    yield Table(_frame(schema, count, b"".join(parts)), origin, positions)
                else:
                    yield Table.of_records(_records(schema, count, b"".join(parts)), origin, positions)
                first, count, size, parts = first + count, 0, 0, []
            if done:
                break


def _header(schema: Any) -> bytes:
    buffer = io.BytesIO()
    fastavro.writer(buffer, schema, [], sync_marker=_MARKER)
    return buffer.getvalue()


def _file(schema: Any, count: int, data: bytes) -> IO[bytes]:
    """With one block, of these records."""
    return io.BytesIO(b"".join([_header(schema), _long(count), _long(len(data)), data, _MARKER]))


def _frame(schema: Any, count: int, data: bytes) -> pl.DataFrame:
    fields = schema["fields"]
    lists, rest = (len(data) >= _WORTH_LIFTING and lift(data, count, fields)) or ({}, data)
    others = schema | {"fields": [field for field in fields if field["name"] not in lists]}
    frame = pl.read_avro(_file(others, count, rest))
    for place, field in enumerate(fields):
        if field["name"] in lists:
            frame.insert_column(place, lists[field["name"]].alias(field["name"]))
    return frame


def _records(schema: Any, count: int, data: bytes) -> list[Any]:
    """Python has no year 50,000. Such a time stays a number, and so costs at most its own record."""
    with suppress(OverflowError, ValueError):
        return list(fastavro.reader(_file(schema, count, data)))
    untimed = json.loads(json.dumps(schema), object_hook=_without_time)
    records: list[Any] = list(fastavro.reader(_file(untimed, count, data)))
    for field in schema["fields"]:
        name, kinds = field["name"], field["type"]
        for kind in filter(_is_time, kinds if isinstance(kinds, list) else [kinds]):
            convert = LOGICAL_READERS[f"{kind['type']}-{kind['logicalType']}"]
            for record in records:
                with suppress(OverflowError, ValueError, TypeError):
                    record[name] = convert(record[name], kind, None)
    return records


def _is_time(kind: Any) -> bool:
    return isinstance(kind, dict) and f"{kind.get('type')}-{kind.get('logicalType')}" in _TIMES


def _without_time(kind: dict[str, Any]) -> dict[str, Any]:
    return {"type": kind["type"]} if _is_time(kind) else kind


def _long(number: int) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, "long", number)
    return buffer.getvalue()


def _is_enum(kind: Any) -> bool:
    """Polars decodes an enum that is a field's whole type, and none in a union or an array."""
    return isinstance(kind, dict) and kind["type"] == "enum"


def _is_plain(kind: Any) -> bool:
    """Whether polars decodes this type. It has no maps, and no unions but those with null."""
    if isinstance(kind, str):
        return kind in _PRIMITIVES
    if isinstance(kind, list):
        return len(kind) == 2 and "null" in kind and _is_plain(kind[kind[0] == "null"])
    if kind["type"] == "array":
        return _is_plain(kind["items"])
    return kind.get("logicalType") in _PLAIN_LOGICAL_TYPES and _is_plain(kind["type"])
