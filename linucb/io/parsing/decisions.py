"""A block of decisions, as records and as columns."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from linucb.data.decisions import (
    Choices,
    Rating,
    jsonable,
)
from linucb.data.fields import CONTROL_FIELDS, kept_names
from linucb.data.requests import FreshIds
from linucb.io.formats.table import cell_text
from linucb.io.options import Reading
from linucb.io.parsing.fields import Fields
from linucb.io.parsing.parser import RequestBlock
from linucb.policy.control import Control

# The columns that an output has even when it has no decisions.
EMPTY_SCHEMA: dict[str, pl.DataType] = {
    "event_id": pl.String(),
    "timestamp": pl.Datetime("us", "UTC"),
    "arm": pl.String(),
    **dict.fromkeys(("propensity", "score", "mean", "width"), pl.Float64()),
    "model_version": pl.Int64(),
}
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.6f+00:00"
_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS
_PLAIN = (pl.String, pl.Boolean, pl.Int64, pl.Int32, pl.Float64, pl.Null)
_JSON_READY = (*_PLAIN, *(pl.List(kind) for kind in _PLAIN), pl.List(pl.List(pl.Float64)))


def _as_json(value: Any) -> Any:
    """A decimal keeps all its digits."""
    return orjson.Fragment(f"{value:f}") if isinstance(value, Decimal) else jsonable(value)


def with_control_keys(block: RequestBlock, control: Control | None) -> RequestBlock:
    """With the keys that fix the requests' groups, if those are not their ids."""
    if not (control and control.by):
        return block
    keys = Fields(table := block.table.respelled([control.by]), Reading()).texts(table.find_own(control.by))
    return replace(block, requests=replace(block.requests, control_keys=keys.to_list()))


@dataclass(frozen=True, eq=False)
class DecisionBlock:
    """The decisions for a block of requests, row by row."""

    requests: RequestBlock
    choices: Choices

    def __len__(self) -> int:
        return len(self.choices)

    def to_records(self) -> list[dict[str, Any]]:
        """Decision records, with only what JSON has."""
        return [orjson.loads(line) for line in self.to_lines().splitlines()]

    def to_frame(self) -> pl.DataFrame:
        carried = self.requests.table.frame
        names = self._carried_names()
        more = self.choices.more or [{}]
        added = [_column(name, [fields[name] for fields in more]) for name in more[0]]
        return self._decided().hstack([*added, *(carried[old].alias(new) for old, new in names.items())])

    def to_lines(self) -> bytes:
        table = self.requests.table
        as_text = pl.col("timestamp").dt.strftime(_TIME_FORMAT)
        more = self.choices.more
        if table.records is None and not more and all(kind in _JSON_READY for kind in table.frame.dtypes):
            return self.to_frame().with_columns(as_text).write_ndjson().encode()
        names = self._carried_names()
        lines = []
        requests = table.to_records() if names else [{}] * len(self)
        for row, decided in enumerate(self._decided().with_columns(as_text).to_dicts()):
            decided |= more[row] if more else {}
            request = requests[row]
            decided |= {names[name]: value for name, value in request.items() if name in names}
            lines.append(orjson.dumps(decided, default=_as_json, option=_LINE))
        return b"".join(lines)

    def _decided(self) -> pl.DataFrame:
        choices, ids = self.choices, self.requests.requests.ids
        columns = {
            "event_id": (
                ids.prefix + pl.int_range(len(ids), eager=True).cast(pl.String)
                if isinstance(ids, FreshIds)
                else pl.Series(ids, dtype=pl.String)
            ),
            "timestamp": pl.Series(self.requests.times).cast(pl.Datetime("us", "UTC")),
            "arm": pl.Series(choices.names, dtype=pl.String).gather(choices.codes),
            "propensity": pl.Series(choices.propensities),
            "score": pl.Series(choices.scores),
            "mean": pl.Series(choices.means),
            "width": pl.Series(choices.widths),
            "model_version": pl.repeat(choices.model_version, len(self), dtype=pl.Int64, eager=True),
        }
        if choices.ranked is not None and choices.ranked_ratings is not None:
            filled = choices.ranked >= 0
            arms = pl.Series(choices.names, dtype=pl.String).gather(choices.ranked[filled])
            ratings = pl.DataFrame(
                dict(zip(Rating._fields, [arms, *choices.ranked_ratings[filled].T], strict=True))
            )
            starts = np.append(0, filled.sum(axis=1).cumsum())
            columns["ranking"] = pl.Series(
                pa.LargeListArray.from_arrays(starts, ratings.to_struct().to_arrow())
            )
        return pl.DataFrame(columns)

    def _carried_names(self) -> dict[str, str]:
        """The request's columns that its decision carries, each with its name there."""
        fields = self.requests.table.request_columns.items()
        carried = {name: column for name, column in fields if column not in self.requests.restated}
        return dict(kept_names(carried, self.choices.more[0] if self.choices.more else ()))


def _column(name: str, values: list[Any]) -> pl.Series:
    """Items differ in their features, so those are JSON text."""
    if name in CONTROL_FIELDS:
        return pl.Series(name, values, pl.Float64 if name == "control_share" else pl.String)
    if name != "slots":
        return pl.Series(name, [cell_text(value) for value in values], pl.String)
    kinds = {"arm": pl.String, "propensity": pl.Float64}
    if "arm_features" in values[0][0]:
        kinds["arm_features"] = pl.String
        values = [
            [slot | {"arm_features": cell_text(slot["arm_features"])} for slot in page] for page in values
        ]
    return pl.Series(name, values, pl.List(pl.Struct(kinds)))
