"""A backtest summed to each level of a hierarchy."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import polars as pl

from polars_regmetrics._core.calendars import Calendar
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, format_key
from polars_regmetrics._core.roles import HORIZON, PointPrediction, Roles
from polars_regmetrics._core.schema import resolve_column, resolve_float
from polars_regmetrics._core.validity import has_nonzero_weight
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._io.preparation import backtests, scales
from polars_regmetrics._io.preparation.backtests import HistorySource
from polars_regmetrics._io.preparation.history import MAX_MATRIX_CELLS
from polars_regmetrics._io.preparation.identity import check_unique_forecasts


def _list_date_names(source: TableSource, roles: Roles) -> list[str]:
    """Return the column, if any, that tells apart the forecasts of one series and time."""
    name = roles.backtest.forecast_date or HORIZON
    return [name] if name in source.schema else []


def _fill_level_columns(source: TableSource, roles: Roles, names: Collection[str]) -> TableSource:
    """Give a row without a prediction, which may come from `actuals=`, its series' `names`."""
    is_predicted, series = roles.build_prediction_mask(), list(map(to_expr, roles.backtest.series))
    filled = [
        pl.when(is_predicted)
        .then(column)
        .otherwise(column.fill_null(column.first(ignore_nulls=True).over(series)))
        for column in map(to_expr, set(names) - set(roles.backtest.series))
    ]
    return TableSource(source.frame.with_columns(filled)) if filled else source


def _sum_level(
    source: TableSource, roles: Roles, names: Sequence[str]
) -> tuple[TableSource, Roles]:
    """Return the sums by `names`, cutoff and time. A sum is null if one of its terms is."""
    assert roles.time is not None
    time_name = resolve_column(source.schema, roles.time)[0]
    backtest = replace(roles.backtest, series=tuple(names))
    dates = _list_date_names(source, roles)
    keys = {name: to_expr(name) for name in (*names, *dates)} | {time_name: to_expr(roles.time)}
    points = {f"§point{i}": column for i, column in enumerate(roles.point_columns.values())}
    columns = {"§actual": roles.actual, "§weight": roles.weight, **points}
    values = {n: resolve_float(source.schema, c) for n, c in columns.items() if c is not None}
    rows = source.frame.lazy().select(**keys, **values)
    if roles.weight is not None:
        rows = rows.filter(has_nonzero_weight(pl.col("§weight")))
    if dates:
        # An actual that nothing forecast belongs to each forecast of its sum.
        is_undated, shared = to_expr(dates[0]).is_null(), [*names, time_name]
        forecasts = rows.remove(is_undated).select(map(to_expr, keys)).unique()
        undated = rows.filter(is_undated).drop(dates)
        dated = undated.join(forecasts, shared, "left", nulls_equal=True)
        rows = pl.concat([rows.remove(is_undated), dated], how="diagonal")
    table = rows.group_by(map(to_expr, keys)).agg(
        pl.when(pl.col(n).null_count() == 0).then(pl.col(n).sum()) for n in values
    )
    if not names:
        # The total is a series too, so that its cutoffs are averaged like those of the others.
        table, backtest = table.with_columns(**{"§total": 0}), replace(backtest, series=("§total",))
    level_roles = Roles(
        actual="§actual" if "§actual" in values else None,
        models=dict(zip(roles.point_columns, map(PointPrediction, points), strict=True)),
        weight="§weight" if "§weight" in values else None,
        time=time_name,
        is_independent=roles.is_independent,
        detects_series=roles.detects_series,
        backtest=backtest,
    )
    return TableSource(table.collect()), level_roles


def _list_parents(source: TableSource, series: pl.DataFrame, names: Sequence[str]) -> pl.Series:
    """Return the index of each of `series` among the sorted keys of the level `names`."""
    if not names:
        return pl.zeros(series.height, pl.UInt32, eager=True)
    columns = list(dict.fromkeys([*series.columns, *names]))
    members = source.frame.lazy().select(map(to_expr, columns)).unique().collect()
    members = members.sort(series.columns, nulls_last=True)
    if members.height > series.height:
        key = format_key(members[series.columns].filter(members[series.columns].is_duplicated()))
        raise InputError(
            f"The level {list(names)} has several values for {key}, so that series' history "
            "cannot be assigned to one. Use columns that are constant within a series."
        )
    parents = members[list(names)].unique().sort(names, nulls_last=True).with_row_index("§parent")
    return members.join(parents, names, "left", nulls_equal=True, maintain_order="left")["§parent"]


def iterate_levels(
    source: TableSource,
    roles: Roles,
    history: HistorySource | None,
    levels: Sequence[Sequence[str]],
) -> Iterator[tuple[TableSource, Roles]]:
    """Yield the table and the roles of each of `levels`."""
    if not roles.backtest.series:
        raise InputError("evaluate_levels needs series=, the columns that identify a series.")
    if not roles.point_columns:
        raise InputError("evaluate_levels sums point predictions. Add the quantile 0.5.")
    for name in (name for names in levels for name in names):
        resolve_column(source.schema, name)
    roles = replace(roles, time=backtests.require_time(source.schema, roles))
    fix = "filter the rows to one of them, or name the column that tells them apart in series="
    check_unique_forecasts(source.frame, roles, _list_date_names(source, roles), (), fix)
    source = _fill_level_columns(source, roles, [name for names in levels for name in names])
    timeline = backtests.build_timeline(source.frame, roles)
    if history is None:
        _check_shared_dates(timeline.infer_calendar(), timeline.targets, "The backtest")
        yield from (_sum_level(source, roles, names) for names in levels)
        return
    series, windows = backtests.list_windows(source.frame, roles)
    rows = backtests.open_history(history, roles, timeline, series, windows)
    calendar, blocks = rows.read_calendar(timeline)
    _check_shared_dates(calendar, timeline.targets, "The backtest")
    _check_shared_dates(calendar, rows.times, "history")
    cached_blocks = list(blocks) if series.height * len(rows.times) <= MAX_MATRIX_CELLS else None
    del blocks
    for names in levels:
        parents = _list_parents(source, series, names).to_numpy()
        sums = scales.sum_blocks(cached_blocks or rows.iterate_blocks(), parents, len(rows.times))
        level_source, level_roles = _sum_level(source, roles, names)
        windows = backtests.list_windows(level_source.frame, level_roles)[1]
        yield backtests.add_scales(
            level_source,
            level_roles,
            windows,
            sums,
            rows,
            timeline=timeline,
            calendar=calendar,
            season=history.season,
        )


def _check_shared_dates(calendar: Calendar, times: pl.Series, subject: str) -> None:
    """Raise InputError if two of the distinct `times` are one step, which a sum would separate."""
    shared = times.filter(pl.Series(calendar.compute_indices(times)).is_duplicated())
    if len(shared):
        raise InputError(
            f"{subject} dates one step as both {shared[0]} and {shared[1]}, so its series cannot "
            'be summed. Date all of them alike, as with pl.col(time).dt.truncate("1mo").'
        )
