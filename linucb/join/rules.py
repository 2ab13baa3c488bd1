"""The reward join: which rewards belong to which decision. The same rule serves batch and stream."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, repeat
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints, Texts, factorize, texts
from linucb.data.block import Block
from linucb.data.events import MAX_METRICS, METRIC, UNSEEN, Events
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.tally import Rejected
from linucb.data.times import END_OF_TIME, NO_TIME, format_duration, format_time
from linucb.errors import UsageError
from linucb.join.copies import as_shown

DEFAULT_WAIT = "10m"
AGGREGATES = ("sum", "first", "last", "max")
LEARNED_BEFORE = -1.0  # the weight of a decision that takes its rewards, and is then left out
# The source of a reward that is accounted for elsewhere, and so never rejected. Stored state has this text.
UNLISTED = "a reward's copy in upper case"
_OTHER_ARM = "it names another arm than the one that its decision chose"
_TOO_MANY_METRICS = f"rewards may name {MAX_METRICS} metrics; a metric is a kind of outcome, such as click"


@dataclass(frozen=True)
class JoinRules:
    wait: int  # microseconds
    default_reward: float = 0.0
    aggregate: str = "sum"
    since: int = NO_TIME  # the range of time from which a batch's decisions are taken
    until: int = END_OF_TIME

    def __post_init__(self) -> None:
        if self.wait <= 0:
            raise UsageError("the reward wait must be longer than 0")
        if not abs(self.default_reward) <= MAX_MAGNITUDE:
            raise UsageError(f"the default reward must be a finite number, not {self.default_reward}")
        if self.aggregate not in AGGREGATES:
            raise UsageError(f"rewards aggregate by {', '.join(AGGREGATES)}; not by {self.aggregate!r}")


@dataclass(frozen=True, eq=False)
class Rewards(Block):
    """Rewards, and the impressions among them, which have no value and only say what was seen."""

    GAPS: ClassVar = {"arms": None, "slots": None, "metrics": None, "weights": 1.0, "impressions": 0}
    COLUMNS = ("ids", "values", "times", "reward_ids", "sources", *GAPS)

    ids: Texts  # the event ids that they are for
    values: Floats
    times: Ints
    reward_ids: Texts  # None where a reward has none
    sources: Texts
    arms: Texts | None = None  # what they name, as text, if any does
    slots: Texts | None = None  # an impression may have several, between spaces, or None for all
    metrics: Texts | None = None
    weights: Floats | None = None  # of each one's metric
    impressions: Ints | None = None  # 1 marks one

    @property
    def is_impression(self) -> Bools:
        return np.asarray(self.column("impressions") != 0)

    def without_impressions(self) -> Self:
        return self if self.impressions is None else self.take(~self.is_impression)

    @classmethod
    def concat(cls, blocks: Sequence[Self]) -> Self:
        if not blocks:
            return cls(texts(()), np.empty(0), np.empty(0, np.int64), texts(()), texts(()))
        return super().concat(blocks)

    def distinct(self, *, by_place: bool = True) -> Self:
        """Each reward once, in order of time and then value.

        Two of one metric are the same if they share a `reward_id` or, having none, their time, value and
        place on the page.
        """
        ordered = self.take(np.lexsort((self.values, self.times)))
        if len(set(self.ids)) == len(self):
            return ordered
        columns = ordered.ids, ordered.reward_ids, ordered.times.tolist(), ordered.values.tolist()
        places = (ordered.column(name) for name in ("arms", "slots") if by_place)
        identities: Iterable[object] = (
            (id_, own or tuple(rest)) for id_, own, *rest in zip(*columns, *places, strict=True)
        )
        for kinds in (ordered.metrics, ordered.impressions):
            if kinds is not None:
                identities = zip(identities, kinds.tolist(), strict=True)
        _, keys = factorize(identities)
        return ordered.take(np.unique(keys, return_index=True)[1])

    def rejected(self, reason: str, message: str) -> list[Rejected]:
        records, impressions = [], self.is_impression
        named = {name: self.column(f"{name}s") for name in ("reward_id", "arm", "slot", "metric")}
        for row, value in enumerate(self.values.tolist()):
            record = {"event_id": self.ids[row], "reward": value, "timestamp": format_time(self.times[row])}
            record |= {name: column[row] for name, column in named.items() if column[row] is not None}
            if impressions[row]:
                del record["reward"]
                record["impression"] = True
                if "slot" in record:
                    record["slots"] = list(map(int, record.pop("slot").split()))
            records.append(Rejected(reason, message, self.sources[row], record))
        return records


class Joined(NamedTuple):
    events: Events | None
    rejected: list[Rejected]
    counts: dict[str, int]

    def shown(self) -> "Joined":
        """Less the deferred decisions that nobody saw, which are no events."""
        if self.events is None or UNSEEN not in self.events.notes:
            return self
        unseen = self.events.unseen
        events = self.events.without_notes(UNSEEN).take(~unseen)
        return Joined(events, self.rejected, self.counts | {"not_shown": int(unseen.sum())})


def match(
    decisions: Events, rewards: Rewards, rules: JoinRules, still_open: Iterable[Events] = ()
) -> tuple[Joined, Bools]:
    """Give each decision its reward, and say which rewards are for none of these decisions.

    A reward counts from one wait before its decision, since clocks differ, to one wait after it.
    A stream's decisions that are `still_open` may hold copies of these. Deferred decisions that nobody saw
    stay among the events, marked `unseen`.
    """
    events = decisions.distinct()
    duplicates = len(decisions) - len(events)
    if rewards.arms is not None:
        columns = zip(rewards.ids, rewards.arms, rewards.column("slots"), rewards.times.tolist(), strict=True)
        named = [reward for reward in compress(columns, ~rewards.is_impression) if reward[1]]
        events = as_shown(events, chain([decisions], still_open), named, rules.wait)
    assert events.ids is not None
    keys = events.keys()
    places = dict(zip(keys, range(len(events)), strict=True))
    rows = np.fromiter(map(places.get, rewards.ids, repeat(-1)), np.int64, len(rewards))
    delays = rewards.times - events.times[rows]
    others = (rows < 0) | (delays < -rules.wait)
    late = ~others & (delays > rules.wait)
    impressions = rewards.take(~others & ~late & rewards.is_impression)
    theirs = ~others & ~rewards.is_impression
    timely, rows = rewards.take(theirs & ~late), rows[theirs & ~late]
    astray = _for_another_arm(timely, rows, events)
    unshown = timely.take(astray).distinct().rejected("other_arm", _OTHER_ARM)
    timely, rows = timely.take(~astray), rows[~astray]
    rows, misplaced, slot_counts = _placed(timely, rows, events)
    used = replace(timely, ids=keys[rows]).take(rows >= 0).distinct(by_place=False)
    tardy = rewards.take(theirs & late).distinct()
    if (excess := _past_the_metrics(used)).any():
        extra = used.take(excess)
        ids = events.ids[[places[key] for key in extra.ids]]
        misplaced += replace(extra, ids=ids).rejected("too_many_metrics", _TOO_MANY_METRICS)
        used = used.take(~excess)

    rows = np.fromiter(map(places.__getitem__, used.ids), np.int64, len(used))
    values, rewarded, notes = _outcomes(used, rows, len(events), rules.aggregate)
    values[~rewarded] = rules.default_reward
    unseen, off_page = _unseen(events, impressions)
    unseen[rows] = False  # a click proves that it was seen
    if UNSEEN in events.notes:
        notes[UNSEEN] = unseen
    counts = {
        "duplicate": duplicates,
        "joined": int((~unseen).sum()),
        "defaulted": int((~unseen & ~rewarded).sum()),
        "impressions_joined": len(impressions),
        "impressions_off_page": off_page,
        "rewards_joined": len(used),
        "rewards_duplicate": int(theirs.sum()) - len(used) - len(tardy) - len(misplaced) - len(unshown),
        "rewards_rejected": len(misplaced),
        **slot_counts,
    }
    joined = replace(events, rewards=values, sources=None, notes={**events.notes, **notes})
    rejected = tardy.rejected("late_reward", late_message(rules)) + misplaced + unshown
    return Joined(joined, rejected, counts), others


def _past_the_metrics(rewards: Rewards) -> Bools:
    """Each metric costs a column. Those that are kept are the weighted ones, and then the commonest."""
    sizes = Counter(() if rewards.metrics is None else filter(None, rewards.metrics))
    if len(sizes) <= MAX_METRICS:
        return np.zeros(len(rewards), bool)
    metrics = rewards.column("metrics")
    weighted = set(metrics[rewards.column("weights") != 0])
    dropped = set(sorted(sizes, key=lambda name: (name not in weighted, -sizes[name], name))[MAX_METRICS:])
    return np.array([metric in dropped for metric in metrics], bool)


def _outcomes(
    rewards: Rewards, rows: Ints, count: int, aggregate: str
) -> tuple[Floats, Bools, dict[str, Any]]:
    """For `count` decisions: the weighted sum of the metrics, whether any counted, and each metric's note.

    The rewards are in order of time. One that weighs nothing is only reported, so it does not displace the
    default reward either.
    """
    values, rewarded, notes = np.zeros(count), np.zeros(count, bool), {}
    metrics, all_weights = rewards.metrics, rewards.column("weights")
    for metric in sorted({None} if metrics is None else set(metrics), key=lambda name: name or ""):
        own = np.arange(len(rows)) if metrics is None else np.flatnonzero(metrics == metric)
        if not len(own):
            continue
        own = own[np.argsort(rows[own], kind="stable")]
        events, starts = np.unique(rows[own], return_index=True)
        totals = _aggregate(rewards.values[own], starts, aggregate)
        weights = _aggregate(all_weights[own], starts, "last")  # they differ if the option changed meanwhile
        values[events] += weights * totals
        rewarded[events] |= weights != 0
        if metric:
            notes[METRIC + metric] = np.bincount(events, totals, count)
    return values, rewarded, notes


def _unseen(events: Events, impressions: Rewards) -> tuple[Bools, int]:
    """The deferred rows that none of the impressions names, and how often one names what its page lacks."""
    unseen, off_page = events.unseen, 0
    if not unseen.any():
        return unseen, 0
    pages = _pages(events)
    named = zip(impressions.ids, impressions.column("arms"), impressions.column("slots"), strict=True)
    for id_, arm, slots in named:
        for slot in [None] if slots is None else slots.split():
            fitting = [
                row for row, a, s in pages[id_] if arm in (None, a) and (s == "-1" or slot in (None, s))
            ]
            unseen[fitting] = False
            off_page += not fitting
    return unseen, off_page


def _pages(events: Events) -> dict[str, list[tuple[int, str, str]]]:
    """For each id, the row, the arm and the slot of all that its decision shows."""
    assert events.ids is not None
    pages = defaultdict(list)
    shown = zip(events.ids, events.arms, events.column("slots").tolist(), strict=True)
    for row, (id_, arm, slot) in enumerate(shown):
        pages[id_].append((row, arm, str(slot)))
    return pages


def _for_another_arm(rewards: Rewards, rows: Ints, events: Events) -> Bools:
    """Marks those that name another arm than that of a decision which is no page, as from its ranking."""
    if rewards.arms is None:
        return np.zeros(len(rows), bool)
    named = rewards.arms.astype(bool) & (events.column("slots")[rows] < 0)
    return np.asarray(named & (rewards.arms != events.arms[rows]))


def _placed(rewards: Rewards, rows: Ints, events: Events) -> tuple[Ints, list[Rejected], Counter[str]]:
    """From the `rows` of the rewards' decisions to those of their slots, with -1 for those that are rejected.

    Also counts the slots that they name, which shows whether they count from 1.
    """
    counts: Counter[str] = Counter()
    paged = np.zeros(len(rows), bool) if events.slots is None else events.slots[rows] >= 0
    if not paged.any():
        return rows, [], counts
    pages = _pages(events)
    arms, slots = rewards.column("arms"), rewards.column("slots")
    rows, vague = rows.copy(), np.zeros(len(rows), bool)
    for i in np.flatnonzero(paged).tolist():
        page, slot = pages[rewards.ids[i]], slots[i] and slots[i].removesuffix(".0")
        fitting = [row for row, a, s in page if arms[i] in (None, a) and slot in (None, s)]
        rows[i], vague[i] = fitting[0] if len(fitting) == 1 else -1, len(fitting) > 1
        if slot:
            counts["rewards_slot_top" if slot == "0" else "rewards_slot_lower"] += 1
            counts["rewards_slot_past"] += not fitting and slot == str(len(page))
    rejected = rewards.take(vague).rejected(
        "missing_slot", "a reward for a page must name its slot or its arm"
    )
    message = "its arm or its slot is not on the decision's page; slots count from 0, or from --first-slot"
    return rows, rejected + rewards.take((rows < 0) & ~vague).rejected("not_on_page", message), counts


def _aggregate(values: Floats, starts: Ints, aggregate: str) -> Floats:
    """One value for each run of `values`, which are in order of time."""
    if aggregate == "first":
        return values[starts]
    if aggregate == "last":
        return np.asarray(values[np.append(starts[1:], len(values)) - 1])
    return np.asarray((np.add if aggregate == "sum" else np.maximum).reduceat(values, starts))


def late_message(rules: JoinRules) -> str:
    return f"it came after its decision's wait of {format_duration(rules.wait)} had ended"


def dismiss(rewards: Rewards, reason: str, message: str) -> Joined:
    """Impressions that join nothing are harmless, and are left out."""
    rewards = rewards.without_impressions()
    distinct = rewards.distinct()
    return Joined(
        None, distinct.rejected(reason, message), {"rewards_duplicate": len(rewards) - len(distinct)}
    )


def dismiss_unmatched(rewards: Rewards) -> Joined:
    return dismiss(rewards, "unmatched_reward", "no decision with this event id was waiting for it")
