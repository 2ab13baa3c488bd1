"""`linucb train`."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.display.parts import Part, Table, print_result
from pipeline.display.summary import NOTICES, training_summary, with_notices
from pipeline.jobs.train import train
from pipeline.options.learning import TrainOptions

_ALWAYS_SHOWN = ("read", "learned", "rejected", "arms", "features")


def run(options: TrainOptions) -> None:
    if found := result(options):
        print_result(found, parts(found), options.json)


def result(options: TrainOptions) -> dict[str, Any] | None:
    """None where the job is only built, or runs later."""
    tally = train(options)
    return with_notices(training_summary(options, tally), tally) if tally else None


def parts(found: Mapping[str, Any]) -> Iterator[Part]:
    shown = (name for name in found if name in _ALWAYS_SHOWN or (found[name] and name not in NOTICES))
    yield Table([(name.replace("_", " "), found[name]) for name in shown])
