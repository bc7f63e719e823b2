"""Round numbers for bin edges and bin widths."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from polars_regmetrics._core.arrays import Array

DEFAULT_BIN_COUNT = 10

_TAIL_LEVELS = (1e-3, 1e-2)
_FINE_TAIL_LEVELS = (1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 2.5e-2)
_MIN_TAIL_ROWS = 10
_MIN_POINT_MASS = 0.1


def round_up_width(width: float, mantissas: Sequence[float] = (1, 2, 5)) -> float:
    """Return the smallest of `mantissas` times a power of ten that is at least `width`.

    >>> round_up_width(130), round_up_width(0.22, [1, 2, 2.5, 5])
    (200.0, 0.25)
    """
    scale = 10.0 ** math.floor(math.log10(width))
    return next(scale * m for m in (*mantissas, 10, 20) if scale * m >= width)


def find_roundest_number(low: float, high: float, target: float) -> float:
    """Return the number in (`low`, `high`] with the fewest digits, and then nearest to `target`.

    >>> find_roundest_number(287, 341, 330), find_roundest_number(0.118, 0.131, 0.123)
    (300.0, 0.12)
    """
    if low < 0 <= high:
        return 0.0
    max_exponent = math.ceil(math.log10(max(abs(low), abs(high))))
    for exponent in range(max_exponent, max(max_exponent - 16, -300), -1):
        for mantissa in (5, 1):
            step = mantissa * 10.0**exponent
            nearest = round(target / step)
            for multiple in sorted(
                range(nearest - 1, nearest + 2), key=lambda n: abs(n * step - target)
            ):
                if low < (number := float(f"{multiple * mantissa}e{exponent}")) <= high:
                    return number
    return high


def choose_edges(
    values: Array, row_counts: Array, bin_count: int = DEFAULT_BIN_COUNT
) -> list[float]:
    """Return round edges near the quantiles of the sorted, distinct, finite `values`."""
    total = row_counts.sum()
    share_through = np.cumsum(row_counts) / total
    share_before = share_through - row_counts / total
    tail_levels = _TAIL_LEVELS if bin_count <= DEFAULT_BIN_COUNT else _FINE_TAIL_LEVELS
    tails = [level for level in tail_levels if _MIN_TAIL_ROWS / total <= level < 1 / bin_count]
    levels = [*tails, *(np.arange(1, bin_count) / bin_count), *(1 - level for level in tails)]
    starts = set(np.searchsorted(share_through, levels, side="right").tolist())
    # A value that many rows share, such as 0, gets its own bin.
    point_masses = set(np.flatnonzero(row_counts >= _MIN_POINT_MASS * total).tolist())
    starts |= point_masses | {index + 1 for index in point_masses}
    boundaries = [0, *sorted(starts - {0, len(values)}), len(values) - 1]
    edges = []
    for (previous, start), (_, following) in pairwise(pairwise(boundaries)):
        # An edge may move by a third of the rows of its smaller neighbor, to reach a round number.
        share = share_before[start]
        tolerance = min(share - share_before[previous], share_through[following] - share) / 3
        lowest = max(int(np.searchsorted(share_before, share - tolerance)), 1)
        highest = max(
            int(np.searchsorted(share_before, share + tolerance, side="right")) - 1, start
        )
        low, high = float(values[min(lowest, start) - 1]), float(values[highest])
        edges.append(find_roundest_number(low, high, float(values[start])) if low < high else high)
    return sorted(set(edges))
