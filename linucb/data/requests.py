"""Requests once they are encoded: one, or a block of them in columns."""

import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

from linucb.data.arrays import Floats, Ints, factorize
from linucb.data.rules import Rules

# A hashed visitor or item is the bytes of such entries. Its first is a constant 1, keyed by the item's id.
ENTRY = np.dtype([("key", np.int64), ("value", np.float64)])


class Request(NamedTuple):
    """One request, encoded."""

    contexts: NDArray[Any]  # its context, or one for each candidate, end to end; or its hashed visitor
    candidates: list[str] | None = None  # distinct; None offers any arm
    items: list[bytes | None] | None = None  # the encoded features of those that are objects
    rules: Rules | None = None


@dataclass(frozen=True, eq=False)
class Candidates:
    """Request i may get the arms `names[codes[starts[i]:starts[i + 1]]]`; where that is empty, any arm."""

    names: Sequence[str]  # one that came with different features is here once for each
    codes: Ints  # (pairs,)
    starts: Ints  # (n + 1,)
    contexts: Floats | None = None  # (pairs, dimension), in place of the request's common context
    items: Sequence[bytes | None] | None = None  # for each of the `names`, as in `Request`

    @classmethod
    def of(
        cls,
        lists: Sequence[Sequence[str] | None],
        contexts: Floats | None = None,
        items: Sequence[Sequence[bytes | None] | None] = (),
    ) -> Self:
        starts = np.cumsum([0, *(len(arms or ()) for arms in lists)])
        arms = itertools.chain.from_iterable(filter(None, lists))
        if not any(items):
            return cls(*factorize(arms), starts, contexts)
        filled = (own or [None] * len(names or ()) for names, own in zip(lists, items, strict=True))
        pairs, codes = factorize(zip(arms, itertools.chain.from_iterable(filled), strict=True))
        return cls([arm for arm, _ in pairs], codes, starts, contexts, [item for _, item in pairs])

    @classmethod
    def same(cls, arms: Sequence[str], count: int) -> Self:
        """One list for each of `count` requests."""
        names = list(dict.fromkeys(arms))
        return cls(names, np.tile(np.arange(len(names)), count), np.arange(count + 1) * len(names))

    @property
    def sizes(self) -> Ints:
        return np.diff(self.starts)

    def of_row(self, row: int) -> list[str]:
        return [self.names[code] for code in self.codes[self.starts[row] : self.starts[row + 1]].tolist()]

    def take(self, rows: Ints) -> Self:
        firsts = self.starts[rows]
        sizes = self.starts[rows + 1] - firsts
        starts = np.append(0, sizes.cumsum())
        pairs = np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
        contexts = None if self.contexts is None else self.contexts[pairs]
        return replace(self, codes=self.codes[pairs], starts=starts, contexts=contexts)


@dataclass(frozen=True, eq=False)
class Requests:
    ids: Sequence[str]
    contexts: Floats  # (n, dimension), encoded; (n, 0) where there are `visitors`
    candidates: Candidates | None = None
    visitors: Sequence[bytes] | None = None  # hashed, for a shared-only model
    slots: Ints | None = None  # how many each asks for, or 0
    control_keys: Sequence[str | None] | None = None  # what fixes their groups, where their ids do not
    rules: Sequence[Rules | None] | None = None

    @classmethod
    def of(cls, requests: Sequence[Request], ids: Sequence[str], dimension: int) -> Self:
        """The `dimension` is 0 where they are hashed visitors."""
        parts, lists, items, rules = zip(*requests, strict=True) if requests else ((), (), (), ())
        contexts, pairs, visitors = np.empty((len(requests), 0)), None, None
        if dimension:
            contexts = np.array([part[:dimension] for part in parts]).reshape(-1, dimension)
        else:
            visitors = [part.tobytes() for part in parts]
        if dimension and any(len(part) > dimension for part in parts):
            shapes = ((len(names or ()), dimension) for names in lists)
            pairs = np.vstack(list(map(np.resize, parts, shapes)))
        listed = Candidates.of(lists, pairs, items) if any(lists) else None
        return cls(ids, contexts, listed, visitors, rules=rules if any(rules) else None)

    def __len__(self) -> int:
        return len(self.contexts)

    def __getitem__(self, row: int) -> Request:
        listed, rules = self.candidates, self.rules[row] if self.rules else None
        contexts = np.frombuffer(self.visitors[row], ENTRY) if self.visitors else self.contexts[row]
        if listed is None or not (names := listed.of_row(row)):
            return Request(contexts, rules=rules)
        pairs = slice(listed.starts[row], listed.starts[row + 1])
        items = [listed.items[code] for code in listed.codes[pairs].tolist()] if listed.items else None
        if listed.contexts is not None:
            contexts = listed.contexts[pairs].ravel()
        return Request(contexts, names, items, rules)

    def take(self, rows: Ints) -> Self:
        if len(rows) == len(self) and (rows[1:] > rows[:-1]).all():
            return self
        places = rows.tolist()
        return type(self)(
            taken(self.ids, rows),
            self.contexts[rows],
            self.candidates and self.candidates.take(rows),
            self.visitors and [self.visitors[row] for row in places],
            None if self.slots is None else self.slots[rows],
            self.control_keys and [self.control_keys[row] for row in places],
            self.rules and [self.rules[row] for row in places],
        )


class _IdSource:
    def __init__(self) -> None:
        self.restart()
        # A forked server process must not repeat its parent's ids.
        if hasattr(os, "register_at_fork"):  # Windows has no fork
            os.register_at_fork(after_in_child=self.restart)

    def restart(self) -> None:
        self.prefix, self.counter = uuid.uuid4().hex[:20], itertools.count()

    def fresh(self) -> str:
        return f"{self.prefix}-{next(self.counter)}"


fresh_id = _IdSource().fresh


class FreshIds(Sequence[str]):
    """Unique ids for requests that came without, spelled out only when one is asked for."""

    def __init__(self, count: int, prefix: str | None = None) -> None:
        self.prefix, self._numbers = prefix or f"{fresh_id()}-", range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[str]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Iterable[str]:
        if isinstance(index, slice):
            return [f"{self.prefix}{number}" for number in self._numbers[index]]
        return f"{self.prefix}{self._numbers[index]}"


def taken(ids: Sequence[str], rows: Ints) -> list[str]:
    if isinstance(ids, FreshIds):
        prefix = ids.prefix
        return [f"{prefix}{row}" for row in rows.tolist()]
    return [ids[row] for row in rows.tolist()]
