"""Answers requests that have sums over windows, from the aggregates of each window's rows.

Where a sampling unit cuts through a window, each piece gets the window's value plus its own linear
effect on that. The pieces then add up to the window, so every variance estimator applies to them.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._engine.planning.averaging import WindowTerm, list_window_terms
from polars_regmetrics._engine.planning.grouping import (
    Grouping,
    GroupingSets,
    GroupKeys,
    SamplingUnitKey,
    group_by_columns,
)
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import ROW_COUNT, Sum
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState
from polars_regmetrics._engine.state.merge import join_new_columns, merge_tables
lazy from polars_regmetrics._analysis.base.context import AnalysisContext
lazy from polars_regmetrics._analysis.base.estimation.linearization import linearize_metrics
lazy from polars_regmetrics._inference.formula import compute_gradient, evaluate_formula


def aggregate_windows(
    context: AnalysisContext, request: AggregateRequest, base: AggregateState | None
) -> AggregateState:
    """Return the aggregates of a `request` that has sums over windows."""
    row_specs = (ROW_COUNT, *(spec for spec in request.specs if not list_window_terms(spec)))
    sums = [s for s in dict.fromkeys(request.specs) if isinstance(s, Sum) and list_window_terms(s)]
    counts = [spec for spec in sums if list_window_terms(spec)[0].role == "has_series"]
    sums, backtest = [spec for spec in sums if spec not in counts], context.roles.backtest
    by_row, by_series, by_unit = context.run_tasks(
        partial(context.provider.get_aggregates, replace(request, specs=row_specs), base),
        partial(_sum_windows, context, replace(request, unit_keys=()), backtest.series, counts),
        partial(_sum_windows, context, request, backtest.window_names, sums),
    )
    state: AggregateState = by_row
    key_names = state.key_names
    if counts:
        state = replace(state, table=join_new_columns(state.table, by_series, key_names))
    if sums:
        by_group = merge_tables([by_unit], key_names, [spec.key for spec in sums])
        state = replace(state, table=join_new_columns(state.table, by_group, key_names))
        if state.unit_table is not None:
            names = [*key_names, *(key.name for key in request.unit_keys)]
            state = replace(state, unit_table=join_new_columns(state.unit_table, by_unit, names))
    return state


def pool_single_steps(context: AnalysisContext, grouping: Grouping) -> AnalysisContext:
    """Return the context with pooled rows if a key is a time or horizon that no window repeats.

    `aggregate_windows` pools such groups too, but only after it has computed every window.
    """
    roles = context.roles
    if not (roles.backtest.averages_series and isinstance(grouping, GroupKeys)):
        return context
    for name in (name for name in (roles.time, HORIZON) if isinstance(name, str)):
        if any(
            key.meta.undo_aliases().meta.eq(to_expr(name)) for key in grouping.input_expressions
        ):
            keys = group_by_columns([*roles.backtest.window_names, name])
            counts = context.provider.get_aggregates(AggregateRequest(grouping=keys)).table
            if (counts[ROW_COUNT.key] == 1).all():
                return context.with_pooled_rows()
    return context


def _sum_windows(
    context: AnalysisContext, request: AggregateRequest, names: Sequence[str], sums: Sequence[Sum]
) -> pl.DataFrame:
    """Return `sums` by the groups and units of `request`, over the windows keyed by `names`."""
    if not sums:
        return pl.DataFrame()
    terms, grouping = {term for spec in sums for term in list_window_terms(spec)}, request.grouping
    groupings = grouping.split_sets() if isinstance(grouping, GroupingSets) else [grouping]
    products = {
        spec.key: math.prod((node.expr for node in spec.term.nodes), start=pl.lit(1.0))
        for spec in sums
    }
    keys = [*grouping.key_names, *(key.name for key in request.unit_keys)]

    def sum_pieces(grouping: GroupKeys) -> pl.DataFrame:
        pieces = _compute_pieces(context, grouping, request.unit_keys, names, terms)
        return merge_tables([pieces.select(*keys, **products)], keys, products)

    return pl.concat(context.map_tasks(sum_pieces, groupings))


def _list_pieces(state: AggregateState) -> tuple[pl.DataFrame, Array]:
    """Return the sums by unit, or by group without units, and the index of each one's group."""
    if state.unit_table is None:
        return state.table, np.arange(state.table.height)
    indices = state.table.select(state.key_names).with_row_index(GROUP_INDEX)
    if not state.key_names:
        return state.unit_table, np.zeros(state.unit_table.height, int)
    pieces = join_new_columns(state.unit_table, indices, state.key_names)
    return pieces, pieces[GROUP_INDEX].to_numpy()


@ignore_float_errors
def _linearize_metric(
    planned: PlannedMetric,
    state: AggregateState,
    pieces: pl.DataFrame,
    groups: Array,
    mean: PlannedMetric | None = None,
) -> Array:
    """Return a value for each of `pieces`, whose weighted mean in a group is its metric.

    `mean` is `planned` as a mean of pseudo-values, if it is no formula over sums.
    """
    values = evaluate_formula(planned.formula, state.arrays)[groups]
    if pieces.height == state.table.height or not (mean or planned.metric.has_delta_interval):
        return np.asarray(values)
    planned = mean or planned
    formula, weight_key = planned.formula, planned.total_weight.key
    totals = {key: state.arrays[key][groups] for key in {weight_key, *formula.meta.root_names()}}
    shares = pieces[weight_key].to_numpy() / totals[weight_key]
    changes = {spec.key: pieces[spec.key].to_numpy() / shares for spec in planned.sums}
    gradient = compute_gradient(formula, totals, changes)
    effects = np.nan_to_num(
        sum(gradient[key] * changes[key] for key in changes), posinf=0, neginf=0
    )
    return np.asarray(values + effects - np.bincount(groups, effects * shares)[groups])


@ignore_float_errors
def _compute_pieces(
    context: AnalysisContext,
    grouping: GroupKeys,
    unit_keys: Sequence[SamplingUnitKey],
    window_names: Sequence[str],
    terms: Collection[WindowTerm],
) -> pl.DataFrame:
    """Return the keys and `terms` of each piece: one window's rows in one group and one unit."""
    provider, window_keys = context.provider, group_by_columns(window_names, "§window").expressions
    metrics = [term.pooled for term in terms if term.pooled]
    specs = (*(term.row_count for term in terms), *(s for m in metrics for s in m.specs))
    by_window = GroupKeys(grouping.expressions | window_keys)
    request = AggregateRequest(specs, by_window, tuple(unit_keys))
    state, means = provider.get_aggregates(request), dict[PlannedMetric, PlannedMetric]()
    is_cut = state.unit_table is not None and state.unit_table.height > state.table.height
    pending = [m for m in metrics if m.needs_linearization and m.metric.is_linearizable]
    if is_cut and pending:
        linear, _, means = linearize_metrics(context, pending, by_window)
        mean_specs = (spec for mean in means.values() for spec in mean.sums)
        request = replace(request, specs=(*specs, *mean_specs))
        state = linear.provider.get_aggregates(request, state)
    pieces, windows = _list_pieces(state)
    group_names, columns = grouping.key_names, {}
    piece_names = [*by_window.key_names, *(key.name for key in unit_keys)]
    for term in terms:
        is_used = term.row_count.column > 0
        if term.role in ("is_used", "has_series"):
            columns[term.key] = is_used.cast(pl.Float64)
        elif term.role == "weight" and term.total_weight != term.row_count:
            columns[term.key] = term.total_weight.column
        elif term.role == "weight":
            window_counts = pl.Series(state.arrays[term.row_count.key][windows])
            columns[term.key] = pl.when(is_used).then(term.row_count.column / window_counts)
        elif term.pooled:
            values = _linearize_metric(term.pooled, state, pieces, windows, means.get(term.pooled))
            columns[term.key] = pl.when(is_used).then(pl.lit(pl.Series(values)))
    single_masks = {
        term: mask
        for term in terms
        # For a plain mean, pooling such a group changes nothing.
        if term.pooled and term.pooled.metric.trace.loss is None
        if (mask := _find_single_rows(state, term.row_count, group_names)[windows]).any()
    }
    if single_masks:
        split_keys = (*(SamplingUnitKey(*item) for item in window_keys.items()), *unit_keys)
        pooled_state = provider.get_aggregates(AggregateRequest(specs, grouping, split_keys))
        pooled_pieces, groups = _list_pieces(pooled_state)
        indexed = pooled_pieces[piece_names].with_row_index()
        order = join_new_columns(pieces[piece_names], indexed, piece_names)["index"].to_numpy()
        for term, mask in single_masks.items():
            assert term.pooled is not None
            pooled = _linearize_metric(term.pooled, pooled_state, pooled_pieces, groups)[order]
            is_pooled = pl.lit(mask) & (term.row_count.column > 0)
            columns[term.key] = (
                pl.when(is_pooled).then(pl.Series(pooled)).otherwise(columns[term.key])
            )
    return pieces.select(*piece_names, **columns)


def _find_single_rows(state: AggregateState, row_count: Sum, names: Sequence[str]) -> pl.Series:
    """Return for each window whether all windows of its group, by `names`, have one row."""
    largest = row_count.column.max()
    is_single = (largest.over(names) if names else largest) == 1
    return state.table.with_columns(is_single=is_single)["is_single"]
