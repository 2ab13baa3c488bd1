"""The limit on arms in a stream, which rejects the events of one arm too many and goes on."""

import numpy as np

from linucb.data.events import Events
from linucb.data.limits import MAX_ARMS
from linucb.data.tally import Rejected
from linucb.data.times import NO_TIME, now

_FULL = (
    f"its arm is new, and the model is at its limit of {MAX_ARMS:,} arms. Check that --arm-column names what "
    "was shown; if arms come and go, use --arm-ttl"
)


def admit(arms: dict[str, int], events: Events, room: int, ttl: int | None) -> tuple[Events, list[Rejected]]:
    """The events whose arms fit, and the others. `arms` holds each arm's newest time, and is updated."""
    newest = np.full(len(events.names), NO_TIME)
    np.maximum.at(newest, events.codes, np.minimum(events.times, now()))
    times = {events.names[code]: int(newest[code]) for code in dict.fromkeys(events.codes.tolist())}
    arms.update({arm: max(arms[arm], time) for arm, time in times.items() if arm in arms})
    if ttl:
        oldest_kept = max([*arms.values(), *times.values()]) - ttl
        for arm in [arm for arm, time in arms.items() if time < oldest_kept and arm not in times]:
            del arms[arm]
    new = [arm for arm in times if arm not in arms]
    fitting = new[: max(0, room - len(arms))]
    arms.update({arm: times[arm] for arm in fitting})
    if len(fitting) == len(new):
        return events, []
    admitted = np.array([arm in arms for arm in events.names])[events.codes]
    return events.take(admitted), events.take(~admitted).rejected("too_many_arms", _FULL, rewarded=True)
