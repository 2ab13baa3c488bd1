"""What a server's processes are told of a loop."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from linucb.data.times import SECOND
from linucb.stream.brokers.topics import Topic


@dataclass(frozen=True)
class Topics:
    decisions: Topic
    rewards: Topic
    client: dict[str, str] = field(repr=False)  # librdkafka's settings


@dataclass(frozen=True, kw_only=True)
class Config:
    name: str = ""  # which only the loops of a --config have
    model: str
    log: Path | Topics  # a folder holds `decisions/` and `rewards/`
    state: Path  # the folder of the loop's own files
    choosing: dict[str, Any]  # for `Bandit.load`
    top_k: int | None = None
    arm_column: str | None = None  # a catalogue's key
    time_unit: str = "s"
    time_format: str | None = None
    wait: int = 600 * SECOND  # the join's, in microseconds
    grace: int = 30 * SECOND
    lag: float  # seconds from a decision until the model file should have it
    keep_logs: float | None = None  # seconds

    @property
    def last_good_model(self) -> Path:
        """Workers follow this copy, so that one can start while the model file is damaged."""
        return self.state / "model.avro"

    @property
    def recent_ids(self) -> Path:
        return self.state / "recent-ids"


def of_loop(name: str, message: str) -> str:
    return f"{name}: {message}" if name else message
