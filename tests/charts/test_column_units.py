"""Whether `metric_chart` shows a column as a percentage."""

import polars as pl
import pytest

from polars_regmetrics.report import metric_chart


def has_percent_axis(table, column, **options):
    encoding = metric_chart(table, column, **options).to_dict()["layer"][0]["encoding"]
    return encoding["x"]["axis"].get("format") == "~%"


def test_unit_follows_column_name_whatever_ran_before():
    frame = pl.DataFrame({"store": ["a", "b"], "y": [3.0, 7.0], "p": [4.0, 5.0]})
    table = frame.reg.audit(actual="y", predicted="p").evaluate("store", metrics=["wape", "mae"])
    rounded = table.with_columns(pl.col("wape", "mae").round(3))
    assert has_percent_axis(table, "wape") and has_percent_axis(rounded, "wape")
    assert not has_percent_axis(rounded, "mae")


@pytest.mark.parametrize(("column", "percent"), [("share", True), ("mape", False)])
def test_percent_option_overrides_inferred_unit(column, percent):
    table = pl.DataFrame({"store": ["a", "b"], column: [0.5, 0.75]})
    assert has_percent_axis(table, column, percent=percent) is percent
