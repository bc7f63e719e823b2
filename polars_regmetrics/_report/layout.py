"""The page's sections in order. Every view is rendered, and the views are merged."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from polars_regmetrics._report.blocks import Block, Calls, Paragraph
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.results import ReportResults
from polars_regmetrics._report.sections import (
    backtest,
    calibration,
    change,
    coverage,
    errors,
    explorer,
    fit,
    incidents,
    models,
    over_time,
    splits,
    summary,
    worst_segments,
)
from polars_regmetrics._report.view import View


class Section(NamedTuple):
    """One part of the page. Where it does not apply, it has no tables and no blocks."""

    id: str
    title: str
    compute_tables: Callable[..., Iterable[PageTable]]
    """It takes the `ReportInputs` and, if the section `is_by_metric`, a metric."""
    render_blocks: Callable[[View], Sequence[Block]]
    is_by_metric: bool = True
    needs_rows: bool = False


def _build_section(id: str, title: str, module: ModuleType, **flags: bool) -> Section:
    return Section(id, title, module.compute_tables, module.render_blocks, **flags)


_ROW_FLAGS = frozendict(is_by_metric=False, needs_rows=True)
SECTIONS = (
    _build_section("summary", "Summary", summary, is_by_metric=False),
    _build_section("models", "Models", models),
    _build_section("incidents", "Incidents", incidents, is_by_metric=False),
    _build_section("backtest", "Backtest", backtest),
    _build_section("worst-segments", "Worst segments", worst_segments),
    _build_section("explorer", "Segment explorer", explorer),
    _build_section("errors", "Errors", errors, **_ROW_FLAGS),
    _build_section("fit", "Predictions against actuals", fit, **_ROW_FLAGS),
    _build_section("calibration", "Calibration", calibration, **_ROW_FLAGS),
    _build_section("over-time", "Over time", over_time),
    _build_section("splits", "Between splits", splits),
    _build_section("change", "What changed", change),
    _build_section("coverage", "Forecast ranges", coverage, **_ROW_FLAGS),
)


@dataclass(frozen=True)
class MergedSection:
    """A section's `blocks` in order, each with the indices of the views that show it."""

    id: str
    title: str
    blocks: Sequence[tuple[Block, Sequence[int]]]


def list_views(results: ReportResults, unit: str | None) -> list[View]:
    """Return a view for each metric and model. The page opens with the first."""
    indices, first = (
        explorer.index_segments(results),
        results.leading.decision.ranking.default_model,
    )
    return [
        View(results, selected, model, unit, indices)
        for selected in results.by_metric.values()
        for model in sorted(results.models, key=lambda name: name != first)
    ]


def render_sections(views: Sequence[View]) -> list[MergedSection]:
    """Return the sections that apply in any of `views`."""
    merged = []
    for section in SECTIONS:
        if not any(by_view := list(map(section.render_blocks, views))):
            continue
        shown_in = defaultdict[tuple[int, Block], list[int]](list)
        for view_index, (view, blocks) in enumerate(zip(views, by_view, strict=True)):
            if not blocks:
                blocks = [Paragraph(f"This does not apply to {view.name}.", "lead")]
            elif calls := view.selected.calls.get(section.id):
                blocks = [*blocks, Calls(tuple(calls.items()))]
            for key in enumerate(blocks):
                shown_in[key].append(view_index)
        ordered = sorted(shown_in.items(), key=lambda item: item[0][0])
        blocks_with_views = [(block, indices) for (_, block), indices in ordered]
        merged.append(MergedSection(section.id, section.title, blocks_with_views))
    return merged
