"""A model's coefficients, and the differences between its categories, with intervals in the reward's unit.

A width takes the rewards' noise to be 1. Here the noise is estimated from the ledgers' residuals, so that
a coefficient's covariance is noise² · A⁻¹, as in Bayesian linear regression with the ridge as its prior.

The one-hot features of a column add up to the intercept, so the events fix only the differences between their
coefficients. Likewise an item's own θ can stand in for β, so the events fix only what the two make together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtri, stdtrit

from linucb.data.arrays import Bools, Floats
from linucb.features.encoder import Encoder
from linucb.model.ledger import solve
from linucb.model.model import Model

LEVEL = 0.95


class Ellipse(NamedTuple):
    """The points `centre + axes @ u` for every unit vector u."""

    centre: Floats  # (2,)
    axes: Floats  # (2, 2)

    @property
    def reach(self) -> Floats:
        return np.asarray(np.linalg.norm(self.axes, axis=1))


@dataclass(frozen=True, eq=False)
class Coefficients:
    values: Floats  # (n,)
    root: Floats  # (rows, n): the covariance is rootᵀ root
    freedom: float  # the degrees of freedom of the noise's estimate

    @property
    def margins(self) -> Floats:
        """Half of each 95% interval."""
        return np.asarray(stdtrit(self.freedom, (1 + LEVEL) / 2) * np.linalg.norm(self.root, axis=0))

    @property
    def strengths(self) -> Floats:
        """Above 1, the interval leaves out zero."""
        return np.abs(self.values) / np.maximum(self.margins, np.finfo(float).tiny ** 0.5)

    def first(self, count: int) -> "Coefficients":
        return Coefficients(self.values[:count], self.root[:, :count], self.freedom)

    def ellipse(self, pair: Sequence[int]) -> Ellipse:
        """The joint 95% region of two coefficients."""
        radius = (2 * fdtri(2, self.freedom, LEVEL)) ** 0.5
        upper = np.asarray(np.linalg.qr(self.root[:, list(pair)], mode="r"))
        return Ellipse(self.values[list(pair)], radius * upper.T)


class Fit(NamedTuple):
    arms: dict[str, Coefficients]  # over the arm's own features; with an item table, its share of β too
    shared: Coefficients | None
    noise: float | None  # pooled over the arms; None where no residual can tell
    residual_squares: float


def fit(model: Model) -> Fit:
    own, penalty = model.settings.encoder.own, model.settings.penalty
    estimators, squares, freedoms, residual_squares = {}, {}, {}, 0.0
    for arm in model.arms:
        weights, root = estimators[arm] = model.estimator(arm)
        ledger = model.ledger(arm)
        rows, theta = ledger.triangle[:, :-1], model.shared.theta(arm) if model.shared else weights
        residual = float(np.sum((ledger.triangle[:, -1] - rows @ weights) ** 2))
        residual_squares += residual
        # The ridge's term widens the intervals by what it has pulled the coefficients towards zero.
        squares[arm] = residual + penalty.of(theta)
        # A weight may or may not stand for that many events; the lesser count errs on the wide side.
        freedoms[arm] = max(0.0, min(ledger.count, ledger.weight) - float(np.sum((rows @ root.T) ** 2)))
    total = sum(squares.values()) + (
        float(penalty.precisions[own:] @ model.shared.beta**2) if model.shared else 0.0
    )
    freedom = max(1.0, sum(freedoms.values()))
    pooled = total / freedom or 1.0
    arms = {}
    for arm, (weights, root) in estimators.items():
        # An arm that has had no click yet has no residuals, which is no sign that it is known exactly.
        variance = max(pooled, squares[arm] / max(1.0, freedoms[arm]))
        arms[arm] = Coefficients(weights[:own], variance**0.5 * root[:, :own], freedom)
    shared = None
    if model.shared:
        shared = Coefficients(model.shared.beta, pooled**0.5 * model.shared.factor.T, freedom)
    return Fit(arms, shared, pooled**0.5 if total else None, residual_squares)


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
        penalty = model.settings.penalty
        for start in range(0, len(arms), _ARMS_AT_ONCE):
            part, owns, shareds = slice(start, start + _ARMS_AT_ONCE), [], []
            for arm, vector in zip(arms[part], vectors[part], strict=True):
                solution = solve(model.ledger(arm).triangle, own, penalty)
                owns.append(np.square(within @ solution.factor).sum(axis=1))
                crossed = np.kron(vector, within @ solution.a_inv * penalty.precisions[:own])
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
