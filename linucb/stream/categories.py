"""The categories that a stream on folders takes in when it starts again."""

import os
from collections.abc import Iterator
from contextlib import suppress

from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.features.statistics import Statistics, completed
from linucb.io import files
from linucb.io.listing import walk, why_not_input
from linucb.io.reader import Reader
from linucb.stream.checkpoint import Stamp

# Of what it has read already, it looks again at this much of the newest.
_FILES, _BYTES = 200, 2**26


def with_new_categories(reader: Reader, folder: str, read: dict[str, Stamp]) -> Settings:
    """The reader's settings, with the categories in the folder's unread files and in the last ones `read`."""
    found = None
    for path in _worth_a_look(folder, read, reader) if reader.settings.layout.categorical else ():
        parts = []
        with suppress(LinUCBError):  # the file is set aside once the stream runs
            parts = [reader.statistics(split) for split in files.plan(path, reader.reading)]
        found = Statistics.merged([found, *parts])
    return completed(reader.settings, found, False)


def _worth_a_look(folder: str, read: dict[str, Stamp], reader: Reader) -> Iterator[str]:
    stamps = {}
    for path in walk(folder, strict=False):
        with suppress(OSError):
            if not why_not_input(path, reader.reading.format):
                stamps[path] = (status := os.stat(path)).st_size, status.st_mtime_ns
    looked = 0
    for rank, path in enumerate(sorted(stamps, key=lambda path: -stamps[path][1])):
        if stamps[path] != read.get(path) or (rank < _FILES and looked < _BYTES):
            looked += stamps[path][0]
            yield path
