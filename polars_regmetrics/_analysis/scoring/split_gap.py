"""Unpaired comparison of data splits against a reference split."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import SERIES_COUNT, AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._analysis.base.estimation.intervals import (
    check_confidence_level,
)
from polars_regmetrics._analysis.base.splits import check_reference, is_reference
from polars_regmetrics._analysis.scoring.compare import build_test_columns
from polars_regmetrics._analysis.scoring.evaluate import plan_row_counts
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Column, Columns, to_expr
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_keys
from polars_regmetrics._engine.planning.specs import ROW_COUNT, AggregateSpec
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._inference import testing
from polars_regmetrics._inference.distribution import SamplingDistribution

_CONSTANT_TOLERANCE = 1e-5  # Constants with a smaller relative difference differ by rounding.
_RESULT_COLUMNS = (
    "predicted", "split", "n", "value", "reference_value",
    "diff", "diff_lo", "diff_hi", "ratio", "verdict", "q_value", "metric",
)  # fmt: skip


def compare_splits(
    context: AnalysisContext,
    split: Column,
    reference: object,
    by: Columns,
    metric: Metric,
    ci: float,
) -> pl.DataFrame:
    """See `Audit.split_gap`."""
    sampling.require_testable(metric, "split_gap")
    check_confidence_level(ci)
    keys = resolve_keys(context.schema, by, _RESULT_COLUMNS, split=to_expr(split))
    table, _ = compare_groups(context, split, reference, keys.grouping, metric, ci)
    return keys.rename_keys(
        table.select(*keys.grouping.key_names[1:], *_RESULT_COLUMNS, f"^{SERIES_COUNT}$")
    )


@ignore_float_errors
def compare_groups(
    context: AnalysisContext,
    split: Column,
    reference: object,
    grouping: GroupKeys,
    metric: Metric,
    ci: float,
) -> tuple[pl.DataFrame, AggregateState]:
    """Return `split_gap` with `p_value`, and the aggregates, by `split` and further keys."""
    split_name, dtype = resolve_column(context.schema, split)
    split_key, *group_keys = grouping.key_names
    context, dependence = sampling.prepare_inference(context, [metric], grouping)
    builder, planned_metrics, counts = context.builder, {}, {}
    for name, model in context.list_scorable_models(metric).items():
        planned_metrics[name] = context.plan_metric(metric, model)
        counts[name] = plan_row_counts(context, name, builder.list_model_columns(metric, model))
    specs: list[AggregateSpec] = [spec for each in counts.values() for spec in each.specs]
    series_counts = {n: context.plan_series_count(p.used_rows) for n, p in planned_metrics.items()}
    specs += (spec for each in series_counts.values() for spec in each)
    # Equally many clusters can hold very different row counts, which only row variances show.
    row_estimates = {
        name: build_estimate((planned,), 2)
        for name, planned in planned_metrics.items()
        if not (dependence.is_independent or planned.needs_linearization or planned.pooled)
    }
    specs += (spec for each in row_estimates.values() for spec in each.specs)
    sampled, estimates = sampling.sample_contrasts(
        context, dependence, grouping, [[p] for p in planned_metrics.values()], specs
    )
    groups = sampled.state.table
    in_reference = is_reference(pl.col(split_key), dtype, reference)
    indices, reference_indices = _match_references(groups, in_reference, group_keys)
    if len(indices) == groups.height:
        check_reference(split_name, reference, groups[split_key])
    tables = []
    for name, estimate in zip(planned_metrics, estimates, strict=True):
        (planned,) = estimate.metrics
        values = groups.select(planned.value).to_series()
        value, reference_value = values.gather(indices), values.gather(reference_indices)
        contrasts = testing.list_contrasts(metric, value.to_numpy(), reference_value.to_numpy())
        pairs = np.array([indices, reference_indices.fill_null(0)])
        is_informative = ~sampled.uninformative_groups.get(estimate.metrics, np.False_)
        # For a quantile or a rank, an unknown standard error does not imply constant rows.
        can_be_constant = is_informative & np.full(groups.height, metric.kind == "sums")
        estimate_differences = partial(
            _estimate_differences, values.to_numpy(), pairs, can_be_constant
        )
        distributions = [
            difference
            for each in sampled.estimate_distributions(estimate, planned.formula)
            for difference in estimate_differences(each, units_are_rows=dependence.is_independent)
        ]
        if name in row_estimates:
            delta_method = row_estimates[name].delta_method
            by_row = delta_method.estimate_distribution(planned.formula, sampled.state.arrays)
            distributions.append(estimate_differences(by_row, units_are_rows=True)[1])
        table = groups[indices].select(
            *group_keys,
            *build_test_columns(contrasts, [distributions] * len(contrasts), ci),
            *series_counts[name].values(),
            split=split_key,
            predicted=pl.lit(name),
            n=planned.used_rows.column.cast(pl.Int64),
            value=value,
            reference_value=reference_value,
            diff=value - reference_value,
            ratio=value / reference_value,
            can_win=counts[name].unpredicted == 0,
        )
        tables.append(table)
    loss_difference = metric.to_loss(pl.col("value")) - metric.to_loss(pl.col("reference_value"))
    verdict = testing.assign_verdict(
        loss_difference, ci, can_win=pl.col("can_win"), can_lose=pl.lit(True)
    )
    table = testing.add_q_values(pl.concat(tables)).with_columns(
        verdict=verdict, metric=pl.lit(metric.name)
    )
    table = table.sort(group_keys, nulls_last=True, maintain_order=True) if group_keys else table
    return table, sampled.state


def _estimate_differences(
    values: Array,
    pairs: Array,
    can_be_constant: Array,
    distribution: SamplingDistribution,
    *,
    units_are_rows: bool,
) -> tuple[SamplingDistribution, SamplingDistribution]:
    """Return the Welch and the pooled distribution of each difference. The wider one holds.

    `pairs` has two rows of group indices. A small group that lacks the rare large losses
    understates its variance as well as its mean, so Welch's test alone rejects too often.
    """
    errors, degrees = distribution.standard_error[pairs], distribution.degrees_of_freedom[pairs]
    sizes, (value, reference_value) = distribution.effective_size[pairs], values[pairs]
    is_constant = np.isnan(errors) & np.isfinite(degrees + values[pairs]) & can_be_constant[pairs]
    errors = np.where(is_constant, 0.0, errors)
    unit_variance = (degrees * sizes * errors**2).sum(axis=0) / degrees.sum(axis=0)
    pooled_error = np.sqrt(unit_variance * (1 / sizes).sum(axis=0))
    # Two constants have only the variance between them, as in the score test of two rates.
    is_distinct = ~np.isclose(value, reference_value, rtol=_CONSTANT_TOLERANCE, atol=0)
    between_error = np.abs(value - reference_value) / np.sqrt(sizes.sum(axis=0))
    pooled_error = np.where(
        is_constant.all(axis=0), np.where(is_distinct, between_error, np.nan), pooled_error
    )
    current, reference = (
        replace(distribution.select_groups(indices), standard_error=error)
        for indices, error in zip(pairs, errors, strict=True)
    )
    welch = current.combine_independent(reference)
    pooled = replace(welch, standard_error=pooled_error, degrees_of_freedom=degrees.sum(axis=0))
    # Clusters and time blocks differ in size, so only a constant group borrows their variance.
    return welch, welch.replace_groups(is_constant.any(axis=0) | units_are_rows, pooled)


def compare_inside(context: AnalysisContext, condition: pl.Expr, metric: Metric) -> dict[str, Any]:
    """Return the row of `split_gap` for the one model where `condition` is true, if it has one."""
    split = condition.fill_null(False).alias("condition")
    table, _ = compare_groups(context, split, False, group_by_keys(key=split), metric, 0.95)
    return next(table.iter_rows(named=True), {})


def compute_contrast_p_value(context: AnalysisContext, condition: pl.Expr, metric: Metric) -> float:
    """Return the p-value that the one model's `metric` differs where `condition` is true, or 1."""
    p_value = compare_inside(context, condition, metric).get("q_value")
    return 1.0 if p_value is None else float(p_value)


def _match_references(
    groups: pl.DataFrame, in_reference: pl.Expr, key_names: Sequence[str]
) -> tuple[pl.Series, pl.Series]:
    """Return the indices of the non-reference `groups`, and of each one's reference, or null."""
    reference_index = pl.when(in_reference).then("index").max()
    table = groups.with_row_index("index").with_columns(
        reference_index=reference_index.over(key_names or ROW_COUNT.column.is_null())
    )
    table = table.filter(~in_reference)
    return table["index"], table["reference_index"]
