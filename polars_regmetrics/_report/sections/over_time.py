"""The selected metric and the bias by period, and their changes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import polars as pl

from polars_regmetrics._analysis.base.estimation.assumptions import require_time
from polars_regmetrics._analysis.temporal.detect_changes import find_changes
from polars_regmetrics._analysis.temporal.over_time import evaluate_periods
from polars_regmetrics._charts import table_charts
from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._charts.formatting import format_time, get_metric_title
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.time_periods import choose_period
from polars_regmetrics._engine.planning.grouping import GroupKeys
from polars_regmetrics._report.blocks import Block, Cell, Figure, Paragraph, Table
from polars_regmetrics._report.calls import PageTable, hide_small_rows
from polars_regmetrics._report.inputs import ReportInputs, run_once
from polars_regmetrics._report.leaderboard import IS_LASTING
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.sections.summary.findings import describe_change
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    capitalize_text,
    format_count,
)

_FALSE_DISCOVERY_RATE = 0.05
_MAX_LISTED_CHANGES = 6
_MAX_EXPANDED_ROWS = 12


@run_once
def _evaluate_periods(inputs: ReportInputs) -> PageTable:
    context, metrics = inputs.context.with_origin_time(), inputs.metrics
    every = choose_period(require_time(context, "The report"), min_month_count=12)
    table = evaluate_periods(context, every, None, metrics, CONFIDENCE_LEVEL)
    call = None
    if context.roles.backtest.origin is None:  # `over_time` is by the time of the actual.
        call = inputs.format_call(context, "over_time", every=every, metrics=[*metrics.values()])
    return hide_small_rows(PageTable("over_time", table, call), inputs.options.min_rows, "period")


@run_once
def _find_changes(inputs: ReportInputs) -> pl.DataFrame:
    context = inputs.context.with_origin_time()
    return inputs.run_on_finite_metrics(
        lambda metrics: find_changes(context, metrics, GroupKeys(), _FALSE_DISCOVERY_RATE)
    )


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield the periods and the changes, if the data has one time with several periods."""
    context, min_rows = inputs.context, inputs.options.min_rows
    if len(context.get_time_profiles()) != 1:
        return
    periods, changes = context.run_tasks(
        partial(_evaluate_periods, inputs), partial(_find_changes, inputs)
    )
    if periods.table["period"].n_unique() < 2:
        return
    yield periods
    shown = _list_shown_metrics(inputs.metrics, metric)
    yield from (PageTable(f"drift: {each.name}", periods.table) for each in shown)
    shown = [each for each in shown if each in inputs.list_finite_metrics()]
    table = pl.concat([changes.clear(), *(changes.filter(metric=pl.lit(m.name)) for m in shown)])
    calls = [inputs.format_call(context, "detect_changes", metric=each) for each in shown]
    call = f"pl.concat([{', '.join(calls)}])" if len(calls) > 1 else "".join(calls)
    if (table["n"] < min_rows).any():  # So few rows would disclose their own errors.
        table = table.with_columns(pl.when(pl.col("n") >= min_rows).then("value"))
        call += f'.with_columns(pl.when(pl.col("n") >= {min_rows}).then("value"))'
    yield PageTable("trends", table, call or None)


def _list_shown_metrics(metrics: Mapping[str, Metric], selected: Metric) -> list[Metric]:
    return [metrics[name] for name in dict.fromkeys([selected.name, "bias"]) if name in metrics]


def render_blocks(view: View) -> Sequence[Block]:
    """Return the selected metric and the bias over time."""
    if not (periods := view.filter_table("over_time")).height:
        return []
    changes = view.filter_table("trends").with_columns(is_lasting=IS_LASTING)
    changes = changes.sort("start", maintain_order=True)
    sentences = [describe_change(view, row) for row in changes.head(_MAX_LISTED_CHANGES).to_dicts()]
    if omitted_count := changes.height - len(sentences):
        sentences.append(f"{format_count(omitted_count, 'more change')} passed the test.")
    low, high = map(view.format_value, periods[view.metric.name].fill_nan(None).quantile([0, 1]))
    lead = " ".join(sentences) or "No step, trend or spike was shown to be more than chance."
    lead = f"By period, the {view.title} of {view.name} ranges from {low} to {high}. {lead}"
    selectable = {name: each.metric for name, each in view.results.by_metric.items()}
    metrics = _list_shown_metrics(selectable, view.metric)
    table = view.tables["over_time"]
    figures = [
        Figure(
            f"drift: {metric.name}",
            f"{capitalize_text(get_metric_title(metric.name))} by period",
            "The band is the 95% interval. A thick bar is a step or a spike, and a hollow point an "
            "incomplete period.",
            partial(table_charts.plot_drift, table, metric=metric, trends=view.tables["trends"]),
            tuple(list_models(table)),
        )
        for metric in metrics
    ]
    labels = zip(periods["period"], periods["partial"], strict=True)
    columns = (
        (
            "Period from",
            tuple(Cell(format_time(time), "incomplete" if part else "") for time, part in labels),
        ),
        build_text_column("Rows", periods["n"]),
        *(
            view.build_column(
                get_metric_title(m.name), periods, m.name, m.definition.unit, signed=m.target == 0
            )
            for m in metrics
        ),
    )
    is_long = periods.height > _MAX_EXPANDED_ROWS
    by_period = Table(f"{view.name} by period", columns, periods, is_collapsed=is_long)
    return [Paragraph(lead, "lead"), *figures, by_period]
