"""Splits the change in a metric into each group's mix effect and rate effect."""

from functools import partial

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base import splits
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.defaults import (
    choose_default_metric,
    choose_dense_metric,
)
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.intervals import check_confidence_level
from polars_regmetrics._analysis.scoring import split_gap
from polars_regmetrics._core.arrays import Array, build_nullable_series, ignore_float_errors
from polars_regmetrics._core.columns import Column, Columns, list_columns, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import Moment
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._engine.state.merge import join_new_columns
from polars_regmetrics._inference import testing
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.secant import compute_secant_gradient

_CONSTANT = "§constant"  # The join key where `by` is empty.
_EFFECT_COLUMNS = (
    "share", "reference_share", "value", "reference_value", "mix_effect",
    "rate_effect", "rate_effect_lo", "rate_effect_hi", "q_value", "ratio_lo", "ratio_hi",
)  # fmt: skip


def is_decomposable(context: AnalysisContext, metric: Metric) -> bool:
    """Return whether `metric` is a function of weighted means, which a mix of groups averages."""
    if metric.kind != "sums":
        return False
    model = next(iter(context.list_scorable_models(metric).values()))
    return not sampling.is_total(context.plan_metric(metric, model))


def decompose_change(
    context: AnalysisContext,
    split: Column,
    reference: object,
    by: Columns,
    metric: Metric | None,
    ci: float,
) -> pl.DataFrame:
    """See `Audit.decompose_change`."""
    check_confidence_level(ci)
    reserved = ("predicted", "metric", *_EFFECT_COLUMNS)
    keys = resolve_keys(context.schema, by, reserved, split=to_expr(split))
    context = context.with_pooled_rows().cache_inputs(
        [metric] if metric else [],
        [split, *list_columns(by)],
        reads_time=context.uses_time_dependence,
    )
    compute_table = partial(compute_effects, context, split, reference, keys.grouping, ci=ci)
    table, state = compute_table(first := metric or choose_dense_metric(context.roles))
    # Sparse actuals are rare, so the scan that would detect them first is saved.
    if metric is None and (default := choose_default_metric(context, state)) is not first:
        table, _ = compute_table(default)
    return keys.rename_keys(table)


@ignore_float_errors
def compute_effects(
    context: AnalysisContext,
    split: Column,
    reference: object,
    grouping: GroupKeys,
    metric: Metric,
    ci: float,
) -> tuple[pl.DataFrame, AggregateState]:
    """Return `decompose_change` and its aggregates, by `split` and further keys."""
    models = context.list_scorable_models(metric)
    by_name = {name: context.plan_metric(metric, model) for name, model in models.items()}
    if not is_decomposable(context, metric):
        raise InputError(
            f"decompose_change needs a metric that is built from means, and {metric.name} is not, "
            "so groups do not add up to it. Use one such as mae, rmse, mape or pinball."
        )
    sampling.require_testable(metric, "decompose_change")
    split_key, *group_keys = grouping.key_names
    tests, state = split_gap.compare_groups(context, split, reference, grouping, metric, ci)
    cells = state.table
    specs = tuple(spec for planned in by_name.values() for spec in planned.specs)
    if any(isinstance(spec, Moment) for spec in specs):
        request = AggregateRequest(specs, grouping, needs_shared_shifts=True)
        cells = context.get_aggregates(request).table
    cells = cells.with_columns(pl.lit(0).alias(_CONSTANT))
    split_name, dtype = resolve_column(context.schema, split)
    in_reference = splits.is_reference(pl.col(split_key), dtype, reference)
    reference_cells, tables = cells.filter(in_reference), []
    others = cells.filter(~in_reference).partition_by(split_key, maintain_order=True)
    for name, planned in by_name.items():
        own_tests = tests.filter(pl.col("predicted") == name).rename({"split": split_key})
        for current in others:
            sides = [
                side.filter(planned.row_count.column > 0) for side in (current, reference_cells)
            ]
            groups = pl.concat(side[[_CONSTANT, *group_keys]] for side in sides)
            groups = groups.unique().sort(pl.all(), nulls_last=True)
            sums = (join_new_columns(groups, side, groups.columns) for side in sides)
            table = groups.with_columns(
                *_split_change(name, planned, *sums),
                pl.lit(current[split_key].head(1)).first(),
                predicted=pl.lit(name),
            )
            test_columns = own_tests.select(*grouping.key_names, "^(diff|ratio)_.*$", "p_value")
            tables.append(join_new_columns(table, test_columns, grouping.key_names))
    if not tables:
        raise InputError(f'Column "{split_name}" has no value besides "{reference}" to compare.')
    ends = [pl.col("sensitivity") * pl.col(name) for name in ("diff_lo", "diff_hi")]
    table = testing.add_q_values(pl.concat(tables)).with_columns(
        rate_effect_lo=pl.min_horizontal(ends),
        rate_effect_hi=pl.max_horizontal(ends),
        metric=pl.lit(metric.name),
    )
    return table.select("predicted", split_key, *group_keys, "metric", *_EFFECT_COLUMNS), state


def _split_change(
    name: str, planned: PlannedMetric, current: pl.DataFrame, reference: pl.DataFrame
) -> list[pl.Series]:
    """Return the effects of the groups, which are the rows of both tables and null if absent.

    Along the line between both overall means, the metric changes as one linear loss does. The
    effects are those of that loss, which for the mean of a loss is that loss itself.
    """
    formula, weight_key = planned.formula, planned.total_weight.key
    keys = list(dict.fromkeys([weight_key, *formula.meta.root_names()]))
    sums = np.array([side[keys].fill_null(0).to_numpy() for side in (current, reference)])
    weights = sums[..., 0]
    shares = weights / weights.sum(axis=1, keepdims=True)
    means = sums / weights[..., None]
    overall = sums.sum(axis=1) / weights.sum(axis=1, keepdims=True)

    def evaluate_sums(values: Array) -> Array:
        return evaluate_formula(formula, dict(zip(keys, values.T, strict=True)))

    totals = sums.sum(axis=1)
    if weights.any(axis=1).all():
        sampling.require_finite(name, planned.metric, list(evaluate_sums(totals)), "group")
    values = np.where(weights > 0, [evaluate_sums(side) for side in sums], np.nan)
    gradient = compute_secant_gradient(formula, keys, totals[:1], totals[1:])
    by_group = compute_secant_gradient(formula, keys, sums[0], sums[1])
    losses = np.where(weights > 0, (means - overall.mean(axis=0)) @ gradient[0], 0.0)
    effects = shares[0] * losses[0] - shares[1] * losses[1]
    index = keys.index(planned.loss_sum.key)
    sensitivity = shares.mean(axis=0) * gradient[0, index] / by_group[:, index]
    rates = np.nan_to_num(sensitivity * (values[0] - values[1]), posinf=0, neginf=0)
    columns = {
        "share": shares[0],
        "reference_share": shares[1],
        "value": values[0],
        "reference_value": values[1],
        "mix_effect": effects - rates,
        "rate_effect": np.where(np.isnan(effects), np.nan, rates),
        "sensitivity": sensitivity,
    }
    return [build_nullable_series(*column) for column in columns.items()]
