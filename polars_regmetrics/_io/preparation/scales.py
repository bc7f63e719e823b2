"""The error of the seasonal naive forecast on each series' history, up to each cutoff."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._io.preparation.history import MAX_MATRIX_CELLS, NULL_ACTUAL, HistoryBlock

_CHUNK_CELL_COUNT = 2**17


def _lag_values(values: Array, indices: Array, lag: int) -> Array:
    """Return `values` as they were `lag` earlier, given each column's index in the calendar."""
    distinct, starts = np.unique(indices, return_index=True)
    sources = distinct.searchsorted(indices - lag)
    has_source = distinct[sources] == indices - lag
    if len(distinct) < len(indices):
        # Monthly series can be dated on different days of the month.
        values = np.fmax.reduceat(values, starts, axis=1)
    lagged = values.take(sources, axis=1)
    lagged[:, ~has_source] = np.nan
    return np.asarray(lagged)


def _lag_positions(values: Array, is_present: Array, lag: int) -> Array:
    """Return `values` as they were `lag` present cells earlier in their row."""
    rows, columns = np.nonzero(is_present)
    lagged, is_paired = np.full(values.shape, np.nan), rows[lag:] == rows[:-lag]
    sources = values[rows[:-lag], columns[:-lag]]
    lagged[rows[lag:][is_paired], columns[lag:][is_paired]] = sources[is_paired]
    return lagged


def compute_scales(
    blocks: Iterable[HistoryBlock], indices: Array | None, lag: int, series: Array, stops: Array
) -> Array:
    """Return the naive MAE and MSE, as two rows, of each of `series` on the times before `stops`.

    `indices` place the times in the calendar. Without them, the `lag` counts each series' rows.
    The scales are NaN without any pair of actuals that are `lag` apart.
    """
    scales = np.full((2, len(series)), np.nan)
    for block in blocks:
        rows = np.full(max(series.max(initial=0), block.series_indices.max()) + 1, -1)
        rows[block.series_indices] = np.arange(len(block.series_indices))
        windows = np.flatnonzero(rows[series] >= 0)
        windows = windows[rows[series[windows]].argsort()]
        columns = (stops[windows] - block.start).clip(0, width := block.values.shape[1])
        own_indices = None if indices is None else indices[block.start : block.start + width]
        scales[:, windows] = _average_differences(
            block.values, own_indices, lag, rows[series[windows]], columns
        )
    return scales


def _average_differences(
    values: Array, indices: Array | None, lag: int, rows: Array, stops: Array
) -> Array:
    """Return the mean absolute and squared difference of the sorted `rows`, before `stops`."""
    starts = np.unique(np.r_[0, stops[stops < values.shape[1]]])
    chunk_length = max(_CHUNK_CELL_COUNT // values.shape[1], 1)

    @ignore_float_errors
    def average_chunk(first: int) -> Array:
        chunk, windows = (
            values[first : first + chunk_length],
            slice(*rows.searchsorted([first, first + chunk_length])),
        )
        if (is_null := chunk == NULL_ACTUAL).any():
            chunk = np.where(is_null, np.nan, chunk)
        if indices is None:
            differences = _lag_positions(chunk, is_null | (chunk == chunk), lag)
        else:
            differences = _lag_values(chunk, indices, lag)
        differences -= chunk
        is_pair = differences == differences
        np.fmax(np.abs(differences, out=differences), 0, out=differences)
        totals = np.zeros((3, len(chunk), len(starts) + 1))
        for total, terms in zip(totals, (is_pair, differences, differences**2), strict=True):
            np.add.reduceat(terms, starts, axis=1, dtype=float).cumsum(axis=1, out=total[:, 1:])
        found = totals[:, rows[windows] - first, starts.searchsorted(stops[windows])]
        return np.asarray(found[1:] / found[0])

    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        return np.hstack(list(executor.map(average_chunk, range(0, len(values), chunk_length))))


@ignore_float_errors
def sum_blocks(
    blocks: Iterable[HistoryBlock], parents: Array, time_count: int
) -> Iterable[HistoryBlock]:
    """Return the history of each parent, given each series' parent. An absent row adds 0."""
    if (parent_count := int(parents.max(initial=0)) + 1) == len(parents):
        return (block._replace(series_indices=parents[block.series_indices]) for block in blocks)
    if parent_count * time_count > 4 * MAX_MATRIX_CELLS:
        raise InputError(
            f"A level has {parent_count:,} series on {time_count:,} times of history. The "
            f"limit is {4 * MAX_MATRIX_CELLS:,} cells. Shorten the history, or audit it in parts."
        )
    totals = np.zeros((parent_count, time_count))
    is_present = np.zeros(totals.shape, bool)
    for indices, start, values in blocks:
        order, columns = parents[indices].argsort(), slice(start, start + values.shape[1])
        for rows in np.array_split(order, min(1 + values.size // _CHUNK_CELL_COUNT, len(order))):
            targets, starts = np.unique(parents[indices[rows]], return_index=True)
            chunk = values[rows]
            is_absent = np.isnan(chunk)
            chunk[is_absent] = 0
            totals[targets, columns] += np.add.reduceat(chunk, starts)
            is_present[targets, columns] |= ~np.logical_and.reduceat(is_absent, starts)
    totals[~is_present] = np.nan
    return [HistoryBlock(np.arange(parent_count), 0, totals)] if time_count else []
