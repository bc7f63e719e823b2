"""The values of a split column, one of which is the reference."""

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import Column, to_expr
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._engine.planning.grouping import group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest


def is_reference(split: pl.Expr, dtype: pl.DataType, reference: object) -> pl.Expr:
    """Return whether `split`, of type `dtype`, equals `reference`, which may be given as text."""
    if dtype.is_numeric() and not isinstance(reference, bool):
        number = pl.lit(str(reference)).cast(pl.Float64, strict=False)
        return (split.cast(pl.Float64) == number).fill_null(False)
    text = str(reference).lower() if dtype == pl.Boolean else str(reference)
    return split.cast(pl.String).eq_missing(text)


def check_reference(name: str, reference: object, splits: pl.Series) -> None:
    """Raise InputError unless `reference` is among the `splits` of the column `name`."""
    if not pl.select(is_reference(pl.lit(splits), splits.dtype, reference).any()).item():
        raise InputError(
            f'Column "{name}" has no value "{reference}". '
            f"Its values are {format_names(splits.unique().sort())}."
        )


def is_value(split: pl.Expr, values: pl.Series, index: int) -> pl.Expr:
    """Return whether `split` equals the element of `values` at `index`, which may be null."""
    return split.eq_missing(pl.lit(values[index], values.dtype))


def list_other_splits(context: AnalysisContext, split: Column, reference: object) -> pl.Series:
    """Return the sorted values of `split` but `reference`, which must be among them."""
    name, dtype = resolve_column(context.schema, split)
    request = AggregateRequest(grouping=group_by_keys(split=to_expr(split)))
    table = context.get_aggregates(request).table
    check_reference(name, reference, table["split"])
    return table.filter(~is_reference(pl.col("split"), dtype, reference))["split"]
