"""A log as it would be without some of its features.

A feature that is always 0 gets the coefficient 0 and adds nothing to a width, just as if it were not there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.requests import ENTRY
from linucb.evaluation.choice_log import ChoiceLog
from linucb.features.encoder import Encoder
from linucb.features.terms.cross import Cross

# Unless they are features, columns of these names are read as the fields of the same name.
_STANDARD = ("weight", "propensity", "slot")
_ROWS_CHECKED = 200


class Feature(NamedTuple):
    """One of the user's columns, or one number of a list."""

    name: str
    optional: bool  # whether the options of `train` can leave it out
    places: frozenset[int] = frozenset()  # in the encoded context
    item_places: frozenset[int] = frozenset()  # in an item's encoded features
    keys: frozenset[int] = frozenset()  # among a shared-only model's hashes of the visitor


def features_of(log: ChoiceLog) -> list[Feature]:
    encoder = log.settings.encoder
    if cross := encoder.cross:
        rows, logged = range(0, len(log), 1 + len(log) // _ROWS_CHECKED), log.events.contexts[:, : cross.size]
        # Otherwise the events name their item's features themselves, and those are not kept.
        if not all(np.allclose(_crossed(log, cross, row), logged[row]) for row in rows):
            return []
        return [Feature(name, True, keys=frozenset(keys)) for name, keys in sorted(log.fields.items())]
    found = [
        Feature(name, name in encoder.columns and name.lower() not in _STANDARD, places)
        for name, places in _columns(encoder).items()
    ]
    items = _columns(log.settings.item_encoder)
    return found + [Feature(f"item {name}", False, item_places=places) for name, places in items.items()]


def _columns(encoder: Encoder) -> dict[str, frozenset[int]]:
    columns: dict[str, frozenset[int]] = {}
    for name, term, places in encoder.features:
        if term.named or term.numeric:
            columns[name] = columns.get(name, frozenset()).union(range(places.start, places.stop))
    return columns


def without(log: ChoiceLog, features: Sequence[Feature]) -> ChoiceLog:
    if keys := [key for feature in features for key in feature.keys]:
        return _without_keys(log, keys)
    if places := [place for feature in features for place in feature.places]:
        log = log.with_contexts(lambda contexts: _zeroed(contexts, places))
    if (of_items := [p for feature in features for p in feature.item_places]) and (
        items := log.settings.items
    ):
        vectors = _zeroed(np.array(list(items.vectors.values())), of_items).tolist()
        items = replace(items, vectors=dict(zip(items.vectors, vectors, strict=True)))
        log = replace(log, settings=replace(log.settings, items=items))
    return log


def _zeroed(matrix: Floats, places: list[int]) -> Floats:
    matrix = matrix.copy()
    matrix[:, places] = 0.0
    return matrix


def _without_keys(log: ChoiceLog, keys: list[int]) -> ChoiceLog:
    (cross,), visitors = log.settings.encoder.of_kind(Cross), log.asked.visitors or ()
    entries = {visitor: np.frombuffer(visitor, ENTRY) for visitor in set(visitors)}
    rest = {visitor: own[~np.isin(own["key"], keys)].tobytes() for visitor, own in entries.items()}
    log = replace(log, asked=replace(log.asked, visitors=[rest[visitor] for visitor in visitors]))
    contexts = log.events.contexts.copy()
    for row in range(len(log)):
        contexts[row, : cross.size] = _crossed(log, cross, row)
    return replace(log, events=replace(log.events, contexts=contexts))


def _crossed(log: ChoiceLog, cross: Cross, row: int) -> Floats:
    (visitor, names, items, _), arm = log.asked[row], log.events.names[log.events.codes[row]]
    brought = items[names.index(arm)] if names and items and arm in names else None
    item = brought or cross.hash_item(arm, log.catalogue.items.get(arm) if log.catalogue else None)
    cross.add(visitor.tobytes(), item, context := np.zeros(cross.size))
    return context
