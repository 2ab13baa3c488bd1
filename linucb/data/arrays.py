"""Array types, and the grouping that every block goes through."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Texts = NDArray[np.object_]


def texts(values: Iterable[str | None]) -> Texts:
    return np.fromiter(values, dtype=object)


def factorize(values: Iterable[Any]) -> tuple[list[Any], Ints]:
    """The distinct values in order of appearance, and each value's place among them."""
    places: dict[Any, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(places.__getitem__, values), np.int64)
    return list(places), codes


def among(values: Ints, ascending: Ints) -> Bools:
    """`np.isin`, for many looks into one sorted array."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return np.asarray(ascending.take(ascending.searchsorted(values), mode="clip") == values)


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key with the rows that hold it, in their order."""
    if not len(keys):
        return
    low = keys.min()
    # NumPy sorts 16-bit integers in linear time.
    small = (keys - low).astype(np.uint16) if keys.max() - low < 2**16 else keys
    order = np.argsort(small, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(small[order])) + 1):
        yield int(keys[rows[0]]), rows


@lru_cache(maxsize=8)
def _upper(size: int) -> Bools:
    return ~np.tri(size, k=-1, dtype=bool)


def pack_triangle(matrix: Floats) -> Floats:
    """The upper triangle, row by row."""
    return np.asarray(matrix[_upper(len(matrix))])


def unpack_triangle(packed: Floats, *, symmetric: bool = False) -> Floats:
    size = int((2 * len(packed)) ** 0.5)
    upper = _upper(size)
    matrix = np.zeros((size, size))
    matrix[upper] = packed
    if symmetric:
        matrix.T[upper] = packed
    return matrix
