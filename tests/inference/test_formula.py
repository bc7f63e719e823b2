"""NumPy's evaluation of a formula equals Polars' own."""

import itertools
import math

import numpy as np
import polars as pl
import pytest

from polars_regmetrics._inference.formula import compute_gradient, evaluate_formula

_VALUES = [0.0, -0.0, 1.0, -2.5, 3.0, math.nan, math.inf, -math.inf]
FRAME = pl.DataFrame(list(itertools.product(_VALUES, _VALUES)), ["a", "b"], orient="row")
A, B = pl.col("a"), pl.col("b")
MASKED = pl.when(B > 0).then(A)
NUMPY_FORMULAS = {
    "arithmetic": (1 - A**2 / B).abs() + (-A * 2).sqrt(),
    "comparisons": pl.when(A == B).then(1.0).when(A <= B).then(2.0).when(A > 1).then(A),
    "null condition": pl.when(MASKED > 0).then(A).otherwise(B),
    "null operands": MASKED - pl.when(A <= 1).then(B),
    "null is not NaN": pl.when(MASKED.is_nan()).then(1.0).when(MASKED.is_not_null()).then(B),
    "never null": A.is_not_null().cast(pl.Float64),
    "replaced zero": B / MASKED.replace(0.0, math.nan),
    "replaced NaN": MASKED.replace(math.nan, 7.0),
    "sum of conditions": ((A > 0) + (B > 0)).cast(pl.Float64),
}
POLARS_FORMULAS = {
    "infinite literal": pl.when(A > 0).then(math.inf).when(B > 0).then(math.nan).otherwise(A),
    "negative infinite literal": A + -math.inf,
    "other function": (A / B).log(),
    "Python function": A.map_batches(lambda column: column + 1, pl.Float64),
}


@pytest.mark.parametrize("name", NUMPY_FORMULAS | POLARS_FORMULAS)
def test_formula_equals_polars(name, monkeypatch):
    formula = (NUMPY_FORMULAS | POLARS_FORMULAS)[name]
    expected = FRAME.select(formula).to_series().to_numpy()
    if name in NUMPY_FORMULAS:
        monkeypatch.delattr(pl.DataFrame, "select_seq")
    actual = evaluate_formula(formula, {column.name: column.to_numpy() for column in FRAME})
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_gradient_is_exact():
    a, b = pl.col("a"), pl.col("b")
    formula = pl.when(b > 0).then((a / b).sqrt() * (1 - b).abs()).otherwise(-a)
    sums = {"a": np.array([16.0, 1]), "b": np.array([4.0, 0])}
    gradient = compute_gradient(formula, sums, dict.fromkeys(sums, np.ones(2)))
    assert {key: values.tolist() for key, values in gradient.items()} == {
        "a": [3 / 16, -1],
        "b": [2 - 3 / 4, 0],
    }
