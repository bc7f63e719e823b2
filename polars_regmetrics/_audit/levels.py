"""Evaluates each level of a hierarchy as a table of its own."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import evaluate_metrics
from polars_regmetrics._audit.runner import AnalysisRunner
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._core.schema import resolve_names
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.scan_provider import ScanProvider
from polars_regmetrics._io.preparation.levels import iterate_levels


def evaluate_levels(
    runner: AnalysisRunner,
    roles: Roles,
    levels: Sequence[Columns],
    metrics: Mapping[str, Metric],
    ci: float | None,
) -> pl.DataFrame:
    """See `Audit.evaluate_levels`."""
    if isinstance(levels, str) or not levels:
        raise InputError(f'levels must be lists of columns, as in [[], ["state"]], not {levels!r}.')
    for metric in (metric for metric in metrics.values() if metric.needs_forecast):
        raise InputError(
            f"evaluate_levels sums point predictions, so it has no forecast for {metric.name} to "
            "score. Use a point metric, or audit each level's own forecasts."
        )
    names = [resolve_names(runner.table.schema, "levels", level) for level in levels]
    sums, tables = iterate_levels(runner.table, roles, runner.history, names), []
    for level, (source, level_roles) in zip(names, sums, strict=True):
        context = AnalysisContext(ScanProvider(Dataset(source), ExitStack()), level_roles)
        label = pl.lit("/".join(level) or "total").alias("level")
        tables.append(evaluate_metrics(context, None, metrics, ci).insert_column(0, label))
    return pl.concat(tables)
