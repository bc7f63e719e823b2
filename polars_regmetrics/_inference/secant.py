"""The gradient under which a function of means changes linearly between two samples."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._inference.formula import compute_gradient, evaluate_formula

_NODE_COUNT = 16
_MIN_RELATIVE_CHANGE = 1e-5


@ignore_float_errors
def compute_secant_gradient(
    formula: pl.Expr, keys: Sequence[str], first: Array, second: Array
) -> Array:
    """Return for each row a gradient by the means whose product with their change is the value's.

    `first` and `second` have a column for each sum in `keys`, of which the first is the weight. The
    result is the mean gradient on the line between them, corrected for the error of that integral.

    >>> sums = np.array([[1.0, 9.0]]), np.array([[2.0, 2.0]])
    >>> compute_secant_gradient((pl.col("s") / pl.col("w")).sqrt(), "ws", *sums).round(9).tolist()
    [[0.0, 0.25]]
    """
    start = second / second[:, :1]
    change = first / first[:, :1] - start
    # Some formulas read the number of rows, so the means are scaled to a realistic sample.
    size = (first[:, :1] + second[:, :1]) / 2
    nodes, node_weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    points = (start + (nodes[:, None, None] + 1) / 2 * change) * size
    magnitudes = abs(points) + 0.01 * abs(change) * size
    magnitudes = np.where(magnitudes > 0, magnitudes, size)
    sums, by_key = (
        dict(zip(keys, x.reshape(-1, len(keys)).T, strict=True)) for x in (points, magnitudes)
    )
    slopes = np.array(list(compute_gradient(formula, sums, by_key).values()))
    gradient = (node_weights / 2 @ slopes.reshape(len(keys), _NODE_COUNT, -1)).T * size
    gradient = np.where(change == 0, np.nan_to_num(gradient), gradient)
    gradient[:, 0] = 0
    parts = gradient * change
    ends = [evaluate_formula(formula, dict(zip(keys, x.T, strict=True))) for x in (first, second)]
    error, magnitude = ends[0] - ends[1] - parts.sum(axis=1), abs(parts).sum(axis=1)
    is_resolved = magnitude > _MIN_RELATIVE_CHANGE * (abs(ends[0]) + abs(ends[1]))
    correction = np.where(is_resolved, error / magnitude, 0.0)[:, None]
    return np.asarray(gradient * (1 + np.sign(parts) * correction))
