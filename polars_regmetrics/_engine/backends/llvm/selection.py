"""Exact unweighted order statistics of rows in memory, in two passes.

The first counts each group's values by bucket. The second copies only the buckets that hold a
requested rank, in which quickselect then finds it. With many groups, each has one bucket.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.backends.llvm import jit, scan
from polars_regmetrics._engine.backends.llvm.batches import Batches
from polars_regmetrics._engine.backends.llvm.group_table import GroupTable
from polars_regmetrics._engine.backends.llvm.lowering import Node
from polars_regmetrics._engine.backends.llvm.terms import INFINITY, TermEmitter
from polars_regmetrics._engine.backends.query import UnsupportedScanError

_MAX_CELL_COUNT = 2**16
_MAX_BUCKET_COUNT = 2**12
_SAMPLE_ROW_COUNT = 1000
_MAGNITUDE_BITS = 2**63 - 1
# The own arguments of both passes. `_TABLE` has each cell's count, and later its next position.
_CELLS, _TABLE, _OUTPUT, _LOW, _SHIFT, _BUCKET_COUNT, _NULL_CELL, _PARAMETERS = range(8)

# Partitions [low, high) without branches until `position` is in place. A pivot that is the minimum
# makes no progress, so the next round moves its duplicates too.
_QUICKSELECT = """
define internal void @quickselect(ptr %values, i64 %first, i64 %end, i64 %position) {
entry:
br label %round
round:
%low = phi i64 [%first, %entry], [%next_low, %narrow]
%high = phi i64 [%end, %entry], [%next_high, %narrow]
%is_inclusive = phi i1 [false, %entry], [%is_minimum, %narrow]
%previous = phi i64 [0, %entry], [%limit, %narrow]
%size = sub i64 %high, %low
%is_open = icmp sgt i64 %size, 1
br i1 %is_open, label %choose, label %exit
choose:
%seed = add i64 %high, %size
%hash = mul i64 %seed, 2685821657736338717
%fraction = lshr i64 %hash, 33
%scaled = mul i64 %fraction, %size
%distance = lshr i64 %scaled, 31
%pivot_index = add i64 %low, %distance
%pivot_address = getelementptr i64, ptr %values, i64 %pivot_index
%drawn = load i64, ptr %pivot_address
%above_previous = add i64 %previous, 1
%limit = select i1 %is_inclusive, i64 %above_previous, i64 %drawn
br label %partition
partition:
%index = phi i64 [%low, %choose], [%next_index, %partition]
%split = phi i64 [%low, %choose], [%next_split, %partition]
%address = getelementptr i64, ptr %values, i64 %index
%split_address = getelementptr i64, ptr %values, i64 %split
%value = load i64, ptr %address
%displaced = load i64, ptr %split_address
store i64 %displaced, ptr %address
store i64 %value, ptr %split_address
%is_below = icmp slt i64 %value, %limit
%step = zext i1 %is_below to i64
%next_split = add i64 %split, %step
%next_index = add i64 %index, 1
%has_next = icmp slt i64 %next_index, %high
br i1 %has_next, label %partition, label %decide
decide:
%is_left = icmp slt i64 %position, %next_split
%is_found = and i1 %is_left, %is_inclusive
br i1 %is_found, label %exit, label %narrow
narrow:
%is_minimum = icmp eq i64 %next_split, %low
%next_low = select i1 %is_left, i64 %low, i64 %next_split
%next_high = select i1 %is_left, i64 %next_split, i64 %high
br label %round
exit:
ret void
}"""


def _flip_negatives(bits: Array) -> Array:
    """Map a float's bits to an integer that sorts as the float does. It is its own inverse."""
    return np.asarray(bits ^ ((bits >> 63) & _MAGNITUDE_BITS))


def _emit_sort_key(
    builder: jit.LoopBuilder, value: Node, layouts: Sequence[jit.ColumnLayout]
) -> tuple[str, str]:
    """Return `_flip_negatives` of the row's `value`, with NaN as infinity, and its validity."""
    emit = builder.emit_value
    data, is_valid = TermEmitter(builder, layouts, _PARAMETERS).emit_float(value)
    is_nan = emit(f"fcmp uno double {data}, 0.0")
    number = emit(f"select i1 {is_nan}, double {INFINITY}, double {data}")
    bits = emit(f"bitcast double {number} to i64")
    return emit(f"xor i64 {bits}, {emit(f'lshr i64 {emit(f"ashr i64 {bits}, 63")}, 1')}"), is_valid


@lru_cache(maxsize=256)
def _build_count_kernel(
    value: Node, layouts: tuple[jit.ColumnLayout, ...], parameter_count: int
) -> jit.Kernel:
    """Compile the pass that replaces each row's group id by its cell, and counts the cells."""
    builder = jit.LoopBuilder(_PARAMETERS + parameter_count)
    emit, load = builder.emit_value, builder.load_argument
    key, is_valid = _emit_sort_key(builder, value, layouts)
    low, bucket_count = load(_LOW, "i64"), load(_BUCKET_COUNT, "i64")
    key = emit(f"call i64 @llvm.smax.i64(i64 {key}, i64 {low})")
    bucket = emit(f"lshr i64 {emit(f'sub i64 {key}, {low}')}, {load(_SHIFT, 'i64')}")
    bucket = emit(
        f"call i64 @llvm.umin.i64(i64 {bucket}, i64 {emit(f'sub i64 {bucket_count}, 1')})"
    )
    group = builder.load_id(_CELLS)
    cell = emit(f"add i64 {emit(f'mul i64 {group}, {bucket_count}')}, {bucket}")
    cell = emit(f"select i1 {is_valid}, i64 {cell}, i64 {load(_NULL_CELL, 'i64')}")
    builder.store_id(_CELLS, cell)
    counter = emit(f"getelementptr i64, ptr {load(_TABLE, 'ptr')}, i64 {cell}")
    count = emit(f"load i64, ptr {counter}")
    builder.emit_lines(f"store i64 {emit(f'add i64 {count}, 1')}, ptr {counter}")
    return jit.compile_kernel(builder.build_module())


@lru_cache(maxsize=256)
def _build_copy_kernel(
    value: Node, layouts: tuple[jit.ColumnLayout, ...], parameter_count: int
) -> jit.Kernel:
    """Compile the pass that copies each row's sort key, unless its cell's position is negative."""
    builder = jit.LoopBuilder(_PARAMETERS + parameter_count)
    emit, load = builder.emit_value, builder.load_argument
    cell = builder.load_id(_CELLS)
    cursor = emit(f"getelementptr i64, ptr {load(_TABLE, 'ptr')}, i64 {cell}")
    position = emit(f"load i64, ptr {cursor}")
    is_selected = emit(f"icmp sge i64 {position}, 0")
    builder.require_condition(is_selected, "%latch")
    address = emit(f"getelementptr i64, ptr {load(_OUTPUT, 'ptr')}, i64 {position}")
    builder.emit_lines(f"store i64 {_emit_sort_key(builder, value, layouts)[0]}, ptr {address}")
    builder.emit_lines(f"store i64 {emit(f'add i64 {position}, 1')}, ptr {cursor}")
    return jit.compile_kernel(builder.build_module())


@lru_cache(maxsize=1)
def _build_select_kernel() -> jit.Kernel:
    """Compile the loop whose arguments are the values, and each task's start, end and position."""
    builder = jit.LoopBuilder(4)
    values, *tasks = (builder.load_argument(index, "ptr") for index in range(4))
    bounds = ", ".join(f"i64 {builder.load_element(array, '%row', 'i64')}" for array in tasks)
    builder.emit_lines(f"call void @quickselect(ptr {values}, {bounds})")
    return jit.compile_kernel(builder.build_module([_QUICKSELECT]))


def _choose_buckets(batches: Batches, bucket_count: int) -> tuple[int, int]:
    """Return the lowest sort key and the shift. A poor choice only costs time."""
    query, frame = batches.query, batches.concat_frames()
    ends = pl.concat([frame.head(_SAMPLE_ROW_COUNT), frame.tail(_SAMPLE_ROW_COUNT)])
    sample = query.select_rows(ends).select(**query.sums).collect(engine="in-memory").to_series()
    keys = np.sort(_flip_negatives(np.r_[sample.drop_nulls().to_numpy()].view(np.int64)))
    if not len(keys):
        return 0, 0
    low, high = keys[[len(keys) // 100, -1 - len(keys) // 100]].tolist()
    return low % 2**64, min(((high - low) // bucket_count).bit_length(), 63)


class _PassState(NamedTuple):
    """One thread's count of each cell, and its batches with the cell of each row."""

    counts: Array
    batches: list[tuple[scan.Batch, Array]]


class RankSelector:
    """Finds values by rank in the one sum of the query of `batches`, which must be in memory.

    `group_keys` lists every group. `row_counts` has the number of non-null values of each.
    """

    def __init__(self, batches: Batches, group_keys: Sequence[pl.Series]) -> None:
        group_count = len(group_keys[0]) if group_keys else 1
        self._bucket_count = min(max(_MAX_CELL_COUNT // group_count, 1), _MAX_BUCKET_COUNT)
        self._cell_count = group_count * self._bucket_count
        if batches.buffer_rows(1) >= 2**31:
            raise UnsupportedScanError
        buckets = _choose_buckets(batches, self._bucket_count) if self._bucket_count > 1 else (0, 0)
        self._words = [*buckets, self._bucket_count, self._cell_count]
        self._table = GroupTable()
        if group_keys:
            self._table.assign_ids(group_keys, np.empty(group_count, np.uint32))
            assert self._table.group_count == group_count
        self._threads = scan.fold_batches(batches, self._create_state, self._count_batch)
        counts: list[Array] = [state.counts[:-1] for state in self._threads]
        self._counts: Array = np.sum(counts, axis=0)
        self.row_counts: Array = self._counts.reshape(group_count, -1).sum(axis=1)

    def _create_state(self) -> _PassState:
        return _PassState(np.zeros(self._cell_count + 1, np.int64), [])

    def _count_batch(self, state: _PassState, batch: scan.Batch) -> None:
        cells = np.zeros(batch.row_count, np.uint32)
        if batch.keys:
            self._table.look_up_ids(batch.keys, cells)
        self._run_pass(_build_count_kernel, batch, [cells, state.counts, cells])
        state.batches.append((batch, cells))

    def _run_pass(
        self, build_kernel: Callable[..., jit.Kernel], batch: scan.Batch, arrays: Sequence[Array]
    ) -> None:
        kernel = build_kernel(batch.terms.sums[0], batch.layouts, len(batch.terms.parameters))
        words = [*map(jit.get_address, arrays), *self._words, *batch.words]
        kernel.run_rows(0, batch.row_count, np.array(words, np.uint64))

    def find_values(self, groups: Array, ranks: Array) -> Array:
        """Return the value of each of `groups` at the rank in `ranks`, counting from 0."""
        counts, ends = self._counts, np.cumsum(self._counts)
        group_starts = np.cumsum(self.row_counts) - self.row_counts
        ranks = ranks.clip(0, self.row_counts[groups] - 1).astype(np.int64)
        positions, indices = np.unique(group_starts[groups] + ranks, return_inverse=True)
        cells = ends.searchsorted(positions, side="right")
        copied_counts = np.zeros_like(counts)
        copied_counts[cells] = counts[cells]
        copied_ends = np.cumsum(copied_counts)
        values = np.empty(copied_ends[-1], np.int64)
        # Each thread copies its own rows of a cell after those of the threads before it.
        starts, jobs = copied_ends - copied_counts, []
        for state in self._threads:
            cursors = np.r_[np.where(copied_counts > 0, starts, -1), -1]
            jobs.append(partial(self._copy_rows, state, cursors, values))
            starts = starts + state.counts[:-1]
        scan.run_jobs(jobs)
        positions += (copied_ends - ends)[cells]
        # A later rank of the same cell lies beyond the earlier one.
        firsts = np.maximum((copied_ends - counts)[cells], np.r_[0, positions[:-1] + 1])
        tasks = (values, firsts, copied_ends[cells], positions)
        arguments = np.array(list(map(jit.get_address, tasks)), np.uint64)
        splits = cells.searchsorted(cells[np.arange(len(jobs)) * len(cells) // len(jobs)]).tolist()
        run_tasks = _build_select_kernel().run_rows
        scan.run_jobs(
            [partial(run_tasks, *bounds, arguments) for bounds in pairwise([*splits, len(cells)])]
        )
        return np.asarray(_flip_negatives(values[positions]).view(float)[indices])

    def _copy_rows(self, state: _PassState, cursors: Array, values: Array) -> None:
        for batch, cells in state.batches:
            self._run_pass(_build_copy_kernel, batch, [cells, cursors, values])
