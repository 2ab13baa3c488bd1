"""All that the lift needs to know of an experiment's two groups, in a form that merges and is bounded."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data import packing
from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.events import MAX_METRICS
from linucb.evaluation.intervals import Moments

CONTROL, TREATMENT = "control", "treatment"
BUCKETS = 4096
SAMPLED_VISITORS = 2**15
_HELD_BACK = 1024  # rewards
# A visitor is capped who brings this many times as much as the one of this rank, once enough have any reward.
_WILD_FACTOR, _WILD_RANK, _ENOUGH_REWARDED = 20, 10, 50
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

    def unrewarded(self) -> Self:
        weights = np.diag([0.0, 1.0])
        return replace(self, buckets=weights @ self.buckets, singles=self.singles.mapped(weights))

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
    # The decisions with the largest rewards, which the groups, extremes and powers lack until it is known
    # whether to cap them. Each is a reward, a weight, a key and whether it is in the control group.
    held: Floats = field(default_factory=lambda: np.empty((0, 4)))
    # The same with each metric in place of the reward, and without who was assigned:
    metrics: Mapping[str, Self] = field(default_factory=dict)
    costs: frozenset[str] = frozenset()  # the metrics of which less is better

    @classmethod
    def of(
        cls,
        in_control: Bools,
        rewards: Floats,
        shares: Floats,
        keys: Ints,
        weights: Floats | None = None,
        metrics: Mapping[str, Floats] | None = None,
    ) -> Self:
        """For decisions with their final rewards; a page is one decision, with its total reward.

        `shares` are the control shares, below 1, with 0 where unknown. `keys` are from `visitor_keys`.
        """
        if not len(rewards):
            return cls()
        # Where the share has changed, this keeps both groups' means about the same days.
        chances = np.where(shares > 0, np.where(in_control, shares, 1 - shares), 1.0)
        weights = 1 / chances if weights is None else weights / chances
        unnamed: Counter[tuple[float, bool]] = Counter()
        for side in (True, False):
            values, counts = np.unique(shares[(keys == 0) & (in_control == side)], return_counts=True)
            unnamed.update({(s, side): n for s, n in zip(values.tolist(), counts.tolist(), strict=True)})
        sample = _least(np.column_stack([keys, shares, in_control])[keys > 0])
        rest = weights, keys, in_control
        whole = cls._of_rows(rewards, *rest)
        by_metric = {name: cls._of_rows(values, *rest) for name, values in (metrics or {}).items()}
        return replace(whole, unnamed=unnamed, sample=sample, metrics=by_metric)

    @classmethod
    def _of_rows(cls, *columns: Floats | Ints | Bools) -> Self:
        return cls(held=np.column_stack(columns))._holding(_HELD_BACK)

    def of_metric(self, name: str) -> Self:
        return replace(self._metric(name), unnamed=self.unnamed, sample=self.sample)

    def _metric(self, name: str) -> Self:
        """One that these decisions never had is 0 for each."""
        if name in self.metrics:
            return self.metrics[name]
        control, treatment = self.control.unrewarded(), self.treatment.unrewarded()
        return type(self)(control, treatment, self.extremes and (0.0, 0.0), held=self.held * [0, 1, 1, 1])

    def _holding(self, count: int) -> Self:
        """With all that is held added to the groups, but for that many."""
        if len(self.held) <= count:
            return self
        rows = self.held[np.argsort(-np.abs(self.held[:, 0]), kind="stable")]
        rewards, weights, keys, in_control = rows[count:].T
        control, treatment = (
            Group.of(rewards[m], weights[m], keys[m].astype(np.int64))
            for m in (in_control > 0, in_control == 0)
        )
        extremes = (*self.extremes, float(rewards.min()), float(rewards.max()))
        return replace(
            self,
            control=self.control + control,
            treatment=self.treatment + treatment,
            extremes=(min(extremes), max(extremes)),
            powers=self.powers + np.array([np.abs(rewards).sum(), rewards @ rewards]),
            held=rows[:count].copy(),
        )

    def capped(self) -> tuple[Self, list[float], float]:
        """The sums with nothing held, the totals of the visitors who were capped, and the cap.

        The cap is the largest total of the others. It is blind to the groups, so it favours neither.
        """
        sizes, keys = np.abs(self.held[:, 0]), self.held[:, 2]
        who = np.unique(np.where(keys > 0, keys, -1 - np.arange(len(keys))), return_inverse=True)[1]
        totals = np.bincount(who, sizes)
        if np.count_nonzero(totals) < _ENOUGH_REWARDED:
            return self._holding(0), [], 0.0
        peaks = np.zeros(len(totals))
        np.maximum.at(peaks, who, sizes)
        # One who only comes often has as many more decisions, and so does not move a mean.
        wild = (totals > _WILD_FACTOR * np.sort(totals)[-_WILD_RANK]) & (peaks > np.sort(peaks)[-_WILD_RANK])
        cap, held = float(totals[~wild].max()), self.held.copy()
        rows = wild[who]
        held[rows, 0] *= np.minimum(1.0, cap / totals[who[rows]])
        return replace(self, held=held)._holding(0), totals[wild & (totals > cap)].tolist(), cap

    def __add__(self, other: Self) -> Self:
        extremes = (*self.extremes, *other.extremes)
        names = [*{**self.metrics, **other.metrics}][:MAX_METRICS]
        return type(self)(
            self.control + other.control,
            self.treatment + other.treatment,
            extremes and (min(extremes), max(extremes)),
            self.powers + other.powers,
            self.unnamed + other.unnamed,
            _least(np.vstack([self.sample, other.sample])),
            np.vstack([self.held, other.held]),
            {name: self._metric(name) + other._metric(name) for name in names},
            self.costs.difference(other.metrics) | other.costs,
        )._holding(_HELD_BACK)

    @property
    def decisions(self) -> int:
        return self.control.decisions + self.treatment.decisions + len(self.held)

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
                "metrics": {name: b64encode(own.to_bytes()).decode() for name, own in self.metrics.items()},
                "costs": sorted(self.costs),
            },
            powers=self.powers,
            sample=self.sample,
            held=self.held,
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
        sums = cls(control, treatment, tuple(stored["extremes"]), stored["powers"], unnamed, stored["sample"])
        metrics = {name: cls.from_bytes(b64decode(text)) for name, text in stored.get("metrics", {}).items()}
        costs = frozenset(stored.get("costs", ()))
        return replace(sums, held=stored.get("held", sums.held), metrics=metrics, costs=costs)


_MOMENTS = "first", "second", "third"


def _least(rows: Floats) -> Floats:
    """The distinct rows with the least keys, which are a uniform sample however often a visitor came."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    for again in (True, False):
        rows = rows[np.append(True, (rows[1:] != rows[:-1]).any(axis=1))[: len(rows)]]
        rows = rows[np.lexsort(rows.T[::-1])] if again else rows
    return rows[:SAMPLED_VISITORS]
