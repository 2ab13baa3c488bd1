"""A loop as the supervisor holds it: the model that it follows, how it is doing, and what is wrong."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from linucb.data.tally import EXPECTED_REASONS
from linucb.errors import LinUCBError
from linucb.io import storage
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.report.history import RewardHistory
from linucb.report.page import Live, Report
from linucb.report.text import rough_duration
from linucb.server.config import Config
from linucb.server.reports import LearnerReport, Traffic, WorkerReport

_LOCAL_SECONDS, _STORE_SECONDS = 0.2, 2.0  # between looks at the model file
_ENOUGH_REWARDS, _LEAST_MATCHED = 20, 0.8
_ENOUGH_DECISIONS = 20
_CAUSES = {
    "late": "most of the others came too late; raise --reward-wait",
    "unmatched": "check that each reward carries the event_id of its decision",
    "rejected": "check the arm or the slot that each reward names",
}


class Monitor:
    """It outlives the workers and the learner, and shares nothing with the other loops."""

    model: Model  # the last good one, from `open_model` on

    def __init__(
        self, config: Config, learn: Callable[[Connection], None] | None = None, empty: Model | None = None
    ) -> None:
        """`learn` runs the learner. Where a job learns elsewhere, `empty` stands in for its first model."""
        self.config = config
        self.learn = learn
        self.learner = LearnerReport(Counter(), 0, 0) if learn else None
        self.learner_problem = ""  # why its process is not running
        self.restarts = {"worker": 0} | ({"learner": 0} if learn else {})
        self._empty = empty
        interval = _LOCAL_SECONDS if storage.is_local(config.model) else _STORE_SECONDS
        self._store = ModelStore(config.model, interval)
        self._last_good = ModelStore(config.last_good_model)
        self._written_at = time.time()
        self._copied: Model | None = None  # the model that the workers have
        self._copy_problem = ""
        self._history = RewardHistory(config.state / "history.json")
        self._report: Report | None = None
        self._decisions_before = 0  # how many had been made when the model came
        self._owed_since: float | None = None  # when there was first one more
        self._lock = threading.Lock()  # of the next two
        self._workers: dict[int, WorkerReport] = {}
        self._traffic_of_the_dead = Traffic()

    def open_model(self) -> None:
        try:
            self._take(self._store.load())
        except LinUCBError:
            if self._last_good.exists():
                self.model = self._copied = self._last_good.load()
            elif self._empty is not None and self._store.missing:
                self.model = self._empty
            else:
                raise
        self._hand_on()
        if not self._last_good.exists():
            raise LinUCBError(self._copy_problem)

    def follow_model(self) -> None:
        if self._store.due():
            if (model := self._store.changed()) is not None:
                self._history.add(self.model, model, time.time())
                self._take(model)
            self._hand_on()
        if self._owed_since is None and self.traffic.records["decisions"] > self._decisions_before:
            self._owed_since = time.monotonic()

    def _take(self, model: Model) -> None:
        self.model = model
        self._decisions_before = self.traffic.records["decisions"]
        self._owed_since = None
        self._written_at = time.time()
        with suppress(OSError):  # as for a model in an object store
            self._written_at = os.stat(self._store.path).st_mtime

    def _hand_on(self) -> None:
        """Write the copy that the workers follow."""
        if self._copied is self.model:
            return
        settings = self.model.settings
        if column := self.config.arm_column:
            settings = replace(settings, columns=settings.columns | {"arm": column})
        try:
            self._last_good.save(Model(settings, self.model.arms.values()))
            self._copied, self._copy_problem = self.model, ""
        except LinUCBError as error:
            self._copy_problem = str(error)

    def hear_worker(self, number: int, report: WorkerReport) -> None:
        with self._lock:
            self._workers[number] = report

    def lose_worker(self, number: int) -> None:
        self.restarts["worker"] += 1
        with self._lock:
            if report := self._workers.pop(number, None):
                self._traffic_of_the_dead.add(report.traffic)

    def hear_learner(self, report: LearnerReport) -> None:
        self.learner, self.learner_problem = report, ""

    def lose_learner(self, failure: LinUCBError) -> None:
        self.restarts["learner"] += 1
        self.learner_problem = str(failure)

    @property
    def traffic(self) -> Traffic:
        total = Traffic()
        with self._lock:
            for part in (self._traffic_of_the_dead, *(report.traffic for report in self._workers.values())):
                total.add(part)
        return total

    @property
    def log_problem(self) -> str:
        with self._lock:
            return max((report.log_problem for report in self._workers.values()), default="")

    @property
    def model_problem(self) -> str:
        awaited = self.model is self._empty and self._store.missing
        return self._copy_problem or ("" if awaited else self._store.problem)

    @property
    def model_age(self) -> float:
        return max(0.0, time.time() - self._written_at)

    @property
    def overdue(self) -> bool:
        """Whether decisions have waited for the model for longer than their joins take."""
        since = self._owed_since
        return since is not None and time.monotonic() - since > self.config.lag

    def health(self) -> dict[str, str]:
        """For callers without the key, so it names no file or topic."""
        learning = "overdue" if self.overdue else "ok"
        parts = {
            "model": "unreadable" if self.model_problem else "ok",
            "learner": "down" if self.learner_problem else learning,
            "log": "unwritable" if self.log_problem else "ok",
        }
        if self.model.alarm:
            parts["alarm"] = self.model.alarm
        return {"status": "ok" if set(parts.values()) == {"ok"} else "degraded"} | parts

    def page(self) -> bytes:
        if self._report is None or self._report.model is not self.model:
            self._report = Report(os.path.basename(self.config.model), self.model)
        records, learner = self.traffic.records, self.learner
        facts: dict[str, object] = {"decisions": records["decisions"], "rewards": records["rewards"]}
        if learner:
            facts["waiting for rewards"] = learner.open_joins
            facts["match rate"] = "none yet" if learner.match_rate is None else f"{learner.match_rate:.1%}"
        facts["model's age"] = rough_duration(self.model_age)
        with self._lock:
            arms = sum((report.arms for report in self._workers.values()), Counter[str]())
        live = Live(list(self.warnings()), facts, arms, self._history.means())
        return self._report.html(learner.lift if learner else None, live)

    def warnings(self) -> Iterator[str]:
        if self.log_problem:
            yield f"decisions and rewards are being refused, since {self.log_problem}"
        if self.model_problem:
            yield f"answers come from the last good model: {self.model_problem}"
        if self.model.alarm:
            yield self.model.alarm
        if self.learner_problem:
            yield f"the learner has stopped, and is being started again: {self.learner_problem}"
        elif self.overdue:
            yield (
                "the model has not learned decisions whose wait for rewards is long over; check that the job "
                "is running and keeps up, and that the server has the job's --reward-wait"
            )
        records = self.traffic.records
        if 2 * records["keyless"] > records["decisions"] >= _ENOUGH_DECISIONS:
            yield "most requests lack the field that --control-by names, so their visitors change groups"
        if self.learner:
            yield from _warnings_of(self.learner)


def _warnings_of(learner: LearnerReport) -> Iterator[str]:
    if learner.lift_problem:
        yield f"the lift is not being brought up to date: {learner.lift_problem}"
    settled, rate = learner.settled, learner.match_rate or 0.0
    if sum(settled.values()) >= _ENOUGH_REWARDS and rate < _LEAST_MATCHED:
        cause = _CAUSES[max(_CAUSES, key=settled.__getitem__)]
        yield f"only {rate:.0%} of the rewards have joined a decision: {cause}"
    if count := learner.counts["rewards_other_arm"]:
        yield f"{count:,} rewards named another arm than their decision's, which got them; see --slots"
    for reason, count in learner.rejected.items():
        if reason not in EXPECTED_REASONS:
            yield f"the learner has rejected {count:,} of the log's records as {reason}"
