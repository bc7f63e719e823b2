"""A hash table that numbers the distinct values of some key columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.backends.llvm import hash_kernels, jit
from polars_regmetrics._engine.backends.query import UnsupportedScanError

_MIN_CAPACITY = 512
_MAX_CACHED_CAPACITY = 2048  # The slots of so many groups stay in the processor's cache.
_MAX_CAPACITY = 2**30
_MIN_ARENA_SIZE = 4096


def to_physical(key: pl.Series) -> pl.Series:
    """Return `key` as integers, Booleans or strings."""
    return key if key.dtype == pl.String or key.dtype.is_integer() else key.to_physical()


def _compact_key(key: pl.Series) -> pl.Series:
    """Return `key` without its references to a whole batch's string buffers."""
    return key + "" if key.dtype == pl.String else key


class _KeyColumns(NamedTuple):
    row_count: int
    layouts: tuple[jit.ColumnLayout, ...]
    buffers: jit.ColumnBuffers


def _read_keys(keys: Sequence[pl.Series]) -> _KeyColumns:
    physical = list(map(to_physical, keys))
    layouts = [jit.ColumnLayout(key.dtype, key.has_nulls()) for key in physical]
    buffers = jit.ColumnBuffers(physical, layouts, len(keys[0]))
    pairs = zip(layouts, buffers.has_text_buffers, strict=True)
    refined = tuple(layout._replace(is_inline=not has_text) for layout, has_text in pairs)
    return _KeyColumns(len(keys[0]), refined, buffers)


class GroupTable:
    """The ids count from 0, in order of appearance."""

    def __init__(self) -> None:
        self.group_count = 0
        self._key_parts: list[list[pl.Series]] = []
        self._slots = self._first_rows = np.zeros(0, np.int64)
        self._arena, self._arena_used = np.zeros(0, np.uint8), 0

    def get_keys(self) -> list[pl.Series]:
        """Return each key column, with one row for each id."""
        if len(self._key_parts) > 1:
            columns = zip(*self._key_parts, strict=True)
            self._key_parts = [[pl.concat(parts, rechunk=True) for parts in columns]]
        return self._key_parts[0]

    def assign_ids(self, keys: Sequence[pl.Series], ids: Array) -> None:
        """Write the id of each row of `keys` into `ids`, and add the new groups."""
        columns, row = _read_keys(keys), 0
        while True:
            if self._slots.size:
                old_count, row = self.group_count, self._run_kernels(columns, row, ids)
                if len(rows := self._first_rows[old_count : self.group_count].astype(np.uint32)):
                    self._key_parts.append([_compact_key(key[rows]) for key in keys])
                if row == len(ids):
                    return
            self._grow_storage(hash_kernels.compute_slot_width(columns.layouts))

    def look_up_ids(self, keys: Sequence[pl.Series], ids: Array) -> None:
        """Write the ids of `keys` into `ids`. It adds no group, so threads may share the table."""
        if self._run_kernels(_read_keys(keys), 0, ids, can_add=False) < len(ids):
            raise UnsupportedScanError

    def _run_kernels(
        self, columns: _KeyColumns, start: int, ids: Array, *, can_add: bool = True
    ) -> int:
        assert len(ids) == columns.row_count
        words = list(map(jit.get_address, (ids, self._slots, self._first_rows, self._arena)))
        words.insert(hash_kernels.MASK, len(self._slots) - 1)
        words += (len(self._first_rows) * can_add, len(self._arena))
        words += (self.group_count, self._arena_used)
        arguments = np.array([*words, *columns.buffers.words], np.uint64)
        is_large = len(self._first_rows) > _MAX_CACHED_CAPACITY
        for kernel in hash_kernels.build_kernels(columns.layouts, is_large=is_large):
            row = kernel.run_rows(start, len(ids), arguments)
        self.group_count, self._arena_used = arguments[
            [hash_kernels.COUNT, hash_kernels.ARENA_USED]
        ].tolist()
        return row

    def _grow_storage(self, slot_width: int) -> None:
        """Enlarge whichever was full: the arena, or the table, which is then filled again."""
        if self.group_count < len(self._first_rows):
            extension = np.empty(3 * len(self._arena) + _MIN_ARENA_SIZE, np.uint8)
            self._arena = np.r_[self._arena, extension]
            return
        if (capacity := max(4 * self.group_count, _MIN_CAPACITY)) > _MAX_CAPACITY:
            raise UnsupportedScanError
        # A small table is sparser, since each collision costs a mispredicted branch.
        slot_count = max(2 * capacity, min(16 * capacity, 2**16))
        self._slots = jit.allocate_zeros(slot_count, slot_width, np.int64)
        self._first_rows = np.empty(capacity, np.int64)
        if old_count := self.group_count:
            self.group_count, self._arena_used, ids = 0, 0, np.empty(old_count, np.uint32)
            self._run_kernels(_read_keys(self.get_keys()), 0, ids)
            assert self.group_count == old_count
