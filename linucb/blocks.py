"""The contexts that `Bandit` is given for a block, in any of their forms."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.events import unusable_rows
from linucb.data.values import candidate_features, is_missing, nested_value
from linucb.errors import UsageError
from linucb.features.encoding import Records, are_records, encode_rows, field_of
from linucb.features.quick import contexts_of
from linucb.features.settings import Settings
from linucb.tables import TableRows, as_items, as_rows

_OF_ITS_OWN = frozenset(["candidates", "slot", "slots"])


class Given:
    def __init__(
        self, settings: Settings, contexts: Any, shared_contexts: Any, candidates: Any = None
    ) -> None:
        self._settings, self.candidates = settings, as_items(candidates)
        self._contexts, self._shared = as_rows(settings.layout, contexts), as_rows(None, shared_contexts)
        self._table = self._contexts if isinstance(self._contexts, TableRows) else None
        if self._table is not None and self._shared is not None:
            raise UsageError("with a table of named columns, give shared_context as one of them")
        self._named = self._table is not None or are_records(self._contexts, self._shared)

    def __len__(self) -> int:
        return len(self._contexts)

    @cached_property
    def records(self) -> Sequence[Mapping[str, Any]]:
        """Copies, which the caller cannot change."""
        return Records(self._contexts, self._shared, self.candidates)

    def matrix(self) -> Floats | None:
        """The encoded contexts, unless a row has more to say: its own candidates, say, or its slot."""
        layout = self._settings.layout
        if not len(self):
            return np.empty((0, layout.dimension))
        if layout.crossed or candidate_features(self.candidates):
            return None
        if not self._named:
            return encode_rows(layout, self._contexts, self._shared)
        if self._table is not None and (matrix := self._table.encoded(layout)) is not None:
            return matrix
        matrix = np.empty((len(self), layout.dimension))
        for row, record in enumerate(self._contexts):
            plain = isinstance(record, Mapping) and _OF_ITS_OWN.isdisjoint(record)
            if not plain or (context := contexts_of(layout, record)) is None:
                return None
            matrix[row] = context
        return None if unusable_rows(matrix).any() else matrix

    def field(self, name: str, *, standard: bool = True) -> list[Any] | None:
        """Each row's value, or None if no row has one. The model may have a name for a `standard` field."""
        if not self._named:
            return None
        if self._table is not None:
            column = (
                name
                if name in self._table.columns or not standard
                else self._settings.columns.get(name, name)
            )
            if column in self._table.columns:
                return [None if is_missing(value) else value for value in self._table.values(column)]
            if "." not in column:
                return None
        records = (record if isinstance(record, Mapping) else {} for record in self._contexts)
        found = [field_of(self._settings, r, name) if standard else nested_value(r, name) for r in records]
        return None if all(value is None for value in found) else found
