"""Validation forward in time: each period of a log is met by a model that has learned only those before."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from linucb.data.arrays import Floats, Ints, groups
from linucb.data.times import NO_TIME
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.simulation import beginner
from linucb.model.learner import learner_of
from linucb.model.online import OnlineModel
from linucb.policy.policy import LinUCB
from linucb.policy.scorer import Scorer

PERIODS = 10


def period_starts(log: ChoiceLog) -> Ints:
    """The first row of each period but the first, in a log that is in order. No cut goes through a page."""
    tops, times = np.flatnonzero(log.tops), log.events.times
    if (times != NO_TIME).all() and times[0] < times[-1]:  # nor between events of one time
        tops = tops[np.append(True, np.diff(times[tops]) > 0)]
    wanted = np.arange(1, PERIODS) * len(log) // PERIODS
    starts = np.unique(tops[np.minimum(tops.searchsorted(wanted), len(tops) - 1)])
    return starts[starts > 0]


def _periods(log: ChoiceLog, starts: Ints) -> Iterator[tuple[OnlineModel, Ints]]:
    """Each period's rows, with the model that `train` would make of the rows before them."""
    online = beginner(log.settings, log.arms, log.catalogue)
    bounds = [np.arange(*pair) for pair in pairwise([0, *starts.tolist(), len(log)])]
    for earlier, rows in pairwise(bounds):
        online.add_many(log.events.take(earlier))
        yield online, rows


def predictions(log: ChoiceLog, starts: Ints) -> Floats:
    """The mean of the logged arm, for each event from the second period on."""
    events, means = log.events, np.zeros(len(log))
    for online, rows in _periods(log, starts):
        model, keyed = online.model(), learner_of(log.settings).keyed(events.take(rows))
        for code, members in groups(keyed.codes):
            means[rows[members]] = keyed.contexts[members] @ model.estimator(keyed.names[code])[0]
    return means[starts[0] :]


def greedy_weights(log: ChoiceLog, starts: Ints) -> Floats:
    """For the same events, the importance weight of choosing by the mean alone; 0 below a page's top."""
    weights, policy = np.zeros(len(log)), LinUCB(0.0)
    for online, rows in _periods(log, starts):
        tops = rows[log.tops[rows]]
        chosen = Scorer(online.posterior(), policy).choose(log.requests(tops)).arms
        weights[tops] = chosen == log.events.take(tops).arms
    chances = 1 / log.choice_sizes if log.events.propensities is None else log.events.propensities
    return np.asarray(weights / chances)[starts[0] :]
