"""From a table of decisions to one of what was shown: a row for each slot, with its own item's columns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linucb.data.arrays import Ints
from linucb.data.fields import DECIDED_FIELDS, KEPT_PREFIX, is_page, listed_features
from linucb.data.tally import Rejected
from linucb.data.values import as_arm, as_page, nested_value
from linucb.errors import BadRecord
from linucb.features.records import respelled
from linucb.features.settings import Settings
from linucb.io.formats.table import Table
from linucb.io.options import Reading
from linucb.io.parsing.cells import listed
from linucb.io.parsing.columns import Columns

_SLOT_FIELDS = ("arm", "propensity", "reward")


@dataclass(frozen=True, eq=False)
class SlotTable(Table):
    """A row for each thing that was shown."""

    source: Table | None = None
    rows: Ints | None = None  # in the `source`
    slots: Ints | None = None  # -1 for a record that is no page


def as_shown(table: Table, settings: Settings, reading: Reading, *, every_column: bool = False) -> Table:
    """The table itself, unless it holds pages, or candidates whose features the model reads as columns."""
    pages, columns = table.with_objects("slots"), settings.encoder.columns
    candidates = table.with_objects("candidates") if columns or every_column else None
    if not (pages or candidates):
        return table
    finder = Columns(table, settings, reading)
    table = finder.table
    pages, candidates = pages and table.find("slots"), candidates and table.find("candidates")
    names = {name: finder.field(name) or reading.named_columns.get(name, name) for name in _SLOT_FIELDS}
    found, broken = [], list(table.broken)
    for row, record in enumerate(table.to_records()):
        try:
            offered = _decoded(record.get(candidates)) if candidates else None
            for slot, event in list(_events(record, pages, names)):
                with suppress(BadRecord):  # the parser says what is wrong with the arm
                    features = listed_features(offered, as_arm(nested_value(event, names["arm"]))) or {}
                    for name, value in respelled(features, columns).items():
                        if every_column or name in columns:
                            event[KEPT_PREFIX * (table.holds_decisions and name in DECIDED_FIELDS) + name] = (
                                value
                            )
                found.append((row, slot, event))
        except BadRecord as fault:
            source = table.sources(np.array([row]))[0]
            broken.append((int(table.positions[row]), Rejected(fault.reason, str(fault), source, record)))
    rows, slots = (np.array([entry[part] for entry in found], np.int64) for part in range(2))
    shown = SlotTable.of_records(
        [event for _, _, event in found], table.origin, table.positions[rows], broken
    )
    return replace(
        shown,
        source=table,
        decimal_comma=table.decimal_comma,
        rows=rows,
        slots=slots if (slots >= 0).any() else None,
    )


def _decoded(value: Any) -> Any:
    with suppress(BadRecord):
        return listed(value)
    return value


def _events(
    record: Mapping[str, Any], column: str | None, names: Mapping[str, str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    page = _decoded(record.get(column)) if column else None
    if not is_page(page):
        yield -1, dict(record)
        return
    common = {name: value for name, value in record.items() if name != column}
    for slot, shown in enumerate(as_page(page)):
        own = {column: shown.get(name, shown.get(column)) for name, column in names.items()}
        yield slot, {"slot": slot} | common | own | {"arm_features": _decoded(shown.get("arm_features"))}


def longest_page(sample: Sequence[Table]) -> int:
    slots = [table.slots for table in sample if isinstance(table, SlotTable) and table.slots is not None]
    return 1 + max((int(places.max()) for places in slots), default=0)
