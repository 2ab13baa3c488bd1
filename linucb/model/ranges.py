"""The usual size of the reward, the weight and each number, as a model remembers it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Ranges:
    """By field: how many of its values were of each magnitude, or the range that the user has `stated`."""

    counts: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    stated: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.counts or self.stated)

    def to_json(self) -> dict[str, Any]:
        counts = {name: sorted(self.counts[name].items()) for name in sorted(self.counts)}
        return {"counts": counts, "stated": dict(sorted(self.stated.items()))}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        counts = {name: dict(pairs) for name, pairs in stored.get("counts", {}).items()}
        return cls(counts, {name: (low, high) for name, (low, high) in stored.get("stated", {}).items()})


NO_RANGES = Ranges()
