"""From the user's options, a look at the first records and the resumed model, to a model's settings."""

from collections.abc import Sequence
from dataclasses import replace

from linucb.data.times import as_duration
from linucb.errors import UsageError
from linucb.features.hashing import visitor_fields
from linucb.features.layout import Layout
from linucb.features.settings import Settings
from linucb.io.formats.table import Table
from linucb.io.options import Reading, Training
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.items import catalogue_items, read_items
from linucb.io.parsing.layouts import NeedsRecords as NeedsRecords
from linucb.io.parsing.layouts import crossed_layout, new_layout, usual_length
from linucb.io.parsing.resumed import resumed_settings
from linucb.io.parsing.shown import as_shown, longest_page


def infer_settings(
    training: Training, reading: Reading, sample: Sequence[Table], resumed: Settings | None = None
) -> Settings:
    """Settings that still lack the scaling and the categories, which only a pass over the events can find."""
    sample = _shown(sample, reading, resumed)
    if resumed is None:
        half_life = None if training.half_life is None else as_duration(training.half_life)
        arm_ttl = None if training.arm_ttl is None else as_duration(training.arm_ttl)
        ridge = 1.0 if training.ridge is None else float(training.ridge)
        crossed = training.shared_only or _only_items_have_features(training, sample)
        layout = crossed_layout(training) if crossed else new_layout(training, reading, sample)
        settings = Settings(layout, ridge, half_life, arm_ttl)
    else:
        settings = resumed_settings(training, reading, sample, resumed)
    if training.missing:
        settings = replace(settings, layout=_filling(settings.layout, training.missing, bool(sample)))
    settings = replace(
        settings,
        columns=settings.columns | reading.named_columns,
        rewards=settings.rewards | reading.reward_options,
    )
    if training.hash_dimension and not settings.layout.crossed:
        raise UsageError("--hash-dimension needs --shared-only")
    return with_items(
        settings.with_slots(training.slots or longest_page(sample)), training, reading, new=not resumed
    )


def _filling(layout: Layout, missing: str, has_records: bool) -> Layout:
    if layout.crossed:
        if missing == "mean":
            raise UsageError("a shared-only model takes a missing number for zero, and has no --missing mean")
        return layout
    centres = {name: centre for name, (centre, _) in layout.scaling.items()}
    layout = replace(layout, missing=missing, means=centres | layout.means if missing == "mean" else {})
    if layout.lacks_means and not has_records:
        raise NeedsRecords("--missing mean takes its means from a log: give it to `linucb train` first")
    return layout


def with_items(settings: Settings, training: Training, reading: Reading, *, new: bool = False) -> Settings:
    """A catalogue makes a `new` model a hybrid one, unless it only lists the items."""
    if training.arm_features and (training.catalogue or settings.layout.crossed):
        raise UsageError("--catalogue takes the place of --arm-features, and a shared-only model needs it")
    path = training.arm_features or training.catalogue
    if path is None and training.arm_categorical and not settings.layout.crossed:
        raise UsageError(
            "--arm-categorical names columns of an item table; give one with --catalogue or --arm-features"
        )
    if path is None or settings.layout.crossed:
        return settings
    if training.catalogue and not (
        settings.items or (new and any(catalogue_items(path, settings, reading).values()))
    ):
        return settings
    items = read_items(path, settings, reading, training.arm_categorical, standardize=training.standardize)
    return replace(settings, items=items)


def visitor_names(sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
    """The fields of the first records that a shared-only model takes for the visitor's features."""
    tables = (
        as_shown(next(table.slices(100)), settings, reading) for table in sample if settings.layout.crossed
    )
    return sorted(
        {
            name
            for table in tables
            for record in table.to_records()
            for name in visitor_fields(settings, record)
        }
    )


def _shown(sample: Sequence[Table], reading: Reading, resumed: Settings | None = None) -> list[Table]:
    settings = Settings(Layout(), columns=resumed.columns if resumed else {})
    return [as_shown(table, settings, reading, every_column=True) for table in sample if table.columns]


def _only_items_have_features(training: Training, sample: Sequence[Table]) -> bool:
    """Whether candidates are objects, and neither an option nor a `context` gives another kind of model."""
    named = training.features, training.categorical, training.hashed, training.shared_features
    if any(named) or training.intercept or training.dimension or training.arm_features:
        return False
    return any(table.with_objects("candidates") for table in sample) and not usual_length(sample, "context")


def check_named(sample: Sequence[Table], reading: Reading, options: Sequence[str]) -> None:
    """A column option that fits no file is a mistake, even where a standard column could stand in."""
    sample = _shown(sample, reading)
    for option in options if sample else ():
        column = getattr(reading, option)
        if column is not None and not any(table.find(column) is not None for table in sample):
            raise missing_column(sample[0], column, f"check --{option.replace('_', '-')}")
