"""Each split against the reference."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from polars_regmetrics._analysis.scoring.split_gap import compare_splits
from polars_regmetrics._charts import table_charts
from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.blocks import Block, Figure, Paragraph, Table
from polars_regmetrics._report.calls import PageTable, hide_small_rows
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.sections.change import describe_mix
from polars_regmetrics._report.view import View, build_text_column, build_verdict_column, quote_name


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield `split_gap`, if the report has a split."""
    split, reference = inputs.options.split, inputs.options.reference
    # So small a reference would disclose its errors.
    if split is None or not inputs.has_reference:
        return
    context = inputs.with_reference.with_models(inputs.context.roles.models)
    table = compare_splits(context, split, reference, None, metric, CONFIDENCE_LEVEL)
    call = inputs.format_call(context, "split_gap", split=split, reference=reference, metric=metric)
    result = hide_small_rows(PageTable("split_gap", table, call), inputs.options.min_rows)
    if result.table.height:
        yield result


def render_blocks(view: View) -> Sequence[Block]:
    """Return each split against the reference."""
    reference = view.results.options.reference
    if not (own := view.filter_table("split_gap")).height:
        return []
    row = own.sort(view.metric.to_loss(pl.col("value")), descending=True).row(0, named=True)
    meaning = {
        "worse": f"That is more than chance: {view.results.options.change_cause}.",
        "better": "That is better by more than chance.",
        "incomplete": "It skipped rows, so that does not show an improvement.",
    }.get(row["verdict"], "The gap could be chance.")
    if row["verdict"] == "worse" and (mix := describe_mix(view, row["split"])):
        meaning = f"That is more than chance, but {mix}."
    lead = (
        f"The {view.title} of {view.name} is {view.format_value(row['value'])} on "
        f"{quote_name(row['split'])}, against {view.format_value(row['reference_value'])} on "
        f"{quote_name(reference)}. {meaning}"
    )
    table = view.tables["split_gap"]
    figure = Figure(
        "split_gap",
        f"The gap from {quote_name(reference)}",
        "A line is the 95% interval.",
        partial(table_charts.plot_split_gap, table, metric=view.metric, reference=reference),
        tuple(list_models(table)),
        view.metric.name,
    )
    columns = (
        build_text_column("Model", table["predicted"]),
        build_text_column("Split", table["split"]),
        view.build_column(view.title, table, "value", digits=4),
        view.build_column(f"On {reference}", table, "reference_value", digits=4),
        view.build_column("Difference", table, "diff", signed=True),
        build_verdict_column(table, view.metric),
    )
    by_split = Table(f"Splits by {view.title}", columns, table, is_by_model=True)
    return [Paragraph(lead, "lead"), figure, by_split]
