"""A catalogue file: following its changes, and keeping each version for the decisions that name it."""

import logging
import os
import re
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from linucb.data.decisions import jsonable
from linucb.data.requests import fresh_id
from linucb.data.values import Features
from linucb.errors import BadRecord, LinUCBError, UsageError
from linucb.features.records import encode_record
from linucb.features.settings import Catalogue, Settings
from linucb.features.terms.cross import Cross
from linucb.io import storage
from linucb.io.options import Reading, Training
from linucb.io.parsing.items import catalogue_items
from linucb.model.model import check_arm_count

_REMOTE_INTERVAL = 5.0  # seconds between looks at an object store
_VERSION = re.compile(r"\.versions/[0-9a-f]{16}$")
_FORMER = "every-item"  # a hybrid model needs an item's features for as long as it has its events
_log = logging.getLogger("linucb")


class CatalogueFile:
    """Gives the `current` version. One that cannot be read is an error at the start, and later is logged.

    A job that makes decisions is to `keep` the versions, and one that runs on is to `follow` the file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Settings,
        reading: Reading | None = None,
        keep: bool = True,
        follow: bool = True,
        key: str = "",
    ) -> None:
        self.path, self._settings, self._reading = storage.absolute(path), settings, reading or Reading()
        self._keep, self._follow, self._key = keep, follow, key or fresh_id()
        self._catalogue: Catalogue | None = None
        self._watch = storage.Watch(self.path, 0 if storage.is_local(self.path) else _REMOTE_INTERVAL)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """The copies in one worker are one object, which reads each version once."""
        return _shared, (self._key, self.path, self._settings, self._reading, self._keep, self._follow)

    def for_model(self, settings: Settings) -> "CatalogueFile":
        """For the next model, which as a rule encodes items as the last did."""
        old, new = (
            (s.item_encoder, [t.labels for t in s.encoder.of_kind(Cross)]) for s in (self._settings, settings)
        )
        return self if old == new else CatalogueFile(self.path, settings, self._reading)

    def current(self) -> Catalogue:
        with self._lock:
            if self._catalogue is None:
                self._watch.changed()
                self._catalogue = self._read()
            elif self._follow and self._watch.due():
                try:
                    if self._watch.changed():
                        self._catalogue = self._read()
                except LinUCBError as error:
                    _log.warning("keeping the catalogue in use: %s", error)
            return self._catalogue

    def _read(self) -> Catalogue:
        if os.path.isdir(self.path):
            raise UsageError(f"a catalogue is one file, and {self.path} is a folder")
        data = _to_bytes(catalogue_items(self.path, self._settings, self._reading))
        items, folder = orjson.loads(data), f"{self.path}.versions"
        vectors = _vectors(items, self._settings, self.path)
        version, former = storage.join(folder, xxh3_64_hexdigest(data)), storage.join(folder, _FORMER)
        try:
            every = orjson.loads(storage.read_bytes(former)) if vectors and storage.exists(former) else {}
            vectors = _vectors(every, self._settings, None) | vectors
            if self._keep and not storage.exists(version):
                storage.replace(version, data)
            if self._keep and vectors and not items.items() <= every.items():
                storage.replace(former, _to_bytes(every | items))
        except (LinUCBError, ValueError) as error:
            _log.warning("decisions will name a version of the catalogue that is not kept: %s", error)
        earlier = self._catalogue.vectors if self._catalogue else {}
        return Catalogue(items, version, {**earlier, **vectors})


_in_this_process: dict[str, CatalogueFile] = {}


def _shared(key: str, *arguments: Any) -> CatalogueFile:
    return _in_this_process.setdefault(key, CatalogueFile(*arguments, key=key))  # type: ignore[misc]


def open_catalogue(
    training: Training, settings: Settings, reading: Reading, *, keep: bool = True, follow: bool = False
) -> CatalogueFile | None:
    """The --catalogue, if one is given and can be read."""
    if training.catalogue is None:
        return None
    file = CatalogueFile(training.catalogue, settings, reading, keep, follow)
    file.current()
    return file


def logged_version(version: str | None, settings: Settings, given: CatalogueFile | None) -> Catalogue | None:
    """What a decision was chosen from: the version that it names, else the `given` catalogue, if any."""
    current = given.current() if given else None
    if version is None or (current and storage.base_name(version) == storage.base_name(current.version)):
        return current
    moved = [storage.join(f"{given.path}.versions", storage.base_name(version))] if given else []
    for path in [*moved, version]:
        if (items := _kept_items(path)) is not None:
            return Catalogue(items, version, _vectors(items, settings, None))
    cure = "if the catalogue has moved, name it with --catalogue, with its .versions folder beside it"
    raise BadRecord("unknown_catalogue", f"its catalogue_version {version!r:.200} cannot be read; {cure}")


@lru_cache(maxsize=4)
def _kept_items(path: str) -> Any:
    """A record names the path, so nothing is taken but a version that is named by its own digest."""
    try:
        data = storage.read_bytes(path) if _VERSION.search(path) else b""
    except (LinUCBError, ValueError):
        return None
    return orjson.loads(data) if xxh3_64_hexdigest(data) == storage.base_name(path) else None


def _to_bytes(items: Mapping[str, Features]) -> bytes:
    return orjson.dumps(items, jsonable, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)


def _vectors(items: Mapping[str, Features], settings: Settings, path: str | None) -> dict[str, list[float]]:
    """An item that the model cannot use is an error in the file at `path`, and otherwise is left out."""
    vectors, cross = {}, settings.encoder.cross
    if path and not cross:
        check_arm_count(len(items))
    for arm, features in items.items():
        try:
            if settings.items:
                vectors[arm] = encode_record(settings.items.encoder, features).tolist()
            elif cross and path:
                cross.hash_item(arm, features)
        except BadRecord as fault:
            if path:
                raise LinUCBError(f"the catalogue {path} has a bad item, {arm!r:.60}: {fault}") from None
    return vectors
