"""Actuals that are mostly zero, such as claims or intermittent demand."""

from collections.abc import Collection

import numpy as np

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.planning.grouping import Grouping
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import InputColumn, build_row_expr
from polars_regmetrics._engine.planning.specs import Sum, Term, build_count, build_sum
from polars_regmetrics._engine.state.aggregate_state import AggregateState

# With this many events expected, a group has none by chance in under 1% of samples.
_MIN_EXPECTED_EVENTS = 5


def plan_zero_counts(context: AnalysisContext) -> tuple[Sum, ...]:
    """Return the counts of the predicted rows with an actual of 0 and with any, if it is a role."""
    if (actual := context.roles.actual) is None:
        return ()
    predictions = [model.required_columns[0] for model in context.roles.models.values()]
    column = context.builder.get_input(actual)
    is_zero = build_row_expr(column.column == 0, [column])
    return build_count(
        *context.builder.build_conditions(predictions), is_zero
    ), context.builder.count_rows(actual, *predictions)


def choose_dense_metric(roles: Roles) -> Metric:
    """Return the default metric for actuals that are not sparse."""
    has_quantiles = len(roles.forecasts) == len(roles.models)
    conditions = {
        "crps": len(roles.sample_forecasts) == len(roles.models),
        "scaled_pinball": has_quantiles and roles.backtest.has_history,
        "wis": has_quantiles,
        "mase": roles.backtest.has_history,
        "mae": True,
    }
    candidates = [resolve_metric(name) for name in conditions if conditions[name]]
    if not roles.saved:
        return candidates[0]
    saved: list[Metric] = [each for each in roles.saved.metrics.values() if each.is_linearizable]
    available = [metric for metric in candidates if any(map(metric.is_equivalent, saved))]
    return (available or saved or candidates)[0]


def choose_default_metric(context: AnalysisContext, state: AggregateState | None = None) -> Metric:
    """Return `choose_dense_metric`, but a squared error where half to nearly all actuals are 0.

    A `state` that has `plan_zero_counts` saves a scan.
    """
    metric = choose_dense_metric(context.roles)
    if metric.needs_forecast or not (counts := plan_zero_counts(context)):
        return metric
    state = state or context.provider.get_aggregates(AggregateRequest(counts))
    zero_count, actual_count = (state.arrays[spec.key].sum() for spec in counts)
    # MAE is minimized by the median, so it would reward a model that always predicts 0.
    squared_metric = resolve_metric("rmsse" if context.roles.backtest.has_history else "rmse")
    # Where every actual is 0, so does any metric.
    return squared_metric if 2 * zero_count >= actual_count > zero_count else metric


def plan_totals(column: InputColumn, row_count: Sum) -> tuple[Sum, Sum]:
    """Return the sums of `column` and of its absolute value, on the rows of `row_count`."""
    values = (build_row_expr(x, [column]) for x in (column.column, column.column.abs()))
    signed, absolute = (build_sum(Term(row_count.term.conditions, (value,))) for value in values)
    return signed, absolute


def find_eventless_groups(
    context: AnalysisContext,
    state: AggregateState,
    grouping: Grouping,
    estimates: Collection[Estimate],
) -> dict[tuple[PlannedMetric, ...], Array]:
    """Return, by each estimate's metrics, the groups that may lack a nonzero actual only by chance.

    The errors of such a group hardly vary, yet one event would move any metric far.
    """
    if not (counts := plan_zero_counts(context)) or context.roles.actual is None:
        return {}
    zero_counts, actual_counts = (state.arrays[spec.key] for spec in counts)
    if not (is_eventless := (zero_counts == actual_counts) & (actual_counts > 0)).any():
        return {}
    _, magnitude = plan_totals(context.builder.get_input(context.roles.actual), counts[1])
    totals = {
        estimate: [plan_totals(m.point, estimate.row_count) for m in estimate.metrics if m.point]
        for estimate in estimates
    }
    specs = (magnitude, *(spec for pairs in totals.values() for pair in pairs for spec in pair))
    sums = context.provider.get_aggregates(AggregateRequest(specs, grouping), state).arrays
    # Where the data has no event at all, the actuals are taken to be counts.
    event_count = (actual_counts - zero_counts).sum()
    event_size = np.nansum(sums[magnitude.key]) / event_count if event_count else 1.0
    found = {}
    for estimate, pairs in totals.items():
        is_rare = [
            (sums[signed.key] >= 0.99 * sums[absolute.key])
            & (sums[absolute.key] < _MIN_EXPECTED_EVENTS * event_size)
            for signed, absolute in pairs
        ]
        found[estimate.metrics] = np.logical_and.reduce([is_eventless, *is_rare]) & bool(pairs)
    return found
