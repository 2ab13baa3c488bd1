"""From what a Python caller passes to encoded contexts, by the same rules as the job's readers."""

from collections.abc import Container, Iterable, Mapping, MutableSequence, Sequence, Set
from typing import Any, TypeGuard

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.decisions import DECIDED_FIELDS, KEPT_PREFIX
from linucb.data.events import checked_matrix
from linucb.data.requests import Candidates, Offer, Requests
from linucb.data.values import (
    Features,
    as_arm,
    as_candidate_vectors,
    as_candidates,
    as_features,
    as_page,
    as_slot,
    as_slot_count,
    as_text,
    as_vector,
    candidate_features,
    is_missing,
    nested_value,
)
from linucb.errors import BadRecord, UsageError
from linucb.features.hashing import crossed_context, hash_item, hash_visitor
from linucb.features.layout import Layout
from linucb.features.settings import Settings

# The field that gives one vector per candidate, in place of a common one.
PER_CANDIDATE = {"context": "candidate_contexts", "shared_context": "candidate_shared_contexts"}
_UNCHANGING = frozenset([str, int, float, bool, type(None)])


def as_record(context: Any, **fields: Any) -> dict[str, Any]:
    """A record from named values or a plain context, and the `fields` that are given."""
    record = (
        dict(context) if isinstance(context, Mapping) else {} if context is None else {"context": context}
    )
    record |= {name: value for name, value in fields.items() if value is not None}
    return {name: _copied(value) for name, value in record.items()}


def _copied(value: Any) -> Any:
    """A decision keeps its request, and the caller may go on to change what it passed."""
    if type(value) is dict and _UNCHANGING.issuperset(map(type, value.values())):
        return value.copy()
    if isinstance(value, list | tuple):
        flat = _UNCHANGING.issuperset(map(type, value))
        return list(value) if flat else [_copied(item) for item in value]
    if type(value) in _UNCHANGING:
        return value
    if isinstance(value, Mapping):
        return {name: _copied(item) for name, item in value.items()}
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return np.asarray(value).copy()
    return list(value) if isinstance(value, MutableSequence | Set) else value


class Records(Sequence[Mapping[str, Any]]):
    """The requests of `choose_many` as records, each made only when it is asked for."""

    def __init__(self, contexts: Any, shared_contexts: Any, candidates: Any) -> None:
        self._contexts, self._shared_contexts = _copied(contexts), _copied(shared_contexts)
        self._candidates = _copied(candidates)

    def __len__(self) -> int:
        return len(self._contexts)

    def __getitem__(self, row: Any) -> Any:
        shared = None if self._shared_contexts is None else self._shared_contexts[row]
        return as_record(self._contexts[row], shared_context=shared, candidates=self._candidates)


def are_records(contexts: Any, shared_contexts: Any) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    named = isinstance(contexts, Sequence) and len(contexts) > 0 and isinstance(contexts[0], Mapping)
    if named and shared_contexts is not None:
        raise UsageError("with records, give shared_context inside each record")
    return named


def field_of(settings: Settings, record: Mapping[str, Any], field: str) -> Any:
    """By its standard name, or else by the one that the model remembers. None where it has no value."""
    value = record[field] if field in record else nested_value(record, settings.columns.get(field, field))
    return None if is_missing(value) else value


def encode_requests(
    settings: Settings, records: Sequence[Mapping[str, Any]], ids: Sequence[str], *, paged: bool
) -> Requests:
    return Requests.concat([encode_request(settings, record, "", paged=paged) for record in records], ids)


def slot_of(settings: Settings, record: Mapping[str, Any], arm: str) -> int:
    """Where on its page the arm was shown, by the record's `slots` or, if the model has positions, `slot`."""
    if is_page(record.get("slots")):
        return place_among([as_arm(shown["arm"]) for shown in as_page(record["slots"])], arm)
    flat = settings.layout.positions and "slot" not in settings.layout.columns
    return as_slot(record["slot"]) if flat and not is_missing(record.get("slot")) else 0


def encode_request(
    settings: Settings, record: Mapping[str, Any], event_id: str, *, paged: bool = False
) -> Requests:
    """Only where pages are asked for is the record's `slots` a number of them."""
    layout, listed = settings.layout, record.get("candidates")
    names, features = None if listed is None else as_candidates(listed), candidate_features(listed)
    asked = record.get("slots") if paged else None
    slots = None if is_missing(asked) else np.array([as_slot_count(asked)])
    offers, contexts = None, None
    check_items(settings, features)
    if layout.crossed:
        items = {arm: hash_item(layout, arm, item) for arm, item in features.items()}
        offers, common = [Offer(hash_visitor(settings, record), items)], np.empty(0)
    else:
        varying = {
            field: as_candidate_vectors(
                record[plural],
                plural,
                names,
                getattr(layout, field),
                layout.fills[layout.vector_places.get(field, slice(0))],
            )
            for field, plural in PER_CANDIDATE.items()
            if not is_missing(record.get(plural))
        }
        if names and (
            varying or any(column in item for item in features.values() for column in layout.columns)
        ):
            own = (
                {
                    **record,
                    **item_columns(layout.columns, features.get(arm), record),
                    **{f: v[i] for f, v in varying.items()},
                }
                for i, arm in enumerate(dict.fromkeys(names))
            )
            contexts = layout.finish(np.array([_raw_values(layout, one) for one in own]))
        common = layout.finish(_raw_values(layout, record)) if contexts is None else contexts[0]
    candidates = Candidates.of([list(dict.fromkeys(names))], contexts) if names else None
    return Requests([event_id], common[None], candidates, offers, features, slots)


def check_items(settings: Settings, features: Mapping[str, Features]) -> None:
    """A hybrid model encodes a new candidate's features when it scores, which is too late to reject them."""
    for arm in features.keys() - settings.items.vectors.keys() if settings.items else ():
        assert settings.items is not None
        settings.items.encode(features[arm])


def item_columns(columns: Iterable[str], features: Features | None, record: Container[str]) -> dict[str, Any]:
    """Those of an item's features that stand in for the record's columns, under the names that those have."""
    prefix = KEPT_PREFIX if "model_version" in record else ""
    found = {column: features[column] for column in columns if column in features} if features else {}
    return {prefix * (column in DECIDED_FIELDS) + column: value for column, value in found.items()}


def shown_features(record: Mapping[str, Any], arm: str) -> Features | None:
    """The arm's features, if it is among the record's candidates as an object."""
    listed = record.get("candidates")
    for item in listed if isinstance(listed, list | tuple) else ():
        if isinstance(item, Mapping) and as_text(item.get("arm"), "a candidate") == arm:
            return {name: value for name, value in item.items() if name != "arm"}
    return None


def crossed_event(settings: Settings, record: Mapping[str, Any], arm: str, known: Features | None) -> Floats:
    """Features that the record has logged win over those `known` from a catalogue."""
    features = shown_features(record, arm)
    if features is None and (features := as_features(record.get("arm_features"))) is None:
        if known is None and has_objects(record.get("candidates")):
            place_among(as_candidates(record["candidates"]), arm)
        features = known
    item = hash_item(settings.layout, arm, features)
    return crossed_context(settings.layout, hash_visitor(settings, record), item)


def encode_event(
    settings: Settings, record: Mapping[str, Any], arm: str, slot: int = 0, known: Features | None = None
) -> Floats:
    """The context of the arm that was shown."""
    layout = settings.layout
    if layout.crossed:
        for shown in record["slots"] if is_page(record.get("slots")) else ():
            if as_arm(shown.get("arm")) == arm and "arm_features" in shown:
                record = {**record, "arm_features": shown["arm_features"]}
        context = crossed_event(settings, record, arm, known)
    elif all(is_missing(record.get(plural)) for plural in PER_CANDIDATE.values()):
        own = item_columns(layout.columns, shown_features(record, arm), record) if layout.columns else {}
        context = layout.finish(_raw_values(layout, {**record, **own}))
    else:
        candidates = encode_request(settings, record, "").candidates
        assert candidates is not None and candidates.contexts is not None
        context = np.asarray(candidates.contexts[place_among(candidates.names, arm)])
    if slot:
        context[layout.position_place(slot)] = 1.0
    return context


def has_objects(candidates: Any) -> bool:
    return isinstance(candidates, list | tuple) and any(isinstance(item, Mapping) for item in candidates)


def is_page(slots: Any) -> bool:
    return isinstance(slots, list | tuple) and any(isinstance(s, Mapping) and "arm" in s for s in slots)


def place_among(candidates: Sequence[str], arm: str) -> int:
    if arm not in candidates:
        raise BadRecord("arm_not_a_candidate", f"the arm {arm!r:.60} is not among the record's candidates")
    return candidates.index(arm)


def _raw_values(layout: Layout, record: Mapping[str, Any]) -> Floats:
    if layout.context or "context" not in record or any(column in record for column in layout.columns):
        return layout.raw_values(record)
    # A model with named features, given a plain list: one raw value for each feature.
    length = layout.dimension - layout.positions
    given = as_vector(record["context"], "context", length, layout.fills[:length])
    return np.append(given, np.zeros(layout.positions))


def encode_rows(layout: Layout, contexts: Any, shared_contexts: Any = None) -> Floats:
    """(n, dimension) from a matrix of contexts."""
    if len(contexts) == 0:
        return np.empty((0, layout.dimension))
    places = slice(0, layout.dimension - layout.positions if layout.columns else layout.context)
    matrix = checked_matrix(layout.filled(contexts, places), "context")
    given = {"context": (matrix, places)}
    if layout.shared_context and shared_contexts is None and not layout.columns:
        raise UsageError("this model is hybrid, so it needs shared_contexts too")
    if shared_contexts is not None:
        places = layout.vector_places.get("shared_context", slice(0, 0))
        given["shared_context"] = (
            checked_matrix(layout.filled(shared_contexts, places), "shared_context"),
            places,
        )
    for field, (values, places) in given.items():
        if values.shape != (expected := (len(matrix), places.stop - places.start)):
            raise BadRecord("wrong_length", f"{field}s has the shape {values.shape}, not {expected}")
    if layout.dimension == layout.context and not layout.scaling:
        return matrix
    raw = np.zeros((len(matrix), layout.dimension))
    for values, places in given.values():
        raw[:, places] = values
    return layout.finish(raw)
