"""Lists, as JSON, Python, NumPy, Postgres and Spark spell them in a cell."""

import ast
import csv
import re
from contextlib import suppress
from typing import Any

import orjson

from linucb.data.limits import MAX_FEATURES
from linucb.data.values import is_missing
from linucb.errors import BadRecord
from linucb.io.formats.jsonl import check_nesting

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBERS = re.compile(
    rf"[\[({{][][(){{}},\s]*(?:(?:{_NUMBER}|nan|null|none|true|false)[][(){{}},\s]+)*+", re.I
)
_WORDS = {"nan": "null", "none": "null", "null": "null", "true": "true", "false": "false"}
_SPARK_SPARSE = re.compile(r"\((\d+),(\[[\d,]*\]),(\[[^][]*\])\)")
_NUMPY_CALL = re.compile(r"\b(?:np\.\w+|array)\(([^()]*?)(?:,\s*dtype=[\w'<]+)?\)")
_NAMES = re.compile(r"\[[^][{}'\":]*\]|\{[^][{}':]*\}")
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
