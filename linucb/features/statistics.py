"""What a first pass over the events finds: the categories, and each column's mean and spread."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.data.values import are_booleans, category_key
from linucb.errors import LinUCBError
from linucb.features.layout import Layout
from linucb.features.settings import Settings


@dataclass(frozen=True, eq=False)
class Statistics:
    count: int
    present: Ints  # by column, the rows that have a value
    means: Floats
    squares: Floats  # summed squared distances from the means
    lows: Floats
    highs: Floats
    categories: Mapping[str, frozenset[str]]

    @classmethod
    def of(cls, raw: Floats, categories: Mapping[str, frozenset[str]]) -> Self:
        """A NaN is a gap, which counts as its column's mean."""
        present = len(raw) - np.isnan(raw).sum(axis=0)
        means = np.nansum(raw, axis=0) / np.maximum(present, 1)
        squares = np.nansum((raw - means) ** 2, axis=0)
        return cls(len(raw), present, means, squares, np.fmin.reduce(raw), np.fmax.reduce(raw), categories)

    def merge(self, other: Self) -> Self:
        present, gap = self.present + other.present, other.means - self.means
        share = other.present / np.maximum(present, 1)
        categories = {column: values | other.categories[column] for column, values in self.categories.items()}
        # Refused here, before an id column's values fill the memory.
        Layout(categorical={column: list(values) for column, values in categories.items()})
        return type(self)(
            self.count + other.count,
            present,
            self.means + gap * share,
            self.squares + other.squares + gap**2 * self.present * share,
            np.fmin(self.lows, other.lows),
            np.fmax(self.highs, other.highs),
            categories,
        )

    @classmethod
    def merged(cls, parts: Iterable[Self | None]) -> Self | None:
        total = None
        for part in parts:
            total = total.merge(part) if total and part else total or part
        return total

    def scaling(self, layout: Layout) -> dict[str, list[float]]:
        """For the numbers of the layout that was measured. A constant column gets the scale 1."""
        constant = (self.lows == self.highs) | (self.squares == 0)
        centres = np.where(self.lows == self.highs, self.lows, self.means)
        scales = np.where(constant, 1.0, np.sqrt(self.squares / self.count))
        return {
            layout.names[place]: [float(centres[place]), float(scales[place])]
            for place in layout.scalable_places
        }


def measuring(layout: Layout) -> Layout:
    """The layout for a first pass: unscaled, and with NaN for the gaps whose mean is to be found."""
    unknown = dict.fromkeys((layout.names[place] for place in layout.scalable_places), np.nan)
    return replace(layout, scaling={}, means=unknown | layout.means if layout.missing == "mean" else {})


def _vocabulary(known: list[str], found: frozenset[str]) -> list[str]:
    """With one spelling of each new category."""
    boolean = are_booleans(found.union(known))
    taken = {category_key(value, boolean) for value in known}
    new = {category_key(value, boolean): value for value in sorted(found)}
    return sorted([*known, *(key if key in found else new[key] for key in new.keys() - taken)])


def completed(settings: Settings, found: Statistics | None, standardize: bool) -> Settings:
    """With the categories and means that were `found` added and, if asked, the scaling fixed."""
    if found is None:
        return settings
    layout = settings.layout
    categorical = {
        name: _vocabulary(known, found.categories[name]) for name, known in layout.categorical.items()
    }
    scaling = found.scaling(layout)
    means = {name: centre for name, (centre, _) in scaling.items() if layout.missing == "mean"}
    layout = replace(
        layout,
        categorical=categorical,
        scaling=scaling if standardize else layout.scaling,
        means=means | layout.means,
    )
    if not layout.own:
        raise LinUCBError(f"there are no features: no event has a value in {', '.join(layout.categorical)}")
    return replace(settings, layout=layout)
