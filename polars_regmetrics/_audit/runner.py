"""Runs analyses on one source, and reopens it where a header or a type was read wrongly."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.errors import InputError, UnknownNameError, get_first_line
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.scan_provider import ScanProvider
from polars_regmetrics._io.sources import TableSource
lazy from polars_regmetrics._io.preparation.backtests import HistorySource

_key_names = ContextVar[Sequence[str]]("key_names", default=())
_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


class AnalysisRunner:
    """A `source`, and the `table` and the `roles` that `prepare_table` makes of it."""

    def __init__(
        self,
        source: TableSource,
        prepare_table: Callable[[TableSource], tuple[TableSource, Roles]],
        client: Any = None,
        history: HistorySource | None = None,
    ) -> None:
        self._prepare_table, self._client, self.history = prepare_table, client, history
        self._open_source(source)

    def _open_source(self, source: TableSource) -> None:
        while True:
            try:
                self.table, self.roles = self._prepare_table(source)
                break
            except _READ_ERRORS:
                if reinferred := source.reinfer_schema():
                    source = reinferred
                elif not (self.history and self.history.reinfer_schema()):
                    raise
        self.source, self._dataset = source, self._create_dataset(self.table)
        self._static_context: AnalysisContext | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_static_context": None}

    def _get_context(self, resources: ExitStack) -> AnalysisContext:
        if not self._dataset.is_in_memory:
            return self._create_context(resources)
        # Rows in memory cannot change and need no temporary file, so their profiles are kept.
        self._static_context = self._static_context or self._create_context(ExitStack())
        return self._static_context

    def _create_dataset(self, table: TableSource) -> Dataset:
        # A long table is pivoted in this process, which leaves nothing for workers to read.
        return Dataset(table, self._client if table.partitions else None)

    def _create_context(self, resources: ExitStack) -> AnalysisContext:
        cluster_names = [self.roles.cluster] if isinstance(self.roles.cluster, str) else []
        source = self.source.with_key_columns([*_key_names.get(), *cluster_names])
        dataset = self._dataset
        if source is not self.source and not dataset.is_in_memory:
            dataset = self._create_dataset(self._prepare_table(source)[0])
        return AnalysisContext(ScanProvider(dataset, resources), self.roles)

    @contextmanager
    def with_key_names(self, names: Sequence[str]) -> Iterator[None]:
        """Read the columns in `names` as keys within this context."""
        with _key_names.set(names):
            yield

    def run_analysis[T](self, analyze: Callable[[AnalysisContext], T]) -> T:
        """Return the result of `analyze`."""
        while True:
            try:
                with ExitStack() as resources:
                    return analyze(self._get_context(resources))
            except UnknownNameError as error:
                if error.kind != "column" or not (source := self.source.resolve_header(error.name)):
                    raise
            except InputError as error:
                if get_first_line(error) == str(error):
                    raise
                raise InputError(get_first_line(error)) from None
            except _READ_ERRORS:
                if not (source := self.source.reinfer_schema()):
                    raise
            self._open_source(source)
