"""What a policy answers: one decision, or a block of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import orjson

from linucb.data.arrays import Floats, Ints, Texts, texts
from linucb.data.fields import carried_names, is_page
from linucb.data.times import SECOND, format_time


class Rating(NamedTuple):
    arm: str
    score: float
    mean: float
    width: float


class Slot(NamedTuple):
    arm: str
    propensity: float  # given the slots above it


class Decision(NamedTuple):
    arm: str
    propensity: float  # the probability with which this arm was chosen
    score: float
    mean: float
    width: float
    event_id: str
    timestamp: float  # seconds since 1970
    model_version: int  # how many events the model had learned
    request: Mapping[str, Any]
    ranking: Sequence[Rating] | None = None
    more: Mapping[str, Any] | None = None  # its `ITEM_FIELDS` and `CONTROL_FIELDS`

    @property
    def group(self) -> str | None:
        """`control` or `treatment`, where there is a control group."""
        return self.more.get("group") if self.more else None

    @property
    def slots(self) -> list[Slot] | None:
        """The page, from the top, if one was asked for."""
        page = self.more and self.more.get("slots")
        return [Slot(slot["arm"], slot["propensity"]) for slot in page] if page else None

    def to_record(self) -> dict[str, Any]:
        """The decision record, with the request's own fields, ready for `json.dumps`."""
        return {name: jsonable(value) for name, value in self._fields_by_name().items()}

    def to_line(self) -> bytes:
        """That record as one line of JSON. This is fast where the request itself came as JSON."""
        fields = self._fields_by_name()
        if "pin" in fields:  # whose slots a caller in Python may give as numbers
            fields["pin"] = jsonable(fields["pin"])
        return orjson.dumps(fields, default=jsonable, option=orjson.OPT_APPEND_NEWLINE)

    def _fields_by_name(self) -> dict[str, Any]:
        arm, propensity, score, mean, width, event_id, seconds, version, request, ranking, more = self
        record: dict[str, Any] = {
            "event_id": event_id,
            "timestamp": format_time(round(seconds * SECOND)),
            "arm": arm,
            "propensity": propensity,
            "score": score,
            "mean": mean,
            "width": width,
            "model_version": version,
        }
        if ranking is not None:
            record["ranking"] = [rating._asdict() for rating in ranking]
        if more:
            record |= more
        for name, kept in carried_names(tuple(request), tuple(more or ()), is_page(request.get("slots"))):
            record[kept] = request[name]
        return record


def jsonable(value: Any) -> Any:
    """With only what strict JSON has. It has no infinity or NaN, so those become null."""
    if isinstance(value, (float, Decimal)):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        return jsonable(float(value) if isinstance(value, np.floating) else value.tolist())
    if isinstance(value, Mapping):
        return {str(name): jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int) else str(value)


@dataclass(frozen=True, eq=False)
class Choices:
    """The scorer's answer to n requests. Row i chose `names[codes[i]]`."""

    names: Sequence[str]
    codes: Ints
    propensities: Floats
    scores: Floats
    means: Floats
    widths: Floats
    ranked: Ints | None  # (n, top_k) places in `names`, and -1 past a request's last candidate
    ranked_ratings: Floats | None  # (n, top_k, 3): their scores, means and widths
    model_version: int
    more: list[dict[str, Any]] | None = None  # each row's `ITEM_FIELDS` and `CONTROL_FIELDS`

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def arms(self) -> Texts:
        return texts(self.names)[self.codes]

    def ranking(self, row: int) -> list[Rating] | None:
        if self.ranked is None or self.ranked_ratings is None:
            return None
        pairs = zip(self.ranked[row].tolist(), self.ranked_ratings[row].tolist(), strict=True)
        return [Rating(self.names[code], *numbers) for code, numbers in pairs if code >= 0]

    def decision(self, row: int, event_id: str, timestamp: float, request: Mapping[str, Any]) -> Decision:
        return Decision(
            self.names[self.codes[row]],
            float(self.propensities[row]),
            float(self.scores[row]),
            float(self.means[row]),
            float(self.widths[row]),
            event_id,
            timestamp,
            self.model_version,
            request,
            self.ranking(row),
            None if self.more is None else self.more[row],
        )


class Decisions:
    """A sequence of `Decision`, whose columns are also at hand as arrays."""

    def __init__(
        self,
        choices: Choices,
        event_ids: Sequence[str],
        timestamps: Floats,
        requests: Sequence[Mapping[str, Any]],
    ) -> None:
        self._choices, self._timestamps, self._requests = choices, timestamps, requests
        self.event_ids = event_ids
        self.propensities, self.scores = choices.propensities, choices.scores
        self.means, self.widths = choices.means, choices.widths

    @property
    def arms(self) -> Texts:
        return self._choices.arms

    @property
    def groups(self) -> Texts:
        return texts(fields.get("group") for fields in self._choices.more or [{}] * len(self))

    def __len__(self) -> int:
        return len(self._choices)

    def __getitem__(self, row: int) -> Decision:
        timestamp = float(self._timestamps[row])
        return self._choices.decision(row, self.event_ids[row], timestamp, self._requests[row])

    def __iter__(self) -> Iterator[Decision]:
        return (self[row] for row in range(len(self)))
