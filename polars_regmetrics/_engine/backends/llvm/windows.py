"""Dense group ids: the position of a row's integer keys in a box of their possible values."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.backends.llvm import jit


def emit_cell(
    builder: jit.LoopBuilder,
    layouts: Sequence[jit.ColumnLayout],
    first_argument: int,
    first_column: int,
) -> str:
    """Return the current row's cell, or leave the loop if the row is outside the window."""
    emit, cell = builder.emit_value, "0"
    for axis, layout in enumerate(layouts):
        origin, size = (builder.load_argument(first_argument + 2 * axis + i, "i64") for i in (0, 1))
        value, _ = builder.load_row(first_column + axis, layout)
        code = builder.widen_integer(
            value, layout.element_type, is_signed=layout.dtype.is_signed_integer()
        )
        offset = emit(f"sub i64 {code}, {origin}")
        builder.require_condition(emit(f"icmp ult i64 {offset}, {size}"), "%exit")
        cell = emit(f"add i64 {emit(f'mul i64 {cell}, {size}')}, {offset}")
    return cell


@lru_cache(maxsize=256)
def _build_kernel(layouts: tuple[jit.ColumnLayout, ...]) -> jit.Kernel:
    """Compile the kernel whose arguments are the ids and `Window.words`."""
    builder = jit.LoopBuilder(1 + 2 * len(layouts))
    builder.store_id(0, emit_cell(builder, layouts, 1, 0))
    return jit.compile_kernel(builder.build_module())


class Codes:
    """Integer or Boolean key `columns` without nulls, as the arguments of a kernel."""

    def __init__(self, columns: Sequence[pl.Series]) -> None:
        self.columns = columns
        self.layouts = tuple(jit.ColumnLayout(column.dtype, False) for column in columns)
        self.buffers = jit.ColumnBuffers(columns, self.layouts, len(columns[0]))


def _get_codes(key: pl.Series) -> Array:
    return (key.cast(pl.UInt8) if key.dtype == pl.Boolean else key).to_numpy()


class Window(NamedTuple):
    """For each key, the lowest physical value and the number of values from there."""

    origins: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def cell_count(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def words(self) -> list[int]:
        """Each key's origin and size, as arguments of `emit_cell`."""
        return [x % 2**64 for pair in zip(self.origins, self.shape, strict=True) for x in pair]

    def assign_ids(self, codes: Codes, ids: Array) -> bool:
        """Write each row's cell into `ids`, and return whether all `codes` are inside."""
        assert self.cell_count < 2**32
        assert len(ids) == len(codes.columns[0])
        arguments = np.array([jit.get_address(ids), *self.words, *codes.buffers.words], np.uint64)
        return _build_kernel(codes.layouts).run_rows(0, len(ids), arguments) == len(ids)

    def locate_cells(self, inner: Window) -> Array | None:
        """Return the ids of all cells of `inner`, which lies in this window, or None if equal."""
        if inner == self:
            return None
        axes = zip(inner.origins, self.origins, inner.shape, strict=True)
        ranges = (np.arange(size) + (first - origin) for first, origin, size in axes)
        return np.asarray(np.ravel_multi_index(np.ix_(*ranges), self.shape)).ravel()

    def decode_keys(self, cells: Array, templates: Sequence[pl.Series]) -> list[pl.Series]:
        """Return the keys of `cells`, with the dtypes of `templates`."""
        keys = []
        axes = zip(np.unravel_index(cells, self.shape), self.origins, templates, strict=True)
        for offsets, origin, template in axes:
            key = pl.Series(offsets.astype(np.uint64 if origin > 0 else np.int64) + origin)
            if template.dtype.base_type() in (pl.Categorical, pl.Enum):
                key = key.cast(template.to_physical().dtype).cat.to(template.dtype)
            keys.append(key if key.dtype == template.dtype else key.cast(template.dtype))
        return keys


def enclose_codes(codes: Codes, earlier: Window | None) -> Window:
    """Return a window around `codes` and `earlier`, with room for similar codes."""
    origins, shape = [], []
    for axis, values in enumerate(map(_get_codes, codes.columns)):
        low, high = int(values.min()), int(values.max())
        margin = (high - low) // 64
        if earlier is not None:
            first, size = earlier.origins[axis], earlier.shape[axis]
            # Doubling keeps the number of windows small where the keys are sorted.
            low = first if low >= first else min(low, first - size)
            high = first + size - 1 if high < first + size else max(high, first + 2 * size)
            margin = 0
        limits = np.iinfo(values.dtype)
        origins.append(max(low - margin, limits.min))
        shape.append(min(high + margin, limits.max) - origins[-1] + 1)
    return Window(tuple(origins), tuple(shape))
