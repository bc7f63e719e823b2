"""The histogram of each actual's level in its forecast: the probability integral transform."""

from itertools import pairwise

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import combine_model_tables, evaluate_groups
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import SampleForecast
from polars_regmetrics._definition.metric import MetricDefinition
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._engine.planning.grouping import GroupKeys

_SAMPLE_EDGES = tuple(index / 10 for index in range(1, 10))


def _compute_share_up_to(rows: Rows, edge: float, low: str, high: str) -> pl.Expr:
    """Spread each row evenly over its range of levels, so that ties do not distort the shares."""
    lower, upper = rows.column(low), rows.column(high)
    return rows.mean(((edge - lower) / (upper - lower)).clip(0, 1))


def _compute_quantile_share(rows: Rows, edge: float) -> pl.Expr:
    actual, levels = rows.actual, rows.levels
    lower = pl.max_horizontal(0.0, *(pl.when(rows.forecast(q) < actual).then(q) for q in levels))
    upper = pl.min_horizontal(1.0, *(pl.when(rows.forecast(q) > actual).then(q) for q in levels))
    share = ((edge - lower) / (upper - lower)).clip(0, 1)
    # Crossed quantiles give an empty range.
    return rows.mean(pl.when(upper > lower).then(share).otherwise(lower < edge))


_SAMPLE_SHARE = MetricDefinition(_compute_share_up_to)
_QUANTILE_SHARE = MetricDefinition(_compute_quantile_share)


def compute_pit_histogram(context: AnalysisContext) -> pl.DataFrame:
    """Return the `share` of actuals between `level_from` and `level_to` of each forecast.

    `density` is that share over the bin's width, and 1 for a calibrated forecast.
    """
    if not (forecasts := context.roles.quantile_views):
        raise InputError("This chart needs prm.quantiles or prm.samples among the models.")

    def build_table(name: str) -> pl.DataFrame:
        model = context.roles.models[name]
        if isinstance(model, SampleForecast):
            bounds = [model.statistics[key] for key in ("pit_low", "pit_high")]
            shares = {edge: _SAMPLE_SHARE(edge, *bounds) for edge in _SAMPLE_EDGES}
        else:
            model = forecasts[name]
            shares = {edge: _QUANTILE_SHARE(edge) for edge in model.columns_by_level}
        metrics = {str(edge): metric for edge, metric in shares.items()}
        table = evaluate_groups(
            context.with_models({name: model}).with_pooled_rows(), GroupKeys(), metrics, None
        )
        bins = pl.DataFrame(
            list(pairwise([0.0, *shares, 1.0])), ["level_from", "level_to"], orient="row"
        )
        bins = bins.with_columns(share=np.diff(np.r_[0, table[list(metrics)].to_numpy()[0], 1]))
        return bins.with_columns(
            density=pl.col("share") / (pl.col("level_to") - pl.col("level_from"))
        )

    return combine_model_tables(context, forecasts, build_table)
