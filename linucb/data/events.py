"""A block of events, in columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Bools, Floats, Ints, Texts, factorize, groups, texts
from linucb.data.block import Block
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.tally import Rejected
from linucb.data.times import END_OF_TIME, NO_TIME, format_time
from linucb.data.values import as_arm, as_number, as_vector, as_weight, category_key
from linucb.errors import BadRecord, UsageError

RECORD = "record"  # the note in which events keep their raw fields, while their encoding may still change
METRIC = "metric:"  # with a metric's name, the note that holds its unweighted value for each joined event
UNSEEN = "unseen"  # the note that marks a deferred decision, until an impression or a reward proves it shown
GROUP_NOTES = "control", "share", "visitor"  # of decisions under --control; a share of 0 marks no group
MAX_METRICS = 32


@dataclass(frozen=True, eq=False)
class Events(Block):
    """Row i is an event of the arm `names[codes[i]]`. Before a join, a row is a decision."""

    COLUMNS = ("codes", "contexts", "rewards", "weights", "times", "ids", "propensities", "sources", "slots")
    GAPS: ClassVar = {"slots": -1}

    names: Sequence[str]
    codes: Ints  # (n,)
    contexts: Floats  # (n, dimension), encoded; shared features come last
    rewards: Floats  # (n,)
    weights: Floats  # (n,)
    times: Ints  # (n,), NO_TIME where a record has none
    ids: Texts | None = None
    propensities: Floats | None = None
    sources: Texts | None = None  # where each record stood, kept only for a join that may reject it
    slots: Ints | None = None  # a page is a row for each slot, from 0, under one id; -1 marks no page

    @classmethod
    def of(
        cls,
        arms: ArrayLike,
        contexts: ArrayLike,
        rewards: ArrayLike,
        weights: ArrayLike | None = None,
        times: ArrayLike | None = None,
        ids: Sequence[str] | None = None,
    ) -> Self:
        """A checked block from arrays. `times` are microseconds since 1970."""
        names, codes = _arm_codes(arms)
        count = len(codes)
        block = cls(
            names,
            codes,
            checked_matrix(contexts, "context"),
            _numbers(rewards, "reward"),
            np.ones(count) if weights is None else _numbers(weights, "weight"),
            np.full(count, NO_TIME) if times is None else np.asarray(times, np.int64),
            None if ids is None else texts(ids),
        )
        for name in cls.COLUMNS:
            column = getattr(block, name)
            if column is not None and column.shape[: 1 if name == "contexts" else None] != (count,):
                raise UsageError(f"there are {count} arms, but {name} has the shape {column.shape}")
        for row in np.flatnonzero(~(np.abs(block.rewards) <= MAX_MAGNITUDE))[:1]:
            as_number(block.rewards[row], f"the reward of row {row}")
        for row in np.flatnonzero(~((block.weights >= 0) & (block.weights <= MAX_MAGNITUDE)))[:1]:
            as_weight(block.weights[row], f"the weight of row {row}")
        return block

    @property
    def arms(self) -> Texts:
        return texts(self.names)[self.codes]

    @property
    def metrics(self) -> dict[str, Floats]:
        """By name, what each event's rewards of that metric came to, with 0 where it had none."""
        names = sorted(name for name in self.notes if name.startswith(METRIC))
        return {name.removeprefix(METRIC): self.notes[name] for name in names}

    @property
    def unseen(self) -> Bools:
        return self.notes[UNSEEN] != 0 if UNSEEN in self.notes else np.zeros(len(self), bool)

    def without_notes(self, start: str) -> Self:
        """Less the notes whose names `start` so."""
        kept = {name: note for name, note in self.notes.items() if not name.startswith(start)}
        return replace(self, notes=kept)

    def by_arm(self, *later: Self) -> Iterator[tuple[str, Self]]:
        """Each arm's events in their order, here and in the `later` blocks, with only what learning needs.

        A context is copied once, and only when its arm is asked for, so it is learned from the cache.
        """
        blocks = self, *later
        bare = self.concat([block._without_contexts() for block in blocks])
        starts = np.cumsum([0, *map(len, blocks)])
        for code, rows in groups(bare.codes):
            contexts = np.empty((len(rows), self.contexts.shape[1]))
            cuts = rows.searchsorted(starts).tolist()
            for block, start, low, high in zip(blocks, starts, cuts, cuts[1:], strict=False):
                if low < high:  # in its default mode, `take` would copy twice
                    block.contexts.take(rows[low:high] - start, 0, contexts[low:high], "clip")
            arm, codes = bare.names[code], np.zeros(len(rows), np.int64)
            yield arm, replace(bare.take(rows), names=[arm], codes=codes, contexts=contexts)

    def _without_contexts(self) -> Self:
        unused: dict[str, Any] = dict.fromkeys(("ids", "propensities", "sources", "slots"))
        return replace(self.without_notes(METRIC), contexts=self.contexts[:, :0], **unused)

    @classmethod
    def concat(cls, blocks: Sequence[Self]) -> Self:
        if len(blocks) == 1:
            return blocks[0]
        names, places = factorize(name for block in blocks for name in block.names)
        starts = np.cumsum([0] + [len(block.names) for block in blocks])
        codes = np.concatenate([places[starts[i] + block.codes] for i, block in enumerate(blocks)])
        whole = super().concat(blocks)
        # These notes are 0 for a block that lacks them.
        sparse = (METRIC, UNSEEN, *GROUP_NOTES)
        kinds = {n: note.dtype for b in blocks for n, note in b.notes.items() if n.startswith(sparse)}
        filled = {
            name: np.concatenate(
                [block.notes.get(name, np.zeros(len(block), kinds[name])) for block in blocks]
            )
            for name in sorted(kinds.keys() - whole.notes.keys())
        }
        return replace(whole, names=names, codes=codes, notes={**whole.notes, **filled})

    def distinct(self) -> Self:
        """One event for each id and slot: the earliest, and among those the least by content."""
        if len(set(own := self.keys())) == len(self):
            return self
        _, keys = factorize(own)
        keep = np.bincount(keys)[keys] == 1
        rows = np.flatnonzero(~keep)
        rivals = self.take(rows)
        name_ranks = np.argsort(np.argsort(texts(self.names)))
        content = [
            *rivals.notes.values(),
            *rivals.contexts.T[::-1],
            rivals.weights,
            rivals.rewards,
            name_ranks[rivals.codes],
        ]
        if rivals.propensities is not None:
            content.insert(0, rivals.propensities)
        order = rows[np.lexsort([*content, rivals.times, keys[rows]])]
        keep[order[np.diff(keys[order], prepend=-1) != 0]] = True
        if self.slots is not None and self.ids is not None:  # a later copy of a page may be longer
            _, pages = factorize(self.ids)
            earliest = np.full(len(self), END_OF_TIME)
            np.minimum.at(earliest, pages, self.times)
            keep &= self.times == earliest[pages]
        return self.take(keep)

    def keys(self) -> Texts:
        """The event id, with the slot after it below a page's first."""
        assert self.ids is not None
        if self.slots is None:
            return self.ids
        pairs = zip(self.ids, self.slots.tolist(), strict=True)
        return texts(f"{id_}\0{slot}" if slot > 0 else id_ for id_, slot in pairs)

    def rejected(self, reason: str, message: str, *, rewarded: bool = False) -> list[Rejected]:
        """For events that are already encoded. Decisions are not `rewarded` yet."""
        records = []
        for row, arm in enumerate(self.arms):
            record = {
                "event_id": None if self.ids is None else self.ids[row],
                "arm": arm,
                "timestamp": None if self.times[row] == NO_TIME else format_time(self.times[row]),
                "encoded_context": self.contexts[row].tolist(),
            } | ({"reward": self.rewards[row], "weight": self.weights[row]} if rewarded else {})
            records.append(
                Rejected(reason, message, "" if self.sources is None else self.sources[row], record)
            )
        return records

    def to_bytes(self, **header: Any) -> bytes:
        used, codes = np.unique(self.codes, return_inverse=True)
        return Block.to_bytes(replace(self, codes=codes), names=[self.names[code] for code in used])


def metric_key(name: str) -> str:
    """What the spellings of one metric share."""
    return category_key(name).casefold()


def hash_ids(ids: Texts) -> Ints:
    """A hash that never changes between releases: stored joins are found by it."""
    digests = np.fromiter(map(xxh3_64_intdigest, map(str.encode, ids)), np.uint64, len(ids))
    return (digests >> 1).astype(np.int64)


def _numbers(values: ArrayLike, field: str) -> Floats:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRecord("not_a_number", f"each {field} must be a number: {error}") from None


def checked_matrix(vectors: ArrayLike, field: str, gap: float | None = None) -> Floats:
    """With a `gap`, a NaN may stay."""
    try:
        matrix = np.ascontiguousarray(vectors, np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"each {field} must be a list of numbers of the same length: {error}") from None
    if matrix.ndim != 2:
        raise UsageError(f"expected one {field} in each row, but got the shape {matrix.shape}")
    known = matrix if gap is None else np.where(np.isnan(matrix), 0.0, matrix)
    for row in np.flatnonzero(unusable_rows(known))[:1]:
        as_vector(known[row], f"the {field} of row {row}", matrix.shape[1])
    return matrix


def unusable_rows(matrix: Floats) -> Bools:
    """The rows that hold a NaN or a number past the limit."""
    flat = matrix.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        if flat @ flat <= MAX_MAGNITUDE**2:
            return np.zeros(len(matrix), bool)
    return np.asarray(~(np.abs(matrix) <= MAX_MAGNITUDE).all(axis=1))


def _arm_codes(arms: ArrayLike) -> tuple[list[str], Ints]:
    array = np.asarray(arms) if hasattr(arms, "dtype") else np.asarray(arms, dtype=object)
    if array.ndim != 1:
        raise UsageError(f"arms must be a list, not of the shape {array.shape}")
    if array.dtype.kind in "iu" and len(array) and array.min() >= 0 and array.max() < 2**16:
        return [str(arm) for arm in range(array.max() + 1)], array.astype(np.int64)
    values, codes = factorize(array.tolist())
    names, merged = factorize(map(as_arm, values))
    return names, merged[codes]
