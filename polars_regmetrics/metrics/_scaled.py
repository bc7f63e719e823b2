"""Errors relative to a naive forecast or to another model."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import polars as pl

from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.roles import HISTORY_SCALES
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import compute_ratio

_ZERO_SCALE = "inf where scale = 0 and e ≠ 0"
_PERFECT_BASELINE = "inf where only the baseline has no error"


def get_scale(rows: Rows, scale: Column | None, power: int = 1) -> pl.Expr:
    """Return the column `scale`, or the history's mean naive error to the `power`."""
    return rows.column(HISTORY_SCALES[power - 1]) if scale is None else rows.scale(scale).abs()


@metric(bounds=NON_NEGATIVE, formula="mean |e| / scale", undefined=_ZERO_SCALE, title="MASE")
def mase(rows: Rows, scale: Column | None = None) -> pl.Expr:
    """Mean absolute scaled error.

    Args:
        scale: The column that holds the naive forecast's MAE for each row's series, from
            `naive_scale`. By default, an audit computes it from `history`.

    Raises:
        InputError: If an audit finds a negative `scale`. An expression raises a Polars error
            instead.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "p": [12, 16], "scale": [2, 8]})
        >>> frame.select(prm.reg("p").against("y").mase("scale")).item()
        0.75
    """
    return rows.mean(compute_ratio(rows.error.abs(), get_scale(rows, scale)))


@metric(
    bounds=NON_NEGATIVE,
    formula="mean e² / scale",
    undefined=_ZERO_SCALE,
    title="MSSE",
    quadratic=True,
)
def msse(rows: Rows, scale: Column | None = None) -> pl.Expr:
    """Mean squared scaled error.

    Args:
        scale: The column that holds the naive forecast's MSE for each row's series, from
            `naive_scale(power=2)`. By default, an audit computes it from `history`.

    Raises:
        InputError: If an audit finds a negative `scale`. An expression raises a Polars error
            instead.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "p": [12, 16], "scale": [2, 8]})
        >>> frame.select(prm.reg("p").against("y").msse("scale")).item()
        2.0
    """
    return rows.mean(compute_ratio(rows.error**2, get_scale(rows, scale, power=2)))


@metric(bounds=NON_NEGATIVE, formula="√MSSE", undefined=_ZERO_SCALE, title="RMSSE", quadratic=True)
def rmsse(rows: Rows, scale: Column | None = None) -> pl.Expr:
    """Root mean squared scaled error.

    Args:
        scale: The column that holds the naive forecast's MSE for each row's series, from
            `naive_scale(power=2)`. By default, an audit computes it from `history`.

    Raises:
        InputError: If an audit finds a negative `scale`. An expression raises a Polars error
            instead.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "p": [12, 16], "scale": [1, 4]})
        >>> frame.select(prm.reg("p").against("y").rmsse("scale")).item()
        2.0
    """
    return msse.function(rows, scale).sqrt()


@metric(
    bounds=NON_NEGATIVE, formula="MAE / the baseline's MAE", undefined=_PERFECT_BASELINE, pools=True
)
def relative_mae(rows: Rows, baseline: Column) -> pl.Expr:
    """MAE divided by the MAE of `baseline`, on the rows that both predicted.

    Args:
        baseline: The column of the baseline's predictions.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "p": [12, 16], "naive": [6, 24]})
        >>> frame.select(prm.reg("p").against("y").relative_mae("naive")).item()
        0.75
    """
    baseline_error = rows.actual - rows.column(baseline)
    return compute_ratio(rows.mean(rows.error.abs()), rows.mean(baseline_error.abs()))


@metric(
    bounds=NON_NEGATIVE,
    formula="RMSE / the baseline's RMSE",
    undefined=_PERFECT_BASELINE,
    pools=True,
)
def relative_rmse(rows: Rows, baseline: Column) -> pl.Expr:
    """RMSE divided by the RMSE of `baseline`, on the rows that both predicted.

    Args:
        baseline: The column of the baseline's predictions.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "p": [11, 13], "naive": [0, 30]})
        >>> frame.select(prm.reg("p").against("y").relative_rmse("naive")).item()
        0.5
    """
    baseline_error = rows.actual - rows.column(baseline)
    return compute_ratio(rows.mean(rows.error**2), rows.mean(baseline_error**2)).sqrt()
