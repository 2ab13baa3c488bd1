"""From the user's options, a look at the first records and the resumed model, to a model's settings."""

from collections.abc import Sequence
from dataclasses import replace

from linucb.data.times import as_duration
from linucb.errors import UsageError
from linucb.features.encoder import Encoder
from linucb.features.fitting import unfitted
from linucb.features.settings import Settings
from linucb.io.formats.table import Table
from linucb.io.options import Reading, Training
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.items import catalogue_items, read_items
from linucb.io.parsing.resumed import resumed_settings
from linucb.io.parsing.shown import as_shown, longest_page
from linucb.io.parsing.terms import NeedsRecords as NeedsRecords
from linucb.io.parsing.terms import is_automatic, new_encoder
from linucb.policy.policy import policy_for, remembered


def infer_settings(
    training: Training, reading: Reading, sample: Sequence[Table], resumed: Settings | None = None
) -> Settings:
    """Settings that still lack the scaling and the categories, which only a pass over the events can find."""
    sample = _shown(sample, reading, resumed)
    if resumed is None:
        half_life = None if training.half_life is None else as_duration(training.half_life)
        arm_ttl = None if training.arm_ttl is None else as_duration(training.arm_ttl)
        encoder = (
            _unfitted(training, reading, sample)
            if is_automatic(training, sample)
            else new_encoder(training, reading, sample)
        )
        ridge = "auto" if training.ridge is None and (encoder.fitted or encoder.cross) else training.ridge
        settings = Settings(encoder, 1.0, half_life, arm_ttl).with_ridge(ridge)
    else:
        settings = resumed_settings(training, reading, sample, resumed)
    if training.missing:
        settings = replace(settings, encoder=_filling(settings.encoder, training.missing, bool(sample)))
    settings = replace(
        settings,
        columns=settings.columns | reading.named_columns,
        rewards=settings.rewards | reading.reward_options,
        policy=remembered(settings.policy, training.policy),
    )
    policy_for(settings.policy, {})  # a model must not remember what no scorer can use
    if training.no_intercept and (settings.encoder.fitted or settings.shared_only):
        raise UsageError("an automatic or shared-only model always has a constant; leave out --no-intercept")
    if training.hash_dimension and not settings.shared_only:
        raise UsageError("--hash-dimension needs --shared-only")
    return with_items(
        settings.with_slots(training.slots or longest_page(sample)), training, reading, new=not resumed
    )


def _unfitted(training: Training, reading: Reading, sample: Sequence[Table]) -> Encoder:
    """Shared-only where items have features, or are very many."""
    items = (
        catalogue_items(training.catalogue, Settings(columns=reading.named_columns), reading)
        if training.catalogue
        else None
    )
    shared = training.shared_only or any(table.with_objects("candidates") for table in sample)
    return unfitted(training.use, training.ignore, items, shared, training.hash_dimension)


def _filling(encoder: Encoder, missing: str, has_records: bool) -> Encoder:
    if encoder.fitted:  # which takes any gap
        return encoder
    if encoder.cross:
        if missing == "mean":
            raise UsageError("a shared-only model takes a missing number for zero, and has no --missing mean")
        return encoder
    centres = {name: centre for name, (centre, _) in encoder.scaling.items()}
    encoder = replace(encoder, missing=missing, means=centres | encoder.means if missing == "mean" else {})
    if encoder.lacks_means and not has_records:
        raise NeedsRecords("--missing mean takes its means from a log: give it to `linucb train` first")
    return encoder


def with_items(settings: Settings, training: Training, reading: Reading, *, new: bool = False) -> Settings:
    """A catalogue makes a `new` model a hybrid one, unless it only lists the items."""
    if training.arm_features and (training.catalogue or settings.shared_only):
        raise UsageError("--catalogue takes the place of --arm-features, and a shared-only model needs it")
    path = training.arm_features or training.catalogue
    if path is None and training.arm_categorical and not settings.shared_only:
        raise UsageError(
            "--arm-categorical names columns of an item table; give one with --catalogue or --arm-features"
        )
    if path is None or settings.shared_only:
        return settings
    if training.catalogue and not (
        settings.items or (new and any(catalogue_items(path, settings, reading).values()))
    ):
        return settings
    items = read_items(
        path,
        settings,
        reading,
        training.arm_categorical,
        standardize=training.standardize,
        raw=bool(training.catalogue),
    )
    return replace(settings, items=items)


def _shown(sample: Sequence[Table], reading: Reading, resumed: Settings | None = None) -> list[Table]:
    settings = Settings(columns=resumed.columns if resumed else {})
    return [as_shown(table, settings, reading, every_column=True) for table in sample if table.columns]


def check_named(sample: Sequence[Table], reading: Reading, options: Sequence[str]) -> None:
    """A column option that fits no file is a mistake, even where a standard column could stand in."""
    sample = _shown(sample, reading)
    for option in options if sample else ():
        column = getattr(reading, option)
        if column is not None and not any(table.find(column) is not None for table in sample):
            raise missing_column(sample[0], column, f"check --{option.replace('_', '-')}")
