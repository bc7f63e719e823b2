"""The rows with the largest errors."""

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import Column, raise_where
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._core.schema import resolve_column, resolve_float
from polars_regmetrics._core.validity import format_negative_weight, is_valid_row


def build_error(context: AnalysisContext, point: Column) -> pl.Expr:
    """Return each row's error, for the model whose point column is `point`."""
    actual, value = context.roles.actual, resolve_float(context.schema, point)
    return value if actual is None else resolve_float(context.schema, actual) - value


def find_worst_rows(context: AnalysisContext, k: int) -> pl.DataFrame:
    """See `Audit.worst_rows`."""
    provider = context.require_rows("worst_rows")
    check_number("k", k, at_least=1, whole=True)
    roles, weight = context.with_point_models().roles, None
    if roles.weight is not None:
        message = format_negative_weight(resolve_column(context.schema, roles.weight)[0])
        weight = resolve_float(context.schema, roles.weight)
        weight += raise_where(weight < 0, message)
    tables = []
    for name, point in roles.point_columns.items():
        error = pl.when(is_valid_row([], weight)).then(build_error(context, point))
        rows = provider.get_top_rows(error, int(k))
        tables.append(rows.select(predicted=pl.lit(name), error="value", row="row"))
    table = pl.concat(tables)
    fields = table["row"].struct.fields
    if context.roles.root_names & (internal := {name for name in fields if name.startswith("§")}):
        table = table.with_columns(row=table["row"].struct.unnest().drop(internal).to_struct())
    return table
