"""Event ids, in the one spelling by which files from different programs can be joined."""

import re
from contextlib import suppress
from decimal import Decimal

import polars as pl

from linucb.data.values import as_text
from linucb.errors import BadRecord

# As pandas, R, Java and spreadsheets write a whole number that they hold as a float. `12e45` may be hex.
AS_FLOAT = r"^-?([0-9]+\.0+|[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,2})$"
_UPPER_UUID = r"^[0-9A-F]{8}(-[0-9A-F]{4}){3}-[0-9A-F]{12}$"
_EXACT = 2**53
_SHOWN_WHOLE = 10**11  # a spreadsheet rounds larger numbers to six digits


def as_whole_id(value: object) -> str | None:
    """An id that went through a float, unless that has cost it digits."""
    if not isinstance(value, str | float):
        return as_text(value, "event_id")
    number = Decimal(value)
    if not number.is_finite() or number != int(number):
        return as_text(value, "event_id")
    cut = "E+" in str(value) and abs(number) >= _SHOWN_WHOLE and int(number.as_tuple().exponent) > 0
    if cut or abs(number) >= _EXACT:
        raise BadRecord(
            "rounded_id", f"the id {value} has been rounded, so it may be another's too; export ids as text"
        )
    return str(int(number))


def respelled(stored: str) -> str:
    """An id from the first release's checkpoint, which kept `101.0` as it came."""
    with suppress(BadRecord):
        return (re.match(AS_FLOAT, stored) and as_whole_id(stored)) or stored
    return stored


def lower_uuids(ids: pl.Series) -> pl.Series:
    upper = ids.str.contains(_UPPER_UUID).fill_null(False)
    return ids.str.to_lowercase().zip_with(upper, ids) if upper.any() else ids


def look_alike(ids: list[str], others: list[str]) -> tuple[str, str] | None:
    """Where the two have no id in common, a pair that differs only in case, punctuation or leading zeros."""
    if not set(ids).isdisjoint(others):
        return None
    looks = {_look(name): name for name in ids}
    return next(((looks[_look(name)], name) for name in others if _look(name) in looks), None)


def _look(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())).lstrip("0")
