"""A block of records as they came, whatever their format."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from linucb.data.arrays import Ints, Texts, texts
from linucb.data.decisions import jsonable
from linucb.data.fields import are_decisions, request_fields, respellings
from linucb.data.limits import MAX_COLUMNS
from linucb.data.tally import Rejected
from linucb.data.times import DAY, EARLIEST
from linucb.data.values import as_text, plain_name
from linucb.errors import LinUCBError, UsageError

_PYTHON_TIMES = EARLIEST + DAY, 253_402_214_400_000_000  # microseconds; the years 1 to 9999
_TABLE_CELLS = 2**22


@dataclass(frozen=True, eq=False)
class Table:
    frame: pl.DataFrame
    origin: str  # a row's source is this followed by its position, such as `log.csv:` and 12
    positions: Ints
    broken: Sequence[tuple[int, Rejected]] = ()  # what could not be read as a record, with its position
    records: Sequence[Mapping[str, Any]] | None = None  # the originals, where they came one by one
    mixed: frozenset[str] = field(default_factory=frozenset)  # columns of several types, held as text
    decimal_comma: bool = False  # as a CSV file itself may show

    @classmethod
    def of_records(
        cls,
        records: Sequence[Mapping[str, Any]],
        origin: str,
        positions: Sequence[int] | Ints,
        broken: Sequence[tuple[int, Rejected]] = (),
    ) -> Self:
        names: dict[str, Any] = {}
        for record in records:
            names.update(record)
        columns, mixed = [], set()
        for name in names:
            values = [record.get(name) for record in records]
            column = _typed_column(name, values)
            if column is None:
                mixed.add(name)
                column = pl.Series(name, [cell_text(value) for value in values], pl.String)
            columns.append(column)
        frame = pl.DataFrame({column.name: column for column in columns})
        return cls(frame, origin, np.asarray(positions, np.int64), broken, records, frozenset(mixed))

    @classmethod
    def several(
        cls,
        records: Sequence[Mapping[str, Any]],
        origin: str,
        positions: Sequence[int] | Ints,
        broken: Sequence[tuple[int, Rejected]] = (),
    ) -> Iterator[Self]:
        """As one table, unless so many records have fields of their own that it would be nearly all gaps."""
        names: set[str] = set()
        names.update(*records)
        size = 128 if len(names) * len(records) > _TABLE_CELLS else max(1, len(records))
        for start in range(0, max(1, len(records)), size):
            part = slice(start, start + size)
            yield cls.of_records(records[part], origin, positions[part], () if start else broken)

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def columns(self) -> list[str]:
        return self.frame.columns

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for column in self.columns:
            spellings.setdefault(plain_name(column), []).append(column)
        return spellings

    @property
    def file(self) -> str:
        return self.origin.removesuffix(":").removesuffix(", record ")

    @property
    def is_csv(self) -> bool:
        return self.records is None and self.origin.endswith(":")

    @cached_property
    def holds_decisions(self) -> bool:
        return are_decisions(self.columns)

    @cached_property
    def request_columns(self) -> dict[str, str]:
        """By the name that a request gave it, the column of each of its fields."""
        return request_fields(self.columns, paged=bool(self.with_objects("slots")))

    @cached_property
    def _plain_request_columns(self) -> dict[str, str]:
        return {plain_name(name): column for name, column in self.request_columns.items()}

    def find_own(self, name: str) -> str | None:
        """The column of a request's field, also where the table holds the request's decision."""
        if not self.holds_decisions:
            return self.find(name)
        if column := self.request_columns.get(name) or self._plain_request_columns.get(plain_name(name)):
            return column
        column = self.find(name)  # which may be nested, or a feature that is itself called `request_score`
        return column if column not in self.columns or column in self.request_columns.values() else None

    def respelled(self, wanted: Sequence[str]) -> Self:
        """Where JSON records spell a field in several ways, each gets the `wanted` one, as it would alone."""
        if self.records is None or all(len(self._spellings.get(plain_name(n), ())) < 2 for n in wanted):
            return self
        pairs = ((record, respellings(record, wanted)) for record in self.records)
        records = [{new.get(name, name): value for name, value in record.items()} for record, new in pairs]
        table = Table.of_records(records, self.origin, self.positions)
        return replace(self, frame=table.frame, records=records, mixed=table.mixed)

    def find(self, name: str) -> str | None:
        """The column of that name or, failing that, the one that differs only in case or spaces.

        `device.category` may also be the field `category` of the objects in the column `device`.
        """
        if (column := self._own(name)) is not None or "." not in name:
            return column
        for dot in (place for place, sign in enumerate(name) if sign == "."):
            inner = self._inside(self._own(name[:dot]))
            if inner is not None and (column := inner.find(name)) is not None:
                self._holders[column] = inner.holder(column)
                return column
        return None

    def holder(self, column: str) -> "Table":
        """The table, of the same rows, in whose frame a column that was found is."""
        return self._holders.get(column, self)

    def leaves(self) -> list[str]:
        """The columns, with the fields of those that hold objects in their place."""
        tables = ((column, self._inside(column)) for column in self.columns)
        return [name for column, inner in tables for name in ([column] if inner is None else inner.leaves())]

    @cached_property
    def _holders(self) -> dict[str, "Table"]:
        return {}

    @cached_property
    def _insides(self) -> dict[str, "Table | None"]:
        return {}

    def _inside(self, column: str | None) -> "Table | None":
        if column is not None and column not in self._insides:
            self._insides[column] = self._unnested(column)
        return None if column is None else self._insides[column]

    def _unnested(self, column: str) -> "Table | None":
        cells = self.frame[column]
        if cells.dtype == pl.Struct:
            frame = pl.DataFrame({f"{column}.{part.name}": part for part in cells.struct.unnest()})
            return Table(frame, self.origin, self.positions)
        if not (
            cells.dtype.is_nested()
            or (cells.dtype == pl.String and cells.str.contains("{", literal=True).any())
        ):
            return None
        objects = list(map(_as_object, self.values(column, np.arange(len(self)))))
        check_column_count(len(set().union(*objects)), f"{column!r} in {self.file}")
        records = [{f"{column}.{name}": value for name, value in fields.items()} for fields in objects]
        return Table.of_records(records, self.origin, self.positions) if any(records) else None

    def _own(self, name: str) -> str | None:
        alike = self._spellings.get(plain_name(name), [])
        if name in alike:
            return name
        if len(alike) > 1:
            raise UsageError(f"{self.file} has the columns {alike}; which is {name!r}?")
        return alike[0] if alike else None

    def with_objects(self, name: str) -> str | None:
        """That column, if it may hold lists of objects."""
        if (column := self.find(name)) is None:
            return None
        cells = self.frame[column]
        if isinstance(cells.dtype, pl.List | pl.Array):
            return column if cells.dtype.inner == pl.Struct else None
        return column if cells.dtype == pl.String and cells.str.contains("{", literal=True).any() else None

    def values(self, column: str, rows: Ints) -> list[Any]:
        if (holder := self.holder(column)) is not self:
            return holder.values(column, rows)
        if self.records is not None:
            return [self.records[row].get(column) for row in rows.tolist()]
        return _within_python(self.frame[column].gather(rows)).to_list()

    def to_records(self) -> Sequence[Mapping[str, Any]]:
        if self.records is not None:
            return self.records
        columns = [_within_python(column).to_list() for column in self.frame]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def sources(self, rows: Ints) -> Texts:
        return texts(f"{self.origin}{position}" for position in self.positions[rows].tolist())

    def take(self, rows: Ints) -> Self:
        """The ascending `rows`, without what was broken."""
        if len(rows) == len(self):
            return replace(self, broken=())
        if self.records is not None:
            taken = self.of_records([self.records[row] for row in rows], self.origin, self.positions[rows])
            return replace(taken, decimal_comma=self.decimal_comma)
        return type(self)(
            self.frame.slice(int(rows[0]), 1) if len(rows) == 1 else self.frame[rows],
            self.origin,
            self.positions[rows],
            decimal_comma=self.decimal_comma,
        )

    def after(self, position: int) -> Self:
        if not position:
            return self
        broken = [(place, record) for place, record in self.broken if place > position]
        return replace(self.take(np.flatnonzero(self.positions > position)), broken=broken)

    def slices(self, size: int) -> Iterator[Self]:
        if len(self) <= size:
            yield self
            return
        for start in range(0, max(1, len(self)), size):
            part = slice(start, start + size)
            yield replace(
                self,
                frame=self.frame[part],
                positions=self.positions[part],
                broken=() if start else self.broken,
                records=None if self.records is None else self.records[part],
            )


def check_column_count(count: int, path: str) -> None:
    if count > MAX_COLUMNS:
        raise LinUCBError(f"{path} has {count:,} columns, and the limit is {MAX_COLUMNS:,}")


def _as_object(value: Any) -> Mapping[Any, Any]:
    """The fields of an object, of its JSON text, or of a map that is stored as a list of keys and values."""
    with suppress(ValueError, TypeError, KeyError):
        value = orjson.loads(value) if isinstance(value, str) else value
        value = {pair["key"]: pair["value"] for pair in value} if isinstance(value, list) else value
    return value if isinstance(value, Mapping) else {}


def _within_python(column: pl.Series) -> pl.Series:
    """Python has no year 50,000, where milliseconds stored as seconds end up. Those stay numbers."""
    if column.dtype in (pl.Datetime, pl.Date):
        low, high = (limit // 1000 for limit in _PYTHON_TIMES)
        if not column.dt.epoch("ms").is_between(low, high).all():
            return column.to_physical()
    return column


def cell_text(value: object) -> str | None:
    """Text for a cell of any type; a list or a record becomes JSON."""
    if isinstance(value, list | tuple | dict):
        return orjson.dumps(value, jsonable, orjson.OPT_NON_STR_KEYS).decode()
    return str(value) if isinstance(value, timedelta) else as_text(value, "a cell")


def _typed_column(name: str, values: list[Any]) -> pl.Series | None:
    """None where the values have no one type that holds them unchanged."""
    first = values[0]
    if isinstance(first[0] if isinstance(first, list) and first else first, dict):
        return None
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return None
    if pa.types.is_temporal(array.type) and any(isinstance(value, int) for value in values):
        return None  # Arrow has taken a number for a time, in a unit of its own choice
    inner, depth = array.type, 0
    while pa.types.is_list(inner):
        inner, depth = inner.value_type, depth + 1
    foreign = pa.types.is_decimal256(inner) or isinstance(inner, pa.BaseExtensionType)  # to polars
    if depth > 2 or foreign or pa.types.is_nested(inner):
        return None
    return pl.Series(name, array)
