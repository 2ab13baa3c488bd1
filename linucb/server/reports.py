"""What a server's processes tell their supervisor, which keeps all that outlives one of them."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from linucb.data.times import NO_TIME

if TYPE_CHECKING:  # a worker has no use for SciPy
    from linucb.evaluation.lift import Lift

# The upper ends of the latency histogram's buckets, in seconds.
BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, float("inf"))


@dataclass
class Traffic:
    """Since a worker started. No key here is a caller's text, so they are few."""

    answers: Counter[tuple[str, int, int]] = field(default_factory=Counter)  # by route, status and bucket
    seconds: Counter[str] = field(default_factory=Counter)  # by route
    records: Counter[str] = field(default_factory=Counter)  # decisions, retries, rewards, strays, keyless
    refusals: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # the latest refusal's message, by reason

    def count(self, route: str, status: int, seconds: float) -> None:
        self.answers[route, status, bisect_left(BUCKETS, seconds)] += 1
        self.seconds[route] += seconds  # type: ignore[assignment]

    def refuse(self, reason: str, message: str) -> None:
        self.refusals[reason] += 1
        self.examples[reason] = message[:300]

    def add(self, other: "Traffic") -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update(dict.copy(counts))  # one step, while another thread counts on


class WorkerReport(NamedTuple):
    traffic: Traffic
    arms: Counter[str]  # in its latest decisions
    log_problem: str
    catalogue_version: str = ""
    catalogue_problem: str = ""


class LearnerReport(NamedTuple):
    counts: Counter[str]  # since the learner started
    backlog: int
    open_joins: int
    lift: "Lift | None" = None  # under --control
    lift_problem: str = ""
    read_until: int = NO_TIME  # the stream's watermark

    @property
    def settled(self) -> dict[str, int]:
        """Rewards, by how their join ended."""
        return {name: self.counts[f"rewards_{name}"] for name in ("joined", "late", "unmatched", "rejected")}

    @property
    def match_rate(self) -> float | None:
        return self.settled["joined"] / total if (total := sum(self.settled.values())) else None

    def to_json(self) -> dict[str, object]:
        return {"match_rate": self.match_rate, "lift": self.lift.to_json() if self.lift else None}

    @property
    def rejected(self) -> dict[str, int]:
        """Records, by the reason that they were set aside."""
        mark = "reason:"
        return {name.removeprefix(mark): n for name, n in self.counts.items() if name.startswith(mark)}
