"""The backend that compiles a scan into native loops with llvmlite, where that pays off."""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from importlib.util import find_spec

import polars as pl
lazy import llvmlite.binding

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.columns import Frame
from polars_regmetrics._engine.backends.llvm.batches import MIN_LARGE_ROW_COUNT, Batches
from polars_regmetrics._engine.backends.query import Cube, ScanQuery, UnsupportedScanError
lazy from polars_regmetrics._engine.backends.llvm import aggregation, scan, selection

NAME = "llvm"

# The cost model, in seconds on two cores.
_IMPORT_COST = 0.085
_COMPILE_COST = 0.02
_COMPILE_COST_PER_TERM = 0.0005
_SAVING_PER_PASS = 0.0006
_SAVING_PER_VALUE = 0.8e-9
_KEY_VALUE_COUNT = 4  # Hashing a key costs Polars as much as this many sums.
_MANY_GROUPS_FACTOR = 4  # Polars is this much slower once its hash table outgrows the cache.
_SELECTION_PASS_COUNT = 2  # A median costs Polars as much as this many scans.
_EXPECTED_REPEAT_COUNT = 10
"""The saving on the rows of a past scan counts this many times, since a repeat predicts more."""
_MAX_TRACKED_COUNT = 1024
_MAX_INPUT_COUNT = 200  # Compiling takes seconds for more columns, and grows faster than they do.

_savings = OrderedDict[Hashable, float]()
"""For each scan that Polars ran, the seconds that a kernel would have saved so far."""


@cache
def is_available() -> bool:
    """Return whether llvmlite and nanoarrow are installed."""
    return all(map(find_spec, ("llvmlite", "nanoarrow")))


def _is_worth_compiling(batches: Batches, pass_count: int) -> bool:
    """Return whether the kernels save more than they cost. If not, `batches` is fully buffered."""
    query = batches.query
    term_count, key = (
        len(query.aggregate_names),
        (batches.signature.key, min(len(query.keys), 3), min(pass_count, 3)),
    )
    cost = _COMPILE_COST + _COMPILE_COST_PER_TERM * term_count
    cost += _IMPORT_COST * ("llvmlite.binding" not in sys.modules)
    cost -= (past_saving := _savings.pop(key, 0.0)) + pass_count * _SAVING_PER_PASS
    row_saving = pass_count * _SAVING_PER_VALUE * (term_count + _KEY_VALUE_COUNT * bool(query.keys))
    min_row_count = cost / row_saving / _MANY_GROUPS_FACTOR
    if (
        cost > 0
        and batches.buffer_rows(min_row_count) >= min_row_count
        and batches.has_many_groups()
    ):
        row_saving *= _MANY_GROUPS_FACTOR
    row_count = batches.buffer_rows(cost / row_saving)
    is_worth = row_count * row_saving >= cost
    saving = pass_count * _SAVING_PER_PASS + _EXPECTED_REPEAT_COUNT * row_count * row_saving
    _savings[key] = float("inf") if is_worth else past_saving + saving
    if len(_savings) > _MAX_TRACKED_COUNT:
        _savings.popitem(last=False)
    return is_worth


@cache
def can_execute() -> bool:
    """Return whether this process may execute the memory that it allocates, as SELinux decides."""
    try:
        llvmlite.binding.check_jit_execution()
    except OSError:
        return False
    return True


@contextmanager
def _open_batches(
    query: ScanQuery, frame: Frame, pass_count: int, *, is_forced: bool
) -> Iterator[Batches]:
    if len(query.inputs) > _MAX_INPUT_COUNT:
        raise UnsupportedScanError
    with closing(Batches(query, frame)) as batches:
        if not batches.buffer_rows(1):
            raise UnsupportedScanError
        if not (is_forced or _is_worth_compiling(batches, pass_count)):
            raise UnsupportedScanError(batches.query, batches.concat_frames())
        if not can_execute():
            raise UnsupportedScanError
        yield batches


def run_scan(query: ScanQuery, frame: Frame, *, is_forced: bool) -> pl.DataFrame:
    """Return the result of `polars_engine.run_scan`, or raise UnsupportedScanError."""
    with _open_batches(query, frame, 1, is_forced=is_forced) as batches:
        return aggregation.aggregate_groups(batches)


def run_cubes(
    query: ScanQuery, frame: Frame, cubes: Sequence[Cube], *, is_forced: bool
) -> list[Array]:
    """Return the result of `polars_engine.run_cubes`, or raise UnsupportedScanError."""
    with _open_batches(query, frame, len(cubes), is_forced=is_forced) as batches:
        return aggregation.aggregate_cubes(batches, cubes)


def open_selector(
    query: ScanQuery, frame: pl.DataFrame, group_keys: Sequence[pl.Series], *, is_forced: bool
) -> selection.RankSelector:
    """Return the selector for the one sum of `query`, or raise UnsupportedScanError."""
    if not (query.keeps_all_rows and query.is_row_separable(frame)):
        raise UnsupportedScanError
    with _open_batches(query, frame, _SELECTION_PASS_COUNT, is_forced=is_forced) as batches:
        return selection.RankSelector(batches, group_keys)


def compute_column(expr: pl.Expr, frame: pl.DataFrame) -> pl.Series | None:
    """Return the integer `expr` on a large `frame`, or None where Polars should compute it."""
    is_compiled = frame.height >= MIN_LARGE_ROW_COUNT and can_execute()
    return scan.compute_column(expr, frame) if is_compiled else None
