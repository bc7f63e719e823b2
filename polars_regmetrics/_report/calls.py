"""A table of the page, and the public call that returns it."""

import json
from contextlib import suppress
from numbers import Integral, Real
from typing import NamedTuple

import polars as pl

from polars_regmetrics._analysis.base.row_sql import RowSql
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric


class PageTable(NamedTuple):
    """A `table`, its key in `Report.tables`, and the Python `call` that equals it, if one does."""

    name: str
    table: pl.DataFrame
    call: str | None = None
    row_sql: RowSql | None = None
    """The rows that its `where` applies to, if those are not the page's."""


def _format_value(value: object, parameter: str) -> str:
    """Return `value` as Python. What has no literal stands as the report's `parameter`."""
    match value:
        case Metric():
            with suppress(InputError):
                if resolve_metric(value.name).is_equivalent(value):
                    return _format_value(value.name, parameter)
            return "metric"
        case pl.Expr():
            return parameter
        case list() | tuple():
            return f"[{', '.join(_format_value(item, parameter) for item in value)}]"
        case bool() | None:
            return repr(value)
        case Real():
            return str(int(value) if isinstance(value, Integral) else float(value))
    return json.dumps(str(value), ensure_ascii=False)


def format_call(receiver: str, method: str, **arguments: object) -> str:
    """Return the call of `method`, without the `arguments` that are None.

    >>> format_call("audit", "segments", columns=["a"], depth=2, ci=None)
    'audit.segments(columns=["a"], depth=2)'
    """
    parts = (f"{n}={_format_value(x, n)}" for n, x in arguments.items() if x is not None)
    return f"{receiver}.{method}({', '.join(parts)})"


def hide_small_rows(result: PageTable, min_rows: int, key_name: str | None = None) -> PageTable:
    """Drop the groups without a key, and those so small that they would disclose their errors."""
    name, table, call, _ = result
    filters = {f'.filter(pl.col("n") >= {min_rows})': pl.col("n") >= min_rows}
    if key_name is not None:
        filters[f'.drop_nulls("{key_name}")'] = pl.col(key_name).is_not_null()
    for text, condition in filters.items():
        if (kept := table.filter(condition)).height < table.height:
            table, call = kept, call and call + text
    return PageTable(name, table, call)
