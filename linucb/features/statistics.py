"""What a first pass over the events finds: the categories, and each column's mean and spread."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.errors import LinUCBError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.features.terms.categories import Category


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
        Encoder.of(categorical=categories)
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

    def scaling(self, encoder: Encoder) -> dict[str, list[float]]:
        """For the numbers of the encoder that was measured. A constant column gets the scale 1."""
        constant = (self.lows == self.highs) | (self.squares == 0)
        centres = np.where(self.lows == self.highs, self.lows, self.means)
        scales = np.where(constant, 1.0, np.sqrt(self.squares / self.count))
        return {
            encoder.names[place]: [float(centres[place]), float(scales[place])]
            for place in encoder.numeric_places
        }


def fitted(encoder: Encoder, found: Statistics, standardize: bool) -> Encoder:
    """With the categories and means that were `found` added and, if asked, the scaling fixed."""
    scaling = found.scaling(encoder)
    means = {name: centre for name, (centre, _) in scaling.items() if encoder.missing == "mean"}
    terms = [t.with_found(found.categories[t.field]) if isinstance(t, Category) else t for t in encoder.terms]
    encoder = Encoder(
        terms, scaling if standardize else encoder.scaling, encoder.missing, means | encoder.means
    )
    if not encoder.own:
        raise LinUCBError(f"there are no features: no event has a value in {', '.join(encoder.categories)}")
    return encoder


def measuring(encoder: Encoder) -> Encoder:
    """The encoder for a first pass: unscaled, and with NaN for the gaps whose mean is to be found."""
    unknown = dict.fromkeys((encoder.names[place] for place in encoder.numeric_places), np.nan)
    return replace(encoder, scaling={}, means=unknown | encoder.means if encoder.missing == "mean" else {})


def completed(settings: Settings, found: Statistics | None, standardize: bool) -> Settings:
    return replace(settings, encoder=fitted(settings.encoder, found, standardize)) if found else settings
