"""What a cell of text holds: a value, or a list as JSON, Python, NumPy, Postgres or Spark spell one."""

import ast
import csv
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from linucb.data.limits import MAX_FEATURES
from linucb.data.values import is_missing, plain_name
from linucb.errors import BadRecord
from linucb.features.encoder import Encoder
from linucb.io.formats.jsonl import check_nesting
from linucb.io.formats.table import Table
from linucb.io.listing import format_of
from linucb.io.options import Reading

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBERS = re.compile(
    rf"[\[({{][][(){{}},\s]*(?:(?:{_NUMBER}|nan|null|none|true|false)[][(){{}},\s]+)*+", re.I
)
_WORDS = {"nan": "null", "none": "null", "null": "null", "true": "true", "false": "false"}
_SPARK_SPARSE = re.compile(r"\((\d+),(\[[\d,]*\]),(\[[^][]*\])\)")
_NUMPY_CALL = re.compile(r"\b(?:np\.\w+|array)\(([^()]*?)(?:,\s*dtype=[\w'<]+)?\)")
_NAMES = re.compile(r"\[[^][{}'\":]*\]|\{[^][{}':]*\}")
_CELL_NUMBER = re.compile(
    r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?"
)  # 007 is a name
_CELL_WORDS = {"": None, "true": True, "false": False}
_LONGEST_LITERAL = 2**20  # Python's parser needs about a hundred times its text in memory


def listed(value: Any) -> Any:
    """What a cell holds, with any spelling of a list made into one."""
    if isinstance(value, str) and not is_missing(value):
        try:
            decoded = orjson.loads(value)
        except orjson.JSONDecodeError:
            decoded = _other_spelling(value.strip())
        check_nesting(value, decoded)
        value = decoded
    return _unwrapped(value) if isinstance(value, dict) else value


def _other_spelling(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, csv.Error):
        if sparse := _SPARK_SPARSE.fullmatch(text):
            return dict(zip(("size", "indices", "values"), map(orjson.loads, sparse.groups()), strict=True))
        bare = _NUMPY_CALL.sub(r"\1", text)
        if _NUMBERS.fullmatch(bare):
            return _numbers(bare)
        if _NAMES.fullmatch(bare):
            names = next(csv.reader([bare[1:-1]], skipinitialspace=True, escapechar="\\"))
            return [None if name == "NULL" else name for name in names]
        if bare.startswith(("[", "{", "(")) and len(bare) < _LONGEST_LITERAL:
            # Python would join NumPy's ['a' 'b'] into one name.
            return orjson.loads(
                orjson.dumps(ast.literal_eval(re.sub(r"""(['"])\s+(?=['"])""", r"\1,", bare)))
            )
    raise BadRecord("wrong_type", f"{text!r:.60} is not a list such as [0.5, 1]")


def _numbers(text: str) -> Any:
    text = re.sub(r"(?<=\[)\s+|\s+(?=[],])|(?<=,)\s+", "", text.translate(str.maketrans("({})", "[[]]")))
    if "," in text and len(text.split()) > 1:
        raise ValueError(text)  # in [1,5 2,5] the commas may be decimal marks
    return orjson.loads(re.sub(r"[^][,]+", _as_json, ",".join(text.split())))


def _as_json(item: re.Match[str]) -> str:
    """A whole number stays as it is, since it may be a name. So does 007."""
    if (text := item[0].lower()).isdigit():
        return f'"{text}"' if text[0] == "0" and text != "0" else text
    return _WORDS.get(text) or repr(float(text))


def _unwrapped(fields: dict[Any, Any]) -> Any:
    """Spark's vector, and the list that BigQuery makes of Parquet's. Any other object stays one."""
    with suppress(KeyError, TypeError):
        if fields.keys() == {"list"}:
            return [item["element"] for item in fields["list"]]
        if not fields.keys() <= {"type", "size", "indices", "values"}:
            return fields
        size, values = fields.get("size"), fields["values"]
        if size is None:
            return values
        if size <= MAX_FEATURES and len(entries := dict(zip(fields["indices"], values, strict=False))) == len(
            values
        ):
            dense = [entries.pop(place, 0.0) for place in range(size)]
            return fields if entries else dense
    return fields


def typed_records(
    table: Table, encoder: Encoder, reading: Reading, *names: str
) -> Sequence[Mapping[str, Any]]:
    """With the types that JSON would give them. A CSV cell is judged by itself, whatever is read with it.

    Categories, and the columns in `names`, stay as they are. Any table may hold a list as JSON text.
    """
    kind, records = format_of(table.file, reading.format), table.to_records()
    if kind not in ("csv", "parquet", "avro"):
        return records
    kept = set(map(plain_name, (*names, *(term.field for term in encoder.terms if term.one_hot))))
    free = {c for c in table.columns if plain_name(c) not in kept and not encoder.is_label(plain_name(c))}
    decimal = ("," if table.decimal_comma else reading.decimal) if kind == "csv" else None
    return [
        {n: _typed(v, decimal) if type(v) is str and n in free else v for n, v in record.items()}
        for record in records
    ]


def typed_cell(table: Table, reading: Reading, text: str | None) -> Any:
    """One cell of text, as in `typed_records`."""
    kind = format_of(table.file, reading.format)
    if text is None or kind not in ("csv", "parquet", "avro"):
        return text
    return _typed(text, ("," if table.decimal_comma else reading.decimal) if kind == "csv" else None)


def _typed(text: str, decimal: str | None) -> Any:
    if text.startswith(("[", "{")):
        with suppress(BadRecord):
            return listed(text)
    return _cell(text, decimal) if decimal and len(text) < 40 else text


@lru_cache(maxsize=2**14)
def _cell(text: str, decimal: str) -> Any:
    number = text.strip().replace(decimal, ".")
    if not _CELL_NUMBER.fullmatch(number):
        return _CELL_WORDS.get(text.lower(), text)
    return int(number) if number.lstrip("+-").isdigit() and len(number) < 19 else float(number)
