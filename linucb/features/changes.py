"""How one encoder's features stand in another's, so that what was learned under the first is kept."""

from dataclasses import replace

import numpy as np
import orjson

from linucb.data.arrays import Floats, Ints
from linucb.data.events import RECORD, Events
from linucb.features.encoder import Encoder
from linucb.features.records import record_encoder
from linucb.features.settings import Settings


def sources(old: Encoder, new: Encoder) -> Ints:
    """For each feature of the `new` encoder, its place in the `old`, or -1 if it is not there."""
    places = {key: place for place, key in enumerate(old.keys)}
    return np.array([places.get(key, -1) for key in new.keys], np.int64)


def moved(values: Floats, places: Ints) -> Floats:
    """The columns at these `sources`, with zeros for the features that are new."""
    return np.where(places >= 0, values[..., places], 0.0)


def reencoded(events: Events, old: Encoder, new: Encoder) -> Events:
    """Under the `new` encoder. Only events that keep their records can follow an automatic one's refit."""
    contexts = moved(events.contexts, sources(old, new))
    if RECORD in events.notes and new.fitted:
        reader = record_encoder(Settings(new))
        for row, record in enumerate(map(orjson.loads, events.notes[RECORD])):
            fresh = reader.event(record["visitor"], record["arm"], record["item"])
            contexts[row, : new.dimension - new.positions] = fresh[: new.dimension - new.positions]
    return replace(events if new.is_provisional else events.without_notes(RECORD), contexts=contexts)


def added(old: Encoder, new: Encoder) -> list[str]:
    """The names of the features that only the `new` encoder has."""
    return [new.names[place] for place in np.flatnonzero(sources(old, new) < 0)]


def carries_over(old: Encoder, new: Encoder) -> bool:
    """Whether the `new` encoder is a change of the `old`, and not that of some other model."""
    if old.is_provisional and new.fitted:
        return True
    gained, lost = added(old, new), added(new, old)
    if old.cross and new.cross:
        return not lost and {*old.cross.visitor} <= {*new.cross.visitor}
    keeps_some = len(gained) < new.dimension or not lost
    return (
        keeps_some and not {*gained} & {*lost} and new.intercept <= old.intercept and old.cross is new.cross
    )


def dropped_features(old: Settings, new: Settings) -> list[str]:
    """Of the records and of the item table."""
    refitted = old.encoder.is_provisional and new.encoder.fitted
    return ([] if refitted else added(new.encoder, old.encoder)) + added(new.item_encoder, old.item_encoder)
