"""The sums of every candidate segment by slot."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
lazy from scipy import sparse

from polars_regmetrics._analysis.base.estimation.autocorrelation import SLOT
from polars_regmetrics._analysis.segments.grid import Grid, Windows, list_initial_ranges
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.planning.grouping import CELL
from polars_regmetrics._inference.formula import Sums

_MAX_CHUNK_VALUES = 2**17  # So many slots of candidates stay in the processor's cache.


@dataclass(frozen=True, eq=False)
class Candidates:
    """The `windows` of one grid that have enough rows, and the `cells` that they are made of."""

    windows: Windows
    row_counts: Array
    cells: Array
    """The sorted indices in the grid."""
    incidence: sparse.csr_array | None
    """Which of `cells` each candidate has, or None if each is one cell."""

    @classmethod
    def from_counts(cls, grid: Grid, cells: Array, counts: Array, min_rows: float) -> Candidates:
        """Return the candidates with `min_rows` rows and others beside them, by occupied cell."""
        ranges = [list_initial_ranges(binning, len(grid.columns)) for binning in grid.binnings]
        codes = np.unravel_index(cells, [len(binning.bins) for binning in grid.binnings])
        # Each cell is expanded to the ranges that contain it, one column after the other.
        owners, indices = np.arange(len(cells)), np.zeros(len(cells), np.int64)
        for bounds, code, binning in zip(ranges, codes, grid.binnings, strict=True):
            widths = bounds[:, 1] - bounds[:, 0] + 1
            bins = np.arange(widths.sum()) + (bounds[:, 0] - widths.cumsum() + widths).repeat(
                widths
            )
            shape = (len(binning.bins), len(bounds))
            contains = sparse.csr_array(
                (np.ones(len(bins)), (bins, np.arange(len(bounds)).repeat(widths))), shape
            )
            rows, chosen = contains[code[owners]].nonzero()
            owners, indices = owners[rows], indices[rows] * len(bounds) + chosen
        distinct, indices = np.unique(indices, return_inverse=True)
        totals = np.bincount(indices, counts[owners])
        is_eligible = (totals >= min_rows) & (totals <= counts.sum() - min_rows)
        owners, indices = (
            owners[is_eligible[indices]],
            (is_eligible.cumsum() - 1)[indices[is_eligible[indices]]],
        )
        used, owners = np.unique(owners, return_inverse=True)
        is_identity = np.array_equal(owners, indices) and len(used) == len(owners)
        shape = (int(is_eligible.sum()), len(used))
        incidence = (
            None
            if is_identity
            else sparse.csr_array((np.ones(len(owners)), (indices, owners)), shape)
        )
        return cls(
            Windows(grid, ranges, distinct[is_eligible]),
            totals[is_eligible],
            cells[used],
            incidence,
        )

    def describe_candidate(self, index: int) -> tuple[str, str, list[str]]:
        """Return the label, the SQL and the columns of the candidate at `index`."""
        binnings = self.windows.grid.binnings
        bounds = zip(binnings, self.windows.get_bounds(index), strict=True)
        labels, conditions = zip(*(b.describe_range(*each) for b, each in bounds), strict=True)
        return " & ".join(labels), " AND ".join(conditions), [binning.name for binning in binnings]

    def build_condition(self, index: int) -> pl.Expr:
        """Return whether a row is in the candidate at `index`."""
        bounds = zip(self.windows.grid.binnings, self.windows.get_bounds(index), strict=True)
        return pl.all_horizontal(
            b.code.is_between(int(low), int(high)) for b, (low, high) in bounds
        )


class SlotCells:
    """The sums in `keys` of the cells of `candidates`, by cell and slot. Rows can be taken out."""

    def __init__(
        self, candidates: Sequence[Candidates], keys: Sequence[str], slot_count: int
    ) -> None:
        self._candidates, self._slot_count = candidates, slot_count
        self._cells = np.concatenate(
            [[], *(c.cells + c.windows.grid.offset for c in candidates)]
        ).astype(np.int64)
        self._offsets = np.cumsum([0, *(len(each.cells) for each in candidates)])
        self._sums = {key: np.zeros((len(self._cells), slot_count)) for key in keys}

    def add_rows(self, table: pl.DataFrame, operation: np.ufunc = np.add) -> None:
        """Add the sums of `table`, which is by cell and slot, or apply another `operation`."""
        if not len(self._cells):
            return
        slots = table[SLOT].to_numpy()
        # A cell's slots are mostly adjacent, so each run is looked up once.
        runs = table[CELL].rle().struct.unnest()
        cells = runs["value"].to_numpy()
        indices = np.searchsorted(self._cells, cells).clip(max=len(self._cells) - 1)
        indices = np.where(self._cells[indices] == cells, indices, -1).repeat(
            runs["len"].to_numpy()
        )
        is_kept = (indices >= 0) & (slots < self._slot_count)
        rows = slice(None) if is_kept.all() else is_kept
        positions = (indices * self._slot_count + slots)[rows]
        for key, sums in self._sums.items():
            operation.at(sums.ravel(), positions, table[key].to_numpy()[rows])

    def sum_candidates(self, grid_index: int, indices: Array | slice) -> Sums:
        """Return the sums by slot and candidate, for those of one grid at `indices`."""
        incidence, cells = (
            self._candidates[grid_index].incidence,
            slice(*self._offsets[grid_index : grid_index + 2]),
        )
        if incidence is None:
            return {key: sums[cells][indices].T for key, sums in self._sums.items()}
        selected = incidence[indices]
        return {key: (selected @ sums[cells]).T for key, sums in self._sums.items()}

    def list_chunks(self) -> list[tuple[int, int, int]]:
        """Return each grid's index with ranges of its candidates, which are searched in turn."""
        step = max(_MAX_CHUNK_VALUES // self._slot_count, 1)
        return [
            (grid_index, start, min(start + step, len(candidates.row_counts)))
            for grid_index, candidates in enumerate(self._candidates)
            for start in range(0, len(candidates.row_counts), step)
        ]
