"""Contiguous blocks of time steps with equally many rows."""

import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.binning.time_profile import TimeProfile

MAX_BLOCK_COUNT = 60
"""Enough to estimate the correlation of adjacent blocks. More would cost memory for each group."""


def split_balanced(row_counts: Array, block_count: int) -> Array:
    """Return the first index of each block, with about equal rows and at least one element.

    >>> split_balanced(np.array([1, 1, 1, 1, 4, 4]), 3).tolist()
    [0, 4, 5]
    """
    indices, rows_before = np.arange(block_count), np.cumsum(row_counts) - row_counts
    starts = np.searchsorted(rows_before * block_count, indices * row_counts.sum())
    slack = np.maximum.accumulate(starts - indices)
    return np.asarray(slack.clip(max=len(row_counts) - block_count) + indices)


def choose_blocks(profile: TimeProfile, max_count: int = MAX_BLOCK_COUNT) -> Array:
    """Return the first step of each block. A block holds whole days."""
    if len(days := profile.day_starts) <= max_count:
        return days
    return np.asarray(days[split_balanced(np.add.reduceat(profile.row_counts, days), max_count)])
