"""The options that say how to read records."""

import argparse
from typing import Any

from linucb.data.limits import MAX_SLOTS
from pipeline.grammar.values import (
    Parser,
    checked,
    count,
    fraction,
    names,
)

_slots = checked(f"a whole number from 1 to {MAX_SLOTS}", int, lambda value: 1 <= value <= MAX_SLOTS)


def _hashed(text: str) -> list[tuple[str, int]]:
    pairs = [name.rpartition(":") for name in names(text)]
    if not all(column and buckets.isdecimal() for column, _, buckets in pairs):
        raise argparse.ArgumentTypeError(f"must be COLUMN:BUCKETS, such as city:64, not {text!r}")
    return [(column, int(buckets)) for column, _, buckets in pairs]


def _delimiter(text: str) -> str:
    return "\t" if text in ("\\t", "tab") else text


def add_columns(parser: Parser) -> None:
    add = parser.add_argument_group("columns and text").add_argument
    for option, holds in (
        ("arm", "arm"),
        ("reward", "reward"),
        ("id", "event_id"),
        ("time", "timestamp"),
        ("weight", "weight"),
        ("propensity", "propensity"),
    ):
        add(f"--{option}-column", metavar="NAME", help=f"the column to read as `{holds}`")
    add("--format", metavar="NAME", help="dsjson, jsonl, csv, parquet or avro, whatever the extension")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between a CSV file's cells, or `tab` (sniffed)")
    add("--skip-lines", type=count, default=0, metavar="N", help="above a CSV file's header (sniffed)")
    add(
        "--columns", type=names, default=(), metavar="A,B", help="the names for a CSV file that has no header"
    )
    add("--columns-of-rewards", type=names, default=(), metavar="A,B", help="the same for the --rewards")
    add("--escape-char", metavar="CHAR", help="before a quote in a CSV cell, such as Spark's '\\'")
    add("--null", type=names, metavar="A,B", help="the CSV cells that mean no value ('\\N,NULL')")
    add("--encoding", default="utf-8", metavar="NAME", help="of text files (utf-8)")
    add("--decimal", default=".", metavar="CHAR", help="the decimal mark of numbers written as text (.)")
    add(
        "--time-format",
        metavar="FORMAT",
        help="for times that are not ISO 8601, such as '%%d/%%m/%%Y %%H:%%M'",
    )
    add("--time-unit", choices=("s", "ms", "us", "ns"), default="s", help="of times that are numbers (s)")
    add("--since", metavar="TIME", help="use only records from this time on")
    add("--until", metavar="TIME", help="use only records before this time")


def add_features(parser: Parser) -> None:
    add = parser.add_argument_group("features").add_argument
    columns: dict[str, Any] = {"type": names, "action": "extend", "default": [], "metavar": "A,B*"}
    add("--features", **columns, help="numeric columns, in place of `context`")
    add("--categorical", **columns, help="columns to one-hot encode")
    add(
        "--hashed",
        type=_hashed,
        action="extend",
        default=[],
        metavar="A:64",
        help="columns to hash into buckets",
    )
    add(
        "--standardize", action="store_true", help="centre and scale the numbers, as the first run finds them"
    )
    add(
        "--missing", choices=("mean", "zero"), help="fill in a number that a record lacks (reject the record)"
    )
    add("--intercept", action="store_true", help="add a constant feature")
    add("--shared-features", **columns, help="numeric columns whose coefficients all arms share")
    add("--arm-features", metavar="FILE", help="an item table, whose features are crossed with the context")
    add("--arm-categorical", **columns, help="columns of the item table whose numbers are categories")


def add_items(
    parser: Parser, *, learning: bool = True, slots: str | None = "fill a page with N distinct arms"
) -> None:
    add = parser.add_argument_group("items and pages").add_argument
    add("--catalogue", metavar="FILE", help="a table of the items on offer, with their features")
    if slots:
        add("--slots", type=_slots, metavar="N", help=slots)
    if learning:
        add("--shared-only", action="store_true", help="one regression over hashed visitor × item features")
        add("--hash-dimension", type=count, metavar="N", help="how many features that has (512)")


def add_bad_records(parser: Parser, *, limited: bool = True) -> None:
    add = parser.add_argument_group("bad records").add_argument
    if not limited:
        add(
            "--rejected",
            metavar="PLACE",
            help="a file, or with a broker a folder or topic (beside the model)",
        )
        return
    add("--rejected", metavar="FILE", help="where they go, as JSON Lines (beside the main output)")
    add("--max-rejected", type=fraction, default=0.01, metavar="FRACTION", help="fail past this share (0.01)")
