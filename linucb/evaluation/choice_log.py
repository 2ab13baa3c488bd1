"""A whole log in memory, for what must go through it in order."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.events import Events
from linucb.data.requests import Candidates, Requests
from linucb.data.times import NO_TIME
from linucb.features.settings import Catalogue, Settings


@dataclass(frozen=True, eq=False)
class ChoiceLog:
    """Events with the choice that each was made from. One that lists no candidates had all the `arms`."""

    settings: Settings
    arms: Sequence[str]  # those of the `catalogue`, or else those that were shown, in order of name
    events: Events
    asked: Requests  # row by row
    catalogue: Catalogue | None = None  # where every event had the same, and lists no candidates
    fields: Mapping[str, Set[int]] = field(default_factory=dict)  # a visitor's, with their hashes

    def __len__(self) -> int:
        return len(self.events)

    def take(self, rows: Ints) -> Self:
        """The `rows`, in any order."""
        return replace(self, events=self.events.take(rows), asked=self.asked.take(rows))

    @property
    def candidates(self) -> Candidates | None:
        return self.asked.candidates

    def with_contexts(self, change: Callable[[Floats], Floats]) -> Self:
        """With that done to every matrix of contexts."""
        asked, listed = self.asked, self.candidates
        if listed and listed.contexts is not None:
            listed = replace(listed, contexts=change(listed.contexts))
        events = replace(self.events, contexts=change(self.events.contexts))
        return replace(
            self,
            events=events,
            asked=replace(
                asked,
                contexts=asked.contexts if asked.visitors else change(asked.contexts),
                candidates=listed,
            ),
        )

    @staticmethod
    def request_id(row: int) -> str:
        """Not the log's own event id: if this policy and seed wrote the log, that would repeat its draw."""
        return f"replay-{row}"

    def requests(self, rows: Ints) -> Requests:
        return replace(self.asked.take(rows), ids=list(map(self.request_id, rows.tolist())))

    @property
    def tops(self) -> Bools:
        """Marks all but the lower slots of pages."""
        return np.ones(len(self), bool) if self.events.slots is None else self.events.slots <= 0

    def top_slots(self) -> Self:
        """Without the lower slots, and so without the features for their positions."""
        log, encoder = (
            self if self.tops.all() else self.take(np.flatnonzero(self.tops)),
            self.settings.encoder,
        )
        if not encoder.positions:
            return log
        log = log.with_contexts(lambda contexts: contexts[:, : -encoder.positions].copy())
        return replace(log, settings=replace(self.settings, encoder=encoder.with_positions(0)))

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
