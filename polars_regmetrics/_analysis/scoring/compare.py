"""Paired comparison of models against a baseline."""

import logging
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import polars as pl

from polars_regmetrics._analysis.base.context import SERIES_COUNT, AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.defaults import (
    choose_default_metric,
    choose_dense_metric,
)
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._analysis.base.estimation.intervals import (
    check_confidence_level,
)
from polars_regmetrics._analysis.base.estimation.repeats import add_folds
from polars_regmetrics._analysis.base.estimation.sampled_state import SampledState
from polars_regmetrics._analysis.scoring.evaluate import (
    RowCountSpecs,
    merge_model_tables,
    plan_row_counts,
)
from polars_regmetrics._core.arrays import ignore_float_errors
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import Model, QuantileForecast
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._inference import testing
from polars_regmetrics._inference.contrasts import RATIO_COLUMNS, ContrastNoise, build_test_columns
from polars_regmetrics._inference.formula import evaluate_formula

_RESULT_COLUMNS = (
    "predicted", "baseline", "n", "n_unpredicted", "value", "baseline_value",
    "diff", "diff_lo", "diff_hi", "p_value", "q_value", "verdict", "ratio", "metric",
)  # fmt: skip


def list_challengers(context: AnalysisContext, metric: Metric, baseline: str | None) -> list[str]:
    """Return the models that `metric` can score, except `baseline`."""
    return [name for name in context.list_scorable_models(metric) if name != baseline]


def check_baseline(context: AnalysisContext, metric: Metric, baseline: str | None) -> None:
    """Raise InputError if `baseline` is unknown, cannot be scored, or is the only model."""
    if baseline is None:
        return
    context.builder.list_model_columns(metric, context.roles.get_model(baseline, "baseline"))
    if not list_challengers(context, metric, baseline):
        raise InputError(
            f'"{baseline}" is the only model that {metric.name} can score. '
            "Name another in predicted= to compare it with."
        )


def list_pair(context: AnalysisContext, metric: Metric, name: str, baseline: str) -> list[Model]:
    """Return both models, reduced to their shared levels if `metric` reads every level."""
    a, b = context.roles.models[name], context.roles.models[baseline]
    if context.roles.get_scope(name) != context.roles.get_scope(baseline):
        raise InputError(
            f'"{name}" and "{baseline}" were saved in separate states of the same rows, which '
            "cannot be paired. Save both models in one state."
        )
    if not (
        metric.trace.reads_all_levels
        and isinstance(a, QuantileForecast)
        and isinstance(b, QuantileForecast)
    ):
        return [a, b]
    if a.columns_by_level.keys().isdisjoint(b.columns_by_level):
        raise InputError(
            f'"{name}" and "{baseline}" share no quantile level, so {metric.name} cannot compare '
            "them. Give both forecasts the same levels."
        )
    return [a.share_levels(b), b.share_levels(a)]


def share_narrowest_levels(context: AnalysisContext, metric: Metric) -> AnalysisContext:
    """Reduce each model as for its comparison with the one that shares the fewest of its levels."""
    if not metric.trace.reads_all_levels or len(forecasts := context.roles.forecasts) < 2:
        return context
    models = dict(context.roles.models)
    for name, model in forecasts.items():
        narrowest = min(
            (other for other in forecasts if other != name),
            key=lambda other: (
                len(model.columns_by_level.keys() & forecasts[other].columns_by_level.keys()),
                -len(forecasts[other].optional_levels),
            ),
        )
        models[name] = list_pair(context, metric, name, narrowest)[0]
    return context if models == context.roles.models else context.with_models(models)


def plan_pair(
    context: AnalysisContext, metric: Metric, name: str, baseline: str
) -> tuple[PlannedMetric, PlannedMetric]:
    """Plan `metric` of the model `name` and of `baseline`, on the rows that both predicted."""
    builder, (model, other) = context.builder, list_pair(context, metric, name, baseline)
    return (
        context.plan_metric(metric, model, builder.list_model_columns(metric, other)),
        context.plan_metric(metric, other, builder.list_model_columns(metric, model)),
    )


class _PairCounts(NamedTuple):
    """The row counts of a model, of the baseline, and of both together."""

    model: RowCountSpecs
    baseline: RowCountSpecs
    shared: RowCountSpecs


def _plan_pair_counts(
    context: AnalysisContext, metric: Metric, name: str, baseline: str
) -> _PairCounts:
    models = list_pair(context, metric, name, baseline)
    own, other = (context.builder.list_model_columns(metric, model) for model in models)
    return _PairCounts(
        *(plan_row_counts(context, name, columns) for columns in (own, other, own + other))
    )


def compare_models(
    context: AnalysisContext,
    baseline: str,
    by: Columns,
    metric: Metric | None,
    ci: float,
    skipping_pairs: Collection[tuple[str, str]] = (),
) -> pl.DataFrame:
    """See `Audit.compare`.

    For each of `skipping_pairs`, a filter removed rows that only its second model predicted.
    """
    is_default, metric = metric is None, metric or choose_dense_metric(context.roles)
    sampling.require_testable(metric, "compare")
    check_confidence_level(ci)
    check_baseline(context, metric, baseline)
    keys = resolve_keys(context.schema, by, (*_RESULT_COLUMNS, *RATIO_COLUMNS))
    context, dependence = sampling.prepare_inference(context, [metric], keys.grouping)
    dependence = add_folds(context, dependence)
    names = list_challengers(context, metric, baseline)
    pairs = [plan_pair(context, metric, name, baseline) for name in names]
    counts = [_plan_pair_counts(context, metric, name, baseline) for name in names]
    specs = [spec for pair in counts for each in pair for spec in each.specs]
    series_counts = [context.plan_series_count(planned.used_rows) for planned, _ in pairs]
    specs += (spec for each in series_counts for spec in each)
    sampled, estimates = sampling.sample_contrasts(context, dependence, keys.grouping, pairs, specs)
    # Sparse actuals are rare, so the scan that would detect them first is saved.
    if is_default and (default := choose_default_metric(context, sampled.state)) is not metric:
        return compare_models(context, baseline, by, default, ci, skipping_pairs)
    tables = []
    for name, estimate, (own, other, shared), series_count in zip(
        names, estimates, counts, series_counts, strict=True
    ):
        skipped = (other.used.column - shared.used.column).cast(pl.Int64)
        table = compute_difference(sampled, estimate, ci).with_columns(
            *series_count.values(),
            predicted=pl.lit(name),
            n_unpredicted=skipped if context.roles.actual is None else own.unpredicted,
            can_win=(skipped == 0) & ((name, baseline) not in skipping_pairs),
            can_lose=(own.used.column == shared.used.column)
            & ((baseline, name) not in skipping_pairs),
        )
        tables.append(table.select(*keys.grouping.key_names, "^[a-z_]+$"))
        own_rows, other_rows = (sampled.state.arrays[x.used.key].any() for x in (own, other))
        if own_rows and other_rows and not table["n"].sum():
            logging.getLogger("polars_regmetrics").warning(
                '"%s" and "%s" predicted no row in common, so compare cannot pair them. For an A/B '
                "test, put both in one column, and pass a column of their names to split_gap.",
                name,
                baseline,
            )
    value, baseline_value = pl.col("value"), pl.col("baseline_value")
    loss_difference = metric.to_loss(value) - metric.to_loss(baseline_value)
    table = testing.add_q_values(merge_model_tables(tables)).with_columns(
        verdict=testing.assign_verdict(
            loss_difference, ci, can_win=pl.col("can_win"), can_lose=pl.col("can_lose")
        ),
        baseline=pl.lit(baseline),
        metric=pl.lit(metric.name),
        ratio=value / baseline_value,
    )
    return keys.rename_keys(
        table.select(
            *keys.grouping.key_names, *_RESULT_COLUMNS, f"^{SERIES_COUNT}$", *RATIO_COLUMNS
        )
    )


def _estimate_noise(sampled: SampledState, estimate: Estimate) -> ContrastNoise:
    (model, other), dependence = estimate.metrics, sampled.dependence
    estimate_formula = partial(sampled.estimate_distributions, estimate)
    formulas = testing.list_contrasts(model.metric, model.formula, other.formula)
    noise = ContrastNoise(list(map(estimate_formula, formulas)))
    if not model.metric.is_positive_loss:
        return noise
    # Without the jackknife, one large row would make the log ratio look certain. The correction
    # for folds is published for the difference.
    if not (dependence.is_independent or dependence.fold_count):
        log_ratio = (model.formula / other.formula).log()
        return noise._replace(log_ratio=estimate_formula(log_ratio, can_be_constant=True))
    sides = zip(*(estimate_formula(each.formula) for each in (model, other)), strict=True)
    return noise._replace(side_errors=[[each.standard_error for each in pair] for pair in sides])


@ignore_float_errors
def compute_difference(sampled: SampledState, estimate: Estimate, ci: float) -> pl.DataFrame:
    """Return the groups of `sampled` with both values, their difference and its test."""
    model, other = estimate.metrics
    value, reference = (evaluate_formula(m.formula, sampled.state.arrays) for m in (model, other))
    return sampled.state.table.with_columns(
        *build_test_columns(model.metric, value, reference, _estimate_noise(sampled, estimate), ci),
        n=model.used_rows.column.cast(pl.Int64),
        value=model.value,
        baseline_value=other.value,
        diff=model.value - other.value,
    )
