"""One request at a time: what the compiled loop needs of it, with as little work in Python as can be."""

from typing import Any, NamedTuple

import numpy as np

from linucb.data.arrays import Ints
from linucb.data.decisions import Rating
from linucb.data.values import as_candidates
from linucb.errors import BadRecord
from linucb.features.hashing import HashedItems, ItemStore
from linucb.policy.arrays import UNSEEN, Board, Outcome, Rule
from linucb.policy.policy import Policy
from linucb.policy.scorer import Scorer

_TEXT = {str}
_new_tuple = tuple.__new__  # a named tuple's own constructor is written in Python


class Listed(NamedTuple):
    """A request's candidates that are on offer, in order of name."""

    names: list[str]
    rows: Ints  # in the scorer's terms, or else among the `items`
    positions: Ints  # where the request listed them
    distinct: int  # how many different ones it listed
    items: HashedItems | None = None


def every_arm(scorer: Scorer) -> Listed | None:
    if not (names := scorer.names):
        return None
    places = np.arange(len(names))
    if scorer.crossed:
        return Listed(names, places, places, 0, scorer.hashed_catalogue())
    return Listed(names, scorer.rows_of(names), places, 0)


def named(scorer: Scorer, candidates: list[Any], *, ordered: bool) -> Listed | None:
    """None where they are not plain names. Their positions are only worked out if they are `ordered`."""
    if set(map(type, candidates)) != _TEXT or "" in candidates:
        if not all(isinstance(name, int | str | np.generic) for name in candidates):
            return None
        try:
            candidates = as_candidates(candidates)
        except BadRecord:
            return None
    distinct = set(candidates)
    offered = distinct - scorer.retired if scorer.retired else distinct
    if not (names := sorted(offered & scorer.catalogue.items.keys() if scorer.catalogue else offered)):
        return None
    rows = scorer.rows_of(names)
    if scorer.model.settings.items and not rows.all():
        for place in np.flatnonzero(rows == UNSEEN):
            if scorer.terms.has_item(names[place]):
                rows[place] = scorer.terms.add(names[place])
    return _new_tuple(
        Listed, (names, rows, _positions(candidates, names) if ordered else rows, len(distinct), None)
    )


def hashed(scorer: Scorer, store: ItemStore, candidates: list[Any], *, ordered: bool) -> Listed | None:
    """For a shared-only model. The `candidates` are replaced by copies that their caller cannot change."""
    if not (found := store.find(candidates)):
        return None
    listed, places, candidates[:], offered = zip(*found, strict=True)
    by_name = dict(zip(listed, places, strict=True))
    if len(by_name) < len(listed):
        return None
    kept = by_name.keys()
    if scorer.retired or not all(offered):
        kept = {name for name, known in zip(listed, offered, strict=True) if known} - scorer.retired  # type: ignore[assignment]
    if not (names := sorted(kept)):
        return None
    rows = np.fromiter(map(by_name.__getitem__, names), np.int64, len(names))
    return Listed(names, rows, _positions(listed, names) if ordered else rows, len(listed), store.items)


def _positions(listed: Any, names: list[str]) -> Ints:
    firsts = dict(zip(listed[::-1], range(len(listed) - 1, -1, -1), strict=True))
    return np.fromiter(map(firsts.__getitem__, names), np.int64, len(names))


class Room:
    """What the compiled loop writes in, for calls of one kind."""

    def __init__(self, policy: Policy, rule: Rule, count: int, slots: int, top_k: int) -> None:
        self.rule, self.always_draws = rule, policy.always_draws
        self.board, self.outcome = Board.of(count, rule.kind), Outcome.of(1, slots or 1, min(top_k, count))
        self.draws: Any = self.outcome.draws.reshape(-1).data  # which sets a number faster than an array does
        self._picks, self._chances = self.outcome.picks[0], self.outcome.chances[0]
        self._ranked, self._ratings = self.outcome.ranked[0], self.outcome.ranked_ratings[0]

    def page(self, names: list[str]) -> list[dict[str, Any]]:
        shown = zip(self._picks.tolist()[: len(names)], self._chances.tolist(), strict=False)
        return [{"arm": names[pick], "propensity": chance} for pick, chance in shown]

    def ranking(self, names: list[str]) -> list[Rating]:
        rated = zip(self._ranked.tolist()[: len(names)], self._ratings.tolist(), strict=False)
        return [
            _new_tuple(Rating, (names[place], score, mean, width)) for place, (score, mean, width) in rated
        ]
