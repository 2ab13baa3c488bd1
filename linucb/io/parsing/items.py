"""Item tables, with a row of features for each arm: a hybrid model's, and a catalogue."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from linucb.data.limits import MAX_FEATURES
from linucb.data.values import ROW_NUMBERS, TOTAL_WORDS, Features, as_arm, is_gap, plain_name
from linucb.errors import BadRecord, LinUCBError, UsageError
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.features.statistics import Statistics, fitted, measuring
from linucb.io import files
from linucb.io.formats.table import Table
from linucb.io.listing import list_files
from linucb.io.options import Reading
from linucb.io.parsing.cells import typed_records
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.parser import Parser

NUMBER_LIKE = re.compile(r"[-+(]?[$€£]?\s?\d[\d.,\s']*([eE][-+]?\d{1,3})?\s?[%$€£)]?|[-+]?[.,]\d+")


def read_items(
    path: str,
    settings: Settings,
    reading: Reading,
    categorical: Sequence[str] = (),
    *,
    standardize: bool = False,
) -> Items:
    """The table's items, added to those that `settings` already has and encoded as they were.

    A column that mostly holds numbers is numeric, unless `categorical` names it. Others are one-hot.
    """
    records, places, reading = _rows(path, settings, reading.for_items())
    table = Table.of_records(records, f"{path}:", range(len(records)))
    finder = Parser(table, settings, reading, strict=True)
    key = finder.field("arm", required=True)
    encoder = settings.items.encoder if settings.items else _fit(finder, key, categorical, standardize)

    parser = Parser(table, Settings(encoder), reading, strict=True)
    arms = parser.texts(key)
    parser.reject(arms.is_null().to_numpy(), "missing_arm", "the row names no arm")
    matrix, _ = parser.contexts()
    for fault in parser.rejected():
        cure = ". If that column holds categories, name it in --arm-categorical"
        raise LinUCBError(
            f"the item table has a bad record at {places[np.argmin(parser.live)]}: {fault.message}"
            + (cure if fault.reason in ("not_a_number", "missing_value") else "")
        )
    vectors: dict[str, list[float]] = {}
    for arm, vector in zip(arms, matrix.tolist(), strict=True):
        if vectors.setdefault(arm, vector) != vector:
            raise LinUCBError(f"the item table {path} has two different rows for {arm!r}")
    return Items(encoder, {**settings.item_vectors, **vectors})


def catalogue_items(path: str, settings: Settings, reading: Reading) -> dict[str, Features]:
    """Each item's features, as a candidate object would carry them."""
    records, places, reading = _rows(path, settings, reading.for_items())
    table = Table.of_records(records, f"{path}:", range(len(records)))
    key = str(Parser(table, settings, reading, strict=True).field("arm", required=True))
    encoder = settings.items.encoder if settings.items else settings.encoder
    spelled = {table.find(name): name for name in settings.item_encoder.columns}
    columns = {c: spelled.get(c, c) for c in table.columns if c != key and not c.startswith(ROW_NUMBERS)}
    items: dict[str, Features] = {}
    for place, record in zip(places, typed_records(table, encoder, reading, key), strict=True):
        features = {
            name: record[column] for column, name in columns.items() if record.get(column) is not None
        }
        try:
            arm = as_arm(record.get(key))
        except BadRecord as fault:
            raise LinUCBError(f"the item table has a bad record at {place}: {fault}") from None
        if items.setdefault(arm, features) != features:
            raise LinUCBError(f"the item table {path} has two different rows for {arm!r}")
    return items


def _rows(
    path: str, settings: Settings, reading: Reading
) -> tuple[list[Mapping[str, Any]], list[str], Reading]:
    """The records, where each stands, and how to read their numbers."""
    records: list[Mapping[str, Any]] = []
    places: list[str] = []
    decimal = reading.decimal
    for part in files.tables(list_files(path).paths, reading):
        Parser(part, settings, reading, strict=True).field("arm", required=True)
        for _, broken in part.broken:
            raise LinUCBError(f"the item table has a bad record at {broken.source}: {broken.message}")
        records += part.to_records()
        decimal = "," if part.decimal_comma else decimal
        places += part.sources(np.arange(len(part))).tolist()
        if len(part) > 1 and _is_totals(records[-1]):
            del records[-1], places[-1]
    if not records:
        raise UsageError(f"the item table {path} has no rows")
    return records, places, replace(reading, decimal=decimal)


def _is_totals(row: Mapping[str, Any]) -> bool:
    """Whether its only text is a word such as `Total`, beside sums and empty cells."""
    cells = [str(cell).strip() for cell in row.values() if not is_gap(cell)]
    words = [cell for cell in cells if cell and not NUMBER_LIKE.fullmatch(cell)]
    return len(words) == 1 and words[0].lower().removesuffix(":") in TOTAL_WORDS


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether half the cells look like numbers. Then the rest are mistakes to report, not categories."""
    return 2 * sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells) >= len(cells)


def _fit(parser: Parser, key: str | None, categorical: Sequence[str], standardize: bool) -> Encoder:
    table = parser.table
    numeric, categories, forced = [], {}, set()
    for pattern in categorical:
        wanted = plain_name(pattern).replace("[", "[[]")
        if not (matches := {name for name in table.columns if fnmatchcase(plain_name(name), wanted)}):
            raise missing_column(table, pattern, "check --arm-categorical")
        forced |= matches
    for column in table.columns:
        if column == key or column.startswith(ROW_NUMBERS) or not parser.present(column).any():
            continue
        values = parser.texts(column).drop_nulls().to_list()
        if column not in forced and holds_numbers(values):
            numeric.append(column)
        else:
            categories[column] = sorted(set(values))
    if not numeric and not categories:
        raise UsageError(f"the item table has no column of features beside {key!r}")
    if len(numeric) + sum(map(len, categories.values())) > MAX_FEATURES:
        widest = max(categories, key=lambda column: len(categories[column]), default=table.columns[-1])
        raise UsageError(
            f"the item table makes more than the limit of {MAX_FEATURES:,} features; "
            f"leave out columns of names or ids, such as {widest!r}"
        )
    encoder = Encoder.of(numeric=numeric, categorical=categories, missing=parser.encoder.missing)
    raw, _ = Parser(table, Settings(measuring(encoder)), parser.reading).contexts()
    found = Statistics.of(np.asarray(raw), dict.fromkeys(categories, frozenset()))
    return fitted(encoder, found, standardize)
