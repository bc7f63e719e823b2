"""A metric that is called on arrays follows the rules of an audit."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.dummy
import sklearn.metrics

import polars_regmetrics as prm
from polars_regmetrics._definition.naming import resolve_metric


@pytest.mark.parametrize(
    "actual",
    [
        np.ma.masked_invalid([1.0, np.inf, 7.0]),
        pd.Series([1.0, np.nan, 7.0]),
        pd.Series([1, None, 7], dtype="Int64"),
        pl.Series([1, None, 7]),
        [1, None, 7],
    ],
    ids=lambda actual: type(actual).__name__,
)
def test_missing_element_is_left_out(actual):
    assert prm.metrics.mae()(actual, [2.0, 100.0, 4.0]) == 2


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_durations_are_seconds(unit):
    actual = np.array([120, 60], "m8[s]").astype(f"m8[{unit}]")
    assert prm.metrics.mae()(actual, [dt.timedelta(seconds=90)] * 2) == 30


def test_column_vector_is_not_broadcast():
    assert prm.metrics.mae()(np.array([1.0, 5.0]), np.array([[2.0], [5.0]])) == 0.5


def test_series_with_different_indexes_raise_input_error():
    with pytest.raises(prm.InputError, match="index"):
        prm.metrics.mae()(pd.Series([1, 2], index=[7, 3]), pd.Series([2, 1], index=[3, 7]))


def test_unsigned_elements_do_not_wrap():
    assert prm.metrics.bias()(np.array([1], np.uint8), np.array([3], np.uint8)) == -2


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("name", ["mean_absolute_error", "root_mean_squared_error", "r2_score"])
def test_several_targets_are_averaged_as_in_scikit_learn(name, convert):
    (y, p), weights = np.random.default_rng(0).normal(size=(2, 30, 3)), np.arange(30)
    expected = getattr(sklearn.metrics, name)(y, p, sample_weight=weights)
    assert resolve_metric(name)(convert(y), convert(p), weights) == pytest.approx(expected)


def test_opposite_biases_of_two_targets_do_not_cancel_in_scorer():
    model = sklearn.dummy.DummyRegressor().fit([[0]], [[0, 0]])
    assert prm.make_scorer("bias")(model, [[0]], [[2, -2]]) == -2


def test_targets_in_another_order_raise():
    frame = pl.DataFrame({"a": [1], "b": [2]})
    with pytest.raises(prm.InputError, match="Order them alike"):
        prm.metrics.mae()(frame, frame["b", "a"])
