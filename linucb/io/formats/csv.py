"""CSV files: finding their dialect, reading them, and making text safe to write in one."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median_low
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from linucb.data.fields import are_decisions
from linucb.data.limits import MAX_RECORD_BYTES
from linucb.data.times import END_OF_TIME
from linucb.data.values import UNNAMED, plain_name
from linucb.errors import LinUCBError
from linucb.io.formats import text
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table, check_column_count
from linucb.io.listing import extension
from linucb.io.options import Reading

_DELIMITERS = ",;\t|\x01"  # the last is Hive's
_LINES, _TITLE_LINES, _CHARACTERS = 60, 20, 2**16
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*')
_NUMBER_LIKE = re.compile(r"[-+]?[\d.,]+")
_COMMA_NUMBER = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_POINT_NUMBER = re.compile(r"[-+]?\d*\.\d+")


def delimiter_of(path: str) -> str:
    return "\t" if extension(path) == "tsv" else ","


def sniffed(path: str, file: IO[bytes], reading: Reading) -> Reading:
    """The options for this file: those that were given, and for the rest what it shows."""
    if text.is_ours(file):
        return Reading(delimiter=delimiter_of(path))
    start = ""
    with suppress(UnicodeError):  # the reader says so
        start = text.decoded(file, 0, END_OF_TIME, reading).read(_CHARACTERS)
    skipped, delimiter = reading.skip_lines, reading.delimiter
    lines = io.StringIO(start).readlines()[skipped:][:_LINES]
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        skipped, delimiter, lines = skipped + 1, delimiter or hint[1], lines[1:]
    placed = bool(reading.columns or reading.skip_lines)
    title, delimiter = _header_place(lines, delimiter, delimiter_of(path), 1 if placed else _TITLE_LINES)
    if delimiter != "," and _has_decimal_commas(_rows(lines[title:], delimiter)):
        reading = replace(reading, decimal=",")
    return replace(reading, delimiter=delimiter, skip_lines=skipped + title)


def _header_place(lines: list[str], given: str | None, usual: str, most: int) -> tuple[int, str]:
    """How many lines stand above the header, and its delimiter. The widest line that heads the rest wins."""
    rows = _rows(lines[:_TITLE_LINES], given or usual)
    if len(set(map(len, rows))) == 1 and _heads(rows):
        return 0, given or usual
    found = [
        (-_reach(rows[0]), place, delimiter != usual, delimiter)
        for place, line in enumerate(lines[:most])
        for delimiter in ([given] if given else _delimiters(line, usual))
        if _rows([line], delimiter) and _heads(rows := _rows(lines[place:], delimiter))
        if not (place and any(_NUMBER_LIKE.fullmatch(cell.strip()) for cell in rows[0]))
    ]
    _, place, _, delimiter = min(found, default=(0, 0, False, given or usual))
    return place, delimiter


def _delimiters(line: str, usual: str) -> Iterator[str]:
    yield usual
    with suppress(csv.Error):
        yield csv.Sniffer().sniff(line[:500], _DELIMITERS.replace(usual, "")).delimiter


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if _reach(row)]
    except csv.Error:
        return []


def _reach(row: list[str]) -> int:
    """A spreadsheet pads a title with empty cells."""
    reach = len(row)
    while reach and not row[reach - 1].strip():
        reach -= 1
    return reach


def _heads(rows: list[list[str]]) -> bool:
    """Whether the first row is as long as the others usually are."""
    below = rows[1:] or rows
    return bool(rows) and max(2, median_low(map(_reach, below))) <= _reach(rows[0]) <= median_low(
        map(len, below)
    )


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """By the numbers that can be read only one way, as 1,234 cannot."""
    cells = [cell for row in rows for cell in map(str.strip, row) if not _THOUSANDS.fullmatch(cell)]
    return any(map(_COMMA_NUMBER.fullmatch, cells)) and not any(map(_POINT_NUMBER.fullmatch, cells))


HEADER_ADVICE = (
    "For a file with no header give --columns, for another separator --delimiter, and for a title above the "
    "header --skip-lines"
)
_WORTH_POLARS = 1000  # lines
_NULLS = "\\N", "NULL"
_ESCAPE_ADVICE = "; if \\\" stands for a quote, as in Spark's files, give --escape-char '\\'"
# A spreadsheet runs a cell that starts like a formula. An apostrophe before it keeps it text.
_RISKY_START = r"[=+\-@＝＋－＠'\s]"
_ESCAPE = f"^'({_RISKY_START})"
_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


def escaped(cells: pl.Series) -> pl.Series:
    cells = cells.alias("cells")  # polars would take a name such as `*` for a pattern
    risky = cells.str.contains(f"^{_RISKY_START}") & ~cells.str.contains(_NUMBER)
    return ("'" + cells).zip_with(risky.fill_null(False), cells)


def read(split: Split, file: IO[bytes], reading: Reading) -> Iterator[Table]:
    ours, reading = text.is_ours(file), sniffed(split.path, file, reading)
    lines = text.decoded(file, 0, split.stop, reading, ours=ours)
    names, header_lines = _header(lines, split.path, reading)
    if not names:
        return
    if reading.columns and list(map(plain_name, names)) != list(map(plain_name, reading.columns)):
        names, header_lines = list(reading.columns), reading.skip_lines
        lines = text.decoded(file, 0, split.stop, reading)
        for _ in range(header_lines):
            lines.readline()
    if split.first > header_lines:
        lines = text.decoded(file, split.start, split.stop, reading, ours=ours)
    reader = _Reader(f"{split.name}:", names, reading)
    for chunk in text.chunks(lines, max(split.first, header_lines + 1), split.name):
        yield from reader.read(chunk)
    yield from reader.finish()


def _cells(lines: Iterable[str], reading: Reading, *, strict: bool = False) -> Any:
    escape, delimiter = reading.escape_char, str(reading.delimiter)
    return csv.reader(lines, delimiter=delimiter, escapechar=escape, skipinitialspace=True, strict=strict)


def _header(lines: IO[str], path: str, reading: Reading) -> tuple[list[str], int]:
    rest = itertools.islice(iter(lambda: lines.readline(MAX_RECORD_BYTES + 1), ""), reading.skip_lines, None)
    rows = _cells(rest, reading)
    try:
        cells: list[str] = next((row for row in rows if "".join(row).strip()), [])
    except csv.Error as error:
        raise LinUCBError(f"cannot read the header of {path}: {error}") from None
    if not text.is_decoded("".join(cells)) or "\0" in "".join(cells):
        raise LinUCBError(f"cannot read {path}: {text.encoding_message(reading)}")
    check_column_count(len(cells), path)
    names = [cell.strip() or f"{UNNAMED}{number}" for number, cell in enumerate(cells, 1)]
    if are_decisions(names):
        names = [re.sub(_ESCAPE, r"\1", name) for name in names]
    for name, count in Counter(names).items():
        if count > 1 and not reading.columns:
            raise LinUCBError(
                f"the header of {path} has {name!r:.60} {count} times; it must name each column once. "
                + HEADER_ADVICE
            )
    return names, reading.skip_lines + rows.line_num


class _Reader:
    """Arrow reads a chunk in which every line is one sound record. Any other goes line by line."""

    def __init__(self, origin: str, names: list[str], reading: Reading) -> None:
        self._origin, self._names, self._reading = origin, names, reading
        self._nulls = list(_NULLS if reading.null is None else reading.null)
        self._around_spaces = set(' "\t\v\f\r') - {reading.delimiter}  # a quoted cell may end in a line break
        self._open: list[str] = []  # the lines of a record whose quote the last chunk left open
        self._open_at = 0

    def read(self, chunk: text.Chunk) -> Iterator[Table]:
        if self._reading.escape_char == "\\":  # MySQL's null is no escaped N
            chunk = chunk._replace(text=chunk.text.replace("\\N", "\\\\N"))
        if chunk.too_large:
            yield from self.finish()
            broken = text.broken_line(
                self._origin, chunk.first, "record_too_large", text.TOO_LARGE, chunk.text
            )
            yield Table.of_records([], self._origin, [], [broken])
        elif not self._open and (frame := self._read_plain(chunk.text)) is not None:
            yield self._table(frame, np.arange(chunk.first, chunk.first + len(frame)), [], chunk.text)
        else:
            first = self._open_at if self._open else chunk.first
            yield self._read_lines(self._open + io.StringIO(chunk.text).readlines(), first, more=True)

    def finish(self) -> Iterator[Table]:
        if self._open:
            yield self._read_lines(self._open, self._open_at, more=False)

    def _read_plain(self, lines: str) -> pl.DataFrame | None:
        delimiter, escape = self._reading.delimiter, self._reading.escape_char
        if not text.is_decoded(lines):
            return None
        if '"' in lines:
            escaped = lines.count((escape or "\\") + '"')
            if (lines.count('"') - escaped) % 2 or (escaped and not escape) or f'{delimiter} "' in lines:
                return None
        data = lines.encode()
        count = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        bare = not any(sign in lines for sign in ('"', "\r", "\ufeff", escape or '"'))
        if bare and count > _WORTH_POLARS and (frame := self._read_bare(data, count)) is not None:
            return frame
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=self._names, use_threads=False, block_size=len(data) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter, escape_char=escape or False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return pl.DataFrame(table) if len(table) == count else None

    def _read_bare(self, data: bytes, count: Any) -> pl.DataFrame | None:
        """Polars is faster. It would pad a short row, which the count of delimiters shows."""
        delimiter, schema = str(self._reading.delimiter), dict.fromkeys(self._names, pl.String)
        if np.count_nonzero(np.frombuffer(data, np.uint8) == ord(delimiter)) != count * (len(schema) - 1):
            return None
        try:
            frame = pl.read_csv(data, has_header=False, separator=delimiter, quote_char=None, schema=schema)
        except pl.exceptions.PolarsError:
            return None
        if len(frame) != count:
            return None
        return frame.fill_null("") if any(column.has_nulls() for column in frame) else frame

    def _read_lines(self, lines: list[str], first: int, *, more: bool) -> Table:
        """A stray quote swallows the lines after it, so a bad record costs only its first line."""
        rows, numbers, broken, at = [], [], [], 0
        self._open = []
        while at < len(lines):
            base = at
            rest = map(lines.__getitem__, itertools.takewhile(lambda n: n < len(lines), itertools.count(at)))
            reader = _cells(rest, self._reading, strict=True)
            try:
                for row in reader:
                    if "".join(row).strip():
                        rows.append(self._fitted(row))
                        numbers.append(first + at)
                    at = base + reader.line_num
            except csv.Error as error:
                unfinished = more and "end of data" in str(error)
                if unfinished and sum(map(len, lines[at:])) <= MAX_RECORD_BYTES:
                    self._open, self._open_at = lines[at:], first + at
                    break
                if (lone := self._alone(lines[at])) is not None:
                    rows.append(lone)
                    numbers.append(first + at)
                    at += 1
                    continue
                reason, message = "bad_csv", f"it is not a sound CSV record: {error}"
                if '\\"' in lines[at] and not self._reading.escape_char:
                    message += _ESCAPE_ADVICE
                if not text.is_decoded(lines[at]):
                    reason, message = "bad_encoding", text.encoding_message(self._reading)
                broken.append(text.broken_line(self._origin, first + at, reason, message, lines[at]))
                at += 1
        columns = list(zip(*rows, strict=True)) or [()] * len(self._names)
        frame = pl.DataFrame(
            {
                name: pl.Series(cells, dtype=pl.String)
                for name, cells in zip(self._names, columns, strict=True)
            }
        )
        return self._table(frame, numbers, broken, "".join(lines))

    def _alone(self, line: str) -> list[str] | None:
        """The line as Arrow would read it among sound ones: text may follow a closing quote."""
        try:
            row = self._fitted(next(_cells([line], self._reading)))
        except csv.Error:
            return None
        return None if line.count('"') % 2 or '\\"' in line or "\n" in row[-1] else row

    def _fitted(self, row: list[str]) -> list[str]:
        width = len(self._names)
        if len(row) < width or "".join(row[width:]).strip():
            raise csv.Error(f"it has {len(row)} fields where the header has {width}")
        if not text.is_decoded("".join(row)):
            raise csv.Error(text.encoding_message(self._reading))
        return row[:width]

    def _table(self, frame: pl.DataFrame, numbers: Any, broken: list[text.Broken], lines: str) -> Table:
        """A search of the `lines` is far quicker than a pass over their cells, and mostly spares one."""
        ours = are_decisions(self._names)  # whose cells `escaped` has kept whole
        if ours and "'" in lines:
            frame = frame.select(pl.all().str.replace(_ESCAPE, "$1"))
        elif not ours and (not lines.isascii() or any(sign in lines for sign in self._around_spaces)):
            frame = frame.select(pl.all().str.strip_chars())
        table = Table(frame, self._origin, np.array(numbers, np.int64))
        # A spreadsheet saves an empty row as its delimiters.
        if (frame.to_series() == "").any():
            table = table.take(np.flatnonzero(frame.select(pl.any_horizontal(pl.all() != "")).to_series()))
        frame, comma = table.frame, self._reading.decimal == ","
        if not ours and (nulls := [word for word in self._nulls if word[:1] in lines and word in lines]):
            frame = frame.select(pl.all().replace(nulls, ""))
        return Table(frame, self._origin, table.positions, broken, decimal_comma=comma)
