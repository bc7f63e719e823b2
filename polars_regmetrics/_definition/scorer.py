"""A metric as a scorer for scikit-learn."""

from typing import Any

lazy import sklearn.metrics
lazy from numpy.typing import ArrayLike

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import MetricLike, resolve_metric


class _Score:
    """The negated loss of `metric`. Unlike a closure, it pickles for parallel jobs."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self.__name__ = metric, metric.name

    def __call__(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        # The mean is of the losses, so that opposite biases of two targets do not cancel.
        values = self._metric.evaluate_targets(y_true, y_pred, sample_weight)
        return -float(sum(map(self._metric.to_loss, values)) / len(values))


def make_scorer(metric: MetricLike) -> Any:
    """Return a scorer for scikit-learn's `scoring=`, signed so that greater is better.

    A loss is negated. A metric with a best value, such as bias, scores minus its distance from it.

    Args:
        metric: A metric of point predictions, or its name.

    Returns:
        A scorer from `sklearn.metrics.make_scorer`, so scikit-learn must be installed.

    Raises:
        InputError: `metric` is unknown, or needs more than actuals and point predictions.

    Examples:
        >>> from sklearn.dummy import DummyRegressor
        >>> model = DummyRegressor().fit([[0], [0]], [10, 20])
        >>> prm.make_scorer("bias")(model, [[0], [0]], [11, 13])
        -3.0
    """
    resolved = resolve_metric(metric)
    if resolved.needs_forecast or resolved.trace.extra_columns or resolved.trace.raw_columns:
        raise InputError(
            f"metric={resolved.name!r} needs a forecast or another column, and a scorer gets only "
            "actuals and point predictions. Use one such as mae, wape or pinball:0.9."
        )
    return sklearn.metrics.make_scorer(_Score(resolved))
