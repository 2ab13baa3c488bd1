"""Learning the prior from the ledgers, by empirical Bayes: one variance for each group of features."""

from collections.abc import Sequence

import numpy as np

from linucb.data.arrays import Floats, factorize
from linucb.features.settings import CONSTANT, Prior, Settings
from linucb.features.terms.automatic import BASIS
from linucb.model.ledger import Ledger

_ROUNDS = 10
_MOST_NUMBERS = 2**20  # of the ledgers that it looks at; more arms would add nothing
_LEAST_NOISE = 0.05  # of the rewards' variance: a model that has made no mistake yet may still make one
_DOUBT = 0.5  # how many well-determined coefficients the first guess at a variance counts for
_BASIS_GUESS = 0.1  # of the others': curves and interactions have to earn their place


def due_at(prior: Prior | None) -> float:
    """It is learned again whenever the events have doubled."""
    return max(4, 2 * prior.events) if prior else float("inf")


def is_due(prior: Prior | None, events: int) -> bool:
    return events >= due_at(prior)


def learned_prior(settings: Settings, ledgers: Sequence[Ledger]) -> Prior:
    """The result does not depend on the unit of the rewards."""
    own, events = settings.encoder.own, sum(ledger.count for ledger in ledgers)
    ledgers = [ledger for ledger in ledgers if ledger.weight > 0]
    if len(ledgers) > (most := max(8, _MOST_NUMBERS // own**2)):
        ledgers = sorted(ledgers, key=lambda ledger: ledger.count)
        ledgers = [ledgers[place] for place in np.linspace(len(ledgers) - 1, 0, most).astype(int)]
    triangles = [ledger.triangle[:, [*range(own), -1]] for ledger in ledgers]
    grams = np.array([triangle.T @ triangle for triangle in triangles]).reshape(-1, own + 1, own + 1)
    weight, total = sum(ledger.weight for ledger in ledgers), sum(ledger.reward_sum for ledger in ledgers)
    if not (squares := float(grams[:, -1, -1].sum())):
        return Prior(events=events)
    count = sum(ledger.count for ledger in ledgers)
    names, groups = factorize(settings.encoder.groups[:own])
    sizes = np.bincount(groups, np.einsum("kii->i", grams)[:own]) / weight  # the mean of ‖x‖² in each group
    sizes = np.maximum(sizes, 0.5 if settings.encoder.fitted else 1e-9 * sizes.max())
    # Half a typical reward more keeps a run of equal ones from passing for certainty.
    typical = min(squares / max(abs(total), 1e-300), (squares * count / weight) ** 0.5)
    mean = (total / weight * count + np.copysign(typical, total) / 2) / (count + 1)
    variance = max((squares / weight * count + typical**2 / 2) / (count + 1) - mean**2, 1e-6 * mean**2)
    guess = min(mean**2, variance) / (len(names) * sizes)
    guess *= np.where(np.isin(names, BASIS), _BASIS_GUESS, 1.0)
    constant = np.array(names)[groups] == CONSTANT
    noise, spreads, centre = variance, np.sqrt(guess * variance / (len(names) * sizes)), 0.0
    for _ in range(_ROUNDS):
        precisions = noise / spreads[groups]
        centre, deviations, determined, residual = _posterior(grams, precisions, constant, mean)
        noise = (residual * count / weight + variance) / max(count - determined.sum() + 1, 1.0)
        noise = max(noise, _LEAST_NOISE * variance)
        evidence = np.bincount(groups, determined) + _DOUBT
        spreads = (np.bincount(groups, deviations) + _DOUBT * guess) / evidence
    by_group = dict(zip(names, (noise / spreads).tolist(), strict=True))
    return Prior(tuple(sorted(by_group.items())), centre, events)


def _posterior(
    grams: Floats, precisions: Floats, constant: Floats, mean: float
) -> tuple[float, Floats, Floats, float]:
    """The constant's best prior mean. Over all arms: each coefficient's squared distance from its prior
    mean, how far the events determine it, and the squared residuals."""
    from scipy.linalg.lapack import dpotrf, dtrtri

    own = len(precisions)
    diagonals, thetas, pulls = np.empty((3, len(grams), own))
    for arm, gram in enumerate(grams):
        matrix = gram[:own, :own] + np.diag(precisions + 1e-12 * np.diagonal(gram)[:own])
        root = dtrtri(dpotrf(matrix, lower=True)[0], lower=True)[0]  # A⁻¹ = rootᵀ root
        diagonals[arm] = np.einsum("ij,ij->j", root, root)
        thetas[arm], pulls[arm] = np.array([gram[:own, -1], precisions * constant]) @ root.T @ root
    determined = np.maximum(1 - precisions * diagonals, 0.0).sum(axis=0)
    centre = float(thetas.sum(axis=0) @ constant / max(determined @ constant, 1e-300))
    centre = float(np.clip(centre, min(0.0, 2 * mean), max(0.0, 2 * mean)))
    thetas += centre * pulls
    fits = np.column_stack([thetas, -np.ones(len(grams))])
    residual = max(0.0, float((fits[:, None] @ grams @ fits[:, :, None]).sum()))
    return centre, np.square(thetas - centre * constant).sum(axis=0), determined, residual
