"""The section on a backtest: the ranking, the horizons, the cutoffs and the worst series."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from polars_regmetrics._charts import forecast_charts, table_charts
from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._report.blocks import Block, Cell, Figure, Paragraph, Section, Table
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    capitalize_text,
    format_time,
    join_names,
    quote_name,
)


def render_backtest(view: View) -> Section:
    """Return the section, which is empty for an ordinary table."""
    steps = [name for name in ("horizon", "cutoff") if view.filter_table(f"by_{name}").height]
    blocks: list[Block] = [*_render_ranking(view)]
    blocks += (_build_step_figure(view, name) for name in steps)
    blocks += (_build_step_table(view, name) for name in steps)
    blocks += _render_worst_series(view)
    sentences = [_describe_best_set(view), _describe_horizons(view), _describe_worst_series(view)]
    lead = [Paragraph(" ".join(filter(None, sentences)), "lead")] if blocks else []
    return Section("backtest", "Backtest", [*lead, *blocks])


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
    first, last = (
        f"{view.format_value(value)} at horizon {format_time(period)}"
        for period, value in table["period", view.metric.name][[0, -1]].iter_rows()
    )
    return f"The {view.title} of {view.name} goes from {first} to {last}."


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
    table = view.tables[f"by_{name}"]
    return Figure(
        f"by_{name}: {view.metric.name}",
        f"{capitalize_text(view.title)} by {name}",
        "The band is the 95% interval.",
        partial(table_charts.plot_steps, table, metric=view.metric),
        tuple(list_models(table)),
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
        rows = view.tables["worst_forecasts"].filter(pl.col("position") == row["position"])
        yield Figure(
            f"worst_forecasts {row['position']}: {view.metric.name}",
            f"Series {quote_name(row['series'])}",
            f"Gray squares are the actuals, and dots the forecast{cutoff}.",
            partial(forecast_charts.plot_forecast, rows),
        )
