"""All that the estimators need to know of a log, in a form that merges and does not grow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.data.events import MAX_METRICS
from linucb.evaluation.groups import BUCKETS
from linucb.evaluation.intervals import Moments

# An event's terms, each times its event weight. `weight` is the importance weight, after any clipping.
# Rewards and the doubly robust term count from the `pivot`.
ONE, REWARD, WEIGHT, WEIGHTED, ROBUST, UNCLIPPED, UNLEARNED, UNLEARNED_WEIGHTED = _TERMS = np.eye(8)
_FROM_PIVOT = sum(
    np.outer(term, per_reward)
    for term, per_reward in (
        (REWARD, ONE),
        (WEIGHTED, WEIGHT),
        (ROBUST, ONE),
        (UNLEARNED_WEIGHTED, UNLEARNED),
    )
)


class Outcomes(NamedTuple):
    """Logged events as the estimators see them. Arrays are (n,)."""

    rewards: Floats
    propensities: Floats
    chances: Floats  # that the judged policy picks the logged arm
    unlearned_chances: Floats  # the same, with this event taken out of the model if it may be in it
    means: Floats  # the model's, for the logged arm
    expected: Floats  # the model's mean for what the judged policy picks
    event_weights: Floats  # above 0


class Pages(NamedTuple):
    """For each event that is a slot: its page, numbered from 0, and its place there."""

    pages: Ints
    slots: Ints


class Span(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, *arrays: Floats) -> Self:
        return cls(min(float(a.min()) for a in arrays), max(float(a.max()) for a in arrays))

    def including(self, other: Self) -> Self:
        return type(self)(min(self.low, other.low), max(self.high, other.high))

    @property
    def nearest_zero(self) -> float:
        return min(max(0.0, self.low), self.high)


@dataclass(frozen=True, eq=False)
class Sums:
    """Event weights count in units of the largest, so that their cubes stay within float64."""

    singles: Moments  # of the events, or pages, that name no visitor
    buckets: Floats | None  # (terms, BUCKETS): the others, summed by their visitors' keys
    squares: float  # of each event's or page's weight
    unit: float
    rewards: Span
    means: Span
    heaviest: float  # the largest event weight times importance weight
    heaviest_unclipped: float
    clipped: int  # events
    by_slot: Floats  # (slots, 4): the events, and the sums of event weights, of weights and of their squares
    metrics: Mapping[str, Self] = field(default_factory=dict)  # the same, with each in place of the reward

    @classmethod
    def of(
        cls,
        outcomes: Outcomes,
        clip: float | None = None,
        pages: Pages | None = None,
        visitors: Ints | None = None,
    ) -> Self:
        """A page's slots depend on each other, so they are summed, and count as one draw.

        So do the events of a visitor. `visitors` are from `visitor_keys`.
        """
        unit, span = float(outcomes.event_weights.max()), Span.of(outcomes.rewards)
        ones, rewards = outcomes.event_weights / unit, outcomes.rewards - span.nearest_zero
        unclipped = outcomes.chances / outcomes.propensities
        weights = np.minimum(unclipped, clip or np.inf)
        unlearned = np.minimum(outcomes.unlearned_chances / outcomes.propensities, clip or np.inf)
        robust = outcomes.expected - span.nearest_zero + weights * (outcomes.rewards - outcomes.means)
        terms = np.array(
            [
                np.ones(len(ones)),
                rewards,
                weights,
                weights * rewards,
                robust,
                unclipped,
                unlearned,
                unlearned * rewards,
            ]
        )
        terms *= ones
        slots = np.zeros(len(ones), np.int64) if pages is None else pages.slots
        by_slot = np.array(
            [np.bincount(slots, a) for a in (None, ones, ones * weights, (ones * weights) ** 2)]
        ).T
        keys = np.zeros(len(ones), np.int64) if visitors is None else visitors
        if pages is not None:
            terms = np.array([np.bincount(pages.pages, term) for term in terms])
            keys = keys[np.unique(pages.pages, return_index=True)[1]]
        singles, buckets = terms, None
        if (named := keys > 0).any():
            singles = terms[:, ~named]
            places = keys[named] % BUCKETS
            buckets = np.array([np.bincount(places, term, BUCKETS) for term in terms[:, named]], np.float64)
        return cls(
            Moments.of(singles),
            buckets,
            float(np.square(WEIGHT @ terms).sum()),
            unit,
            span,
            Span.of(outcomes.means, outcomes.expected),
            float((WEIGHT @ terms).max()),
            float((UNCLIPPED @ terms).max()),
            int((weights < unclipped).sum()),
            by_slot.astype(np.float64),
        )

    @cached_property
    def moments(self) -> Moments:
        """Of the independent draws."""
        return self.singles if self.buckets is None else self.singles + Moments.of(self.buckets)

    @property
    def draws(self) -> float:
        """How many independent draws of equal size the log is worth."""
        return self.total(ONE) ** 2 / float(ONE @ self.moments.second @ ONE)

    @property
    def pivot(self) -> float:
        """Powers of rewards that are all far from 0 would lose their differences to rounding."""
        return self.rewards.nearest_zero

    def total(self, term: Floats) -> float:
        return float(term @ self.moments.first)

    def of_metric(self, name: str) -> Self:
        """One that these events never had is 0 for each."""
        if name in self.metrics:
            return self.metrics[name]
        kept, zero = np.diag(ONE + WEIGHT + UNCLIPPED + UNLEARNED), Span(0.0, 0.0)
        buckets = None if self.buckets is None else kept @ self.buckets
        return replace(
            self, singles=self.singles.mapped(kept), buckets=buckets, rewards=zero, means=zero, metrics={}
        )

    def merge(self, other: Self) -> Self:
        """The sums of both sets of events. Commutative and associative, up to rounding."""
        unit, rewards = max(self.unit, other.unit), self.rewards.including(other.rewards)
        singles, buckets = [], None
        for part in (self, other):
            change = (_TERMS + (part.pivot - rewards.nearest_zero) * _FROM_PIVOT) * (part.unit / unit)
            singles.append(part.singles.mapped(change))
            if part.buckets is not None:
                buckets = change @ part.buckets + (0.0 if buckets is None else buckets)
        by_slot = np.zeros((max(len(self.by_slot), len(other.by_slot)), 4))
        for part in (self, other):
            by_slot[: len(part.by_slot)] += part.by_slot * (part.unit / unit) ** np.array([0, 1, 1, 2])
        names = sorted({*self.metrics, *other.metrics})[:MAX_METRICS]
        return type(self)(
            singles[0] + singles[1],
            buckets,
            sum(part.squares * (part.unit / unit) ** 2 for part in (self, other)),
            unit,
            rewards,
            self.means.including(other.means),
            max(part.heaviest * (part.unit / unit) for part in (self, other)),
            max(part.heaviest_unclipped * (part.unit / unit) for part in (self, other)),
            self.clipped + other.clipped,
            by_slot,
            {name: self.of_metric(name).merge(other.of_metric(name)) for name in names},
        )
