"""The unit of reading."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, cast

from linucb.data.inputs import Input
from linucb.errors import LinUCBError
from linucb.io import storage
from linucb.io.listing import is_gzipped


@dataclass(frozen=True)
class Split:
    """A part of a file that one worker reads."""

    path: str
    start: int  # bytes, after gunzip; row groups in Parquet
    stop: int
    first: int  # the positions of its first and last line or record, counted from 1
    last: int
    rank: int = 0  # the file's place among the inputs, by which outputs keep their order
    content: Input | None = None  # of its file, where progress is kept
    after: int = 0  # lines or records up to this one are passed over unread
    learned: tuple[Input, ...] = ()  # records within these are duplicates
    trained: tuple[Input, ...] = ()  # records within these are in the model that is being evaluated
    # For a look that needs only so many records, or the columns of these plain names. A reader may give more.
    peek: int | None = None
    columns: frozenset[str] | None = None
    again: bool = False  # it will be read once more

    @property
    def name(self) -> str:
        """The path as text that JSON can hold, whatever bytes it is made of."""
        return self.path.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def opened(path: str, *, gunzip: bool = True) -> Iterator[IO[bytes]]:
    """The file's bytes, after gunzip, with a plain message for whatever goes wrong in reading them."""
    try:
        with storage.reaching(path), storage.open_file(path) as file:
            yield (
                cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
                if gunzip and is_gzipped(path)
                else file
            )
    except (EOFError, zlib.error) as error:
        raise LinUCBError(f"{path} is cut short or damaged: {error}") from None


class Window(io.RawIOBase):
    """The bytes of an open file from `start` to `stop`, as a file."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        file.seek(start)
        self._file, self._left = file, stop - start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)
