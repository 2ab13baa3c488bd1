"""From a table's feature columns and candidates to encoded contexts."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.values import Features, as_candidate_vectors, as_candidates
from linucb.errors import BadRecord
from linucb.features.encoding import PER_CANDIDATE, crossed_event, place_among
from linucb.io.parsing.columns import Columns
from linucb.io.parsing.lists import listed
from linucb.io.parsing.typed import typed_records


class Contexts(Columns):
    """Encodes a table's rows by the model's layout."""

    def candidates(self, wanted: Bools | bool = True) -> list[list[str] | None] | None:
        """For each `wanted` row its list, or None for any arm."""
        column = self._standard("candidates")
        if column is None:
            return None
        lists: list[list[str] | None] = [None] * len(self.table)
        for row, names in self.each(
            column, self.present(column) & wanted, lambda value: as_candidates(listed(value))
        ):
            lists[row] = names
        return lists

    @cached_property
    def _has_candidate_vectors(self) -> Bools:
        own, shared = (self.present(self.table.find(plural)) for plural in PER_CANDIDATE.values())
        return own | shared

    def contexts(self, lists: list[list[str] | None] | None = None) -> tuple[Floats, Floats | None]:
        """Each row's encoded context and, where they differ by candidate, each listed candidate's."""
        raw = self._raw_values()
        if not self._has_candidate_vectors.any():
            return self.layout.finish(raw), None
        lists = lists or [None] * len(raw)
        counts = np.array([len(names or ()) for names in lists], np.int64)
        pairs = np.repeat(raw, counts, axis=0)
        for name, plural in PER_CANDIDATE.items():
            if (column := self.table.find(plural)) is not None:
                places = self.layout.vector_places.get(name, slice(0, 0))
                self._fill_candidate_vectors(
                    column, lists, counts, pairs[:, places], self.layout.fills[places]
                )
        return self.layout.finish(raw), self.layout.finish(pairs)

    def records(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """The live rows, with the model's names for columns, for encoding one record at a time."""
        wanted = (
            *self.layout.columns,
            "candidates",
            "slots",
            "arm_features",
            *PER_CANDIDATE,
            *PER_CANDIDATE.values(),
        )
        records, more = typed_records(self.table, self.layout, self.reading), {}
        for name in wanted:
            if (column := self.table.find(name)) is not None and self.table.holder(column) is not self.table:
                more[name] = self.table.values(column, np.arange(len(records)))
            elif column is not None and column != name:
                more[name] = [record.get(column) for record in records]
        for row, record in enumerate(records):
            if self.live[row]:
                yield row, {**record, **{n: cells[row] for n, cells in more.items()}} if more else record

    def crossed(self, arms: list[str], known: Mapping[str, Features]) -> Floats:
        """A shared-only model's contexts, for the arms that were shown."""
        contexts = np.zeros((len(self.table), self.layout.dimension))
        for row, record in self.records():
            try:
                contexts[row] = crossed_event(self.settings, record, arms[row], known.get(arms[row]))
            except BadRecord as fault:
                self.fail(row, fault)
        return contexts

    def _fill_candidate_vectors(
        self, column: str, lists: list[list[str] | None], counts: Ints, out: Floats, fills: list[float | None]
    ) -> None:
        length = out.shape[1]
        plain = all(names is None or len(set(names)) == len(names) for names in lists)
        if plain and length and (matrix := self.vector_lists(column, counts, length)) is not None:
            out[:] = matrix
            return
        starts = np.cumsum(counts) - counts
        for row, value in self.each(column, self.present(column), listed):
            try:
                out[starts[row] : starts[row] + counts[row]] = as_candidate_vectors(
                    value, column, lists[row], length, fills
                )
            except BadRecord as fault:
                self.fail(row, fault)

    def _raw_values(self) -> Floats:
        layout = self.layout
        if 0 < layout.dimension == layout.context and not layout.scaling:
            return self._vectors("context")
        raw = np.zeros((len(self.table), layout.dimension))
        for name, places in layout.vector_places.items():
            raw[:, places] = self._vectors(name)
        for name, place in layout.number_places:
            raw[:, place] = self.features(
                self.feature(name, gaps=bool(layout.missing)), name, layout.fills[place]
            )
        for name in layout.categorical:
            self._one_hot(raw, name, partial(layout.category_place, name))
        for name in layout.hashed:
            self._one_hot(raw, name, partial(layout.bucket_place, name))
        return raw

    def _vectors(self, name: str) -> Floats:
        per_candidate = self.table.find(PER_CANDIDATE[name])
        column = self.feature(name, required=per_candidate is None)
        fills = self.layout.fills[self.layout.vector_places[name]]
        return self.vectors(column, name, fills, ~self.present(per_candidate))

    def _one_hot(self, raw: Floats, name: str, place_of: Any) -> None:
        values, codes = coded(self.texts(self.feature(name, gaps=True)))
        places = np.array([*map(place_of, values), -2], np.int64)[codes]
        self.counts["unseen_categories"] += int(((places == -1) & self.live).sum())
        rows = np.flatnonzero(places >= 0)
        raw[rows, places[rows]] = 1.0

    def _contexts_of_arms(
        self, common: Floats, pairs: Floats, lists: list[list[str] | None], arms: list[str]
    ) -> Floats:
        contexts, start = common.copy(), 0
        for row, names in enumerate(lists):
            if names:
                try:
                    contexts[row] = pairs[start + place_among(names, arms[row])]
                except BadRecord as fault:
                    self.fail(row, fault)
                start += len(names)
        return contexts


def coded(names: pl.Series) -> tuple[list[str], Ints]:
    """The distinct names, and each row's place among them; -1 where it has none."""
    encoded = names.to_arrow().dictionary_encode()
    codes = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    return encoded.dictionary.to_pylist(), codes.to_numpy().astype(np.int64)
