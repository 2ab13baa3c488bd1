"""Which new arms a stream takes in. The events of the others are rejected, and it goes on."""

import os
from dataclasses import dataclass, field

import numpy as np

from linucb.data.events import Events
from linucb.data.tally import Rejected
from linucb.data.times import NO_TIME, now

# Junk names come once. Past this many arms with a single event, a new arm must come a second time.
_SINGLES = 10_000
# The last tenth of the room is for arms that have come this often.
_PROVEN = 10
_APPLICANTS = 20_000  # the newest names whose rejected events are counted
_BYTES_PER_SQUARED_FEATURE = 48  # the learner's state, the published snapshot and the file's draft
_FULL = (
    "its arm is new, and the model has too many arms, or too many with a single event. Check that "
    "--arm-column names what was shown; if arms come and go, use --arm-ttl"
)


def arms_in_memory(dimension: int) -> int:
    """How many this machine can hold."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory // (_BYTES_PER_SQUARED_FEATURE * (dimension + 1) ** 2)


@dataclass
class Admission:
    """Stored state is found by the names of these fields."""

    arms: dict[str, int]  # each with its newest time
    singles: list[str] = field(default_factory=list)  # the arms that have had one event
    applicants: dict[str, int] = field(default_factory=dict)

    def admit(self, events: Events, room: int, ttl: int | None) -> tuple[Events, list[Rejected]]:
        """The events whose arms are taken in, and the others."""
        arms, newest = self.arms, np.full(len(events.names), NO_TIME)
        np.maximum.at(newest, events.codes, np.minimum(events.times, now()))
        times = {events.names[code]: int(newest[code]) for code in dict.fromkeys(events.codes.tolist())}
        arms.update({arm: max(arms[arm], time) for arm, time in times.items() if arm in arms})
        if ttl:
            oldest_kept = max([*arms.values(), *times.values()]) - ttl
            for arm in [arm for arm, time in arms.items() if time < oldest_kept and arm not in times]:
                del arms[arm]
        self.singles = [arm for arm in self.singles if arm in arms and arm not in times]
        counts = dict(zip(events.names, np.bincount(events.codes).tolist(), strict=False))
        for arm in [arm for arm in times if arm not in arms]:
            count = self.applicants.pop(arm, 0) + counts[arm]
            if len(arms) < room and count >= self._events_needed(room):
                arms[arm] = times[arm]
                self.singles += [arm] * (count == 1)
            else:
                self.applicants[arm] = count
        if len(self.applicants) > _APPLICANTS:
            self.applicants = dict(list(self.applicants.items())[-_APPLICANTS:])
        if times.keys() <= arms.keys():
            return events, []
        admitted = np.array([arm in arms for arm in events.names])[events.codes]
        return events.take(admitted), events.take(~admitted).rejected("too_many_arms", _FULL, rewarded=True)

    def _events_needed(self, room: int) -> int:
        if len(self.arms) >= room - room // 10:
            return _PROVEN
        return 1 if len(self.singles) < _SINGLES else 2
