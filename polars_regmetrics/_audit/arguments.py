"""Resolves the arguments of `audit` against a table's schema."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from polars_regmetrics._core.columns import Column, Columns, combine_columns, list_columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.quantile_names import list_quantile_columns, parse_quantile_name
from polars_regmetrics._core.roles import (
    Backtest,
    Model,
    PointPrediction,
    QuantileForecast,
    SampleForecast,
)
from polars_regmetrics._core.schema import expand_column, resolve_names
from polars_regmetrics._expr.namespace import ForecastNamespace

type ModelLike = Column | ForecastNamespace
type Models = ModelLike | Sequence[ModelLike] | Mapping[str, ModelLike]
type ModelEntries = list[tuple[str | None, ModelLike]]


def list_entries(models: Models) -> ModelEntries:
    """Return each of `models` with its name, if it was given one."""
    if isinstance(models, Mapping):
        return [(str(name), model) for name, model in models.items()]
    if isinstance(models, str | pl.Expr | ForecastNamespace):
        return [(None, models)]
    return [(None, model) for model in models]


class RoleArguments(NamedTuple):
    """The arguments of `audit` that refer to columns, as the caller gave them."""

    actual: Any
    predicted: Any
    error: Any
    weight: Any
    cluster: Any
    fold: Any
    time: Any
    series: Any
    cutoff: Any
    model: Any
    quantile_level: Any
    sample_id: Any
    keys: Any

    @property
    def entries(self) -> ModelEntries:
        """The models, each with its name if it was given one."""
        return list_entries(self.error if self.predicted is None else self.predicted)

    @property
    def long_index(self) -> dict[str, Column | None]:
        """The columns that tell the rows of one forecast apart in a long table."""
        return {name: getattr(self, name) for name in ("model", "quantile_level", "sample_id")}

    @property
    def is_long(self) -> bool:
        """Whether the table is a long one."""
        return any(column is not None for column in self.long_index.values())

    def check_consistency(self, *, has_actuals: bool) -> None:
        """Raise InputError if the arguments contradict each other or `has_actuals`."""
        has_actual = self.actual is not None
        if not has_actual == (self.predicted is not None) == (self.error is None):
            raise InputError(
                'Name either actual and predicted, as in actual="y", predicted="pred", '
                'or the error alone, as in error="err".'
            )
        distribution = [c for c in (self.quantile_level, self.sample_id) if c is not None]
        if not has_actual and (
            distribution or any(isinstance(e, ForecastNamespace) for _, e in self.entries)
        ):
            raise InputError(
                'A quantile or sample forecast needs actuals: actual="y", predicted=...'
            )
        if len(distribution) > 1:
            raise InputError("quantile_level= contradicts sample_id=. Pass only one of them.")
        if has_actuals and not (has_actual and list_columns(self.keys)):
            raise InputError(
                'actuals= needs its column in actual=, and the columns to join on in keys=["id"].'
            )
        is_backtest = self.series is not None or self.cutoff is not None
        if self.keys is not None and not (self.is_long or has_actuals or is_backtest):
            raise InputError(
                "keys= is for a long table, a backtest or a join. Name model=, quantile_level=, "
                "sample_id=, series= or actuals=."
            )


def _build_model(schema: pl.Schema, column: Column, interval_level: float | None) -> Model:
    """Return the model of `column`, with any columns such as "ets-lo-80" as its quantiles."""
    if not isinstance(column, str):
        return PointPrediction(column)
    quantiles = list_quantile_columns(schema, column, interval_level)
    if not quantiles and (parsed := parse_quantile_name(column)) and parsed[1] == 0.5:
        quantiles = list_quantile_columns(schema, parsed[0])
    if not quantiles.keys() - {0.5}:
        return PointPrediction(column if column in schema else quantiles.get(0.5, column))
    point = column if column in schema else None
    # The point forecast stands in for a missing median.
    if point is not None and quantiles.setdefault(0.5, point) == point:
        point = None
    return QuantileForecast(frozendict(sorted(quantiles.items())), point)


def _group_quantiles(
    schema: pl.Schema, columns: Mapping[str, Column], interval_level: float | None
) -> dict[str, Column]:
    """Return the `columns` that a selector matched, with one model for each set of quantiles."""
    if len(columns) == 1:
        return dict(columns)
    models = {}
    for name, column in columns.items():
        parsed = parse_quantile_name(name) if isinstance(column, str) else None
        has_median = parsed and 0.5 in list_quantile_columns(columns, parsed[0])
        is_grouped = parsed and (has_median or parsed[0] in columns)
        models[parsed[0] if parsed and is_grouped else name] = column
    models = {name: columns.get(name, name) for name in models}
    for name in sorted(models, key=lambda name: name[0].isdigit()):
        if name in models:
            for quantile in list_quantile_columns(schema, name, interval_level).values():
                if quantile != name:
                    models.pop(quantile, None)
    return models


def exclude_names(entries: ModelEntries, names: Collection[str]) -> ModelEntries:
    """Return `entries` in which no selector matches one of `names`."""

    def restrict_selector(model: ModelLike) -> ModelLike:
        if not (names and isinstance(model, pl.Expr) and model.meta.is_column_selection()):
            return model
        if model.meta.root_names():
            return model  # It names its columns.
        return model.meta.as_selector() - pl.selectors.by_name(names, require_all=False)

    return [(label, restrict_selector(model)) for label, model in entries]


def resolve_models(
    schema: pl.Schema, entries: ModelEntries, interval_level: float | None, *, has_quantiles: bool
) -> dict[str, Model]:
    """Return the models of `entries` by name. `has_quantiles` says to look for their quantiles."""
    models: dict[str, Model] = {}
    for label, entry in entries:
        expanded: Mapping[str, Model]
        if not isinstance(entry, ForecastNamespace):
            name = entry if label is None and isinstance(entry, str) else label
            columns = expand_column(schema, entry) if name is None else {name: entry}
            expanded = {name: PointPrediction(column) for name, column in columns.items()}
            if has_quantiles:
                expanded = {
                    name: _build_model(schema, column, interval_level)
                    for name, column in _group_quantiles(schema, columns, interval_level).items()
                }
        elif isinstance(entry.model, SampleForecast):
            samples = {
                n: c for x in entry.model.samples for n, c in expand_column(schema, x).items()
            }
            name = next(iter(samples)) if len(samples) == 1 else "samples"
            expanded = {label or name: SampleForecast(tuple(samples.values()))} if samples else {}
        else:
            expanded = {label or "quantiles": entry.model}
        for name, model in expanded.items():
            if name in models:
                raise InputError(
                    f'Two models are named "{name}". Name them: predicted={{"a": ..., "b": ...}}.'
                )
            models[name] = model
    if not models:
        raise InputError("No column was given or matched as a model. Name at least one.")
    if interval_level is not None and all(isinstance(m, PointPrediction) for m in models.values()):
        name = next(iter(models))
        raise InputError(
            f'interval_level={interval_level} needs columns such as "{name}_lower" and '
            f'"{name}_upper". Name other bounds with prm.quantiles (--quantile).'
        )
    return models


def list_names(*entries: object) -> tuple[str, ...]:
    """Return the columns among `entries` that are given by name, except those of samples."""
    nested = (e.model.columns if isinstance(e, ForecastNamespace) else [e] for e in entries)
    return tuple(dict.fromkeys(c for columns in nested for c in columns if isinstance(c, str)))


def resolve_name(schema: pl.Schema, parameter: str, column: Column | None) -> str | None:
    """Return the name of one optional `column`."""
    if len(names := resolve_names(schema, parameter, column)) > 1:
        raise InputError(f"{parameter}= takes one column, not {list(names)}.")
    return names[0] if names else None


def resolve_cluster(schema: pl.Schema, cluster: Columns) -> Column | None:
    """Return the one key that the columns in `cluster` form."""
    columns = {
        n: c for each in list_columns(cluster) for n, c in expand_column(schema, each).items()
    }
    if len(columns) < 2:
        return next(iter(columns.values()), None)
    return combine_columns(list(columns.values())).alias(", ".join(columns))


def resolve_backtest(
    schema: pl.Schema, series: Columns, cutoff: Column | None, average: str | None
) -> Backtest:
    """Return the roles of a backtest, which are empty for an ordinary table."""
    if average not in (None, "series", "rows"):
        raise InputError(f'average must be "series" or "rows", not {average!r}.')
    names = resolve_names(schema, "series", series)
    if average == "series" and not names:
        raise InputError('average="series" needs series=, the columns that identify a series.')
    return Backtest(
        names, resolve_name(schema, "cutoff", cutoff), bool(names) and average != "rows"
    )
