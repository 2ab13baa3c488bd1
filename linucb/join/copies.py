"""One request may be answered twice, by two servers. A reward that names its arm says which was shown."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from linucb.data.arrays import Bools
from linucb.data.events import Events

Named = tuple[str, str, str | None, int]  # a reward's event id, arm, slot and time


def as_shown(earliest: Events, copies: Iterable[Events], rewards: list[Named], wait: int) -> Events:
    """Where the `earliest` decision lacks an arm that its rewards name, the first copy that has them all.

    That copy must be within the wait, and takes the earliest's time, so a stream can decide as a batch does.
    The `copies` are looked at only if there is such a decision.
    """
    own, claims = _rows_by_id(earliest, {reward[0] for reward in rewards}), defaultdict(set)
    for id_, arm, slot, time in rewards:
        if id_ in own and abs(time - earliest.times[own[id_][0]]) <= wait:
            claims[id_].add((arm, slot and slot.removesuffix(".0")))
    disputed = {id_ for id_, named in claims.items() if not _shows(earliest, own[id_], named)}
    if not disputed:
        return earliest
    rivals = Events.concat([block.take(_among(block, disputed)) for block in copies])
    winners: dict[str, Events] = {}
    for id_, rows in _rows_by_id(rivals, disputed).items():
        start, times = earliest.times[own[id_][0]], rivals.times[rows]
        for time in np.unique(times[times <= start + wait]) if len(rows) > len(own[id_]) else ():
            copy = _preferring(rivals.take(np.array(rows)[times == time]), {arm for arm, _ in claims[id_]})
            if _shows(copy, range(len(copy)), claims[id_]):
                winners[id_] = replace(copy, times=np.full(len(copy), start))
                break
    return Events.concat([earliest.take(~_among(earliest, winners)), *winners.values()])


def _among(events: Events, ids: Container[str]) -> Bools:
    assert events.ids is not None
    return np.fromiter(map(ids.__contains__, events.ids), bool, len(events))


def _rows_by_id(events: Events, ids: Container[str]) -> dict[str, list[int]]:
    assert events.ids is not None
    rows = defaultdict(list)
    for row in np.flatnonzero(_among(events, ids)).tolist():
        rows[events.ids[row]].append(row)
    return rows


def _shows(events: Events, rows: Iterable[int], named: set[tuple[str, str | None]]) -> bool:
    slots = {
        events.names[events.codes[row]]: -1 if events.slots is None else events.slots[row] for row in rows
    }
    return all(arm in slots and (slots[arm] < 0 or slot in (None, str(slots[arm]))) for arm, slot in named)


def _preferring(copies: Events, arms: set[str]) -> Events:
    """One decision from copies of one time, as when the request had its own timestamp."""
    keys, named = copies.keys(), np.array([arm in arms for arm in copies.arms])
    taken = set(keys[named])
    return copies.take(named | np.array([key not in taken for key in keys])).distinct()
