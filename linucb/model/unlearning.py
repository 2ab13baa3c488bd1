"""A model without some of the events that it has learned."""

from dataclasses import replace

import numpy as np

from linucb.data.arrays import Bools, groups
from linucb.data.events import Events
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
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
