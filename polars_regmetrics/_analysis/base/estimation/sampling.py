"""Requests the aggregates that intervals and tests need, and passes them to inference."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.averaging import pool_single_steps
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import intervals
from polars_regmetrics._analysis.base.estimation.assumptions import choose_dependence
from polars_regmetrics._analysis.base.estimation.dependence import DependenceModel
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._analysis.base.estimation.sampled_state import SampledState
from polars_regmetrics._analysis.base.estimation.short_groups import request_short_groups
from polars_regmetrics._analysis.base.estimation.sparsity import (
    find_eventless_groups,
    plan_zero_counts,
)
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import Grouping, GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric, plan_quantile_share
from polars_regmetrics._engine.planning.specs import (
    AggregateSpec,
    OrderStatistic,
    Sum,
    build_order_statistic,
)
from polars_regmetrics._engine.state.aggregate_state import AggregateState
from polars_regmetrics._inference.distribution import Interval
from polars_regmetrics._inference.formula import evaluate_formula
lazy from polars_regmetrics._analysis.base.estimation.linearization import linearize_metrics


class NonFiniteMetricError(InputError):
    """A metric is NaN or infinite over all rows."""


def require_testable(metric: Metric, method: str) -> None:
    """Raise InputError unless a difference in `metric` has a standard error."""
    if metric.trace.is_opaque:
        reason = "combines rows without the reducers of prm.Rows. Write it with those"
    elif not metric.is_linearizable:
        reason = "depends on one extreme row. Use a quantile, such as quantile_ae:0.99"
    elif not (metric.definition.interval or metric.definition.is_builtin):
        reason = "is declared with interval=False. Choose another metric"
    else:
        return
    raise InputError(f"{method} needs a metric with a standard error, and {metric.name} {reason}.")


def require_finite(name: str, metric: Metric, values: Sequence[float], subject: str) -> None:
    """Raise InputError unless the overall `values` of `metric` for the model `name` are finite."""
    if not np.isfinite(values).all():
        raise NonFiniteMetricError(
            f'{metric.name} of "{name}" is not a finite number over all rows, so no {subject} can '
            "be compared with it. Filter out the rows with NaN or infinity, or choose another "
            "metric."
        )


def is_total(planned: PlannedMetric) -> bool:
    """Return whether the formula of `planned`, over sums, doubles with the sample."""
    keys = sorted(set(planned.formula.meta.root_names()))
    counts = {s.key for s in planned.specs if isinstance(s, Sum) and not s.term.factors}
    # The sums are arbitrary, but of a positive variance.
    sums = {k: np.array([1e3, 2e3]) * (50 if k in counts else 1 + i) for i, k in enumerate(keys)}
    value, doubled = evaluate_formula(planned.formula, sums)
    return bool(value and np.isclose(doubled, 2 * value, atol=0))


def prepare_inference(
    context: AnalysisContext, metrics: Collection[Metric], grouping: Grouping
) -> tuple[AnalysisContext, DependenceModel]:
    """Return the dependence model, and a context that is cached if it will be scanned again."""
    reads_time = context.uses_time_dependence
    has_passes = any(metric.kind not in ("sums", "extremes") for metric in metrics)
    if has_passes or (reads_time and context.time_candidates):
        context = context.cache_inputs(metrics, grouping.input_expressions, reads_time=reads_time)
    if any(metric.kind != "sums" for metric in metrics):
        context = pool_single_steps(context, grouping)
    return context, choose_dependence(context)


def sample_aggregates(
    context: AnalysisContext,
    dependence: DependenceModel,
    grouping: Grouping,
    estimates: Collection[Estimate],
    other_specs: Iterable[AggregateSpec] = (),
    base: AggregateState | None = None,
) -> SampledState:
    """Compute `estimates` and `other_specs`, with the sums by unit that `dependence` needs."""
    specs = (*other_specs, *plan_zero_counts(context), *(s for e in estimates for s in e.specs))
    request = AggregateRequest(specs, grouping, dependence.unit_keys)
    state = context.get_aggregates(request, base)
    sampled = SampledState(dependence, state)
    get_short_groups = cache(partial(request_short_groups, context, sampled, grouping, estimates))
    eventless_groups = find_eventless_groups(context, state, grouping, estimates)
    return replace(
        sampled, get_short_groups=get_short_groups, uninformative_groups=eventless_groups
    )


def _replace_by_means(
    context: AnalysisContext, metrics: Iterable[PlannedMetric], grouping: Grouping
) -> tuple[AnalysisContext, AggregateState | None, dict[PlannedMetric, PlannedMetric]]:
    """Return `linearize_metrics` of those `metrics` that need it."""
    if not (pending := [planned for planned in metrics if planned.needs_linearization]):
        return context, None, {}
    assert isinstance(grouping, GroupKeys)
    return linearize_metrics(context, dict.fromkeys(pending), grouping)


def sample_contrasts(
    context: AnalysisContext,
    dependence: DependenceModel,
    grouping: GroupKeys,
    contrasts: Sequence[Sequence[PlannedMetric]],
    other_specs: Iterable[AggregateSpec] = (),
) -> tuple[SampledState, list[Estimate]]:
    """Return `sample_aggregates` and the estimate of each of `contrasts`, of any kind of metric."""
    context, base, means = _replace_by_means(context, chain(*contrasts), grouping)
    estimates = [dependence.plan_estimate(*(means.get(p, p) for p in each)) for each in contrasts]
    return sample_aggregates(context, dependence, grouping, estimates, other_specs, base), estimates


def estimate_intervals(
    context: AnalysisContext,
    dependence: DependenceModel,
    grouping: Grouping,
    metrics: Sequence[PlannedMetric],
    specs: Iterable[AggregateSpec],
    level: float,
) -> tuple[SampledState, dict[PlannedMetric, Interval]]:
    """Compute `specs`, and the interval of each of `metrics` that has a valid one."""
    valid = [
        planned
        for planned in metrics
        if planned.metric.definition.interval and (planned.pooled or planned.metric.is_linearizable)
    ]
    shares = {}
    for planned in valid:
        trace = planned.metric.trace
        if (trace.kind, trace.reducers) == ("quantiles", ("quantile",)) and not planned.pooled:
            quantile, share = plan_quantile_share(planned)
            shares[planned] = quantile, dependence.plan_estimate(share)
    valid = [planned for planned in valid if planned not in shares]
    context, base, linear = _replace_by_means(context, valid, grouping)
    means = {
        p: dependence.plan_estimate(linear.get(p, p), needs_skewness=not p.metric.is_rate)
        for p in valid
    }
    estimates = [*means.values(), *(share for _, share in shares.values())]
    sampled = sample_aggregates(context, dependence, grouping, estimates, specs, base)
    found = {p: intervals.compute_mean_interval(sampled, e, level) for p, e in means.items()}
    if shares:
        found |= _estimate_quantile_intervals(context, grouping, sampled, shares, level)
    sums = sampled.state.arrays
    return sampled, {
        planned: intervals.clip_interval(
            planned.metric, evaluate_formula(planned.formula, sums), bounds
        )
        for planned, bounds in found.items()
    }


def _estimate_quantile_intervals(
    context: AnalysisContext,
    grouping: Grouping,
    sampled: SampledState,
    shares: dict[PlannedMetric, tuple[OrderStatistic, Estimate]],
    level: float,
) -> dict[PlannedMetric, Interval]:
    """Apply Woodruff's method: bound the share of rows below a quantile, then invert it."""
    margins, bounds, levels = {}, {}, {}
    for planned, (quantile, share) in shares.items():
        assert not isinstance(quantile.position, AggregateSpec)
        margin = intervals.compute_woodruff_margin(sampled, share, quantile.position, level)
        margins[planned] = margin
        for sign in (-1, 1):
            parameter = AggregateSpec(f"{quantile.key}{sign:+}", ())
            levels[parameter.key] = quantile.position + sign * np.nan_to_num(margin)
            bounds[planned, sign] = build_order_statistic(
                quantile.value, quantile.weights, parameter
            )
    base = sampled.state.with_parameters(*(pl.Series(*item) for item in levels.items()))
    request = AggregateRequest(tuple(bounds.values()), grouping)
    sums = context.get_aggregates(request, base).arrays
    found = {}
    for planned, (quantile, share) in shares.items():
        ends = ({**sums, quantile.key: sums[bounds[planned, sign].key]} for sign in (-1, 1))
        low, high = np.sort([evaluate_formula(planned.formula, end) for end in ends], axis=0)
        is_constant = (low == high) & (evaluate_formula(share.metrics[0].formula, sums) == 1)
        found[planned] = np.where(np.isnan(margins[planned]) | is_constant, np.nan, low), high
    return found
