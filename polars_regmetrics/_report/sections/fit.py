"""The predictions against the actuals, and the bias by the size of the prediction."""

from collections.abc import Iterator, Sequence
from functools import partial

from polars_regmetrics._analysis.explaining.distribution import compute_density
from polars_regmetrics._charts import error_charts
from polars_regmetrics._report.blocks import (
    Block,
    FigureSpec,
    Paragraph,
    Table,
)
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.sections.calibration import compute_bins
from polars_regmetrics._report.view import (
    View,
    build_text_column,
)

_FIT_FIGURES = frozendict(
    actual_vs_predicted=FigureSpec(
        partial(error_charts.plot_density, y_variable="actual"),
        "Actual against predicted",
        "A perfect model lies on the line. Cells on the border hold all that lies beyond.",
    ),
    error_vs_predicted=FigureSpec(
        partial(error_charts.plot_density, y_variable="error"),
        "Error against predicted",
        "A funnel means that errors grow with the prediction; a slope, that the bias does.",
    ),
    calibration=FigureSpec(
        error_charts.plot_calibration,
        "Bias by size of prediction",
        "Above zero, such predictions are too low. A line is the mean actual's 95% interval.",
    ),
)


def compute_tables(inputs: ReportInputs) -> Iterator[PageTable]:
    """Yield the densities and the calibration, if there are actuals and point predictions."""
    context = inputs.detailed_models
    if context.roles.actual is None or not context.roles.point_columns:
        return
    actuals, errors, bins = context.run_tasks(
        partial(compute_density, context, "actual"),
        partial(compute_density, context, "error"),
        partial(compute_bins, inputs),
    )
    yield PageTable("actual_vs_predicted", actuals)
    yield PageTable("error_vs_predicted", errors)
    if bins.table["predicted"].is_duplicated().any():
        yield bins._replace(name="calibration")


def render_blocks(view: View) -> Sequence[Block]:
    """Return the selected model's predictions against the actuals."""
    if not view.filter_table("actual_vs_predicted").height:
        return []
    figures, bins = list(view.build_figures(_FIT_FIGURES)), view.filter_table("calibration")
    if bins.height < 2:
        lead = f"{view.name} has too few rows or distinct predictions to show its bias by size."
        return [Paragraph(lead, "lead"), *figures]
    bins = error_charts.add_bias(bins)
    lowest, highest = (
        "{}, where it predicts about {}".format(*(view.format_value(x, "target") for x in row))
        for row in bins.sort("bias")["bias", "mean_predicted"][[0, -1]].iter_rows()
    )
    lead = f"The bias of {view.name} ranges from {lowest}, to {highest}."
    columns = (
        view.build_column("Mean prediction", bins, "mean_predicted", "target"),
        build_text_column("Rows", bins["n"]),
        view.build_column("Bias", bins, "bias", "target", signed=True),
    )
    table = Table(f"Bias of {view.name} by size of prediction", columns, bins, is_collapsed=True)
    return [Paragraph(lead, "lead"), *figures, table]
