"""A log as it would be without some of its features.

A feature that is always 0 gets the coefficient 0 and adds nothing to a width, just as if it were not there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.requests import Hashed
from linucb.evaluation.choice_log import ChoiceLog
from linucb.features.hashing import crossed_context, hash_item
from linucb.features.layout import Layout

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
    settings = log.settings
    if settings.layout.crossed:
        rows = range(0, len(log), 1 + len(log) // _ROWS_CHECKED)
        width = settings.layout.crossed
        # Otherwise the events name their item's features themselves, and those are not kept.
        if not all(np.allclose(_crossed(log, r)[:width], log.events.contexts[r, :width]) for r in rows):
            return []
        return [Feature(name, True, keys=frozenset(keys)) for name, keys in sorted(log.fields.items())]
    named = settings.layout.columns
    found = [
        Feature(name, name in named and name.lower() not in _STANDARD, frozenset(places))
        for name, places in _columns(settings.layout).items()
    ]
    items = _columns(settings.items.layout) if settings.items else {}
    return found + [Feature(f"item {name}", False, item_places=frozenset(at)) for name, at in items.items()]


def _columns(layout: Layout) -> dict[str, list[int]]:
    listed = (place for part in layout.vector_places.values() for place in range(part.start, part.stop))
    columns = {layout.names[place]: [place] for place in listed}
    for column, place in layout.number_places:
        columns.setdefault(column, []).append(place)
    for column, known in layout.category_places.items():
        columns.setdefault(column, []).extend(known.values())
    for column, buckets in layout.hashed.items():
        first = layout.names.index(f"{column}#0")
        columns.setdefault(column, []).extend(range(first, first + buckets))
    return columns


def without(log: ChoiceLog, features: Sequence[Feature]) -> ChoiceLog:
    if keys := {key for feature in features for key in feature.keys}:
        return _without_keys(log, keys)
    if places := [place for feature in features for place in feature.places]:
        listed = log.candidates
        if listed and listed.contexts is not None:
            listed = replace(listed, contexts=_zeroed(listed.contexts, places))
        events = replace(log.events, contexts=_zeroed(log.events.contexts, places))
        log = replace(log, events=events, candidates=listed)
    if (places := [p for feature in features for p in feature.item_places]) and (items := log.settings.items):
        vectors = _zeroed(np.array(list(items.vectors.values())), places).tolist()
        items = replace(items, vectors=dict(zip(items.vectors, vectors, strict=True)))
        log = replace(log, settings=replace(log.settings, items=items))
    return log


def _zeroed(matrix: Floats, places: list[int]) -> Floats:
    matrix = matrix.copy()
    matrix[:, places] = 0.0
    return matrix


def _without_keys(log: ChoiceLog, keys: set[int]) -> ChoiceLog:
    def rest(visitor: Hashed) -> Hashed:
        kept = [place for place, key in enumerate(visitor[0]) if key not in keys]
        return [visitor[0][place] for place in kept], [visitor[1][place] for place in kept]

    log = replace(log, offers=[offer._replace(visitor=rest(offer.visitor)) for offer in log.offers or ()])
    contexts, width = log.events.contexts.copy(), log.settings.layout.crossed
    for row in range(len(log)):
        contexts[row, :width] = _crossed(log, row)[:width]
    return replace(log, events=replace(log.events, contexts=contexts))


def _crossed(log: ChoiceLog, row: int) -> Floats:
    assert log.offers is not None
    (visitor, items), arm = log.offers[row], log.events.names[log.events.codes[row]]
    layout, known = log.settings.layout, log.catalogue.items if log.catalogue else {}
    return crossed_context(layout, visitor, items.get(arm) or hash_item(layout, arm, known.get(arm)))
