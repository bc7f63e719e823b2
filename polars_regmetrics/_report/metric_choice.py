"""Chooses the metric that leads a report, and those that its reader can switch to."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.base import defaults
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring import evaluate
from polars_regmetrics._core.roles import PointPrediction, Roles, get_central_column
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._definition.metric import Metric, MetricDefinition
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._engine.binning.histogram import MANTISSA_BITS, compute_coarse_bucket
from polars_regmetrics._engine.planning.grouping import group_by_keys

_MAX_NEGATIVE_SHARE = 0.05
_MAX_AVERAGED_MODELS = 5
_MIN_SCALE_ROWS = 100
_TAIL_SHARE = 0.2
_MIN_SIZE_RATIO = 10
_MIN_ERROR_RATIO = 3
_MIN_GROWTH = 1.5
_MAX_PROPORTIONAL_RATIO = 1.2


def _compute_size(rows: Rows) -> pl.Expr:
    return rows.mean(rows.actual.abs())


def _compute_negative_share(rows: Rows) -> pl.Expr:
    return rows.mean(rows.actual < 0)


_SCALE_METRICS = frozendict(
    mae=metrics.mae(),
    size=MetricDefinition(_compute_size)(),
    negative=MetricDefinition(_compute_negative_share)(),
)


@dataclass(frozen=True)
class MetricChoice:
    """The `leading` metric, and the `reason` for it if that is not the default."""

    leading: Metric
    reason: Literal["sparse", "scale"] | None = None
    relative: Metric | None = None
    """A metric in proportion to the actuals, where those allow one."""
    has_wide_scale: bool = False
    """Whether the actuals, and the errors with them, differ widely in size."""
    grows_with_size: bool = False
    """Whether the errors grow with the prediction, but no faster than the actuals."""
    is_proportional: bool = False
    """Whether a relative metric is about the same for middling and for large predictions."""

    def is_controlled(self, metric: Metric) -> bool:
        """Return whether segments are compared with rows with a similar prediction."""
        is_relative = metric.definition.unit == "fraction" and self.is_proportional
        return self.grows_with_size and metric.target is None and not is_relative


def _describe_scale(context: AnalysisContext) -> dict[str, bool] | None:
    """Return the flags of `MetricChoice`, or None unless the actuals allow a relative metric."""
    if context.roles.actual is None or not context.provider.has_rows:
        return None
    models = list(context.roles.models.values())[:_MAX_AVERAGED_MODELS]
    first, *others = (resolve_float(context.schema, get_central_column(model)) for model in models)
    # Grouping by the actual would sort the errors too, since it contains them.
    level = sum(others, first) / len(models)
    table = evaluate.evaluate_groups(
        context.with_models({"mean": PointPrediction(level)}).with_pooled_rows(),
        group_by_keys(bucket=compute_coarse_bucket(level, MANTISSA_BITS - 1)),
        _SCALE_METRICS,
        None,
    )
    n = pl.col("n")
    means = (pl.col(_SCALE_METRICS) * n).sum() / n.sum()
    overall, low, middle, high = (
        table.filter(n > 0, is_inside).select(means).row(0, named=True)
        for is_inside in (
            pl.lit(True),
            n.cum_sum() - n < _TAIL_SHARE * n.sum(),
            (n.cum_sum() > (0.5 - _TAIL_SHARE) * n.sum()) & (n.cum_sum() - n < 0.5 * n.sum()),
            n.cum_sum() > (1 - _TAIL_SHARE) * n.sum(),
        )
    )
    if not (overall["negative"] <= _MAX_NEGATIVE_SHARE and overall["size"] > 0):
        return None
    if table["n"].sum() < _MIN_SCALE_ROWS:
        return {}

    def is_relative_error_within(
        first: dict[str, float], second: dict[str, float], factor: float
    ) -> bool:
        return first["mae"] * second["size"] <= factor * second["mae"] * first["size"]

    return {
        "has_wide_scale": high["size"] >= _MIN_SIZE_RATIO * low["size"]
        and high["mae"] > _MIN_ERROR_RATIO * low["mae"],
        # Faster growth means that large predictions are wrong, which no control should hide.
        "grows_with_size": high["mae"] > _MIN_GROWTH * low["mae"]
        and is_relative_error_within(high, middle, _MIN_GROWTH),
        "is_proportional": is_relative_error_within(middle, high, _MAX_PROPORTIONAL_RATIO),
    }


def choose_metrics(context: AnalysisContext, requested: Metric | None) -> MetricChoice:
    """Return the metrics that suit the rows of `context`, led by `requested` if that is given."""
    leading: Metric
    leading, flags = context.run_tasks(
        lambda: requested or defaults.choose_default_metric(context),
        lambda: _describe_scale(context),
    )
    is_sparse = requested is None and leading is not defaults.choose_dense_metric(context.roles)
    relative = resolve_metric("wql" if leading.needs_forecast else "wape")
    if flags is None:
        return MetricChoice(leading, "sparse" if is_sparse else None)
    if is_sparse or leading.needs_samples:
        # WAPE rewards predicting 0 just as MAE does.
        flags["has_wide_scale"] = False
        return MetricChoice(leading, "sparse" if is_sparse else None, None, **flags)
    if flags.get("has_wide_scale") and requested is None and leading.name == "mae":
        return MetricChoice(relative, "scale", relative, **flags)
    return MetricChoice(leading, None, relative, **flags)


def _choose_coverage(roles: Roles) -> list[Metric]:
    """Return the coverage of one central interval that every model has, if there is one."""
    if (forecasts := roles.quantile_views).keys() != roles.models.keys():
        return []
    level = defaults.choose_coverage_level(forecasts.values())
    return [] if level is None else [resolve_metric(f"coverage:{level}")]


def list_headline_metrics(roles: Roles, choice: MetricChoice) -> dict[str, Metric]:
    """Return the leading metric, followed by the others that score every model of `roles`."""
    has_points = roles.point_columns.keys() == roles.models.keys()
    has_defaults = has_points or roles.default_metrics is not None
    others = [*defaults.list_default_metrics(roles).values()] if has_defaults else []
    others += _choose_coverage(roles) if roles.default_metrics is None else []
    others += [choice.relative] if choice.relative else []
    by_name = {choice.leading.name: choice.leading}
    for metric in (each for each in others if all(map(each.can_score, roles.models.values()))):
        by_name.setdefault(metric.name, metric)
    return by_name


def list_selectable_metrics(headline_metrics: dict[str, Metric]) -> dict[str, Metric]:
    """Return the metrics of the page's control: the leading one, then those of forecasts."""
    leading, *others = headline_metrics.values()
    # R² ranks the models as RMSE does, and in a segment it depends on the spread of the actuals.
    distinct = (
        metric
        for metric in others
        if metric.name != "r2" and metric.is_linearizable and not metric.is_equivalent(leading)
    )
    ordered = [leading, *sorted(distinct, key=lambda metric: not metric.needs_forecast)]
    return {metric.name: metric for metric in ordered}
