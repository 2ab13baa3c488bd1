"""What the first lines of a CSV file show: its delimiter, its header's place and its decimal mark."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median_low
from typing import IO

from linucb.data.times import END_OF_TIME
from linucb.io.formats import text
from linucb.io.listing import extension
from linucb.io.options import Reading

_DELIMITERS = ",;\t|\x01"  # the last is Hive's
_LINES, _TITLE_LINES, _CHARACTERS = 60, 20, 2**16
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*')
_NUMBER = re.compile(r"[-+]?[\d.,]+")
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
        if not (place and any(_NUMBER.fullmatch(cell.strip()) for cell in rows[0]))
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
