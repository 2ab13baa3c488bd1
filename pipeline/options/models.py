"""The options of the commands that work on model files."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

from dataclasses import dataclass

from linucb.errors import UsageError
from linucb.options import REQUIRED, argument, option, positive, switch
from pipeline.options.base import Options


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    model: str = argument("the model file", "MODEL")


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

    def __post_init__(self) -> None:
        if self.list + (self.to is not None) + (self.before is not None) > 1:
            raise UsageError("give only one of --list, --to and --before")


@dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    models: list[str] = argument("model files, trained on separate logs", "MODELS", several=True)
    model: str = option("the model file to write", "FILE", default=REQUIRED, flags=["--model", "--output"])
    ridge: float | None = option("the ridge λ (that of the models)", "L", positive)
