"""A block of requests, in columns."""

import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, overload

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints, factorize
from linucb.data.values import Features

Hashed = tuple[list[int], list[float]]  # the hashes of some features, and their values


@dataclass(frozen=True, eq=False)
class Candidates:
    """Request i may get the arms `names[codes[starts[i]:starts[i + 1]]]`; where that is empty, any arm."""

    names: Sequence[str]
    codes: Ints  # (pairs,)
    starts: Ints  # (n + 1,)
    contexts: Floats | None = None  # (pairs, dimension), in place of the request's common context

    @classmethod
    def of(cls, lists: Sequence[Sequence[str] | None], contexts: Floats | None = None) -> Self:
        names, codes = factorize(itertools.chain.from_iterable(arms or () for arms in lists))
        return cls(names, codes, np.cumsum([0, *(len(arms or ()) for arms in lists)]), contexts)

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

    def only(self, allowed: Bools) -> Self:
        """Without the names that are not `allowed`."""
        kept = allowed[self.codes]
        contexts = None if self.contexts is None else self.contexts[kept]
        return type(self)(self.names, self.codes[kept], np.append(0, kept.cumsum())[self.starts], contexts)

    def take(self, rows: Ints) -> Self:
        firsts = self.starts[rows]
        sizes = self.starts[rows + 1] - firsts
        starts = np.append(0, sizes.cumsum())
        pairs = np.repeat(firsts - starts[:-1], sizes) + np.arange(starts[-1])
        contexts = None if self.contexts is None else self.contexts[pairs]
        return type(self)(self.names, self.codes[pairs], starts, contexts)


class Offer(NamedTuple):
    """For a shared-only model: a request's hashed visitor, and those of its candidates that have features."""

    visitor: Hashed
    items: Mapping[str, Hashed]


@dataclass(frozen=True, eq=False)
class Requests:
    ids: Sequence[str]
    contexts: Floats  # (n, dimension), encoded; (n, 0) where there are offers
    candidates: Candidates | None = None
    offers: Sequence[Offer] | None = None
    features: Mapping[str, Features] = field(default_factory=dict)  # of the candidates that are objects
    slots: Ints | None = None  # how many each asks for, or 0
    visitors: Sequence[str | None] | None = None  # the keys that fix their groups, under a control

    def __len__(self) -> int:
        return len(self.contexts)

    def take(self, rows: Ints) -> Self:
        if len(rows) == len(self) and (rows[1:] > rows[:-1]).all():
            return self
        places = rows.tolist()
        return type(self)(
            taken(self.ids, rows),
            self.contexts[rows],
            self.candidates and self.candidates.take(rows),
            self.offers and [self.offers[row] for row in places],
            self.features,
            None if self.slots is None else self.slots[rows],
            self.visitors and [self.visitors[row] for row in places],
        )

    @classmethod
    def concat(cls, blocks: Sequence[Self], ids: Sequence[str]) -> Self:
        parts = [block.candidates or Candidates.of([None] * len(block)) for block in blocks]
        names, codes = factorize(part.names[code] for part in parts for code in part.codes.tolist())
        starts, pairs = np.cumsum([0, *(size for part in parts for size in part.sizes)]), None
        if any(part.contexts is not None for part in parts):
            pairs = np.vstack(
                [
                    block.contexts.repeat(part.sizes, 0) if part.contexts is None else part.contexts
                    for block, part in zip(blocks, parts, strict=True)
                ]
            )
        return cls(
            ids,
            np.vstack([block.contexts for block in blocks]),
            Candidates(names, codes, starts, pairs) if names else None,
            [offer for block in blocks for offer in block.offers or ()] or None,
            {arm: features for block in blocks for arm, features in block.features.items()},
            np.concatenate([np.zeros(len(b), np.int64) if b.slots is None else b.slots for b in blocks]),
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
