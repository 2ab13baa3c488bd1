"""How one layout's features stand in another's, so that what was learned under the first is kept."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.features.layout import Layout
from linucb.features.settings import Settings


def _keys(layout: Layout) -> list[tuple[Hashable, ...]]:
    """What each place means. Names would not do, since a column may be called `intercept`."""
    keys: list[tuple[Hashable, ...]] = [
        *(("context", i) for i in range(layout.context)),
        *(("numeric", column) for column in layout.numeric),
        *(("category", column, value) for column, values in layout.categorical.items() for value in values),
        *(("bucket", column, size, i) for column, size in layout.hashed.items() for i in range(size)),
        *([("intercept",)] if layout.intercept else []),
        *(("shared_context", i) for i in range(layout.shared_context)),
        *(("shared", column) for column in layout.shared),
        *(("crossed", layout.crossed, i) for i in range(layout.crossed)),
        *(("slot", i) for i in range(layout.positions)),
    ]
    for place in layout.scalable_places if layout.scaling else ():
        keys[place] += tuple(layout.scaling.get(layout.names[place], ()))
    return keys


def sources(old: Layout, new: Layout) -> Ints:
    """For each feature of the `new` layout, its place in the `old`, or -1 if it is not there."""
    places = {key: place for place, key in enumerate(_keys(old))}
    return np.array([places.get(key, -1) for key in _keys(new)], np.int64)


def moved(values: Floats, places: Ints) -> Floats:
    """The columns at these `sources`, with zeros for the features that are new."""
    return np.where(places >= 0, values[..., places], 0.0)


def added_and_dropped(old: Layout, new: Layout) -> tuple[list[str], list[str]]:
    """The names of the features that only the `new` layout has, and of those that only the `old` has."""
    return (
        [new.names[place] for place in np.flatnonzero(sources(old, new) < 0)],
        [old.names[place] for place in np.flatnonzero(sources(new, old) < 0)],
    )


def with_categories_of(layout: Layout, other: Layout) -> Layout:
    """Also with the values that the `other` knows for the same columns."""
    merged = {c: sorted({*known, *other.categorical.get(c, ())}) for c, known in layout.categorical.items()}
    return replace(layout, categorical=merged)


def carries_over(old: Layout, new: Layout) -> bool:
    """Whether the `new` layout is a change of the `old`, and not that of some other model."""
    added, dropped = added_and_dropped(old, new)
    return (
        not {*added} & {*dropped}
        and (len(added) < new.dimension or not dropped)
        and (old.crossed, old.intercept or new.intercept) == (new.crossed, old.intercept)
        and {*old.visitor} <= {*new.visitor}
    )


def dropped_features(old: Settings, new: Settings) -> list[str]:
    """Of the records and of the item table."""
    tables = (settings.items.layout if settings.items else Layout() for settings in (old, new))
    return added_and_dropped(old.layout, new.layout)[1] + added_and_dropped(*tables)[1]
