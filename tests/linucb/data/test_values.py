"""The rules for single values: names, numbers, times and features."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest

from linucb import BadRecord, UsageError
from linucb.data.times import SECOND, as_duration, as_time
from linucb.data.values import as_number, as_text
from linucb.features.encoder import Encoder
from linucb.features.records import encode_record

MAY_FIRST = 1_714_521_600


@pytest.mark.parametrize(
    "value",
    [
        MAY_FIRST,
        f" {MAY_FIRST}.0 ",
        "2024-05-01",
        "2024-05-01T02:00:00+02:00",
        "2024-05-01 00:00:00 UTC",
        date(2024, 5, 1),
        datetime(2024, 5, 1),
        np.datetime64("2024-05-01", "ns"),
        np.datetime64("2024-05-01", "D"),
    ],
)
def test_a_time_has_many_spellings(value):
    assert as_time(value) == MAY_FIRST * SECOND


@pytest.mark.parametrize("value", ["", " ", "01/05/2024", "nan", True, None, [1], np.datetime64("NaT")])
def test_what_is_no_time_is_refused(value):
    with pytest.raises(BadRecord):
        as_time(value)


def test_durations():
    assert {as_duration(value) for value in ("90s", "1.5m", "90000ms", 90, timedelta(seconds=90))} == {9e7}
    for value in ("90", "-1s", "1w", float("nan")):
        with pytest.raises(UsageError):
            as_duration(value)


def test_names():
    values = [7, 7.0, Decimal("7.00"), b"7", "007", 7.5, True, "", float("nan")]
    assert [as_text(value, "arm") for value in values] == [*"7777", "007", "7.5", "true", None, None]


@pytest.mark.parametrize(("text", "decimal"), [("1,5", "."), ("1.500", ","), ("1_0", "."), ("inf", ".")])
def test_a_number_that_could_be_misread_is_refused(text, decimal):
    with pytest.raises(BadRecord):
        as_number(text, "price", decimal)


def test_scaling_a_column_leaves_the_intercept_of_the_same_name_alone():
    encoder = Encoder.of(numeric=["intercept"], intercept=True, scaling={"intercept": [1, 2]})
    assert encode_record(encoder, {"intercept": 7}).tolist() == [3, 1]
