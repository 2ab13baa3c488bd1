"""The model that a broker stream starts from.

Workers read an arm from it when they first meet that arm, which may be months later, and by then the job
has rewritten --model many times. So it is copied into the folder `MODEL.start`, under its digest.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from linucb.data.times import NO_TIME, format_time, now
from linucb.errors import UsageError
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.model.model import Model
from linucb.model.revisions import Revisions


class Start(NamedTuple):
    model: str  # the path of the copy
    join_shards: int
    scorer_shards: int
    history_end: int | None = None  # records up to this time are skipped
    revisions: Sequence[dict[str, Any]] = ()  # each later `layout` and `ridge` that it was restored with


def history_end(resumed: Model | None) -> int:
    if resumed is None or resumed.newest == NO_TIME:
        raise UsageError("--skip-history needs --resume, with a model of events that had timestamps")
    if resumed.newest > now():
        raise UsageError(
            f"--skip-history would skip new records too: the model has an event from the future, "
            f"{format_time(resumed.newest)}. Check this machine's clock, or train again with --until"
        )
    return resumed.newest


def revised(begun: Start, first: Settings, wanted: Settings) -> tuple[Start, Revisions]:
    """For a restore with the `wanted` settings, which become a new revision unless they have been one."""
    stored, own = [_revision(first), *begun.revisions], _revision(wanted)
    every = [Settings.from_json(fields) for fields in stored]
    if Settings.from_json(own) not in every:
        stored, every = [*stored, own], [*every, Settings.from_json(own)]
    return begun._replace(revisions=tuple(stored[1:])), Revisions(every, every.index(Settings.from_json(own)))


def _revision(settings: Settings) -> dict[str, Any]:
    return Settings(settings.layout, settings.ridge).to_json()


def _inside(model_path: str, name: str) -> str:
    return storage.join(f"{model_path}.start", name)


def keep(model_path: str, data: bytes) -> str:
    """The path of a copy of `data` that never changes."""
    copy = _inside(model_path, f"{xxh3_128_hexdigest(data)[:16]}.avro")
    if not storage.exists(copy):
        storage.replace(copy, data)
    return copy


def is_kept(model_path: str, path: str) -> bool:
    return path == _inside(model_path, storage.base_name(path))


def remember(model_path: str, start: Start) -> None:
    fields = start._replace(model=storage.base_name(start.model))._asdict()
    # Without what is not in use, so that the first release can read it after a roll back.
    fields = {name: value for name, value in fields.items() if value not in (None, ())}
    storage.replace(_inside(model_path, "job.json"), json.dumps(fields).encode())


def is_remembered(model_path: str) -> bool:
    return storage.exists(_inside(model_path, "job.json"))


def recall(model_path: str) -> Start:
    """How the newest job on this model was started."""
    path = _inside(model_path, "job.json")
    if not is_remembered(model_path):
        raise UsageError(
            f"a restored job needs the folder {model_path}.start, which its first run made; "
            "give the same --model, or move that folder along with it"
        )
    try:
        start = Start(**json.loads(storage.read_bytes(path)))
    except (ValueError, TypeError):
        raise UsageError(f"{path} is damaged; restore it from a copy") from None
    return start._replace(model=_inside(model_path, start.model), revisions=tuple(start.revisions))
