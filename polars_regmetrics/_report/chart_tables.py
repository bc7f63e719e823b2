"""The tables of the charts that no single method of `Audit` returns."""

from collections.abc import Callable
from functools import partial

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.defaults import choose_default_metric
from polars_regmetrics._analysis.base.estimation.assumptions import choose_dependence
from polars_regmetrics._analysis.base.estimation.sampling import require_testable
from polars_regmetrics._analysis.base.row_selection import RowSelection
from polars_regmetrics._analysis.explaining.binned_change import BinnedChange
from polars_regmetrics._analysis.scoring.compare import compare_models
from polars_regmetrics._analysis.scoring.evaluate import evaluate_metrics
from polars_regmetrics._analysis.segments.candidates import SegmentColumns, build_named_profiles
from polars_regmetrics._analysis.segments.pooling import pool_segments
from polars_regmetrics._analysis.temporal.detect_changes import detect_changes
from polars_regmetrics._analysis.temporal.over_time import evaluate_periods
from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._report.options import CONFIDENCE_LEVEL

_MIN_GROUP_ROWS = 10


def compute_on_complete_rows(
    compute: Callable[[AnalysisContext], pl.DataFrame], context: AnalysisContext
) -> pl.DataFrame:
    """Return `compute` on the rows where every model has a finite prediction."""
    rows = RowSelection(context.cache_inputs([], [], reads_time=context.uses_time_dependence))
    return compute(rows.filter_context())


def _profile_column(
    context: AnalysisContext, by: Column, metric: Metric | None, *others: Column
) -> tuple[SegmentColumns, Metric]:
    """Return `by` as the one segment column, and the metric."""
    name = resolve_column(context.schema, by)[0]
    if not isinstance(by, str):
        while name in context.schema:
            name += "'"
        context = context.with_provider(context.provider.with_column(by.alias(name)))
    context = context.cache_inputs([metric] if metric else [], [name, *others], reads_time=True)
    columns, chosen = context.run_tasks(
        partial(build_named_profiles, context, [name], 1),
        lambda: metric or choose_default_metric(context),
    )
    require_testable(chosen, "The chart")
    return columns, chosen


def compute_boxes(min_rows: int, context: AnalysisContext, by: Column) -> pl.DataFrame:
    """Return the quantiles of the errors in each segment of `by`."""
    context = RowSelection(context).filter_context().with_point_models()
    columns, metric = _profile_column(context, by, resolve_metric("mae"))
    segments = pool_segments(columns.context, columns.profiles, metric, min_rows)
    return segments.compute_boxes(columns.context.roles.models)


def evaluate_column(
    metric: Metric | None, min_rows: int, context: AnalysisContext, by: Column
) -> pl.DataFrame:
    """Return `metric` in each segment of `by`."""
    columns, metric = _profile_column(context, by, metric)
    context = columns.context.with_models(columns.context.list_scorable_models(metric))
    segments, _ = context.run_tasks(
        partial(pool_segments, context, columns.profiles, metric, min_rows),
        partial(choose_dependence, context),  # The intervals will need it.
    )
    table: pl.DataFrame = segments.evaluate_metrics({metric.name: metric}, CONFIDENCE_LEVEL)[
        metric.name
    ]
    return table.with_columns(metric=pl.lit(metric.name))


def decompose_by_column(
    metric: Metric | None, reference: object, context: AnalysisContext, split: Column, by: Column
) -> pl.DataFrame:
    """Return the effects of the segments of `by` on the change from `reference`."""
    columns, metric = _profile_column(RowSelection(context).filter_context(), by, metric, split)
    change = BinnedChange(
        columns.context, split, reference, columns.profiles, metric, _MIN_GROUP_ROWS
    )
    return change.compute_effects(metric, CONFIDENCE_LEVEL)


def compare_with_leader(metric: Metric | None, context: AnalysisContext) -> pl.DataFrame:
    """Return `compare` against the model with the best value, or `evaluate` of the only model."""
    reads_time = context.uses_time_dependence
    context = context.cache_inputs([metric] if metric else [], [], reads_time=reads_time)
    metric = metric or choose_default_metric(context)
    context = context.with_models(context.list_scorable_models(metric))
    if len(context.roles.models) == 1:
        return evaluate_metrics(context, None, {metric.name: metric}, CONFIDENCE_LEVEL)
    table = evaluate_metrics(context, None, {"value": metric}, None)
    leader = table.sort(metric.to_loss(pl.col("value")), nulls_last=True, maintain_order=True)
    return compare_models(context, leader["predicted"][0], None, metric, CONFIDENCE_LEVEL)


def compute_drift(metric: Metric | None, context: AnalysisContext) -> list[pl.DataFrame]:
    """Return `over_time` and `detect_changes`, by the cutoffs if a backtest has enough."""
    context = context.with_origin_time().cache_inputs(
        [metric] if metric else [], [], reads_time=True
    )
    metric = metric or choose_default_metric(context)
    scorable = context.with_models(context.list_scorable_models(metric))
    return context.run_tasks(
        partial(evaluate_periods, scorable, None, None, {metric.name: metric}, CONFIDENCE_LEVEL),
        partial(detect_changes, context, metric, None, 1 - CONFIDENCE_LEVEL),
    )
