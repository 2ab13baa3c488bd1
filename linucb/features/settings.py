"""What a model remembers about how it was made, beside its arms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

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
        optional = {"retired": list(self.retired), "rewards": self.rewards}
        return stored | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields, table = dict(stored), stored["items"]
        fields["encoder"] = Encoder.of(**fields.pop("layout"))
        fields["items"] = table and Items(Encoder.of(**table["layout"]), table["vectors"])
        fields["retired"] = tuple(stored.get("retired", ()))
        return cls(**fields)
