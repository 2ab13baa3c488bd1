"""The search for a half-life, a ridge, features and an alpha, one after the other.

The first three shape the regression, so they are judged by its squared error forward in time, to which every
event contributes. Alpha pays off only through what exploring teaches, so it is judged by replay. A setting
changes only where a candidate is clearly better than the one in force.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from linucb.data.arrays import Floats
from linucb.data.times import NO_TIME, UNITS
from linucb.errors import LinUCBError
from linucb.evaluation.ablation import Feature, features_of, without
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.forward import greedy_weights, period_starts, predictions
from linucb.evaluation.intervals import Estimate, Moments, ratio_interval
from linucb.evaluation.replay import replay, uniform_rows
from linucb.evaluation.verdict import BETTER, CANNOT_TELL, WORSE, side
from linucb.features.settings import Settings
from linucb.policy.policy import Alpha, LinUCB

MIN_EVENTS = 100
_RIDGES = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0, 10_000.0)
_HALF_LIVES = (1 / 3, 1 / 10, 1 / 30, 1 / 100)  # of the time that the log spans
_ALPHAS = (0.1, 0.3, 1.0, 3.0)  # in standard deviations of the rewards
_COURSES = 3  # of each replay, since a policy that explores little may be lucky in one
_MIN_MATCHES = 100
_LAG = 0.05


class Candidate(NamedTuple):
    value: Any
    score: float  # the mean squared error, or the mean reward
    gain: Estimate  # over the setting in force: that much less error, or more reward
    verdict: str


class Search(NamedTuple):
    start: Any  # the setting in force
    candidates: list[Candidate]
    chosen: Any
    rivals: Sequence[Any] = ()  # that the log cannot tell from the chosen one
    obstacle: str | None = None  # why nothing was tried


@dataclass(frozen=True)
class Tuning:
    """`leave_out` has the features' names for values, and has chosen a list of them."""

    validated: int  # events
    periods: int
    half_life: Search
    ridge: Search
    leave_out: Search
    alpha: Search
    reward_gain: Estimate | None  # of choosing by the mean, over the settings that were given
    fixed: list[str]  # features that are better left out, where no option can do that
    notices: list[str] = field(default_factory=list)


class Tuner:
    """`steps` says how often `run` will call `progress`, at most."""

    def __init__(self, log: ChoiceLog, seed: int = 0) -> None:
        self._given = self._log = log = log.in_order()
        self._seed, self._features = seed, features_of(log)
        self._starts = period_starts(log)
        if not len(self._starts) or (log.events.weights[self._starts[0] :] > 0).sum() < MIN_EVENTS:
            raise LinUCBError(
                f"{len(log):,} events are too few to tune on: {MIN_EVENTS} are needed after the first tenth"
            )
        rewards, later = log.events.rewards, slice(self._starts[0], None)
        if rewards.min() == rewards.max():
            raise LinUCBError(
                f"every reward is {rewards[0]:g}, so nothing can be tuned; check --reward-column and the join"
            )
        self._rewards, self._weights = rewards[later], log.events.weights[later]
        self._pages = log.tops[later].cumsum() - 1
        self._half_lives = _half_lives(log)
        self._ridges = () if log.settings.encoder.fitted and log.settings.shared_only else _RIDGES
        alphas = [_round(spreads * rewards.std()) for spreads in _ALPHAS]
        self._alphas: list[Alpha] = ["auto", *sorted([1.0, *(a for a in alphas if not 0.7 < a < 1.4)])]
        fits = (
            len({*self._half_lives, log.settings.half_life})
            + len({*self._ridges, log.settings.given_ridge})
            - 1
        )
        self.steps = fits + len(self._features) + 1 + _COURSES * len(self._alphas)

    def run(self, progress: Callable[[str], object] = lambda _: None) -> Tuning:
        """`progress` is told what has just been tried."""
        self._progress = progress
        self._errors = self._errors_of(self._log)
        progress("the settings given")
        settings = self._log.settings
        half_life = self._search("half-life", settings.half_life, self._half_lives, _with_half_life)
        if not self._half_lives:
            half_life = half_life._replace(obstacle="not every event has a timestamp, or all have the same")
        ridge = self._search("ridge", settings.given_ridge, self._ridges, Settings.with_ridge)
        if not self._ridges:
            ridge = ridge._replace(
                obstacle="a number would take a shared-only model's automatic encoding away"
            )
        leave_out, fixed = self._search_features()
        gain, notices = self._reward_gain(), []
        progress("the choices")
        if gain and side(gain) == WORSE:
            notices.append("the settings that predict best choose worse, so those that were given are kept")
            half_life, ridge = (search._replace(chosen=search.start) for search in (half_life, ridge))
            self._log, leave_out = self._given, leave_out._replace(chosen=[])
        alpha = self._search_alpha(notices)
        searches = half_life, ridge, leave_out, alpha
        return Tuning(len(self._rewards), len(self._starts), *searches, gain, fixed, notices)

    def _errors_of(self, log: ChoiceLog) -> Floats:
        return np.square(self._rewards - predictions(log, self._starts))

    def _gain(self, gaps: Floats, among: int = 1) -> Estimate:
        return _mean(gaps, self._weights, among, self._pages)

    def _candidate(self, value: Any, errors: Floats, among: int) -> Candidate:
        gain = self._gain(self._errors - errors, among)
        return Candidate(value, float(np.average(errors, weights=self._weights)), gain, side(gain))

    def _search(
        self, name: str, start: Any, values: Iterable[Any], change: Callable[[Settings, Any], Settings]
    ) -> Search:
        def changed(value: Any) -> ChoiceLog:
            return replace(self._log, settings=change(self._log.settings, value))

        errors = {start: self._errors}
        for value in values:
            if value not in errors:
                errors[value] = self._errors_of(changed(value))
                self._progress(name)
        among = max(1, len(errors) - 1)
        ordered = sorted(errors, key=lambda value: np.inf if value in (None, "auto") else value)
        candidates = [self._candidate(value, errors[value], among) for value in ordered]
        chosen = _best(candidates, start)
        rivals = [
            value
            for value, *_ in candidates
            if value != chosen and side(self._gain(errors[value] - errors[chosen], among)) != BETTER
        ]
        self._log, self._errors = changed(chosen), errors[chosen]
        return Search(start, candidates, chosen, rivals)

    def _search_features(self) -> tuple[Search, list[str]]:
        tried: list[tuple[Candidate, Feature]] = []
        for feature in self._features:
            errors = self._errors_of(without(self._log, [feature]))
            tried.append((self._candidate(feature.name, errors, len(self._features)), feature))
            self._progress("features")
        harmful = [f for c, f in sorted(tried, key=lambda pair: pair[0].score) if c.verdict == BETTER]
        dropped: list[Feature] = []
        for feature in harmful:
            # Of two that repeat each other either may go, but not both.
            if feature.optional and self._can_do_without([*dropped, feature]):
                errors = self._errors_of(log := without(self._log, [feature]))
                if self._weights @ errors < self._weights @ self._errors:
                    self._log, self._errors = log, errors
                    dropped.append(feature)
        unclear = [candidate.value for candidate, _ in tried if candidate.verdict == CANNOT_TELL]
        obstacle = None if tried else "the model has no feature that can be left out"
        search = Search([], [c for c, _ in tried], [feature.name for feature in dropped], unclear, obstacle)
        return search, [feature.name for feature in harmful if not feature.optional]

    def _can_do_without(self, features: list[Feature]) -> bool:
        own = self._given.settings.encoder.own
        left_out = sum(place < own for feature in features for place in feature.places)
        return left_out < own if left_out else len(features) < len(self._features)

    def _reward_gain(self) -> Estimate | None:
        """A lower error need not be better choices, as when all arms drift together."""
        if self._log.settings == self._given.settings and self._log.events is self._given.events:
            return None
        tuned, given = (greedy_weights(log, self._starts) for log in (self._log, self._given))
        if not (tuned @ self._weights and given @ self._weights):
            return None
        gaps = _shares(tuned, self._rewards, self._weights) - _shares(given, self._rewards, self._weights)
        return self._gain(gaps)

    def _search_alpha(self, notices: list[str]) -> Search:
        log = self._log.top_slots()
        try:
            rows, told = uniform_rows(log, self._seed)
        except LinUCBError as error:
            return Search("auto", [], "auto", obstacle=str(error).partition(". ")[0])
        notices += told
        log = log.take(rows)
        rewards, weights = log.events.rewards, log.events.weights
        lag = _LAG if log.settings.half_life else 0.0  # ageing a model may cost as much as solving it
        matched = np.zeros((len(self._alphas), _COURSES, len(log)), bool)
        for alpha, courses in zip(self._alphas, matched, strict=True):
            for number, course in enumerate(courses):
                course[replay(log, LinUCB(alpha, seed=self._seed + number), lag=lag)] = True
                self._progress("alpha")
        if (fewest := int((matched & (weights > 0)).sum(axis=2).min())) < _MIN_MATCHES:
            obstacle = f"a replay has only {fewest} matches, where {_MIN_MATCHES} are needed"
            return Search("auto", [], "auto", obstacle=obstacle)
        shares = [_shares(courses.mean(axis=0), rewards, weights) for courses in matched]
        means = np.array([[np.average(rewards[m], weights=weights[m]) for m in own] for own in matched])
        among, luck = len(shares) - 1, means.var(axis=1, ddof=1) / _COURSES

        def gain(one: int, other: int) -> Estimate:
            value, low, high = _mean(shares[one] - shares[other], weights, among)
            assert value is not None
            reach = float(ndtri(1 - 0.025 / among)) * (luck[one] + luck[other]) ** 0.5 * (one != other)
            below, above = np.hypot([value - low, high - value], reach).tolist()
            return Estimate(value, value - below, value + above)

        candidates = [
            Candidate(alpha, float(np.average(shares[i], weights=weights)), found := gain(i, 0), side(found))
            for i, alpha in enumerate(self._alphas)
        ]
        best = self._alphas.index(chosen := _best(candidates, "auto"))
        rivals = [a for i, a in enumerate(self._alphas) if i != best and side(gain(best, i)) != BETTER]
        return Search("auto", candidates, chosen, rivals)


def _with_half_life(settings: Settings, half_life: int | None) -> Settings:
    return replace(settings, half_life=half_life)


def _best(candidates: list[Candidate], start: Any) -> Any:
    better = [candidate for candidate in candidates if candidate.verdict == BETTER]
    return max(better, key=lambda candidate: candidate.gain.value or 0.0).value if better else start


def _mean(values: Floats, weights: Floats, among: int, pages: Any = None) -> Estimate:
    """With an interval such that `among` of them all hold, 95 times in 100."""
    unit, weights = float(np.abs(values).max()) or 1.0, weights / weights.max()
    terms = np.array([values / unit * weights, weights])
    if pages is not None:
        terms = np.array([np.bincount(pages, term) for term in terms])
    extremes = terms[:, [terms[0].argmin(), terms[0].argmax()]].T.tolist()
    value, low, high = ratio_interval(Moments.of(terms), extremes, 1 - 0.05 / among)
    assert value is not None
    return Estimate(unit * value, unit * low, unit * high)


def _shares(importance: Floats, rewards: Floats, weights: Floats) -> Floats:
    """Terms whose weighted mean is the self-normalised estimate, and whose spread is that of its error."""
    importance = importance / np.average(importance, weights=weights)
    value = np.average(importance * rewards, weights=weights)
    return np.asarray(value + importance * (rewards - value))


def _half_lives(log: ChoiceLog) -> list[int | None]:
    times = log.events.times
    if (times == NO_TIME).any() or not (span := int(times[-1] - times[0])):
        return []
    found: list[int | None] = [None]
    for length in (span * share for share in _HALF_LIVES):
        unit = max((unit for unit in UNITS.values() if 2 * unit <= length), default=min(UNITS.values()))
        found.append(max(1, round(_round(length / unit))) * unit)
    return found


def _round(value: float) -> float:
    return float(f"{value:.2g}")
