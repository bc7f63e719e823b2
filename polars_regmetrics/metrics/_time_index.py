"""The integer time index and the step of a series, inferred from its timestamps.

A series is a list of structs, and each stage is one `list.eval` that adds fields. Polars does not
share common subexpressions inside a `group_by`, so one nested expression would repeat the work.
"""

from collections.abc import Iterable

import polars as pl

from polars_regmetrics._core.quantile_rule import get_field
from polars_regmetrics._core.time_indices import (
    compute_step,
    is_irregular,
    list_candidate_indices,
    score_regularity,
)


def add_time_index(series: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Replace the sorted `time` field of `series`, of type `dtype`, with `index` and `step`.

    Each calendar gives a candidate index, whose step is its most frequent positive difference.
    The result is the first candidate with the most differences equal to its step. `step` is null
    for fewer than two distinct timestamps. If no candidate fits, each timestamp is one step.
    The `actual` field is kept.
    """
    actual, time = get_field("actual"), get_field("time")
    indices = list(list_candidate_indices(time, time, dtype).values())
    series, indices = _add_fields(series, [actual], "index", indices)
    series, steps = _add_fields(
        series, [actual, *indices], "step", (compute_step(_subtract_previous(x)) for x in indices)
    )
    scores = map(score_regularity, map(_subtract_previous, indices), steps, strict=True)
    best_position = pl.concat_list(scores).list.arg_max()
    series, (best,) = _add_fields(series, [actual, *indices, *steps], "best", [best_position])

    def select_best(values: list[pl.Expr]) -> pl.Expr:
        return pl.coalesce(pl.when(best == i).then(value) for i, value in enumerate(values))

    series = series.list.eval(
        pl.struct(actual, index=select_best(indices), step=select_best(steps))
    )
    index, step = get_field("index"), get_field("step")
    is_ranked = is_irregular(_subtract_previous(index), step)
    return series.list.eval(
        pl.struct(
            actual,
            index=pl.when(is_ranked).then(index.rank("dense").cast(pl.Int64)).otherwise(index),
            step=pl.when(is_ranked).then(1).otherwise(step),
        )
    )


def _add_fields(
    series: pl.Expr, kept_fields: list[pl.Expr], prefix: str, values: Iterable[pl.Expr]
) -> tuple[pl.Expr, list[pl.Expr]]:
    """Return `series` with `kept_fields` and `values`, and references to the new fields."""
    fields = [value.alias(f"{prefix}{i}") for i, value in enumerate(values)]
    references = [get_field(field.meta.output_name()) for field in fields]
    return series.list.eval(pl.struct(*kept_fields, *fields)), references


def _subtract_previous(index: pl.Expr) -> pl.Expr:
    return index - index.shift()
