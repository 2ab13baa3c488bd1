"""Records in typed columns, which is how they pass between stages and lie in a runner's state."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from linucb.data import packing
from linucb.data.arrays import Bools, Ints, texts

_NOTE = "note:"


@dataclass(frozen=True, eq=False)
class Block:
    """Each of the `COLUMNS` is an array with a row for each record, or None where no record has it.

    `notes` are further columns by name, which a stage attaches so as to find them again after a join.
    """

    COLUMNS: ClassVar[tuple[str, ...]]
    GAPS: ClassVar[Mapping[str, Any]] = {}  # for the columns that only some blocks have, the others' value

    notes: Mapping[str, NDArray[Any]] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(getattr(self, self.COLUMNS[0]))

    def column(self, name: str) -> Any:
        """With its value of `GAPS` throughout, if this block lacks it."""
        return np.full(len(self), self.GAPS[name]) if (values := getattr(self, name)) is None else values

    def take(self, rows: Ints | Bools) -> Self:
        places = np.flatnonzero(rows) if rows.dtype == bool else rows
        columns = {name: getattr(self, name) for name in self.COLUMNS}
        taken = {name: column.take(places, axis=0) for name, column in columns.items() if column is not None}
        return replace(self, **taken, notes={name: note[places] for name, note in self.notes.items()})

    @classmethod
    def concat(cls, blocks: Sequence[Self]) -> Self:
        """A column that a block lacks is lost, unless it may have `GAPS`."""
        columns: dict[str, Any] = dict.fromkeys(cls.COLUMNS)
        for name in cls.COLUMNS:
            present = [getattr(block, name) is not None for block in blocks]
            if all(present) or (any(present) and name in cls.GAPS):
                columns[name] = np.concatenate([block.column(name) for block in blocks])
        noted = [name for name in blocks[0].notes if all(name in block.notes for block in blocks)]
        notes = {name: np.concatenate([block.notes[name] for block in blocks]) for name in noted}
        return replace(blocks[0], **columns, notes=notes)

    def to_bytes(self, **header: Any) -> bytes:
        notes = {_NOTE + name: note for name, note in self.notes.items()}
        stored = [name for name in self.COLUMNS if name not in self.GAPS or getattr(self, name) is not None]
        return packing.pack(header, **{name: getattr(self, name) for name in stored}, **notes)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = packing.unpack(data)
        notes = {name.removeprefix(_NOTE): fields.pop(name) for name in [*fields] if name.startswith(_NOTE)}
        notes = {name: texts(note) if isinstance(note, list) else note for name, note in notes.items()}
        lists = {name: texts(fields[name]) for name in cls.COLUMNS if isinstance(fields.get(name), list)}
        return cls(**fields | lists, notes=notes)

    def to_text(self) -> str:
        return b64encode(zlib.compress(self.to_bytes(), 1)).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls.from_bytes(zlib.decompress(b64decode(text)))
