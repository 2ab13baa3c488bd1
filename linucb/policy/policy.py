"""Policies: how a request's estimates become a probability for each candidate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Floats, Ints
from linucb.data.limits import MAX_MAGNITUDE, TIE
from linucb.data.requests import taken
from linucb.errors import UsageError
from linucb.policy.arrays import COUNTING, GREEDY, OPTIMISTIC, THOMPSON, UNIFORM, Rule
from linucb.policy.control import Control, make_control
from linucb.policy.thompson import winning_chances

Alpha = float | Literal["theory", "auto"]


class Estimates(NamedTuple):
    """What the model knows of the candidates of n requests. Arrays are (n, candidates)."""

    means: Floats
    widths: Floats
    weights: Floats  # how many events each candidate has had, weighted
    reward_sums: Floats
    total_weight: float  # over all arms of the model
    arm_count: int  # the model's arms, or the candidates if they are more


class Ratings(NamedTuple):
    """What a decision reports. Arrays are (n, candidates)."""

    scores: Floats
    means: Floats
    widths: Floats


@dataclass(frozen=True)
class Policy:
    """Follows its own rule, except for a share `epsilon` of requests, which get any candidate."""

    name: ClassVar[str]
    uses_alpha: ClassVar[bool] = True
    uses_totals: ClassVar[bool] = False  # reads the `weights` and `reward_sums` of its estimates
    auto_alpha: ClassVar[float] = 1.3  # in units of the `reward_scale`
    kind: ClassVar[int | None] = None  # for the compiled loops, if they know it

    alpha: Alpha = 1.0
    epsilon: float = 0.0
    seed: int = 0
    horizon: int | None = None
    delta: float = 0.05
    control: Control | None = None
    unit: float = 1.0  # scores that differ by less than `TIE` of this are tied

    def __post_init__(self) -> None:
        if self.alpha == "theory":
            if self.horizon is None or self.horizon < 1:
                raise UsageError(
                    "alpha 'theory' needs a horizon (--horizon): the number of rounds, 1 or more"
                )
            if not 0 < self.delta < 1:
                raise UsageError(f"delta must lie between 0 and 1, not {self.delta}")
        elif self.alpha != "auto" and not (
            isinstance(self.alpha, Real) and 0 <= float(self.alpha) <= MAX_MAGNITUDE
        ):
            raise UsageError(f"alpha must be 0 or more, 'auto' or 'theory', not {self.alpha!r}")
        if not 0 <= self.epsilon <= 1:
            raise UsageError(f"epsilon must be from 0 to 1, not {self.epsilon}")
        if not isinstance(self.seed, Integral):
            raise UsageError(f"the seed must be a whole number, not {self.seed!r}")

    def tuned(self, scale: float, noise: float) -> Self:
        """With a number in place of alpha "auto", for a model with this `reward_scale`."""
        return replace(self, alpha=self.auto_alpha * scale, unit=noise) if self.alpha == "auto" else self

    def rule(self, arm_count: int) -> Rule | None:
        if self.kind is None:
            return None
        alpha = self.auto_alpha if self.alpha == "auto" else self.alpha_for(arm_count)
        return Rule(self.kind, alpha, self.alpha == "auto", float(self.epsilon), float(self.unit))

    @property
    def always_draws(self) -> bool:
        return bool(self.epsilon) or self.kind in (THOMPSON, UNIFORM)

    def arguments(self) -> dict[str, Any]:
        """Those with which a `Bandit` has this policy."""
        given = {name: getattr(self, name) for name in ("alpha", "epsilon", "seed", "horizon")}
        given |= {"policy": self.name, "delta": self.delta if self.alpha == "theory" else None}
        if control := self.control:
            given |= {"control": control.share, "control_policy": control.baseline, "control_by": control.by}
        return given

    def alpha_for(self, arm_count: int) -> float:
        assert self.alpha != "auto", "only a `tuned` policy has a number for it"
        if self.alpha != "theory":
            return float(self.alpha)
        assert self.horizon is not None
        return math.sqrt(math.log(2 * self.horizon * arm_count / self.delta) / 2)

    def rate(self, estimates: Estimates) -> Ratings:
        return Ratings(estimates.means, estimates.means, estimates.widths)

    def probabilities(self, ratings: Ratings, arm_count: int) -> Floats:
        own = self._own_probabilities(ratings, arm_count)
        return (1 - self.epsilon) * own + self.epsilon / own.shape[1] if self.epsilon else own

    def _own_probabilities(self, ratings: Ratings, arm_count: int) -> Floats:
        tied = ratings.scores >= tie_floor(ratings.scores.max(axis=1, keepdims=True), self.unit)
        return np.asarray(tied / tied.sum(axis=1, keepdims=True))

    def draw(self, event_id: str) -> float:
        """A number in [0, 1) that depends on the seed and the event id alone."""
        return (xxh3_64_intdigest(event_id.encode(), int(self.seed) % 2**64) >> 11) / 2**53

    def draws(self, ids: Sequence[str], rows: Ints, slots: Sequence[int]) -> Floats:
        """(rows, slots): `draw` for these slots of the pages with those ids."""
        names, draws = taken(ids, rows), np.empty((len(rows), len(slots)))
        for column, slot in enumerate(slots):
            keys = map(str.encode, [f"{name}\0{slot}" for name in names] if slot else names)
            hashes = map(xxh3_64_intdigest, keys, repeat(int(self.seed) % 2**64))
            draws[:, column] = (np.fromiter(hashes, np.uint64, len(rows)) >> 11) / 2**53
        return draws


def tie_floor(best: Floats, unit: float = 1.0) -> Floats:
    """The lowest score that ties with `best`, which may be infinite."""
    return np.asarray(best - TIE * np.clip(np.abs(best), unit, np.finfo(float).max))


class LinUCB(Policy):
    name = "linucb"
    kind = OPTIMISTIC

    def rate(self, estimates: Estimates) -> Ratings:
        scores = estimates.means + self.alpha_for(estimates.arm_count) * estimates.widths
        return Ratings(scores, estimates.means, estimates.widths)


class EpsilonGreedy(Policy):
    name = "epsilon-greedy"
    kind = GREEDY
    uses_alpha = False


class Thompson(Policy):
    """Each candidate is chosen as often as a draw from its N(mean, (α·width)²) would be the largest."""

    name = "thompson"
    kind = THOMPSON
    auto_alpha = 0.8

    def _own_probabilities(self, ratings: Ratings, arm_count: int) -> Floats:
        spreads = self.alpha_for(arm_count) * ratings.widths
        certain = spreads.max(axis=1) <= TIE * np.maximum(self.unit, np.abs(ratings.means).max(axis=1))
        probabilities = super()._own_probabilities(ratings, arm_count)
        probabilities[~certain] = winning_chances(ratings.means[~certain], spreads[~certain])
        return probabilities


class UCB1(Policy):
    """Ignores the context: average reward + α·√(ln t / n). An unseen arm's score is infinite."""

    name = "ucb1"
    kind = COUNTING
    auto_alpha = 0.65
    uses_totals = True

    def rate(self, estimates: Estimates) -> Ratings:
        seen = estimates.weights > 1e-100
        weights = np.where(seen, estimates.weights, 1.0)
        means = np.where(seen, estimates.reward_sums / weights, 0.0)
        widths = np.sqrt(math.log(max(estimates.total_weight, 1.0)) / weights)
        scores = means + self.alpha_for(estimates.arm_count) * widths
        return Ratings(np.where(seen, scores, np.inf), means, np.where(seen, widths, np.inf))


class Random(Policy):
    name = "random"
    kind = UNIFORM
    uses_alpha = False

    def _own_probabilities(self, ratings: Ratings, arm_count: int) -> Floats:
        return np.full(ratings.scores.shape, 1 / ratings.scores.shape[1])


POLICIES: dict[str, type[Policy]] = {
    policy.name: policy for policy in (LinUCB, EpsilonGreedy, Thompson, UCB1, Random)
}


def make_policy(
    name: str = "linucb",
    alpha: Alpha | None = None,
    epsilon: float | None = None,
    seed: int = 0,
    horizon: int | None = None,
    delta: float | None = None,
    *,
    control: float | None = None,
    control_policy: str | None = None,
    control_by: str | None = None,
) -> Policy:
    """The policy of that name, with the defaults for what is None."""
    if name not in POLICIES:
        raise UsageError(f"there is no policy {name!r}; choose from {', '.join(POLICIES)}")
    kind = POLICIES[name]
    if alpha == "theory" and kind is not LinUCB:
        raise UsageError(f"alpha 'theory' is a result about linucb, and does not hold for {name}")
    if alpha != "theory" and (horizon is not None or delta is not None):
        raise UsageError("horizon and delta only have a meaning with alpha 'theory'")
    if epsilon and kind is Random:
        raise UsageError("the random policy always explores, so it takes no epsilon")
    if epsilon is None:
        epsilon = 0.1 if kind is EpsilonGreedy else 0.0
    alpha, delta = 1.0 if alpha is None else alpha, 0.05 if delta is None else delta
    return kind(alpha, epsilon, seed, horizon, delta, make_control(control, control_policy, control_by))
