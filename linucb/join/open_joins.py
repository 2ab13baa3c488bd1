"""The joins of a stream that are still waiting, for one shard of the event ids.

Time is cut into slots of an eighth of the wait, and a slot's decisions close together. They are kept in
a ring of bags, so that closing a slot reads only that slot.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import Protocol, runtime_checkable

import numpy as np

from linucb.data import packing
from linucb.data.arrays import Bools, Ints, among, groups, texts
from linucb.data.events import Events, hash_ids
from linucb.data.tally import Rejected
from linucb.data.times import END_OF_TIME, NO_TIME
from linucb.join.rules import Joined, JoinRules, Rewards, dismiss, dismiss_unmatched, late_message, match
from linucb.model.revisions import UNREVISED, Revisions

_SLOTS_PER_WAIT = 8
_RING = 12
# A slot of a long wait is far larger than a runner's element or stored value may be.
_PIECE_BYTES, _TEXT_BYTES = 2**22, 256
# Stored state is found by these names.
BAGS = ("agenda", "rewards", "closed", *(f"decisions{place}" for place in range(_RING)))


class Bag(Protocol):
    def add(self, value: bytes) -> None: ...
    def read(self) -> Iterable[bytes]: ...
    def clear(self) -> None: ...


@runtime_checkable
class EditableBag(Protocol):
    """One that need not be written anew to lose some values, as a runner's must."""

    def discard_marked(self, marks: Iterable[bool]) -> None: ...


class OpenJoins:
    """A view of the shard's bags. Every time that it stores is a deadline, so the wait may be changed."""

    def __init__(self, bags: Mapping[str, Bag], rules: JoinRules, revisions: Revisions = UNREVISED) -> None:
        self._bags, self._rules, self._revisions = bags, rules, revisions
        self._slot = max(1, rules.wait // _SLOTS_PER_WAIT)
        stored = next((packing.unpack(data) for data in bags["agenda"].read()), None)
        # For each deadline, the places in the ring that hold its decisions.
        self._agenda: dict[int, list[int]] = dict(stored["agenda"]) if stored else {}
        # The bytes of each deadline's decisions. Older state does not say.
        self._sizes: dict[int, int] = dict(stored.get("sizes", ())) if stored else {}
        # Nothing at or before this time can be joined safely: its twin or its reward may be forgotten.
        self._horizon: int = stored["horizon"] if stored else NO_TIME
        # By this time every decision and reward that is waiting will be settled.
        self.settled_by: int = stored["settled_by"] if stored else NO_TIME

    def deadlines(self) -> set[int]:
        return set(self._agenda)

    def deadline_after(self, time: int) -> int | None:
        return min((deadline for deadline in self._agenda if deadline > time), default=None)

    def deadline_of(self, share: float) -> int:
        """By when that share of the slots that hold decisions is due, and at least one."""
        slots = sorted(deadline for deadline, places in self._agenda.items() if places)
        return slots[max(0, int(share * len(slots)) - 1)] if slots and share < 1 else END_OF_TIME

    def fitting(self, now: int, room: int) -> tuple[int, int]:
        """How far towards `now` the slots fit in `room` bytes, with one at least, and their size."""
        size = 0
        for deadline in sorted(slot for slot, places in self._agenda.items() if places and slot <= now):
            own = self._sizes.get(deadline, room)
            if size and size + own > room:
                return deadline - 1, size
            size += own
        return now, size

    def _deadlines(self, times: Ints, arrival: int) -> Ints:
        """A record that arrives after its time, as in a replayed log, gets its whole wait from then."""
        return np.asarray((np.maximum(times, arrival) // self._slot + 1) * self._slot + self._rules.wait)

    def _save(self) -> None:
        sizes = [pair for pair in self._sizes.items() if pair[0] in self._agenda]
        times = {"horizon": self._horizon, "settled_by": self.settled_by}
        self._bags["agenda"].clear()
        self._bags["agenda"].add(
            packing.pack({"agenda": list(self._agenda.items()), "sizes": sizes, **times})
        )

    def admits(self, decisions: Events) -> Bools:
        """Marks those that would be learned if they were added now."""
        assert decisions.ids is not None
        return (decisions.times > self._horizon) & ~among(hash_ids(decisions.ids), self._closed()[0])

    def add_decisions(self, decisions: Events, arrival: int) -> Joined:
        assert decisions.ids is not None
        overdue = decisions.times <= self._horizon
        rejected: list[Rejected] = []
        duplicates = 0
        if overdue.any():
            late = decisions.take(overdue)
            known = among(hash_ids(decisions.ids[overdue]), self._closed()[0])
            duplicates = int(known.sum())
            message = "it arrived after the joins of its time had closed; allow more with --grace"
            rejected = late.take(~known).rejected("late_decision", message)
            decisions = decisions.take(~overdue)
        for deadline, rows in groups(self._deadlines(decisions.times, arrival)):
            place = deadline // self._slot % _RING
            data = self._revisions.pack(decisions if len(rows) == len(decisions) else decisions.take(rows))
            self._bags[f"decisions{place}"].add(_stamp(deadline, data))
            self._sizes[deadline] = self._sizes.get(deadline, 0) + len(data)
            self._agenda[deadline] = sorted({place, *self._agenda.get(deadline, ())})
            self._agenda.setdefault(deadline + 2 * self._rules.wait, [])
            self.settled_by = max(self.settled_by, deadline)
        self._save()
        return Joined(None, rejected, {"duplicate": duplicates, "opened": len(decisions)})

    def add_rewards(self, rewards: Rewards, arrival: int) -> None:
        # Its decision may come up to a wait later, and then waits a wait itself.
        for deadline, rows in groups(self._deadlines(rewards.times, arrival) + self._rules.wait):
            self._bags["rewards"].add(_stamp(deadline, _indexed(rewards.take(rows))))
            self._agenda.setdefault(deadline, [])
            self._agenda.setdefault(deadline - self._rules.wait, [])
            self.settled_by = max(self.settled_by, deadline)
        self._save()

    def close(self, now: int) -> Iterator[Joined]:
        """Settle all that is due, given that every record up to `now` has been added."""
        due = [deadline for deadline in self._agenda if deadline <= now]
        if not due:
            return
        last = max((deadline for deadline in due if self._agenda[deadline]), default=now)
        closing = self._take_decisions(
            {place for deadline in due for place in self._agenda.pop(deadline)}, now
        )
        closed, expiries = self._closed()
        ids = texts(()) if closing is None else closing.ids
        assert ids is not None
        hashes = hash_ids(ids)
        rewards, deadlines = self._take_rewards(np.sort(np.append(closed, hashes)), now)

        if closing is not None:
            fresh = ~among(hashes, closed)
            yield Joined(None, [], {"duplicate": int((~fresh).sum()), "closed": len(closing)})
            if fresh.any():
                joined, others = match(closing.take(fresh), rewards, self._rules, self.decisions())
                joined = joined.shown()
                yield joined._replace(events=None)
                assert joined.events is not None
                for rows in pieces(np.arange(len(joined.events)), closing.contexts[0].nbytes):
                    yield Joined(joined.events.take(rows), [], {})
                rewards, deadlines = rewards.take(others), deadlines[others]
            self._horizon = max(self._horizon, int(closing.times.max()))
            # A closed id is remembered for two waits more, to know its twins and its late rewards.
            if (expiry := last + 2 * self._rules.wait) > now:
                for piece in pieces(hashes):
                    self._bags["closed"].add(_stamp(expiry, packing.pack({}, hashes=piece)))
        late = among(hash_ids(rewards.ids), closed)
        unmatched = ~late & (deadlines <= now)
        yield dismiss(rewards.take(late), "late_reward", late_message(self._rules))
        yield dismiss_unmatched(rewards.take(unmatched))
        self._horizon = int(rewards.times[unmatched].max(initial=self._horizon))

        self._put_back(rewards.take(waiting := ~late & ~unmatched), deadlines[waiting])
        if any(expiry <= now for expiry in expiries):
            self._take("closed", lambda expiry, _: expiry <= now)
        self._save()

    def abandon_rewards(self, message: str) -> Joined:
        """Hand back the rewards that wait, for a decision or for its wait to end."""
        waiting = self._take_rewards(np.empty(0, np.int64), END_OF_TIME)[0]
        rewards = dismiss(waiting, "open_reward", message)
        impressions = waiting.take(waiting.is_impression).rejected("open_reward", message)
        return rewards._replace(rejected=rewards.rejected + impressions)

    def abandon(self, message: str) -> list[Rejected]:
        """Hand back the open decisions unlearned: their rewards may still be on the way."""
        decisions = self._take_decisions(set(range(_RING)), END_OF_TIME)
        for bag in self._bags.values():
            bag.clear()
        return [] if decisions is None else decisions.rejected("open_join", message)

    def waiting_ids(self) -> set[str]:
        return {id_ for events in self.decisions() if events.ids is not None for id_ in events.ids}

    def drop(self, ids: Collection[str] | None, now: int) -> Events | None:
        """Take out the decisions and rewards of these ids, or of all that wait. Gives the decisions.

        The ids count as closed, so a copy that has not been read yet is not learned either.
        """
        hashes = np.sort(hash_ids(texts(self.waiting_ids() if ids is None else ids)))
        dropped = []
        for name in (f"decisions{place}" for place in range(_RING)):
            for deadline, data in self._take(name, lambda *_: True):
                events = self._revisions.events(data)
                assert events.ids is not None
                if (going := among(hash_ids(events.ids), hashes)).any():
                    dropped.append(events.take(going))
                if not going.all():
                    self._bags[name].add(_stamp(deadline, self._revisions.pack(events.take(~going))))
        rewards, deadlines = self._take_rewards(hashes, NO_TIME)
        staying = ~among(hash_ids(rewards.ids), hashes)
        self._put_back(rewards.take(staying), deadlines[staying])
        for piece in pieces(hashes):
            self._bags["closed"].add(_stamp(now + 3 * self._rules.wait, packing.pack({}, hashes=piece)))
        if ids is None:
            self._horizon = max([self._horizon, *(min(now, int(part.times.max())) for part in dropped)])
            self._save()
        return Events.concat(dropped) if dropped else None

    def rewrite(self, spelled: Callable[[str], str] = str) -> None:
        """Store all that waits anew: with the current features and no mark, and ids so `spelled`."""
        for name in (f"decisions{place}" for place in range(_RING)):
            for deadline, data in self._take(name, lambda *_: True):
                events = self._revisions.events(data)
                assert events.ids is not None
                events = replace(events, ids=texts(map(spelled, events.ids)))
                self._bags[name].add(_stamp(deadline, events.to_bytes()))
        rewards, deadlines = self._take_rewards(np.empty(0, np.int64), END_OF_TIME)
        self._put_back(replace(rewards, ids=texts(map(spelled, rewards.ids))), deadlines)

    def _put_back(self, rewards: Rewards, deadlines: Ints) -> None:
        for deadline, rows in groups(deadlines):
            for piece in pieces(rows):
                self._bags["rewards"].add(_stamp(deadline, _indexed(rewards.take(piece))))

    def decisions(self) -> Iterator[Events]:
        for place in range(_RING):
            yield from (self._revisions.events(data) for _, data in self._read(f"decisions{place}"))

    def _take_decisions(self, places: set[int], now: int) -> Events | None:
        taken = [
            self._revisions.events(data)
            for place in places
            for _, data in self._take(f"decisions{place}", lambda deadline, _: deadline <= now)
        ]
        return Events.concat(taken) if taken else None

    def _take_rewards(self, ids: Ints, now: int) -> tuple[Rewards, Ints]:
        """The blocks that are due or hold one of the ascending hashed `ids`, and each row's deadline."""
        taken = self._take("rewards", lambda at, data: at <= now or among(_index(data), ids).any())
        blocks = [Rewards.from_bytes(data[8 + _index(data).nbytes :]) for _, data in taken]
        deadlines = np.array([deadline for deadline, _ in taken], np.int64)
        return Rewards.concat(blocks), np.repeat(deadlines, [len(block) for block in blocks])

    def _closed(self) -> tuple[Ints, list[int]]:
        """The hashed ids, ascending, and when each block of them expires."""
        stored = self._read("closed")
        hashes = [packing.unpack(data)["hashes"] for _, data in stored]
        return np.sort(np.concatenate([np.empty(0, np.int64), *hashes])), [expiry for expiry, _ in stored]

    def _read(self, bag: str) -> list[tuple[int, bytes]]:
        return [
            (int.from_bytes(data[:8], "little", signed=True), data[8:]) for data in self._bags[bag].read()
        ]

    def _take(self, name: str, wanted: Callable[[int, bytes], object]) -> list[tuple[int, bytes]]:
        """Remove and give the values of a bag that are `wanted`, by their deadline and data."""
        bag, stored = self._bags[name], self._read(name)
        going = [bool(wanted(*value)) for value in stored]
        if isinstance(bag, EditableBag):
            bag.discard_marked(going)
        elif any(going):
            bag.clear()
            for value in compress(stored, (not goes for goes in going)):
                bag.add(_stamp(*value))
        return list(compress(stored, going))


def pieces(rows: Ints, row_bytes: int = 0) -> list[Ints]:
    size = max(1, _PIECE_BYTES // (row_bytes + _TEXT_BYTES))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _stamp(deadline: int, data: bytes) -> bytes:
    return deadline.to_bytes(8, "little", signed=True) + data


def _indexed(rewards: Rewards) -> bytes:
    """With their count and sorted hashed ids in front, so that a block that is not needed is not decoded."""
    hashes = np.sort(hash_ids(rewards.ids)).astype("<i8")
    return len(hashes).to_bytes(8, "little") + hashes.tobytes() + rewards.to_bytes()


def _index(data: bytes) -> Ints:
    return np.frombuffer(data, "<i8", int.from_bytes(data[:8], "little"), 8)
