"""Noticing that a model file has been replaced, on a disk or in an object store."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from linucb import model_file
from linucb.errors import LinUCBError
from linucb.model.model import Model

_log = logging.getLogger("linucb")


class ModelWatch:
    """Its callers do the looking, so there is no thread to lose in a fork or to stop at exit."""

    def __init__(self, path: str | os.PathLike[str], interval: float | None) -> None:
        self._name, self._interval = os.fspath(path), interval
        self._file = None if self._name.startswith(("s3://", "gs://")) else Path(path).absolute()
        self._seen: object = None
        self.complaint = ""  # why the last look failed
        self.missing = False  # whether that was for want of a file
        self._next_look = time.monotonic() + (interval or 0)
        self.lock = threading.Lock()  # held by the one caller who is loading

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"lock": None, "_next_look": 0.0}  # another machine has another clock

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, lock=threading.Lock())

    def _look(self) -> tuple[object, bytes]:
        """A stamp that changes with the file, and its contents unless that stamp has been seen."""
        self.missing = False
        try:
            if self._file:
                status = self._file.stat()
                stamp = status.st_ino, status.st_size, status.st_mtime_ns
                return stamp, b"" if stamp == self._seen else self._file.read_bytes()
            from pyarrow.fs import FileSystem

            store, key = FileSystem.from_uri(self._name)
            with store.open_input_file(key) as file:
                stamp = file.metadata()  # it has the ETag; a store's times are only whole seconds
                return stamp, b"" if stamp == self._seen else file.read()
        except (OSError, ValueError) as error:
            self.missing = isinstance(error, FileNotFoundError)
            cause = getattr(error, "strerror", None) or error
            raise LinUCBError(f"cannot read the model {self._name}: {cause}") from None

    def first_model(self) -> Model:
        stamp, data = self._look()
        with suppress(LinUCBError):  # an object may be replaced between asking its size and reading it
            model, self._seen = model_file.read(data, self._name), stamp
            return model
        self._seen, data = self._look()
        return model_file.read(data, self._name)

    def due(self) -> bool:
        return self._interval is not None and time.monotonic() >= self._next_look

    def changed_model(self) -> Model | None:
        """The file's model if the file has changed and can be read."""
        try:
            stamp, data = self._look()
            model = None if stamp == self._seen else model_file.read(data, self._name)
        except LinUCBError as error:
            # Tried again at the next look: a permission or a mount may be mended with the file unchanged.
            if str(error) != self.complaint:
                _log.warning("keeping the model in use: %s", error)
            self.complaint = str(error)
            return None
        finally:  # counted from the end of the look, or a store that times out would hold up every call
            self._next_look = time.monotonic() + (self._interval or 0)
        self._seen, self.complaint = stamp, ""
        return model
