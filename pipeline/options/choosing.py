"""The options of the commands that answer from a model."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

from dataclasses import dataclass

from linucb.io.options import ITEMS, Training
from linucb.options import REQUIRED, argument, count, option, part
from pipeline.options.base import BAD_RECORDS, FILES, JobOptions, PolicyOptions, inputs

_NEW_ITEMS = {"help": "an item table with new items for a hybrid model", "group": ITEMS}


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(JobOptions):
    requests: list[str] = inputs("REQUESTS")
    model: str = option("the model file to read", "FILE", default=REQUIRED)
    output: str = option("the decisions; format by extension", "FILE", default=REQUIRED)
    training: Training = part(Training, "catalogue", "slots", arm_features=_NEW_ITEMS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_dsjson()


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(PolicyOptions):
    requests: list[str] = argument(
        f"{FILES}; or a request itself, as a JSON object", "REQUESTS", several=True
    )
    model: str = option("the model file to read", "FILE", default=REQUIRED)
    event_id: str | None = option("explain only the request with this id", "ID")
    limit: int = option("explain the first N requests (20)", "N", count, default=20)
    training: Training = part(Training, "catalogue", arm_features=_NEW_ITEMS)
    rejected: str | None = option("where they go, as JSON Lines", "FILE", group=BAD_RECORDS)
    max_rejected: float = 1.0
