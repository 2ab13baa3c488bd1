"""What a model remembers about how it was made, beside its arms."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from linucb.data.limits import MAX_FEATURES
from linucb.data.values import Features
from linucb.errors import UsageError
from linucb.features.layout import Layout

_FORMAT_1 = {
    *("layout", "ridge", "half_life", "arm_ttl", "columns", "items", "vectors"),
    *("context", "numeric", "categorical", "hashed", "intercept", "shared_context", "shared", "scaling"),
}


@dataclass(frozen=True)
class Items:
    """An item table: features of the arms themselves, which are crossed with the context."""

    layout: Layout
    vectors: dict[str, list[float]]  # arm: its encoded features

    def encode(self, features: Features) -> list[float]:
        return [float(value) for value in self.layout.finish(self.layout.raw_values(features))]


@dataclass(frozen=True)
class Settings:
    layout: Layout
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
        if self.layout.crossed and self.arm_ttl:
            raise UsageError("a shared-only model keeps nothing for an arm, so it takes no --arm-ttl")
        if 0 < self.layout.crossed < 8:
            raise UsageError(
                f"a shared-only model needs 8 hashed features or more, not {self.layout.crossed}"
            )
        if self.items and self.layout.own + self.shared_count > MAX_FEATURES:
            raise UsageError(
                f"{self.items.layout.dimension:,} item features crossed with {self.layout.own:,} features "
                f"pass the limit of {MAX_FEATURES:,} in all; leave columns out of the item table"
            )

    @property
    def shared_count(self) -> int:
        """The length of β."""
        crossed = self.items.layout.dimension * self.layout.own if self.items else 0
        return self.layout.dimension - self.layout.own + crossed

    @property
    def hybrid(self) -> bool:
        return self.shared_count > 0

    @property
    def needs_times(self) -> bool:
        return bool(self.half_life or self.arm_ttl)

    @property
    def feature_names(self) -> list[str]:
        """The names of θ's entries."""
        return self.layout.names[: self.layout.own]

    @property
    def shared_names(self) -> list[str]:
        """The names of β's entries."""
        items = self.items.layout.names if self.items else []
        crossed = [f"{item}*{feature}" for item in items for feature in self.feature_names]
        return self.layout.names[self.layout.own :] + crossed

    def with_slots(self, slots: int) -> Self:
        """With a position effect for pages of at least that many slots."""
        if slots - 1 <= self.layout.positions:
            return self
        return replace(self, layout=replace(self.layout, positions=slots - 1))

    def to_json(self) -> dict[str, Any]:
        """Without the fields that format 1 lacks, where they are not used."""
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v or k in _FORMAT_1})

    @property
    def fits_format_1(self) -> bool:
        parts = [self, self.layout, *([self.items.layout] if self.items else [])]
        known = {*_FORMAT_1, "rewards"}  # which the model file keeps where an earlier release does not look
        return not any(getattr(p, f.name) for p in parts for f in fields(p) if f.name not in known)  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        items = stored["items"] and Items(Layout(**stored["items"]["layout"]), stored["items"]["vectors"])
        parts: dict[str, Any] = {"layout": Layout(**stored["layout"]), "items": items}
        parts["retired"] = tuple(stored.get("retired", ()))
        return cls(**stored | parts)
