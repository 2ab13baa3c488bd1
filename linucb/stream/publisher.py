"""A folder stream's model: which one it starts from, and keeping its file fresh."""

import io
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from xxhash import xxh3_128_hexdigest

from linucb import model_file
from linucb.data.times import SECOND
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.catalogue import CatalogueFile
from linucb.io.history import keep_copy
from linucb.io.reader import EVENTS
from linucb.model.model import Model
from linucb.model.snapshot import Snapshot
from linucb.stream.checkpoint import Checkpoint

# The model's header lists only the newest of the files that the checkpoint knows, to stay small.
INPUTS_LISTED = 10_000


def starting_model(checkpoint: Checkpoint, path: str, resume: str | None) -> tuple[Model | None, str | None]:
    """The model to go on from and, if it is not the checkpoint's own, the file that it comes from.

    The checkpoint is ahead of the model file, so it wins unless someone has put another model in place
    or names one to resume that this stream has not started from before.
    """
    stored, source = checkpoint.fact("settings"), None
    settings, ours = Settings.from_json(stored) if stored else None, checkpoint.fact("written", [])
    retired = _retired_if_ours(path, ours, settings.retired) if settings else None
    if resume and (digest := storage.digest(resume)) != checkpoint.fact("resumed"):
        if digest == storage.ABSENT and checkpoint.fact("resumed"):
            pass  # the same command line, after the file that it once resumed was cleared away
        elif resume != path or retired is None or digest == storage.ABSENT:
            source = resume
            checkpoint.set_fact("resumed", digest)
    if source is None and retired is None and storage.exists(path):
        source = path
    if source is not None:
        return storage.read_model(source), source
    if settings is None or retired is None:
        return None, None
    return Model(replace(settings, retired=retired), checkpoint.snapshots()), None


def _retired_if_ours(path: str, ours: list[str], retired: tuple[str, ...]) -> tuple[str, ...] | None:
    """The file's retired arms, or None if it differs in more than those from what the stream wrote."""
    if not storage.exists(path) or xxh3_128_hexdigest(data := storage.read_bytes(path)) in ours:
        return retired
    with suppress(LinUCBError):
        if xxh3_128_hexdigest(model_file.with_retired(data, path, retired)) in ours:
            return model_file.read_header(io.BytesIO(data), path).settings.retired
    return None


class Publisher:
    def __init__(
        self,
        checkpoint: Checkpoint,
        path: str,
        model: Model,
        interval: int,
        keep: int,
        catalogue: CatalogueFile | None,
    ) -> None:
        self._catalogue = catalogue
        self._checkpoint, self._path, self._interval, self._keep = checkpoint, path, interval / SECOND, keep
        self.initial, self.settings, self.arms = model, model.settings, dict(model.arms)
        self._on_disk = storage.digest(path)
        self._changed = self._may_retire = True
        self.written_at = -float("inf")
        checkpoint.set_fact("settings", model.settings.to_json())
        checkpoint.set_fact("written", [self._on_disk])
        checkpoint.store_snapshots(self.arms.values(), only=True)
        checkpoint.inherit(EVENTS, model.inputs)

    def update(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            self._changed = self._may_retire = True
            self._checkpoint.store_snapshots([snapshot])
            if snapshot.retired:
                self.arms.pop(snapshot.arm, None)
            else:
                self.arms[snapshot.arm] = snapshot

    def retirements(self) -> list[Snapshot]:
        """For the learner: the arms that the model no longer holds."""
        if not (self.settings.arm_ttl and self._may_retire):
            return []
        self._may_retire = False
        kept = Model(self.settings, self.arms.values()).arms
        return [replace(snapshot, retired=True) for arm, snapshot in self.arms.items() if arm not in kept]

    def model(self) -> Model:
        inputs = self._checkpoint.newest_progress(EVENTS, INPUTS_LISTED)
        catalogue = self._catalogue.current() if self._catalogue else None
        return Model(self.settings, self.arms.values(), inputs).with_items(catalogue)

    def refresh(self, *, now: bool = False) -> None:
        """Write the model file if it is due. Call only when the checkpoint holds a finished micro-batch."""
        if not self._changed or not (now or time.monotonic() >= self.written_at + self._interval):
            return
        while (found := self._take_in_retired()) is not None:
            data = model_file.to_bytes(self.model())
            # Noted first: after a kill, either file must be known as this stream's own.
            self._checkpoint.set_fact("written", [found, digest := xxh3_128_hexdigest(data)])
            self._checkpoint.commit()
            try:
                storage.replace(self._path, data, expected=found)
                break
            except LinUCBError:
                if storage.digest(self._path) == found:
                    raise
        else:
            raise LinUCBError(
                f"something else has replaced {self._path}, so the stream stops and leaves it. Start the "
                "stream again to go on from that model, or remove the file to go on from the checkpoint"
            )
        self._checkpoint.set_fact("written", [digest])
        self._checkpoint.commit()
        if copy := keep_copy(self._path, data, self._keep):
            self._checkpoint.keep_with(self._path, copy)
        self._on_disk, self._changed, self.written_at = digest, False, time.monotonic()

    def _take_in_retired(self) -> str | None:
        """The file's digest, unless something other than `linucb retire` or `reinstate` has changed it."""
        if (found := storage.digest(self._path)) != self._on_disk:
            if (retired := _retired_if_ours(self._path, [self._on_disk], self.settings.retired)) is None:
                return None
            self.settings, self._on_disk = replace(self.settings, retired=retired), found
            self._checkpoint.set_fact("settings", self.settings.to_json())
        return found
