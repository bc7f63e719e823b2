"""The test for a step or a trend in one series of metric values."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from polars_regmetrics._core.arrays import Array

MAX_BLOCK_COUNT = 30
MIN_BLOCK_COUNT = 4
MIN_LEVEL_BLOCKS = 2

# With correlations near 1, the null model would absorb a strong trend or a staircase.
_CORRELATIONS = np.arange(8) / 10
_WINDOW_PENALTY = 4.0
_TREND_BONUS = 2.0
_KNOT_PENALTY = 2.0
_MIN_SLOPE_BLOCKS = 5
_MIN_RANGE_BLOCKS = 20
_MIN_LOG_RANGE = 1.1


class Shape(NamedTuple):
    """The blocks where a new level starts, or else the ranges of blocks that have a slope."""

    boundaries: tuple[int, ...] = ()
    slopes: tuple[tuple[int, int], ...] = ()


def _iterate_alternatives(block_count: int) -> Iterator[tuple[Shape, Array, float]]:
    """Yield each shape with its regressor and its penalty."""
    index = np.arange(block_count)
    starts = range(MIN_LEVEL_BLOCKS, block_count - MIN_LEVEL_BLOCKS + 1)
    yield Shape(slopes=((0, block_count),)), index, -_TREND_BONUS
    if block_count >= 2 * _MIN_SLOPE_BLOCKS:
        # The logarithm of a linear trend is curved.
        curve = np.log1p(3 * index / block_count)
        yield from ((Shape(slopes=((0, block_count),)), x, 0.0) for x in (curve, curve[::-1]))
    yield from ((Shape((start,)), index >= start, 0.0) for start in starts)
    for start, stop in combinations(starts, 2):
        if stop - start >= MIN_LEVEL_BLOCKS:
            yield Shape((start, stop)), (index >= start) & (index < stop), _WINDOW_PENALTY
    for knot in range(_MIN_SLOPE_BLOCKS, block_count - _MIN_SLOPE_BLOCKS + 1):
        before, after = (0, knot), (knot, block_count)
        yield Shape(slopes=(before,)), np.minimum(index, knot), _KNOT_PENALTY
        yield Shape(slopes=(after,)), np.maximum(index, knot), _KNOT_PENALTY
        yield Shape(slopes=(before, after)), np.abs(index - knot), _KNOT_PENALTY


@cache
def _build_alternatives(block_count: int) -> tuple[tuple[Shape, ...], Array, Array, Array]:
    """Return the shape and the penalty of each alternative, and the whitened designs."""
    shapes, regressors, penalties = zip(*_iterate_alternatives(block_count), strict=True)
    # The Prais-Winsten transform for each correlation, followed by the removal of the intercept.
    whiteners = np.eye(block_count) - _CORRELATIONS[:, None, None] * np.eye(block_count, k=-1)
    whiteners[:, 0, 0] = np.sqrt(1 - _CORRELATIONS**2)
    intercepts = whiteners.sum(axis=2, keepdims=True)
    intercepts /= np.linalg.norm(intercepts, axis=1, keepdims=True)
    whiteners = whiteners - intercepts @ (intercepts.mT @ whiteners)
    designs = whiteners @ np.array(regressors, float).T
    return (
        shapes,
        np.array(penalties),
        whiteners,
        designs / np.linalg.norm(designs, axis=1, keepdims=True),
    )


def compute_likelihood_ratios(values: Array) -> Array:
    """Return each alternative's penalized Gaussian AR(1) profile likelihood ratio statistic."""
    block_count = len(values)
    _, penalties, whiteners, designs = _build_alternatives(block_count)
    residuals = np.einsum("rij,j->ri", whiteners, values - values.mean())
    null_squares = (residuals**2).sum(axis=1, keepdims=True)
    squares = null_squares - np.einsum("ri,rik->rk", residuals, designs) ** 2
    jacobians = np.log(1 - _CORRELATIONS**2)[:, None]
    null, alternative = (
        (block_count * np.log(x) - jacobians).min(axis=0)
        for x in (null_squares, np.maximum(squares, 1e-12 * null_squares))
    )
    return np.asarray(null - alternative - penalties)


def to_p_value(statistic: float, block_count: int) -> float:
    """Return the tail probability of the largest statistic, as simulated under AR(1) 0.6 noise."""
    five_percent_point = 12.6 + 0.07 * block_count + 40 / block_count**2
    decay_rate = min(0.42, 0.5 - 1 / block_count)
    return min(1.0, 0.05 * float(np.exp(-decay_rate * (statistic - five_percent_point))))


def _compute_range_p_value(values: Array) -> float:
    """Return the p-value of the range of `values`, relative to the usual difference of neighbors.

    It finds a large change of any shape. The tail is fitted to simulations under AR(1) 0.6 noise.
    """
    low, high = np.sort(values)[[1, -2]]
    if len(values) < _MIN_RANGE_BLOCKS or high - low < _MIN_LOG_RANGE:
        return 1.0
    return float((np.median(np.abs(np.diff(values))) / (high - low) * 5.5) ** 7.5)


def find_level_change(values: Array, *, is_logarithmic: bool) -> tuple[Shape, float]:
    """Return the most likely shape of the block `values`, and the p-value of any change."""
    if not np.isfinite(values).all():
        return Shape(), np.nan
    if np.ptp(values) <= 1e-9 * np.abs(values).max():
        return Shape(), 1.0
    statistics = compute_likelihood_ratios(values)
    best = int(statistics.argmax())
    p_value = to_p_value(statistics[best], len(values))
    if is_logarithmic:
        p_value = min(p_value, _compute_range_p_value(values))
    return _build_alternatives(len(values))[0][best], p_value


def find_step_index(values: Array, weights: Array, before: float, after: float) -> int:
    """Return the index at which `values` most likely move from the level `before` to `after`."""
    # Clipping keeps an outlier from pulling the boundary.
    scaled = np.nan_to_num((values - before) / (after - before), nan=0.5).clip(-0.5, 1.5)
    return int(np.cumsum(np.r_[0, weights * (scaled - 0.5)]).argmin())
