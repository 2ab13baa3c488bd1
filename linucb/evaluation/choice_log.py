"""A whole log in memory, for what must go through it in order."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linucb.data.arrays import Bools, Ints
from linucb.data.events import Events
from linucb.data.requests import Candidates, Offer, Requests
from linucb.data.times import NO_TIME
from linucb.features.catalogue import Catalogue
from linucb.features.settings import Settings


@dataclass(frozen=True, eq=False)
class ChoiceLog:
    """Events with the choice that each was made from. One that lists no candidates had all the `arms`."""

    settings: Settings
    arms: Sequence[str]  # those of the `catalogue`, or else those that were shown, in order of name
    events: Events
    candidates: Candidates | None
    offers: Sequence[Offer] | None = None  # for a shared-only model
    catalogue: Catalogue | None = None  # where every event had the same, and lists no candidates
    fields: Mapping[str, Set[int]] = field(default_factory=dict)  # a visitor's, with their hashes in `offers`

    def __len__(self) -> int:
        return len(self.events)

    def take(self, rows: Ints) -> Self:
        """The `rows`, in any order."""
        return replace(
            self,
            events=self.events.take(rows),
            candidates=self.candidates and self.candidates.take(rows),
            offers=self.offers and [self.offers[row] for row in rows.tolist()],
        )

    @staticmethod
    def request_id(row: int) -> str:
        """Not the log's own event id: if this policy and seed wrote the log, that would repeat its draw."""
        return f"replay-{row}"

    def requests(self, rows: Ints) -> Requests:
        ids = list(map(self.request_id, rows.tolist()))
        offers = self.offers and [self.offers[row] for row in rows.tolist()]
        return Requests(
            ids, self.events.contexts[rows], self.candidates and self.candidates.take(rows), offers
        )

    @property
    def tops(self) -> Bools:
        """Marks all but the lower slots of pages."""
        return np.ones(len(self), bool) if self.events.slots is None else self.events.slots <= 0

    def top_slots(self) -> Self:
        """Without the lower slots, and so without the features for their positions."""
        log, layout = self if self.tops.all() else self.take(np.flatnonzero(self.tops)), self.settings.layout
        if not layout.positions:
            return log
        width, listed = layout.dimension - layout.positions, log.candidates
        if listed and listed.contexts is not None:
            listed = replace(listed, contexts=listed.contexts[:, :width].copy())
        return replace(
            log,
            settings=replace(self.settings, layout=replace(layout, positions=0)),
            events=replace(log.events, contexts=log.events.contexts[:, :width].copy()),
            candidates=listed,
        )

    def in_order(self) -> Self:
        """By time. An event without a timestamp stays behind the one before it, and ties keep their order."""
        times = self.events.times
        last_timed = np.maximum.accumulate(np.where(times == NO_TIME, 0, np.arange(len(times))))
        return self.take(np.argsort(times[last_timed], kind="stable"))

    @property
    def choice_sizes(self) -> Ints:
        """How many arms each event could have had."""
        sizes = np.diff(self.candidates.starts) if self.candidates else np.zeros(len(self), np.int64)
        return np.where(sizes > 0, sizes, len(self.arms))
