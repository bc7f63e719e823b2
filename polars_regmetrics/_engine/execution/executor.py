"""Runs a plan's steps in order, each on the state of those before it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.execution import shifts
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.grouping import aggregate_groups, aggregate_whole_groups
from polars_regmetrics._engine.execution.order_statistics import Sample, compute_order_statistics
from polars_regmetrics._engine.execution.query_builder import (
    TermSimplifier,
    build_query,
    combine_conditions,
)
from polars_regmetrics._engine.planning.plan import MergeableScan, OrderScan, Plan, WholeGroupScan
from polars_regmetrics._engine.planning.row_expr import InputColumn, ShiftedValue
from polars_regmetrics._engine.planning.specs import DerivedValue
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._engine.state.merge import join_new_columns

type _RowScan = MergeableScan | OrderScan | WholeGroupScan


class PlanExecutor:
    """Runs one `plan` on one `dataset`."""

    def __init__(self, plan: Plan, dataset: Dataset) -> None:
        self._plan, self._request, self._dataset = plan, plan.request, dataset
        self._key_names = plan.request.grouping.key_names
        self._unit_key_names = [*self._key_names, *(key.name for key in plan.request.unit_keys)]

    def run_plan(self, base: AggregateState | None) -> AggregateState:
        """Return `base`, or an empty state, extended by the plan's aggregates."""
        self._validate_plan()
        state = base or AggregateState(tuple(self._key_names), pl.DataFrame())
        if base is not None and self._request.unit_keys:
            state = replace(state, unit_table=None)
        for step in self._plan.steps:
            match step:
                case MergeableScan():
                    state = self._run_mergeable_scan(step, state)
                case OrderScan():
                    state = self._run_order_scans(state)
                case WholeGroupScan():
                    state = self._run_whole_group_scan(step, state)
                case DerivedValue():
                    state = replace(
                        state, table=state.table.with_columns(**{step.key: step.formula})
                    )
        return state

    def _validate_plan(self) -> None:
        for scan in self._plan.steps:
            if isinstance(scan, WholeGroupScan) and not self._dataset.is_local:
                raise InputError(
                    f"{scan.specs[0].metric_name} needs each group's rows in one process, so it "
                    "cannot be merged across Dask's workers. Omit the metric, or omit client=."
                )

    def _build_simplifier(self, scan: _RowScan, state: AggregateState) -> TermSimplifier:
        null_free = (c for c in scan.inputs if self._dataset.is_null_free(c.source_names))
        keys = (shift.key for shift in scan.shifts if shift.key not in state.table)
        zero_shifts = frozenset(key for key in keys if not state.shifts[key])
        return TermSimplifier(scan.inputs, frozenset(null_free), zero_shifts)

    def _bind_parameters(
        self, query: ScanQuery, scan: _RowScan, state: AggregateState
    ) -> ScanQuery:
        """Give the rows of `query` the shifts and the earlier aggregates that `scan` reads."""
        keys = [leaf.key for leaf in scan.leaves if not isinstance(leaf, InputColumn)]
        per_group = [key for key in keys if key in state.table]
        shared = {k: state.shifts[k] for k in keys if k not in per_group and state.shifts[k]}
        if shared:
            query = replace(query, constants=shared)
        if per_group or (state.is_partial and self._key_names):
            parameters = state.table.select(*self._key_names, *per_group)
            return replace(query, parameters=parameters, join_keys=self._key_names)
        return query

    def _aggregate_scan(
        self, scan: MergeableScan, state: AggregateState
    ) -> tuple[pl.DataFrame, pl.DataFrame | None]:
        """Return the aggregates of `scan` by group and, if requested, by group and unit."""
        request = self._request
        query, aliases = build_query(scan, self._build_simplifier(scan, state))
        query = self._bind_parameters(query, scan, state)
        table = aggregate_groups(self._dataset, request.grouping, query, request.unit_keys)

        def add_aliases(result: pl.DataFrame) -> pl.DataFrame:
            return result.hstack([result[key].alias(alias) for alias, key in aliases.items()])

        groups = query.merge_results([table], self._key_names) if request.unit_keys else table
        if not state.table.width:
            groups = _sort_groups(groups, self._key_names)
        return add_aliases(groups), add_aliases(table) if request.unit_keys else None

    def _run_mergeable_scan(self, scan: MergeableScan, state: AggregateState) -> AggregateState:
        is_shift_final = self._request.needs_shared_shifts
        if new_shifts := [shift for shift in scan.shifts if shift.key not in state.shifts]:
            chosen = shifts.choose_shifts(self._dataset, new_shifts, is_final=is_shift_final)
            state = replace(state, shifts=state.shifts | chosen)
        table, unit_table = self._aggregate_scan(scan, state)
        if state.table.width:
            table = join_new_columns(state.table, table, self._key_names)
        if unit_table is None:
            unit_table = state.unit_table
        elif state.unit_table is not None:
            unit_table = join_new_columns(state.unit_table, unit_table, self._unit_key_names)
        for check in scan.checks:
            if table[check.invalid_count.key].sum():
                raise InputError(check.message)
        state = replace(state, table=table, unit_table=unit_table)
        return (
            self._update_imprecise_moments(scan, state)
            if scan.moments and not is_shift_final
            else state
        )

    def _update_imprecise_moments(
        self, scan: MergeableScan, state: AggregateState
    ) -> AggregateState:
        """Sum again, around their own means, the groups whose variance was lost to an offset."""
        is_imprecise = shifts.find_imprecise_groups(scan, state.table)
        if not is_imprecise.any():
            return state
        group_shifts = shifts.compute_group_shifts(scan, state.shifts, is_imprecise)
        state = replace(state, table=state.table.with_columns(group_shifts))
        shifted = tuple(
            spec
            for spec in scan.specs
            if any(isinstance(factor, ShiftedValue) for factor in spec.term.factors)
        )
        table, unit_table = self._aggregate_scan(
            MergeableScan(shifted), state.filter_groups(is_imprecise)
        )
        if unit_table is not None and state.unit_table is not None:
            unit_table = _update_rows(state.unit_table, unit_table, self._unit_key_names)
        table = _update_rows(state.table, table, self._key_names)
        return replace(state, table=table, unit_table=unit_table)

    def _build_row_query(self, scan: _RowScan, state: AggregateState) -> ScanQuery:
        query = ScanQuery({column.key: column.expr for column in scan.inputs})
        return self._bind_parameters(query, scan, state)

    def _run_order_scans(self, state: AggregateState) -> AggregateState:
        """Run together the order scans that `state` lacks, and has all the parameters of."""
        known = {*state.table.columns, *state.shifts}
        scans = (
            scan
            for scan in self._plan.steps
            if isinstance(scan, OrderScan) and scan.specs[0].key not in known
            if all(isinstance(leaf, InputColumn) or leaf.key in known for leaf in scan.leaves)
        )
        tables = self._dataset.scheduler.map_tasks(partial(self._select_statistics, state), scans)
        return replace(state, table=state.table.hstack([c for table in tables for c in table]))

    def _select_statistics(self, state: AggregateState, scan: OrderScan) -> pl.DataFrame:
        first = scan.specs[0]
        weights = self._build_simplifier(scan, state).reduce_term(first.weights)
        weight = weights.factors[0].expr if weights.factors else None
        sample = Sample(first.value.expr, weight, combine_conditions(weights.conditions))
        # Positions are read per group, not per row, so they stay out of the join.
        row_scan = OrderScan((replace(first, dependencies=(first.value, *weights.nodes)),))
        query = self._build_row_query(row_scan, state)
        return compute_order_statistics(
            self._dataset, self._request.grouping, query, sample, scan.specs, state.table
        )

    def _run_whole_group_scan(self, scan: WholeGroupScan, state: AggregateState) -> AggregateState:
        aggregates = {spec.key: spec.expr for spec in scan.specs}
        query = self._build_row_query(scan, state)
        table = aggregate_whole_groups(self._dataset, self._request.grouping, query, aggregates)
        return replace(state, table=join_new_columns(state.table, table, self._key_names))


def _sort_groups(table: pl.DataFrame, key_names: Sequence[str]) -> pl.DataFrame:
    if len(key_names) != 1:
        return table.sort(key_names, nulls_last=True) if key_names else table
    # For the usual single key, this avoids the planning of a query.
    key = table[key_names[0]]
    if key.dtype.is_integer() and key.dtype not in (pl.Int128, pl.UInt128) and not key.has_nulls():
        return table if key.is_sorted() else table[key.to_numpy().argsort()]
    return table[key.arg_sort(nulls_last=True)]


def _update_rows(
    table: pl.DataFrame, update: pl.DataFrame, key_names: Sequence[str]
) -> pl.DataFrame:
    renamed = {name: f"{name}'" for name in update.columns if name not in key_names}
    joined = join_new_columns(table, update.rename(renamed), key_names)
    updated = (pl.coalesce(new, name).alias(name) for name, new in renamed.items())
    return joined.with_columns(updated).drop(renamed.values())
