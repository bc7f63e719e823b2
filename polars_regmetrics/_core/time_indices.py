"""Expressions that number times in each known calendar, and that judge how well one fits."""

import polars as pl

from polars_regmetrics._core.columns import TICKS_PER_SECOND

# Merging two timestamps into one index costs this many regular differences. A few extra rows do
# not hide a monthly series, but sparse daily rows do not count as one.
_COLLISION_PENALTY = 3
# Gaps are whole steps, so more other differences than this are no stray rows. The 4-4-5 calendar,
# which is nearly regular, has a third.
_MAX_IRREGULAR_SHARE = 0.2
_LEAP_WEEK = 53
_MONTH_PART_DAYS = (1, 10, 11, 15, 16, 20, 21, 31)  # The starts and ends of halves and thirds.


def score_regularity(differences: pl.Expr, step: pl.Expr) -> pl.Expr:
    """Return how well a calendar fits, given the `differences` of consecutive indices in it."""
    return pl.when(differences == 0).then(-_COLLISION_PENALTY).otherwise(differences == step).sum()


def compute_step(differences: pl.Expr) -> pl.Expr:
    """Return the most frequent of the positive `differences`."""
    return differences.filter(differences > 0).mode().min()


def is_irregular(differences: pl.Expr, step: pl.Expr) -> pl.Expr:
    """Return whether too many `differences` are not whole steps, so that each time is one step."""
    is_partial = pl.when(differences > 0).then(differences % step != 0)
    return (is_partial.mean() > _MAX_IRREGULAR_SHARE).fill_null(False)


def _rank_among(values: pl.Expr, known: pl.Expr) -> pl.Expr:
    """Return how many distinct `known` values are at most each of `values`."""
    return known.unique().sort().search_sorted(values, "right").cast(pl.Int64)


def _get_weekday(date: pl.Expr) -> pl.Expr:
    # Day 0 is a Thursday, and any fixed start of the week gives the same differences.
    return date.cast(pl.Int64) % 7


def _get_month_day(date: pl.Expr) -> pl.Expr:
    return pl.when(date.dt.day() == date.dt.days_in_month()).then(31).otherwise(date.dt.day())


def list_candidate_indices(time: pl.Expr, known: pl.Expr, dtype: pl.DataType) -> dict[str, pl.Expr]:
    """Return the Int64 index of `time` in each calendar, by name and in order of preference.

    Weekdays, hours and days of the month that no `known` time has are not steps of an "active"
    calendar. A time on one of those gets the index of the step before it.
    """
    elapsed = time.to_physical().cast(pl.Int64)
    if dtype.is_integer():
        known = known.cast(pl.Int64)
        return {"elapsed": elapsed, "active suffix": _compute_active_suffix(elapsed, known)}
    if dtype not in (pl.Date, pl.Datetime):
        return {"elapsed": elapsed}
    # Months and days use the local date, so month lengths and daylight saving have no effect.
    date, known_date = time.dt.date(), known.dt.date()
    if isinstance(dtype, pl.Datetime) and dtype.time_zone in (None, "UTC"):
        # Stored in UTC, a local time of day can be on either side of midnight, by season.
        hours = known.dt.hour()
        is_split = hours.is_in([23, 0]).all() & (hours.n_unique() == 2)
        shift = pl.duration(hours=is_split.cast(pl.Int64))
        date, known_date = (time + shift).dt.date(), (known + shift).dt.date()
    month = date.dt.year().cast(pl.Int64) * 12 + date.dt.month()
    month_days, weekdays = _get_month_day(known_date), _get_weekday(known_date)
    has_parts = month_days.is_in(_MONTH_PART_DAYS).all() & (
        month_days.max() - month_days.min() >= 14
    )
    part = month * month_days.n_unique() + _rank_among(_get_month_day(date), month_days)
    day = date.cast(pl.Int64)
    active_day = day // 7 * weekdays.n_unique() + _rank_among(_get_weekday(date), weekdays)
    indices = {
        "month": month,
        "active month day": part * (has_parts & (month_days.n_unique() <= 3)),
        "active day": active_day,
        "day": day,
    }
    if not isinstance(dtype, pl.Datetime):
        return indices
    is_active_day = _rank_among(_get_weekday(date) - 1, weekdays) < _rank_among(
        _get_weekday(date), weekdays
    )
    hour_ticks = 3600 * int(TICKS_PER_SECOND[dtype.time_unit])
    active_time = _compute_active_time(time, known, active_day, is_active_day, hour_ticks)
    return indices | {"active time": active_time, "elapsed": elapsed}


def _compute_active_suffix(code: pl.Expr, known: pl.Expr) -> pl.Expr:
    """Return the index of a `code` whose last two digits restart, as from 2312 to 2401."""
    first, last = (known % 100).min(), (known % 100).max()
    # Only some years have a week 53.
    is_extra = (known % 100 == _LEAP_WEEK) & (last == _LEAP_WEEK)
    length = last - first + 1 - is_extra.any().cast(pl.Int64)
    extra_count = _rank_among(code - 1, known.filter(is_extra))
    return code // 100 * length + (code % 100).clip(first - 1, last) + extra_count


def _compute_active_time(
    time: pl.Expr, known: pl.Expr, active_day: pl.Expr, is_active_day: pl.Expr, hour_ticks: int
) -> pl.Expr:
    """Return local time in ticks, without the weekdays and hours that no `known` time has."""

    def get_ticks(x: pl.Expr) -> pl.Expr:
        return x.dt.replace_time_zone(None).to_physical()

    hours = known.dt.hour()
    known_times = hours.rank("dense").cast(pl.Int64) * hour_ticks + get_ticks(known) % hour_ticks
    # A day runs from its earliest to its latest time, so a 09:30 opening follows the last close.
    step = compute_step(get_ticks(known).diff()).clip(upper_bound=hour_ticks).fill_null(hour_ticks)
    day_ticks = ((known_times.max() - known_times.min()) // step + 1) * step
    if time is known:
        return active_day * day_ticks + known_times
    rank, last = _rank_among(time.dt.hour(), hours), known_times.min() + day_ticks - 1
    is_active_hour = _rank_among(time.dt.hour() - 1, hours) < rank
    time_of_day = rank * hour_ticks + (
        pl.when(is_active_hour).then(get_ticks(time) % hour_ticks).otherwise(hour_ticks - 1)
    )
    time_of_day = time_of_day.clip(known_times.min() - 1, last)
    return active_day * day_ticks + pl.when(is_active_day).then(time_of_day).otherwise(last)
