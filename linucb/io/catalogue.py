"""A catalogue file: following its changes, and keeping each version for the decisions that name it."""

import logging
import os
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest

from linucb.data.decisions import jsonable
from linucb.data.requests import fresh_id
from linucb.data.values import Features, is_gap
from linucb.errors import BadRecord, LinUCBError, UsageError
from linucb.features.records import encode_record
from linucb.features.settings import Catalogue, Settings
from linucb.features.terms.cross import Cross
from linucb.io import storage
from linucb.io.listing import format_of, is_gzipped
from linucb.io.options import Reading, Training
from linucb.io.parsing.items import catalogue_items
from linucb.model.model import check_arm_count

_REMOTE_INTERVAL = 5.0  # seconds between looks at an object store
SETTLING_SECONDS = 60.0  # for which a file that looks cut short must stand unchanged
_VERSION = re.compile(r"\.versions/[0-9a-f]{16}$")
_FORMER = "every-item"  # a hybrid model needs an item's features for as long as it has its events
_TYPE_NAMES: dict[type, str] = {str: "text", list: "lists", dict: "objects"}
_log = logging.getLogger("linucb")


class _Contents(NamedTuple):
    items: dict[str, Features]  # in the file's order
    ends_in_a_row: bool  # it is CSV, with no end to its last line


class CatalogueFile:
    """Gives the `current` version. One that cannot be read is an error at the start.

    Later the one in use stays if the file is unsound or may be half written, and `problem` says why.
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
        self.problem: str | None = None
        self._in_use: _Contents | None = None
        self._waiting: tuple[_Contents, float] | None = None  # and when it will have stood long enough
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
        if old == new:
            return self
        file = CatalogueFile(self.path, settings, self._reading)
        file._in_use = self._in_use if self.problem else None
        return file

    def current(self) -> Catalogue:
        with self._lock:
            if self._catalogue is None and self._in_use is None:
                self._watch.changed()
                self._take(self._read())
            elif self._catalogue is None or (self._follow and self._watch.due()):
                try:
                    self._look()
                except LinUCBError as error:
                    self._keep_in_use(str(error))
                if self._catalogue is None and self._in_use:
                    self._catalogue = self._made(self._in_use)
            assert self._catalogue is not None
            return self._catalogue

    def _look(self) -> None:
        assert self._in_use is not None
        if not self._watch.changed():
            if self._waiting and time.monotonic() >= self._waiting[1]:
                contents, self._waiting = self._waiting[0], None
                self._take(contents)
            return
        self._waiting = None
        contents = self._read()
        _check_columns(self._in_use.items, contents.items, self._settings, self.path)
        if doubt := _looks_cut_short(self._in_use, contents):
            self._waiting = contents, time.monotonic() + SETTLING_SECONDS
            self._keep_in_use(
                f"{self.path} may be half written, since {doubt}; it is taken up once it has stood "
                f"unchanged for {SETTLING_SECONDS:g} seconds"
            )
        else:
            self._take(contents)

    def _keep_in_use(self, problem: str) -> None:
        self.problem = problem
        _log.warning("keeping the catalogue in use: %s", problem)

    def _take(self, contents: _Contents) -> None:
        self._catalogue = self._made(contents)
        self._in_use, self.problem = contents, None

    def _read(self) -> _Contents:
        if os.path.isdir(self.path):
            raise UsageError(f"a catalogue is one file, and {self.path} is a folder")
        is_text = format_of(self.path) == "csv" and not is_gzipped(self.path) and storage.exists(self.path)
        # Before the items, so that a last row which is finished in between still counts as unfinished.
        unended = is_text and not storage.read_bytes(self.path).rstrip(b"\0").endswith((b"\n", b"\r"))
        return _Contents(catalogue_items(self.path, self._settings, self._reading), unended)

    def _made(self, contents: _Contents) -> Catalogue:
        data = _to_bytes(contents.items)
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


def _looks_cut_short(old: _Contents, new: _Contents) -> str | None:
    tail = list(old.items)[len(new.items) :]
    if 3 * len(new.items) < len(old.items) or (tail and new.items.keys().isdisjoint(tail)):
        return f"it has {len(new.items):,} items where there were {len(old.items):,}"
    return "its last line has no end" if new.ends_in_a_row and not old.ends_in_a_row else None


def _check_columns(
    old: Mapping[str, Features], new: Mapping[str, Features], settings: Settings, path: str
) -> None:
    """A column that the model reads must go on holding what nearly all items had in it."""
    after = _types(new)
    for name, types in _types(old).items():
        if not (settings.shared_only or name in settings.item_encoder.columns):
            continue
        (was, count), found = types.most_common(1)[0], after[name]
        gone = not found and types.total() == len(old)
        if gone or (count >= 0.9 * types.total() and 2 * found[was] < found.total()):
            now = "nothing" if gone else next(kind for kind, _ in found.most_common() if kind != was)
            raise LinUCBError(
                f"the column {name!r:.60} of {path} held {was}, and now holds {now}; if that is meant, "
                "start again, with a model that was trained on it"
            )


def _types(items: Mapping[str, Features]) -> defaultdict[str, Counter[str]]:
    """For each column, how many items have a value of each type."""
    types: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for features in items.values():
        for name, value in features.items():
            if not is_gap(value):
                types[name][_TYPE_NAMES.get(type(value), "numbers")] += 1
    return types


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
