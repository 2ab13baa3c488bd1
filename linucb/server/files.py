"""A log of JSON Lines files. Each worker appends to files of its own, named for when they began."""

import os
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import orjson

from linucb.data.times import SECOND, now
from linucb.io.atomic import sync
from linucb.server.log import Entry, Unavailable
from linucb.server.retries import Place, RecentIds

DECISIONS, REWARDS, STATE = "decisions", "rewards", ".server"
ROLL_BYTES = 2**22  # the stream looks through a whole file each time that it has grown
ROLL_SECONDS = 3600.0


def file_name(micros: int) -> str:
    return f"{datetime.fromtimestamp(0, UTC) + timedelta(microseconds=micros):%Y%m%dT%H%M%S.%fZ}.jsonl"


def start_of(path: Path) -> float:
    """When the file was begun, in seconds since 1970."""
    return datetime.fromisoformat(path.name[: path.name.index("Z") + 1]).timestamp()


def log_files(folder: Path) -> list[Path]:
    """Those that a server has written, oldest first."""
    return sorted(folder.glob(f"{'[0-9]' * 8}T??????.??????Z*.jsonl"), key=str)


def age_out(folder: Path, before: float) -> None:
    """Delete the log's files that were last written before that time."""
    for path in log_files(folder):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < before:
                path.unlink()


class _Appender:
    """A line that has been appended is the kernel's, so no kill can lose it."""

    def __init__(self, folder: Path, roll_seconds: float) -> None:
        self.folder, self._roll_seconds = folder, roll_seconds
        self._descriptor, self._name, self._size, self._ends = -1, 0, 0, 0.0
        self._finished: deque[int] = deque()  # only `sync` closes a file, so it never meets a closed one

    def place(self) -> tuple[int, int]:
        """The file and the offset at which the next `append` will write."""
        if self._size >= ROLL_BYTES or time.time() >= self._ends:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = -1
            while descriptor < 0:
                with suppress(FileExistsError):
                    path = self.folder / file_name(name := now())
                    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            old, self._descriptor = self._descriptor, descriptor
            self._finished.append(old)
            self._name, self._size, self._ends = name, 0, name / SECOND + self._roll_seconds
        return self._name, self._size

    def append(self, data: bytes) -> None:
        """All of it, or none."""
        try:
            written = os.write(self._descriptor, data)
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError:
            self._ends = 0.0  # the stream may have seen the part, and so this file must not grow again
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


class FileLog:
    def __init__(self, folder: Path, recent: RecentIds, keep_seconds: float | None = None) -> None:
        # No file is still being written when it is old enough to be deleted.
        roll_seconds = min(ROLL_SECONDS, (keep_seconds or 2 * ROLL_SECONDS) / 2)
        self._decisions = _Appender(folder / DECISIONS, roll_seconds)
        self._rewards = _Appender(folder / REWARDS, roll_seconds)
        self._folder, self._recent, self.problem = folder, recent, ""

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

    def _read(self, event_id: str, place: Place) -> bytes | None:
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
