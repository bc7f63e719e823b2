"""Charts of an audit, and the `Report` that gathers them.

Like the report, the charts use the rows on which every model has a finite prediction.
"""

from collections.abc import Callable
from dataclasses import replace

lazy import altair as alt

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.explaining.decompose_score import decompose_score
from polars_regmetrics._audit import Audit, run_analysis
from polars_regmetrics._audit.key_columns import with_key_columns
from polars_regmetrics._charts import (
    error_charts,
    explanation_charts,
    forecast_charts,
    table_charts,
)
from polars_regmetrics._charts.drawing import ChartStyle, Spec, to_altair_chart
from polars_regmetrics._charts.frame_chart import metric_chart
from polars_regmetrics._core.columns import Column, Columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.naming import MetricLike, resolve_metric, resolve_optional_metric
from polars_regmetrics._report.document import Report
from polars_regmetrics._report.inputs import ReportTables
from polars_regmetrics._report.options import ReportOptions

__all__ = [
    "Report",
    "actual_vs_predicted",
    "calibration",
    "cumulative_error",
    "drift",
    "error_distribution",
    "error_vs_predicted",
    "leaderboard",
    "loss_concentration",
    "metric_chart",
    "plot_change_waterfall",
    "plot_degraded_segments",
    "plot_lift",
    "plot_pit_histogram",
    "plot_score_decomposition",
    "qq",
    "quantile_coverage",
    "segment_chart",
    "split_gap",
    "worst_segments",
]

_DEFAULT_OPTIONS = ReportOptions(resolve_metric("mae"))


def _draw_chart(
    audit: Audit,
    plot: Callable[[ReportTables, ChartStyle], Spec],
    options: ReportOptions = _DEFAULT_OPTIONS,
    by: Column | None = None,
) -> alt.LayerChart:
    """Call `plot` on the tables of `audit`. `by` is their one segment column."""
    if not isinstance(audit, Audit):
        raise InputError(
            "This chart takes an audit: df.reg.audit(...). For a table, use metric_chart."
        )

    def analyze_context(context: AnalysisContext) -> Spec:
        style = ChartStyle(list(context.roles.models))
        if by is None:
            return plot(ReportTables(context, options), style)
        name = resolve_column(context.schema, by)[0]
        if not isinstance(by, str):
            while name in context.schema:
                name += "'"
            context = context.with_provider(context.provider.with_column(by.alias(name)))
        return plot(ReportTables(context, replace(options, segments=[name])), style)

    return to_altair_chart(run_analysis(audit, analyze_context))


@with_key_columns
def error_distribution(
    audit: Audit, by: Column | None = None, *, min_rows: int = 10
) -> alt.LayerChart:
    """Plot a histogram of the errors, or a box for each segment.

    Args:
        audit: The audit to draw.
        by: The column whose segments get a box each.
        min_rows: Smaller segments are pooled as "other".

    Returns:
        An Altair chart.

    Raises:
        InputError: `audit` is not an Audit, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.error_distribution(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'rect'
    """
    if by is None:
        return _draw_chart(
            audit, lambda t, s: error_charts.plot_histogram(t.distribution.histogram, s)
        )
    options = replace(_DEFAULT_OPTIONS, min_rows=min_rows)
    return _draw_chart(
        audit, lambda t, s: error_charts.plot_boxes(t.segment_errors, s), options, by
    )


def cumulative_error(audit: Audit) -> alt.LayerChart:
    """Plot the share of rows within each absolute error.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart.

    Raises:
        InputError: `audit` is not an Audit, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.cumulative_error(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    return _draw_chart(
        audit, lambda t, s: error_charts.plot_cumulative(t.distribution.cumulative, s)
    )


def qq(audit: Audit) -> alt.LayerChart:
    """Plot the errors' quantiles against those of a normal distribution.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart.

    Raises:
        InputError: `audit` is not an Audit, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.qq(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    return _draw_chart(audit, lambda t, s: error_charts.plot_qq(t.distribution.qq, s))


def loss_concentration(audit: Audit) -> alt.LayerChart:
    """Plot how much of the loss the largest errors carry.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart.

    Raises:
        InputError: `audit` is not an Audit, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.loss_concentration(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    return _draw_chart(
        audit, lambda t, s: error_charts.plot_concentration(t.distribution.concentration, s)
    )


def actual_vs_predicted(audit: Audit) -> alt.LayerChart:
    """Plot the density of actual against predicted.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart.

    Raises:
        InputError: The audit has no actuals, or no row can be scored.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "pred": range(5, 105)})
        >>> chart = prm.report.actual_vs_predicted(frame.reg.audit(actual="y", predicted="pred"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'rect'
    """
    return _draw_chart(
        audit, lambda t, s: error_charts.plot_density(t.distribution.actual_density, s, "actual")
    )


def error_vs_predicted(audit: Audit) -> alt.LayerChart:
    """Plot the density of error against predicted.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart.

    Raises:
        InputError: The audit has no actuals, or no row can be scored.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "pred": range(5, 105)})
        >>> chart = prm.report.error_vs_predicted(frame.reg.audit(actual="y", predicted="pred"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'rect'
    """
    return _draw_chart(
        audit, lambda t, s: error_charts.plot_density(t.distribution.error_density, s, "error")
    )


def calibration(audit: Audit, *, min_rows: int = 10) -> alt.LayerChart:
    """Plot the bias in bins of the prediction, with intervals.

    Args:
        audit: The audit to draw.
        min_rows: Smaller bins are omitted.

    Returns:
        An Altair chart.

    Raises:
        InputError: The audit has no actuals, or no row can be scored.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "pred": range(5, 105)})
        >>> chart = prm.report.calibration(frame.reg.audit(actual="y", predicted="pred"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    options = replace(_DEFAULT_OPTIONS, min_rows=min_rows)
    return _draw_chart(audit, lambda t, s: error_charts.plot_calibration(t.calibration, s), options)


def quantile_coverage(audit: Audit) -> alt.LayerChart:
    """Plot the share of actuals up to each quantile of the forecasts.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart.

    Raises:
        InputError: No model is a quantile or a sample forecast.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "q10": 10, "q90": 90})
        >>> audit = frame.reg.audit(actual="y", predicted=prm.quantiles({0.1: "q10", 0.9: "q90"}))
        >>> prm.report.quantile_coverage(audit).to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    return _draw_chart(audit, lambda t, s: error_charts.plot_coverage(t.coverage, s))


def plot_pit_histogram(audit: Audit) -> alt.LayerChart:
    """Plot where the actuals fall among the quantiles or the samples of their forecasts.

    Args:
        audit: The audit to draw.

    Returns:
        An Altair chart. It is flat for a calibrated forecast.

    Raises:
        InputError: No model is a quantile or a sample forecast.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "draws": [[10, 50, 90]] * 100})
        >>> audit = frame.reg.audit(actual="y", predicted=prm.samples("draws"))
        >>> prm.report.plot_pit_histogram(audit).to_dict()["layer"][0]["mark"]["type"]
        'rect'
    """
    return _draw_chart(audit, lambda t, s: forecast_charts.plot_pit(t.pit_histogram, s))


@with_key_columns
def leaderboard(
    audit: Audit, *, metric: MetricLike | None = None, baseline: str | None = None
) -> alt.LayerChart:
    """Plot each model's paired difference from the baseline, with its interval.

    Args:
        audit: The audit to draw.
        metric: As in `Audit.report`.
        baseline: The model to compare with. By default, the leader.

    Returns:
        An Altair chart.

    Raises:
        InputError: `baseline` is unknown, or `metric` is an extreme.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.leaderboard(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    options = ReportOptions(resolve_optional_metric(metric), baseline=baseline)
    return _draw_chart(
        audit,
        lambda t, s: table_charts.plot_leaderboard(
            t.rankings[t.metric.name].leaderboard, s, t.metric
        ),
        options,
    )


@with_key_columns
def segment_chart(
    audit: Audit, by: Column, *, metric: MetricLike | None = None, min_rows: int = 10
) -> alt.LayerChart:
    """Plot a metric in each segment of a column, with intervals.

    Args:
        audit: The audit to draw.
        by: The column to cut into segments.
        metric: As in `Audit.report`.
        min_rows: Smaller segments are pooled as "other".

    Returns:
        An Altair chart.

    Raises:
        InputError: `by` has no segments, or `metric` is an extreme.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.segment_chart(errors.reg.audit(error="err"), "shop")
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    options = ReportOptions(resolve_optional_metric(metric), min_rows=min_rows)
    return _draw_chart(
        audit,
        lambda t, s: table_charts.plot_segments(t.get_segments(t.metric), s, t.metric),
        options,
        by,
    )


@with_key_columns
def worst_segments(
    audit: Audit,
    columns: Columns = None,
    *,
    metric: MetricLike | None = None,
    baseline: str | None = None,
) -> alt.LayerChart:
    """Plot how much worse the worst segments are, with intervals.

    Args:
        audit: The audit to draw.
        columns: The columns to search. By default, up to six without a role.
        metric: As in `Audit.report`.
        baseline: A model to compare with on the same rows, instead of the other rows.

    Returns:
        An Altair chart.

    Raises:
        InputError: `baseline` is unknown, or `metric` is an extreme.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.worst_segments(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    options = ReportOptions(resolve_optional_metric(metric), columns, baseline)
    return _draw_chart(
        audit,
        lambda t, s: table_charts.plot_worst_segments(
            t.search_segments(baseline), s, t.metric, baseline
        ),
        options,
    )


def drift(audit: Audit, *, metric: MetricLike | None = None) -> alt.LayerChart:
    """Plot a metric over time, with intervals, and with its steps and spikes.

    Args:
        audit: The audit to draw.
        metric: As in `Audit.report`.

    Returns:
        An Altair chart.

    Raises:
        InputError: The data has no time column or several, or `metric` is an extreme.

    Examples:
        >>> errors = pl.DataFrame({"step": [0, 1, 2] * 20, "err": [1, 2, 4, 2, 3, 5] * 10})
        >>> chart = prm.report.drift(errors.reg.audit(error="err", time="step"))
        >>> chart.to_dict()["layer"][1]["mark"]["type"]
        'line'
    """
    options = ReportOptions(resolve_optional_metric(metric), has_time_section=True)
    return _draw_chart(
        audit, lambda t, s: table_charts.plot_drift(t.over_time, s, t.metric, t.trends), options
    )


@with_key_columns
def split_gap(
    audit: Audit, split: Column, *, reference: object = "train", metric: MetricLike = "rmse"
) -> alt.LayerChart:
    """Plot each split's difference from the reference, which shows overfitting.

    Args:
        audit: The audit to draw.
        split: The column that assigns rows to splits.
        reference: The value of `split` to compare with.
        metric: Any metric but an extreme.

    Returns:
        An Altair chart.

    Raises:
        InputError: No row has the value `reference`, or `metric` is an extreme.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.split_gap(errors.reg.audit(error="err"), "shop", reference="a")
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    options = ReportOptions(resolve_metric(metric), split=split, reference=reference)
    return _draw_chart(
        audit,
        lambda t, s: table_charts.plot_split_gap(
            t.compare_splits(t.metric), s, t.metric, reference
        ),
        options,
    )


@with_key_columns
def plot_lift(audit: Audit, *, baseline: str | None = None, bin_count: int = 10) -> alt.LayerChart:
    """Plot actual against expected in bins of equal weight.

    Args:
        audit: The audit to draw.
        baseline: A model. The bins then follow the ratio to it, which gives a double lift.
        bin_count: The largest number of bins.

    Returns:
        An Altair chart.

    Raises:
        InputError: The audit has no actuals, or `baseline` is unknown.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "pred": range(5, 105)})
        >>> chart = prm.report.plot_lift(frame.reg.audit(actual="y", predicted="pred"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    return _draw_chart(
        audit,
        lambda t, s: explanation_charts.plot_lift(t.compute_lift(baseline, bin_count), s, baseline),
    )


def plot_score_decomposition(audit: Audit, *, metric: MetricLike = "mse") -> alt.LayerChart:
    """Plot a score as uncertainty minus discrimination plus miscalibration.

    Args:
        audit: The audit to draw.
        metric: As in `Audit.decompose_score`.

    Returns:
        An Altair chart.

    Raises:
        InputError: The audit has no actuals, or `metric` has no decomposition.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "pred": range(5, 105)})
        >>> audit = frame.reg.audit(actual="y", predicted="pred")
        >>> chart = prm.report.plot_score_decomposition(audit)
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'bar'
    """
    resolved = resolve_metric(metric)
    return _draw_chart(
        audit,
        lambda t, s: explanation_charts.plot_score_parts(
            decompose_score(t.context, resolved, None), s, resolved
        ),
    )


@with_key_columns
def plot_change_waterfall(
    audit: Audit, split: Column, reference: object, by: Column, *, metric: MetricLike | None = None
) -> alt.LayerChart:
    """Plot the change in a metric as the effect of the mix, and of each group's own errors.

    Args:
        audit: The audit to draw.
        split: The column of the splits. Of several, the one that moved most is drawn.
        reference: The value of `split` to compare with.
        by: The column to cut into groups.
        metric: As in `Audit.decompose_change`.

    Returns:
        An Altair chart.

    Raises:
        InputError: No row has the value `reference`, or `metric` is not built from means.

    Examples:
        >>> errors = pl.DataFrame({"year": [1, 2] * 60, "shop": list("aab") * 40, "e": range(120)})
        >>> chart = prm.report.plot_change_waterfall(errors.reg.audit(error="e"), "year", 1, "shop")
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'bar'
    """
    options = ReportOptions(resolve_optional_metric(metric), split=split, reference=reference)
    return _draw_chart(
        audit,
        lambda t, s: explanation_charts.plot_change(
            t.compute_change(t.metric), s, t.metric, reference
        ),
        options,
        by,
    )


@with_key_columns
def plot_degraded_segments(
    audit: Audit,
    split: Column,
    reference: object,
    columns: Columns = None,
    *,
    metric: MetricLike | None = None,
) -> alt.LayerChart:
    """Plot how much worse the degraded segments are than on the reference rows.

    Args:
        audit: The audit to draw.
        split: The column that assigns rows to periods or splits.
        reference: The value of `split` to compare with.
        columns: The columns to search. By default, up to six without a role.
        metric: As in `Audit.report`.

    Returns:
        An Altair chart.

    Raises:
        InputError: No row has the value `reference`, or `metric` is an extreme.

    Examples:
        >>> errors = pl.DataFrame({"year": [1, 2] * 60, "shop": list("aab") * 40, "e": range(120)})
        >>> chart = prm.report.plot_degraded_segments(errors.reg.audit(error="e"), "year", 1)
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    options = ReportOptions(resolve_optional_metric(metric), columns, None, split, reference)
    return _draw_chart(
        audit,
        lambda t, s: table_charts.plot_degraded_segments(
            t.degraded_segments, s, t.metric, reference
        ),
        options,
    )
