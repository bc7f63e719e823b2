"""Actual against expected in bins of equal weight: reliability, lift and double lift."""

import numpy as np
import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.intervals import check_confidence_level
from polars_regmetrics._analysis.scoring.compare import check_baseline
from polars_regmetrics._core.arrays import Array, build_nullable_series
from polars_regmetrics._core.columns import Columns, map_indices
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._definition.metric import MetricDefinition
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import build_order_statistic, wrap_input
from polars_regmetrics.metrics._arithmetic import compute_factor

MAX_BIN_COUNT = 1000
_MAX_TABLE_SIZE = 2**22
_BIN = "§bin"
_RESULT_COLUMNS = (
    "predicted", "bin", "n", "weight", "mean_predicted",
    "mean_actual", "mean_actual_lo", "mean_actual_hi",
)  # fmt: skip


def _compute_mean_actual(rows: Rows) -> pl.Expr:
    return rows.mean(rows.actual)


def _compute_mean_prediction(rows: Rows) -> pl.Expr:
    return rows.mean(rows.predicted)


# Unlike the public metrics, these need no further sum to propagate a NaN in the other column.
_MEAN_ACTUAL, _MEAN_PREDICTION = (
    MetricDefinition(function, propagates=True)()
    for function in (_compute_mean_actual, _compute_mean_prediction)
)


def compute_calibration(
    context: AnalysisContext, by: Columns, bin_count: int, baseline: str | None, ci: float | None
) -> pl.DataFrame:
    """See `Audit.compute_calibration`."""
    check_number("bin_count", bin_count, at_least=1, at_most=MAX_BIN_COUNT, whole=True)
    if ci is not None:
        check_confidence_level(ci)
    context.require_rows("compute_calibration")
    context.require_actual("compute_calibration")
    context = context.with_point_models().with_pooled_rows()
    check_baseline(context, metrics.mae(), baseline)
    columns = _RESULT_COLUMNS if baseline is None else (*_RESULT_COLUMNS, "mean_baseline")
    keys = resolve_keys(context.schema, by, columns)
    reads_time = ci is not None and context.uses_time_dependence
    context = context.cache_inputs([], keys.grouping.input_expressions, reads_time=reads_time)
    tables = context.map_tasks(
        lambda name: _compute_bins(context, name, baseline, keys.grouping, int(bin_count), ci),
        (name for name in context.roles.models if name != baseline),
    )
    table, key_names = pl.concat(tables), keys.grouping.key_names
    table = table.sort(key_names, nulls_last=True, maintain_order=True) if key_names else table
    return keys.rename_keys(table.select(*key_names, *columns))


def _choose_edges(quantiles: Array) -> Array:
    """Return each group's inclusive upper edges, from its quantiles at levels 0 to 1.

    A value that fills the distance between two levels gets a bin of its own.
    """
    quantiles = np.where(np.isnan(quantiles), np.inf, quantiles)
    is_repeated = quantiles[:, :-1] == quantiles[:, 1:]
    is_first = is_repeated & ~np.column_stack([np.zeros(len(quantiles), bool), is_repeated[:, :-1]])
    edges = np.where(is_first, np.nextafter(quantiles[:, :-1], -np.inf), quantiles[:, :-1])
    return np.sort(edges[:, 1:], axis=1)


def _build_bin(value: pl.Expr, edges: Array, group_index: pl.Expr) -> pl.Expr:
    """Return the number of its group's `edges` below each `value`, or a code in that order."""
    breaks = np.unique(np.nextafter(edges[edges < np.inf], np.inf))
    code = value.fill_nan(np.inf).bin_intervals(pl.Series(breaks), labels=False)
    if len(edges) <= 1:
        return code
    if len(edges) * (len(breaks) + 1) <= _MAX_TABLE_SIZE:
        lower_ends = np.r_[-np.inf, breaks]
        table = pl.Series(
            np.ravel([each.searchsorted(lower_ends) for each in edges]), dtype=pl.Int16
        )
        return map_indices(table, group_index * len(lower_ends) + code)
    exceeds = (value > map_indices(pl.Series(column), group_index) for column in edges.T)
    return pl.sum_horizontal(exceeds)


def _compute_bins(
    context: AnalysisContext,
    name: str,
    baseline: str | None,
    grouping: GroupKeys,
    bin_count: int,
    ci: float | None,
) -> pl.DataFrame:
    roles, schema = context.roles, context.schema
    models = [roles.models[each] for each in (name, baseline) if each is not None]
    columns = [column for model in models for column in model.required_columns]
    actual = context.plan_metric(_MEAN_ACTUAL, models[0], columns)
    means = {
        label: context.plan_metric(_MEAN_PREDICTION, model, columns)
        for label, model in zip(("mean_predicted", "mean_baseline"), models, strict=False)
    }
    values = [resolve_float(schema, column) for column in columns]
    value = values[0] if baseline is None else compute_factor(*values)
    statistics = [
        build_order_statistic(wrap_input(value), actual.total_weight.term, level / bin_count)
        for level in range(bin_count + 1)
    ]
    state = context.get_aggregates(
        AggregateRequest((*context.builder.weight_checks, *statistics), grouping)
    )
    quantiles = state.table.select(spec.key for spec in statistics).cast(pl.Float64).to_numpy()
    key = _build_bin(value, _choose_edges(quantiles), state.build_group_index(grouping))
    binned = GroupKeys(grouping.expressions | {_BIN: key})
    table = _evaluate_bins(context, binned, actual, list(means.values()), ci).with_columns(
        predicted=pl.lit(name),
        n=actual.row_count.column.cast(pl.Int64),
        weight=actual.total_weight.column,
        mean_actual=actual.formula,
        **{label: planned.formula for label, planned in means.items()},
    )
    index = pl.int_range(1, pl.len() + 1)
    table = table.filter(pl.col("n") > 0).with_columns(
        bin=index.over(grouping.key_names) if grouping.key_names else index
    )
    return table.select(*grouping.key_names, *_RESULT_COLUMNS, *list(means)[1:])


def _evaluate_bins(
    context: AnalysisContext,
    grouping: GroupKeys,
    actual: PlannedMetric,
    others: list[PlannedMetric],
    ci: float | None,
) -> pl.DataFrame:
    """Return the aggregates of `actual` and `others`, with the interval of `actual`."""
    specs = tuple(spec for planned in (actual, *others) for spec in planned.specs)
    if ci is None:
        table = context.get_aggregates(AggregateRequest(specs, grouping)).table
        bounds = (np.full(table.height, np.nan),) * 2
    else:
        context, dependence = sampling.prepare_inference(context, [], grouping)
        sampled, intervals = sampling.estimate_intervals(
            context, dependence, grouping, [actual], specs, ci
        )
        table, bounds = sampled.state.table, intervals[actual]
    return table.with_columns(map(build_nullable_series, _RESULT_COLUMNS[-2:], bounds, strict=True))
