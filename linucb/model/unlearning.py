"""A model without some of the events that it has learned."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Bools, groups
from linucb.data.events import RECORD, Events
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.join.batch import Carried
from linucb.join.rules import LEARNED_BEFORE
from linucb.model.learner import learner_of
from linucb.model.ledger import Ledger, absorb
from linucb.model.model import Model
from linucb.model.snapshot import Snapshot

_ROUNDING = 1e-11  # of a sum of squares, as a share of it
# A column's sum of squares may shrink by this factor. The difference then still has about nine digits.
_CANCELLATION = 1e6


def without(
    model: Model, log: Events, chosen: Bools, left_out: Bools, doubtful: Bools
) -> dict[str, Snapshot]:
    """The arms, less the `chosen` events. Those `left_out` were taken out before, unless that was undone.

    An arm whose events are all in the log is learned again from the rest. From any other they are subtracted,
    which is refused where it is `doubtful` what reward they were learned with.
    """
    settings, arms = model.settings, dict(model.arms)
    learner = learner_of(settings)
    log = learner.keyed(log)
    for code, rows in groups(log.codes):
        if (arm := log.names[code]) not in arms:
            continue
        count = arms[arm].count
        rows = rows if len(rows) == count else rows[~left_out[rows]]
        going, staying = rows[chosen[rows]], rows[~chosen[rows]]
        if not len(going):
            continue
        if len(rows) > count:
            raise _inexact(
                arm, f"the log has {len(rows):,} of its events, and the model learned only {count:,}"
            )
        if len(rows) < count:
            if doubtful[going].any():
                raise _inexact(arm, "the log lacks events, and some rewards came late or have been deleted")
            taken = Ledger.empty(settings.encoder.dimension).add(log, settings.half_life, going)
            arms[arm] = Snapshot.from_ledger(arm, _less(arm, arms[arm].ledger, taken, settings), settings)
        elif len(staying):
            arms[arm] = learner.sum(Snapshot.unseen(arm, settings), log, staying)
        else:
            del arms[arm]
    return arms


class Reopened(NamedTuple):
    model: Model
    joins: Carried
    notice: str


def reopened(model: Model, joins: Carried) -> Reopened:
    """The model less the decisions of these carried `joins`, which a stream learns again as it closes them.

    Those that cannot be taken out exactly stay as they were learned, and are marked so.
    """
    settings, arms, weights = model.settings, dict(model.arms), joins.decisions.weights.copy()
    log, learned = learner_of(settings).keyed(joins.decisions), np.flatnonzero(~joins.decisions.unseen)
    for code, places in groups(log.codes[learned]):
        arm, rows = log.names[code], learned[places]
        if arm in arms and (rest := _before(arms[arm], log.take(rows), settings)):
            arms[arm] = rest
        else:
            weights[rows] = LEARNED_BEFORE
    notice = f"taking over {len(log):,} open joins, whose events are out of the model until they close"
    if fixed := int((weights == LEARNED_BEFORE).sum()):
        notice += f"; {fixed:,} of them cannot be taken out exactly, and keep the reward that they have"
    return Reopened(
        Model(settings, arms.values(), model.inputs, ranges=model.ranges),
        replace(joins, decisions=replace(joins.decisions, weights=weights)),
        notice,
    )


def _before(snapshot: Snapshot, events: Events, settings: Settings) -> Snapshot | None:
    """None if that would be inexact. An arm with no other event stays, and so does the time of its newest."""
    arm, whole, early = snapshot.arm, snapshot.ledger, snapshot.early
    empty = Ledger.empty(whole.dimension)
    if len(events) >= whole.count:
        rest = replace(empty, newest=whole.newest)
        return Snapshot.from_ledger(arm, rest, settings) if len(events) == whole.count else None
    if early is not None:
        early = early.take(np.fromiter(_others(early, events), bool))
    try:
        rest = _less(arm, whole, empty.add(events, settings.half_life), settings)
    except LinUCBError:
        return None
    return Snapshot.from_ledger(arm, rest, settings, early)


def _others(early: Events, events: Events) -> Iterator[bool]:
    """For each of the `early` events, which have no ids, whether it is none of these."""
    going = Counter(zip(events.times, events.notes.get(RECORD, ()), events.rewards, strict=False))
    for key in zip(early.times, early.notes[RECORD], early.rewards, strict=True):
        going[key] -= 1
        yield going[key] < 0


def _less(arm: str, whole: Ledger, part: Ledger, settings: Settings) -> Ledger:
    """By the orthogonal downdate: with part = Q R, the rest is (I - QᵀQ)^½ R, and no column is squared."""
    part = part.aged(whole.newest, settings.half_life)
    sizes = np.linalg.norm(whole.triangle, axis=0)
    sizes[sizes == 0] = 1.0
    upper, taken = whole.triangle / sizes, part.triangle / sizes
    shares = np.linalg.lstsq(upper.T, taken.T, 1e-13)[0].T
    left, directions = np.linalg.eigh(np.eye(len(upper)) - shares.T @ shares)
    rest = np.sqrt(np.maximum(left, 0))[:, None] * directions.T @ upper
    if np.abs(upper.T @ upper - taken.T @ taken - rest.T @ rest).max() > _ROUNDING:
        raise _inexact(arm, "the model did not learn those events as the log has them")
    squares = np.square(rest).sum(axis=0) + settings.penalty.precisions.min() / np.square(sizes)
    if (squares * _CANCELLATION < 1).any():
        raise _inexact(arm, "those events are so much larger than the rest that rounding has swallowed it")
    return replace(
        whole,
        triangle=absorb(np.zeros_like(upper), [rest * sizes]),
        count=whole.count - part.count,
        weight=whole.weight - part.weight,
        reward_sum=whole.reward_sum - part.reward_sum,
    )


def _inexact(arm: str, cause: str) -> LinUCBError:
    return LinUCBError(
        f"cannot forget exactly, so nothing is changed. For the arm {arm!r:.60}, {cause}. Give the whole log "
        "with the options that it was learned with, or use `linucb rollback`"
    )
