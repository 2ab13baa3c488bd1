"""One arm's learned state, and how events change it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from linucb.data import packing
from linucb.data.arrays import Floats, pack_triangle, unpack_triangle
from linucb.data.events import Events
from linucb.features.changes import sources
from linucb.features.layout import Layout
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
    retired: bool = False  # tells scorers and the model's writer to drop it

    @classmethod
    def unseen(cls, arm: str, settings: Settings) -> Self:
        own = settings.layout.own
        return cls(arm, np.eye(own) / settings.ridge, np.zeros(own), Ledger.empty(settings.layout.dimension))

    @classmethod
    def from_ledger(cls, arm: str, ledger: Ledger, settings: Settings) -> Self:
        solution = solve(ledger.triangle, settings.layout.own, settings.ridge)
        return cls(arm, solution.a_inv, solution.theta, ledger)

    @property
    def count(self) -> int:
        return self.ledger.count

    @property
    def version(self) -> tuple[int, int, bool]:
        """Grows with every change, also when a retired arm comes back with a count of one."""
        return self.ledger.newest, self.count, self.retired

    def step(self, events: Events, settings: Settings) -> tuple[Self, Counter[str]]:
        """Make the Sherman-Morrison step for each event, with the ledger as the guard.

        Also counts the events that were `stepped`, those only `summed`, and one of `rebuilds` if repaired.
        """
        from linucb.model.kernels import step_arm

        if settings.half_life:  # ageing the earlier events while the ridge stays is no rank-one change
            ledger = self.ledger.add(events, settings.half_life)
            return self.from_ledger(self.arm, ledger, settings), Counter(summed=len(events))
        snapshot, counts, start, leap = self, Counter[str](), 0, 1
        while start < len(events):
            a_inv, theta = snapshot.a_inv.copy(), snapshot.theta.copy()
            columns = (_read_only(c[start:]) for c in (events.contexts, events.rewards, events.weights))
            stepped = step_arm(a_inv, theta, *columns)
            # The ledger takes a refused event, and twice as many each time, so that rebuilds stay few.
            summed, leap = min(leap, len(events) - start - stepped), 2 * leap
            stop = start + stepped + summed
            rows = None if stop - start == len(events) else np.arange(start, stop)
            snapshot = replace(
                snapshot, a_inv=a_inv, theta=theta, ledger=snapshot.ledger.add(events, None, rows)
            )
            if summed or not snapshot.ledger.agrees(a_inv, theta, settings.ridge):
                snapshot, counts["rebuilds"] = self.from_ledger(self.arm, snapshot.ledger, settings), 1
            counts.update(stepped=stepped, summed=summed)
            start = stop
        return snapshot, counts

    def merge(self, ledger: Ledger, settings: Settings) -> Self:
        return self.from_ledger(self.arm, self.ledger.merge(ledger, settings.half_life), settings)

    def under(self, old: Settings, new: Settings) -> Self:
        """The same events, with the features and the ridge of the `new` settings."""
        if (old.layout, old.ridge) == (new.layout, new.ridge):
            return self
        ledger = self.ledger.with_features(sources(old.layout, new.layout))
        return replace(self.from_ledger(self.arm, ledger, new), retired=self.retired)

    def to_bytes(self) -> bytes:
        return packing.pack(
            {"arm": self.arm, "retired": self.retired, "totals": self.ledger.totals()},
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


def load_step() -> None:
    """Compile the step now, or load it from Numba's cache, so that no request waits behind that."""
    settings = Settings(Layout(context=1))
    Snapshot.unseen("a", settings).step(Events.of(["a"], [[1.0]], [0.0]), settings)


def _read_only(array: Floats) -> Floats:
    """Numba compiles anew for each mix of writable and read-only arguments, so it gets one kind."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
