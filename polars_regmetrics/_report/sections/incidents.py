"""The incidents: where and when a model's errors rose."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import polars as pl

from polars_regmetrics._analysis.base.row_sql import RowSql
from polars_regmetrics._analysis.incidents.find_incidents import find_incidents, is_searchable
from polars_regmetrics._analysis.incidents.history import compute_history
from polars_regmetrics._analysis.incidents.signals import UNPREDICTED
from polars_regmetrics._analysis.incidents.space import IncidentOptions
from polars_regmetrics._charts.formatting import format_time, get_metric_title
from polars_regmetrics._charts.incident_charts import plot_history
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._report.blocks import Block, Cell, Figure, Paragraph, Table
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.sections.summary.findings import describe_incident, describe_outages
from polars_regmetrics._report.view import View, build_text_column, capitalize_text, format_count

_MAX_LISTED_COUNT = 3
_MAX_DRAWN_COUNT = 2
_MAX_PAIRED_COLUMNS = 3
_MAX_SMALL_ROW_COUNT = 20_000
_POSITION = pl.int_range(pl.len()).over("predicted")


def compute_tables(inputs: ReportInputs) -> Iterator[PageTable]:
    """Yield the incidents, and the history of each model's first ones."""
    # The page appends the conditions of its rows to every `where`.
    context, metric = replace(inputs.context, row_conditions=()), inputs.options.metric
    if len(context.get_time_profiles()) != 1:
        return
    metric = metric if metric and is_searchable(context, metric) else None
    names = [name for name in inputs.segment_names if name not in context.time_names]
    min_rows = inputs.options.min_searched_rows
    if inputs.rows.counts.used < _MAX_SMALL_ROW_COUNT:
        # One series of a weekly panel would need 30 weeks.
        min_rows, series = inputs.options.min_rows, context.roles.backtest.series
        if inputs.options.segments is None and len(series) == 1:
            names += (name for name in series if name not in names)
    # The pairs of many columns would take longer than the rest of the report.
    depth = 2 if len(names) <= _MAX_PAIRED_COLUMNS else 1
    options = IncidentOptions(depth, min_rows=min_rows, k=_MAX_LISTED_COUNT)
    call = inputs.format_call(
        context,
        "find_incidents",
        columns=names,
        metric=metric,
        depth=depth,
        min_rows=min_rows,
        k=options.k,
    )
    # Each incident costs several passes, which a table too large for memory does not repay.
    if context.provider.has_rows and not context.provider.is_in_memory:
        inputs.omissions.append(
            f"Incidents were not searched, as the rows are not in memory. Run {call}."
        )
        return
    search = partial(
        find_incidents,
        columns=names,
        metric=metric,
        options=options,
        previous=None,
    )
    try:
        table = search(context)
    except InputError as error:
        inputs.omissions.append(f"Incidents were not searched: {error}")
        return
    yield PageTable("incidents", table, call)
    # The page's rows are the complete ones, so they show no missing prediction.
    skipped = inputs.rows.counts.skipped_by_model
    models = {
        name: model
        for name, model in context.roles.models.items()
        if skipped[name].null_count and not skipped[name].non_finite_count
    }
    if models:
        with suppress(InputError):  # A NaN actual is counted on the first screen.
            found = search(inputs.rows.context.with_models(models))
            if (missing := found.filter(metric=pl.lit(UNPREDICTED))).height:
                yield PageTable("unpredicted_incidents", missing, None, RowSql((), ()))
    drawn = table.with_columns(position=_POSITION).filter(pl.col("position") < _MAX_DRAWN_COUNT)

    def trace_incident(row: pl.DataFrame) -> pl.DataFrame:
        own = metric if metric and metric.name == row["metric"][0] else None
        history = compute_history(context, row, own, inputs.options.min_rows)
        return history.with_columns(position=row["position"][0])

    if histories := context.map_tasks(trace_incident, drawn.iter_slices(1)):
        yield PageTable("incident_history", pl.concat(histories))


def render_blocks(view: View) -> Sequence[Block]:
    """Return the selected model's incidents."""
    if "incidents" not in view.tables:
        return []
    if not (table := view.filter_table("incidents")).height:
        lead = f"No rise in the errors of {view.name} was shown to be more than chance."
        return [Paragraph(lead, "lead"), *describe_outages(view, view.model)]
    rows = table.to_dicts()
    lead = describe_incident(view, rows[0])
    if table.height > 1:
        lead += f" The table has {format_count(table.height - 1, 'more incident')}."

    def format_values(name: str) -> tuple[Cell, ...]:
        return tuple(
            Cell(view.format_value(x[name], view.get_unit(x["metric"])), source=name) for x in rows
        )

    columns = (
        build_text_column("Segment", table["segment"]),
        ("From", tuple(Cell(format_time(row["start"])) for row in rows)),
        ("To", tuple(Cell("ongoing" if x is None else format_time(x)) for x in table["end"])),
        build_text_column("Rows", table["n"]),
        ("Metric", tuple(Cell(get_metric_title(name)) for name in table["metric"])),
        ("Value", format_values("value")),
        ("Before", format_values("reference_value")),
    )
    export = view.selected.exported_tables["incidents"].filter(pl.col("predicted") == view.model)
    return [
        Paragraph(lead, "lead"),
        *describe_outages(view, view.model),
        *_build_figures(view),
        Table(f"The incidents of {view.name}", columns, export),
    ]


def _build_figures(view: View) -> Iterator[Figure]:
    histories = view.filter_table("incident_history")
    for (position,), rows in histories.group_by("position", maintain_order=True):
        name, segment = rows["metric", "segment"].row(0)
        title = get_metric_title(name)
        yield Figure(
            f"incident_history {view.results.models.index(view.model)} {position}",
            f"{capitalize_text(title)} over time ({segment})",
            "The incident's dates are shaded.",
            partial(plot_history, rows, title=title, unit=view.get_unit(name)),
        )
