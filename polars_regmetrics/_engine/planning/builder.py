"""From roles and metrics to aggregate specifications."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, cast

import polars as pl

from polars_regmetrics._core.columns import Column, get_column_key, to_expr, to_float
from polars_regmetrics._core.roles import Model, Roles
from polars_regmetrics._core.schema import resolve_column, resolve_float
from polars_regmetrics._core.validity import format_negative_weight, has_nonzero_weight
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.planned_rows import (
    PlannedInputs,
    PlannedMetric,
    PlannedRows,
)
from polars_regmetrics._engine.planning.row_expr import (
    InputColumn,
    RowExpr,
    build_input,
    build_row_expr,
    compute_key,
)
from polars_regmetrics._engine.planning.specs import (
    RowCheck,
    Sum,
    Term,
    build_row_check,
    build_sum,
    wrap_input,
)

_MAX_MEMO_SIZE = 32

# On small data, planning takes longer than the scan, so repeated calls share their plans.
_plan_cached_definition = lru_cache(maxsize=1024)(PlannedRows.plan_definition)


@lru_cache(maxsize=1024)
def _build_named_input(name: str, dtype: pl.DataType) -> InputColumn:
    expr = to_float(to_expr(name), dtype, name)
    # An Array can hold a null element without being null.
    return InputColumn(compute_key("input", expr), (), expr, () if dtype.is_nested() else (name,))


@lru_cache(maxsize=32)
def _get_memo(roles_signature: Hashable) -> dict[Hashable, Any]:
    return {}


class SpecBuilder:
    """Builds specifications for the `roles` of a table with `schema`."""

    def __init__(self, roles: Roles, schema: pl.Schema) -> None:
        self._roles, self._schema = roles, schema
        self._inputs: dict[Hashable, InputColumn] = {}

    @cached_property
    def _shared_memo(self) -> dict[Hashable, Any]:
        roles, dtypes = self._roles, []
        if roles.backtest.series or roles.sample_forecasts or roles.saved:
            return {}
        for column in roles.numeric_columns:
            if not isinstance(column, str):
                return {}
            dtypes.append(self._schema[column])
        models = tuple((name, *vars(model).values()) for name, model in roles.models.items())
        return _get_memo((roles.actual, roles.weight, models, tuple(dtypes)))

    def get_memoized[T](self, metrics: Iterable[Metric], key: Hashable, plan: Callable[[], T]) -> T:
        """Return `plan()`, which may depend only on the roles, on `metrics` and on `key`."""
        metrics = tuple(metrics)
        if not all(
            m.definition.is_builtin and not m.trace.extra_columns and not m.trace.raw_columns
            for m in metrics
        ):
            return plan()
        memo, key = self._shared_memo, (metrics, key)
        if (result := memo.get(key)) is None:
            if len(memo) >= _MAX_MEMO_SIZE:
                memo.clear()
            result = memo[key] = plan()
        return cast(T, result)

    def get_input(self, column: Column) -> InputColumn:
        """Return `column` as a Float64 input."""
        if (found := self._inputs.get(key := get_column_key(column))) is None:
            found = self._inputs[key] = (
                _build_named_input(*resolve_column(self._schema, column))
                if isinstance(column, str)
                else build_input(resolve_float(self._schema, column))
            )
        return found

    @cached_property
    def weight_checks(self) -> tuple[RowCheck, ...]:
        """The check that no weight is negative."""
        if self._roles.weight is None:
            return ()
        weight = self.get_input(self._roles.weight)
        message = format_negative_weight(resolve_column(self._schema, self._roles.weight)[0])
        return (build_row_check(build_row_expr(weight.column < 0, [weight]), message),)

    @cached_property
    def _weight_conditions(self) -> frozenset[RowExpr]:
        columns = (self._roles.weight, self._roles.weight_factor)
        weights = (self.get_input(column) for column in columns if column is not None)
        return frozenset(build_row_expr(has_nonzero_weight(x.column), [x]) for x in weights)

    @cached_property
    def weight_factors(self) -> tuple[RowExpr, ...]:
        """The weight as the factors of a term: none without weights."""
        if self._roles.weight is None:
            return ()
        weight = self.get_input(self._roles.weight)
        return (build_row_expr(weight.column, [weight]),)

    def build_conditions(self, columns: Iterable[Column | None]) -> frozenset[RowExpr]:
        """Return the conditions that a row's weight is not 0 and none of `columns` is null."""
        masks = {self.get_input(column).null_mask for column in columns if column is not None}
        return self._weight_conditions | masks

    def count_rows(self, *columns: Column | None) -> Sum:
        """Return the number of rows that meet `build_conditions(columns)`."""
        return build_sum(Term(self.build_conditions(columns)))

    def list_model_columns(self, metric: Metric, model: Model) -> list[Column]:
        """Return the columns of `model` in which a null excludes a row from `metric`."""
        point, quantiles = metric.select_columns(model, has_actual=self._roles.actual is not None)
        if (presence := metric.get_presence(model)) is not None:
            return [presence]
        others = model.columns if metric.needs_samples else []
        return [*([] if point is None else [point]), *quantiles.values(), *others]

    def resolve_extra_columns(self, metric: Metric, model: Model) -> Mapping[Hashable, Column]:
        """Return the other columns that `metric` reads. A model's name stands for its column."""
        roles = self._roles
        extras = metric.select_extras(model, roles.actual, has_history=roles.backtest.has_history)
        return {
            key: self._roles.point_columns.get(column, column)
            if isinstance(column, str) and column not in self._schema
            else column
            for key, column in extras.items()
        }

    def plan_metric(
        self, metric: Metric, model: Model, paired_columns: Sequence[Column] = ()
    ) -> PlannedMetric:
        """Plan `metric` of `model`, on the rows where `paired_columns` are not null either."""
        roles = self._roles
        if roles.saved and not roles.has_metric(metric):
            raise roles.saved.build_error(f"The metric {metric.name} is")
        point, quantiles = metric.select_columns(model, has_actual=roles.actual is not None)
        extras = self.resolve_extra_columns(metric, model)
        predictions = self.list_model_columns(metric, model)
        columns = [roles.actual, roles.weight, *predictions, *extras.values()]
        raw_names = (resolve_column(self._schema, name)[0] for name in metric.trace.raw_columns)
        inputs = PlannedInputs(
            actual=None if roles.actual is None else self.get_input(roles.actual),
            point=None if point is None else self.get_input(point),
            weight=None if roles.weight is None else self.get_input(roles.weight),
            quantiles=frozendict({q: self.get_input(column) for q, column in quantiles.items()}),
            extras=frozendict({key: self.get_input(column) for key, column in extras.items()}),
            raw=tuple(InputColumn(name, (), to_expr(name)) for name in raw_names),
            conditions=self.build_conditions([*columns, *paired_columns]),
            checks=self.weight_checks,
            is_ragged=metric.get_presence(model) is not None,
            weight_factors=()
            if roles.weight_factor is None
            else (wrap_input(roles.weight_factor),),
        )
        # A user's definition may depend on mutable globals.
        is_cacheable = metric.definition.is_builtin and all(
            condition.is_cacheable for condition in inputs.conditions
        )
        return (_plan_cached_definition if is_cacheable else PlannedRows.plan_definition)(
            metric, inputs
        )
