"""The learner of `linucb serve --data`: the stream on folders, which also ages out the log behind it."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from linucb.data.times import SECOND, as_duration, now
from linucb.errors import LinUCBError, UsageError
from linucb.evaluation.lift import lift
from linucb.io import storage
from linucb.io.listing import REJECTED_SUFFIX
from linucb.io.parsing.schema import NeedsRecords, infer_settings
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.server.children import longer, portable
from linucb.server.config import of_loop
from linucb.server.experiment import Experiment
from linucb.server.files import DECISIONS, REWARDS, ROLL_BYTES, STATE, age_out, file_name
from linucb.server.reports import LearnerReport
from linucb.stream.loop import Controls, Status
from linucb.stream.start import check_new_model
from pipeline.display.status import notices
from pipeline.display.terminal import say
from pipeline.jobs import folder_stream
from pipeline.options.learning import ServeOptions

_PAUSE, _DRAIN_SECONDS, _TIDY_SECONDS = 0.5, 10.0, 60.0
_STEADY_SECONDS = 60.0  # a stream that has run for this long is started again soon
_NICENESS = 5
_LIFT_SHARE = 0.1  # of the learner's time, while it keeps up


def learn(loops: Mapping[str, ServeOptions], supervisor: Connection) -> None:
    """The whole of the learner's process. Each loop has a thread, so that all share Beam and Numba."""
    ending, turn = threading.Event(), threading.Lock()

    def exchange(name: str, news: object) -> bool:
        with turn:
            supervisor.send((name, news))
            return bool(supervisor.recv())

    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    os.nice(_NICENESS)  # a visitor waits for a worker, and nobody for the learner
    threads = [
        threading.Thread(target=_keep_learning, args=(name, options, partial(exchange, name), ending))
        for name, options in loops.items()
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _keep_learning(
    name: str, options: ServeOptions, report: Callable[[object], bool], ending: threading.Event
) -> None:
    """A stream that fails is started again. `report` says whether the server has the loop's data folder."""
    pause = 0.0
    while True:
        started = time.monotonic()
        try:
            if report(None):
                ServedStream(name, options, report, ending).run()
        except Exception as error:
            report(portable(error))
        pause = longer(0.0 if time.monotonic() - started > _STEADY_SECONDS else pause)
        if ending.wait(pause):
            return


class ServedStream:
    def __init__(
        self,
        name: str,
        options: ServeOptions,
        report: Callable[[LearnerReport], object],
        ending: threading.Event,
    ) -> None:
        """`ending` is set once the workers have stopped."""
        assert options.data is not None
        self._name = name
        self._ending = ending
        self._options = options
        self._report = report
        self._data = Path(storage.absolute(options.data))
        self._rejected = self._data / "rejected" / f"current{REJECTED_SUFFIX}"
        self._keep = as_duration(options.keep_logs) / SECOND if options.keep_logs else None
        # Rewards that match nothing are a warning. A failure would come again at each restart, for ever.
        self._controls = Controls(on_status=self._after_round, tell=self._tell, ids_must_match=False)
        self._lift = _Lift(options, self._data)
        self._draining_since = math.inf
        self._tidy_at = 0.0
        self._told: set[str] = set()

    def run(self) -> None:
        options = replace(
            self._options,
            events=str(self._data / DECISIONS),
            rewards=str(self._data / REWARDS),
            rejected=self._options.rejected or str(self._rejected),
            reading=replace(self._options.reading, time_unit="s", time_format=None),  # the log has ISO 8601
        )
        folder_stream.stream(options, self._controls, self._empty_model)

    def _tell(self, notice: str) -> None:
        if not (notice.startswith("watching") or notice.endswith("with 0 events learned")):
            say(of_loop(self._name, notice))

    def _empty_model(self) -> Model:
        """A stream would wait for records to show it the features, and there are none before a model."""
        options = self._options
        check_new_model(options.training)
        try:
            return Model(infer_settings(options.training, options.reading, []))
        except NeedsRecords as error:
            raise UsageError(
                f"there is no {options.model} yet, and no record to tell what these options mean: {error}"
            ) from error

    def _after_round(self, status: Status) -> None:
        counts = status.tally.counts
        report = LearnerReport(counts, status.backlog, status.open_joins, self._lift.lift, self._lift.problem)
        self._report(report._replace(read_until=status.read_until))
        for notice in notices(status.tally, self._told):
            self._tell(notice)
        if self._ending.is_set():  # what the workers logged last must be read under the features that it has
            self._draining_since = min(self._draining_since, time.monotonic())
            if time.monotonic() - self._draining_since > (_PAUSE if status.idle else _DRAIN_SECONDS):
                self._controls.stop.set()
            return
        self._lift.refresh()
        if status.backlog:
            return
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + min(_TIDY_SECONDS, self._keep or _TIDY_SECONDS)
            _tidy(
                self._data,
                self._rejected,
                self._keep,
                min(status.read_until / SECOND, self._lift.needs_since),
            )
        # The log grows with each request, and a round costs much the same for one as for many.
        self._controls.stop.wait(min(_PAUSE, as_duration(self._options.grace) / SECOND / 4))


class _Lift:
    """The control group's lift, if there is one. No trouble with it stops the learning."""

    def __init__(self, options: ServeOptions, data: Path) -> None:
        self._experiment, self._interval = None, as_duration(options.snapshot_interval) / SECOND
        self._due_at, self.problem = 0.0, ""
        if (control := options.policy.control) and options.join:
            design = repr((control.baseline, control.by, options.policy.seed))
            grace = as_duration(options.grace) / SECOND
            stored = ModelStore(options.model).followed(fresh=True)
            weights = options.reading.reward_weights or (stored.settings.rewards if stored else {}).get(
                "reward_weights"
            )
            self._experiment = Experiment(data, data / STATE / "lift", design, options.join, grace, weights)
        self.lift = lift(self._experiment.sums) if self._experiment else None

    @property
    def needs_since(self) -> float:
        return self._experiment.needs_since if self._experiment else math.inf

    def refresh(self) -> None:
        if self._experiment is None or (started := time.monotonic()) < self._due_at:
            return
        try:
            behind, self.problem = self._experiment.advance(), ""
        except (OSError, LinUCBError) as error:
            behind, self.problem = False, str(error)
        self.lift = lift(self._experiment.sums)
        pause = max(self._interval, (time.monotonic() - started) / _LIFT_SHARE)
        self._due_at = started + (0.0 if behind else pause)


def _tidy(data: Path, rejected: Path, keep: float | None, read_until: float) -> None:
    with suppress(OSError):  # the next time will do
        status = rejected.stat()
        if status.st_size >= ROLL_BYTES or (keep and status.st_size and status.st_mtime < time.time() - keep):
            rejected.rename(rejected.with_name(file_name(now()).removesuffix(".jsonl") + REJECTED_SUFFIX))
    for folder in (data / DECISIONS, data / REWARDS, rejected.parent) if keep else ():
        with suppress(OSError):
            age_out(folder, min(time.time() - (keep or 0), read_until))
