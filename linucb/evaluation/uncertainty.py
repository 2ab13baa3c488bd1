"""A model's coefficients with intervals in the rewards' own units.

A width takes the rewards' noise to be 1. Here the noise is estimated from the ledgers' residuals, so that
a coefficient's covariance is noise² · A⁻¹, as in Bayesian linear regression with the ridge as its prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtri, stdtrit

from linucb.data.arrays import Floats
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
    own, ridge = model.settings.encoder.own, model.settings.ridge
    estimators, squares, freedoms, residual_squares = {}, {}, {}, 0.0
    for arm in model.arms:
        weights, root = estimators[arm] = model.estimator(arm)
        ledger = model.ledger(arm)
        rows, theta = ledger.triangle[:, :-1], model.shared.theta(arm) if model.shared else weights
        residual = float(np.sum((ledger.triangle[:, -1] - rows @ weights) ** 2))
        residual_squares += residual
        # The ridge's term widens the intervals by what it has pulled the coefficients towards zero.
        squares[arm] = residual + ridge * float(theta @ theta)
        # A weight may or may not stand for that many events; the lesser count errs on the wide side.
        freedoms[arm] = max(0.0, min(ledger.count, ledger.weight) - float(np.sum((rows @ root.T) ** 2)))
    total = sum(squares.values()) + (ridge * float(np.sum(model.shared.beta**2)) if model.shared else 0.0)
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
