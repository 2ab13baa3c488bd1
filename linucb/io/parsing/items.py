"""Item tables, with a row of features for each arm: a hybrid model's, and a catalogue."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from linucb.data.limits import MAX_FEATURES
from linucb.data.values import ROW_NUMBERS, TOTAL_WORDS, Features, as_arm, is_gap, plain_name
from linucb.errors import BadRecord, LinUCBError, UsageError
from linucb.features.cells import category, quantity
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.features.statistics import Statistics, fitted, measuring
from linucb.features.terms.numbers import Number
from linucb.io import files
from linucb.io.formats.table import Table
from linucb.io.listing import list_files
from linucb.io.options import Reading
from linucb.io.parsing.cells import typed_records
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.parser import Parser

NUMBER_LIKE = re.compile(r"[-+(]?[$€£]?\s?\d[\d.,\s']*([eE][-+]?\d{1,3})?\s?[%$€£)]?|[-+]?[.,]\d+")
_PLAIN_NUMBER = re.compile(r"[-+\d.eE]+")


def read_items(
    path: str,
    settings: Settings,
    reading: Reading,
    categorical: Sequence[str] = (),
    *,
    standardize: bool = False,
    raw: bool = False,
) -> Items:
    """The table's items, added to those that `settings` already has and encoded as they were.

    A column that mostly holds numbers is numeric, unless `categorical` names it. Others are one-hot.
    A `raw` table, as a catalogue is, may have units, gaps and any spelling, and its numbers are scaled.
    """
    records, places, reading = _rows(path, settings, reading.for_items())
    table = Table.of_records(records, f"{path}:", range(len(records)))
    key = Parser(table, settings, reading, strict=True).field("arm", required=True)
    labels = set() if settings.items else _labels(table, categorical)
    if raw:
        free = [column for column in table.columns if column != key and column not in labels]
        numeric = _numeric(table, settings) if settings.items else _quantities(records, free)
        table = Table.of_records(_bare(records, numeric, reading, path), f"{path}:", range(len(records)))
    finder = Parser(table, settings, reading, strict=True)
    encoder = settings.items.encoder if settings.items else _fit(finder, key, labels, standardize, raw)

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
    if numeric := _numeric(table, settings):
        table = Table.of_records(_bare(records, numeric, reading, path), f"{path}:", range(len(records)))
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


def _numeric(table: Table, settings: Settings) -> list[str]:
    """The table's columns that a hybrid model reads as numbers."""
    return [column for term in settings.item_encoder.of_kind(Number) if (column := table.find(term.field))]


def _quantities(records: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[str]:
    """Those in which half the cells with a value are numbers, with a unit or without."""
    found = []
    for column in columns:
        cells = [str(record[column]) for record in records if record.get(column) is not None]
        # Either decimal mark will do here.
        numbers = [quantity(cell.replace(",", ""))[0] for cell in cells if category(cell) is not None]
        if 2 * np.isnan(numbers).sum() <= len(numbers):
            found.append(column)
    return found


def _bare(
    records: Sequence[Mapping[str, Any]], columns: Sequence[str], reading: Reading, path: str
) -> list[dict[str, Any]]:
    """With 0.45 for `0.45 USD` in these columns, and no value for `n/a`. Other cells stay as they are."""
    bare = [dict(record) for record in records]
    marks = str.maketrans(",.", ".,") if reading.decimal == "," else {}
    for column in columns:
        units = set()
        for record in bare:
            if type(cell := record.get(column)) is not str:
                continue
            number, unit = quantity(cell.translate(marks))
            if category(cell) is None:
                record[column] = None
            elif not math.isnan(number) and not _PLAIN_NUMBER.fullmatch(cell.translate(marks)):
                record[column] = number
                units.add(unit)
        if len(units := units - {""}) > 1:
            raise LinUCBError(
                f"the column {column!r:.60} of {path} has numbers in different units "
                f"({', '.join(sorted(units)[:3])}); use one, or name the column in --arm-categorical"
            )
    return bare


def _labels(table: Table, categorical: Sequence[str]) -> set[str]:
    """The columns that --arm-categorical names."""
    labels: set[str] = set()
    for pattern in categorical:
        wanted = plain_name(pattern).replace("[", "[[]")
        if not (matches := {name for name in table.columns if fnmatchcase(plain_name(name), wanted)}):
            raise missing_column(table, pattern, "check --arm-categorical")
        labels |= matches
    return labels


def _fit(parser: Parser, key: str | None, labels: set[str], standardize: bool, raw: bool) -> Encoder:
    table = parser.table
    numeric, categories = [], {}
    for column in table.columns:
        if column == key or column.startswith(ROW_NUMBERS) or not parser.present(column).any():
            continue
        values = parser.texts(column).drop_nulls().to_list()
        if column not in labels and holds_numbers(values):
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
    missing = parser.encoder.missing or ("mean" if raw else "")
    encoder = Encoder.of(
        numeric=numeric,
        categorical=dict.fromkeys(categories, ()) if raw else categories,
        missing=missing,
        folded=list(categories) if raw else (),
    )
    matrix, _ = Parser(table, Settings(measuring(encoder)), parser.reading).contexts()
    found = Statistics.of(np.asarray(matrix), {c: frozenset(known) for c, known in categories.items()})
    return fitted(encoder, found, standardize or raw)
