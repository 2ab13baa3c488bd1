"""Replay (Li, Chu, Langford and Wang 2011): a learning policy sees the logged events that it agrees with.

If each arm was logged with the same chance, every event matches with the same chance whatever the policy
picks, so the matches are what the policy would have met live. `uniformity` makes a log so.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from linucb.data.arrays import Floats, Ints, texts
from linucb.errors import LinUCBError
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.simulation import beginner, generator
from linucb.policy.policy import Policy
from linucb.policy.scorer import Scorer

_FALSE_ALARM = 1e-4  # the most often that a truly uniform log is refused
_ROUNDING = 0.05  # a log may hold 0.17 for 1/6
_FEWEST_MATCHES = 100
_THINNING = 0x7411  # a stream of random numbers that whatever wrote the log will not have used
_CLIPPED_AT = 3.0  # standard deviations; an outlier must not blunt the test


class Thinned(NamedTuple):
    rows: Ints  # the events to replay
    notices: list[str]


def uniform_rows(log: ChoiceLog, seed: int, clip: float | None = None, *, trusting: bool = False) -> Thinned:
    """The rows among which each event is as likely to match as any other, or a refusal.

    An event logged with the propensity p matches with the chance p. Keeping it with the chance floor / p,
    where the floor is the least propensity, makes that the same for all (rejection sampling). With `clip`,
    the floor is 1 / clip or more. With `trusting`, the logged arms are not tested.
    """
    even, logged, notices = 1 / log.choice_sizes, log.events.propensities, []
    chances = even if logged is None else logged
    ratios = chances / even
    claims_uniform = np.ptp(ratios) <= _ROUNDING * ratios.max()
    if not trusting:
        _check_support(1 / ratios)
        if claims_uniform:
            _check_uniform(log)
    if logged is None:
        notices.append("the log has no propensities, so its arms are taken to be uniformly random")
    floor = max(float(chances.min()), 1 / clip if clip else 0.0)
    if floor * len(log) < _FEWEST_MATCHES and floor < even.min() / 2 and clip is None:
        raise LinUCBError(
            f"replay needs uniform logging, and this log's propensities run from {floor:.3g} to "
            f"{chances.max():.3g}. Correcting for that would leave about {floor * len(log):.0f} matches in "
            f"{len(log):,} events. Use `linucb evaluate`, which weights every event, or accept some bias "
            f"with --clip {2 / even.min():.0f}"
        )
    rows = np.flatnonzero(generator(seed, _THINNING).random(len(log)) * chances < floor)
    if len(rows) < len(log):
        cause = (
            f"the logging was not uniform: propensities run from {chances.min():.3g} to {chances.max():.3g}"
        )
        if claims_uniform and np.ptp(sizes := log.choice_sizes):
            cause = f"events have {sizes.min():,} to {sizes.max():,} candidates, and fewer match more easily"
        notices.append(
            f"{cause}. Rejection sampling corrects for that, and keeps {len(rows):,} of {len(log):,} events"
        )
    if clipped := int((chances < floor).sum()):
        notices.append(
            f"{clipped:,} events have a weight above --clip {clip:g}, so the result leans towards the "
            "logging policy's favourites"
        )
    return Thinned(rows, notices)


def _check_support(weights: Floats) -> None:
    """The mean of 1 / (propensity · candidates) is the share of the candidates that had any chance."""
    share = float(weights.mean())
    if share + 4 * weights.std() / len(weights) ** 0.5 < 1 - _ROUNDING:
        raise LinUCBError(
            f"replay needs uniform logging, or at least a chance for every arm, but by the propensities only "
            f"about {share:.0%} of the arms had one in a typical event, and no correction can make up for "
            "that. If only some arms were allowed, log them as `candidates`; otherwise explore with --epsilon"
        )


def _check_uniform(log: ChoiceLog) -> None:
    """Refuse a log in which an arm was shown too often or too seldom: overall, or by time or a feature.

    Under uniform logging Σ x·(shown − chance) is a sum of independent terms with the mean 0, for any arm
    and any x that was fixed before the choice. Bernstein's inequality bounds it, even for rare features.
    """
    events, listed, count = log.events, log.candidates, len(log)
    arms = np.unique(texts([*log.arms, *(listed.names if listed else ())]))
    chances = 1 / log.choice_sizes
    shown = sparse.csr_array(
        (np.ones(count), (np.searchsorted(arms, texts(events.names))[events.codes], np.arange(count))),
        shape=(len(arms) + 1, count),
    )[:-1]
    offered = sparse.csr_array((len(arms), count))
    if listed:
        places = np.searchsorted(arms, texts(listed.names))[listed.codes]
        offered = sparse.csc_array((np.ones(len(places)), places, listed.starts), shape=offered.shape)
    unlisted = np.diff(listed.starts) == 0 if listed else np.ones(count, bool)
    in_every_choice = np.isin(arms, texts(log.arms))

    def over_offers(values: Floats) -> Floats:
        return np.asarray(offered @ values + in_every_choice * values[unlisted].sum())

    probes = {"overall": np.ones(count), "as time goes on": _standardized(np.arange(count, dtype=np.float64))}
    # A context that was given for each candidate follows from the arm, so it says nothing about the choice.
    features = (
        [] if log.asked.visitors or (listed and listed.contexts is not None) else log.settings.encoder.names
    )
    level = np.log(2 * len(arms) * (len(probes) + len(features)) / _FALSE_ALARM)
    for place, name in enumerate([*probes, *features], -len(probes)):
        x = probes[name] if place < 0 else _standardized(events.contexts[:, place])
        surplus = shown @ x - over_offers(x * chances)
        variance = over_offers(x**2 * chances * (1 - chances))
        slack = level * np.abs(x).max() / 3
        excess = np.abs(surplus) - slack - np.sqrt(slack**2 + 2 * level * variance)
        if excess.max() > 1e-9:
            worst = int(excess.argmax())
            how = name if place < 0 else f"as {name!r:.60} grows"
            raise LinUCBError(
                f"replay needs uniform logging, but the arm {arms[worst]!r:.60} is shown "
                f"{'more' if surplus[worst] > 0 else 'less'} often {how} than chance allows. Name the true "
                "propensities with --propensity-column, or log each event's `candidates`; --assume-uniform "
                "replays the log as it is"
            )


def _standardized(column: Floats) -> Floats:
    centred = column - column.mean()
    return np.asarray(np.clip(centred / (centred.std() or 1.0), -_CLIPPED_AT, _CLIPPED_AT))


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
