"""A loop as the supervisor holds it: the model that it follows, how it is doing, and what is wrong."""

import os
import shlex
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import orjson

from linucb.data.times import SECOND
from linucb.errors import BadRecord, LinUCBError
from linucb.evaluation.groups import GroupSums
from linucb.evaluation.job_sums import JobSums, sums_path
from linucb.features.settings import Catalogue
from linucb.io import storage
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.report.history import RewardHistory
from linucb.report.page import Live, Refused, Report
from linucb.report.text import rough_duration
from linucb.server.config import Config
from linucb.server.recent import REFUSED, Recent
from linucb.server.reports import LearnerReport, Traffic, WorkerReport

_LOCAL_SECONDS, _STORE_SECONDS = 0.2, 2.0  # between looks at the model file
_REST = 5  # a page's report stands for this many times as long as it took to make


class Monitor:
    """It outlives the workers and the learner, and shares nothing with the other loops."""

    model: Model  # the last good one, from `open_model` on

    def __init__(self, config: Config, learn: bool = False, empty: Model | None = None) -> None:
        """Unless it is to `learn` here, a job does elsewhere, and `empty` stands in for its first model."""
        self.config = config
        self.learn = learn
        self.learner = LearnerReport(Counter(), 0, 0) if learn else None
        self.learner_problem = ""  # why its process is not running
        self.restarts = {"worker": 0} | ({"learner": 0} if learn else {})
        self._empty = empty
        interval = _LOCAL_SECONDS if storage.is_local(config.model) else _STORE_SECONDS
        self._store = ModelStore(config.model, interval)
        self._job_sums, self._job_groups = storage.Watch(sums_path(config.model), max(interval, 1.0)), b""
        self._last_good = ModelStore(config.last_good_model)
        self._written_at = time.time()
        self._copied: Model | None = None  # the model that the workers have
        self._copy_problem = ""
        self._history = RewardHistory(config.state / "history.json")
        self._report: Report | None = None
        self._report_until = 0.0
        self._drawing = threading.Lock()
        self._decisions_before = 0  # how many had been made when the model came
        self._owed_since: float | None = None  # when there was first one more
        self._lock = threading.RLock()  # of the rest
        self._workers: dict[int, WorkerReport] = {}
        self._traffic_of_the_dead = Traffic()
        self._recent = Recent()
        self._learned = Counter[str]()  # what all the learners so far have counted
        self._heard = Counter[str]()  # what the present one has
        self._strays_settled = 0
        self._saved = config.state / "traffic.json"  # so that the page outlives a restart
        self._earlier_records, self._earlier_arms = Counter[str](), Counter[str]()
        with suppress(OSError, ValueError, TypeError):
            self._earlier_records, self._earlier_arms = map(Counter, orjson.loads(self._saved.read_bytes()))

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
        if not self.learn and self._job_sums.due():
            with suppress(LinUCBError, ValueError, TypeError, struct.error):  # then the last good ones stand
                if self._job_sums.changed():
                    self._hear_job(JobSums.from_bytes(storage.read_bytes(self._job_sums.path)))
        if self._owed_since is None and self.traffic.records["decisions"] > self._decisions_before:
            self._owed_since = time.monotonic()

    def _hear_job(self, sums: JobSums) -> None:
        found = self.learner.lift if self.learner and sums.groups else None
        if sums.groups and sums.groups != self._job_groups:
            from linucb.evaluation.lift import lift  # SciPy is slow to import

            found = lift(GroupSums.from_bytes(sums.groups))
        if self.learner is None:  # what the job counted before this server started is no news
            self._heard = sums.counts
        self._job_groups = sums.groups
        self.hear_learner(LearnerReport(sums.counts, 0, 0, found))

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
            before, self._workers[number] = self._workers.get(number), report
            if report.traffic.records != (before.traffic.records if before else Counter()):
                with suppress(OSError):  # a full disk costs only the page's memory
                    self._saved.write_bytes(orjson.dumps(self._ever()))

    def lose_worker(self, number: int) -> None:
        self.restarts["worker"] += 1
        with self._lock:
            if report := self._workers.pop(number, None):
                self._traffic_of_the_dead.add(report.traffic)

    def hear_learner(self, report: LearnerReport) -> None:
        self.learner, self.learner_problem = report, ""
        with self._lock:
            new, self._heard = report.counts - self._heard, Counter(report.counts)
            # The workers told of these when they came, a whole wait ago.
            told = min(new["rewards_unmatched"], self.traffic.records["strays"] - self._strays_settled)
            self._strays_settled += told
            self._learned += new - Counter(rewards_unmatched=told)

    def lose_learner(self, failure: LinUCBError) -> None:
        self.restarts["learner"] += 1
        self.learner_problem = str(failure)
        self._heard = Counter()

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
        learner, traffic = self.learner, self.traffic
        warnings, (records, arms) = list(self.warnings()), self._ever()
        facts: dict[str, object] = {"decisions": records["decisions"], "rewards": records["rewards"]}
        if learner and self.learn:
            facts["waiting for rewards"] = learner.open_joins
        if learner:
            facts["match rate"] = "none yet" if learner.match_rate is None else f"{learner.match_rate:.1%}"
            if unseen := self._learned["not_shown"]:
                facts["never shown"] = unseen
        facts["model's age"] = rough_duration(self.model_age)
        with self._lock:
            lately = self._recent.counts()
        refusals = [
            Refused(reason, lately[REFUSED + reason], total, traffic.examples.get(reason, ""))
            for reason, total in traffic.refusals.most_common()
        ]
        wait = rough_duration((self.config.wait + self.config.grace) / SECOND)
        live = Live(warnings, facts, arms, self._history.means(), refusals, self._first_request(), wait)
        with self._drawing:
            started, report = time.monotonic(), self._report
            if report is None or started >= self._report_until:
                catalogue = self._catalogue(report.catalogue if report else None)
                if report is None or report.model is not self.model or report.catalogue is not catalogue:
                    name = self.config.name or os.path.basename(self.config.model)
                    self._report = report = Report(name, self.model, catalogue)
            page = report.html(learner.lift if learner else None, live)
            if started >= self._report_until:
                self._report_until = started + _REST * (time.monotonic() - started)
        return page

    def _ever(self) -> tuple[Counter[str], Counter[str]]:
        """The records with those before a restart, and the arms of the latest decisions."""
        with self._lock:
            arms = sum((report.arms for report in self._workers.values()), Counter[str]())
            return self._earlier_records + self.traffic.records, arms or self._earlier_arms

    def _catalogue(self, known: Catalogue | None) -> Catalogue | None:
        """The version that the workers choose from, read from its kept copy."""
        with self._lock:
            version = max((report.catalogue_version for report in self._workers.values()), default="")
        if version and not (known and known.version == version):
            from linucb.io.catalogue import logged_version  # the readers are slow to import

            with suppress(BadRecord):
                return logged_version(version, self.model.settings, None)
        return known

    def _first_request(self) -> tuple[str, str]:
        encoder, name = self.model.settings.encoder, self.config.name
        request: dict[str, object] = {"device": "ios", "age": 41} if encoder.fitted or encoder.cross else {}
        request |= {field: [1] * encoder.length_of(field) for field in encoder.vectors}
        request |= {term.field: "a" if term.one_hot else 1 for term in encoder.terms if term.named}
        if not self.config.choosing.get("catalogue"):
            request["candidates"] = ["hat", "shoe"]
        route = f"/v1/loops/{name}/decisions" if name else "/v1/decisions"
        return shlex.quote(route), shlex.quote(orjson.dumps(request).decode())

    def warnings(self, now: float | None = None) -> list[str]:
        """Those that come from counts are about the minutes before `now`, on the monotonic clock."""
        with self._lock:
            traffic = self.traffic
            refused = Counter({REFUSED + reason: count for reason, count in traffic.refusals.items()})
            totals = Counter({**self._learned, **traffic.records, **refused})
            self._recent.note(time.monotonic() if now is None else now, totals)
            return [*self._problems(), *self._recent.warnings(self.config.wait / SECOND)]

    def _problems(self) -> Iterator[str]:
        if self.log_problem:
            yield f"decisions and rewards are being refused, since {self.log_problem}"
        if self.model_problem:
            yield f"answers come from the last good model: {self.model_problem}"
        if problem := max((report.catalogue_problem for report in self._workers.values()), default=""):
            yield f"answers come from the last good catalogue: {problem}"
        if self.model.alarm:
            yield self.model.alarm
        if self.learner_problem:
            yield f"the learner has stopped, and is being started again: {self.learner_problem}"
        elif self.overdue:
            yield (
                "the model has not learned decisions whose wait for rewards is long over; check that the job "
                "is running and keeps up, and that the server has the job's --reward-wait"
            )
        if self.learner and self.learner.lift_problem:
            yield f"the lift is not being brought up to date: {self.learner.lift_problem}"
