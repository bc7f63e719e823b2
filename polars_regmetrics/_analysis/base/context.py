"""What every analysis is given: a provider and the roles."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import polars as pl

from polars_regmetrics._core.columns import Column, Columns, list_columns, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import Model, PointPrediction, Roles
from polars_regmetrics._core.schema import (
    expand_column,
    has_identifier_name,
    is_date_dtype,
    resolve_column,
    resolve_float,
)
from polars_regmetrics._core.text_dates import list_text_names, parse_text_dates
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning import sql
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.averaging import (
    list_window_terms,
    plan_average,
    plan_series_count,
)
from polars_regmetrics._engine.planning.builder import SpecBuilder
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_columns
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import compute_key
from polars_regmetrics._engine.planning.specs import Sum
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._engine.state.provider import AggregateProvider, RowProvider
lazy from polars_regmetrics._analysis.base import averaging
lazy from polars_regmetrics._analysis.base.estimation import repeats

SERIES_COUNT = "n_series"

# These integers recur at every time too, but a verdict is not meant to hold for other values.
_DESIGN_NAME = re.compile(
    r"(?i)(^|[_ .-])(h|horizon|lead|lag|step|ahead|fold|hour|hr|minute|day|dow|weekday|week|month"
    r"|quarter|year|age|level|rank)s?($|[_ .-])"
)


@dataclass(frozen=True, eq=False)
class AnalysisContext:
    """The rows behind `provider`, and the `roles` of their columns."""

    provider: AggregateProvider
    roles: Roles
    row_conditions: tuple[str, ...] = ()
    """The SQL that selects these rows from the user's table."""
    ignored_names: frozenset[str] = frozenset()
    """Columns that had a role in a context that this one came from, and so are no features."""
    _memo: dict[str, Any] = field(default_factory=dict)
    """What was learned about the rows. Contexts of the same rows share it."""

    @property
    def schema(self) -> pl.Schema:
        """The table's schema."""
        return self.provider.get_schema()

    @cached_property
    def builder(self) -> SpecBuilder:
        """The builder of specifications for these roles."""
        return SpecBuilder(self.roles, self.schema)

    @property
    def time_candidates(self) -> list[Column]:
        """The time column if one was named, and otherwise every date column."""
        if self.roles.time is not None:
            return [self.roles.time]
        names: list[Column] = [n for n, dtype in self.schema.items() if is_date_dtype(dtype)]
        return names or self._list_text_dates()

    @property
    def time_names(self) -> list[str]:
        """The names of `time_candidates`."""
        return [resolve_column(self.schema, column)[0] for column in self.time_candidates]

    def _list_text_dates(self) -> list[Column]:
        def parse_sample() -> dict[str, pl.Expr]:
            names = list_text_names(self.schema)
            return (
                parse_text_dates(self.provider.get_sample([*map(to_expr, names)])) if names else {}
            )

        dates = self.get_memoized("text dates", parse_sample)
        return [time for name, time in dates.items() if name in self.schema]

    @property
    def uses_time_dependence(self) -> bool:
        """Whether intervals allow for time, if the data has one."""
        roles = self.roles
        return not roles.is_independent and (roles.time is not None or roles.cluster is None)

    @property
    def series_candidates(self) -> list[str]:
        """The columns that could identify the series of a panel, if those are to be detected."""
        roles = self.roles
        is_named = roles.cluster is not None or roles.backtest.series
        if is_named or not (self.uses_time_dependence and roles.detects_series):
            return []
        return [
            name
            for name, dtype in self.schema.items()
            if name not in roles.root_names and not name.startswith("§")
            if isinstance(dtype, pl.String | pl.Categorical | pl.Enum)
            or (dtype.is_numeric() and has_identifier_name(name))
            or (dtype.is_integer() and not _DESIGN_NAME.search(name))
        ]

    def get_memoized[T](self, key: str, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which runs once for these rows and each `key`."""
        with self.provider.scheduler.hold_lock((id(self._memo), key)):
            if key not in self._memo:
                self._memo[key] = compute()
        result: T = self._memo[key]
        return result

    def get_time_profiles(self) -> list[TimeProfile]:
        """Return the profile of the named time column, or of each date column that varies."""
        get_profile = partial(self.provider.get_time_profile, roles=self.roles)

        def list_varying(columns: Sequence[Column]) -> list[TimeProfile]:
            profiles, is_named = self.map_tasks(get_profile, columns), self.roles.time is not None
            return [p for p in profiles if is_named or p.tick_range[0] < p.tick_range[1]]

        # A constant date, such as that of loading, leaves the time to dates in text.
        return self.get_memoized(
            "time",
            lambda: list_varying(self.time_candidates) or list_varying(self._list_text_dates()),
        )

    def get_numeric_profile(self, column: Column) -> ColumnProfile:
        """Return the distribution of the numeric `column`."""
        values = resolve_float(self.schema, column)
        return self.get_memoized(
            compute_key("profile", values), partial(self.provider.get_numeric_profile, values)
        )

    def get_aggregates(
        self, request: AggregateRequest, base: AggregateState | None = None
    ) -> AggregateState:
        """Compute `request`, which may have sums over windows. The result extends `base`."""
        if self.roles.backtest.series and any(map(list_window_terms, request.specs)):
            return averaging.aggregate_windows(self, request, base)
        return self.provider.get_aggregates(request, base)

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return `function` of each of `items`. Their requests may share passes over the rows."""
        return self.provider.scheduler.map_tasks(function, items)

    def run_tasks(self, *tasks: Callable[[], Any]) -> list[Any]:
        """Return the result of each of `tasks`, as `map_tasks` does."""
        return self.provider.scheduler.run_tasks(*tasks)

    def restrict_segments(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` with `row_conditions` appended to its column `where`."""
        return sql.restrict_segments(table, self.row_conditions)

    def with_provider(self, provider: AggregateProvider) -> AnalysisContext:
        """Return the context on another `provider` of the same rows."""
        return replace(self, provider=provider)

    def with_models(self, models: Mapping[str, Model]) -> AnalysisContext:
        """Return the context of other `models` on the same rows."""
        return replace(self, roles=self.roles.with_models(models))

    def select_models(self, models: Mapping[str, Model]) -> AnalysisContext:
        """Return `with_models`, in which the other models' columns are still no features."""
        ignored_names = self.ignored_names | self.roles.unsegmented_names
        return replace(self.with_models(models), ignored_names=ignored_names)

    def with_point_models(self) -> AnalysisContext:
        """Return the context of each model's point prediction."""
        if not (points := self.roles.point_columns):
            raise InputError("This needs a point prediction. Add the quantile 0.5 to the forecast.")
        return self.with_models({name: PointPrediction(column) for name, column in points.items()})

    def multiply_weights(self, factor: pl.Expr) -> AnalysisContext:
        """Return the context in which each row's weight is multiplied by `factor`."""
        if not self.provider.has_rows:
            return replace(self, roles=replace(self.roles, weight_factor=factor))
        if self.roles.weight is not None:
            factor = resolve_float(self.schema, self.roles.weight) * factor
        return replace(self, roles=replace(self.roles, weight=factor))

    def require_rows(self, subject: str) -> RowProvider:
        """Return access to single rows, or raise InputError that `subject` needs them."""
        return self.provider.open_rows(subject)

    def require_actual(self, subject: str) -> None:
        """Raise InputError in an audit of errors, which `subject` cannot use."""
        if self.roles.actual is None:
            raise InputError(
                f'{subject} needs actuals, not only errors: audit(actual="y", predicted="pred"), '
                "or --actual with --predicted."
            )

    def filter_rows(self, condition: pl.Expr) -> AnalysisContext:
        """Return the context of the rows on which `condition` is true."""
        return replace(self, provider=self.provider.filter_rows(condition), _memo={})

    def list_scorable_models(self, metric: Metric) -> dict[str, Model]:
        """Return the models of a type that `metric` takes or, if there is none, all."""
        models = self.roles.models
        return {name: m for name, m in models.items() if metric.can_score(m)} or dict(models)

    def plan_metric(
        self, metric: Metric, model: Model, paired_columns: Sequence[Column] = ()
    ) -> PlannedMetric:
        """Return `SpecBuilder.plan_metric`, averaged over windows if the roles say so."""
        planned = self.builder.plan_metric(metric, model, paired_columns)
        is_averaged = self.roles.backtest.averages_series and not metric.is_pooled
        return plan_average(planned) if is_averaged else planned

    def plan_series_count(self, row_count: Sum) -> dict[Sum, pl.Expr]:
        """Return the sum behind `n_series` with its formula, or nothing if no series is named."""
        if not self.roles.backtest.series:
            return {}
        count = plan_series_count(row_count)
        return {count: count.column.cast(pl.Int64).alias(SERIES_COUNT)}

    def with_pooled_rows(self) -> AnalysisContext:
        """Return the context in which no metric is averaged over series."""
        backtest = replace(self.roles.backtest, averages_series=False)
        return replace(self, roles=replace(self.roles, backtest=backtest))

    def with_origin_time(self) -> AnalysisContext:
        """Return the context whose time is the date of each forecast, if there are enough."""
        if (origin := self.roles.backtest.origin) is None:
            return self
        return replace(
            self, roles=replace(self.roles, time=origin), _memo=self.get_memoized("origin", dict)
        )

    def cache_inputs(
        self, metrics: Iterable[Metric], columns: Sequence[Column], *, reads_time: bool
    ) -> AnalysisContext:
        """Prepare for several requests on the roles, on `metrics` and on `columns`."""
        if self.provider.is_cached:
            return self
        specs = (
            spec
            for metric in metrics
            if metric.trace.extra_columns or metric.trace.raw_columns
            for model in self.list_scorable_models(metric).values()
            for spec in self.builder.plan_metric(metric, model).specs
        )
        columns = [*self.roles.columns, *columns]
        if reads_time and self.time_candidates:
            columns += [*self.time_candidates, *self.series_candidates]
        if reads_time and (name := repeats.find_repeated_id(self)):
            columns.append(name)
        keys = group_by_columns(columns)
        return self.with_provider(self.provider.cache_inputs(AggregateRequest(tuple(specs), keys)))


@dataclass(frozen=True)
class OutputKeys:
    """A `grouping` with internal key names, and the name that each key has in the result."""

    grouping: GroupKeys
    output_names: dict[str, str]

    def rename_keys(self, table: pl.DataFrame) -> pl.DataFrame:
        """Give the keys of `table` their output names, in place."""
        table.columns = [self.output_names.get(name, name) for name in table.columns]
        return table


def resolve_keys(
    schema: pl.Schema, by: Columns, result_columns: Iterable[str], **leading_keys: pl.Expr
) -> OutputKeys:
    """Group by `leading_keys` and then `by`, whose names must not be among `result_columns`."""
    reserved, keys = set(result_columns), dict(leading_keys)
    for column in list_columns(by):
        for name, key in expand_column(schema, column).items():
            if name in reserved or name in keys:
                raise InputError(
                    f'The result already has a column "{name}". Rename the key: '
                    f'by=pl.col("{name}").alias("{name}_group").'
                )
            keys[name] = to_expr(key)
    output_names = {f"§key{index}": name for index, name in enumerate(keys)}
    expressions = frozendict({key: keys[name] for key, name in output_names.items()})
    return OutputKeys(GroupKeys(expressions), output_names)
