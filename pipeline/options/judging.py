"""The options of the commands that judge and compare policies."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from linucb.errors import UsageError
from linucb.io.options import FEATURES, ITEMS, Training
from linucb.options import (
    REQUIRED,
    Read,
    argument,
    checked,
    count,
    integer,
    names,
    one_of,
    option,
    part,
    positive,
    switch,
)
from pipeline.options.base import (
    CHOOSING,
    CONTROL,
    POLICY_NAMES,
    Exploration,
    JobOptions,
    JoinOptions,
    LogOptions,
    choosing_option,
    inputs,
    more_inputs,
    read_alpha,
)

_WORLD = "the made-up world"
_TABLE_OPTIONS = (
    *("id_column", "time_column", "delimiter", "time_format", "since", "until", "format", "rejected"),
    *("features", "categorical", "hashed", "terms", "standardize", "intercept", "no_intercept"),
    *("shared_features", "arm_features", "arm_categorical"),
)

_table = partial(option, group="a labelled table in its place")
_design = partial(option, group="for a log that has only `group`")
_noise = checked("a number from 0 to 1e9", float, lambda value: 0 <= value <= 1e9)
_share = checked("a share between 0 and 1", float, lambda value: 0 < value < 1)


def _list_of(read: Read) -> Read:
    return lambda text: list(dict.fromkeys(map(read, names(text) or [text])))


@dataclass(frozen=True, kw_only=True)
class Comparison(Exploration):
    """The policies that `simulate` and `replay` run side by side."""

    policy: Sequence[str] = choosing_option(
        f"those to compare, of {', '.join(POLICY_NAMES)} (linucb)",
        "A,B",
        _list_of(one_of(POLICY_NAMES)),
        default=("linucb",),
    )
    alpha: Sequence[Any] = choosing_option(
        "each is tried with each policy that has one (auto)", "A,B", _list_of(read_alpha), default=()
    )


@dataclass(frozen=True, kw_only=True)
class SimulateOptions(LogOptions):
    omitted = ("arm_column", "reward_column", "weight_column", "propensity_column", "first_slot")

    rounds: int | None = option("in each run (1000, or every row of the table)", "N", count)
    runs: int = option("each in a new world, or a new shuffle (10)", "N", count, default=10)
    plot: str | None = option("draw the regret: .png, .svg or .pdf", "FILE")
    comparison: Comparison = part(Comparison, CHOOSING)
    arms: int | None = option("(5)", "N", count, group=_WORLD)
    noise: float | None = option("the rewards' standard deviation (0.1)", "SD", _noise, group=_WORLD)
    labelled: str | None = _table(
        "its classes are the arms, and by default its other columns features",
        "FILE",
        needs="label_column",
        needed_by=_TABLE_OPTIONS,
    )
    label_column: str | None = _table("the column that holds the class", "NAME", needs="labelled")
    training: Training = part(
        Training,
        FEATURES,
        ridge={"group": None},
        dimension={"help": "how many standard normal features (10)", "group": _WORLD},
    )

    def __post_init__(self) -> None:
        self.refuse_dsjson()
        world = {"arms": self.arms, "dimension": self.training.dimension, "noise": self.noise}
        for name, value in world.items():
            if self.labelled and value is not None:
                raise UsageError(f"--{name} describes the made-up world, so it does not go with --labelled")


@dataclass(frozen=True, kw_only=True)
class WholeLogOptions(JoinOptions):
    """Of a command that judges a log."""

    log: list[str] = inputs("LOG")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(WholeLogOptions, JobOptions):
    omitted = (CONTROL, "output", "shards", "top_k")

    model: str = option("the model whose policy is judged", "FILE", default=REQUIRED)
    baseline: str | None = option("a model to beat, in place of the logged policy", "FILE")
    visitor_column: str | None = option("names the visitor (`control_by`, `user_id` or the like)", "NAME")
    clip: float | None = option("cap the importance weights at W", "W", positive)
    propensities: str | None = option(
        "of slots: each one's own, or given those above (conditional; marginal for random pages)",
        choices=("marginal", "conditional"),
    )
    training: Training = part(
        Training, "catalogue", slots={"help": "judge only the first N slots of each page"}
    )


@dataclass(frozen=True, kw_only=True)
class TuneOptions(WholeLogOptions):
    seed: int = option("fixes the replays' draws (0)", read=integer, default=0)
    training: Training = part(
        Training,
        FEATURES,
        ITEMS,
        "ridge",
        "half_life",
        slots={"help": "for a log with a row for each slot: how many a page has"},
    )


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(WholeLogOptions):
    omitted = ("slots",)

    matches: int | None = option("end each policy's replay after N matches", "N", count)
    clip: float | None = option("cap 1 / propensity at W: more matches, and some bias", "W", positive)
    assume_uniform: bool = switch("replay a log even if its arms do not look random")
    comparison: Comparison = part(Comparison, CHOOSING)
    training: Training = part(Training, FEATURES, ITEMS, "ridge", "half_life")


@dataclass(frozen=True, kw_only=True)
class LiftOptions(WholeLogOptions):
    control: float | None = _design("the share that the control group was meant to have", "SHARE", _share)
    control_by: str | None = _design("the visitor, who stays in one group", "COLUMN")


@dataclass(frozen=True, kw_only=True)
class ReportOptions(LiftOptions):
    model: str = argument("the model file", "MODEL")
    output: str = option("the page to write", "FILE.html", default=REQUIRED)
    catalogue: str | None = option("a table of the items to show by name", "FILE")
    log: list[str] = more_inputs(
        "decisions with a group, to show the lift",
        metavar="LOG",
        needed_by=["rewards", "control", "control_by", "dedup", "since", "until", "rejected"],
    )
