"""A loop's data folder. The files of its log are named for when they began."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import filelock

from linucb.errors import LinUCBError
from linucb.io.atomic import writing

DECISIONS, REWARDS, STATE = "decisions", "rewards", ".server"
LOCK = ".lock"  # whoever replaces a file of the log holds this with `flock`, and writers share it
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


def _make_private(data: Path) -> None:
    """The folder may be a mount, or one that is shared as /tmp is, and may hold files that are not ours."""
    data.mkdir(parents=True, exist_ok=True)
    paths = [] if data.stat().st_mode & stat.S_ISVTX else [data]
    for name in (DECISIONS, REWARDS, STATE, LOCK, "rejected"):
        paths += [data / name, *(path for path in (data / name).rglob("*") if not path.is_symlink())]
    for path in paths:
        with suppress(FileNotFoundError, PermissionError):
            if (mode := path.stat().st_mode) & 0o077:
                path.chmod(mode & 0o700)


@contextmanager
def locked_state(data: Path) -> Iterator[Path]:
    """The folder of the server's own files, which is one server's alone.

    Meanwhile all that this process and its children write is for their owner alone.
    """
    lock = filelock.FileLock(data / STATE / "lock", blocking=False)
    umask = os.umask(0o077)
    try:
        with writing(data):
            _make_private(data)
            try:
                lock.acquire()
            except filelock.Timeout:
                message = f"another server is running on {data}; for more cores, use --workers"
                raise LinUCBError(message) from None
        for draft in (data / STATE).glob(".*.tmp"):  # left by a kill
            draft.unlink()
        yield data / STATE
    finally:
        lock.release()
        os.umask(umask)
