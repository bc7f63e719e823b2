"""Cuts a time into periods, in the calendar that its values are in."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._core.time_encodings import find_local_zone, list_period_codes
from polars_regmetrics._engine.binning.edges import round_up_width
from polars_regmetrics._engine.binning.periods import choose_calendar_period
from polars_regmetrics._engine.binning.time_profile import (
    TimeProfile,
    get_local_calendar_zone,
    to_ticks,
)

type Every = str | float

_MAX_PERIOD_COUNT = 40
_SAMPLES_PER_PERIOD = 32  # Every day of a month.


class Periods(NamedTuple):
    """Each row's period, by its `start`, and the `end` of the one in the column "period"."""

    start: pl.Expr
    end: pl.Expr


def _list_codes(profile: TimeProfile) -> pl.DataFrame | None:
    if not profile.dtype.is_integer():
        return None
    return list_period_codes(
        pl.Series(np.r_[profile.steps, profile.step_ends]).cast(pl.Int64, strict=False)
    )


def choose_period(profile: TimeProfile, *, min_month_count: int = 6) -> Every:
    """Return a period that suits the span and the spacing of the times."""
    dated = profile
    if (codes := _list_codes(profile)) is not None:
        dates = codes.filter(pl.col("code").is_in(profile.steps.astype(int)))["date"]
        ticks = dates.to_physical().to_numpy().astype(float)
        dated = replace(
            profile,
            dtype=dates.dtype,
            steps=ticks,
            step_ends=ticks,
            tick_range=(ticks[0], ticks[-1]),
        )
    (first, last), ticks_per_day = dated.core_range, dated.ticks_per_day
    span = last - first
    step = float(np.median(np.diff(dated.steps))) if len(dated.steps) > 1 else 1.0
    if ticks_per_day is None:
        width = round_up_width(max(span / _MAX_PERIOD_COUNT, step) or 1.0)
        return fit_resolution(profile, width if width % 1 else int(width))
    span_days = span / ticks_per_day
    period = choose_calendar_period(span_days, step / ticks_per_day, _MAX_PERIOD_COUNT)
    # A month's interval has more evidence, so months are preferred once there are enough.
    is_monthly = period == "1w" and span_days > 29 * min_month_count
    return fit_resolution(profile, "1mo" if is_monthly else period)


def _check_period(profile: TimeProfile, every: Every, dtype: pl.DataType) -> str:
    try:
        epoch = pl.Series([0]).cast(dtype)
        if not isinstance(every, str) or (epoch.dt.offset_by(every) <= epoch).any():
            raise ValueError(every)
        epoch.dt.truncate(every)
    except pl.exceptions.PolarsError, ValueError:
        raise InputError(
            f'every must be a period such as "1d", "1w" or "1mo" that suits "{profile.name}", '
            f"not {every!r}."
        ) from None
    return every


def _build_code_periods(profile: TimeProfile, codes: pl.DataFrame, every: Every) -> Periods:
    """Return periods of `every` steps within each year, or of a calendar length."""
    code = pl.col("code")
    if isinstance(every, str):
        key = pl.col("date").dt.truncate(_check_period(profile, every, codes["date"].dtype))
    else:
        check_number(f'With period codes in "{profile.name}", every', every, above=0, whole=True)
        year = code.cast(pl.String).str.head(4)
        key = pl.struct(year, position=pl.int_range(pl.len()).over(year) // every)
        if every > codes.select(pl.len().over(year).max()).item():
            raise InputError(
                f'every={every!r} is over a year of "{profile.name}". Pass a length such as "2y".'
            )
    table = codes.select(code, start=code.min().over(key), end=code.max().over(key) + 1)
    start, end = (
        x.replace_strict(table["code"], table[name], default=None, return_dtype=pl.Int64).cast(
            profile.dtype
        )
        for x, name in [(profile.time, "start"), (pl.col("period"), "end")]
    )
    return Periods(start, end)


def _build_local_periods(profile: TimeProfile, zone: str, every: str) -> Periods:
    """Return the periods of the local times in `zone` that `profile` has in UTC."""
    dtype = profile.dtype
    assert isinstance(dtype, pl.Datetime)

    def to_local(time: pl.Expr) -> pl.Expr:
        return time.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)

    local = replace(profile, time=to_local(profile.time), dtype=pl.Datetime(dtype.time_unit, zone))
    end = _compute_end(to_local(pl.col("period")), local.dtype, every)
    bounds = (local.compute_period(every), end)
    return Periods(
        *(x.dt.convert_time_zone("UTC").dt.replace_time_zone(dtype.time_zone) for x in bounds)
    )


def build_periods(profile: TimeProfile, every: Every) -> Periods:
    """Return the periods of length `every`."""
    # Of a code, a multiple of 100 drops the last two digits.
    is_arithmetic = not isinstance(every, str) and every % 100 == 0
    if not is_arithmetic and (codes := _list_codes(profile)) is not None:
        return _build_code_periods(profile, codes, every)
    if profile.ticks_per_day is None:
        check_number(f'With numbers in "{profile.name}", every', every, above=0)
        return Periods(profile.time // every * every, pl.col("period") + every)
    every = _check_period(profile, every, profile.dtype)
    if profile.dtype == pl.Datetime and (
        zone := find_local_zone(times := profile.to_times(profile.steps))
    ):
        local = times.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
        if (local.dt.date() != times.dt.date()).any():
            return _build_local_periods(profile, zone, every)
    return Periods(
        profile.compute_period(every), _compute_end(pl.col("period"), profile.dtype, every)
    )


def _compute_end(start: pl.Expr, dtype: pl.DataType, every: str) -> pl.Expr:
    if not (zone := get_local_calendar_zone(dtype, every)):
        return start.dt.offset_by(every)
    # The next midnight can occur twice or not at all.
    end = start.dt.replace_time_zone(None).dt.offset_by(every)
    return end.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")


def depends_on_exact_time(profile: TimeProfile, key: pl.Expr, cells: pl.DataFrame) -> bool:
    """Return whether `key` can vary within one of `cells`, which each stand for a period.

    The time of `profile` is a column of `cells`, at the resolution `profile.resolution`.
    """
    assert profile.resolution is not None
    periods, dtype = build_periods(profile, profile.resolution), profile.dtype
    rows = cells.select(pl.struct(pl.all()).alias("row"), period=periods.start, key=key)
    start, end = (x.to_physical() for x in (pl.col("period"), periods.end))
    fraction = pl.Series("fraction", np.linspace(0, 1 - 1e-9, _SAMPLES_PER_PERIOD))
    offset = (end - start).fill_null(0) * pl.col("fraction")
    time = start + (offset if dtype.is_float() else offset.floor().cast(pl.Int64))
    rows = rows.join(fraction.to_frame(), how="cross").with_columns(time=time.cast(dtype))
    moved = rows["row"].struct.unnest().with_columns(rows["time"].alias(profile.name))
    # A number between two period codes is no time, and has no key.
    return bool((moved.select(key).to_series() != rows["key"]).any())


def fit_resolution[T: Every](profile: TimeProfile, every: T) -> T:
    """Return `every` or, if it would split a period of a saved state, that period's length."""
    if profile.resolution is None:
        return every
    cells = profile.to_times(profile.steps).to_frame(profile.name)
    is_split = depends_on_exact_time(profile, build_periods(profile, every).start, cells)
    return cast("T", profile.resolution) if is_split else every


def is_partial(profile: TimeProfile, periods: Periods) -> pl.Expr:
    """Return whether the data starts or stops inside a period by more than its typical gap."""
    (first, last), dtype = profile.core_range, profile.dtype
    start, end = (to_ticks(x, dtype).cast(pl.Float64) for x in (pl.col("period"), periods.end))
    steps = profile.steps[(profile.steps >= first) & (profile.steps <= last)]
    if (codes := _list_codes(profile)) is not None:
        start, end = (pl.lit(codes["code"].cast(pl.Float64)).search_sorted(x) for x in (start, end))
        steps = codes["code"].to_numpy().searchsorted(steps)
        first, last = steps[[0, -1]].tolist()
    # Nearly the longest gap, so that nights and weekends do not count as missing data.
    gaps = np.diff(steps)
    typical_gap = pl.lit(float(np.quantile(gaps, 0.97, method="lower")) if len(gaps) else 1.0)
    if dtype == pl.Datetime:
        typical_gap = pl.max_horizontal(typical_gap, (end - start) / 100)
    return ((first - typical_gap >= start) | (last + typical_gap < end)).fill_null(False)
