"""The first screen: the decision, the size of the error, the findings and the rows used."""

from collections.abc import Iterator, Sequence

from polars_regmetrics._report.blocks import Block, Paragraph
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.sections.summary.data_notes import render_data_notes, render_warnings
from polars_regmetrics._report.sections.summary.decision import build_gap_figures, render_decision
from polars_regmetrics._report.sections.summary.error_size import render_error_size
from polars_regmetrics._report.sections.summary.findings import describe_outages, render_findings
from polars_regmetrics._report.view import View


def compute_tables(inputs: ReportInputs) -> Iterator[PageTable]:
    """Yield the rows used. The section's other figures are those of the sections below it."""
    yield PageTable("rows", inputs.rows.counts.to_table())


def render_blocks(view: View) -> Sequence[Block]:
    """Return the first screen."""
    dates = "" if view.selected.decision.start is None else " over all dates"
    return [
        *render_decision(view),
        *build_gap_figures(view),
        *describe_outages(view),
        *render_warnings(view),
        Paragraph(f"Size of the error{dates}: {view.model}", "subheading"),
        render_error_size(view),
        render_findings(view),
        render_data_notes(view),
    ]
