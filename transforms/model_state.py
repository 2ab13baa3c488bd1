"""Every arm's newest snapshot, held in the state of one key, for a stream's scorer and model writer."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from linucb.data.inputs import Input
from linucb.features.catalogue import Catalogue
from linucb.features.settings import Settings
from linucb.model.model import Model, newest_snapshots
from linucb.model.snapshot import Snapshot
from linucb.policy.scorer import Scorer
from transforms.origin import Initial, as_origin


@dataclass
class _Decoded:
    settings: Settings
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    stamp: str = ""
    entries: int = 0  # in the bag
    scorer: Scorer | None = None
    stale: bool = True


# Decoding every arm for every element would cost more than scoring. A stamp is its holder's id, by which
# this is keyed, and a part that changes with each write: after a rollback it differs, and the bag is read.
_decoded: dict[str, _Decoded] = {}


class ModelState:
    """A bag that grows by one entry per snapshot and is compacted now and then: no value holds all arms."""

    def __init__(self, bag: Any, stamp: Any, settings: Settings, initial: Initial | None = None) -> None:
        """State that is still empty starts from the model `initial`."""
        self._bag, self._stamp, self._origin = bag, stamp, as_origin(initial)
        written = stamp.read()
        self._holder = written.partition(":")[0] if written else uuid.uuid4().hex
        if (cached := _decoded.get(self._holder)) and cached.stamp == written:
            self._current = cached
            return
        stored = [self._origin.revisions.snapshot(data) for data in bag.read()]
        self._current = _Decoded(settings, newest_snapshots(stored), written, len(stored))
        if written:
            _decoded[self._holder] = self._current
        else:
            self.add(self._origin.arms())

    def add(self, snapshots: Iterable[Snapshot]) -> None:
        current = self._current
        _decoded.pop(self._holder, None)
        for snapshot in snapshots:
            old = current.snapshots.get(snapshot.arm)
            if old is None or snapshot.version > old.version:
                current.snapshots[snapshot.arm] = snapshot
                self._bag.add(self._origin.revisions.pack(snapshot))
                current.entries, current.stale = current.entries + 1, True
                if snapshot.retired:
                    current.entries += 2  # so that a run of retirements, too, leads to compaction
        if current.entries > 2 * len(current.snapshots) + 64:
            current.snapshots = {arm: kept for arm, kept in current.snapshots.items() if not kept.retired}
            self._bag.clear()
            for kept in current.snapshots.values():
                self._bag.add(self._origin.revisions.pack(kept))
            current.entries = len(current.snapshots)
        current.stamp = f"{self._holder}:{uuid.uuid4().hex}"
        self._stamp.write(current.stamp)
        _decoded[self._holder] = current

    def model(self, inputs: Sequence[Input] = ()) -> Model:
        return Model(self._current.settings, self._current.snapshots.values(), inputs)

    def scorer(self, catalogue: Catalogue | None = None) -> Scorer:
        current, listed = self._current, self._origin.retired
        if listed and (retired := listed.current()) != current.settings.retired:
            current.settings, current.scorer = replace(current.settings, retired=retired), None
        if current.scorer is None or current.stale or current.scorer.catalogue is not catalogue:
            current.scorer, current.stale = Scorer(self.model(), current.scorer, catalogue), False
        return current.scorer
