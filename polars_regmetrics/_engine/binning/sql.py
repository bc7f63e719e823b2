"""Quoting of names and values for Polars SQL."""

import datetime as dt
import math
from collections.abc import Sequence

import polars as pl

NAN = "CAST('NaN' AS DOUBLE)"
# Polars has no literal with a time zone, and DuckDB casts such a time to the session's zone.
_EPOCH = "EXTRACT(EPOCH FROM {})"


def format_identifier(name: str) -> str:
    """Return the column `name`, quoted."""
    return '"' + name.replace('"', '""') + '"'


def format_literal(value: object) -> str:
    """Return a literal that parses to exactly `value`.

    >>> [format_literal(value) for value in ("it's", 0.5, True)]
    ["'it''s'", '0.5', 'TRUE']
    """
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            return f"CAST('{value}' AS DOUBLE)"
        # Without an exponent a number is parsed as a decimal, and a long one may be rounded twice.
        text = repr(value)
        return text if "e" in text or len(text) <= 12 else f"{text}e0"
    if isinstance(value, dt.datetime):
        if value.tzinfo is not None:
            return _EPOCH.format(format_literal(value.astimezone(dt.UTC).replace(tzinfo=None)))
        return f"TIMESTAMP '{value.isoformat(' ')}'"
    if isinstance(value, dt.date):
        return f"DATE '{value.isoformat()}'"
    return "'" + str(value).replace("'", "''") + "'"


def restrict_segments(table: pl.DataFrame, conditions: Sequence[str]) -> pl.DataFrame:
    """Return `table` with `conditions` appended to its column `where`, if it has one."""
    if not conditions or "where" not in table:
        return table
    parts = [pl.col("where"), *map(pl.lit, conditions)]
    return table.with_columns(pl.concat_str(parts, separator=" AND "))


def format_time(name: str, dtype: pl.DataType) -> str:
    """Return the time column `name` so that it compares with `format_literal` of its values."""
    has_zone = isinstance(dtype, pl.Datetime) and dtype.time_zone is not None
    return _EPOCH.format(format_identifier(name)) if has_zone else format_identifier(name)


def protect_nan(number: str) -> str:
    """Return the SQL `number` so that DuckDB ignores Parquet's statistics, which omit NaN."""
    return f"CAST(CAST({number} AS VARCHAR) AS DOUBLE)"
