"""The kernel that computes each row's terms and adds them to the accumulators of its group."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.backends.llvm import jit
from polars_regmetrics._engine.backends.llvm.lowering import Node
from polars_regmetrics._engine.backends.llvm.terms import (
    NEGATIVE_INFINITY,
    ONE,
    ZERO,
    TermEmitter,
)
from polars_regmetrics._engine.backends.llvm.windows import emit_cell
from polars_regmetrics._engine.state.merge import merge_aggregates

_VECTOR_WIDTH = 4
_LANES_PER_CACHE_LINE = 8
_MAX_BUFFERED_VALUES = 2**14
_MAX_COPIED_VALUES = 2**10
_COPY_COUNT = 4


class AccumulationKernel(NamedTuple):
    """A `kernel` and its accumulators. Equal terms share one of the `lanes` of a group."""

    kernel: jit.Kernel
    lanes: tuple[int, ...]
    """The lane of the row count, of each sum and of each maximum."""
    sum_width: int
    width: int


@lru_cache(maxsize=256)
def build_kernel(
    sums: tuple[Node, ...],
    maxima: tuple[Node, ...],
    layouts: tuple[jit.ColumnLayout, ...],
    parameter_count: int,
    key_layouts: tuple[jit.ColumnLayout, ...],
) -> AccumulationKernel:
    """Compile the kernel. With `key_layouts`, it finds each row's cell instead of reading its id.

    Its arguments are the ids, the accumulators, the distance between their copies, any window and
    the parameters.
    """
    first_parameter = 3 + 2 * len(key_layouts)
    builder = jit.LoopBuilder(first_parameter + parameter_count)
    group = emit_cell(builder, key_layouts, 3, len(layouts)) if key_layouts else builder.load_id(0)
    emitter, emit = TermEmitter(builder, layouts, first_parameter), builder.emit_value
    addends = [ONE, *(emitter.emit_term(node, ZERO) for node in sums)]
    candidates = [emitter.emit_term(node, NEGATIVE_INFINITY) for node in maxima]
    sum_lanes, max_lanes = list(dict.fromkeys(addends)), list(dict.fromkeys(candidates))
    lane_count = len(sum_lanes) + len(max_lanes)
    # A group's accumulators are adjacent, and never straddle more cache lines than they must.
    width = 1 << (lane_count - 1).bit_length() if lane_count <= 8 else lane_count + -lane_count % 4
    group_address = f"getelementptr [{width} x double], ptr {builder.load_argument(1, 'ptr')}, i64"
    if not key_layouts:
        upcoming = emit(f"{group_address} {builder.load_id(0, jit.PREFETCH_DISTANCE)}")
        for lane in range(0, width, _LANES_PER_CACHE_LINE):
            builder.prefetch_address(emit(f"getelementptr double, ptr {upcoming}, i64 {lane}"))
    # Consecutive rows use different copies, or each row of a run would wait for the last one's sum.
    copy_index = emit(f"and i64 %row, {_COPY_COUNT - 1}")
    offset = emit(f"mul i64 {copy_index}, {builder.load_argument(2, 'i64')}")
    first = emit(f"{group_address} {emit(f'add i64 {group}, {offset}')}")
    # The power-of-two vectors of a chunk: three lanes become two and one.
    chunks = [
        part
        for chunk in batched(sum_lanes, _VECTOR_WIDTH, strict=False)
        for part in batched(chunk, 2 if len(chunk) == 3 else len(chunk), strict=False)
    ]
    for chunk in chunks:
        vector_type, vector = f"<{len(chunk)} x double>", "zeroinitializer"
        for index, addend in enumerate(chunk):
            vector = emit(f"insertelement {vector_type} {vector}, double {addend}, i32 {index}")
        address = emit(f"getelementptr double, ptr {first}, i64 {sum_lanes.index(chunk[0])}")
        total = emit(
            f"fadd {vector_type} {emit(f'load {vector_type}, ptr {address}, align 8')}, {vector}"
        )
        builder.emit_lines(f"store {vector_type} {total}, ptr {address}, align 8")
    for lane, candidate in enumerate(max_lanes, start=len(sum_lanes)):
        address = emit(f"getelementptr double, ptr {first}, i64 {lane}")
        current = emit(f"load double, ptr {address}")
        # A NaN maximum stays, and a NaN candidate becomes the maximum.
        result = current
        for predicate in (f"ogt double {candidate}, {current}", f"uno double {candidate}, 0.0"):
            condition = emit(f"fcmp {predicate}")
            result = emit(f"select i1 {condition}, double {candidate}, double {result}")
        builder.emit_lines(f"store double {result}, ptr {address}")
    module = builder.build_module()
    lanes = (
        *map(sum_lanes.index, addends),
        *(len(sum_lanes) + max_lanes.index(x) for x in candidates),
    )
    return AccumulationKernel(jit.compile_kernel(module), lanes, len(sum_lanes), width)


class Accumulators:
    """The lanes of one `kernel` for each group, in one thread."""

    def __init__(self, kernel: AccumulationKernel) -> None:
        self._kernel, self._group_count = kernel, 0
        self._values = self._allocate_lanes(0)

    def _allocate_lanes(self, group_count: int) -> Array:
        values = jit.allocate_zeros(group_count, self._kernel.width)
        if max(self._kernel.lanes) >= self._kernel.sum_width:
            values[:, self._kernel.sum_width :] = -math.inf
        return values

    def add_rows(self, start: int, ids: Array, group_count: int, words: Sequence[int]) -> int:
        """Add the rows from `start` to their groups, which must be below `group_count`.

        `words` are the window and the later arguments. Returns the first row that was not added.
        """
        kernel, self._group_count = self._kernel, group_count
        if group_count > len(old := self._values):
            self._values = self._allocate_lanes(max(group_count, 2 * len(old)))
            self._values[: len(old)] = old
        # In few groups, adding each row to one huge total would accumulate rounding errors.
        is_buffered = group_count * kernel.width <= _MAX_BUFFERED_VALUES
        copy_count = _COPY_COUNT if group_count * kernel.width <= _MAX_COPIED_VALUES else 1
        target = self._allocate_lanes(copy_count * group_count) if is_buffered else self._values
        addresses = map(jit.get_address, (ids, target))
        arguments = np.array([*addresses, group_count * (copy_count > 1), *words], np.uint64)
        stop = kernel.kernel.run_rows(start, len(ids), arguments)
        if is_buffered:
            for copy in target.reshape(copy_count, group_count, kernel.width):
                merge_aggregates(self._values.T, copy.T, kernel.sum_width)
        return stop

    def finish_lanes(self) -> Array:
        """Return one row for each of `AccumulationKernel.lanes`, and a column for each group."""
        return np.asarray(self._values[: self._group_count].T[list(self._kernel.lanes)])
