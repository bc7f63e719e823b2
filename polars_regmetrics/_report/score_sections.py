"""The sections on the selected metric: by model, segment, period and split."""

from functools import partial

import polars as pl

from polars_regmetrics._charts import table_charts
from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._charts.formatting import get_metric_title
from polars_regmetrics._report.blocks import Cell, Figure, Paragraph, Section, Table
from polars_regmetrics._report.explanations import describe_mix
from polars_regmetrics._report.sections.summary.findings import describe_change
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    build_verdict_column,
    capitalize_text,
    explain_metric,
    format_count,
    format_time,
    join_names,
    quote_name,
)

_MAX_LISTED_CHANGES = 6
_MAX_EXPANDED_ROWS = 12


def render_models(view: View) -> Section:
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
    return Section("models", "Models", [leaderboard, Paragraph(f"{note} Terms: {terms}.", "note")])


def _build_worst_table(view: View, table: pl.DataFrame, title: str, reference: str) -> Table:
    segments = zip(table["segment"], table["where"], strict=True)
    columns = (
        (
            "Segment",
            tuple(Cell(label, "", view.segment_indices[where]) for label, where in segments),
        ),
        build_text_column("Rows", table["n"]),
        view.build_column(view.title, table, "value"),
        view.build_column(reference, table, "reference_value"),
        view.build_column("Difference", table, "diff", signed=True),
        view.build_column("Impact", table, "impact"),
    )
    return Table(title, columns, view.results.row_sql.restrict_table(table))


def render_worst_segments(view: View) -> Section:
    """Return the segments that the search found for the selected model."""
    section, results = partial(Section, "worst-segments", "Worst segments"), view.results
    if "worst_segments" not in view.tables:
        return section([])
    blocks: list[Table] = []
    lead = f"{view.name} was not shown to be worse in any segment than {view.elsewhere}."
    if (table := view.filter_table("worst_segments")).height:
        lead = (
            f"{view.name} is worse by more than chance in {format_count(table.height, 'segment')}."
        )
        blocks.append(_build_worst_table(view, table, "Worse than the other rows", view.elsewhere))
    if (table := view.filter_table("worst_segments_vs_baseline")).height:
        title = f"Worse than {quote_name(results.options.baseline)} on the same rows"
        blocks.append(_build_worst_table(view, table, title, "Baseline"))
    pairs = ", alone and in pairs" * (len(results.segment_names) > 1)
    note = (
        f"Segments from {results.options.min_searched_rows} rows up to half of all were searched "
        f"in {', '.join(results.segment_names)}{pairs}."
    )
    if blocks:
        note += f" Impact is how much the overall {view.title} would improve without the excess."
    if any((block.export["diff_lo"] * block.export["diff_hi"] < 0).any() for block in blocks):
        note += " Where a difference's interval includes 0, the ratio is clearer than it."
    lead = results.unit_count_warning or lead
    return section([Paragraph(lead, "lead"), *blocks, Paragraph(note, "note")])


def render_drift(view: View) -> Section:
    """Return the selected metric and the bias over time."""
    section = partial(Section, "over-time", "Over time")
    if not (periods := view.filter_table("over_time")).height:
        return section([])
    changes = view.filter_table("trends")
    sentences = [describe_change(view, row) for row in changes.head(_MAX_LISTED_CHANGES).to_dicts()]
    if omitted_count := changes.height - len(sentences):
        sentences.append(f"{format_count(omitted_count, 'more change')} passed the test.")
    low, high = map(view.format_value, periods[view.metric.name].fill_nan(None).quantile([0, 1]))
    lead = " ".join(sentences) or "No step, trend or spike was shown to be more than chance."
    lead = f"By period, the {view.title} of {view.name} ranges from {low} to {high}. {lead}"
    metrics = [
        m for name, m in view.results.headline_metrics.items() if f"drift: {name}" in view.tables
    ]
    metrics.sort(key=lambda metric: metric is not view.metric)
    table = view.tables["over_time"]
    figures = [
        Figure(
            f"drift: {metric.name}",
            f"{capitalize_text(get_metric_title(metric.name))} by period",
            "The band is the 95% interval. A thick bar is a step or a spike, and a hollow point an "
            "incomplete period.",
            partial(table_charts.plot_drift, table, metric=metric, trends=view.tables["trends"]),
            tuple(list_models(table)),
        )
        for metric in metrics
    ]
    labels = zip(periods["period"], periods["partial"], strict=True)
    columns = (
        (
            "Period from",
            tuple(Cell(format_time(time), "incomplete" * part) for time, part in labels),
        ),
        build_text_column("Rows", periods["n"]),
        *(
            view.build_column(
                get_metric_title(m.name), periods, m.name, m.definition.unit, signed=m.target == 0
            )
            for m in metrics
        ),
    )
    is_long = periods.height > _MAX_EXPANDED_ROWS
    by_period = Table(f"{view.name} by period", columns, periods, is_collapsed=is_long)
    return section([Paragraph(lead, "lead"), *figures, by_period])


def render_splits(view: View) -> Section:
    """Return each split against the reference."""
    section, reference = (
        partial(Section, "splits", "Train against test"),
        view.results.options.reference,
    )
    if not (own := view.filter_table("split_gap")).height:
        return section([])
    row = own.sort(view.metric.to_loss(pl.col("value")), descending=True).row(0, named=True)
    meaning = {
        "worse": "That is more than chance: a sign of overfitting, or of changed data.",
        "better": "That is better by more than chance.",
        "incomplete": "It skipped rows, so that does not show an improvement.",
    }.get(row["verdict"], "The gap could be chance.")
    if row["verdict"] == "worse" and (mix := describe_mix(view, row["split"])):
        meaning = f"That is more than chance, but {mix}."
    lead = (
        f"The {view.title} of {view.name} is {view.format_value(row['value'])} on "
        f"{quote_name(row['split'])}, against {view.format_value(row['reference_value'])} on "
        f"{quote_name(reference)}. {meaning}"
    )
    table = view.tables["split_gap"]
    figure = Figure(
        f"split_gap: {view.metric.name}",
        f"The gap from {quote_name(reference)}",
        "A line is the 95% interval.",
        partial(table_charts.plot_split_gap, table, metric=view.metric, reference=reference),
        tuple(list_models(table)),
    )
    columns = (
        build_text_column("Model", table["predicted"]),
        build_text_column("Split", table["split"]),
        view.build_column(view.title, table, "value", digits=4),
        view.build_column(f"On {reference}", table, "reference_value", digits=4),
        view.build_column("Difference", table, "diff", signed=True),
        build_verdict_column(table, view.metric),
    )
    by_split = Table(f"Splits by {view.title}", columns, table, is_by_model=True)
    return section([Paragraph(lead, "lead"), figure, by_split])
