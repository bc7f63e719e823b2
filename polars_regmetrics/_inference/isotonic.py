"""Isotonic regression on rows that are sorted by their prediction."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.optimize import isotonic_regression

from polars_regmetrics._core.arrays import Array


def sort_columns(values: Array, *others: Array) -> list[Array]:
    """Return the finite `values` and the `others`, in the order of `values`.

    NumPy sorts integers several times faster than it finds an order, so each value's leading bits
    are sorted with its index in place of the others. A merge sort then has little left to move.
    """
    index_bits = max(len(values) - 1, 1).bit_length()
    bits = values.view(np.int64)
    keys = (bits >> 63) & np.iinfo(np.int64).max
    keys ^= bits
    keys &= -1 << index_bits
    keys |= np.arange(len(values))
    keys.sort()
    keys &= (1 << index_bits) - 1
    with ThreadPoolExecutor() as pool:
        columns = list(pool.map(lambda column: column.take(keys), (values, *others)))
    ordered = columns[0]
    if (ordered[1:] < ordered[:-1]).any():
        # Only values that share their leading bits can be out of order.
        prefixes = ordered.view(np.int64) >> index_bits
        is_shared = prefixes[1:] == prefixes[:-1]
        indices = np.flatnonzero(np.r_[is_shared, False] | np.r_[False, is_shared])
        order = indices[ordered[indices].argsort(kind="stable")]
        for column in columns:
            column[indices] = column[order]
    return columns


def fit_means(actuals: Array, weights: Array | None, is_first: Array) -> tuple[Array, Array]:
    """Return the mean and the weight of each block. `is_first` marks the start of each tie."""
    if not is_first.all():
        starts = np.flatnonzero(is_first)
        sums = np.add.reduceat(actuals if weights is None else weights * actuals, starts)
        weights = (
            np.diff(starts, append=len(actuals)).astype(float)
            if weights is None
            else np.add.reduceat(weights, starts)
        )
        actuals = sums / weights
    fit = isotonic_regression(actuals, weights=weights)
    return fit.x[fit.blocks[:-1]], fit.weights


def fit_quantiles(
    actuals: Array, weights: Array | None, is_first: Array, starts: Array, level: float
) -> Array:
    """Return the isotonic fit of each row that minimises the pinball loss at `level`.

    Each of `starts` begins a separate fit. This pools adjacent violators for all thresholds by
    bisection: the rows whose fit exceeds a threshold are the suffix with the most weight above it.

    >>> is_first, starts = np.ones(5, bool), np.array([0])
    >>> fit_quantiles(np.array([1.0, 9, 2, 3, 7]), None, is_first, starts, 0.5).tolist()
    [1.0, 2.0, 2.0, 3.0, 7.0]
    """
    values, row_count = np.sort(actuals), len(actuals)
    lows, highs = np.zeros(len(starts), int), np.full(len(starts), row_count - 1)
    penalties = None if is_first.all() else np.where(np.r_[is_first[1:], True], 0, -np.inf)
    while (values[lows] < values[highs]).any():
        middles, sizes = (lows + highs) // 2, np.diff(starts, append=row_count)
        gains = (actuals <= values[middles].repeat(sizes)) - level
        gains = np.cumsum(gains if weights is None else gains * weights, out=gains)
        initial = np.r_[0, gains[starts[1:] - 1]]
        if penalties is not None:
            gains += penalties  # A block cannot end inside a tie.
        best = np.maximum.reduceat(gains, starts)
        ends = np.flatnonzero(gains == best.repeat(sizes))
        splits = np.where(best >= initial, ends[ends.searchsorted(starts + sizes) - 1] + 1, starts)
        splits = np.where(lows < highs, splits, starts + sizes)
        is_used = np.column_stack([splits > starts, splits < starts + sizes])
        starts, lows, highs = (
            np.column_stack(pair)[is_used]
            for pair in ((starts, splits), (lows, middles + 1), (middles, highs))
        )
    return values[lows].repeat(np.diff(starts, append=row_count))
