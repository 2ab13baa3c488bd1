"""What may be wrong with a model, as far as its ledgers can tell."""

from collections.abc import Iterator, Sequence

import numpy as np

from linucb.evaluation.uncertainty import Fit
from linucb.model.ledger import absorb
from linucb.model.model import Model

_NAMES_SHOWN = 5
_DOMINANT_SHARE = 0.9
_UNEVEN_SIZES = 1000.0
_PARALLEL = 1 - 1e-6  # the cosine between two columns
_ENOUGH_EVENTS = 100


def warnings(model: Model, fit: Fit) -> list[str]:
    if not model.arms:
        return ["the model has learned nothing yet, so every request must list its candidates"]
    return [*model.warnings(), *_of_arms(model), *_of_features(model), *_of_rewards(model, fit)]


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(f"“{name[:60]}”" for name in names[:_NAMES_SHOWN])
    return shown + (f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else "")


def _of_arms(model: Model) -> Iterator[str]:
    settings, arms = model.settings, model.arms
    if settings.shared_only:
        return
    if len(arms) == 1:
        yield "there is only one arm, so there is nothing to choose; check --arm-column"
    elif model.events >= _ENOUGH_EVENTS:
        busiest = max(arms, key=lambda arm: arms[arm].count)
        if (share := arms[busiest].count / model.events) > _DOMINANT_SHARE:
            yield f"the arm {_some([busiest])} has {share:.1%} of the events; the others are hardly explored"
    thin = [arm for arm in arms if arms[arm].count < settings.encoder.own]
    if thin and not settings.encoder.fitted:  # whose features are a basis, held by a learned prior
        yield (
            f"arms with fewer events than the {settings.encoder.own:,} features are mostly a guess: "
            + _some(thin)
        )
    if settings.half_life and (
        gone := [a for a in arms if model.ledger(a).weight < 1 <= arms[a].ledger.weight]
    ):
        yield f"idle arms have been forgotten down to less than one event, and score as new: {_some(gone)}"
    if settings.items and (unlisted := [arm for arm in arms if arm not in settings.items.vectors]):
        yield f"arms that are not in the item table share nothing through it: {_some(unlisted)}"


def _of_features(model: Model) -> Iterator[str]:
    encoder = model.settings.encoder
    ledgers = [snapshot.ledger for snapshot in model.arms.values()]
    columns = absorb(np.zeros_like(ledgers[0].triangle), (ledger.triangle for ledger in ledgers))[:, :-1]
    sizes, names = np.linalg.norm(columns, axis=0), encoder.names
    numbers = encoder.numeric_places
    if unused := [names[place] for place in numbers if sizes[place] == 0]:
        kind = "never varied" if encoder.scaling else "were always zero"
        yield f"features that {kind} teach nothing: {_some(unused)}"
    used = np.array([place for place in numbers if sizes[place] > 0], np.int64)
    if not len(used):
        return
    typical = sizes[used] / sum(ledger.weight for ledger in ledgers) ** 0.5
    if typical.max() > _UNEVEN_SIZES * min(1.0, typical.min()):
        large, small = int(typical.argmax()), int(typical.argmin())
        other = f", and {_some([names[used[small]]])} {typical[small]:.3g}" if small != large else ""
        yield (
            f"the features are badly scaled: {_some([names[used[large]]])} is typically "
            f"{typical[large]:.3g}{other}. One ridge and one alpha cannot suit that; use --standardize"
        )
    units = columns[:, used] / sizes[used]
    # A shared feature may well repeat an arm's own one: that is how arms borrow from each other.
    same_kind = (used[:, None] < encoder.own) == (used < encoder.own)
    pairs = np.argwhere(np.triu((np.abs(units.T @ units) > _PARALLEL) & same_kind, 1))
    if len(pairs) and model.events >= _ENOUGH_EVENTS:
        twins = [f"{names[used[i]][:28]} and {names[used[j]][:28]}" for i, j in pairs]
        yield f"features that move as one split their coefficient arbitrarily: {_some(twins)}"


def _of_rewards(model: Model, fit: Fit) -> Iterator[str]:
    ledgers = [ledger for arm in model.arms if (ledger := model.ledger(arm)).weight > 0]
    if not ledgers:
        yield "every event had the weight 0, so nothing was learned; check --weight-column"
        return
    weight = sum(ledger.weight for ledger in ledgers)
    squares = sum(float(np.sum(ledger.triangle[:, -1] ** 2)) for ledger in ledgers)
    mean = sum(ledger.reward_sum for ledger in ledgers) / weight
    if squares - weight * mean**2 <= 1e-12 * squares:
        yield f"every reward is {mean:.4g}, so no arm can be better; check --reward-column and the join"
        return
    if model.events < _ENOUGH_EVENTS:
        return
    has_intercept = model.settings.encoder.intercept or model.settings.shared_only
    around_averages = squares - sum(ledger.reward_sum**2 / ledger.weight for ledger in ledgers)
    if fit.residual_squares > 1.05 * around_averages + 1e-3 * squares and not has_intercept:
        yield "the model fits its own events worse than each arm's average does; add --intercept"
