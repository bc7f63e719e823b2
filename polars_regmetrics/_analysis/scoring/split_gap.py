"""Unpaired comparison of data splits against a reference split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import SERIES_COUNT, AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.autocorrelation import MAX_LAG, MAX_SLOT_COUNT
from polars_regmetrics._analysis.base.estimation.dependence import BLOCK
from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._analysis.base.estimation.intervals import (
    check_confidence_level,
)
from polars_regmetrics._analysis.base.estimation.sampled_state import SampledState
from polars_regmetrics._analysis.base.estimation.split_noise import SplitPairs
from polars_regmetrics._analysis.base.splits import check_reference, is_reference
from polars_regmetrics._analysis.scoring.evaluate import plan_row_counts
from polars_regmetrics._core.arrays import ignore_float_errors
from polars_regmetrics._core.columns import Column, Columns, to_expr
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_keys
from polars_regmetrics._engine.planning.specs import ROW_COUNT, AggregateSpec
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._inference import testing
from polars_regmetrics._inference.contrasts import RATIO_COLUMNS, build_test_columns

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
    keys = resolve_keys(
        context.schema, by, (*_RESULT_COLUMNS, *RATIO_COLUMNS), split=to_expr(split)
    )
    table, _ = compare_groups(context, split, reference, keys.grouping, metric, ci)
    return keys.rename_keys(
        table.select(
            *keys.grouping.key_names[1:], *_RESULT_COLUMNS, f"^{SERIES_COUNT}$", *RATIO_COLUMNS
        )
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
    row_estimates = {
        name: build_estimate((planned,), 2)
        for name, planned in planned_metrics.items()
        if not (planned.needs_linearization or planned.pooled)
    }
    specs += (spec for each in row_estimates.values() for spec in each.specs)
    contrasts = [[planned] for planned in planned_metrics.values()]
    sampled, estimates = sampling.sample_contrasts(context, dependence, grouping, contrasts, specs)
    if _has_short_split(sampled, split_key):
        dependence = replace(dependence, max_block_count=MAX_SLOT_COUNT)
        sampled, estimates = sampling.sample_contrasts(
            context, dependence, grouping, contrasts, specs
        )
    if dependence.needs_row_variance:
        row_estimates = dict(zip(planned_metrics, estimates, strict=True))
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
        pairs = np.array([indices, reference_indices.fill_null(0)])
        noise = SplitPairs(sampled, estimate, row_estimates.get(name), pairs).estimate_noise()
        table = groups[indices].select(
            *group_keys,
            *build_test_columns(metric, value.to_numpy(), reference_value.to_numpy(), noise, ci),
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


def _has_short_split(sampled: SampledState, split_key: str) -> bool:
    """Return whether a split lies within so few blocks that those should be shorter."""
    time, blocks = sampled.dependence.time, sampled.state.unit_table
    if time is None or blocks is None or len(time.day_starts) <= sampled.dependence.max_block_count:
        return False
    counts = blocks.group_by(split_key).agg(pl.col(BLOCK).n_unique())
    return bool((counts[BLOCK] < MAX_LAG).any())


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
