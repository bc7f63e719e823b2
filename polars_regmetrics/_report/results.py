"""A whole report as finished tables and decisions. Each section has one builder of tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.row_selection import RowCounts
from polars_regmetrics._analysis.base.row_sql import RowSql, build_row_sql
from polars_regmetrics._analysis.explaining.decompose_change import is_decomposable
from polars_regmetrics._analysis.scoring import evaluate
from polars_regmetrics._analysis.scoring.leaderboard import Ranking, rank_values
from polars_regmetrics._core.progress import wrap_with_progress
from polars_regmetrics._core.roles import Backtest
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.inputs import ReportTables
from polars_regmetrics._report.metric_choice import MetricChoice
from polars_regmetrics._report.options import CONFIDENCE_LEVEL, ReportOptions
from polars_regmetrics._report.sections.summary import data_checks
from polars_regmetrics._report.sections.summary.finding_selection import (
    FindingSelector,
    ModelFindings,
    count_overlaps,
)

type _NamedTables = Iterator[tuple[str, pl.DataFrame]]

_MAX_SEARCHED_SPLITS = 3
_EXPLORER_COLUMNS = ("complement", "description")


@dataclass(frozen=True)
class MetricResults:
    """What the page shows while `metric` is selected."""

    metric: Metric
    tables: Mapping[str, pl.DataFrame]
    """By name. A table is absent where its section does not apply."""
    ranking: Ranking
    findings: Mapping[str, ModelFindings]
    """By model."""


@dataclass(frozen=True)
class ReportResults:
    """All that a page shows. It has no access to the rows."""

    options: ReportOptions
    choice: MetricChoice
    by_metric: Mapping[str, MetricResults]
    """The leading metric comes first."""
    headline_metrics: Mapping[str, Metric]
    models: Sequence[str]
    """The models that are shown in detail, in the audit's order."""
    scored_models: Sequence[str]
    row_counts: RowCounts
    row_sql: RowSql
    actual_name: str | None
    is_weighted: bool
    has_rows: bool
    """False for saved states."""
    backtest: Backtest
    segment_names: Sequence[str]
    exclusion_reasons: Mapping[str, str]
    dependence: assumptions.DependenceNames
    unit_count_warning: str | None
    lost_groups: Sequence[data_checks.LostGroups]
    pooled_models: Sequence[data_checks.PooledModels]
    dominant_errors: pl.DataFrame

    @property
    def leading(self) -> MetricResults:
        """The results of the metric that the page opens with."""
        return self.by_metric[self.choice.leading.name]


def _build_overview(tables: ReportTables, metric: Metric) -> _NamedTables:
    columns = evaluate.list_result_columns(tables.headline_metrics, CONFIDENCE_LEVEL)
    yield "rows", tables.rows.counts.to_table()
    yield "metrics", tables.tested_overall[columns]
    yield "leaderboard", tables.rankings[metric.name].leaderboard
    if tables.has_errors:
        yield "diagnosis", tables.diagnosis
    if "r2" in columns:
        # R² holds the squared error against that of the best constant, which is the mean.
        ratio = (1 - pl.col("r2")).sqrt().fill_nan(None)
        yield "against_constant", tables.tested_overall.select("predicted", rmse_ratio=ratio)


def _build_worst_segments(tables: ReportTables, metric: Metric) -> _NamedTables:
    if tables.segment_columns.profiles:
        is_selected = pl.col("metric") == metric.name
        yield "worst_segments", tables.worst_segments.filter(is_selected)
        if tables.regressed_segments is not None:
            yield "worst_segments_vs_baseline", tables.regressed_segments.filter(is_selected)


def _build_distributions(tables: ReportTables, _: Metric) -> _NamedTables:
    if not tables.has_errors:
        return
    distribution = tables.distribution
    yield "error_distribution", distribution.histogram
    yield "cumulative_error", distribution.cumulative
    yield "qq", distribution.qq
    yield "loss_concentration", distribution.concentration
    if tables.context.roles.actual is not None:
        yield "actual_vs_predicted", distribution.actual_density
        yield "error_vs_predicted", distribution.error_density
        if tables.calibration["predicted"].is_duplicated().any():
            yield "calibration", tables.calibration
        yield from tables.explanations.items()


def _build_segments(tables: ReportTables, metric: Metric) -> _NamedTables:
    if not tables.segment_columns.profiles:
        return
    explorer = tables.get_segments(metric)
    yield "explorer", explorer.with_columns(rank=rank_values(metric).over("predicted"))
    if tables.has_errors:
        yield "explorer_errors", tables.segment_errors
    segments = explorer.drop_nulls("column").drop(_EXPLORER_COLUMNS)
    yield "segments", segments
    for name in (profile.name for profile in tables.segment_columns.profiles):
        table = segments.filter(column=pl.lit(name))
        if table["where"].count():  # Otherwise all of its segments are pooled.
            yield f"segments: {name}", table
            if tables.has_errors:
                errors = tables.segment_errors.filter(column=pl.lit(name)).drop(_EXPLORER_COLUMNS)
                yield f"error_distribution: {name}", errors


def _build_drift(tables: ReportTables, metric: Metric) -> _NamedTables:
    if len(tables.context.get_time_profiles()) == 1 and tables.over_time["period"].n_unique() > 1:
        names = [name for name in dict.fromkeys([metric.name, "bias"]) if name in tables.metrics]
        columns = evaluate.list_result_columns(names, CONFIDENCE_LEVEL, ["period", "partial"])
        yield "over_time", tables.over_time[columns]
        yield "trends", tables.trends.filter(pl.col("metric").is_in(names))
        yield from ((f"drift: {name}", tables.over_time[columns]) for name in names)


def _build_split_gap(tables: ReportTables, metric: Metric) -> _NamedTables:
    if tables.options.split is not None and (table := tables.compare_splits(metric)).height:
        yield "split_gap", table
        is_finite = table.select(pl.col("diff").fill_null(math.nan).is_finite().all()).item()
        if tables.segment_columns.profiles and is_finite and metric in tables.finite_metrics:
            if is_decomposable(tables.ranked_context.with_pooled_rows(), metric):
                yield "change", tables.compute_change(metric)
            if tables.has_rows and table["split"].n_unique() <= _MAX_SEARCHED_SPLITS:
                yield (
                    "degraded_segments",
                    tables.degraded_segments.filter(metric=pl.lit(metric.name)),
                )


def _build_coverage(tables: ReportTables, _: Metric) -> _NamedTables:
    if tables.has_rows and tables.context.roles.quantile_views:
        yield "coverage", tables.coverage
        yield "pit_histogram", tables.pit_histogram


def _build_backtest(tables: ReportTables, metric: Metric) -> _NamedTables:
    backtest = tables.context.roles.backtest
    if not (backtest.window_names or backtest.origin):
        return
    if len(tables.ranked_context.roles.models) > 1 and (tables.has_rows or backtest.series):
        yield "ranking", tables.rank_models(metric)
    columns = evaluate.list_result_columns([metric.name], CONFIDENCE_LEVEL, ["period"])
    yield from ((f"by_{name}", t[columns]) for name, t in tables.by_step.items() if t.height)
    if backtest.series and (worst := tables.worst_series[metric.name]).height:
        yield "worst_series", worst
        if tables.has_rows and metric.name in tables.worst_forecasts:
            yield "worst_forecasts", tables.worst_forecasts[metric.name]


_TABLE_BUILDERS = (
    *(_build_overview, _build_worst_segments, _build_distributions, _build_segments),
    *(_build_drift, _build_split_gap, _build_coverage, _build_backtest),
)


def _compute_metric_results(tables: ReportTables) -> dict[str, MetricResults]:
    by_metric = {name: dict[str, pl.DataFrame]() for name in tables.metrics}
    for build_tables in wrap_with_progress(_TABLE_BUILDERS, "Report"):
        for name, metric in tables.metrics.items():
            by_metric[name].update(build_tables(tables, metric))
    overlaps, results = count_overlaps(tables), {}
    for name, metric in tables.metrics.items():
        selector = FindingSelector(tables, metric, by_metric[name], overlaps)
        findings = {model: selector.select_findings(model) for model in tables.context.roles.models}
        results[name] = MetricResults(metric, by_metric[name], tables.rankings[name], findings)
    return results


def compute_report(context: AnalysisContext, options: ReportOptions) -> ReportResults:
    """See `Audit.report`."""
    tables = ReportTables(context, options)
    by_metric = _compute_metric_results(tables)
    context, roles = tables.context, tables.context.roles
    has_dominant_errors = tables.has_errors and roles.weight is None
    return ReportResults(
        options=options,
        choice=tables.choice,
        by_metric=by_metric,
        headline_metrics=tables.headline_metrics,
        models=list(roles.models),
        scored_models=list(tables.rows.is_skipped),
        row_counts=tables.rows.counts,
        row_sql=build_row_sql(tables.rows, options),
        actual_name=None
        if roles.actual is None
        else resolve_column(context.schema, roles.actual)[0].lstrip("§"),
        backtest=roles.backtest,
        is_weighted=roles.weight is not None,
        segment_names=[profile.name for profile in tables.segment_columns.profiles],
        exclusion_reasons=tables.segment_columns.exclusion_reasons,
        dependence=assumptions.get_dependence_names(context),
        unit_count_warning=assumptions.check_unit_count(context),
        lost_groups=data_checks.find_lost_groups(tables.rows, options.min_rows),
        pooled_models=data_checks.find_pooled_models(context, options.min_rows)
        if tables.has_rows
        else [],
        has_rows=tables.has_rows,
        dominant_errors=data_checks.find_dominant_errors(tables.diagnosis)
        if has_dominant_errors
        else pl.DataFrame(),
    )
