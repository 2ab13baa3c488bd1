"""The model file: one Avro container with a record per arm. docs/model-file.md gives the format."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import IO, Any, NamedTuple

import fastavro
import numpy as np
from xxhash import xxh3_64, xxh3_128_digest

from linucb.data.arrays import Floats, pack_triangle, unpack_triangle
from linucb.data.events import Events
from linucb.data.inputs import Input
from linucb.data.times import NO_TIME
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.model.ledger import Ledger
from linucb.model.memory import check_memory
from linucb.model.model import FORMAT, Model
from linucb.model.ranges import Ranges
from linucb.model.snapshot import Snapshot

_TRIANGLE = "upper triangle, row by row, as little-endian float64"
_SCHEMA = {
    "type": "record",
    "name": "Arm",
    "namespace": "linucb",
    "fields": [
        {"name": "arm", "type": "string"},
        {"name": "count", "type": "long"},
        {"name": "theta", "type": {"type": "array", "items": "double"}},
        {"name": "a_inv", "type": "bytes", "doc": _TRIANGLE},
        {"name": "ledger", "type": "bytes", "doc": _TRIANGLE},
        {"name": "weight", "type": "double"},
        {"name": "reward_sum", "type": "double"},
        {"name": "newest", "type": ["null", "long"], "doc": "microseconds since 1970"},
        {"name": "checksum", "type": "string"},
        {
            "name": "early",
            "type": "string",
            "default": "",
            "doc": "its events, while the encoding may change",
        },
    ],
}


def write(model: Model, file: IO[bytes]) -> None:
    settings = model.settings
    facts = {
        "arms": len(model.arms),
        "events": model.events,
        "newest": None if model.newest == NO_TIME else model.newest,
        "beta": model.shared.beta.tolist() if model.shared else None,
        "inputs": [asdict(item) for item in model.inputs],
    }
    facts |= {"rewards": settings.rewards} if settings.rewards else {}
    facts |= {"policy": settings.policy} if settings.policy else {}
    facts |= {"carried": _digest(model.carried)} if model.carried else {}
    facts |= {"ranges": model.ranges.to_json()} if model.ranges else {}
    facts |= {"alarm": model.alarm} if model.alarm else {}
    _write(file, settings, facts, (_to_record(model, arm) for arm in model.arms), model.carried)


def _write(
    file: IO[bytes], settings: Settings, facts: dict[str, Any], records: Iterable[Any], carried: str
) -> None:
    header = json.dumps({"settings": replace(settings, rewards={}, policy={}).to_json()} | facts)
    metadata = {
        "linucb.format": str(FORMAT),
        "linucb.model": header,
        "linucb.checksum": _digest(header),
    } | ({"linucb.carried": carried} if carried else {})
    # A fixed marker gives one model the same bytes each time, so a retried write can be recognised.
    fastavro.writer(file, _SCHEMA, records, metadata=metadata, sync_marker=xxh3_128_digest(header.encode()))


def _digest(text: str) -> str:
    return xxh3_64(text.encode()).hexdigest()


def to_bytes(model: Model) -> bytes:
    buffer = io.BytesIO()
    write(model, buffer)
    return buffer.getvalue()


class Header(NamedTuple):
    settings: Settings
    facts: dict[str, Any]  # the other keys of its JSON
    carried: str
    format: int


@contextmanager
def _opened(file: IO[bytes], name: str) -> Iterator[tuple[Header, Iterable[Any]]]:
    """The header, and the records that follow. Any failure in the block is put down to damage."""
    if file.read(4) != b"Obj\x01":
        raise LinUCBError(f"{name} is not a model file")
    file.seek(0)
    try:
        reader = fastavro.reader(file)
        if "linucb.format" not in reader.metadata:
            raise LinUCBError(f"{name} is an Avro file, but not a model")
        if (version := int(reader.metadata["linucb.format"])) > FORMAT:
            raise LinUCBError(
                f"{name} has model format {version}, and this release reads up to {FORMAT}; "
                "upgrade linucb-beam to open it"
            )
        text, carried = reader.metadata["linucb.model"], reader.metadata.get("linucb.carried", "")
        facts = json.loads(text)
        digests = reader.metadata["linucb.checksum"], facts.get("carried", _digest(""))
        if (_digest(text), _digest(carried)) != digests:
            raise ValueError
        optional = {key: facts.get(key, {}) for key in ("rewards", "policy")}
        settings = Settings.from_json(facts.pop("settings") | optional)
        yield Header(settings, facts, carried, version), reader
    except (LinUCBError, MemoryError):
        raise
    except Exception:  # fastavro raises whatever the damaged bytes happen to lead to
        raise LinUCBError(
            f"{name} is cut short or damaged; restore it from a copy, or train it again"
        ) from None


def read_header(file: IO[bytes], name: str) -> Header:
    with _opened(file, name) as (header, _):
        return header


def _whole(data: bytes, name: str) -> tuple[Header, list[Any]]:
    with _opened(io.BytesIO(data), name) as (header, reader):
        check_memory(header.facts["arms"], header.settings)
        records = list(reader)
        if not (
            header.facts["arms"] == len(records) == len({record["arm"] for record in records})
            and all(record["checksum"] == _checksum(record) for record in records)
        ):
            raise ValueError
        return header, records


def read(data: bytes, name: str) -> Model:
    """The model in `data`. `name` is for messages."""
    (settings, facts, carried, version), records = _whole(data, name)
    snapshots = [_from_record(record, settings) for record in records]
    inputs = [Input(**fields) for fields in facts["inputs"]]
    ranges = Ranges.from_json(facts.get("ranges", {}))
    return Model(settings, snapshots, inputs, carried, version, ranges=ranges, alarm=facts.get("alarm", ""))


def with_retired(data: bytes, name: str, arms: Iterable[str]) -> bytes:
    """The same file with these as its retired arms. Putting the earlier ones back gives the same bytes."""
    (settings, facts, carried, _), records = _whole(data, name)
    _write(buffer := io.BytesIO(), replace(settings, retired=tuple(sorted(arms))), facts, records, carried)
    return buffer.getvalue()


def _to_record(model: Model, arm: str) -> dict[str, Any]:
    theta, a_inv = model.coefficients(arm)
    ledger = model.arms[arm].ledger
    record = ledger.totals() | {
        "arm": arm,
        "theta": theta.tolist(),
        "a_inv": pack_triangle(a_inv).astype("<f8").tobytes(),
        "ledger": pack_triangle(ledger.triangle).astype("<f8").tobytes(),
        "newest": None if ledger.newest == NO_TIME else ledger.newest,
        "early": early.to_text() if (early := model.arms[arm].early) else "",
    }
    return record | {"checksum": _checksum(record)}


def _from_record(record: dict[str, Any], settings: Settings) -> Snapshot:
    newest = NO_TIME if record["newest"] is None else record["newest"]
    triangle = unpack_triangle(_floats(record["ledger"]))
    ledger = Ledger(triangle, record["count"], record["weight"], record["reward_sum"], newest)
    early = Events.from_text(record["early"]) if record.get("early") else None
    if settings.shared_count or settings.half_life:
        # The file shows θ with β and the common age applied; a snapshot holds it without them.
        return Snapshot.from_ledger(record["arm"], ledger, settings, early)
    a_inv = unpack_triangle(_floats(record["a_inv"]), symmetric=True)
    return Snapshot(
        record["arm"], a_inv, np.array(record["theta"]), ledger, prior=settings.prior, early=early
    )


def _floats(data: bytes) -> Floats:
    return np.frombuffer(data, "<f8")


def _checksum(record: dict[str, Any]) -> str:
    whole = np.array([record["count"], record["newest"] or 0], "<i8")
    real = np.array([record["weight"], record["reward_sum"], *record["theta"]], "<f8")
    parts = [record["arm"].encode(), whole.tobytes(), real.tobytes(), record["a_inv"], record["ledger"]]
    return xxh3_64(b"".join([*parts, record.get("early", "").encode()])).hexdigest()
