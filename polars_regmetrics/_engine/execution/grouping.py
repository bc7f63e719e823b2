"""Runs a query for each group of a `Grouping`."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, compress

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.progress import wrap_with_progress
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.backends import polars_engine
from polars_regmetrics._engine.backends.query import Cube, ScanQuery
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.planning.grouping import (
    CELL,
    Grouping,
    GroupingSets,
    GroupKeys,
    SamplingUnitKey,
)
from polars_regmetrics._engine.state.merge import merge_aggregates

type _Cubes = dict[tuple[int, ...], list[int]]
"""For each cube's columns, the indices of the sets that are rolled up from it."""

_MAX_CUBE_CELLS = 2**16  # An aggregate of this size stays in one core's cache.
_MAX_DENSE_CELLS = 2**20
_MAX_VALUES_PER_SCAN = 2**23
_MAX_CUBES_PER_SCAN = 64

_logger = logging.getLogger("polars_regmetrics")


def add_keys(query: ScanQuery, expressions: Mapping[str, pl.Expr]) -> ScanQuery:
    """Return `query` grouped by `expressions`, and then by its own keys."""
    keys = {**{name: pl.col(name) for name in expressions}, **query.keys}
    return replace(query, inputs={**query.inputs, **expressions}, keys=keys)


def aggregate_groups(
    dataset: Dataset,
    grouping: Grouping,
    query: ScanQuery,
    unit_keys: Sequence[SamplingUnitKey] = (),
) -> pl.DataFrame:
    """Return the result of `query` by `grouping`, by `unit_keys` and by the query's own keys."""
    if unit_keys:
        query = add_keys(query, {key.name: key.expr for key in unit_keys})
    if isinstance(grouping, GroupKeys):
        return dataset.run_query(add_keys(query, grouping.expressions))
    sizes = {key.name: key.size for key in unit_keys if key.size is not None}
    unit_count = math.prod(sizes.values())
    supports_cubes = query.parameters is None and query.keys.keys() <= sizes.keys()
    is_dense = [
        supports_cubes and grouping.count_cells(columns) * unit_count <= _MAX_DENSE_CELLS
        for columns in grouping.sets
    ]
    dense_indices = list(compress(range(len(is_dense)), is_dense))
    tables = list(_roll_up_sets(dataset, grouping, query, dense_indices, sizes))
    tables += dataset.scheduler.map_tasks(
        lambda index: aggregate_groups(dataset, grouping.get_set_keys(index), query),
        (index for index in range(len(is_dense)) if not is_dense[index]),
    )
    columns = [CELL, *query.keys, *query.aggregate_names]
    return pl.concat((table[columns] for table in tables), how="vertical_relaxed")


def aggregate_whole_groups(
    dataset: Dataset, grouping: Grouping, query: ScanQuery, aggregates: Mapping[str, pl.Expr]
) -> pl.DataFrame:
    """Return native `aggregates` of the rows of `query`, holding each group in memory."""
    if isinstance(grouping, GroupingSets):
        return pl.concat(
            aggregate_whole_groups(dataset, keys, query, aggregates)
            for keys in grouping.split_sets()
        )
    frame, keys = dataset.source.frame, grouping.key_names
    rows = dataset.bind_query(add_keys(query, grouping.expressions)).select_rows(frame)
    table = rows.group_by(keys).agg(**aggregates) if keys else rows.select(**aggregates)
    return table.collect(engine="in-memory" if polars_engine.is_small_frame(frame) else "streaming")


def _roll_up_sets(
    dataset: Dataset,
    grouping: GroupingSets,
    query: ScanQuery,
    set_indices: Sequence[int],
    unit_sizes: Cube,
) -> Iterator[pl.DataFrame]:
    """Yield the non-empty cells of the sets at `set_indices`, computed from a few dense cubes."""
    names = [f"§code{column}" for column in range(len(grouping.sizes))]
    frame, unit_count = dataset.source.frame, math.prod(unit_sizes.values())
    row_limit = len(frame) // 8 if isinstance(frame, pl.DataFrame) else _MAX_CUBE_CELLS
    all_cubes = _choose_cubes(grouping, set_indices, min(_MAX_CUBE_CELLS, row_limit) // unit_count)
    values_per_cell = unit_count * len(query.aggregate_names)
    scans = list(_partition_cubes(grouping, all_cubes, values_per_cell))
    for cubes in wrap_with_progress(scans, "Summing"):
        columns = sorted({column for cube in cubes for column in cube})
        keyed = add_keys(query, {names[c]: grouping.input_expressions[c] for c in columns})
        sizes = [{**{names[c]: grouping.sizes[c] for c in cube}, **unit_sizes} for cube in cubes]
        covered = [(cube, i) for cube, indices in enumerate(cubes.values()) for i in indices]
        sets = [(cube, [*(names[c] for c in grouping.sets[i]), *unit_sizes]) for cube, i in covered]
        run = partial(backends.run_grouping_sets, sizes, sets)
        total = dataset.reduce_partitions(keyed, run, partial(_merge_cells, 1 + len(query.sums)))
        _logger.debug("Scan rolled %d sets up from %d cubes.", len(sets), len(cubes))
        cells = np.concatenate([np.arange(*grouping.offsets[i : i + 2]) for _, i in covered])
        occupied = np.flatnonzero(total[0])
        cell_indices, *units = np.unravel_index(occupied, [len(cells), *unit_sizes.values()])
        keys = [cells[cell_indices], *(unit.astype(np.int32) for unit in units)]
        all_names = [CELL, *unit_sizes, *query.aggregate_names]
        yield pl.DataFrame(
            dict(zip(all_names, [*keys, *total.take(occupied, axis=1)], strict=True))
        )


def _merge_cells(sum_count: int, parts: Sequence[Array]) -> Array:
    for other in parts[1:]:
        merge_aggregates(parts[0], other, sum_count)
    return parts[0]


def _choose_cubes(
    grouping: GroupingSets, set_indices: Sequence[int], max_cell_count: int
) -> _Cubes:
    """Greedily choose small cubes that together contain every set in `set_indices`."""
    sizes, min_size = grouping.sizes, min(grouping.sizes, default=1)
    uncovered = {frozenset(grouping.sets[index]): index for index in set_indices}
    depths = sorted(set(map(len, uncovered)))
    cubes: _Cubes = {}
    while uncovered:
        cube = set(next(reversed(uncovered)))
        while (max_size := max_cell_count // grouping.count_cells(list(cube))) >= min_size:
            missing = (columns - cube for columns in uncovered)
            gains = Counter(min(columns) for columns in missing if len(columns) == 1)
            if not (candidates := [column for column in gains if sizes[column] <= max_size]):
                break
            cube.add(max(candidates, key=lambda c: gains[c] / math.log(sizes[c] + 1)))
        subsets = (frozenset(x) for depth in depths for x in combinations(sorted(cube), depth))
        covered = [columns for columns in subsets if columns in uncovered]
        cubes[tuple(sorted(cube))] = [uncovered.pop(columns) for columns in covered]
    return cubes


def _partition_cubes(
    grouping: GroupingSets, cubes: _Cubes, values_per_cell: int
) -> Iterator[_Cubes]:
    """Split `cubes` into scans that each need a bounded amount of memory."""
    chunk: _Cubes = {}
    value_count = 0
    for cube, covered in cubes.items():
        cube_values = values_per_cell * grouping.count_cells(cube)
        is_full = value_count + cube_values > _MAX_VALUES_PER_SCAN
        if chunk and (is_full or len(chunk) == _MAX_CUBES_PER_SCAN):
            yield chunk
            chunk, value_count = {}, 0
        chunk[cube] = covered
        value_count += cube_values
    if chunk:
        yield chunk
