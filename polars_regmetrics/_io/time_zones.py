"""Find a named time zone for UTC offsets, which Polars cannot store."""

import datetime as dt
import re
import zoneinfo
from collections.abc import Iterator

import polars as pl

_REGION_NAME = re.compile(r"(Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific)/.*")


def _iterate_zone_names() -> Iterator[str]:
    yield "UTC"
    yield from (f"Etc/GMT{hours:+}" for hours in range(-14, 13) if hours)
    yield from sorted(filter(_REGION_NAME.fullmatch, zoneinfo.available_timezones()))


def find_time_zone(rows: pl.LazyFrame, instant: pl.Expr, local_time: pl.Expr) -> str:
    """Return a time zone in which each UTC `instant` has its `local_time`, or else "UTC"."""
    times = rows.select(instant=instant, offset=local_time - instant.dt.replace_time_zone(None))
    # An offset changes at most once in a month, so its first and last instants there suffice.
    months = times.drop_nulls().group_by("offset", month=pl.col("instant").dt.truncate("1mo"))
    bounds = months.agg(first=pl.min("instant"), last=pl.max("instant")).collect().drop("month")
    # Sentinel years overflow when they are converted.
    points: list[tuple[dt.datetime, dt.timedelta]] = [
        (time, offset)
        for offset, *ends in bounds.iter_rows()
        for time in ends
        if dt.MINYEAR < time.year < dt.MAXYEAR
    ]
    for name in _iterate_zone_names():
        zone = zoneinfo.ZoneInfo(name)
        if all(time.astimezone(zone).utcoffset() == offset for time, offset in points):
            return name
    return "UTC"
