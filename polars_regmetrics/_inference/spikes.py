"""The test for short runs of outlying values in one series."""

from typing import NamedTuple

import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._inference.cycles import compute_rolling_median
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.level_changes import MAD_TO_SIGMA
from polars_regmetrics._inference.testing import compute_p_values
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT

MIN_SHARING_ROWS = 3
"""From this many rows, a step shows whether an excess is one row's or shared."""

_MIN_SPIKE_WINDOW = 15
_MAX_SPIKE_DEGREES = 10
_STEPS_PER_TAIL_STEP = 20
_MIN_TAIL_COUNT = 10
_MIN_AVERAGED_ROWS = 10
_MIN_SPIKE_Z = 2
_MIN_PEAK_SHARE = 0.6
_MIN_EVENT_COUNT = 3
_MAX_EVENT_P_VALUE = 0.05
_MAX_SPIKE_SHARE = 0.005


class Spike(NamedTuple):
    """The steps from `start` to before `stop`."""

    start: int
    stop: int
    p_value: float


def _compute_outlier_p_values(excesses: Array) -> Array:
    """Return the p-values of Fisher's test that one of exponential `excesses` is too large."""
    count = np.count_nonzero(excesses)
    p_values = count * (1 - excesses / excesses.sum()) ** max(count - 1, 0)
    return np.asarray(np.nan_to_num(p_values, nan=1.0))


def _compute_tail_p_values(scores: Array) -> Array:
    """Test `scores` against their own upper tail, so a long series with light tails gains power."""
    tail_count = max(len(scores) // _STEPS_PER_TAIL_STEP, _MIN_TAIL_COUNT)
    return _compute_outlier_p_values((scores - np.sort(scores)[-tail_count - 1]).clip(min=0))


def _estimate_scale(values: Array, residuals: Array, window: int, lag: int) -> Array:
    """Return the robust standard deviation of each of `residuals`, which is 0 for most ties."""
    magnitudes = np.abs(residuals)
    # Differences give a floor, since a short rolling median is close to its own value.
    changes: Array = np.abs(values[lag:] - values[:-lag])
    typical_change, typical_magnitude = float(np.median(changes)), float(np.median(magnitudes))
    floor = max(typical_change / 2**0.5, typical_magnitude)
    return MAD_TO_SIGMA * np.maximum(compute_rolling_median(magnitudes, window), floor)


def _compute_innovations(z: Array) -> Array:
    """Return the standardized part of `z` that its correlated neighbors do not predict."""
    clipped = np.pad(z.clip(-2, 2), 1)
    neighbors = clipped[:-2] + clipped[2:]
    slope = np.nan_to_num(neighbors @ clipped[1:-1] / (neighbors @ neighbors)).clip(0, 0.5)
    innovations = z - slope * neighbors
    return np.asarray(innovations / max(MAD_TO_SIGMA * np.median(np.abs(innovations)), 0.6))


@ignore_float_errors
def find_spikes(
    values: Array,
    row_counts: Array,
    *,
    is_logarithmic: bool,
    is_rate: bool,
    is_two_sided: bool,
    is_averaged: bool,
) -> list[Spike]:
    """Return the short runs of finite `values` far above their neighbors, with p-values below 1."""
    if (step_count := len(values)) <= MIN_UNIT_COUNT:
        return []
    window = 2 * (step_count // _MIN_SPIKE_WINDOW) + 1
    window = min(max(window, _MIN_SPIKE_WINDOW), 2 * ((step_count - 1) // 2) + 1)
    # A step with few rows is noisier than the others.
    precision = np.sqrt(np.minimum(row_counts / np.median(row_counts), 1))
    residuals = (values - compute_rolling_median(values, window)) * precision
    scale = _estimate_scale(values, residuals, window, window // 4 if is_averaged else 1)
    resolution = 1e-9 * np.abs(values).max()
    z = np.nan_to_num(residuals / np.maximum(scale, resolution))
    both = np.array([z, _compute_innovations(z)])
    scores = (np.abs(both) if is_two_sided else both).max(axis=0)
    # Few degrees of freedom allow for heavy tails, which the logarithm and averaging reduce.
    degrees = min(
        (_MAX_SPIKE_DEGREES if is_logarithmic or is_rate else 4) * (1 + is_averaged), step_count / 3
    )
    noise = SamplingDistribution(*np.array([[1.0], [degrees], [0.0], [step_count]]))
    p_values = step_count * compute_p_values(scores, noise, is_two_sided=is_two_sided)
    has_ties, typical_rows = np.median(scale) <= resolution, np.median(row_counts)
    if step_count >= 2 * _MIN_TAIL_COUNT and not has_ties:
        if is_logarithmic:
            p_values = np.minimum(p_values, _compute_tail_p_values(scores))
        elif typical_rows < _MIN_AVERAGED_ROWS:
            # The tail of single errors can be a power law, which is exponential in the logarithm.
            p_values = np.maximum(p_values, _compute_tail_p_values(np.log(scores.clip(min=0.1))))
    peaks = np.flatnonzero((p_values < 1) & (np.abs(z) >= _MIN_SPIKE_Z))
    spikes = _extend_peaks(residuals, peaks[np.argsort(-scores[peaks], kind="stable")], p_values)
    events = [spike for spike in spikes if spike.p_value < _MAX_EVENT_P_VALUE]
    if (
        typical_rows >= MIN_SHARING_ROWS
        or len(events) < _MIN_EVENT_COUNT + _MAX_SPIKE_SHARE * step_count
    ):
        return spikes
    # Frequent extremes of single rows, as in intermittent demand, are the series' ordinary tail.
    heights = np.array([np.abs(residuals[start:stop]).max() for start, stop, _ in events])
    pairs = zip(
        events,
        _compute_outlier_p_values(np.expm1(heights) if is_logarithmic else heights),
        strict=True,
    )
    return [event._replace(p_value=max(p, event.p_value)) for event, p in pairs if p < 1]


def _extend_peaks(residuals: Array, peaks: Array, p_values: Array) -> list[Spike]:
    """Return the run of similar `residuals` around each of `peaks` that is in no earlier run."""
    spikes: list[Spike] = []
    for peak in peaks:
        if not any(spike.start <= peak < spike.stop for spike in spikes):
            is_outside = residuals / residuals[peak] <= _MIN_PEAK_SHARE
            outside = np.r_[-1, np.flatnonzero(is_outside), len(residuals)]
            after = np.searchsorted(outside, peak, side="right")
            spikes.append(Spike(int(outside[after - 1]) + 1, int(outside[after]), p_values[peak]))
    return spikes
