"""What the options of a run change in the model that it resumes. Only what the ledger makes exact may."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from linucb.data.times import as_duration, format_duration
from linucb.data.values import plain_name
from linucb.errors import UsageError
from linucb.features.changes import added_and_dropped, dropped_features, moved, sources, with_categories_of
from linucb.features.layout import Layout
from linucb.features.settings import Items, Settings
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading, Training
from linucb.io.parsing.items import read_items
from linucb.io.parsing.layouts import crossed_layout, feature_columns, usual_length


def resumed_settings(
    training: Training, reading: Reading, sample: Sequence[Table], old: Settings
) -> Settings:
    """The settings that a model with the `old` ones goes on with. What is not given stays."""
    half_life = None if training.half_life is None else as_duration(training.half_life)
    ages = [value and format_duration(value) for value in (half_life, old.half_life)]
    _same("half-life", ages[0], ages[1])
    _same("--shared-only", training.shared_only, bool(old.layout.crossed))
    _same("--hash-dimension", training.hash_dimension, old.layout.crossed)
    dropped = set(map(plain_name, training.drop_features))
    layout = _crossed(training, old.layout) if old.layout.crossed else _named(training, reading, sample, old)
    layout = _without(layout, dropped, old.layout)
    if not (layout.own or layout.categorical):
        raise UsageError("cannot resume: that would drop every feature of the model")
    items = _extended_items(training, reading, old) if training.extend_items else old.items
    return replace(
        old,
        layout=layout,
        items=items and _items_without(items, dropped),
        ridge=old.ridge if training.ridge is None else float(training.ridge),
        arm_ttl=old.arm_ttl if training.arm_ttl is None else as_duration(training.arm_ttl),
    )


def changes(old: Settings, new: Settings, training: Training) -> list[str]:
    """What to tell the user. New categories and positions are too usual for that."""
    before, after, notices = _columns(old), _columns(new), []
    if added := [column for column in after if column not in before]:
        scale = ", and is not standardized" if old.layout.scaling else ""
        notices.append(f"adding {_some(added)} to the model; each was 0 in the earlier events{scale}")
    if of_items := added_and_dropped(*(s.items.layout if s.items else Layout() for s in (old, new)))[0]:
        notices.append(f"adding the items' {_some(of_items)} to the model, for the earlier events too")
    if dropped := dropped_features(old, new):
        notices.append(f"dropping {_some(dropped)}; the file that is replaced is kept for `linucb rollback`")
    known = {*map(plain_name, [*before, *(old.items.layout.columns if old.items else ())])}
    if unknown := [name for name in training.drop_features if plain_name(name) not in known]:
        notices.append(f"warning: the model has no {_some(unknown)} to drop")
    if old.ridge != new.ridge:
        notices.append(f"changing the ridge from {old.ridge:g} to {new.ridge:g}")
    return notices


def _columns(settings: Settings) -> list[str]:
    layout = settings.layout
    return [
        *(layout.names[place] for place in layout.scalable_places),
        *layout.categorical,
        *layout.hashed,
        *layout.visitor,
        *["intercept"] * layout.intercept,
    ]


def _some(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:8]) + f" and {len(names) - 8:,} more" * (len(names) > 8)


def _inexact(change: str) -> UsageError:
    return UsageError(f"cannot resume: {change}. For that, train a new model from the logs")


def _same(what: str, given: Any, remembered: Any, advice: str = "") -> None:
    if given and given != remembered:
        raise _inexact(f"the model's {what} is {remembered or 'none'}, and this run's is {given}{advice}")


def _crossed(training: Training, old: Layout) -> Layout:
    """A field may be added. What one has added to the hashed features cannot be taken out again."""
    given = crossed_layout(training)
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
        _same("--categorical", given.labels, old.labels)
    return replace(old, visitor=sorted(visitor), labels=sorted({*old.labels, *given.labels}))


def _named(training: Training, reading: Reading, sample: Sequence[Table], old: Settings) -> Layout:
    """An option that is given again lists all of its columns, so one that it leaves out is dropped."""
    layout, named = old.layout, old.columns | reading.named_columns
    reading = replace(reading, **{COLUMN_OPTIONS[name]: column for name, column in named.items()})  # type: ignore[arg-type]
    given = [*training.features, *training.categorical, *training.hashed, *training.shared_features]
    # The model's own columns count as present, since today's file or a JSON record may leave one out.
    known = [*layout.columns, *(name for name in given if not sample and "*" not in name)]
    spelled = {plain_name(column): column for column in reversed(known)}
    own = Table.of_records([dict.fromkeys(reversed(spelled.values()))], "the model:", [1])
    numeric, categorical, hashed, shared = feature_columns(training, reading, [*sample, own])

    def listed(found: Iterable[str], before: Iterable[str]) -> list[str]:
        """Those that stay keep their order and spelling, and new ones follow."""
        wanted, had = {*map(plain_name, found)}, {*map(plain_name, before)}
        staying = [column for column in before if not wanted or plain_name(column) in wanted]
        return staying + [column for column in found if plain_name(column) not in had]

    _same("--intercept", training.intercept, layout.intercept, ", but earlier events would have had 1 for it")
    _same("--standardize", training.standardize, bool(layout.scaling))
    if numeric and layout.context:
        _same("--features", numeric, None, ", which would take the place of its `context`")
    buckets = {plain_name(column): size for column, size in hashed.items()}
    for column, size in layout.hashed.items():
        _same(f"--hashed {column}", buckets.get(plain_name(column)), size)
    new = replace(
        layout,
        context=layout.context and _length("context", training.dimension, layout.context, sample),
        shared_context=_length("shared_context", training.shared_dimension, layout.shared_context, sample),
        numeric=listed(numeric, layout.numeric),
        categorical={c: layout.categorical.get(c, []) for c in listed(categorical, layout.categorical)},
        hashed={c: layout.hashed.get(c) or hashed[c] for c in listed(hashed, layout.hashed)},
        shared=listed(shared, layout.shared),
    )
    before, after = _roles(layout), _roles(new)
    for column in before.keys() & after.keys():
        if not after[column] <= before[column]:
            was, now = (
                " and ".join(sorted(roles)) for roles in (before[column], after[column] - before[column])
            )
            raise _inexact(
                f"{column!r} is in the model's {was}, and its earlier values cannot be put in {now}"
            )
    return new


def _length(field: str, asked: int | None, old: int, sample: Sequence[Table]) -> int:
    """Longer or shorter lists are more often a wrong file than a wish, so a change must be asked for."""
    if not asked:
        option = "--dimension" if field == "context" else "--shared-dimension"
        advice = f"; {option} adds or drops entries at its end, and no others can change"
        _same(f"{field.replace('_', ' ')} length", usual_length(sample, field), old, advice)
    return asked or old


def _roles(layout: Layout) -> dict[str, set[str]]:
    roles: dict[str, set[str]] = {}
    options = "--features", "--categorical", "--hashed", "--shared-features"
    parts = layout.numeric, list(layout.categorical), list(layout.hashed), layout.shared
    for option, columns in zip(options, parts, strict=True):
        for column in columns:
            roles.setdefault(plain_name(column), set()).add(option)
    return roles


def _without(layout: Layout, dropped: set[str], old: Layout) -> Layout:
    """Less the `dropped` columns, and the scaling and the mean of whatever has gone."""
    for column in old.hashed:
        if plain_name(column) in dropped or column not in layout.hashed:
            raise _inexact(f"{column!r} is a hashed feature, which cannot be dropped")
    layout = replace(
        layout,
        numeric=[column for column in layout.numeric if plain_name(column) not in dropped],
        categorical={c: values for c, values in layout.categorical.items() if plain_name(c) not in dropped},
        intercept=layout.intercept and "intercept" not in dropped - {*map(plain_name, layout.columns)},
        shared=[column for column in layout.shared if plain_name(column) not in dropped],
    )
    scalable = {layout.names[place] for place in layout.scalable_places}
    return replace(
        layout,
        scaling={name: pair for name, pair in layout.scaling.items() if name in scalable},
        means={name: mean for name, mean in layout.means.items() if name in scalable},
    )


def _extended_items(training: Training, reading: Reading, old: Settings) -> Items:
    """With the table's new columns and categories, which are 0 for an item that it no longer lists."""
    if not (path := training.arm_features or training.catalogue) or old.layout.crossed:
        raise UsageError("--extend-items needs an item table, and a model that is not shared-only")
    items = old.items or Items(Layout(), {})
    found = read_items(path, replace(old, items=None), reading, training.arm_categorical).layout
    known, before = {*map(plain_name, items.layout.columns)}, items.layout
    categorical = {c: values for c, values in found.categorical.items() if plain_name(c) not in known}
    layout = replace(
        before,
        numeric=[*before.numeric, *(column for column in found.numeric if plain_name(column) not in known)],
        categorical=before.categorical | categorical,
    )
    return _items_under(items, with_categories_of(layout, found))


def _items_without(items: Items, dropped: set[str]) -> Items | None:
    layout = _without(items.layout, dropped, items.layout)
    return _items_under(items, layout) if layout.dimension else None


def _items_under(items: Items, layout: Layout) -> Items:
    if layout == items.layout:
        return items
    places = sources(items.layout, layout)
    return Items(layout, {arm: moved(np.array(row), places).tolist() for arm, row in items.vectors.items()})
