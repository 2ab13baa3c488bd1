"""The parser, and the kinds of value that options take."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from linucb.data.times import as_duration
from linucb.errors import UsageError

FILES = "files, globs or folders: Avro, Parquet, JSON Lines or CSV"


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation could swallow one of Beam's options.
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


# Each command's summary, and what adds its arguments.
Commands = dict[str, tuple[str, Callable[[Parser], None]]]


def checked(what: str, convert: Callable[[str], Any], holds: Callable[[Any], bool]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if holds(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {what}, not {text!r}")

    return read


count = checked("a whole number, 1 or more", int, lambda value: value >= 1)

port = checked("a port, from 0 to 65535", int, lambda value: 0 <= value < 2**16)

fraction = checked("a number from 0 to 1", float, lambda value: 0 <= value <= 1)

positive = checked("a number above 0", float, lambda value: 0 < value < float("inf"))

duration = checked("a duration such as 500ms, 30s, 10m, 2h or 7d", str, lambda text: as_duration(text) >= 0)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def leave_out(parser: Parser, *options: str) -> None:
    """Argparse has no public way to take an option out of a shared group."""
    for option in options:
        action = parser._option_string_actions.pop(option)
        action.container._remove_action(action)  # type: ignore[attr-defined]
