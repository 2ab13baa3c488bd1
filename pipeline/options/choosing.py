"""The options of the commands that answer from a model."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

from dataclasses import dataclass
from typing import TYPE_CHECKING

from linucb.errors import UsageError
from linucb.io.options import ITEMS, Training
from linucb.options import REQUIRED, argument, count, option, part
from pipeline.options.base import BAD_RECORDS, FILES, JobOptions, PolicyOptions, inputs

if TYPE_CHECKING:
    from linucb.features.settings import Settings

_NEW_ITEMS = {"help": "an item table with new items for a hybrid model", "group": ITEMS}


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(PolicyOptions):
    model: str = option("the model file to read", "FILE", default=REQUIRED)
    training: Training = part(Training, "catalogue", "slots", arm_features=_NEW_ITEMS)

    def with_new_items(self, settings: "Settings") -> "Settings":
        """The model's settings, with the items of --arm-features or --catalogue."""
        from linucb.io.parsing.schema import with_items

        if self.training.arm_features and not settings.items:
            raise UsageError(
                f"{self.model} was trained without --arm-features, so it cannot use an item table"
            )
        return with_items(settings, self.training, self.reading)


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(AnswerOptions, JobOptions):
    requests: list[str] = inputs("REQUESTS")
    output: str = option("the decisions; format by extension", "FILE", default=REQUIRED)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_dsjson()


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(AnswerOptions):
    omitted = ("slots",)

    requests: list[str] = argument(
        f"{FILES}; or a request itself, as a JSON object", "REQUESTS", several=True
    )
    event_id: str | None = option("explain only the request with this id", "ID")
    limit: int = option("explain the first N requests (20)", "N", count, default=20)
    rejected: str | None = option("where they go, as JSON Lines", "FILE", group=BAD_RECORDS)
    max_rejected: float = 1.0
