"""Plans for metrics that are not formulas over fixed sums: quantiles, two passes and ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.planned_rows import (
    PlannedInputs,
    PlannedMetric,
    PlannedRows,
)
from polars_regmetrics._engine.planning.row_expr import InputColumn, Node, RowExpr, compute_key
from polars_regmetrics._engine.planning.specs import (
    AggregateSpec,
    DerivedValue,
    OrderStatistic,
    Sum,
    Term,
    build_order_statistic,
    build_product_sum,
    build_sum,
    wrap_input,
)

_BANDWIDTH_ERRORS = 1.96


@dataclass(frozen=True, eq=False)
class RankColumn(InputColumn):
    """The mid-rank of `value` in each group, once it is stored as the column `key`."""

    value: RowExpr | None = None
    weights: Term = Term()  # noqa: RUF009


class _StoredRankRows(PlannedRows):
    """Reads each rank from a column, so that a metric of ranks becomes a formula over sums."""

    plans_whole_groups = False

    def rank(self, x: pl.Expr) -> pl.Expr:
        value, weights = self._build_value(x), self._build_weights(x)
        key = compute_key("rank", value.key, weights.compute_key("sum"))
        return self._register_node(RankColumn(key, (), pl.col(key), value=value, weights=weights))


def plan_stored_ranks(metric: Metric, inputs: PlannedInputs) -> PlannedMetric:
    """Plan `metric`, with a `RankColumn` for each rank."""
    return _StoredRankRows.plan_definition(metric, inputs)


def iterate_leaves(node: Node) -> Iterator[Node]:
    """Yield all that `node` reads, directly or through other aggregates."""
    for leaf in node.leaves:
        yield leaf
        yield from iterate_leaves(leaf)


def list_nested_specs(planned: PlannedMetric) -> list[AggregateSpec]:
    """Return the order statistics of `planned`, and the aggregates that its rows read."""
    row_leaves = (
        leaf
        for spec in planned.specs
        for node in spec.dependencies
        if isinstance(node, RowExpr)
        for leaf in node.leaves
    )
    statistics = (spec for spec in planned.specs if isinstance(spec, OrderStatistic))
    nested = (node for node in (*statistics, *row_leaves) if isinstance(node, AggregateSpec))
    return list(dict.fromkeys(nested))


@dataclass(frozen=True, eq=False)
class QuantileBand:
    """The order statistics about two standard errors of the level below and above another."""

    lower: OrderStatistic
    upper: OrderStatistic
    level: pl.Expr
    margin: pl.Expr
    """The distance of each in level, or NaN where the sample does not reach that far."""


def plan_quantile_band(statistic: OrderStatistic) -> QuantileBand:
    """Return the band around `statistic`. All three are selected in one scan."""
    weight, position = build_sum(statistic.weights), statistic.position
    squared_weight = build_product_sum([weight, weight])
    size = weight.column**2 / squared_weight.column
    parameters = [position] if isinstance(position, AggregateSpec) else []
    center = position.column if isinstance(position, AggregateSpec) else pl.lit(float(position))
    level = 1 - (center - 0.5) / size if statistic.is_rank else center
    margin = _BANDWIDTH_ERRORS * (level * (1 - level) / size).sqrt()
    if statistic.is_rank:
        margin = (margin * size).round().clip(lower_bound=1) / size
    ends = []
    for sign in (-1, 1):
        formula = (
            (center - sign * margin * size).round().clip(1, size)
            if statistic.is_rank
            else (center + sign * margin).clip(0, 1)
        ).fill_nan(1)
        end = DerivedValue(
            compute_key("derived", formula), (weight, squared_weight, *parameters), formula
        )
        ends.append(
            build_order_statistic(
                statistic.value, statistic.weights, end, is_rank=statistic.is_rank
            )
        )
    is_inside = (margin > 0) & (margin <= level) & (margin <= 1 - level)
    margin = pl.when(is_inside).then(margin).otherwise(math.nan)
    return QuantileBand(ends[0], ends[1], level, margin)


def plan_column_mean(planned: PlannedMetric, column: pl.Expr) -> PlannedMetric:
    """Return `planned` with the weighted mean of `column`, on the same rows, as its formula."""
    row_count, weight = planned.row_count, planned.total_weight
    total: Sum = build_sum(weight.term.with_factors(wrap_input(column)))
    return replace(
        planned,
        formula=pl.when(row_count.column > 0).then(total.column / weight.column),
        specs=(row_count, weight, total),
        sums=(total, weight),
        exact=planned.exact or planned,
        pseudo_value=column,
    )
