"""Replay (Li, Chu, Langford and Wang 2011): a learning policy sees the logged events that it agrees with.

If each arm was logged with the same chance, every event matches with the same chance whatever the policy
picks, so the matches are what the policy would have met live. `uniformity` makes a log so.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.simulation import beginner
from linucb.policy.policy import Policy
from linucb.policy.scorer import Scorer

_Z = 1.959964
_PROGRESS_ROWS = 256


def replay(
    log: ChoiceLog,
    policy: Policy,
    limit: int | None = None,
    progress: Callable[[int], object] = lambda _: None,
    lag: float = 0.0,
) -> Ints:
    """The rows on which the policy chose the logged arm, and which it learned; at most `limit` of them.

    With a `lag`, matches are learned only once that share of all so far is waiting.
    """
    events, online = log.events, beginner(log.settings, log.arms, log.catalogue)
    logged, scorer = events.arms.tolist(), Scorer(online.posterior(), policy)
    scorer.warm_up()
    matches: list[int] = []
    learned = told = 0
    for row, arm in enumerate(logged):
        if len(matches) == limit:
            break
        if scorer.choose_one(log.asked[row], log.request_id(row)).arm == arm:
            matches.append(row)
            if len(matches) - learned > lag * len(matches):
                for at in matches[learned:]:
                    online.add(
                        logged[at],
                        events.contexts[at],
                        events.rewards[at],
                        events.weights[at],
                        int(events.times[at]),
                    )
                learned, scorer = len(matches), scorer.of(online.posterior())
        if row - told >= _PROGRESS_ROWS:
            progress(row - told)
            told = row
    progress(len(log) - told)
    return np.array(matches, np.int64)


class MeanReward(NamedTuple):
    value: float
    low: float
    high: float


def mean_reward(rewards: Floats, weights: Floats, least: float, most: float) -> MeanReward | None:
    """With a 95% interval, for rewards that lie from `least` to `most`.

    The interval counts two more rewards at each of those ends. For clicks that is Agresti and Coull's, which
    stays honest when few or none of the matches were clicked.
    """
    if not weights.sum() > 0:
        return None
    shares = weights / weights.sum()
    value, size = float(shares @ rewards), 1 / float(shares @ shares)
    values, counts = np.append(rewards, [least, most]), np.append(size * shares, [_Z**2 / 2] * 2)
    centre = float(np.average(values, weights=counts))
    reach = _Z * float(np.average((values - centre) ** 2, weights=counts) / counts.sum()) ** 0.5
    return MeanReward(value, min(value, max(least, centre - reach)), max(value, min(most, centre + reach)))
