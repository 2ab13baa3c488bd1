"""`linucb lift`: whether an experiment's treatment earns more than its control group."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from linucb.data.tally import Tally
from linucb.errors import LinUCBError
from linucb.evaluation.lift import Lift, lift
from linucb.features.settings import Settings
from linucb.io.experiment_log import GroupKind, read_groups
from linucb.io.in_memory import Loader
from pipeline.display.parts import Part, Table, Verdict, metric_parts, print_result
from pipeline.display.summary import judging_counts, with_notices
from pipeline.display.terminal import say, warn
from pipeline.experiment import conclude_reading
from pipeline.options.judging import LiftOptions

_GROUPS = ("control", "treatment")


def run(options: LiftOptions) -> None:
    found = result(options)
    print_result(found, parts(found), options.json)


def result(options: LiftOptions) -> dict[str, Any]:
    found, tally = measured(options)
    summary = found.to_json() | judging_counts(tally, "ungrouped", joining=options.is_joining)
    return with_notices(summary, replace(tally, warnings=found.warnings))


def parts(found: Mapping[str, Any]) -> Iterator[Part]:
    columns = [
        "decisions",
        *(["visitors"] if found["control"]["visitors"] is not None else []),
        "mean_reward",
    ]
    yield Table(
        [(group, *(found[group][column] for column in columns)) for group in _GROUPS],
        ("group", *(column.replace("_", " ") for column in columns)),
    )
    if found["difference"]["value"] is not None:
        percent = [None if part is None else 100 * part for part in found["lift"].values()]
        rows = [("difference", *found["difference"].values()), ("lift, in percent", *percent)]
        yield Table([row for row in rows if row[1] is not None], ("", "estimate", "95% from", "to"))
    yield from metric_parts(found, *((group, group, "mean_reward") for group in _GROUPS))
    yield Verdict(found["verdict"], found["reason"])


def measured(options: LiftOptions, remembered: Settings | None = None) -> tuple[Lift, Tally]:
    """The lift with every warning, which have been told. A model may have `remembered` the columns."""
    loader = Loader()
    kind = GroupKind(bool(options.rewards), options.dedup, share=options.control, visitor=options.control_by)
    sums = read_groups(options.log, options.reading, loader, kind, options.rewards, options.join, remembered)
    tally, ungrouped = loader.tally, loader.tally.counts["ungrouped"]
    conclude_reading(options, loader, "decisions", anything_left=sums.decisions + ungrouped > 0)
    if not sums.decisions:
        raise LinUCBError(
            f"none of {ungrouped:,} decisions has a `group`, and a control share between 0 and 1"
        )
    if ungrouped:
        say(f"left out {ungrouped:,} decisions that were made with no control group")
    found = lift(sums)
    warn(found.warnings)
    return replace(found, warnings=[*found.warnings, *tally.warnings]), tally
