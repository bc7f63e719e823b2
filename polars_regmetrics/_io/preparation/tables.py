"""From a table and the arguments of `audit` to the wide table and its roles."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import HORIZON, Roles, SampleForecast
from polars_regmetrics._core.samples import STATISTICS, build_sample_statistics
from polars_regmetrics._core.schema import is_date_dtype, resolve_column, resolve_float
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._io.preparation import backtests
from polars_regmetrics._io.preparation.backtests import HistorySource
from polars_regmetrics._io.preparation.identity import check_unique_forecasts
from polars_regmetrics._io.preparation.long_format import list_value_names, pivot_forecasts
from polars_regmetrics._io.preparation.long_rows import LongLayout
from polars_regmetrics._io.preparation.timeline import cast_time

_ORIGIN_NAME = re.compile(r"(?i)forecast|origin|reference|cutoff|issue|made|as.?of|predict|run|fit")


def prepare_table(
    source: TableSource,
    roles: Roles,
    layout: LongLayout | None,
    key_names: Sequence[str],
    history: HistorySource | None,
) -> tuple[TableSource, Roles]:
    """Return the table with a column for all that the models and the backtest's roles imply."""
    source = source.with_key_columns([*roles.backtest.series, *key_names])
    if source.needs_conversion:
        source = TableSource(source.convert_columns(source.schema.names()))
    if layout is not None:
        source, roles = _pivot_table(source, roles, layout)
    source, roles = _add_sample_statistics(source, roles)
    backtest, time = roles.backtest, backtests.find_time(source.schema, roles)
    if history is not None and roles.actual is None:
        raise InputError("history needs actual= and predicted=, instead of error=.")
    has_dates = any(
        is_date_dtype(t) for name, t in source.schema.items() if name != backtest.cutoff
    )
    if history is not None or (backtest.cutoff is not None and has_dates):
        time = backtests.require_time(source.schema, roles)
    if backtest.cutoff is not None:
        cutoffs = source.frame.lazy().select(to_expr(backtest.cutoff).drop_nulls().n_unique())
        backtest = replace(
            backtest,
            forecast_date=backtest.cutoff,
            forecast_date_count=cutoffs.collect().item(),
            has_derived_horizon=time is not None and HORIZON not in source.schema,
        )
        roles = replace(roles, time=backtest.cutoff if time is None else time, backtest=backtest)
        roles.validate_columns(source.schema)
    if time is None or not (backtest.window_names or history):
        return source, roles
    dated_roles = replace(roles, time=time)
    if backtest.window_names:
        other_names = [n for n in source.schema if n not in roles.root_names and n[:1] != "§"]
        fix = "or name the column that tells them apart in keys=, in series= or as cutoff="
        check_unique_forecasts(source.frame, dated_roles, key_names, other_names, fix)
    if history is None and not backtest.has_derived_horizon:
        return source, roles
    return _add_calendar_columns(source, dated_roles, history)


def _add_calendar_columns(
    source: TableSource, roles: Roles, history: HistorySource | None
) -> tuple[TableSource, Roles]:
    """Add the scales and the horizon, which count the steps of one calendar."""
    timeline = backtests.build_timeline(source.frame, roles)
    if history is None:
        calendar = timeline.infer_calendar()
    else:
        series, windows = backtests.list_windows(source.frame, roles)
        rows = backtests.open_history(history, roles, timeline, series, windows)
        calendar, blocks = rows.read_calendar(timeline)
        source, roles = backtests.add_scales(
            source,
            roles,
            windows,
            blocks,
            rows,
            timeline=timeline,
            calendar=calendar,
            season=history.season,
        )
        source.paths = [*source.paths, *history.source.paths]
    if roles.backtest.has_derived_horizon:
        source = backtests.add_horizon(source, roles, timeline.compute_horizons(calendar))
    return source, roles


def _pivot_table(
    source: TableSource, roles: Roles, layout: LongLayout
) -> tuple[TableSource, Roles]:
    value_names = {*chain(*list_value_names(roles)), layout.quantile_level, layout.sample_id}
    table = source.collect_rows([name for name in source.schema if name not in value_names])
    wide, models = pivot_forecasts(table, roles, layout)
    roles = _infer_origin(wide, roles.with_models(models))
    if not layout.is_joined:
        wide = _drop_past_actuals(wide, roles)
    pivoted = TableSource(wide)
    pivoted.paths = source.paths
    return pivoted, roles


def _infer_origin(wide: pl.DataFrame, roles: Roles) -> Roles:
    """Of a forecast hub's two dates, take the date of the forecast as an origin."""
    names = [name for name, dtype in wide.schema.items() if is_date_dtype(dtype)]
    if len(names) == 2 and roles.backtest.cutoff is None:
        for origin, time in (names, names[::-1]):
            is_named = isinstance(roles.time, str) and roles.time == time
            dates = wide.select(to_expr(name).cast(pl.Date) for name in (origin, time)).drop_nulls()
            # A customer's date of birth is never later either, but few rows share it.
            is_origin = _ORIGIN_NAME.search(origin) or 2 * dates.n_unique() <= dates.height
            if (
                (roles.time is None or is_named)
                and is_origin
                and (dates[origin] <= dates[time]).all()
            ):
                count = wide[origin].drop_nulls().n_unique()
                backtest = replace(roles.backtest, forecast_date=origin, forecast_date_count=count)
                return replace(roles, time=time, backtest=backtest)
    return roles


def _drop_past_actuals(wide: pl.DataFrame, roles: Roles) -> pl.DataFrame:
    """Drop the rows with only an actual from before any forecast was made, which are a history."""
    name = roles.backtest.cutoff or roles.backtest.forecast_date
    if name is None or (time := backtests.find_time(wide.schema, roles)) is None:
        return wide
    dtype = resolve_column(wide.schema, time)[1]
    origin = cast_time(to_expr(name), wide.schema[name], dtype, f'cutoff="{name}"')
    is_past = origin.is_null() & (to_expr(time) <= origin.min())
    return wide.remove(is_past & ~roles.build_prediction_mask())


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
