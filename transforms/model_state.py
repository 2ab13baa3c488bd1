"""A stream's model on its workers: the one that it started from, and every arm's newest snapshot."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from linucb.data.inputs import Input
from linucb.features.settings import Catalogue, Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model, newest_snapshots
from linucb.model.posteriors import Posterior, posterior_of
from linucb.model.revisions import UNREVISED, Revisions
from linucb.model.snapshot import Snapshot
from transforms.per_process import OnePerProcess


@dataclass
class _Decoded:
    settings: Settings
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    stamp: str = ""
    entries: int = 0  # in the bag
    posterior: Posterior | None = None
    stale: bool = True


class InitialModel(OnePerProcess):
    """What a stream's stages know of its model beside their own state."""

    def __init__(
        self,
        first: str | Callable[[], Model] | None = None,
        revisions: Revisions = UNREVISED,
        path: str | None = None,
    ) -> None:
        """`first` is a file that never changes, or gives the model. The file at `path` names retired arms."""
        super().__init__(first, revisions, path)
        self.first = first
        self.revisions = revisions
        self._latest: Settings | None = None
        self.store = ModelStore(path) if path else None
        # Decoding every arm for every element would cost more than scoring. A stamp is its holder's id, by
        # which this is keyed, and a part that changes with each write: after a rollback, the bag is read.
        self.decoded: dict[str, _Decoded] = {}

    @cached_property
    def model(self) -> Model | None:
        """As it was, with the features of the first revision."""
        if isinstance(self.first, str):
            return ModelStore(self.first).load()
        return self.first() if self.first else None

    def with_latest_prior(self, settings: Settings) -> Settings:
        """A graph has no cycle, so the prior that the model's writer learns comes back through its file."""
        header = self.store.followed() if self.store and settings.prior else None
        stored = header.settings if header else None
        if not (stored and stored.prior and settings.prior) or stored.prior.events <= settings.prior.events:
            return settings
        if self._latest is None or self._latest.prior != stored.prior:
            self._latest = replace(settings, prior=stored.prior)
        return self._latest

    def arms_published(self) -> int:
        header = self.store.followed() if self.store else None
        return header.facts["arms"] if header else 0

    def arms(self) -> list[Snapshot]:
        return [self._revised(snapshot) for snapshot in self.model.arms.values()] if self.model else []

    def arm(self, arm: str) -> Snapshot | None:
        snapshot = self.model.arms.get(arm) if self.model else None
        return snapshot and self._revised(snapshot)

    def _revised(self, snapshot: Snapshot) -> Snapshot:
        every, current = self.revisions.settings, self.revisions.current
        return snapshot.under(every[0], every[current]) if current else snapshot


NO_MODEL = InitialModel()


class ModelState:
    """A bag that grows by one entry per snapshot and is compacted now and then: no value holds all arms."""

    def __init__(self, bag: Any, stamp: Any, settings: Settings, initial: InitialModel | None = None) -> None:
        """State that is still empty starts from the model `initial`."""
        self._bag, self._stamp = bag, stamp
        self._initial = initial or NO_MODEL
        written = stamp.read()
        self._holder = written.partition(":")[0] if written else uuid.uuid4().hex
        if (cached := self._initial.decoded.get(self._holder)) and cached.stamp == written:
            self._current = cached
            return
        stored = [self._initial.revisions.snapshot(data) for data in bag.read()]
        self._current = _Decoded(settings, newest_snapshots(stored), written, len(stored))
        if written:
            self._initial.decoded[self._holder] = self._current
        else:
            self.add(self._initial.arms())

    def add(self, snapshots: Iterable[Snapshot]) -> None:
        current = self._current
        self._initial.decoded.pop(self._holder, None)
        for snapshot in snapshots:
            old = current.snapshots.get(snapshot.arm)
            if old is None or snapshot.version > old.version:
                current.snapshots[snapshot.arm] = snapshot
                self._bag.add(self._initial.revisions.pack(snapshot))
                current.entries, current.stale = current.entries + 1, True
                if snapshot.expired:
                    current.entries += 2  # so that a run of expired arms, too, leads to compaction
        if current.entries > 2 * len(current.snapshots) + 64:
            current.snapshots = {arm: kept for arm, kept in current.snapshots.items() if not kept.expired}
            self._bag.clear()
            for kept in current.snapshots.values():
                self._bag.add(self._initial.revisions.pack(kept))
            current.entries = len(current.snapshots)
        current.stamp = f"{self._holder}:{uuid.uuid4().hex}"
        self._stamp.write(current.stamp)
        self._initial.decoded[self._holder] = current

    def model(self, inputs: Sequence[Input] = ()) -> Model:
        return Model(self._current.settings, self._current.snapshots.values(), inputs)

    def posterior(self, catalogue: Catalogue | None = None) -> Posterior:
        current, store = self._current, self._initial.store
        if store and (retired := store.retired(current.settings.retired)) != current.settings.retired:
            current.settings, current.posterior = replace(current.settings, retired=retired), None
        if current.posterior is None or current.stale or current.posterior.catalogue is not catalogue:
            current.posterior, current.stale = posterior_of(self.model(), current.posterior, catalogue), False
        return current.posterior
