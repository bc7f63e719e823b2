"""From a table and the arguments of `audit` to the wide table and its roles."""

from dataclasses import replace

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import PointPrediction, Roles, SampleForecast
from polars_regmetrics._core.samples import STATISTICS, build_sample_statistics
from polars_regmetrics._core.schema import is_date_dtype, resolve_float
from polars_regmetrics._io.sources import TableSource
from polars_regmetrics._preparation import backtests
from polars_regmetrics._preparation.backtests import HistorySource
from polars_regmetrics._preparation.long_format import LongLayout, pivot_forecasts


def prepare_table(
    source: TableSource, roles: Roles, layout: LongLayout | None, history: HistorySource | None
) -> tuple[TableSource, Roles]:
    """Return the table with a column for all that the models and the backtest's roles imply."""
    source = source.with_key_columns(roles.backtest.series)
    if source.needs_conversion:
        source = TableSource(source.convert_columns(source.schema.names()))
    if layout is not None:
        source, roles = _pivot_table(source, roles, layout)
    source, roles = _add_sample_statistics(source, roles)
    pairs, rows = None, None
    if roles.backtest.cutoff is not None:
        pairs, roles = backtests.list_cutoffs(source, roles)
    if history is not None:
        if roles.actual is None:
            raise InputError("history needs actual= and predicted=, instead of error=.")
        roles = replace(roles, time=backtests.resolve_time(source.schema, roles, is_required=True))
        series, windows = backtests.list_windows(source.frame, roles)
        rows = backtests.open_history(history, roles, series, windows)
        source, roles = backtests.add_scales(
            source, roles, windows, rows.iterate_blocks(), rows, history.season
        )
        source.paths = [*source.paths, *history.source.paths]
    return source if pairs is None else backtests.add_horizon(source, roles, pairs, rows), roles


def _pivot_table(
    source: TableSource, roles: Roles, layout: LongLayout
) -> tuple[TableSource, Roles]:
    model, *other_models = roles.models.values()
    if other_models or not isinstance(model, PointPrediction):
        raise InputError("A long table has one column of predictions. Name it alone in predicted=.")
    values = (c for c in (roles.actual, roles.weight) if c is not None)
    shared = [name for column in values for name in to_expr(column).meta.root_names()]
    value_names = {*shared, *layout.index_names, *to_expr(model.point_column).meta.root_names()}
    keys = layout.keys or [name for name in source.schema if name not in value_names]
    keys = list(dict.fromkeys([*keys, *sorted(roles.root_names - value_names)]))
    source = source.with_key_columns([*keys, *layout.index_names[: layout.model is not None]])
    predicted = resolve_float(source.schema, model.point_column)
    wide, models = pivot_forecasts(source.frame.lazy().collect(), layout, predicted, keys, shared)
    pivoted = TableSource(wide)
    pivoted.paths = source.paths
    return pivoted, _infer_origin(wide, roles.with_models(models))


def _infer_origin(wide: pl.DataFrame, roles: Roles) -> Roles:
    """Of a forecast hub's two dates, take the one that is never earlier as the time."""
    names = [name for name, dtype in wide.schema.items() if is_date_dtype(dtype)]
    if len(names) == 2 and roles.backtest.cutoff is None:
        for origin, time in (names, names[::-1]):
            is_named = isinstance(roles.time, str) and roles.time == time
            is_earlier = wide[origin].cast(pl.Date) <= wide[time].cast(pl.Date)
            if (roles.time is None or is_named) and is_earlier.all():
                count = wide[origin].n_unique()
                backtest = replace(roles.backtest, forecast_date=origin, forecast_date_count=count)
                return replace(roles, time=time, backtest=backtest)
    return roles


def _add_sample_statistics(source: TableSource, roles: Roles) -> tuple[TableSource, Roles]:
    """Store each sample forecast's statistics, so that its samples are sorted once."""
    models, structs = dict(roles.models), {}
    for index, (name, model) in enumerate(roles.models.items()):
        if isinstance(model, SampleForecast):
            assert roles.actual is not None
            columns = frozendict({statistic: f"§{statistic}{index}" for statistic in STATISTICS})
            models[name], actual = (
                replace(model, statistics=columns),
                resolve_float(source.schema, roles.actual),
            )
            struct = build_sample_statistics(model.samples, actual, STATISTICS)
            structs[f"§samples{index}"] = struct.struct.rename_fields(list(columns.values()))
    if structs:
        source = source.map_frames(
            lambda frame: frame.with_columns(**structs).unnest(list(structs))
        )
    return source, roles.with_models(models)
