"""The two side outputs of every stage: its dead letters, and its counts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from linucb.data.rejected import Rejected
from linucb.data.tally import Tally

REJECTED, TALLY = "rejected", "tally"
METRICS_NAMESPACE = "linucb"

# Told of each tally that a worker in this process makes. Runners report metrics only at the end.
listeners: list[Callable[[Tally], None]] = []


def reporting(transform: Any, main: Any = Any, **more: Any) -> Any:
    """The ParDo with the outputs `main`, `rejected`, `tally` and `more`, given by their element types."""
    tags = {REJECTED: Rejected, TALLY: Tally, **more}
    return transform.with_output_types(main, **tags).with_outputs(*tags, main="main")


def report(counts: Mapping[str, int], rejected: Iterable[Rejected] = ()) -> Iterator[Any]:
    """A DoFn's side outputs for these counts and records. The counts also become Beam metrics."""
    tally = Tally.of(counts, records := list(rejected))
    yield from (beam.pvalue.TaggedOutput(REJECTED, record) for record in records)
    for name, count in tally.counts.items():
        Metrics.counter(METRICS_NAMESPACE, name).inc(count)
    for listener in listeners:
        listener(tally)
    if tally.counts:
        yield beam.pvalue.TaggedOutput(TALLY, tally)
