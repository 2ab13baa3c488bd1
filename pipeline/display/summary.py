"""What the user is told of a run's counts."""

from collections.abc import Sequence
from typing import Any

from linucb.data.tally import Tally
from pipeline.display.terminal import print_json, print_table, say, warn
from pipeline.options.learning import TrainOptions

COUNTS = ("read", "learned", "duplicate", "out_of_range", "rejected", "stepped", "summed", "rebuilds")
REQUEST_COUNTS = (
    "requests_read",
    "decisions",
    "requests_out_of_range",
    "requests_rejected",
    "unseen_categories",
)
_OF_REWARDS = ("read", "joined", "duplicate", "late", "unmatched", "out_of_range", "rejected", "other_arm")
REWARD_COUNTS = (*(f"rewards_{name}" for name in _OF_REWARDS), "defaulted", "amended")
_IMPRESSION_COUNTS = ("impressions", "impressions_joined", "not_shown", "shown_later")
OTHER_ARM = (
    "some rewards name another arm than their decision's, and are set aside. "
    "If several arms are shown at once, use --slots, since --top-k learns only the first"
)
NOTICES = ("reasons", "skipped", "warnings")
_SKIPPED_SHOWN = 10


def tell_notices(tally: Tally, kept: str) -> None:
    counts = tally.counts
    for skipped in tally.skipped[:_SKIPPED_SHOWN]:
        say(f"skipped {skipped['file']}: {skipped['reason']}")
    if len(tally.skipped) > _SKIPPED_SHOWN:
        say(f"skipped {len(tally.skipped) - _SKIPPED_SHOWN:,} more files")
    if tally.rejected:
        say(f"warning: {tally.rejected:,} rejected. {tally.commonest_fault()}; {kept}")
    if counts["not_activated"] or counts["not_events"]:
        say(
            f"left out {counts['not_activated']:,} events that were never activated and "
            f"{counts['not_events']:,} lines that are no events; {kept}"
        )
    if counts["rewards_late"] > counts["rewards_joined"]:
        say("warning: most rewards came after the wait had ended; check --reward-wait and --time-unit")
    tally.warnings += [OTHER_ARM] if counts["rewards_other_arm"] else []
    warn(tally.warnings)


def _join_counts(tally: Tally) -> dict[str, int]:
    counts = {name: tally.counts[name] for name in (*REWARD_COUNTS, *_IMPRESSION_COUNTS)}
    counts["rewards_read"] -= counts["impressions"]  # they are read with the rewards, and are none
    return counts


def judging_counts(tally: Tally, *more: str, joining: bool) -> dict[str, Any]:
    names = "read", "duplicate", "out_of_range", "rejected", *more
    return {name: tally.counts[name] for name in names} | (_join_counts(tally) if joining else {})


def learning_counts(tally: Tally, *, joining: bool, answering: bool) -> dict[str, Any]:
    counts = {name: tally.counts[name] for name in COUNTS} | (_join_counts(tally) if joining else {})
    return counts | {name: tally.counts[name] for name in REQUEST_COUNTS if answering}


def training_summary(options: TrainOptions, tally: Tally) -> dict[str, Any]:
    summary = learning_counts(tally, joining=bool(options.rewards), answering=bool(options.requests))
    summary |= {name: tally.counts[name] for name in ("arms", "features", "shared_features", "events")}
    return summary | {"model": options.model, "output": options.output}


def with_notices(summary: dict[str, Any], tally: Tally) -> dict[str, Any]:
    counts = tally.counts.items()
    reasons = {name.removeprefix("reason:"): count for name, count in counts if name.startswith("reason:")}
    return summary | dict(zip(NOTICES, (reasons, tally.skipped, tally.warnings), strict=True))


def show_summary(summary: dict[str, Any], tally: Tally, as_json: bool, always: Sequence[str] = ()) -> None:
    """As JSON, everything. As a table, the `always` rows and whatever else is not zero."""
    if as_json:
        print_json(with_notices(summary, tally))
    else:
        print_table(
            (name.replace("_", " "), value) for name, value in summary.items() if value or name in always
        )
