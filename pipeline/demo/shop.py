"""The demo's simulated shop: visitors, offers, and the chance that one clicks the other."""

from typing import Any

import numpy as np

from linucb.data.arrays import Floats

OFFERS = ("headphones", "novel", "sneakers", "teapot")
FEATURES = ("young", "mobile", "evening")
# The chance of a click: a base, and what each trait of the visitor adds. The bandit is told none of this.
_BASE = np.array([0.05, 0.08, 0.04, 0.30])
_TASTES = np.array([[0.05, 0.35, 0.0], [0.0, -0.05, 0.35], [0.45, 0.0, 0.0], [-0.15, -0.10, -0.03]])


class Shop:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def visitors(self, count: int) -> list[dict[str, Any]]:
        traits = self.random.integers(2, size=(count, len(FEATURES))).tolist()
        return [dict(zip(FEATURES, row, strict=True)) for row in traits]

    def chances(self, visitor: dict[str, Any]) -> Floats:
        """For each offer."""
        return np.asarray(_BASE + _TASTES @ [float(visitor[name]) for name in FEATURES])

    def chance(self, decision: dict[str, Any]) -> float:
        return float(self.chances(decision)[OFFERS.index(decision["arm"])])

    def clicks(self, decision: dict[str, Any]) -> bool:
        return bool(self.random.random() < self.chance(decision))
