"""A runner's state outlives a change of features or ridge, and cannot be rewritten from outside.

So a stored value is marked with the revision that it was written under, and is converted when it is read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from linucb.data.events import Events
from linucb.errors import LinUCBError
from linucb.features.changes import reencoded
from linucb.features.settings import Settings
from linucb.model.snapshot import Snapshot

_MARK, _NUMBER_BYTES = b"REV", 5


@dataclass(frozen=True)
class Revisions:
    """Every encoder and ridge that a job has run with. Values of the first have no mark."""

    settings: Sequence[Settings] = ()
    current: int = 0

    def pack(self, value: Events | Snapshot) -> bytes:
        if not self.current:
            return value.to_bytes()
        return _MARK + self.current.to_bytes(_NUMBER_BYTES, "little") + value.to_bytes()

    def events(self, stored: bytes) -> Events:
        old, data = self._unmarked(stored)
        events = Events.from_bytes(data)
        if old is None:
            return events
        return reencoded(events, old.encoder, self.settings[self.current].encoder)

    def snapshot(self, stored: bytes) -> Snapshot:
        old, data = self._unmarked(stored)
        snapshot = Snapshot.from_bytes(data)
        return snapshot if old is None else snapshot.under(old, self.settings[self.current])

    def _unmarked(self, data: bytes) -> tuple[Settings | None, bytes]:
        """With the settings that it was written under, unless those are the current ones."""
        number, end = 0, len(_MARK) + _NUMBER_BYTES
        if data.startswith(_MARK):
            number, data = int.from_bytes(data[len(_MARK) : end], "little"), data[end:]
        if number == self.current:
            return None, data
        if number >= len(self.settings):
            raise LinUCBError(
                "the restored state has features that the folder MODEL.start does not know; "
                "restore that folder too, or start a new job with --resume"
            )
        return self.settings[number], data


UNREVISED = Revisions()
