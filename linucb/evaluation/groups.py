"""All that the lift needs to know of an experiment's two groups, in a form that merges and is bounded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data import packing
from linucb.data.arrays import Bools, Floats, Ints
from linucb.evaluation.intervals import Moments

CONTROL, TREATMENT = "control", "treatment"
BUCKETS = 4096
SAMPLED_VISITORS = 2**15
_KEY_BITS = 52  # so that a float holds a key exactly
_KEY_SEED = 0x11F7  # a hash that whatever assigned the groups will not have used


def visitor_keys(visitors: Iterable[str | None]) -> Ints:
    """A number for each visitor, and 0 where a decision names none."""
    keys = (
        (xxh3_64_intdigest(name.encode(errors="backslashreplace"), _KEY_SEED) >> 64 - _KEY_BITS or 1)
        if name
        else 0
        for name in visitors
    )
    return np.fromiter(keys, np.int64)


@dataclass(frozen=True, eq=False)
class Group:
    """A visitor's decisions depend on each other, so they are summed in a bucket, and that is one draw.

    A decision that names no visitor is a draw by itself. A draw is a weighted reward and a weight.
    """

    decisions: int = 0
    heaviest: float = 0.0  # the largest weight of a decision
    buckets: Floats = field(default_factory=lambda: np.zeros((2, BUCKETS)))
    singles: Moments = field(default_factory=lambda: Moments.of(np.zeros((2, 0))))

    @classmethod
    def of(cls, rewards: Floats, weights: Floats, keys: Ints) -> Self:
        terms, named = np.array([weights * rewards, weights]), keys > 0
        buckets = [np.bincount(keys[named] % BUCKETS, term[named], BUCKETS) for term in terms]
        singles = Moments.of(terms[:, ~named])
        return cls(len(rewards), float(weights.max(initial=0.0)), np.array(buckets, np.float64), singles)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.decisions + other.decisions,
            max(self.heaviest, other.heaviest),
            self.buckets + other.buckets,
            self.singles + other.singles,
        )

    @property
    def moments(self) -> Moments:
        return self.singles + Moments.of(self.buckets)


@dataclass(frozen=True, eq=False)
class GroupSums:
    """`GroupSums()` is an experiment with no decisions yet. Adding is commutative and associative."""

    control: Group = field(default_factory=Group)
    treatment: Group = field(default_factory=Group)
    extremes: tuple[float, ...] = ()  # the least and the greatest reward
    powers: Floats = field(default_factory=lambda: np.zeros(2))  # Σ|reward| and Σreward²
    # Who was assigned, as (the control share or 0 if unknown, whether to the control group):
    unnamed: Counter[tuple[float, bool]] = field(default_factory=Counter)  # decisions with no visitor
    sample: Floats = field(default_factory=lambda: np.empty((0, 3)))  # after the key; of the least keys

    @classmethod
    def of(
        cls,
        in_control: Bools,
        rewards: Floats,
        shares: Floats,
        keys: Ints,
        weights: Floats | None = None,
    ) -> Self:
        """For decisions with their final rewards; a page is one decision, with its total reward.

        `shares` are the control shares, below 1, with 0 where unknown. `keys` are from `visitor_keys`.
        """
        if not len(rewards):
            return cls()
        # Where the share has changed, this keeps both groups' means about the same days.
        chances = np.where(shares > 0, np.where(in_control, shares, 1 - shares), 1.0)
        weights = 1 / chances if weights is None else weights / chances
        control, treatment = (Group.of(rewards[m], weights[m], keys[m]) for m in (in_control, ~in_control))
        unnamed: Counter[tuple[float, bool]] = Counter()
        for side in (True, False):
            values, counts = np.unique(shares[(keys == 0) & (in_control == side)], return_counts=True)
            unnamed.update({(s, side): n for s, n in zip(values.tolist(), counts.tolist(), strict=True)})
        return cls(
            control,
            treatment,
            (float(rewards.min()), float(rewards.max())),
            np.array([np.abs(rewards).sum(), rewards @ rewards]),
            unnamed,
            _least(np.column_stack([keys, shares, in_control])[keys > 0]),
        )

    def __add__(self, other: Self) -> Self:
        extremes = (*self.extremes, *other.extremes)
        return type(self)(
            self.control + other.control,
            self.treatment + other.treatment,
            extremes and (min(extremes), max(extremes)),
            self.powers + other.powers,
            self.unnamed + other.unnamed,
            _least(np.vstack([self.sample, other.sample])),
        )

    @property
    def decisions(self) -> int:
        return self.control.decisions + self.treatment.decisions

    @property
    def sampled_share(self) -> float:
        """Of the visitors, those in the `sample`."""
        return 1.0 if len(self.sample) < SAMPLED_VISITORS else float(self.sample[-1, 0]) / 2**_KEY_BITS

    def to_bytes(self) -> bytes:
        groups = self.control, self.treatment
        return packing.pack(
            {
                "groups": [(group.decisions, group.heaviest) for group in groups],
                "extremes": self.extremes,
                "unnamed": [(*assigned, count) for assigned, count in self.unnamed.items()],
            },
            powers=self.powers,
            sample=self.sample,
            buckets=np.array([group.buckets for group in groups]),
            **{name: np.array([getattr(g.singles, name) for g in groups]) for name in _MOMENTS},
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = packing.unpack(data)
        control, treatment = (
            Group(count, heaviest, stored["buckets"][i], Moments(*(stored[name][i] for name in _MOMENTS)))
            for i, (count, heaviest) in enumerate(stored["groups"])
        )
        unnamed = Counter({(share, side): count for share, side, count in stored["unnamed"]})
        return cls(control, treatment, tuple(stored["extremes"]), stored["powers"], unnamed, stored["sample"])


_MOMENTS = "first", "second", "third"


def _least(rows: Floats) -> Floats:
    """The distinct rows with the least keys, which are a uniform sample however often a visitor came."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    for again in (True, False):
        rows = rows[np.append(True, (rows[1:] != rows[:-1]).any(axis=1))[: len(rows)]]
        rows = rows[np.lexsort(rows.T[::-1])] if again else rows
    return rows[:SAMPLED_VISITORS]
