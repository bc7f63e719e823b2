"""Runs a job on each partition with a Dask client. The workers use the local backends."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import polars as pl

from polars_regmetrics._core.columns import Frame
from polars_regmetrics._core.errors import InputError

_MIN_SLICE_ROW_COUNT = 2**18


class _PartitionTask[T]:
    """A callable without arguments, since Dask cannot traverse Polars objects in arguments."""

    __name__ = "regmetrics"

    def __init__(self, job: Callable[[Frame], T], path: str, partition: Frame) -> None:
        self._job, self._path, self._partition = job, path, partition

    def __call__(self) -> T:
        try:
            return self._job(self._partition)
        except (pl.exceptions.PolarsError, OSError) as error:
            raise pl.exceptions.ComputeError(f'Cannot read "{self._path}": {error}') from None


def _slice_partition(partition: Frame, slice_count: int) -> list[Frame]:
    """Return consecutive slices. Polars reads only the row groups that a slice overlaps."""
    if slice_count <= 1:
        return [partition]
    row_count = partition.lazy().select(pl.len()).collect().item()
    length = max(-(-row_count // slice_count), _MIN_SLICE_ROW_COUNT)
    return [partition.slice(start, length) for start in range(0, max(row_count, 1), length)]


def map_partitions[T](
    client: Any, job: Callable[[Frame], T], partitions: Mapping[str, Frame], *, can_slice: bool
) -> list[T]:
    """Return the result of `job` on each of `partitions`, or on slices if those are too few."""
    slice_count = -(-len(client.nthreads()) // len(partitions)) if can_slice else 1
    tasks = (
        _PartitionTask(job, path, rows)
        for path, partition in partitions.items()
        for rows in _slice_partition(partition, slice_count)
    )
    return list(client.gather([client.submit(task, pure=False) for task in tasks]))


def require_row_separable(expressions: Iterable[pl.Expr], schema: pl.Schema) -> None:
    """Raise InputError if one of `expressions` depends on rows of other partitions."""
    for expr in expressions:
        if not expr.meta.is_row_separable(schema=schema):
            raise InputError(
                f"On Dask each file is read alone, and {expr} needs all the rows at once. "
                "Store it as a column first, or omit client=."
            )
