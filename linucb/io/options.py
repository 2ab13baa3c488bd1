"""How records are read, and what is to be learned from them."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from linucb.data.limits import MAX_MAGNITUDE, MAX_SLOTS
from linucb.data.times import END_OF_TIME, NO_TIME, TIME_UNITS, Duration, as_time
from linucb.errors import UsageError
from linucb.options import checked, count, duration, names, number, option, switch

FORMATS = ("avro", "parquet", "jsonl", "dsjson", "csv")

# The groups of these options. Commands select by title or by name, so no title is an option's name.
COLUMNS = "columns and text"
JOINING = "joining, with --rewards"
FEATURES = "the features"
ITEMS = "items and pages"
LEARNING = "learning"

# Each standard field with the option that names another column for it.
COLUMN_OPTIONS = {
    "arm": "arm_column",
    "reward": "reward_column",
    "event_id": "id_column",
    "timestamp": "time_column",
    "weight": "weight_column",
    "propensity": "propensity_column",
}


def _delimiter(text: str) -> str:
    return "\t" if text in ("\\t", "tab") else text


def _buckets(text: str) -> list[tuple[str, int]]:
    pairs = [name.rpartition(":") for name in names(text)]
    if not all(column and buckets.isdecimal() for column, _, buckets in pairs):
        raise UsageError(f"must be COLUMN:BUCKETS, such as city:64, not {text!r}")
    return [(column, int(buckets)) for column, _, buckets in pairs]


def _weights(text: str) -> list[tuple[str, float]]:
    pairs = [re.fullmatch(r"(.+)[=:]([^=:]+)", name) for name in names(text)]
    if not all(pairs):
        raise UsageError(f"must be METRIC=WEIGHT, such as click=1,purchase=20, not {text!r}")
    return [(pair[1], number(pair[2])) for pair in pairs if pair]


def _checked_weights(weights: Mapping[str, float]) -> dict[str, float]:
    from linucb.data.events import MAX_METRICS, metric_key  # NumPy is not loaded for --help

    folded = {metric_key(name): float(weight) for name, weight in weights.items()}
    if len(folded) < len(weights) or len(folded) > MAX_METRICS or "" in folded:
        raise UsageError(f"--reward-weights takes up to {MAX_METRICS} metrics, each named once")
    if not all(abs(weight) <= MAX_MAGNITUDE for weight in folded.values()):
        raise UsageError("a metric's weight must be a finite number")
    return folded


_first = checked("0 or 1", int, lambda value: value in (0, 1))
_slots = checked(f"a whole number from 1 to {MAX_SLOTS}", int, lambda value: 1 <= value <= MAX_SLOTS)

_column = partial(option, group=COLUMNS)
_joining = partial(option, group=JOINING)
_feature = partial(option, group=FEATURES)
_feature_list = partial(_feature, metavar="A,B*", read=names, default=(), repeats=True)
_item = partial(option, group=ITEMS)
_learning = partial(option, group=LEARNING)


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

    arm_column: str | None = _column("the column to read as `arm`", "NAME")
    reward_column: str | None = _column("the column to read as `reward`", "NAME")
    id_column: str | None = _column("the column to read as `event_id`", "NAME")
    time_column: str | None = _column("the column to read as `timestamp`", "NAME")
    weight_column: str | None = _column("the column to read as `weight`", "NAME")
    propensity_column: str | None = _column("the column to read as `propensity`", "NAME")
    reward_id_column: str | None = _joining("the rewards' column that holds the event id", "NAME")
    reward_time_column: str | None = _joining("the rewards' column that holds the time", "NAME")
    reward_value: float | None = _joining("what each row is worth, for a table of clicks", "N", number)
    reward_weights: Mapping[str, float] | None = _joining(
        "what each metric adds to the reward, such as click=1,purchase=20 (1 each)",
        "METRIC=N",
        _weights,
        repeats=True,
        gather=dict,
    )
    first_slot: int = _column("the number of the top slot in a `slot` column (0)", "0|1", _first, default=0)
    delimiter: str | None = _column("between a CSV file's cells, or `tab` (sniffed)", "CHAR", _delimiter)
    skip_lines: int = _column("above a CSV file's header (sniffed)", "N", count, default=0)
    columns: Sequence[str] = _column("the names for a CSV file that has no header", "A,B", names, default=())
    columns_of_rewards: Sequence[str] = _column("the same for the --rewards", "A,B", names, default=())
    escape_char: str | None = _column("before a quote in a CSV cell, such as Spark's '\\'", "CHAR")
    null: Sequence[str] | None = _column("the CSV cells that mean no value ('\\N,NULL')", "A,B", names)
    encoding: str = _column("of text files (utf-8)", "NAME", default="utf-8")
    decimal: str = _column("the decimal mark of numbers written as text (.)", "CHAR", default=".")
    time_format: str | None = _column("for times that are not ISO 8601, such as '%d/%m/%Y %H:%M'", "FORMAT")
    time_unit: str = _column("of times that are numbers (s)", choices=tuple(TIME_UNITS), default="s")
    since: object = _column("use only records from this time on", "TIME")
    until: object = _column("use only records before this time", "TIME")
    format: str | None = _column("dsjson, jsonl, csv, parquet or avro, whatever the extension", "NAME")
    apprentice_until: object = _learning("dsjson events before this time showed their baseline", "TIME")

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UsageError(f"there is no text encoding {self.encoding!r}; try cp1252 or utf-16") from None
        if self.delimiter is not None and not re.fullmatch(r"[\x01-\t\x0e-!#-\x7f]", self.delimiter):
            raise UsageError(f"the delimiter must be one ASCII character, not {self.delimiter!r}")
        if self.escape_char is not None and not re.fullmatch(r"[!#-+/:<-@\\^`~]", self.escape_char):
            raise UsageError(f"the escape character must be one sign, such as '\\', not {self.escape_char!r}")
        for given in (self.columns, self.columns_of_rewards):
            if len(set(given)) < len(given):
                raise UsageError(f"each column needs a name of its own, and {','.join(given)} repeats one")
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
        if self.reward_weights is not None:
            object.__setattr__(self, "reward_weights", _checked_weights(self.reward_weights) or None)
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
        named = {name: getattr(self, field) for name, field in COLUMN_OPTIONS.items()}
        return {name: column for name, column in named.items() if column is not None}

    @property
    def reward_options(self) -> dict[str, Any]:
        """Those that were given, for the model to remember."""
        kept = "reward_id_column", "reward_time_column", "reward_value", "reward_weights"
        return {name: value for name in kept if (value := getattr(self, name)) is not None}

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


ridge_or_auto = checked(
    "a number above 0, or auto",
    lambda text: text if text == "auto" else float(text),
    lambda value: value == "auto" or 0 < value < float("inf"),
)


@dataclass(frozen=True, kw_only=True)
class Training:
    """The features and the regression. What is left out comes from the resumed model, or is the default.

    Column lists may hold `*` patterns.
    """

    use: Sequence[str] = _feature_list("the columns that an automatic model may use (all that are fit to)")
    ignore: Sequence[str] = _feature_list("columns that it must leave out")
    features: Sequence[str] = _feature_list("numeric columns, in place of `context`")
    categorical: Sequence[str] = _feature_list("columns to one-hot encode")
    hashed: Mapping[str, int] = _feature(
        "columns to hash into buckets", "A:64", _buckets, default={}, repeats=True, gather=dict
    )
    terms: Sequence[str] = _feature(
        "a feature of another kind of term, such as one that you added",
        "KIND:COLUMN",
        default=(),
        repeats=True,
        flags=["--term"],
    )
    standardize: bool = switch("centre and scale the numbers, as the first run finds them", group=FEATURES)
    intercept: bool = switch("add a constant feature, even beside `context` or a category", group=FEATURES)
    no_intercept: bool = switch("give named terms no constant feature", group=FEATURES)
    shared_features: Sequence[str] = _feature_list("numeric columns whose coefficients all arms share")
    arm_features: str | None = _feature("an item table, whose features are crossed with the context", "FILE")
    arm_categorical: Sequence[str] = _feature_list("columns of the item table whose numbers are categories")
    dimension: int | None = _learning("the length of `context`, if no record can be looked at", "N", count)
    shared_dimension: int | None = _learning("the same for `shared_context`", "N", count)
    ridge: float | str | None = _learning(
        "the ridge λ, or auto to learn the prior (auto; 1 for named terms)", "L", ridge_or_auto
    )
    half_life: Duration | None = _learning("halve an event's weight at this age", "DURATION", duration)
    arm_ttl: Duration | None = _learning("drop an arm with no event for this long", "DURATION", duration)
    catalogue: str | None = _item("a table of the items on offer, with their features", "FILE")
    shared_only: bool = switch("one regression over hashed visitor × item features", group=ITEMS)
    hash_dimension: int | None = _item("how many features that has (512)", "N", count)
    slots: int | None = _item("fill a page with N distinct arms", "N", _slots)
    drop_features: Sequence[str] = _learning(
        "columns for the resumed model to forget", "NAMES", names, default=(), repeats=True
    )
    extend_items: bool = switch("add the item table's new columns and categories to it", group=LEARNING)
    missing: str | None = _feature(
        "fill in a number that a record lacks (reject the record)", choices=("mean", "zero")
    )
    policy: Mapping[str, Any] = field(default_factory=dict)  # for the model to remember, as {"alpha": 0.3}

    def __post_init__(self) -> None:
        if self.intercept and self.no_intercept:
            raise UsageError("give only one of --intercept and --no-intercept")
        if self.missing not in (None, "mean", "zero"):
            raise UsageError(f"a missing number is filled with the mean or zero, not {self.missing!r}")
