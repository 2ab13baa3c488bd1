"""Differences between categories, in the reward's unit.

The one-hot features of a column add up to the intercept, so the events fix only the differences between their
coefficients. Likewise an item's own θ can stand in for β, so the events fix only what the two make together.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from linucb.data.arrays import Bools, Floats
from linucb.evaluation.uncertainty import Coefficients, Fit
from linucb.features.encoder import Encoder
from linucb.model.ledger import solve
from linucb.model.model import Model

_ARMS_AT_ONCE = 64


class Effects(NamedTuple):
    """How the items with one feature differ from the others, for one kind of visitor."""

    names: list[tuple[str, str]]  # the items and the visitors
    sizes: Coefficients

    def to_json(self) -> list[dict[str, Any]]:
        rows = zip(self.names, self.sizes.values.tolist(), self.sizes.margins.tolist(), strict=True)
        return [
            {
                "items": items,
                "visitors": visitors,
                "value": value,
                "low": value - margin,
                "high": value + margin,
            }
            for (items, visitors), value, margin in rows
        ]


class Contrasts:
    def __init__(self, model: Model, fit: Fit) -> None:
        self._model, self._fit, self._encoder = model, fit, model.settings.encoder
        self._average = _average_context(model)
        self.apply = len(_one_hot(self._encoder)) + self._encoder.intercept > 1  # to an arm's coefficients

    @property
    def distinct(self) -> Bools:
        """Marks an arm's coefficients, but for the first of two categories, which mirrors the second."""
        marks = np.ones(self._encoder.own, bool)
        marks[[places[0] for places in _one_hot(self._encoder) if len(places) == 2 and self.apply]] = False
        return marks

    def of_arm(self, arm: str) -> Coefficients:
        """Its coefficients, with each category against the others, and the intercept for their mix."""
        found, encoder = self._fit.arms[arm], self._encoder
        if not self.apply:
            return found
        values, root = found.values.copy(), found.root.copy()
        for places in _one_hot(encoder):
            shares = self._average[places]
            for new, old in ((values, found.values), (root, found.root)):
                new[..., places] = _against_others(old[..., places], shares)
                if encoder.intercept:
                    new[..., encoder.own - 1] += old[..., places] @ shares
        return Coefficients(values, root, found.freedom)

    def of_items(self) -> Effects | None:
        """For a model with an item table, over the items that it has seen, each as often as it was shown."""
        model, items, own = self._model, self._model.settings.items, self._encoder.own
        if items is None or model.shared is None:
            return None
        arms = [arm for arm in model.arms if arm in items.vectors and model.ledger(arm).weight > 0]
        vectors = np.array([items.vectors[arm] for arm in arms])
        weights = np.array([model.ledger(arm).weight for arm in arms])
        if len(arms) < 2 or not (by_item := dict(_item_contrasts(items.encoder, vectors, weights))):
            return None
        if not (by_visitor := dict(self._visitors())):
            return None
        across, within = np.array(list(by_item.values())), np.array(list(by_visitor.values()))
        values = across @ np.array([self._fit.arms[arm].values for arm in arms]) @ within.T
        # Given β the arms are independent, and all of them move with β.
        variances, moves = np.zeros(values.shape), np.zeros((*values.shape, len(model.shared.beta)))
        ridge = model.settings.ridge
        for start in range(0, len(arms), _ARMS_AT_ONCE):
            part, owns, shareds = slice(start, start + _ARMS_AT_ONCE), [], []
            for arm, vector in zip(arms[part], vectors[part], strict=True):
                solution = solve(model.ledger(arm).triangle, own, ridge)
                owns.append(np.square(within @ solution.factor).sum(axis=1))
                crossed = np.kron(vector, ridge * within @ solution.a_inv)
                shareds.append(np.hstack([-within @ solution.coupling, crossed]))
            variances += np.square(across[:, part]) @ np.array(owns)
            moves += np.tensordot(across[:, part], np.array(shareds), 1)
        variances += np.square(moves @ model.shared.factor).sum(axis=2)
        spreads = (self._fit.noise or 1.0) * np.sqrt(variances).reshape(1, -1)
        names = [(item, visitor) for item in by_item for visitor in by_visitor]
        return Effects(names, Coefficients(values.ravel(), spreads, self._fit.arms[arms[0]].freedom))

    def _visitors(self) -> Iterator[tuple[str, Floats]]:
        encoder, average = self._encoder, self._average
        if average.any():
            yield "all", average
        for places in _one_hot(encoder):
            for place in (place for place in places if 0 < average[place] < 1 - 1e-9):
                context = average.copy()
                context[places], context[place] = 0.0, 1.0
                yield encoder.names[place], context
        for place in (place for place in encoder.numeric_places if place < encoder.own):
            yield f"per unit of {encoder.names[place]}", _unit(encoder, place, encoder.own)


def _one_hot(encoder: Encoder) -> list[list[int]]:
    return [
        list(range(places.start, places.stop))
        for term, places in encoder.placed
        if term.one_hot and term.size
    ]


def _average_context(model: Model) -> Floats:
    """Over all events. The ledgers know a number's mean only by its product with something constant."""
    encoder = model.settings.encoder
    constant = [encoder.own - 1] if encoder.intercept else next(iter(_one_hot(encoder)), [])
    sums, counts, weight = np.zeros(encoder.own), np.zeros(encoder.own), 0.0
    for ledger in map(model.ledger, model.arms):
        columns = ledger.triangle[:, : encoder.own]
        sums += columns[:, constant].sum(axis=1) @ columns
        counts += np.square(columns).sum(axis=0)
        weight += ledger.weight
    for places in _one_hot(encoder):
        sums[places] = counts[places]
    return sums / (weight or 1.0)


def _against_others(values: Floats, shares: Floats) -> Floats:
    """Along the last axis, each less the weighted mean of the others; 0 where they have no weight."""
    others = shares.sum() - shares
    gaps = values * shares.sum() - (values @ shares)[..., None]
    return np.asarray(np.divide(gaps, others, out=np.zeros_like(gaps), where=others > 1e-12))


def _unit(encoder: Encoder, place: int, size: int) -> Floats:
    """The step in the encoded features that one of the user's own units makes."""
    step = np.zeros(size)
    step[place] = 1 / encoder.scaling.get(encoder.names[place], (0.0, 1.0))[1]
    return step


def _item_contrasts(encoder: Encoder, vectors: Floats, weights: Floats) -> Iterator[tuple[str, Floats]]:
    """Weights over the items. They hold the table's other columns equal, where the items allow that."""
    shares = weights / weights.sum()
    means = shares @ vectors
    centred = np.sqrt(shares)[:, None] * (vectors - means)
    varies = np.ptp(vectors, axis=0) > 0
    sizes = np.where(varies, np.linalg.norm(centred, axis=0), np.inf)
    design = centred / sizes
    inverse = np.linalg.pinv(design, rcond=1e-7)
    steps = {
        p: (f"per unit of {encoder.names[p]}", _unit(encoder, p, len(means))) for p in encoder.numeric_places
    }
    for places in _one_hot(encoder):
        for place, row in zip(places, _against_others(np.eye(len(places)), means[places]).T, strict=True):
            steps[place] = encoder.names[place], np.zeros(len(means))
            steps[place][1][places] = row
    for place, (name, step) in steps.items():
        if varies[place]:
            wanted = step / sizes
            found = wanted @ inverse
            if not np.allclose(found @ design, wanted, atol=1e-6 * np.abs(wanted).max()):
                found = design[:, place] * wanted[place]
            yield name, found * np.sqrt(shares)
