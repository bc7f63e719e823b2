"""Which rows a metric uses: those with a nonzero weight and no null input."""

import operator
from collections.abc import Iterable

import polars as pl

from polars_regmetrics._core.columns import reduce_balanced


def is_present(*columns: pl.Expr) -> pl.Expr:
    """Return whether none of `columns` is null."""
    if not columns:
        return pl.lit(True)
    return reduce_balanced(operator.and_, (column.is_not_null() for column in columns))


def has_nonzero_weight(weight: pl.Expr) -> pl.Expr:
    """Return whether a row counts at all. A null weight counts, as a missing value."""
    return weight.ne_missing(0)


def is_valid_row(columns: Iterable[pl.Expr], weight: pl.Expr | None) -> pl.Expr:
    """Return whether a metric of `columns` uses the row."""
    if weight is None:
        return is_present(*columns)
    # The comparison is null for a null weight, which excludes the row in fewer operations.
    return is_present(*columns) & (weight != 0)


def has_non_finite(*columns: pl.Expr) -> pl.Expr:
    """Return whether any of `columns` is NaN or infinite."""
    return pl.any_horizontal(False, *(~column.is_finite() for column in columns)).fill_null(False)


def format_negative_weight(name: str) -> str:
    """Return the error message for a negative value in the weight column `name`."""
    return f"Column {name!r} has a negative weight. Weights must be 0 or more: fix or drop the row."


def format_negative_scale(name: str) -> str:
    """Return the error message for a negative value in the scale column `name`."""
    return f"Column {name!r} has a negative scale. Scales must be 0 or more: see prm.naive_scale."
