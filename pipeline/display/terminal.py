"""What the commands print. Users' text goes through `printable`, so it cannot drive the terminal."""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import combining, east_asian_width

from linucb.report.text import cell, printable


def say(message: str) -> None:
    """A notice, warning or error, on standard error."""
    print(f"linucb: {printable(message)}", file=sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def _width(text: str) -> int:
    """In a terminal's cells: a Chinese character takes two, and an accent on its own none."""
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if not combining(c))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Under a header, columns of numbers are aligned right."""
    values = list(rows)
    cells = [[cell(value) for value in row] for row in ([header] if header else []) + values]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    numeric = [
        bool(header) and any(isinstance(row[i], int | float) for row in values) for i in range(len(widths))
    ]
    for row in cells:
        gaps = (" " * (width - _width(text)) for text, width in zip(row, widths, strict=True))
        padded = (
            gap + text if right else text + gap for text, gap, right in zip(row, gaps, numeric, strict=True)
        )
        print("  ".join(padded).rstrip())


def print_verdict(verdict: str, reason: str) -> None:
    print(textwrap.fill(printable(f"{verdict}: {reason}"), 100, break_on_hyphens=False))


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))
