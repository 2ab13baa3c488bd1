"""Replacing a local file so that a reader, or a crash, finds either the old one or the new."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from linucb.errors import LinUCBError

_DRAFT = re.compile(r"\.(.*)\.[0-9a-f]{12}\.([0-9a-f]{8})-(\d{1,9})\.linucb\.tmp", re.DOTALL)
_WEEK = 7 * 24 * 3600


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a full disk or a refusal into a plain message about `path`."""
    try:
        yield
    except OSError as error:
        raise LinUCBError(f"cannot write {path}: {error.strerror or error}") from None


@cache
def _machine() -> str:
    """Stands for the processes whose ids this one can look up. Containers may share a host's name."""
    space = 0
    with suppress(OSError):
        space = os.stat("/proc/self/ns/pid").st_ino
    return f"{zlib.crc32(f'{socket.gethostname()} {space}'.encode()):08x}"


def draft_name(name: str) -> str:
    """Hidden, and with no known extension, so that nothing takes a draft for a finished file."""
    return f".{name[:100]}.{uuid.uuid4().hex[:12]}.{_machine()}-{os.getpid()}.linucb.tmp"


def is_draft(path: Path) -> bool:
    return bool(_DRAFT.fullmatch(path.name))


def owner_only(path: str, flags: int) -> int:
    """An `opener` for a new file that holds users' records."""
    return os.open(path, flags, 0o600)


def sweep(target: Path) -> None:
    """Remove the drafts of this file whose process has died, and any in its folder that are a week old."""
    with suppress(OSError):
        for found in filter(None, map(_DRAFT.fullmatch, os.listdir(target.parent))):
            draft, own = target.parent / found[0], (found[1], found[2]) == (target.name[:100], _machine())
            with suppress(OSError):
                if (own and _has_ended(int(found[3]))) or draft.stat().st_mtime < time.time() - _WEEK:
                    shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere this would end it
            os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block ends without an error."""
    target = Path(path).resolve()
    draft = target.with_name(draft_name(target.name))
    sweep(target)
    try:
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
            move_into_place(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def move_into_place(draft: Path, target: Path, *, private: bool = False) -> None:
    """Rename so that it survives a power cut. Unless `private`, it keeps the old file's permissions."""
    sync(draft)
    if not private:
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
    draft.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    if os.name != "posix" and path.is_dir():  # Windows opens no folder, and syncs only what it may write
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
