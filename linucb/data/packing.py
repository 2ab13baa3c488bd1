"""Versioned bytes, for whatever a runner or a stream's checkpoint stores.

The layout is `LUB`, a version byte, the length of a JSON header, the header, and then the arrays,
little-endian and 8-byte aligned. A later release must go on reading every version written here.
"""

import math
import struct
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from linucb.errors import LinUCBError

_MAGIC = b"LUB"
_VERSION = 1
_PREFIX = struct.Struct("<3sBI")


def pack(fields: dict[str, Any], **arrays: NDArray[Any] | None) -> bytes:
    """`fields` are JSON values. Arrays hold float64, int64 or text, or are None."""
    header, shapes, buffers = dict(fields), [], []
    for name, array in arrays.items():
        if array is None or array.dtype == object:
            header[name] = None if array is None else array.tolist()
        else:
            stored = np.ascontiguousarray(array, "<f8" if array.dtype.kind == "f" else "<i8")
            shapes.append((name, stored.dtype.str, stored.shape))
            buffers.append(stored.reshape(-1).data)
    text = orjson.dumps([header, shapes])
    text += b" " * (-len(text) % 8)
    return b"".join([_PREFIX.pack(_MAGIC, _VERSION, len(text)), text, *buffers])


def unpack(data: bytes) -> dict[str, Any]:
    """The fields and arrays by name. Numeric arrays are read-only views, text arrays are lists."""
    magic, version, length = _PREFIX.unpack_from(data)
    if magic != _MAGIC or version > _VERSION:
        raise LinUCBError("the stored state comes from a newer release of linucb-beam, or is damaged")
    offset = _PREFIX.size + length
    header, shapes = orjson.loads(data[_PREFIX.size : offset])
    fields = dict[str, Any](header)
    for name, dtype, shape in shapes:
        fields[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += fields[name].nbytes
    return fields
