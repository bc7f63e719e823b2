"""Each row's pseudo-value: its group's metric plus the row's first-order influence on it.

The mean of the pseudo-values is the metric, and it varies between samples as the metric does. So
every interval and test for a mean applies to quantiles, two-pass metrics and ranks.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.delta_method import DeltaMethod
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.quantile_rule import compute_mid_ranks
from polars_regmetrics._engine.planning import influence
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._engine.planning.influence import QuantileBand, RankColumn
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import (
    InputColumn,
    Node,
    build_row_expr,
    compute_key,
)
from polars_regmetrics._engine.planning.specs import (
    AggregateSpec,
    DerivedValue,
    OrderStatistic,
    Sum,
    Term,
    build_product_sum,
    build_sum,
)
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState
from polars_regmetrics._inference.formula import RELATIVE_STEP, compute_gradient, evaluate_formula

type _Stages = list[dict[str, pl.Expr]]
"""Temporary columns. Each stage may read those of the stages before it."""

_COUNT_STEP = 0.05  # A formula may round a share of a count, so a tiny step would see a jump.
_RANK_STEP = 1e-4
_MIN_TIED_ROWS = 2


def linearize_metrics(
    context: AnalysisContext, metrics: Iterable[PlannedMetric], grouping: GroupKeys
) -> tuple[AnalysisContext, AggregateState, dict[PlannedMetric, PlannedMetric]]:
    """Return a context with the pseudo-values, the exact aggregates, and each metric as a mean."""
    by_metric = {
        planned: influence.plan_stored_ranks(planned.metric, planned.inputs)
        if planned.metric.kind == "ranks" and planned.inputs
        else planned
        for planned in metrics
    }
    for rank in _list_leaves(by_metric.values(), RankColumn):
        context = _add_ranks(context, rank, grouping)
    linearizers = {planned: _Linearizer(each, grouping) for planned, each in by_metric.items()}
    specs = tuple(spec for each in linearizers.values() for spec in each.specs)
    state = context.get_aggregates(AggregateRequest(specs, grouping))
    provider, means, by_name = context.provider, {}, dict[str, _Linearizer]()
    for planned, linearizer in linearizers.items():
        name = compute_key("pseudo-value", linearizer.planned.formula, *grouping.input_expressions)
        by_name.setdefault(name, linearizer)
        means[planned] = influence.plan_column_mean(linearizer.planned, pl.col(name))
    columns = context.map_tasks(lambda x: x.build_pseudo_value(context, state), by_name.values())
    for name, (column, stages) in zip(by_name, columns, strict=True):
        provider = provider.with_column(column.alias(name), stages)
    return context.with_provider(provider), state, means


def _list_leaves[T: Node](metrics: Iterable[PlannedMetric], node_type: type[T]) -> list[T]:
    leaves = (leaf for planned in metrics for spec in planned.specs for leaf in spec.leaves)
    return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, node_type)))


def _build_term(term: Term) -> pl.Expr:
    """Return each row's value of `term`, and 0 on a row that it excludes."""
    product = math.prod((factor.expr for factor in term.factors), start=pl.lit(1.0))
    is_used = pl.all_horizontal(pl.lit(True), *(condition.expr for condition in term.conditions))
    return pl.when(is_used).then(product).otherwise(0.0)


def _list_rank_inputs(rank: RankColumn) -> dict[str, pl.Expr]:
    assert rank.value is not None
    leaves = (leaf for node in (rank.value, *rank.weights.nodes) for leaf in node.leaves)
    return {leaf.key: leaf.expr for leaf in leaves if isinstance(leaf, InputColumn)}


def _mask_ranked(context: AnalysisContext, rank: RankColumn, x: pl.Expr) -> pl.Expr:
    conditions = (condition.expr for condition in rank.weights.conditions)
    return pl.when(context.require_rows("A metric of ranks").row_filter, *conditions).then(x)


def _apply_by_group(x: pl.Expr, grouping: GroupKeys) -> pl.Expr:
    return x.over(grouping.input_expressions) if grouping.expressions else x


def _add_ranks(context: AnalysisContext, rank: RankColumn, grouping: GroupKeys) -> AnalysisContext:
    assert rank.value is not None
    if not context.require_rows("A metric of ranks").is_local:
        raise InputError(
            "A metric of ranks needs each group's rows in one process, so it cannot be merged "
            "across Dask's workers. Choose another metric, or omit client=."
        )
    weight = _mask_ranked(context, rank, _build_term(rank.weights))
    ranks = compute_mid_ranks(
        _mask_ranked(context, rank, rank.value.expr), weight if rank.weights.factors else None
    )
    column = _apply_by_group(ranks, grouping).alias(rank.key)
    return context.with_provider(context.provider.with_column(column, [_list_rank_inputs(rank)]))


class _Linearizer:
    """Writes the variation of one metric as a linear combination of sums."""

    def __init__(self, planned: PlannedMetric, grouping: GroupKeys) -> None:
        self.planned, self._grouping = planned, grouping
        nested = influence.list_nested_specs(planned)
        self._bands = {
            spec: influence.plan_quantile_band(spec)
            for spec in nested
            if isinstance(spec, OrderStatistic)
        }
        self._delta_methods = {
            spec: DeltaMethod(
                [s for s in (spec, *spec.dependencies) if isinstance(s, Sum)],
                *(planned.row_count, planned.total_weight, 2),
            )
            for spec in nested
            if isinstance(spec, Sum | DerivedValue)
        }
        self._shares = {
            statistic: build_sum(
                statistic.weights.with_factors(
                    build_row_expr(
                        (statistic.value.expr <= statistic.column).cast(pl.Float64),
                        [statistic.value, statistic],
                    )
                )
            )
            for statistic in self._bands
        }
        self.specs: tuple[AggregateSpec, ...] = (
            *planned.specs,
            *(build_product_sum([spec, spec]) for spec in planned.sums),
            *self._shares.values(),
            *(end for band in self._bands.values() for end in (band.lower, band.upper)),
            *(spec for method in self._delta_methods.values() for spec in method.specs),
        )

    def _evaluate_with(
        self, context: AnalysisContext, state: AggregateState, spec: AggregateSpec, values: Array
    ) -> Array:
        """Return the metric if `spec` had `values`, computing again all that depends on it."""
        specs = self.planned.specs
        reachable = {*specs, *(leaf for s in specs for leaf in influence.iterate_leaves(s))}
        stale = [node.key for node in reachable if spec in influence.iterate_leaves(node)]
        table = state.table.drop(stale, strict=False).with_columns(pl.Series(spec.key, values))
        changed = replace(state, table=table)
        if stale:
            request = AggregateRequest(specs, self._grouping)
            changed = context.get_aggregates(request, changed)
        return evaluate_formula(self.planned.formula, changed.arrays)

    def _compute_level_slope(
        self, context: AnalysisContext, state: AggregateState, statistic: OrderStatistic
    ) -> Array:
        """Return the derivative of the metric by the level of `statistic`."""
        band: QuantileBand = self._bands[statistic]
        sums, weight = state.arrays, build_sum(statistic.weights)
        columns = state.table.with_columns(level=band.level, margin=band.margin)
        level, margin = (columns[name].to_numpy() for name in ("level", "margin"))
        value = evaluate_formula(self.planned.formula, sums)
        lower, upper = (
            self._evaluate_with(context, state, statistic, sums[end.key])
            for end in (band.lower, band.upper)
        )
        excess_share = sums[self._shares[statistic].key] / sums[weight.key] - level
        is_tied = excess_share * sums[self.planned.row_count.key] > _MIN_TIED_ROWS
        # A quantile of tied values moves in jumps, so the steeper side counts twice.
        is_monotonic = (upper - value) * (value - lower) >= 0
        steeper = np.where(abs(upper - value) > abs(value - lower), upper - value, value - lower)
        slope = np.where(is_tied & is_monotonic, 2 * steeper, upper - lower) / (2 * margin)
        if self.planned.metric.kind == "quantiles":
            # Inside one run of ties a slope of 0 would leave even a huge difference untested.
            return np.where(slope == 0, (abs(value) + (value == 0)) * 1e-3, slope)
        return np.asarray(slope)

    def _compute_coefficients(
        self, context: AnalysisContext, state: AggregateState
    ) -> dict[Sum, Array]:
        """Return the derivative of the metric by each sum, at fixed nested aggregates."""
        planned, sums = self.planned, state.arrays
        row_counts = sums[planned.row_count.key]

        def compute_partials(formula: pl.Expr, specs: Sequence[Sum]) -> dict[Sum, Array]:
            sizes = {
                s.key: np.sqrt(row_counts * sums[build_product_sum([s, s]).key])
                if s.term.factors or "kth_largest" not in planned.metric.trace.reducers
                else _COUNT_STEP / RELATIVE_STEP * sums[s.key]
                for s in specs
            }
            gradient = compute_gradient(formula, sums, sizes)
            # A finite metric does not depend on an infinite sum, which only detects NaN.
            return {s: np.where(np.isfinite(sizes[s.key]), gradient[s.key], 0.0) for s in specs}

        coefficients, totals = compute_partials(planned.formula, planned.sums), {}
        for spec, method in self._delta_methods.items():
            formula = spec.formula if isinstance(spec, DerivedValue) else spec.column
            # A step of two standard errors smooths terms that are not continuous in `spec`.
            step = 2 * method.estimate_distribution(formula, sums).standard_error
            step = np.where(step > 0, step, 1e-3 * abs(sums[spec.key]))
            lower, upper = (
                self._evaluate_with(context, state, spec, sums[spec.key] + sign * step)
                for sign in (-1, 1)
            )
            slope = np.where(step > 0, (upper - lower) / (2 * step), 0.0)
            if isinstance(spec, Sum):
                totals[spec] = slope
                continue
            parts = [node for node in spec.dependencies if isinstance(node, Sum)]
            for part, gradient in compute_partials(formula, parts).items():
                coefficients[part] = coefficients.get(part, 0) + slope * gradient
        coefficients |= totals
        for statistic, below in self._shares.items():
            weight = build_sum(statistic.weights)
            slope = self._compute_level_slope(context, state, statistic) / sums[weight.key]
            coefficients[below] = coefficients.get(below, 0) - slope
            share = sums[below.key] / sums[weight.key]
            coefficients[weight] = coefficients.get(weight, 0) + slope * share
        return {spec: values for spec, values in coefficients.items() if values.any()}

    @ignore_float_errors
    def build_pseudo_value(
        self, context: AnalysisContext, state: AggregateState
    ) -> tuple[pl.Expr, _Stages]:
        """Return the column of pseudo-values, which is NaN in a group too small to have any."""
        planned, sums = self.planned, state.arrays
        coefficients = self._compute_coefficients(context, state)
        weights = sums[planned.total_weight.key]
        offset = evaluate_formula(planned.formula, sums) - sum(
            np.where(values == 0, 0.0, values * sums[spec.key])
            for spec, values in coefficients.items()
        )
        leaves = {leaf for spec in (planned.total_weight, *coefficients) for leaf in spec.leaves}
        inputs = {leaf.key: leaf.expr for leaf in leaves if isinstance(leaf, InputColumn)}
        parameters = {
            leaf.key: state.gather_values(sums[leaf.key])
            if leaf.key in sums
            else pl.lit(state.shifts[leaf.key])
            for leaf in leaves
            if not isinstance(leaf, InputColumn)
        }
        ranks = [leaf for leaf in leaves if isinstance(leaf, RankColumn)]
        for rank in ranks:
            inputs |= _list_rank_inputs(rank)
        stages = [{GROUP_INDEX: state.build_group_index(self._grouping), **inputs}, parameters]
        terms = (
            state.gather_values(values * weights) * _build_term(spec.term)
            for spec, values in coefficients.items()
        )
        linear, weight = reduce(operator.add, terms, pl.lit(0.0)), planned.total_weight.term
        value = state.gather_values(offset) + linear / _build_term(weight)
        for rank in ranks:
            step = state.gather_values(_RANK_STEP * weights)
            value += self._add_rank_effect(context, rank, linear, step, stages)
        return value, stages

    def _add_rank_effect(
        self,
        context: AnalysisContext,
        rank: RankColumn,
        linear: pl.Expr,
        step: pl.Expr,
        stages: _Stages,
    ) -> pl.Expr:
        """Return each row's influence through the ranks of the rows above it, adding `stages`."""
        assert rank.value is not None
        saved, upper, slope, effect = (f"{rank.key} {part}" for part in range(4))
        derivative = _mask_ranked(context, rank, (pl.col(upper) - linear) / (2 * step))
        above = compute_mid_ranks(_mask_ranked(context, rank, -rank.value.expr), pl.col(slope))
        weight = _mask_ranked(context, rank, _build_term(rank.weights))
        stages += [
            {saved: rank.column, rank.key: rank.column + step},
            {upper: linear, rank.key: pl.col(saved) - step},
            {slope: derivative, rank.key: pl.col(saved)},
            {effect: _apply_by_group(above, self._grouping)},
        ]
        mean = (weight * pl.col(effect)).sum() / weight.sum()
        return pl.col(effect) - _apply_by_group(mean, self._grouping)
