"""The rare points at which a model changes its encoding or its prior. Between them it only steps."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import orjson

from linucb.data.events import RECORD, Events
from linucb.features.cells import flatten
from linucb.features.fitting import Sample, as_shared_only, fit
from linucb.features.settings import Prior, Settings
from linucb.model.model import Model
from linucb.model.prior import is_due, learned_prior


def with_learned_prior(model: Model) -> Model:
    """The model itself, unless its prior is due to be learned again."""
    if not is_due(model.settings.prior, model.events):
        return model
    prior = learned_prior(model.settings, [model.ledger(arm) for arm in model.arms])
    return model.under(replace(model.settings, prior=prior))


def refit_at(settings: Settings) -> float:
    """At how many records the encoding is to be fitted again."""
    term = settings.encoder.fitted
    return max(1, 2 * term.fitted_on) if term and not term.final else float("inf")


def early_events(model: Model) -> list[Events]:
    """Those that an encoding which is not final keeps, so that they can be learned again under the next."""
    return [snapshot.early for snapshot in model.arms.values() if snapshot.early is not None]


def sample_of(blocks: Iterable[Events], offered: int = 0) -> Sample:
    blocks = [block for block in blocks if RECORD in block.notes]
    records = [orjson.loads(text) for block in blocks for text in block.notes[RECORD]]
    items = {record["arm"]: flatten(record["item"]) for record in records if record["item"]}
    return Sample.of(
        [flatten(record["visitor"]) for record in records],
        arms=[record["arm"] for record in records],
        rewards=np.concatenate([[], *(block.rewards for block in blocks)]),
        items=list(items.values()),
        offered=offered,
    )


def refitted(
    model: Model, blocks: Iterable[Events] | None = None, offered: int = 0, *, final: bool = False
) -> Model:
    """With its encoding fitted again, if that is due, and its early events learned again.

    It is fitted to those events, or else to these `blocks`, whose rewards are NaN if they are not known yet.
    """
    settings, encoder = model.settings, model.settings.encoder
    if not (term := encoder.fitted) or term.final:
        return model
    early = early_events(model)
    sample = sample_of(early if blocks is None else blocks, offered)
    if sum(map(len, early)) < model.events:  # some cannot be learned again
        encoder = encoder.with_terms(replace(t, final=True) if t is term else t for t in encoder.terms)
    elif final or sample.count >= refit_at(settings):
        shares = any(sample.items) and not (model.events or settings.arm_ttl)
        encoder = fit(as_shared_only(encoder) if shares else encoder, sample, final=final)
    else:
        return model
    return with_learned_prior(
        model.under(replace(settings, encoder=encoder, prior=settings.prior and Prior()))
    )
