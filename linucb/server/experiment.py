"""The lift of a server's control group, summed as its log grows, so that it outlives the log's files.

Progress is a place in each file and not a time, since callers may give their records any timestamps.
"""

import os
import struct
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import orjson

from linucb.data.times import SECOND
from linucb.errors import LinUCBError, UsageError
from linucb.evaluation.groups import GroupSums
from linucb.io.atomic import replacing
from linucb.io.experiment_log import GroupKind, read_groups
from linucb.io.in_memory import Loader
from linucb.io.options import Reading
from linucb.join.rules import JoinRules
from linucb.server.files import DECISIONS, REWARDS, ROLL_SECONDS, log_files, start_of

_ROUND_BYTES = 2**24  # of decisions; it bounds the memory, and how long the learner waits


class _File(NamedTuple):
    path: Path
    size: int
    written_at: float

    @classmethod
    def of(cls, path: Path) -> "_File":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime)


class Experiment:
    """Each decision is counted once, when no more of its rewards can come."""

    def __init__(
        self,
        folder: Path,
        path: Path,
        design: str,
        rules: JoinRules,
        grace: float,
        reward_weights: Mapping[str, float] | None = None,
    ) -> None:
        """`path` keeps the sums. Those of another `design` are dropped, with the decisions made so far."""
        self._folder, self._path, self._design, self._rules = folder, path, design, rules
        self._reading = Reading(reward_weights=reward_weights)
        self._patience = rules.wait / SECOND + grace
        self.sums = GroupSums()
        self._first = ""  # files with earlier names are done with
        self._read: dict[str, int] = {}  # how many bytes of the others are
        self._sizes: deque[tuple[float, dict[str, int]]] = deque()  # of the files, and when they were seen
        self.needs_since = 0.0  # files that were last written before this time may be deleted
        with suppress(FileNotFoundError, LinUCBError, ValueError, struct.error):  # then all is read again
            header, _, sums = path.read_bytes().partition(b"\n")
            stored_design, first, read = orjson.loads(header)
            if stored_design == design:
                self.sums, self._first, self._read = GroupSums.from_bytes(sums), first, read
            else:
                self._first = first
                self._read = {file.path.name: file.size for file in self._files()}
        self._save()

    def _files(self) -> list[_File]:
        return [_File.of(path) for path in log_files(self._folder / DECISIONS) if path.name >= self._first]

    def advance(self, now: float | None = None) -> bool:
        """Add some of the decisions that are due, and say whether more are."""
        now = time.time() if now is None else now
        due, files = now - self._patience, self._files()
        self._sizes.append((now, {f.path.name: f.size for f in files if f.written_at > due}))
        while len(self._sizes) > 1 and self._sizes[1][0] <= due:
            self._sizes.popleft()
        sizes = self._sizes[0][1] if self._sizes[0][0] <= due else {}
        read = {file.path.name: self._read.get(file.path.name, 0) for file in files}
        parts: dict[_File, bytes] = {}
        for file in files:
            still, start = file.written_at <= due, read[file.path.name]
            end = file.size if still else sizes.get(file.path.name, 0)
            if end > start and sum(map(len, parts.values())) < _ROUND_BYTES:
                with file.path.open("rb") as opened:
                    data = os.pread(opened.fileno(), end - start, start)
                parts[file] = _whole_lines(data)
                read[file.path.name] += len(data if still else parts[file])  # a kill leaves half a line
        self.sums += self._summed({file: data for file, data in parts.items() if b'"control_share"' in data})
        unread = [file.path for file in files if read[file.path.name] < file.size]
        self.needs_since = min([now, *map(start_of, unread)]) - self._patience
        for file in files:
            if read[file.path.name] < file.size or start_of(file.path) > due - ROLL_SECONDS:
                break
            self._first = file.path.name
        self._read = {name: size for name, size in read.items() if name >= self._first}
        if parts:
            self._save()
        return sum(map(len, parts.values())) >= _ROUND_BYTES

    def _summed(self, parts: dict[_File, bytes]) -> GroupSums:
        if not parts:
            return GroupSums()
        since = min(start_of(file.path) for file in parts) - self._patience
        until = max(file.written_at for file in parts) + self._patience
        begun = (p for p in log_files(self._folder / REWARDS) if since - ROLL_SECONDS <= start_of(p) <= until)
        with TemporaryDirectory(prefix="linucb-lift-") as scratch:  # copies, which hold still
            decisions, rewards = (Path(scratch, f"{name}.jsonl") for name in (DECISIONS, REWARDS))
            decisions.write_bytes(b"".join(parts.values()))
            with rewards.open("wb") as copy:
                copy.writelines(_whole_lines(p.read_bytes()) for p in begun if p.stat().st_mtime >= since)
            kind = GroupKind(joining=True)
            try:
                return read_groups(str(decisions), self._reading, Loader(), kind, str(rewards), self._rules)
            except UsageError:  # none of them has a group
                return GroupSums()

    def _save(self) -> None:
        """Where this fails, the stored sums and places are merely older."""
        header = orjson.dumps([self._design, self._first, self._read])
        with suppress(LinUCBError), replacing(self._path) as file:
            file.write(header + b"\n" + self.sums.to_bytes())


def _whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]
