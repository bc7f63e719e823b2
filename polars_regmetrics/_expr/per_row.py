"""Each row's loss and gradient, for a metric that is the mean of a loss."""

import math
from collections.abc import Callable
from dataclasses import replace

import polars as pl

from polars_regmetrics._core.columns import Column, raise_where
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import Model
from polars_regmetrics._core.validity import is_present
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.polars_rows import PolarsRows
from polars_regmetrics._definition.rows import MetricInputs

_RELATIVE_STEP = 6e-6  # The cube root of the machine epsilon suits a central difference.


class _LossRows(PolarsRows):
    """Rows whose `mean` is the identity, so that a definition returns each row's loss."""

    def mean(self, x: pl.Expr) -> pl.Expr:
        return x.cast(pl.Float64)

    def _reject_negative(self, x: pl.Expr, message: str) -> None:
        self._checks.append(raise_where(x < 0, message))


def require_mean_loss(metric: Metric) -> None:
    """Raise InputError unless `metric` is the mean of a loss per row."""
    if metric.trace.loss is None or metric.kind != "sums":
        raise InputError(
            f"{metric.name} is not the mean of a loss per row. "
            "Use one that is, such as mae, mse, huber or pinball."
        )


def compute_row_loss(metric: Metric, inputs: MetricInputs) -> pl.Expr:
    """Return each row's loss."""
    return metric.evaluate_inputs(inputs, _LossRows)


def build_loss(metric: Metric, model: Model, actual: Column | None) -> pl.Expr:
    """Return each row's loss, named after `model`."""
    require_mean_loss(metric)
    return _build_row_expression(compute_row_loss, metric, model, actual)


def build_gradient(metric: Metric, model: Model, actual: Column | None) -> pl.Expr:
    """Return each row's derivative of the loss with respect to the prediction."""
    require_mean_loss(metric)
    if metric.is_rate:
        raise InputError(f"{metric.name} is a rate, which is a step function and has no gradient.")
    return _build_row_expression(_compute_gradient, metric, model, actual)


def _build_row_expression(
    compute: Callable[[Metric, MetricInputs], pl.Expr],
    metric: Metric,
    model: Model,
    actual: Column | None,
) -> pl.Expr:
    def mask_nulls(inputs: MetricInputs) -> pl.Expr:
        return pl.when(is_present(*inputs.value_columns)).then(compute(metric, inputs))

    return metric.bind_inputs(model, actual, None, mask_nulls)


def _compute_gradient(metric: Metric, inputs: MetricInputs) -> pl.Expr:
    rows = _LossRows(inputs, metric.get_flags(is_weighted=False))
    error, point = rows.error, rows.predicted
    if (exact_gradient := metric.definition.gradient) is not None:
        # Adding zero turns -0.0 into 0.0.
        gradient = exact_gradient(error, **metric.parameters) + 0.0
        return pl.when(error.is_nan()).then(math.nan).otherwise(gradient)
    # The step must not cross the singularities at a zero error and at a zero prediction.
    distance = pl.min_horizontal(pl.when(x != 0).then(x.abs()) for x in (error, point))
    step = pl.max_horizontal(_RELATIVE_STEP * distance.fill_null(1.0), 1e-14 * point.abs())
    upper, lower = point + step, point - step
    upper_loss, lower_loss = (
        compute_row_loss(metric, replace(inputs, point=x)) for x in (upper, lower)
    )
    # Without actuals the receiver is the error, which decreases as the prediction increases.
    return (upper_loss - lower_loss) / (upper - lower) * (-1 if inputs.actual is None else 1)
