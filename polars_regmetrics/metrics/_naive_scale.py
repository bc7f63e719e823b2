"""The in-sample error of the seasonal naive forecast, with lags by time or by position."""

from collections.abc import Sequence

import polars as pl

from polars_regmetrics._core.columns import Column, raise_where, to_expr, with_float_columns
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._core.quantile_rule import get_field
from polars_regmetrics.metrics._time_index import add_time_index

# More than this means several series or unaggregated rows, rather than a few repeated timestamps.
_MAX_ACTUALS_PER_TIMESTAMP = 1.5


def naive_scale(
    actual: Column,
    season: int = 1,
    power: float = 1,
    order_by: Column | Sequence[Column] | None = None,
) -> pl.Expr:
    """Return the error of the seasonal naive forecast: mean |y[t] - y[t - season]| ** power.

    Aggregate it over the training data of each series, and join the result as the `scale` of
    `mase` (power 1) or of `msse` and `rmsse` (power 2).

    Args:
        actual: The observed values of one series.
        season: The lag, in steps.
        power: The exponent of the absolute differences.
        order_by: One temporal column lags by time. The step is the most frequent difference, in
            months, days or less, and weekdays and hours that never occur are not steps. Any other
            value sorts the rows and lags by position. None keeps the row order.

    Returns:
        An aggregate named after `actual`. It skips a pair with an absent or null end, and is null
        without any pair. A timestamp with conflicting actuals counts as absent.

    Raises:
        InputError: If `season` is not a positive integer, `power` is not above 0, or `actual` is
            not numeric.
        polars.exceptions.InvalidOperationError: On execution, if the timestamps have more than 1.5
            distinct actuals on average, as in a frame of several series.

    Examples:
        January 3 is absent, so January 4 has no pair. The differences are 2 and 4.

        >>> history = pl.DataFrame({"day": [1, 2, 4, 10, 11], "y": [1, 3, 50, 4, 8]})
        >>> history.select(prm.naive_scale("y", order_by=pl.date(2024, 1, "day"))).item()
        3.0
    """
    check_number("season", season, at_least=1, whole=True)
    check_number("power", power, above=0)
    columns = [order_by] if isinstance(order_by, str | pl.Expr) else order_by or []
    keys = [to_expr(column) for column in columns]

    def build_scale(numbers: list[pl.Expr]) -> pl.Expr:
        values = numbers[0].sort_by(keys) if keys else numbers[0]
        by_position = _compute_power_mean(values.diff(int(season)), power)
        if len(keys) != 1:
            return by_position

        def choose_lag(typed_columns: list[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
            time, dtype = typed_columns[0]
            if not dtype.is_temporal():
                return by_position
            differences = _compute_time_differences(numbers[0], time, dtype, int(season))
            return differences.list.agg(_compute_power_mean(pl.element(), power))

        return pl.pipe_with_dtype(keys, choose_lag)

    return with_float_columns([actual], build_scale)


def _compute_power_mean(differences: pl.Expr, power: float) -> pl.Expr:
    return (differences.abs() ** power).mean()


def _compute_time_differences(
    actual: pl.Expr, time: pl.Expr, dtype: pl.DataType, season: int
) -> pl.Expr:
    """Return one list of y[t] - y[t - season], with null where the earlier end is absent."""
    rows = pl.struct(time=time, actual=actual).sort_by(time)
    series = rows.implode().list.filter(get_field("time").is_not_null())
    # Rows with a null actual still define the calendar, so they are removed only afterwards.
    series = add_time_index(series, dtype)
    series = series.list.filter(get_field("actual").is_not_null())
    series = _remove_duplicates(series, time.meta.output_name())
    index, value = get_field("index"), get_field("actual")
    lagged_index = index - season * get_field("step")
    lagged_row = pl.element().gather(index.search_sorted(lagged_index.fill_null(index)))
    series = series.list.eval(pl.struct(value, lagged_index, lagged=lagged_row))
    lagged = get_field("lagged").struct
    return series.list.eval(
        pl.when(lagged.field("index") == index).then(value - lagged.field("actual"))
    )


def _remove_duplicates(series: pl.Expr, time_name: str) -> pl.Expr:
    """Keep one row per index, and no row of an index with conflicting actuals. Sort by index."""
    index = get_field("index")
    series = series.list.eval(pl.element().sort_by(index, get_field("actual")))
    series = series.list.filter(
        index.ne_missing(index.shift()) | (get_field("actual") != get_field("actual").shift())
    )
    is_first, is_last = (index.ne_missing(index.shift(offset)) for offset in (1, -1))
    check = raise_where(
        index.len() > _MAX_ACTUALS_PER_TIMESTAMP * is_first.sum(),
        f"order_by={time_name!r} has duplicate timestamps with different actuals. "
        "Group by series, or aggregate to one row per timestamp.",
    )
    return series.list.filter(is_first & is_last & (check == 0))
