"""What snapshots become: a mean and a width for any context. The kinds of model differ here."""

from linucb.features.settings import Catalogue
from linucb.model.model import Model
from linucb.model.posteriors.disjoint import Posterior
from linucb.model.posteriors.forgetting import ForgettingPosterior
from linucb.model.posteriors.hybrid import HybridPosterior
from linucb.model.posteriors.shared_only import SharedOnlyPosterior

__all__ = ["Posterior", "posterior_of"]


def posterior_of(
    model: Model, previous: Posterior | None = None, catalogue: Catalogue | None = None
) -> Posterior:
    """The arms that `previous` has are not solved again."""
    settings, kind = model.settings, Posterior
    if settings.shared_only:
        kind = SharedOnlyPosterior
    elif settings.shared_count:
        kind = HybridPosterior
    elif settings.half_life and not settings.prior:
        kind = ForgettingPosterior
    return kind(model.with_items(catalogue), previous, catalogue)
