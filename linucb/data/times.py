"""Times and durations. Inside the product both are whole microseconds; times count from 1970 UTC."""

import re
import time
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Any

from linucb.errors import BadRecord, UsageError

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
NO_TIME = -(2**62)  # before every real time, with room to subtract from
END_OF_TIME = 2**62
EARLIEST = -62_135_596_800 * SECOND  # the year 1
UNITS = {"us": 1, "ms": 1000, "s": SECOND, "m": 60 * SECOND, "h": HOUR, "d": DAY}
TIME_UNITS = {"s": SECOND, "ms": 1000, "us": 1, "ns": 0.001}  # of times that are numbers
CLOCK_SKEW = 5 * UNITS["m"]
AHEAD_OF_CLOCK = (
    "its time is more than 5 minutes ahead of the clock, and would age the model; check its time zone"
)
_ZERO_IN_NANOS = -6_795_364_578_871_345  # where Go's year 1 lands when it overflows a count of nanoseconds
_ZERO_TEXT = re.compile(r"\s*(0001\D0?1\D0?1|0?1\W(0?1|Jan)\W0001|0000-00-00)(?!\d)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CLOCK = re.compile(
    r"T?(?P<time>\d{1,2}:\d\d(?::\d\d)?)(?P<fraction>(?<=:\d\d:\d\d)\.\d+)?\s?(?P<half>[AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<offset>[+-]\d\d(?::?\d\d)?)(?: \(.*\)| [A-Z]+$)?)?"
)

Duration = str | float | timedelta


def now() -> int:
    return time.time_ns() // 1000


def as_duration(value: Duration) -> int:
    """Text such as `10m`, a `timedelta`, or a number of seconds."""
    if isinstance(value, timedelta):
        micros = value.total_seconds() * SECOND
    elif not isinstance(value, str):
        micros = value * SECOND
    elif match := re.fullmatch(r"(\d+\.?\d*|\.\d+)(ms|s|m|h|d)|0", value.strip()):
        micros = float(match[1]) * UNITS[match[2]] if match[1] else 0
    else:
        raise UsageError(f"{value!r} is not a duration; write 500ms, 30s, 10m, 2h or 7d")
    if not 0 <= micros <= 365_000 * DAY:
        raise UsageError(f"the duration {value!r} must be between 0 and 1,000 years")
    return round(micros)


def format_duration(micros: int) -> str:
    unit = next(unit for unit in reversed(UNITS) if micros % UNITS[unit] == 0)
    return f"{micros // UNITS[unit]}{unit}"


def as_time(value: object, unit: str = "s", pattern: str | None = None) -> int:
    """A datetime, a number in `unit`, or text: by the strptime `pattern`, a number, or a date.

    A date is in ISO 8601, or in any spelling that can be read only one way.
    """
    if isinstance(value, str):
        value = _read_text(value.strip(), pattern)
    elif getattr(getattr(value, "dtype", None), "kind", None) == "M":  # NumPy's datetime64
        value = value.astype("datetime64[us]").item()  # type: ignore[attr-defined]
    # pandas' missing time is a datetime that differs from itself.
    if isinstance(value, date) and value == value:
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    try:
        micros = round(float(value) * TIME_UNITS[unit])  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        micros = NO_TIME
    if micros < EARLIEST or isinstance(value, bool):
        raise BadRecord("bad_timestamp", f"{value!r:.60} is not a time")
    return micros


def _read_text(text: str, pattern: str | None) -> datetime | float:
    readers: list[Callable[[str], datetime | float]] = [float, datetime.fromisoformat]
    readers = [lambda text: datetime.strptime(text, pattern), *readers] if pattern else [*readers, _spelled]
    for read in readers:
        try:
            # BigQuery writes " UTC" where ISO 8601 has "Z".
            return read(text if pattern else text.removesuffix(" UTC"))
        except ValueError:
            continue
    if pattern:
        raise BadRecord("bad_timestamp", f"{text!r:.60} does not match --time-format {pattern!r}")
    raise BadRecord(
        "bad_timestamp",
        f"{text!r:.60} is not a time that can be read only one way; give its spelling with --time-format, "
        "such as '%d/%m/%Y %H:%M'",
    )


def _spelled(text: str) -> datetime:
    """The day and the clock are read apart, since a log has few of each and reading one is slow."""
    if not (clock := _CLOCK.search(text)):
        return _day(text)
    day = _day(f"{text[: clock.start()]} {text[clock.end() :]}")
    fraction = timedelta(seconds=float(clock["fraction"] or 0))
    return (
        datetime.combine(day, _clock(f"{clock['time']} {clock['half'] or ''} {clock['offset'] or ''}"))
        + fraction
    )


@lru_cache(maxsize=2**12)
def _day(text: str) -> datetime:
    """Raises unless dateutil reads it alike whatever it is told to assume."""
    from dateutil.parser import parse

    if len(text) > 60 or not (year := re.search(r"(?<!\d)[12]\d{3}(?!\d)", text)):
        raise ValueError(text)
    orders = False, bool(text[: year.start()].strip())  # after a year comes the month
    defaults = datetime(2000, 1, 1), datetime(2004, 3, 2)
    try:
        (day,) = {
            parse(text, default=default, dayfirst=first, tzinfos=_no_zone)
            for first, default in zip(orders, defaults, strict=True)
        }
    except OverflowError:
        raise ValueError(text) from None
    if day != datetime(int(year[0]), day.month, day.day):
        raise ValueError(text)
    return day


def _no_zone(name: str | None, offset: int | None) -> None:
    if name or offset:
        raise ValueError(name)


@lru_cache(maxsize=2**17)
def _clock(text: str) -> Any:
    from dateutil.parser import parse

    return parse(text).timetz()


def is_zero_time(micros: Any) -> Any:
    """Go and .NET write no time as the start of the year 1, which a zone or a calendar moves by days."""
    return (abs(micros - EARLIEST) <= 3 * DAY) | (abs(micros - _ZERO_IN_NANOS) <= SECOND)


def as_record_time(
    value: object,
    unit: str = "s",
    pattern: str | None = None,
    *,
    ageing: bool = False,
    absent: int | None = None,
) -> int:
    """Like `as_time`, but a time far ahead is refused. A model that is `ageing` allows far less.

    A value that stands for no time gives `absent`, by default the present.
    """
    spelled_zero = isinstance(value, str) and _ZERO_TEXT.match(value)
    micros = EARLIEST if spelled_zero else as_time(value, unit, pattern)
    if is_zero_time(micros):
        return now() if absent is None else absent
    if micros > now() + DAY:
        past = (name for name, size in TIME_UNITS.items() if micros / TIME_UNITS[unit] * size <= now() + DAY)
        finer = next(past, "ns")
        raise BadRecord(
            "future_timestamp",
            f"{value!s:.60} is more than a day in the future; if it counts {finer}, give --time-unit {finer}",
        )
    if ageing and micros > now() + CLOCK_SKEW:
        raise BadRecord("future_timestamp", AHEAD_OF_CLOCK)
    return micros


def format_time(micros: int) -> str:
    seconds, fraction = divmod(int(micros), SECOND)
    return _format_of_second(seconds) % fraction


@lru_cache(maxsize=16)
def _format_of_second(seconds: int) -> str:
    return (_EPOCH + timedelta(seconds=seconds)).isoformat().replace("+", ".%06d+")
