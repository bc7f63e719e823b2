import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.io.samples import build_table, create_audit, evaluate_groups

FRAME = build_table(200)


class Subclass(pd.DataFrame):
    @property
    def _constructor(self):
        return Subclass


TRANSFORMS = {
    "subclass": Subclass,
    "unnamed DatetimeIndex": lambda t: t.set_index("day").rename_axis(None),
    "unnamed PeriodIndex": lambda t: t.set_index("day").rename_axis(None).to_period("D"),
    "index of date objects": lambda t: t.set_index(t["day"].dt.date.to_numpy()).drop(columns="day"),
    "index that repeats a column": lambda t: t.set_index(t["day"].to_numpy()),
    "MultiIndex": lambda t: t.set_index(["zip", "day"]).rename_axis(["zip", None]),
    "Period column": lambda t: t.assign(day=t["day"].dt.to_period("D")),
    "Period beside dates": lambda t: t.assign(month=t["day"].dt.to_period("M")),
    "duplicate column": lambda t: pd.concat([t, t[["y"]]], axis=1),
    "unused duplicate names": lambda t: t.join(t[["y", "p"]].set_axis(["x", "x"], axis=1)),
    "MultiIndex columns": lambda t: t.set_axis(pd.MultiIndex.from_product([t, [""]]), axis=1),
    "sparse": lambda t: t.astype({"p": pd.SparseDtype(float)}),
    "nullable": lambda t: t.convert_dtypes(),
    "objects": lambda t: t.astype(object),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_pandas_table_gives_same_result_as_frame(transform):
    assert_frame_equal(evaluate_groups(transform(FRAME.to_pandas())), evaluate_groups(FRAME))


UNUSUAL_COLUMNS = {
    "complex": np.arange(200) * 1j,
    "objects": [object()] * 200,
    "large integers": [1] * 199 + [2**80],
    "late text": [1.5] * 199 + ["a"],
    "late number": [dt.date(2024, 1, 1)] * 199 + [7],
    "ragged": [[1], {"a": 2}] * 100,
    "decimals": [Decimal(1)] * 199 + [Decimal("NaN")],
    "uuids": [uuid.UUID(int=index % 2) for index in range(200)],
    "intervals": pd.interval_range(0, 200),
    "nulls": [None] * 200,
    "empty categories": pd.Categorical([None] * 200),
    "mixed categories": pd.Categorical([1, "1"] * 100),
}


@pytest.mark.parametrize("column", UNUSUAL_COLUMNS.values(), ids=UNUSUAL_COLUMNS)
def test_unusual_column_does_not_fail_audit(column):
    audit = create_audit(FRAME.to_pandas().assign(extra=column))
    assert_frame_equal(audit.evaluate(ci=0.9), create_audit(FRAME).evaluate(ci=0.9))
    assert audit.worst_rows(3).height == 3
    assert "zip" in "".join(audit.segments()["segment"])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"]), ["low", "mid", "high"]),
        (pd.Categorical([1, 3, 2], [3, 2, 1], ordered=True), ["3", "2", "1"]),
        (pd.Categorical([10, 9, 8]), [8, 9, 10]),
        (pd.cut([12, 3, 7], [0, 5, 10, 20]), ["(0, 5]", "(5, 10]", "(10, 20]"]),
        (pd.arrays.IntervalArray.from_breaks([5, 9, 10, 11]), ["(5, 9]", "(9, 10]", "(10, 11]"]),
    ],
)
def test_categories_keep_their_order(column, expected):
    table = pd.DataFrame({"g": column, "y": [1, 2, 3], "p": 0})
    assert create_audit(table).evaluate("g")["g"].to_list() == expected


def test_missing_category_is_null():
    table = pd.DataFrame({"g": pd.Categorical(["a", None, None]), "y": 1, "p": 0})
    assert dict(create_audit(table).evaluate("g")["g", "n"].rows()) == {"a": 1, None: 2}


@pytest.mark.parametrize("dtype", [None, object])
@pytest.mark.parametrize("offset", ["+05:45", "-03:30", "-08:00"])
def test_fixed_offset_gives_local_periods(offset, dtype):
    times = pd.Series(pd.date_range(f"2024-01-01 00:00{offset}", periods=48, freq="h"), dtype=dtype)
    result = create_audit(pd.DataFrame({"at": times, "y": 1, "p": 0})).over_time("1d", ci=None)
    assert result["period", "n"].rows() == [(times[0], 24), (times[24], 24)]


def test_hourly_periods_keep_their_hours():
    table = pd.DataFrame({"y": 1, "p": 0}, pd.period_range("2024-01-01", periods=3, freq="h"))
    assert create_audit(table).over_time("1h", ci=None)["period"].dt.hour().to_list() == [0, 1, 2]


def test_unnamed_text_level_is_column():
    table = pd.concat({"a": FRAME.to_pandas(), "b": FRAME.to_pandas()})
    assert create_audit(table).evaluate("level_0")["level_0"].to_list() == ["a", "b"]


def test_role_with_duplicate_name_is_rejected():
    table = pd.DataFrame([[1, 2, 3]], columns=["y", "p", "p"])
    with pytest.raises(prm.InputError, match=r'"p \(\d\)"'):
        create_audit(table)


def test_integers_followed_by_floats_are_not_truncated():
    table = pd.DataFrame({"y": pd.Series([1] * 199 + [1.5], dtype=object), "p": 1})
    assert create_audit(table).evaluate(metrics="max_ae")["max_ae"].item() == 0.5
    assert create_audit(table).evaluate(pl.col("y").alias("g"))["g"].to_list() == [1, 1.5]


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [("k", "g"), ("k", "y"), ("m", 1), ("m", 2)]])
def test_roles_and_keys_accept_labels_that_are_not_strings(labels):
    table = pd.DataFrame([["a", 1, 2, 4], ["b", 1, 3, 6]], columns=pd.Index(labels))
    key, actual, *models = labels
    audit = prm.audit(table, actual=actual, predicted=models)
    assert audit.evaluate(key)["mae"].to_list() == [1, 3, 2, 5]
    assert audit.compare(models[0], by=[key], metric="mae")["diff"].to_list() == [2, 3]


def test_period_named_as_time_is_time_beside_dates():
    table = FRAME.to_pandas().assign(month=lambda t: t["day"].dt.to_period("M"))
    periods = create_audit(table, time="month").over_time("1d", ci=None)["period"]
    assert periods.to_list() == [dt.date(2024, month, 1) for month in (1, 2, 3)]
