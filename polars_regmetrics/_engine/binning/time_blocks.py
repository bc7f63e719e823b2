"""Contiguous blocks of time steps with equally many rows."""

import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.binning.time_profile import TimeProfile

MAX_BLOCK_COUNT = 10
"""More blocks give false findings where adjacent periods are correlated; fewer lose true ones."""

_MIN_BLOCK_COUNT = 4
_MIN_STEPS_PER_BLOCK = 3
_WEEK_LENGTH = 7


def split_balanced(row_counts: Array, block_count: int, min_length: int = 1) -> Array:
    """Return the first index of each block, with about equal rows and `min_length` elements.

    >>> split_balanced(np.array([1, 1, 1, 1, 4, 4]), 3).tolist()
    [0, 4, 5]
    """
    indices, rows_before = np.arange(block_count), np.cumsum(row_counts) - row_counts
    starts = np.searchsorted(rows_before * block_count, indices * row_counts.sum())
    slack = np.maximum.accumulate(starts - indices * min_length)
    return np.asarray(
        slack.clip(max=len(row_counts) - block_count * min_length) + indices * min_length
    )


def choose_blocks(profile: TimeProfile, subdivision_count: int = 1) -> Array:
    """Return the first step of each block, each optionally cut into `subdivision_count` parts."""
    days = profile.day_starts
    if not len(days):
        return days
    block_count = min(MAX_BLOCK_COUNT, max(len(days) // _MIN_STEPS_PER_BLOCK, _MIN_BLOCK_COUNT))
    block_count = min(block_count * subdivision_count, len(days))
    # Without a minimum length, a burst of rows would be cut into blocks that share their shocks.
    min_length = max(min(_WEEK_LENGTH // subdivision_count, len(days) // block_count), 1)
    row_counts = np.add.reduceat(profile.row_counts, days)
    return np.asarray(days[split_balanced(row_counts, block_count, min_length)])
