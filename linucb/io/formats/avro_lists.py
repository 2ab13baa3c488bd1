"""Lifting the lists of floats out of Avro records, since polars takes 30 ns for each of their numbers."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from linucb.compiling import NOW, kernel, long_loop, loop
from linucb.data.arrays import Ints

_Bytes = NDArray[np.uint8]
_NUMBER, _SIZED, _NEVER = 0, -1, -1  # the widths of a varint and of a text; the null branch of no union
_WIDTHS = {"boolean": 1, "float": 4, "double": 8, "string": _SIZED, "bytes": _SIZED}
_SINGLE, _LIST, _FLOATS = range(3)


def lift(data: bytes, count: int, fields: list[Any]) -> tuple[dict[str, pl.Series], bytes] | None:
    """The columns that hold lists of floats, and the records without them.

    None unless each such list is one block with no null, and as long as the others of its column.
    """
    layouts = [_layout(field["type"]) for field in fields]
    lists = {f["name"]: own for f, own in zip(fields, layouts, strict=True) if own and own[0] == _FLOATS}
    if None in layouts or not 0 < len(lists) < len(fields) or count > len(data):
        return None
    raw, cuts = np.frombuffer(data, np.uint8), np.zeros(2 * count * len(lists) + 2, np.int64)
    lengths = np.zeros((count, len(lists)), np.int64)
    if not kernel(_walk).run_block(NOW, raw, np.array(layouts), cuts, lengths):
        return None
    columns, spans = {}, cuts[1:-1].reshape(count, -1, 2)
    for place, (name, (_, _, null_item, width)) in enumerate(lists.items()):
        length, step = int(lengths[0, place]), width + (null_item != _NEVER)
        if length == 0 or (lengths[:, place] != length).any():
            return None
        # Row i of this view is the list whose first number is at byte i.
        shape = len(data) - length * step + step - width, length
        rows = np.ndarray(shape, f"<f{width}", data, strides=(1, step))
        numbers = rows[spans[:, place, 1] - 1 - length * step + step - width].reshape(-1)
        columns[name] = pl.Series(pa.LargeListArray.from_arrays(np.arange(count + 1) * length, numbers))
    parts = pa.Array.from_buffers(pa.large_binary(), len(cuts) - 1, [None, *map(pa.py_buffer, (cuts, data))])
    rest = parts.take(np.arange(0, len(parts), 2))
    return columns, rest.buffers()[2][: rest.total_values_length].to_pybytes()


def _without_null(kind: Any) -> tuple[int, Any]:
    null = kind.index("null") if isinstance(kind, list) else _NEVER
    kind = kind if null == _NEVER else kind[1 - null]
    return null, {"type": kind} if isinstance(kind, str) else kind


def _layout(kind: Any) -> tuple[int, int, int, int] | None:
    """A field's form, its null branch, that of its items, and a value's width. None for deeper types."""
    null, kind = _without_null(kind)
    is_list = kind["type"] == "array"
    null_item, kind = _without_null(kind["items"]) if is_list else (_NEVER, kind)
    if not isinstance(name := kind["type"], str) or name == "array":
        return None
    form = _SINGLE if not is_list else _FLOATS if name in ("float", "double") else _LIST
    return form, null, null_item, _WIDTHS.get(name, _NUMBER)


@loop
def _size(data: _Bytes, at: int) -> tuple[int, int]:
    """A varint as a count, and where it ends. One that is negative or too large reaches past the data."""
    number = shift = 0
    while at < len(data) and shift < 64:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return (len(data) if number & 1 or not 0 <= number < 2 * len(data) else number >> 1), at
    return 0, len(data) + 1


@loop
def _after(data: _Bytes, at: int, width: int) -> int:
    if width > 0:
        return at + width
    size, at = _size(data, at)
    return at + size if width == _SIZED else at


@loop
def _after_items(data: _Bytes, at: int, count: int, null: int, width: int, are_floats: bool) -> int:
    """The end of the data if there is a null among floats, or damage."""
    if are_floats:
        end, odd = at + count * (width + (null != _NEVER)), 0
        if null != _NEVER and end < len(data):
            for tag in data[at : end : width + 1]:
                odd |= tag ^ (2 - 2 * null)
        return len(data) if odd else end
    for _ in range(count):
        if at >= len(data) or (null != _NEVER and data[at] | 2 != 2):
            return len(data)
        at = at + 1 if data[at] == 2 * null else _after(data, at + (null != _NEVER), width)
    return at


@long_loop
def _walk(data: _Bytes, layouts: Ints, cuts: Ints, lengths: Ints) -> bool:
    """Sets where each list of floats starts and ends, and its length. False leaves the records to polars."""
    at = cut = 0
    for record in range(len(lengths)):
        for field in range(len(layouts)):
            form, null, null_item, width = layouts[field]
            start, count = at, 0
            at += null != _NEVER
            if at > len(data) or (null != _NEVER and data[start] | 2 != 2):  # a branch is 0 or 2
                return False
            if null == _NEVER or data[start] != 2 * null:
                if form == _SINGLE:
                    at = _after(data, at, width)
                    continue
                count, at = _size(data, at)
                at = _after_items(data, at, count, null_item, width, form == _FLOATS)
                if count and (at >= len(data) or data[at]):
                    return False
                at += count > 0
            if form == _FLOATS:
                lengths[record, cut % lengths.shape[1]] = count
                cuts[2 * cut + 1], cuts[2 * cut + 2], cut = start, at, cut + 1
    cuts[-1] = at
    return at == len(data)
