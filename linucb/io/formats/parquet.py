"""Parquet."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from linucb.data.values import plain_name
from linucb.errors import LinUCBError
from linucb.io import storage
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table, check_column_count
from linucb.io.listing import is_gzipped
from linucb.io.options import Reading

_TABLE_VALUES = 2**20


@contextmanager
def _opened(path: str, file: IO[bytes]) -> Iterator[pq.ParquetFile]:
    # Arrow reads a file on a disk itself, and so needs no turn at the interpreter.
    on_disk = storage.is_local(path) and not is_gzipped(path)
    try:
        with pa.OSFile(os.fsencode(path)) if on_disk else nullcontext(file) as source:
            # Buffered, so that memory does not grow with the size of a row group. What passes through the
            # buffer is copied once more, but each read from a store is a request.
            size = 2**16 if on_disk else 2**20
            yield pq.ParquetFile(source, buffer_size=size, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError, pl.exceptions.PolarsError) as error:
        raise LinUCBError(f"{path} is cut short, damaged or not a Parquet file: {error!s:.200}") from None


def plan(path: str, file: IO[bytes], size: int, split_bytes: int, reading: Reading) -> list[Split]:
    splits, start, first, count, gathered = [], 0, 1, 0, 0
    with _opened(path, file) as parquet:
        check_column_count(parquet.metadata.num_columns, path)
        for stop in range(1, parquet.num_row_groups + 1):
            group = parquet.metadata.row_group(stop - 1)
            count, gathered = count + group.num_rows, gathered + group.total_byte_size
            if count >= first and (gathered >= split_bytes or stop == parquet.num_row_groups):
                splits.append(Split(path, start, stop, first, count))
                start, first, gathered = stop, count + 1, 0
    return splits


def read(split: Split, file: IO[bytes], reading: Reading) -> Iterator[Table]:
    first, groups = split.first, range(split.start, split.stop)
    with _opened(split.path, file) as parquet:
        described = [parquet.metadata.row_group(group) for group in groups]
        values = sum(group.column(i).num_values for group in described for i in range(group.num_columns))
        rows = max(16, min(2**17, _TABLE_VALUES * (split.last - split.first + 1) // max(1, values)))
        fields = list(parquet.schema_arrow)
        names = {part for name in split.columns or () for part in (name, name.partition(".")[0])}
        wanted = [field for field in fields if plain_name(field.name) in names]
        schema = pa.schema(map(_for_polars, wanted or fields))
        columns = schema.names if wanted else None
        for batch in parquet.iter_batches(split.peek or rows, groups, columns, use_threads=False):
            if schema != batch.schema:
                batch = batch.cast(schema)
            yield Table(pl.DataFrame(batch), f"{split.name}, record ", np.arange(first, first + len(batch)))
            first += len(batch)


def _for_polars(field: pa.Field) -> pa.Field:
    """Polars has no decimal as wide as BigQuery's BIGNUMERIC, and no time zone that is only an offset."""
    kind = field.type
    if pa.types.is_decimal256(kind):
        kind = pa.float64() if kind.scale else pa.string()  # a whole number may be an id
    elif pa.types.is_timestamp(kind) and kind.tz and kind.tz[0] in "+-":
        kind = pa.timestamp(kind.unit, "UTC")
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_for_polars, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_for_polars(kind.key_field), _for_polars(kind.item_field))
    elif hasattr(kind, "value_field") and (item := _for_polars(kind.value_field)) != kind.value_field:
        kind = pa.large_list(item)
    return field.with_type(kind)
