"""The estimates of a policy's value, with their intervals."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from linucb.data.arrays import Floats
from linucb.evaluation.intervals import Estimate, ratio_interval
from linucb.evaluation.sums import (
    ONE,
    REWARD,
    ROBUST,
    UNCLIPPED,
    UNLEARNED,
    UNLEARNED_WEIGHTED,
    WEIGHT,
    WEIGHTED,
    Span,
    Sums,
)

_ROUNDING = 1e-6
# A chance this small is the tail of a normal curve, and no choice that the policy makes.
_NO_WEIGHT = 1e-30


class Estimators:
    """Each interval allows for one more event, with the heaviest weight and the best or worst reward.

    It also allows any reward for the `unseen` share of the policy's choices.
    """

    def __init__(self, sums: Sums, untried: float = 0.0) -> None:
        """`untried` is the share of the policy's choices that go to arms which the log never shows."""
        self._sums, self._untried = sums, untried
        low, high = sums.rewards
        # A log without a single click says nothing of a reward's size, so it is taken to be a click's.
        self._rewards = sums.rewards if low < high else sums.rewards.including(Span(0.0, 1.0))
        self._heaviest = max(sums.heaviest, 1.0)
        self._matched = sums.total(WEIGHT) > _NO_WEIGHT

    @property
    def effective_sample_size(self) -> float:
        return self._sums.total(WEIGHT) ** 2 / self._sums.squares if self._matched else 0.0

    @property
    def slots(self) -> list[dict[str, float]]:
        """From the top of the page."""
        return [
            {
                "events": int(count),
                "effective_sample_size": weight**2 / squares if weight > _NO_WEIGHT else 0.0,
                "mean_weight": weight / size if size else 0.0,
            }
            for count, size, weight, squares in self._sums.by_slot.tolist()
        ]

    def per_page(self, estimate: Estimate) -> Estimate:
        """From the mean of a slot to that of a whole page."""
        sizes = self._sums.by_slot[:, 1]
        slots = float(sizes.sum() / (sizes[0] or sizes.sum()))
        return Estimate(
            estimate.value and estimate.value * slots, estimate.low * slots, estimate.high * slots
        )

    def mean_weight(self, confidence: float = 0.95) -> Estimate:
        """Before clipping. It is 1 in expectation if the propensities are true and cover the policy."""
        return self._mean(UNCLIPPED, 0.0, max(self._sums.heaviest_unclipped, 1.0), confidence)

    @cached_property
    def uncovered(self) -> float:
        """At most this share of the policy's choices is missing from the log, if any is seen to be."""
        weight = self.mean_weight()
        return min(1.0, max(self._untried, 1 - weight.low if weight.high < 1 - _ROUNDING else 0.0))

    @cached_property
    def unseen(self) -> float:
        """The share that is `uncovered`, or that clipping has cut off."""
        if not self._sums.clipped:
            return self.uncovered
        cut = self._mean(UNCLIPPED - WEIGHT, 0.0, self._sums.heaviest_unclipped - self._sums.heaviest)
        left = self._mean(WEIGHT, 0.0, self._heaviest)
        return min(1.0, max(self.uncovered, min(self.uncovered + cut.high, 1 - left.low)))

    @cached_property
    def logged(self) -> Estimate:
        pivot = self._sums.pivot
        return _moved(self._mean(REWARD, self._rewards.low - pivot, self._rewards.high - pivot), pivot)

    @property
    def ips(self) -> Estimate:
        low, high = self._rewards.including(Span(0.0, 0.0))
        found = self._mean(WEIGHTED + self._sums.pivot * WEIGHT, self._heaviest * low, self._heaviest * high)
        return Estimate(found.value, found.low + self.unseen * low, found.high + self.unseen * high)

    @property
    def snips(self) -> Estimate:
        if not self._matched:
            return Estimate(None, *self._rewards)
        pivot = self._sums.pivot
        extremes = [(self._heaviest * (reward - pivot), self._heaviest) for reward in self._rewards]
        return _mixed(_moved(self._ratio(WEIGHTED, WEIGHT, extremes), pivot), self.unseen, self._rewards)

    @property
    def dr(self) -> Estimate:
        means, pivot = self._sums.means, self._sums.pivot
        under, over = min(0.0, self._rewards.low - means.high), max(0.0, self._rewards.high - means.low)
        low, high = means.low + self._heaviest * under, means.high + self._heaviest * over
        found = _moved(self._mean(ROBUST, low - pivot, high - pivot), pivot)
        return Estimate(found.value, found.low + self.unseen * under, found.high + self.unseen * over)

    def difference(self, unseen: float, learned: float = 0.0) -> Estimate:
        """SNIPS less the logged value. They share their events, so much of their noise cancels.

        `learned` is the share of the suspect events to take out of the model.
        """
        weight = (1 - learned) * WEIGHT + learned * UNLEARNED
        weighted = (1 - learned) * WEIGHTED + learned * UNLEARNED_WEIGHTED
        return self._gain((weighted, weight), (REWARD, ONE), 1.0, unseen)

    def over(self, baseline: "Estimators", unseen: float) -> Estimate:
        """For `Evidence.paired`: SNIPS less the baseline's. Where both choose alike, the noise cancels."""
        low, high = self._rewards
        if not baseline._matched:
            return Estimate(None, low - high, high - low)
        found = self._gain((WEIGHTED, WEIGHT), (UNLEARNED_WEIGHTED, UNLEARNED), baseline._heaviest, unseen)
        return _mixed(found, baseline.unseen, Span(low - high, high - low))

    def _gain(
        self, ratio: tuple[Floats, Floats], base: tuple[Floats, Floats], base_heaviest: float, unseen: float
    ) -> Estimate:
        """One ratio of sums less another."""
        sums, (weighted, weight) = self._sums, ratio
        level = sums.total(base[0]) / sums.total(base[1])
        gains = Span(*(reward - sums.pivot - level for reward in self._rewards))
        if sums.total(weight) <= _NO_WEIGHT:
            return Estimate(None, *gains)
        mean_weight = sums.total(weight) / sums.total(base[1])
        # The last part sums to 0, and brings in how each event moves the base.
        gain = weighted - level * weight - mean_weight * (base[0] - level * base[1])
        extremes = [(self._heaviest * g, self._heaviest) for g in gains] + [
            (-mean_weight * base_heaviest * g, 0.0) for g in gains
        ]
        return _mixed(self._ratio(gain, weight, extremes), unseen, gains)

    def _mean(self, term: Floats, low: float, high: float, confidence: float = 0.95) -> Estimate:
        return self._ratio(term, ONE, [(low, 1.0), (high, 1.0)], confidence)

    def _ratio(
        self, above: Floats, below: Floats, extremes: Sequence[tuple[float, float]], confidence: float = 0.95
    ) -> Estimate:
        sums, terms = self._sums, np.array([above, below])
        if sums.buckets is not None:  # the one more draw may also be a visitor like the most extreme
            draws = terms @ sums.buckets
            residuals = draws[0] - sums.total(above) / sums.total(below) * draws[1]
            extremes = [*extremes, *draws[:, [residuals.argmin(), residuals.argmax()]].T.tolist()]
        return ratio_interval(sums.moments.mapped(terms), extremes, confidence)


def _moved(estimate: Estimate, by: float) -> Estimate:
    assert estimate.value is not None
    return Estimate(estimate.value + by, estimate.low + by, estimate.high + by)


def _mixed(estimate: Estimate, share: float, span: Span) -> Estimate:
    """The interval when that share of the choices may be worth anything in the span."""
    value, low, high = estimate
    return Estimate(value, low - share * max(0.0, low - span.low), high + share * max(0.0, span.high - high))
