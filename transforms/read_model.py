"""Reading a model file: the launcher takes its settings, and a worker its snapshots."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam

from linucb.data.requests import fresh_id
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.model.snapshot import Snapshot
from transforms.base import PCollection, Stage

_in_this_process: weakref.WeakValueDictionary[str, Model] = weakref.WeakValueDictionary()


class StoredModel(NamedTuple):
    snapshots: PCollection
    settings: Settings


class ReadModel(Stage):
    """A model file's snapshots and settings, of one model even if the file is replaced. Gives `StoredModel`.

    A worker in this process shares what the launcher has read. Another reads the file again, and takes it if
    its settings are still the same and, `with_inputs`, its events too. A model that is to be `rewritten` is
    always read again, since a run that has changed it must not be undone.
    """

    def __init__(self, path: str, *, with_inputs: bool = False, rewritten: bool = False) -> None:
        super().__init__()
        self._path, self._key, self._strict = storage.absolute(path), fresh_id(), with_inputs or rewritten
        self.model = ModelStore(path).load()
        if not rewritten:
            _in_this_process[self._key] = self.model

    def expand(self, begin: Any) -> StoredModel:
        load = beam.FlatMap(_load, self._key, _identity(self.model, self._strict), self._strict)
        snapshots = begin | "Path" >> beam.Create([self._path]) | "Load" >> load.with_output_types(Snapshot)
        return StoredModel(snapshots, self.model.settings)


def _identity(model: Model, strict: bool) -> Any:
    return (model.settings, model.events, list(model.inputs)) if strict else model.settings


def _load(path: Any, key: str, identity: Any, strict: bool) -> Iterator[Any]:
    model = _in_this_process.get(key) or ModelStore(path).load()
    if _identity(model, strict) != identity:
        raise LinUCBError(f"another run changed {path} while this one was starting from it; run again")
    yield from model.arms.values()
