"""What the options of several commands have in common."""

from dataclasses import dataclass

from linucb.io.options import Reading, Training
from linucb.join.rules import JoinRules
from linucb.policy.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Options:
    command: str
    json: bool


@dataclass(frozen=True, kw_only=True)
class LogOptions(Options):
    """Of a command that reads records."""

    reading: Reading
    training: Training
    rejected: str | None
    max_rejected: float = 1.0
    join: JoinRules | None = None  # with --rewards
    dedup: bool = False


@dataclass(frozen=True, kw_only=True)
class JobOptions(LogOptions):
    """Of a command that runs on Beam."""

    beam_args: list[str]
    option_names: list[str]  # the command's own, for advice on a mistyped one
    paths: list[str]  # all that the workers read or write
    model: str
    policy: Policy
    top_k: int | None = None
    output: str | None = None
    shards: int | None = None


# Each command's type, and the options that would be ignored without another.
Commands = dict[str, tuple[type[Options], dict[str, tuple[str, ...]]]]

JOIN_OPTIONS = (
    "reward_wait",
    "default_reward",
    "reward_aggregate",
    "reward_id_column",
    "reward_time_column",
    "reward_value",
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
