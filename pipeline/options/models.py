"""The options of the commands that work on model files."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

from collections.abc import Mapping
from dataclasses import dataclass

from linucb.errors import UsageError
from linucb.io.options import Reading, ridge_or_auto
from linucb.options import REQUIRED, argument, option, part, switch
from pipeline.options.base import JoinOptions, Options, more_inputs


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    model: str = argument("the model file", "MODEL")
    catalogue: str | None = option("a table of the items to show by name", "FILE")
    reading: Reading = part(Reading, "arm_column")


@dataclass(frozen=True, kw_only=True)
class RetireOptions(Options):
    model: str = argument("the model file, which a stream may be writing", "MODEL")
    arms: list[str] = argument("the arms' names", "ARM", several=True)


@dataclass(frozen=True, kw_only=True)
class RollbackOptions(Options):
    model: str = argument("the model file, with its copies in MODEL.history", "MODEL")
    list: bool = switch("show the kept models, and change nothing")
    to: str | None = option("a kept model's name, or any model file (the last one kept)", "NAME")
    before: str | None = option("take the last kept model whose events all lie before this time", "TIME")
    leave_out: bool = switch("never learn the files that were learned since, if given again")
    relearn: bool = switch("let a stream or a server learn its files since then again")

    def __post_init__(self) -> None:
        if self.list + (self.to is not None) + (self.before is not None) > 1:
            raise UsageError("give only one of --list, --to and --before")
        if self.leave_out and self.relearn:
            raise UsageError("give only one of --leave-out and --relearn")


def _condition(text: str) -> list[tuple[str, str]]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise UsageError(f"must be FIELD=VALUE, such as user_id=42, not {text!r}")
    return [(name, value)]


@dataclass(frozen=True, kw_only=True)
class ForgetOptions(JoinOptions):
    omitted = ("dedup", "max_rejected")

    model: str = argument("the model file, which a stream or a server may be writing", "MODEL")
    data: str | None = option("the server's data folder", "DIR")
    log: list[str] | None = more_inputs("the events or decisions that the model learned")
    where: Mapping[str, str] = option(
        "only events with this value", "FIELD=VALUE", _condition, default={}, repeats=True, gather=dict
    )
    erase: bool = switch("also remove their records, and the kept models that hold them")
    rejected: str | None = option("the model's dead letters (beside the model)", "FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.data) == bool(self.log) or (self.data and self.rewards):
            raise UsageError("give either --data DIR, or --log FILES with any --rewards")
        if not (self.where or self.reading.has_range):
            raise UsageError("say which events to forget, with --since, --until or --where")

    @property
    def is_joining(self) -> bool:
        return bool(self.data or self.rewards)


@dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    models: list[str] = argument("model files, trained on separate logs", "MODELS", several=True)
    model: str = option("the model file to write", "FILE", default=REQUIRED, flags=["--model", "--output"])
    ridge: float | str | None = option("the ridge λ, or auto (that of the models)", "L", ridge_or_auto)
