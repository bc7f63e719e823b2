"""Runs analyses on one source."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, get_first_line
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.scan_provider import ScanProvider
from polars_regmetrics._engine.source import TableSource
lazy from polars_regmetrics._io.preparation.backtests import HistorySource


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
            except BaseException as error:
                if reopened := source.reopen_after(error):
                    source = reopened
                elif not (self.history and self.history.reopen_after(error)):
                    raise
        self.source, self._dataset = source, self._create_dataset(self.table)
        self._static_context: AnalysisContext | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_static_context": None}

    def _create_dataset(self, table: TableSource) -> Dataset:
        # A long table is pivoted in this process, which leaves nothing for workers to read.
        return Dataset(table, self._client if table.partitions else None)

    def _create_provider(self, dataset: Dataset, resources: ExitStack) -> ScanProvider:
        return ScanProvider(dataset, resources)

    def _get_context(self, resources: ExitStack, key_names: Sequence[str]) -> AnalysisContext:
        dataset = self._dataset
        if dataset.is_in_memory:
            # Rows in memory cannot change and need no temporary file, so their profiles are kept.
            self._static_context = self._static_context or AnalysisContext(
                self._create_provider(dataset, ExitStack()), self.roles
            )
            return self._static_context
        cluster = self.roles.cluster
        cluster_names = [] if cluster is None else to_expr(cluster).meta.root_names()
        source = self.source.with_key_columns([*key_names, *cluster_names, *self.roles.fold])
        if source is not self.source:
            dataset = self._create_dataset(self._prepare_table(source)[0])
        return AnalysisContext(self._create_provider(dataset.share_passes(), resources), self.roles)

    def run_analysis[T](
        self, analyze: Callable[[AnalysisContext], T], key_names: Sequence[str] = ()
    ) -> T:
        """Return the result of `analyze`. A file keeps 1.1 and 1.10 distinct in `key_names`."""
        while True:
            try:
                with ExitStack() as resources:
                    return analyze(self._get_context(resources, key_names))
            except BaseException as error:
                if source := self.source.reopen_after(error):
                    self._open_source(source)
                elif isinstance(error, InputError) and get_first_line(error) != str(error):
                    raise InputError(get_first_line(error)) from None
                else:
                    raise
