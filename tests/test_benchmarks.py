"""The comparison of results in `benchmarks.regression`."""

import math

import polars as pl
import pytest

from benchmarks.regression_results import list_differences

TABLE = pl.DataFrame({"key": ["a", "b", None], "value": [1.0, math.nan, None]})


def test_list_differences_ignores_rounding():
    rounded = TABLE.with_columns(pl.col("value") + 1e-12)
    assert list_differences({"result": TABLE}, {"result": rounded}) == []


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (TABLE.with_columns(pl.col("value") + 1e-7), "value: 1 of 3 rows, as 1.0 -> 1.0000001"),
        (TABLE.fill_nan(None), "value: 1 of 3 rows, as nan -> None"),
        (TABLE.fill_null("c"), "key: 1 of 3 rows, as None -> 'c'"),
        (TABLE.cast({"value": pl.Float32}), "value: dtype Float64 -> Float32"),
        (TABLE.drop("key"), "columns removed: key"),
        (TABLE.head(2), "3 rows -> 2 rows"),
    ],
)
def test_list_differences_describes_change(changed, expected):
    assert list_differences({"result": TABLE}, {"result": changed}) == [f"result: {expected}"]


def test_list_differences_reports_new_exception():
    assert list_differences({"result": TABLE}, "KeyError: 'y'") == ["a result -> KeyError: 'y'"]
