"""One arm's learned state, as the job keeps and sends it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from linucb.data import packing
from linucb.data.arrays import Floats, pack_triangle, unpack_triangle
from linucb.data.events import Events
from linucb.features.changes import reencoded, sources
from linucb.features.settings import Prior, Settings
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
    prior: Prior | None = None  # the learned one that it was solved under
    early: Events | None = None  # its events with their records, for as long as the encoding may change

    @classmethod
    def unseen(cls, arm: str, settings: Settings) -> Self:
        own, (precisions, means) = settings.encoder.own, settings.penalty
        ledger = Ledger.empty(settings.encoder.dimension)
        return cls(arm, np.diag(1 / precisions[:own]), means[:own].copy(), ledger, prior=settings.prior)

    @classmethod
    def from_ledger(cls, arm: str, ledger: Ledger, settings: Settings, early: Events | None = None) -> Self:
        solution = solve(ledger.triangle, settings.encoder.own, settings.penalty)
        return cls(arm, solution.a_inv, solution.theta, ledger, prior=settings.prior, early=early)

    def with_prior(self, settings: Settings) -> Self:
        """Solved again, if the prior has been learned anew since. An idle arm is asked this many times."""
        if self.prior == settings.prior:
            return self
        if (solved := self.__dict__.get("_solved")) is None or solved.prior != settings.prior:
            solved = replace(
                self.from_ledger(self.arm, self.ledger, settings, self.early), expired=self.expired
            )
            self.__dict__["_solved"] = solved
        return solved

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
            return self.with_prior(new)
        if self.early is not None and len(self.early) == self.count:
            events = reencoded(self.early, old.encoder, new.encoder)
            ledger = Ledger.empty(new.encoder.dimension).add(events, new.half_life)
        else:
            events, ledger = None, self.ledger.with_features(sources(old.encoder, new.encoder))
        early = events if new.encoder.is_provisional else None
        return replace(self.from_ledger(self.arm, ledger, new, early), expired=self.expired)

    def to_bytes(self) -> bytes:
        return self._bytes

    @cached_property
    def _bytes(self) -> bytes:
        """A stream stores each snapshot in several places."""
        fields = {"arm": self.arm, "retired": self.expired, "totals": self.ledger.totals()}
        optional = {
            "prior": self.prior and self.prior.to_json(),
            "early": self.early and self.early.to_text(),
        }
        return packing.pack(
            fields | {name: value for name, value in optional.items() if value},
            a_inv=pack_triangle(self.a_inv),
            theta=self.theta,
            triangle=pack_triangle(self.ledger.triangle),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = packing.unpack(data)
        snapshot = cls(
            fields["arm"],
            unpack_triangle(fields["a_inv"], symmetric=True),
            fields["theta"].copy(),
            Ledger(unpack_triangle(fields["triangle"]), **fields["totals"]),
            fields["retired"],
            Prior.from_json(fields["prior"]) if "prior" in fields else None,
            Events.from_text(fields["early"]) if "early" in fields else None,
        )
        snapshot.__dict__["_bytes"] = data
        return snapshot
