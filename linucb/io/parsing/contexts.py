"""From a table's feature columns and candidates to encoded contexts."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl

from linucb.data.arrays import Bools, Floats, Ints, Texts
from linucb.data.events import RECORD
from linucb.data.fields import PER_CANDIDATE
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.values import Features, as_candidate_vectors, as_candidates, plain_name
from linucb.errors import BadRecord
from linucb.features.cells import Cells, Coded, flatten
from linucb.features.fitting import by_column
from linucb.features.records import Record, RecordEncoder, record_encoder
from linucb.io.parsing.cells import listed, typed_cell, typed_records
from linucb.io.parsing.columns import Columns

_T = TypeVar("_T")
_PLAIN_NUMBER = r"^(-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?0?[0-9])?)?$"
Lists = list[list[str] | None]


class Contexts(Columns):
    """A table as the `Source` of the model's terms or, where its records nest, one record at a time."""

    def number(self, field: str) -> Floats:
        return self.features(self.feature(field, gaps=bool(self.encoder.missing)), field, self.encoder.gap)

    def vector(self, field: str, size: int) -> Floats:
        per_candidate = self.table.find(PER_CANDIDATE[field]) if field in PER_CANDIDATE else None
        column = self.feature(field, required=per_candidate is None)
        return self.vectors(column, field, size, self.encoder.gap, ~self.present(per_candidate)).T

    def mark(self, field: str, place_of: Callable[[str], int], out: Floats) -> None:
        values, codes = coded(self.texts(self.feature(field, gaps=True)))
        places = np.array([*map(place_of, values), -2], np.int64)[codes]
        self.counts["unseen_categories"] += int(((places == -1) & self.live).sum())
        rows = np.flatnonzero(places >= 0)
        out[places[rows], rows] = 1.0

    def cells(self) -> dict[str, Floats | Coded]:
        found: dict[str, Floats | Coded] = {}
        roles = {self.field(name) for name in self.reading.named_columns}
        for name, column in self.reader.visitor_fields(self.table.request_columns).items():
            if column not in roles:
                found |= self._cells(name, column)
        return found

    def _cells(self, name: str, column: str) -> Mapping[str, Floats | Coded]:
        """A column of objects or of lists of numbers gives several."""
        series, rows = self._series(column), np.arange(len(self.table))
        if series.dtype.is_numeric():
            numbers = series.cast(pl.Float64).to_numpy()
            return {plain_name(name): np.where(np.abs(numbers) <= MAX_MAGNITUDE, numbers, np.nan)}
        if series.dtype == pl.String and not self._is_mixed(column):
            is_plain = series.str.contains(_PLAIN_NUMBER).all() and self.reading.decimal == "."
            if is_plain and series.null_count() < len(series):
                return {plain_name(name): series.cast(pl.Float64, strict=False).to_numpy()}
            values, rows = coded(series)
            values = [typed_cell(self.table, self.reading, value) for value in [*values, None]]
        else:
            values = self.table.values(column, rows)
        flat: list[Cells] = []
        for place, value in enumerate(values):
            try:
                flat.append(flatten({name: value}))
            except BadRecord as fault:
                flat.append({})
                self.reject(rows == place, fault.reason, str(fault))
        return {leaf: Coded(own.values, own.codes[rows]) for leaf, own in by_column(flat).items()}

    def early_records(self, arms: pl.Series, items: Mapping[str, Features]) -> dict[str, Texts]:
        """The events' notes."""
        if not self.encoder.is_provisional:
            return {}
        names, records = arms.to_list(), np.full(len(arms), "", object)
        for row, text in self.each_record(
            lambda i, record: self.reader.early_record(record, names[i], items.get(names[i]))
        ):
            records[row] = text
        return {RECORD: records}

    def candidates(self, wanted: Bools | bool = True) -> Lists | None:
        """For each `wanted` row its list, or None for any arm."""
        column = self._standard("candidates")
        if column is None:
            return None
        lists: Lists = [None] * len(self.table)
        for row, names in self.each(
            column, self.present(column) & wanted, lambda value: as_candidates(listed(value))
        ):
            lists[row] = names
        return lists

    @property
    def has_rules(self) -> bool:
        return any(self.present(self.table.find(name)).any() for name in self.reader.rule_fields)

    @cached_property
    def has_candidate_vectors(self) -> Bools:
        own, shared = (self.present(self.table.find(plural)) for plural in PER_CANDIDATE.values())
        return own | shared

    def contexts(self, lists: Lists | None = None) -> tuple[Floats, Floats | None]:
        """Each row's encoded context and, where they differ by candidate, each listed candidate's."""
        encoder = self.encoder
        if not self.has_candidate_vectors.any():
            return encoder.encode(self, len(self.table)), None
        raw = encoder.raw(self, len(self.table))
        lists = lists or [None] * len(raw)
        counts = np.array([len(names or ()) for names in lists], np.int64)
        pairs = np.repeat(raw, counts, axis=0)
        for name, plural in PER_CANDIDATE.items():
            if (column := self.table.find(plural)) is not None:
                self._read_candidate_vectors(
                    column, lists, counts, pairs[:, encoder.vectors.get(name, slice(0))]
                )
        return encoder.finish(raw), encoder.finish(pairs)

    def _read_candidate_vectors(self, column: str, lists: Lists, counts: Ints, out: Floats) -> None:
        length = out.shape[1]
        plain = all(names is None or len(set(names)) == len(names) for names in lists)
        if plain and length and (matrix := self.vector_lists(column, counts, length)) is not None:
            out[:] = matrix
            return
        starts = np.cumsum(counts) - counts
        for row, value in self.each(column, self.present(column), listed):
            try:
                vectors = as_candidate_vectors(value, column, lists[row], length, self.encoder.gap)
                out[starts[row] : starts[row] + counts[row]] = vectors
            except BadRecord as fault:
                self.fail(row, fault)

    @cached_property
    def reader(self) -> RecordEncoder:
        return record_encoder(self.settings)

    def each_record(self, rule: Callable[[int, Record], _T]) -> Iterator[tuple[int, _T]]:
        """The `rule`'s value for each live row's record; a row for which it raises is rejected."""
        records, nested = typed_records(self.table, self.encoder, self.reading), {}
        for name in self.encoder.columns:
            if (column := self.table.find(name)) is not None and self.table.holder(column) is not self.table:
                nested[name] = self.table.values(column, np.arange(len(records)))
        for row in np.flatnonzero(self.live).tolist():
            record = {**records[row], **{name: cells[row] for name, cells in nested.items()}}
            try:
                yield row, rule(row, self.reader.spelled(record))
            except BadRecord as fault:
                self.fail(row, fault)


def coded(names: pl.Series) -> tuple[list[str], Ints]:
    """The distinct names, and each row's place among them; -1 where it has none."""
    encoded = names.to_arrow().dictionary_encode()
    codes = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    return encoded.dictionary.to_pylist(), codes.to_numpy().astype(np.int64)
