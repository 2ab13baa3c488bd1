"""A loop's log, and its form on a disk, where each worker appends JSON Lines to files of its own."""

import errno
import fcntl
import mmap
import os
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import orjson
from xxhash import xxh3_64_intdigest

from linucb.data.times import SECOND, now
from linucb.errors import LinUCBError
from linucb.io.atomic import replacing, sync
from linucb.server.files import DECISIONS, LOCK, REWARDS, ROLL_BYTES, ROLL_SECONDS, file_name

Entry = tuple[str, bytes]  # an event id, and its record as one line of JSON
# Given an entry's index and the line that its id already has, it gives the line that is to stand, or raises.
Settle = Callable[[int, bytes], bytes]
_Place = tuple[int, int, int]  # a file's time, and a line's offset and length
_NOTE = struct.Struct("QQqII")  # an id's hash, the number of the note before it in its bucket, and a place
_TRIES = 3  # of a write whose file is taken away


class Unavailable(LinUCBError):
    """The log cannot take records now."""


class Log(Protocol):
    @property
    def problem(self) -> str:
        """Why records cannot be stored, or nothing."""

    async def add_decisions(self, entries: list[Entry], settle: Settle) -> list[bytes]:
        """Once they are stored, the decisions that stand. If `settle` raises, none is stored."""

    def find(self, event_id: str) -> bytes | None:
        """The stored decision that stands, where the log can tell."""

    def is_repeated(self, event_id: str) -> bool:
        """Whether several decisions may be stored under this id. It is much quicker than `find`."""

    async def add_rewards(self, entries: list[Entry]) -> None: ...

    def tend(self) -> None:
        """Called once a second and at the end, from another thread, for work that may block."""


def settled(
    entries: list[Entry], find: Callable[[str], bytes | None], settle: Settle
) -> tuple[list[bytes], dict[str, bytes]]:
    """The line that stands for each entry, and by their ids those that are yet to be stored."""
    lines, new = list[bytes](), dict[str, bytes]()
    for event_id, line in entries:
        if earlier := new.get(event_id) or find(event_id):
            line = settle(len(lines), earlier)
        if line is not earlier:
            new[event_id] = line
        lines.append(line)
    return lines, new


class FileLog:
    def __init__(self, folder: Path, recent_ids: Path, keep_seconds: float | None = None) -> None:
        # No file is still being written when it is old enough to be deleted.
        roll_seconds = min(ROLL_SECONDS, (keep_seconds or 2 * ROLL_SECONDS) / 2)
        self._decisions = _Appender(folder / DECISIONS, roll_seconds)
        self._rewards = _Appender(folder / REWARDS, roll_seconds)
        self._folder = folder
        self._recent = RecentIds(recent_ids)
        self._unchanging = _Lock(os.open(folder / LOCK, os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_SH)
        self.problem = ""

    async def add_decisions(self, entries: list[Entry], settle: Settle) -> list[bytes]:
        try:
            with self._unchanging, self._recent.lock:
                lines, new = settled(entries, self.find, settle)
                # Noted first: after a kill, a note without its line is passed over.
                self._decisions.append(b"".join(new.values()), lambda *place: self._recent.note(new, *place))
        except OSError as error:
            raise self._failed(error) from None
        return lines

    def find(self, event_id: str) -> bytes | None:
        return self._recent.find(event_id, self._read)

    def is_repeated(self, event_id: str) -> bool:
        return len(self._places(event_id)) > 1

    def lacks(self, event_id: str) -> bool:
        """Whether no recent decision has this id, in any case that the join would take for it."""
        return not any(map(self._places, (event_id, event_id.lower(), event_id.upper())))

    def _places(self, event_id: str) -> list[_Place]:
        places: list[_Place] = []
        self._recent.find(event_id, lambda _, place: places.append(place))
        return places

    def _read(self, event_id: str, place: _Place) -> bytes | None:
        """From the file as it is now, so what has been erased from it is not found."""
        name, offset, length = place
        with (
            suppress(FileNotFoundError, OverflowError),
            (self._decisions.folder / file_name(name)).open("rb") as file,
        ):
            if _is_of(event_id, line := os.pread(file.fileno(), length, offset)):
                return line
            spelled = orjson.dumps(event_id)  # the line has moved, if the file was rewritten
            lines = (line for line in reversed(file.readlines()) if spelled in line)
            return next((line for line in lines if _is_of(event_id, line)), None)
        return None

    async def add_rewards(self, entries: list[Entry]) -> None:
        try:
            with self._unchanging:
                self._rewards.append(b"".join([line for _, line in entries]))
        except OSError as error:
            raise self._failed(error) from None

    def _failed(self, error: OSError) -> Unavailable:
        self.problem = f"the log cannot be written: {error.strerror}"
        return Unavailable(self.problem)

    def tend(self) -> None:
        try:
            self._decisions.sync()
            self._rewards.sync()
            if self.problem:  # a server that is not ready gets no request that would show it to be mended
                probe = self._folder / f".probe-{os.getpid()}"
                try:
                    probe.write_bytes(bytes(2**16))
                finally:
                    probe.unlink(missing_ok=True)
                self.problem = ""
        except OSError as error:
            self._failed(error)


def _is_of(event_id: str, line: bytes) -> bool:
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        return line.endswith(b"\n") and orjson.loads(line)["event_id"] == event_id
    return False


class _Lock:
    """On a file, among processes. The system frees it if its holder dies."""

    def __init__(self, descriptor: int, kind: int) -> None:
        self._descriptor, self._kind = descriptor, kind

    def __enter__(self) -> None:
        fcntl.flock(self._descriptor, self._kind)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)


class _Appender:
    """A line that has been appended is the kernel's, so no kill can lose it."""

    def __init__(self, folder: Path, roll_seconds: float) -> None:
        self.folder, self._roll_seconds = folder, roll_seconds
        self._descriptor = -1
        self._name = self._size = 0  # a file is named for its time, in microseconds
        self._path, self._inode = "", 0
        self._roll_at = 0.0
        self._finished: deque[int] = deque()  # only `sync` closes a file, so it never meets a closed one

    def append(self, data: bytes, before: Callable[[int, int], None] | None = None) -> None:
        """It is told the file and the offset `before` each try. A file that others have changed is left."""
        if not data:
            return
        for _ in range(_TRIES):
            due = self._size >= ROLL_BYTES or time.time() >= self._roll_at
            if due or os.lseek(self._descriptor, 0, os.SEEK_END) != self._size:
                self._begin_file()
            if before:
                before(self._name, self._size)
            self._write(data)
            # Only afterwards, since the file may be deleted or replaced at any moment.
            try:
                status = os.stat(self._path)
                if status.st_ino == self._inode and status.st_size == self._size:
                    return
            except FileNotFoundError:
                pass
            self._roll_at = 0.0
        raise OSError(errno.ESTALE, "another program keeps changing its files")

    def _begin_file(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = -1
        while descriptor < 0:
            with suppress(FileExistsError):
                path = self.folder / file_name(name := now())
                descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        old, self._descriptor = self._descriptor, descriptor
        self._finished.append(old)
        self._name, self._size = name, 0
        self._path, self._inode = str(path), os.fstat(descriptor).st_ino
        self._roll_at = name / SECOND + self._roll_seconds

    def _write(self, data: bytes) -> None:
        """All of it, or none."""
        try:
            written = os.write(self._descriptor, data)
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError:
            self._roll_at = 0.0  # the stream may have seen the part, and so this file must not grow again
            os.ftruncate(self._descriptor, self._size)
            if not self._size:
                os.unlink(self._path)
            raise
        self._size += written

    def sync(self) -> None:
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        try:
            for descriptor in (*finished, self._descriptor):
                if descriptor >= 0:
                    os.fsync(descriptor)
            if finished:
                with suppress(FileNotFoundError):  # the next write makes the folder again
                    sync(self.folder)
        finally:
            for descriptor in finished:
                if descriptor >= 0:
                    os.close(descriptor)


class RecentIds:
    """Where in the log the newest decisions are, so that any worker can give a retry the stored one.

    It is a hash table in a mapped file: a count of all notes so far, the number of each bucket's newest note,
    and a ring of notes, whose oldest is overwritten. It only points, and what it points at is checked.
    Its `lock` holds off the other workers.
    """

    @staticmethod
    def create(path: Path, capacity: int = 2**20) -> None:
        """Written out in full: on a full disk, touching a hole in a mapped file kills the process."""
        size = 8 + capacity * (8 + _NOTE.size)
        if not path.exists() or path.stat().st_size != size:
            with replacing(path) as file:
                file.write(bytes(size))

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDWR)
        self.lock = _Lock(descriptor, fcntl.LOCK_EX)
        view = memoryview(mmap.mmap(descriptor, 0))
        self._capacity = capacity = (len(view) - 8) // (8 + _NOTE.size)
        self._count, self._heads = view[:8].cast("Q"), view[8 : 8 + 8 * capacity].cast("Q")
        self._ring = view[8 + 8 * capacity :]

    def find(self, event_id: str, read: Callable[[str, _Place], bytes | None]) -> bytes | None:
        """The first line that `read` finds at this id's places, newest first."""
        digest, capacity = xxh3_64_intdigest(event_id.encode()), self._capacity
        number = self._heads[digest % capacity]
        newer = self._count[0] + 1
        oldest = max(1, newer - capacity)
        while oldest <= number < newer:  # which also ends a walk through a table that a power cut has mixed
            found, before, name, offset, length = _NOTE.unpack_from(
                self._ring, number % capacity * _NOTE.size
            )
            if found == digest and (line := read(event_id, (name, offset, length))):
                return line
            number, newer = before, number
        return None

    def note(self, lines: dict[str, bytes], name: int, offset: int) -> None:
        """These lines, by their ids, are to follow each other from that offset of that file."""
        for event_id, line in lines.items():
            digest = xxh3_64_intdigest(event_id.encode())
            bucket = digest % self._capacity
            self._count[0] = own = self._count[0] + 1
            at = own % self._capacity * _NOTE.size
            _NOTE.pack_into(self._ring, at, digest, self._heads[bucket], name, offset, len(line))
            self._heads[bucket] = own
            offset += len(line)
