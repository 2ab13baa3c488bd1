"""What the server accepts. The shapes and limits are here; `linucb.data.values` judges the values."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import orjson
from msgspec import Meta, Struct

from linucb.data.events import MAX_METRICS, metric_key
from linucb.data.fields import CONTROL_FIELDS, ITEM_FIELDS, PER_CANDIDATE
from linucb.data.limits import MAX_COLUMNS, MAX_NAME, MAX_SLOTS
from linucb.data.times import CLOCK_SKEW, as_record_time, format_duration, format_time, now
from linucb.data.values import as_number, as_slot, as_text, as_weight, is_missing, nested_value, plain_name
from linucb.errors import BadRecord
from linucb.features.records import Record, record_encoder
from linucb.features.settings import Settings
from linucb.io.formats.jsonl import MAX_NESTING, check_nesting
from linucb.server.config import Config

MAX_BODY_BYTES = 2**20
MAX_RECORDS = 1000
MAX_CANDIDATES = 10_000
MAX_FIELDS = MAX_COLUMNS - 100  # a decision adds its own
_MAX_KNOWN_NAMES = 10_000


def _any(*types: str, **schema: Any) -> Meta:
    """For a value whose own rule gives a better reason than `wrong_type`."""
    return Meta(extra_json_schema={"type": list(types), **schema})


Number = Annotated[Any, _any("number", "boolean")]
# A number that is a name is written out in full.
Id = (
    Annotated[str, Meta(max_length=MAX_NAME)]
    | int
    | Annotated[float, Meta(ge=-1e250, le=1e250)]
    | bool
    | None
)
Time = Annotated[Any, _any("string", "number", "null", description="ISO 8601, or since 1970 in --time-unit")]
Slot = Annotated[Any, _any("number", "boolean", "string", "null", description="From 0.")]


class Item(Struct):
    """A candidate whose further fields are its features."""

    arm: Id = None


class Request(Struct):
    """A visitor who needs an arm. A model's named features are further fields."""

    event_id: Id = None
    timestamp: Time = None
    context: list[Number] | None = None
    shared_context: list[Number] | None = None
    candidates: Annotated[list[Id | Item], Meta(max_length=MAX_CANDIDATES)] | None = None
    candidate_contexts: list[list[Number]] | None = None
    candidate_shared_contexts: list[list[Number]] | None = None
    slots: Annotated[float | None, Meta(description="Under --slots, how many arms the page has.")] = None
    exclude: Annotated[Any, _any("array", "null", description="Arms that may not be shown.")] = None
    pin: Annotated[Any, _any("object", "null", description="From a slot, counted from 0, to its arm.")] = None
    where: Annotated[
        Any, _any("object", "null", description="From an item's field to its allowed values.")
    ] = None
    max_per: Annotated[Any, _any("object", "null", description="From an item's field to a count.")] = None


class Reward(Struct):
    """What came of the decision with this `event_id`. Without a timestamp, it is of now."""

    event_id: Id = None
    reward: Number = None
    metric: Annotated[
        Id, Meta(description="Such as click or purchase. With one, `reward` may be left out.")
    ] = None
    timestamp: Time = None
    reward_id: Id = None
    arm: Id = None
    slot: Slot = None


class Impression(Struct):
    """The decision with this `event_id` was seen: these slots of its page, or else all of it."""

    event_id: Id = None
    timestamp: Time = None
    slots: Annotated[list[Slot], Meta(max_length=MAX_SLOTS)] | None = None
    slot: Slot = None


def decode(body: bytes) -> Any:
    """One record, or a list of them."""
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise BadRecord("bad_json", f"the body is not JSON in UTF-8: {error}") from None
    if type(value) is list and len(value) > MAX_RECORDS:
        raise BadRecord("record_too_large", f"a list may hold {MAX_RECORDS:,} records, not {len(value):,}")
    if len(body) > 2 * MAX_NESTING:
        check_nesting(body.decode(), value)
    return value


def _check_shape(record: Any, shape: type[Struct]) -> None:
    if type(record) is not dict:
        raise BadRecord("bad_json", "a record must be a JSON object")
    try:
        msgspec.convert(record, shape)
    except msgspec.ValidationError as error:
        expected, _, place = str(error).partition(" - at `$.")
        reason = "record_too_large" if "length" in expected else "wrong_type"
        raise BadRecord(reason, f"{place.removesuffix('`')}: {expected}") from None


def _check_weight(value: Any, name: str) -> None:
    if as_weight(value, name) > 1:
        message = f"{name} is how much the event counts, 1 at most; rename it if it means something else"
        raise BadRecord("bad_fields", message)


class Checks:
    """Refuses what `Bandit` would answer but the job could not learn from the log."""

    def __init__(self, settings: Settings, config: Config) -> None:
        self.settings, self._unit, self._format = settings, config.time_unit, config.time_format
        self._ahead = min(CLOCK_SKEW, config.wait)  # a decision any later would miss its rewards
        self.retired = frozenset(settings.retired)
        self._slots = config.choosing.get("slots") or 0
        self.reader, encoder = record_encoder(settings), settings.encoder
        # The job would take these for the server's own account of what was shown.
        self._reserved = {*ITEM_FIELDS, *CONTROL_FIELDS, *["slot"] * bool(encoder.positions)}
        self._reserved -= {"slots", "group", *map(plain_name, encoder.columns)}
        if config.arm_column and plain_name(config.arm_column) != "arm":
            self._reserved.add(plain_name(config.arm_column))
        self._known_names: set[str] = set()
        self._metrics: set[str] = set(settings.rewards.get("reward_weights", ()))
        weights = {"weight", settings.columns.get("weight", "weight")}
        self._weights = set(map(plain_name, weights)) - set(map(plain_name, encoder.columns))
        self._nested_weights = [name for name in weights if "." in name and plain_name(name) in self._weights]
        # `train` would make a model with such a vector from the log.
        unused = [name for name in PER_CANDIDATE if self.reader.by_column and name not in encoder.vectors]
        self._unused = unused + [PER_CANDIDATE[name] for name in unused]

    def request(self, record: Any) -> Record:
        """Gives it with the standard spelling of each field."""
        if type(record) is dict:
            if len(record) > MAX_FIELDS:
                message = f"a request may have {MAX_FIELDS:,} fields, not {len(record):,}"
                raise BadRecord("record_too_large", message)
            record = self.reader.spelled(record)
        _check_shape(record, Request)
        if not self._known_names.issuperset(record):
            self._check_names(record)
        for name in self._nested_weights:
            _check_weight(nested_value(record, name), name)
        for name in self._unused:
            if record.get(name) is not None:
                names = self.settings.encoder.columns
                cure = f"; it takes its features by name, such as {names[0]}" if names else ""
                raise BadRecord("bad_fields", f"this model has no {name}{cure}")
        return record  # type: ignore[no-any-return]

    def _check_names(self, record: Mapping[str, Any]) -> None:
        for name in record.keys() - self._known_names:
            if plain_name(name) in self._reserved:
                raise BadRecord("bad_fields", f"{name!r:.60} is a field of a decision, and not of a request")
            if "\0" in name:
                raise BadRecord("bad_fields", f"the field {name!r:.60} has a NUL in its name")
            if len(name) > MAX_NAME:
                message = f"the name of the field {name!r:.60} has over {MAX_NAME} characters"
                raise BadRecord("record_too_large", message)
            if plain_name(name) in self._weights:
                _check_weight(record[name], name)
            elif len(self._known_names) < _MAX_KNOWN_NAMES:
                self._known_names.add(name)

    def time(self, value: Any) -> int:
        try:
            time = as_record_time(value, self._unit, self._format)
        except BadRecord as fault:
            raise BadRecord(fault.reason, f"timestamp: {fault}") from None
        if time > now() + self._ahead:
            ahead = format_duration(self._ahead)
            message = f"timestamp: it is more than {ahead} ahead of the server's clock; check its time zone"
            raise BadRecord("future_timestamp", message)
        return time

    def reward(self, record: Any) -> dict[str, Any]:
        """The reward as it is logged: only its own fields, each in one type."""
        _check_shape(record, Reward)
        logged, value = self._id_and_time(record, "reward"), record.get("reward")
        metric = metric_key(as_text(record.get("metric"), "metric") or "")
        logged["reward"] = 1.0 if metric and is_missing(value) else as_number(value, "reward")
        for name in ("reward_id", "arm"):
            if text := as_text(record.get(name), name):
                logged[name] = text
        if not is_missing(record.get("slot")):
            logged["slot"] = as_slot(record["slot"])
        elif self._slots > 1 and "arm" not in logged:
            raise BadRecord("missing_slot", "a reward for a page must name its slot or its arm")
        if metric:
            logged["metric"] = self._admitted(metric)
        return logged

    def _admitted(self, metric: str) -> str:
        if metric not in self._metrics and len(self._metrics) >= MAX_METRICS:
            message = f"metric: rewards may name {MAX_METRICS} metrics, and {metric!r:.60} would be one more"
            raise BadRecord("too_many_metrics", message)
        self._metrics.add(metric)
        return metric

    def impression(self, record: Any) -> dict[str, Any]:
        """The impression as it is logged, among the rewards."""
        _check_shape(record, Impression)
        logged = self._id_and_time(record, "impression") | {"impression": True}
        if record.get("slots") is not None:
            logged["slots"] = sorted(set(map(as_slot, record["slots"])))
        elif not is_missing(record.get("slot")):
            logged["slots"] = [as_slot(record["slot"])]
        return logged

    def _id_and_time(self, record: Mapping[str, Any], kind: str) -> dict[str, Any]:
        if (event_id := as_text(record.get("event_id"), "event_id")) is None:
            raise BadRecord("missing_id", f"the {kind} has no event_id")
        given = record.get("timestamp")
        return {
            "event_id": event_id,
            "timestamp": format_time(now() if is_missing(given) else self.time(given)),
        }
