"""The distribution of the errors, which no metric changes."""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.explaining import distribution
from polars_regmetrics._analysis.explaining.diagnose import Preferences, describe_errors
from polars_regmetrics._charts import (
    error_charts,
)
from polars_regmetrics._report.blocks import (
    Block,
    FigureSpec,
    Paragraph,
    Table,
)
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.view import (
    View,
    build_text_column,
)

_ERROR_FIGURES = frozendict(
    error_distribution=FigureSpec(
        error_charts.plot_histogram,
        "Distribution",
        "Right of zero the model predicts too little. A gray bar holds the rest of its tail.",
    ),
    cumulative_error=FigureSpec(
        error_charts.plot_cumulative,
        "How close, how often",
        "The higher curve is the better model.",
        is_shared=True,
    ),
    qq=FigureSpec(
        error_charts.plot_qq,
        "Against a bell curve",
        "Ends that are steeper than the line mean more large misses than a bell curve has.",
    ),
    loss_concentration=FigureSpec(
        error_charts.plot_concentration,
        "What the largest misses carry",
        "The steeper the start, the more a few rows decide the score.",
    ),
)
_DISTRIBUTIONS = frozendict(
    error_distribution=distribution.compute_histogram,
    cumulative_error=distribution.compute_cumulative_errors,
    qq=distribution.compute_qq,
    loss_concentration=distribution.compute_concentration,
)


def compute_tables(inputs: ReportInputs) -> Iterator[PageTable]:
    """Yield the diagnosis and the distributions, if a model has a point prediction."""
    if not (context := inputs.detailed_models).roles.point_columns:
        return
    diagnosis, *tables = context.run_tasks(
        partial(describe_errors, context, None, Preferences(), p90_ae=metrics.quantile_ae(0.9)),
        *(partial(compute, context) for compute in _DISTRIBUTIONS.values()),
    )
    yield PageTable("diagnosis", diagnosis.drop("p90_ae"), inputs.format_call(context, "diagnose"))
    yield PageTable("largest_errors", diagnosis["predicted", "p90_ae", "p95_ae", "max_ae"])
    yield from map(PageTable, _DISTRIBUTIONS, tables, strict=True)


def render_blocks(view: View) -> Sequence[Block]:
    """Return the distribution of the selected model's errors."""
    if not (row := {**view.get_row("diagnosis"), **view.get_row("largest_errors")}):
        return []
    lead = f"{view.name} is exact on every row."
    if row["mae"]:
        lead = (
            f"Nine in ten misses of {view.name} are within "
            f"{view.format_value(row['p90_ae'], 'target')}. The other tenth carries "
            f"{row['top10_share_mae']:.0%} of the total miss, and {row['top10_share_mse']:.0%} of "
            "the squared error."
        )
        lead += "".join(f" {reason}" for reason in row["reasons"] if "steady bias" in reason)
    table = view.tables["diagnosis"].with_columns(
        view.tables["largest_errors"]["p90_ae"], pl.col("top10_share_mse").fill_nan(None)
    )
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
    return [Paragraph(lead, "lead"), *view.build_figures(_ERROR_FIGURES), tails]
