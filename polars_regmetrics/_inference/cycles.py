"""The recurring part of a series, such as a worse weekend, which is not a change."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polars_regmetrics._core.arrays import Array

_PERIODS = (7, 12, 24)
_MIN_CYCLE_COUNT = 4
_MAX_REMAINING_SHARE = 0.75


def compute_rolling_median(values: Array, window: int) -> Array:
    """Return the median of the odd `window` around each of `values`."""
    padded = np.pad(values, window // 2, mode="reflect")
    return np.asarray(np.median(sliding_window_view(padded, window), axis=1))


def estimate_cycle(values: Array, ticks: Array) -> Array:
    """Return the offset of each of `values` due to a clear cycle of 7, 12 or 24 steps, or zeros."""
    offsets, min_share = np.zeros(len(values)), _MAX_REMAINING_SHARE
    for period in (p for p in _PERIODS if len(values) >= _MIN_CYCLE_COUNT * p):
        phases = np.round((ticks - ticks[0]) / np.median(np.diff(ticks))).astype(int) % period
        residuals = values - compute_rolling_median(values, 2 * period + 1)
        effects = np.zeros(len(values))
        for phase in np.unique(phases):
            effects[phases == phase] = np.median(residuals[phases == phase])
        # Fitting a median to each phase shrinks even pure noise.
        expected = np.abs(residuals).sum() * (1 - period / len(values))
        if (remaining := np.abs(residuals - effects).sum()) < min_share * expected:
            offsets, min_share = effects, remaining / expected
    return offsets
