"""The learner: how events are keyed, and what they make of a key's snapshot."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from linucb.compiling import NOW, kernel
from linucb.data.arrays import Floats, Ints
from linucb.data.events import Events
from linucb.features.settings import Settings
from linucb.model.ledger import Ledger
from linucb.model.snapshot import Snapshot
from linucb.model.step import step_arm

# A shared-only model's one regression stands where an arm would. Its other shards are `*1`, `*2` and so on.
SHARED = "*"
_SHARD_RUN = 1024  # events; a visit to a shard costs as much as some hundred steps


def learner_of(settings: Settings) -> "Learner":
    return SharedLearner(settings) if settings.shared_only else Learner(settings)


@dataclass(frozen=True)
class Learner:
    """Keys events by arm. A hybrid model's β is left to whoever has all the ledgers."""

    settings: Settings

    def key(self, arm: str) -> str:
        return arm

    def keyed(self, events: Events, shards: int = 1) -> Events:
        """With their keys as their arms."""
        return events

    def assembled(self, snapshots: dict[str, Snapshot]) -> dict[str, Snapshot]:
        """From each key's snapshot to the model's."""
        return snapshots

    def step(self, snapshot: Snapshot, events: Events) -> tuple[Snapshot, Counter[str]]:
        """Make the Sherman-Morrison step for each event, with the ledger as the guard.

        Also counts the events that were `stepped`, those only `summed`, and one of `rebuilds` if repaired.
        """
        if self.settings.half_life:  # ageing the earlier events while the ridge stays is no rank-one change
            return self.sum(snapshot, events), Counter(summed=len(events))
        counts, start, leap = Counter[str](), 0, 1
        while start < len(events):
            a_inv, theta = snapshot.a_inv.copy(), snapshot.theta.copy()
            columns = events.contexts[start:], events.rewards[start:], events.weights[start:]
            stepped = _step_through(a_inv, theta, *columns)
            # The ledger takes a refused event, and twice as many each time, so that rebuilds stay few.
            summed, leap = min(leap, len(events) - start - stepped), 2 * leap
            stop = start + stepped + summed
            rows = None if stop - start == len(events) else np.arange(start, stop)
            snapshot = Snapshot(snapshot.arm, a_inv, theta, snapshot.ledger.add(events, None, rows))
            if summed or not snapshot.ledger.agrees(a_inv, theta, self.settings.ridge):
                snapshot, counts["rebuilds"] = self._solved(snapshot, snapshot.ledger), 1
            counts.update(stepped=stepped, summed=summed)
            start = stop
        return snapshot, counts

    def sum(self, snapshot: Snapshot, events: Events, rows: Ints | None = None) -> Snapshot:
        """The same result by the ledger alone, which for a large block is several times as fast."""
        return self._solved(snapshot, snapshot.ledger.add(events, self.settings.half_life, rows))

    def merge(self, snapshot: Snapshot, ledger: Ledger) -> Snapshot:
        return self._solved(snapshot, snapshot.ledger.merge(ledger, self.settings.half_life))

    def amend(self, snapshot: Snapshot, events: Events, rewards: Floats) -> Snapshot:
        """With these `rewards` in place of those that the events were learned with."""
        return self._solved(snapshot, snapshot.ledger.amended(events, rewards, self.settings.half_life))

    def _solved(self, snapshot: Snapshot, ledger: Ledger) -> Snapshot:
        return Snapshot.from_ledger(snapshot.arm, ledger, self.settings)


class SharedLearner(Learner):
    """For a shared-only model, whose ledgers merge whichever shard has which event."""

    def key(self, arm: str) -> str:
        return SHARED

    def keyed(self, events: Events, shards: int = 1) -> Events:
        names = [SHARED, *(f"{SHARED}{shard}" for shard in range(1, shards))]
        runs = random.randrange(shards) + np.arange(len(events)) // _SHARD_RUN
        return replace(events, names=names, codes=runs % shards)

    def assembled(self, snapshots: dict[str, Snapshot]) -> dict[str, Snapshot]:
        if snapshots.keys() <= {SHARED}:
            return snapshots
        merge = partial(Ledger.merge, half_life=self.settings.half_life)
        ledger = reduce(merge, (snapshots[shard].ledger for shard in sorted(snapshots)))
        return {SHARED: Snapshot.from_ledger(SHARED, ledger, self.settings)}


def _step_through(a_inv: Floats, theta: Floats, *events: Floats, seconds: float = 0.0) -> int:
    seconds += len(events[0]) * (1e-5 + 7e-7 * len(theta) + 2e-9 * a_inv.size)
    columns = (np.ascontiguousarray(column, np.float64) for column in events)
    return int(kernel(step_arm).run_block(seconds, a_inv, theta, *columns, np.empty(len(theta))))


def load_step() -> None:
    """Compile the step now, or load it from Numba's cache, so that no request waits behind that."""
    _step_through(np.eye(1), np.zeros(1), np.empty((0, 1)), np.empty(0), np.empty(0), seconds=NOW)
