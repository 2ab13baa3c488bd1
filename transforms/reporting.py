"""The two side outputs of every stage: its dead letters, and its counts. Also a stream's alarms."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from linucb.data.tally import Rejected, Tally
from transforms.per_process import OnePerProcess

REJECTED, TALLY = "rejected", "tally"
METRICS_NAMESPACE = "linucb"
_ALARM_SAMPLE, _ALARM_SHARE, _ALARM_LOG_SECONDS = 100, 0.9, 60

# Told of each tally that a worker in this process makes. Runners report metrics only at the end.
listeners: list[Callable[[Tally], None]] = []
_counter = cache(partial(Metrics.counter, METRICS_NAMESPACE))


def reporting(transform: Any, main: Any = Any, **more: Any) -> Any:
    """The ParDo with the outputs `main`, `rejected`, `tally` and `more`, given by their element types."""
    tags = {REJECTED: Rejected, TALLY: Tally, **more}
    return transform.with_output_types(main, **tags).with_outputs(*tags, main="main")


def report(counts: Mapping[str, int], rejected: Iterable[Rejected] = ()) -> Iterator[Any]:
    """A DoFn's side outputs for these counts and records. The counts also become Beam metrics."""
    tally = Tally.of(counts, records := list(rejected))
    yield from (beam.pvalue.TaggedOutput(REJECTED, record) for record in records)
    for name, count in tally.counts.items():
        _counter(name).inc(count)
    for listener in listeners:
        listener(tally)
    if tally.counts:
        yield beam.pvalue.TaggedOutput(TALLY, tally)


class Alarm(OnePerProcess):
    """Says when a stream sets nearly all of some input aside, as it would otherwise go on in silence."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._name = f"alarm:{name}"
        self._seen = self._lost = 0
        self._logged_at = -math.inf

    def watch(self, seen: int, rejected: Sequence[Rejected]) -> None:
        """Counts `alarm:NAME` and logs an error, if nine in ten of the last hundred or more were rejected."""
        self._seen += seen
        self._lost += len(rejected)
        if self._seen < _ALARM_SAMPLE:
            return
        if rejected and self._lost >= _ALARM_SHARE * self._seen:
            Metrics.counter(METRICS_NAMESPACE, self._name).inc()
            if time.monotonic() - self._logged_at >= _ALARM_LOG_SECONDS:
                self._logged_at = time.monotonic()
                share = f"{self._lost} of the last {self._seen}"
                case = f"{rejected[-1].source}: {rejected[-1].message}"
                logging.error("linucb: %s: %s were set aside, such as %s", self._name, share, case)
        self._seen = self._lost = 0
