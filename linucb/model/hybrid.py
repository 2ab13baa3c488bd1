"""Hybrid LinUCB: the coefficients β that all arms share, solved from the arms' ledgers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.features.settings import Settings
from linucb.model.ledger import Ledger, Solution, absorb, solve


class Parts(NamedTuple):
    """What β needs of an arm, or of several along a first axis."""

    theta: Floats  # (dimension,): the arm's coefficients for β = 0
    root: Floats  # (own, own): W, with A⁻¹ = WᵀW
    coupling: Floats  # (inputs, dimension): gives what the arm's own features leave of β's inputs
    item: Floats  # (item features,)


class Shared:
    """β with its uncertainty, and what they make of each arm.

    Crossed features are an arm's constant item vector times its context, so the ledger need not hold
    them: its own columns stand in, and `_lift` spreads them over β. Learning then costs no more than
    in a disjoint model.
    """

    def __init__(self, ledgers: Mapping[str, Ledger], settings: Settings) -> None:
        # Slow to import, and only a hybrid model needs them.
        from scipy.linalg import solve_triangular
        from scipy.linalg.lapack import dtrtri

        self._settings = settings
        encoder = settings.encoder
        # The places of the context that β sees: the shared features, then the own ones to be crossed.
        self._inputs = np.r_[encoder.own : encoder.dimension, 0 : encoder.own if settings.items else 0]
        self._columns = np.r_[0 : encoder.own, self._inputs, -1]
        self._solutions = {arm: self._solve(ledger) for arm, ledger in ledgers.items()}
        self._unseen = self._solve(Ledger.empty(encoder.dimension))
        contributions = (
            np.column_stack([self._lift(solution.remainder[:, :-1], arm), solution.remainder[:, -1]])
            for arm, solution in sorted(self._solutions.items())
        )
        # β may be thousands long. Starting from its ridge spares a second decomposition of that size.
        joint = absorb(
            np.diag(np.append(np.sqrt(settings.penalty.precisions[encoder.own :]), 0.0)), contributions
        )
        self.beta: Floats = solve_triangular(joint[:-1, :-1], joint[:-1, -1])
        self.factor: Floats = dtrtri(joint[:-1, :-1])[0]  # β's covariance is factor @ factor.T
        self.residual = float(joint[-1, -1] ** 2)  # the least value of the ridge regression's loss

    def _solve(self, ledger: Ledger) -> Solution:
        return solve(ledger.triangle[:, self._columns], self._settings.encoder.own, self._settings.penalty)

    def _item(self, arm: str, item: Floats | None = None) -> Floats:
        items = self._settings.items
        if items and (vector := items.vectors.get(arm, item)) is not None:
            return np.asarray(vector, np.float64)
        return np.zeros(items.encoder.dimension if items else 0)

    def _lift(self, inputs: Floats, arm: str) -> Floats:
        """Takes rows of inputs to the arm's shared features."""
        plain = self._settings.encoder.dimension - self._settings.encoder.own
        crossed = self._item(arm)[:, None] * inputs[:, None, plain:]
        return np.hstack([inputs[:, :plain], crossed.reshape(len(inputs), -1)])

    def parts(self, arm: str, item: Floats | None = None) -> Parts:
        """`item` holds the encoded features of an arm that is not in the item table."""
        encoder, solution = self._settings.encoder, self._solutions.get(arm, self._unseen)
        theta, coupling = np.zeros(encoder.dimension), np.eye(encoder.dimension)[self._inputs]
        theta[: encoder.own] = solution.theta
        coupling[:, : encoder.own] -= solution.coupling.T
        return Parts(theta, solution.factor.T, coupling, self._item(arm, item))

    def theta(self, arm: str) -> Floats:
        solution = self._solutions[arm]
        inputs = lowered(self.beta[None], self._item(arm), len(solution.theta))[0]
        return np.asarray(solution.theta - solution.coupling @ inputs)

    def estimator(self, arm: str, item: Floats | None = None) -> tuple[Floats, Floats]:
        """w and W such that an encoded context v has the mean wᵀv and the width ‖W v‖."""
        parts = self.parts(arm, item)
        return parts.theta + through(parts, self.beta[None])[0], folded(parts, self.factor.T)


def lowered(rows: Floats, item: Floats, own: int) -> Floats:
    """Rows as long as β, as rows over its inputs: (..., rows, inputs) for (..., item features)."""
    plain, shape = rows.shape[1] - item.shape[-1] * own, (*item.shape[:-1], len(rows))
    direct = np.broadcast_to(rows[:, :plain], (*shape, plain))
    if not item.shape[-1]:
        return direct
    crossed = np.tensordot(item, rows[:, plain:].reshape(len(rows), -1, own), (-1, 1))
    return np.concatenate([direct, crossed], axis=-1)


def through(parts: Parts, rows: Floats) -> Floats:
    """Rows as long as β, as rows over the arm's context: (..., rows, dimension)."""
    return lowered(rows, parts.item, parts.root.shape[-1]) @ parts.coupling


def folded(parts: Parts, shared_root: Floats) -> Floats:
    """One triangle W for the whole width ‖W v‖, where β's covariance is shared_rootᵀ shared_root."""
    own, dimension = parts.root.shape[-1], parts.theta.shape[-1]
    stacked = np.zeros((*parts.theta.shape[:-1], own + len(shared_root), dimension))
    stacked[..., :own, :own], stacked[..., own:, :] = parts.root, through(parts, shared_root)
    return np.asarray(np.linalg.qr(stacked, mode="r"), np.float64)
