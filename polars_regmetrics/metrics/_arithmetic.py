"""Division and domain rules shared by the metrics: no epsilon and no clipping."""

import math

import polars as pl


def compute_ratio(error: pl.Expr, scale: pl.Expr) -> pl.Expr:
    """Return `error / scale`: 0 where `error` is 0, and otherwise infinite where `scale` is 0."""
    return pl.when(error == 0).then(0.0).otherwise(error / scale)


def normalize_by_dispersion(value: pl.Expr, dispersion: pl.Expr) -> pl.Expr:
    """Return `value / dispersion`, or NaN where `dispersion` is 0."""
    # `when` would use `dispersion` twice, and Polars would then sort twice for a median in it.
    return value / dispersion.replace(0.0, math.nan)


def mask_undefined(is_defined: pl.Expr, value: pl.Expr) -> pl.Expr:
    """Return `value`, or NaN where `is_defined` is false. A null condition keeps `value`."""
    return pl.when(~is_defined).then(math.nan).otherwise(value)


def compute_factor(value: pl.Expr, reference: pl.Expr) -> pl.Expr:
    """Return `value / reference`, which is 1 where both are 0."""
    return pl.when((value == 0) & (reference == 0)).then(1.0).otherwise(value / reference)
