"""Raw fields as people keep them: nested, in any case, with units on numbers and words for no value."""

import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from linucb.data.arrays import Ints
from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.values import MAPPING, NULL_WORDS, TRUTH, as_text, category_key, plain_name
from linucb.errors import BadRecord

MAX_CELLS = 2048  # of a visitor or an item, once flattened
_LONGEST_TEXT = 200  # of which the rest is not looked at
_NO_VALUE = NULL_WORDS | {"", "-", "--", "–", "—", "?", "undefined", "nil"}
_SCALARS = frozenset([str, float, int, bool, type(None)])
_UNIT = r"[^\W\d_]{1,4}\$?|[$€£¥₹₩%]"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)(?P<before>[$€£¥₹₩]|[A-Z]{{1,2}}\$|[A-Z]{{3}} )? ?"
    rf"(?P<number>-?(?:[1-9]\d{{0,2}}(?:,\d{{3}})+|0|[1-9]\d*|(?=\.\d))(?:\.\d*)?(?:[eE][-+]?\d{{1,2}})?)"
    rf"(?: ?(?P<sign_after>[$€£¥₹₩%])| (?P<word>{_UNIT}))?"
)
_SEPARATOR = re.compile(r"[,;|]")

Cells = dict[str, Any]  # by plain name: a number, text, a truth value, None, or a tuple of tags


class Coded(NamedTuple):
    """A table's column that is not plain numbers. Row i has the cell `values[codes[i]]`."""

    values: list[Any]
    codes: Ints


def flatten(fields: Mapping[Any, Any], prefix: str = "", out: Cells | None = None) -> Cells:
    """`device.os` for a nested field, `scores[0]` for a list of numbers, and a tuple for a list of text."""
    out = {} if out is None else out
    for field, value in fields.items():
        name = prefix + plain_name(str(field))
        if type(value) in _SCALARS:
            out[name] = value
        elif isinstance(value, MAPPING):
            flatten(value, f"{name}.", out)
        elif isinstance(value, list | tuple | set) or getattr(value, "ndim", 0) > 0:
            if tags := tuple(item for item in value if isinstance(item, str)):
                out[name] = tags
            for place, item in enumerate(() if tags else value):
                if isinstance(item, MAPPING):  # a list of objects is one object, as in dsjson
                    flatten(item, f"{name}.", out)
                else:
                    flatten({f"[{place}]": item}, name, out)
        else:
            out[name] = _scalar(value, name)
    if len(out) > MAX_CELLS:
        raise BadRecord("record_too_large", f"a visitor or an item may have {MAX_CELLS:,} feature values")
    return out


def _scalar(value: Any, name: str) -> Any:
    """NumPy's numbers, decimals, dates and the like, as JSON would have them."""
    if hasattr(value, "__float__") and not isinstance(value, str):
        return float(value)
    return None if type(value).__name__ in ("NAType", "NaTType") else as_text(value, name)


def quantity(cell: Any) -> tuple[float, str]:
    """The number and its unit, as in `$0.45`, `0.45 USD` or `45%`. NaN if it is none. `007` is a name."""
    if type(cell) is str:
        return _quantity(cell) if len(cell) < 40 else (math.nan, "")
    is_number = cell is not None and type(cell) is not tuple and abs(cell) <= MAX_MAGNITUDE
    return (float(cell) if is_number else math.nan), ""


@lru_cache(maxsize=2**14)
def _quantity(text: str) -> tuple[float, str]:
    text = " ".join(text.replace("−", "-").split())
    if len(text) > 1 and text.lower() in TRUTH:
        return TRUTH[text.lower()], ""
    if not (found := _QUANTITY.fullmatch(text)):
        return math.nan, ""
    number = float(found["number"].replace(",", "")) * (-1 if found["sign"] == "-" else 1)
    unit = (found["before"] or found["sign_after"] or found["word"] or "").strip().casefold()
    return (number if abs(number) <= MAX_MAGNITUDE else math.nan), unit


def category(cell: Any) -> str | None:
    """What the spellings of one category share: `Hat ` is `hat`, and the number 12 is `12`."""
    return _category(cell[:_LONGEST_TEXT]) if type(cell) is str else as_text(cell, "a category")


@lru_cache(maxsize=2**16)
def _category(text: str) -> str | None:
    key = category_key(" ".join(unicodedata.normalize("NFKC", text).casefold().split()))
    return None if key in _NO_VALUE else key


def tags(cell: Any, split: bool) -> list[str]:
    """The categories in a list or, if it is to be `split`, in text such as `sale, new`."""
    if type(cell) is not tuple:
        cell = _SEPARATOR.split(cell[: 10 * _LONGEST_TEXT]) if split and type(cell) is str else (cell,)
    return [tag for tag in dict.fromkeys(map(category, cell)) if tag is not None]


def rough_tags(cell: Any) -> list[str]:
    """For a field whose type and scale are not known. A number counts by its order of magnitude."""
    number = quantity(cell)[0]
    if math.isnan(number):
        return tags(cell, False)
    return ["0" if number == 0 else f"{'-' * (number < 0)}2^{math.frexp(number)[1]}"]
