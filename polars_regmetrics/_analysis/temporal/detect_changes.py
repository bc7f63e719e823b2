"""Detects steps, trends and spikes in a metric over time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.defaults import choose_default_metric
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.assumptions import require_time
from polars_regmetrics._analysis.base.estimation.autocorrelation import MAX_SLOT_COUNT, SLOT
from polars_regmetrics._analysis.base.estimation.dependence import build_time_key
from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._analysis.base.estimation.linearization import linearize_metrics
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._analysis.scoring.split_gap import compute_contrast_p_value
from polars_regmetrics._analysis.temporal.metric_series import Change, MetricSeries
from polars_regmetrics._analysis.temporal.series_mix import SeriesMix
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Columns, list_columns
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, to_arrays
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.testing import compute_family_q_values

_SCHEMA = pl.Schema(
    {GROUP_INDEX: pl.UInt32()}
    | dict.fromkeys(["predicted", "metric", "kind"], pl.String())
    | dict.fromkeys(["start", "end", "n", "value", "reference_value", "q_value"], pl.Float64())
)
_RESULT_COLUMNS = _SCHEMA.names()[1:]

_EXPECTED = " expected"


def _iterate_series(
    table: pl.DataFrame, estimate: Estimate
) -> Iterator[tuple[int, MetricSeries, Array | None]]:
    """Yield each group's index, series and any expected values, from a sorted `table` of slots."""
    keys = [spec.key for spec in estimate.specs if spec.key in table]
    is_known = pl.all_horizontal(spec.column.is_finite() for spec in estimate.sums)
    for part in table.filter(estimate.row_count.column > 0, is_known).partition_by(GROUP_INDEX):
        sums, expected = to_arrays(part[keys]), None
        if own := {
            key: part[key + _EXPECTED].to_numpy() for key in keys if key + _EXPECTED in part
        }:
            expected = evaluate_formula(estimate.metrics[0].formula, sums | own)
            expected = expected if np.isfinite(expected).all() else None
        series = MetricSeries(estimate, sums, part["first", "last"].to_numpy())
        yield part[GROUP_INDEX][0], series, expected


def detect_changes(
    context: AnalysisContext, metric: Metric | None, by: Columns, fdr: float
) -> pl.DataFrame:
    """See `Audit.detect_changes`."""
    check_number("fdr", fdr, above=0, below=1)
    keys = resolve_keys(context.schema, by, _RESULT_COLUMNS)
    # Each cutoff has the same mix of horizons, which the times of the actuals do not.
    context = context.with_origin_time().cache_inputs(
        [metric] if metric else [], list_columns(by), reads_time=True
    )
    metric = metric or choose_default_metric(context)
    sampling.require_testable(metric, "detect_changes")
    return keys.rename_keys(find_changes(context, [metric], keys.grouping, fdr))


@ignore_float_errors
def find_changes(
    context: AnalysisContext, metrics: Sequence[Metric], grouping: GroupKeys, fdr: float
) -> pl.DataFrame:
    """Return the changes in each of `metrics` that pass at `fdr`, over its groups and models."""
    time = require_time(context, "detect_changes")
    starts = time.day_starts[:: 1 + len(time.day_starts) // MAX_SLOT_COUNT]
    planned = [
        {n: context.builder.plan_metric(m, x) for n, x in context.list_scorable_models(m).items()}
        for m in metrics
    ]
    means: dict[PlannedMetric, PlannedMetric] = {}
    if pending := [p for each in planned for p in each.values() if p.metric.kind != "sums"]:
        context, _, means = linearize_metrics(context, pending, grouping)
    estimates = [
        {name: build_estimate((means.get(p, p),), 2) for name, p in by_name.items()}
        for by_name in planned
    ]
    specs = tuple(spec for by_name in estimates for e in by_name.values() for spec in e.specs)
    slots = build_time_key(SLOT, time, starts)
    state, mix = context.run_tasks(
        partial(context.get_aggregates, AggregateRequest(specs, grouping, (slots,))),
        partial(SeriesMix, context, time, grouping, [e for x in estimates for e in x.values()]),
    )
    table = _add_slot_bounds(state.indexed_unit_table, time, starts)
    if (expected_sums := mix.sum_expected(slots)) is not None:
        table = table.join(expected_sums, [GROUP_INDEX, SLOT], suffix=_EXPECTED)
    table = table.sort(GROUP_INDEX, SLOT)
    for name, estimate in (item for by_name in estimates for item in by_name.items()):
        if estimate.metrics[0].exact:
            continue  # Pseudo-values are NaN in a group that is too small to test.
        sampling.require_finite(
            name,
            estimate.metrics[0].metric,
            [float(table[s.key].sum()) for s in estimate.sums],
            "time",
        )
    rows = []
    for by_name in estimates:
        # Each series has two families of tests: of its level, and for spikes.
        families = [
            (group, name, series, family)
            for name, estimate in by_name.items()
            for group, series, expected in _iterate_series(table, estimate)
            for family in series.find_changes(fdr, expected)
        ]
        q_values = compute_family_q_values([[c.p_value for c in each[-1]] for each in families])
        for (group, name, series, family), family_q_values in zip(families, q_values, strict=True):
            for change, q_value in zip(family, family_q_values, strict=True):
                if q_value > fdr:
                    continue
                in_group = _match_group(grouping, state.table.slice(group, 1))
                if context.roles.cluster is not None and not mix.is_panel:
                    cluster_p_value = _test_clusters(context, time, name, in_group, series, change)
                    q_value = max(q_value, cluster_p_value)
                    if q_value > fdr:
                        continue
                *description, value, reference = series.describe_change(change)
                if series.estimate.metrics[0].exact:
                    value, reference = _recompute_change(
                        context, time, name, in_group, series, change
                    )
                if q_value <= fdr and value is not None and value != reference:
                    rows.append((group, name, *description, value, reference, q_value))
    model_order = pl.col("predicted").cast(pl.Enum(list(context.roles.models)))
    result = pl.DataFrame(rows, _SCHEMA, orient="row")
    result = result.sort(GROUP_INDEX, model_order, "start", maintain_order=True)
    times = (time.to_times(result[name].to_numpy()).alias(name) for name in ("start", "end"))
    keys = [state.table[name].gather(result[GROUP_INDEX]) for name in grouping.key_names]
    result = result.with_columns(*keys, *times, pl.col("n").cast(pl.Int64))
    return result.select(*grouping.key_names, *_RESULT_COLUMNS)


def _add_slot_bounds(table: pl.DataFrame, time: TimeProfile, starts: Array) -> pl.DataFrame:
    """Add each slot's `first` and `last` tick. Drop undated rows and sentinel times."""
    stops = np.r_[starts[1:], len(time.steps)][: len(starts)]
    slots = pl.DataFrame({"first": time.steps[starts], "last": time.step_ends[stops - 1]})
    slots = slots.with_columns(pl.row_index().cast(table.schema[SLOT]).alias(SLOT))
    first, last = time.core_range
    return table.join(slots.filter(pl.col("last") >= first, pl.col("first") <= last), on=SLOT)


def _match_group(grouping: GroupKeys, group: pl.DataFrame) -> list[pl.Expr]:
    return [
        key.eq_missing(pl.lit(group[name]).first()) for name, key in grouping.expressions.items()
    ]


def _recompute_change(
    context: AnalysisContext,
    time: TimeProfile,
    name: str,
    in_group: list[pl.Expr],
    series: MetricSeries,
    change: Change,
) -> list[Any]:
    """Return the exact metric in both periods of a `change` that pseudo-values showed."""
    context = context.with_models({name: context.roles.models[name]}).with_pooled_rows()
    values = []
    for indices in (change.indices, change.reference_indices):
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        is_inside = pl.any_horizontal(time.is_within_ticks(*series.get_bounds(run)) for run in runs)
        period = context.filter_rows(pl.all_horizontal(is_inside, *in_group))
        values.append(evaluate_groups(period, GroupKeys(), {"value": series.metric}, None)["value"])
    return [value.item() for value in values]


def _test_clusters(
    context: AnalysisContext,
    time: TimeProfile,
    name: str,
    in_group: list[pl.Expr],
    series: MetricSeries,
    change: Change,
) -> float:
    """Return the p-value that the two periods of `change` differ by more than their clusters do."""
    is_inside = time.is_within_ticks(*series.get_bounds(change.indices))
    is_reference = time.is_within_ticks(*series.get_bounds(change.reference_indices))
    provider = context.provider.filter_rows(pl.all_horizontal(is_inside | is_reference, *in_group))
    roles = replace(context.roles, models={name: context.roles.models[name]}, time=None)
    return compute_contrast_p_value(AnalysisContext(provider, roles), is_inside, series.metric)
