"""The metrics that an analysis uses unless it is given others."""

from collections.abc import Iterable, Mapping

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.roles import QuantileForecast, Roles
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric, resolve_metrics
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.state.aggregate_state import AggregateState
lazy from polars_regmetrics._analysis.base.estimation.sparsity import plan_zero_counts

_PREFERRED_COVERAGE = 0.9


def choose_coverage_level(forecasts: Iterable[QuantileForecast]) -> float | None:
    """Return the central interval nearest to 90% that all rows of `forecasts` have, if any."""
    by_model = [
        set(
            model.select_levels(
                model.columns_by_level.keys() - model.optional_levels
            ).central_levels
        )
        for model in forecasts
    ]
    shared = sorted(set.intersection(*by_model)) if by_model else []
    return min(shared, key=lambda level: abs(level - _PREFERRED_COVERAGE), default=None)


def list_point_metrics(roles: Roles) -> list[str]:
    """Return the default metrics that score point predictions."""
    conditions = {"r2": roles.actual is not None, "mase": roles.backtest.has_history}
    names = ["mae", "rmse", "bias", *(name for name in conditions if conditions[name])]
    return names if roles.point_columns else []


def list_default_metrics(roles: Roles) -> Mapping[str, Metric]:
    """Return the metrics of `evaluate`: those that `roles` name, or some for each type of model."""
    if roles.default_metrics is not None:
        return roles.default_metrics
    names = list_point_metrics(roles)
    if roles.sample_forecasts:
        names.append("crps")
    if forecasts := list(roles.forecasts.values()):
        shared = choose_coverage_level(forecasts)
        levels = {shared} if shared else {choose_coverage_level([each]) for each in forecasts}
        names += ["wis", *(f"coverage:{level}" for level in sorted(filter(None, levels)))]
        if roles.backtest.has_history:
            names.append("scaled_pinball")
    return resolve_metrics(names)


def choose_dense_metric(roles: Roles) -> Metric:
    """Return the metric of `compare` for actuals that are not sparse."""
    has_quantiles = len(roles.forecasts) == len(roles.models)
    conditions = {
        "crps": len(roles.sample_forecasts) == len(roles.models),
        "scaled_pinball": has_quantiles and roles.backtest.has_history,
        "wis": has_quantiles,
        "mase": roles.backtest.has_history,
        "mae": True,
    }
    candidates = [resolve_metric(name) for name in conditions if conditions[name]]
    others = [metric for metric in roles.available_metrics or () if metric.is_linearizable]
    return next(filter(roles.has_metric, [*candidates, *others]), candidates[0])


def choose_sparse_metric(roles: Roles) -> Metric:
    """Return the metric of `compare` for mostly zero actuals, where MAE rewards predicting 0."""
    return resolve_metric("rmsse" if roles.backtest.has_history else "rmse")


def choose_default_metric(context: AnalysisContext, state: AggregateState | None = None) -> Metric:
    """Return the metric of `compare`. A `state` that has `plan_zero_counts` saves a scan."""
    metric = choose_dense_metric(context.roles)
    if metric.needs_forecast or not (counts := plan_zero_counts(context)):
        return metric
    state = state or context.get_aggregates(AggregateRequest(counts))
    zero_count, actual_count = (state.arrays[spec.key].sum() for spec in counts)
    # Where every actual is 0, any metric rewards predicting that.
    is_sparse = 2 * zero_count >= actual_count > zero_count
    return choose_sparse_metric(context.roles) if is_sparse else metric
