"""The demo's simulated shop: visitors, offers, and the chance that one clicks the other."""

import math
from typing import Any

import numpy as np

from linucb.data.arrays import Floats

OFFERS = ("headphones", "novel", "sneakers", "teapot")
_DEVICES = ("android", "desktop", "desktop", "ios")
# The chance of a click: a base, and what is added for the young, on a phone, and with a full cart.
# The bandit is told none of this.
_BASE = np.array([0.05, 0.08, 0.04, 0.30])
_TASTES = np.array([[0.05, 0.35, 0.0], [0.0, -0.05, 0.35], [0.45, 0.0, 0.0], [-0.15, -0.10, -0.03]])


class Shop:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def visitors(self, count: int) -> list[dict[str, Any]]:
        """As a shop has them: the cart is in dollars, and the id says nothing."""
        return [
            {
                "user_id": f"u{self.random.integers(10**6):06d}",
                "age": int(self.random.integers(18, 70)),
                "device": _DEVICES[self.random.integers(len(_DEVICES))],
                "cart": round(float(self.random.lognormal(4, 1)), 2),
            }
            for _ in range(count)
        ]

    def chances(self, visitor: dict[str, Any]) -> Floats:
        """For each offer."""
        young = 1 / (1 + math.exp((float(visitor["age"]) - 42) / 4))
        full_cart = 1 - 1 / (1 + (float(visitor["cart"]) / 55) ** 3)
        return np.asarray(_BASE + _TASTES @ [young, visitor["device"] != "desktop", full_cart])

    def chance(self, decision: dict[str, Any]) -> float:
        return float(self.chances(decision)[OFFERS.index(decision["arm"])])

    def clicks(self, decision: dict[str, Any]) -> bool:
        return bool(self.random.random() < self.chance(decision))
