"""The exact quantile: linear without weights, the averaged inverted CDF with them.

A statistic lies between two values: in sorted order, the first whose cumulative weight exceeds
`lower`, and the first whose cumulative weight exceeds `upper`.
"""

import math
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import polars as pl


class QuantilePosition(NamedTuple):
    """Two cumulative weights, and the interpolation `fraction` between the values at them."""

    lower: pl.Expr
    upper: pl.Expr
    fraction: pl.Expr


def find_linear_position(level: float | pl.Expr, row_count: pl.Expr) -> QuantilePosition:
    """Return the position of the unweighted quantile at `level`."""
    index = (row_count - 1) * level
    return QuantilePosition(index.floor(), index.ceil(), index - index.floor())


def find_weighted_position(
    level: float | pl.Expr, row_count: pl.Expr, total_weight: pl.Expr
) -> QuantilePosition:
    """Return the position of the weighted quantile at `level`."""
    # The tolerance covers the rounding of `row_count` additions, and stays below one row's share.
    tolerance = pl.min_horizontal((row_count + 8.0) * sys.float_info.epsilon, 0.1 / row_count)
    lower, upper = total_weight * (level - tolerance), total_weight * (level + tolerance)
    return QuantilePosition(lower, upper, pl.lit(0.5))


def find_rank_position(rank: pl.Expr, row_count: pl.Expr) -> QuantilePosition:
    """Return the position of the `rank`-th largest value, counting from 1."""
    return QuantilePosition(row_count - rank, row_count - rank, pl.lit(0.0))


def get_field(name: str) -> pl.Expr:
    """Return the field `name` of the list elements, for use inside `list.eval`."""
    return pl.element().struct.field(name)


def aggregate_fields(
    fields: Mapping[str, pl.Expr], aggregate: pl.Expr, sort_by: pl.Expr | None = None
) -> pl.Expr:
    """Evaluate `aggregate` over `fields`, each computed once and optionally sorted.

    In a `group_by`, Polars otherwise repeats a sort for each reference to it.
    """
    rows = pl.struct(value.alias(name) for name, value in fields.items())
    return (rows if sort_by is None else rows.sort_by(sort_by)).implode().list.agg(aggregate)


def compute_quantile(x: pl.Expr, weight: pl.Expr | None, level: float | pl.Expr) -> pl.Expr:
    """Return the quantile of one group's `x`, which must be null wherever `weight` is."""
    if weight is None:
        # Polars interpolates from minus infinity to NaN. `fill_nan` would sort twice.
        return x.quantile(level, "linear").replace(math.nan, -math.inf)
    fields = {"x": x, "weight": weight}
    if isinstance(level, pl.Expr):
        fields["level"], level = level, get_field("level").first()
    sorted_x, sorted_weight = get_field("x"), get_field("weight")
    position = find_weighted_position(level, sorted_x.count(), sorted_weight.sum())
    lower, upper = (
        sorted_x.filter(sorted_weight.cum_sum() > threshold).first().fill_null(sorted_x.max())
        for threshold in (position.lower, position.upper)
    )
    return aggregate_fields(fields, lower / 2 + upper / 2, sort_by=x)


def compute_kth_largest(x: pl.Expr, rank: pl.Expr) -> pl.Expr:
    """Return the `rank`-th largest of one group's `x`, counting from 1."""
    row_count = x.count().cast(pl.Float64)
    level = find_rank_position(rank, row_count).lower / (row_count - 1)
    return x.quantile(level.fill_nan(0).clip(0, 1), "nearest")


def compute_mid_ranks(
    x: pl.Expr, weight: pl.Expr | None, wrap_sort: Callable[[pl.Expr], pl.Expr] = lambda x: x
) -> pl.Expr:
    """Return the weight below each `x` plus half that at it. Each sort is passed to `wrap_sort`."""
    if weight is None:
        return wrap_sort(x.rank() - 0.5)
    sorted_weight = wrap_sort(weight.sort_by(x, nulls_last=True))
    first_index, last_index = wrap_sort(x.rank("min") - 1), wrap_sort(x.rank("max") - 1)
    cumulative = sorted_weight.cum_sum()
    return ((cumulative - sorted_weight).gather(first_index) + cumulative.gather(last_index)) / 2
