"""How records are read, and what is to be learned from them."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from linucb.data.limits import MAX_MAGNITUDE
from linucb.data.times import END_OF_TIME, NO_TIME, TIME_UNITS, Duration, as_time
from linucb.errors import UsageError
from linucb.io.listing import FORMATS

# Each standard field with the option that names another column for it.
COLUMN_OPTIONS = {
    "arm": "arm_column",
    "reward": "reward_column",
    "event_id": "id_column",
    "timestamp": "time_column",
    "weight": "weight_column",
    "propensity": "propensity_column",
}


def _check_time_format(pattern: str) -> None:
    try:
        if "%" not in pattern:
            raise ValueError
        datetime.strptime(datetime.now(UTC).strftime(pattern), pattern)
    except (ValueError, re.error):
        raise UsageError(
            f"--time-format takes strptime's codes, such as '%d/%m/%Y %H:%M', not {pattern!r}"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Where a record's fields are, how its text is spelled, and which times to keep."""

    arm_column: str | None = None
    reward_column: str | None = None
    id_column: str | None = None
    time_column: str | None = None
    weight_column: str | None = None
    propensity_column: str | None = None
    reward_id_column: str | None = None
    reward_time_column: str | None = None
    reward_value: float | None = None
    delimiter: str | None = None  # found from the header, if it is not given
    skip_lines: int = 0  # above a CSV file's header; also found, if it is 0
    columns: Sequence[str] = ()  # the names for a CSV file that has no header
    columns_of_rewards: Sequence[str] = ()
    escape_char: str | None = None  # before a quote within a CSV cell, in place of a second quote
    null: Sequence[str] | None = None  # the CSV cells that mean no value, in place of \N and NULL
    encoding: str = "utf-8"
    decimal: str = "."
    time_format: str | None = None
    time_unit: str = "s"
    since: object = None  # inclusive; any value that a timestamp may be
    until: object = None  # exclusive
    format: str | None = None  # of a log's files, whatever their extension
    apprentice_until: object = None  # dsjson events before this time showed their baseline

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UsageError(f"there is no text encoding {self.encoding!r}; try cp1252 or utf-16") from None
        if self.delimiter is not None and not re.fullmatch(r"[\x01-\t\x0e-!#-\x7f]", self.delimiter):
            raise UsageError(f"the delimiter must be one ASCII character, not {self.delimiter!r}")
        if self.escape_char is not None and not re.fullmatch(r"[!#-+/:<-@\\^`~]", self.escape_char):
            raise UsageError(f"the escape character must be one sign, such as '\\', not {self.escape_char!r}")
        for names in (self.columns, self.columns_of_rewards):
            if len(set(names)) < len(names):
                raise UsageError(f"each column needs a name of its own, and {','.join(names)} repeats one")
        if self.skip_lines < 0:
            raise UsageError(f"the number of lines to skip must be 0 or more, not {self.skip_lines}")
        if self.time_format is not None:
            _check_time_format(self.time_format)
        if self.decimal not in (".", ","):
            raise UsageError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if self.time_unit not in TIME_UNITS:
            raise UsageError(f"the time unit must be s, ms, us or ns, not {self.time_unit!r}")
        if self.reward_value is not None and not abs(self.reward_value) <= MAX_MAGNITUDE:
            raise UsageError(f"the reward value must be a finite number, not {self.reward_value}")
        try:
            since, until = self.time_range
        except ValueError as error:
            raise UsageError(f"--since and --until take a time such as 2024-05-01T12:00: {error}") from None
        if since >= until:
            raise UsageError("--since must be earlier than --until")
        if self.format not in (None, *FORMATS):
            raise UsageError(f"the format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        try:
            _ = self.apprentice_end
        except ValueError as error:
            raise UsageError(f"--apprentice-until takes a time such as 2024-05-01T12:00: {error}") from None

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name.startswith("utf-8")

    @property
    def named_columns(self) -> dict[str, str]:
        named = {name: getattr(self, option) for name, option in COLUMN_OPTIONS.items()}
        return {name: column for name, column in named.items() if column is not None}

    @property
    def reward_options(self) -> dict[str, Any]:
        """Those that were given, for the model to remember."""
        names = "reward_id_column", "reward_time_column", "reward_value"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def at_any_time(self) -> Self:
        """For the rewards and requests beside a log: the range, `columns` and dsjson are its events'."""
        kind = None if self.format == "dsjson" else self.format
        return replace(self, since=None, until=None, format=kind, columns=())

    def for_rewards(self) -> Self:
        return replace(self.at_any_time(), columns=self.columns_of_rewards)

    def for_items(self) -> Self:
        return replace(self, format=None, columns=())

    @property
    def apprentice_end(self) -> int:
        given = self.apprentice_until
        return NO_TIME if given is None else as_time(given, self.time_unit, self.time_format)

    @property
    def has_range(self) -> bool:
        return self.since is not None or self.until is not None

    @property
    def time_range(self) -> tuple[int, int]:
        return (
            NO_TIME if self.since is None else as_time(self.since, self.time_unit, self.time_format),
            END_OF_TIME if self.until is None else as_time(self.until, self.time_unit, self.time_format),
        )


@dataclass(frozen=True, kw_only=True)
class Training:
    """The features and the regression. What is left out comes from the resumed model, or is the default.

    Column lists may hold `*` patterns.
    """

    features: Sequence[str] = ()
    categorical: Sequence[str] = ()
    hashed: Mapping[str, int] = field(default_factory=dict)
    standardize: bool = False
    intercept: bool = False
    shared_features: Sequence[str] = ()
    arm_features: str | None = None  # the path of an item table
    arm_categorical: Sequence[str] = ()
    dimension: int | None = None  # of `context`, where there are no records to look at
    shared_dimension: int | None = None
    ridge: float | None = None
    half_life: Duration | None = None
    arm_ttl: Duration | None = None
    catalogue: str | None = None  # the path of an item table that also says what is on offer
    shared_only: bool = False
    hash_dimension: int | None = None  # of a shared-only model
    slots: int | None = None
    drop_features: Sequence[str] = ()  # of the resumed model
    extend_items: bool = False  # the resumed model takes in the item table's new columns and categories
    missing: str | None = None  # "mean" or "zero", for a number that a record lacks

    def __post_init__(self) -> None:
        if self.missing not in (None, "mean", "zero"):
            raise UsageError(f"a missing number is filled with the mean or zero, not {self.missing!r}")
