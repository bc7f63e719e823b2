"""The roles of a table's columns, and the types of model."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from polars_regmetrics._core.columns import Column, to_expr, with_float_columns
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.samples import build_sample_quantile, build_sample_statistics
from polars_regmetrics._core.schema import is_date_dtype, resolve_column, resolve_float
from polars_regmetrics._core.validity import is_present

HORIZON = "horizon"
HISTORY_SCALES = ("§scale", "§squared scale")
"""The columns that hold the MAE and the MSE of the naive forecast on each window's history."""
SAMPLE_SCORE_PREFIX = "§sample score "

MAX_LEVEL_COUNT = 2000

_MIN_ORIGIN_COUNT = 3
_MAX_VIEWED_LEVELS = 99
_HUB_LEVELS = (0.01, 0.025, *(index / 20 for index in range(1, 20)), 0.975, 0.99)
_SAMPLE_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


def round_level(level: float) -> float:
    """Round a quantile level for use as a key, so that (1 - 0.8) / 2 equals 0.1."""
    return round(float(level), 9)


@dataclass(frozen=True, eq=False)
class PointPrediction:
    """One column of predictions or, in an audit without actuals, of errors."""

    point_column: Column

    @property
    def columns(self) -> list[Column]:
        """Every column of the model."""
        return [self.point_column]

    required_columns = columns


@dataclass(frozen=True, eq=False)
class QuantileForecast:
    """One column for each quantile level, in increasing order of level."""

    columns_by_level: frozendict[float, Column]
    point: Column | None = None
    """A point prediction other than the median, such as the mean."""
    presence: Column | None = None
    """Where the rows differ in their levels, a column that is null if a row has no forecast."""
    optional_levels: frozenset[float] = frozenset()
    """The levels that some of those forecasts lack."""

    def __post_init__(self) -> None:
        if (count := len(self.columns_by_level)) > MAX_LEVEL_COUNT:
            raise InputError(
                f"A forecast has {count:,} quantile levels, and the limit is {MAX_LEVEL_COUNT:,}. "
                "Keep fewer levels, or score them as samples."
            )

    @property
    def columns(self) -> list[Column]:
        """Every column of the model."""
        others = (column for column in (self.point, self.presence) if column is not None)
        return [*self.columns_by_level.values(), *others]

    @property
    def required_columns(self) -> list[Column]:
        """The columns in which a null means that the row lacks the forecast."""
        if self.presence is None:
            return self.columns
        return [column for column in (self.presence, self.point) if column is not None]

    @property
    def point_column(self) -> Column | None:
        """The point prediction or the median, if the forecast has one."""
        return self.columns_by_level.get(0.5) if self.point is None else self.point

    @property
    def central_levels(self) -> list[float]:
        """The nominal coverage of each central interval, the widest first."""
        levels = self.columns_by_level
        return [round_level(1 - 2 * q) for q in levels if q < 0.5 and round_level(1 - q) in levels]

    def select_levels(self, levels: Container[float]) -> QuantileForecast:
        """Return the forecast with only those of its quantiles that are among `levels`."""
        columns = {q: column for q, column in self.columns_by_level.items() if q in levels}
        return replace(self, columns_by_level=frozendict(columns))

    def thin_levels(self) -> QuantileForecast:
        """Return the forecast or, of a finer one, the levels nearest to the forecast hubs' 23."""
        if len(levels := self.columns_by_level) <= _MAX_VIEWED_LEVELS:
            return self
        return self.select_levels({min(levels, key=lambda q: abs(q - x)) for x in _HUB_LEVELS})

    def share_levels(self, other: QuantileForecast) -> QuantileForecast:
        """Return the forecast on the levels that `other` has too, row by row."""
        if other.presence is None:
            is_subset = self.columns_by_level.keys() <= other.columns_by_level.keys()
            if is_subset or self.presence is None:
                return self if is_subset else self.select_levels(other.columns_by_level)
        shared = self.select_levels(other.columns_by_level)
        if not (columns := dict(shared.columns_by_level)):
            return shared
        if other.presence is not None:
            is_absent = to_expr(other.presence).is_null()
            for level in other.optional_levels & columns.keys():
                is_shared = is_absent | to_expr(other.columns_by_level[level]).is_not_null()
                columns[level] = pl.when(is_shared).then(to_expr(columns[level]))
        own = shared.columns_by_level.values() if self.presence is None else [self.presence]
        has_level = pl.any_horizontal(to_expr(c).is_not_null() for c in columns.values())
        presence = pl.when(is_present(*map(to_expr, own)) & has_level).then(1.0)
        return replace(shared, columns_by_level=frozendict(columns), presence=presence)


@dataclass(frozen=True, eq=False)
class SampleForecast:
    """Draws from each row's distribution: one List or Array column, or a column for each draw."""

    samples: tuple[Column, ...]
    statistics: frozendict[str, str] = frozendict()
    """The column of each statistic, where those are stored."""

    def get_statistic(self, name: str, actual: Column | None = None) -> Column:
        """Return one of `samples.STATISTICS` for each row."""
        if name in self.statistics:
            return self.statistics[name]
        actuals = pl.lit(0.0) if actual is None else with_float_columns([actual], lambda x: x[0])
        value = build_sample_statistics(self.samples, actuals, [name]).struct.field(name)
        first = to_expr(self.samples[0]).meta.output_name(raise_if_undetermined=False)
        return value.alias(first or "samples")

    @property
    def point_column(self) -> Column:
        """The median."""
        return self.get_statistic("median")

    @property
    def columns(self) -> list[Column]:
        """The column that is null where the forecast is."""
        return [self.point_column]

    required_columns = columns

    def to_quantiles(self, levels: Iterable[float] = _SAMPLE_LEVELS) -> QuantileForecast:
        """Return the samples' quantiles at `levels`."""
        return QuantileForecast(
            frozendict(
                (q, self.point_column if q == 0.5 else build_sample_quantile(self.samples, q))
                for q in sorted(levels)
            )
        )


type Model = PointPrediction | QuantileForecast | SampleForecast


def get_central_column(model: Model) -> Column:
    """Return the point prediction of `model` or, without one, its middle quantile."""
    point = model.point_column
    if point is None and isinstance(model, QuantileForecast):
        return model.columns[len(model.columns_by_level) // 2]
    assert point is not None
    return point


@dataclass(frozen=True)
class Backtest:
    """The roles of a forecast's rows. A window is one series at one cutoff."""

    series: tuple[str, ...] = ()
    cutoff: str | None = None
    averages_series: bool = False
    """Whether a metric is the mean of its values in each window."""
    forecast_date: str | None = None
    """The cutoff, or the column of a forecast hub that acts as one."""
    forecast_date_count: int = 0
    has_derived_horizon: bool = False
    season: int | None = None
    """The lag of the scales, if there is a history."""
    unscaled_series: Mapping[str, tuple[str, ...]] = frozendict()
    """By reason, the series that have a window without a scale."""

    @property
    def origin(self) -> str | None:
        """The column of the forecasts' dates, if there are enough of them to be sampling units."""
        return self.forecast_date if self.forecast_date_count >= _MIN_ORIGIN_COUNT else None

    @property
    def has_history(self) -> bool:
        """Whether each window has scales."""
        return self.season is not None

    @property
    def window_names(self) -> list[str]:
        """The columns that identify a window."""
        return [*self.series, *([] if self.cutoff is None else [self.cutoff])]

    def describe_average(self) -> str:
        """Return how metrics treat the series, as a clause."""
        if not self.averages_series:
            return "metrics pool the rows of all series"
        window = "series" if self.cutoff is None else "series and cutoff"
        return f"metrics are computed for each {window}, then averaged"

    def describe_unscaled(self) -> list[str]:
        """Return a sentence for each reason for which some series have no scale."""
        scope = " at some cutoff" if self.cutoff else ""
        return [
            f"Scaled metrics leave out {len(names):,} series{scope}"
            f", with {reason}: {format_names(names)}."
            for reason, names in self.unscaled_series.items()
            if names
        ]


@dataclass(frozen=True, eq=False)
class SavedContents:
    """What saved states hold in place of rows."""

    metrics: Mapping[str, Any]
    """The `Metric` objects, by output name."""
    default_names: tuple[str, ...]
    """The metrics that `evaluate` gives unless asked for others."""
    key_names: tuple[str, ...]
    input_names: tuple[str, ...]
    """The columns that hold only whether an input is null, 0 or finite."""
    every: str | float | None
    scopes: Mapping[str, str] = frozendict()
    """Where states have the same rows for different models: by model, a column that is null on
    the cells that repeat its rows."""
    repeat_count: float = 1

    def build_error(self, subject: str) -> InputError:
        """Return the error that `subject`, which ends in its verb, is not among the contents."""
        keys = f"the keys {format_names(self.key_names)}" if self.key_names else "no key"
        period = "" if self.every is None else f", every {self.every}"
        return InputError(
            f"{subject} not in the saved state. It has the metrics {format_names(self.metrics)} by "
            f"{keys}{period}. Audit the rows, or save the state again with more metrics= or by=."
        )


@dataclass(frozen=True, eq=False)
class Roles:
    """What each column means. Without `actual`, the models' columns are errors."""

    actual: Column | None
    models: Mapping[str, Model]
    weight: Column | None = None
    cluster: Column | None = None
    time: Column | None = None
    fold: tuple[str, ...] = ()
    weight_factor: pl.Expr | None = None
    """A further weight. A saved state holds `weight` only inside its sums, so this stays apart."""
    is_independent: bool = False
    detects_series: bool = True
    backtest: Backtest = Backtest()
    saved: SavedContents | None = None

    @property
    def default_metrics(self) -> Mapping[str, Any] | None:
        """The metrics that `evaluate` gives, by name, if the source of the data fixes them."""
        saved = self.saved
        return None if saved is None else {n: saved.metrics[n] for n in saved.default_names}

    @property
    def available_metrics(self) -> list[Any] | None:
        """The metrics that the source of the data can answer for, or None for all."""
        return None if self.saved is None else list(self.saved.metrics.values())

    def has_metric(self, metric: Any) -> bool:
        """Return whether `metric` is among `available_metrics`."""
        available = self.available_metrics
        return available is None or any(map(metric.is_equivalent, available))

    def get_scope(self, name: str) -> str | None:
        """Return the column that is null where the source repeats the rows of the model `name`."""
        return self.saved.scopes.get(name) if self.saved else None

    @property
    def numeric_columns(self) -> list[Column]:
        """The actual, the weight and every model's columns."""
        shared = [column for column in (self.actual, self.weight) if column is not None]
        return [*shared, *(column for model in self.models.values() for column in model.columns)]

    @property
    def columns(self) -> list[Column]:
        """Every column that has a role."""
        backtest, samples = self.backtest, self.sample_forecasts.values()
        return [
            *self.numeric_columns,
            *(c for c in (self.cluster, self.time, backtest.forecast_date) if c is not None),
            *self.fold,
            *backtest.window_names,
            *HISTORY_SCALES * backtest.has_history,
            *(self.saved.input_names if self.saved else ()),
            *(c for model in samples for c in (*model.samples, *model.statistics.values())),
        ]

    @property
    def root_names(self) -> set[str]:
        """The names of the columns that the roles read."""
        nested = ([c] if isinstance(c, str) else c.meta.root_names() for c in self.columns)
        return {name for names in nested for name in names}

    @property
    def unsegmented_names(self) -> set[str]:
        """The columns whose role keeps them from being segments by default."""
        return self.root_names - set(self.backtest.series)

    @property
    def point_columns(self) -> dict[str, Column]:
        """Each model's point prediction, for the models that have one."""
        points = {name: model.point_column for name, model in self.models.items()}
        return {name: point for name, point in points.items() if point is not None}

    @property
    def forecasts(self) -> dict[str, QuantileForecast]:
        """The models that are quantile forecasts."""
        return {n: m for n, m in self.models.items() if isinstance(m, QuantileForecast)}

    @property
    def sample_forecasts(self) -> dict[str, SampleForecast]:
        """The models that are sample forecasts."""
        return {n: m for n, m in self.models.items() if isinstance(m, SampleForecast)}

    @property
    def quantile_views(self) -> dict[str, QuantileForecast]:
        """Of each quantile or sample forecast, few enough quantiles to list."""
        return {
            name: model.to_quantiles() if isinstance(model, SampleForecast) else model.thin_levels()
            for name, model in self.models.items()
            if not isinstance(model, PointPrediction)
        }

    def build_prediction_mask(self) -> pl.Expr:
        """Return whether any model predicted a row."""
        columns = (to_expr(column) for model in self.models.values() for column in model.columns)
        return pl.any_horizontal(column.is_not_null() for column in columns)

    def get_model(self, name: str, parameter: str) -> Model:
        """Return the model `name`, which the caller passed as `parameter`."""
        if name not in self.models:
            raise InputError(
                f'No {parameter} named "{name}". The models are {format_names(self.models)}.'
            )
        return self.models[name]

    def with_models(self, models: Mapping[str, Model]) -> Roles:
        """Return the same roles for other `models`."""
        return replace(self, models=models)

    def validate_columns(self, schema: pl.Schema) -> None:
        """Raise InputError unless every role's column is in `schema` with a valid dtype."""
        for column in self.numeric_columns:
            resolve_float(schema, column)
        if self.cluster is not None:
            resolve_column(schema, self.cluster)
            if self.is_independent:
                raise InputError("cluster= contradicts independent=True. Pass only one of them.")
        for role, time in [("time", self.time), ("cutoff", self.backtest.cutoff)]:
            if time is None:
                continue
            name, dtype = resolve_column(schema, time)
            if not (is_date_dtype(dtype) or dtype.is_numeric()):
                raise InputError(
                    f'The {role} column "{name}" is a {dtype.base_type()}, not a date or a '
                    f'number. Parse it first: pl.col("{name}").str.to_datetime().'
                )
