"""The shifts that keep power sums precise when a value is far from 0."""

import sys
from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.planning.plan import MergeableScan
from polars_regmetrics._engine.planning.row_expr import InputColumn, Shift, ShiftedValue

_SAMPLE_ROW_COUNT = 512
_MIN_SHIFT_ROWS = 50_000  # On fewer rows, a sample costs more than an occasional second scan.
_MAX_MOMENT_ERROR = 1e-10
_MAX_PRODUCT_ERROR = 1e-3  # Higher products serve only standard errors.


def choose_shifts(dataset: Dataset, shifts: Sequence[Shift], *, is_final: bool) -> dict[str, float]:
    """Return a value for each of `shifts`: the mean of the first rows where that is far from 0.

    Unless the choice `is_final`, `find_imprecise_groups` corrects a poor one.
    """
    values = dict.fromkeys((shift.key for shift in shifts), 0.0)
    frame = dataset.source.frame
    if isinstance(frame, pl.DataFrame) and frame.height < _MIN_SHIFT_ROWS and not is_final:
        return values
    shifts = [s for s in shifts if all(isinstance(leaf, InputColumn) for leaf in s.value.leaves)]
    leaves = dict.fromkeys(leaf for shift in shifts for leaf in shift.value.leaves)
    if inputs := [leaf.expr.alias(leaf.key) for leaf in leaves if isinstance(leaf, InputColumn)]:
        rows = frame.lazy().select(inputs).head(_SAMPLE_ROW_COUNT)
        sampled = rows.select_seq(shift.value.expr.alias(shift.key) for shift in shifts)
        for column in sampled.collect(engine="in-memory"):
            sample = column.to_numpy()
            if len(sample := sample[np.abs(sample) < 1e150]):
                mean = float(sample.mean())
                values[column.name] = mean if abs(mean) > 5 * sample.std() else 0.0
    return values


@ignore_float_errors
def find_imprecise_groups(scan: MergeableScan, table: pl.DataFrame) -> Array:
    """Return whether each group of `table` lost a moment of `scan` to cancellation."""
    max_power = max(sum(isinstance(x, ShiftedValue) for x in s.term.factors) for s in scan.specs)
    is_imprecise = np.zeros(table.height, bool)
    for moment in scan.moments:
        specs = (moment.row_count, *moment.power_sums[:3])
        row_count, weight, first, second = (table[spec.key].to_numpy() for spec in specs)
        relative_variance = 1 - (first / weight) * (first / second)
        rounding_error = sys.float_info.epsilon * np.sqrt(row_count)
        limit = (rounding_error / _MAX_MOMENT_ERROR) ** (2 / (len(moment.power_sums) - 1))
        if max_power > 2:
            limit = np.maximum(limit, (rounding_error / _MAX_PRODUCT_ERROR) ** (2 / max_power))
        is_imprecise |= (row_count > 1) & (relative_variance < limit)
    return is_imprecise


def compute_group_shifts(
    scan: MergeableScan, shared_shifts: frozendict[str, float], is_imprecise: Array
) -> list[pl.Expr]:
    """Return a column for each shift of `scan`: the group's own mean where `is_imprecise`."""
    columns = {}
    for moment in scan.moments:
        key, (weight, first, *_) = moment.shift.key, moment.power_sums
        mean = first.column / weight.column
        correction = pl.when(mean.is_finite() & pl.Series(is_imprecise)).then(mean).otherwise(0.0)
        columns[key] = (shared_shifts[key] + correction).alias(key)
    return list(columns.values())
