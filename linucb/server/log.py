"""A loop's log, and its form on a disk, where each worker appends JSON Lines to files of its own."""

import fcntl
import mmap
import os
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

import orjson
from xxhash import xxh3_64_intdigest

from linucb.data.times import SECOND, now
from linucb.errors import LinUCBError
from linucb.io.atomic import replacing, sync
from linucb.server.files import DECISIONS, REWARDS, ROLL_BYTES, ROLL_SECONDS, file_name

Entry = tuple[str, bytes]  # an event id, and its record as one line of JSON
_Place = tuple[int, int, int]  # a file's time, and a line's offset and length
_NOTE = struct.Struct("QQqII")  # an id's hash, the number of the note before it in its bucket, and a place


class Unavailable(LinUCBError):
    """The log cannot take records now."""


class Log(Protocol):
    @property
    def problem(self) -> str:
        """Why records cannot be stored, or nothing."""

    async def add_decisions(self, entries: list[Entry]) -> list[bytes]:
        """Once they are stored, the decisions that stand: for a known id, that is the earlier one."""

    async def add_rewards(self, entries: list[Entry]) -> None: ...

    def tend(self) -> None:
        """Called once a second and at the end, from another thread, for work that may block."""


class FileLog:
    def __init__(self, folder: Path, recent_ids: Path, keep_seconds: float | None = None) -> None:
        # No file is still being written when it is old enough to be deleted.
        roll_seconds = min(ROLL_SECONDS, (keep_seconds or 2 * ROLL_SECONDS) / 2)
        self._decisions = _Appender(folder / DECISIONS, roll_seconds)
        self._rewards = _Appender(folder / REWARDS, roll_seconds)
        self._folder = folder
        self._recent = RecentIds(recent_ids)
        self.problem = ""

    async def add_decisions(self, entries: list[Entry]) -> list[bytes]:
        lines, new = [], dict[str, bytes]()
        try:
            with self._recent as recent:
                name, offset = self._decisions.place()
                for event_id, line in entries:
                    # Noted first: after a kill, a note without its line is passed over.
                    place = name, offset, len(line)
                    if earlier := new.get(event_id) or recent.claim(event_id, place, self._read):
                        line = earlier
                    else:
                        new[event_id] = line
                        offset += len(line)
                    lines.append(line)
                self._decisions.append(b"".join(new.values()))
        except OSError as error:
            raise self._failed(error) from None
        return lines

    def _read(self, event_id: str, place: _Place) -> bytes | None:
        name, offset, length = place
        with (
            suppress(FileNotFoundError, orjson.JSONDecodeError, OverflowError),
            (self._decisions.folder / file_name(name)).open("rb") as file,
        ):
            line = os.pread(file.fileno(), length, offset)
            return line if orjson.loads(line)["event_id"] == event_id else None
        return None

    async def add_rewards(self, entries: list[Entry]) -> None:
        try:
            self._rewards.place()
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


class _Appender:
    """A line that has been appended is the kernel's, so no kill can lose it."""

    def __init__(self, folder: Path, roll_seconds: float) -> None:
        self.folder, self._roll_seconds = folder, roll_seconds
        self._descriptor = -1
        self._name = self._size = 0  # a file is named for its time, in microseconds
        self._roll_at = 0.0
        self._finished: deque[int] = deque()  # only `sync` closes a file, so it never meets a closed one

    def place(self) -> tuple[int, int]:
        """The file and the offset at which the next `append` will write."""
        if self._size >= ROLL_BYTES or time.time() >= self._roll_at:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = -1
            while descriptor < 0:
                with suppress(FileExistsError):
                    path = self.folder / file_name(name := now())
                    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            old, self._descriptor = self._descriptor, descriptor
            self._finished.append(old)
            self._name, self._size = name, 0
            self._roll_at = name / SECOND + self._roll_seconds
        return self._name, self._size

    def append(self, data: bytes) -> None:
        """All of it, or none."""
        try:
            written = os.write(self._descriptor, data)
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError:
            self._roll_at = 0.0  # the stream may have seen the part, and so this file must not grow again
            os.ftruncate(self._descriptor, self._size)
            if not self._size:
                (self.folder / file_name(self._name)).unlink()
            raise
        self._size += written

    def sync(self) -> None:
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        try:
            for descriptor in (*finished, self._descriptor):
                if descriptor >= 0:
                    os.fsync(descriptor)
            if finished:
                sync(self.folder)
        finally:
            for descriptor in finished:
                if descriptor >= 0:
                    os.close(descriptor)


class RecentIds:
    """Where in the log the newest decisions are, so that any worker can give a retry the stored one.

    It is a hash table in a mapped file: a count of all notes so far, the number of each bucket's newest note,
    and a ring of notes, whose oldest is overwritten. It only points, and what it points at is checked.
    Enter it to hold off the other workers. The system frees the lock if its holder dies.
    """

    @staticmethod
    def create(path: Path, capacity: int = 2**20) -> None:
        """Written out in full: on a full disk, touching a hole in a mapped file kills the process."""
        size = 8 + capacity * (8 + _NOTE.size)
        if not path.exists() or path.stat().st_size != size:
            with replacing(path) as file:
                file.write(bytes(size))

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        view = memoryview(mmap.mmap(self._descriptor, 0))
        self._capacity = capacity = (len(view) - 8) // (8 + _NOTE.size)
        self._count, self._heads = view[:8].cast("Q"), view[8 : 8 + 8 * capacity].cast("Q")
        self._ring = view[8 + 8 * capacity :]

    def __enter__(self) -> Self:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        return self

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def claim(
        self, event_id: str, place: _Place, read: Callable[[str, _Place], bytes | None]
    ) -> bytes | None:
        """The first line that `read` finds at this id's places, newest first. With none, `place` is noted."""
        digest, capacity = xxh3_64_intdigest(event_id.encode()), self._capacity
        number = head = self._heads[bucket := digest % capacity]
        newer = own = self._count[0] + 1
        oldest = max(1, newer - capacity)
        while oldest <= number < newer:  # which also ends a walk through a table that a power cut has mixed
            found, before, name, offset, length = _NOTE.unpack_from(
                self._ring, number % capacity * _NOTE.size
            )
            if found == digest and (line := read(event_id, (name, offset, length))):
                return line
            number, newer = before, number
        self._count[0] = own
        _NOTE.pack_into(self._ring, own % capacity * _NOTE.size, digest, head, *place)
        self._heads[bucket] = own
        return None
