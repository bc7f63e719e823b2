"""Charts of an audit or of a result table, and the `Report` that gathers them.

Each chart draws the table of one analysis. Given an audit, it runs that analysis first.
"""

import os
from collections.abc import Callable, Collection
from functools import partial

import polars as pl
lazy import altair as alt

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.explaining import distribution
from polars_regmetrics._analysis.explaining.coverage import compute_coverage
from polars_regmetrics._analysis.explaining.pit import compute_pit_histogram
from polars_regmetrics._analysis.incidents.history import compute_history
from polars_regmetrics._audit import Audit, list_model_names, run_analysis
from polars_regmetrics._charts import (
    error_charts,
    explanation_charts,
    forecast_charts,
    incident_charts,
    result_tables,
    table_charts,
)
from polars_regmetrics._charts.drawing import ChartStyle, Spec, list_models, to_altair_chart
from polars_regmetrics._charts.formatting import get_metric_title
from polars_regmetrics._charts.frame_chart import metric_chart
from polars_regmetrics._core.columns import Column, Columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.naming import MetricLike, resolve_optional_metric
from polars_regmetrics._io.incident_log import read_incidents
from polars_regmetrics._report import chart_tables
from polars_regmetrics._report.document import Report
from polars_regmetrics._report.options import CONFIDENCE_LEVEL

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
    "plot_incident",
    "plot_lift",
    "plot_pit_histogram",
    "plot_score_decomposition",
    "qq",
    "quantile_coverage",
    "segment_chart",
    "split_gap",
    "worst_segments",
]

type Source = Audit | pl.DataFrame

_DIFFERENCE_NAMES = ("diff", "metric")
_BIN_NAMES = ("bin", "n", "mean_predicted", "mean_actual", "mean_actual_lo", "mean_actual_hi")


def _get_table(
    source: Source, analyze: Callable[[Audit], pl.DataFrame], call: str, names: Collection[str]
) -> pl.DataFrame:
    """Return the table to draw. One that the caller gave needs the columns `names` of `call`."""
    if isinstance(source, Audit):
        return analyze(source)
    return result_tables.check_result(source, call, names)


def _draw_chart(
    source: Source, plot: Callable[..., Spec], table: pl.DataFrame, *arguments: object
) -> alt.LayerChart:
    # An audit's models keep their colors in a chart that lacks some of them.
    names = [*(list_model_names(source) if isinstance(source, Audit) else ()), *list_models(table)]
    return to_altair_chart(plot(table, ChartStyle(names), *arguments))


def _draw_distribution(
    source: Source,
    compute: Callable[[AnalysisContext], pl.DataFrame],
    plot: Callable[..., Spec],
    table_name: str,
    column_name: str,
) -> alt.LayerChart:
    """Draw `compute` of the complete rows, which a report has as `table_name`."""
    analyze = partial(run_analysis, analyze=partial(chart_tables.compute_on_complete_rows, compute))
    table = _get_table(source, analyze, f'report.tables["{table_name}"]', [column_name])
    if table.is_empty():
        raise InputError("The table has no rows. Pass the rows of at least one model.")
    return _draw_chart(source, plot, table)


def _require_argument[T](name: str, value: T | None) -> T:
    if value is None:
        raise InputError(f"{name} is None, but the chart of an audit needs it. Pass {name}=.")
    return value


def error_distribution(
    audit: Source, by: Column | None = None, *, min_rows: int = 10
) -> alt.LayerChart:
    """Plot a histogram of the errors, or a box for each segment.

    Args:
        audit: An audit, or the table `report.tables["error_distribution"]` or that of a column.
        by: The column whose segments get a box each.
        min_rows: Smaller segments are pooled as "other".

    Returns:
        An Altair chart.

    Raises:
        InputError: The table is another one, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.error_distribution(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'rect'
    """
    if isinstance(audit, Audit) and by is not None:
        table = run_analysis(audit, partial(chart_tables.compute_boxes, min_rows), by)
        return _draw_chart(audit, error_charts.plot_boxes, table)
    if isinstance(audit, pl.DataFrame) and {"predicted", "segment", "p50"} <= {*audit.columns}:
        return _draw_chart(audit, error_charts.plot_boxes, audit)
    compute, plot = distribution.compute_histogram, error_charts.plot_histogram
    return _draw_distribution(audit, compute, plot, "error_distribution", "is_open")


def cumulative_error(audit: Source) -> alt.LayerChart:
    """Plot the share of rows within each absolute error.

    Args:
        audit: An audit, or the table `report.tables["cumulative_error"]`.

    Returns:
        An Altair chart.

    Raises:
        InputError: The table is another one, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.cumulative_error(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    return _draw_distribution(
        audit,
        distribution.compute_cumulative_errors,
        error_charts.plot_cumulative,
        "cumulative_error",
        "absolute_error",
    )


def qq(audit: Source) -> alt.LayerChart:
    """Plot the errors' quantiles against those of a normal distribution.

    Args:
        audit: An audit, or the table `report.tables["qq"]`.

    Returns:
        An Altair chart.

    Raises:
        InputError: The table is another one, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.qq(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'circle'
    """
    return _draw_distribution(audit, distribution.compute_qq, error_charts.plot_qq, "qq", "normal")


def loss_concentration(audit: Source) -> alt.LayerChart:
    """Plot how much of the loss the largest errors carry.

    Args:
        audit: An audit, or the table `report.tables["loss_concentration"]`.

    Returns:
        An Altair chart.

    Raises:
        InputError: The table is another one, or no row can be scored.

    Examples:
        >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, -2, -1, 8] * 50})
        >>> chart = prm.report.loss_concentration(errors.reg.audit(error="err"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    return _draw_distribution(
        audit,
        distribution.compute_concentration,
        error_charts.plot_concentration,
        "loss_concentration",
        "largest",
    )


def actual_vs_predicted(audit: Source) -> alt.LayerChart:
    """Plot the density of actual against predicted.

    Args:
        audit: An audit, or the table `report.tables["actual_vs_predicted"]`.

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
    compute = partial(distribution.compute_density, y_name="actual")
    plot = partial(error_charts.plot_density, y_variable="actual")
    return _draw_distribution(audit, compute, plot, "actual_vs_predicted", "actual_from")


def error_vs_predicted(audit: Source) -> alt.LayerChart:
    """Plot the density of error against predicted.

    Args:
        audit: An audit, or the table `report.tables["error_vs_predicted"]`.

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
    compute = partial(distribution.compute_density, y_name="error")
    plot = partial(error_charts.plot_density, y_variable="error")
    return _draw_distribution(audit, compute, plot, "error_vs_predicted", "error_from")


def calibration(audit: Source, *, min_rows: int = 10) -> alt.LayerChart:
    """Plot the bias in bins of the prediction, with the interval of the mean actual.

    Args:
        audit: An audit, or the table of `compute_calibration`.
        min_rows: Smaller bins are omitted.

    Returns:
        An Altair chart.

    Raises:
        InputError: The audit has no actuals, or the table is another one.

    Examples:
        >>> frame = pl.DataFrame({"y": range(100), "pred": range(5, 105)})
        >>> chart = prm.report.calibration(frame.reg.audit(actual="y", predicted="pred"))
        >>> chart.to_dict()["layer"][0]["mark"]["type"]
        'line'
    """
    table = _get_table(audit, Audit.compute_calibration, "audit.compute_calibration()", _BIN_NAMES)
    if "mean_baseline" in table:
        raise InputError("The table's bins are ratios to a baseline. Draw it with plot_lift.")
    table = result_tables.fold_groups(table).filter(pl.col("n") >= min_rows)
    return _draw_chart(audit, error_charts.plot_calibration, table)


def quantile_coverage(audit: Source) -> alt.LayerChart:
    """Plot the share of actuals up to each quantile of the forecasts.

    Args:
        audit: An audit, or the table `report.tables["coverage"]`.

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
    compute = partial(compute_coverage, ci=CONFIDENCE_LEVEL)
    return _draw_distribution(audit, compute, error_charts.plot_coverage, "coverage", "observed")


def plot_pit_histogram(audit: Source) -> alt.LayerChart:
    """Plot where the actuals fall among the quantiles or the samples of their forecasts.

    Args:
        audit: An audit, or the table `report.tables["pit_histogram"]`.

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
    return _draw_distribution(
        audit, compute_pit_histogram, forecast_charts.plot_pit, "pit_histogram", "density"
    )


def leaderboard(
    audit: Source, *, metric: MetricLike | None = None, baseline: str | None = None
) -> alt.LayerChart:
    """Plot each model's paired difference from the baseline, with its interval.

    Args:
        audit: An audit, or the table of `compare`, `rank_models` or `evaluate`.
        metric: As in `Audit.compare`. For a table, by default its first.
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

    def compare_models(audit: Audit) -> pl.DataFrame:
        if baseline is not None:
            return audit.compare(baseline, metric=metric)
        resolved = resolve_optional_metric(metric)
        return run_analysis(audit, partial(chart_tables.compare_with_leader, resolved))

    table = _get_table(audit, compare_models, "audit.compare(baseline)", [])
    table, resolved = result_tables.select_metric(table, metric)
    table = result_tables.add_baseline(table, resolved)
    return _draw_chart(audit, table_charts.plot_leaderboard, table, resolved)


def segment_chart(
    audit: Source, by: Column | None = None, *, metric: MetricLike | None = None, min_rows: int = 10
) -> alt.LayerChart:
    """Plot a metric in each segment of a column, with intervals.

    Args:
        audit: An audit, or the table of `segments` or `evaluate`.
        by: The column to cut into segments, or whose rows of `segments` to draw.
        metric: As in `Audit.compare`. For a table, by default its first.
        min_rows: An audit's smaller segments are pooled as "other".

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

    def evaluate_column(audit: Audit) -> pl.DataFrame:
        analyze = partial(chart_tables.evaluate_column, resolve_optional_metric(metric), min_rows)
        return run_analysis(audit, analyze, _require_argument("by", by))

    table = _get_table(audit, evaluate_column, "audit.segments(ci=0.95)", [])
    table, resolved = result_tables.select_metric(table, metric)
    table = result_tables.label_segments(table, by)
    return _draw_chart(audit, table_charts.plot_segments, table, resolved)


def worst_segments(
    audit: Source,
    columns: Columns = None,
    *,
    metric: MetricLike | None = None,
    baseline: str | None = None,
) -> alt.LayerChart:
    """Plot how much worse the worst segments are, with intervals.

    Args:
        audit: An audit, or the table of `worst_segments`.
        columns: The columns to search. By default, all without a role.
        metric: As in `Audit.compare`. For a table, by default its first.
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
    analyze = partial(Audit.worst_segments, columns=columns, metric=metric, baseline=baseline)
    table = _get_table(audit, analyze, "audit.worst_segments()", ["segment", *_DIFFERENCE_NAMES])
    table, resolved = result_tables.select_metric(table, metric)
    return _draw_chart(audit, table_charts.plot_worst_segments, table, resolved, baseline)


def drift(
    audit: Source, *, metric: MetricLike | None = None, changes: pl.DataFrame | None = None
) -> alt.LayerChart:
    """Plot a metric over time, with intervals, and with its steps and spikes.

    Args:
        audit: An audit, or the table of `over_time`.
        metric: As in `Audit.compare`. For a table, by default its first.
        changes: With a table, that of `detect_changes`, whose steps and spikes are drawn too.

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
    if isinstance(audit, Audit):
        analyze = partial(chart_tables.compute_drift, resolve_optional_metric(metric))
        table, changes = run_analysis(audit, analyze)
    else:
        table = result_tables.check_result(audit, "audit.over_time()", ["period"])
    if changes is not None:
        changes = result_tables.check_result(changes, "audit.detect_changes()", ["kind", "start"])
        changes = result_tables.fold_groups(changes)
    table, resolved = result_tables.select_metric(result_tables.fold_groups(table), metric)
    return _draw_chart(audit, table_charts.plot_drift, table, resolved, changes)


def plot_incident(
    audit: Source, incident: pl.DataFrame | str | os.PathLike[str] | None = None
) -> alt.LayerChart:
    """Plot an incident's segment and the other rows over time, with its dates marked.

    Args:
        audit: An audit, or one incident's rows of `report.tables["incident_history"]`.
        incident: A table of `find_incidents` or its path. The first row is drawn. By default,
            the audit's.

    Returns:
        An Altair chart.

    Raises:
        InputError: There is no incident, or the data has no time column or several.

    Examples:
        >>> frame = pl.DataFrame({"day": sorted([*range(30)] * 60), "shop": list("abc") * 600})
        >>> error = pl.Series([1, -2, 2, -1] * 450) * (1 + 3 * (pl.col("day") >= 24))
        >>> audit = frame.with_columns(err=error).reg.audit(error="err", time="day")
        >>> prm.report.plot_incident(audit).to_dict()["layer"][0]["mark"]["type"]
        'line'
    """

    def compute_table(audit: Audit) -> pl.DataFrame:
        found = audit.find_incidents() if incident is None else read_incidents(incident, "incident")
        if found.is_empty():
            raise InputError("There is no incident to draw. Draw the metric over time with drift.")
        return run_analysis(audit, partial(compute_history, incidents=found))

    table = _get_table(
        audit, compute_table, 'report.tables["incident_history"]', ["inside", "period"]
    )
    if table.is_empty():
        raise InputError("The table has no rows. Pass the rows of one incident.")
    keys = pl.col("predicted", "metric", "segment", "start")
    table = table.filter(pl.all_horizontal(keys == keys.first()))
    name = table["metric"][0]
    unit = (
        "number"
        if name == "n_unpredicted"
        else result_tables.select_metric(table, None)[1].definition.unit
    )
    return _draw_chart(audit, incident_charts.plot_history, table, get_metric_title(name), unit)


def split_gap(
    audit: Source,
    split: Column | None = None,
    *,
    reference: object = None,
    metric: MetricLike | None = None,
) -> alt.LayerChart:
    """Plot each split's difference from the reference, which shows overfitting.

    Args:
        audit: An audit, or the table of `split_gap`.
        split: The column that assigns rows to splits.
        reference: The value of `split` to compare with. By default, "train".
        metric: Any metric but an extreme. By default, rmse or that of the table.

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

    def compare_splits(audit: Audit) -> pl.DataFrame:
        value = "train" if reference is None else reference
        return audit.split_gap(
            _require_argument("split", split), reference=value, metric=metric or "rmse"
        )

    table = _get_table(
        audit, compare_splits, "audit.split_gap(split)", ["split", *_DIFFERENCE_NAMES]
    )
    table, resolved = result_tables.select_metric(result_tables.fold_groups(table), metric)
    return _draw_chart(audit, table_charts.plot_split_gap, table, resolved, reference)


def plot_lift(audit: Source, *, baseline: str | None = None, bin_count: int = 10) -> alt.LayerChart:
    """Plot actual against expected in bins of equal weight.

    Args:
        audit: An audit, or the table of `compute_calibration`.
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
    analyze = partial(Audit.compute_calibration, bin_count=bin_count, baseline=baseline)
    table = _get_table(audit, analyze, "audit.compute_calibration()", _BIN_NAMES)
    label = (baseline or "the baseline") if "mean_baseline" in table else None
    return _draw_chart(audit, explanation_charts.plot_lift, result_tables.fold_groups(table), label)


def plot_score_decomposition(audit: Source, *, metric: MetricLike | None = None) -> alt.LayerChart:
    """Plot a score as uncertainty minus discrimination plus miscalibration.

    Args:
        audit: An audit, or the table of `decompose_score`.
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
    analyze = partial(Audit.decompose_score, metric=metric or "mse")
    table = _get_table(audit, analyze, "audit.decompose_score()", ["score", "uncertainty"])
    table, resolved = result_tables.select_metric(result_tables.fold_groups(table), metric)
    return _draw_chart(audit, explanation_charts.plot_score_parts, table, resolved)


def plot_change_waterfall(
    audit: Source,
    split: Column | None = None,
    reference: object = None,
    by: Column | None = None,
    *,
    metric: MetricLike | None = None,
) -> alt.LayerChart:
    """Plot the change in a metric as the effect of the mix, and of each group's own errors.

    Args:
        audit: An audit, or the table of `decompose_change`, which is drawn from 0.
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

    def decompose_change(audit: Audit) -> pl.DataFrame:
        resolved, value = resolve_optional_metric(metric), _require_argument("reference", reference)
        keys = _require_argument("split", split), _require_argument("by", by)
        return run_analysis(
            audit, partial(chart_tables.decompose_by_column, resolved, value), *keys
        )

    table = _get_table(audit, decompose_change, "audit.decompose_change(...)", ["mix_effect"])
    table, resolved = result_tables.select_metric(table, metric)
    if is_relative := "overall_value" not in table:
        table = result_tables.add_change_totals(table)
    plot = partial(explanation_charts.plot_change, is_relative=is_relative)
    return _draw_chart(audit, plot, table, resolved, reference)


def plot_degraded_segments(
    audit: Source,
    split: Column | None = None,
    reference: object = None,
    columns: Columns = None,
    *,
    metric: MetricLike | None = None,
) -> alt.LayerChart:
    """Plot how much worse the degraded segments are than on the reference rows.

    Args:
        audit: An audit, or the table of `find_degraded_segments`.
        split: The column that assigns rows to periods or splits.
        reference: The value of `split` to compare with.
        columns: The columns to search. By default, all without a role.
        metric: As in `Audit.compare`. For a table, by default its first.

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

    def find_segments(audit: Audit) -> pl.DataFrame:
        column, value = _require_argument("split", split), _require_argument("reference", reference)
        return audit.find_degraded_segments(column, value, columns, metric=metric)

    names = ["split", "segment", *_DIFFERENCE_NAMES]
    table = _get_table(audit, find_segments, "audit.find_degraded_segments(...)", names)
    table, resolved = result_tables.select_metric(table, metric)
    return _draw_chart(audit, table_charts.plot_degraded_segments, table, resolved, reference)
