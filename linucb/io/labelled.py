"""A labelled table, read as a bandit whose arms are its classes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from linucb.data.events import Events
from linucb.errors import LinUCBError, UsageError
from linucb.evaluation.simulation import Labelled
from linucb.features.columns import CATEGORY, NUMBER, TAGS, UNUSED
from linucb.features.settings import Settings
from linucb.io.formats.split import Split
from linucb.io.in_memory import Loader
from linucb.io.kinds import Kind
from linucb.io.options import Reading, Training
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.contexts import coded
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.schema import infer_settings
from linucb.io.parsing.terms import is_automatic
from linucb.io.parsing.warnings import class_warnings
from linucb.io.reader import Log
from linucb.io.sampling import fitted_settings
from linucb.model.model import check_arm_count
from linucb.report.description import columns_of

# In a table this long, a column in which most values occur once holds no categories.
_ENOUGH_ROWS = 50


class _LabelKind(Kind):
    """Rows as events whose arm is their label, and which have no reward."""

    def __init__(self, label: str) -> None:
        self._label = label

    def block(self, parser: Parser, split: Split) -> Events:
        if parser.reading.has_range:
            parser.keep_range(parser.timestamps(required=True))
        labels = parser.texts(parser.table.find(self._label))
        parser.reject(labels.is_null().to_numpy(), "missing_label", "the row has no label")
        contexts, zeros = parser.contexts()[0], np.zeros(len(labels))
        unknown, notes = np.full(len(labels), np.nan), parser.early_records(labels, {})
        return Events(*coded(labels), contexts, unknown, zeros, zeros.astype(np.int64), notes=notes).take(
            parser.live
        )

    def options(self) -> Sequence[str]:
        return "id_column", "time_column"


def read_labelled(
    path: str, label: str, reading: Reading, training: Training, loader: Loader
) -> Labelled | None:
    """None if no row is left. Where `training` names no column, every other column is a feature."""
    log = Log(path, _LabelKind(label), reading, whole=True)
    log.refuse_if_empty("rows")
    filled = [table for table in log.sample if len(table)]
    if not any(table.find(label) for table in filled):
        raise missing_column(filled[0], label, "check --label-column")
    settings = _settings(log, label, training, loader)
    blocks, settings = loader.load(log, settings, training.standardize)
    if not blocks:
        return None
    rows = Events.concat(blocks)
    classes, codes = np.unique(rows.arms, return_inverse=True)
    _check_classes(classes.tolist(), len(rows), label)
    loader.tally.warnings += class_warnings(classes.tolist())
    return Labelled(settings, classes.tolist(), codes, rows.contexts)


def _settings(log: Log, label: str, training: Training, loader: Loader) -> Settings:
    # These rows are no events, so a column named `weight` is a feature like any other.
    roles = replace(log.reading, arm_column=label, reward_column="", weight_column="", propensity_column="")
    filled, plain = [table for table in log.sample if len(table)], replace(training, intercept=False)
    if is_automatic(plain, filled):
        settings = infer_settings(plain, roles, filled)
        settings = replace(settings, columns=settings.columns | {"weight": "", "propensity": ""})
        settings = fitted_settings(settings, log.listing.paths, log.kind, log.reading)
        by_kind = defaultdict(list)
        for column in columns_of(settings):
            by_kind[column["kind"]].append(column["column"])
            if column["kind"] == UNUSED:
                loader.tally.warnings.append(
                    f"the column {column['column']!r:.60} is {column['description']}"
                )
        if by_kind.keys() <= {UNUSED}:
            raise UsageError(f"the table has no column of features beside {label!r}")
        if not (training.standardize or training.intercept):
            return settings
        # Those options are about named terms, so the columns that were found are taken as they are.
        named = {"features": by_kind[NUMBER], "categorical": by_kind[CATEGORY] + by_kind[TAGS]}
        training = replace(training, use=(), ignore=(), **named)  # type: ignore[arg-type]
    return replace(infer_settings(training, roles, filled), columns={})


def _mostly_distinct(distinct: int, rows: int) -> bool:
    return rows >= _ENOUGH_ROWS and 2 * distinct > rows


def _check_classes(classes: Sequence[str], rows: int, label: str) -> None:
    if len(classes) == 1:
        raise LinUCBError(f"every row's {label!r} is {classes[0]!r:.60}, so there is nothing to choose")
    if _mostly_distinct(len(classes), rows):
        raise UsageError(
            f"{label!r} has {len(classes):,} values in {rows:,} rows, so it holds no classes; "
            "check --label-column"
        )
    check_arm_count(len(classes))
