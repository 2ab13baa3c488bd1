"""The join of a batch, whose log may be one day of many, and the open joins that its model carries."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints, Texts
from linucb.data.events import METRIC, UNSEEN, Events
from linucb.data.times import NO_TIME, format_time
from linucb.features.changes import reencoded
from linucb.features.encoder import Encoder
from linucb.join.rules import UNLISTED, Joined, JoinRules, Rewards, dismiss_unmatched, match

CARRIED_BYTES = 2**25  # before compression
_ROW_BYTES = 64  # beside its context
_STRAYS = 10  # records that may be dated long after the rest of their log
NO_DECISIONS = Events.of([], np.empty((0, 0)), [], ids=[])


def has_id_in(ids: Texts | None, others: Texts | None) -> Bools:
    assert ids is not None and others is not None
    return np.fromiter(map(set(others).__contains__, ids), bool, len(ids))


def _end_of(times: Ints) -> int:
    """When a log ends, but for its strays. A part of a log never ends later than the whole."""
    return int(np.partition(times, -_STRAYS - 1)[-_STRAYS - 1]) if len(times) > _STRAYS else NO_TIME


@dataclass(frozen=True, eq=False)
class Carried:
    """Decisions, with the reward that each was learned with. Those that are `unseen` were not learned.

    The `rewards` are theirs so far, and those whose decision may be among the next log's first.
    """

    decisions: Events
    rewards: Rewards
    last_reward: int = NO_TIME  # when the log's rewards end
    cut_at: int = NO_TIME  # of the newest decision that there was no room for

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        found = list(parts)
        return cls(
            Events.concat([part.decisions for part in found if len(part.decisions)] or [NO_DECISIONS]),
            Rewards.concat([part.rewards for part in found]),
            max((part.last_reward for part in found), default=NO_TIME),
            max((part.cut_at for part in found), default=NO_TIME),
        )

    @property
    def _last_decision(self) -> int:
        return int(self.decisions.times.max(initial=NO_TIME))

    def _open_since(self, wait: int) -> int:
        """A log's rewards are taken to be whole until its decisions or its rewards end."""
        pages = self.decisions.times[self.decisions.column("slots") <= 0]
        return max(NO_TIME, min(_end_of(pages), self.last_reward) - wait)

    def trimmed(self, wait: int) -> Self:
        """Less what has closed or does not fit. For a part of a log, it keeps all that the whole would."""
        decisions, rewards, since = self.decisions, self.rewards, self._open_since(wait)
        room = CARRIED_BYTES // (8 * decisions.contexts.shape[1] + _ROW_BYTES)
        times = np.sort(decisions.times)
        cut_at = max(self.cut_at, int(times[-room - 1]) if len(times) > room else NO_TIME)
        kept = decisions.take(decisions.times >= max(since, cut_at + 1)).distinct()
        theirs = has_id_in(rewards.ids, kept.ids) & (rewards.times >= since - wait)
        strays = np.flatnonzero((rewards.times >= since) & ~has_id_in(rewards.ids, decisions.ids))
        theirs[strays[np.argsort(rewards.times[strays])[:room]]] = True
        kept = replace(kept.without_notes(METRIC), propensities=None)
        return type(self)(kept, rewards.take(theirs), self.last_reward, cut_at)

    def warnings(self, wait: int) -> list[str]:
        if self.cut_at == NO_TIME or self.cut_at < self._open_since(wait):
            return []
        return [
            f"the model has room for {len(self.decisions):,} open joins, so a reward in the next run's files "
            f"will not join a decision from {format_time(self.cut_at)} or earlier. To lose none, give this "
            "run the rewards of one --reward-wait after its last decision too"
        ]

    def finished(self, wait: int) -> Self:
        """For a whole log, in an order that does not depend on the workers."""
        near = self.rewards.times <= self._last_decision + wait
        rewards = self.rewards.take(near)
        decisions = self.decisions.take(np.argsort(self.decisions.keys()))
        arms, codes = np.unique(decisions.arms, return_inverse=True)
        return replace(
            self,
            decisions=replace(decisions, names=arms.tolist(), codes=codes),
            rewards=rewards.take(np.argsort(rewards.ids, kind="stable")).distinct(),
        )

    @property
    def unlisted_rewards(self) -> Rewards:
        """For a stream's join. The batch has already rejected those that it had no use for."""
        return replace(self.rewards, sources=np.full(len(self.rewards), UNLISTED, object))

    def under(self, old: Encoder, new: Encoder) -> Self:
        return replace(self, decisions=reencoded(self.decisions, old, new))

    def to_bytes(self) -> bytes:
        rewards = replace(self.rewards, sources=np.full(len(self.rewards), "", object)).to_bytes()
        start = np.array([self.last_reward, self.cut_at, len(rewards)], "<i8").tobytes()
        return start + rewards + self.decisions.to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        last_reward, cut_at, size = np.frombuffer(data, "<i8", 3).tolist()
        return cls(Events.from_bytes(data[24 + size :]), Rewards.from_bytes(data[24:]), last_reward, cut_at)

    def to_text(self) -> str:
        """As `Model.carried`, which is empty where no join is open."""
        data = replace(self, cut_at=NO_TIME).to_bytes()
        return b64encode(zlib.compress(data, 1)).decode() if len(self.decisions) else ""

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls.from_bytes(zlib.decompress(b64decode(text)))


class Amendment(NamedTuple):
    events: Events  # as they were learned
    rewards: Floats  # as they have turned out


class BatchJoin(NamedTuple):
    results: list[Joined]  # the first has the events of the new decisions, if there are any
    amendment: Amendment | None
    carried: Carried  # every decision and reward, yet to be trimmed


def join_batch(
    decisions: Sequence[Events],
    rewards: Sequence[Rewards],
    rules: JoinRules,
    earlier: Sequence[Carried] = (),
    learned_until: int = NO_TIME,
) -> BatchJoin:
    """The join of a finished log, for a model with these `earlier` joins and that time of its newest event.

    A reward that is carried has no source, and is never counted or rejected a second time.
    """
    old, given = Carried.concat(earlier), Rewards.concat(rewards)
    new = Events.concat(decisions or [NO_DECISIONS])
    theirs = has_id_in(old.rewards.ids, old.decisions.ids)
    waiting = Rewards.concat([_not_given(old.rewards.take(~theirs), given), given])
    repeated = repeats(new, old.decisions, rules.wait)
    new, results, amendment = new.take(~repeated) if repeated.any() else new, [], None
    if len(new):
        joined, others = match(new, waiting, rules)
        results, new, waiting = [joined.shown()], joined.events or new, waiting.take(others)
    waiting = waiting.take(waiting.sources.astype(bool))
    if len(old.decisions):
        before = old.decisions
        (after, rejected, counts), others = _join_again(before, old.rewards.take(theirs), waiting, rules)
        assert after is not None
        if (changed := ~before.unseen & (after.rewards != before.rewards)).any():
            amendment = Amendment(before.without_notes(UNSEEN).take(changed), after.rewards[changed])
        shown = after.without_notes(UNSEEN).take(before.unseen & ~after.unseen)
        counts |= {"amended": int(changed.sum()), "shown_later": len(shown)}
        results.append(Joined(shown or None, rejected, counts))
        old, waiting = replace(old, decisions=after), waiting.take(others)

    # A reward whose decision is no part of this run is out of range, and not unmatched.
    waiting = waiting.without_impressions()
    outside = (waiting.times < rules.since + rules.wait) | (waiting.times >= rules.until)
    outside |= waiting.times <= min(learned_until, new.times.min(initial=learned_until + 1) - 1)
    counts = {"duplicate": int(repeated.sum()), "rewards_out_of_range": int(outside.sum())}
    results += [dismiss_unmatched(waiting.take(~outside)), Joined(None, [], counts)]
    now = Carried(new, given, _end_of(given.times))
    return BatchJoin(results, amendment, Carried.concat([old, now]) if earlier else now)


def _not_given(early: Rewards, given: Rewards) -> Rewards:
    """One that this run's files hold too is counted as theirs."""
    again = given.take(has_id_in(given.ids, early.ids)) if len(early) else early
    known = set(_moments(again.without_impressions()))
    return early.take(np.array([key not in known for key in _moments(early)], bool) | early.is_impression)


def _moments(rewards: Rewards) -> Iterable[tuple[str, int, str | None]]:
    return zip(rewards.ids, rewards.times.tolist(), rewards.column("metrics"), strict=True)


def repeats(new: Events, old: Events, wait: int) -> Bools:
    """An id that comes again long after is another decision's, as where each day counts from 1."""
    if not len(old):
        return np.zeros(len(new), bool)
    assert new.ids is not None and old.ids is not None
    times, found = dict(zip(old.ids, old.times.tolist(), strict=True)), has_id_in(new.ids, old.ids)
    found[found] = np.abs(new.times[found] - [times[id_] for id_ in new.ids[found]]) <= wait
    return found


def _join_again(old: Events, had: Rewards, more: Rewards, rules: JoinRules) -> tuple[Joined, Bools]:
    """The decisions as they now stand, what is new in the result, and the `more` that are for none."""
    before, _ = match(old, had, rules)
    after, others = match(old, Rewards.concat([had, more]), rules)
    assert before.events is not None and after.events is not None
    counts = {
        name: count - before.counts.get(name, 0)
        for name, count in after.counts.items()
        if name.startswith(("rewards_", "impressions_"))
    }
    # Only a new reward changes a decision's, whatever else this run's rules say.
    moved = (before.events.rewards != after.events.rewards) | old.unseen
    events = replace(after.events, rewards=np.where(moved, after.events.rewards, old.rewards))
    rejected = [record for record in after.rejected if record.source]
    return Joined(events, rejected, counts), others[len(had) :]
