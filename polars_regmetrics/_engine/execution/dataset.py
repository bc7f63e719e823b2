"""The rows that a scan reads: a source, a filter, and the Dask client if there is one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import polars as pl

from polars_regmetrics._core.columns import Frame, to_expr
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.backends import dask
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.planning.specs import ROW_COUNT
from polars_regmetrics._io.sources import TableSource

_SAMPLE_ROW_COUNT = 20_000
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
        return replace(self, source=TableSource(frame), client=None)

    def with_column(self, column: pl.Expr, stages: Sequence[Mapping[str, pl.Expr]] = ()) -> Dataset:
        """Return the same rows with one more `column`, which may read the temporary `stages`."""

        def add_stages(frame: Frame) -> pl.LazyFrame:
            return reduce(lambda rows, stage: rows.with_columns(**stage), stages, frame.lazy())

        def add_column(frame: Frame) -> Frame:
            rows = add_stages(frame).with_columns(column)
            if isinstance(frame, pl.DataFrame):
                return frame.with_columns(rows.select(to_expr(name)).collect().rechunk())
            return rows.select(map(to_expr, dict.fromkeys([*self.source.schema, name])))

        name = column.meta.output_name()
        if not self.is_local:
            dask.require_row_separable([column], add_stages(self.source.frame).collect_schema())
        return replace(self, source=self.source.map_frames(add_column))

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
        self, columns: Sequence[pl.Expr], row_count: int = _SAMPLE_ROW_COUNT
    ) -> pl.DataFrame:
        """Return `columns` on the first `row_count` rows, before the filter."""
        return self.source.frame.lazy().select(columns).head(row_count).collect(engine="in-memory")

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

    def run_query(self, query: ScanQuery) -> pl.DataFrame:
        """Return the result of `query`, merged over all partitions."""
        tables = self.map_partitions(partial(backends.run_scan, self.bind_query(query)))
        return tables[0] if len(tables) == 1 else query.merge_results(tables, list(query.keys))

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
