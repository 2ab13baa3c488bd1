"""How a server is doing, and what is wrong in plain words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from linucb.data.rejected import EXPECTED_REASONS
from linucb.evaluation.lift import Lift
from linucb.model.model import Model
from linucb.server.history import Period
from linucb.server.reports import LearnerReport, Traffic

_ENOUGH_REWARDS, _LEAST_MATCHED = 20, 0.8
_ENOUGH_DECISIONS = 20
_CAUSES = {
    "late": "most of the others came too late; raise --reward-wait",
    "unmatched": "check that each reward carries the event_id of its decision",
    "rejected": "check the arm or the slot that each reward names",
}


@dataclass(frozen=True, kw_only=True)
class Status:
    model: Model  # the last good one
    model_age: float  # seconds since its file was written
    model_problem: str
    learner_problem: str  # why its process is not running
    overdue: bool  # decisions have waited for the model for longer than their joins take
    log_problem: str
    learner: LearnerReport | None  # None where the job runs elsewhere
    traffic: Traffic
    arms: Counter[str]  # in the latest decisions
    history: list[Period]
    restarts: dict[str, int]

    @property
    def health(self) -> dict[str, str]:
        """For callers without the key, so it names no file or topic."""
        parts = {
            "model": "unreadable" if self.model_problem else "ok",
            "learner": "down" if self.learner_problem else "overdue" if self.overdue else "ok",
            "log": "unwritable" if self.log_problem else "ok",
        }
        return {"status": "ok" if set(parts.values()) == {"ok"} else "degraded"} | parts

    @property
    def settled_rewards(self) -> dict[str, int]:
        counts = self.learner.counts if self.learner else Counter()
        return {name: counts[f"rewards_{name}"] for name in ("joined", "late", "unmatched", "rejected")}

    @property
    def match_rate(self) -> float | None:
        settled = self.settled_rewards
        return settled["joined"] / total if (total := sum(settled.values())) else None

    @property
    def lift(self) -> Lift | None:
        return self.learner.lift if self.learner else None

    def warnings(self) -> Iterator[str]:
        if self.log_problem:
            yield f"decisions and rewards are being refused, since {self.log_problem}"
        if self.model_problem:
            yield f"answers come from the last good model: {self.model_problem}"
        if self.learner_problem:
            yield f"the learner has stopped, and is being started again: {self.learner_problem}"
        elif self.overdue:
            yield (
                "the model has not learned decisions whose wait for rewards is long over; check that the job "
                "is running and keeps up, and that the server has the job's --reward-wait"
            )
        keyless, decisions = (self.traffic.records[name] for name in ("keyless", "decisions"))
        if 2 * keyless > decisions >= _ENOUGH_DECISIONS:
            yield "most requests lack the field that --control-by names, so their visitors change groups"
        if self.learner:
            if self.learner.lift_problem:
                yield f"the lift is not being brought up to date: {self.learner.lift_problem}"
            yield from self._of_records(self.learner.counts)

    def _of_records(self, counts: Counter[str]) -> Iterator[str]:
        settled, rate = self.settled_rewards, self.match_rate or 0.0
        if sum(settled.values()) >= _ENOUGH_REWARDS and rate < _LEAST_MATCHED:
            cause = _CAUSES[max(_CAUSES, key=settled.__getitem__)]
            yield f"only {rate:.0%} of the rewards have joined a decision: {cause}"
        if count := counts["rewards_other_arm"]:
            yield f"{count:,} rewards named another arm than their decision's, which got them; see --slots"
        for name, count in counts.items():
            kind, _, reason = name.partition(":")
            if kind == "reason" and reason not in EXPECTED_REASONS:
                yield f"the learner has rejected {count:,} of the log's records as {reason}"
