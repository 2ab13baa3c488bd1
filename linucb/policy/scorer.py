"""Scoring: a model's means and widths for requests, and a policy's choice among them."""

from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints, groups
from linucb.data.decisions import Choices
from linucb.data.requests import Hashed, Requests
from linucb.data.values import Features
from linucb.errors import BadRecord
from linucb.features.catalogue import Catalogue
from linucb.features.hashing import HashedItems, hash_item
from linucb.model.model import SHARED, Model
from linucb.policy import loader
from linucb.policy.arrays import (
    ANY,
    FIRST,
    REWARD_SUM,
    TREATMENT,
    UNDECIDED,
    UNSEEN,
    WEIGHT,
    Board,
    Outcome,
    reward_scale,
)
from linucb.policy.choice import Answers, Rated, decided
from linucb.policy.control import NO_FIRST
from linucb.policy.lineups import Lineup, lineups
from linucb.policy.policy import Estimates, Policy
from linucb.policy.terms import Estimator, Terms

NO_CANDIDATES = "the request lists no candidates on offer, and the model has no arms yet or needs a catalogue"
_RATED_NUMBERS = 2**19
LONGEST_PAGE = 2**21  # candidates times the slots and the ranking; past it NumPy's sorting is faster


class Scorer:
    """`names` are the arms on offer: the catalogue's or else the model's, less the retired ones."""

    def __init__(
        self, model: Model, previous: Self | None = None, catalogue: Catalogue | None = None
    ) -> None:
        """The arms that `previous` has are not solved again."""
        self.model = model = model.with_items(catalogue)
        self.catalogue, self.retired = catalogue, frozenset(model.settings.retired)
        self.crossed = model.settings.layout.crossed
        offered = catalogue.items if catalogue else () if self.crossed else model.arms
        self.names = [arm for arm in offered if arm not in self.retired]
        self.terms: Terms = Terms(
            model, [SHARED] if self.crossed else self.names, previous.terms if previous else None
        )
        self._hashed: HashedItems | None = None
        if previous and previous.catalogue is catalogue and previous.retired == self.retired:
            self._hashed = previous._hashed
        self._rows: Ints | None = None

    def offer(self, arms: Sequence[str]) -> None:
        """Arms that have had their first events since this scorer was made."""
        if not (self.catalogue or self.crossed):
            self.names, self._rows = self.names.copy(), None  # decisions hold on to the list
            for arm in set(arms) - self.retired:
                insort(self.names, arm)

    def rows_of(self, names: Sequence[str]) -> Ints:
        """Their rows in the terms."""
        if names is self.names and self._rows is not None:
            return self._rows
        rows = np.fromiter(map(self.terms.rows.get, names, repeat(UNSEEN)), np.int64, len(names))
        if names is self.names:
            self._rows = rows
        return rows

    def arm_count(self, candidates: int) -> int:
        return candidates if self.crossed else max(len(self.names), candidates)

    def tuned(self, policy: Policy) -> Policy:
        self.terms.level()
        return policy.tuned(*reward_scale(self.terms.arms.state))

    def answerable(self, requests: Requests, policy: Policy | None = None) -> tuple[Requests, Bools]:
        """The requests without the names that are not on offer, and which still have a candidate.

        A request that the `policy`'s baseline could not answer has none in either group, so they stay alike.
        """
        listed, offered = requests.candidates, self.catalogue.items if self.catalogue else None
        has_own = bool(self.names) and baseline_of(policy) != FIRST
        if listed is None:
            return requests, np.full(len(requests), has_own)
        left = listed
        if offered is not None or not self.retired.isdisjoint(listed.names):
            known = (offered is None or arm in offered or arm in requests.features for arm in listed.names)
            kept = [arm not in self.retired for arm in listed.names]
            left = listed.only(np.fromiter(known, bool) & np.array(kept, bool))
            requests = replace(requests, candidates=left)
        return requests, np.where(listed.sizes > 0, left.sizes > 0, has_own)

    def why_unanswerable(self, policy: Policy) -> str:
        retired = ". Retired arms are not on offer" if self.retired else ""
        return (NO_FIRST if baseline_of(policy) == FIRST else NO_CANDIDATES) + retired

    def estimate(self, contexts: Floats) -> tuple[Floats, Floats]:
        """The mean and width of every arm on offer, for each context: (n, arms)."""
        self.terms.level()
        return self.terms.estimate(contexts, self.rows_of([SHARED] if self.crossed else self.names))

    def choose(
        self, requests: Requests, policy: Policy, top_k: int | None = None, slots: int | None = None
    ) -> Choices:
        """With `slots` each request gets a page, of that size unless it asks for another."""
        requests, answerable = self.answerable(requests, policy)
        if not answerable.all():
            raise BadRecord("no_candidates", self.why_unanswerable(policy))
        count, sizes = len(requests), None
        if slots:
            sizes = (
                np.full(count, slots)
                if requests.slots is None
                else np.where(requests.slots, requests.slots, slots)
            )
        longest = int(requests.candidates.sizes.max(initial=0)) if requests.candidates else 0
        shape = (
            1 if sizes is None else int(sizes.max(initial=1)),
            min(top_k or 0, max(longest, len(self.names))),
        )
        answers, more, by_chooser = Answers(count, *shape), None, {TREATMENT: np.arange(count)}
        if control := policy.control:
            held, more = control.groups(requests.ids, requests.visitors, policy.seed)
            by_chooser = {TREATMENT: np.flatnonzero(~held), baseline_of(policy): np.flatnonzero(held)}
        for chooser, rows in by_chooser.items():
            for lineup in self._lineups(requests, rows):
                for part, outcome in self._outcomes(requests, lineup, policy, chooser, shape):
                    answers.add(part, outcome)
        choices = answers.choices(self.model.events, sizes, more)
        if self.catalogue:
            more = [
                self.with_items(fields, arm)
                for fields, arm in zip(choices.more or [{}] * count, choices.arms, strict=True)
            ]
            choices = replace(choices, more=more)
        return choices

    def with_items(self, fields: Mapping[str, Any], arm: str) -> dict[str, Any]:
        """A decision's further fields, with what the catalogue says of each arm that it shows."""
        assert self.catalogue is not None
        fields = dict(fields)
        for shown in fields.get("slots") or [fields]:
            shown["arm_features"] = self.catalogue.items.get(shown.get("arm", arm))
        return fields | {"catalogue_version": self.catalogue.version}

    def _lineups(self, requests: Requests, rows: Ints) -> Iterator[Lineup]:
        if not self.crossed:
            yield from lineups(requests, rows, self.names)
            return
        for row in rows.tolist():  # each has names of its own
            listed = requests.candidates.of_row(row) if requests.candidates else []
            names, order = self.names, np.arange(len(listed or self.names))
            if listed:
                names, order = sorted(listed), np.array(sorted(range(len(listed)), key=listed.__getitem__))
            codes, one = np.arange(len(names))[None], np.array([row])
            yield Lineup(one, names, codes, order[None], requests.contexts, one, 0)

    def _outcomes(
        self, requests: Requests, lineup: Lineup, policy: Policy, chooser: int, shape: tuple[int, int]
    ) -> Iterator[tuple[Lineup, Outcome]]:
        """By the compiled loops where they can answer and are worth loading, and otherwise by NumPy."""
        count, size = len(lineup.rows), lineup.codes.shape[1]
        rule = policy.rule(self.arm_count(size))
        if (
            rule is None
            or size * sum(shape) > LONGEST_PAGE
            or (policy.uses_totals if self.crossed else self._has_newcomers(lineup.names, requests.features))
            or not loader.compiler.is_worth(count, size, lineup.contexts.shape[1], rule.kind)
        ):
            for part, rated in self._rate(requests, lineup, self.tuned(policy)):
                preferences = -1.0 * part.positions * (chooser == FIRST)
                drawn = rated if chooser == TREATMENT else rated.by(preferences)
                yield part, decided(rated, drawn, requests.ids, *shape)
            return
        board, outcome, todo = Board.of(size, rule.kind), Outcome.of(count, *shape), np.arange(count)
        if self.crossed:
            self._estimate_offer(requests, lineup, board.lines)
        self.terms.spend(count * size)
        rows = lineup.codes if self.crossed else self.rows_of(lineup.names)[lineup.codes]
        contexts = np.ascontiguousarray(lineup.contexts, np.float64).ravel()
        given = (
            np.ascontiguousarray(lineup.origins),
            contexts,
            lineup.each,
            size,
            rows.ravel(),
            lineup.positions.ravel(),
        )
        for drawing in (False, True):  # most choices need no draw, and it costs as much as they do
            if drawing:
                outcome.draws[todo] = policy.draws(requests.ids, lineup.rows[todo], range(shape[0]))
            if len(todo) and (drawing or not (chooser == ANY or policy.always_draws)):
                loader.decide()(
                    self.terms.arms, loader.NO_EVENTS, 0, 0, rule, chooser, board, outcome, todo, *given
                )
                todo = np.flatnonzero(outcome.picks[:, 0] == UNDECIDED)
        assert not len(todo)
        yield lineup, outcome

    def _has_newcomers(self, names: Sequence[str], features: Mapping[str, Features]) -> bool:
        """Items of a hybrid model that have features, and no row in the terms that goes by them."""
        items, rows = self.model.settings.items, self.terms.rows
        if not items or names is self.names:
            return False
        return any(arm not in rows if arm in items.vectors else arm in features for arm in names)

    def rate(self, requests: Requests, policy: Policy, rows: Ints | None = None) -> Iterator[Rated]:
        """Every candidate's rating and probability, for the `rows` of the requests or all of them."""
        policy = self.tuned(policy)
        for lineup in self._lineups(requests, np.arange(len(requests)) if rows is None else rows):
            yield from (rated for _, rated in self._rate(requests, lineup, policy))

    def _rate(self, requests: Requests, whole: Lineup, policy: Policy) -> Iterator[tuple[Lineup, Rated]]:
        arms, size = self.terms.arms, whole.codes.shape[1]
        rows = whole.codes[0] if self.crossed else self.rows_of(whole.names)
        common = whole.each == len(whole.codes) == 1 and not self._has_newcomers(
            whole.names, requests.features
        )
        for lineup in whole.parts(
            max(64, min(1024, _RATED_NUMBERS // size)) if common else _RATED_NUMBERS // size
        ):
            codes = np.broadcast_to(lineup.codes, (len(lineup.rows), size))
            if self.crossed:
                self._estimate_offer(requests, lineup, lines := np.empty((3, size)))
                means, widths = lines[:1], lines[1:2]
            elif common:
                means, widths = self.terms.estimate(lineup.contexts[lineup.origins], rows[codes[0]])
            else:
                means, widths = self._estimate_pairs(lineup, codes, requests.features)
            totals = np.zeros((2, 1, 1))
            if policy.uses_totals and self.crossed:
                totals = self._id_totals[:, None, lines[2].astype(np.int64)]
            elif policy.uses_totals:
                totals = np.array([arms.notes[rows[lineup.codes], place] for place in (WEIGHT, REWARD_SUM)])
            weights, reward_sums = np.broadcast_to(totals, (2, *means.shape))
            count = self.arm_count(size)
            ratings = policy.rate(Estimates(means, widths, weights, reward_sums, arms.state[WEIGHT], count))
            chances = policy.probabilities(ratings, count)
            yield lineup, Rated(lineup.rows, lineup.names, codes, ratings, chances, count, policy)

    @cached_property
    def _id_totals(self) -> Floats:
        """In a shared-only model, an item's weight and reward sum are those of its id's column."""
        if SHARED not in self.model.arms:
            return np.zeros((2, self.crossed))
        triangle = self.model.ledger(SHARED).triangle
        return np.array([np.square(triangle).sum(axis=0), triangle[:, -1] @ triangle])

    def hashed_catalogue(self) -> HashedItems:
        assert self.catalogue is not None
        if self._hashed is None:
            layout, known = self.model.settings.layout, self.catalogue.items
            self._hashed = HashedItems.of([hash_item(layout, arm, known[arm]) for arm in self.names])
        return self._hashed

    def _estimate_offer(self, requests: Requests, lineup: Lineup, out: Floats) -> None:
        assert requests.offers is not None
        (visitor, own), layout = requests.offers[lineup.rows[0]], self.model.settings.layout
        known = self.catalogue.items if self.catalogue else {}
        if lineup.names is self.names:
            items = self.hashed_catalogue()
        else:
            items = HashedItems.of([own.get(a) or hash_item(layout, a, known.get(a)) for a in lineup.names])
        self.estimate_items(visitor, items, lineup.codes[0], out)

    def estimate_items(self, visitor: Hashed, items: HashedItems, places: Ints, out: Floats) -> None:
        """For a shared-only model. Sets three rows of `out`: the means, the widths and the ids' places."""
        from linucb.model.kernels import crossed_estimates

        keys, numbers = map(np.array, visitor)
        crossed_estimates(keys, numbers, *items, places, self.crossed, *self.terms.estimator(SHARED), out)

    def estimator(self, arm: str, features: Mapping[str, Features]) -> Estimator:
        """An item that a hybrid model's table lacks may have brought its features."""
        items = self.model.settings.items
        if items and arm in features and arm not in items.vectors:
            return self.terms.estimator(arm, tuple(items.encode(features[arm])))
        return self.terms.estimator(arm)

    def _estimate_pairs(
        self, lineup: Lineup, codes: Ints, features: Mapping[str, Features]
    ) -> tuple[Floats, Floats]:
        sources = np.broadcast_to(
            lineup.origins[:, None] + lineup.positions * (lineup.each > 1), codes.shape
        ).ravel()
        means, variances = np.empty(codes.size), np.empty(codes.size)
        for code, pairs in groups(codes.ravel()):
            theta, matrix, factored = self.estimator(lineup.names[code], features)
            vectors = lineup.contexts.take(sources[pairs], axis=0)
            products = vectors @ matrix.T
            means[pairs] = vectors @ theta
            variances[pairs] = np.einsum("nd,nd->n", products, products if factored else vectors)
        return means.reshape(codes.shape), np.sqrt(np.maximum(variances, 0.0)).reshape(codes.shape)


def baseline_of(policy: Policy | None) -> int:
    """Who chooses for the control group."""
    return FIRST if policy and policy.control and policy.control.baseline == "first" else ANY
