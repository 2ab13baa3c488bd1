"""Replay (Li, Chu, Langford and Wang 2011): a learning policy sees the logged events that it agrees with.

If each arm was logged with the same chance, every event matches with the same chance whatever the policy
picks, so the matches are what the policy would have met live. `uniformity` makes a log so.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.simulation import beginner, generator
from linucb.policy.online import OnlineModel
from linucb.policy.policy import Estimates, Policy, Ratings, Thompson

_Z = 1.959964
_MOST_AHEAD = 256
_WORTH_A_BLOCK = 64  # rows ahead; with fewer, one call for each costs less
_DRAWS = 0x5A3D  # a stream of random numbers that whatever wrote the log will not have used


@dataclass(frozen=True)
class _Drawing(Policy):
    """Thompson sampling by one draw for each candidate. Replay needs no propensities, and they are dear."""

    auto_alpha = Thompson.auto_alpha
    random: np.random.Generator = field(kw_only=True)

    def rate(self, estimates: Estimates) -> Ratings:
        means, widths = estimates.means, estimates.widths
        return Ratings(self.random.normal(means, self.alpha_for(estimates.arm_count) * widths), means, widths)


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
    logged = events.arms.tolist()
    if isinstance(policy, Thompson):
        policy = _Drawing(policy.alpha, policy.epsilon, policy.seed, random=generator(policy.seed, _DRAWS))
    ahead = min(_MOST_AHEAD, 2 * int(log.choice_sizes.mean())) if len(log) else 0
    matches: list[int] = []
    start = learned = told = 0
    while start < len(log) and len(matches) != limit:
        for arm in _next_picks(online, log, policy, start, min(len(logged), start + ahead)):
            start += 1
            if arm == logged[start - 1]:
                matches.append(start - 1)
                break
        if len(matches) - learned > lag * len(matches):
            for row in matches[learned:]:
                reward, weight, time = events.rewards[row], events.weights[row], int(events.times[row])
                online.add(logged[row], events.contexts[row], reward, weight, time)
            learned = len(matches)
        if start - told >= _MOST_AHEAD:
            progress(start - told)
            told = start
    progress(len(log) - told)
    return np.array(matches, np.int64)


def _next_picks(online: OnlineModel, log: ChoiceLog, policy: Policy, start: int, stop: int) -> Sequence[str]:
    """The choices for one or more rows from `start`. They hold up to the first match, which is learned."""
    listed, offer = log.candidates, log.offers[start] if log.offers else None
    if policy.kind is not None and stop - start < _WORTH_A_BLOCK and not (offer and listed):
        names, contexts, each = (listed and listed.of_row(start)) or None, log.events.contexts[start], 1
        if names and listed and listed.contexts is not None:
            contexts, each = listed.contexts[listed.starts[start] : listed.starts[start + 1]], len(names)
        if offer:  # its contexts are made from the visitor and each item
            contexts, each = contexts[:0], 0
        visitor, name = offer.visitor if offer else None, log.request_id(start)
        if answer := online.decide(policy, contexts.ravel(), names, name, each=each, visitor=visitor):
            return answer[:1]
    choices = online.scorer(with_totals=policy.uses_totals).choose(
        log.requests(np.arange(start, stop)), policy
    )
    return [choices.names[code] for code in choices.codes]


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
