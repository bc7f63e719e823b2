"""Times that are stored in another form: as integer period codes, or as local times in UTC."""

import datetime as dt

import polars as pl

_MIN_YEAR, _MAX_YEAR = 1900, 2199
_MAX_WEEK = 53
_OTHER_PERIOD_COUNTS = (4, 13)  # Padded quarters, and retail periods of four weeks.
# One zone for each offset and rule of daylight saving that is in wide use.
_SEASONAL_ZONES = (
    "Europe/London", "Europe/Paris", "Europe/Helsinki", "Atlantic/Azores",
    "America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles",
    "America/Anchorage", "America/Halifax", "America/St_Johns", "America/Mexico_City",
    "America/Sao_Paulo", "America/Santiago", "Africa/Cairo", "Asia/Jerusalem",
    "Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland",
)  # fmt: skip


def _list_week_codes(years: range, values: pl.Series) -> pl.DataFrame:
    """Return the weeks of `years`. Only `values` show which of them have a week 0 or 53."""
    known = set(values)
    codes = [
        100 * year + week
        for year in years
        for week in range(_MAX_WEEK + 1)
        if 0 < week < _MAX_WEEK or 100 * year + week in known
    ]
    first = int(values.to_numpy().min())
    start = dt.date.fromisocalendar(first // 100, 1, 1) + dt.timedelta(weeks=first % 100 - 1)
    weeks = pl.int_range(len(codes)) - codes.index(first)
    return pl.select(code=pl.Series(codes), date=pl.lit(start) + pl.duration(weeks=weeks))


def list_period_codes(times: pl.Series, cutoffs: pl.Series | None = None) -> pl.DataFrame | None:
    """Return each `code` around `times` and the `date` that it starts on, if they are codes.

    A code is a year followed by a quarter, a month, a week, a day of the year, or a month and a
    day with or without an hour. `cutoffs` only tell a year's first weeks from its months.

    >>> list_period_codes(pl.Series([202352, 202401])).filter(code=202401)["date"].item()
    datetime.date(2024, 1, 1)
    """
    if not (times.dtype.is_integer() and times.count()):
        return None
    first, last = (int(str(bound)) for bound in (times.min(), times.max()))
    digit_count = len(str(first))
    base = 10 ** max(digit_count - 4, 0)
    if not (
        digit_count in (5, 6, 7, 8, 10) and first // base >= _MIN_YEAR and last // base <= _MAX_YEAR
    ):
        return None
    values, years = times.drop_nulls().cast(pl.Int64), range(first // base - 1, last // base + 2)
    date = pl.col("date")
    # Four consecutive integers are no evidence of quarters.
    if digit_count == 5 and first // base == last // base:
        return None
    month_day = date.dt.month().cast(pl.Int64) * 100 + date.dt.day()
    every, suffix = {
        5: ("1q", date.dt.quarter()),
        6: ("1mo", date.dt.month()),
        7: ("1d", date.dt.ordinal_day()),
        8: ("1d", month_day),
        10: ("1h", month_day * 100 + date.dt.hour()),
    }[digit_count]
    build_range = pl.datetime_range if every == "1h" else pl.date_range
    dates = build_range(dt.date(years[0], 1, 1), dt.date(years[-1], 12, 31), every)
    table = pl.select(date=dates).select(
        code=date.dt.year().cast(pl.Int64) * base + suffix, date=date
    )
    if digit_count == 6 and (values % base <= _MAX_WEEK).all():
        others = (
            pl.Series(dtype=pl.Int64) if cutoffs is None else cutoffs.cast(pl.Int64, strict=False)
        )
        others = others.filter(
            (others % base).is_between(1, _MAX_WEEK) & (others // base).is_in(years)
        )
        evidence = pl.concat([values, others])
        year_ends = evidence.filter((evidence // base * base + base + 1).is_in(evidence.implode()))
        if (last_period := (evidence % base).max()) in _OTHER_PERIOD_COUNTS and (
            last_period in year_ends % base
        ):
            return None
        if not evidence.is_in(table["code"].implode()).all():
            return _list_week_codes(years, evidence)
    return table if values.is_in(table["code"].implode()).all() else None


def find_local_zone(times: pl.Series) -> str | None:
    """Return a time zone whose daylight saving explains why the distinct `times` shift in UTC.

    >>> times = pl.Series([dt.datetime(2024, 3, 1, 5), dt.datetime(2024, 4, 1, 4)])
    >>> find_local_zone(times)
    'America/New_York'
    """
    dtype = times.dtype
    if not (isinstance(dtype, pl.Datetime) and dtype.time_zone in (None, "UTC") and len(times)):
        return None
    daily_count = times.dt.date().unique_counts().quantile(0.5, "higher") or 0
    if not daily_count < times.dt.time().n_unique() <= 2 * daily_count:
        return None
    instants = times.dt.replace_time_zone("UTC")
    clocks = {zone: instants.dt.convert_time_zone(zone).dt.time() for zone in _SEASONAL_ZONES}
    zones = [zone for zone, clock in clocks.items() if clock.n_unique() <= daily_count]
    return min(zones, key=lambda zone: clocks[zone].min() != dt.time(), default=None)
