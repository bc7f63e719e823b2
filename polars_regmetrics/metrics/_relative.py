"""Errors relative to the actuals."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import math
from typing import Literal

import polars as pl

from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import compute_ratio
from polars_regmetrics.metrics._parameters import check_fraction

_ZERO_ACTUAL = "inf where y = 0 and e ≠ 0"


def _compute_ape(rows: Rows) -> pl.Expr:
    return compute_ratio(rows.error, rows.actual).abs()


@metric(
    unit="fraction",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean |e / y|",
    undefined=_ZERO_ACTUAL,
    title="MAPE",
)
def mape(rows: Rows) -> pl.Expr:
    """Mean absolute percentage error, as a fraction.

    Examples:
        >>> prm.metrics.mape()([8, 16], [10, 8])
        0.375
    """
    return rows.mean(_compute_ape(rows))


@metric(
    unit="fraction",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="median |e / y|",
    undefined="inf where half the rows have y = 0 and e ≠ 0",
)
def median_ape(rows: Rows) -> pl.Expr:
    """Median absolute percentage error, as a fraction.

    Examples:
        >>> prm.metrics.median_ape()([8, 16, 1], [10, 8, 90])
        0.5
    """
    return rows.median(_compute_ape(rows))


@metric(
    unit="fraction",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="√(mean (e / y)²)",
    undefined=_ZERO_ACTUAL,
    title="RMSPE",
    quadratic=True,
)
def rmspe(rows: Rows) -> pl.Expr:
    """Root mean squared percentage error, as a fraction.

    Examples:
        >>> prm.metrics.rmspe()([8, 8], [9, 1])
        0.625
    """
    return rows.mean(_compute_ape(rows) ** 2).sqrt()


@metric(bounds=(0, math.pi / 2), propagates=True, formula="mean arctan |e / y|", title="MAAPE")
def maape(rows: Rows) -> pl.Expr:
    """Mean arctangent absolute percentage error. An error where y = 0 counts as pi / 2.

    Examples:
        The mean of 0 and pi / 2 is pi / 4.

        >>> round(prm.metrics.maape()([4, 0], [4, 1]), 4)
        0.7854
    """
    return rows.mean(_compute_ape(rows).arctan())


@metric(best="high", unit="fraction", bounds=(0, 1), formula="share with |e / y| ≤ tolerance")
def within_percent(rows: Rows, tolerance: float) -> pl.Expr:
    """Share of predictions within `tolerance` of the actual, where 0.1 is 10%.

    Args:
        tolerance: The inclusive limit, as a fraction of the absolute actual.

    Raises:
        InputError: If `tolerance` is not between 0 and 1.

    Examples:
        >>> prm.metrics.within_percent(0.25)([8, 16], [10, 8])
        0.5
    """
    check_fraction("tolerance", tolerance)
    return rows.mean(_compute_ape(rows) <= tolerance)


@metric(
    best="zero",
    unit="fraction",
    propagates=True,
    formula="mean e / y",
    undefined=_ZERO_ACTUAL,
    title="MPE",
)
def mpe(rows: Rows) -> pl.Expr:
    """Mean percentage error, as a fraction.

    Examples:
        >>> prm.metrics.mpe()([8, 16], [10, 8])
        0.125
    """
    return rows.mean(compute_ratio(rows.error, rows.actual))


@metric(
    best="zero", unit="fraction", formula="Σe / Σy", undefined="inf where only Σy is 0", pools=True
)
def percent_bias(rows: Rows) -> pl.Expr:
    """Total error as a share of total actuals.

    Examples:
        >>> prm.metrics.percent_bias()([8, 16], [10, 8])
        0.25
    """
    return compute_ratio(rows.sum(rows.error), rows.sum(rows.actual))


@metric(
    unit="fraction",
    bounds=NON_NEGATIVE,
    formula="Σ|e| / Σ|y|",
    undefined="inf where every y is 0 and some e ≠ 0",
    title="WAPE",
    pools=True,
)
def wape(rows: Rows) -> pl.Expr:
    """Total absolute error as a share of total absolute actuals.

    Unlike `mape`, it stays finite when some actuals are zero.

    Examples:
        >>> prm.metrics.wape()([0, 8], [1, 5])
        0.5
    """
    return compute_ratio(rows.mean(rows.error.abs()), rows.mean(rows.actual.abs()))


@metric(
    unit="fraction",
    bounds=(0, 2),
    propagates=True,
    formula="mean 2|e| / (|y| + |p|)",
    title="SMAPE",
)
def smape(rows: Rows) -> pl.Expr:
    """Symmetric mean absolute percentage error, from 0 to 2.

    Examples:
        >>> prm.metrics.smape()([3, 5], [5, 3])
        0.5
    """
    return rows.mean(2 * compute_ratio(rows.error.abs(), rows.actual.abs() + rows.predicted.abs()))


@metric(
    unit="fraction",
    bounds=NON_NEGATIVE,
    formula="RMSE over y's |mean|, range, std or iqr",
    undefined="inf where only the divisor is 0",
    title="NRMSE",
    quadratic=True,
    pools=True,
)
def nrmse(rows: Rows, by: Literal["mean", "range", "std", "iqr"] = "mean") -> pl.Expr:
    """RMSE relative to the mean or the dispersion of the actuals.

    Args:
        by: The divisor, a statistic of the actuals: "mean" (its absolute value), "range", "std" or
            "iqr".

    Raises:
        InputError: If `by` is any other value.

    Examples:
        >>> prm.metrics.nrmse("range")([10, 20], [11, 13])
        0.5
    """
    y = rows.actual
    scales = {
        "mean": lambda: rows.mean(y).abs(),
        "range": lambda: rows.max(y) - rows.min(y),
        "std": lambda: rows.std(y),
        "iqr": lambda: rows.quantile(y, 0.75) - rows.quantile(y, 0.25),
    }
    if by not in scales:
        raise InputError(f'by must be "mean", "range", "std" or "iqr", not {by!r}.')
    return compute_ratio(rows.mean(rows.error**2).sqrt(), scales[by]())


def _compute_log1p(x: pl.Expr) -> pl.Expr:
    # log1p(-1) is minus infinity, but the domain excludes -1 as it does all smaller values.
    return pl.when(x == -1).then(math.nan).otherwise(x).log1p()


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean (log(1 + y) − log(1 + p))²",
    undefined="y or p ≤ −1",
    title="MSLE",
    quadratic=True,
)
def msle(rows: Rows, base: float = math.e) -> pl.Expr:
    """Mean squared logarithmic error.

    Args:
        base: The base of the logarithm.

    Raises:
        InputError: If `base` is not a finite number above 1.

    Examples:
        >>> round(prm.metrics.msle(base=2)([7], [1]), 9)
        4.0
    """
    check_number("base", base, above=1)
    log_error = _compute_log1p(rows.actual) - _compute_log1p(rows.predicted)
    return rows.mean((log_error if base == math.e else log_error / math.log(base)) ** 2)


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="√MSLE",
    undefined="y or p ≤ −1",
    title="RMSLE",
    quadratic=True,
)
def rmsle(rows: Rows, base: float = math.e) -> pl.Expr:
    """Root mean squared logarithmic error.

    Args:
        base: The base of the logarithm.

    Raises:
        InputError: If `base` is not a finite number above 1.

    Examples:
        >>> round(prm.metrics.rmsle(base=10)([999], [9]), 9)
        2.0
    """
    return msle.function(rows, base).sqrt()
