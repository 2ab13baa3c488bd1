"""Encoding the commonest requests without looking at each number. What is odd is left to `encoding.py`."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from linucb.data.arrays import Floats
from linucb.features.encoding import PER_CANDIDATE, as_record
from linucb.features.layout import Layout
from linucb.tables import as_items, as_row, as_rows

_FLOAT, _TEXT = np.dtype(np.float64), {str}


def numbers(shape: tuple[int, ...] | None, value: Any) -> Floats | None:
    """The value, where it is numbers of that shape. They may still be NaN or huge."""
    if type(value) is np.ndarray:
        if value.shape != shape:
            return None
        if value.dtype is _FLOAT:
            return value
        return value.astype(_FLOAT) if value.dtype.kind in "fiub" else None
    if type(value) not in (list, tuple) or not shape or len(value) != shape[0]:
        return None
    try:
        if len(shape) == 1:
            return np.frombuffer(array("d", value))
        if type(value[0]) is not list:
            return numbers(shape, np.array(value))
        flat = array("d")
        for row in value:
            flat.fromlist(row)
        return np.frombuffer(flat).reshape(shape) if set(map(len, value)) == {shape[1]} else None
    except (TypeError, ValueError, OverflowError):
        return None


def request_record(
    layout: Layout, context: Any, candidates: Any, each_context: Any, shared_context: Any, each_shared: Any
) -> dict[str, Any]:
    """`as_record`, but a shared-only model's candidates are still the caller's own objects."""
    context, candidates = as_row(layout, context), as_items(candidates)
    if not (each_context is shared_context is each_shared is None):
        each_context, shared_context, each_shared = (
            as_rows(None, each_context),
            as_row(None, shared_context),
            as_rows(None, each_shared),
        )
    given = {
        "candidate_contexts": each_context,
        "shared_context": shared_context,
        "candidate_shared_contexts": each_shared,
    }
    if type(context) is dict and "candidates" in context:
        listed, context = context["candidates"], context | {"candidates": None}
        candidates = as_items(listed) if candidates is None else candidates
    elif type(context) is not dict and not isinstance(context, Mapping):
        given, context = {"context": context} | given, None
    record = as_record(context) if context else {}
    if type(candidates) is list and (layout.crossed or _TEXT.issuperset(map(type, candidates))):
        record["candidates"] = candidates.copy()
    elif candidates is not None:
        record |= as_record(None, candidates=candidates)
    for field, value in given.items():
        if type(value) is np.ndarray:
            record[field] = value.copy()
        elif value is not None:
            rows = type(value) is list and value and type(value[0]) is list
            matrix = numbers((len(value), len(value[0])), value) if rows else None
            record[field] = as_record(None, value=value)["value"] if matrix is None else matrix
    return record


def contexts_of(layout: Layout, record: Mapping[str, Any]) -> Floats | None:
    """A request's encoded context, or one for each of its candidates, end to end in a new array.

    They may still be NaN or huge.
    """
    listed, varying = record.get("candidates"), not record.keys().isdisjoint(PER_CANDIDATE.values())
    if layout.columns or not layout.context:
        plain = not varying and (layout.context or "context" not in record)
        if not plain or (
            listed is not None and not (type(listed) is list and _TEXT.issuperset(map(type, listed)))
        ):
            return None
        return layout.finish(layout.raw_values(record))
    if varying and not (type(listed) is list and listed):
        return None
    raw = np.zeros((len(listed), layout.dimension) if varying and listed else layout.dimension)
    for field, places in layout.vector_places.items():
        own, width = record.get(PER_CANDIDATE[field]), places.stop - places.start
        values = numbers((width,), record.get(field)) if own is None else numbers((len(raw), width), own)
        if values is None:
            return None
        raw[..., places] = values
    if not layout.shared_context and PER_CANDIDATE["shared_context"] in record:
        return None
    if layout.scaling and not np.abs(raw).max() < 1e40:  # scaling would hide a number past the limit
        return None
    return layout.finish(raw).ravel()
