"""Writing a batch's decisions and rejected records. Each file appears whole or not at all."""

import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import polars as pl
from apache_beam.transforms.window import GlobalWindows

from linucb.data.times import now
from linucb.errors import UsageError
from linucb.io import output, storage
from linucb.io.parsing.decisions import EMPTY_SCHEMA
from transforms.base import PCollection, Stage, once, side_list

_REJECTED_PART_BYTES = 2**22


class _Part(NamedTuple):
    """A staged piece of an output file."""

    shard: int
    order: tuple[int, ...]
    path: str
    schema: output.Schema


def _stage(folder: str, target: str, data: bytes) -> str:
    path = storage.join(folder, f"{uuid.uuid4().hex}.part")
    with storage.creating(path, target) as file:
        file.write(data)
    return path


def _draft(
    folder: str, target: str, like: str, parts: list[str], schema: output.Schema, private: bool = False
) -> str:
    """The staged `parts` as one file, in the format of the name `like`."""
    path = storage.join(folder, f"{uuid.uuid4().hex}.draft")
    with storage.creating(path, target, private=private) as file:
        output.write(like, file, parts, schema)
    return path


class WriteDecisions(Stage):
    """Write a batch's `DecisionBlock`s, in the requests' order and the format of the path's extension.

    With `shards` there are that many files. They appear when the collection `after` is complete.
    Workers stage their parts in the hidden folder `staging`. Gives the paths written.
    """

    def __init__(self, path: str, *, shards: int | None = None, after: PCollection | None = None) -> None:
        super().__init__()
        if shards is not None and not 1 <= shards <= 10_000:
            raise UsageError(f"shards must be from 1 to 10,000, not {shards}")
        self._path, self._after = storage.absolute(path), after
        output.check_format(self._path)
        self._targets = output.shard_names(self._path, shards)
        self.staging = storage.draft_beside(self._path)

    def expand(self, decisions: PCollection) -> PCollection:
        parts = decisions | "Stage" >> beam.FlatMap(_stage_decisions, self.staging, self._targets)
        drafts = (
            decisions.pipeline
            | "Shards" >> beam.Create(list(enumerate(self._targets)))
            | "Assemble" >> beam.Map(_assemble, self.staging, side_list(parts), side_list(self._after))
        )
        return once(decisions) | "Publish" >> beam.FlatMap(_publish, self.staging, side_list(drafts))


def _stage_decisions(block: Any, folder: str, targets: Any) -> Iterator[Any]:
    order = block.requests.rank, int(block.requests.table.positions[0])
    as_lines = output.check_format(targets[0]) == "jsonl"
    whole = block.to_lines() if as_lines else block.to_frame()
    if len(targets) > 1 and as_lines:
        whole = whole.splitlines(keepends=True)
    cuts = np.linspace(0, len(block), len(targets) + 1).astype(int).tolist()
    for turn in range(len(targets)):
        if cuts[turn] < cuts[turn + 1]:
            rows = whole[cuts[turn] : cuts[turn + 1]] if len(targets) > 1 else whole
            if isinstance(rows, pl.DataFrame):
                data, schema = output.frame_bytes(rows), dict(rows.schema)
            else:
                data, schema = b"".join(rows) if isinstance(rows, list) else rows, {}
            yield _Part((turn + order[0]) % len(targets), order, _stage(folder, targets[0], data), schema)


def _assemble(shard: Any, folder: str, parts: Any, after: Any) -> Any:
    number, target = shard
    ordered = sorted({part.path: part for part in parts}.values(), key=lambda part: part.order)
    schema = output.common_schema([EMPTY_SCHEMA, *(part.schema for part in ordered)])
    own = [part.path for part in ordered if part.shard == number]
    return _draft(folder, target, target, own, schema), target


def _publish(_: Any, folder: str, drafts: Any) -> Iterator[Any]:
    for draft, target in drafts:
        # A retry finds the drafts that its first attempt has moved gone.
        if storage.exists(draft) or not storage.exists(target):
            storage.move_into_place(draft, target)
        yield target
    storage.remove(folder)


class WriteRejected(Stage):
    """Write a batch's `Rejected` records as JSON Lines. Gives the path, if it was written.

    With nothing rejected no file is made, unless `always`; one from an earlier run is emptied.
    """

    def __init__(self, path: str, *, always: bool = False) -> None:
        super().__init__()
        self._path, self._always = storage.absolute(path), always
        self.staging = storage.draft_beside(self._path)

    def expand(self, rejected: PCollection) -> PCollection:
        parts = rejected | "Stage" >> beam.ParDo(_StageRejected(self.staging, self._path))
        return once(rejected) | "Publish" >> beam.FlatMap(
            _publish_rejected, self.staging, self._path, self._always, side_list(parts)
        )


class _StageRejected(beam.DoFn):
    def __init__(self, folder: str, target: str) -> None:
        self._folder, self._target = folder, target

    def start_bundle(self) -> None:
        self._lines = bytearray()

    def process(self, record: Any) -> Iterator[Any]:
        self._lines += record.to_line()
        if len(self._lines) >= _REJECTED_PART_BYTES:
            yield self._flush()

    def finish_bundle(self) -> Iterator[Any]:
        if self._lines:
            yield GlobalWindows.windowed_value(self._flush())

    def _flush(self) -> tuple[int, str]:
        data, self._lines = bytes(self._lines), bytearray()
        return now(), _stage(self._folder, self._target, data)


def _publish_rejected(_: Any, folder: str, target: str, always: bool, parts: Any) -> Iterator[Any]:
    # FnApiRunner repeats a side input that comes from a stage with timers.
    staged = [path for _, path in sorted(set(parts))]
    retried = bool(staged) and not storage.exists(staged[0]) and storage.exists(target)
    if not retried and (staged or always or storage.exists(target)):
        like = "lines.jsonl.gz" if target.endswith(".gz") else "lines.jsonl"
        storage.move_into_place(_draft(folder, target, like, staged, {}, private=True), target, private=True)
        storage.remove(folder)
    if staged:
        yield target
