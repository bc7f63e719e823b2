"""The integer time index and the step of a series, inferred from its timestamps.

A series is a list of structs, and each stage is one `list.eval` that adds fields. Polars does not
share common subexpressions inside a `group_by`, so one nested expression would repeat the work.
"""

from collections.abc import Iterable

import polars as pl

from polars_regmetrics._core.columns import TICKS_PER_SECOND
from polars_regmetrics._core.quantile_rule import get_field

# Merging two timestamps into one index costs this many regular differences. A few extra rows do
# not hide a monthly series, but sparse daily rows do not count as one.
_COLLISION_PENALTY = 3


def add_time_index(series: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Replace the sorted `time` field of `series`, of type `dtype`, with `index` and `step`.

    Each calendar gives a candidate index, whose step is its most frequent positive difference.
    The result is the first candidate with the most differences equal to its step. `step` is null
    for fewer than two distinct timestamps. The `actual` field is kept.
    """
    actual = get_field("actual")
    indices = list_candidate_indices(get_field("time"), dtype)
    series, indices = _add_fields(series, [actual], "index", indices)
    series, steps = _add_fields(
        series, [actual, *indices], "step", (compute_step(_subtract_previous(x)) for x in indices)
    )
    scores = map(score_regularity, map(_subtract_previous, indices), steps, strict=True)
    best_position = pl.concat_list(scores).list.arg_max()
    series, (best,) = _add_fields(series, [actual, *indices, *steps], "best", [best_position])

    def select_best(values: list[pl.Expr]) -> pl.Expr:
        return pl.coalesce(pl.when(best == i).then(value) for i, value in enumerate(values))

    return series.list.eval(pl.struct(actual, index=select_best(indices), step=select_best(steps)))


def _add_fields(
    series: pl.Expr, kept_fields: list[pl.Expr], prefix: str, values: Iterable[pl.Expr]
) -> tuple[pl.Expr, list[pl.Expr]]:
    """Return `series` with `kept_fields` and `values`, and references to the new fields."""
    fields = [value.alias(f"{prefix}{i}") for i, value in enumerate(values)]
    references = [get_field(field.meta.output_name()) for field in fields]
    return series.list.eval(pl.struct(*kept_fields, *fields)), references


def _subtract_previous(index: pl.Expr) -> pl.Expr:
    return index - index.shift()


def score_regularity(differences: pl.Expr, step: pl.Expr) -> pl.Expr:
    """Return how well a calendar fits, given the `differences` of consecutive indices in it."""
    return pl.when(differences == 0).then(-_COLLISION_PENALTY).otherwise(differences == step).sum()


def compute_step(differences: pl.Expr) -> pl.Expr:
    """Return the most frequent of the positive `differences`."""
    return differences.filter(differences > 0).mode().min()


def list_candidate_indices(time: pl.Expr, dtype: pl.DataType) -> list[pl.Expr]:
    """Return the Int64 indices of `time` in each calendar, in order of preference."""
    elapsed = time.to_physical().cast(pl.Int64)
    if dtype not in (pl.Date, pl.Datetime):
        return [elapsed]
    # Months and days use the local date, so month lengths and daylight saving have no effect.
    month = time.dt.year().cast(pl.Int64) * 12 + time.dt.month()
    day = time.dt.date().cast(pl.Int64)
    # Day 0 is a Thursday, and any fixed start of the week gives the same differences.
    active_day = day // 7 * (day % 7).n_unique() + (day % 7).rank("dense")
    if not isinstance(dtype, pl.Datetime):
        return [month, active_day, day]
    hour_ticks = 3600 * int(TICKS_PER_SECOND[dtype.time_unit])
    return [month, active_day, day, _compute_active_time(time, active_day, hour_ticks), elapsed]


def _compute_active_time(time: pl.Expr, active_day: pl.Expr, hour_ticks: int) -> pl.Expr:
    """Return local time in ticks, without the weekdays and hours that never occur in `time`."""
    ticks = time.dt.replace_time_zone(None).to_physical()
    time_of_day = time.dt.hour().rank("dense").cast(pl.Int64) * hour_ticks + ticks % hour_ticks
    # A day runs from its earliest to its latest time, so a 09:30 opening follows the last close.
    step = (
        compute_step(_subtract_previous(ticks)).clip(upper_bound=hour_ticks).fill_null(hour_ticks)
    )
    day_ticks = ((time_of_day.max() - time_of_day.min()) // step + 1) * step
    return active_day * day_ticks + time_of_day
