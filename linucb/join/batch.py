"""The join of a batch, whose log may be one day of many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Bools, Floats
from linucb.data.events import Events
from linucb.data.times import NO_TIME
from linucb.join.carried import NO_DECISIONS, Carried, has_id_in
from linucb.join.rules import Joined, JoinRules, Rewards, dismiss_unmatched, match


class Amendment(NamedTuple):
    events: Events  # as they were learned
    rewards: Floats  # as they have turned out


class BatchJoin(NamedTuple):
    results: list[Joined]  # the first has the events, if there are any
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
    repeated = _repeats(new, old.decisions, rules.wait)
    new, results, amendment = new.take(~repeated) if repeated.any() else new, [], None
    if len(new):
        joined, others = match(new, waiting, rules)
        results, new, waiting = [joined], joined.events or new, waiting.take(others)
    waiting = waiting.take(waiting.sources.astype(bool))
    if len(old.decisions):
        joined, values, others = _join_again(old.decisions, old.rewards.take(theirs), waiting, rules)
        if (changed := values != old.decisions.rewards).any():
            amendment = Amendment(old.decisions.take(changed), values[changed])
        results.append(joined._replace(counts=joined.counts | {"amended": int(changed.sum())}))
        old, waiting = replace(old, decisions=replace(old.decisions, rewards=values)), waiting.take(others)

    # A reward whose decision is no part of this run is out of range, and not unmatched.
    outside = (waiting.times < rules.since + rules.wait) | (waiting.times >= rules.until)
    outside |= waiting.times <= min(learned_until, new.times.min(initial=learned_until + 1) - 1)
    counts = {"duplicate": int(repeated.sum()), "rewards_out_of_range": int(outside.sum())}
    results += [dismiss_unmatched(waiting.take(~outside)), Joined(None, [], counts)]
    now = Carried(new, given, int(given.times.max(initial=NO_TIME)))
    return BatchJoin(results, amendment, Carried.concat([old, now]) if earlier else now)


def _not_given(early: Rewards, given: Rewards) -> Rewards:
    """One that this run's files hold too is counted as theirs."""
    again = given.take(has_id_in(given.ids, early.ids)) if len(early) else early
    known = set(zip(again.ids, again.times.tolist(), strict=True))
    return early.take(
        np.array([key not in known for key in zip(early.ids, early.times.tolist(), strict=True)], bool)
    )


def _repeats(new: Events, old: Events, wait: int) -> Bools:
    """An id that comes again long after is another decision's, as where each day counts from 1."""
    if not len(old):
        return np.zeros(len(new), bool)
    assert new.ids is not None and old.ids is not None
    times, found = dict(zip(old.ids, old.times.tolist(), strict=True)), has_id_in(new.ids, old.ids)
    found[found] = np.abs(new.times[found] - [times[id_] for id_ in new.ids[found]]) <= wait
    return found


def _join_again(old: Events, had: Rewards, more: Rewards, rules: JoinRules) -> tuple[Joined, Floats, Bools]:
    """What is new in the result, each decision's reward, and which of the `more` are for none of them."""
    before, _ = match(old, had, rules)
    after, others = match(old, Rewards.concat([had, more]), rules)
    assert before.events is not None and after.events is not None
    counts = {name: count - before.counts[name] for name, count in after.counts.items() if "rewards_" in name}
    # Only a new reward changes a decision's, whatever else this run's rules say.
    values = np.where(before.events.rewards != after.events.rewards, after.events.rewards, old.rewards)
    rejected = [record for record in after.rejected if record.source]
    return Joined(None, rejected, counts), values, others[len(had) :]
