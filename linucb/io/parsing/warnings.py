"""Readings that are by the rules, but may not be what the user meant. Found in the first records."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from linucb.data.fields import listed_features
from linucb.data.times import DAY, NO_TIME, SECOND
from linucb.data.values import TOTAL_WORDS, WHOLE_WITH_POINT, Features, as_features, category_key, plain_name
from linucb.features.encoder import Encoder
from linucb.features.records import CrossEncoder, Record
from linucb.features.settings import Items, Settings
from linucb.features.terms.categories import Category
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.shown import SlotTable

# Read as seconds, a spreadsheet's day numbers and dates such as 20240301 all fall in here.
_MISREAD_TIMES = 20_000 * SECOND, 365 * DAY
_ENOUGH_ARMS = 1000
_LARGE = 1000
_DRESSED_NUMBER = re.compile(r"-?([$€£]\s?\d[\d.,]*|\d[\d.,]*\s?[%$€£]|\d+(,\d+)+(\.\d+)?)")
_UNUSED = (
    "the candidates carry features that this model does not use; name them in --features or --categorical, "
    "or use --shared-only"
)


def event_warnings(
    sample: Sequence[Table], settings: Settings, reading: Reading, arms: Iterable[str] = ()
) -> list[str]:
    """Warnings about files of events, each once. `arms` are those that the model has already."""
    parsers = [Parser(table, settings, reading) for table in sample]
    found = [doubt for parser in parsers for doubt in _about_columns(parser)]
    shown = [arm for parser in parsers for arm in parser.texts(parser.field("arm")).drop_nulls()]
    about_arms = [] if settings.shared_only else _about_arms(shown, arms)
    found = [*dict.fromkeys(found), *about_arms, *_about_items(shown, settings.items)]
    return found + request_warnings(sample, settings, reading)


def request_warnings(sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
    found = time_warnings(sample, settings, reading)
    parsers = [Parser(table, settings, reading) for table in sample if len(table)]
    parsers = [
        parser for parser in parsers if isinstance(parser.table, SlotTable) or not parser.reads_objects
    ]
    encoder = settings.encoder
    for term in (
        term for term in encoder.terms if parsers and term.named and (term.one_hot or encoder.missing)
    ):
        if not any(parser.present(parser.feature(term.field, required=False)).any() for parser in parsers):
            stand_in = "encodes as zeros" if term.one_hot else f"is filled by --missing {encoder.missing}"
            found.append(f"{term.field!r} has no value in the first records, and without one it {stand_in}")
    for listed in encoder.of_kind(Category):
        columns = (parser.texts(parser.feature(listed.field, required=False)) for parser in parsers)
        values = [value for column in columns for value in column.drop_nulls().unique(maintain_order=True)]
        keys = map(category_key, map(listed.spelled, values))
        found += _about_twins(keys, map(category_key, listed.values), f"categories of {listed.field!r}")
    for name, column in reading.named_columns.items():
        given = [parser.present(own).any() for parser in parsers if (own := parser.table.find(column))]
        if given and not any(given):
            found.append(f"{column!r}, which is to hold the {name}, has no value in the first records")
    return found


def time_warnings(
    sample: Sequence[Table], settings: Settings, reading: Reading, column: str | None = None
) -> list[str]:
    for table in sample:
        times = Parser(table, settings, reading).timestamps(required=False, first=column)
        times = times[times != NO_TIME]
        if len(times) and _MISREAD_TIMES[0] <= times.min() and times.max() < _MISREAD_TIMES[1]:
            return [
                f"the first times in {table.file} all fall in 1970, since a number counts from then. Check "
                "--time-unit, give --time-format '%Y%m%d' for 20240301, and save a spreadsheet's dates "
                "as text"
            ]
    return []


def _about_columns(parser: Parser) -> Iterator[str]:
    table, remembered = parser.table, parser.settings.columns
    weight = parser.field("weight")
    unasked = weight is not None and parser.encoder.columns and "weight" not in remembered
    if unasked and np.any(parser.numbers(weight, "weight", default=1.0) != 1):
        yield (
            f"the column {weight!r} is read as each event's weight. If it is a feature, name it in "
            "--features; --weight-column confirms that it is the weight"
        )
    for name, known in () if table.holds_decisions else remembered.items():
        used = parser.field(name)
        if table.find(known) not in (None, used):
            yield (
                f"the {name} is read from {used!r}, though the model learned it from {known!r}; "
                f"--{COLUMN_OPTIONS[name].replace('_', '-')} chooses"
            )


def _about_arms(shown: Sequence[str], known: Iterable[str]) -> list[str]:
    if len(shown) >= _ENOUGH_ARMS and len(set(shown)) == len(shown):
        return [
            f"each of the first {len(shown):,} events has an arm of its own; check that --arm-column names "
            "what was shown, and not an event or user id"
        ]
    twins = _about_twins(shown, known, "arms")
    if not twins and shown and all(map(WHOLE_WITH_POINT.fullmatch, shown)):
        return [
            f"an arm is text, so {shown[0]!r} is not the arm {shown[0].partition('.')[0]!r}; if these are "
            "whole numbers, save them without the point"
        ]
    return twins


def _about_items(shown: Sequence[str], items: Items | None) -> list[str]:
    if items is None:
        return []
    found = category_warnings(items.encoder) + about_totals(items.vectors)
    for arm in [arm for arm in shown if arm not in items.vectors][:1]:
        found.append(f"the arm {arm!a:.60} is not in the item table as spelled, so it gets no item features")
    return found


def about_totals(items: Iterable[str]) -> list[str]:
    totals = [name for name in items if name.lower() in TOTAL_WORDS]
    return [f"{name!r} is read as an item; if that is a row of totals, remove it" for name in totals]


def class_warnings(classes: Iterable[str]) -> list[str]:
    return _about_twins(classes, (), "classes")


def category_warnings(encoder: Encoder) -> list[str]:
    return [
        doubt
        for name, values in encoder.categories.items()
        for doubt in _about_twins(values, (), f"categories of {name!r}")
    ]


def _about_twins(names: Iterable[str], known: Iterable[str], what: str) -> list[str]:
    """The first name that a reader would take for another."""
    known = set(known)
    looks = {_look(name): name for name in sorted(known)}
    for name in names:
        if name not in known and (twin := looks.setdefault(_look(name), name)) != name:
            return [f"{twin!a:.60} and {name!a:.60} count as two {what}; if they are one, spell them alike"]
    return []


def _look(name: str) -> str:
    look = unicodedata.normalize("NFKC", name).casefold().strip().removesuffix(".")
    return look.partition(".")[0] if WHOLE_WITH_POINT.fullmatch(look) else look


def item_warnings(parsers: Sequence[Parser], catalogue: Mapping[str, Features] | None) -> list[str]:
    """Items' features that go unused or are missing, and numbers that a shared-only model would misread."""
    found, values = {}, [pair for item in islice((catalogue or {}).values(), 1000) for pair in item.items()]
    for parser in parsers:
        reader, is_label = parser.reader, parser.encoder.is_label
        for arm, record, logged in _first_events(parser):
            if not isinstance(reader, CrossEncoder):
                if logged and not (reader.settings.items or reader.item_columns(logged)):
                    return [_UNUSED]
                continue
            item = catalogue.get(arm) if catalogue and logged is None else logged
            if catalogue and item is None:
                found[""] = f"the arm {arm!a:.60} is not in the catalogue, so only its id is learned"
            own = [*reader.visitor_fields(record).items(), *(item or {}).items()]
            values += own
            for name, value in own:
                if type(value) in (int, float) and abs(value) >= _LARGE and not is_label(plain_name(name)):
                    found[name] = (
                        f"{name!r:.60} holds numbers such as {value:g}, and a shared-only model does not "
                        "scale them. Bring it near 1, name it in --categorical if it is an id, or "
                        "leave it out"
                    )
        values = [(name, value) for name, value in values if not is_label(plain_name(name))]
    return list((found | _numbers_as_text(values)).values())[:5] + about_totals(catalogue or ())


def _numbers_as_text(values: Sequence[tuple[str, Any]]) -> dict[str, str]:
    numeric = {name for name, value in values if type(value) in (int, float)}
    return {
        name: f"{name!r:.60} holds {value!r:.60}, which is read as a category; write its numbers plainly, or "
        "name it in --categorical"
        for name, value in values
        if type(value) is str and value and (name in numeric or _DRESSED_NUMBER.fullmatch(value))
    }


def _first_events(parser: Parser) -> Iterator[tuple[str, Record, Features | None]]:
    """Each one's arm, and the features that it logs for that."""
    arms = parser.texts(parser.field("arm")).to_list()

    def read(row: int, record: Record) -> tuple[str, Record, Features | None]:
        logged = listed_features(record.get("candidates"), arms[row]) or as_features(
            record.get("arm_features")
        )
        return arms[row], record, logged

    if parser.reads_objects or not parser.reader.by_column:
        yield from (event for row, event in islice(parser.each_record(read), 100) if arms[row])
