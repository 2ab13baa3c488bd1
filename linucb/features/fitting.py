"""Fitting an automatic encoding to a sample of records, within a size that the arms and events can afford."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from linucb.data.arrays import Floats, factorize
from linucb.data.values import Features, plain_name
from linucb.features.cells import Cells, Coded, flatten
from linucb.features.columns import NUMBER, UNUSED, Column, Picking, study
from linucb.features.encoder import Encoder
from linucb.features.terms.automatic import FINAL_SAMPLE, Automatic, Fitted
from linucb.features.terms.automatic_cross import AutomaticCross
from linucb.features.terms.constants import Intercept, Positions
from linucb.features.terms.cross import DEFAULT_DIMENSION

# Arms × features², which is what memory and a choice's time grow with. The columns themselves may take more.
_ROOM_FOR_BASIS, _ROOM_FOR_COLUMNS = 500_000, 4_000_000
_LEAST, _MOST_WITH_BASIS, _MOST = 32, 256, 400  # features
SAMPLE_ROWS = 10_000  # enough to tell a column that leaks rare rewards
_MOST_RAMPS, _MOST_WAVES = 6, 160
_MOST_LISTED_ITEMS = 200  # past it, a catalogue of bare names is better served by a shared-only model


@dataclass(frozen=True)
class Sample:
    visitors: Mapping[str, Floats | Coded]  # by column
    count: int
    arms: Sequence[str] = ()  # that were shown
    rewards: Floats | None = None  # NaN where one is not known yet
    items: Sequence[Cells] = field(default_factory=list)  # the features of items, where records bring any
    offered: int = 0  # how many arms are known to be on offer

    @classmethod
    def of(cls, visitors: Sequence[Cells], **more: Any) -> Self:
        return cls(by_column(visitors), len(visitors), **more)


def by_column(records: Sequence[Cells]) -> dict[str, Coded]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: Coded(*factorize(record.get(name) for record in records)) for name in names}


def unfitted(
    use: Iterable[str] = (),
    ignore: Iterable[str] = (),
    catalogue: Mapping[str, Features] | None = None,
    shared_only: bool = False,
    dimension: int | None = None,
) -> Encoder:
    """The encoder of an empty model. It hashes whatever it is given, until there is a sample to fit it on."""
    picks: dict[str, Any] = {"use": tuple(map(plain_name, use)), "ignore": tuple(map(plain_name, ignore))}
    items = list((catalogue or {}).values())
    if not (shared_only or any(items) or len(items) > _MOST_LISTED_ITEMS):
        return Encoder([Automatic(**picks), Intercept()])
    term = AutomaticCross(dimension=dimension or DEFAULT_DIMENSION, items_final=any(items), **picks)
    cells = [flatten(item) for item in items[:: 1 + len(items) // SAMPLE_ROWS]]
    return Encoder([replace(term, item_columns=_studied(by_column(cells), term.item_picking))])


def as_shared_only(encoder: Encoder) -> Encoder:
    """For an automatic model that has learned nothing, once its items turn out to have features."""
    for term in encoder.of_kind(Automatic):
        return unfitted(term.use, term.ignore, shared_only=True).with_positions(encoder.positions)
    return encoder


def fit(encoder: Encoder, sample: Sample, *, final: bool = False) -> Encoder:
    (term,) = encoder.of_kind(Fitted)
    columns = _studied(sample.visitors, term.picking, sample.rewards)
    term = replace(term, columns=columns, fitted_on=sample.count, final=final or sample.count >= FINAL_SAMPLE)
    if isinstance(term, Automatic):
        term = _sized(term, max(sample.offered, _likely_arms(sample.arms)))
    elif isinstance(term, AutomaticCross) and not term.items_final:
        term = replace(term, item_columns=_studied(by_column(sample.items), term.item_picking))
    return encoder.with_terms([term, *(t for t in encoder.terms if isinstance(t, Intercept | Positions))])


def _studied(
    cells: Mapping[str, Floats | Coded], picking: Picking, rewards: Floats | None = None
) -> tuple[Column, ...]:
    return tuple(study(name, cells[name], picking, rewards) for name in sorted(cells))


def _likely_arms(shown: Sequence[str]) -> int:
    """With those that the sample has probably missed, by Chao's estimate."""
    times = Counter(Counter(shown).values())
    return max(2, times.total() + times[1] * (times[1] - 1) // (2 * times[2] + 2))


def _sized(term: Automatic, arms: int) -> Automatic:
    """The columns come first, then the curves and the interactions, as far as there is room."""
    room = min(max(math.isqrt(_ROOM_FOR_COLUMNS // arms), _LEAST), _MOST)
    spare = min(16, room // 4) if term.fitted_on >= 64 else min(32 + 96 * term.final, room // 2)
    term = replace(term, columns=_fitting(term.columns, room - spare - 1), spare=spare, ramps=0, waves=0)
    numbers = sum(len(column.knots) > 2 for column in term.columns)
    afforded = min(math.isqrt(_ROOM_FOR_BASIS // arms), _MOST_WITH_BASIS)
    left = min(max(afforded - term.size, term.size // 2), room - term.size - 1)
    term = replace(term, ramps=min(_MOST_RAMPS, left // (2 * numbers or 1)))
    used = sum(column.kind != UNUSED for column in term.columns)
    left -= term.size - replace(term, ramps=0).size
    return replace(term, waves=min(left, _MOST_WAVES, 16 * used**2) if used > 1 else 0)


def _fitting(columns: Sequence[Column], room: int) -> tuple[Column, ...]:
    """Numbers first, and then the commonest categories of all columns. Rarer ones are hashed."""
    kept = []
    for column in columns:
        if column.kind == NUMBER and (room := room - 1 - (column.gaps >= 0.01)) < 0:
            column = Column(column.name, UNUSED, "there is no room for it among so many arms; see --use")
        kept.append(column)
    shares = sorted((share for column in kept for share in column.shares), reverse=True)
    least = shares[max(room, 0)] if len(shares) > max(room, 0) else 0.0
    counts = (sum(share > least for share in column.shares) for column in kept)
    return tuple(
        replace(c, values=c.values[:n], shares=c.shares[:n]) for c, n in zip(kept, counts, strict=True)
    )
