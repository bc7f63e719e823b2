"""The segment explorer: its section, and the tables that its script selects from."""

from functools import partial
from typing import Any

import polars as pl

from polars_regmetrics._analysis.segments.candidates import format_exclusions
from polars_regmetrics._analysis.segments.pooling import MAX_LISTED_LABELS
from polars_regmetrics._charts import error_charts
from polars_regmetrics._report.blocks import Explorer, Figure, Paragraph, Section, Table
from polars_regmetrics._report.results import ReportResults
from polars_regmetrics._report.view import View, build_text_column, join_names

_MAX_FALLBACK_ROWS = 100
_EXPORT_DIGITS = 6
_VALUE_NAMES = ("value", "value_lo", "value_hi", "rank")


def to_json_values(column: pl.Series) -> list[Any]:
    """Return `column` as rounded numbers or as text, with None for what is not finite."""
    if column.dtype.is_float():
        values = pl.select(pl.when(column.is_finite()).then(column)).to_series()
        return [None if x is None else float(f"{x:.{_EXPORT_DIGITS}g}") for x in values.to_list()]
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


def render_explorer(view: View) -> Section:
    """Return the section of the explorer."""
    results, table = view.results, view.sort_segments()
    section = partial(Section, "explorer", "Segment explorer")
    if not table.height:
        reasons = format_exclusions(results.exclusion_reasons)
        return section([Paragraph(f"Columns not used: {reasons}.", "note")] if reasons else [])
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
    return section([Paragraph(lead, "lead"), Explorer(fallback), Paragraph(note, "note")])
