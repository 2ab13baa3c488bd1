"""What one value of a record may be. The job's readers and `Bandit` both decide by these rules."""

import math
import re
import struct
import sys
from array import array
from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence, Set
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.limits import MAX_MAGNITUDE, MAX_NAME, MAX_SLOTS
from linucb.errors import BadRecord

Features = Mapping[str, Any]  # of one item, as they came
UNNAMED = "unnamed_"  # with its number, the name of a column whose header cell is empty
ROW_NUMBERS = (UNNAMED, "Unnamed: ", "__index_level_")  # as pandas and R leave them
MAPPING = dict, Mapping  # asking for a dict first is several times as fast
TRUTH = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)
# How databases, R, pandas and spreadsheets write that there is no value.
NULL_WORDS = frozenset(["\\n", "null", "(null)", "na", "n/a", "#n/a", "<na>", "nan", "none"])
TOTAL_WORDS = frozenset(["total", "totals", "grand total", "sum"])  # on the last row of a spreadsheet
WHOLE_WITH_POINT = re.compile(r"-?\d+\.0+")  # as pandas saves whole numbers in a column with a gap
LONG_NAME = f"is longer than the limit of {MAX_NAME} characters"
_NAMES = frozenset(["arm", "a candidate", "event_id", "reward_id"])  # the fields that have that limit
_UNCHANGING = frozenset([str, int, float, bool, type(None)])
_FLOAT = np.dtype(np.float64)
# A float's high byte shows that it is finite and below 4e43, for a fraction of the cost of any NumPy call.
_HIGH_BYTES = slice(7 if sys.byteorder == "little" else 0, None, 8)
_MODEST_AS_ASCII = bytes(0 if byte & 0x7F <= 0x48 else 0xFF for byte in range(256))
_BOOLEANS = dict.fromkeys(("true", "t", "1"), "true") | dict.fromkeys(("false", "f", "0"), "false")


def plain_name(column: str) -> str:
    return _plain_name(column) if len(column) <= MAX_NAME else _plain_name.__wrapped__(column)


@lru_cache(maxsize=2**13)
def _plain_name(column: str) -> str:
    return "_".join(column.casefold().split())


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def is_gap(value: object) -> bool:
    """Whether this stands where a number is lacking."""
    if isinstance(value, str):
        return not value or value.strip().lower() in NULL_WORDS
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def nested_value(record: Mapping[str, Any], name: str) -> Any:
    """The field of that name. `device.category` may also be the `category` of the object `device`."""
    value, dot = record.get(name), name.find(".")
    while value is None and dot > 0:
        if isinstance(inner := _in_any_case(record, name[:dot]), MAPPING):
            value = _in_any_case(inner, rest := name[dot + 1 :])
            value = nested_value(inner, rest) if value is None else value
        dot = name.find(".", dot + 1)
    return value


def _in_any_case(record: Mapping[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if plain_name(str(key)) == plain_name(name)), None)


def category_key(text: str, boolean: bool = False) -> str:
    """What the spellings of one category share: `True` is `true`, and `3.0` is `3`.

    In a `boolean` column, `t` and `1` are `true` as well.
    """
    text = text.strip()
    key = text.partition(".")[0] if WHOLE_WITH_POINT.fullmatch(text) else text
    word = key.lower()
    return _BOOLEANS.get(word, key) if boolean or word in ("true", "false") else key


def are_booleans(categories: Iterable[str]) -> bool:
    return all(category_key(text, boolean=True) in ("true", "false") for text in categories)


def as_text(value: object, field: str) -> str | None:
    """A name: the number 7 is "7" and "007" stays "007". None where there is none."""
    if value is None or isinstance(value, str):
        if value and len(value) > MAX_NAME and field in _NAMES:
            raise BadRecord("record_too_large", f"{field} {LONG_NAME}")
        return str(value) if value else None
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Real | Decimal):
        number: Any = value
        if not math.isfinite(number):
            return None
        return str(int(number)) if number == int(number) else str(number)
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        if len(value) == 16 and not text.isprintable():
            return str(UUID(bytes=value))
        return as_text(value.decode(errors="backslashreplace"), field)
    if isinstance(value, UUID) or hasattr(value, "isoformat"):
        return str(value)
    raise BadRecord("wrong_type", f"{field} must be text or a number, not {value!r:.60}")


def as_arm(value: object) -> str:
    arm = as_text(value, "arm")
    if arm is None:
        raise BadRecord("missing_arm", "the record has no arm")
    return arm


def as_feature(value: object, field: str, gap: float | None, decimal: str = ".") -> float:
    """A number, or the `gap` where there is none and the model allows that."""
    if gap is not None and is_gap(value):
        return gap
    try:
        return as_number(value, field, decimal)
    except BadRecord as fault:
        advice = "; a model trained with --missing mean or zero fills such gaps" if is_gap(value) else ""
        raise BadRecord(fault.reason, f"{fault}{advice}") from None


def as_number(value: object, field: str, decimal: str = ".") -> float:
    if is_missing(value):
        raise BadRecord("missing_value", f"{field} has no value")
    try:
        number = _read_number(value, decimal) if isinstance(value, str) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        hint = ""
        if isinstance(value, str) and "," in value and decimal == ".":
            hint = "; if the comma is a decimal mark, give --decimal ','"
        raise BadRecord("not_a_number", f"{field} is {value!r:.60}, which is not a number{hint}") from None
    if not abs(number) <= MAX_MAGNITUDE:
        raise BadRecord("not_finite", f"{field} is {number}; numbers must lie within ±{MAX_MAGNITUDE:g}")
    return number


def _read_number(text: str, decimal: str) -> float:
    text = text.strip().lower()
    if text in TRUTH:
        return TRUTH[text]
    # float() would read 1_0 as ten, and beside a decimal comma 1.234 may mean a thousand and more.
    if "_" in text or (decimal != "." and "." in text):
        raise ValueError(text)
    return float(text.replace(decimal, "."))


def as_weight(value: object, field: str = "weight", decimal: str = ".") -> float:
    weight = 1.0 if is_missing(value) else as_number(value, field, decimal)
    if weight < 0:
        raise BadRecord("negative_weight", f"{field} is {weight:g}; a weight cannot be negative")
    return weight


def as_list(value: object, field: str) -> Sequence[Any]:
    if is_missing(value):
        raise BadRecord("missing_value", f"{field} has no value")
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    if not sized or isinstance(value, str | bytes | Mapping):
        raise BadRecord("wrong_type", f"{field} must be a list, not {value!r:.60}")
    return list(value)  # type: ignore[call-overload, no-any-return]


@lru_cache(maxsize=64)
def _packer(length: int) -> Callable[..., bytes]:
    return struct.Struct(f"{length}d").pack


def plain_numbers(value: Any, shape: tuple[int, ...]) -> Floats | None:
    """A new array, where the value is at a glance sound numbers of that shape."""
    try:
        if type(value) is np.ndarray:
            if value.shape != shape or not (value.dtype is _FLOAT or value.dtype.kind in "fiub"):
                return None
            numbers = value.copy() if value.dtype is _FLOAT else value.astype(_FLOAT, "C")
        elif type(value) not in (list, tuple) or len(value) != shape[0]:
            return None
        elif len(shape) == 1:
            packed = bytearray(_packer(len(value))(*value))
            return (
                np.frombuffer(packed) if packed[_HIGH_BYTES].translate(_MODEST_AS_ASCII).isascii() else None
            )
        elif set(map(type, value)) != {list}:
            return plain_numbers(np.array(value), shape)
        elif set(map(len, value)) != {shape[1]}:
            return None
        else:
            flat = array("d")
            for row in value:
                flat.fromlist(row)
            numbers = np.frombuffer(flat).reshape(shape)
    except (TypeError, ValueError, OverflowError, struct.error):
        return None
    if len(shape) > 1:
        return numbers if np.vdot(numbers, numbers) <= MAX_MAGNITUDE**2 else None
    return numbers if numbers.tobytes()[_HIGH_BYTES].translate(_MODEST_AS_ASCII).isascii() else None


def as_vector(value: object, field: str, length: int, gap: float | None = None) -> Floats:
    if (numbers := plain_numbers(value, (length,))) is not None:
        return numbers
    items = as_list(value, field)
    if len(items) != length:
        raise BadRecord("wrong_length", f"{field} has {len(items)} numbers where the model has {length}")
    return np.array([as_feature(item, f"{field}[{i}]", gap) for i, item in enumerate(items)])


def as_candidates(value: object) -> list[str]:
    """Their names. A candidate is a name, or an object with its name as `arm`."""
    if type(value) is list and set(map(type, value)) == {str} and all(value) and _are_short(value):
        return value
    listed = (item.get("arm") if isinstance(item, MAPPING) else item for item in as_list(value, "candidates"))
    names = [as_text(name, "a candidate") for name in listed]
    if not names:
        raise BadRecord("no_candidates", "the list of candidates is empty")
    if None in names:
        raise BadRecord(
            "missing_arm", "a candidate has no name; in `candidates`, an object gives its name as `arm`"
        )
    return names  # type: ignore[return-value]


def _are_short(names: list[str]) -> bool:
    return len("".join(names)) <= MAX_NAME or max(map(len, names)) <= MAX_NAME


def as_features(value: object) -> Features | None:
    if not (is_missing(value) or isinstance(value, Mapping)):
        raise BadRecord("wrong_type", f"arm_features must be an object, not {value!r:.60}")
    return value if isinstance(value, Mapping) else None


def as_page(value: object) -> Sequence[Mapping[str, Any]]:
    """A decision's `slots`."""
    slots = as_list(value, "slots")
    if not 1 <= len(slots) <= MAX_SLOTS or not all(isinstance(slot, Mapping) for slot in slots):
        raise BadRecord("wrong_type", f"slots must be a list of 1 to {MAX_SLOTS} objects, not {value!r:.60}")
    if len({as_arm(slot.get("arm")) for slot in slots}) < len(slots):
        raise BadRecord("repeated_candidate", "an arm is in two slots of the page")
    return slots


def as_slot(value: object, first: int = 0) -> int:
    """Counted from 0, where the value counts from `first`."""
    slot = as_number(value, "slot") - first
    if slot != int(slot) or not 0 <= slot < MAX_SLOTS:
        raise BadRecord(
            "bad_slots",
            f"slot is {value!r:.60}; it must be a whole number from {first} to {MAX_SLOTS - 1 + first}",
        )
    return int(slot)


def as_slot_count(value: object) -> int:
    count = as_number(value, "slots")
    if count != int(count) or not 1 <= count <= MAX_SLOTS:
        raise BadRecord(
            "bad_slots", f"slots is {value!r:.60}; it must be a whole number from 1 to {MAX_SLOTS}"
        )
    return int(count)


def as_candidate_vectors(
    value: object, field: str, candidates: Sequence[str] | None, length: int, gap: float | None = None
) -> Floats:
    """One vector per candidate: (candidates, length)."""
    count = len(candidates or ())
    numbers = plain_numbers(value, (count, length)) if count else None
    vectors = as_list(value, field) if numbers is None else numbers
    if candidates is None or len(vectors) != count:
        raise BadRecord("wrong_length", f"{field} has {len(vectors)} vectors for {count} candidates")
    if len(set(candidates)) != count:
        raise BadRecord("repeated_candidate", f"a candidate is listed twice, so {field} is ambiguous")
    if numbers is not None:
        return numbers
    return np.array([as_vector(vector, f"{field}[{i}]", length, gap) for i, vector in enumerate(vectors)])


def copied(value: Any) -> Any:
    """A decision keeps its request, and the caller may go on to change what it passed."""
    if type(value) in _UNCHANGING:
        return value
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is dict and _UNCHANGING.issuperset(map(type, value.values())):
        return value.copy()
    if isinstance(value, list | tuple):
        return list(value) if _UNCHANGING.issuperset(map(type, value)) else [copied(item) for item in value]
    if isinstance(value, MAPPING):
        return {name: copied(item) for name, item in value.items()}
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return np.asarray(value).copy()
    return list(value) if isinstance(value, MutableSequence | Set) else value
