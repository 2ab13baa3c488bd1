"""What the options of a run change in the model that it resumes. Only what the ledger makes exact may."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from linucb.data.times import as_duration, format_duration
from linucb.data.values import plain_name
from linucb.errors import UsageError
from linucb.features.changes import added, dropped_features, moved, sources
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.features.term import Term
from linucb.features.terms.automatic import Fitted
from linucb.features.terms.categories import Category, HashedField
from linucb.features.terms.constants import Intercept
from linucb.features.terms.cross import Cross
from linucb.features.terms.numbers import Vector
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading, Training
from linucb.io.parsing.items import read_items
from linucb.io.parsing.terms import asked_terms, cross_term, named_terms, usual_length


def resumed_settings(
    training: Training, reading: Reading, sample: Sequence[Table], old: Settings
) -> Settings:
    """The settings that a model with the `old` ones goes on with. What is not given stays."""
    half_life = None if training.half_life is None else as_duration(training.half_life)
    ages = [value and format_duration(value) for value in (half_life, old.half_life)]
    _same("half-life", ages[0], ages[1])
    cross, dropped = old.encoder.cross, set(map(plain_name, training.drop_features))
    _same("--shared-only", training.shared_only, bool(cross))
    _same("--hash-dimension", training.hash_dimension, cross and cross.dimension)
    if old.encoder.fitted:
        encoder = _automatic(training, old.encoder)
    elif cross:
        encoder = _without(old.encoder, [_crossed(training, cross), *old.encoder.terms[1:]], dropped)
    else:
        encoder = _without(old.encoder, _named(training, reading, sample, old), dropped)
    if not (encoder.own or encoder.categories):
        raise UsageError("cannot resume: that would drop every feature of the model")
    items = _extended_items(training, reading, old) if training.extend_items else old.items
    return replace(
        old,
        encoder=encoder,
        items=items and _items_without(items, dropped),
        arm_ttl=old.arm_ttl if training.arm_ttl is None else as_duration(training.arm_ttl),
    ).with_ridge(training.ridge)


def changes(old: Settings, new: Settings, training: Training) -> list[str]:
    """What to tell the user. New categories and positions are too usual for that."""
    before, after, notices = _columns(old), _columns(new), []
    if gained := [column for column in after if column not in before]:
        scale = ", and is not standardized" if old.encoder.scaling else ""
        notices.append(f"adding {_some(gained)} to the model; each was 0 in the earlier events{scale}")
    if of_items := added(old.item_encoder, new.item_encoder):
        notices.append(f"adding the items' {_some(of_items)} to the model, for the earlier events too")
    if dropped := dropped_features(old, new):
        notices.append(f"dropping {_some(dropped)}; the file that is replaced is kept for `linucb rollback`")
    known = {*map(plain_name, [*before, *old.item_encoder.columns])}
    if unknown := [name for name in training.drop_features if plain_name(name) not in known]:
        notices.append(f"warning: the model has no {_some(unknown)} to drop")
    if old.given_ridge != new.given_ridge:
        was, now = ("auto" if s.prior else f"{s.ridge:g}" for s in (old, new))
        notices.append(f"changing the ridge from {was} to {now}")
    return notices


def _columns(settings: Settings) -> list[str]:
    if settings.encoder.fitted:
        return []
    cross = settings.encoder.cross
    return [*(name for name, _, _ in settings.encoder.features), *(cross.visitor if cross else ())]


def _some(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:8]) + f" and {len(names) - 8:,} more" * (len(names) > 8)


def _inexact(change: str) -> UsageError:
    return UsageError(f"cannot resume: {change}. For that, train a new model from the logs")


def _same(what: str, given: Any, remembered: Any, advice: str = "") -> None:
    if given and given != remembered:
        raise _inexact(f"the model's {what} is {remembered or 'none'}, and this run's is {given}{advice}")


def _automatic(training: Training, old: Encoder) -> Encoder:
    """Its columns are mixed into features that they share, so none can be taken out."""
    (term,) = old.of_kind(Fitted)
    if asked_terms(training) or training.drop_features or training.dimension:
        raise _inexact("the model's encoding is automatic, so its terms cannot be named or dropped")
    _same("--use", list(map(plain_name, training.use)), list(term.use))
    _same("--ignore", list(map(plain_name, training.ignore)), list(term.ignore))
    return old


def _crossed(training: Training, old: Cross) -> Cross:
    """A field may be added. What one has added to the hashed features cannot be taken out again."""
    given = cross_term(training)
    kept = set() if training.categorical else {*old.visitor} & {*old.labels}
    visitor = {*given.visitor, *kept} if given.visitor else {*old.visitor}
    new = visitor - {*old.visitor}
    if training.drop_features or not visitor >= {*old.visitor} or (new and not old.visitor):
        fields = ", ".join(old.visitor) or "all the visitor's fields"
        raise _inexact(
            f"a shared-only model has hashed its features together ({fields}), so none can be dropped"
        )
    labels = {*given.labels} - new
    if not labels <= {*old.labels} or (labels and labels != {*old.labels}):
        _same("--categorical", list(given.labels), list(old.labels))
    return replace(old, visitor=tuple(sorted(visitor)), labels=tuple(sorted({*old.labels, *given.labels})))


def _key(term: Term) -> tuple[str, str, str]:
    return term.option, term.kind, plain_name(term.field)


def _named(training: Training, reading: Reading, sample: Sequence[Table], old: Settings) -> list[Term]:
    """An option that is given again lists all of its columns, so one that it leaves out is dropped.

    Those that stay keep their order and spelling, and new ones follow.
    """
    encoder, named = old.encoder, old.columns | reading.named_columns
    reading = replace(reading, **{COLUMN_OPTIONS[name]: column for name, column in named.items()})  # type: ignore[arg-type]
    # The model's own columns count as present, since today's file or a JSON record may leave one out.
    known = [*encoder.columns, *(t.field for t in asked_terms(training) if not sample and "*" not in t.field)]
    spelled = {plain_name(column): column for column in reversed(known)}
    own = Table.of_records([dict.fromkeys(reversed(spelled.values()))], "the model:", [1])
    given = {_key(term): term for term in named_terms(training, reading, [*sample, own])}
    before, options = {_key(term): term for term in encoder.terms}, {term.option for term in given.values()}

    _same(
        "--intercept", training.intercept, encoder.intercept, ", but earlier events would have had 1 for it"
    )
    if training.no_intercept and encoder.intercept and "intercept" not in training.drop_features:
        raise UsageError("cannot resume: the model has a constant; --drop-features intercept takes it out")
    _same("--standardize", training.standardize, bool(encoder.scaling))
    if context := encoder.length_of("context"):
        numbers = [term.field for term in given.values() if term.option == "--features"]
        _same("--features", numbers, None, ", which would take the place of its `context`")
        context = _length("context", training.dimension, context, sample)
    for hashed in encoder.of_kind(HashedField):
        _same(f"--hashed {hashed.field}", given.get(_key(hashed), hashed).size, hashed.size)
    new = [term for key, term in given.items() if key not in before]
    for term in new:
        column = plain_name(term.field)
        if was := sorted({option for option, _, field in before if field == column}):
            raise _inexact(
                f"{column!r} is in the model's {' and '.join(was)}, "
                f"and its earlier values cannot be put in {term.option}"
            )
    shared = _length("shared_context", training.shared_dimension, encoder.length_of("shared_context"), sample)
    staying = [
        t
        for key, t in before.items()
        if not isinstance(t, Vector) and (key in given or t.option not in options)
    ]
    columns = encoder.context_columns if context == encoder.length_of("context") else ()
    return [
        Vector("context", length=context, columns=columns),
        Vector("shared_context", True, shared),
        *staying,
        *new,
    ]


def _length(field: str, asked: int | None, old: int, sample: Sequence[Table]) -> int:
    """Longer or shorter lists are more often a wrong file than a wish, so a change must be asked for."""
    if not asked:
        option = "--dimension" if field == "context" else "--shared-dimension"
        advice = f"; {option} adds or drops entries at its end, and no others can change"
        _same(f"{field.replace('_', ' ')} length", usual_length(sample, field), old, advice)
    return asked or old


def _without(old: Encoder, terms: Sequence[Term], dropped: set[str]) -> Encoder:
    """With these terms, less those of the `dropped` columns."""
    columns = {plain_name(term.field) for term in terms if term.named}
    kept = [term for term in terms if not (term.named and plain_name(term.field) in dropped)]
    if "intercept" in dropped - columns:
        kept = [term for term in kept if not isinstance(term, Intercept)]
    for term in old.of_kind(HashedField):
        if term not in kept:
            raise _inexact(f"{term.field!r} is a hashed feature, which cannot be dropped")
    return old.with_terms(kept)


def _extended_items(training: Training, reading: Reading, old: Settings) -> Items:
    """With the table's new columns and categories, which are 0 for an item that it no longer lists."""
    if not (path := training.arm_features or training.catalogue) or old.shared_only:
        raise UsageError("--extend-items needs an item table, and a model that is not shared-only")
    items = old.items or Items(Encoder(), {})
    raw = bool(training.catalogue) and all(term.folded for term in items.encoder.of_kind(Category))
    found = read_items(path, replace(old, items=None), reading, training.arm_categorical, raw=raw).encoder
    known = {*map(plain_name, items.encoder.columns)}
    new = found.with_terms(term for term in found.terms if plain_name(term.field) not in known)
    had = items.encoder
    missing = new.missing if raw and not old.items else had.missing
    means = had.means | new.means if missing == "mean" else {}
    encoder = Encoder([*had.terms, *new.terms], had.scaling | new.scaling, missing, means)
    return _items_under(items, encoder.with_categories_of(found))


def _items_without(items: Items, dropped: set[str]) -> Items | None:
    encoder = _without(items.encoder, items.encoder.terms, dropped)
    return _items_under(items, encoder) if encoder.dimension else None


def _items_under(items: Items, encoder: Encoder) -> Items:
    if encoder == items.encoder:
        return items
    places = sources(items.encoder, encoder)
    return Items(encoder, {arm: moved(np.array(row), places).tolist() for arm, row in items.vectors.items()})
