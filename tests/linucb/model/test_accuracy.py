"""Over long logs, the stepped model keeps the accuracy that docs/maths.md states."""

import pytest

from tests.accuracy_study import made_up, magic, measure
from tests.support import shared

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", made_up())
def test_columns_of_any_scale(name):
    _, mean_error, width_error = measure(*made_up()[name])
    collinear = name == "two columns of epoch seconds"
    assert mean_error < (1e-5 if collinear else 1e-9)
    assert width_error < (1e-3 if collinear else 1e-9)


def test_a_real_table_with_unscaled_columns_is_stepped_and_exact():
    counts, mean_error, width_error = measure(*magic(shared("data/uci/magic.csv.gz")))
    assert counts["stepped"] > 0.99 * 19_020
    assert mean_error < 1e-9 and width_error < 1e-9
