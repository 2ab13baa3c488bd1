"""The learner: how events are keyed, and what they make of a key's snapshot."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from linucb.compiling import NOW, kernel
from linucb.data.arrays import Floats, Ints
from linucb.data.events import RECORD, Events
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
        return {key: snapshot.with_prior(self.settings) for key, snapshot in snapshots.items()}

    def step(self, snapshot: Snapshot, events: Events) -> tuple[Snapshot, Counter[str]]:
        """Make the Sherman-Morrison step for each event, with the ledger as the guard.

        Also counts the events that were `stepped`, those only `summed`, and one of `rebuilds` if repaired.
        """
        if self.settings.half_life:  # ageing the earlier events while the ridge stays is no rank-one change
            return self.sum(snapshot, events), Counter(summed=len(events))
        early, snapshot = self.early(snapshot, events), snapshot.with_prior(self.settings)
        counts, start, leap = Counter[str](), 0, 1
        while start < len(events):
            a_inv, theta = snapshot.a_inv.copy(), snapshot.theta.copy()
            columns = events.contexts[start:], events.rewards[start:], events.weights[start:]
            stepped = _step_through(a_inv, theta, *columns)
            # The ledger takes a refused event, and twice as many each time, so that rebuilds stay few.
            summed, leap = min(leap, len(events) - start - stepped), 2 * leap
            stop = start + stepped + summed
            rows = None if stop - start == len(events) else np.arange(start, stop)
            snapshot = replace(
                snapshot, a_inv=a_inv, theta=theta, ledger=snapshot.ledger.add(events, None, rows)
            )
            if summed or not snapshot.ledger.agrees(a_inv, theta, self.settings.penalty):
                snapshot, counts["rebuilds"] = self._solved(snapshot, snapshot.ledger), 1
            counts.update(stepped=stepped, summed=summed)
            start = stop
        return replace(snapshot, early=early), counts

    def sum(self, snapshot: Snapshot, events: Events, rows: Ints | None = None) -> Snapshot:
        """The same result by the ledger alone, which for a large block is several times as fast."""
        solved = self._solved(snapshot, snapshot.ledger.add(events, self.settings.half_life, rows))
        return replace(solved, early=self.early(snapshot, events, rows))

    def early(self, snapshot: Snapshot, events: Events, rows: Ints | None = None) -> Events | None:
        """What the snapshot is to keep, once it has learned these events."""
        if RECORD not in events.notes:
            return snapshot.early
        new = replace(events if rows is None else events.take(rows), ids=None, sources=None)
        return new if snapshot.early is None else Events.concat([snapshot.early, new])

    def merge(self, snapshot: Snapshot, ledger: Ledger) -> Snapshot:
        return self._solved(snapshot, snapshot.ledger.merge(ledger, self.settings.half_life))

    def amend(self, snapshot: Snapshot, events: Events, rewards: Floats) -> Snapshot:
        """With these `rewards` in place of those that the events were learned with."""
        if (early := snapshot.early) is not None and RECORD in events.notes:
            values = early.rewards.copy()
            for time, record, old, new in zip(
                events.times, events.notes[RECORD], events.rewards, rewards, strict=True
            ):
                values[
                    np.flatnonzero((early.times == time) & (early.notes[RECORD] == record) & (values == old))[
                        :1
                    ]
                ] = new
            snapshot = replace(snapshot, early=replace(early, rewards=values))
        return self._solved(snapshot, snapshot.ledger.amended(events, rewards, self.settings.half_life))

    def _solved(self, snapshot: Snapshot, ledger: Ledger) -> Snapshot:
        return Snapshot.from_ledger(snapshot.arm, ledger, self.settings, snapshot.early)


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
            return super().assembled(snapshots)
        merge = partial(Ledger.merge, half_life=self.settings.half_life)
        ledger = reduce(merge, (snapshots[shard].ledger for shard in sorted(snapshots)))
        early = [snapshot.early for snapshot in snapshots.values() if snapshot.early is not None]
        return {
            SHARED: Snapshot.from_ledger(
                SHARED, ledger, self.settings, Events.concat(early) if early else None
            )
        }


def _step_through(a_inv: Floats, theta: Floats, *events: Floats, seconds: float = 0.0) -> int:
    seconds += len(events[0]) * (1e-5 + 7e-7 * len(theta) + 2e-9 * a_inv.size)
    columns = (np.ascontiguousarray(column, np.float64) for column in events)
    return int(kernel(step_arm).run_block(seconds, a_inv, theta, *columns, np.empty(len(theta))))


def load_step() -> None:
    """Compile the step now, or load it from Numba's cache, so that no request waits behind that."""
    _step_through(np.eye(1), np.zeros(1), np.empty((0, 1)), np.empty(0), np.empty(0), seconds=NOW)
