"""The options that several commands share. NumPy is loaded only once they are built, and not for --help."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from linucb.data.times import as_duration
from linucb.errors import UsageError
from linucb.io.options import COLUMNS, JOINING, Reading, Training
from linucb.options import (
    argument,
    checked,
    count,
    duration,
    fraction,
    integer,
    number,
    option,
    part,
    switch,
)

if TYPE_CHECKING:
    from linucb.features.settings import Settings
    from linucb.join.rules import JoinRules
    from linucb.policy.policy import Policy


FILES = "files, globs or folders: Avro, Parquet, JSON Lines or CSV"
POLICY_NAMES = ("linucb", "epsilon-greedy", "thompson", "ucb1", "random")

CHOOSING = "choosing"
CONTROL = "a control group, for `linucb lift`"
BAD_RECORDS = "bad records"

read_alpha = checked(
    "0 or more, 'auto' or 'theory'",
    lambda text: text if text in ("auto", "theory") else float(text),
    lambda value: value in ("auto", "theory") or 0 <= value < math.inf,
)

inputs = partial(argument, FILES, several=True)
more_inputs = partial(option, metavar="FILES", several=True, repeats=True)
choosing_option = partial(option, group=CHOOSING)
_control = partial(option, group=CONTROL)
_joining = partial(option, group=JOINING)


@dataclass(frozen=True, kw_only=True)
class Exploration:
    epsilon: float | None = choosing_option(
        "the share of choices made at random (0; 0.1 for epsilon-greedy)", read=fraction
    )
    horizon: int | None = choosing_option("for --alpha theory: the rounds it is to hold for", "ROUNDS", count)
    delta: float | None = choosing_option(
        "for --alpha theory: the chance that the bound may fail (0.05)", read=fraction
    )
    seed: int = choosing_option("with the event id, fixes every draw (0)", read=integer, default=0)


@dataclass(frozen=True, kw_only=True)
class Choosing(Exploration):
    """What `policy_for` is given."""

    policy: str | None = choosing_option("(the model's, or linucb)", choices=POLICY_NAMES)
    alpha: Any = choosing_option(
        "how much a width counts: 0 or more, `auto` or `theory` (the model's, or auto)", read=read_alpha
    )
    control: float | None = _control("the share of requests that a baseline answers", "SHARE", fraction)
    control_policy: str | None = _control(
        "the baseline: any candidate, or the request's own first (random)",
        choices=("random", "first"),
        needs="control",
    )
    control_by: str | None = _control(
        "keep each visitor in one group, by this field of the request", "FIELD", needs="control"
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    omitted: ClassVar[Sequence[str]] = ()  # inherited options and groups that the command does not take

    command: str
    json: bool = switch("print the result as one JSON value")

    def __post_init__(self) -> None:
        """Subclasses check their options against each other here."""


@dataclass(frozen=True, kw_only=True)
class LogOptions(Options):
    """Of a command that reads records."""

    reading: Reading = part(Reading, COLUMNS)
    training: Training = part(Training)
    rejected: str | None = option(
        "where they go, as JSON Lines (beside the main output)", "FILE", group=BAD_RECORDS
    )
    max_rejected: float = option(
        "fail past this share (0.01)", "FRACTION", fraction, default=0.01, group=BAD_RECORDS
    )

    def refuse_dsjson(self) -> None:
        if self.reading.format == "dsjson":
            raise UsageError(f"dsjson is a format of events, and `linucb {self.command}` reads none")


@dataclass(frozen=True, kw_only=True)
class JoinOptions(LogOptions):
    """Of a command that reads events, or decisions and their rewards."""

    rewards: Sequence[str] | None = more_inputs(
        "rewards to join; the log then holds decisions", needed_by=[JOINING]
    )
    dedup: bool = switch("take each event id of this run once")
    reading: Reading = part(Reading, COLUMNS, JOINING)
    reward_wait: str | None = _joining("how long a decision waits for rewards (10m)", "DURATION", duration)
    default_reward: float = _joining("for a decision that gets none (0)", "N", number, default=0.0)
    reward_aggregate: str = _joining(
        "of several rewards (sum)", choices=("sum", "first", "last", "max"), default="sum"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.join

    @property
    def is_joining(self) -> bool:
        return bool(self.rewards)

    @cached_property
    def join(self) -> "JoinRules | None":
        if not self.is_joining:
            return None
        from linucb.join.rules import DEFAULT_WAIT, JoinRules

        wait = as_duration(self.reward_wait or DEFAULT_WAIT)
        return JoinRules(wait, self.default_reward, self.reward_aggregate, *self.reading.time_range)


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(LogOptions):
    """Of a command that chooses arms by one policy."""

    choosing: Choosing = part(Choosing, CHOOSING, CONTROL)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.policy

    @cached_property
    def policy(self) -> "Policy":
        """As the options alone have it, which settles the seed and the control group."""
        return self.policy_for(None)

    def policy_for(self, settings: "Settings | None") -> "Policy":
        """With what that model remembers for the options that are not given."""
        from linucb.policy.policy import POLICIES, policy_for, remembered

        stored, given = settings.policy if settings else {}, asdict(self.choosing)
        name = remembered(stored, given).get("policy", "linucb")
        if given["alpha"] is not None and not POLICIES[name].uses_alpha:
            cure = "leave it out" if given["policy"] else "the model has that one, so give another --policy"
            raise UsageError(f"--alpha has no effect on --policy {name}; {cure}")
        return policy_for(stored, given)


@dataclass(frozen=True, kw_only=True)
class JobOptions(PolicyOptions):
    """Of a command that runs on Beam, which gets the words of the command line that are not ours."""

    beam_args: Sequence[str] = ()
    model: str
    output: str | None = option("the decisions; format by extension", "FILE", needs="requests")
    shards: int | None = option("split the output into N files", "N", count, needs="requests")
    top_k: int | None = choosing_option("add a ranking of the N best", "N", count, needs="requests")

    @property
    def paths(self) -> list[str]:
        """All that the workers read or write."""
        names = "model", "baseline", "output", "rejected", "resume", "events", "rewards", "requests", "log"
        values = filter(None, (getattr(self, name, None) for name in names))
        return [path for value in values for path in ([value] if isinstance(value, str) else value)]
