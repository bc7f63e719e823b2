"""Renders every view of the page, and merges the views into one list of sections."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from polars_regmetrics._report import error_sections, explanations, score_sections
from polars_regmetrics._report.blocks import Block, Paragraph, Section
from polars_regmetrics._report.results import ReportResults
from polars_regmetrics._report.sections import explorer
from polars_regmetrics._report.sections.backtest import render_backtest
from polars_regmetrics._report.sections.summary.data_notes import render_data_notes, render_warnings
from polars_regmetrics._report.sections.summary.decision import render_decision
from polars_regmetrics._report.sections.summary.error_size import render_error_size
from polars_regmetrics._report.sections.summary.findings import render_findings
from polars_regmetrics._report.view import View


def _render_summary(view: View) -> Section:
    size: list[Block] = [
        Paragraph(f"Size of the error: {view.model}", "subheading"),
        render_error_size(view),
    ]
    lists = [render_findings(view), render_data_notes(view)]
    return Section(
        "summary", "Summary", [*render_decision(view), *render_warnings(view), *size, *lists]
    )


_SECTION_RENDERERS = (
    _render_summary,
    score_sections.render_models,
    render_backtest,
    score_sections.render_worst_segments,
    explorer.render_explorer,
    error_sections.render_errors,
    error_sections.render_fit,
    explanations.render_calibration,
    score_sections.render_drift,
    score_sections.render_splits,
    explanations.render_change,
    error_sections.render_coverage,
)


@dataclass(frozen=True)
class MergedSection:
    """A section's `blocks` in order, each with the indices of the views that show it."""

    id: str
    title: str
    blocks: Sequence[tuple[Block, Sequence[int]]]


def list_views(results: ReportResults, unit: str | None) -> list[View]:
    """Return a view for each metric and model. The page opens with the first."""
    indices, first = explorer.index_segments(results), results.leading.ranking.default_model
    return [
        View(results, selected, model, unit, indices)
        for selected in results.by_metric.values()
        for model in sorted(results.models, key=lambda name: name != first)
    ]


def render_sections(views: Sequence[View]) -> list[MergedSection]:
    """Return the sections that apply in any of `views`."""
    merged = []
    for render_section in _SECTION_RENDERERS:
        sections = list(map(render_section, views))
        if not any(section.blocks for section in sections):
            continue
        shown_in = defaultdict[tuple[int, Block], list[int]](list)
        for view_index, (view, section) in enumerate(zip(views, sections, strict=True)):
            blocks = section.blocks or [Paragraph(f"This does not apply to {view.name}.", "lead")]
            for key in enumerate(blocks):
                shown_in[key].append(view_index)
        ordered = sorted(shown_in.items(), key=lambda item: item[0][0])
        blocks_with_views = [(block, indices) for (_, block), indices in ordered]
        merged.append(MergedSection(sections[0].id, sections[0].title, blocks_with_views))
    return merged
