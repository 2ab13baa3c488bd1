"""A block of decisions, as records and as columns."""

from collections import Counter
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from linucb.data.decisions import (
    CONTROL_FIELDS,
    DECIDED_FIELDS,
    ITEM_FIELDS,
    KEPT_PREFIX,
    Choices,
    Rating,
    jsonable,
)
from linucb.data.requests import FreshIds
from linucb.data.values import plain_name
from linucb.io.formats.table import cell_text
from linucb.io.options import Reading
from linucb.io.parsing.columns import OWN_FIELDS, request_column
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
_TAKEN = (*OWN_FIELDS, *DECIDED_FIELDS)
_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS
_PLAIN = (pl.String, pl.Boolean, pl.Int64, pl.Int32, pl.Float64, pl.Null)
_JSON_READY = (*_PLAIN, *(pl.List(kind) for kind in _PLAIN), pl.List(pl.List(pl.Float64)))


def _as_json(value: Any) -> Any:
    """A decimal keeps all its digits."""
    return orjson.Fragment(f"{value:f}") if isinstance(value, Decimal) else jsonable(value)


def with_visitors(block: RequestBlock, control: Control | None) -> RequestBlock:
    """With the keys that fix the requests' groups, if those are not their ids."""
    if not (control and control.by):
        return block
    keys = Fields(block.table, Reading()).texts(request_column(block.table, control.by))
    return replace(block, requests=replace(block.requests, visitors=keys.to_list()))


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
        table = self.requests.table
        present = {plain_name(column) for column in table.columns if column not in self.requests.restated}
        names: dict[str, str] = {}
        added = self.choices.more[0] if self.choices.more else {}
        answer = [*DECIDED_FIELDS, *(ITEM_FIELDS[1:] if "catalogue_version" in present else ())]
        answer += CONTROL_FIELDS if "control_share" in present else ()
        answer += ["slots"] if table.with_objects("slots") else []
        for column in table.columns:
            plain = plain_name(column)
            # A decision that is scored again keeps the fields of its first request, not the first answer.
            if (table.holds_decisions and plain in answer) or column in self.requests.restated:
                continue
            displaced = plain in _TAKEN if table.holds_decisions else _is_displaced(plain, present)
            names[column] = KEPT_PREFIX + plain if displaced or plain in added else column
        # Columns such as `Score` and `score` would meet under one name.
        repeated = {name for name, count in Counter(names.values()).items() if count > 1}
        return {old: KEPT_PREFIX + old if new in repeated else new for old, new in names.items()}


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


def _is_displaced(name: str, present: set[str]) -> bool:
    """`score` becomes `request_score`, and so a `request_score` beside it must move as well."""
    if name in _TAKEN:
        return True
    bare = name.removeprefix(KEPT_PREFIX)
    return bare != name and bare in present and _is_displaced(bare, present)
