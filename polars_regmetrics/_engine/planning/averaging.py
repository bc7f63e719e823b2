"""Metrics that are computed in each window, a series at a cutoff, and then averaged."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import RowExpr, compute_key
from polars_regmetrics._engine.planning.specs import AggregateSpec, Sum, Term, build_sum

type Role = Literal["is_used", "weight", "value", "has_series"]


@dataclass(frozen=True, eq=False)
class WindowTerm(RowExpr):
    """A value for each window, which follows from the aggregates of its rows."""

    role: Role
    row_count: Sum
    total_weight: Sum
    pooled: PlannedMetric | None
    """For a "value", the metric within one window."""


def _build_term(role: Role, count: Sum, weight: Sum, pooled: PlannedMetric | None) -> WindowTerm:
    key = compute_key("window", role, count.key, weight.key, pooled and pooled.formula)
    return WindowTerm(key, (), pl.col(key), role, count, weight, pooled)


def list_window_terms(spec: AggregateSpec) -> list[WindowTerm]:
    """Return the terms of `spec` if it is a sum over windows, and nothing if it is over rows."""
    return [node for node in spec.dependencies if isinstance(node, WindowTerm)]


def plan_average(pooled: PlannedMetric) -> PlannedMetric:
    """Return the mean over windows of the metric `pooled`."""
    counts = pooled.row_count, pooled.total_weight
    is_used, weight = (_build_term(role, *counts, None) for role in ("is_used", "weight"))
    windows = Term(frozenset([is_used]))
    count, total_weight = build_sum(windows), build_sum(windows.with_factors(weight))
    total = build_sum(windows.with_factors(weight, _build_term("value", *counts, pooled)))
    return PlannedMetric(
        pooled.metric,
        pl.when(count.column > 0).then(total.column / total_weight.column),
        (pooled.row_count, count, total_weight, total),
        (total, total_weight),
        count,
        total_weight,
        pooled=pooled,
    )


def plan_series_count(row_count: Sum) -> Sum:
    """Return the number of series among the rows of `row_count`."""
    return build_sum(Term(factors=(_build_term("has_series", row_count, row_count, None),)))
