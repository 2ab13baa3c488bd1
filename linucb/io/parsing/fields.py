"""Reading a table's columns as numbers, names, times and vectors, and rejecting the rows that are not.

Each reader takes a whole column at once. The rows that it cannot vouch for go one by one to the rule in
`linucb.data.values`, which gives either the value or the reason for rejecting the record.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.events import unusable_rows
from linucb.data.limits import MAX_MAGNITUDE, MAX_NAME, MAX_RECORD_BYTES
from linucb.data.tally import Rejected
from linucb.data.times import DAY, EARLIEST, NO_TIME, TIME_UNITS, as_record_time, is_zero_time, now
from linucb.data.values import LONG_NAME, TRUTH, as_feature, as_number, as_text, as_vector, is_missing
from linucb.errors import BadRecord
from linucb.io.formats.table import Table
from linucb.io.formats.text import TOO_LARGE
from linucb.io.options import Reading
from linucb.io.parsing.cells import listed

_T = TypeVar("_T")
_ISO = "%Y-%m-%dT%H:%M:%S%.f"


class Fields:
    """One table being read. `live` marks the rows that nothing has rejected or dropped yet."""

    def __init__(self, table: Table, reading: Reading) -> None:
        if table.decimal_comma:
            reading = replace(reading, decimal=",")
        self.table, self.reading = table, reading
        self.live = np.ones(len(table), bool)
        self.faults: dict[int, BadRecord] = {}
        if table.frame.estimated_size() > MAX_RECORD_BYTES:
            for column in table.frame.select(pl.col(pl.String)):
                self.reject(
                    (column.str.len_bytes() > MAX_RECORD_BYTES).fill_null(False).to_numpy(),
                    "record_too_large",
                    TOO_LARGE,
                )

    def reject(self, rows: Bools, reason: str, message: str) -> None:
        self.faults |= dict.fromkeys(np.flatnonzero(rows & self.live).tolist(), BadRecord(reason, message))
        self.live &= ~rows

    def fail(self, row: int, fault: BadRecord) -> None:
        if self.live[row]:
            self.faults[row], self.live[row] = fault, False

    def rejected(self) -> list[Rejected]:
        """In the table's order, with what was not a record at all."""
        found = list(self.table.broken)
        if self.faults:
            rows = np.array(sorted(self.faults))
            table = self.table
            records = (
                table.take(rows).to_records() if table.records is None else [table.records[r] for r in rows]
            )
            for row, source, record in zip(rows.tolist(), table.sources(rows), records, strict=True):
                fault = self.faults[row]
                too_large = fault.reason == "record_too_large" and LONG_NAME not in str(fault)
                kept = None if too_large else record
                found.append((int(table.positions[row]), Rejected(fault.reason, str(fault), source, kept)))
        return [record for _, record in sorted(found, key=lambda pair: pair[0])]

    def each(
        self, column: str | None, doubtful: Bools, rule: Callable[[Any], _T]
    ) -> Iterator[tuple[int, _T]]:
        """The `rule`'s value for each doubtful live row; a row for which it raises is rejected."""
        rows = np.flatnonzero(doubtful & self.live)
        if not len(rows):
            return
        values = [None] * len(rows) if column is None else self.table.values(column, rows)
        for row, value in zip(rows.tolist(), values, strict=True):
            try:
                yield row, rule(value)
            except BadRecord as fault:
                self.fail(row, fault)

    def _series(self, column: str | None) -> pl.Series:
        if column is None:
            return pl.repeat(None, len(self.table), dtype=pl.String, eager=True)
        series = self.table.holder(column).frame[column]
        return series.cast(pl.String) if series.dtype in (pl.Categorical, pl.Enum, pl.Null) else series

    def _is_mixed(self, column: str | None) -> bool:
        return column is not None and column in self.table.holder(column).mixed

    def present(self, column: str | None) -> Bools:
        if column is None:
            return np.zeros(len(self.table), bool)
        if self._is_mixed(column):  # as text, a NaN would pass for no value
            values = self.table.values(column, np.arange(len(self.table)))
            return np.array([not is_missing(value) for value in values], bool)
        series = self._series(column)
        if series.dtype == pl.String:
            filled = series != ""
            return np.asarray((filled.fill_null(False) if series.has_nulls() else filled).to_numpy())
        return np.asarray(series.is_not_null().to_numpy())

    def numbers(self, column: str | None, name: str, default: float | None = None) -> Floats:
        """Without a `default`, a row that has no value is rejected."""
        if column is None and default is not None:
            return np.full(len(self.table), default)
        return self._numbers(column, default, partial(as_number, field=column or name))

    def features(self, column: str | None, name: str, gap: float | None) -> Floats:
        """Numbers, with the `gap` where there is none and the model allows that."""
        return self._numbers(column, gap, partial(as_feature, field=column or name, gap=gap))

    def _numbers(self, column: str | None, default: float | None, rule: Callable[..., float]) -> Floats:
        # We write a decision's own numbers with a point, whatever its request's numbers have.
        ours = column in ("propensity", "control_share") and self.table.holds_decisions
        decimal = "." if ours else self.reading.decimal
        numbers = _as_floats(self._series(column), decimal)
        doubtful = ~(np.abs(numbers) <= MAX_MAGNITUDE)
        if doubtful.any():
            numbers = np.where(doubtful, default or 0.0, numbers)
            if default is not None:
                doubtful &= self.present(column)
            for row, number in self.each(column, doubtful, partial(rule, decimal=decimal)):
                numbers[row] = number
        return numbers

    def texts(self, column: str | None) -> pl.Series:
        """Names, with null where a row has none."""
        series = self._series(column)
        if not self._is_mixed(column) and series.dtype == pl.String:
            return series.replace("", None) if (series == "").any() else series
        if series.dtype.is_integer() or series.dtype == pl.Boolean:
            return series.cast(pl.String)
        if series.dtype == pl.Binary and _are_uuids(series):
            return series.bin.encode("hex").str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
        names: list[str | None] = [None] * len(series)
        for row, name in self.each(column, self.live, partial(as_text, field=str(column))):
            names[row] = name
        return pl.Series(names, dtype=pl.String)

    def names(self, column: str | None) -> pl.Series:
        """`texts` that are arms or ids, and so have a limit."""
        names = self.texts(column)
        if (names.str.len_bytes() > MAX_NAME).any():
            long = (names.str.len_chars() > MAX_NAME).fill_null(False)
            self.reject(long.to_numpy(), "record_too_large", f"{column} {LONG_NAME}")
            return names.set(long, None)
        return names

    def times(self, column: str | None) -> Ints:
        """NO_TIME where a row has none."""
        times = np.full(len(self.table), NO_TIME)
        if column is None:
            return times
        series, reading = self._series(column), self.reading
        if series.dtype in (pl.Datetime, pl.Date):
            return self._typed_times(series)
        if series.dtype != pl.Boolean and reading.time_format is None:
            micros = _as_floats(series, reading.decimal) * TIME_UNITS[reading.time_unit]
            sound = np.abs(micros) < 2.0**62
            times[sound] = np.rint(micros[sound])
            if series.dtype == pl.String and not sound.all():
                times = np.where(sound, times, _iso_times(series))
        zero = is_zero_time(times)
        doubtful = ~zero & ((times < EARLIEST) | (times > now() + DAY))
        times = np.where(doubtful | zero, NO_TIME, times)
        for row, time in self.each(column, doubtful & self.present(column), self._time):
            times[row] = time
        return times

    def _time(self, value: Any) -> int:
        pattern = self.reading.time_format
        # With the format %Y%m%d, the number 20240301 is a date.
        spelled = str(value) if pattern and type(value) is int else value
        return as_record_time(spelled, self.reading.time_unit, pattern, absent=NO_TIME)

    def _typed_times(self, series: pl.Series) -> Ints:
        millis = series.dt.epoch("ms").fill_null(0).to_numpy()  # microseconds could overflow
        zero = is_zero_time(millis * 1000.0)
        early, late = ~zero & (millis < EARLIEST // 1000), millis > (now() + DAY) // 1000
        self.reject(early, "bad_timestamp", f"{series.name} is before the year 1")
        self.reject(late, "future_timestamp", f"{series.name} is more than a day in the future")
        return np.where(zero | early | late, NO_TIME, series.dt.epoch("us").fill_null(NO_TIME).to_numpy())

    def vectors(self, column: str | None, name: str, length: int, gap: float | None, wanted: Bools) -> Floats:
        """(n, length). Only the `wanted` rows need have one."""
        matrix, doubtful = _as_matrix(self._series(column), length)
        if doubtful.any():
            matrix = np.where(doubtful[:, None], 0.0, matrix)
            for row, vector in self.each(
                column, doubtful & wanted, lambda v: as_vector(listed(v), name, length, gap)
            ):
                matrix[row] = vector
        return matrix

    def vector_lists(self, column: str, counts: Ints, length: int) -> Floats | None:
        """(sum of counts, length), if each row holds exactly its count of sound vectors."""
        series = self._series(column)
        if series.dtype != pl.List or not np.array_equal(series.list.len().fill_null(0).to_numpy(), counts):
            return None
        matrix, doubtful = _as_matrix(pl.Series(series.to_arrow().flatten()), length)
        return None if doubtful.any() else matrix


def _as_floats(series: pl.Series, decimal: str) -> Floats:
    """NaN where a value is not plainly a number."""
    if series.dtype == pl.String and decimal != ".":
        series = series.str.replace(".", "?", literal=True).str.replace(decimal, ".", literal=True)
    if not (series.dtype in (pl.String, pl.Boolean) or series.dtype.is_numeric()):
        return np.full(len(series), np.nan)
    numbers = series.cast(pl.Float64, strict=False)
    if series.dtype == pl.String and numbers.null_count() > series.null_count():
        numbers = numbers.fill_null(series.str.to_lowercase().replace_strict(TRUTH, default=None))
    return np.asarray(numbers.to_numpy())


def _are_uuids(series: pl.Series) -> bool:
    """Polars gives Parquet's UUIDs as their bytes, and now and then one of those would pass for text."""
    first = series.drop_nulls().head(4).to_list()
    return bool((series.bin.size() == 16).all()) and any(len(as_text(b, "") or "") == 36 for b in first)


def _iso_times(series: pl.Series) -> Ints:
    # Polars would also read a two-digit year, which is a guess.
    series = series.str.strip_suffix(" UTC").str.replace(r"^(?:(\d{4}-\d\d-\d\d)[T ]|.*)", "${1}T")
    times = series.str.to_datetime(_ISO + "%#z", strict=False, time_unit="us").dt.epoch("us")
    if times.has_nulls():
        times = times.fill_null(series.str.to_datetime(_ISO, strict=False, time_unit="us").dt.epoch("us"))
    return np.asarray(times.fill_null(NO_TIME).to_numpy())


def _as_matrix(series: pl.Series, length: int) -> tuple[Floats, Bools]:
    """The rows that are plainly `length` numbers, and a mark on the others."""
    if series.dtype == pl.Array:
        series = series.arr.to_list()
    elif series.dtype == pl.String:
        items = (
            series.str.extract(r"^\[([^\[\]]*)\]$").str.replace_all(", ", ",", literal=True).str.split(",")
        )
        series = items.cast(pl.List(pl.Float64), strict=False)
    inner = series.dtype.inner if isinstance(series.dtype, pl.List) else None
    if inner is None or not (inner.is_numeric() or inner == pl.Boolean):
        return np.zeros((len(series), length)), np.ones(len(series), bool)
    lists: pa.Array = series.to_arrow()
    fits = np.asarray(lists.value_lengths().to_numpy(zero_copy_only=False) == length)
    items = (lists if fits.all() else lists.filter(fits)).flatten()
    items = items if inner == pl.Float64 else pl.Series(items).cast(pl.Float64).to_arrow()
    matrix = items.to_numpy(zero_copy_only=False).reshape(int(fits.sum()), length)
    if not fits.all():
        matrix, rows = np.zeros((len(series), length)), matrix
        matrix[fits] = rows
    return matrix, ~fits | unusable_rows(matrix)
