"""Reading, replacing and watching files, on a local disk or in an object store."""

import io
import os
import posixpath
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_128_hexdigest

from linucb.errors import LinUCBError, UsageError
from linucb.io import atomic

ABSENT = "absent"  # the digest of a file that is not there
_STORES = ("s3://", "gs://")
_BUFFER_BYTES = 2**20  # each read from a store is a request


@cache
def _client(bucket: str, process: int) -> Any:
    """One for each process, since connections do not survive a fork. Its keys come from the environment."""
    from pyarrow.fs import FileSystem

    try:
        return FileSystem.from_uri(bucket)[0]
    except ValueError as error:
        raise UsageError(f"cannot use {bucket}: {error}") from None


def _in_store(path: str) -> tuple[Any, str]:
    """The store's client, and its name for the object."""
    scheme, _, key = absolute(path).partition("://")
    return _client(f"{scheme}://{key.partition('/')[0]}", os.getpid()), key.rstrip("/")


def is_local(path: str) -> bool:
    return "://" not in path or not re.match(r"[a-zA-Z][-a-zA-Z0-9+.]*://", path)


def absolute(path: str | os.PathLike[str]) -> str:
    """A worker's folder is not the launcher's."""
    name = os.fspath(path)
    if is_local(name):
        return os.path.abspath(os.path.expanduser(name))
    if not name.startswith(_STORES):
        raise UsageError(f"cannot use {name}: a file is on a disk, or in a store at {' or '.join(_STORES)}")
    return name if name.count("/") > 2 else name + "/"


def open_file(path: str) -> IO[bytes]:
    if is_local(path):
        return open(path, "rb")
    store, key = _in_store(path)
    return io.BufferedReader(store.open_input_file(key), _BUFFER_BYTES)


def _create(path: str, private: bool) -> IO[bytes]:
    if is_local(path):
        folder = Path(path).parent
        folder.mkdir(0o700 if atomic.is_draft(folder) else 0o777, parents=True, exist_ok=True)
        return open(path, "wb", opener=atomic.owner_only if private else None)
    store, key = _in_store(path)
    return io.BufferedWriter(store.open_output_stream(key, compression=None))


@contextmanager
def reaching(path: str, action: str = "read") -> Iterator[None]:
    """Turn a failure of a disk or a store into a plain message about `path`."""
    try:
        yield
    except OSError as error:
        raise LinUCBError(f"cannot {action} {path}: {error.strerror or error!s:.300}") from None


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else object_size(path) is not None


def object_size(path: str) -> int | None:
    """None if the store has no such object."""
    with reaching(path):
        store, key = _in_store(path)
        found = store.get_file_info(key)
        return found.size if found.is_file else None


def objects_in(folder: str, *, recursive: bool = False) -> dict[str, int | None]:
    """What a store's folder holds: each object with its size, and each folder with None."""
    from pyarrow.fs import FileSelector

    with reaching(folder):
        store, key = _in_store(folder)
        found = store.get_file_info(FileSelector(key, allow_not_found=True, recursive=recursive))
    scheme = folder.partition("://")[0]
    return {f"{scheme}://{entry.path.rstrip('/')}": entry.size if entry.is_file else None for entry in found}


def read_bytes(path: str) -> bytes:
    with reaching(path), open_file(path) as file:
        return file.read()


def is_empty(path: str) -> bool:
    with reaching(path), open_file(path) as file:
        return not file.read(1)


def digest(path: str) -> str:
    return digest_of(read_bytes(path) if exists(path) else None)


def digest_of(data: bytes | None) -> str:
    return ABSENT if data is None else xxh3_128_hexdigest(data)


def join(folder: str, name: str) -> str:
    return posixpath.join(folder, name)


def beside(path: str, name: str) -> str:
    return join(posixpath.dirname(path), name)


def base_name(path: str) -> str:
    return posixpath.basename(path)


def draft_beside(path: str) -> str:
    return beside(path, atomic.draft_name(base_name(path)))


@contextmanager
def creating(path: str, shown_as: str, *, private: bool = False) -> Iterator[IO[bytes]]:
    """A new file, with its folders. A failure is reported as one to write `shown_as`.

    On a disk, only the owner may read one that is `private`, or that lies in a folder of drafts.
    """
    with reaching(shown_as, "write"), _create(path, private) as file:
        yield file


def move_into_place(draft: str, path: str, *, private: bool = False) -> None:
    with reaching(path, "write"):
        if is_local(path):
            atomic.move_into_place(Path(draft), Path(path).resolve(), private=private)
        else:
            store, key = _in_store(path)
            store.move(_in_store(draft)[1], key)


def replace(path: str, data: bytes, expected: str | None = None, *, private: bool = False) -> None:
    """Replace a file atomically, provided that its digest is still the `expected` one."""
    draft = draft_beside(os.path.realpath(path) if is_local(path) else path)
    try:
        with creating(draft, path, private=private) as file:
            file.write(data)
        with nullcontext() if expected is None else _folder_lock(path):
            if expected is not None and digest(path) not in (expected, digest_of(data)):
                raise LinUCBError(
                    f"another run changed {path} while this one was working, so it is left as that run "
                    "wrote it; run again, with --resume to build on it"
                )
            move_into_place(draft, path, private=private)
    finally:
        remove(draft)


@contextmanager
def _folder_lock(path: str) -> Iterator[None]:
    """Makes checking and replacing one step among local runs. An object store has no such lock."""
    if not is_local(path) or os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(Path(path).resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    """Remove a draft file or folder of ours, if it is there."""
    with suppress(LinUCBError), reaching(path):
        if not is_local(path):
            store, key = _in_store(path)
            found = store.get_file_info(key)
            if found.is_file:
                store.delete_file(key)
            elif found.type.name == "Directory":
                store.delete_dir(key)
        elif os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def check_writable(path: str) -> None:
    """Fail before the work, not after it. Also clears away the drafts that a killed run has left."""
    for place in {Path(path), Path(path).resolve()} if is_local(path) else ():
        atomic.sweep(place)
    draft = draft_beside(_first_to_make(path) if is_local(path) else path)
    try:
        with creating(draft, path):
            pass
    finally:
        remove(draft)


def _first_to_make(path: str) -> str:
    """The file, or the outermost of its folders that is missing: a call that is refused must make none."""
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder; give the name of a file")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is a device or a pipe, and an output replaces what it names; give a file")
    first = Path(os.path.realpath(path))
    while not os.path.exists(first.parent):
        first = first.parent
    if not os.path.isdir(first.parent):
        raise LinUCBError(f"cannot write {path}: {first.parent} is not a folder")
    return str(first)


class Watch:
    """Tells when a file has changed. Its caller does the looking, so there is no thread to lose in a fork.

    A look is `due` once `interval` seconds have passed since the last, and never without an interval.
    """

    def __init__(self, path: str, interval: float | None = None) -> None:
        self.path, self._interval = path, interval
        self._stamp: object = "not seen yet"
        self._next_look = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_next_look": 0.0}  # another machine has another clock

    def due(self) -> bool:
        return self._interval is not None and time.monotonic() >= self._next_look

    def changed(self) -> bool:
        """Whether it has come, gone or changed since the last look. The first look always says so.

        Look before reading, so that a change in between is seen the next time. An outage is a `LinUCBError`.
        """
        try:
            with reaching(self.path):
                stamp = _stamp(self.path)
        finally:  # counted from the end of the look, or a store that times out would hold up every call
            self._next_look = time.monotonic() + (self._interval or 0)
        changed = stamp != self._stamp
        self._stamp = stamp
        return changed


def _stamp(path: str) -> object:
    with suppress(FileNotFoundError):
        if is_local(path):
            status = os.stat(path)
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        store, key = _in_store(path)
        with store.open_input_file(key) as file:
            return file.metadata()  # it has the ETag; a store's times are only whole seconds
    return None
