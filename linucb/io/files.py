"""A file of any format, as splits and as tables."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from linucb.data.tally import EXPECTED_REASONS
from linucb.data.times import END_OF_TIME
from linucb.errors import LinUCBError
from linucb.io.formats import avro, csv, dsjson, jsonl, parquet, text
from linucb.io.formats.split import Split, opened
from linucb.io.formats.table import Table
from linucb.io.listing import TEXT_FORMATS, format_of
from linucb.io.options import Reading

SPLIT_BYTES = 2**26
_PLANNERS = {"avro": avro.plan, "parquet": parquet.plan, **dict.fromkeys(TEXT_FORMATS, text.plan)}
_READERS: dict[str, Callable[[Split, IO[bytes], Reading], Iterator[Table]]] = {
    "avro": avro.read,
    "parquet": parquet.read,
    "csv": csv.read,
    "jsonl": jsonl.read,
    "dsjson": dsjson.read,
}


def plan(path: str, reading: Reading, split_bytes: int = SPLIT_BYTES, size: int | None = None) -> list[Split]:
    """The splits of the file's first `size` bytes, or of all. An empty file or a model file has none."""
    kind = str(format_of(path, reading.format))
    with opened(path) as file:
        if not file.read(1):
            return []
        file.seek(0)
        if (kind == "avro" or reading.format) and avro.is_model(file):
            return []
        if kind == "avro":
            file.seek(0, os.SEEK_END)
            size = size or file.tell()
        file.seek(0)
        return _PLANNERS[kind](path, file, END_OF_TIME if size is None else size, split_bytes, reading)


def is_model(path: str) -> bool:
    with opened(path, gunzip=False) as file:
        return avro.is_model(file)


def read(split: Split, reading: Reading) -> Iterator[Table]:
    with opened(split.path) as file:
        try:
            yield from _READERS[str(format_of(split.path, reading.format))](split, file, reading)
        except UnicodeError:
            raise LinUCBError(f"cannot read {split.path}: {text.encoding_message(reading)}") from None


def tables(paths: Iterable[str], reading: Reading) -> Iterator[Table]:
    """Every table of the files, in their order, outside any pipeline. Text is read only as far as asked."""
    for path in paths:
        whole = Split(path, 0, END_OF_TIME, 1, END_OF_TIME)
        is_text = format_of(path, reading.format) in TEXT_FORMATS and not (reading.format and is_model(path))
        for split in [whole] if is_text else plan(path, reading):
            yield from read(split, reading)


def sample(paths: Iterable[str], reading: Reading, records: int = 1000) -> list[Table]:
    """The first tables, which hold that many records unless the files hold fewer."""
    first: list[Table] = []
    for table in tables(paths, reading):
        first.append(table)
        records -= len(table) + sum(record.reason not in EXPECTED_REASONS for _, record in table.broken)
        if records <= 0 or len(first) >= 50:
            break
    return first
