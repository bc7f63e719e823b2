"""How often the forecasts' ranges hold the actual."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from polars_regmetrics._analysis.explaining.coverage import compute_coverage
from polars_regmetrics._analysis.explaining.pit import compute_pit_histogram
from polars_regmetrics._charts import error_charts, forecast_charts
from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._report.blocks import Block, FigureSpec, Paragraph, Table
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.view import View, build_text_column, join_names

_COVERAGE_FIGURES = frozendict(
    coverage=FigureSpec(
        error_charts.plot_coverage,
        "Quantiles against outcomes",
        "Reliable quantiles lie on the line. A bar is the 95% interval.",
        is_shared=True,
    ),
    pit_histogram=FigureSpec(
        forecast_charts.plot_pit,
        "Where the actuals fall in the forecast",
        "Flat is right. High ends mean that the ranges are too narrow, and a slope means bias.",
    ),
)


def compute_tables(inputs: ReportInputs) -> Iterator[PageTable]:
    """Yield the coverage and the PIT histogram, if a model is a quantile or a sample forecast."""
    if (context := inputs.detailed_models).roles.quantile_views:
        tables = context.run_tasks(
            partial(compute_coverage, context, CONFIDENCE_LEVEL),
            partial(compute_pit_histogram, context),
        )
        yield from map(PageTable, _COVERAGE_FIGURES, tables, strict=True)


def render_blocks(view: View) -> Sequence[Block]:
    """Return how often the forecasts' ranges hold the actual."""
    if "coverage" not in view.tables:
        return []
    figures, own = list(view.build_figures(_COVERAGE_FIGURES)), view.filter_table("coverage")
    if not (table := own.filter(kind="interval")).height:
        forecasts = join_names(list_models(view.tables["coverage"]))
        lead = f"{view.name} has no central range. The chart shows the quantiles of {forecasts}."
        return [Paragraph(lead, "lead"), *figures]
    row = table.sort((pl.col("observed") - pl.col("level")).abs()).row(-1, named=True)
    level, observed = f"{100 * row['level']:g}%", f"{row['observed']:.1%}"
    lead = f"The {level} range of {view.name} holds {observed} of the actuals."
    if (
        row["observed_lo"] is not None
        and not row["observed_lo"] <= row["level"] <= row["observed_hi"]
    ):
        lead += f" It is too {'narrow' if row['observed'] < row['level'] else 'wide'}."
    if table.height > 1:
        lead += " Its other ranges are nearer to what they claim."
    columns = (
        build_text_column("Range", pl.Series([f"{100 * level:g}%" for level in table["level"]])),
        view.build_column("Holds", table, "observed", "fraction", digits=4),
        view.build_column("Mean width", table, "width", "target", digits=4),
    )
    return [Paragraph(lead, "lead"), *figures, Table(f"Ranges of {view.name}", columns, table)]
