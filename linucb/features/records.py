"""Encoding records one at a time, as `Bandit`, the server and the readers of nested records do."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from linucb.data.arrays import Floats
from linucb.data.fields import (
    ITEM_FIELDS,
    KEPT_PREFIX,
    PER_CANDIDATE,
    RULE_FIELDS,
    STEERING_FIELDS,
    are_decisions,
    is_page,
    listed_features,
    place_among,
    request_fields,
    respellings,
    slot_on_page,
)
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.requests import ENTRY, Request
from linucb.data.rules import Rules
from linucb.data.values import (
    Features,
    as_candidate_vectors,
    as_candidates,
    as_feature,
    as_features,
    as_list,
    as_slot,
    as_text,
    as_vector,
    copied,
    is_missing,
    nested_value,
    plain_name,
    plain_numbers,
)
from linucb.errors import BadRecord
from linucb.features.cells import Cells, flatten
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.features.terms.cross import Cross

Record = Mapping[str, Any]
_STANDARD = (
    "arm",
    "reward",
    "event_id",
    "timestamp",
    "weight",
    "propensity",
    "candidates",
    "slot",
    *ITEM_FIELDS,
    *STEERING_FIELDS,
)
_PLURALS = tuple(PER_CANDIDATE.values())
_VECTORS = (*PER_CANDIDATE, *_PLURALS)
_new_request = partial(tuple.__new__, Request)  # its own constructor is written in Python


class _RecordSource:
    """With `vectors` for each candidate, it stands for a table with a row for each."""

    def __init__(
        self, record: Record, gap: float | None, vectors: Mapping[str, Floats] | None = None
    ) -> None:
        self._record, self._gap, self._vectors = record, gap, vectors

    def number(self, field: str) -> Any:
        value: Any = self._record.get(field)
        if type(value) in (float, int) and -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
            return value
        return as_feature(nested_value(self._record, field), field, self._gap)

    def vector(self, field: str, size: int) -> Floats:
        if self._vectors and field in self._vectors:
            return self._vectors[field].T
        vector = as_vector(self._record.get(field), field, size, self._gap)
        return vector[:, None] if self._vectors else vector

    def cells(self) -> Cells:
        return flatten(self._record)

    def mark(self, field: str, place_of: Callable[[str], int], out: Floats) -> None:
        if (text := as_text(nested_value(self._record, field), field)) and (place := place_of(text)) >= 0:
            out[place] = 1.0


class _Memo(dict[Any, Any]):
    """A cache that empties itself once it has been given so many bytes, whatever callers send."""

    _ROOM = 2**24
    _used = 0

    def keep(self, key: Any, value: Any, size: int) -> None:
        self._used += size + 500
        if self._used > self._ROOM:
            self.clear()
            self._used = 0
        self[key] = value


class _Candidate(NamedTuple):
    arm: str
    item: bytes | None  # its encoded features, if it is an object
    given: Any  # a copy, which the caller cannot change


def _storable(cells: Cells) -> Cells:
    """JSON's whole numbers end at 64 bits."""
    return {
        name: str(cell) if type(cell) is int and abs(cell) >= 2**63 else cell for name, cell in cells.items()
    }


def encode_record(encoder: Encoder, features: Features) -> Floats:
    return encoder.encode(_RecordSource(respelled(features, encoder.columns), encoder.gap))


def respelled(record: Record, wanted: Sequence[str]) -> Record:
    new = respellings(record, wanted)
    return {new.get(name, name): value for name, value in record.items()} if new else record


def wanted_fields(settings: Settings) -> list[str]:
    return [*_STANDARD, *_VECTORS, *settings.columns.values(), *settings.encoder.columns]


def record_encoder(settings: Settings, *wanted: str) -> "RecordEncoder":
    """Fields may have any case or spacing: the model's, the standard ones, and those that are `wanted`."""
    if settings.shared_only:
        return CrossEncoder(settings, wanted)
    return (AutomaticEncoder if settings.encoder.fitted else RecordEncoder)(settings, wanted)


class RecordEncoder:
    """Its methods take a record that has been `spelled`. It may be a request, an event or a decision."""

    by_column = True  # whether a table without objects can be encoded a column at a time

    def __init__(self, settings: Settings, wanted: Sequence[str]) -> None:
        self.settings, self.encoder = settings, settings.encoder
        self.width = self.encoder.dimension  # of a request's context
        self.wanted = [*wanted_fields(settings), *wanted]
        roles = {*map(plain_name, settings.columns.values())}
        named = [*self.encoder.columns, *(self.encoder.cross.visitor if self.encoder.cross else ())]
        kept = {plain_name(name).partition(".")[0] for name in named}.intersection(STEERING_FIELDS)
        kept |= {name for name, column in settings.columns.items() if not column}  # no column has that role
        self.others = frozenset([*_STANDARD, f"{KEPT_PREFIX}slots"]) - kept | roles  # than the visitor's
        self.rule_fields = frozenset(RULE_FIELDS) - kept - roles
        self._plans, self._candidates = _Memo(), _Memo()
        self._last_names: tuple[list[str] | None, list[str]] = None, []  # as listed, and each once

    def _plan(self, record: Record) -> tuple[dict[Any, str], bool]:
        """The fields to respell, and whether it is a decision."""
        if (plan := self._plans.get(names := tuple(record))) is None:
            plan = respellings(record, self.wanted), are_decisions(names)
            self._plans.keep(names, plan, sum(60 + len(str(name)) for name in names))
        return plan

    def spelled(self, record: Record) -> Record:
        new = self._plan(record)[0]
        return {new.get(name, name): value for name, value in record.items()} if new else record

    def field(self, record: Record, name: str) -> Any:
        """A standard field, by its own name or else by the one that the model remembers."""
        if (value := record.get(name)) is None and name in self.settings.columns:
            value = self.own_field(record, self.settings.columns[name])
        return None if value is None or is_missing(value) else value

    def own_field(self, record: Record, name: str) -> Any:
        return nested_value(self.own_fields(record), name)

    def own_fields(self, record: Record) -> Record:
        """Of a decision, its request's."""
        if "model_version" not in record or not self._plan(record)[1]:
            return record
        names = [name for name, value in record.items() if value is not None or name != "control_share"]
        fields = {
            own: record[name] for own, name in request_fields(names, is_page(record.get("slots"))).items()
        }
        # A feature may itself be called `request_score`.
        kept = {
            name: record[name]
            for name in self.encoder.columns
            if name.startswith("request_") and name in record
        }
        return kept | dict(self.spelled(fields))

    def request(self, record: Record) -> Request:
        record = self.own_fields(record)
        if (listed := record.get("candidates")) is None:
            return _new_request((self._contexts(record, None, ()), None, None, self._rules(record, ())))
        names, items, given = self.candidates(listed)
        # A candidate's own vector goes by its place in the list, which shows if one is there twice.
        as_listed = names if len(names) == len(listed) else as_candidates(listed)
        return _new_request(
            (self._contexts(record, as_listed, given), names, items, self._rules(record, given))
        )

    def _rules(self, record: Record, given: Sequence[Any]) -> Rules | None:
        if self.rule_fields.isdisjoint(record):
            return None
        return Rules.of({name: record.get(name) for name in self.rule_fields}, given)

    def candidates(self, listed: Any) -> tuple[list[str], list[bytes | None] | None, Sequence[Any]]:
        """The distinct names and, if any is an object, their encoded features and each as it was given.

        A list of objects is filled with copies of them, for its decision to keep.
        """
        if type(listed) is list:
            last, names = self._last_names
            if listed == last:
                return names, None, ()
            if set(map(type, listed)) == {str}:
                names = list(dict.fromkeys(as_candidates(listed)))
                self._last_names = listed.copy(), names
                return names, None, ()
        arms, items, given = zip(*self._read_candidates(as_list(listed, "candidates")), strict=True)
        if type(listed) is list:
            listed[:] = given
        if len(set(arms)) < len(arms):
            objects: dict[str, tuple[Any, Any]] = {}
            for arm, item, one in zip(arms, items, given, strict=True):
                if item is not None and objects.setdefault(arm, (item, one))[1] != one:
                    raise BadRecord(
                        "repeated_candidate", f"{arm!r:.60} is listed twice, with different features"
                    )
            arms = tuple(dict.fromkeys(arms))
            items, given = zip(*(objects.get(arm, (None, arm)) for arm in arms), strict=True)
        return (list(arms), None, ()) if items.count(None) == len(items) else (list(arms), list(items), given)

    def _read_candidates(self, listed: Sequence[Any]) -> list[_Candidate]:
        """Most requests list the same items, so those are known again by their JSON."""
        keys = [b""] * len(listed)
        with suppress(TypeError):
            keys = list(map(orjson.dumps, listed))
        found: list[Any] = list(map(self._candidates.get, keys))
        if not found or None in found:
            for place, arm in enumerate(as_candidates(listed)):
                if found[place] is None:
                    given, item = copied(listed[place]), None
                    if isinstance(given, Mapping):
                        item = self.item(arm, {name: value for name, value in given.items() if name != "arm"})
                    found[place] = _Candidate(arm, item, given)
                    if keys[place] and b"null" not in keys[place]:  # which is also how infinity is written
                        self._candidates.keep(keys[place], found[place], 8 * len(keys[place]))
        return found

    def item(self, arm: str, features: Features) -> bytes:
        """What the scorer needs of a candidate's own features: nothing, unless the item table lacks it."""
        items = self.settings.items
        return encode_record(items.encoder, features).tobytes() if items and arm not in items.vectors else b""

    def _contexts(self, record: Record, names: Sequence[str] | None, given: Sequence[Any]) -> Any:
        """`names` are the candidates as listed, and `given` is what `candidates` gives for them."""
        encoder, vectors = self.encoder, {}
        if encoder.is_plain and record.keys().isdisjoint(_PLURALS):
            return as_vector(record.get("context"), "context", self.width)
        for field, plural in PER_CANDIDATE.items():
            if plural in record and not is_missing(value := record[plural]):
                vectors[field] = as_candidate_vectors(
                    value, plural, names, encoder.length_of(field), encoder.gap
                )
        if given and encoder.columns and any(own := [self.item_columns(one) for one in given]):
            rows = ({**record, **own[i], **{f: v[i] for f, v in vectors.items()}} for i in range(len(own)))
            return np.concatenate([self._context(row) for row in rows])
        if vectors:
            return encoder.encode(_RecordSource(record, encoder.gap, vectors), len(names or ())).ravel()
        return self._context(record)

    def vectors(self, *vectors: Any) -> Floats | None:
        """The context, where the model reads no more than these vectors and they are plainly sound."""
        terms = self.encoder.terms
        if len(terms) != len(vectors) or len(self.encoder.vectors) != len(vectors):
            return None
        parts = [plain_numbers(vector, (term.size,)) for vector, term in zip(vectors, terms, strict=True)]
        return None if any(part is None for part in parts) else self.encoder.finish(np.concatenate(parts))  # type: ignore[arg-type]

    def item_columns(self, features: Any) -> dict[str, Any]:
        """Those of a candidate's features that stand in for its request's columns."""
        found = respelled(features, self.encoder.columns) if isinstance(features, Mapping) else {}
        return {
            column: found[column] for column in self.encoder.columns if column in found and column != "arm"
        }

    def _context(self, record: Record) -> Floats:
        encoder = self.encoder
        if (
            "context" not in record
            or "context" in encoder.vectors
            or not record.keys().isdisjoint(encoder.columns)
        ):
            return encoder.encode(_RecordSource(record, encoder.gap))
        # A model with named features, given a plain list: one raw value for each feature.
        given = as_vector(record["context"], "context", encoder.dimension - encoder.positions, encoder.gap)
        return encoder.from_raw(np.append(given, np.zeros(encoder.positions)))

    def visitor_fields(self, record: Record) -> dict[str, Any]:
        return {
            n: value for n, value in self.own_fields(record).items() if plain_name(str(n)) not in self.others
        }

    def shown_features(self, record: Record, arm: str, known: Features | None = None) -> Features | None:
        """Those that the record has logged for the arm win over those `known` from a catalogue."""
        listed, holder = record.get("candidates"), record
        if is_page(page := record.get("slots")) and "arm_features" in (shown := slot_on_page(page, arm)[1]):
            holder = shown
        features = listed_features(listed, arm)
        if features is None and (features := as_features(holder.get("arm_features"))) is None:
            if (
                known is None
                and isinstance(listed, list | tuple)
                and any(isinstance(c, Mapping) for c in listed)
            ):
                place_among(as_candidates(listed), arm)
            return known
        return features

    def early_record(self, record: Record, arm: str, known: Features | None = None) -> str:
        """What an event keeps under a provisional encoder. Ids, addresses and the like lose their values."""
        if not (term := self.encoder.fitted) or term.final:
            return ""
        cells = flatten(self.visitor_fields(record)).items()
        visitor = {name: None if term.picking.why_not(name) else cell for name, cell in cells}
        item = flatten(self.shown_features(record, arm, known) or {})
        return orjson.dumps({"visitor": _storable(visitor), "arm": arm, "item": _storable(item)}).decode()

    def slot(self, record: Record, arm: str) -> int:
        """Where on its page the arm was shown, by the record's `slots` or, with positions, its `slot`."""
        if (page := record.get("slots")) is not None and is_page(page):
            return slot_on_page(page, arm)[0]
        flat = self.encoder.positions and "slot" not in self.encoder.columns
        return as_slot(record["slot"]) if flat and not is_missing(record.get("slot")) else 0

    def event(self, record: Record, arm: str, known: Features | None = None) -> Floats:
        """The context of the arm that was shown, as for the top slot. A catalogue may have `known` it."""
        record = self.own_fields(record)
        if all(map(is_missing, map(record.get, PER_CANDIDATE.values()))):
            if self.encoder.columns and (features := listed_features(record.get("candidates"), arm)):
                record = {**record, **self.item_columns(features)}
            return self._context(record)
        unruled = {name: value for name, value in record.items() if name not in self.rule_fields}
        contexts, names, *_ = self.request(unruled | {"candidates": copied(record.get("candidates"))})
        return np.asarray(contexts.reshape(-1, self.width)[place_among(names or (), arm)])


class AutomaticEncoder(RecordEncoder):
    """For an automatic model with arms of its own. It reads every field of the visitor."""

    def _context(self, record: Record) -> Floats:
        return self.encoder.encode(_RecordSource(self.visitor_fields(record), None))


class CrossEncoder(RecordEncoder):
    """For a shared-only model. A request's context is its hashed visitor, to be crossed with each item."""

    by_column = False

    def __init__(self, settings: Settings, wanted: Sequence[str]) -> None:
        super().__init__(settings, wanted)
        (self.cross,), self.width = self.encoder.of_kind(Cross), 0

    def visitor_fields(self, record: Record) -> dict[str, Any]:
        return self.cross.visitor_fields(self.own_fields(record), self.others)

    def item(self, arm: str, features: Features) -> bytes:
        return self.cross.hash_item(arm, features)

    def _contexts(self, record: Record, names: Sequence[str] | None, given: Sequence[Any]) -> Any:
        return np.frombuffer(self.cross.hash_visitor(self.visitor_fields(record)), ENTRY)

    def event(self, record: Record, arm: str, known: Features | None = None) -> Floats:
        context = np.zeros(self.encoder.dimension)
        visitor = self.cross.hash_visitor(self.visitor_fields(record))
        self.cross.add(visitor, self.cross.hash_item(arm, self.shown_features(record, arm, known)), context)
        return context
