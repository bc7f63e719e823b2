"""Every table of a report, each computed when it is first read."""

from dataclasses import replace
from functools import cached_property, partial

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import sparsity
from polars_regmetrics._analysis.base.estimation.assumptions import find_time
from polars_regmetrics._analysis.base.estimation.sampling import require_testable
from polars_regmetrics._analysis.base.row_selection import RowSelection
from polars_regmetrics._analysis.explaining import coverage, diagnose, pit
from polars_regmetrics._analysis.explaining.binned_change import ChangeTables
from polars_regmetrics._analysis.explaining.compute_calibration import compute_calibration
from polars_regmetrics._analysis.explaining.decompose_score import (
    decompose_score,
    estimate_mse_parts,
)
from polars_regmetrics._analysis.explaining.distribution import DistributionTables
from polars_regmetrics._analysis.scoring import compare, evaluate, rank_models, split_gap
from polars_regmetrics._analysis.scoring.leaderboard import Ranking, build_ranking, select_values
from polars_regmetrics._analysis.segments import (
    candidates,
    find_degraded_segments,
    search,
    worst_segments,
)
from polars_regmetrics._analysis.segments.control import PREDICTED
from polars_regmetrics._analysis.segments.pooling import SegmentTables
from polars_regmetrics._analysis.temporal import detect_changes, over_time
from polars_regmetrics._core.columns import list_columns, to_expr
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._core.schema import is_date_dtype, resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.time_periods import choose_period
from polars_regmetrics._engine.planning.grouping import CELL, GroupKeys
from polars_regmetrics._report import backtest_tables, metric_choice
from polars_regmetrics._report.options import (
    CONFIDENCE_LEVEL,
    MAX_DETAILED_MODELS,
    ReportOptions,
)
from polars_regmetrics._report.sections.summary.data_checks import list_model_like_columns

_MAX_SEGMENT_COLUMNS = 6
_MAX_WORST_SEGMENTS = 5
_MAX_DEGRADED_SEGMENTS = 3
_MAX_SORTED_ROWS = 500_000


class ReportTables:
    """The tables, on the rows where every model has a finite prediction.

    A table with the column `metric`, or with a column for each metric, covers all of `metrics`.
    """

    def __init__(self, context: AnalysisContext, options: ReportOptions) -> None:
        self.options, self.has_rows = options, context.roles.saved is None
        self.metric = options.metric or sparsity.choose_dense_metric(context.roles)
        require_testable(self.metric, "The report")
        check_number("min_rows", options.min_rows, at_least=1, whole=True)
        compare.check_baseline(context, self.metric, options.baseline)
        self._segment_names = candidates.list_segment_names(context.schema, options.segments)
        if options.split is not None:
            resolve_column(context.schema, options.split)
        context = self._cache_inputs(context)
        in_reference = self._find_reference_rows(context)
        self.rows = RowSelection(context, in_reference)
        if not self.rows.counts.used:
            reasons = "; ".join(f"{n:,} {why}" for why, n in self.rows.counts.excluded.items())
            raise InputError(f"No row can be scored: {reasons or 'the data has no rows'}.")
        context = context.with_models({n: context.roles.models[n] for n in self.rows.is_skipped})
        if self.rows.is_usable is not None:
            context = self._cache_inputs(context.filter_rows(self.rows.is_usable))
        self._with_reference_rows = context
        if in_reference is not None:
            context = self._cache_inputs(context.filter_rows(~in_reference))
        self._all_models_context = context
        self.choice = metric_choice.MetricChoice(self.metric)
        if options.is_page or options.metric is None:
            self.choice = metric_choice.choose_metrics(context, options.metric)
        self.metric = self.choice.leading
        self.headline_metrics = {self.metric.name: self.metric}
        if options.is_page:
            roles = self._select_scorable(context).roles
            self.headline_metrics = metric_choice.list_headline_metrics(roles, self.choice)
        self.metrics = metric_choice.list_selectable_metrics(self.headline_metrics)

    def _cache_inputs(self, context: AnalysisContext) -> AnalysisContext:
        columns = [*self._segment_names, *list_columns(self.options.split)]
        columns += list_model_like_columns(context.schema)
        columns += [HORIZON] * (HORIZON in context.schema)
        reads_time = self.options.has_time_section or context.uses_time_dependence
        return context.cache_inputs([self.metric], columns, reads_time=reads_time)

    def _find_reference_rows(self, context: AnalysisContext) -> pl.Expr | None:
        if (split := self.options.split) is None:
            return None
        split_gap.list_other_splits(context, split, self.options.reference)
        dtype = resolve_column(context.schema, split)[1]
        return split_gap.is_reference(to_expr(split), dtype, self.options.reference)

    def _select_scorable(self, context: AnalysisContext) -> AnalysisContext:
        """Return the context of the models that the leading metric can score."""
        models, points = context.list_scorable_models(self.metric), context.roles.point_columns
        scorable = {n: m for n, m in models.items() if self.metric.needs_forecast or n in points}
        return context.with_models(scorable or context.roles.models)

    @cached_property
    def context(self) -> AnalysisContext:
        """The context of the models that are shown in detail: on a page, the leaders."""
        context, baseline = self._all_models_context, self.options.baseline
        models = context.roles.models
        if not self.options.is_page or len(models) <= MAX_DETAILED_MODELS:
            return context
        names = [each.leader for each in self.rankings.values()]
        names += [baseline] if baseline in models and baseline else []
        names += [*self.rankings[self.metric.name].leaderboard["predicted"], *models]
        detailed = list(dict.fromkeys(names))[:MAX_DETAILED_MODELS]
        return context.with_models({n: model for n, model in models.items() if n in detailed})

    @property
    def has_errors(self) -> bool:
        """Whether each row's error is known for some detailed model."""
        return self.has_rows and bool(self.context.roles.point_columns)

    @cached_property
    def ranked_context(self) -> AnalysisContext:
        """The context of the detailed models that the metrics can score."""
        return self._select_scorable(self.context)

    @cached_property
    def tested_overall(self) -> pl.DataFrame:
        """Each model's headline metrics, with intervals and with `bias_p`."""
        return evaluate.evaluate_groups(
            self._select_scorable(self._all_models_context),
            GroupKeys(),
            self.headline_metrics,
            CONFIDENCE_LEVEL,
            has_p_values=True,
        )

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """The ranking of all models by each metric."""
        return {name: self._build_ranking(metric) for name, metric in self.metrics.items()}

    def _build_ranking(self, metric: Metric) -> Ranking:
        context, overall = self._select_scorable(self._all_models_context), self.tested_overall
        if (shared := compare.share_narrowest_levels(context, metric)) is not context:
            overall = evaluate.evaluate_groups(
                shared, GroupKeys(), {metric.name: metric}, CONFIDENCE_LEVEL
            )
        compare_with = partial(self._compare_models, metric)
        return build_ranking(overall, metric, self.options.baseline, compare_with)

    def _compare_models(self, metric: Metric, baseline: str) -> pl.DataFrame:
        context = self._select_scorable(self._all_models_context)
        pairs = self.rows.find_skipping_pairs(baseline)
        return compare.compare_models(context, baseline, None, metric, CONFIDENCE_LEVEL, pairs)

    @cached_property
    def finite_metrics(self) -> list[Metric]:
        """The metrics that are finite for every detailed model."""
        table = self.tested_overall.filter(pl.col("predicted").is_in(self.context.roles.models))
        return [m for name, m in self.metrics.items() if table[name].is_finite().all()]

    @cached_property
    def diagnosis(self) -> pl.DataFrame:
        """See `Audit.diagnose`. It also has `p90_ae`."""
        return diagnose.describe_errors(
            self.context, None, diagnose.Preferences(), p90_ae=metrics.quantile_ae(0.9)
        )

    @cached_property
    def distribution(self) -> DistributionTables:
        """The tables of the errors' distribution."""
        return DistributionTables(self.context.with_point_models(), self.diagnosis)

    @cached_property
    def calibration(self) -> pl.DataFrame:
        """The bias in bins of the prediction."""
        return coverage.compute_bias_by_prediction(
            self.distribution, self.options.min_rows, CONFIDENCE_LEVEL
        )

    def compute_lift(self, baseline: str | None = None, bin_count: int = 10) -> pl.DataFrame:
        """See `Audit.compute_calibration`. Few rows get fewer bins, and small bins are omitted."""
        min_rows = self.options.min_rows
        bin_count = min(bin_count, max(self.rows.counts.used // (2 * min_rows), 1))
        table = compute_calibration(self.context, None, bin_count, baseline, CONFIDENCE_LEVEL)
        return table.filter(pl.col("n") >= min_rows)

    @cached_property
    def explanations(self) -> dict[str, pl.DataFrame]:
        """The tables of the section on calibration, by name."""
        context, baseline = self.context.with_point_models(), self.options.baseline
        tables = {"lift": self.compute_lift()}
        if baseline in context.roles.models and len(context.roles.models) > 1:
            tables["double_lift"] = self.compute_lift(baseline)
        is_large = self.rows.counts.used > _MAX_SORTED_ROWS
        return tables | {
            "score_decomposition": estimate_mse_parts(context)
            if is_large
            else decompose_score(context, metrics.mse(), None)
        }

    @cached_property
    def coverage(self) -> pl.DataFrame:
        """The coverage of each quantile and central interval."""
        return coverage.compute_coverage(self.context, CONFIDENCE_LEVEL)

    @cached_property
    def segment_columns(self) -> candidates.SegmentColumns:
        """The segment columns."""
        context = self._all_models_context
        if self.options.segments is not None:
            return candidates.build_named_profiles(context, self._segment_names, 1)
        # The split and the time have their own sections, and an unscored model is no feature.
        ignored_names = [profile.name for profile in context.get_time_profiles()]
        ignored_names += self.rows.context.roles.unsegmented_names
        if (split := self.options.split) is not None:
            name = resolve_column(context.schema, split)[0]
            ignored_names += to_expr(split).meta.root_names() or [name]
        return candidates.build_free_profiles(
            context, 1, ignored_names=ignored_names, max_count=_MAX_SEGMENT_COLUMNS
        )

    def search_segments(self, baseline: str | None) -> pl.DataFrame:
        """Return the segments that are worse than the other rows, or than `baseline`."""
        columns = self.segment_columns
        if not (columns.profiles and self.finite_metrics):
            return search.RESULT_SCHEMA.to_frame()
        context, tables = self.ranked_context.with_provider(columns.context.provider), []
        is_controllable = self.options.is_page and baseline is None
        options = search.SearchOptions(
            2, baseline, _MAX_WORST_SEGMENTS, self.options.min_searched_rows
        )
        for control_names in ([], [PREDICTED]):
            if selected := [
                metric
                for metric in self.finite_metrics
                if (is_controllable and self.choice.is_controlled(metric)) == bool(control_names)
            ]:
                controlled = replace(options, control_names=control_names)
                tables.append(
                    worst_segments.search_profiles(context, columns.profiles, selected, controlled)
                )
        return pl.concat(tables)

    @cached_property
    def worst_segments(self) -> pl.DataFrame:
        """See `Audit.worst_segments`. It has no rows for a metric that is not finite."""
        return self.search_segments(None)

    @cached_property
    def regressed_segments(self) -> pl.DataFrame | None:
        """The segments where a model is worse than the baseline, if there is one."""
        baseline, models = self.options.baseline, self.ranked_context.roles.models
        return self.search_segments(baseline) if baseline in models and len(models) > 1 else None

    @cached_property
    def _segment_tables(self) -> SegmentTables:
        columns, found = self.segment_columns, dict[str, str]()
        for table in (self.worst_segments, self.regressed_segments) if self.options.is_page else ():
            found |= {} if table is None else dict(table["where", "segment"].iter_rows())
        context = self.ranked_context.with_provider(columns.context.provider)
        return SegmentTables(context, columns.profiles, self.metric, self.options.min_rows, found)

    @cached_property
    def _segment_metrics(self) -> pl.DataFrame:
        tables = self._segment_tables
        context = self.ranked_context.with_provider(tables.provider)
        labeled = {f"§{name}": metric for name, metric in self.metrics.items()}
        table = evaluate.evaluate_groups(context, tables.grouping, labeled, CONFIDENCE_LEVEL)
        return tables.describe_cells(table)

    def get_segments(self, metric: Metric) -> pl.DataFrame:
        """Return `metric` in each segment, with its interval. See `describe_cells`."""
        values = select_values(f"§{metric.name}")
        return self._segment_metrics.select(
            "column", "segment", "where", "complement", "description", "predicted", "n", **values
        )

    @cached_property
    def segment_errors(self) -> pl.DataFrame:
        """Five quantiles of the error in each segment."""
        tables = self._segment_tables
        context = self.context.with_point_models().with_provider(tables.provider)
        boxes = DistributionTables(context, self.diagnosis).compute_boxes(tables.grouping)
        return tables.describe_cells(boxes.sort(CELL, maintain_order=True))

    @cached_property
    def over_time(self) -> pl.DataFrame:
        """The metrics in each period that has enough rows."""
        context = self.ranked_context.with_origin_time()
        profile = find_time(context)
        every = None if profile is None else choose_period(profile, min_month_count=4)
        table = over_time.evaluate_periods(context, every, None, self.metrics, CONFIDENCE_LEVEL)
        return table.filter(pl.col("n") >= self.options.min_rows, pl.col("period").is_not_null())

    @cached_property
    def trends(self) -> pl.DataFrame:
        """The steps, trends and spikes in the metrics. See `Audit.detect_changes`."""
        table = detect_changes.find_changes(
            self.ranked_context.with_origin_time(),
            self.finite_metrics,
            GroupKeys(),
            1 - CONFIDENCE_LEVEL,
        )
        # Too few rows would disclose their own errors.
        return table.with_columns(pl.when(pl.col("n") >= self.options.min_rows).then("value"))

    def rank_models(self, metric: Metric) -> pl.DataFrame:
        """See `Audit.rank_models`. It alone keeps the rows that some model skipped."""
        context, names = self.ranked_context, self.ranked_context.roles.models
        if self.rows.skipping_models:
            context = self.rows.context.filter_rows(self.rows.is_scorable).with_models(names)
        return rank_models.rank_models(context, metric, None, None, CONFIDENCE_LEVEL)

    @cached_property
    def by_step(self) -> dict[str, pl.DataFrame]:
        """The metrics by "horizon" and by "cutoff", where the data has those."""
        context = self.ranked_context
        columns = {
            "horizon": HORIZON,
            "cutoff": context.roles.backtest.cutoff or context.roles.backtest.origin,
        }
        return {
            name: backtest_tables.evaluate_steps(
                context, column, self.metrics, self.options.min_rows
            )
            for name, column in columns.items()
            if column in context.schema and column
            if (dtype := context.schema[column]).is_numeric() or is_date_dtype(dtype)
        }

    @cached_property
    def worst_series(self) -> dict[str, pl.DataFrame]:
        """By metric, each model's worst series."""
        return backtest_tables.list_worst_series(
            self.ranked_context, self.metrics, self.options.min_rows
        )

    @cached_property
    def worst_forecasts(self) -> dict[str, pl.DataFrame]:
        """By metric, the actuals and the forecasts of some of `worst_series`."""
        context, profiles = self.ranked_context, self.context.get_time_profiles()
        if len(profiles) != 1 or context.roles.actual is None or not context.roles.point_columns:
            return {}
        context = replace(context, roles=replace(context.roles, time=profiles[0].time))
        return backtest_tables.list_worst_forecasts(context, self.metrics, self.worst_series)

    @cached_property
    def pit_histogram(self) -> pl.DataFrame:
        """The distribution of the actuals' levels in their forecasts."""
        return pit.compute_pit_histogram(self.context)

    def compare_splits(self, metric: Metric) -> pl.DataFrame:
        """See `Audit.split_gap`."""
        options = self.options
        assert options.split is not None
        context = self._with_reference_rows.with_models(self.ranked_context.roles.models)
        table = split_gap.compare_splits(
            context, options.split, options.reference, None, metric, CONFIDENCE_LEVEL
        )
        return table.filter(pl.col("n") >= options.min_rows)

    @cached_property
    def _split_columns(self) -> candidates.SegmentColumns:
        """The segment columns, on the reference rows too."""
        context = self._with_reference_rows.with_models(self.ranked_context.roles.models)
        names = [profile.name for profile in self.segment_columns.profiles]
        return candidates.build_named_profiles(context, names, 1)

    @cached_property
    def _change_tables(self) -> ChangeTables:
        columns = self._split_columns
        return ChangeTables(columns.context, self.options, columns.profiles, self.metric)

    def compute_change(self, metric: Metric) -> pl.DataFrame:
        """See `ChangeTables.compute_effects`."""
        return self._change_tables.compute_effects(metric)

    @cached_property
    def degraded_segments(self) -> pl.DataFrame:
        """See `Audit.find_degraded_segments`."""
        columns, options = self._split_columns, self.options
        assert options.split is not None
        return find_degraded_segments.search_splits(
            *(columns.context, options.split, options.reference, columns.profiles),
            self.finite_metrics or [self.metric],
            search.SearchOptions(2, None, _MAX_DEGRADED_SEGMENTS, options.min_searched_rows),
        )
