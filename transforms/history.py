"""Skipping the part of a topic that a model has already learned."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from linucb.data.times import NO_TIME
from transforms.base import PCollection, Stage
from transforms.coders import Block
from transforms.reporting import METRICS_NAMESPACE


class SkipHistory(Stage):
    """Drop the rows of `Events` or `Rewards` whose own time is `end` or earlier. A row with no time stays."""

    def __init__(self, end: int) -> None:
        super().__init__()
        self._end = end

    def expand(self, blocks: PCollection) -> PCollection:
        return blocks | "Skip" >> beam.FlatMap(_after, self._end).with_output_types(Block)


def _after(block: Any, end: int) -> Iterator[Any]:
    new = (block.times > end) | (block.times == NO_TIME)
    Metrics.counter(METRICS_NAMESPACE, "skipped_history").inc(int((~new).sum()))
    if new.any():
        yield block if new.all() else block.take(new)
