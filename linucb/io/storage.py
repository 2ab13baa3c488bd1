"""Reading and replacing files, on a local disk or in an object store."""

import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol

from xxhash import xxh3_128_hexdigest

from linucb import model_file
from linucb.errors import LinUCBError, UsageError
from linucb.io import atomic
from linucb.model.model import Model

ABSENT = "absent"  # the digest of a file that is not there
# Their errors are a refusal or an outage, though few of them are an OSError.
_CLIENT_LIBRARIES = ("google.", "botocore.", "azure.", "hdfs.", "urllib3.", "apache_beam.io.")


class Remote(Protocol):
    """Object stores. Importing `transforms` adds Beam's file systems to the `remotes`."""

    def knows(self, path: str) -> bool: ...
    def exists(self, path: str) -> bool: ...
    def open(self, path: str) -> IO[bytes]: ...
    def create(self, path: str) -> IO[bytes]: ...
    def rename(self, path: str, target: str) -> None: ...
    def delete(self, path: str) -> None: ...
    def size(self, path: str) -> int: ...
    def match(self, patterns: list[str]) -> dict[str, int]: ...


remotes: list[Remote] = []


def remote(path: str) -> Remote:
    for known in remotes:
        if known.knows(path):
            return known
    raise UsageError(
        f"no Beam file system is installed for {path}; gs:// needs the gcp extra, s3:// apache-beam[aws]"
    )


def is_local(path: str) -> bool:
    return "://" not in path or not re.match(r"[a-zA-Z][-a-zA-Z0-9+.]*://", path)


def absolute(path: str | os.PathLike[str]) -> str:
    """A worker's folder is not the launcher's."""
    name = os.fspath(path)
    if is_local(name):
        return os.path.abspath(os.path.expanduser(name))
    remote(name)
    return name if name.count("/") > 2 else name + "/"  # Beam refuses a bare bucket


def open_file(path: str) -> IO[bytes]:
    return open(path, "rb") if is_local(path) else remote(path).open(path)


@contextmanager
def reaching(path: str, action: str = "read") -> Iterator[None]:
    """Turn a failure of any file system into a plain message about `path`."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and not type(error).__module__.startswith(_CLIENT_LIBRARIES):
            raise
        causes = getattr(error, "exception_details", None)
        cause = next(iter(causes.values())) if causes else getattr(error, "strerror", None) or error
        raise LinUCBError(f"cannot {action} {path}: {cause!s:.300}") from None


def exists(path: str) -> bool:
    with reaching(path):
        return os.path.exists(path) if is_local(path) else remote(path).exists(path)


def read_bytes(path: str) -> bytes:
    with reaching(path), open_file(path) as file:
        return file.read()


def is_empty(path: str) -> bool:
    with reaching(path), open_file(path) as file:
        return not file.read(1)


def read_model(path: str) -> Model:
    if not exists(path):
        raise UsageError(f"there is no model at {path}")
    return model_file.read(read_bytes(path), path)


def read_header(path: str) -> model_file.Header:
    with reaching(path), open_file(path) as file:
        return model_file.read_header(file, path)


def digest(path: str) -> str:
    return xxh3_128_hexdigest(read_bytes(path)) if exists(path) else ABSENT


def join(folder: str, name: str) -> str:
    return posixpath.join(folder, name)


def beside(path: str, name: str) -> str:
    return join(posixpath.dirname(path), name)


def base_name(path: str) -> str:
    return posixpath.basename(path)


def draft_beside(path: str) -> str:
    return beside(path, atomic.draft_name(base_name(path)))


@contextmanager
def creating(path: str, shown_as: str) -> Iterator[IO[bytes]]:
    """A new file, with its folders. A failure is reported as one to write `shown_as`."""
    with reaching(shown_as, "write"):
        if is_local(path):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") if is_local(path) else remote(path).create(path) as file:
            yield file


def move_into_place(draft: str, path: str) -> None:
    with reaching(path, "write"):
        if is_local(path):
            atomic.move_into_place(Path(draft), Path(path).resolve())
        else:
            remote(path).rename(draft, path)


def replace(path: str, data: bytes, expected: str | None = None) -> None:
    """Replace a file atomically, provided that its digest is still the `expected` one."""
    if expected is None and path.startswith("gs://"):  # where an upload shows only once whole
        with creating(path, path) as file:
            file.write(data)
        return
    draft = draft_beside(os.path.realpath(path) if is_local(path) else path)
    try:
        with creating(draft, path) as file:
            file.write(data)
        with _folder_lock(path):
            if expected is not None and digest(path) not in (expected, xxh3_128_hexdigest(data)):
                raise LinUCBError(
                    f"another run changed {path} while this one was working, so it is left as that run "
                    "wrote it; run again, with --resume to build on it"
                )
            move_into_place(draft, path)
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
            remote(path).delete(path if exists(path) else path + "/")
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
