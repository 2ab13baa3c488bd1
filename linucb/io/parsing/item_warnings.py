"""Items' features that go unused or are missing, and numbers that a shared-only model would misread."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from linucb.data.values import Features, as_features, plain_name
from linucb.errors import BadRecord
from linucb.features.encoding import shown_features
from linucb.features.hashing import is_label, visitor_fields
from linucb.features.settings import Settings
from linucb.io.formats.table import Table
from linucb.io.options import Reading
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.warnings import about_totals

_LARGE = 1000
_DRESSED_NUMBER = re.compile(r"-?([$€£]\s?\d[\d.,]*|\d[\d.,]*\s?[%$€£]|\d+(,\d+)+(\.\d+)?)")
_UNUSED = (
    "the candidates carry features that this model does not use; name them in --features or --categorical, "
    "or use --shared-only"
)


def item_warnings(
    sample: Sequence[Table], settings: Settings, reading: Reading, catalogue: Mapping[str, Features] | None
) -> list[str]:
    layout, found = settings.layout, {}
    values = [pair for item in islice((catalogue or {}).values(), 1000) for pair in item.items()]
    for arm, record, logged in _first_events(sample, settings, reading):
        if not layout.crossed:
            if logged and not settings.items and logged.keys().isdisjoint(layout.columns):
                return [_UNUSED]
            continue
        item = catalogue.get(arm) if catalogue and logged is None else logged
        if catalogue and item is None:
            found[""] = f"the arm {arm!a:.60} is not in the catalogue, so only its id is learned"
        own = [*visitor_fields(settings, record).items(), *(item or {}).items()]
        values += own
        for name, value in own:
            if (
                type(value) in (int, float)
                and abs(value) >= _LARGE
                and not is_label(layout, plain_name(name))
            ):
                found[name] = (
                    f"{name!r:.60} holds numbers such as {value:g}, and a shared-only model does not scale "
                    "them. Bring it near 1, name it in --categorical if it is an id, or leave it out"
                )
    free = [(name, value) for name, value in values if not is_label(layout, plain_name(name))]
    return list((found | _numbers_as_text(free)).values())[:5] + about_totals(catalogue or ())


def _numbers_as_text(values: Sequence[tuple[str, Any]]) -> dict[str, str]:
    numeric = {name for name, value in values if type(value) in (int, float)}
    return {
        name: f"{name!r:.60} holds {value!r:.60}, which is read as a category; write its numbers plainly, or "
        "name it in --categorical"
        for name, value in values
        if type(value) is str and value and (name in numeric or _DRESSED_NUMBER.fullmatch(value))
    }


def _first_events(
    sample: Sequence[Table], settings: Settings, reading: Reading
) -> Iterator[tuple[str, Mapping[str, Any], Features | None]]:
    for table in sample:
        if settings.layout.crossed or table.with_objects("candidates"):
            parser = Parser(table, settings, reading)
            arms = parser.texts(parser.field("arm")).to_list()
            for row, record in islice(parser.records(), 100):
                with suppress(BadRecord):
                    if arm := arms[row]:
                        yield (
                            arm,
                            record,
                            shown_features(record, arm) or as_features(record.get("arm_features")),
                        )
