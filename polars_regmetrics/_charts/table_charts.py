"""Charts of a report's tables of metrics."""

import polars as pl

from polars_regmetrics._analysis.scoring.evaluate import INTERVAL_SUFFIXES
from polars_regmetrics._analysis.scoring.leaderboard import select_values
from polars_regmetrics._charts.drawing import ChartStyle, Spec
from polars_regmetrics._charts.formatting import get_metric_title
from polars_regmetrics._charts.metric_charts import (
    plot_dots,
    plot_lines,
    select_worst_labels,
)
from polars_regmetrics._definition.metric import Metric


def _plot_differences(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, label: pl.Expr, reference: str
) -> Spec:
    values = {f"value{suffix}": f"diff{suffix}" for suffix in INTERVAL_SUFFIXES}
    table = table.select("predicted", segment=label, **values)
    title = f"{get_metric_title(metric.name)} minus {reference}"
    return plot_dots(table, style, title, metric.definition.unit, 0)


def plot_segments(table: pl.DataFrame, style: ChartStyle, metric: Metric) -> Spec:
    """Plot `metric` in each segment of one column."""
    table, title = select_worst_labels(table, metric.to_loss(pl.col("value")))
    unit = metric.definition.unit
    return title | plot_dots(table, style, get_metric_title(metric.name), unit, metric.target)


def plot_leaderboard(table: pl.DataFrame, style: ChartStyle, metric: Metric) -> Spec:
    """Plot each model's paired difference or, for a single model, its value."""
    if table.height == 1:
        return plot_segments(table.with_columns(segment="predicted"), style, metric)
    table = table.with_columns(pl.col("diff").fill_null(0))
    return _plot_differences(table, style, metric, pl.col("predicted"), f"{table['against'][0]}'s")


def plot_worst_segments(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, baseline: str | None
) -> Spec:
    """Plot how much worse each segment is than the other rows, or than `baseline`."""
    reference = "that of the other rows" if baseline is None else f"{baseline}'s"
    return _plot_differences(table, style, metric, pl.col("segment"), reference)


def plot_drift(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, trends: pl.DataFrame
) -> Spec:
    """Plot `metric` by period, with the steps and spikes in `trends`, which a period can hide."""
    changes = trends.filter(pl.col("metric") == metric.name, pl.col("kind") != "trend")
    table = table.select("period", "partial", "predicted", "n", **select_values(metric.name))
    title = get_metric_title(metric.name)
    return plot_lines(
        table, style, title, metric.definition.unit, metric.target, changes.drop_nulls("value")
    )


def plot_steps(table: pl.DataFrame, style: ChartStyle, metric: Metric) -> Spec:
    """Plot `metric` by `period`, which is a horizon or a cutoff."""
    table = table.select("period", "predicted", "n", **select_values(metric.name))
    return plot_lines(
        table, style, get_metric_title(metric.name), metric.definition.unit, metric.target
    )


def plot_split_gap(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, reference: object
) -> Spec:
    """Plot each split's difference from `reference`."""
    label = pl.col("split").cast(pl.String).fill_null("null")
    label = pl.col("predicted") if table["split"].n_unique() == 1 else label
    return _plot_differences(table, style, metric, label, f"that on {reference}")


def plot_degraded_segments(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, reference: object
) -> Spec:
    """Plot each segment's difference from its value on `reference`."""
    label = pl.col("segment")
    if table["split"].n_unique() > 1:
        label = pl.format("{} ({})", label, pl.col("split").cast(pl.String).fill_null("null"))
    return _plot_differences(table, style, metric, label, f"that on {reference}")
