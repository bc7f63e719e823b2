"""The sums of candidate segments' cells by cluster and by time block, a few grids at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.dependence import DependenceModel
from polars_regmetrics._analysis.segments.grid import Grid
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.planning.grouping import (
    CELL,
    GroupingSets,
    SamplingUnitKey,
    group_by_keys,
)
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import Sum
from polars_regmetrics._engine.state.aggregate_state import AggregateState

_MAX_FOLD_COUNT = 40
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MAX_LOADED_CELLS = 2**21


def _assign_folds(context: AnalysisContext, clusters: SamplingUnitKey) -> SamplingUnitKey:
    """Return at most `_MAX_FOLD_COUNT` units of whole clusters, as independent as those are."""
    if clusters.size is not None:
        return clusters
    request = AggregateRequest(grouping=group_by_keys(key=clusters.expr))
    values = context.get_aggregates(request).table["key"]
    folds = np.arange(len(values))
    if len(values) > _MAX_FOLD_COUNT:
        # Fibonacci hashing of the sorted rank is balanced, and the same in every Polars version.
        folds = (folds * _GOLDEN_RATIO % 1 * _MAX_FOLD_COUNT).astype(int)
    codes = clusters.expr.replace_strict(values, pl.Series(folds, dtype=pl.Int32), default=0)
    return replace(clusters, expr=codes, size=max(min(len(values), _MAX_FOLD_COUNT), 1))


def fold_clusters(context: AnalysisContext, dependence: DependenceModel) -> DependenceModel:
    """Return `dependence` with each kind of cluster in folds, as `UnitSums` needs it."""
    folds = context.map_tasks(partial(_assign_folds, context), dependence.clusters)
    return replace(dependence, clusters=tuple(folds))


class UnitSums:
    """Computes `sums` by unit for the grids of `grouping`, with the shifts of `state`.

    All grids together could take far more memory than the rows, so only the latest are kept.
    """

    def __init__(
        self,
        context: AnalysisContext,
        dependence: DependenceModel,
        grouping: GroupingSets,
        sums: Sequence[Sum],
        state: AggregateState,
    ) -> None:
        self.dependence = dependence
        self._provider, self._grouping, self._sums = context.provider, grouping, tuple(sums)
        self._shifts = state.shifts
        self._tables: dict[str, tuple[pl.DataFrame, dict[Grid, int]]] = {}

    def iterate_loaded(self, grids: Sequence[Grid]) -> Iterator[Grid]:
        """Yield `grids`, each while its sums are in memory. One scan serves many."""
        keys = self.dependence.unit_keys
        unit_count = sum(key.size or 1 for key in keys)
        sizes = [self._grouping.count_cells(grid.columns) * unit_count for grid in grids]
        chunk_indices = np.cumsum(sizes) // _MAX_LOADED_CELLS
        for chunk_index in np.unique(chunk_indices):
            chunk = list(compress(grids, chunk_indices == chunk_index))
            self._provider.scheduler.map_tasks(partial(self._load_grids, chunk), keys)
            yield from chunk

    def _load_grids(self, grids: Sequence[Grid], key: SamplingUnitKey) -> None:
        grouping = replace(self._grouping, sets=[grid.columns for grid in grids])
        request = AggregateRequest(self._sums, grouping, (key,), needs_shared_shifts=True)
        base = AggregateState((CELL,), pl.DataFrame(), shifts=self._shifts)
        table = self._provider.get_aggregates(request, base).unit_table
        assert table is not None
        table = table[[CELL, key.name, *(spec.key for spec in self._sums)]]
        table = table if table[CELL].is_sorted() else table.sort(CELL)
        self._tables[key.name] = table.rechunk(), dict(zip(grids, grouping.offsets, strict=False))

    def get_cells(self, grid: Grid, key: SamplingUnitKey, names: Sequence[str]) -> Array:
        """Return the sums in `names` of `grid`, with the axes bins, unit and `names`."""
        if key.name not in self._tables or grid not in self._tables[key.name][1]:
            self._load_grids([grid], key)
        table, offsets = self._tables[key.name]
        return replace(grid, offset=offsets[grid]).to_dense_array(table, names, key)
