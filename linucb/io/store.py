"""A model's place, on a disk or in an object store: the file, and its earlier forms in `MODEL.history`."""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from linucb import model_file
from linucb.errors import LinUCBError, UsageError
from linucb.io import atomic, listing, storage
from linucb.io.storage import Watch, digest_of
from linucb.model.model import Model

_log = logging.getLogger("linucb")
_HEADER_SECONDS = 5.0  # between looks at the retired arms in an object store

# A kept model is named for the time when it was kept, and marked once a rollback has passed over it.
_KEPT_NAME = re.compile(r"\d{4}-\d\d-\d\dT\d\d(\d{4}\.\d{6})?(\.undone)?\.avro")
_UNDONE = ".undone.avro"
# Unless a number is asked for, copies are thinned to these limits. The newest two always stay.
_KEPT_COPIES, KEPT_BYTES = 30, 2**30


class ModelStore:
    """Loads, saves and follows one model file. It can be pickled, and takes one thread at a time."""

    def __init__(self, path: str | os.PathLike[str], interval: float | None = None) -> None:
        """With an `interval`, in seconds, `due` says when it is time to call `changed`."""
        self.path = storage.absolute(path)
        self.history = History(self.path)
        self.problem = ""  # why the last `load` or `changed` failed
        self.missing = False  # whether that was for want of a file
        self._watch = Watch(self.path, interval)
        self._known = ""  # the digest of what was last loaded or saved
        self._followed: model_file.Header | None = None
        self._header_watch = Watch(self.path, 0 if storage.is_local(self.path) else _HEADER_SECONDS)

    def exists(self) -> bool:
        return storage.exists(self.path)

    def digest(self) -> str:
        """Of the file's bytes, or `storage.ABSENT`."""
        return storage.digest(self.path)

    def read_bytes(self) -> bytes | None:
        """None if there is no file."""
        with storage.reaching(f"the model {self.path}"):
            try:
                with storage.open_file(self.path) as file:
                    return file.read()
            except FileNotFoundError:
                return None

    def header(self) -> model_file.Header:
        with storage.reaching(self.path), storage.open_file(self.path) as file:
            return model_file.read_header(file, self.path)

    def load(self) -> Model:
        try:
            self.missing = False
            self._watch.changed()
            return self._decode(self.read_bytes())
        except LinUCBError as error:
            self.problem = str(error)
            raise

    def due(self) -> bool:
        return self._watch.due()

    def changed(self) -> Model | None:
        """The model, if the file can be read and is not what this object last loaded or saved."""
        try:
            self.missing = False
            # After a problem it is read all the same: a mount may be mended with the file unchanged.
            if self._watch.changed() or self.problem:
                data = self.read_bytes()
                if digest_of(data) != self._known:
                    return self._decode(data)
            self.problem = ""
        except LinUCBError as error:
            if str(error) != self.problem:
                _log.warning("keeping the model in use: %s", error)
            self.problem = str(error)
        return None

    def _decode(self, data: bytes | None) -> Model:
        if data is None:
            self.missing = True
            raise UsageError(f"there is no model at {self.path}")
        try:
            model = model_file.read(data, self.path)
        except LinUCBError:
            # An object may be replaced between asking its size and reading it.
            if (again := self.read_bytes()) == data:
                raise
            return self._decode(again)
        self._known = digest_of(data)
        self.problem = ""
        return model

    def save(self, model: Model, *, expected: str | None = None) -> None:
        """Replace the file atomically, provided that its digest is still the `expected` one."""
        retired = self.still_retired(model.settings.retired)
        data = model_file.to_bytes(model)
        if retired != model.settings.retired:
            data = model_file.with_retired(data, self.path, retired)
        self.save_bytes(data, expected=expected)

    def still_retired(self, own: Iterable[str]) -> tuple[str, ...]:
        """A model's `own` retired arms, and those that were retired at this path before it was built."""
        return tuple(sorted({*own, *self.history.note("retired")}))

    def save_bytes(self, data: bytes, *, expected: str | None = None) -> None:
        if storage.is_local(self.path):
            atomic.sweep(Path(self.path).resolve())
        storage.replace(self.path, data, expected)
        self._known = digest_of(data)

    def followed(self, *, fresh: bool = False) -> model_file.Header | None:
        """The file's header, cheaply enough for each request. None until it has been read."""
        with suppress(LinUCBError):
            if fresh or (self._header_watch.due() and self._header_watch.changed()):
                self._followed = self.header()
        return self._followed

    def retired(self, default: tuple[str, ...] = (), *, fresh: bool = False) -> tuple[str, ...]:
        header = self.followed(fresh=fresh)
        return header.settings.retired if header else default

    def set_retired(self, change: Callable[[set[str]], Iterable[str]]) -> tuple[str, ...]:
        """Change the file's retired arms and nothing else in it, though a stream may be writing it."""
        while True:
            data = storage.read_bytes(self.path)
            before = model_file.read_header(io.BytesIO(data), self.path).settings.retired
            after = tuple(sorted(set(change(set(before)))))
            self.history.set_note("retired", after)
            if after == before:
                return after
            try:
                storage.replace(self.path, model_file.with_retired(data, self.path, after), digest_of(data))
                return after
            except LinUCBError:
                if storage.read_bytes(self.path) == data:
                    raise


class History:
    """Copies of a model file to roll back to. The newest `limit` stay, or all with a limit of 0.

    With a negative limit they are thinned, so that they lie further apart the older they are.
    """

    def __init__(self, model_path: str) -> None:
        self.folder = f"{model_path}.history"

    def copies(self) -> list[str]:
        """Their paths, oldest first."""
        found = listing.matches(f"{self.folder}/")
        return sorted(path for path in found if _KEPT_NAME.fullmatch(storage.base_name(path)))

    def note(self, name: str) -> list[Any]:
        """A list that outlives the model file."""
        path = f"{self.folder}/{name}"
        try:
            return list(json.loads(storage.read_bytes(path))) if storage.exists(path) else []
        except (ValueError, TypeError):
            raise LinUCBError(f"{path} is damaged; restore it from a copy, or remove it") from None

    def set_note(self, name: str, values: Iterable[Any]) -> None:
        storage.replace(f"{self.folder}/{name}", json.dumps(list(values)).encode())

    def standing(self) -> list[str]:
        """The copies that no rollback has passed over."""
        return [copy for copy in self.copies() if not copy.endswith(_UNDONE)]

    def keep(self, data: bytes, limit: int = 0) -> str:
        """Keep a model that is to be replaced, unless it is the last one kept. Gives the copy."""
        standing = self.standing()
        if standing and storage.read_bytes(standing[-1]) == data:
            return standing[-1]
        return self._add(f"{self.folder}/{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}.avro", data, limit)

    def keep_hourly(self, data: bytes, limit: int) -> str | None:
        """Keep a stream's first model of each hour, if there is a limit. Gives the copy if it is new."""
        hour = f"{self.folder}/{datetime.now(UTC):%Y-%m-%dT%H}"
        if not limit or storage.exists(hour + ".avro") or storage.exists(hour + _UNDONE):
            return None
        return self._add(hour + ".avro", data, limit)

    def _add(self, copy: str, data: bytes, limit: int) -> str:
        storage.replace(copy, data)
        for old in self._thinned_out() if limit < 0 else self.copies()[:-limit]:
            if old != copy:
                storage.remove(old)
        return copy

    def _thinned_out(self) -> Iterator[str]:
        size_of = os.path.getsize if storage.is_local(self.folder) else storage.object_size
        sizes = {copy: size_of(copy) or 0 for copy in self.copies()}
        while len(sizes) > 2 and (len(sizes) > _KEPT_COPIES or sum(sizes.values()) > KEPT_BYTES):
            copies = list(sizes)
            times = [datetime.fromisoformat(self.time_of(copy)).timestamp() for copy in copies]
            ages = [times[-1] - time + 1 for time in times]
            # The one that leaves the smallest gap for its age. The oldest goes last.
            place = min(range(1, len(copies) - 2), key=lambda i: ages[i - 1] / ages[i + 1], default=0)
            del sizes[copies[place]]
            yield copies[place]

    def undo_after(self, restored: str, replaced: str | None) -> str | None:
        """Mark the copies that a rollback has passed over. Gives the new path of the one that it `replaced`.

        A model that was `restored` from elsewhere passes over only that one.
        """
        copies = self.copies()
        passed = copies[copies.index(restored) + 1 :] if restored in copies else [replaced]
        for copy in passed:
            if copy and not copy.endswith(_UNDONE):
                storage.move_into_place(copy, marked := copy.removesuffix(".avro") + _UNDONE)
                replaced = marked if copy == replaced else replaced
        return replaced

    @staticmethod
    def time_of(copy: str) -> str:
        """The part of its name that stays when it is marked as undone."""
        return storage.base_name(copy).removesuffix(_UNDONE).removesuffix(".avro")
