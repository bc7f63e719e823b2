"""Goodness of fit, and correlation between actuals and predictions."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import math

import polars as pl

from polars_regmetrics._core.errors import check_number
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import mask_undefined, normalize_by_dispersion
from polars_regmetrics.metrics._losses import compute_pinball_loss
from polars_regmetrics.metrics._parameters import check_fraction

AT_MOST_ONE = (-math.inf, 1.0)
_CONSTANT_ACTUAL = "constant y"
_EITHER_CONSTANT = "constant y or p"


def _compute_correlation(rows: Rows, x: pl.Expr, y: pl.Expr) -> pl.Expr:
    return normalize_by_dispersion(rows.cov(x, y), rows.std(x) * rows.std(y)).clip(-1, 1)


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − mean e² / var y",
    undefined=_CONSTANT_ACTUAL,
    title="R²",
    quadratic=True,
    pools=True,
)
def r2(rows: Rows) -> pl.Expr:
    """Coefficient of determination: 1 is perfect, and 0 no better than the mean.

    Examples:
        >>> prm.metrics.r2()([0, 4], [1, 3])
        0.75
    """
    return 1 - normalize_by_dispersion(rows.mean(rows.error**2), rows.var(rows.actual))


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − (1 − R²)(n − 1) / (n − n_features − 1)",
    undefined="constant y, or n ≤ n_features + 1",
    quadratic=True,
    pools=True,
)
def adjusted_r2(rows: Rows, n_features: int) -> pl.Expr:
    """R² with a penalty for the number of features. n counts rows, not weight.

    Args:
        n_features: The number of features, without the intercept.

    Raises:
        InputError: If `n_features` is not a non-negative integer.

    Examples:
        >>> prm.metrics.adjusted_r2(1)([0, 0, 4, 4], [1, 1, 3, 3])
        0.625
    """
    check_number("n_features", n_features, at_least=0, whole=True)
    degrees_of_freedom = rows.count() - n_features - 1
    return mask_undefined(
        degrees_of_freedom > 0,
        1 - (1 - r2.function(rows)) * (rows.count() - 1) / degrees_of_freedom,
    )


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − var e / var y",
    undefined=_CONSTANT_ACTUAL,
    quadratic=True,
    pools=True,
)
def explained_variance(rows: Rows) -> pl.Expr:
    """R² after removing the mean error.

    Examples:
        >>> prm.metrics.explained_variance()([0, 4], [11, 13])
        0.75
    """
    return 1 - normalize_by_dispersion(rows.var(rows.error), rows.var(rows.actual))


@metric(
    best="high",
    bounds=(-1, 1),
    formula="cov(y, p) / (σy·σp)",
    undefined=_EITHER_CONSTANT,
    pools=True,
)
def pearson(rows: Rows) -> pl.Expr:
    """Linear correlation of actuals and predictions.

    Examples:
        >>> round(prm.metrics.pearson()([1, 2, 3], [1, 3, 2]), 9)
        0.5
    """
    return _compute_correlation(rows, rows.actual, rows.predicted)


@metric(
    best="high",
    bounds=(-1, 1),
    formula="Pearson of the ranks",
    undefined=_EITHER_CONSTANT,
    pools=True,
)
def spearman(rows: Rows) -> pl.Expr:
    """Rank correlation of actuals and predictions. Ties get their average rank.

    Examples:
        >>> round(prm.metrics.spearman()([1, 2, 3], [1, 90, 2]), 9)
        0.5
    """
    return _compute_correlation(rows, rows.rank(rows.actual), rows.rank(rows.predicted))


@metric(
    best="high",
    bounds=(-1, 1),
    formula="2·cov(y, p) / (var y + var p + bias²)",
    undefined="y and p the same constant",
    pools=True,
)
def ccc(rows: Rows) -> pl.Expr:
    """Lin's concordance: correlation with a penalty for differences in mean and variance.

    Examples:
        >>> prm.metrics.ccc()([0, 4], [1, 3])
        0.8
    """
    y, p = rows.actual, rows.predicted
    return normalize_by_dispersion(
        2 * rows.cov(y, p), rows.var(y) + rows.var(p) + rows.mean(rows.error) ** 2
    )


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − √((r − 1)² + (σp/σy − 1)² + (mean p / mean y − 1)²)",
    undefined="constant y or p, or mean y = 0",
    pools=True,
)
def kge(rows: Rows) -> pl.Expr:
    """Kling-Gupta efficiency (2009): combines correlation, variability ratio and mean ratio.

    Examples:
        >>> prm.metrics.kge()([0, 4], [1, 3])
        0.5
    """
    y, p = rows.actual, rows.predicted
    components = (
        _compute_correlation(rows, y, p),
        rows.std(p) / rows.std(y),
        rows.mean(p) / rows.mean(y),
    )
    correlation, variability, mean = ((component - 1) ** 2 for component in components)
    return 1 - (correlation + variability + mean).sqrt()


@metric(best=1.0, formula="cov(y, p) / var p", undefined="constant p", pools=True)
def calibration_slope(rows: Rows) -> pl.Expr:
    """Slope of actual on predicted. Below 1, the predictions are too extreme.

    Examples:
        >>> prm.metrics.calibration_slope()([0, 4], [1, 3])
        2.0
    """
    return normalize_by_dispersion(rows.cov(rows.actual, rows.predicted), rows.var(rows.predicted))


@metric(
    best="high",
    bounds=(-1, 1),
    formula="cov(y, rank p) / cov(y, rank y)",
    undefined=_CONSTANT_ACTUAL,
    pools=True,
)
def gini(rows: Rows) -> pl.Expr:
    """Normalized Gini: how well the predictions rank the actuals. Ties get their average rank.

    Examples:
        >>> round(prm.metrics.gini()([1, 2, 3], [1, 3, 2]), 9)
        0.5
    """
    y = rows.actual
    score = rows.cov(y, rows.rank(rows.predicted)) / rows.cov(y, rows.rank(y))
    return mask_undefined(rows.var(y) != 0, score)


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − pinball / pinball of y's tau-quantile",
    undefined=_CONSTANT_ACTUAL,
    point_level=lambda tau: tau,
    pools=True,
)
def d2_pinball(rows: Rows, tau: float = 0.5) -> pl.Expr:
    """Relative reduction in pinball loss, compared with the best constant.

    Args:
        tau: The quantile level of the loss and of the constant.

    Raises:
        InputError: If `tau` is not strictly between 0 and 1.

    Examples:
        >>> prm.metrics.d2_pinball(0.75)([0, 4], [1, 4])
        0.75
    """
    check_fraction("tau", tau, allows_zero=False, allows_one=False)
    baseline_error = rows.actual - rows.minimiser(rows.actual, tau)
    loss, baseline_loss = (
        rows.mean(compute_pinball_loss(error, tau)) for error in (rows.error, baseline_error)
    )
    return 1 - normalize_by_dispersion(loss, baseline_loss)


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − MAE / MAE of y's median",
    undefined=_CONSTANT_ACTUAL,
    pools=True,
)
def d2_absolute_error(rows: Rows) -> pl.Expr:
    """Relative reduction in absolute error, compared with the median of the actuals.

    Examples:
        >>> prm.metrics.d2_absolute_error()([0, 4], [1, 3])
        0.5
    """
    baseline_error = rows.actual - rows.median(rows.actual)
    return 1 - normalize_by_dispersion(rows.mean(rows.error.abs()), rows.mean(baseline_error.abs()))
