"""The complete rows as SQL, so that a segment's condition gives exactly its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import polars as pl

from polars_regmetrics._analysis.base import row_selection
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import Column, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._engine.binning.sql import (
    format_identifier,
    format_literal,
    protect_nan,
    restrict_segments,
)

_PRESENT = "{} IS NOT NULL"
_FINITE = f"ABS({protect_nan('{}')}) < " + format_literal(float("inf"))


@dataclass(frozen=True)
class RowSql:
    """The `conditions` that hold on the used rows only."""

    conditions: tuple[str, ...]
    expression_names: tuple[str, ...]
    """The roles that exclude rows but are expressions, so that SQL cannot name them."""

    def restrict_table(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` with the conditions appended to its `where`, if it has one."""
        return restrict_segments(table, self.conditions)


def _format_other_splits(name: str, dtype: pl.DataType, reference: object) -> str:
    """Return the negation of `splits.is_reference`."""
    if dtype.is_numeric() and not isinstance(reference, bool):
        return f"{name} IS DISTINCT FROM {format_literal(float(str(reference)))}"
    text = str(reference).lower() if dtype == pl.Boolean else str(reference)
    column = name if dtype == pl.String else f"CAST({name} AS VARCHAR)"
    return f"{column} IS DISTINCT FROM {format_literal(text)}"


def _iterate_templates(rows: row_selection.RowSelection) -> Iterator[tuple[Column | None, str]]:
    """Yield each column that excludes a row, with the template of its condition."""
    roles, excluded = rows.context.roles, rows.counts.excluded
    if row_selection.ZERO_WEIGHT_REASON in excluded or row_selection.NO_WEIGHT_REASON in excluded:
        yield roles.weight, "{} <> 0"
    if row_selection.NO_ACTUAL_REASON in excluded:
        yield roles.actual, _PRESENT
    if row_selection.NON_FINITE_REASON in excluded:
        yield from ((roles.actual, _FINITE), (roles.weight, _FINITE))
    for name in rows.skipping_models:
        counts = rows.counts.skipped_by_model[name]
        for template in compress([_PRESENT, _FINITE], counts):
            yield from ((column, template) for column in roles.models[name].required_columns)


def build_row_sql(rows: row_selection.RowSelection) -> RowSql:
    """Return the conditions for the rows that `rows` selects, without the reference rows."""
    conditions, expression_names = [*rows.context.row_conditions], []
    for column, template in [(rows.split, None), *_iterate_templates(rows)]:
        if column is None:
            continue
        name, dtype = resolve_column(rows.context.schema, column)
        if name.startswith("§"):
            continue  # A long table's forecasts are not columns of the input.
        if not (isinstance(column, str) or column.meta.is_column()):
            expression_names.append(name)
        elif template is None:
            conditions.append(_format_other_splits(format_identifier(name), dtype, rows.reference))
        elif template != _FINITE or dtype.is_float():
            conditions.append(template.format(format_identifier(name)))
    return RowSql(tuple(dict.fromkeys(conditions)), tuple(dict.fromkeys(expression_names)))


def select_complete_rows(
    split: Column | None, reference: object, context: AnalysisContext
) -> AnalysisContext:
    """See `Audit.select_complete_rows`."""
    rows = row_selection.RowSelection(context, split, reference)
    split_names = () if split is None else to_expr(split).meta.root_names()
    context = rows.filter_context()
    return replace(
        context,
        row_conditions=build_row_sql(rows).conditions,
        ignored_names=context.ignored_names.union(split_names),
    )


def select_rows(where: str, context: AnalysisContext) -> AnalysisContext:
    """See `Audit.select_rows`."""
    try:
        condition = pl.sql_expr(where)
        pl.LazyFrame(schema=context.schema).filter(condition).collect()
    except (pl.exceptions.PolarsError, TypeError) as error:
        raise InputError(
            f"where is {where!r}, which is no SQL condition on this data: "
            f"{str(error).partition(chr(10))[0]}. Pass one such as \"region = 'west'\"."
        ) from None
    conditions = (*context.row_conditions, f"({where})")
    return replace(context.filter_rows(condition), row_conditions=conditions)
