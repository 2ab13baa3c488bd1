"""What a run counts, and the records that it sets aside. Every stage reports in this one form."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import orjson

from linucb.data.decisions import jsonable
from linucb.data.values import TOTAL_WORDS
from linucb.errors import LinUCBError

# These happen in any healthy log, so they have counts of their own and no limit.
EXPECTED_REASONS = {
    "late_reward": "rewards_late",
    "unmatched_reward": "rewards_unmatched",
    "other_arm": "rewards_other_arm",
    "not_activated": "not_activated",
    "not_an_event": "not_events",
}


class Rejected(NamedTuple):
    reason: str  # a stable code
    message: str
    source: str  # the file and line, or the record's position
    record: Any  # its fields, or its text where it has none

    def to_line(self) -> bytes:
        return orjson.dumps(jsonable(self._asdict()), option=orjson.OPT_APPEND_NEWLINE)


# Fewer rewards than this may all be strays; this many with no match mean that the ids are of two kinds.
_ENOUGH_STRAYS = 20
_ID_ADVICE = (
    "Check --id-column and --reward-id-column, how each side spells its ids, and that their times agree"
)
_NONE_JOINED = {
    "rewards_other_arm": "the arms do not match: {:,} rewards name another than their decision's",
    "rewards_late": "{:,} rewards came after the wait had ended; check --reward-wait and the time zones",
}
_ENOUGH_SLOTS = 10  # with none of them the top one, to show that they count from 1
ODD_ARM = "odd_arm:"  # with a word such as NA or Total, the count of the events whose arm that is
LACKS_METRIC = "lacks_metric:"  # with a name in --reward-weights, the count of the rewards that are not of it
_NO_IMPRESSIONS = (
    "decisions are deferred, and no impression has joined any, so only those with a reward are learned. "
    "Send an impression for all that is seen, within --reward-wait"
)
_OFF_PAGE = (
    "some impressions name a slot or an arm that their decision lacks; slots count from 0, or --first-slot"
)


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[dict[str, str]] = field(default_factory=list)  # each a `file` and a `reason`
    warnings: list[str] = field(default_factory=list)
    examples: dict[str, str] = field(default_factory=dict)  # for each reason of rejection, one case

    @classmethod
    def of(cls, counts: Mapping[str, int], rejected: Iterable[Rejected] = ()) -> Self:
        tally = cls(Counter({name: int(count) for name, count in counts.items() if count}))
        for record in rejected:
            tally.counts[f"reason:{record.reason}"] += 1
            tally.examples.setdefault(record.reason, f"{record.source}: {record.message}")
            if record.reason in EXPECTED_REASONS:
                tally.counts[EXPECTED_REASONS[record.reason]] += 1
        return tally

    @classmethod
    def of_skipped(cls, file: str, reason: str) -> Self:
        return cls(skipped=[{"file": file, "reason": reason}])

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> Self:
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.skipped += other.skipped
        self.warnings += other.warnings
        self.examples = other.examples | self.examples

    @property
    def rejected(self) -> int:
        """Records of any kind, without the late and unmatched rewards that every log has."""
        return sum(self.counts[f"{prefix}rejected"] for prefix in ("", "rewards_", "requests_"))

    def commonest_fault(self) -> str:
        faults = [reason for reason in self.examples if reason not in EXPECTED_REASONS]
        reason = max(faults, key=lambda reason: self.counts[f"reason:{reason}"])
        return f"The commonest reason is {reason}, as at {self.examples[reason]}"

    def left_out(self) -> str:
        return (
            f"of {self.counts['read']:,} read, {self.counts['out_of_range']:,} are outside --since and "
            f"--until and {self.counts['rejected']:,} were rejected"
        )

    def check(self, max_rejected: float, kept: str, kind: str = "events") -> None:
        """Fail a batch that has rejected too much, and note its `doubts`. `kept` says where those are."""
        if cause := self.miscounted_slots():
            raise LinUCBError(cause)
        for name, prefix in ((kind, ""), ("rewards", "rewards_"), ("requests", "requests_")):
            read, rejected = self.counts[f"{prefix}read"], self.counts[f"{prefix}rejected"]
            if rejected > max_rejected * read:
                raise LinUCBError(
                    f"{rejected:,} of {read:,} {name} were rejected, more than --max-rejected "
                    f"{max_rejected:g} allows, so nothing was written. {self.commonest_fault()}; {kept}"
                )
        self.warnings += [doubt for doubt in self.doubts() if doubt not in self.warnings]
        if self.counts["joined"] and self.counts["rewards_unmatched"] >= _ENOUGH_STRAYS:
            check_ids_match(self.counts)
        if (cause := self.misspelled_metrics()) and 0 < self.counts["joined"] == self.counts["defaulted"]:
            raise LinUCBError(f"every decision would get the default reward, since {cause}")
        for name, cause in _NONE_JOINED.items():
            if self.counts[name] >= _ENOUGH_STRAYS and not self.counts["rewards_joined"]:
                raise LinUCBError(
                    f"every decision would get the default reward, since {cause.format(self.counts[name])}"
                )

    def miscounted_slots(self) -> str | None:
        """The cause and the cure, if the slots of the log or of its rewards count from 1."""
        counts, cure = self.counts, "so they seem to count from 1; give --first-slot 1"
        if counts["slot_lower"] >= _ENOUGH_SLOTS and not counts["slot_top"]:
            return f"none of the log's {counts['slot_lower']:,} slots is the top one, 0, {cure}"
        past = counts["rewards_slot_past"]
        if past and counts["rewards_slot_lower"] >= _ENOUGH_SLOTS and not counts["rewards_slot_top"]:
            return f"no reward names the top slot, 0, and {past:,} name the one after a page's last, {cure}"
        return None

    def _absent_metrics(self) -> list[str]:
        """Those of --reward-weights that no reward has."""
        total = self.counts["rewards_under_weights"]
        absent = [name for name, n in self.counts.items() if name.startswith(LACKS_METRIC) and n == total > 0]
        return sorted(name.removeprefix(LACKS_METRIC) for name in absent)

    def misspelled_metrics(self) -> str | None:
        """The cause and the cure, if none of many rewards has any metric of --reward-weights."""
        if self.counts["rewards_under_weights"] < _ENOUGH_STRAYS or self.counts["rewards_named_in_weights"]:
            return None
        return _no_metric(self._absent_metrics())

    def outcome_doubts(self) -> list[str]:
        """Warnings about impressions and metrics, whose words stay the same as a stream goes on."""
        counts, found = self.counts, []
        if counts["not_shown"] >= _ENOUGH_STRAYS and not counts["impressions_joined"]:
            found.append(_NO_IMPRESSIONS)
        if counts["impressions_off_page"]:
            found.append(_OFF_PAGE)
        if cause := self.misspelled_metrics():
            found.append(cause)
        return found

    def doubts(self) -> list[str]:
        """Warnings that only a whole batch can give."""
        counts = self.counts
        found = self.outcome_doubts()
        if (absent := self._absent_metrics()) and not self.misspelled_metrics():
            found.append(_no_metric(absent))
        for word in sorted(name.removeprefix(ODD_ARM) for name in counts if name.startswith(ODD_ARM)):
            advice = f"If that means no value, leave those out or, in CSV, give --null {shlex.quote(word)}"
            advice = "If that is a row of totals, remove it" if word.lower() in TOTAL_WORDS else advice
            found.append(f"{word!r} is read as the arm of {counts[ODD_ARM + word]:,} of the events. {advice}")
        if counts["rewards_unmatched"] and not (counts["rewards_joined"] or counts["rewards_late"]):
            found.append(
                f"no reward is for any of the decisions, so all have the default reward. {_ID_ADVICE}"
            )
        return found


def _no_metric(names: list[str]) -> str:
    return f"no reward has the metric {' or '.join(map(repr, names))}; check the spelling in --reward-weights"


def check_ids_match(counts: Counter[str]) -> None:
    if not (counts["rewards_joined"] or counts["rewards_late"] or counts["rewards_other_arm"]):
        raise LinUCBError(
            f"the ids do not match: none of {counts['rewards_unmatched']:,} rewards is for any of "
            f"{counts['joined']:,} decisions, so every one would learn the default reward. {_ID_ADVICE}"
        )
