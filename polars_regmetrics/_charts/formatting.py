"""Number formats, and the units and titles of metrics."""

import datetime as dt
import math
from contextlib import suppress

import polars as pl

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.naming import find_definition, resolve_metric

_TRAILING_KEY_NAMES = ("baseline", "split", "segment", "bin", "kind", "start", "end")


def format_number(value: float | None, *, digits: int = 4, signed: bool = False) -> str:
    """Return `value` rounded to `digits` significant digits.

    >>> [format_number(x) for x in (12.158391, 0.00123456, 1234567.8, float("inf"), None)]
    ['12.16', '0.001235', '1,234,568', 'inf', '']
    """
    if value is None:
        return ""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0:
        return "0"
    sign, exponent = "+" if signed else "", math.floor(math.log10(abs(value)))
    if not -10 < exponent < 12:
        return f"{value:{sign}.{digits - 1}e}"
    return f"{value:{sign},.{max(digits - 1 - exponent, 0)}f}"


def format_metric_value(
    value: float | None, unit: str, *, digits: int = 4, signed: bool = False
) -> str:
    """Return `value` as text, and as a percentage if `unit` is "fraction"."""
    if unit == "fraction" and value is not None and math.isfinite(value):
        return format_number(100 * value, digits=digits, signed=signed) + "%"
    return format_number(value, digits=digits, signed=signed)


def get_column_unit(column: str) -> str:
    """Return the unit of the metric that is named `column`, or "number" if there is none."""
    definition = find_definition(column)
    return "number" if definition is None else definition.unit


def get_metric_title(name: str) -> str:
    """Return the display name of the metric `name`.

    >>> [get_metric_title(x) for x in ("r2", "pinball:0.9", "mase:scale", "coverage:0.8")]
    ['R²', 'pinball (0.9)', 'MASE', '80% coverage']
    """
    if (definition := find_definition(name)) is None:
        return name
    title, arguments = definition.title or definition.name.replace("_", " "), {}
    # A column may be named like a metric without being one.
    with suppress(InputError):
        arguments = resolve_metric(name).parameters if ":" in name else {}
    if definition.name == "coverage" and arguments:
        return f"{100 * arguments['level']:g}% coverage"
    numbers = [f"{value:g}" for value in arguments.values() if isinstance(value, int | float)]
    return f"{title} ({', '.join(numbers)})" if numbers else title


def list_key_names(result: pl.DataFrame) -> list[str]:
    """Return the columns of `result` that identify a row, besides its model and its metric."""
    names = result.columns
    position = names.index("predicted")
    # `decompose_change` has its keys between the split and the metric.
    end = names.index("metric") if "mix_effect" in names and "metric" in names else position
    trailing = (name for name in names[end + 1 :] if name in _TRAILING_KEY_NAMES)
    return [*names[:position], *names[position + 1 : end], *trailing]


def format_reference(reference: object) -> str:
    """Return the name of the reference split, which a result table does not have."""
    return "the reference" if reference is None else str(reference)


def format_time(time: object) -> str:
    """Return a value of a time column as text."""
    if isinstance(time, dt.datetime):
        return f"{time:%Y-%m-%d %H:%M}"
    return f"{time:.10g}" if isinstance(time, float) else str(time)
