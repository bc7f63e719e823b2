"""A condition on the metrics that a model must meet. It fails closed."""

from collections.abc import Mapping

import polars as pl

from polars_regmetrics._analysis.base.context import SERIES_COUNT, AnalysisContext, resolve_keys
from polars_regmetrics._analysis.scoring.evaluate import (
    COUNT_COLUMNS,
    evaluate_groups,
    list_result_columns,
)
from polars_regmetrics._core.columns import Columns, to_expr
from polars_regmetrics._core.errors import InputError, get_first_line
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric

_EXAMPLE = 'such as "mae <= 12 AND abs(bias) < 1"'


def _parse_condition(require: str) -> pl.Expr:
    try:
        # The parentheses make a trailing word an error, where Polars would parse it as an alias.
        pl.sql_expr(require)
        return pl.sql_expr(f"({require}\n)")
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"Cannot read the condition {require!r}: {error}. Write SQL {_EXAMPLE}, with double "
            'quotes around a name that has parameters: "pinball:0.9" < 3.'
        ) from None


def _evaluate_condition(table: pl.DataFrame, condition: pl.Expr, require: str) -> pl.Series:
    try:
        result = table.with_columns(passed=condition)["passed"]
    except pl.exceptions.PolarsError as error:
        reason = get_first_line(error)
        raise InputError(f"Cannot apply the condition {require!r}: {reason}.") from None
    if result.dtype != pl.Boolean:
        raise InputError(f"The condition {require!r} is not true or false. Write one {_EXAMPLE}.")
    if not condition.meta.is_row_separable(schema=table.schema):
        raise InputError(f"The condition {require!r} must hold for each row alone, {_EXAMPLE}.")
    return result


def check_condition(
    context: AnalysisContext, require: str, by: Columns, metrics: Mapping[str, Metric], ci: float
) -> pl.DataFrame:
    """See `Audit.check`."""
    condition = _parse_condition(require)
    label_names = {"predicted", *resolve_keys(context.schema, by, []).output_names.values()}
    value_names = [n for n in dict.fromkeys(condition.meta.root_names()) if n not in label_names]
    if not value_names:
        raise InputError(f"The condition {require!r} names no metric. Write one {_EXAMPLE}.")
    requested_metrics, level = dict(metrics), None
    for name in value_names:
        if name in requested_metrics or name in (*COUNT_COLUMNS, SERIES_COUNT):
            continue
        if name.endswith(("_lo", "_hi")):
            name, level = name[:-3], ci
        if name not in requested_metrics:
            requested_metrics[name] = resolve_metric(name)
    result_columns = list_result_columns(requested_metrics, level, ["passed"])
    keys = resolve_keys(context.schema, by, result_columns)
    table = keys.rename_keys(
        evaluate_groups(context, keys.grouping, requested_metrics, level, counts_any_null=True)
    )
    if table.is_empty():
        # A table without rows would pass `all()`.
        models = pl.Series("predicted", list(context.roles.models))
        table = table.clear(len(models)).with_columns(models, pl.col(COUNT_COLUMNS).fill_null(0))
    requirements = [
        pl.lit(_evaluate_condition(table, condition, require)),
        pl.col("n") > 0,
        *(to_expr(name).cast(pl.Float64).is_not_nan() for name in value_names),
    ]
    if "n_unpredicted" not in value_names:
        requirements.append(pl.col("n_unpredicted") == 0)
    if "n_missing" not in value_names:
        requirements.append(pl.col("n_missing") <= pl.col("n"))
        if context.roles.actual is None:
            # A null error may be a missing prediction.
            requirements.append(pl.col("n_missing") == 0)
    return table.with_columns(passed=pl.all_horizontal(requirements).fill_null(False))
