"""The supervisor's watch on the model file. It hands each good model on to the workers."""

import os
import time
from contextlib import suppress
from dataclasses import replace

from linucb import model_file
from linucb.errors import LinUCBError
from linucb.io import storage
from linucb.model.model import Model
from linucb.model_watch import ModelWatch
from linucb.server.config import Config
from linucb.server.history import History

_LOCAL_SECONDS, _STORE_SECONDS = 0.2, 2.0  # between looks


class Follower:
    def __init__(self, config: Config, empty: Model | None) -> None:
        """The `empty` model stands in until a job elsewhere writes its first."""
        self._config, self._local = config, storage.is_local(config.model)
        self._watch = ModelWatch(config.model, _LOCAL_SECONDS if self._local else _STORE_SECONDS)
        self.history, self.written_at = History(config.state / "history.json"), time.time()
        self._awaited, self._copy_problem, self._copied = False, "", False
        try:
            self.model = self._watch.first_model()
            self._note_time()
        except LinUCBError as error:
            self._watch.complaint = str(error)
            if config.last_good_model.exists():
                self.model, self._copied = model_file.load(config.last_good_model), True
            elif empty is not None and self._watch.missing:
                self.model, self._awaited = empty, True
            else:
                raise
        self._copy()
        if not config.last_good_model.exists():
            raise LinUCBError(self._copy_problem)

    @property
    def problem(self) -> str:
        return self._copy_problem or ("" if self._awaited and self._watch.missing else self._watch.complaint)

    def look(self) -> None:
        if not self._watch.due():
            return
        if (model := self._watch.changed_model()) is not None:
            self.history.add(self.model, model, time.time())
            self.model, self._awaited, self._copied = model, False, False
            self._note_time()
        self._copy()

    def _note_time(self) -> None:
        self.written_at = time.time()
        with suppress(OSError):
            self.written_at = os.stat(self._config.model).st_mtime if self._local else self.written_at

    def _copy(self) -> None:
        if not self._copied:
            settings = self.model.settings
            if column := self._config.arm_column:
                settings = replace(settings, columns=settings.columns | {"arm": column})
            try:
                model_file.save(Model(settings, self.model.arms.values()), self._config.last_good_model)
                self._copied, self._copy_problem = True, ""
            except LinUCBError as error:
                self._copy_problem = str(error)
