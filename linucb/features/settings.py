"""What a model remembers about how it was made, beside its arms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.limits import MAX_FEATURES
from linucb.data.values import Features
from linucb.errors import UsageError
from linucb.features.encoder import Encoder


@dataclass(frozen=True)
class Items:
    """An item table: features of the arms themselves, which are crossed with the context."""

    encoder: Encoder
    vectors: dict[str, list[float]]  # arm: its encoded features


@dataclass(frozen=True, eq=False)
class Catalogue:
    """One version of the items on offer."""

    items: Mapping[str, Features]  # in order of name
    version: str  # the path of a copy that never changes
    vectors: Mapping[str, list[float]]  # for a model with `Items`: the encoded features, of former items too


CONSTANT = "constant"  # the group of features that has a prior mean


@dataclass(frozen=True)
class Prior:
    """A learned prior, in place of one ridge for all features."""

    precisions: tuple[tuple[str, float], ...] = ()  # by group of features
    mean: float = 0.0  # of the constant's coefficient, which is what a new arm starts from
    events: int = 0  # how many the model had when it was learned

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(sorted(stored["precisions"].items())), stored["mean"], stored["events"])

    def to_json(self) -> dict[str, Any]:
        return {"precisions": dict(self.precisions), "mean": self.mean, "events": self.events}


class Penalty(NamedTuple):
    """The regression adds Σ precisions · (θ − means)² to its loss."""

    precisions: Floats
    means: Floats

    def of(self, theta: Floats) -> float:
        return float(self.precisions[: len(theta)] @ np.square(theta - self.means[: len(theta)]))


@dataclass(frozen=True)
class Settings:
    encoder: Encoder = field(default_factory=Encoder)
    ridge: float = 1.0
    half_life: int | None = None  # microseconds
    arm_ttl: int | None = None  # microseconds
    columns: dict[str, str] = field(default_factory=dict)  # standard field: the column that held it
    items: Items | None = None
    retired: tuple[str, ...] = ()  # arms that are never chosen, sorted; they are still learned
    rewards: dict[str, Any] = field(default_factory=dict)  # the options that its rewards were read with
    prior: Prior | None = None  # under --ridge auto
    # The policy options that it was given. They change nothing that is learned.
    policy: dict[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if not (math.isfinite(self.ridge) and 1e-100 <= self.ridge <= 1e100):
            raise UsageError(f"the ridge must be a positive number, not {self.ridge}")
        if self.half_life == 0 or self.arm_ttl == 0:
            raise UsageError("a half-life or an arm's time to live must be longer than 0")
        if self.arm_ttl and self.shared_only:
            raise UsageError("a shared-only model keeps nothing for an arm, so it takes no --arm-ttl")
        if self.items and self.encoder.own + self.shared_count > MAX_FEATURES:
            raise UsageError(
                f"{self.items.encoder.dimension:,} item features crossed with {self.encoder.own:,} features "
                f"pass the limit of {MAX_FEATURES:,} in all; leave columns out of the item table"
            )

    @cached_property
    def penalty(self) -> Penalty:
        """For each feature of a context, and then of β's crossed ones."""
        groups = self.encoder.groups + ["items"] * (self.item_encoder.dimension * self.encoder.own)
        if self.prior is None:
            return Penalty(np.full(len(groups), self.ridge), np.zeros(len(groups)))
        known = dict(self.prior.precisions)
        usual = known.get(CONSTANT, 1.0) if known else 1.0
        means = np.array([self.prior.mean * (group == CONSTANT) for group in groups], np.float64)
        return Penalty(np.array([known.get(group, usual) for group in groups], np.float64), means)

    def with_ridge(self, ridge: float | str | None) -> Self:
        """A number, "auto" for a learned prior, or None for no change."""
        if ridge == "auto":
            return replace(self, ridge=1.0, prior=self.prior or Prior())
        if isinstance(ridge, str):
            raise UsageError(f"the ridge must be a positive number or 'auto', not {ridge!r}")
        return self if ridge is None else replace(self, ridge=float(ridge), prior=None)

    @property
    def given_ridge(self) -> float | str:
        return "auto" if self.prior else self.ridge

    @property
    def shared_only(self) -> bool:
        return self.encoder.cross is not None

    @property
    def item_encoder(self) -> Encoder:
        """It has no terms where there is no item table."""
        return self.items.encoder if self.items else Encoder()

    @property
    def item_vectors(self) -> Mapping[str, list[float]]:
        return self.items.vectors if self.items else {}

    @property
    def shared_count(self) -> int:
        """The length of β."""
        return self.encoder.dimension - self.encoder.own + self.item_encoder.dimension * self.encoder.own

    @property
    def needs_times(self) -> bool:
        return bool(self.half_life or self.arm_ttl)

    @property
    def feature_names(self) -> list[str]:
        """The names of θ's entries."""
        return self.encoder.names[: self.encoder.own]

    @property
    def shared_names(self) -> list[str]:
        """The names of β's entries."""
        crossed = [f"{item}*{feature}" for item in self.item_encoder.names for feature in self.feature_names]
        return self.encoder.names[self.encoder.own :] + crossed

    def with_slots(self, slots: int) -> Self:
        """With a position effect for pages of at least that many slots."""
        if slots - 1 <= self.encoder.positions:
            return self
        return replace(self, encoder=self.encoder.with_positions(slots - 1))

    def to_json(self) -> dict[str, Any]:
        stored = {
            "layout": self.encoder.to_json(),
            "ridge": self.ridge,
            "half_life": self.half_life,
            "arm_ttl": self.arm_ttl,
            "columns": self.columns,
            "items": self.items and {"layout": self.items.encoder.to_json(), "vectors": self.items.vectors},
        }
        optional = {
            "retired": list(self.retired),
            "rewards": self.rewards,
            "prior": self.prior and self.prior.to_json(),
            "policy": self.policy,
        }
        return stored | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields, table = dict(stored), stored["items"]
        fields["encoder"] = Encoder.of(**fields.pop("layout"))
        fields["items"] = table and Items(Encoder.of(**table["layout"]), table["vectors"])
        fields["retired"] = tuple(stored.get("retired", ()))
        fields["prior"] = Prior.from_json(stored["prior"]) if "prior" in stored else None
        return cls(**fields)
