"""Many Avro messages decoded in one call, where that is sure to give what each would give by itself."""

import secrets
from collections.abc import Iterator
from typing import Any

import polars as pl

from linucb.io.formats.avro import _frame, _is_enum, _is_plain, _long

_FAULTS = (Exception, pl.exceptions.PanicException)  # damaged bytes lead a decoder to raise nearly anything


def of_avro(schema: Any, bodies: list[bytes]) -> pl.DataFrame | None:
    """None unless each record ends exactly where its message does, and has only valid booleans and unions."""
    types = {field["name"]: field["type"] for field in schema["fields"]}
    if not all(_is_enum(kind) or (_is_plain(kind) and not _has_lax_items(kind)) for kind in types.values()):
        return None
    frame = _as_one_file(schema, bodies)
    if frame is None or not (lax := [name for name, kind in types.items() if _is_lax(kind)]):
        return frame
    # Messages with the same nulls have one layout, in which those bytes can be read again as numbers.
    alike = frame.select(pl.col(lax).is_null()).with_columns(pl.Series(" ", bodies, pl.Binary))
    for nulls, group in alike.group_by(lax):
        layout = _spelled_out(types, [name for name, null in zip(lax, nulls, strict=True) if null])
        again = _as_one_file(schema | {"fields": list(layout)}, group[" "].to_list())
        valid = pl.col("^index.*$").is_between(0, 1), pl.col("^boolean.*$").is_between(-1, 0)  # in zigzag
        if again is None or not again.select(pl.all_horizontal(*valid).all()).item():
            return None
    return frame


def _is_lax(kind: Any) -> bool:
    """Whether polars makes a value of any byte here, where only two are valid."""
    return isinstance(kind, list) or (kind["type"] if isinstance(kind, dict) else kind) == "boolean"


def _value_type(kind: Any) -> Any:
    return kind[kind[0] == "null"] if isinstance(kind, list) else kind


def _has_lax_items(kind: Any) -> bool:
    items = value.get("items") if isinstance(value := _value_type(kind), dict) else None
    return items is not None and (_is_lax(items) or _has_lax_items(items))


def _spelled_out(types: dict[str, Any], nulls: list[str]) -> Iterator[dict[str, Any]]:
    for place, (name, kind) in enumerate(types.items()):
        if isinstance(kind, list):
            yield {"name": f"index{place}", "type": "long"}
        if name not in nulls:
            role, type_ = ("boolean", "long") if _is_lax(value := _value_type(kind)) else ("value", value)
            yield {"name": f"{role}{place}", "type": type_}


def _as_one_file(schema: Any, bodies: list[bytes]) -> pl.DataFrame | None:
    mark = secrets.randbits(62)
    marked = schema | {"fields": [*schema["fields"], {"name": f"end{mark}", "type": "long"}]}
    try:
        frame = _frame(marked, len(bodies), _long(mark).join([*bodies, b""]))
    except _FAULTS:
        return None
    return frame if (frame[f"end{mark}"] == mark).sum() == len(bodies) else None
