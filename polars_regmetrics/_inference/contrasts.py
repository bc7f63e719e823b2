"""The test of a value against its reference, and the intervals that agree with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, build_nullable_series, ignore_float_errors
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._inference.distribution import Interval, SamplingDistribution
from polars_regmetrics._inference.testing import compute_contrast_p_values, list_contrasts

RATIO_COLUMNS = ("ratio_lo", "ratio_hi")


class ContrastNoise(NamedTuple):
    """Each sequence has an element for each assumption about the rows. The widest holds."""

    contrasts: Sequence[Sequence[SamplingDistribution]]
    """The distributions of each of `list_contrasts`."""
    log_ratio: Sequence[SamplingDistribution] = ()
    """Given for a positive loss that is tested on its log ratio."""
    side_errors: Sequence[Sequence[Array]] = ()
    """For one that is tested on its difference: the standard errors of both values."""


def _compute_half_width(distributions: Sequence[SamplingDistribution], level: float) -> Array:
    return np.asarray(np.max([each.compute_half_width(level) for each in distributions], axis=0))


def _compute_fieller_interval(
    a: Array, b: Array, difference: SamplingDistribution, errors: Sequence[Array], level: float
) -> Interval:
    """Return the ratios r for which the t-test of a - r * b passes (Fieller, 1954)."""
    t = difference.compute_critical_value(level)
    first, second = (np.nan_to_num(t * error / b) ** 2 for error in errors)
    covariance = (first + second - (t * difference.standard_error / b) ** 2) / 2
    linear, constant = a / b - covariance, (a / b) ** 2 - first
    # This form of the roots holds where b may be 0, and the interval has no upper bound.
    root = np.sqrt(linear**2 - (1 - second) * constant)
    low = np.where(constant <= 0, 0.0, constant / (linear + root))
    high = np.where(second < 1, (linear + root) / (1 - second), np.inf)
    is_known = np.isfinite(covariance) & (a >= 0) & (b > 0)
    return np.where(is_known, low, np.nan), np.where(is_known, high, np.nan)


@ignore_float_errors
def build_test_columns(
    metric: Metric, value: Array, reference: Array, noise: ContrastNoise, level: float
) -> list[pl.Series]:
    """Return the `p_value`, and the intervals of the difference and of the ratio.

    Where a few units have most of the loss, or the effect is large, a difference's standard error
    grows with the effect. That of the log ratio does not, so that is tested where it is known.
    """
    contrasts = list_contrasts(metric, value, reference)
    p_values = compute_contrast_p_values(contrasts, noise.contrasts)
    # A correction for skewness would give false verdicts, so both intervals are Student's.
    half_width = _compute_half_width(noise.contrasts[0], level)
    low = high = np.full(len(value), np.nan)
    if noise.log_ratio:
        log_ratio = np.log(value / reference)
        log_width = _compute_half_width(noise.log_ratio, level)
        is_tested = np.isfinite(log_ratio + log_width + half_width) & (reference > 0)
        ratio_p_values = compute_contrast_p_values([log_ratio], [noise.log_ratio])
        p_values = np.where(is_tested, ratio_p_values, p_values)
        low, high = np.where(is_tested, np.exp([log_ratio - log_width, log_ratio + log_width]), low)
    elif noise.side_errors:
        alternatives = zip(noise.contrasts[0], noise.side_errors, strict=True)
        bounds = np.array(
            [_compute_fieller_interval(value, reference, *each, level) for each in alternatives]
        )
        low, high = bounds[:, 0].min(axis=0), bounds[:, 1].max(axis=0)
    columns = {"diff_lo": contrasts[0] - half_width, "diff_hi": contrasts[0] + half_width}
    columns |= {"ratio_lo": low, "ratio_hi": high, "p_value": p_values}
    return [build_nullable_series(name, values) for name, values in columns.items()]
