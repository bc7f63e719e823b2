"""Charts of the tables of metrics and of their differences."""

import polars as pl

from polars_regmetrics._charts.drawing import ChartStyle, Spec
from polars_regmetrics._charts.formatting import format_reference, get_metric_title
from polars_regmetrics._charts.metric_charts import (
    plot_dots,
    plot_lines,
    select_worst_labels,
)
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import find_definition


def select_values(table: pl.DataFrame, name: str) -> dict[str, pl.Expr]:
    """Return the column `name` and any interval of it, as `value`, `value_lo` and `value_hi`."""
    suffixes = (suffix for suffix in ("", "_lo", "_hi") if name + suffix in table)
    return {f"value{suffix}": to_expr(name + suffix) for suffix in suffixes}


def _plot_differences(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, label: pl.Expr, reference: str
) -> Spec:
    table = table.select("predicted", segment=label, **select_values(table, "diff"))
    title = f"{get_metric_title(metric.name)} minus {reference}"
    return plot_dots(table, style, title, metric.definition.unit, 0)


def plot_segments(table: pl.DataFrame, style: ChartStyle, metric: Metric) -> Spec:
    """Plot `metric` in each segment of one column."""
    # An alias hides whether high values are bad.
    adjective = (
        "worst" if find_definition(metric.name) or not metric.definition.is_builtin else "highest"
    )
    table, title = select_worst_labels(table, metric.to_loss(pl.col("value")), adjective)
    unit = metric.definition.unit
    return title | plot_dots(table, style, get_metric_title(metric.name), unit, metric.target)


def plot_leaderboard(table: pl.DataFrame, style: ChartStyle, metric: Metric) -> Spec:
    """Plot each model's difference from the `baseline` or, in a table without that, its value."""
    if "baseline" not in table:
        return plot_segments(table.with_columns(segment="predicted"), style, metric)
    return _plot_differences(
        table, style, metric, pl.col("predicted"), f"{table['baseline'].first()!s}'s"
    )


def plot_worst_segments(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, baseline: str | None
) -> Spec:
    """Plot how much worse each segment is than the other rows, or than `baseline`."""
    reference = "the reference value" if baseline is None else f"{baseline}'s"
    return _plot_differences(table, style, metric, pl.col("segment"), reference)


def plot_drift(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, trends: pl.DataFrame | None = None
) -> Spec:
    """Plot `metric` by period, with the steps and spikes in `trends`, which a period can hide."""
    if trends is not None:
        is_drawn = (pl.col("metric") == metric.name) & (pl.col("kind") != "trend")
        trends = trends.filter(is_drawn).drop_nulls("value")
    table = table.with_columns(**select_values(table, metric.name))
    title = get_metric_title(metric.name)
    return plot_lines(table, style, title, metric.definition.unit, metric.target, trends)


def plot_split_gap(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, reference: object
) -> Spec:
    """Plot each split's difference from `reference`."""
    label = pl.col("split").cast(pl.String).fill_null("null")
    label = pl.col("predicted") if table["split"].n_unique() == 1 else label
    return _plot_differences(table, style, metric, label, f"that on {format_reference(reference)}")


def plot_degraded_segments(
    table: pl.DataFrame, style: ChartStyle, metric: Metric, reference: object
) -> Spec:
    """Plot each segment's difference from its value on `reference`."""
    label = pl.col("segment")
    if table["split"].n_unique() > 1:
        label = pl.format("{} ({})", label, pl.col("split").cast(pl.String).fill_null("null"))
    return _plot_differences(table, style, metric, label, f"that on {format_reference(reference)}")
