"""A backtest's worst series, and their forecasts."""

from collections.abc import Mapping
from functools import partial

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._core.columns import build_series_label, to_expr
from polars_regmetrics._core.roles import PointPrediction
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_columns, group_by_keys
from polars_regmetrics.metrics import mean_actual, mean_predicted

_MAX_LISTED_SERIES = 10
_MAX_DRAWN_SERIES = 4
_MAX_DRAWN_TIMES = 100


_BOUNDS = frozendict(low=0.1, high=0.9)
_MEANS = frozendict(actual=mean_actual(), forecast=mean_predicted())


def _select_worst(table: pl.DataFrame, metric: Metric, keys: list[str], count: int) -> pl.DataFrame:
    loss = metric.to_loss(pl.col(metric.name)).fill_nan(None)
    table = table.filter(loss.is_not_null()).sort(loss, descending=True, maintain_order=True)
    return table.filter(pl.int_range(pl.len()).over(keys) < count)


def list_worst_series(
    context: AnalysisContext, metrics: Mapping[str, Metric]
) -> dict[str, pl.DataFrame]:
    """Return, for each of `metrics`, each model's series with the worst `value`, in order."""
    grouping = group_by_columns(context.roles.backtest.series)
    table = evaluate_groups(context, grouping, metrics, None)
    table = table.filter(pl.col("n") > 0).with_columns(
        series=build_series_label(grouping.key_names)
    )
    return {
        name: _select_worst(table, metric, ["predicted"], _MAX_LISTED_SERIES).select(
            "predicted", "series", "n", value=to_expr(name)
        )
        for name, metric in metrics.items()
    }


def _evaluate_bound(context: AnalysisContext, grouping: GroupKeys, name: str) -> pl.DataFrame:
    """Return each forecast's quantile nearest to the level of the bound `name`."""
    models = {}
    for model, forecast in context.roles.quantile_views.items():
        level = min(forecast.columns_by_level, key=lambda level: abs(level - _BOUNDS[name]))
        models[model] = PointPrediction(forecast.columns_by_level[level])
    table = evaluate_groups(context.with_models(models), grouping, {name: mean_predicted()}, None)
    return table[["predicted", *grouping.key_names, name]]


def list_worst_forecasts(
    context: AnalysisContext, metrics: Mapping[str, Metric], worst: Mapping[str, pl.DataFrame]
) -> dict[str, pl.DataFrame]:
    """Return the `actual` and the `forecast` of the first `worst` series, at their worst cutoff."""
    roles, position = context.roles, pl.int_range(pl.len()).over("predicted")
    assert roles.time is not None
    drawn = {
        name: table.select("predicted", "series", position=position).filter(
            pl.col("position") < _MAX_DRAWN_SERIES
        )
        for name, table in worst.items()
    }
    label, cutoff = build_series_label(roles.backtest.series), roles.backtest.cutoff
    labels = pl.concat(table["series"] for table in drawn.values()).unique()
    context = context.filter_rows(label.is_in(labels.implode()))
    context = context.cache_inputs(metrics.values(), [], reads_time=False).with_pooled_rows()
    keys = {"series": label, **({} if cutoff is None else {"cutoff": to_expr(cutoff)})}
    grouping = group_by_keys(**keys, period=to_expr(roles.time))
    windows, rows, *bounds = context.run_tasks(
        partial(evaluate_groups, context, group_by_keys(**keys), metrics, None),
        partial(evaluate_groups, context.with_point_models(), grouping, _MEANS, None),
        *(partial(_evaluate_bound, context, grouping, x) for x in _BOUNDS if roles.quantile_views),
    )
    rows = rows.filter(pl.col("n") > 0)[["predicted", *grouping.key_names, *_MEANS]].drop_nulls()
    for bound in bounds:
        rows = rows.join(bound, ["predicted", *grouping.key_names], "left")
    tables = {}
    for name, metric in metrics.items():
        chosen = _select_worst(windows, metric, ["predicted", "series"], 1)[["predicted", *keys]]
        table = drawn[name].join(chosen, ["predicted", "series"]).join(rows, ["predicted", *keys])
        is_recent = (
            pl.col("period").rank(descending=True).over("predicted", "series") <= _MAX_DRAWN_TIMES
        )
        tables[name] = table.filter(is_recent).sort("predicted", "position", "period")
    return tables
