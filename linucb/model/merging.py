"""Adding up models that were trained on separate logs."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from linucb.data.inputs import Input
from linucb.data.times import NO_TIME, format_duration, format_time
from linucb.errors import UsageError
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.features.terms.categories import Category, fold
from linucb.features.terms.constants import Positions
from linucb.join.batch import Carried
from linucb.model.gauge import Gauge
from linucb.model.learner import learner_of
from linucb.model.memory import check_memory
from linucb.model.model import Model, check_arm_count
from linucb.model.ranges import NO_RANGES
from linucb.model.refitting import with_learned_prior
from linucb.model.snapshot import Snapshot


def merged(models: Mapping[str, Model], ridge: float | str | None = None) -> tuple[Model, list[str]]:
    """The model of all their events, by the models' names, and warnings where they may share some."""
    (first, model), *others = models.items()
    settings, warnings = model.settings.with_ridge(ridge), []
    for name, other in others:
        _check_fit((first, name), settings, other.settings.with_ridge(ridge))
        settings = _joined(settings, other.settings, name)
    for (one, left), (two, right) in combinations(models.items(), 2):
        warnings += _overlap(f"{one} and {two}", left, right)
    warnings += [
        f"{name} does not list the files of all its events, so any that another has learned too count twice"
        for name, model in models.items()
        if sum(item.length for item in model.inputs) * (model.settings.encoder.positions + 1) < model.events
    ]
    check_memory(len({arm for model in models.values() for arm in model.arms}), settings)
    arms: dict[str, Snapshot] = {}
    learner, alike = learner_of(settings), [model.under(settings) for model in models.values()]
    for arm, snapshot in (pair for model in alike for pair in model.arms.items()):
        arms[arm] = learner.merge(arms[arm], snapshot.ledger) if arm in arms else snapshot
    carried = Carried.concat(Carried.from_text(model.carried) for model in alike if model.carried)
    carried = replace(carried, decisions=carried.decisions.distinct())
    inputs = [item for model in models.values() for item in model.inputs]
    ranges = sum(map(Gauge(settings.encoder).first_ranges, alike), NO_RANGES)
    total = Model(settings, arms.values(), inputs, carried.to_text(), ranges=ranges)
    check_arm_count(len(total.arms))
    return with_learned_prior(total), warnings


def _traits(settings: Settings) -> dict[str, Any]:
    """What two models must have alike. Categories and positions may differ, and the order of columns."""
    encoder, items = settings.encoder, settings.item_encoder
    by_option: dict[str, list[str]] = {}
    for term in encoder.terms:
        if not isinstance(term, Positions):
            by_option.setdefault(term.option, []).append(term.summary)
    return {option: ", ".join(sorted(terms)) for option, terms in by_option.items()} | {
        "ridge": settings.given_ridge,
        "half-life": settings.half_life and format_duration(settings.half_life),
        "--arm-ttl": settings.arm_ttl and format_duration(settings.arm_ttl),
        "scaling": encoder.scaling,
        "--missing": encoder.missing,
        "table of means": encoder.means,
        "item table's features": items.terms and (items.names, items.scaling),
    }


_ADVICE = {
    "--intercept": "; train them alike, with --intercept or --no-intercept",
    "ridge": "; choose one with --ridge",
    "table of means": "; --missing mean fits each model to its own log, so train them with --missing zero",
    "scaling": "; --standardize fits each model to its own log, so train them without it",
}


def _check_fit(names: tuple[str, str], left: Settings, right: Settings) -> None:
    if left.encoder.fitted and right.encoder.fitted and left.encoder.fitted != right.encoder.fitted:
        raise UsageError(
            f"{names[0]} and {names[1]} do not fit: each has an encoding that was fitted to its own log. "
            "Train one model on both logs, or name the terms with --features and --categorical"
        )
    if reason := _spelled_apart(left.encoder, right.encoder):
        raise UsageError(f"{names[0]} and {names[1]} do not fit: {reason}. Train one model on both logs")
    ours, theirs = _traits(left), _traits(right)
    for what in ours | theirs:
        if (own := ours.get(what)) != theirs.get(what):
            raise UsageError(
                f"{names[0]} and {names[1]} do not fit: the {what} is {own or 'none'!s:.120} in one, and "
                f"{theirs.get(what) or 'none'!s:.120} in the other{_ADVICE.get(what, '')}"
            )


def _spelled_apart(left: Encoder, right: Encoder) -> str | None:
    """Why a column would mean one thing in one model, and another in the other."""
    if left.context_columns and right.context_columns and left.context_columns != right.context_columns:
        return "their contexts come from tables with other columns, or in another order"
    terms = [*left.of_kind(Category), *right.of_kind(Category)]
    folded = {term.field for term in terms if term.folded}
    for term in terms:
        if term.field in folded and not term.folded and any(fold(value) != value for value in term.values):
            return f"only one of them takes the spellings of a category of {term.field!r} as one"
    return None


def _joined(settings: Settings, other: Settings, name: str) -> Settings:
    items = settings.items
    if items and other.items:
        for arm, vector in other.items.vectors.items():
            if items.vectors.get(arm, vector) != vector:
                raise UsageError(f"{name} does not fit: its item table has other features for {arm!r}")
        items = Items(items.encoder, items.vectors | other.items.vectors)
    return replace(
        settings,
        encoder=settings.encoder.with_categories_of(other.encoder),
        items=items,
        policy=settings.policy or other.policy,
        retired=tuple(sorted({*settings.retired, *other.retired})),
    ).with_slots(other.encoder.positions + 1)


def _overlap(names: str, left: Model, right: Model) -> list[str]:
    """Raises where the two are known to share events, and gives warnings where they seem to."""
    by_head: dict[str, list[Input]] = {}
    for item in right.inputs:
        by_head.setdefault(item.head, []).append(item)
    warnings = []
    for one in left.inputs:
        for two in by_head.get(one.head, ()):
            if max(one.since, two.since) >= min(one.until, two.until):
                continue
            if _same_log(one, two):
                raise UsageError(f"{names} overlap: both have learned {one.name}, which would count twice")
            warnings.append(f"{names} may overlap: {one.name} and {two.name} start with the same record")
    if left.events and _same_ledgers(left, right):
        raise UsageError(f"{names} overlap: they have learned the same events, which would count twice")
    if left.newest == right.newest != NO_TIME:
        warnings.append(f"{names} may overlap: the newest event of each is at {format_time(left.newest)}")
    return warnings[:3]


def _same_log(one: Input, two: Input) -> bool:
    """Of two with the same first record: they have the same bytes, or the same opening records."""
    (content, _, opening), theirs = (item.digest.partition("+")[0].partition("-") for item in (one, two))
    return content == theirs[0] or bool(opening and opening == theirs[2])


def _same_ledgers(left: Model, right: Model) -> bool:
    pairs = ((left.arms[arm].ledger, right.arms[arm].ledger) for arm in left.arms)
    return left.arms.keys() == right.arms.keys() and all(
        one.totals() == two.totals() and np.array_equal(one.triangle, two.triangle) for one, two in pairs
    )
