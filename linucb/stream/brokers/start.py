"""The model that a broker stream starts from.

Workers read an arm from it when they first meet that arm, which may be months later, and by then the job
has rewritten --model many times. So it is copied into the folder `MODEL.start`, under its digest.
The joins that the job has taken over from it lie beside the copy.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from linucb.data.times import NO_TIME, format_time, now
from linucb.errors import UsageError
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.store import ModelStore
from linucb.join.batch import Carried
from linucb.model.model import Model
from linucb.model.revisions import Revisions
from linucb.stream.start import StartingModel


class JobRecord(NamedTuple):
    """How the newest job on a model was started. Its fields are the keys of `job.json`."""

    model: str  # the path of the copy
    join_shards: int
    scorer_shards: int
    history_end: int | None = None  # records up to this time are skipped
    revisions: Sequence[dict[str, Any]] = ()  # each later `layout` and `ridge` that it was restored with
    started: int | None = None  # events that were sent before this time may be in that model


class TakenOver(NamedTuple):
    """The open joins that a job took out of its first model."""

    path: str
    at: int  # they stay open for a wait from this time

    @classmethod
    def beside(cls, first: str) -> "TakenOver | None":
        if not (first and storage.exists(path := f"{first}.joins")):
            return None
        return cls(path, int(storage.read_bytes(path).partition(b" ")[0]))

    @staticmethod
    def keep(first: str, joins: Carried) -> None:
        storage.replace(f"{first}.joins", f"{now()} {joins.to_text()}".encode())

    def load(self) -> Carried:
        return Carried.from_text(storage.read_bytes(self.path).decode().partition(" ")[2])


def history_end(resumed: Model | None) -> int:
    if resumed is None or resumed.newest == NO_TIME:
        raise UsageError("--skip-history needs --resume, with a model of events that had timestamps")
    if resumed.newest > now():
        raise UsageError(
            f"--skip-history would skip new records too: the model has an event from the future, "
            f"{format_time(resumed.newest)}. Check this machine's clock, or train again with --until"
        )
    return resumed.newest


def revised(record: JobRecord, first: Settings, wanted: Settings) -> tuple[JobRecord, Revisions]:
    """For a restore with the `wanted` settings, which become a new revision unless they have been one."""
    stored = [_revision(first), *record.revisions]
    every = [Settings.from_json(fields) for fields in stored]
    own = Settings.from_json(_revision(wanted))
    if own not in every:
        stored.append(_revision(wanted))
        every.append(own)
    return record._replace(revisions=tuple(stored[1:])), Revisions(every, every.index(own))


def _revision(settings: Settings) -> dict[str, Any]:
    return Settings(settings.encoder, settings.ridge).to_json()


class StartFolder:
    """`MODEL.start`. For a job that the runner restores, it is the `SavedState`."""

    def __init__(self, model_path: str) -> None:
        self._folder = f"{model_path}.start"
        self._record = storage.join(self._folder, "job.json")

    def exists(self) -> bool:
        return storage.exists(self._record)

    def keep(self, data: bytes) -> str:
        """The path of a copy of `data` that never changes."""
        if not self.holds(data):
            storage.replace(self._copy(data), data)
        return self._copy(data)

    def holds(self, data: bytes | None) -> bool:
        return storage.exists(self._copy(data))

    def _copy(self, data: bytes | None) -> str:
        return storage.join(self._folder, f"{storage.digest_of(data)[:16]}.avro")

    def remember(self, record: JobRecord) -> None:
        fields = record._replace(model=storage.base_name(record.model))._asdict()
        in_use = {name: value for name, value in fields.items() if value not in (None, ())}
        storage.replace(self._record, json.dumps(in_use).encode())

    def recall(self) -> JobRecord:
        if not self.exists():
            raise UsageError(
                f"a restored job needs the folder {self._folder}, which its first run made; "
                "give the same --model, or move that folder along with it"
            )
        try:
            record = JobRecord(**json.loads(storage.read_bytes(self._record)))
        except (ValueError, TypeError):
            raise UsageError(f"{self._record} is damaged; restore it from a copy") from None
        return record._replace(
            model=storage.join(self._folder, record.model), revisions=tuple(record.revisions)
        )

    def supersedes(self, resume: str) -> bool:
        """Only one of its own copies can be the first model of an earlier job's state."""
        return resume != storage.join(self._folder, storage.base_name(resume))

    def own_model(self) -> StartingModel:
        first = self.recall().model
        return StartingModel(ModelStore(first).load(), first)
