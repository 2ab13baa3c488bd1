"""The folder stream's source and sink on Beam's streaming DirectRunner.

The runner asks its source for one event at a time, on its only thread, so the loop can be a generator.
Beam's watermark counts micro-batches here, and a timer at the end of the graph tells when one has passed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.testing.test_stream import ElementEvent, ProcessingTimeEvent, WatermarkEvent
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import TimerSpec, on_timer
from apache_beam.transforms.window import TimestampedValue

from linucb.data.events import Events
from linucb.io.reader import EVENTS, REQUESTS, REWARDS
from linucb.join.open_joins import Bag
from linucb.join.rules import Rewards
from linucb.model.guard import Guard
from linucb.model.model import Model
from linucb.stream.loop import Loop
from transforms._compat import LeanDoFn, lean_flat_map, live_test_stream
from transforms.base import PCollection, keyed
from transforms.live_join import UNMATCHED, Tick
from transforms.per_process import OnePerProcess
from transforms.reporting import METRICS_NAMESPACE, Alarm, report, reporting


class LoopHandle(OnePerProcess):
    """The DoFns' way to the loop, and the join's store. It never leaves the loop's process."""

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.loop = loop
        self.passed = False  # whether the last micro-batch has come out of the pipeline
        self.alarm = Alarm(UNMATCHED)
        self._failure: Exception | None = None

    def initial(self) -> Model:
        return self.loop.publisher.initial

    @property
    def watermark(self) -> int:
        return self.loop.watermark

    @contextmanager
    def bags(self) -> Iterator[Mapping[str, Bag]]:
        """The runner retries a bundle that fails, which would repeat its changes. So a failure lasts."""
        if self._failure:
            raise self._failure
        try:
            yield self.loop.checkpoint.bags
        except Exception as error:
            self._failure = error
            raise

    @contextmanager
    def guard(self) -> Iterator[Guard]:
        with self.bags():
            yield self.loop.publisher.guard

    def script(self) -> Iterator[Any]:
        try:
            for number, batch in enumerate(self.loop):
                self.passed = False
                yield ElementEvent([TimestampedValue(batch, number)])
                yield WatermarkEvent(number + 1)
                while not self.passed:  # give the thread back, for the runner to do the work
                    yield ProcessingTimeEvent(0)
        except Exception as error:  # a retry would take the dead generator for the end of the stream
            self._failure = error

    def run(self, pipeline: Any) -> None:
        """`pipeline.run()` would copy the graph through a proto, which a generator cannot be."""
        BundleBasedDirectRunner().run_pipeline(pipeline, pipeline.options).wait_until_finish()
        if self._failure:
            raise self._failure


def watch_folders(pipeline: Any, handle: LoopHandle) -> Any:
    """The new blocks, by role. Also the `expired` arms, `rejected`, `tally` and a `main` to commit."""
    batches = pipeline | "Micro-batches" >> live_test_stream(handle.script())
    tags = dict.fromkeys((EVENTS, REWARDS, REQUESTS, "expired"), Any)
    return batches | "By role" >> reporting(lean_flat_map(_by_role), **tags)


def _by_role(batch: Any) -> Iterator[Any]:
    yield None  # marks the micro-batch, whatever else comes of it
    yield from (beam.pvalue.TaggedOutput("expired", snapshot) for snapshot in batch.expired)
    if batch.tick is not None:
        yield beam.pvalue.TaggedOutput(REWARDS, Tick(batch.tick))
    for role, kind in ((EVENTS, Events), (REWARDS, Rewards), (REQUESTS, None)):
        blocks = [part.block for own, part in batch.parts if own == role and part.block is not None]
        for block in [kind.concat(blocks)] if kind and blocks else blocks:
            yield beam.pvalue.TaggedOutput(role, block)
    for _, part in batch.parts:
        yield from report(part.counts, part.rejected)


def commit(results: list[PCollection], handle: LoopHandle) -> None:
    """Hand snapshots, decisions, rejected records and tallies to the loop, and say when all have come."""
    marks = results | "Results" >> beam.Flatten() | "Collect" >> lean_flat_map(_collect, handle)
    keyed(marks, int, Any) | "Await" >> beam.ParDo(_Await(handle))


def _collect(result: Any, handle: Any) -> Iterator[Any]:
    if result is None:
        yield 0, None
    else:
        handle.loop.results.append(result)


class _Await(LeanDoFn):
    PASSED = TimerSpec("batch_passed", TimeDomain.WATERMARK)

    def __init__(self, handle: LoopHandle) -> None:
        self._handle = handle

    def process(
        self, _: Any, timestamp: Any = beam.DoFn.TimestampParam, passed: Any = beam.DoFn.TimerParam(PASSED)
    ) -> None:
        passed.set(timestamp + 0.5)

    @on_timer(PASSED)
    def when_passed(self) -> None:
        self._handle.passed, status = True, self._handle.loop.status()
        for name in ("backlog", "open_joins", "arms"):
            Metrics.gauge(METRICS_NAMESPACE, name).set(getattr(status, name))
        Metrics.gauge(METRICS_NAMESPACE, "model_age_seconds").set(int(min(status.model_age, 2**31)))
