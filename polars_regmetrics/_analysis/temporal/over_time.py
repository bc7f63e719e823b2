"""Metrics by calendar period."""

from collections.abc import Mapping

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.estimation.assumptions import require_time
from polars_regmetrics._analysis.base.pending import is_pending
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups, list_result_columns
from polars_regmetrics._core.columns import Columns, list_columns
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.time_periods import (
    build_periods,
    choose_period,
    is_partial,
)


def evaluate_periods(
    context: AnalysisContext,
    every: str | float | None,
    by: Columns,
    metrics: Mapping[str, Metric],
    ci: float | None,
) -> pl.DataFrame:
    """See `Audit.over_time`."""
    result_columns = list_result_columns(metrics, ci, ["partial"])
    resolve_keys(context.schema, by, result_columns)
    context = context.cache_inputs(metrics.values(), list_columns(by), reads_time=True)
    profile = require_time(context, "over_time")
    every = choose_period(profile) if every is None else every
    periods = build_periods(profile, every)
    keys = resolve_keys(context.schema, by, result_columns, period=periods.start)
    table = keys.rename_keys(evaluate_groups(context, keys.grouping, metrics, ci))
    scored = pl.col("n") + pl.col("n_unpredicted")
    counts = table.group_by("period").agg(scored.sum(), total=(scored + pl.col("n_missing")).sum())
    pending = counts["period"].filter(
        is_pending(*(counts[name].to_numpy() for name in ("n", "total")))
    )
    is_incomplete = is_partial(profile, periods) | pl.col("period").is_in(pending.implode())
    return table.insert_column(1, table.select(partial=is_incomplete.fill_null(False)).to_series())
