"""Backends run one scan on one frame: compiled if that is possible and faster, else by Polars."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Frame
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._engine.backends import llvm, polars_engine
from polars_regmetrics._engine.backends.query import Cube, ScanQuery, UnsupportedScanError
lazy from polars_regmetrics._engine.backends.llvm.selection import RankSelector

_VARIABLE = "REGMETRICS_BACKEND"
_MIN_SMALL_PASS_COUNT = 16  # On a small frame, only so many cubes can repay even the cost estimate.

_logger = logging.getLogger("polars_regmetrics")


def _get_forced_name() -> str:
    name = os.environ.get(_VARIABLE, "")
    if name not in ("", llvm.NAME, polars_engine.NAME):
        raise InputError(
            f'{_VARIABLE} is "{name}", expected "llvm" or "polars". Correct or unset it.'
        )
    if name == llvm.NAME and not llvm.is_available():
        raise InputError(
            f'{_VARIABLE} is "llvm", which needs llvmlite and nanoarrow. Install them.'
        )
    return name


def may_compile(frame: Frame, pass_count: int = 1) -> bool:
    """Return whether to offer the compiled backend `pass_count` passes over `frame`."""
    if forced_name := _get_forced_name():
        return forced_name == llvm.NAME
    is_small = polars_engine.is_small_frame(frame) and pass_count < _MIN_SMALL_PASS_COUNT
    return not is_small and llvm.is_available()


def _run_on_backend[T](
    run_compiled: Callable[..., T],
    run_polars: Callable[[ScanQuery, Frame], T],
    query: ScanQuery,
    frame: Frame,
    pass_count: int = 1,
) -> T:
    if may_compile(frame, pass_count):
        try:
            result = run_compiled(query, frame, is_forced=bool(_get_forced_name()))
        except UnsupportedScanError as error:
            # The rows that were read to estimate the cost are not read again.
            query, frame = error.args or (query, frame)
        else:
            _logger.debug("Scan ran on the %s backend.", llvm.NAME)
            return result
    _logger.debug("Scan ran on the %s backend.", polars_engine.NAME)
    return run_polars(query, frame)


def run_scan(query: ScanQuery, frame: Frame) -> pl.DataFrame:
    """Return the keys and the aggregates of `query` on `frame`."""
    return _run_on_backend(llvm.run_scan, polars_engine.run_scan, query, frame)


def compute_columns(expressions: Mapping[str, pl.Expr], frame: pl.DataFrame) -> list[pl.Series]:
    """Return `expressions` on `frame`, in any order."""
    columns = {n: frame[x.meta.output_name()] for n, x in expressions.items() if x.meta.is_column()}
    if may_compile(frame):
        compiled = (
            (n, llvm.compute_column(x, frame)) for n, x in expressions.items() if n not in columns
        )
        columns |= {name: column for name, column in compiled if column is not None}
    if remaining := {name: x for name, x in expressions.items() if name not in columns}:
        # A slice of a column with many chunks is slow.
        columns |= frame.lazy().select(**remaining).collect().rechunk().to_dict()
    return [column.alias(name) for name, column in columns.items()]


def open_selector(
    query: ScanQuery, frame: pl.DataFrame, group_keys: Sequence[pl.Series]
) -> RankSelector | None:
    """Return the compiled selector of ranks in the one sum of `query`, if that is faster."""
    with suppress(UnsupportedScanError):
        return llvm.open_selector(query, frame, group_keys, is_forced=bool(_get_forced_name()))
    return None


@ignore_float_errors
def run_grouping_sets(
    cubes: Sequence[Cube], sets: Sequence[tuple[int, Sequence[str]]], query: ScanQuery, frame: Frame
) -> Array:
    """Return the aggregates of each of `sets`: a cube's index, and the keys to roll it up to.

    There is one row for each aggregate, and one column for each set's cells in row-major order.
    """
    runners = (partial(backend.run_cubes, cubes=cubes) for backend in (llvm, polars_engine))
    results: list[Array] = _run_on_backend(next(runners), next(runners), query, frame, len(cubes))
    sum_count, rolled_up = 1 + len(query.sums), []
    for index, keys in sets:
        cube, cells = cubes[index], results[index]
        if axes := tuple(axis for axis, key in enumerate(cube, start=1) if key not in keys):
            cells = cells.reshape(-1, *cube.values())
            cells = np.concatenate([cells[:sum_count].sum(axes), cells[sum_count:].max(axes)])
        rolled_up.append(cells.reshape(len(cells), math.prod(cube[key] for key in keys)))
    return np.hstack(rolled_up)
