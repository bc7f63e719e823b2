"""Adds a backtest's derived columns: the horizon, and each window's scales from its history."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_regmetrics._core.calendars import Calendar
from polars_regmetrics._core.columns import Column, Frame, build_series_label, to_expr
from polars_regmetrics._core.errors import InputError, build_name_error
from polars_regmetrics._core.roles import HISTORY_SCALES, HORIZON, Roles
from polars_regmetrics._core.schema import is_date_dtype, resolve_column, resolve_float
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._io.preparation import scales
from polars_regmetrics._io.preparation.history import SERIES_INDEX, History, HistoryBlock
from polars_regmetrics._io.preparation.timeline import CUTOFF, TIME, Timeline, cast_time

_STOP, _IS_PREDICTED = "§stop", "§is predicted"


@dataclass
class HistorySource:
    """The past actuals, and the lag of the naive forecast."""

    source: TableSource
    season: int

    def reopen_after(self, error: BaseException) -> bool:
        """Apply `TableSource.reopen_after`, and return whether that changed the source."""
        source = self.source.reopen_after(error)
        self.source = source or self.source
        return source is not None


def join_columns(frame: Frame, table: pl.DataFrame, keys: Mapping[str, pl.Expr]) -> Frame:
    """Return `frame` with the other columns of `table`, whose `keys` are distinct."""
    if not keys:
        return frame.with_columns(pl.lit(c[0], c.dtype).alias(c.name) for c in table)
    names = [f"§key {name}" for name in keys]
    rows = frame.lazy().with_columns(**dict(zip(names, keys.values(), strict=True)))
    table = table.rename(dict(zip(keys, names, strict=True)))
    rows = rows.join(table.lazy(), names, "left", nulls_equal=True, maintain_order="left").drop(
        names
    )
    return rows.collect() if isinstance(frame, pl.DataFrame) else rows


def find_time(schema: pl.Schema, roles: Roles) -> Column | None:
    """Return the named time, or the one date column that is not the cutoff."""
    names = [n for n in schema if is_date_dtype(schema[n]) and n != roles.backtest.cutoff]
    return names[0] if roles.time is None and len(names) == 1 else roles.time


def require_time(schema: pl.Schema, roles: Roles) -> Column:
    """Return `find_time`, or raise InputError."""
    if (time := find_time(schema, roles)) is None:
        raise InputError(
            "A backtest needs the time of each actual. Name its column with time= (--time)."
        )
    return time


def _build_time_keys(schema: pl.Schema, roles: Roles) -> dict[str, pl.Expr]:
    """Return the time, and the cutoff in its dtype."""
    assert roles.time is not None
    dtype, name = resolve_column(schema, roles.time)[1], roles.backtest.cutoff
    cutoff: pl.Expr = pl.lit(None, dtype)
    if name is not None:
        cutoff = cast_time(to_expr(name), schema[name], dtype, f'cutoff="{name}"')
    return {TIME: to_expr(roles.time), CUTOFF: cutoff}


def build_timeline(frame: Frame, roles: Roles) -> Timeline:
    """Return the timeline of the backtest in `frame`."""
    keys, names = _build_time_keys(frame.collect_schema(), roles), roles.backtest.series
    return Timeline(frame.lazy().select(*map(to_expr, names), **keys), names)


def add_horizon(source: TableSource, roles: Roles, table: pl.DataFrame) -> TableSource:
    """Join the `table` of `Timeline.compute_horizons`."""
    times = _build_time_keys(source.schema, roles)
    keys = {name: times.get(name, to_expr(name)) for name in table.columns if name != HORIZON}
    return source.map_frames(lambda frame: join_columns(frame, table, keys))


def list_windows(frame: Frame, roles: Roles) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the sorted keys of the series, and those of each window with its series' index."""
    backtest, times = roles.backtest, _build_time_keys(frame.collect_schema(), roles)
    is_predicted = roles.build_prediction_mask()
    stop = pl.when(is_predicted).then(times[TIME]) if backtest.cutoff is None else times[CUTOFF]
    keys = list(map(to_expr, backtest.window_names))
    rows = frame.lazy().select(*keys, stop.alias(_STOP), is_predicted.alias(_IS_PREDICTED))
    aggregates = pl.col(_STOP).min(), pl.col(_IS_PREDICTED).any()
    windows = (rows.group_by(keys).agg(aggregates) if keys else rows.select(aggregates)).collect()
    if not (names := list(backtest.series)):
        return pl.DataFrame(), windows.with_columns(pl.lit(0).alias(SERIES_INDEX))
    series = windows[names].unique().sort(names, nulls_last=True)
    return series, windows.join(series.with_row_index(SERIES_INDEX), names, nulls_equal=True)


def open_history(
    history: HistorySource,
    roles: Roles,
    timeline: Timeline,
    series: pl.DataFrame,
    windows: pl.DataFrame,
) -> History:
    """Return the history of `series`, as far as any of `windows` can know it."""
    assert roles.time is not None
    assert roles.actual is not None
    source, time = history.source, to_expr(roles.time)
    names = [*series.columns, *time.meta.root_names(), *to_expr(roles.actual).meta.root_names()]
    for name in (name for name in names if name not in source.schema):
        raise InputError(f"history: {build_name_error('column', name, source.schema)}")
    source = source.with_key_columns(series.columns)
    name, dtype = resolve_column(source.schema, roles.time)
    time = cast_time(time, dtype, windows.schema[_STOP], f'Column "{name}" of history')
    # The history may date the step of a cutoff later than the cutoff does.
    last_stop, targets = pl.lit(windows[_STOP]).max(), pl.lit(timeline.targets)
    next_target = targets.filter(targets > last_stop).min()
    is_needed = (pl.col(TIME) <= last_stop) | (pl.col(TIME) < next_target)
    actual = resolve_float(source.schema, roles.actual)
    return History(source.convert_columns(names), series, time, actual, is_needed)


def add_scales(
    source: TableSource,
    roles: Roles,
    windows: pl.DataFrame,
    blocks: Iterable[HistoryBlock],
    history: History,
    *,
    timeline: Timeline,
    calendar: Calendar,
    season: int,
) -> tuple[TableSource, Roles]:
    """Join each window's scales, which are null where they are 0 or unknown."""
    backtest, is_dated = roles.backtest, windows[_STOP].is_not_null().to_numpy()
    indices, stop_times = calendar.compute_indices(history.times), windows[_STOP].drop_nulls()
    stops = np.zeros(windows.height, int)
    if backtest.cutoff is None:
        stops[is_dated] = indices.searchsorted(calendar.compute_indices(stop_times))
    else:
        stops[is_dated] = indices.searchsorted(
            timeline.locate_cutoffs(calendar, stop_times), "right"
        )
    values = scales.compute_scales(
        blocks,
        None if calendar.is_positional else indices,
        season * calendar.step,
        windows[SERIES_INDEX].to_numpy(),
        stops,
    )
    is_zero, is_known = values[0] == 0, np.isfinite(values).all(axis=0)
    if (is_predicted := windows[_IS_PREDICTED].to_numpy()).any() and not is_known.any():
        history.check_overlap()
        raise InputError(
            f"history has no two finite actuals that are season={season} steps apart, for any "
            "series before its cutoff. Check season=, the history's times, and NaN in it."
        )
    columns = {
        name: pl.when(pl.Series(is_known & ~is_zero)).then(pl.Series(column))
        for name, column in zip(HISTORY_SCALES, values, strict=True)
    }
    keys = {name: to_expr(name) for name in backtest.window_names}
    table = windows.with_columns(**columns)[[*keys, *columns]]
    masks = {
        "a constant history": is_zero,
        "too little history, or NaN in it": ~is_known & is_dated,
        "rows whose cutoff is null": ~is_dated & (backtest.cutoff is not None),
    }
    unscaled = {
        reason: _format_series(windows.filter(mask & is_predicted), backtest.series)
        for reason, mask in masks.items()
    }
    backtest = replace(backtest, season=season, unscaled_series=frozendict(unscaled))
    for sentence in backtest.describe_unscaled():
        logging.getLogger("polars_regmetrics").warning(sentence)
    source = source.map_frames(lambda frame: join_columns(frame, table, keys))
    return source, replace(roles, backtest=backtest)


def _format_series(windows: pl.DataFrame, names: Sequence[str]) -> tuple[str, ...]:
    if not names or names[0].startswith("§"):
        return ("total",) if windows.height else ()
    keys = windows[list(names)].unique().sort(names)
    return tuple(keys.select(build_series_label(names)).to_series())
