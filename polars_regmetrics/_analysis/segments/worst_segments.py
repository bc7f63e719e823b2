"""The segments where a model is worse than on other rows, or than a baseline."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.defaults import (
    choose_default_metric,
    choose_dense_metric,
)
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._analysis.base.estimation.linearization import linearize_metrics
from polars_regmetrics._analysis.base.estimation.sampling import require_finite, require_testable
from polars_regmetrics._analysis.base.estimation.sparsity import MIN_POSITIVE_SHARE, plan_totals
from polars_regmetrics._analysis.scoring.compare import (
    check_baseline,
    compare_models,
    list_challengers,
    plan_pair,
)
from polars_regmetrics._analysis.scoring.split_gap import compare_inside
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._analysis.segments.contrast import SegmentContrast
from polars_regmetrics._analysis.segments.control import (
    PREDICTED,
    Scores,
    Strata,
    build_control_profiles,
)
from polars_regmetrics._analysis.segments.search import (
    RESULT_SCHEMA,
    Row,
    SearchOptions,
    SearchTarget,
    SegmentSearch,
    TargetKey,
)
from polars_regmetrics._core.arrays import ignore_float_errors
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._inference.contrasts import RATIO_COLUMNS

_RECOMPUTED_COLUMNS = ("value", "reference_value", "diff", "diff_lo", "diff_hi", *RATIO_COLUMNS)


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
    found, chosen = prepare_search(context, columns, metric, options, controls)
    if metric is None and options.baseline is None and _has_sparse_counts(found.context, chosen):
        table = _search_counts(found.context, found.profiles, chosen, options)
    else:
        table = search_profiles(found.context, found.profiles, [chosen], options)
    if table.is_empty() and (warning := assumptions.check_unit_count(context)):
        logging.getLogger("polars_regmetrics").warning(warning)
    return context.restrict_segments(table)


def _has_sparse_counts(context: AnalysisContext, metric: Metric) -> bool:
    """Return whether the default `metric` is for sparse actuals, and nothing is negative."""
    roles, builder = context.roles, context.builder
    if (
        metric is choose_dense_metric(roles)
        or roles.actual is None
        or not context.provider.has_rows
    ):
        return False
    columns = [roles.actual, *roles.point_columns.values()]
    totals = [plan_totals(builder.get_input(c), builder.count_rows(c)) for c in columns]
    sums = context.get_aggregates(AggregateRequest(tuple(chain(*totals)))).arrays
    return all((0 < sums[a.key][0] >= MIN_POSITIVE_SHARE * sums[b.key][0]) for a, b in totals)


def _search_counts(
    context: AnalysisContext,
    profiles: Sequence[ColumnProfile],
    metric: Metric,
    options: SearchOptions,
) -> pl.DataFrame:
    """Return the segments with too many or too few events, and then those worst by `metric`.

    The loss of a sparse count is mostly chance, and so hides a wrong rate.
    """
    metrics = [resolve_metric("actual_to_expected"), metric]
    table = search_profiles(context, profiles, metrics, replace(options, fdr=options.fdr / 2))
    table = table.unique(["predicted", "where"], keep="first", maintain_order=True).with_columns(
        pl.col("q_value") * 2, rank=pl.int_range(1, pl.len() + 1).over("predicted")
    )
    model_order = pl.col("predicted").cast(pl.Enum(list(context.roles.models)))
    return table.filter(pl.col("rank") <= options.k).sort(model_order, "rank")


def linearize_overall(
    context: AnalysisContext, planned: Mapping[TargetKey, Sequence[PlannedMetric]]
) -> tuple[AnalysisContext, dict[TargetKey, list[PlannedMetric]], dict[TargetKey, float]]:
    """Return `planned` as means over all rows, and each first metric's value where it has one."""
    if not planned:
        return context, {}, {}
    metrics = [each for metrics in planned.values() for each in metrics]
    context, state, means = linearize_metrics(context, metrics, GroupKeys())
    values = {}
    for key, (first, *_) in planned.items():
        if (value := state.table.select(means[first].value).item()) is not None:
            require_finite(key[0], first.metric, [value], "segment")
            values[key] = value
    return context, {key: [means[each] for each in planned[key]] for key in planned}, values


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
    # The search pools the rows, whatever a backtest's average is.
    baseline, pooled = options.baseline, context.with_pooled_rows()
    planned: dict[TargetKey, Sequence[PlannedMetric]] = {
        (name, metric.name): [pooled.plan_metric(metric, context.roles.models[name])]
        if baseline is None
        else plan_pair(pooled, metric, name, baseline)
        for metric in metrics
        for name in list_challengers(context, metric, baseline)
    }
    by_key = {key: each[0].metric for key, each in planned.items()}
    screened = {k: planned[k] for k in planned if by_key[k].kind != "sums" or options.control_names}
    pooled, means, values = linearize_overall(pooled, screened)
    planned |= means
    # A row's influence on a rank metric grows with its distance from the median prediction.
    centers = {
        key: value
        for key, value in values.items()
        if options.control_names or (by_key[key].kind == "ranks" and baseline is None)
    }
    pooled, scores = _add_scores(pooled, planned, centers, options.control_names or [PREDICTED])
    planned |= {key: [each.mean] for key, each in scores.items()}
    context, targets = context.with_provider(pooled.provider), {}
    for key, metric in by_key.items():
        strata = scores[key].strata if key in scores and options.control_names else None
        targets[key] = SearchTarget(
            SegmentContrast(build_estimate(tuple(planned[key]), 2)),
            partial(_recompute_segment, context, metric, options, strata),
            can_reject=key in screened,
        )
    rows = SegmentSearch(pooled, profiles, options, targets).find_segments()
    return pl.DataFrame(rows, RESULT_SCHEMA)


def _add_scores(
    context: AnalysisContext,
    means: Mapping[TargetKey, Sequence[PlannedMetric]],
    centers: Mapping[TargetKey, float],
    control_names: Sequence[str],
) -> tuple[AnalysisContext, dict[TargetKey, Scores]]:
    """Return the context with the scores of each of `centers`, within strata of the controls."""
    if not centers:
        return context, {}
    names, strata = dict.fromkeys(name for name, _ in centers), {}
    context, profiles = build_control_profiles(context, control_names, names)
    for name in names:
        context, strata[name] = Strata.from_profiles(context, profiles[name])
    scores = context.map_tasks(
        lambda key: strata[key[0]].plan_scores(context, means[key][0], centers[key]), centers
    )
    for each in scores:
        context = context.with_provider(context.provider.with_column(each.column, each.stages))
    return context, dict(zip(centers, scores, strict=True))


def confirm_segment(row: Row, exact: Row, metric: Metric, fdr: float | None) -> Row | None:
    """Return `row` with its `exact` values if those are worse and, at any `fdr`, significant."""
    value, reference, p_value = map(exact.get, ("value", "reference_value", "q_value"))
    if value is None or reference is None or not metric.to_loss(value) > metric.to_loss(reference):
        return None
    if fdr is not None and (p_value is None or p_value > fdr):
        return None
    q_value = row["q_value"] if fdr is None else max(row["q_value"], exact["q_value"])
    return row | {name: exact[name] for name in _RECOMPUTED_COLUMNS} | {"q_value": q_value}


def _recompute_segment(
    context: AnalysisContext,
    metric: Metric,
    options: SearchOptions,
    strata: Strata | None,
    row: Row,
) -> Row | None:
    """Return `row` with exact values, where the search used pseudo-values or pooled series."""
    baseline, fdr = options.baseline, options.fdr if needs_exact_test(metric) else None
    is_exact = metric.kind == "sums" and strata is None and fdr is None
    if is_exact and not context.roles.backtest.averages_series:
        return row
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
        return row | {name: exact[name] for name in _RECOMPUTED_COLUMNS}
    if (confirmed := confirm_segment(row, exact, metric, fdr)) and strata is not None:
        excess = metric.to_loss(exact["value"]) - metric.to_loss(exact["reference_value"])
        confirmed["impact"] = exact["share"] * excess
    return confirmed
