"""Adds a backtest's derived columns: the horizon, and each window's scales from its history."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_regmetrics._core.columns import Column, Frame, build_series_label, to_expr
from polars_regmetrics._core.errors import InputError, build_name_error
from polars_regmetrics._core.roles import HISTORY_SCALES, HORIZON, Roles
from polars_regmetrics._core.schema import is_date_dtype, resolve_column, resolve_float
from polars_regmetrics._io.sources import TableSource
from polars_regmetrics._preparation import scales
from polars_regmetrics._preparation.calendars import cast_time, compute_horizons
from polars_regmetrics._preparation.history import SERIES_INDEX, History, HistoryBlock

_STOP = "§stop"


@dataclass
class HistorySource:
    """The past actuals, and the lag of the naive forecast."""

    source: TableSource
    season: int

    def reinfer_schema(self) -> bool:
        """After a failed scan, infer the dtypes from all rows. Return False if that was done."""
        source = self.source.reinfer_schema()
        self.source = source or self.source
        return source is not None


def join_columns(frame: Frame, table: pl.DataFrame, keys: Sequence[str]) -> Frame:
    """Return `frame` with the other columns of `table`, whose `keys` are distinct."""
    if not keys:
        return frame.with_columns(pl.lit(c[0], c.dtype).alias(c.name) for c in table)
    rows = frame.lazy().join(table.lazy(), keys, "left", nulls_equal=True, maintain_order="left")
    return rows.collect() if isinstance(frame, pl.DataFrame) else rows


def resolve_time(schema: pl.Schema, roles: Roles, *, is_required: bool) -> Column | None:
    """Return the named time, or the one date column that is not the cutoff."""
    names = [n for n in schema if is_date_dtype(schema[n]) and n != roles.backtest.cutoff]
    if roles.time is not None or len(names) == 1:
        return names[0] if roles.time is None else roles.time
    if is_required or names:
        raise InputError(
            "A backtest needs the time of each actual. Name its column with time= (--time)."
        )
    return None


def list_cutoffs(source: TableSource, roles: Roles) -> tuple[pl.DataFrame, Roles]:
    """Return the distinct cutoffs, with their times if a horizon is to be derived from those."""
    schema, cutoff = source.schema, roles.backtest.cutoff
    assert cutoff is not None
    time = resolve_time(schema, roles, is_required=False)
    time_names = [] if time is None or HORIZON in schema else to_expr(time).meta.root_names()
    names = dict.fromkeys([cutoff, *time_names])
    pairs = source.frame.lazy().select(map(to_expr, names)).unique().drop_nulls().collect()
    count = pairs[cutoff].n_unique()
    backtest = replace(roles.backtest, forecast_date=cutoff, forecast_date_count=count)
    roles = replace(roles, time=cutoff if time is None else time, backtest=backtest)
    roles.validate_columns(schema)
    return pairs, roles


def add_horizon(
    source: TableSource, roles: Roles, pairs: pl.DataFrame, history: History | None
) -> TableSource:
    """Join the horizon of the `pairs` of `list_cutoffs`, in the steps of `history` if given."""
    if pairs.width == 1 or roles.time is None:
        return source
    cutoffs, time = _cast_cutoff(source.schema, roles), to_expr(roles.time)
    pairs = pairs.sort(cutoffs, time)
    horizons = compute_horizons(pairs.select(cutoff=cutoffs, time=time), history)
    table = pairs.with_columns(horizons.alias(HORIZON))
    return source.map_frames(lambda frame: join_columns(frame, table, pairs.columns))


def _cast_cutoff(schema: pl.Schema, roles: Roles) -> pl.Expr:
    cutoff, time = roles.backtest.cutoff, roles.time
    assert cutoff is not None
    assert time is not None
    dtype = resolve_column(schema, time)[1]
    return cast_time(to_expr(cutoff), schema[cutoff], dtype, f'cutoff="{cutoff}"')


def list_windows(frame: Frame, roles: Roles) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the sorted keys of the series, and those of each window with its series' index."""
    assert roles.time is not None
    assert roles.actual is not None
    backtest, schema = roles.backtest, frame.collect_schema()
    if backtest.cutoff is None:
        stop: pl.Expr = pl.when(to_expr(roles.actual).is_not_null()).then(to_expr(roles.time))
    else:
        stop = _cast_cutoff(schema, roles)
    keys, rows = list(map(to_expr, backtest.window_names)), frame.lazy()
    rows = rows.select(*keys, stop.alias(_STOP))
    windows = (rows.group_by(keys).min() if keys else rows.min()).collect()
    if not (names := list(backtest.series)):
        return pl.DataFrame(), windows.with_columns(pl.lit(0).alias(SERIES_INDEX))
    series = windows[names].unique().sort(names, nulls_last=True)
    return series, windows.join(series.with_row_index(SERIES_INDEX), names, nulls_equal=True)


def open_history(
    history: HistorySource, roles: Roles, series: pl.DataFrame, windows: pl.DataFrame
) -> History:
    """Return the history of `series`, up to the last of `windows`."""
    assert roles.time is not None
    assert roles.actual is not None
    source, time = history.source, to_expr(roles.time)
    names = [*series.columns, *time.meta.root_names(), *to_expr(roles.actual).meta.root_names()]
    for name in (name for name in names if name not in source.schema):
        raise InputError(f"history: {build_name_error('column', name, source.schema)}")
    source = source.with_key_columns(series.columns)
    name, dtype = resolve_column(source.schema, roles.time)
    time = cast_time(time, dtype, windows.schema[_STOP], f'Column "{name}" of history')
    actual, last_time = resolve_float(source.schema, roles.actual), pl.lit(windows[_STOP]).max()
    return History(source.convert_columns(names), series, time, actual, last_time)


def add_scales(
    source: TableSource,
    roles: Roles,
    windows: pl.DataFrame,
    blocks: Iterable[HistoryBlock],
    history: History,
    season: int,
) -> tuple[TableSource, Roles]:
    """Join each window's scales, which are null where they are 0 or unknown."""
    backtest, times = roles.backtest, history.times
    stops = times.search_sorted(windows[_STOP], "left" if backtest.cutoff is None else "right")
    stops *= windows[_STOP].is_not_null()
    series = windows[SERIES_INDEX].to_numpy()
    values = scales.compute_scales(blocks, times, season, series, stops.cast(int).to_numpy())
    is_zero, is_known = values[0] == 0, np.isfinite(values).all(axis=0)
    if windows.height and not is_known.any():
        history.check_overlap()
        raise InputError(
            f"history has no two finite actuals that are season={season} steps apart, for any "
            "series before its cutoff. Check season=, the history's times, and NaN in it."
        )
    columns = {
        name: pl.when(pl.Series(is_known & ~is_zero)).then(pl.Series(column))
        for name, column in zip(HISTORY_SCALES, values, strict=True)
    }
    keys = backtest.window_names
    table = windows.with_columns(**columns)[[*keys, *columns]]
    is_dated = windows[_STOP].is_not_null().to_numpy()
    masks = {
        "a constant history": is_zero,
        "too little history, or NaN in it": ~is_known & is_dated,
        # Without cutoffs, such a series has no actual to score.
        "rows whose cutoff is null": ~is_dated & (backtest.cutoff is not None),
    }
    unscaled = {r: _format_series(windows.filter(m), backtest.series) for r, m in masks.items()}
    backtest = replace(backtest, season=season, unscaled_series=frozendict(unscaled))
    for sentence in backtest.describe_unscaled():
        logging.getLogger("polars_regmetrics").warning(sentence)
    source = source.map_frames(lambda frame: join_columns(frame, table, keys))
    return source, replace(roles, backtest=backtest)


def _format_series(windows: pl.DataFrame, names: Sequence[str]) -> tuple[str, ...]:
    if not names or names[0].startswith("§"):
        return ("total",) * bool(windows.height)
    keys = windows[list(names)].unique().sort(names)
    return tuple(keys.select(build_series_label(names)).to_series())
