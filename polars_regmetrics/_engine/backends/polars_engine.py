"""The fallback backend: Polars' own `group_by`, which takes keys of any dtype."""

import math
from collections.abc import Sequence
from dataclasses import replace

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.columns import Frame, cache_by_identity
from polars_regmetrics._engine.backends.query import Cube, ScanQuery
from polars_regmetrics._engine.planning.specs import ROW_COUNT

NAME = "polars"

_ROW_COUNT = pl.len().cast(pl.Float64).alias(ROW_COUNT.key)
_MIN_STREAMING_ROWS = 20_000  # Below this, starting the streaming engine costs more than it saves.


def is_small_frame(frame: Frame) -> bool:
    """Return whether `frame` is in memory and too small to benefit from streaming."""
    return isinstance(frame, pl.DataFrame) and frame.height < _MIN_STREAMING_ROWS


def run_scan(query: ScanQuery, frame: Frame) -> pl.DataFrame:
    """Return the keys and aggregates of `query` on `frame`."""
    rows = query.select_rows(frame)
    if is_small_frame(frame):
        return aggregate_rows(query, rows.collect(engine="in-memory"))
    return aggregate_rows(query, rows).collect(engine="streaming")


def run_cubes(query: ScanQuery, frame: Frame, cubes: Sequence[Cube]) -> list[Array]:
    """Return, for each of `cubes`, one row for each aggregate and one column for each cell."""
    rows, is_small = query.select_rows(frame), is_small_frame(frame)
    rows = rows.collect(engine="in-memory").lazy() if is_small else rows
    queries = (replace(query, keys={name: query.keys[name] for name in cube}) for cube in cubes)
    tables = pl.collect_all(
        [aggregate_rows(each, rows) for each in queries],
        engine="in-memory" if is_small else "streaming",
    )
    results = []
    for cube, table in zip(cubes, tables, strict=True):
        cells = np.zeros((len(query.aggregate_names), math.prod(cube.values())))
        cells[1 + len(query.sums) :] = -math.inf
        indices = np.ravel_multi_index([table[key].to_numpy() for key in cube], list(cube.values()))
        for lane, name in zip(cells, query.aggregate_names, strict=True):
            lane[indices] = table[name].to_numpy()
        results.append(cells)
    return results


def aggregate_rows[T: (pl.DataFrame, pl.LazyFrame)](query: ScanQuery, rows: T) -> T:
    """Group `rows`, which come from `query.select_rows`, and aggregate them."""
    aggregates = [
        _ROW_COUNT,
        *(_sum_term(term).alias(name) for name, term in query.sums.items()),
        *(_maximize_term(term).alias(name) for name, term in query.maxima.items()),
    ]
    keys = [key.alias(name) for name, key in query.keys.items()]
    return rows.group_by(keys).agg(aggregates) if keys else rows.select(aggregates)


@cache_by_identity
def _maximize_term(term: pl.Expr) -> pl.Expr:
    return term.nan_max().fill_null(-math.inf)


@cache_by_identity
def _sum_term(term: pl.Expr) -> pl.Expr:
    # `x.count()` is faster than `x.is_not_null().sum()`.
    operands = (inner for inner in term.meta.pop() if inner.is_not_null().meta.eq(term))
    total = term.sum() if (operand := next(operands, None)) is None else operand.count()
    return total.cast(pl.Float64)
