"""Metrics of a forecast's central intervals. Crossed bounds are scored as given, never sorted."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import polars as pl

from polars_regmetrics._core.columns import Column
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import compute_ratio
from polars_regmetrics.metrics._parameters import check_fraction
from polars_regmetrics.metrics._scaled import get_scale

_ZERO_SCALE = "inf where only the scale is 0"


def _compute_tail_probability(level: float) -> float:
    check_fraction("level", level, allows_zero=False, allows_one=False)
    return (1 - level) / 2


def _get_bounds(rows: Rows, level: float) -> tuple[pl.Expr, pl.Expr]:
    return rows.forecast(_compute_tail_probability(level)), rows.forecast(
        1 - _compute_tail_probability(level)
    )


@metric(best=lambda level: level, unit="fraction", bounds=(0, 1), formula="share with lo ≤ y ≤ hi")
def coverage(rows: Rows, level: float) -> pl.Expr:
    """Share of actuals inside the central interval. Its best value is `level`.

    Args:
        level: The nominal coverage: 0.8 uses the quantiles 0.1 and 0.9, both inclusive.

    Raises:
        InputError: If `level` is not strictly between 0 and 1, or the forecast lacks a bound.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.coverage(0.5)).item()
        0.5
    """
    lower, upper = _get_bounds(rows, level)
    return rows.mean((lower <= rows.actual) & (rows.actual <= upper))


@metric(best=_compute_tail_probability, unit="fraction", bounds=(0, 1), formula="share with y < lo")
def below_rate(rows: Rows, level: float) -> pl.Expr:
    """Share of actuals below the central interval.

    Args:
        level: The nominal coverage: 0.8 uses the quantile 0.1.

    Raises:
        InputError: If `level` is not strictly between 0 and 1, or the forecast lacks the lower
            bound.

    Examples:
        >>> frame = pl.DataFrame({"y": [0, 5], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.below_rate(0.5)).item()
        0.5
    """
    return rows.mean(rows.actual < rows.forecast(_compute_tail_probability(level)))


@metric(best=_compute_tail_probability, unit="fraction", bounds=(0, 1), formula="share with y > hi")
def above_rate(rows: Rows, level: float) -> pl.Expr:
    """Share of actuals above the central interval.

    Args:
        level: The nominal coverage: 0.8 uses the quantile 0.9.

    Raises:
        InputError: If `level` is not strictly between 0 and 1, or the forecast lacks the upper
            bound.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.above_rate(0.5)).item()
        0.5
    """
    return rows.mean(rows.actual > rows.forecast(1 - _compute_tail_probability(level)))


@metric(unit="target", formula="mean hi − lo")
def interval_width(rows: Rows, level: float) -> pl.Expr:
    """Mean width of the central interval.

    Args:
        level: The nominal coverage: 0.8 gives the distance from quantile 0.1 to quantile 0.9.

    Raises:
        InputError: If `level` is not strictly between 0 and 1, or the forecast lacks a bound.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.interval_width(0.5)).item()
        3.0
    """
    lower, upper = _get_bounds(rows, level)
    return rows.mean(upper - lower)


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    formula="mean (hi − lo + 2 / (1 − level) × how far y is outside) / scale",
    undefined=_ZERO_SCALE,
)
def interval_score(rows: Rows, level: float, scale: Column | None = None) -> pl.Expr:
    """Winkler's score: width plus a penalty for actuals outside. With `scale`, M4's MSIS.

    Args:
        level: The nominal coverage. The penalty per unit outside is 2 / (1 - `level`).
        scale: A column that divides each row's score, as in `mase`.

    Raises:
        InputError: If `level` is not strictly between 0 and 1, the forecast lacks a bound, or an
            audit finds a negative `scale`.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.interval_score(0.5)).item()
        5.0
    """
    if scale is None:
        return rows.mean(_compute_interval_loss(rows, level))
    return msis.function(rows, level, scale)


def _compute_interval_loss(rows: Rows, level: float) -> pl.Expr:
    lower, upper = _get_bounds(rows, level)
    below, above = (x.clip(lower_bound=0) for x in (lower - rows.actual, rows.actual - upper))
    return upper - lower + (below + above) / _compute_tail_probability(level)


@metric(
    bounds=NON_NEGATIVE, formula="mean interval score / scale", undefined=_ZERO_SCALE, title="MSIS"
)
def msis(rows: Rows, level: float, scale: Column | None = None) -> pl.Expr:
    """Mean scaled interval score, as in the M4 competition.

    Args:
        level: The nominal coverage.
        scale: As in `mase`.

    Raises:
        InputError: As `interval_score` does, or if there is neither a `scale` nor a history.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8], "scale": 2})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.msis(0.5, "scale")).item()
        2.5
    """
    return rows.mean(compute_ratio(_compute_interval_loss(rows, level), get_scale(rows, scale)))
