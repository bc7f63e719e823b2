"""Confidence intervals, by the method that suits each metric."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
lazy from scipy.special import stdtrit

from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._analysis.base.estimation.sampled_state import SampledState
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX
from polars_regmetrics._inference.distribution import Interval, SamplingDistribution
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.testing import compute_contrast_p_values
from polars_regmetrics._inference.variance import DOMINANCE_FACTOR

_MAX_LOG_WIDTH = 2
_MAX_DOMINANT_COUNT = 30  # The usual sample size from which a mean is taken to be normal.


def check_confidence_level(ci: float) -> None:
    """Raise InputError unless `ci` is a fraction."""
    try:
        check_number("ci", ci, above=0, below=1)
    except InputError as error:
        raise InputError(f"{error} For a 95% interval, pass 0.95.") from None


def _get_widest(intervals: Sequence[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def clip_interval(metric: Metric, value: Array, interval: Interval) -> Interval:
    """Return `interval` extended to contain `value`, and clipped to the range of `metric`."""
    (low, high), bounds = interval, metric.definition.bounds
    is_known = np.isfinite(value) & ~np.isnan(low) & ~np.isnan(high)
    low, high = np.minimum(low, value).clip(*bounds), np.maximum(high, value).clip(*bounds)
    return np.where(is_known, low, np.nan), np.where(is_known, high, np.nan)


@ignore_float_errors
def compute_mean_interval(sampled: SampledState, estimate: Estimate, level: float) -> Interval:
    """Return the interval of a metric that is a function of sums."""
    (planned,) = estimate.metrics
    value = evaluate_formula(planned.formula, sampled.state.arrays)
    if planned.metric.is_rate:
        trials = _count_effective_trials(sampled, estimate)
        return _get_widest([_compute_wilson_interval(value, each, level) for each in trials])
    distributions = sampled.estimate_distributions(estimate, planned.formula)
    is_independent, row_count = sampled.dependence.is_independent, estimate.row_count.key
    if is_independent:
        intervals = [distributions[0].compute_hall_interval(value, level)]
    else:
        intervals = [each.compute_wide_interval(value, level) for each in distributions]
    if planned.metric.is_positive_loss and len(set(planned.sums) - {planned.total_weight}) == 1:
        clusters = (key for key in sampled.dependence.clusters if key.kind != "cutoff")
        intervals += (
            (value, np.fmax(value, _bound_lognormal(sampled, planned, key, level)))
            for key in clusters
        )
    if planned.metric.definition.quadratic:
        # A small sample mostly lacks the rare large errors that carry a mean square, and then
        # understates its standard error too. The factor is calibrated on lognormal errors.
        factor = 1 + 1 / np.sqrt(sampled.state.arrays[row_count])
        if is_independent:
            worse_side = 1 if planned.metric.definition.best == "low" else -1
            factor += 2 * (worse_side * distributions[0].skewness).clip(min=0)
        intervals += (
            _extend_worse_side(planned.metric, value, factor * d.compute_half_width(level))
            for d in distributions
        )
    return _get_widest(intervals)


def _bound_lognormal(
    sampled: SampledState, planned: PlannedMetric, key: SamplingUnitKey, level: float
) -> Array:
    """Return Cox's upper bound (Land, 1972) where a few units have most of the loss, or else NaN.

    Such a sample usually lacks the largest units, and its variance cannot show that. The spread of
    the units' log losses does. Only their upper half is read, since a loss can be near 0.
    """
    loss, weight = planned.loss_sum.column, planned.total_weight.column
    logs, count = (loss / weight).log(), pl.len()
    loss_count, weight_count = (x.sum() ** 2 / (x**2).sum() for x in (loss, weight))
    # The mean of a normal variable's positive part is its deviation over the root of 2 pi.
    variance = 2 * np.pi * (logs - logs.median()).clip(lower_bound=0).mean() ** 2
    units = sampled.get_unit_table(key).filter(weight > 0).group_by(GROUP_INDEX)
    table = units.agg(
        center=logs.median() + variance / 2,
        # These robust estimates have about twice the variance of the mean and the deviation.
        error=(2 * variance / count + variance**2 / (count - 1)).sqrt(),
        degrees=count - 1.0,
        is_dominated=(DOMINANCE_FACTOR * loss_count < weight_count)
        & (loss_count < _MAX_DOMINANT_COUNT)
        & (loss.min() >= 0),
    ).filter("is_dominated")
    groups, centers, errors, degrees = (column.to_numpy() for column in table.drop("is_dominated"))
    sums, means = sampled.state.arrays, np.full(sampled.state.table.height, np.nan)
    means[groups] = np.exp(centers + stdtrit(degrees, (1 + level) / 2) * errors)
    total = means * sums[planned.total_weight.key]
    return evaluate_formula(planned.formula, sums | {planned.loss_sum.key: total})


def _extend_worse_side(metric: Metric, value: Array, half_width: Array) -> Interval:
    """Return the interval from `value` to `half_width` beyond it, taken on the log scale."""
    if (distance := metric.to_distance(value)) is not None:
        relative_width = (half_width / distance).clip(max=_MAX_LOG_WIDTH)
        half_width = np.fmax(half_width, distance * np.expm1(relative_width))
    is_low_best = metric.definition.best == "low"
    return (value, value + half_width) if is_low_best else (value - half_width, value)


@ignore_float_errors
def compute_target_p_values(sampled: SampledState, estimate: Estimate) -> Array:
    """Return the two-sided p-value that a metric with a best value equals that value."""
    (planned,), metric = estimate.metrics, estimate.metrics[0].metric
    assert metric.target is not None
    deviation = evaluate_formula(planned.formula, sampled.state.arrays) - metric.target
    if not metric.is_rate:
        distributions = sampled.estimate_distributions(estimate, planned.formula)
    else:
        # The score test, which inverts Wilson's interval.
        variance = metric.target * (1 - metric.target)
        distributions = [
            replace(each, standard_error=np.sqrt(variance / each.effective_size))
            for each in _count_effective_trials(sampled, estimate)
        ]
    return compute_contrast_p_values([deviation], [distributions])


@ignore_float_errors
def _count_effective_trials(
    sampled: SampledState, estimate: Estimate
) -> list[SamplingDistribution]:
    """Return distributions whose size is the number of independent trials that a rate is worth."""
    formula, sums = estimate.metrics[0].formula, sampled.state.arrays
    rate, row_count = (
        evaluate_formula(formula, sums),
        estimate.delta_method.compute_effective_size(sums),
    )
    if pooled := estimate.metrics[0].pooled:
        row_count = sums[pooled.row_count.key]
    trials = []
    for distribution in sampled.estimate_distributions(estimate, formula):
        # A rate of 0 or 1 has no variance, so each unit counts as one trial.
        error = distribution.standard_error
        size = np.where(np.isnan(error), distribution.effective_size, rate * (1 - rate) / error**2)
        degrees = distribution.degrees_of_freedom
        if sampled.dependence.is_independent:
            size = np.where(row_count == sums[estimate.row_count.key], row_count, size)
            degrees = degrees * np.inf
        trials.append(
            replace(
                distribution, degrees_of_freedom=degrees, effective_size=np.minimum(size, row_count)
            )
        )
    return trials


@ignore_float_errors
def _compute_wilson_interval(rate: Array, trials: SamplingDistribution, level: float) -> Interval:
    """Return Wilson's interval, which has a positive width at a rate of 0 or 1."""
    prior = trials.compute_critical_value(level) ** 2 / trials.effective_size
    half_width = np.sqrt(prior * rate * (1 - rate) + prior**2 / 4)
    low, high = ((rate + prior / 2 + sign * half_width) / (1 + prior) for sign in (-1, 1))
    return np.minimum(low, rate), np.maximum(high, rate)


@ignore_float_errors
def compute_woodruff_margin(
    sampled: SampledState, share: Estimate, quantile_level: float, level: float
) -> Array:
    """Return the margin of `quantile_level` whose quantiles bound the estimate, or NaN."""
    variance = quantile_level * (1 - quantile_level)
    margins = [
        each.compute_critical_value(level) * np.sqrt(variance / each.effective_size)
        for each in _count_effective_trials(sampled, share)
    ]
    margin = np.max(margins, axis=0)
    # The sample has no quantile beyond 0 or 1, and a minimum or maximum has no variance.
    is_known = (margin > 0) & (margin <= min(quantile_level, 1 - quantile_level))
    return np.asarray(np.where(is_known, margin, np.nan))
