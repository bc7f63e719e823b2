"""The only interface through which analysis accesses data."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import polars as pl

from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.scheduler import Scheduler
from polars_regmetrics._engine.state.aggregate_state import AggregateState


class AggregateProvider(Protocol):
    """Answers requests about one table. Methods that change the rows return a new provider."""

    def get_schema(self) -> pl.Schema:
        """Return the table's schema."""

    def get_aggregates(
        self, request: AggregateRequest, base: AggregateState | None = None
    ) -> AggregateState:
        """Compute `request`. The result extends `base`, whose columns its specs may read."""

    def get_profiles(self, names: Sequence[str]) -> tuple[Self, list[ColumnProfile]]:
        """Return the distribution of each column, and the provider that its expressions need."""

    def get_numeric_profile(self, values: pl.Expr) -> ColumnProfile:
        """Return the distribution of the numeric expression `values`."""

    def get_time_profile(self, column: Column, roles: Roles) -> TimeProfile:
        """Return the time steps of `column`, on the rows that `roles` can score."""

    def get_sample(self, columns: Sequence[pl.Expr]) -> pl.DataFrame:
        """Return the first rows, before any filter: enough to choose a method, not a result."""

    def filter_rows(self, condition: pl.Expr) -> Self:
        """Return a provider of the rows on which `condition` is true."""

    def with_column(self, column: pl.Expr, stages: Sequence[Mapping[str, pl.Expr]] = ()) -> Self:
        """Return a provider with one more `column`, which may read the temporary `stages`."""

    def cache_inputs(self, request: AggregateRequest) -> Self:
        """Return a provider for several requests that read no more columns than `request`."""

    def cache_expressions(self, expressions: Sequence[pl.Expr]) -> tuple[Self, list[pl.Expr]]:
        """Return a provider and equivalent `expressions` that are cheaper to read repeatedly."""

    @property
    def is_in_memory(self) -> bool:
        """Whether the rows are held in memory."""

    @property
    def is_cached(self) -> bool:
        """Whether `cache_inputs` would change nothing."""

    @property
    def scheduler(self) -> Scheduler:
        """What runs an analysis' independent tasks."""

    @property
    def has_rows(self) -> bool:
        """Whether `open_rows` succeeds, unlike for saved states."""

    def open_rows(self, subject: str) -> RowProvider:
        """Return access to single rows, or raise InputError that `subject` needs them."""


class RowProvider(Protocol):
    """What only a provider with the rows themselves can answer."""

    def get_top_rows(self, value: pl.Expr, count: int) -> pl.DataFrame:
        """Return the `count` rows with the largest absolute `value`, as `value` and `row`."""

    def get_rows(self, columns: Mapping[str, pl.Expr], condition: pl.Expr) -> pl.DataFrame:
        """Return `columns` in memory, on the rows where `condition` is true."""

    @property
    def row_filter(self) -> pl.Expr:
        """Whether a row is among the provider's, for a column that combines several rows."""

    @property
    def is_local(self) -> bool:
        """Whether this process reads the rows, unlike Dask's workers."""
