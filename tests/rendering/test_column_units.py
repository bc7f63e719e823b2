"""Whether `metric_chart` shows a column as a percentage."""

import polars as pl
import pytest

from polars_regmetrics._charts.formatting import record_column_units
from polars_regmetrics.report import metric_chart


def has_percent_axis(table, column, **options):
    encoding = metric_chart(table, column, **options).to_dict()["layer"][0]["encoding"]
    return encoding["x"]["axis"].get("format") == "~%"


def test_recorded_unit_applies_after_sort_and_filter():
    table = pl.DataFrame({"store": ["a", "b", "c"], "err": [0.31, 0.11, 0.21]})
    assert not has_percent_axis(table, "err")
    record_column_units(table, {"err": "fraction"})
    assert has_percent_axis(table.sort("err").head(2), "err")
    assert not has_percent_axis(table.with_columns(pl.col("err") * 100), "err")


def test_recorded_unit_overrides_metric_name():
    table = pl.DataFrame({"store": ["a", "b"], "wape": [12.5, 7.25]})
    assert has_percent_axis(table, "wape")
    assert not has_percent_axis(record_column_units(table, {"wape": "target"}), "wape")


@pytest.mark.parametrize(("column", "percent"), [("share", True), ("mape", False)])
def test_percent_option_overrides_inferred_unit(column, percent):
    table = pl.DataFrame({"store": ["a", "b"], column: [0.5, 0.75]})
    assert has_percent_axis(table, column, percent=percent) is percent
