"""A folder stream's decisions and rejected records, written so that a kill neither loses nor repeats one."""

import os
import uuid
from functools import partial
from pathlib import Path

from linucb.data.tally import Rejected
from linucb.io.atomic import sync, writing
from linucb.io.parsing.decisions import DecisionBlock
from linucb.stream.checkpoint import Checkpoint


class Outbox:
    """Write before the commit and publish after it. What was written but not committed is undone."""

    def __init__(self, checkpoint: Checkpoint, decisions_folder: str | None, rejected_path: str) -> None:
        self._checkpoint = checkpoint
        self._folder = None if decisions_folder is None else Path(decisions_folder)
        self._rejected = Path(rejected_path)
        self._stream: str = checkpoint.fact("stream") or uuid.uuid4().hex[:8]
        checkpoint.set_fact("stream", self._stream)
        self.publish()
        with writing(self._rejected):
            self._rejected.parent.mkdir(0o700, parents=True, exist_ok=True)
            inode, length = checkpoint.fact("rejected", (None, 0))
            if self._rejected.exists() and (status := self._rejected.stat()).st_ino == inode:
                os.truncate(self._rejected, min(length, status.st_size))
            self._append(b"")
        if self._folder:
            with writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                for draft in self._folder.glob(f".decisions-{self._stream}-*.tmp"):
                    draft.unlink()

    def write(self, decisions: list[DecisionBlock], rejected: list[Rejected]) -> None:
        if rejected:
            with writing(self._rejected):
                self._append(b"".join(record.to_line() for record in rejected))
        if decisions and self._folder:
            number = self._checkpoint.fact("decision files", 0) + 1
            target = self._folder / f"decisions-{self._stream}-{number:012d}.jsonl"
            with writing(target):
                _draft(target).write_bytes(b"".join(block.to_lines() for block in decisions))
                sync(_draft(target))
                sync(self._folder)
            self._checkpoint.set_fact("decision files", number)
            self._checkpoint.set_fact("unpublished", str(target))

    def publish(self) -> None:
        target = self._checkpoint.fact("unpublished")
        if target and _draft(Path(target)).exists():
            with writing(target):
                _draft(Path(target)).replace(target)

    def _append(self, lines: bytes) -> None:
        with open(self._rejected, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
            self._checkpoint.set_fact("rejected", (os.fstat(file.fileno()).st_ino, file.tell()))


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name}.tmp")
