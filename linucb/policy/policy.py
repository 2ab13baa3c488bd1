"""The policies, and their settings. `choice.py` carries them out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Floats, Ints
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.requests import taken
from linucb.errors import UsageError
from linucb.policy.control import Control, make_control

Alpha = float | Literal["theory", "auto"]


GREEDY, OPTIMISTIC, THOMPSON, COUNTING, UNIFORM = range(5)
_REMEMBERED = ("policy", "alpha", "epsilon", "horizon", "delta")


class Rule(NamedTuple):
    """A policy as the numbers that the scorer's loop takes."""

    kind: int
    alpha: float  # in units of the `reward_scale`, if `auto`
    auto: bool
    theory: float  # 2 · horizon / delta, where alpha follows from that and the number of arms; or 0
    epsilon: float


@dataclass(frozen=True)
class Policy:
    """Follows its own rule, except for a share `epsilon` of requests, which get any candidate."""

    name: ClassVar[str]
    uses_alpha: ClassVar[bool] = True
    auto_alpha: ClassVar[float] = 1.3  # in units of the `reward_scale`
    kind: ClassVar[int]

    alpha: Alpha = "auto"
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

    @property
    def rule(self) -> Rule:
        alpha = self.auto_alpha if isinstance(self.alpha, str) else float(self.alpha)
        theory = 2 * (self.horizon or 0) / self.delta if self.alpha == "theory" else 0.0
        return Rule(self.kind, alpha, self.alpha == "auto", theory, float(self.epsilon))

    def alpha_for(self, arm_count: int) -> float:
        """Where it is "auto", the multiple of the `reward_scale`."""
        rule = self.rule
        return math.sqrt(math.log(rule.theory * arm_count) / 2) if rule.theory else rule.alpha

    def without_control(self) -> Self:
        return replace(self, control=None)

    @property
    def always_draws(self) -> bool:
        return bool(self.epsilon) or self.kind in (THOMPSON, UNIFORM)

    def draw(self, event_id: str, slot: int = 0) -> float:
        """A number in [0, 1) that depends on the seed, the event id and the slot alone."""
        key = f"{event_id}\0{slot}" if slot else event_id
        return (xxh3_64_intdigest(key.encode(), int(self.seed) % 2**64) >> 11) / 2**53

    def draws(self, ids: Sequence[str], rows: Ints, slots: int) -> Floats:
        """(rows, slots): each `draw` for the pages with those ids."""
        names, draws = taken(ids, rows), np.empty((len(rows), slots))
        for slot in range(slots):
            keys = map(str.encode, [f"{name}\0{slot}" for name in names] if slot else names)
            hashes = map(xxh3_64_intdigest, keys, repeat(int(self.seed) % 2**64))
            draws[:, slot] = (np.fromiter(hashes, np.uint64, len(rows)) >> 11) / 2**53
        return draws


class LinUCB(Policy):
    """Takes the largest mean + α·width."""

    name = "linucb"
    kind = OPTIMISTIC


class EpsilonGreedy(Policy):
    name = "epsilon-greedy"
    kind = GREEDY
    uses_alpha = False


class Thompson(Policy):
    """Each candidate is chosen as often as a draw from its N(mean, (α·width)²) would be the largest."""

    name = "thompson"
    kind = THOMPSON
    auto_alpha = 0.8


class UCB1(Policy):
    """Ignores the context, and goes by each arm's average reward and count."""

    name = "ucb1"
    kind = COUNTING
    auto_alpha = 0.65


class Random(Policy):
    name = "random"
    kind = UNIFORM
    uses_alpha = False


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
    alpha = "auto" if alpha is None else alpha
    delta = 0.05 if delta is None else delta
    return kind(alpha, epsilon, seed, horizon, delta, make_control(control, control_policy, control_by))


def remembered(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's `Settings.policy`, once it is `given` these options, of which None is no value.

    What it had `stored` stays, unless that is replaced or does not suit the new policy.
    """
    new = {name: given[name] for name in _REMEMBERED if given.get(name) is not None}
    policy = new.get("policy", stored.get("policy", LinUCB.name))
    stale: set[str] = set()
    if "alpha" in new or (stored.get("alpha") == "theory" and policy != LinUCB.name):
        stale |= {"alpha", "horizon", "delta"}
    if policy == Random.name:
        stale.add("epsilon")
    kept = {name: value for name, value in stored.items() if name not in stale} | new
    # JSON takes none of NumPy's numbers.
    return {name: np.asarray(kept[name]).item() for name in _REMEMBERED if name in kept}


def policy_for(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Policy:
    """The policy of the `given` options, with a model's `stored` ones for those that are None."""
    options = {name: value for name, value in given.items() if value is not None} | remembered(stored, given)
    return make_policy(options.pop("policy", LinUCB.name), **options)
