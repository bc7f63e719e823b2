"""Pivots a long table, with a row for each model, quantile or sample, to one per forecast."""

import logging
from collections.abc import Sequence

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, format_key, format_names
from polars_regmetrics._core.roles import (
    HORIZON,
    Model,
    PointPrediction,
    QuantileForecast,
    Roles,
    SampleForecast,
)
from polars_regmetrics._io.preparation import identity
from polars_regmetrics._io.preparation.long_rows import (
    LEVEL,
    MODEL,
    VALUE,
    LongLayout,
    read_long_rows,
)

_KEY = "§forecast"
_MAX_MODEL_COLUMNS = 20_000


def list_value_names(roles: Roles) -> tuple[list[str], list[str]]:
    """Return the columns of the actual and the weight, and those of the predictions."""
    shared = (c for c in (roles.actual, roles.weight) if c is not None)
    predictions = (c for model in roles.models.values() for c in model.columns)
    first, second = (
        list(dict.fromkeys(name for c in columns for name in to_expr(c).meta.root_names()))
        for columns in (shared, predictions)
    )
    return first, second


def _choose_keys(
    forecasts: pl.DataFrame, actuals: pl.DataFrame, roles: Roles, layout: LongLayout
) -> list[str]:
    shared, predicted = list_value_names(roles)
    values = {*shared, *predicted, *layout.index_names, MODEL, LEVEL, VALUE}
    names = [name for name in forecasts.columns if name not in values]
    required = {*layout.keys, *roles.root_names, HORIZON}
    if layout.keys and not layout.is_joined:
        return [name for name in names if name in required]
    if any(forecasts[name].has_nulls() for name in shared) and not layout.is_joined:
        # Without the actuals, nothing else would show that these tell two targets apart.
        required |= {name for name in names if actuals[name].count()}
    keys = identity.select_keys(
        forecasts,
        [name for name in names if name in required],
        [name for name in names if name not in required],
        [MODEL, LEVEL],
        shared,
    )
    if layout.sample_id is not None and len(keys) < len(names):
        # Samples that are numbered through the whole table are unique without any key.
        sizes = forecasts.group_by(MODEL, *map(to_expr, keys)).len("§rows")["§rows"]
        if (
            forecasts.n_unique([MODEL, LEVEL])
            > sizes.to_numpy().max() * forecasts[MODEL].n_unique()
        ):
            return names
    return [name for name in names if name in keys]


def _match_actuals(
    actuals: pl.DataFrame, forecasts: pl.DataFrame, keys: Sequence[str]
) -> pl.DataFrame:
    """Return `actuals` once for each forecast, by the `keys` that they have. Others stay."""
    names = [name for name in keys if actuals[name].count()]
    if not names or len(names) == len(keys):
        return actuals
    others = [name for name in keys if name not in names]
    targets = forecasts[list(keys)].unique()
    return actuals.drop(others).join(targets, names, "left", nulls_equal=True)[actuals.columns]


def pivot_forecasts(
    table: pl.DataFrame, roles: Roles, layout: LongLayout
) -> tuple[pl.DataFrame, dict[str, Model]]:
    """Return a row for each forecast, with the columns of the models.

    The actual and the weight must have one value for each. Other columns are kept where they do.
    """
    forecasts, actuals = read_long_rows(table, roles, layout)
    if not (keys := _choose_keys(forecasts, actuals, roles, layout)):
        raise InputError("No column identifies a forecast. Add one, such as an id, to the table.")
    rows = forecasts
    if not layout.is_joined:
        rows = pl.concat([forecasts, _match_actuals(actuals, forecasts, keys)])
    wide = rows.select(map(to_expr, keys)).unique().sort(keys, nulls_last=True).with_row_index(_KEY)
    rows = rows.join(wide, on=keys, nulls_equal=True, maintain_order="left")
    forecasts = rows.head(forecasts.height)
    if (is_duplicate := forecasts[_KEY, MODEL, LEVEL].is_duplicated()).any():
        raise identity.build_duplicate_error(
            forecasts.filter(is_duplicate)[[*keys, *layout.index_names]],
            "or name the column that tells them apart in keys=, as quantile_level= or sample_id=",
        )
    if forecasts[MODEL].n_unique() > 1 and forecasts[_KEY, MODEL].unique()[_KEY].is_unique().all():
        logging.getLogger("polars_regmetrics").warning(
            "No two models have a forecast for the same %s, so they cannot be compared. For an "
            "A/B test, omit model= and pass its column to split_gap.",
            format_names(keys),
        )
    shared, predicted = list_value_names(roles)
    used_names = {*keys, *layout.index_names, *predicted}
    others = [name for name in table.columns if name not in used_names or name in shared]
    wide = wide.hstack(_collapse_columns(rows, keys, others, shared)).drop(_KEY)
    models, columns = _build_model_columns(
        forecasts[_KEY, MODEL, LEVEL, VALUE], layout, wide.height
    )
    if layout.is_joined:
        actuals = actuals.join(wide, layout.keys, "anti")[wide.columns]
        return pl.concat([wide.hstack(columns), actuals], how="diagonal"), models
    return wide.hstack(columns), models


def _collapse_columns(
    rows: pl.DataFrame, keys: Sequence[str], names: Sequence[str], shared_names: Sequence[str]
) -> list[pl.Series]:
    """Return the one value for each key of those `names` that have one."""
    columns, every_key = [], pl.DataFrame({_KEY: rows[_KEY].unique().sort()})
    for name in names:
        pairs = rows[[_KEY, name]].drop_nulls().unique()
        if pairs[_KEY].is_unique().all():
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
        forecasts = forecasts.group_by(MODEL, _KEY).agg(VALUE).with_columns(**{LEVEL: None})
    if (count := forecasts.n_unique([MODEL, LEVEL])) > _MAX_MODEL_COLUMNS:
        raise InputError(
            f"{format_names(layout.index_names)} have {count:,} distinct values, and the limit is "
            f"{_MAX_MODEL_COLUMNS:,}. Check that model= names the column of the models' names."
        )
    by_model: dict[str, dict[float | None, pl.Series]] = {}
    parts = forecasts.sort(MODEL, LEVEL).partition_by(MODEL, LEVEL, as_dict=True)
    for index, ((name, level), part) in enumerate(parts.items()):
        positions = pl.Series([None], dtype=pl.UInt32).new_from_index(0, key_count)
        positions.scatter(part[_KEY], pl.int_range(part.height, dtype=pl.UInt32, eager=True))
        column = part[VALUE].gather(positions).alias(f"§{index} {name}")
        by_model.setdefault(name, {})[level] = column
    models: dict[str, Model] = {}
    for name, by_level in by_model.items():
        if layout.sample_id is not None:
            models[name] = SampleForecast((by_level[None].name,))
        elif by_level.keys() == {None}:
            models[name] = PointPrediction(by_level[None].name)
        else:
            models[name] = _build_forecast(by_level)
    return models, [column for by_level in by_model.values() for column in by_level.values()]


def _build_forecast(by_level: dict[float | None, pl.Series]) -> QuantileForecast:
    """Return the forecast of `by_level`, filling in its point forecast and its median in place."""
    if None in by_level and not by_level[None].count():
        del by_level[None]
    if None in by_level and 0.5 in by_level:
        by_level[None] = by_level[None].fill_null(pl.lit(by_level[0.5]))
    elif None in by_level:
        by_level[0.5] = by_level.pop(None)
    columns = sorted((q, column.name) for q, column in by_level.items() if q is not None)
    return QuantileForecast(frozendict(columns), by_level[None].name if None in by_level else None)
