"""What a notebook hands to `Bandit`: pandas, Polars and Arrow tables, a row of one, and sparse matrices.

None of those libraries is imported here. A table is read by name wherever the model's features have names.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from linucb.data.arrays import Floats, factorize
from linucb.data.decisions import KEPT_PREFIX
from linucb.data.events import unusable_rows
from linucb.data.values import as_text, plain_name
from linucb.errors import BadRecord
from linucb.features.encoding import PER_CANDIDATE
from linucb.features.layout import Layout

_ORDINARY = frozenset([dict, list, tuple, type(None)])
_OF_ITS_OWN = frozenset(["candidates", "slot", "slots", *PER_CANDIDATE, *PER_CANDIDATE.values()])


def _labels(table: Any) -> list[Any] | None:
    """The names of its columns, if it is a table."""
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ()) or None
    labels = getattr(table, "column_names", None) if hasattr(type(table), "num_rows") else None
    return labels or (list(table.columns) if hasattr(type(table), "columns") else None)


def listed(column: Any) -> Any:
    """A column as a list of Python's own values, with None for what is missing. Anything else stays."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    if hasattr(column, "notna"):
        return column.astype(object).where(column.notna(), None).tolist()
    return column.to_list() if hasattr(column, "to_list") else column


def _is_named(layout: Layout, labels: list[Any]) -> bool:
    """pandas numbers the columns that have no names."""
    named = layout.columns or layout.crossed
    return (
        "context" in labels
        or "candidate_contexts" in labels
        or bool(named and any(isinstance(n, str) for n in labels))
    )


def _dense(value: Any) -> Any:
    if hasattr(value, "toarray"):
        return value.toarray()
    if (labels := _labels(value)) is not None and not hasattr(value, "iloc"):
        return np.column_stack([np.asarray(value[label]) for label in labels])
    return np.asarray(value) if hasattr(value, "__array__") else value


def _spelled(layout: Layout, labels: list[Any]) -> dict[str, Any]:
    """Each column's label by the model's name for it. As in a file, case and spaces do not count."""
    names = {str(label): label for label in labels}
    if len(names) < len(labels):
        raise BadRecord("bad_fields", "two columns of the table have the same name")
    for wanted in (name for name in layout.columns if name not in names):
        alike = [name for name in names if plain_name(name) == plain_name(wanted)]
        holders = KEPT_PREFIX + wanted, *(wanted[:dot] for dot, letter in enumerate(wanted) if letter == ".")
        if len(alike) == 1:
            names[wanted] = names.pop(alike[0])
        elif names.keys().isdisjoint([*holders, "candidates", *([] if layout.context else ["context"])]):
            shown = ", ".join(map(repr, list(names)[:12])) + ", ..." * (len(names) > 12)
            raise BadRecord(
                "missing_value",
                f"the table has no column {wanted!r}, only {shown}; the model's features need it",
            )
    return names


def _encoded_already(layout: Layout, labels: list[Any]) -> list[str] | None:
    """The features' own names, such as `device=ios`, where the table has those and not their columns."""
    names = layout.names[: layout.dimension - layout.positions]
    return names if not {*layout.columns} <= {*labels} and {*names} <= {*labels} else None


def as_rows(layout: Layout | None, value: Any) -> Any:
    """A table as records, or else as a matrix. Without a `layout` there are no names to go by."""
    if type(value) in _ORDINARY or (type(value) is np.ndarray and value.dtype.names is None):
        return value
    labels = _labels(value)
    if layout is None or labels is None or not _is_named(layout, labels):
        if labels is None and getattr(value, "ndim", 1) == 1 and not hasattr(value, "toarray"):
            return listed(value)  # a column of lists
        return _dense(value)
    if names := _encoded_already(layout, labels):
        return np.column_stack([np.asarray(value[name]) for name in names])
    return TableRows(value, _spelled(layout, labels))


def as_row(layout: Layout | None, value: Any) -> Any:
    """One row of a table as a record, or else as a vector."""
    if (
        type(value) in _ORDINARY
        or (type(value) is np.ndarray and value.ndim == 1 and not value.dtype.names)
        or isinstance(value, Mapping)
    ):
        return value
    labels = (
        list(value.index) if hasattr(value, "iloc") and value.ndim == 1 else getattr(value, "_fields", None)
    )
    if layout and labels and _is_named(layout, labels := list(labels)):
        cells = dict(zip(labels, listed(value), strict=True))
        if names := _encoded_already(layout, labels):
            return [cells[name] for name in names]
        return {name: cells[label] for name, label in _spelled(layout, labels).items()}
    rows = as_rows(layout, value) if _labels(value) else _dense(value)
    if isinstance(rows, TableRows) or getattr(rows, "ndim", 1) == 2:
        if len(rows) != 1:
            raise BadRecord(
                "wrong_length",
                f"one row was expected, not {len(rows)}; `choose_many` and `learn_many` take a table",
            )
        return rows[0]
    return rows


def as_items(value: Any) -> Any:
    """Candidates: a column of names, or a table with their names as `arm`."""
    if type(value) in _ORDINARY:
        return value
    if labels := _labels(value):
        return list(TableRows(value, {str(label): label for label in labels}))
    return value.tolist() if isinstance(value, np.ndarray) and value.ndim else listed(value)


class TableRows(Sequence[Mapping[str, Any]]):
    """A table's rows as records, each made only when it is asked for."""

    def __init__(self, table: Any, labels: dict[str, Any]) -> None:
        # A decision keeps its request, and the caller may go on to change the table. Arrow's cannot change.
        table = (
            table.copy()
            if hasattr(type(table), "copy")
            else table.clone()
            if hasattr(type(table), "clone")
            else table
        )
        self._count, self.columns = len(table), {name: table[label] for name, label in labels.items()}

    def __len__(self) -> int:
        return self._count

    def values(self, name: str) -> Any:
        column = self.columns[name]
        return column.tolist() if isinstance(column, np.ndarray) else listed(column)

    @cached_property
    def _lists(self) -> list[list[Any]]:
        return [self.values(name) for name in self.columns]

    def __getitem__(self, row: Any) -> Any:
        return {name: values[row] for name, values in zip(self.columns, self._lists, strict=True)}

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return (dict(zip(self.columns, row, strict=True)) for row in zip(*self._lists, strict=True))

    def encoded(self, layout: Layout) -> Floats | None:
        """The contexts, a column at a time. None where the rows must be read one by one, or one is bad."""
        kept = any(name.startswith(KEPT_PREFIX) for name in self.columns)
        plain = layout.columns and not layout.vector_places and _OF_ITS_OWN.isdisjoint(self.columns)
        if kept or not plain or not self.columns.keys() >= {*layout.columns}:
            return None
        raw = np.zeros((self._count, layout.dimension))
        for name, place in layout.number_places:
            if (values := np.asarray(self.columns[name])).dtype.kind not in "fiub" or values.ndim != 1:
                return None
            raw[:, place] = values
        if unusable_rows(raw := layout.filled(raw)).any():
            return None
        for name in (*layout.categorical, *layout.hashed):
            cells = self.values(name)
            if not {str, type(None)}.issuperset(map(type, cells)):
                cells = [as_text(cell, name) for cell in cells]
            texts, codes = factorize(cells)
            place_of = layout.category_place if name in layout.categorical else layout.bucket_place
            places = np.array([place_of(name, text) if text else -1 for text in texts], np.int64)[codes]
            raw[np.flatnonzero(places >= 0), places[places >= 0]] = 1.0
        return layout.finish(raw)
