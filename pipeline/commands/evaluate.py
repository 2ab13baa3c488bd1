"""`linucb evaluate`: estimate from a log whether a model's policy beats the logged one."""

from typing import Any

from linucb.errors import LinUCBError
from pipeline.display.summary import judging_counts, show_summary
from pipeline.display.terminal import print_table, print_verdict, say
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
    if not (result := evaluate(options)):
        return
    tally, evaluation = result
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
    if options.json:
        show_summary(summary, tally, as_json=True)
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    estimates = {label: summary[name] for name, label in _ESTIMATES.items()}
    if baseline := summary.get("baseline"):
        estimates = {
            "logged policy": summary["logged"],
            "model": summary["snips"],
            "baseline": baseline["snips"],
            "model - baseline": summary["difference"],
        }
    rows = ((label, found["value"], found["low"], found["high"]) for label, found in estimates.items())
    print_table(rows, header=("", "estimate", "95% from", "to"))
    print()
    extras = [name for name in ("duplicate", "out_of_range", "rejected", "clipped") if summary[name]]
    print_table(
        (name.replace("_", " "), summary[name]) for name in ("events", *extras, "effective_sample_size")
    )
    print()
    if len(summary["slots"]) > 1:
        slots = ((slot, *found.values()) for slot, found in enumerate(summary["slots"]))
        print_table(slots, header=("slot", "events", "effective sample size", "mean weight"))
        print()
    print_verdict(summary["verdict"], summary["reason"])
