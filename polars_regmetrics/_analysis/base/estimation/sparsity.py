"""Actuals that are mostly zero, such as claims or intermittent demand."""

from collections.abc import Collection

import numpy as np

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.planning.grouping import Grouping
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import InputColumn, build_row_expr
from polars_regmetrics._engine.planning.specs import Sum, Term, build_count, build_sum
from polars_regmetrics._engine.state.aggregate_state import AggregateState

# With this many events expected, a group has none by chance in under 1% of samples.
_MIN_EXPECTED_EVENTS = 5
MIN_POSITIVE_SHARE = 0.99
"""Of a count's absolute total. A linear model predicts a few negative counts."""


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
    sums = context.get_aggregates(AggregateRequest(specs, grouping), state).arrays
    # Where the data has no event at all, the actuals are taken to be counts.
    event_count = (actual_counts - zero_counts).sum()
    event_size = np.nansum(sums[magnitude.key]) / event_count if event_count else 1.0
    found = {}
    for estimate, pairs in totals.items():
        is_rare = [
            (sums[signed.key] >= MIN_POSITIVE_SHARE * sums[absolute.key])
            & (sums[absolute.key] < _MIN_EXPECTED_EVENTS * event_size)
            for signed, absolute in pairs
        ]
        found[estimate.metrics] = np.logical_and.reduce([is_eventless, *is_rare]) & bool(pairs)
    return found
