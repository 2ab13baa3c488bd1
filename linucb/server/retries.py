"""Where in the log the newest decisions are, so that any worker can give a retry the stored one.

It is a hash table in a mapped file, whose entries form a ring: the oldest is overwritten, so the table
never grows and nothing is deleted. It only points. What it points at is checked against the log.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Self

from xxhash import xxh3_64_intdigest

from linucb.io.atomic import replacing

CAPACITY = 2**20
Place = tuple[int, int, int]  # a file's time, and the line's offset and length
# The id's hash, the number of the entry before it in its bucket, and a place.
_ENTRY = struct.Struct("QQqII")


def _size(capacity: int) -> int:
    """A count of all entries so far, the number of each bucket's newest entry, and the ring."""
    return 8 + capacity * (8 + _ENTRY.size)


def create(path: Path, capacity: int = CAPACITY) -> None:
    """Written out in full: on a full disk, touching a hole in a mapped file kills the process."""
    if not path.exists() or path.stat().st_size != _size(capacity):
        with replacing(path) as file:
            file.write(bytes(_size(capacity)))


class RecentIds:
    """Enter it to hold off the other workers. The system frees the lock if its holder dies."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        view = memoryview(mmap.mmap(self._descriptor, 0))
        self._capacity = capacity = (len(view) - 8) // (8 + _ENTRY.size)
        self._count, self._heads = view[:8].cast("Q"), view[8 : 8 + 8 * capacity].cast("Q")
        self._ring = view[8 + 8 * capacity :]

    def __enter__(self) -> Self:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        return self

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def claim(self, event_id: str, place: Place, read: Callable[[str, Place], bytes | None]) -> bytes | None:
        """The first line that `read` finds at this id's places, newest first. With none, `place` is noted."""
        digest, capacity = xxh3_64_intdigest(event_id.encode()), self._capacity
        number = head = self._heads[bucket := digest % capacity]
        newer = own = self._count[0] + 1
        oldest = max(1, newer - capacity)
        while oldest <= number < newer:  # which also ends a walk through a table that a power cut has mixed
            found, before, name, offset, length = _ENTRY.unpack_from(
                self._ring, number % capacity * _ENTRY.size
            )
            if found == digest and (line := read(event_id, (name, offset, length))):
                return line
            number, newer = before, number
        self._count[0] = own
        _ENTRY.pack_into(self._ring, own % capacity * _ENTRY.size, digest, head, *place)
        self._heads[bucket] = own
        return None
