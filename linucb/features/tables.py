"""What a notebook hands to `Bandit`: pandas, Polars and Arrow tables, a row of one, and sparse matrices.

None of those libraries is imported here. A table is read by name wherever the model's features have names.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from linucb.data.arrays import Floats, factorize
from linucb.data.events import checked_matrix, unusable_rows
from linucb.data.fields import KEPT_PREFIX, PER_CANDIDATE, RULE_FIELDS, are_decisions, respellings
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.values import MAPPING, as_feature, as_text, as_vector, copied, is_missing, plain_name
from linucb.errors import BadRecord, UsageError
from linucb.features.cells import flatten
from linucb.features.encoder import Encoder
from linucb.features.fitting import by_column
from linucb.features.records import Record, RecordEncoder
from linucb.features.settings import Settings
from linucb.features.terms.numbers import Vector

_ORDINARY = frozenset([dict, list, tuple, type(None)])
# A row with one of these is more than its visitor's context.
_OF_THE_ARM = frozenset(["candidates", "slot", "slots", *PER_CANDIDATE.values(), *RULE_FIELDS])


def _labels(table: Any) -> list[Any] | None:
    """The names of its columns, if it is a table."""
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ()) or None
    labels = getattr(table, "column_names", None) if hasattr(type(table), "num_rows") else None
    return labels or (list(table.columns) if hasattr(type(table), "columns") else None)


def _row_labels(row: Any) -> list[Any]:
    """Those of a pandas row or a named tuple."""
    is_series = hasattr(row, "iloc") and row.ndim == 1
    return list(row.index if is_series else getattr(row, "_fields", ()))


def named_after(settings: Settings, table: Any) -> Settings | None:
    """With the column names of the first table, or row of one, that is learned as a bare `context`."""
    encoder = settings.encoder
    if type(table) in _ORDINARY or encoder.context_columns or encoder.columns:
        return None
    labels = _labels(table) or _row_labels(table)
    names = tuple(dict.fromkeys(label for label in labels if isinstance(label, str)))
    if not 0 < len(names) == len(labels) == encoder.length_of("context") or _is_named(encoder, labels):
        return None
    terms = [
        replace(t, columns=names) if isinstance(t, Vector) and not t.shared else t for t in encoder.terms
    ]
    return replace(settings, encoder=encoder.with_terms(terms))


def _as_learned(encoder: Encoder | None, labels: list[Any] | None) -> tuple[str, ...]:
    """The columns in the order of the model's `context`, if both have names."""
    if not (encoder and encoder.context_columns and labels and any(isinstance(n, str) for n in labels)):
        return ()
    wanted = encoder.context_columns
    if len(labels) != len(wanted) or {*labels} != {*wanted}:
        lacking = _some([name for name in wanted if name not in labels])
        others = _some([label for label in labels if label not in wanted])
        faults = [f"lacks {lacking}"] * bool(lacking) + [f"has {others}"] * bool(others)
        fault = " and ".join(faults) or "has one of them twice"
        raise BadRecord("bad_fields", f"the model learned the columns {_some(wanted)}, but the table {fault}")
    return wanted


def _some(names: Sequence[Any]) -> str:
    return ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)


def listed(column: Any) -> Any:
    """A column as a list of Python's own values, with None for what is missing. Anything else stays."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    if hasattr(column, "notna"):
        return column.astype(object).where(column.notna(), None).tolist()
    return column.to_list() if hasattr(column, "to_list") else column


def _is_named(encoder: Encoder, labels: list[Any]) -> bool:
    """pandas numbers the columns that have no names."""
    names = {plain_name(label) for label in labels if isinstance(label, str)}
    has_names = encoder.columns or not encoder.vectors
    return bool(names if has_names else names & {"context", "candidate_contexts"})


def _dense(value: Any) -> Any:
    if hasattr(value, "toarray"):
        return value.toarray()
    if (labels := _labels(value)) is not None and not hasattr(value, "iloc"):
        return np.column_stack([np.asarray(value[label]) for label in labels])
    return np.asarray(value) if hasattr(value, "__array__") else value


def _check_columns(encoder: Encoder, labels: list[Any]) -> None:
    names = [str(label) for label in labels]
    if len(set(names)) < len(names):
        raise BadRecord("bad_fields", "two columns of the table have the same name")
    present = {*names, *respellings(names, encoder.columns).values()}
    for wanted in encoder.columns:
        holders = (
            wanted,
            KEPT_PREFIX + wanted,
            *(wanted[:dot] for dot, sign in enumerate(wanted) if sign == "."),
        )
        if present.isdisjoint([*holders, "candidates", *{"context"} - encoder.vectors.keys()]):
            message = f"the table has no column {wanted!r}, only {_some(names)}; the model's features need it"
            raise BadRecord("missing_value", message)


def _encoded_already(encoder: Encoder, labels: list[Any]) -> list[str] | None:
    """The features' own names, such as `device=ios`, where the table has those and not their columns."""
    names = encoder.names[: encoder.dimension - encoder.positions]
    return names if not {*encoder.columns} <= {*labels} and {*names} <= {*labels} else None


def as_rows(encoder: Encoder | None, value: Any) -> Any:
    """A table as records, or else as a matrix. Without an `encoder` there are no names to go by."""
    if type(value) in _ORDINARY or (type(value) is np.ndarray and value.dtype.names is None):
        return value
    labels = _labels(value)
    if encoder is None or labels is None or not _is_named(encoder, labels):
        if labels is None and getattr(value, "ndim", 1) == 1 and not hasattr(value, "toarray"):
            return listed(value)  # a column of lists
        if columns := _as_learned(encoder, labels):
            return np.column_stack([_dense(value[name]) for name in columns])
        return _dense(value)
    if names := _encoded_already(encoder, labels):
        return np.column_stack([np.asarray(value[name]) for name in names])
    _check_columns(encoder, labels)
    return _TableRows(value, labels)


def as_row(encoder: Encoder | None, value: Any) -> Any:
    """One row of a table as a record, or else as a vector."""
    is_vector = type(value) is np.ndarray and value.ndim == 1 and not value.dtype.names
    if type(value) in _ORDINARY or is_vector or isinstance(value, Mapping):
        return value
    labels = _row_labels(value)
    if encoder and labels and _is_named(encoder, labels):
        cells = dict(zip(labels, listed(value), strict=True))
        if names := _encoded_already(encoder, labels):
            return [cells[name] for name in names]
        _check_columns(encoder, labels)
        return {str(label): cell for label, cell in cells.items()}
    if columns := _as_learned(encoder, labels):
        return list(map(dict(zip(labels, listed(value), strict=True)).get, columns))
    rows = as_rows(encoder, value) if _labels(value) else _dense(value)
    if isinstance(rows, _TableRows) or getattr(rows, "ndim", 1) == 2:
        if len(rows) != 1:
            message = f"one row was expected, not {len(rows)}; `choose_many` and `learn_many` take a table"
            raise BadRecord("wrong_length", message)
        return rows[0]
    return rows


def as_items(value: Any) -> Any:
    """Candidates: a column of names, or a table with their names as `arm`. A list is a new one."""
    if type(value) in _ORDINARY:
        return list(value) if type(value) in (list, tuple) else value
    if labels := _labels(value):
        return list(_TableRows(value, labels))
    return value.tolist() if isinstance(value, np.ndarray) and value.ndim else copied(listed(value))


def as_record(encoder: Encoder, context: Any, candidates: Any = None, **vectors: Any) -> dict[str, Any]:
    """A copy of the call's arguments as one record. Its candidates are still the caller's own objects."""
    record: dict[str, Any] = {}
    if type(context := as_row(encoder, context)) is np.ndarray:
        record["context"] = context.copy()
    elif isinstance(context, MAPPING):
        listed = context.get("candidates")
        record = copied(context if listed is None else {**context, "candidates": None})
        candidates = listed if candidates is None else candidates
    elif context is not None:
        record["context"] = copied(context)
    if candidates is not None:
        record["candidates"] = as_items(candidates)
    for field, value in vectors.items():
        if value is not None:
            record[field] = copied((as_row if field in PER_CANDIDATE else as_rows)(None, value))
    return record


class _TableRows(Sequence[Record]):
    """A table's rows as records, each made only when it is asked for."""

    def __init__(self, table: Any, labels: list[Any]) -> None:
        # A decision keeps its request, and the caller may go on to change the table. Arrow's cannot change.
        for method in ("copy", "clone"):
            if hasattr(type(table), method):
                table = getattr(table, method)()
        self._count, self.columns = len(table), {str(label): table[label] for label in labels}

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _lists(self) -> list[list[Any]]:
        return list(map(_cells, self.columns.values()))

    def __getitem__(self, row: Any) -> Any:
        return {name: values[row] for name, values in zip(self.columns, self._lists, strict=True)}

    def __iter__(self) -> Iterator[Record]:
        return (dict(zip(self.columns, row, strict=True)) for row in zip(*self._lists, strict=True))


def _cells(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) else listed(column)


class _ColumnSource:
    def __init__(self, columns: Mapping[str, Any], gap: float | None) -> None:
        self._columns, self._gap = columns, gap

    def number(self, field: str) -> Floats:
        values = np.asarray(self._columns[field])
        if values.dtype.kind in "fiub" and values.ndim == 1:
            numbers = values.astype(np.float64)
            if not unusable_rows(
                (numbers if self._gap is None else numbers[~np.isnan(numbers)])[:, None]
            ).any():
                return numbers
        return np.array([as_feature(cell, field, self._gap) for cell in _cells(self._columns[field])])

    def vector(self, field: str, size: int) -> Floats:
        return np.array([as_vector(cell, field, size, self._gap) for cell in _cells(self._columns[field])]).T

    def cells(self) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        for name, column in self._columns.items():
            if (values := np.asarray(column)).dtype.kind in "fiu" and values.ndim == 1:
                found[plain_name(name)] = np.where(np.abs(values) <= MAX_MAGNITUDE, values, np.nan)
            else:
                found |= by_column([flatten({name: cell}) for cell in _cells(column)])
        return found

    def mark(self, field: str, place_of: Callable[[str], int], out: Floats) -> None:
        cells = _cells(self._columns[field])
        if not {str, type(None)}.issuperset(map(type, cells)):
            cells = [as_text(cell, field) for cell in cells]
        texts, codes = factorize(cells)
        places = np.array([place_of(text) if text else -1 for text in texts], np.int64)[codes]
        out[places[places >= 0], np.flatnonzero(places >= 0)] = 1.0


class Rows(Sequence[Record]):
    """The contexts of `choose_many` or `learn_many` in any of their forms. Each row is also a record."""

    def __init__(self, reader: RecordEncoder, contexts: Any, shared: Any, candidates: Any = None) -> None:
        self._reader, self.candidates = reader, copied(as_items(candidates))
        self._contexts, self._shared = as_rows(reader.encoder, contexts), as_rows(None, shared)
        self._columns: Record | None = None
        if isinstance(self._contexts, _TableRows):
            self._columns = reader.spelled(self._contexts.columns)
        first = self._contexts[0] if isinstance(self._contexts, list | tuple) and self._contexts else None
        self._named = self._columns is not None or isinstance(first, Mapping)
        if self._named and shared is not None:
            raise UsageError(
                "with records or a table of named columns, give shared_context as one of their fields"
            )

    def detach(self) -> None:
        """Copy what the caller may go on to change, for decisions that keep their requests."""
        self._contexts, self._shared = copied(self._contexts), copied(self._shared)

    def __len__(self) -> int:
        return len(self._contexts)

    def __getitem__(self, row: Any) -> Any:
        shared = None if self._shared is None else self._shared[row]
        return as_record(self._reader.encoder, self._contexts[row], self.candidates, shared_context=shared)

    @cached_property
    def spelled(self) -> list[Record]:
        return [self._reader.spelled(self[row]) for row in range(len(self))]

    def matrix(self) -> Floats | None:
        """The encoded contexts, unless the rows must be read one by one."""
        reader, encoder = self._reader, self._reader.encoder
        if not len(self):
            return np.empty((0, encoder.dimension))
        has_objects = isinstance(self.candidates, list) and any(
            isinstance(c, Mapping) for c in self.candidates
        )
        if has_objects or not reader.by_column:
            return None
        if not self._named:
            return None if encoder.fitted else self._unnamed()
        if (columns := self._columns) is not None:
            whole = columns.keys() >= {*encoder.columns, *encoder.vectors}
            if whole and _OF_THE_ARM.isdisjoint(columns) and not are_decisions(columns):
                source = _ColumnSource(
                    reader.visitor_fields(columns) if encoder.fitted else columns, encoder.gap
                )
                return np.ascontiguousarray(encoder.encode(source, len(self)))
        elif all(isinstance(row, Mapping) for row in self._contexts):
            records = list(map(reader.spelled, self._contexts))
            if all(map(_OF_THE_ARM.isdisjoint, records)):
                return np.array([reader.request(record).contexts for record in records])
        return None

    def _unnamed(self) -> Floats:
        """A model with named features takes one raw value for each."""
        encoder = self._reader.encoder
        whole = slice(0, encoder.dimension - encoder.positions)
        given = {
            "context": (self._contexts, whole if encoder.columns else encoder.vectors.get("context", whole))
        }
        if self._shared is not None:
            given["shared_context"] = self._shared, encoder.vectors.get("shared_context", slice(0, 0))
        elif "shared_context" in encoder.vectors and not encoder.columns:
            raise UsageError("this model is hybrid, so it needs shared_contexts too")
        raw = np.zeros((0 if encoder.is_plain else len(self), encoder.dimension))
        for field, (values, places) in given.items():
            matrix = checked_matrix(values, field, encoder.gap)
            if matrix.shape != (expected := (len(self), places.stop - places.start)):
                raise BadRecord("wrong_length", f"{field}s has the shape {matrix.shape}, not {expected}")
            if encoder.is_plain:
                raw = matrix
            else:
                raw[:, places] = matrix
        return encoder.from_raw(raw)

    def field(self, name: str, *, standard: bool = True) -> list[Any] | None:
        """Each row's value, or None if no row has one. A field that is not `standard` is the visitor's."""
        reader, columns = self._reader, self._columns
        read = reader.field if standard else reader.own_field
        if not self._named:
            return None
        if columns is not None and "." not in reader.settings.columns.get(name, name):
            column = read({column: column for column in columns}, name)
            return column and [None if is_missing(value) else value for value in _cells(columns[column])]
        found = [
            read(reader.spelled(row), name) if isinstance(row, Mapping) else None for row in self._contexts
        ]
        return None if all(value is None for value in found) else found
