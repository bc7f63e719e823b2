"""The section on a backtest: the ranking, the horizons, the cutoffs and the worst series."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from polars_regmetrics._analysis.scoring import worst_series
from polars_regmetrics._analysis.scoring.evaluate import evaluate_metrics
from polars_regmetrics._analysis.scoring.rank_models import rank_models
from polars_regmetrics._charts import forecast_charts, table_charts
from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._charts.formatting import format_time
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._core.schema import is_date_dtype
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.blocks import Block, Cell, Figure, Paragraph, Table
from polars_regmetrics._report.calls import PageTable, hide_small_rows
from polars_regmetrics._report.inputs import ReportInputs, run_once
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    capitalize_text,
    join_names,
    quote_name,
)

_MAX_STEP_COUNT = 400


def _rank_models(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield `rank_models`. It alone keeps the rows that some model skipped."""
    context, rows = inputs.context, inputs.rows
    if len(models := context.roles.models) < 2 or not (
        context.provider.has_rows or context.roles.backtest.series
    ):
        return
    call = None
    if rows.skipping_models:
        context = rows.context.filter_rows(rows.is_scorable).with_models(models)
    else:
        call = inputs.format_call(context, "rank_models", metric=metric)
    yield PageTable("ranking", rank_models(context, metric, None, None, CONFIDENCE_LEVEL), call)


@run_once
def _evaluate_steps(inputs: ReportInputs) -> list[PageTable]:
    """Return the metrics by horizon and by cutoff, where those have a few ordered values."""
    context, backtest, metrics = inputs.context, inputs.context.roles.backtest, inputs.metrics

    def evaluate_by(item: tuple[str, str]) -> PageTable:
        name, column = item
        table = evaluate_metrics(
            context, to_expr(column).alias("period"), metrics, CONFIDENCE_LEVEL
        )
        arguments = {"by": column, "metrics": [*metrics.values()], "ci": CONFIDENCE_LEVEL}
        call = inputs.format_call(context, "evaluate", **arguments)
        call += f'.rename({{{json.dumps(column, ensure_ascii=False)}: "period"}})'
        return hide_small_rows(PageTable(name, table, call), 1, "period")

    columns = {"by_horizon": HORIZON, "by_cutoff": backtest.cutoff or backtest.origin}
    items = (
        (name, column)
        for name, column in columns.items()
        if column in context.schema and column
        if (dtype := context.schema[column]).is_numeric() or is_date_dtype(dtype)
    )
    results = context.map_tasks(evaluate_by, items)
    return [each for each in results if 1 < each.table["period"].n_unique() <= _MAX_STEP_COUNT]


@run_once
def _find_worst_series(inputs: ReportInputs) -> dict[str, dict[str, pl.DataFrame]]:
    """Return the worst series and their forecasts, by table and metric."""
    context, roles, profiles = (
        inputs.context,
        inputs.context.roles,
        inputs.context.get_time_profiles(),
    )
    if not roles.backtest.series:
        return {}
    worst = worst_series.list_worst_series(context, inputs.metrics)
    has_forecasts = roles.actual is not None and roles.point_columns and context.provider.has_rows
    if len(profiles) != 1 or not has_forecasts or not any(map(len, worst.values())):
        return {"worst_series": worst}
    context = replace(context, roles=replace(roles, time=profiles[0].time))
    forecasts = worst_series.list_worst_forecasts(context, inputs.metrics, worst)
    return {"worst_series": worst, "worst_forecasts": forecasts}


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield the tables of a backtest."""
    backtest = inputs.context.roles.backtest
    if not (backtest.window_names or backtest.origin):
        return
    ranking, steps, worst = inputs.context.run_tasks(
        lambda: list(_rank_models(inputs, metric)),
        partial(_evaluate_steps, inputs),
        partial(_find_worst_series, inputs),
    )
    yield from ranking + steps
    if worst and worst["worst_series"][metric.name].height:
        yield from (PageTable(name, tables[metric.name]) for name, tables in worst.items())


def render_blocks(view: View) -> Sequence[Block]:
    """Return the section, which is empty for an ordinary table."""
    steps = [name for name in ("horizon", "cutoff") if view.filter_table(f"by_{name}").height]
    blocks: list[Block] = [*_render_ranking(view)]
    blocks += (_build_step_figure(view, name) for name in steps)
    blocks += (_build_step_table(view, name) for name in steps)
    blocks += _render_worst_series(view)
    sentences = [_describe_best_set(view), _describe_horizons(view), _describe_worst_series(view)]
    lead = [Paragraph(" ".join(filter(None, sentences)), "lead")] if blocks else []
    return [*lead, *blocks]


def _describe_best_set(view: View) -> str:
    if (table := view.tables.get("ranking")) is None:
        return ""
    names = table.filter("in_best_set")["predicted"].to_list()
    if len(names) == 1:
        return f"By {view.title}, every other model is shown to be worse than {join_names(names)}."
    return f"By {view.title}, the best model could be {join_names(names, 'or')}." if names else ""


def _describe_horizons(view: View) -> str:
    if not (table := view.filter_table("by_horizon")).height:
        return ""
    points = [
        f"{view.format_value(value)} at horizon {format_time(period)}"
        for period, value in table["period", view.metric.name].iter_rows()
    ]
    text = f"The {view.title} of {view.name} goes from {points[0]} to {points[-1]}."
    worst = view.metric.to_loss(table[view.metric.name]).arg_max()
    return (
        text
        if worst in (None, 0, len(points) - 1)
        else f"{text} Its worst is {points[worst or 0]}."
    )


def _describe_worst_series(view: View) -> str:
    if not (row := view.get_row("worst_series")):
        return ""
    return f"Its worst series is {quote_name(row['series'])}, at {view.format_value(row['value'])}."


def _render_ranking(view: View) -> Iterator[Block]:
    if (table := view.tables.get("ranking")) is None:
        return
    unit = "series" if view.results.backtest.series else "row"
    columns = (
        build_text_column("Model", table["predicted"]),
        build_text_column("Rows", table["n"]),
        view.build_column(view.title, table, "value", digits=4),
        view.build_column("Relative skill", table, "relative_skill", "number"),
        view.build_column("Mean rank", table, "mean_rank", "number"),
        view.build_column("Win rate", table, "win_rate", "fraction"),
        ("Could be the best", tuple(Cell("yes" if x else "no") for x in table["in_best_set"])),
    )
    yield Table(f"Ranking by {view.title}", columns, table, is_by_model=True)
    yield Paragraph(
        "Here each model is scored on all of its rows, and each pair on those that both predicted. "
        "Relative skill is a model's error as a multiple of the typical model's. The win rate is "
        f"how often it beats another model on one {unit}.",
        "note",
    )


def _build_step_figure(view: View, name: str) -> Figure:
    table, caption = view.tables[f"by_{name}"], "The band is the 95% interval."
    if view.results.backtest.series:
        caption += (
            f" Each point is computed for each series within that {name}, and then averaged, so "
            "the points need not average to the overall figure."
        )
    return Figure(
        f"by_{name}",
        f"{capitalize_text(view.title)} by {name}",
        caption,
        partial(table_charts.plot_drift, table, metric=view.metric),
        tuple(list_models(table)),
        view.metric.name,
    )


def _build_step_table(view: View, name: str) -> Table:
    table = view.filter_table(f"by_{name}")
    columns = (
        (capitalize_text(name), tuple(Cell(format_time(value)) for value in table["period"])),
        build_text_column("Rows", table["n"]),
        view.build_column(view.title, table, view.metric.name),
    )
    return Table(f"{view.name} by {name}", columns, table, is_collapsed=True)


def _render_worst_series(view: View) -> Iterator[Block]:
    if not (table := view.filter_table("worst_series")).height:
        return
    columns = (
        build_text_column("Series", table["series"]),
        build_text_column("Rows", table["n"]),
        view.build_column(view.title, table, "value"),
    )
    yield Table(f"The worst series of {view.name}", columns, table)
    if not (forecasts := view.filter_table("worst_forecasts")).height:
        return
    for row in forecasts.unique("position", keep="first", maintain_order=True).to_dicts():
        cutoff = f", from its worst cutoff, {format_time(row['cutoff'])}" if "cutoff" in row else ""
        band = (
            "" if row.get("low") is None else " The band joins its quantiles nearest 10% and 90%."
        )
        rows = view.tables["worst_forecasts"].filter(pl.col("position") == row["position"])
        yield Figure(
            f"worst_forecasts {row['position']}",
            f"Series {quote_name(row['series'])}",
            f"Gray squares are the actuals, and dots the forecast{cutoff}.{band}",
            partial(forecast_charts.plot_forecast, rows),
            metric_name=view.metric.name,
        )
