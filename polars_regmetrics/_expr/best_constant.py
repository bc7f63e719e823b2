"""The constant prediction that minimises a mean loss."""

import math
from dataclasses import replace

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import PointPrediction
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.polars_rows import PolarsRows
from polars_regmetrics._definition.rows import MetricInputs
from polars_regmetrics._expr.per_row import compute_row_loss, require_mean_loss

_GRID_SIZE = 32
_REFINEMENT_COUNT = 9


class _ActualRows(PolarsRows):
    """Rows that have actuals and no prediction."""

    @property
    def error(self) -> pl.Expr:
        return self.actual


def build_best_constant(metric: Metric, actual: Column, weight: Column | None) -> pl.Expr:
    """Return the closed form where `metric` has one, and otherwise a search in each group."""
    closed_form = metric.definition.best_constant
    if closed_form is None:
        require_mean_loss(metric)
        if metric.trace.raw_columns:
            raise InputError(f"{metric.name} must read other columns with rows.column(...).")

    def build_constant(inputs: MetricInputs) -> pl.Expr:
        rows = _ActualRows(inputs, metric.get_flags(is_weighted=weight is not None))
        if closed_form is None:
            return rows.apply_rules(_build_search(metric, rows.actual, inputs))
        return rows.apply_rules(closed_form(rows, **metric.parameters))

    return metric.bind_inputs(PointPrediction(actual), actual, weight, build_constant)


def _build_search(metric: Metric, actual: pl.Expr, inputs: MetricInputs) -> pl.Expr:
    extra_names = {key: f"extra{index}" for index, key in enumerate(inputs.extras)}
    fields = pl.struct(
        actual.alias("actual"),
        (pl.lit(1.0) if inputs.weight is None else inputs.weight).alias("weight"),
        *(inputs.extras[key].alias(name) for key, name in extra_names.items()),
    )
    extras = {key: pl.col(name) for key, name in extra_names.items()}
    group_inputs = MetricInputs(pl.col("actual"), extras=extras)
    return fields.map_batches(
        lambda group: _search_constant(metric, group_inputs, group.struct.unnest()),
        return_dtype=pl.Float64,
        returns_scalar=True,
    )


def _search_constant(metric: Metric, inputs: MetricInputs, group: pl.DataFrame) -> float:
    """Refine a grid around its best point, starting from the quantiles of the actuals."""
    weight = pl.col("weight")
    group = group.drop_nulls().filter(weight > 0)
    actuals = np.unique(group["actual"].drop_nans())
    actuals = actuals[np.isfinite(actuals)]
    if not len(actuals):
        return math.nan
    span = actuals[-1] - actuals[0]
    indices = np.linspace(0, len(actuals) - 1, 4 * _GRID_SIZE).astype(int)
    grid = np.unique([actuals[0] - span, *actuals[indices], actuals[-1] + span])
    best = math.nan
    for _ in range(_REFINEMENT_COUNT):
        losses = (compute_row_loss(metric, replace(inputs, point=pl.lit(float(c)))) for c in grid)
        means = group.select(
            ((loss * weight).sum() / weight.sum()).alias(str(index))
            for index, loss in enumerate(losses)
        )
        scores = np.nan_to_num(metric.to_loss(means.to_numpy()[0]), nan=np.inf, posinf=np.inf)
        best_index = int(scores.argmin())
        if scores[best_index] == np.inf:
            return math.nan
        best = float(grid[best_index])
        low, high = grid[max(best_index - 1, 0)], grid[min(best_index + 1, len(grid) - 1)]
        # A loss can be non-differentiable at the actuals, so those in range stay candidates.
        in_range = actuals[(actuals >= low) & (actuals <= high)]
        in_range = in_range[:: 1 + len(in_range) // _GRID_SIZE]
        grid = np.unique([best, *np.linspace(low, high, _GRID_SIZE), *in_range])
    return best
