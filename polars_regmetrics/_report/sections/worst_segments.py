"""The segments where a model is worse than on other rows, or than the baseline."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from polars_regmetrics._analysis.segments.control import PREDICTED
from polars_regmetrics._analysis.segments.search import RESULT_SCHEMA, SearchOptions
from polars_regmetrics._analysis.segments.worst_segments import search_profiles
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.blocks import Block, Cell, Paragraph, Table
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs, run_once
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    format_count,
    quote_name,
)

_MAX_SEGMENT_COUNT = 5


def _choose_control(inputs: ReportInputs, metric: Metric, baseline: str | None) -> str | None:
    return PREDICTED if baseline is None and inputs.choice.is_controlled(metric) else None


def _search_segments(inputs: ReportInputs, baseline: str | None) -> pl.DataFrame:
    columns, min_rows = inputs.segment_columns, inputs.options.min_searched_rows
    context = inputs.context.with_provider(columns.context.provider)

    def search_with_control(metrics: Sequence[Metric], control: str | None) -> pl.DataFrame:
        if not (metrics := [m for m in metrics if _choose_control(inputs, m, baseline) == control]):
            return RESULT_SCHEMA.to_frame()
        names = [control] if control else []
        options = SearchOptions(2, baseline, _MAX_SEGMENT_COUNT, min_rows, control_names=names)
        return search_profiles(context, columns.profiles, metrics, options)

    return inputs.run_on_finite_metrics(
        lambda x: pl.concat(context.map_tasks(partial(search_with_control, x), [None, PREDICTED]))
    )


def _list_baselines(inputs: ReportInputs) -> dict[str, str | None]:
    """Return the baseline of each table, by its name."""
    baseline, models = inputs.options.baseline, inputs.context.roles.models
    baselines: dict[str, str | None] = {"worst_segments": None}
    if baseline in models and len(models) > 1:
        baselines["worst_segments_vs_baseline"] = baseline
    return baselines if inputs.segment_names else {}


@run_once
def find_segments(inputs: ReportInputs) -> dict[str, pl.DataFrame]:
    """Return the section's tables for all metrics, by name."""
    baselines = _list_baselines(inputs)
    tables = inputs.context.map_tasks(partial(_search_segments, inputs), baselines.values())
    return dict(zip(baselines, tables, strict=True))


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield the worst segments by `metric`. There is none if that is not finite."""
    for name, baseline in _list_baselines(inputs).items():
        table = find_segments(inputs)[name].filter(metric=pl.lit(metric.name))
        call = inputs.format_call(
            inputs.context,
            "worst_segments",
            columns=inputs.segment_names,
            metric=metric,
            baseline=baseline,
            k=_MAX_SEGMENT_COUNT,
            min_rows=inputs.options.min_searched_rows,
            control_for=_choose_control(inputs, metric, baseline),
        )
        yield PageTable(name, table, call if metric in inputs.list_finite_metrics() else None)


def _build_worst_table(view: View, table: pl.DataFrame, title: str, reference: str) -> Table:
    segments = zip(table["segment"], table["where"], strict=True)
    columns = (
        (
            "Segment",
            tuple(Cell(label, "", view.segment_indices[where]) for label, where in segments),
        ),
        build_text_column("Rows", table["n"]),
        view.build_column(view.title, table, "value"),
        view.build_column(reference, table, "reference_value"),
        view.build_column("Difference", table, "diff", signed=True),
        view.build_column("Impact", table, "impact"),
    )
    return Table(title, columns, view.results.row_sql.restrict_table(table))


def render_blocks(view: View) -> Sequence[Block]:
    """Return the segments that the search found for the selected model."""
    results = view.results
    if "worst_segments" not in view.tables:
        return []
    blocks: list[Table] = []
    lead = f"{view.name} was not shown to be worse in any segment than {view.elsewhere}."
    if (table := view.filter_table("worst_segments")).height:
        lead = (
            f"{view.name} is worse by more than chance in {format_count(table.height, 'segment')}."
        )
        blocks.append(_build_worst_table(view, table, "Worse than the other rows", view.elsewhere))
    if (table := view.filter_table("worst_segments_vs_baseline")).height:
        title = f"Worse than {quote_name(results.options.baseline)} on the same rows"
        blocks.append(_build_worst_table(view, table, title, "Baseline"))
    pairs = ", alone and in pairs" if len(results.segment_names) > 1 else ""
    note = (
        f"Segments from {results.options.min_searched_rows} rows up to half of all were searched "
        f"in {', '.join(results.segment_names)}{pairs}."
    )
    if view.is_controlled:
        note += (
            " Errors grow with the prediction, so each segment is compared with rows of the same "
            'size, as with control_for="predicted".'
        )
    if blocks:
        note += f" Impact is how much the overall {view.title} would improve without the excess."
    if any((block.export["diff_lo"] * block.export["diff_hi"] < 0).any() for block in blocks):
        note += " Where a difference's interval includes 0, the ratio is clearer than it."
    lead = results.unit_count_warning or lead
    return [Paragraph(lead, "lead"), *blocks, Paragraph(note, "note")]
