"""Records with the types that JSON would have given them, for the features that no option names."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from linucb.data.values import plain_name
from linucb.errors import BadRecord
from linucb.features.hashing import is_label
from linucb.features.layout import Layout
from linucb.io.formats.table import Table
from linucb.io.listing import format_of
from linucb.io.options import Reading
from linucb.io.parsing.lists import listed

_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")  # 007 is a name
_WORDS = {"": None, "true": True, "false": False}


def typed_records(table: Table, layout: Layout, reading: Reading, *names: str) -> Sequence[Mapping[str, Any]]:
    """A CSV cell is judged by itself, so its type does not depend on the cells that are read with it.

    Categories, and the columns in `names`, stay as they are. Any table may hold a list as JSON text.
    """
    kind, records = format_of(table.file, reading.format), table.to_records()
    if kind not in ("csv", "parquet", "avro"):
        return records
    kept = set(map(plain_name, (*names, *layout.categorical, *layout.hashed)))
    free = {c for c in table.columns if plain_name(c) not in kept and not is_label(layout, plain_name(c))}
    decimal = ("," if table.decimal_comma else reading.decimal) if kind == "csv" else None
    return [
        {n: _typed(v, decimal) if type(v) is str and n in free else v for n, v in record.items()}
        for record in records
    ]


def _typed(text: str, decimal: str | None) -> Any:
    if text.startswith(("[", "{")):
        with suppress(BadRecord):
            return listed(text)
    return _cell(text, decimal) if decimal and len(text) < 40 else text


@lru_cache(maxsize=2**14)
def _cell(text: str, decimal: str) -> Any:
    number = text.strip().replace(decimal, ".")
    if not _NUMBER.fullmatch(number):
        return _WORDS.get(text.lower(), text)
    return int(number) if number.lstrip("+-").isdigit() and len(number) < 19 else float(number)
