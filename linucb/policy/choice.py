"""From the candidates' probabilities to a choice, a page and a ranking, in NumPy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.data.decisions import Choices
from linucb.policy.arrays import Outcome
from linucb.policy.lineups import Lineup
from linucb.policy.policy import Policy, Ratings, tie_floor


class Rated(NamedTuple):
    """Requests with equally many candidates, which are in order of name."""

    rows: Ints  # (n,) places in the block of requests
    names: Sequence[str]  # in order
    codes: Ints  # (n, candidates) places in `names`
    ratings: Ratings
    probabilities: Floats  # (n, candidates)
    arm_count: int
    policy: Policy  # tuned to the model

    def take(self, members: Ints) -> "Rated":
        ratings = Ratings(*(values[members] for values in self.ratings))
        return self._replace(
            rows=self.rows[members],
            codes=self.codes[members],
            ratings=ratings,
            probabilities=self.probabilities[members],
        )

    def without(self, picks: Ints) -> "Rated":
        """For the next slot of each page: the policy chooses again, among the candidates that are left."""
        left = np.arange(self.codes.shape[1]) != picks[:, None]
        codes, *values = (array[left].reshape(len(picks), -1) for array in (self.codes, *self.ratings))
        ratings = Ratings(*values)
        return self._replace(
            codes=codes, ratings=ratings, probabilities=self.policy.probabilities(ratings, self.arm_count)
        )

    def by(self, preferences: Floats) -> "Rated":
        """For a baseline, which takes the most preferred candidate whatever the model says."""
        policy, ratings = (
            Policy(seed=self.policy.seed),
            self.ratings._replace(scores=np.broadcast_to(preferences, self.codes.shape)),
        )
        chances = policy.probabilities(ratings, self.arm_count)
        return self._replace(ratings=ratings, probabilities=chances, policy=policy)


def _pick(rated: Rated, ids: Sequence[str], slot: int = 0) -> Ints:
    """Lay the probabilities end to end, and take the candidate on which the request's draw falls."""
    probabilities = rated.probabilities
    picks: Ints = probabilities.argmax(axis=1)
    open_ = np.flatnonzero(probabilities[np.arange(len(picks)), picks] < 1)
    if len(open_):
        draws = rated.policy.draws(ids, rated.rows[open_], [slot])[:, 0]
        ends = probabilities[open_].cumsum(axis=1)
        picks[open_] = (ends[:, :-1] <= (draws * ends[:, -1])[:, None]).sum(axis=1)
    return picks


def decided(rated: Rated, drawn: Rated, ids: Sequence[str], slots: int, top_k: int) -> Outcome:
    """Pages as they are `drawn`, with the ratings and the ranking of `rated`."""
    count, size = rated.codes.shape
    outcome, every = Outcome.of(count, slots, top_k), np.arange(count)
    drawn = drawn._replace(codes=np.broadcast_to(np.arange(size), (count, size)))
    for slot in range(min(slots, size)):
        picks = _pick(drawn, ids, slot)
        outcome.picks[:, slot], outcome.chances[:, slot] = (
            drawn.codes[every, picks],
            drawn.probabilities[every, picks],
        )
        if slot + 1 < min(slots, size):
            drawn = drawn.without(picks)
    order = outcome.ranked[:, :size]
    if top_k:
        order[:] = _order(rated, outcome.picks[:, 0])[:, :top_k]
    for place, values in enumerate(rated.ratings):
        outcome.ratings[:, place] = values[every, outcome.picks[:, 0]]
        outcome.ranked_ratings[:, :size, place] = values[every[:, None], order]
    return outcome


def _order(rated: Rated, picks: Ints) -> Ints:
    """Best first. Among tied candidates the chosen one leads, and the others follow by name."""
    scores = rated.ratings.scores
    order = np.argsort(-scores, axis=1, kind="stable")
    ordered = np.take_along_axis(scores, order, axis=1)
    tiers = np.zeros(scores.shape, np.int64)
    tiers[:, 1:] = (ordered[:, 1:] < tie_floor(ordered[:, :-1], rated.policy.unit)).cumsum(axis=1)
    return np.take_along_axis(order, np.lexsort((order, order != picks[:, None], tiers)), axis=1)


class Answers:
    """The outcomes of a block's lineups, gathered in the order of its requests."""

    def __init__(self, count: int, slots: int, top_k: int) -> None:
        self._all, self._names = Outcome.of(count, slots, top_k), list[str]()
        self._last: Sequence[str] = ()

    def add(self, lineup: Lineup, outcome: Outcome) -> None:
        if lineup.names is not self._last:
            self._names += lineup.names
        self._last, codes = lineup.names, lineup.codes + (len(self._names) - len(lineup.names))
        whole = len(lineup.rows) == len(self._all.picks)
        rows = slice(None) if whole else lineup.rows
        for name in ("picks", "ranked"):
            places = getattr(outcome, name)
            found = codes[0][places] if len(codes) == 1 else np.take_along_axis(codes, places, axis=1)
            found[:, codes.shape[1] :] = -1
            getattr(self._all, name)[rows] = found
        for name in ("chances", "ratings", "ranked_ratings"):
            getattr(self._all, name)[rows] = getattr(outcome, name)

    def choices(self, version: int, sizes: Ints | None, more: list[dict[str, Any]] | None) -> Choices:
        """With `sizes`, each has a page of that many slots."""
        found, names = self._all, self._names
        if len(names) > found.picks.size + found.ranked.size:  # keep only those that are used
            used = np.unique(np.concatenate([[-1], found.picks.ravel(), found.ranked.ravel()]))[1:]
            names = [names[code] for code in used.tolist()]
            for codes in (found.picks, found.ranked):
                codes[codes >= 0] = used.searchsorted(codes[codes >= 0])
        if sizes is not None:
            pages = zip(found.picks.tolist(), found.chances.tolist(), sizes.tolist(), strict=True)
            more = [
                {
                    **fields,
                    "slots": [
                        {"arm": names[c], "propensity": p}
                        for c, p in zip(codes[:size], chances, strict=False)
                        if c >= 0
                    ],
                }
                for fields, (codes, chances, size) in zip(more or [{}] * len(sizes), pages, strict=True)
            ]
        ranked, rated = (found.ranked, found.ranked_ratings) if found.ranked.shape[1] else (None, None)
        codes, chances, (scores, means, widths) = (
            found.picks[:, 0],
            found.chances[:, 0],
            found.ratings.T.copy(),
        )
        return Choices(
            names, codes.copy(), chances.copy(), scores, means, widths, ranked, rated, version, more or None
        )
