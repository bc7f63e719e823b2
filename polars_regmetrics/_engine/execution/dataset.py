"""The rows that a scan reads: a source, a filter, and the Dask client if there is one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import polars as pl

from polars_regmetrics._core.columns import Frame, to_expr
from polars_regmetrics._core.schema import list_root_columns
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.backends import dask
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.execution.passes import AddedColumn, ScanJob, run_pass
from polars_regmetrics._engine.planning.specs import ROW_COUNT
from polars_regmetrics._engine.scheduler import PassScheduler, Scheduler
from polars_regmetrics._engine.source import SAMPLE_ROW_COUNT, TableSource

_MULTIPLICITY = "§multiplicity"


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of `source` on which `row_filter` is true."""

    source: TableSource
    client: Any = None
    row_filter: pl.Expr | None = None
    multiplicity: pl.Expr | None = None
    """For the cells of a saved state, the number of rows that each stands for."""
    resolutions: Mapping[str, str | float] = frozendict()
    """For those cells, the length of the period that their time stands for, by its name."""
    scheduler: Scheduler = Scheduler()  # noqa: RUF009
    origin: pl.LazyFrame | None = None
    added_columns: Sequence[tuple[AddedColumn, Sequence[str]]] = ()
    """With `origin`, as in `ScanJob`."""

    @property
    def is_in_memory(self) -> bool:
        """Whether the rows are held in a DataFrame."""
        return isinstance(self.source.frame, pl.DataFrame)

    @property
    def is_local(self) -> bool:
        """Whether this process reads the rows."""
        return self.client is None

    def with_frame(self, frame: Frame) -> Dataset:
        """Return the same filter on a local `frame` of the same rows."""
        # Scans of rows in memory have no reading to share, so tasks would only cost time.
        scheduler = Scheduler() if isinstance(frame, pl.DataFrame) else self.scheduler
        dataset = replace(self, client=None, scheduler=scheduler, origin=None, added_columns=())
        return replace(dataset, source=TableSource(frame))

    def share_passes(self) -> Dataset:
        """Return the same rows for one call, whose concurrent tasks read a stream together."""
        is_stream = self.is_local and not self.source.needs_conversion
        return replace(self, scheduler=PassScheduler(run_pass)) if is_stream else self

    def with_column(self, column: pl.Expr, stages: Sequence[Mapping[str, pl.Expr]] = ()) -> Dataset:
        """Return the same rows with one more `column`, which may read the temporary `stages`."""
        added, frame = AddedColumn(column, stages), self.source.frame

        def add_column(frame: Frame) -> Frame:
            if isinstance(frame, pl.DataFrame):
                return frame.with_columns(added.compute_values(frame))
            names = dict.fromkeys([*self.source.schema, added.name])
            return added.add_stages(frame).with_columns(column).select(map(to_expr, names))

        dataset = replace(self, source=self.source.map_frames(add_column))
        if isinstance(frame, pl.DataFrame):
            return dataset
        schema = added.add_stages(frame).collect_schema()
        if not self.is_local:
            dask.require_row_separable([column], schema)
        if not all(expr.meta.is_row_separable(schema=schema) for expr in added.expressions):
            return replace(dataset, origin=None, added_columns=())
        return replace(
            dataset,
            origin=frame if self.origin is None else self.origin,
            added_columns=(
                *self.added_columns,
                (added, list_root_columns(schema, added.expressions)),
            ),
        )

    def get_rows(self, columns: Mapping[str, pl.Expr], condition: pl.Expr) -> pl.DataFrame:
        """Return `columns` in memory, on the rows where `condition` is true."""
        query = self.filter_rows(condition).bind_query(ScanQuery(columns))
        return pl.concat(self.map_partitions(partial(_collect_rows, query)), rechunk=True)

    def filter_rows(self, condition: pl.Expr) -> Dataset:
        """Return the rows on which `condition` is true too."""
        combined = condition if self.row_filter is None else self.row_filter & condition
        return replace(self, row_filter=combined)

    def is_null_free(self, names: Sequence[str]) -> bool:
        """Return whether the columns in `names` are known to have no null."""
        frame = self.source.frame
        if not (names and isinstance(frame, pl.DataFrame)):
            return False
        return not any(frame.get_column(name).has_nulls() for name in names)

    def get_sample(
        self, columns: Sequence[pl.Expr], row_count: int = SAMPLE_ROW_COUNT
    ) -> pl.DataFrame:
        """Return `columns` on the first `row_count` rows, before the filter."""
        rows = self.source.frame
        if self.source.needs_conversion:
            rows = self.source.read_head(list_root_columns(self.source.schema, columns), row_count)
        return rows.lazy().select(columns).head(row_count).collect(engine="in-memory")

    def bind_query(self, query: ScanQuery) -> ScanQuery:
        """Return `query` restricted to these rows."""
        if not self.is_local:
            dask.require_row_separable(query.inputs.values(), self.source.schema)
        if all(not expr.meta.root_names() for expr in query.inputs.values()):
            # Without a column, constants and the row count would have no length.
            inputs = {**query.inputs, "§length": to_expr(self.source.schema.names()[0])}
            query = replace(query, inputs=inputs)
        return query if self.row_filter is None else replace(query, row_filter=self.row_filter)

    def map_partitions[T](self, job: Callable[[Frame], T]) -> list[T]:
        """Return the result of `job` on each partition, before the filter."""
        if self.is_local:
            return [job(self.source.frame)]
        # A slice of text would parse all the rows before it.
        can_slice = not self.source.text_byte_count
        return dask.map_partitions(self.client, job, self.source.partitions, can_slice=can_slice)

    def reduce_partitions[T](
        self, query: ScanQuery, run: Callable[[ScanQuery, Frame], T], merge: Callable[[list[T]], T]
    ) -> T:
        """Return `run` of `query` on these rows, or the `merge` of its results on their parts."""
        query, frame = self.bind_query(query), self.source.frame
        if not isinstance(self.scheduler, PassScheduler):
            results = self.map_partitions(partial(run, query))
            return results[0] if len(results) == 1 else merge(results)
        origin = frame if self.origin is None else self.origin
        assert isinstance(origin, pl.LazyFrame)
        job = ScanJob(query, frame, run, merge, origin, self.added_columns)
        return cast("T", self.scheduler.submit_job(job))

    def run_query(self, query: ScanQuery) -> pl.DataFrame:
        """Return the result of `query`, merged over all partitions."""
        merge = partial(query.merge_results, keys=list(query.keys))
        table: pl.DataFrame = self.reduce_partitions(query, backends.run_scan, merge)
        return table

    def count_rows(self, query: ScanQuery) -> pl.DataFrame:
        """Return `run_query` of a `query` whose sums are counts, allowing for `multiplicity`."""
        if self.multiplicity is None:
            return self.run_query(query)
        count = pl.col(_MULTIPLICITY)
        sums = {name: term * count for name, term in query.sums.items()} | {_MULTIPLICITY: count}
        inputs = {**query.inputs, _MULTIPLICITY: self.multiplicity}
        table = self.run_query(replace(query, inputs=inputs, sums=sums))
        return table.with_columns(count.alias(ROW_COUNT.key))


def _collect_rows(query: ScanQuery, frame: Frame) -> pl.DataFrame:
    return query.select_rows(frame).collect()
