"""A folder stream's model: the one in its checkpoint, and keeping its file fresh."""

import io
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from linucb import model_file
from linucb.data import times
from linucb.data.times import SECOND
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.catalogue import CatalogueFile
from linucb.io.reader import EVENTS
from linucb.io.store import ModelStore
from linucb.model.gauge import Gauge
from linucb.model.guard import Guard
from linucb.model.model import Model
from linucb.model.ranges import Ranges
from linucb.model.refitting import with_learned_prior
from linucb.model.snapshot import Snapshot
from linucb.stream.checkpoint import Checkpoint
from linucb.stream.start import StartingModel

# The model's header lists only the newest of the files that the checkpoint knows, to stay small.
INPUTS_LISTED = 10_000


class CheckpointedModel:
    """The checkpoint as a `SavedState`. It is ahead of the model file, so as a rule it wins."""

    def __init__(self, checkpoint: Checkpoint, store: ModelStore) -> None:
        self._checkpoint = checkpoint
        self._path = store.path
        self._settings = None  # also if someone has put another model in place
        if stored := checkpoint.fact("settings"):
            settings = Settings.from_json(stored)
            retired = _retired_if_ours(store, store.read_bytes(), checkpoint.fact("written", []), settings)
            self._settings = None if retired is None else replace(settings, retired=retired)

    def supersedes(self, resume: str) -> bool:
        """A file that it has not started from is noted, for the next start with this command line."""
        digest = storage.digest(resume)
        resumed = self._checkpoint.fact("resumed")
        if digest == storage.ABSENT:
            return bool(resumed)  # the file that it once resumed has been cleared away
        if digest == resumed or (resume == self._path and self._settings):
            return True
        self._checkpoint.set_fact("resumed", digest)
        return False

    def own_model(self) -> StartingModel | None:
        if self._settings is None:
            return None
        ranges = Ranges.from_json(self._checkpoint.fact("guard", {}).get("ranges", {}))
        return StartingModel(Model(self._settings, self._checkpoint.snapshots(), ranges=ranges), None)


def _retired_if_ours(
    store: ModelStore, data: bytes | None, ours: list[str], settings: Settings
) -> tuple[str, ...] | None:
    """The file's retired arms, or None if it differs in more than those from what the stream wrote."""
    if data is None:
        return store.still_retired(settings.retired)
    if storage.digest_of(data) in ours:
        return settings.retired
    with suppress(LinUCBError):
        if storage.digest_of(model_file.with_retired(data, store.path, settings.retired)) in ours:
            return model_file.read_header(io.BytesIO(data), store.path).settings.retired
    return None


class Publisher:
    """Holds each arm's newest snapshot, and writes the model file within `interval` of a change."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        store: ModelStore,
        model: Model,
        interval: int,
        keep: int,
        catalogue: CatalogueFile | None,
    ) -> None:
        self._checkpoint = checkpoint
        self.store = store
        self.catalogue = catalogue
        self._interval = interval / SECOND
        self._keep = keep
        self.initial = model
        self.settings = model.settings
        self.arms = dict(model.arms)
        encoder = model.settings.encoder
        self.guard = Guard(encoder, Gauge(encoder).first_ranges(model), checkpoint.fact("guard"))
        self._alarm = ""  # as last written
        self._store_guard()
        self._on_disk = store.digest()
        self._changed = self._may_expire = True
        self.written_at = -float("inf")
        checkpoint.set_fact("settings", model.settings.to_json())
        checkpoint.set_fact("written", [self._on_disk])
        checkpoint.store_snapshots(self.arms.values(), only=True)
        checkpoint.inherit(EVENTS, model.inputs)

    def _store_guard(self) -> None:
        self._checkpoint.set_fact("guard", self.guard.to_json())

    def update(self, snapshots: Iterable[Snapshot]) -> None:
        self._store_guard()
        self._changed |= self.guard.alarm != self._alarm
        for snapshot in snapshots:
            self._changed = self._may_expire = True
            self._checkpoint.store_snapshots([snapshot])
            if snapshot.expired:
                self.arms.pop(snapshot.arm, None)
            else:
                self.arms[snapshot.arm] = snapshot

    def expired(self) -> list[Any]:
        """For the learner, the arms that the model no longer holds; for the guard, None if its hold is up."""
        if self.guard.due <= times.now():
            return [None]
        if not (self.settings.arm_ttl and self._may_expire):
            return []
        self._may_expire = False
        kept = Model(self.settings, self.arms.values()).arms
        return [replace(snapshot, expired=True) for arm, snapshot in self.arms.items() if arm not in kept]

    def model(self) -> Model:
        inputs = self._checkpoint.newest_progress(EVENTS, INPUTS_LISTED)
        catalogue = self.catalogue.current() if self.catalogue else None
        model = Model(
            self.settings, self.arms.values(), inputs, ranges=self.guard.ranges, alarm=self.guard.alarm
        )
        return model.with_items(catalogue)

    def refresh(self, *, now: bool = False) -> None:
        """Write the model file if it is due. Call only when the checkpoint holds a finished micro-batch."""
        if not self._changed or not (now or time.monotonic() >= self.written_at + self._interval):
            return
        if self.settings.prior:
            prior = with_learned_prior(Model(self.settings, self.arms.values())).settings.prior
            if prior != self.settings.prior:
                self.settings = replace(self.settings, prior=prior)
                self._checkpoint.set_fact("settings", self.settings.to_json())
        while not self._write(data := model_file.to_bytes(self.model())):
            pass
        if copy := self.store.history.keep_hourly(data, self._keep):
            self._checkpoint.keep_with(self.store.path, copy)
        self._changed = False
        self._alarm = self.guard.alarm
        self.written_at = time.monotonic()

    def _write(self, data: bytes) -> bool:
        """False if `linucb retire` or `reinstate` has changed the file. The settings then have its list."""
        # Noted first: after a kill, either file must be known as this stream's own.
        self._note_written(self._on_disk, digest := storage.digest_of(data))
        try:
            self.store.save_bytes(data, expected=self._on_disk)
        except LinUCBError:
            if storage.digest_of(found := self.store.read_bytes()) == self._on_disk:
                raise
            self._take_in_retired(found)
            return False
        self._note_written(digest)
        self._on_disk = digest
        return True

    def _note_written(self, *digests: str) -> None:
        self._checkpoint.set_fact("written", digests)
        self._checkpoint.commit()

    def _take_in_retired(self, found: bytes | None) -> None:
        retired = _retired_if_ours(self.store, found, [self._on_disk], self.settings)
        if retired is None:
            raise LinUCBError(
                f"something else has replaced {self.store.path}, so the stream stops and leaves it. Start "
                "the stream again to go on from that model, or remove the file to go on from the checkpoint"
            )
        self.settings = replace(self.settings, retired=retired)
        self._on_disk = storage.digest_of(found)
        self._checkpoint.set_fact("settings", self.settings.to_json())
