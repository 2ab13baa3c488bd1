"""The reward join: which rewards belong to which decision. The same rule serves batch and stream."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import ClassVar, NamedTuple, Self

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints, Texts, factorize, texts
from linucb.data.block import Block
from linucb.data.events import Events
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.tally import Rejected
from linucb.data.times import END_OF_TIME, NO_TIME, format_duration, format_time
from linucb.errors import UsageError
from linucb.join.copies import as_shown

DEFAULT_WAIT = "10m"
AGGREGATES = ("sum", "first", "last", "max")
_OTHER_ARM = "it names another arm than the one that its decision chose"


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
    COLUMNS = ("ids", "values", "times", "reward_ids", "sources", "arms", "slots")
    GAPS: ClassVar = {"arms": None, "slots": None}

    ids: Texts  # the event ids that they are for
    values: Floats
    times: Ints
    reward_ids: Texts  # None where a reward has none
    sources: Texts
    arms: Texts | None = None  # what they name, as text, if any does
    slots: Texts | None = None

    @classmethod
    def concat(cls, blocks: Sequence[Self]) -> Self:
        if not blocks:
            return cls(texts(()), np.empty(0), np.empty(0, np.int64), texts(()), texts(()))
        return super().concat(blocks)

    def distinct(self, *, by_place: bool = True) -> Self:
        """Each reward once, in order of time and then value.

        Two are the same if they share a `reward_id` or, having none, their time, value and place on the page.
        """
        ordered = self.take(np.lexsort((self.values, self.times)))
        if len(set(self.ids)) == len(self):
            return ordered
        columns = ordered.ids, ordered.reward_ids, ordered.times.tolist(), ordered.values.tolist()
        places = (ordered.column(name) for name in ("arms", "slots") if by_place)
        _, keys = factorize(
            (id_, own or tuple(rest)) for id_, own, *rest in zip(*columns, *places, strict=True)
        )
        return ordered.take(np.unique(keys, return_index=True)[1])

    def rejected(self, reason: str, message: str) -> list[Rejected]:
        columns = (
            self.ids,
            self.values.tolist(),
            self.times,
            self.reward_ids,
            self.sources,
            self.column("arms"),
            self.column("slots"),
        )
        return [
            Rejected(
                reason,
                message,
                source,
                {"event_id": id_, "reward": value, "timestamp": format_time(time)}
                | {name: text for name, text in (("reward_id", own), ("arm", arm), ("slot", slot)) if text},
            )
            for id_, value, time, own, source, arm, slot in zip(*columns, strict=True)
        ]


class Joined(NamedTuple):
    events: Events | None
    rejected: list[Rejected]
    counts: dict[str, int]


def match(
    decisions: Events, rewards: Rewards, rules: JoinRules, still_open: Iterable[Events] = ()
) -> tuple[Joined, Bools]:
    """Give each decision its reward, and say which rewards are for none of these decisions.

    A reward counts from one wait before its decision, since clocks differ, to one wait after it.
    A stream's decisions that are `still_open` may hold copies of these.
    """
    events = decisions.distinct()
    duplicates = len(decisions) - len(events)
    if rewards.arms is not None:
        columns = zip(rewards.ids, rewards.arms, rewards.column("slots"), rewards.times.tolist(), strict=True)
        named = [reward for reward in columns if reward[1]]
        events = as_shown(events, chain([decisions], still_open), named, rules.wait)
    assert events.ids is not None
    keys = events.keys()
    places = dict(zip(keys, range(len(events)), strict=True))
    rows = np.fromiter(map(places.get, rewards.ids, repeat(-1)), np.int64, len(rewards))
    delays = rewards.times - events.times[rows]
    others = (rows < 0) | (delays < -rules.wait)
    late = ~others & (delays > rules.wait)
    timely, rows = rewards.take(~others & ~late), rows[~others & ~late]
    astray = _for_another_arm(timely, rows, events)
    unshown = timely.take(astray).distinct().rejected("other_arm", _OTHER_ARM)
    timely, rows = timely.take(~astray), rows[~astray]
    rows, misplaced, slot_counts = _placed(timely, rows, events)
    used = replace(timely, ids=keys[rows]).take(rows >= 0).distinct(by_place=False)
    tardy = rewards.take(late).distinct()

    rows = np.fromiter(map(places.__getitem__, used.ids), np.int64, len(used))
    values = np.full(len(events), rules.default_reward)
    order = np.argsort(rows, kind="stable")
    rewarded, starts = np.unique(rows[order], return_index=True)
    if len(used):
        values[rewarded] = _aggregate(used.values[order], starts, rules.aggregate)
    counts = {
        "duplicate": duplicates,
        "joined": len(events),
        "defaulted": len(events) - len(rewarded),
        "rewards_joined": len(used),
        "rewards_duplicate": int((~others).sum()) - len(used) - len(tardy) - len(misplaced) - len(unshown),
        "rewards_rejected": len(misplaced),
        **slot_counts,
    }
    joined = replace(events, rewards=values, sources=None)
    rejected = tardy.rejected("late_reward", late_message(rules)) + misplaced + unshown
    return Joined(joined, rejected, counts), others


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
    pages: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    for row, (id_, arm, slot) in enumerate(zip(events.ids, events.arms, events.slots, strict=True)):  # type: ignore[arg-type]
        pages[id_].append((row, arm, str(slot)))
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
    distinct = rewards.distinct()
    return Joined(
        None, distinct.rejected(reason, message), {"rewards_duplicate": len(rewards) - len(distinct)}
    )


def dismiss_unmatched(rewards: Rewards) -> Joined:
    return dismiss(rewards, "unmatched_reward", "no decision with this event id was waiting for it")
