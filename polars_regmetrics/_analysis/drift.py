"""Metrics by calendar period."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from polars_regmetrics._analysis.assumptions import require_time
from polars_regmetrics._analysis.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.evaluation import evaluate_groups, list_result_columns
from polars_regmetrics._binning.edges import round_up_width
from polars_regmetrics._binning.periods import choose_calendar_period
from polars_regmetrics._binning.time_profile import TimeProfile, get_local_calendar_zone, to_ticks
from polars_regmetrics._core.columns import Columns, list_columns
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._definition.metric import Metric

_MAX_PERIOD_COUNT = 40


def choose_period(profile: TimeProfile, *, min_month_count: int = 6) -> str | float:
    """Return a period that suits the span and the spacing of the times."""
    (first, last), ticks_per_day = profile.core_range, profile.ticks_per_day
    span = last - first
    step = float(np.median(np.diff(profile.steps))) if len(profile.steps) > 1 else 1.0
    if ticks_per_day is None:
        width = round_up_width(max(span / _MAX_PERIOD_COUNT, step) or 1.0)
        return width if width % 1 else int(width)
    span_days = span / ticks_per_day
    period = choose_calendar_period(span_days, step / ticks_per_day, _MAX_PERIOD_COUNT)
    # A month's interval rests on more evidence, so months are preferred once there are enough.
    return "1mo" if period == "1w" and span_days > 29 * min_month_count else period


def build_periods(profile: TimeProfile, every: str | float) -> tuple[pl.Expr, pl.Expr]:
    """Return each row's period, and the end of the period that starts at the column "period"."""
    period = pl.col("period")
    if profile.ticks_per_day is None:
        check_number(f'With numbers in "{profile.name}", every', every, above=0)
        return profile.time // every * every, period + every
    try:
        epoch = pl.Series([0]).cast(profile.dtype)
        if not isinstance(every, str) or (epoch.dt.offset_by(every) <= epoch).any():
            raise ValueError(every)
        epoch.dt.truncate(every)
    except pl.exceptions.PolarsError, ValueError:
        raise InputError(
            f'every must be a period such as "1d", "1w" or "1mo" that suits "{profile.name}", '
            f"not {every!r}."
        ) from None
    return profile.compute_period(every), _compute_period_end(period, profile.dtype, every)


def _compute_period_end(start: pl.Expr, dtype: pl.DataType, every: str) -> pl.Expr:
    if not (zone := get_local_calendar_zone(dtype, every)):
        return start.dt.offset_by(every)
    # The next midnight can occur twice or not at all.
    end = start.dt.replace_time_zone(None).dt.offset_by(every)
    return end.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")


def _is_partial(profile: TimeProfile, period_end: pl.Expr) -> pl.Expr:
    """Return whether the data starts or stops inside a period by more than its usual gap."""
    (first, last), dtype = profile.core_range, profile.dtype
    start, end = (to_ticks(x, dtype).cast(pl.Float64) for x in (pl.col("period"), period_end))
    # Nearly the longest gap, so that nights and weekends do not count as missing data.
    gaps = np.diff(profile.steps[(profile.steps >= first) & (profile.steps <= last)])
    usual_gap = pl.lit(float(np.quantile(gaps, 0.97, method="lower")) if len(gaps) else 1.0)
    if dtype == pl.Datetime:
        usual_gap = pl.max_horizontal(usual_gap, (end - start) / 100)
    return ((first - usual_gap >= start) | (last + usual_gap < end)).fill_null(False)


def _is_shorter(every: str | float | None, other: str | float | None) -> bool:
    if every is None or other is None:
        return False
    if isinstance(every, str) and isinstance(other, str):
        epoch = pl.Series([0]).cast(pl.Datetime)
        return bool((epoch.dt.offset_by(every) < epoch.dt.offset_by(other)).item())
    return float(every) < float(other)


def evaluate_periods(
    context: AnalysisContext,
    every: str | float | None,
    by: Columns,
    metrics: Mapping[str, Metric],
    ci: float | None,
) -> pl.DataFrame:
    """See `Audit.over_time`."""
    result_columns = list_result_columns(metrics, ci, ["partial"])
    resolve_keys(context.schema, by, result_columns)
    context = context.cache_inputs(metrics.values(), list_columns(by), reads_time=True)
    profile = require_time(context, "over_time")
    period, end = build_periods(profile, choose_period(profile) if every is None else every)
    if (saved := context.roles.saved) and _is_shorter(every, saved.every):
        raise saved.build_error(f"Periods of every={every!r} are")
    keys = resolve_keys(context.schema, by, result_columns, period=period)
    table = keys.rename_keys(evaluate_groups(context, keys.grouping, metrics, ci))
    return table.insert_column(1, table.select(partial=_is_partial(profile, end)).to_series())
