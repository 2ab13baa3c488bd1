"""Many JSON objects decoded in one call, where that is sure to give what each would give by itself."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson
import polars as pl

_FAULTS = (Exception, pl.exceptions.PanicException)  # damaged bytes lead a decoder to raise nearly anything
_TEXT = r'"(?:[^"\\\x00-\x1f]|\\[^u]|\\u[^dD])*"'  # with no surrogates, which may lack their other half
_NUMBER = r"-?[0-9]{1,15}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?"  # a float holds any such integer
_MOST_FIELDS = 256  # past which the pattern is slower than Python
_LONG = r"-?[0-9]{1,18}"


class JsonRecords(Sequence[dict[str, Any]]):
    """Objects that `of_json` has passed, decoded only where one is asked for."""

    def __init__(self, values: list[bytes]) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        found = self.values[index]
        return JsonRecords(found) if isinstance(found, list) else orjson.loads(found)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(orjson.loads, self.values)

    def after(self, heads: list[bytes], without: Iterable[str]) -> list[bytes]:
        """Each JSON object of `heads`, with its object's fields added as they are spelled there."""
        fields = _lines(self.values).str.strip_chars_end().str.strip_prefix("{").str.strip_suffix("}")
        for name in without:
            fields = fields.str.replace(f'"{pl.escape_regex(name)}" *: *(?:{_TEXT}|[^,]*) *,?', "")
        joined = (_lines(heads).str.strip_suffix("}") + "," + fields).str.strip_chars_end(" ,") + "}"
        return joined.cast(pl.Binary).to_list()


def _lines(values: list[bytes]) -> pl.Series:
    return pl.Series(values, dtype=pl.Binary).cast(pl.String)


def _on_all_cores(lines: pl.Series, work: pl.Expr) -> pl.Series:
    return lines.to_frame().lazy().select(work).collect(engine="streaming").to_series().rechunk()


def of_json(values: list[bytes]) -> pl.DataFrame | None:
    """None unless each object has the longest one's fields, or some of them, in its order and types.

    Polars would turn a number into text, or drop a field, to fit a schema. So a pattern checks them first.
    """
    try:
        longest = orjson.loads(max(values, key=len))
        # Polars takes a name with a ^ or * for a pattern of names.
        if not 0 < len(longest) <= _MOST_FIELDS or re.search(r'[\\"^*]', "".join(longest)):
            return None
        shapes = {name: _shape(value) for name, value in longest.items()}
        members = (
            f'(?:"{pl.escape_regex(name)}" *: *(?:{pattern}|null) *,? *)?'
            for name, (_, pattern) in shapes.items()
        )
        pattern = rf"^\{{ *{''.join(members)}\}}\r?\n?$"
        lines, line = _lines(values), pl.first().str
        if not _on_all_cores(lines, line.contains(pattern)).all():
            return None
        kinds = pl.Struct({name: kind for name, (kind, _) in shapes.items()})
        frame = _on_all_cores(lines, line.json_decode(kinds)).struct.unnest()  # faster than read_ndjson
    except _FAULTS:
        return None
    if len(frame) != len(values):
        return None
    return pl.DataFrame({column.name: _as_written(column, longest[column.name]) for column in frame})


def _as_written(column: pl.Series, example: Any) -> pl.Series:
    """Whole numbers are read as floats, in case one is not."""
    kind: Any = pl.Int64
    flat = column
    while isinstance(example, list) and example:
        example, kind, flat = example[0], pl.List(kind), pl.Series(flat.to_arrow().flatten())
    whole = (
        type(example) is int and flat.dtype == pl.Float64 and ((flat % 1 == 0) & (flat.abs() < 1e15)).all()
    )
    return column.cast(kind) if whole else column


def _shape(value: Any, depth: int = 0) -> tuple[Any, str]:
    """The type of a column of such values, and the pattern of those that it holds unchanged."""
    if isinstance(value, list) and depth < 2:
        kind, item = _shape(value[0] if value else 0, depth + 1)
        return pl.List(kind), rf"\[ *(?:{item} *(?:, *{item} *)*)?\]"
    if type(value) is int and abs(value) >= 10**14:
        return pl.Int64, _LONG
    number, text = (pl.Float64, _NUMBER), (pl.String, _TEXT)
    return {int: number, float: number, bool: (pl.Boolean, "(?:true|false)")}.get(type(value), text)
