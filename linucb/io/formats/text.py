"""Text files as runs of whole lines."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from linucb.data.limits import MAX_RECORD_BYTES
from linucb.data.tally import Rejected
from linucb.errors import LinUCBError
from linucb.io.formats.split import Split, Window, opened
from linucb.io.listing import JSON_FORMATS, TEXT_FORMATS, format_of, is_gzipped
from linucb.io.options import Reading

_CHUNK_CHARACTERS = 2**21
_ENDLESS_LINE = 4 * MAX_RECORD_BYTES  # no end is looked for past this
_OUR_START = re.compile(
    rb"event_id[,\t]timestamp[,\t]arm[,\t]propensity[,\t]score[,\t]mean[,\t]width[,\t]model_version"
    rb'|\{"event_id":"[^\n]*"width":[^,]+,"model_version":'
)
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES // 2**20} MB"


Broken = tuple[int, Rejected]


class Chunk(NamedTuple):
    text: str  # whole lines, each ending in \n
    first: int  # the number of the first line
    too_large: bool = False  # then `text` is only the start of one line


def plan(
    path: str, file: IO[bytes], size: int, split_bytes: int, reading: Reading, start: int = 0, lines: int = 0
) -> list[Split]:
    """Cut after line ends that are outside quotes. A gzipped or re-encoded file stays in one piece.

    Plain UTF-8 may be planned from a `start` that has so many whole `lines` before it.
    """
    ours = is_ours(file)
    if not (reading.is_utf8 or ours):
        last = sum(
            chunk.too_large or chunk.text.count("\n")
            for chunk in chunks(decoded(file, 0, size, reading), 1, path)
        )
        return [Split(path, 0, file.tell(), 1, last)]
    quoted = format_of(path, reading.format) == "csv"
    divisible, unended = not (is_gzipped(path) or (quoted and reading.escape_char)), 0
    splits, first, offset, quotes, ending = [], lines + 1, start, 0, b"\n"
    window = io.BufferedReader(Window(file, start, size))
    while data := window.read(min(split_bytes, 2**20)) + window.readline(2**20):
        unended = 0 if b"\n" in data or b"\r" in data else unended + len(data)
        _check_ends(unended, path, lines + 1)
        lines += data.count(b"\n")
        if not ours and b"\r" in (joined := ending * (ending == b"\r") + data):  # alone, it ends a line too
            lines += data.count(b"\r") - joined.count(b"\r\n")
        offset, ending = offset + len(data), data[-1:]
        quotes += data.count(b'"') if quoted else 0
        if divisible and offset - start >= split_bytes and ending == b"\n" and quotes % 2 == 0:
            splits.append(Split(path, start, offset, first, lines))
            start, first = offset, lines + 1
    if offset > start:
        splits.append(Split(path, start, offset, first, lines + (ending not in b"\r\n")))
    return splits


def whole_lines(path: str, size: int, reading: Reading) -> int:
    """How many of a file's first `size` bytes are finished records. Only plain text can be read in part."""
    if format_of(path, reading.format) not in TEXT_FORMATS or is_gzipped(path) or not size:
        return size
    newline = "\n\n".encode(reading.encoding)[len("\n".encode(reading.encoding)) :]
    with opened(path) as file:
        for reach in (2**12, 2**16, MAX_RECORD_BYTES):  # most lines are short
            file.seek(start := max(0, size - reach))
            _, found, tail = file.read(size - start).rpartition(newline)
            if found:
                break
    if format_of(path, reading.format) in JSON_FORMATS:
        with suppress(ValueError, RecursionError):  # a JSON object shows by itself that it is whole
            if isinstance(
                json.loads(tail.decode(reading.encoding).strip().rpartition("\r")[2].lstrip("\ufeff")), dict
            ):
                return size
    return size - len(tail)


def is_ours(file: IO[bytes]) -> bool:
    """Whether the file holds decisions as we write them: the options for the user's text do not apply."""
    file.seek(0)
    return _OUR_START.match(file.read(2**12)) is not None


def decoded(file: IO[bytes], start: int, stop: int, reading: Reading, *, ours: bool = False) -> IO[str]:
    """Bytes that are not of the encoding become lone surrogates, so that only their line is rejected."""
    encoding = "utf-8-sig" if reading.is_utf8 or ours else reading.encoding
    window = io.BufferedReader(Window(file, start, stop))
    return io.TextIOWrapper(window, encoding, "surrogateescape", newline="\n" if ours else None)


def chunks(text: IO[str], first: int, path: str) -> Iterator[Chunk]:
    while data := text.read(_CHUNK_CHARACTERS):
        whole, end, begun = data.rpartition("\n")
        line = begun + text.readline(MAX_RECORD_BYTES + 1 - len(begun)) if begun else ""
        too_large = len(line.removesuffix("\n")) > MAX_RECORD_BYTES
        data = whole + end + ("" if too_large or not line else line.removesuffix("\n") + "\n")
        if data:
            yield Chunk(data, first)
            first += data.count("\n")
        if too_large:
            yield Chunk(line[:200], first, too_large=True)
            length = len(line)
            while line and not line.endswith("\n"):
                length += len(line := text.readline(_CHUNK_CHARACTERS))
                _check_ends(length, path, first)
            first += 1


def _check_ends(length: int, path: str, number: int) -> None:
    if length > _ENDLESS_LINE:
        raise LinUCBError(f"{path}:{number}: {TOO_LARGE}, and has no end in {_ENDLESS_LINE // 2**20} MB")


def is_decoded(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def encoding_message(reading: Reading) -> str:
    return f"it is not {reading.encoding} text; name its encoding with --encoding, such as cp1252 or utf-16"


def broken_line(origin: str, number: int, reason: str, message: str, line: str) -> Broken:
    shown = line.rstrip("\n").encode(errors="surrogateescape").decode(errors="backslashreplace")
    return number, Rejected(reason, message, f"{origin}{number}", shown)
