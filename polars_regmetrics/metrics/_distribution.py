"""The distribution of the errors: dispersion, quantiles, rates and tails."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import math

import polars as pl

from polars_regmetrics._core.errors import check_number
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import normalize_by_dispersion
from polars_regmetrics.metrics._parameters import check_fraction


def compute_skewness(rows: Rows, x: pl.Expr) -> pl.Expr:
    """Return the skewness of `x` without bias correction, which is SciPy's default."""
    return normalize_by_dispersion(rows.moment(x, 3), rows.var(x) ** 1.5)


@metric(unit="target", bounds=NON_NEGATIVE, propagates=True, formula="√(var e)", quadratic=True)
def error_std(rows: Rows) -> pl.Expr:
    """Standard deviation of the errors, dividing by n.

    Examples:
        >>> prm.metrics.error_std()([10, 20], [12, 16])
        3.0
    """
    return rows.std(rows.error)


@metric(best="zero", interval=False, formula="m₃ / m₂^1.5 of e", undefined="constant errors")
def error_skew(rows: Rows) -> pl.Expr:
    """Skewness of the errors. It is positive where the long tail is under-prediction.

    Examples:
        >>> prm.metrics.error_skew()([0, 0, 0, 0, 5], [0, 0, 0, 0, 0])
        1.5
    """
    return compute_skewness(rows, rows.error)


@metric(
    bounds=(-2, math.inf), interval=False, formula="m₄ / m₂² − 3 of e", undefined="constant errors"
)
def error_kurtosis(rows: Rows) -> pl.Expr:
    """Excess kurtosis of the errors: 0 for a normal distribution, more for heavy tails.

    Examples:
        >>> prm.metrics.error_kurtosis()([10, 20], [12, 16])
        -2.0
    """
    return normalize_by_dispersion(rows.moment(rows.error, 4), rows.var(rows.error) ** 2) - 3


@metric(best="zero", unit="target", propagates=True, formula="median e")
def median_error(rows: Rows) -> pl.Expr:
    """Median error: a measure of bias that is robust to outliers.

    Examples:
        >>> prm.metrics.median_error()([1, 2, 90], [0, 0, 0])
        2.0
    """
    return rows.median(rows.error)


@metric(best="zero", unit="target", propagates=True, formula="q-quantile of e")
def error_quantile(rows: Rows, q: float) -> pl.Expr:
    """A quantile of the signed errors.

    Args:
        q: The quantile level. Without weights, the quantile is linearly interpolated.

    Raises:
        InputError: If `q` is not between 0 and 1.

    Examples:
        >>> prm.metrics.error_quantile(0.25)([10, 20], [12, 16])
        -0.5
    """
    check_fraction("q", q)
    return rows.quantile(rows.error, q)


@metric(unit="target", bounds=NON_NEGATIVE, propagates=True, formula="median |e|")
def median_ae(rows: Rows) -> pl.Expr:
    """Median absolute error.

    Examples:
        >>> prm.metrics.median_ae()([10, 20, 90], [12, 16, 0])
        4.0
    """
    return rows.median(rows.error.abs())


@metric(unit="target", bounds=NON_NEGATIVE, propagates=True, formula="q-quantile of |e|")
def quantile_ae(rows: Rows, q: float) -> pl.Expr:
    """A quantile of the absolute errors.

    Args:
        q: The quantile level: 0.5 gives `median_ae`, and 1 gives `max_ae`.

    Raises:
        InputError: If `q` is not between 0 and 1.

    Examples:
        >>> prm.metrics.quantile_ae(0.75)([10, 20], [12, 16])
        3.5
    """
    check_fraction("q", q)
    return rows.quantile(rows.error.abs(), q)


@metric(unit="target", bounds=NON_NEGATIVE, propagates=True, formula="max |e|")
def max_ae(rows: Rows) -> pl.Expr:
    """Largest absolute error.

    Examples:
        >>> prm.metrics.max_ae()([10, 20], [12, 16])
        4.0
    """
    return rows.max(rows.error.abs())


@metric(best="high", unit="fraction", bounds=(0, 1), formula="share with |e| ≤ tolerance")
def within(rows: Rows, tolerance: float) -> pl.Expr:
    """Share of predictions whose absolute error is at most `tolerance`.

    Args:
        tolerance: The inclusive limit, in the target's units.

    Raises:
        InputError: If `tolerance` is negative or not finite.

    Examples:
        >>> prm.metrics.within(2)([10, 20], [12, 16])
        0.5
    """
    check_number("tolerance", tolerance, at_least=0)
    return rows.mean(rows.error.abs() <= tolerance)


@metric(unit="fraction", bounds=(0, 1), formula="share with e < 0")
def over_rate(rows: Rows) -> pl.Expr:
    """Share of predictions above the actual.

    Examples:
        >>> prm.metrics.over_rate()([5, 5, 5, 5], [6, 5, 4, 3])
        0.25
    """
    return rows.mean(rows.error < 0)


@metric(unit="fraction", bounds=(0, 1), formula="share with e > 0")
def under_rate(rows: Rows) -> pl.Expr:
    """Share of predictions below the actual.

    Examples:
        >>> prm.metrics.under_rate()([5, 5, 5, 5], [6, 5, 4, 3])
        0.5
    """
    return rows.mean(rows.error > 0)


@metric(
    unit="fraction",
    bounds=(0, 1),
    formula="share with |e| > k·error_std",
    undefined="an infinite error",
)
def outlier_rate(rows: Rows, k: float = 3.0) -> pl.Expr:
    """Share of errors larger than `k` standard deviations.

    Args:
        k: The threshold on the absolute error, as a multiple of `error_std`.

    Raises:
        InputError: If `k` is not a finite number above 0.

    Examples:
        >>> prm.metrics.outlier_rate(2)([0, 0, 0, 0, 5], [0, 0, 0, 0, 0])
        0.2
    """
    check_number("k", k, above=0)
    threshold = k * rows.std(rows.error)
    return (
        pl.when(threshold.is_nan())
        .then(math.nan)
        .otherwise(rows.mean(rows.error.abs() > threshold))
    )


@metric(
    unit="fraction",
    bounds=(0, 1),
    formula="share of Σ|e|^power from the largest max(1, ⌊fraction·n⌋) errors",
    undefined="every error is 0",
    pools=True,
)
def tail_share(rows: Rows, fraction: float = 0.1, power: float = 2.0) -> pl.Expr:
    """Share of the total loss that comes from the largest errors.

    The tail size counts rows, and weights apply only to the losses. Rows tied at the threshold
    contribute their mean loss for each remaining row of the tail.

    Args:
        fraction: The size of the tail, as a fraction of the row count. It has at least one row.
        power: The exponent of the loss: 1 for absolute error, 2 for squared error.

    Raises:
        InputError: If `fraction` is not above 0 and at most 1, or `power` is not above 0.

    Examples:
        >>> prm.metrics.tail_share(0.5)([10, 20], [12, 16])
        0.8
    """
    check_fraction("fraction", fraction, allows_zero=False)
    check_number("power", power, above=0)
    absolute_error = rows.error.abs()
    loss = absolute_error if power == 1 else absolute_error**power
    # 0.29 * 100 is 28.999... in floating point, so the floor needs a relative tolerance.
    tail_count = (rows.count() * (fraction * (1 + 1e-12))).floor().clip(lower_bound=1)
    threshold = rows.kth_largest(absolute_error, tail_count)
    mean_tied_loss = rows.sum(loss * (absolute_error == threshold)) / rows.count(
        absolute_error == threshold
    )
    tied_count = tail_count - rows.count(absolute_error > threshold)
    tail_loss = rows.sum(loss * (absolute_error > threshold)) + mean_tied_loss * tied_count
    return tail_loss / rows.sum(loss)
