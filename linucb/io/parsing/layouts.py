"""The layout of features that the user's options and the first records ask for."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from linucb.data.decisions import CONTROL_FIELDS, DECIDED_FIELDS, ITEM_FIELDS, KEPT_PREFIX
from linucb.data.values import ROW_NUMBERS, plain_name
from linucb.errors import BadRecord, UsageError
from linucb.features.encoding import PER_CANDIDATE
from linucb.features.hashing import DEFAULT_DIMENSION
from linucb.features.layout import Layout
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading, Training
from linucb.io.parsing.columns import OWN_FIELDS, missing_column
from linucb.io.parsing.lists import listed
from linucb.io.parsing.shown import longest_page


class NeedsRecords(UsageError):
    """The options leave the features open, and there is no record to take them from."""


def new_layout(training: Training, reading: Reading, sample: Sequence[Table]) -> Layout:
    numeric, categorical, hashed, shared = feature_columns(training, reading, sample)
    context = 0 if numeric else training.dimension or usual_length(sample, "context")
    shared_context = training.shared_dimension or usual_length(sample, "shared_context")
    if not (context or numeric or categorical or hashed or (sample and training.intercept)):
        cure = "name the feature columns with --features and --categorical"
        if not sample:
            raise NeedsRecords(f"give the length of a context with --dimension, or {cure}")
        if any(table.find("context") for table in sample):
            raise UsageError(f"no record's context is a list of numbers, such as [0.5, 1]; otherwise {cure}")
        raise missing_column(sample[0], "context", cure)
    vocabularies: dict[str, list[str]] = {column: [] for column in categorical}
    return Layout(context, numeric, vocabularies, hashed, training.intercept, shared_context, shared)


def crossed_layout(training: Training) -> Layout:
    for option in ("hashed", "standardize", "shared_features", "dimension", "shared_dimension"):
        if getattr(training, option):
            raise UsageError(
                f"a shared-only model hashes all that it is given, and takes no --{option.replace('_', '-')}"
            )
    visitor = [*training.features, *training.categorical] if training.features else []
    labels = [*training.categorical, *training.arm_categorical]
    visitor, labels = (
        sorted({plain_name(name).replace("[", "[[]") for name in names}) for names in (visitor, labels)
    )
    return Layout(crossed=training.hash_dimension or DEFAULT_DIMENSION, visitor=visitor, labels=labels)


def feature_columns(
    training: Training, reading: Reading, sample: Sequence[Table]
) -> tuple[list[str], list[str], dict[str, int], list[str]]:
    """Numeric, categorical, hashed and shared columns. A pattern takes only what has no other use."""
    for column, buckets in training.hashed.items():
        if buckets < 1:
            raise UsageError(f"--hashed {column} needs 1 bucket or more")
    roles = {plain_name(reading.named_columns.get(name, name)): name for name in COLUMN_OPTIONS}
    given = {
        "hashed": list(training.hashed),
        "categorical": list(training.categorical),
        "shared-features": list(training.shared_features),
        "features": list(training.features),
    }
    for option, names in given.items():
        for name in names:
            if (role := roles.get(plain_name(name))) in ("arm", "reward"):
                raise UsageError(f"{name!r} holds the {role}, so it cannot also be in --{option}")
    taken = {*roles, *(plain_name(name) for names in given.values() for name in names)}
    taken |= {"candidates", *PER_CANDIDATE, *PER_CANDIDATE.values()}
    if training.slots or longest_page(sample) > 1:
        taken |= {"slot", *ITEM_FIELDS}
    found = {}
    for option, names in given.items():
        found[option] = {c: name for name in names for c in _expand(name, option, sample, taken)}
        taken |= set(map(plain_name, found[option]))
    own = Counter(c for option in ("hashed", "categorical", "features") for c in found[option])
    for column, count in own.items():
        if count > 1:
            raise UsageError(f"{column!r} may be in only one of --features, --categorical and --hashed")
    hashed = {column: training.hashed[pattern] for column, pattern in found["hashed"].items()}
    return list(found["features"]), list(found["categorical"]), hashed, list(found["shared-features"])


def _expand(name: str, option: str, sample: Sequence[Table], taken: set[str]) -> list[str]:
    if any(table.find(name) is not None for table in sample) or not (sample or "*" in name):
        return [name]
    if not sample:
        raise NeedsRecords(f"there are no records yet to match --{option} {name!r}; name each column")
    pattern = plain_name(name).replace("[", "[[]")
    matches: list[str] = []
    for table in sample:
        # Files may spell a column differently, but `x` and `X` in one file are two columns.
        known = taken | set(map(plain_name, matches))
        matches += [
            column
            for column in _request_columns(table, nested="." in name)
            if fnmatchcase(plain_name(column), pattern)
            and plain_name(column) not in known
            and not column.startswith(ROW_NUMBERS)
        ]
    if not matches:
        raise missing_column(sample[0], name, f"check --{option}")
    return matches


def _request_columns(table: Table, *, nested: bool) -> list[str]:
    """Of our own decisions, the columns that their requests had. A score is not a feature."""
    columns = table.leaves() if nested else table.columns
    if not table.holds_decisions:
        return columns
    control = CONTROL_FIELDS if "control_share" in table.columns else ()
    kept = {KEPT_PREFIX + name: name for name in (*OWN_FIELDS, *DECIDED_FIELDS, *control)}
    added = ITEM_FIELDS if "catalogue_version" in table.columns else ()
    return [kept.get(c, c) for c in columns if KEPT_PREFIX + c not in kept and c not in added]


def usual_length(sample: Sequence[Table], field: str) -> int:
    """The commonest length, so that one bad first record does not set it. 0 if no record has the field."""
    lengths: Counter[int] = Counter()
    for table in sample:
        for name in (field, PER_CANDIDATE[field]):
            column = table.find(name)
            for value in [] if column is None else table.values(column, np.arange(min(len(table), 1000))):
                with suppress(BadRecord):
                    vector: Any = listed(value)
                    if name != field and isinstance(vector, list) and vector:
                        vector = vector[0]
                    if isinstance(vector, list) and vector:
                        lengths[len(vector)] += 1
    return lengths.most_common(1)[0][0] if lengths else 0
