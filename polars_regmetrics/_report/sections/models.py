"""The models in order, with their metrics."""

from collections.abc import Iterator, Sequence

import polars as pl

from polars_regmetrics._charts.formatting import get_metric_title
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.blocks import Block, Paragraph, Table
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    build_verdict_column,
    capitalize_text,
    explain_metric,
    join_names,
    quote_name,
)


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield the headline metrics, and the leaderboard by `metric`."""
    context, headline = inputs.ranked_models, inputs.headline_metrics
    call = inputs.format_call(
        context, "evaluate", metrics=[*headline.values()], ci=CONFIDENCE_LEVEL
    )
    yield PageTable(
        "metrics", inputs.overall.drop((f"{n}_p" for n in headline), strict=False), call
    )
    yield PageTable("leaderboard", inputs.rankings[metric.name].leaderboard)
    if "r2" in headline:
        # R² compares the squared error with that of the best constant, which is the mean.
        ratio = (1 - pl.col("r2")).sqrt().fill_nan(None)
        yield PageTable("against_constant", inputs.overall.select("predicted", rmse_ratio=ratio))


def render_blocks(view: View) -> Sequence[Block]:
    """Return the models in order, with the paired difference beside the selected metric."""
    table, results = view.tables["leaderboard"], view.results
    others = {n: m for n, m in results.headline_metrics.items() if n != view.metric.name}
    names = table.select(pl.concat_str("rank", "predicted", separator=". ", ignore_nulls=True))
    overall = table.select("predicted").join(
        view.tables["metrics"], "predicted", maintain_order="left"
    )
    columns = [
        build_text_column("Model", names.to_series() if table.height > 1 else table["predicted"]),
        view.build_column(view.title, table, "value", digits=4),
    ]
    note = "Under each figure is its 95% interval: the range that chance allows."
    if table.height > 1:
        columns.append(view.build_column("Difference", table, "diff", signed=True))
        columns.append(build_verdict_column(table, view.metric))
        against = quote_name(table["against"][0])
        note += f" Differences and verdicts are against {against}, on the same rows."
    columns += (
        view.build_column(get_metric_title(name), overall, name, metric.definition.unit, digits=4)
        for name, metric in others.items()
    )
    if unranked := [name for name in results.scored_models if name not in table["predicted"]]:
        note += f" {capitalize_text(view.title)} cannot score {join_names(unranked)}."
    terms = "; ".join(map(explain_metric, results.headline_metrics.values()))
    export = table.hstack(overall.drop(table.columns, strict=False))
    leaderboard = Table(f"Models by {view.title}", tuple(columns), export, is_by_model=True)
    return [leaderboard, Paragraph(f"{note} Terms: {terms}.", "note")]
