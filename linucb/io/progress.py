"""The one rule for what has been learned already, in a batch and in a stream.

Progress is a file's content, how far it was read, and for which range of time: an `Input`. So a copy
yields nothing, a log that has grown yields its new rows, and a wider range of time yields the rest.

An input's digest is that of the file's bytes. After `-` comes one of its opening records, and after `+`
one of the last record read. Those two know a log again when it is saved anew, with other bytes.
"""

import io
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import orjson
import polars as pl
from xxhash import xxh3_64_hexdigest, xxh3_128

from linucb.data.decisions import jsonable
from linucb.data.inputs import Input
from linucb.data.tally import Tally
from linucb.data.times import END_OF_TIME
from linucb.errors import LinUCBError
from linucb.io import files
from linucb.io.formats import text
from linucb.io.formats.csv import sniffed
from linucb.io.formats.split import Split, Window, opened
from linucb.io.formats.table import Table
from linucb.io.listing import JSON_FORMATS, TEXT_FORMATS, format_of, is_gzipped
from linucb.io.options import Reading

_OPENING = 64  # records; two files that start with so many alike are taken to be one log
_CHANCE = 8  # one file may repeat so few records of another by chance
_BYTES = slice(32)  # of a digest
_EDGE_BYTES = 2**12
_AS_IN_JSON = pl.String, pl.Boolean


class Examined(NamedTuple):
    content: Input
    splits: list[Split]
    opening: list[str]  # a digest of each of the first records
    starts: dict[int, str]  # by size, the digests of the file's starts that have been worked out


def examine(
    path: str, reading: Reading, split_bytes: int = files.SPLIT_BYTES, size: int | None = None
) -> Examined | None:
    """The file's first `size` bytes, or all. None for a file without records."""
    if not (splits := files.plan(path, reading, split_bytes, size)):
        return None
    # A file is known by the bytes that were planned, even if it is growing meanwhile.
    stop = END_OF_TIME if format_of(path, reading.format) == "parquet" else splits[-1].stop
    return _described(splits, _digests(path, [stop]), reading)


class Follower:
    """Examines one file again and again. Of plain text that was appended to, it reads only what is new."""

    def __init__(self, path: str, reading: Reading, known: Callable[[Input], Iterable[Input]]) -> None:
        """`known` gives the progress that may be of the same log as a content."""
        self._path, self._reading, self._known = path, reading, known
        self._plain = (
            format_of(path, reading.format) in TEXT_FORMATS and not is_gzipped(path) and reading.is_utf8
        )
        self.reset()

    def reset(self) -> None:
        self._last: Examined | None = None
        self._hasher, self._edges = xxh3_128(), ""

    def has_only_grown(self) -> bool:
        """Judged by the bytes at either end of what was last examined, which must end with a line."""
        return bool(self._last and self._edges and self._edges == _edges(self._path, self._last.content.size))

    def examine(self, size: int, split_bytes: int) -> Examined | None:
        """As `examine`, except that all that was examined before is one split."""
        path, reading, splits, starts = self._path, self._reading, [], {}
        if not self._plain:
            return examine(path, reading, split_bytes, None if is_gzipped(path) else size)
        if self._last and self.has_only_grown():
            splits = [Split(path, 0, self._last.content.size, 1, self._last.content.length)]
            sizes = {known.size for known in self._known(self._last.content)}
            starts = {size: digest for size, digest in self._last.starts.items() if size in sizes}
        else:
            self.reset()
        offset, lines = (splits[0].stop, splits[0].last) if splits else (0, 0)
        self._last = None  # until the hasher is in step with it again
        with opened(path) as file:
            splits += text.plan(path, file, max(size, offset), split_bytes, reading, offset, lines)
        if splits:
            starts |= _digests(path, [splits[-1].stop], self._hasher, offset)
            self._last, self._edges = _described(splits, starts, reading), _edges(path, splits[-1].stop)
        return self._last


def _edges(path: str, size: int) -> str:
    with suppress(LinUCBError), opened(path) as file:
        first = file.read(reach := min(size, _EDGE_BYTES))
        file.seek(size - reach)
        if (last := file.read(reach)).endswith(b"\n"):
            return xxh3_64_hexdigest(first + last)
    return ""


def _described(splits: list[Split], starts: dict[int, str], reading: Reading) -> Examined | None:
    path, length, (size, digest) = splits[0].path, splits[-1].last, max(starts.items())
    kind = format_of(path, reading.format)
    if kind in TEXT_FORMATS:
        title = _title_lines(path, reading)
        lines = _first_lines(path, size, title + _OPENING)
        heads, opening = lines[kind == "csv" and not reading.columns :], lines[title:]
        opening = opening if len(opening) == _OPENING else []
        # A last line that is broken off is read again if it is ever finished.
        length -= kind in JSON_FORMATS and text.whole_lines(path, size, reading) < size
    else:
        tables = (table for split in splits for table in files.read(replace(split, peek=_OPENING), reading))
        records = (digest for table in tables for digest in record_digests(next(table.slices(_OPENING))))
        heads = opening = list(itertools.islice(records, _OPENING))
    if not heads:
        return None
    content = Input(path, size, digest + _mark(opening), heads[0], length, *reading.time_range)
    return Examined(content, splits, opening, starts)


def relatives(file: Examined, known: Iterable[Input], reading: Reading) -> tuple[list[Input], list[Input]]:
    """The `known` inputs that this file repeats or continues, and those of which it is an altered form."""
    this, rivals = file.content, [rival for rival in known if rival.head == file.content.head]
    shorter = {rival.size for rival in rivals if rival.size < this.size}
    file.starts.update(_digests(this.name, shorter - file.starts.keys()))
    continued: list[Input] = []
    altered: list[Input] = []
    is_text = format_of(this.name, reading.format) in TEXT_FORMATS
    for rival in rivals:
        mark, _, last = rival.digest[_BYTES.stop :].partition("+")
        same_opening = mark in (_mark(file.opening), _mark(file.opening[: rival.length]))
        if rival.digest[_BYTES] == file.starts.get(rival.size):
            continued.append(rival)
        # Under a title, the head is the same whatever the file holds.
        elif (mark and same_opening) or (rival.name == this.name and not _title_lines(this.name, reading)):
            # Text that was saved anew without growing has been edited.
            grown = rival.length < this.length and bool(last) if is_text else rival.length <= this.length
            grown = (
                grown and (same_opening or not mark) and last in ("", _last_by(file, rival.length, reading))
            )
            (continued if grown else altered).append(rival)
    return continued, altered


def unread(
    file: Examined, known: Iterable[Input], reading: Reading, beside: Iterable[Input] = ()
) -> list[Split]:
    """The file's splits that hold anything new. The inputs `beside` it are being read in the same run."""
    this = file.content
    learned, altered = relatives(file, known, reading)
    learned += relatives(file, beside, reading)[0]
    if _covered(this, learned):
        return []
    if altered and reading.since is None:
        raise LinUCBError(
            f"{this.name} has changed since the model learned it as {altered[0].name}, and not only by new "
            "records at its end, so earlier events would count twice. Give --since with the time where the "
            "new events start (`linucb inspect` shows the newest one learned), or put only the new ones in a "
            "file of another name"
        )
    after = max((rival.length for rival in learned if rival.period == this.period), default=0)
    rest = (split for split in file.splits if split.last > after)
    return [replace(split, content=this, after=after, learned=tuple(learned)) for split in rest]


def unread_of_all(
    alike: Iterable[Examined], known: Sequence[Input], reading: Reading
) -> Iterator[tuple[Examined, list[Split]] | Tally]:
    """For a batch's files that have the same head, in their order: what to read, or why not."""
    firsts: dict[str, Input] = {}
    for file in sorted(alike, key=lambda file: file.content.length):
        this = file.content
        if first := firsts.get(this.digest):
            yield Tally.of_skipped(this.name, f"it has the same content as {first.name}")
            continue
        shorter = (other for other in firsts.values() if _CHANCE < other.length < this.length)
        splits = unread(file, known, reading, shorter)
        firsts[this.digest] = this
        yield (file, splits) if splits else Tally.of_skipped(this.name, "the model has already learned it")


def place_after_edit(file: Examined, known: Input, reading: Reading) -> int | None:
    """Where the last record of that progress is now, if the file is still that log and holds it once."""
    last = known.digest.partition("+")[2]
    if not last or not (_mark(file.opening) or file.content.head == known.head):
        return None
    places = [
        position
        for split in file.splits
        for table in files.read(split, reading)
        for position, digest in zip(table.positions.tolist(), record_digests(table), strict=True)
        if digest == last
    ]
    return places[0] if len(places) == 1 else None


def reached(split: Split, last: Table | None) -> Input:
    """The progress once this split has been read, given its `last` table that holds a record."""
    assert split.content is not None
    digest = split.content.digest
    if last is not None:
        digest += "+" + _digest_by(last, split.last)
    return replace(split.content, digest=digest, length=min(split.last, split.content.length))


def _covered(wanted: Input, learned: Iterable[Input]) -> bool:
    time = wanted.since
    for known in sorted(learned, key=lambda known: known.since):
        if known.since <= time and known.length >= wanted.length:
            time = max(time, known.until)
    return time >= wanted.until


def _mark(opening: list[str]) -> str:
    """Nothing for a start that other logs could have too."""
    varied = 2 * len(set(opening)) > max(len(opening), _CHANCE)
    return "-" + xxh3_64_hexdigest("".join(opening).encode()) if varied else ""


def _last_by(file: Examined, position: int, reading: Reading) -> str:
    split, digest = next(split for split in file.splits if split.last >= position), ""
    for table in files.read(split, reading):
        digest = _digest_by(table, position) or digest
    return digest


def _digest_by(table: Table, position: int) -> str:
    """Of the table's last record at or before the position."""
    return "".join(record_digests(table.take(np.flatnonzero(table.positions <= position)[-1:])))


def record_digests(table: Table) -> list[str]:
    kinds = (kind.inner if isinstance(kind, pl.List) else kind for kind in table.frame.dtypes)
    ready = table.records is None and all(
        kind.is_float() or kind.is_integer() or kind in _AS_IN_JSON for kind in kinds
    )
    records = table.to_records() if ready else map(jsonable, table.to_records())
    lines = (orjson.dumps(record, option=orjson.OPT_SORT_KEYS) for record in records)
    return [xxh3_64_hexdigest(line) for line in lines]


def _digests(
    path: str, sizes: Collection[int], hasher: xxh3_128 | None = None, offset: int = 0
) -> dict[int, str]:
    """The digest of the file's start at each of the sizes, or at its end if that comes first.

    A `hasher` has already taken in the bytes before `offset`.
    """
    hasher, digests = hasher or xxh3_128(), {}
    if sizes:
        with opened(path) as file:
            file.seek(offset)
            for size in sorted(sizes):
                while data := file.read(min(2**20, size - offset)):
                    hasher.update(data)
                    offset += len(data)
                digests[offset] = hasher.hexdigest()
    return digests


def _title_lines(path: str, reading: Reading) -> int:
    if format_of(path, reading.format) != "csv":
        return reading.skip_lines
    with opened(path) as file:
        return sniffed(path, file, reading).skip_lines


def _first_lines(path: str, size: int, count: int) -> list[str]:
    with opened(path) as file:
        start = io.BufferedReader(Window(file, 0, size))
        lines = (line for read in iter(lambda: start.readline(2**16), b"") for line in read.splitlines())
        return [xxh3_64_hexdigest(line) for line in itertools.islice(filter(bytes.strip, lines), count)]
