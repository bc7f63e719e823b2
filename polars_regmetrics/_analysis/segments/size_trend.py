"""The robust trend of a loss in the size of the prediction, and the strata far above it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import AggregateSpec, Sum, build_sum, wrap_input
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._inference.formula import evaluate_formula

_MIN_TREND_STRATA = 6
_MIN_TREND_ROWS = 10
_TREND_ITERATION_COUNT = 30
_ABSOLUTE_ERROR_VARIATION = math.sqrt(math.pi / 2 - 1)  # SD over mean, for normal errors.
_MAX_INLIER_LOG_RATIO = math.log(1.15)
_MIN_OUTLIER_LOG_RATIO = math.log(1.3)


def _fit_median_regression(design: Array, targets: Array, weights: Array) -> Array:
    """Return the coefficients that minimize the weighted sum of absolute residuals."""
    scales = np.sqrt(weights)
    for _ in range(_TREND_ITERATION_COUNT):
        coefficients = np.linalg.lstsq(design * scales[:, None], targets * scales, rcond=1e-8)[0]
        scales = np.sqrt(weights / np.maximum(abs(targets - design @ coefficients), 1e-3))
    return np.asarray(coefficients)


def _fit_outlier_trend(
    log_values: Array, log_sizes: Array, row_counts: Array, variations: Array
) -> Array:
    """Return the trend of `log_values` in each stratum that is far above it, and NaN elsewhere.

    `log_sizes` has the columns of the prediction and the weight. `variations` are the rows'
    coefficients of variation.
    """
    log_predictions, log_weights = (log_sizes - np.median(log_sizes, axis=0)).T
    typical_variation = np.median(variations)
    errors = np.maximum(variations, typical_variation) / np.sqrt(row_counts)
    # A squared loss varies about twice as much, and responds twice as much to the errors' scale.
    degree = max(typical_variation / _ABSOLUTE_ERROR_VARIATION, 1.0)
    powers = np.vander(log_predictions, 3, increasing=True)
    design = np.column_stack([powers[:, :2], log_weights])
    # A weight explains at most a variance in proportion to its inverse.
    max_slope = max(degree / 2, min(degree - 0.5, 1.0))
    weight_slope = np.clip(_fit_median_regression(design, log_values, row_counts)[2], -max_slope, 0)
    weight_effects = weight_slope * log_weights
    adjusted = log_values - weight_effects
    line = _fit_median_regression(powers[:, :2], adjusted, row_counts)
    trend = powers[:, :2] @ line
    for _ in range(2):
        is_inlier = adjusted - trend <= np.maximum(degree * _MAX_INLIER_LOG_RATIO, errors)
        if is_inlier.sum() < _MIN_TREND_STRATA:
            return np.full(len(trend), np.nan)
        trend = powers @ _fit_median_regression(
            powers[is_inlier], adjusted[is_inlier], row_counts[is_inlier]
        )
    # Beyond the nearest inlier the true curve may bend, as from constant to proportional errors.
    candidates = np.flatnonzero(adjusted - trend > degree * _MIN_OUTLIER_LOG_RATIO + 2 * errors)
    size_distances = abs(log_predictions[candidates, None] - log_predictions[is_inlier])
    weight_distances = np.maximum(log_weights[is_inlier] - log_weights[candidates, None], 0)
    unused_slope = max_slope + weight_slope
    bends = max(degree, abs(line[1])) * size_distances + unused_slope * weight_distances
    margins = np.full_like(trend, np.inf)
    margins[candidates] = degree * _MIN_OUTLIER_LOG_RATIO + bends.min(axis=1)
    is_outlier = adjusted - trend > margins + 2 * errors
    return np.asarray(np.where(is_outlier, trend + weight_effects, np.nan))


class TrendExcess(NamedTuple):
    """By stratum, the metric minus its trend (0 unless an outlier), and the metric's variation."""

    values: Array
    standard_errors: Array
    row_deviations: Array


class SizeTrend:
    """Finds the strata whose metric is far above its smooth trend in the other strata.

    A segment that fills its strata has no other rows there to be compared with.
    """

    def __init__(self, planned: PlannedMetric, log_sizes: Sequence[pl.Expr]) -> None:
        self._planned, metric = planned, planned.metric
        self._size_sums: list[Sum] = []
        self.specs: tuple[AggregateSpec, ...] = ()
        is_loss = metric.definition.best == "low" and metric.target is None
        if log_sizes and is_loss and metric.kind == "sums" and metric.definition.interval:
            self._estimate, weights = build_estimate((planned,), 2), planned.total_weight.term
            self._size_sums = [build_sum(weights.with_factors(wrap_input(x))) for x in log_sizes]
            self.specs = (*self._estimate.specs, *self._size_sums)

    def compute_excess(self, state: AggregateState) -> TrendExcess:
        """Return the excess in each stratum of `state`, which has the aggregates of `specs`."""
        excess = TrendExcess(*np.zeros((3, state.table.height)))
        if not self.specs:
            return excess
        planned, sums = self._planned, state.arrays
        values = evaluate_formula(planned.formula, sums)
        distribution = self._estimate.delta_method.estimate_distribution(planned.formula, sums)
        errors, row_counts = distribution.standard_error, distribution.effective_size
        deviations, log_sizes = errors * np.sqrt(row_counts), np.zeros((len(values), 2))
        for index, spec in enumerate(self._size_sums):
            log_sizes[:, index] = sums[spec.key] / sums[planned.total_weight.key]
        is_finite = np.isfinite(np.log(values * deviations) + log_sizes.sum(axis=1))
        indices = np.flatnonzero(is_finite & (row_counts >= _MIN_TREND_ROWS))
        if len(indices) < _MIN_TREND_STRATA:
            return excess
        values, variations = values[indices], (deviations / values)[indices]
        trend = _fit_outlier_trend(
            np.log(values), log_sizes[indices], row_counts[indices], variations
        )
        is_outlier = np.isfinite(trend)
        outliers = indices[is_outlier]
        excess.values[outliers] = (values - np.exp(trend))[is_outlier]
        excess.standard_errors[outliers] = errors[outliers]
        excess.row_deviations[outliers] = deviations[outliers]
        return excess
