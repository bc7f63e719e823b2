"""The sections on the errors themselves, which no metric changes."""

from collections.abc import Callable, Mapping
from functools import partial

import polars as pl

from polars_regmetrics._charts import error_charts, forecast_charts
from polars_regmetrics._charts.drawing import Spec, list_models
from polars_regmetrics._report.blocks import Figure, Paragraph, Section, Table
from polars_regmetrics._report.view import View, build_text_column, join_names

type _FigureTable = Mapping[str, tuple[Callable[..., Spec], str, str]]
"""By the name of its table, each figure's plotting function, title and caption."""

_ERROR_FIGURES: _FigureTable = frozendict(
    error_distribution=(
        error_charts.plot_histogram,
        "Distribution",
        "Right of zero the model predicts too little. A gray bar holds the rest of its tail.",
    ),
    cumulative_error=(
        error_charts.plot_cumulative,
        "How close, how often",
        "The higher curve is the better model.",
    ),
    qq=(
        error_charts.plot_qq,
        "Against a bell curve",
        "Ends that are steeper than the line mean more large misses than a bell curve has.",
    ),
    loss_concentration=(
        error_charts.plot_concentration,
        "What the largest misses carry",
        "The steeper the start, the more a few rows decide the score.",
    ),
)
_FIT_FIGURES: _FigureTable = frozendict(
    actual_vs_predicted=(
        partial(error_charts.plot_density, y_variable="actual"),
        "Actual against predicted",
        "A perfect model lies on the line. Cells on the border hold all that lies beyond.",
    ),
    error_vs_predicted=(
        partial(error_charts.plot_density, y_variable="error"),
        "Error against predicted",
        "A funnel means that errors grow with the prediction; a slope, that the bias does.",
    ),
    calibration=(
        error_charts.plot_calibration,
        "Bias by size of prediction",
        "Above zero, predictions of that size are too low. A line is the 95% interval.",
    ),
)
_COVERAGE_FIGURES: _FigureTable = frozendict(
    coverage=(
        error_charts.plot_coverage,
        "Quantiles against outcomes",
        "Reliable quantiles lie on the line. A bar is the 95% interval.",
    ),
    pit_histogram=(
        forecast_charts.plot_pit,
        "Where the actuals fall in the forecast",
        "Flat is right. High ends mean that the ranges are too narrow, and a slope means bias.",
    ),
)
_FIGURES = frozendict(**_ERROR_FIGURES, **_FIT_FIGURES, **_COVERAGE_FIGURES)
_SHARED_FIGURE_NAMES = ("cumulative_error", "coverage")


def _build_figures(view: View, *names: str) -> list[Figure]:
    figures = []
    for name in (name for name in names if name in view.tables):
        (plot, title, caption), table = _FIGURES[name], view.tables[name]
        legend = tuple(list_models(table)) if name in _SHARED_FIGURE_NAMES else ()
        if legend or view.model in table["predicted"]:
            figures.append(Figure(name, title, caption, partial(plot, table), legend))
    return figures


def render_errors(view: View) -> Section:
    """Return the distribution of the selected model's errors."""
    section = partial(Section, "errors", "Errors")
    if not (row := view.get_row("diagnosis")):
        return section([])
    lead = f"{view.name} is exact on every row."
    if row["mae"]:
        lead = (
            f"Nine in ten misses of {view.name} are within "
            f"{view.format_value(row['p90_ae'], 'target')}. The other tenth carries "
            f"{row['top10_share_mae']:.0%} of the total miss, and {row['top10_share_mse']:.0%} of "
            "the squared error."
        )
        lead += "".join(f" {reason}" for reason in row["reasons"] if "steady bias" in reason)
    table = view.tables["diagnosis"].with_columns(pl.col("top10_share_mse").fill_nan(None))
    columns = (
        build_text_column("Model", table["predicted"]),
        view.build_column("90% are within", table, "p90_ae", "target"),
        view.build_column("95% are within", table, "p95_ae", "target"),
        view.build_column("Largest", table, "max_ae", "target"),
        view.build_column(
            "Squared error in the largest tenth", table, "top10_share_mse", "fraction"
        ),
    )
    tails = Table("The largest misses", columns, table, is_by_model=True)
    return section([Paragraph(lead, "lead"), *_build_figures(view, *_ERROR_FIGURES), tails])


def render_fit(view: View) -> Section:
    """Return the selected model's predictions against the actuals."""
    section = partial(Section, "fit", "Predictions against actuals")
    if not view.filter_table("actual_vs_predicted").height:
        return section([])
    figures, bins = _build_figures(view, *_FIT_FIGURES), view.filter_table("calibration")
    if bins.height < 2:
        lead = f"{view.name} has too few rows or distinct predictions to show its bias by size."
        return section([Paragraph(lead, "lead"), *figures])
    lowest, highest = (
        "{}, where it predicts about {}".format(*(view.format_value(x, "target") for x in row))
        for row in bins.sort("bias")["bias", "prediction"][[0, -1]].iter_rows()
    )
    lead = f"The bias of {view.name} ranges from {lowest}, to {highest}."
    columns = (
        view.build_column("Mean prediction", bins, "prediction", "target"),
        build_text_column("Rows", bins["n"]),
        view.build_column("Bias", bins, "bias", "target", signed=True),
    )
    table = Table(f"Bias of {view.name} by size of prediction", columns, bins, is_collapsed=True)
    return section([Paragraph(lead, "lead"), *figures, table])


def render_coverage(view: View) -> Section:
    """Return how often the forecasts' ranges hold the actual."""
    section = partial(Section, "coverage", "Forecast ranges")
    if "coverage" not in view.tables:
        return section([])
    figures, own = _build_figures(view, *_COVERAGE_FIGURES), view.filter_table("coverage")
    if not (table := own.filter(kind="interval")).height:
        forecasts = join_names(list_models(view.tables["coverage"]))
        lead = f"{view.name} has no central range. The chart shows the quantiles of {forecasts}."
        return section([Paragraph(lead, "lead"), *figures])
    row = table.sort((pl.col("observed") - pl.col("level")).abs()).row(-1, named=True)
    level, observed = f"{100 * row['level']:g}%", f"{row['observed']:.1%}"
    lead = f"The {level} range of {view.name} holds {observed} of the actuals."
    lead += " Its other ranges are nearer to what they claim." * (table.height > 1)
    columns = (
        build_text_column("Range", pl.Series([f"{100 * level:g}%" for level in table["level"]])),
        view.build_column("Holds", table, "observed", "fraction", digits=4),
        view.build_column("Mean width", table, "width", "target", digits=4),
    )
    return section(
        [Paragraph(lead, "lead"), *figures, Table(f"Ranges of {view.name}", columns, table)]
    )
