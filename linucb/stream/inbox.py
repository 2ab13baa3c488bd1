"""One watched folder: what in it is unread, in order of event time."""

import heapq
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

from linucb.data.inputs import Input
from linucb.data.tally import Rejected, Tally
from linucb.data.times import END_OF_TIME, NO_TIME, SECOND
from linucb.errors import LinUCBError
from linucb.io import files, progress
from linucb.io.formats.split import Split
from linucb.io.formats.text import whole_lines
from linucb.io.listing import TEXT_FORMATS, format_of, is_gzipped, is_hidden, walk, why_not_input
from linucb.io.options import Reading
from linucb.io.parsing.columns import columns_for
from linucb.io.parsing.parser import Parser
from linucb.io.reader import REQUESTS, REWARDS, Parsed, Reader
from linucb.stream.checkpoint import Checkpoint, Stamp

_SPLIT_BYTES = 2**22
_EXAMINE_SECONDS = 0.2  # at a time, so that requests are answered meanwhile
_LEAST_PATIENCE = 3 * SECOND
_FILES_FOLLOWED = 1024  # those that changed last; another is examined from its start when it grows


@dataclass
class Inbox:
    """Text is read up to its last whole line, and other files once they decode. Growth is read later.

    A file is noticed, then examined for what is new in it, and then taken a split at a time.
    """

    role: str
    folder: str
    ours: Iterable[str]  # files and folders that are no input if they lie inside
    reader: Reader
    checkpoint: Checkpoint
    clock: Callable[[], int]
    grace: int
    joining: bool  # then events and rewards are looked through for their times, and taken in that order

    def __post_init__(self) -> None:
        self._ignored = tuple(f"{path}/" for path in self.ours if path.startswith(f"{self.folder}/"))
        self._seen, self._order = self.checkpoint.files(self.role), itertools.count()
        self._follower = lru_cache(_FILES_FOLLOWED)(
            lambda path: progress.Follower(path, self.reader.reading, self._known)
        )
        self.unexamined: dict[str, None] = {}
        self._unfinished: set[str] = set()  # probably still being written
        self._unread: dict[str, tuple[progress.Examined, list[Split]]] = {}
        self._queue: list[tuple[int, int, Split]] = []  # by the earliest time in a split or after it
        self._arrivals: list[tuple[int, int]] = []  # when a file came, and the earliest time in it
        self.newest: int = self.checkpoint.fact(f"newest {self.role}", NO_TIME)
        self._expire_at = NO_TIME
        self.notices: list[Rejected | Tally] = []

    def notice(self, changed: Iterable[str]) -> None:
        """Take note of these files and folders, which may have come, changed or gone."""
        stamps: dict[str, Stamp | None] = {}
        for path in changed:
            inside = f"{path}/".startswith(f"{self.folder}/")
            if inside and not any(map(is_hidden, path[len(self.folder) :].split("/"))):
                found = input_files(path, self.reader.reading)
                missed = (self._seen.keys() if path == self.folder else {path}) - found.keys()
                stamps |= found
                stamps |= {gone: None for gone in missed if not os.path.exists(gone)}
        stamps = {path: stamp for path, stamp in stamps.items() if not f"{path}/".startswith(self._ignored)}
        news = [path for path in stamps if stamps[path] != self._seen.get(path)]
        for path in sorted(news, key=lambda path: (stamps[path] or (0, 0))[1]):
            if path in self._unread and self._follower(path).has_only_grown():
                continue  # `take` notices it again, after what is queued
            self._unread.pop(path, None)
            self._unfinished.discard(path)
            if stamp := stamps[path]:
                self._seen[path], self.unexamined[path] = stamp, None
            else:
                del self._seen[path]
                self.unexamined.pop(path, None)
                self.checkpoint.forget_file(self.role, path)

    def examine(self) -> None:
        """Queue what is new in some of the files that were noticed."""
        self.unexamined |= dict.fromkeys(filter(self._is_still, self._unfinished - self._unread.keys()))
        deadline = time.monotonic() + _EXAMINE_SECONDS
        while self.unexamined and time.monotonic() < deadline:
            del self.unexamined[path := next(iter(self.unexamined))]
            self._unfinished.discard(path)
            try:
                self._examine(path)
            except (LinUCBError, OSError) as error:
                self._fail(path, error, for_good=self._is_still(path))
        # A file that has not been examined may be one that was thought gone.
        if not self.unexamined and self.clock() >= self._expire_at:
            self.checkpoint.expire(self.role, self.clock())
            self._expire_at = self.clock() + 60 * SECOND

    def take(self) -> list[Parsed]:
        """Read the split at `earliest_unread`, and keep its progress."""
        queued = heapq.heappop(self._queue)[2]
        file, rest = self._unread[path := queued.path]
        parts: list[Parsed] = []
        try:
            # A copy of the file may have been read since it was examined.
            for split in (split for split in self._new_in(file) if split.start == queued.start):
                *parts, reached = cast(Iterable[Any], self.reader.read(split))
                used = any(p.block is not None for p in parts) or not any(p.rejected for p in parts)
                self.checkpoint.advance(self.role, self._group(reached), reached, split.learned, used=used)
        except LinUCBError as error:
            self._fail(path, error, for_good=True)
            return []
        del rest[0]
        if not rest:
            self._finish(path)
            self.notice([path])
        return parts

    @property
    def backlog(self) -> int:
        """In lines or records."""
        return sum(s[-1].last - max(s[0].after, s[0].first - 1) for _, s in self._unread.values())

    @property
    def expecting(self) -> bool:
        """Whether a file is on its way whose times are not known yet."""
        kind = self.reader.reading.format
        opaque = (format_of(path, kind) not in TEXT_FORMATS or is_gzipped(path) for path in self._unfinished)
        return bool(self.unexamined) or any(opaque)

    def earliest_unread(self) -> int:
        while self._queue:
            time, _, split = self._queue[0]
            if split.path in self._unread and self._unread[split.path][1][0] is split:
                return time
            heapq.heappop(self._queue)
        return END_OF_TIME

    def earliest_fresh(self) -> int:
        """The earliest time in the files that came within the grace. Their companions may be on the way."""
        since = self.clock() - self.grace
        self._arrivals = [arrival for arrival in self._arrivals if arrival[0] > since]
        return min((earliest for _, earliest in self._arrivals), default=END_OF_TIME)

    def _is_still(self, path: str) -> bool:
        return abs(self.clock() - self._seen[path][1] // 1000) > max(self.grace, _LEAST_PATIENCE)

    def _examine(self, path: str) -> None:
        size, _ = self._seen[path] = _stamp(path) or self._seen[path]
        if not self._is_still(path) and (whole := whole_lines(path, size, self.reader.reading)) < size:
            self._unfinished.add(path)
            size = whole
        if not (file := self._follower(path).examine(size, _SPLIT_BYTES) if size else None):
            return self._finish(path)
        if self.reader.kind.by_content:
            self._follow_edit(file)
        self.checkpoint.note_file(self.role, path, group=self._group(file.content))
        if not (splits := self._new_in(file)):
            if copy := next((known.name for known in self._known(file.content) if known.name != path), None):
                self.notices.append(Tally.of_skipped(path, f"its content was already read as {copy}"))
            return self._finish(path)
        timed = self.joining and self.role != REQUESTS
        times = self._earliest_times(splits) if timed else [NO_TIME] * len(splits)
        if times[0] != NO_TIME:
            # A copied file may keep an old time of change. Its status time tells when it came.
            self._arrivals.append((min(self.clock(), os.stat(path).st_ctime_ns // 1000), times[0]))
        self._unread[path] = file, splits
        for earliest, split in zip(times, splits, strict=True):
            heapq.heappush(self._queue, (earliest, next(self._order), split))

    def _follow_edit(self, file: progress.Examined) -> None:
        """In a file that was rewritten, go on after the last record that was read."""
        content, reading = file.content, self.reader.reading
        before = self.checkpoint.progress_at(self.role, content.name, content.period)
        if not before or progress.relatives(file, before, reading)[0]:
            return
        place = progress.place_after_edit(file, max(before, key=lambda known: known.length), reading)
        if place is None and self.joining:
            place = 0  # the join knows the decisions and rewards that it has had
        if place is not None:
            self.checkpoint.advance(self.role, content.head, replace(content, length=place), before)

    def _earliest_times(self, splits: list[Split]) -> list[int]:
        settings, reading, earliest, found = self.reader.settings, self.reader.reading, END_OF_TIME, []
        options = settings.rewards | reading.reward_options
        column = options.get("reward_time_column") if self.role == REWARDS else None
        wanted = columns_for("timestamp", settings, reading, column)
        for split in reversed(splits):
            for table in files.read(replace(split, columns=wanted), reading):
                parser = Parser(table.after(split.after), settings, reading)
                times = parser.timestamps(required=False, first=column)
                earliest = int(times[times != NO_TIME].min(initial=earliest))
                self.newest = int(times[times <= self.clock()].max(initial=self.newest))
            found.append(NO_TIME if earliest == END_OF_TIME else earliest)
        self.checkpoint.set_fact(f"newest {self.role}", self.newest)
        return list(itertools.accumulate(found[::-1], max))

    def _group(self, content: Input) -> str:
        return content.head if self.reader.kind.by_content else ascii(content.name)

    def _known(self, content: Input) -> list[Input]:
        return list(self.checkpoint.progress(self.role, self._group(content)))

    def _new_in(self, file: progress.Examined) -> list[Split]:
        known, reading = self._known(file.content), self.reader.reading
        if not self.reader.kind.by_content:  # other requests under the same name are new ones
            known = progress.relatives(file, known, reading)[0]
        return progress.unread(file, known, reading)

    def _fail(self, path: str, error: Exception, *, for_good: bool) -> None:
        """Set the file aside until it or the options change, or else wait for its writer."""
        self._follower(path).reset()
        if for_good:
            self.notices.append(Rejected("unreadable_file", str(error), path, None))
            self.notices.append(Tally(Counter(files_set_aside=1), warnings=[f"set aside: {error}"]))
        else:
            self._unfinished.add(path)
        self._finish(path)

    def _finish(self, path: str) -> None:
        self._unread.pop(path, None)
        if path not in self._unfinished:
            self.checkpoint.note_file(self.role, path, self._seen[path])


def input_files(place: str, reading: Reading) -> dict[str, Stamp]:
    """Those in a folder, or the one file."""
    paths = walk(place, strict=False) if os.path.isdir(place) else [place]
    stamps = {path: _stamp(path) for path in paths if not why_not_input(path, reading.format)}
    return {path: stamp for path, stamp in stamps.items() if stamp}


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
