"""The `AggregateProvider` that scans rows."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from polars_regmetrics._core.columns import Column, to_expr
from polars_regmetrics._core.progress import wrap_with_progress
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._core.schema import list_root_columns
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.execution import cache
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.executor import PlanExecutor
from polars_regmetrics._engine.execution.top_rows import select_top_rows
from polars_regmetrics._engine.planning.plan import AggregateRequest, build_plan
from polars_regmetrics._engine.scheduler import Scheduler
from polars_regmetrics._engine.state.aggregate_state import AggregateState
lazy from polars_regmetrics._engine.execution import profiling


@dataclass(frozen=True, eq=False)
class ScanProvider:
    """Plans each request and runs it on `dataset`. `resources` owns the temporary files."""

    dataset: Dataset
    resources: ExitStack
    _is_materialized: bool = False

    @property
    def scheduler(self) -> Scheduler:
        return self.dataset.scheduler

    @property
    def has_rows(self) -> bool:
        return True

    def open_rows(self, subject: str) -> Self:
        return self

    @property
    def is_in_memory(self) -> bool:
        return self.dataset.is_in_memory

    @property
    def is_local(self) -> bool:
        return self.dataset.is_local

    @property
    def is_cached(self) -> bool:
        if self.dataset.is_in_memory and self.dataset.row_filter is None:
            return True
        return self._is_materialized

    def get_schema(self) -> pl.Schema:
        return self.dataset.source.schema

    def _open_dataset(self, expressions: Sequence[pl.Expr]) -> Dataset:
        if not self.dataset.source.needs_conversion:
            return self.dataset
        names = list_root_columns(self.get_schema(), expressions)
        return cache.materialize_columns(self.dataset, names, self.resources, is_reused=False)

    def get_aggregates(
        self, request: AggregateRequest, base: AggregateState | None = None
    ) -> AggregateState:
        plan = build_plan(request, self.get_schema(), () if base is None else base.table.columns)
        dataset = self.dataset
        if not (dataset.is_in_memory or self._is_materialized):
            is_reused = len(plan.scans) > 1
            if is_reused or dataset.source.needs_conversion:
                dataset = cache.materialize_columns(
                    dataset, plan.input_columns, self.resources, is_reused=is_reused
                )
        return PlanExecutor(plan, dataset).run_plan(base)

    def get_profiles(self, names: Sequence[str]) -> tuple[Self, list[ColumnProfile]]:
        dataset, schema = self._open_dataset(list(map(to_expr, names))), self.get_schema()
        # Hashing text is the slow part, so text in memory is encoded once.
        text_names = [n for n in names if schema[n] == pl.String and dataset.is_in_memory]
        dataset, columns = cache.materialize_expressions(
            dataset, [to_expr(n).cast(pl.Categorical(pl.Categories.random())) for n in text_names]
        )
        encoded = dict(zip(text_names, columns, strict=True))
        profiles = self.scheduler.map_tasks(
            lambda n: profiling.compute_column_profile(dataset, n, encoded.get(n, to_expr(n))),
            wrap_with_progress(names, "Binning"),
        )
        if not dataset.is_in_memory:
            # Later scans read codes, so a Categorical's mapping must outlive the profiles.
            self.resources.callback(len, profiles)
        return replace(self, dataset=dataset), profiles

    def get_numeric_profile(self, values: pl.Expr) -> ColumnProfile:
        return profiling.compute_numeric_profile(self._open_dataset([values]), values)

    def get_time_profile(self, column: Column, roles: Roles) -> TimeProfile:
        dataset = self._open_dataset(list(map(to_expr, [column, *roles.numeric_columns])))
        return profiling.compute_time_profile(dataset, column, roles)

    def get_sample(self, columns: Sequence[pl.Expr]) -> pl.DataFrame:
        return self.dataset.get_sample(columns)

    def get_top_rows(self, value: pl.Expr, count: int) -> pl.DataFrame:
        return select_top_rows(self._open_dataset([pl.all()]), value, count)

    def filter_rows(self, condition: pl.Expr) -> Self:
        dataset = self._open_dataset([pl.all()]).filter_rows(condition)
        # Rows in memory can be materialized again, without those that the filter drops.
        is_materialized = self._is_materialized and not dataset.is_in_memory
        return replace(self, dataset=dataset, _is_materialized=is_materialized)

    def with_column(self, column: pl.Expr, stages: Sequence[Mapping[str, pl.Expr]] = ()) -> Self:
        return replace(self, dataset=self._open_dataset([pl.all()]).with_column(column, stages))

    def get_rows(self, columns: Mapping[str, pl.Expr], condition: pl.Expr) -> pl.DataFrame:
        return self._open_dataset([*columns.values(), condition]).get_rows(columns, condition)

    @property
    def row_filter(self) -> pl.Expr:
        return pl.lit(True) if self.dataset.row_filter is None else self.dataset.row_filter

    def cache_inputs(self, request: AggregateRequest) -> Self:
        dataset = self.dataset
        plan = build_plan(request, self.get_schema())
        if dataset.row_filter is None:
            dataset = cache.materialize_columns(
                dataset, plan.input_columns, self.resources, is_reused=True
            )
        # An expression such as `y - y.mean()` must still see the rows that the filter drops.
        elif all(x.meta.is_row_separable(schema=plan.schema) for x in plan.input_expressions):
            dataset = cache.materialize_filter(dataset, plan.input_columns)
        return replace(self, dataset=dataset, _is_materialized=True)

    def cache_expressions(self, expressions: Sequence[pl.Expr]) -> tuple[Self, list[pl.Expr]]:
        dataset, columns = cache.materialize_expressions(self.dataset, expressions)
        return replace(self, dataset=dataset), columns
