"""What a stream's stages know of its model beside their own state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from linucb.io import storage
from linucb.io.retired import RetiredArms
from linucb.model.model import Model
from linucb.model.revisions import UNREVISED, Revisions
from linucb.model.snapshot import Snapshot

_read_model = lru_cache(maxsize=1)(storage.read_model)


@dataclass(frozen=True)
class Origin:
    """`first` is the model that it started from: a file that never changes, or a function that gives it."""

    first: str | Callable[[], Model] | None = None
    revisions: Revisions = UNREVISED
    retired: RetiredArms | None = None

    @property
    def model(self) -> Model | None:
        """As it was, with the features of the first revision."""
        return (
            _read_model(self.first) if isinstance(self.first, str) else self.first() if self.first else None
        )

    def arms(self) -> list[Snapshot]:
        return [self._revised(snapshot) for snapshot in model.arms.values()] if (model := self.model) else []

    def arm(self, arm: str) -> Snapshot | None:
        snapshot = model.arms.get(arm) if (model := self.model) else None
        return snapshot and self._revised(snapshot)

    def _revised(self, snapshot: Snapshot) -> Snapshot:
        every, current = self.revisions.settings, self.revisions.current
        return snapshot.under(every[0], every[current]) if current else snapshot


Initial = str | Callable[[], Model] | Origin


def as_origin(initial: Initial | None) -> Origin:
    return initial if isinstance(initial, Origin) else Origin(initial)
