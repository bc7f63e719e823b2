"""Pivots a long table, with a row for each model, quantile or sample, to one per forecast."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, format_key, format_names
from polars_regmetrics._core.roles import (
    Model,
    PointPrediction,
    QuantileForecast,
    SampleForecast,
)
from polars_regmetrics._core.schema import resolve_float

_KEY, _MODEL, _LEVEL, _VALUE = "§forecast", "§model", "§level", "§value"
_MAX_MODEL_COLUMNS = 20_000


@dataclass(frozen=True)
class LongLayout:
    """The columns that tell apart the rows of one forecast, and the `keys` that identify that."""

    model: str | None
    quantile_level: str | None
    sample_id: str | None
    keys: Sequence[str] | None

    @property
    def index_names(self) -> list[str]:
        """The columns whose values become columns of the wide table."""
        return [n for n in (self.model, self.quantile_level, self.sample_id) if n is not None]


def pivot_forecasts(
    rows: pl.DataFrame,
    layout: LongLayout,
    predicted: pl.Expr,
    keys: Sequence[str],
    shared_names: Sequence[str],
) -> tuple[pl.DataFrame, dict[str, Model]]:
    """Return a row for each of the `keys`, with the columns of the models.

    `shared_names`, such as the actual, must have one value for each key. The other columns are kept
    where they do.
    """
    if not keys:
        raise InputError("No column identifies a forecast. Add one, such as an id, to the table.")
    name = predicted.meta.output_name()
    model = pl.lit(name) if layout.model is None else to_expr(layout.model).cast(pl.String)
    level: pl.Expr = pl.lit(None, pl.Float64)
    if layout.quantile_level is not None:
        level = resolve_float(rows.schema, layout.quantile_level)
        is_single = rows.schema[layout.quantile_level] == pl.Float32
        level = level.round(6 if is_single else 9).fill_nan(None)
    elif layout.sample_id is not None:
        level = to_expr(layout.sample_id)
    wide = rows.select(map(to_expr, keys)).unique().sort(keys, nulls_last=True).with_row_index(_KEY)
    rows = rows.join(wide, on=keys, nulls_equal=True, maintain_order="left")
    forecasts = rows.select(_KEY, **{_MODEL: model, _LEVEL: level, _VALUE: predicted})
    is_forecast = forecasts[_MODEL].is_not_null()
    if not is_forecast.any():
        raise InputError(f'No row has a model in "{layout.model}", so there is no forecast.')
    is_duplicate = forecasts.drop(_VALUE).is_duplicated() & is_forecast
    if is_duplicate.any():
        key = format_key(rows.filter(is_duplicate)[[*keys, *layout.index_names]])
        raise InputError(
            f"There are several forecasts for {key}. Remove the duplicates, add the column that "
            "tells them apart to keys=, or name it as quantile_level= or sample_id=."
        )
    used_names = {*keys, *layout.index_names, *predicted.meta.root_names(), _KEY}
    others = [column for column in rows.columns if column not in used_names]
    wide = wide.hstack(_collapse_columns(rows, keys, others, shared_names))
    forecasts = forecasts.filter(is_forecast)
    if (
        forecasts[_MODEL].n_unique() > 1
        and forecasts[_KEY, _MODEL].unique()[_KEY].is_unique().all()
    ):
        logging.getLogger("polars_regmetrics").warning(
            "No two models have a forecast for the same %s, so they cannot be compared. If one of "
            "those columns belongs to a model, name the others in keys=.",
            format_names(keys),
        )
    models, columns = _build_model_columns(forecasts, layout, wide.height)
    wide = wide.hstack(columns).filter(pl.col(_KEY).is_in(forecasts[_KEY].unique().implode()))
    _warn_about_partial_levels(wide, models)
    return wide.drop(_KEY), models


def _collapse_columns(
    rows: pl.DataFrame, keys: Sequence[str], names: Sequence[str], shared_names: Sequence[str]
) -> list[pl.Series]:
    """Return the one value for each key of those `names` that have one."""
    columns = []
    for name in names:
        pairs = rows[[_KEY, name]].drop_nulls().unique()
        if pairs[_KEY].is_unique().all():
            every_key = pl.DataFrame({_KEY: rows[_KEY].unique().sort()})
            columns.append(every_key.join(pairs, _KEY, "left", maintain_order="left")[name])
        elif name in shared_names:
            conflicts = pairs.filter(pl.col(_KEY).is_duplicated())[_KEY].implode()
            key = format_key(rows.filter(pl.col(_KEY).is_in(conflicts))[list(keys)])
            raise InputError(
                f'Column "{name}" has conflicting values for {key}. Give one forecast\'s rows the '
                "same value, or add the column that tells them apart to keys=."
            )
    return columns


def _build_model_columns(
    forecasts: pl.DataFrame, layout: LongLayout, key_count: int
) -> tuple[dict[str, Model], list[pl.Series]]:
    """Return the models in the order of their names, and their columns."""
    if layout.sample_id is not None:
        forecasts = forecasts.group_by(_MODEL, _KEY).agg(_VALUE).with_columns(**{_LEVEL: None})
    elif (invalid := forecasts.filter(~pl.col(_LEVEL).is_between(0, 1, "none"))).height:
        raise InputError(
            f'quantile_level="{layout.quantile_level}" has the value {invalid[_LEVEL][0]:g}, '
            "expected one above 0 and below 1. Divide percentages by 100, and drop 0 and 1."
        )
    if (count := forecasts.n_unique([_MODEL, _LEVEL])) > _MAX_MODEL_COLUMNS:
        raise InputError(
            f"{format_names(layout.index_names)} have {count:,} distinct values, and the limit is "
            f"{_MAX_MODEL_COLUMNS:,}. Check that model= names the column of the models' names."
        )
    by_model: dict[str, dict[float | None, str]] = {}
    columns: list[pl.Series] = []
    parts = forecasts.sort(_MODEL, _LEVEL).partition_by(_MODEL, _LEVEL, as_dict=True)
    for (name, level), part in parts.items():
        positions = pl.Series([None], dtype=pl.UInt32).new_from_index(0, key_count)
        positions.scatter(part[_KEY], pl.int_range(part.height, dtype=pl.UInt32, eager=True))
        columns.append(part[_VALUE].gather(positions).alias(f"§{len(columns)} {name}"))
        by_model.setdefault(name, {})[level] = columns[-1].name
    models: dict[str, Model] = {}
    for name, by_level in by_model.items():
        quantiles = {level: column for level, column in by_level.items() if level is not None}
        if layout.sample_id is not None:
            models[name] = SampleForecast((by_level[None],))
        elif not quantiles:
            models[name] = PointPrediction(by_level[None])
        else:
            # A row without a level is a point forecast, which stands in for a missing median.
            quantiles = ({0.5: by_level[None]} if None in by_level else {}) | quantiles
            models[name] = QuantileForecast(frozendict(sorted(quantiles.items())))
    return models, columns


def _warn_about_partial_levels(wide: pl.DataFrame, models: dict[str, Model]) -> None:
    for name, model in models.items():
        if isinstance(model, QuantileForecast):
            is_null = [to_expr(column).is_null() for column in model.columns]
            is_partial = pl.any_horizontal(is_null) & ~pl.all_horizontal(is_null)
            if count := wide.select(is_partial.sum()).item():
                logging.getLogger("polars_regmetrics").warning(
                    '%s forecasts of "%s" lack some of its %d levels, so wis counts them as '
                    "unpredicted. Filter the table to the levels that they all have.",
                    *(f"{count:,}", name, len(is_null)),
                )
