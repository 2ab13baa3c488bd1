"""The term of an automatic shared-only model, whose columns are typed and scaled before they are crossed."""

from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from linucb.data.values import Features
from linucb.features.cells import flatten, rough_tags, tags
from linucb.features.columns import NUMBER, TAGS, UNUSED, Column, Picking
from linucb.features.terms.automatic import Fitted, known_columns
from linucb.features.terms.cross import ITEM, Cross, entry, group_starts, key_of

_GROUPS = ("constant", "visitor", "item", "visitor and item", "item's id")


@dataclass(frozen=True)
class AutomaticCross(Fitted, Cross):
    """Each kind of product has places of its own, so that the prior can tell how much each matters."""

    kind = "automatic cross"
    order = Cross.order
    option = Cross.option
    grouped = True

    item_columns: tuple[Column, ...] = ()
    items_final: bool = False  # they were fitted on a whole catalogue

    def __post_init__(self) -> None:
        Cross.__post_init__(self)
        Fitted.__post_init__(self)
        object.__setattr__(self, "item_columns", tuple(map(Column.of, self.item_columns)))

    @property
    def groups(self) -> list[str]:
        starts = 0, *group_starts(self.dimension), self.dimension
        return [
            name
            for name, low, high in zip(_GROUPS, starts, starts[1:], strict=False)
            for _ in range(high - low)
        ]

    @property
    def item_picking(self) -> Picking:
        """--use is about the visitor's fields."""
        return Picking((), self.ignore)

    @cached_property
    def _known(self) -> tuple[dict[str, Column], dict[str, Column]]:
        return known_columns(self.columns), known_columns(self.item_columns)

    def _entries(self, features: Features, seed: int) -> list[bytes]:
        known, picking = self._known[seed == ITEM], self.item_picking if seed == ITEM else self.picking
        entries = []
        for name, cell in flatten(features).items():
            if (column := known.get(name)) is None:
                found = [] if picking.why_not(name) else rough_tags(cell)
            elif column.kind in (NUMBER, UNUSED):
                found = []
                if column.kind == NUMBER and (score := _normal_score(column, cell)):
                    entries.append(entry(key_of(seed, "", name), score))
            else:
                found = tags(cell, column.kind == TAGS)
            entries += [entry(key_of(seed, "", name, tag), 1.0) for tag in found[:32]]
        return entries


def _normal_score(column: Column, cell: Any) -> float:
    """0 for a missing number, as for the usual one."""
    number, knots, scores = column.number(cell), column.knots, column.normal_scores
    if number != number:
        return 0.0
    high = min(max(bisect(knots, number), 1), len(knots) - 1)
    share = min(max((number - knots[high - 1]) / (knots[high] - knots[high - 1]), 0.0), 1.0)
    return scores[high - 1] + share * (scores[high] - scores[high - 1])
