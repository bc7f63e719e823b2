"""Finds the groups that span few time blocks, and requests what they borrow their variance from."""

from collections.abc import Collection

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.autocorrelation import (
    MAX_LAG,
    MAX_SLOT_COUNT,
    SLOT,
    ShortGroups,
    build_borrowing_estimate,
)
from polars_regmetrics._analysis.base.estimation.dependence import BLOCK, build_time_key
from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._analysis.base.estimation.sampled_state import SampledState
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import Grouping, GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import (
    ROW_COUNT,
    Maximum,
    Sum,
    Term,
    build_maximum,
    wrap_input,
)
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState
from polars_regmetrics._engine.state.merge import join_new_columns

_MAX_SHORT_SHARE = 0.5
_MIN_ISOLATED_ROWS = 20
_MIN_PARENT_SLOTS = 24


def _summarize_spans(blocks: pl.DataFrame, key: str, block_count: int) -> pl.DataFrame:
    """Return each value of `key` with its `rows`, and whether it `is_short`."""
    span = pl.col(BLOCK).max() - pl.col(BLOCK).min() + 1
    dated = blocks.lazy().filter(pl.col(BLOCK) < block_count, pl.col("rows") > 0)
    is_short = span <= _MAX_SHORT_SHARE * block_count
    return (
        dated.group_by(key).agg(pl.col("rows").sum(), is_short=is_short).collect(engine="in-memory")
    )


def _is_mostly_short(spans: pl.DataFrame) -> bool:
    return bool(spans["rows"].filter(spans["is_short"]).sum() > spans["rows"].sum() / 2)


def _find_short_groups(sampled: SampledState, estimate: Estimate, block_count: int) -> Array:
    blocks = sampled.get_unit_table(sampled.dependence.blocks).select(
        GROUP_INDEX, BLOCK, rows=estimate.row_count.column
    )
    spans = _summarize_spans(blocks, GROUP_INDEX, block_count)
    # Among groups that cover the whole span, a tiny one can lie in few blocks by chance.
    min_rows = 2 if _is_mostly_short(spans) else _MIN_ISOLATED_ROWS
    is_short = np.zeros(sampled.state.table.height, bool)
    is_short[spans.filter("is_short", pl.col("rows") >= min_rows)[GROUP_INDEX]] = True
    return is_short


def _choose_parent_keys(
    state: AggregateState, grouping: Grouping, block_count: int, judged_groups: pl.DataFrame
) -> GroupKeys:
    """Return the keys that are not periods: their values in `judged_groups` cover a long span."""
    if not isinstance(grouping, GroupKeys):
        return GroupKeys()
    assert state.unit_table is not None
    blocks = state.unit_table.select(*state.key_names, BLOCK, rows=ROW_COUNT.column)
    return GroupKeys(
        frozendict(
            (name, expr)
            for name, expr in grouping.expressions.items()
            if not _is_mostly_short(
                _summarize_spans(blocks, name, block_count).join(
                    judged_groups, on=name, how="semi", nulls_equal=True
                )
            )
        )
    )


def _plan_extent(time: TimeProfile, estimate: Estimate) -> tuple[Maximum, Maximum]:
    """Return the negated first tick and the last tick of the rows that `estimate` uses."""
    conditions, ticks = estimate.metrics[0].used_rows.term.conditions, time.ticks.cast(pl.Float64)
    first, last = (
        build_maximum(Term(conditions, (wrap_input(x.fill_null(-np.inf)),)))
        for x in (-ticks, ticks)
    )
    return first, last


@ignore_float_errors
def request_short_groups(
    context: AnalysisContext,
    sampled: SampledState,
    grouping: Grouping,
    estimates: Collection[Estimate],
) -> ShortGroups | None:
    """Return the aggregates for the groups of `sampled` that span at most half of the blocks."""
    state, time = sampled.state, sampled.dependence.time
    if time is None or not estimates or len(time.steps) < MAX_LAG:
        return None
    block_count = (sampled.dependence.blocks.size or 1) - 1
    by_count = {e.row_count: e for e in estimates}
    masks = {count: _find_short_groups(sampled, e, block_count) for count, e in by_count.items()}
    if not (is_short := np.logical_or.reduce(list(masks.values()))).any():
        return None
    extents = {count: _plan_extent(time, estimate) for count, estimate in by_count.items()}
    specs = [spec for e in estimates for spec in build_borrowing_estimate(e).specs]
    request = AggregateRequest(
        (*specs, *(s for extent in extents.values() for s in extent)), grouping
    )
    short_state = context.get_aggregates(request, state.select_keys(is_short))
    step_counts: dict[Sum, Array] = {}
    for count, (first, last) in extents.items():
        ticks = [-short_state.arrays[first.key], short_state.arrays[last.key]]
        first_step, last_step = np.searchsorted(time.steps, ticks, side="right")
        lengths: Array = last_step - first_step + 1
        step_counts[count] = lengths * masks[count][is_short]
    # Slots are so long that the variogram's lags cover a typical short group.
    typical_steps = np.median(np.concatenate([c[c > 0] for c in step_counts.values()]))
    # A few days against a long reference cannot be their own parent.
    judged_state = short_state if typical_steps < _MIN_PARENT_SLOTS else state
    parent_keys = _choose_parent_keys(state, grouping, block_count, judged_state.table)
    parent_steps = typical_steps if parent_keys.key_names == grouping.key_names else len(time.steps)
    slot_length = int(min(typical_steps / (MAX_LAG - 1), parent_steps / _MIN_PARENT_SLOTS))
    slot_length = max(slot_length, 1 + len(time.steps) // MAX_SLOT_COUNT)
    slots = build_time_key(SLOT, time, np.arange(0, len(time.steps), slot_length))
    specs = [spec for e in estimates for spec in build_estimate(e.metrics, 2).specs]
    parent_state = context.get_aggregates(AggregateRequest(tuple(specs), parent_keys, (slots,)))
    parent_indices = np.zeros(short_state.table.height, int)
    if names := parent_keys.key_names:
        parents = parent_state.table.select(names).with_row_index(GROUP_INDEX)
        parent_indices = join_new_columns(short_state.table.select(names), parents, names)[
            GROUP_INDEX
        ].to_numpy()
    slot_counts = {count: np.ceil(steps / slot_length) for count, steps in step_counts.items()}
    return ShortGroups(
        np.flatnonzero(is_short), short_state, slot_counts, parent_indices, parent_state
    )
