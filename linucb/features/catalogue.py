"""One version of a catalogue: the items on offer, with their features."""

from collections.abc import Mapping
from dataclasses import dataclass

from linucb.data.values import Features


@dataclass(frozen=True, eq=False)
class Catalogue:
    items: Mapping[str, Features]  # in order of name
    version: str  # the path of a copy that never changes
    vectors: Mapping[str, list[float]]  # for a hybrid model: the encoded features, of former items too
