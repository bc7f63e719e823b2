"""One pass: the rows are read once, and each batch goes to every job."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any
lazy from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

from polars_regmetrics._core.columns import Frame, to_expr
from polars_regmetrics._core.schema import list_root_columns
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.backends.streaming import stream_batches

type _Submission = tuple[ScanJob, Future[Any]]

_MAX_BATCH_BYTES = 2**26
_CELL_BYTES = 8
_MAX_UNMERGED_COUNT = 4

_logger = logging.getLogger("polars_regmetrics")


@dataclass(frozen=True, eq=False)
class AddedColumn:
    """A `column` that may read the temporary columns of `stages`."""

    column: pl.Expr
    stages: Sequence[Mapping[str, pl.Expr]]

    @property
    def name(self) -> str:
        """The column's name."""
        return self.column.meta.output_name()

    @property
    def expressions(self) -> list[pl.Expr]:
        """The expressions of the stages and of the column."""
        return [*(expr for stage in self.stages for expr in stage.values()), self.column]

    def add_stages(self, frame: Frame) -> pl.LazyFrame:
        """Return `frame` with the temporary columns."""
        return reduce(lambda rows, stage: rows.with_columns(**stage), self.stages, frame.lazy())

    def compute_values(self, frame: pl.DataFrame) -> pl.Series:
        """Return the column of `frame`."""
        rows = self.add_stages(frame).with_columns(self.column).select(to_expr(self.name))
        return rows.collect().to_series().rechunk()


@dataclass(frozen=True, eq=False)
class ScanJob:
    """Calls `run` with `query` and `frame`, or with its batches, whose results `merge` combines."""

    query: ScanQuery
    frame: Frame
    run: Callable[[ScanQuery, Frame], Any]
    merge: Callable[[list[Any]], Any]
    origin: pl.LazyFrame
    """The stream that `frame` is without `added_columns`, which can be added to each batch."""
    added_columns: Sequence[tuple[AddedColumn, Sequence[str]]]
    """Each with the names that it reads."""

    def project_columns(self) -> tuple[ScanJob, set[str]]:
        """Return the job with only the added columns that it needs, and the names that it reads."""
        expressions = [*self.query.inputs.values()]
        expressions += [] if self.query.row_filter is None else [self.query.row_filter]
        names, needed = set(list_root_columns(self.frame.collect_schema(), expressions)), []
        for column, read_names in reversed(self.added_columns):
            if column.name in names:
                names = names - {column.name} | {*read_names}
                needed.append((column, read_names))
        return replace(self, added_columns=needed[::-1]), names


@contextmanager
def _report_error(*futures: Future[Any]) -> Iterator[None]:
    """Pass an error to the tasks that wait for `futures`."""
    try:
        yield
    except (Exception, pl.exceptions.PanicException) as error:
        for future in (future for future in futures if not future.done()):
            future.set_exception(error)


def run_pass(submissions: Sequence[_Submission], check_cancelled: Callable[[], None]) -> None:
    """Complete the future of each job. Jobs on one stream share it."""
    if len(submissions) > 1:
        _logger.debug("A pass runs %d scans.", len(submissions))
    by_origin: dict[int, list[_Submission]] = {}
    for job, future in submissions:
        is_shared = job.query.is_row_separable(job.frame)
        by_origin.setdefault(id(job.origin if is_shared else job), []).append((job, future))
    for group in by_origin.values():
        with _report_error(*(future for _, future in group)):
            if len(group) > 1:
                _share_stream(group, check_cancelled)
            for job, future in group:
                check_cancelled()
                if not future.done():
                    future.set_result(job.run(job.query, job.frame))


def _share_stream(submissions: Sequence[_Submission], check_cancelled: Callable[[], None]) -> None:
    """Complete the futures from one read of the jobs' origin, unless that has no rows."""
    jobs, name_sets = zip(*(job.project_columns() for job, _ in submissions), strict=True)
    futures, origin = [future for _, future in submissions], jobs[0].origin
    names = [name for name in origin.collect_schema() if any(name in each for each in name_sets)]
    column_count = len(names) + len({column for job in jobs for column, _ in job.added_columns})
    batches = stream_batches(
        origin.select(map(to_expr, names)),
        _MAX_BATCH_BYTES // (_CELL_BYTES * column_count),
        _MAX_BATCH_BYTES,
    )
    results: list[list[Any]] = [[] for _ in jobs]

    def run_job(index: int, frame: pl.DataFrame) -> None:
        job, parts = jobs[index], results[index]
        check_cancelled()
        with _report_error(futures[index]):
            parts.append(job.run(job.query, frame))
            if len(parts) == _MAX_UNMERGED_COUNT:
                parts[:] = [job.merge(parts)]

    # One batch is too small to keep several threads busy, so the jobs run side by side.
    with closing(batches), ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        for batch in map(pl.DataFrame.rechunk, batches):
            values: dict[AddedColumn, pl.Series] = {}
            indices = [index for index, future in enumerate(futures) if not future.done()]
            frames = (_add_columns(batch, jobs[index], values) for index in indices)
            list(executor.map(run_job, indices, frames))
    for job, future, parts in zip(jobs, futures, results, strict=True):
        if parts and not future.done():
            future.set_result(job.merge(parts))


def _add_columns(
    batch: pl.DataFrame, job: ScanJob, values: dict[AddedColumn, pl.Series]
) -> pl.DataFrame:
    """Return `batch` with the added columns of `job`. `values` keeps them for the other jobs."""
    for column, _ in job.added_columns:
        if column not in values:
            values[column] = column.compute_values(batch)
        batch = batch.with_columns(values[column])
    return batch
