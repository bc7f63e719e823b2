"""Actual against expected, and the ratio studies of mass appraisal."""

import math

import polars as pl

from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import compute_factor, normalize_by_dispersion

_ZERO_ACTUAL = "y = 0 and p ≠ 0"


def _compute_sales_ratio(rows: Rows) -> pl.Expr:
    return compute_factor(rows.predicted, rows.actual)


def _compute_deviation(rows: Rows) -> tuple[pl.Expr, pl.Expr]:
    """Return each ratio's distance from the median ratio, and that median."""
    median = rows.median(_compute_sales_ratio(rows))
    return _compute_sales_ratio(rows) - median, median


@metric(unit="target", formula="mean y", pools=True)
def mean_actual(rows: Rows) -> pl.Expr:
    """Mean of the actuals, on the rows that the model predicted.

    Examples:
        >>> prm.metrics.mean_actual()([10, 20, 90], [12, 16, None])
        15.0
    """
    _ = rows.predicted  # Reading it excludes the rows where it is null.
    return rows.mean(rows.actual)


@metric(unit="target", formula="mean p", pools=True)
def mean_predicted(rows: Rows) -> pl.Expr:
    """Mean of the predictions, on the rows that have an actual.

    Examples:
        >>> prm.metrics.mean_predicted()([10, 20, None], [12, 16, 90])
        14.0
    """
    return rows.mean(rows.predicted)


@metric(bounds=NON_NEGATIVE, interval=False, formula="Σ weight", pools=True)
def total_weight(rows: Rows) -> pl.Expr:
    """Total weight of the scored rows, such as their exposure. Without weights, their number.

    Examples:
        >>> prm.metrics.total_weight()([10, 20], [12, 16], sample_weight=[0.5, 1])
        1.5
    """
    _ = rows.error
    return rows.sum(pl.lit(1.0))


@metric(
    best=1.0,
    formula="Σy / Σp",
    undefined="inf where only Σp is 0",
    title="actual to expected",
    pools=True,
)
def actual_to_expected(rows: Rows) -> pl.Expr:
    """Total actuals over total predictions. Above 1, the model predicts too little.

    Examples:
        >>> prm.metrics.actual_to_expected()([0, 3], [1, 1])
        1.5
    """
    return compute_factor(rows.sum(rows.actual), rows.sum(rows.predicted))


@metric(best=1.0, formula="median r", undefined=f"inf where half the rows have {_ZERO_ACTUAL}")
def median_ratio(rows: Rows) -> pl.Expr:
    """Median of the ratios r = p / y: the level of appraisal.

    Examples:
        >>> prm.metrics.median_ratio()([100, 200, 400], [90, 190, 480])
        0.95
    """
    return rows.median(_compute_sales_ratio(rows))


@metric(
    unit="fraction",
    formula="mean |r − median r| / median r",
    undefined=f"median r = 0, or {_ZERO_ACTUAL}",
    title="COD",
)
def cod(rows: Rows) -> pl.Expr:
    """Coefficient of dispersion of the ratios r = p / y, as a fraction.

    Examples:
        >>> prm.metrics.cod()([4, 4, 4], [3, 4, 6])
        0.25
    """
    deviation, median = _compute_deviation(rows)
    return normalize_by_dispersion(rows.mean(deviation.abs()), median)


@metric(
    best=1.0,
    formula="mean r / (Σp / Σy)",
    undefined=f"Σp = 0, or {_ZERO_ACTUAL}",
    title="PRD",
    pools=True,
)
def prd(rows: Rows) -> pl.Expr:
    """Price-related differential. Above 1, large actuals get lower ratios than small ones.

    Examples:
        >>> prm.metrics.prd()([100, 300], [150, 150])
        1.3333333333333333
    """
    weighted_ratio = compute_factor(rows.sum(rows.predicted), rows.sum(rows.actual))
    return normalize_by_dispersion(rows.mean(_compute_sales_ratio(rows)), weighted_ratio)


@metric(
    best="zero",
    unit="fraction",
    formula="slope of (r − median r) / median r on log₂((y + p / median r) / 2)",
    undefined=f"a constant or non-positive value, or {_ZERO_ACTUAL}",
    title="PRB",
    pools=True,
)
def prb(rows: Rows) -> pl.Expr:
    """Price-related bias: the relative change in the ratio p / y when the value doubles.

    Examples:
        >>> round(prm.metrics.prb()([8, 16], [10, 12]), 4)
        -0.7844
    """
    deviation, median = _compute_deviation(rows)
    log_value = ((rows.actual + rows.predicted / median) / 2).log() / math.log(2)
    return normalize_by_dispersion(rows.cov(deviation, log_value), median * rows.var(log_value))
