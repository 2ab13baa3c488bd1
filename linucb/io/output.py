"""Output files, put together from the parts that workers have staged."""

import gzip
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import IO, Any, cast

import fastavro
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from linucb.data.fields import DECIDED_FIELDS
from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.formats import csv
from linucb.io.formats.csv import delimiter_of
from linucb.io.formats.table import cell_text
from linucb.io.listing import KNOWN_EXTENSIONS, extension, format_of, is_gzipped

Schema = dict[str, pl.DataType]
_NO_CAST_TO_TEXT = (pl.Binary, pl.Duration, pl.BaseExtension)
_AVRO_TYPES: dict[Any, Any] = {
    pl.String: "string",
    pl.Boolean: "boolean",
    pl.Binary: "bytes",
    pl.Date: {"type": "int", "logicalType": "date"},
    pl.Datetime: {"type": "long", "logicalType": "timestamp-micros"},
}


def check_format(path: str) -> str:
    kind = format_of(path)
    if kind is None or kind == "dsjson":
        raise UsageError(
            f"cannot tell the format to write from {path}: its extension must be {KNOWN_EXTENSIONS}"
        )
    return kind


def shard_names(path: str, shards: int | None) -> list[str]:
    if shards is None:
        return [path]
    cut = path.lower().rindex(f".{extension(path)}")
    return [f"{path[:cut]}-{shard:05d}-of-{shards:05d}{path[cut:]}" for shard in range(shards)]


def frame_bytes(frame: pl.DataFrame) -> bytes:
    """In Arrow's file format, which PyArrow writes several times as fast as Polars."""
    table, sink = frame.to_arrow(), pa.BufferOutputStream()
    if not frame.width or any(pa.types.is_dictionary(kind) for kind in table.schema.types):
        return frame.write_ipc(None).getvalue()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def common_schema(schemas: Sequence[Schema]) -> Schema:
    """Every column, in a type that holds all its parts: text where there is no other."""
    kinds: dict[str, dict[pl.DataType, None]] = {}
    for schema in schemas:
        for name, kind in schema.items():
            kinds.setdefault(name, {})[kind] = None
    common: Schema = {}
    for name, found in kinds.items():
        widest = _common_type(list(found))
        common[name] = pl.String() if widest is None or widest == pl.Null else widest
    return common


def _common_type(kinds: Sequence[Any]) -> pl.DataType | None:
    """None where a value would change: polars would also make true into 1, and a date into a number."""
    kinds = [pl.String() if kind in (pl.Categorical, pl.Enum) else kind for kind in kinds if kind != pl.Null]
    if len(set(kinds)) <= 1:
        return kinds[0] if kinds else pl.Null()
    if all(kind in (pl.List, pl.Array) for kind in kinds):
        inner = _common_type([kind.inner for kind in kinds])
        return None if inner is None else pl.List(inner)
    if all(kind == pl.Datetime for kind in kinds):
        return pl.Datetime("us", "UTC")
    if all(kind.is_integer() for kind in kinds):
        return None if pl.UInt64 in kinds else pl.Int64()
    if all(kind.is_numeric() for kind in kinds):
        return pl.Float64()
    return None


def write(path: str, file: IO[bytes], parts: Sequence[str], schema: Schema) -> None:
    """Write to `file` in the format of `path`. Parts of JSON Lines are lines, and others Arrow frames."""
    kind = check_format(path)
    with gzip.GzipFile("", "wb", 6, file) if is_gzipped(path) else nullcontext(file) as opened:
        out = cast(IO[bytes], opened)
        if kind == "jsonl":
            for part in parts:
                out.write(storage.read_bytes(part))
        elif kind == "csv":
            _write_csv(out, parts, schema, delimiter_of(path))
        elif kind == "parquet":
            _write_parquet(out, parts, schema)
        else:
            _write_avro(out, parts, schema)


def _frames(parts: Sequence[str], schema: Schema) -> Iterator[pl.DataFrame]:
    for part in parts:
        frame = pl.read_ipc(storage.read_bytes(part))
        yield pl.DataFrame({name: _converted(frame, name, kind) for name, kind in schema.items()})


def _converted(frame: pl.DataFrame, name: str, kind: pl.DataType) -> pl.Series:
    if name not in frame.columns:
        return pl.repeat(None, len(frame), dtype=kind, eager=True)
    column = frame[name]
    if kind == pl.String and column.dtype.is_float():
        # The number 3.0 is the category "3", and must still be that as text.
        return column.cast(pl.String).str.strip_suffix(".0")
    if kind == pl.String and (column.dtype.is_nested() or isinstance(column.dtype, _NO_CAST_TO_TEXT)):
        return pl.Series(map(cell_text, column.to_list()), dtype=pl.String)
    return column.cast(kind)


def _write_csv(out: IO[bytes], parts: Sequence[str], schema: Schema, delimiter: str) -> None:
    header = pl.DataFrame([csv.escaped(pl.Series(list(schema))).to_list()], orient="row")
    out.write(header.write_csv(include_header=False, separator=delimiter).encode())
    flat: Schema = {
        name: kind if name in DECIDED_FIELDS[1:-1] or kind == pl.Datetime else pl.String()
        for name, kind in schema.items()
    }
    for frame in _frames(parts, flat):
        safe = pl.DataFrame({c.name: csv.escaped(c) if c.dtype == pl.String else c for c in frame})
        out.write(safe.write_csv(include_header=False, separator=delimiter).encode())


def _write_parquet(out: IO[bytes], parts: Sequence[str], schema: Schema) -> None:
    # Dictionaries and statistics of measured numbers cost most of the time, and save nothing.
    repeating = [name for name, kind in schema.items() if kind == pl.String and name != "event_id"]
    arrow_schema = pl.DataFrame(schema=schema).to_arrow().schema
    with pq.ParquetWriter(
        out,
        arrow_schema,
        use_dictionary=repeating,
        write_statistics=["timestamp", *repeating],
        write_batch_size=2**16,
    ) as writer:
        for frame in _frames(parts, schema):
            writer.write_table(frame.to_arrow())


def _write_avro(out: IO[bytes], parts: Sequence[str], schema: Schema) -> None:
    types = {name: _avro_type(kind, f"Field{number}") for number, (name, kind) in enumerate(schema.items())}
    fields = [{"name": name, "type": kind or ["null", "string"]} for name, kind in types.items()]
    writable = schema | {name: pl.Datetime("us", "UTC") for name in schema if schema[name] == pl.Datetime}
    writable |= {name: pl.String() for name in schema if not types[name]}
    # Times go as their numbers, since Python's own end with the year 9999.
    frames = (
        pl.DataFrame({c.name: c.to_physical() if c.dtype.is_temporal() else c for c in frame})
        for frame in _frames(parts, writable)
    )
    records = (record for frame in frames for record in frame.iter_rows(named=True))
    fastavro.writer(
        out, {"type": "record", "name": "Decision", "namespace": "linucb", "fields": fields}, records
    )


def _avro_type(kind: Any, name: str) -> list[Any] | None:
    """A union with null, or None for a type that is written as text."""
    inner: Any = None
    if kind.is_float():
        inner = "double"
    elif kind.is_integer() and kind != pl.UInt64:
        inner = "long"
    elif kind.base_type() in _AVRO_TYPES:
        inner = _AVRO_TYPES[kind.base_type()]
    elif kind == pl.Decimal:
        inner = {"type": "bytes", "logicalType": "decimal", "precision": kind.precision, "scale": kind.scale}
    elif kind in (pl.List, pl.Array) and (items := _avro_type(kind.inner, name)):
        inner = {"type": "array", "items": items}
    elif kind == pl.Struct:
        fields = [
            {"name": f.name, "type": _avro_type(f.dtype, f"{name}_{i}")} for i, f in enumerate(kind.fields)
        ]
        if all(field["type"] for field in fields):
            inner = {"type": "record", "name": name, "fields": fields}
    return inner and ["null", inner]
