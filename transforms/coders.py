"""The Beam coder for what passes between the stages. Arrays travel as their bytes, and tables as Arrow's."""

import dataclasses
import io
from collections import Counter
from typing import Any

import apache_beam as beam
import numpy as np
import polars as pl

from linucb.data.decisions import Choices, Rating
from linucb.data.events import Events
from linucb.data.requests import Candidates, FreshIds, Requests
from linucb.data.tally import Rejected, Tally
from linucb.io.formats.json_columns import JsonRecords
from linucb.io.formats.table import Table
from linucb.io.kinds import Logged
from linucb.io.output import frame_bytes
from linucb.io.parsing.decisions import DecisionBlock
from linucb.io.parsing.parser import RequestBlock
from linucb.join.rules import Rewards
from linucb.model.ledger import Ledger
from linucb.model.snapshot import Snapshot


class Block:
    """The element type of a collection that mixes several of the types below."""


_PACKED: tuple[Any, ...] = (Events, Rewards, Snapshot, Ledger)  # these have the bytes that state has
_COMPOSED = (
    RequestBlock,
    DecisionBlock,
    Logged,
    Rejected,
    Tally,
    Requests,
    Candidates,
    Table,
    Choices,
    Rating,
)
_NAMED: dict[str, Any] = {kind.__name__: kind for kind in (*_PACKED, *_COMPOSED)}
_primitives = beam.coders.FastPrimitivesCoder()


def _plain(value: Any) -> tuple[Any, ...]:
    """A tag, and the value in types that Beam encodes itself."""
    kind = type(value)
    if kind in _PACKED:
        return kind.__name__, value.to_bytes()
    if kind in _COMPOSED:
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return kind.__name__, [_plain(getattr(value, name)) for name in names]
    if kind is np.ndarray:
        return "array", (value.dtype.str, value.shape, value.tobytes())
    if kind is pl.DataFrame:
        return "frame", frame_bytes(value)
    if kind is FreshIds:
        return "ids", (len(value), value.prefix)
    if kind is JsonRecords:
        return "json", value.values
    if kind is Counter:
        return "counter", dict(value)
    if kind in (list, tuple) and value and isinstance(value[0], list | tuple):
        return "list", [_plain(item) for item in value]
    return "", value


def _restored(tag: str, data: Any) -> Any:
    if kind := _NAMED.get(tag):
        return kind.from_bytes(data) if kind in _PACKED else kind(*(_restored(*part) for part in data))
    match tag:
        case "array":
            return np.frombuffer(data[2], data[0]).reshape(data[1])
        case "frame":
            return pl.read_ipc(io.BytesIO(data))
        case "ids":
            return FreshIds(*data)
        case "json":
            return JsonRecords(data)
        case "counter":
            return Counter(data)
        case "list":
            return [_restored(*item) for item in data]
    return data


class BlockCoder(beam.coders.Coder):
    def encode(self, value: Any) -> bytes:
        return bytes(_primitives.encode(_plain(value)))

    def decode(self, encoded: bytes) -> Any:
        return _restored(*_primitives.decode(encoded))

    def estimate_size(self, value: Any) -> int:
        """Beam samples sizes for its metrics, and would encode a large block only to measure it."""
        block = value.requests if isinstance(value, DecisionBlock) else value
        block = block.requests if isinstance(block, RequestBlock) else block
        return int(block.contexts.nbytes) if hasattr(block, "contexts") else len(self.encode(value))

    def to_type_hint(self) -> type:
        return Block


for _kind in (Block, *_PACKED, RequestBlock, DecisionBlock, Logged, Rejected, Tally):
    beam.coders.registry.register_coder(_kind, BlockCoder)
