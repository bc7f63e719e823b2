"""The segments where a model is worse than on other rows, or than a baseline."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._analysis.base.estimation.linearization import linearize_metrics
from polars_regmetrics._analysis.base.estimation.sampling import require_finite, require_testable
from polars_regmetrics._analysis.base.estimation.sparsity import (
    choose_default_metric,
    choose_dense_metric,
)
from polars_regmetrics._analysis.scoring.compare import (
    check_baseline,
    compare_models,
    list_challengers,
    plan_pair,
)
from polars_regmetrics._analysis.scoring.split_gap import compare_inside
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._analysis.segments.contrast import SegmentContrast
from polars_regmetrics._analysis.segments.control import PREDICTED, Strata, build_control_profiles
from polars_regmetrics._analysis.segments.search import (
    RESULT_SCHEMA,
    SearchOptions,
    SegmentSearch,
)
from polars_regmetrics._core.arrays import ignore_float_errors
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric

type Row = dict[str, Any]

_RESTATED_COLUMNS = ("value", "reference_value", "diff", "diff_lo", "diff_hi")


def prepare_search(
    context: AnalysisContext,
    columns: Columns,
    metric: Metric | None,
    options: SearchOptions,
    ignored_names: Sequence[str] = (),
) -> tuple[candidates.SegmentColumns, Metric]:
    """Return the profiles of `columns`, by default without `ignored_names`, and the metric."""
    controls = [name for name in options.control_names if name != PREDICTED]
    names = [*candidates.list_segment_names(context.schema, columns), *controls, *ignored_names]
    context = context.cache_inputs(
        [metric] if metric else [], names, reads_time=context.uses_time_dependence
    )
    found = candidates.build_segment_profiles(context, columns, options.depth, ignored_names)
    return found, metric or choose_default_metric(context)


def find_worst_segments(
    context: AnalysisContext, columns: Columns, metric: Metric | None, options: SearchOptions
) -> pl.DataFrame:
    """See `Audit.worst_segments`."""
    require_testable(metric or choose_dense_metric(context.roles), "worst_segments")
    check_baseline(context, metric or choose_dense_metric(context.roles), options.baseline)
    controls = [name for name in options.control_names if name != PREDICTED]
    found, metric = prepare_search(context, columns, metric, options, controls)
    table = search_profiles(found.context, found.profiles, [metric], options)
    if table.is_empty() and (warning := assumptions.check_unit_count(context)):
        logging.getLogger("polars_regmetrics").warning(warning)
    return table


def linearize_overall(
    context: AnalysisContext, name: str, metrics: Sequence[PlannedMetric]
) -> tuple[AnalysisContext, list[PlannedMetric], float | None]:
    """Return `metrics` of the model `name` as means over all rows, and the first one's value."""
    context, state, means = linearize_metrics(context, metrics, GroupKeys())
    if (value := state.table.select(means[metrics[0]].value).item()) is not None:
        require_finite(name, metrics[0].metric, [value], "segment")
    return context, [means[planned] for planned in metrics], value


def needs_exact_test(metric: Metric) -> bool:
    """Return whether a segment's mean pseudo-value can be high while its own `metric` is not."""
    return metric.kind in ("two passes", "ranks") or not metric.definition.interval


@ignore_float_errors
def search_profiles(
    context: AnalysisContext,
    profiles: Sequence[ColumnProfile],
    metrics: Sequence[Metric],
    options: SearchOptions,
) -> pl.DataFrame:
    """Return the worst segments of the columns in `profiles`, by each of `metrics` on its own."""
    baseline, contrasts, strata = options.baseline, {}, dict[str, Strata]()
    references: dict[tuple[str, str], Strata] = {}
    # The search pools the rows, whatever a backtest's average is.
    pooled, is_screened = context.with_pooled_rows(), False
    for metric in metrics:
        # A row's influence on a rank metric grows with its distance from the median prediction.
        is_ranked = metric.kind == "ranks" and baseline is None
        control_names = options.control_names or [PREDICTED] * is_ranked
        for name in list_challengers(context, metric, baseline):
            planned: Sequence[PlannedMetric] = (
                [pooled.plan_metric(metric, context.roles.models[name])]
                if baseline is None
                else plan_pair(pooled, metric, name, baseline)
            )
            if metric.kind != "sums" or control_names:
                pooled, planned, value = linearize_overall(pooled, name, planned)
                is_screened = True
                if value is not None and control_names:
                    if name not in strata:
                        controls = build_control_profiles(pooled, control_names, name)
                        pooled, strata[name] = Strata.from_profiles(*controls)
                    pooled, scores, used = strata[name].plan_scores(pooled, planned[0], value)
                    planned = [scores]
                    if options.control_names:
                        references[name, metric.name] = used
            contrasts[name, metric.name] = SegmentContrast(build_estimate(tuple(planned), 2))
    # The exact values can reject what the screening found.
    screening = replace(options, k=2 * options.k) if is_screened else options
    found = SegmentSearch(pooled, profiles, screening, contrasts).find_segments()
    context, by_name = context.with_provider(pooled.provider), {m.name: m for m in metrics}
    rows: list[Row] = []
    for (name, metric_name), own in groupby(found, lambda row: (row["predicted"], row["metric"])):
        own_strata = references.get((name, metric_name))
        restated = _restate_segments(context, own, by_name[metric_name], options, own_strata)
        rows += rank_segments(restated, options.k)
    return pl.DataFrame(rows, RESULT_SCHEMA)


def rank_segments(rows: Iterable[Row], max_count: int) -> list[Row]:
    """Return the first `max_count` of `rows`, ranked from 1."""
    return [row | {"rank": rank} for rank, row in zip(range(1, max_count + 1), rows, strict=False)]


def confirm_segment(row: Row, exact: Row, metric: Metric, fdr: float | None) -> Row | None:
    """Return `row` with its `exact` values if those are worse and, at any `fdr`, significant."""
    value, reference, p_value = map(exact.get, ("value", "reference_value", "q_value"))
    if value is None or reference is None or not metric.to_loss(value) > metric.to_loss(reference):
        return None
    if fdr is not None and (p_value is None or p_value > fdr):
        return None
    q_value = row["q_value"] if fdr is None else max(row["q_value"], exact["q_value"])
    return row | {name: exact[name] for name in _RESTATED_COLUMNS} | {"q_value": q_value}


def _restate_segments(
    context: AnalysisContext,
    rows: Iterable[Row],
    metric: Metric,
    options: SearchOptions,
    strata: Strata | None,
) -> Iterator[Row]:
    """Yield `rows` with exact values, where the search used pseudo-values or pooled series."""
    baseline, fdr = options.baseline, options.fdr if needs_exact_test(metric) else None
    is_exact = metric.kind == "sums" and strata is None and fdr is None
    for row in rows:
        if is_exact and not context.roles.backtest.averages_series:
            yield row
            continue
        names = [row["predicted"], *([] if baseline is None else [baseline])]
        own = context.with_models({name: context.roles.models[name] for name in names})
        is_inside = pl.sql_expr(row["where"]).fill_null(False)
        if strata is not None:
            exact = strata.compare_segment(own.with_pooled_rows(), metric, is_inside)
        elif baseline is None:
            exact = compare_inside(own, is_inside, metric)
        else:
            segment = own.with_provider(own.provider.filter_rows(is_inside))
            exact = compare_models(segment, baseline, None, metric, 0.95).row(0, named=True)
            exact["reference_value"] = exact["baseline_value"]
        if is_exact:
            yield row | {name: exact[name] for name in _RESTATED_COLUMNS}
        elif confirmed := confirm_segment(row, exact, metric, fdr):
            if strata is not None:
                excess = metric.to_loss(exact["value"]) - metric.to_loss(exact["reference_value"])
                confirmed["impact"] = exact["share"] * excess
            yield confirmed
