"""The rows, the models and the metrics of a report, and the results that its sections share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import polars as pl

from polars_regmetrics._analysis.base import defaults
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.sampling import (
    NonFiniteMetricError,
    require_testable,
)
from polars_regmetrics._analysis.base.row_selection import REFERENCE_REASON, RowSelection
from polars_regmetrics._analysis.scoring import compare, evaluate
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._core.columns import list_columns, to_expr
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report import metric_choice
from polars_regmetrics._report.calls import format_call
from polars_regmetrics._report.data_checks import list_model_like_columns
from polars_regmetrics._report.leaderboard import Decision, Ranking, build_ranking, find_last_change
from polars_regmetrics._report.options import CONFIDENCE_LEVEL, MAX_DETAILED_MODELS, ReportOptions

_MAX_SEGMENT_COLUMNS = 6


def run_once[T](compute: Callable[[ReportInputs], T]) -> Callable[[ReportInputs], T]:
    """Decorate `compute`, so that all tasks of one report share its result."""

    @wraps(compute)
    def get_result(inputs: ReportInputs) -> T:
        with inputs.all_models.provider.scheduler.hold_lock(compute):
            if compute not in inputs.shared_results:
                inputs.shared_results[compute] = compute(inputs)
        result: T = inputs.shared_results[compute]
        return result

    return get_result


class ReportInputs:
    """The rows on which every model has a finite prediction. A property is computed on first use.

    Attributes:
        all_models: The context of all scored models, without the reference rows.
        with_reference: The same with the reference rows.
        omissions: A sentence for each search that could not run.
    """

    def __init__(self, context: AnalysisContext, options: ReportOptions) -> None:
        self.options, self.shared_results = options, dict[object, Any]()
        self.omissions: list[str] = []
        metric = options.metric or defaults.choose_dense_metric(context.roles)
        require_testable(metric, "The report")
        check_number("min_rows", options.min_rows, at_least=1, whole=True)
        compare.check_baseline(context, metric, options.baseline)
        self._segment_names = candidates.list_segment_names(context.schema, options.segments)
        if options.split is not None:
            resolve_column(context.schema, options.split)
        columns = [*self._segment_names, *list_columns(options.split)]
        columns += list_model_like_columns(context.schema)
        columns += [HORIZON] if HORIZON in context.schema else []
        cache_inputs = partial(
            AnalysisContext.cache_inputs, metrics=[metric], columns=columns, reads_time=True
        )
        context = cache_inputs(context)
        self.rows = RowSelection(context, options.split, options.reference)
        context = cache_inputs(self.rows.filter_context(has_reference=True))
        self.with_reference = self.all_models = context
        if self.rows.in_reference is not None:
            self.all_models = cache_inputs(context.filter_rows(~self.rows.in_reference))

    def format_call(self, context: AnalysisContext, method: str, **arguments: object) -> str:
        """Return the call of `method` on the user's `audit`, for the models of `context`.

        Unless `arguments` has the split, that excludes the reference rows.
        """
        receiver, rows, scored = "audit", self.rows, list(self.rows.is_skipped)
        if self.options.where is not None:
            receiver = format_call(receiver, "select_rows", where=self.options.where)
        if scored != list(rows.context.roles.models):
            receiver = format_call(receiver, "select_models", names=scored)
        if rows.split is not None and "split" not in arguments:
            split = {"split": rows.split, "reference": rows.reference}
            receiver = format_call(receiver, "select_complete_rows", **split)
        elif rows.is_complete is not None:
            receiver = format_call(receiver, "select_complete_rows")
        if scored != (names := list(context.roles.models)):
            receiver = format_call(receiver, "select_models", names=names)
        return format_call(receiver, method, **arguments)

    @property
    @run_once
    def choice(self) -> metric_choice.MetricChoice:
        """The leading metric, and how the errors grow."""
        return metric_choice.choose_metrics(self.all_models, self.options.metric)

    @property
    @run_once
    def headline_metrics(self) -> dict[str, Metric]:
        """The metrics of the table of models."""
        return metric_choice.list_headline_metrics(self.ranked_models.roles, self.choice)

    @property
    @run_once
    def metrics(self) -> dict[str, Metric]:
        """The metrics that the reader can select, the leading one first."""
        return metric_choice.list_selectable_metrics(self.headline_metrics)

    def _select_scorable(self, context: AnalysisContext) -> AnalysisContext:
        metric = self.choice.leading
        models, points = context.list_scorable_models(metric), context.roles.point_columns
        scorable = {n: m for n, m in models.items() if metric.needs_forecast or n in points}
        return context.with_models(scorable or context.roles.models)

    @property
    @run_once
    def ranked_models(self) -> AnalysisContext:
        """The context of all models that the metrics can score."""
        return self._select_scorable(self.all_models)

    @property
    @run_once
    def detailed_models(self) -> AnalysisContext:
        """The context of the models that are shown in detail."""
        context, baseline = self.all_models, self.options.baseline
        if len(models := context.roles.models) <= MAX_DETAILED_MODELS:
            return context
        names = [each.leader for each in self.rankings.values()]
        names += [baseline] if baseline in models and baseline else []
        names += [*self.rankings[self.choice.leading.name].leaderboard["predicted"], *models]
        detailed = list(dict.fromkeys(names))[:MAX_DETAILED_MODELS]
        return context.with_models({n: model for n, model in models.items() if n in detailed})

    @property
    @run_once
    def context(self) -> AnalysisContext:
        """The context of the detailed models that the metrics can score."""
        return self._select_scorable(self.detailed_models)

    @property
    @run_once
    def overall(self) -> pl.DataFrame:
        """Each model's headline metrics, with intervals and with `bias_p`."""
        return evaluate.evaluate_metrics(
            self.ranked_models, None, self.headline_metrics, CONFIDENCE_LEVEL, has_p_values=True
        )

    @property
    @run_once
    def rankings(self) -> dict[str, Ranking]:
        """The ranking of all models by each metric."""
        rank_by = partial(
            build_ranking, self.ranked_models, self.rows, self.overall, self.options.baseline
        )
        rankings = self.all_models.map_tasks(rank_by, self.metrics.values())
        return dict(zip(self.metrics, rankings, strict=True))

    def decide_model(self, metric: Metric, tables: Mapping[str, pl.DataFrame]) -> Decision:
        """Return the ranking since the last lasting change, if that says more than all rows do."""
        overall = self.rankings[metric.name]
        start = find_last_change(tables, metric, overall)
        if start is None:
            return Decision(overall)
        context = self.ranked_models
        (profile,) = context.with_origin_time().get_time_profiles()
        context = context.filter_rows(profile.time >= pl.lit(start, profile.dtype))
        values = evaluate.evaluate_metrics(context, None, {metric.name: metric}, CONFIDENCE_LEVEL)
        recent = build_ranking(context, self.rows, values, self.options.baseline, metric)
        is_narrowed = len(recent.contenders) == 1 < len(overall.contenders)
        is_decisive = is_narrowed or overall.leader not in recent.contenders
        return Decision(recent, start) if is_decisive else Decision(overall)

    @property
    def has_reference(self) -> bool:
        """Whether the reference has enough rows that its figures disclose none of them."""
        return self.rows.counts.excluded.get(REFERENCE_REASON, 0) >= self.options.min_rows

    def list_finite_metrics(self) -> list[Metric]:
        """Return the metrics that are finite for every detailed model."""
        table = self.overall.filter(pl.col("predicted").is_in(self.context.roles.models))
        return [metric for name, metric in self.metrics.items() if table[name].is_finite().all()]

    def run_on_finite_metrics(
        self, analyze: Callable[[Sequence[Metric]], pl.DataFrame]
    ) -> pl.DataFrame:
        """Return `analyze` of the finite metrics. It tries all first, which saves waiting."""
        try:
            return analyze(list(self.metrics.values()))
        except NonFiniteMetricError:
            return analyze(self.list_finite_metrics())

    @property
    @run_once
    def segment_columns(self) -> candidates.SegmentColumns:
        """The segment columns."""
        context = self.all_models
        if self.options.segments is not None:
            return candidates.build_named_profiles(context, self._segment_names, 1)
        # The split and the time have their own sections.
        ignored_names = context.time_names
        if (split := self.options.split) is not None:
            name = resolve_column(context.schema, split)[0]
            ignored_names += to_expr(split).meta.root_names() or [name]
        return candidates.build_free_profiles(
            context, 1, ignored_names=ignored_names, max_count=_MAX_SEGMENT_COLUMNS
        )

    @property
    def segment_names(self) -> list[str]:
        """The names of the segment columns."""
        return [profile.name for profile in self.segment_columns.profiles]
