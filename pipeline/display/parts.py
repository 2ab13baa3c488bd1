"""A command's result as tables and paragraphs, which a terminal and a notebook both show."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from linucb.report.text import cell, printable
from pipeline.display.terminal import print_json, print_table, print_verdict


class Table(NamedTuple):
    rows: Sequence[Sequence[object]]
    header: Sequence[str] = ()


class Verdict(NamedTuple):
    verdict: str
    reason: str


Part = Table | Verdict | str


def metric_parts(result: Mapping[str, Any], *columns: tuple[str, str, str]) -> Iterator[Part]:
    """Each of the `columns` is a heading, and the two keys of its number in a metric's result."""
    rows = [
        (
            name,
            *(found[key][part] for _, key, part in columns),
            *found["difference"].values(),
            found["verdict"],
        )
        for name, found in result["metrics"].items()
    ]
    if rows:
        yield Table(rows, ("metric", *(column[0] for column in columns), "difference", "95% from", "to", ""))


def print_parts(parts: Iterable[Part]) -> None:
    for place, part in enumerate(parts):
        if place:
            print()
        if isinstance(part, Table):
            print_table(*part)
        elif isinstance(part, Verdict):
            print_verdict(*part)
        else:
            print(printable(part))


def print_result(result: Mapping[str, Any], parts: Iterable[Part], as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print_parts(parts)


def as_html(part: Part) -> str:
    if isinstance(part, Table):
        rows = "".join(_row("td", row) for row in part.rows)
        return f"<table>{_row('th', part.header) if part.header else ''}{rows}</table>"
    if isinstance(part, Verdict):
        return f"<p><b>{escape(cell(part.verdict))}</b>: {escape(cell(part.reason))}</p>"
    return f"<p>{escape(cell(part))}</p>"


def _row(tag: str, values: Sequence[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell(value))}</{tag}>" for value in values) + "</tr>"
