"""The first process of a server. It keeps the workers and the learner running, and knows how all is going."""

import socket
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection

import orjson

from linucb.errors import LinUCBError, UsageError
from linucb.model.model import Model
from linucb.server import app, metrics, openapi, worker
from linucb.server.children import Child
from linucb.server.config import Config
from linucb.server.follower import Follower
from linucb.server.reports import Failure, LearnerReport, Traffic, WorkerReport
from linucb.server.status import Status

_TICK = 0.1  # seconds
View = Callable[[Status], bytes]


class Supervisor:
    def __init__(
        self,
        config: Config,
        views: Mapping[str, View],
        learn: Callable[[Connection], None] | None,
        tell: Callable[[str], None],
    ) -> None:
        """`views` give the page and the model's description. `learn` runs the learner, if it runs here."""
        self._config, self._tell, self.stop = config, tell, threading.Event()
        schema = partial(
            openapi.document, keyed=bool(config.key), control=config.choosing.get("control") is not None
        )
        self._views: dict[str, View] = {
            app.METRICS: metrics.exposition,
            app.SCHEMA: lambda s: orjson.dumps(schema(s.model.settings.layout)),
            **dict.fromkeys((app.HEALTH, app.READINESS), lambda s: orjson.dumps(s.health) + b"\n"),
            **views,
        }
        self._learner = learn and Child("learner", learn, 1, self._hear_learner)
        self._learned = LearnerReport(Counter(), 0, 0) if learn else None
        self._workers: list[Child] = []
        self._lock = threading.Lock()  # of the next two
        self._reports: dict[int, WorkerReport] = {}  # by process id
        self._of_the_dead = Traffic()
        # The model, how many decisions had been made when it came, and when there was first one more.
        self._owed: tuple[Model | None, int, float | None] = None, 0, None

    def run(self, listener: socket.socket, workers: int, empty: Model | None, ready: str) -> Status | None:
        """Until `stop` is set. None if that came before it was ready."""
        try:
            # The learner goes first: it checks the options against the model, and writes the first one.
            if self._learner and (failure := self._start([self._learner])):
                if failure.wrong_call or not self._config.last_good_model.exists():
                    raise (UsageError if failure.wrong_call else LinUCBError)(failure.message)
                self._tell(f"warning: the learner has stopped: {failure.message}")
            if self.stop.is_set():
                return None
            self._follower = Follower(self._config, empty)
            work = partial(worker.work, self._config, listener)
            self._workers = [Child("worker", work, 2, self._hear_worker) for _ in range(workers)]
            if failure := self._start(self._workers):
                raise (UsageError if failure.wrong_call else LinUCBError)(failure.message)
            if self.stop.is_set():
                return None
            self._tell(ready)
            self._watch()
        finally:
            for group in (self._workers, [self._learner] if self._learner else []):
                for child in group:
                    child.ask_to_stop()
                listener.close()
                for child in group:
                    child.wait()
        return self.status()

    def _start(self, children: list[Child]) -> Failure | None:
        while not all(child.heard for child in children) and not self.stop.wait(_TICK):
            for child in children:
                if failure := child.keep_running():
                    return failure
        return None

    def _watch(self) -> None:
        told: set[str] = set()
        while not self.stop.wait(_TICK):
            for child in (*self._workers, *([self._learner] if self._learner else [])):
                pid = child.pid
                if (failure := child.keep_running()) and child is not self._learner:
                    self._tell(f"warning: a worker has stopped, and is started again: {failure.message}")
                    with self._lock:
                        if report := self._reports.pop(pid or 0, None):
                            self._of_the_dead.add(report.traffic)
            self._follower.look()
            status = self.status()
            model, made, since = self._owed
            if model is not status.model:
                self._owed = status.model, status.traffic.records["decisions"], None
            elif since is None and status.traffic.records["decisions"] > made:
                self._owed = model, made, time.monotonic()
            warnings = {_kind(warning): warning for warning in status.warnings()}
            for kind in warnings.keys() - told:
                self._tell(f"warning: {warnings[kind]}")
            if told and not warnings:
                self._tell("all is well again")
            told = set(warnings)

    def _hear_learner(self, _: int, report: LearnerReport) -> None:
        self._learned = report

    def _hear_worker(self, pid: int, message: tuple[str | None, WorkerReport]) -> tuple[int, bytes]:
        route, report = message
        with self._lock:
            # A report on one line may be overtaken on the other, and a count must never go back.
            if pid not in self._reports or report.made_at >= self._reports[pid].made_at:
                self._reports[pid] = report
        if route is None:
            return 200, b""
        status = self.status()
        try:
            return 503 if route == app.READINESS and status.log_problem else 200, self._views[route](status)
        except Exception:  # a bug in a view must not take a worker with it
            traceback.print_exc()
            return 500, b""

    def status(self) -> Status:
        follower, learner, traffic, since = self._follower, self._learner, Traffic(), self._owed[2]
        with self._lock:
            reports = list(self._reports.values())
            for part in (self._of_the_dead, *(report.traffic for report in reports)):
                traffic.add(part)
        return Status(
            model=follower.model,
            model_age=max(0.0, time.time() - follower.written_at),
            model_problem=follower.problem,
            learner_problem=learner.failure.message if learner and learner.failure else "",
            overdue=since is not None and time.monotonic() - since > self._config.lag,
            log_problem=max((report.log_problem for report in reports), default=""),
            learner=self._learned,
            traffic=traffic,
            arms=sum((report.arms for report in reports), Counter()),
            history=follower.history.periods,
            restarts={"worker": sum(child.restarts for child in self._workers)}
            | ({"learner": learner.restarts} if learner else {}),
        )


def _kind(warning: str) -> str:
    """A warning whose numbers have moved is not told again."""
    return "".join(filter(str.isalpha, warning))
