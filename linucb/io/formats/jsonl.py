"""JSON Lines."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import orjson

from linucb.data.limits import MAX_COLUMNS
from linucb.errors import BadRecord
from linucb.io.formats import text
from linucb.io.formats.json_columns import JsonRecords, of_json
from linucb.io.formats.spill import Spill
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table
from linucb.io.options import Reading

MAX_NESTING = 250
_ORJSON_NESTING = 254
_WORTH_AT_ONCE = 300  # lines
_TOO_DEEP = f"it is nested past the limit of {MAX_NESTING} levels"
_spill = Spill()


def read(
    split: Split,
    file: IO[bytes],
    reading: Reading,
    as_record: Callable[[str, Reading], dict[str, Any]] | None = None,
) -> Iterator[Table]:
    plain, as_record = as_record is None, as_record or decode
    origin = f"{split.name}:"
    lines = text.decoded(file, split.start, split.stop, reading, ours=text.is_ours(file))
    for chunk in text.chunks(lines, split.first, split.name):
        if plain and (table := _at_once(chunk, origin, split.again)) is not None:
            yield table
            continue
        records, numbers, broken = [], [], []
        for number, line in enumerate(chunk.text.split("\n"), chunk.first):
            if chunk.too_large:
                broken.append(text.broken_line(origin, number, "record_too_large", text.TOO_LARGE, line))
            elif line and not line.isspace():
                try:
                    records.append(as_record(line, reading))
                    numbers.append(number)
                except BadRecord as fault:
                    broken.append(text.broken_line(origin, number, fault.reason, str(fault), line))
        yield from Table.several(records, origin, numbers, broken)


def _at_once(chunk: text.Chunk, origin: str, again: bool) -> Table | None:
    """None unless each line is a flat record like the others."""
    if chunk.too_large or not text.is_decoded(chunk.text):
        return None
    lines = (data := chunk.text.encode()).split(b"\n")[:-1]
    frame = _spill.frame(data, lambda: of_json(lines), keep=again) if len(lines) >= _WORTH_AT_ONCE else None
    if frame is None or not frame.width:
        return None
    return Table(frame, origin, np.arange(chunk.first, chunk.first + len(lines)), records=JsonRecords(lines))


def decode(line: str, reading: Reading) -> dict[str, Any]:
    """One JSON object."""
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        record = _decode_leniently(line, reading)
    if not isinstance(record, dict):
        raise BadRecord("bad_json", "it is not a JSON object; JSON Lines has one {...} on each line")
    if len(line) > 2 * MAX_NESTING:
        check_nesting(line, record)
    if len(record) > MAX_COLUMNS:
        raise BadRecord(
            "record_too_large", f"it has {len(record):,} fields, and the limit is {MAX_COLUMNS:,}"
        )
    return record


def check_nesting(source: str, value: Any) -> None:
    """Refuse the `value` decoded from `source` if it is too deep to print or write again."""
    if source.count("[") + source.count("{") <= MAX_NESTING:
        return
    # orjson refuses to write past a depth of its own, and finds that out far faster than Python would.
    for _ in range(_ORJSON_NESTING - MAX_NESTING):
        value = [value]
    try:
        orjson.dumps(value)
    except TypeError:
        raise BadRecord("bad_json", _TOO_DEEP) from None


def _decode_leniently(line: str, reading: Reading) -> Any:
    """Python writes NaN, which JSON lacks. Such a record is judged by its fields like any other."""
    if not text.is_decoded(line) or "\0" in line[:2]:
        raise BadRecord("bad_encoding", text.encoding_message(reading))
    try:
        record = json.loads(line.removeprefix("\ufeff"))
        orjson.dumps(record)  # refuses half a surrogate pair, which no output could hold
        return record
    except RecursionError:
        raise BadRecord("bad_json", _TOO_DEEP) from None
    except (ValueError, TypeError) as error:
        cause = (
            f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise BadRecord(
            "bad_json", f"it is not one whole JSON object, as JSON Lines has on each line: {cause}"
        ) from None
