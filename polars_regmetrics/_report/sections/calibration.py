"""Actual against expected, and the parts of the squared error."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.explaining.compute_calibration import compute_calibration
from polars_regmetrics._analysis.explaining.decompose_score import (
    decompose_score,
    estimate_mse_parts,
)
from polars_regmetrics._charts import (
    explanation_charts,
)
from polars_regmetrics._report.blocks import (
    Block,
    Figure,
    Paragraph,
    Table,
)
from polars_regmetrics._report.calls import PageTable, hide_small_rows
from polars_regmetrics._report.inputs import ReportInputs, run_once
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.view import View, build_text_column, quote_name

_MAX_BIN_COUNT = 10
_MAX_SORTED_ROWS = 500_000


def _compute_lift(inputs: ReportInputs, name: str, baseline: str | None) -> PageTable:
    context, min_rows = inputs.detailed_models, inputs.options.min_rows
    bin_count = min(_MAX_BIN_COUNT, max(inputs.rows.counts.used // (2 * min_rows), 1))
    table = compute_calibration(context, None, bin_count, baseline, CONFIDENCE_LEVEL)
    call = inputs.format_call(
        context, "compute_calibration", bin_count=bin_count, baseline=baseline
    )
    return hide_small_rows(PageTable(name, table, call), min_rows)


@run_once
def compute_bins(inputs: ReportInputs) -> PageTable:
    """Return `compute_calibration`. Few rows get fewer bins, and small bins are omitted."""
    return _compute_lift(inputs, "lift", None)


def _decompose_mse(inputs: ReportInputs) -> PageTable:
    context = inputs.detailed_models.with_point_models()
    if inputs.rows.counts.used > _MAX_SORTED_ROWS:
        return PageTable("score_decomposition", estimate_mse_parts(context))
    table = decompose_score(context, metrics.mse(), None)
    return PageTable("score_decomposition", table, inputs.format_call(context, "decompose_score"))


def compute_tables(inputs: ReportInputs) -> Iterator[PageTable]:
    """Yield the lifts and the parts of the MSE, if there are actuals and point predictions."""
    roles, baseline = inputs.detailed_models.roles, inputs.options.baseline
    if roles.actual is None or not roles.point_columns:
        return
    tasks = [partial(compute_bins, inputs), partial(_decompose_mse, inputs)]
    if baseline in roles.point_columns and len(roles.point_columns) > 1:
        tasks.append(partial(_compute_lift, inputs, "double_lift", baseline))
    yield from inputs.all_models.run_tasks(*tasks)


def _build_lift_blocks(view: View, name: str, baseline: str | None) -> Iterator[Block]:
    if (bins := view.filter_table(name)).height < 2:
        return
    title, caption = (
        "Lift",
        "Dots are the actuals, with their 95% interval. They should lie on the line.",
    )
    if baseline is not None:
        title = f"Double lift against {quote_name(baseline)}"
        caption = (
            "The dashed line is the baseline. The line that follows the dots is the better one."
        )
    plot = partial(explanation_charts.plot_lift, view.tables[name], baseline=baseline)
    yield Figure(name, title, caption, plot)
    columns = (
        build_text_column("Bin", bins["bin"]),
        build_text_column("Rows", bins["n"]),
        view.build_column("Mean actual", bins, "mean_actual", "target"),
        view.build_column("Mean prediction", bins, "mean_predicted", "target"),
        *(
            [view.build_column("Mean baseline", bins, "mean_baseline", "target")]
            if baseline
            else []
        ),
    )
    yield Table(f"{title}: {view.name}", columns, bins, is_collapsed=True)


def render_blocks(view: View) -> Sequence[Block]:
    """Return actual against expected, and the parts of the squared error."""
    if not (bins := view.filter_table("lift")).height:
        return []
    weight = pl.col("weight")
    means = bins.select((pl.col("mean_actual", "mean_predicted") * weight).sum() / weight.sum())
    actual, expected = (view.format_value(mean, "target") for mean in means.row(0))
    lead = f"The actuals average {actual}, where {view.name} expects {expected}."
    is_biased = view.selected.findings[view.model].is_bias_significant
    if (bins["mean_predicted"] > 0).all() and is_biased is not None:
        excess = means["mean_actual"].item() / means["mean_predicted"].item() - 1
        verdict = "is more than chance" if is_biased else "could be chance"
        lead += f" That is {abs(excess):.1%} {'above' if excess > 0 else 'below'}, which {verdict}."
    if bins.height > 1:
        low, high = (view.format_value(bins["mean_actual"][index], "target") for index in (0, -1))
        lead += f" They go from {low} for its lowest predictions to {high} for its highest."
    blocks = [
        *_build_lift_blocks(view, "lift", None),
        *_build_lift_blocks(view, "double_lift", view.results.options.baseline),
    ]
    if (row := view.get_row("score_decomposition")) and row["score"]:
        table = view.tables["score_decomposition"]
        plot = partial(explanation_charts.plot_score_parts, table, metric=metrics.mse())
        caption = (
            "Uncertainty is the error of the best constant. Discrimination is what the order of "
            "the predictions gains, and miscalibration what their values lose again. Chance alone "
            "gives some miscalibration, so it is no forecast of what a correction would gain."
        )
        names = {"MSE": "score", **{name.title(): name for name in table.columns[-3:]}}
        columns = (
            build_text_column("Model", table["predicted"]),
            *(view.build_column(t, table, n, "squared", digits=4) for t, n in names.items()),
        )
        blocks += [
            Figure("score_decomposition", "The parts of the squared error", caption, plot),
            Table("The parts of the MSE", columns, table, is_by_model=True),
        ]
    return [Paragraph(lead, "lead"), *sorted(blocks, key=lambda b: isinstance(b, Table))]
