"""The readers' plain functions, put together as the jobs do, without a pipeline."""

from collections import Counter
from functools import partial
from typing import NamedTuple

from linucb.data.times import NO_TIME
from linucb.features.statistics import Statistics, completed
from linucb.io import files
from linucb.io.kinds import EventKind
from linucb.io.options import Reading, Training
from linucb.io.parsing.schema import infer_settings
from linucb.io.reader import Log, Reader

TRAINING = {"features", "categorical", "hashed", "intercept", "standardize", "shared_features", "missing"}


class Read(NamedTuple):
    events: list  # (arm, reward, context)
    weights: list
    times: list  # seconds, or None
    rejected: list
    settings: object
    warnings: list

    @property
    def faults(self):
        """(reason, line or record number)"""
        return [(r.reason, int(r.source.replace(" ", ":").rpartition(":")[2])) for r in self.rejected]


def splits(paths, reading, split_bytes=files.SPLIT_BYTES):
    return [split for path in paths for split in files.plan(str(path), reading, split_bytes)]


def tables(paths, reading=None, split_bytes=files.SPLIT_BYTES):
    reading = reading or Reading()
    return [table for split in splits(paths, reading, split_bytes) for table in files.read(split, reading)]


def read_events(paths, *, settings=None, kind=None, split_bytes=files.SPLIT_BYTES, **options):
    """With `settings`, as for a model that has them. Checks that every record is accounted for.

    A context has only what was read, and no constant unless `intercept` asks for one.
    """
    asked = {name: options.pop(name) for name in TRAINING & options.keys()}
    training = Training(**asked, no_intercept="features" in asked and not asked.get("intercept"))
    reading, kind, warnings = Reading(**options), kind or EventKind(), []
    if settings is None:
        log = Log(paths, kind, reading)
        log.refuse_if_empty("events")
        settings = infer_settings(training, reading, log.sample)
        warnings, found = log.check(settings), splits(log.listing.paths, reading, split_bytes)
        measure = partial(Reader(kind, settings, reading).statistics, of_numbers=training.standardize)
        measured = Statistics.merged(map(measure, found))
        settings = completed(settings, measured, training.standardize)
    else:
        found = splits([paths], reading, split_bytes)
    read, counts = Read([], [], [], [], settings, warnings), Counter()
    for split in found:
        for block, rejected, counted in Reader(kind, settings, reading).read(split):
            counts.update(counted)
            read.rejected.extend(rejected)
            if block is not None:
                read.events.extend(
                    zip(block.arms, block.rewards.tolist(), block.contexts.tolist(), strict=True)
                )
                read.weights.extend(block.weights.tolist())
                read.times.extend(None if time == NO_TIME else time / 1e6 for time in block.times.tolist())
    assert counts["read"] == len(read.events) + counts["out_of_range"] + len(read.rejected)
    for record in read.rejected:
        assert record.to_line().count(b"\n") == 1
    return read


def saved(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path
