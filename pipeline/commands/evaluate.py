"""`linucb evaluate`: estimate from a log whether a model's policy beats the logged one."""

from collections.abc import Iterator, Mapping
from typing import Any

from linucb.errors import LinUCBError
from pipeline.display.parts import Part, Table, Verdict, metric_parts, print_result
from pipeline.display.summary import judging_counts, with_notices
from pipeline.display.terminal import say
from pipeline.jobs.evaluate import evaluate
from pipeline.options.judging import EvaluateOptions

_ESTIMATES = {
    "logged": "logged policy",
    "ips": "IPS",
    "snips": "SNIPS",
    "dr": "doubly robust",
    "difference": "SNIPS - logged",
    "mean_weight": "mean weight",
}


def run(options: EvaluateOptions) -> None:
    if found := result(options):
        print_result(found, parts(found), options.json)


def result(options: EvaluateOptions) -> dict[str, Any] | None:
    """None where the job is only built, or runs later."""
    if not (evaluated := evaluate(options)):
        return None
    tally, evaluation = evaluated
    counts = tally.counts
    if evaluation is None:
        raise LinUCBError(
            f"there is no event to evaluate: of {counts['read']:,} read, {counts['out_of_range']:,} are "
            f"outside --since and --until, {counts['rejected']:,} were rejected and {counts['evaluated']:,} "
            "weigh 0"
        )
    if counts["unseen_categories"]:
        say(f"{counts['unseen_categories']:,} values are categories new to the model, and encode as zeros")
    summary = evaluation | judging_counts(tally, "unseen_categories", joining=options.is_joining)
    return with_notices(summary, tally)


def parts(summary: Mapping[str, Any]) -> Iterator[Part]:
    estimates = {label: summary[name] for name, label in _ESTIMATES.items()}
    if baseline := summary.get("baseline"):
        estimates = {
            "logged policy": summary["logged"],
            "model": summary["snips"],
            "baseline": baseline["snips"],
            "model - baseline": summary["difference"],
        }
    rows = [(label, found["value"], found["low"], found["high"]) for label, found in estimates.items()]
    yield Table(rows, ("", "estimate", "95% from", "to"))
    extras = [name for name in ("duplicate", "out_of_range", "rejected", "clipped") if summary[name]]
    yield Table(
        [(name.replace("_", " "), summary[name]) for name in ("events", *extras, "effective_sample_size")]
    )
    if len(summary["slots"]) > 1:
        slots = [(slot, *found.values()) for slot, found in enumerate(summary["slots"])]
        yield Table(slots, ("slot", "events", "effective sample size", "mean weight"))
    yield from metric_parts(summary, ("logged", "logged", "value"), ("SNIPS", "snips", "value"))
    for basis in summary["basis"]:
        yield Verdict("note", basis)
    yield Verdict(summary["verdict"], summary["reason"])
