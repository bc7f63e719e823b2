"""The test for a step or a trend in one series of metric values.

Each shape is fitted by generalized least squares under the model in `time_noise`. The chance that
any shape fits noise as well as the best one is bounded by Hotelling's (1939) tube formula.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl
lazy from scipy.special import stdtr

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._inference import time_noise

MIN_LEVEL_BLOCKS = 2
"""One outlying block is a spike, not a level."""
HEAVY_TAIL_DEGREES = 10
"""A t distribution with these has about the kurtosis of real daily log losses."""
MAD_TO_SIGMA = 1.4826
MAD_EFFICIENCY = 0.37
"""That of the median absolute deviation on normal values (Rousseeuw and Croux, 1993)."""

# A slope, or a level that returns, spans at least this share. A shorter one is a step or a spike.
_MIN_SPAN_SHARE = 1 / 8


class Shape(NamedTuple):
    """The blocks where a new level starts, or else the ranges of blocks that have a slope."""

    boundaries: tuple[int, ...] = ()
    slopes: tuple[tuple[int, int], ...] = ()


type _Path = list[tuple[Shape, Array]]
"""Shapes with their regressors, each similar to the one before."""


def _iterate_paths(block_count: int) -> Iterator[_Path]:
    index, span = (
        np.arange(block_count),
        max(round(_MIN_SPAN_SHARE * block_count), MIN_LEVEL_BLOCKS),
    )
    starts = range(MIN_LEVEL_BLOCKS, block_count - MIN_LEVEL_BLOCKS + 1)
    yield [(Shape((start,)), index >= start) for start in starts]
    # The logarithm of a linear trend is curved. This one is of a line that quadruples.
    curve, line = np.log1p(3 * index / block_count), Shape(slopes=((0, block_count),))
    yield [(line, x) for x in (curve, index, -curve[::-1])]
    knots = range(2 * span, block_count - 2 * span + 1)
    yield [
        *((Shape(slopes=((0, knot),)), np.minimum(index, knot)) for knot in knots),
        *((Shape(slopes=((knot, block_count),)), np.maximum(index, knot)) for knot in knots),
        *((Shape(slopes=((0, k), (k, block_count))), abs(index - k)) for k in knots[::-1]),
    ]
    windows = ((a, b) for a, b in combinations(starts, 2) if b - a >= span)
    yield [(Shape((a, b)), (index >= a) & (index < b)) for a, b in windows]


class _Family(NamedTuple):
    """The transformed `regressors` of some `shapes`. The other arrays are by correlation."""

    shapes: tuple[Shape, ...]
    regressors: Array
    norms: Array
    path_lengths: Array
    """The sum of the angles between consecutive whitened regressors."""


@lru_cache(maxsize=16)
def _build_families(block_count: int) -> list[_Family]:
    precisions, families = 1 / time_noise.get_correlation_grid(block_count).spectra[:, 1:], []
    for path in filter(None, _iterate_paths(block_count)):
        shapes, regressors = zip(*path, strict=True)
        x = time_noise.transform_series(np.array(regressors, float))[:, 1:].T
        norms = precisions @ x**2
        cosines = precisions @ (x[:, 1:] * x[:, :-1]) / np.sqrt(norms[:, 1:] * norms[:, :-1])
        families.append(_Family(shapes, x, norms, np.arccos(abs(cosines).clip(max=1)).sum(axis=1)))
    return families


def _test_family(family: _Family, values: Array, max_degrees: float) -> tuple[Shape, float]:
    """Return the most likely shape of `family`, and the p-value that noise fits one as well."""
    (spectra, log_priors), degrees = time_noise.get_correlation_grid(len(values)), len(values) - 2
    y = time_noise.transform_series(values)[1:]
    whitened = y / spectra[:, 1:]
    totals = (whitened @ y)[:, None]
    remaining = (1 - (whitened @ family.regressors) ** 2 / family.norms / totals).clip(min=1e-12)
    log_priors = log_priors[:, None] - np.log(family.norms) / 2
    # Each shape's own length would otherwise decide between shapes.
    log_priors = log_priors + np.log(family.norms[0]) / 2
    weights = time_noise.weigh_correlations(
        log_priors.ravel(), (totals * remaining).ravel(), degrees
    )
    weights = weights.reshape(remaining.shape)
    squares, tail_degrees = degrees * (1 / remaining.min(axis=1) - 1), min(degrees, max_degrees)
    crossings = (
        family.path_lengths / np.pi * (1 + squares / tail_degrees) ** ((1 - tail_degrees) / 2)
    )
    p_values = (2 * stdtr(tail_degrees, -np.sqrt(squares)) + crossings).clip(max=1)
    return family.shapes[weights.sum(axis=0).argmax()], float(weights.sum(axis=1) @ p_values)


def _compute_range_p_value(values: Array, row_error: float) -> float:
    """Return the p-value of the range of `values`, which finds a large change of any shape.

    The noise is read from the median difference of neighbors, under the largest correlation. Rare
    events leave that near 0, so it is at least `row_error`, a block's error as independent rows.
    """
    count, ordered = len(values), np.sort(values)
    extent = ordered[-MIN_LEVEL_BLOCKS] - ordered[MIN_LEVEL_BLOCKS - 1]
    step_deviation = np.fmax(MAD_TO_SIGMA * np.median(np.abs(np.diff(values))), 2**0.5 * row_error)
    statistic = extent * np.sqrt(1 - time_noise.MAX_CORRELATION) / step_deviation
    tail = stdtr(MAD_EFFICIENCY * (count - 1), -statistic)
    return float(count * (count - 1) * tail) if step_deviation else 1.0


def _test_shapes(values: Array, max_degrees: float) -> list[tuple[Shape, float]]:
    """Return the best shape of each family with its p-value, the smallest p-value first."""
    steps, *others = (_test_family(f, values, max_degrees) for f in _build_families(len(values)))
    # The other shapes overlap so much that they share one test's error rate.
    tests = [steps, *((shape, p_value * len(others)) for shape, p_value in others)]
    return sorted(tests, key=lambda test: test[1])


@ignore_float_errors
def list_best_shapes(values: Array) -> list[Shape]:
    """Return the most likely shape of each kind for the block `values`, the most likely first."""
    return [shape for shape, _ in _test_shapes(values, np.inf)]


@ignore_float_errors
def find_level_change(values: Array, row_error: float, alpha: float) -> tuple[Array, float]:
    """Return the block `values` on the scale that shows a change best, and its p-value.

    Real errors have heavy tails, so a moderate change is tested on ranks. Those saturate in a short
    or a large change, so the values are tested too, with few degrees of freedom.
    """
    ranks = pl.Series(values).rank().to_numpy()
    by_rank = _test_shapes(ranks, np.inf)[0][1]
    by_value = min(
        _test_shapes(values, HEAVY_TAIL_DEGREES)[0][1], _compute_range_p_value(values, row_error)
    )
    scale = ranks if by_value > max(by_rank, alpha**2) else values
    return scale, min(2 * min(by_rank, by_value), 1.0)


def find_step_index(values: Array, weights: Array, before: float, after: float) -> int:
    """Return the index at which `values` most likely move from the level `before` to `after`."""
    # Clipping keeps an outlier from pulling the boundary.
    scaled = np.nan_to_num((values - before) / (after - before), nan=0.5).clip(-0.5, 1.5)
    return int(np.cumsum(np.r_[0, weights * (scaled - 0.5)]).argmin())
