"""The options of the commands that judge and compare policies."""

from collections.abc import Sequence
from dataclasses import dataclass

from linucb.errors import UsageError
from linucb.policy.policy import POLICIES, Alpha, EpsilonGreedy, Policy, Random, make_policy
from pipeline.display.terminal import say
from pipeline.options.base import JOIN_OPTIONS, Commands, JobOptions, LogOptions


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(JobOptions):
    log: list[str]
    rewards: list[str] | None
    clip: float | None
    baseline: str | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The policies that `simulate` and `replay` run side by side."""

    policy: list[str]
    alpha: list[Alpha] | None
    epsilon: float | None
    seed: int
    horizon: int | None
    delta: float | None

    def policies(self, rounds: int) -> list[Policy]:
        """Each policy at each alpha, if it has one. `rounds` stands in for --horizon."""
        alphas: Sequence[Alpha | None] = self.alpha or [None]
        if self.alpha and not any(POLICIES[name].uses_alpha for name in self.policy):
            say(f"warning: --alpha has no effect on --policy {','.join(self.policy)}")
        if "theory" not in alphas and (self.horizon is not None or self.delta is not None):
            raise UsageError("--horizon and --delta only have a meaning with --alpha theory")
        # Beside epsilon-greedy, the others are there to be compared with it, and not to explore as it does.
        exploring = [name for name in self.policy if name == EpsilonGreedy.name]
        exploring = exploring or [name for name in self.policy if name != Random.name] or self.policy
        return [
            make_policy(
                name,
                alpha,
                self.epsilon if name in exploring else None,
                self.seed,
                *((self.horizon or rounds, self.delta) if alpha == "theory" else (None, None)),
            )
            for name in self.policy
            for alpha in (alphas if POLICIES[name].uses_alpha else [None])
        ]


@dataclass(frozen=True, kw_only=True)
class SimulateOptions(LogOptions):
    comparison: Comparison
    rounds: int | None
    runs: int
    plot: str | None
    arms: int | None
    noise: float | None
    labelled: str | None
    label_column: str | None


@dataclass(frozen=True, kw_only=True)
class WholeLogOptions(LogOptions):
    """Of a command that holds a log in memory."""

    log: list[str]
    rewards: list[str] | None


@dataclass(frozen=True, kw_only=True)
class TuneOptions(WholeLogOptions):
    seed: int


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(WholeLogOptions):
    comparison: Comparison
    matches: int | None
    clip: float | None
    assume_uniform: bool


@dataclass(frozen=True, kw_only=True)
class LiftOptions(WholeLogOptions):
    control: float | None
    control_by: str | None


@dataclass(frozen=True, kw_only=True)
class ReportOptions(LiftOptions):
    model: str
    output: str


_EXPERIMENT = ("rewards", "control", "control_by", "dedup", "since", "until", "rejected")
_TABLE = (
    *("label_column", "id_column", "time_column", "delimiter", "time_format", "since", "until", "rejected"),
    *("features", "categorical", "hashed", "standardize", "intercept"),
    *("shared_features", "arm_features", "arm_categorical", "format"),
)


COMMANDS: Commands = {
    "evaluate": (EvaluateOptions, {"rewards": JOIN_OPTIONS}),
    "tune": (TuneOptions, {"rewards": JOIN_OPTIONS}),
    "lift": (LiftOptions, {"rewards": JOIN_OPTIONS}),
    "report": (ReportOptions, {"log": _EXPERIMENT, "rewards": JOIN_OPTIONS}),
    "replay": (ReplayOptions, {"rewards": JOIN_OPTIONS}),
    "simulate": (SimulateOptions, {"labelled": _TABLE, "label_column": ("labelled",)}),
}
