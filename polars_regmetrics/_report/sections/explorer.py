"""The segment explorer: its section, and the tables that its script selects from."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import polars as pl

from polars_regmetrics._analysis.segments.candidates import format_exclusions
from polars_regmetrics._analysis.segments.pooling import MAX_LISTED_LABELS, pool_segments
from polars_regmetrics._charts import error_charts, table_charts
from polars_regmetrics._charts.drawing import ChartStyle, Spec
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.blocks import Block, Explorer, Figure, Paragraph, Table
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs, run_once
from polars_regmetrics._report.leaderboard import rank_values
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.results import ReportResults
from polars_regmetrics._report.sections.worst_segments import find_segments
from polars_regmetrics._report.view import View, build_text_column, join_names

_MAX_FALLBACK_ROWS = 100
_EXPORT_DIGITS = 6
_EXPLORER_COLUMNS = ("complement", "description")
_VALUE_NAMES = ("value", "value_lo", "value_hi", "rank")


@run_once
def _evaluate_segments(inputs: ReportInputs) -> tuple[dict[str, pl.DataFrame], pl.DataFrame | None]:
    """Return each metric in each segment and, where rows have errors, the boxes of those."""
    columns, roles = inputs.segment_columns, inputs.detailed_models.roles
    context = inputs.context.with_provider(columns.context.provider)
    min_rows, leading = inputs.options.min_rows, inputs.choice.leading
    segments, found = context.run_tasks(
        partial(pool_segments, context, columns.profiles, leading, min_rows),
        partial(find_segments, inputs),
    )
    labels = {w: label for table in found.values() for w, label in table["where", "segment"].rows()}
    segments, has_errors = (
        segments.add_segments(labels),
        roles.point_columns and context.provider.has_rows,
    )
    by_metric, boxes = context.run_tasks(
        partial(segments.evaluate_metrics, inputs.metrics, CONFIDENCE_LEVEL),
        lambda: segments.compute_boxes(roles.models) if has_errors else None,
    )
    return by_metric, boxes


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield the explorer's tables, and those of `segment_chart` and `error_distribution`."""
    if not inputs.segment_names:
        return
    by_metric, boxes = _evaluate_segments(inputs)
    table = by_metric[metric.name]
    # An undefined value, such as the WAPE of zeros, is not the worst.
    rank = pl.when(pl.col("value").is_finite()).then(rank_values(metric).over("predicted"))
    yield PageTable("explorer", table.with_columns(rank=rank))
    if boxes is not None:
        yield PageTable("explorer_errors", boxes)
    yield PageTable("segments", segments := table.drop_nulls("column").drop(_EXPLORER_COLUMNS))
    for name in inputs.segment_names:
        own = segments.filter(column=pl.lit(name))
        if own["where"].count():  # Otherwise all of its segments are pooled.
            yield PageTable(f"segments: {name}", own)
            if boxes is not None:
                errors = boxes.filter(column=pl.lit(name)).drop(_EXPLORER_COLUMNS)
                yield PageTable(f"error_distribution: {name}", errors)


def list_column_plots(results: ReportResults) -> dict[str, Callable[[ChartStyle], Spec]]:
    """Return the charts of each segment column, by the name of their table."""
    tables, metric = results.leading.tables, results.leading.metric
    plots: dict[str, Callable[..., Spec]] = {}
    for name in results.segment_names:
        plots[f"segments: {name}"] = partial(table_charts.plot_segments, metric=metric)
        plots[f"error_distribution: {name}"] = error_charts.plot_boxes
    return {name: partial(plot, tables[name]) for name, plot in plots.items() if name in tables}


def _round_value(value: float) -> float:
    return float(
        round(value) if abs(value) >= 10**_EXPORT_DIGITS else f"{value:.{_EXPORT_DIGITS}g}"
    )


def to_json_values(column: pl.Series) -> list[Any]:
    """Return `column` as rounded numbers or as text, with None for what is not finite."""
    if column.dtype.is_float():
        values = pl.select(pl.when(column.is_finite()).then(column)).to_series()
        return [x and _round_value(x) for x in values.to_list()]
    if column.dtype == pl.List:
        return column.list.join("; ").to_list()
    return (column if column.dtype.is_integer() else column.cast(pl.String)).to_list()


def _list_segments(results: ReportResults) -> pl.DataFrame:
    table = results.leading.tables["explorer"]
    return table.filter(pl.col("predicted") == pl.col("predicted").first())


def index_segments(results: ReportResults) -> dict[str, int]:
    """Return the explorer's index of each segment, by its condition."""
    if "explorer" not in results.leading.tables:
        return {}
    return {where: index for index, where in enumerate(_list_segments(results)["where"])}


def build_explorer_data(results: ReportResults) -> dict[str, Any] | None:
    """Return the segments, and their values by metric and model, as one list for each field."""
    if "explorer" not in results.leading.tables:
        return None
    segments = _list_segments(results).with_columns(where=pl.coalesce("where", "complement"))
    fields = {name: segments[name].to_list() for name in ("column", "description", "where", "n")}
    values = [
        {
            model: [to_json_values(part[name]) for name in _VALUE_NAMES]
            for (model,), part in each.tables["explorer"]
            .partition_by("predicted", as_dict=True)
            .items()
        }
        for each in results.by_metric.values()
    ]
    overall = [
        dict(zip(table["predicted"], to_json_values(table["value"]), strict=True))
        for table in (each.ranking.leaderboard for each in results.by_metric.values())
    ]
    return fields | {
        "pools": segments["complement"].is_not_null().arg_true().to_list(),
        "conditions": results.row_sql.conditions,
        "values": [[by_model.get(model) for model in results.models] for by_model in values],
        "overall": [[by_model.get(model) for model in results.models] for by_model in overall],
    }


def build_segment_figure(results: ReportResults) -> Figure | None:
    """Return the chart of the models' errors in the segment that is open."""
    if (table := results.leading.tables.get("explorer_errors")) is None or table.is_empty():
        return None
    caption = "A box holds the middle half of the errors, and its line 90%."
    plot = partial(error_charts.plot_model_boxes, table)
    return Figure("explorer_errors", "Errors in this segment", caption, plot)


def render_blocks(view: View) -> Sequence[Block]:
    """Return the section of the explorer."""
    results, table = view.results, view.sort_segments()
    if not table.height:
        reasons = format_exclusions(results.exclusion_reasons)
        return [Paragraph(f"Columns not used: {reasons}.", "note")] if reasons else []
    shown = table.head(_MAX_FALLBACK_ROWS)
    worst = shown.row(0, named=True)
    lead = (
        f"Of {table.height:,} segments, {view.name} does worst where {worst['description']}: "
        f"{view.title} is {view.format_value(worst['value'])} on {worst['n']:,} rows. "
        "A small segment can look bad by chance, so read its interval."
    )
    note = (
        f"Segments under {results.options.min_rows} rows are pooled, and so are a column's best "
        f"labels beyond {MAX_LISTED_LABELS:,}."
    )
    if results.exclusion_reasons:
        note += f" Columns not used: {format_exclusions(results.exclusion_reasons)}."
    if names := results.row_sql.expression_names:
        note += (
            f" The SQL does not exclude the rows that {join_names(names)} "
            "left out, since that is an expression."
        )
    columns = (
        build_text_column("Segment", shown["description"]),
        build_text_column("Rows", shown["n"]),
        view.build_column(view.title, shown, "value"),
    )
    fallback = Table(f"The {shown.height} worst segments", columns, shown)
    return [Paragraph(lead, "lead"), Explorer(fallback), Paragraph(note, "note")]
