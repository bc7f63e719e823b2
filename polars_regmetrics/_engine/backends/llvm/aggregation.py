"""Sums and maxima by group or by cube cell, for each thread and then merged."""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.backends.llvm import accumulation, scan
from polars_regmetrics._engine.backends.llvm.batches import Batches
from polars_regmetrics._engine.backends.llvm.group_table import GroupTable, to_physical
from polars_regmetrics._engine.backends.llvm.windows import Codes, Window, enclose_codes
from polars_regmetrics._engine.backends.query import Cube, ScanQuery, UnsupportedScanError
from polars_regmetrics._engine.state.merge import merge_aggregates

_MAX_CUBE_THREAD_COUNT = 8  # Each thread has its own copy of every cube.
_MAX_WINDOW_VALUES = 2**24
_MAX_CACHED_VALUES = 2**17  # So many accumulators stay in the processor's cache.
_MAX_CELLS_PER_ROW = 4

type _Part = tuple[Array, Array | None]
"""Aggregates with one column for each of the leading groups, or for each of some distinct ids."""


class _ThreadState:
    """One thread's accumulators for each id space: a window, a cube's index, or its `table`."""

    def __init__(self) -> None:
        self.table = GroupTable()
        self._ids = np.zeros(0, np.uint32)
        self._accumulators: dict[
            tuple[Hashable, accumulation.AccumulationKernel], accumulation.Accumulators
        ] = {}

    def get_ids(self, row_count: int) -> Array:
        """Return a reused buffer for `row_count` ids, which are 0 until written."""
        if len(self._ids) < row_count:
            self._ids = np.zeros(row_count, np.uint32)
        return self._ids[:row_count]

    @ignore_float_errors
    def add_rows(
        self,
        space: Hashable,
        group_count: int,
        batch: scan.Batch,
        start: int = 0,
        codes: Codes | None = None,
    ) -> int:
        """Add `batch` from `start`, by the ids in the buffer or by `codes` in the window `space`.

        Returns the first row outside the window. Batches with nulls have a kernel of their own.
        """
        terms, words = batch.terms, batch.words
        if codes is not None:
            assert isinstance(space, Window)
            words = [*space.words, *words, *codes.buffers.words]
        kernel = accumulation.build_kernel(
            terms.sums,
            terms.maxima,
            batch.layouts,
            len(terms.parameters),
            codes.layouts if codes else (),
        )
        if (space, kernel) not in self._accumulators:
            self._accumulators[space, kernel] = accumulation.Accumulators(kernel)
        return self._accumulators[space, kernel].add_rows(
            start, self.get_ids(batch.row_count), group_count, words
        )

    def iterate_results(self) -> Iterator[tuple[Hashable, Array]]:
        """Yield each id space with its aggregates."""
        while self._accumulators:
            (space, _), accumulators = self._accumulators.popitem()
            yield space, accumulators.finish_lanes()


class _GroupAggregator:
    """Integer keys index a window that all threads share, while it is small. Others are hashed."""

    def __init__(self, batches: Batches) -> None:
        self._query = batches.query
        self._max_cell_count = min(
            _MAX_WINDOW_VALUES // len(self._query.aggregate_names),
            _MAX_CELLS_PER_ROW * batches.buffer_rows(1),
        )
        self._window: Window | None = None
        self._is_dense, self._lock = True, threading.Lock()
        self._key_templates: list[pl.Series] = []
        """Keys without rows. They also keep the codes of a Categorical alive."""

    def _enlarge_window(
        self, window: Window | None, codes: Codes, keys: Sequence[pl.Series]
    ) -> None:
        with self._lock:
            if self._window is window:
                larger = enclose_codes(codes, window)
                self._is_dense = larger.cell_count <= self._max_cell_count
                if self._is_dense:
                    self._key_templates, self._window = [key.clear() for key in keys], larger

    def _add_dense_rows(self, state: _ThreadState, batch: scan.Batch) -> int:
        """Add the leading rows of `batch` that a window can hold, and return their number."""
        codes, row = Codes(list(map(to_physical, batch.keys))), 0
        while self._is_dense:
            if (window := self._window) is None:
                pass
            elif window.cell_count * len(self._query.aggregate_names) <= _MAX_CACHED_VALUES:
                row = state.add_rows(window, window.cell_count, batch, row, codes)
            elif window.assign_ids(codes, state.get_ids(batch.row_count)):
                # A separate pass for the ids lets the accumulators be prefetched.
                row = state.add_rows(window, window.cell_count, batch, row)
            if row == batch.row_count:
                break
            self._enlarge_window(window, codes, batch.keys)
        return row

    def add_batch(self, state: _ThreadState, batch: scan.Batch) -> None:
        if not batch.keys:
            state.add_rows(None, 1, batch)
            return
        has_codes = not any(key.has_nulls() or key.dtype == pl.String for key in batch.keys)
        if (start := self._add_dense_rows(state, batch) if has_codes else 0) < batch.row_count:
            state.table.assign_ids(batch.keys, state.get_ids(batch.row_count))
            state.add_rows(state.table, state.table.group_count, batch, start)

    def merge_states(self, states: Sequence[_ThreadState]) -> tuple[list[pl.Series], Array]:
        """Return the keys, and the aggregates with one column for each group."""
        results = [result for state in states for result in state.iterate_results()]
        if not self._query.keys:
            return [], _merge_parts(self._query, [(values, None) for _, values in results], 1)
        keyed = [
            (space.get_keys(), values) for space, values in results if isinstance(space, GroupTable)
        ]
        if (window := self._window) is not None and len(keyed) < len(results):
            parts = [
                (values, window.locate_cells(space))
                for space, values in results
                if isinstance(space, Window)
            ]
            total = _merge_parts(self._query, parts, window.cell_count)
            cells = np.flatnonzero(total[0])
            dense = window.decode_keys(cells, self._key_templates), total.take(cells, axis=1)
            if not keyed:
                return dense
            keyed.append(dense)
        table = next(space for space, _ in results if isinstance(space, GroupTable))
        own_keys, parts = table.get_keys(), []
        for keys, values in keyed:
            ids = None if keys is own_keys else np.empty(len(keys[0]), np.uint32)
            if ids is not None:
                table.assign_ids(keys, ids)
            parts.append((values, None if ids is None else ids[: values.shape[1]].astype(np.intp)))
        return table.get_keys(), _merge_parts(self._query, parts, table.group_count)


def _merge_parts(query: ScanQuery, parts: Sequence[_Part], group_count: int) -> Array:
    sum_count = 1 + len(query.sums)
    if parts[0][1] is None and parts[0][0].shape[1] == group_count:
        (total, _), *parts = parts
    else:
        total = np.zeros((len(query.aggregate_names), group_count))
        total[sum_count:] = -math.inf
    for aggregates, ids in parts:
        merge_aggregates(total, aggregates, sum_count, ids)
    return total


@ignore_float_errors
def aggregate_groups(batches: Batches) -> pl.DataFrame:
    """Return the keys and the aggregates of the query of `batches`, which must have a row."""
    query, aggregator = batches.query, _GroupAggregator(batches)
    keys, total = aggregator.merge_states(
        scan.fold_batches(batches, _ThreadState, aggregator.add_batch)
    )
    columns = [key.alias(name) for key, name in zip(keys, query.keys, strict=True)]
    return pl.DataFrame([*columns, *map(pl.Series, query.aggregate_names, total, strict=True)])


def _add_to_cubes(
    key_names: Sequence[str], cubes: Sequence[Cube], state: _ThreadState, batch: scan.Batch
) -> None:
    codes = dict(zip(key_names, batch.keys, strict=True))
    if not all(code.dtype.is_integer() for code in batch.keys):
        raise UnsupportedScanError
    for index, cube in enumerate(cubes):
        window = Window((0,) * len(cube), tuple(cube.values()))
        if not window.assign_ids(
            Codes([codes[name] for name in cube]), state.get_ids(batch.row_count)
        ):
            raise UnsupportedScanError
        state.add_rows(index, window.cell_count, batch)


@ignore_float_errors
def aggregate_cubes(batches: Batches, cubes: Sequence[Cube]) -> list[Array]:
    """Return, for each of `cubes`, one row for each aggregate and one column for each cell."""
    add_batch = partial(_add_to_cubes, list(batches.query.keys), cubes)
    totals: dict[Hashable, Array] = {}
    for state in scan.fold_batches(batches, _ThreadState, add_batch, _MAX_CUBE_THREAD_COUNT):
        for index, values in state.iterate_results():
            if totals.setdefault(index, values) is not values:
                merge_aggregates(totals[index], values, 1 + len(batches.query.sums))
    return [totals[index] for index in range(len(cubes))]
