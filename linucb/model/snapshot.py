"""One arm's learned state, as the job keeps and sends it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from linucb.data import packing
from linucb.data.arrays import Floats, pack_triangle, unpack_triangle
from linucb.features.changes import sources
from linucb.features.settings import Settings
from linucb.model.ledger import Ledger, solve


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A⁻¹ and θ over the arm's own features, at the time of its newest event, with its ledger.

    In a hybrid model this θ is the one for β = 0. `Model` applies β and the age common to all arms.
    """

    arm: str
    a_inv: Floats  # (own, own)
    theta: Floats  # (own,)
    ledger: Ledger
    expired: bool = False  # by --arm-ttl; it tells scorers and the model's writer to drop it

    @classmethod
    def unseen(cls, arm: str, settings: Settings) -> Self:
        own = settings.encoder.own
        return cls(arm, np.eye(own) / settings.ridge, np.zeros(own), Ledger.empty(settings.encoder.dimension))

    @classmethod
    def from_ledger(cls, arm: str, ledger: Ledger, settings: Settings) -> Self:
        solution = solve(ledger.triangle, settings.encoder.own, settings.ridge)
        return cls(arm, solution.a_inv, solution.theta, ledger)

    @property
    def count(self) -> int:
        return self.ledger.count

    @property
    def version(self) -> tuple[int, int, bool]:
        """Grows with every change, also when an expired arm comes back with a count of one."""
        return self.ledger.newest, self.count, self.expired

    def under(self, old: Settings, new: Settings) -> Self:
        """The same events, with the features and the ridge of the `new` settings."""
        if (old.encoder, old.ridge) == (new.encoder, new.ridge):
            return self
        ledger = self.ledger.with_features(sources(old.encoder, new.encoder))
        return replace(self.from_ledger(self.arm, ledger, new), expired=self.expired)

    def to_bytes(self) -> bytes:
        return packing.pack(
            {"arm": self.arm, "retired": self.expired, "totals": self.ledger.totals()},
            a_inv=pack_triangle(self.a_inv),
            theta=self.theta,
            triangle=pack_triangle(self.ledger.triangle),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = packing.unpack(data)
        return cls(
            fields["arm"],
            unpack_triangle(fields["a_inv"], symmetric=True),
            fields["theta"].copy(),
            Ledger(unpack_triangle(fields["triangle"]), **fields["totals"]),
            fields["retired"],
        )
