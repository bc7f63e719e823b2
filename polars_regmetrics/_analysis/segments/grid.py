"""A set of columns as an array of cells, and candidate segments as windows on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.binning.bins import Binning
from polars_regmetrics._engine.planning.grouping import CELL, SamplingUnitKey

_MAX_EXHAUSTIVE_BINS = 6


def _list_unordered_bins(binning: Binning) -> tuple[int, ...]:
    indices = range(binning.ordered_count, len(binning.bins))
    return tuple(index for index in indices if binning.bins[index].where)


def list_all_ranges(binning: Binning) -> Array:
    """Return every range of ordered bins, and each other bin alone, as rows of (low, high)."""
    return list_initial_ranges(binning, 1)


def list_initial_ranges(binning: Binning, depth: int) -> Array:
    """Return the ranges to test in a set of `depth` columns. The best one is refined later."""
    return _list_ranges(binning.ordered_count, _list_unordered_bins(binning), depth)


@lru_cache(maxsize=256)
def _list_ranges(count: int, unordered: tuple[int, ...], depth: int) -> Array:
    """Return the ranges of `count` ordered bins and of the `unordered` ones."""
    ranges = np.hstack([np.triu_indices(count), [unordered, unordered]]).T.astype(np.intp)
    if depth == 1:
        return ranges
    low, high = ranges.T
    width, is_unordered = high - low + 1, low >= count
    # Widths double, and windows of one width overlap by half, so one covers most of any range.
    is_dyadic = (width & (width - 1) == 0) & (width >= 4 ** (depth - 2))
    is_aligned = (low % np.maximum(width // 2, 2) == 0) | (width == 1) | (high == count - 1)
    is_tested = is_unordered | (count <= _MAX_EXHAUSTIVE_BINS) | (is_dyadic & is_aligned)
    return np.asarray(ranges[is_tested & ((width < count) | is_unordered | (count == 1))])


@dataclass(frozen=True, eq=False)
class Grid:
    """The cells of one set of `columns`, which are numbered from `offset`."""

    columns: tuple[int, ...]
    binnings: Sequence[Binning]
    offset: int

    @property
    def column_names(self) -> set[str]:
        """The names of the columns."""
        return {binning.name for binning in self.binnings}

    def to_dense_array(
        self, table: pl.DataFrame, names: Sequence[str], unit_key: SamplingUnitKey | None = None
    ) -> Array:
        """Return this grid's rows of `table`, sorted by cell, with axes bins, unit and `names`."""
        shape = [len(binning.bins) for binning in self.binnings]
        cell_count = math.prod(shape)
        cells = table[CELL].to_numpy()
        rows = slice(*cells.searchsorted([self.offset, self.offset + cell_count]))
        unit_shape = [] if unit_key is None else [unit_key.size or 1]
        units = [] if unit_key is None else [table[unit_key.name].to_numpy()[rows]]
        indices: tuple[Array, ...] = (cells[rows] - self.offset, *units)
        dense = np.zeros((cell_count, *unit_shape, len(names)))
        for column, name in enumerate(names):
            dense[..., column][indices] = table[name].to_numpy()[rows]
        return dense.reshape(*shape, *dense.shape[1:])


@dataclass(frozen=True, eq=False)
class Windows:
    """Candidate segments: each combination of one range per column, or only those at `indices`."""

    grid: Grid
    ranges: Sequence[Array]
    indices: Array | None = None

    @property
    def depth(self) -> int:
        """The number of columns."""
        return len(self.ranges)

    def sum_cells(self, cells: Array) -> Array:
        """Return each candidate's total of an array from `Grid.to_dense_array`."""
        totals = cells
        for bin_count, ranges in zip(cells.shape, self.ranges, strict=False):
            # Each step replaces the first axis by a last one, so it is one product of matrices.
            (low, high), totals = ranges.T, totals.reshape(bin_count, -1).T
            if (low == high).all():
                totals = totals.take(low, axis=1)
            else:
                # With differences of cumulative sums, a huge cell would cost the others digits.
                bins = np.arange(bin_count)[:, None]
                totals = totals @ ((low <= bins) & (bins <= high)).astype(float)
        totals = totals.reshape(*cells.shape[self.depth :], math.prod(map(len, self.ranges)))
        totals = totals if self.indices is None else totals.take(self.indices, axis=-1)
        return totals.transpose(-1, *range(totals.ndim - 1))

    def select_candidates(self, indices: Array) -> Windows:
        """Return the candidates at `indices`."""
        return Windows(
            self.grid, self.ranges, indices if self.indices is None else self.indices[indices]
        )

    def get_bounds(self, index: int) -> list[Array]:
        """Return the (low, high) in each column of the candidate at `index`."""
        flat_index = index if self.indices is None else self.indices[index]
        indices = np.unravel_index(flat_index, [len(ranges) for ranges in self.ranges])
        return [ranges[i] for ranges, i in zip(self.ranges, indices, strict=True)]
