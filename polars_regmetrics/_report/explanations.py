"""The sections on why a model errs: its calibration, and the change between splits."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from polars_regmetrics._charts import explanation_charts
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._report.blocks import Block, Cell, Figure, Paragraph, Section, Table
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    format_count,
    quote_name,
)

_MAX_EXPANDED_ROWS = 12
_MIN_MAIN_SHARE = 0.5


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


def render_calibration(view: View) -> Section:
    """Return actual against expected, and the parts of the squared error."""
    section = partial(Section, "calibration", "Calibration")
    if not (bins := view.filter_table("lift")).height:
        return section([])
    weight = pl.col("weight")
    means = bins.select((pl.col("mean_actual", "mean_predicted") * weight).sum() / weight.sum())
    actual, expected = (view.format_value(mean, "target") for mean in means.row(0))
    lead = f"The actuals average {actual}, where {view.name} expects {expected}."
    if bins.height > 1:
        low, high = (view.format_value(bins["mean_actual"][index], "target") for index in (0, -1))
        lead += f" They go from {low} for its lowest predictions to {high} for its highest."
    blocks = [
        *_build_lift_blocks(view, "lift", None),
        *_build_lift_blocks(view, "double_lift", view.results.options.baseline),
    ]
    if (row := view.get_row("score_decomposition")) and row["score"]:
        lead += (
            f" Rescaling its predictions, in the same order, could remove up to "
            f"{row['miscalibration'] / row['score']:.1%} of its squared error."
        )
        table = view.tables["score_decomposition"]
        plot = partial(explanation_charts.plot_score_parts, table, metric=resolve_metric("mse"))
        caption = (
            "Uncertainty is the error of the best constant. Discrimination is what the order of "
            "the predictions gains, and miscalibration what their values lose again."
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
    return section([Paragraph(lead, "lead"), *sorted(blocks, key=lambda b: isinstance(b, Table))])


def describe_mix(view: View, split: object) -> str:
    """Return a clause if a changed mix is most of the selected model's change on `split`."""
    if not (row := view.get_row("change")) or row["split"] != split:
        return ""
    change = row["overall_value"] - row["overall_reference_value"]
    if not change or row["overall_mix_effect"] / change < _MIN_MAIN_SHARE:
        return ""
    return f"mostly because the mix of {row['column']} changed"


def render_change(view: View) -> Section:
    """Return the change between the splits as a waterfall, and the degraded segments."""
    section, reference = partial(Section, "change", "What changed"), view.results.options.reference
    blocks: list[Block] = []
    sentences = []
    if (table := view.filter_table("change")).height:
        row = table.row(0, named=True)
        change, mix = (
            row["overall_value"] - row["overall_reference_value"],
            row["overall_mix_effect"],
        )
        sentences.append(
            f"From {quote_name(reference)} to {quote_name(row['split'])}, the {view.title} of "
            f"{view.name} changes by {view.format_value(change)}. The changed mix of "
            f"{row['column']} accounts for {view.format_value(mix)}, and changes within its groups "
            f"for {view.format_value(change - mix)}."
        )
        plot = partial(
            explanation_charts.plot_change,
            view.tables["change"],
            metric=view.metric,
            reference=reference,
        )
        caption = (
            "The mix is what the groups' new shares alone would do. Red is worse, green better."
        )
        table = table.sort(-pl.col("rate_effect").abs(), nulls_last=True, maintain_order=True)
        columns = (
            build_text_column(row["column"], table["segment"]),
            view.build_column(f"Share on {reference}", table, "reference_share", "fraction"),
            view.build_column(f"Share on {row['split']}", table, "share", "fraction"),
            view.build_column(f"{view.title} on {reference}", table, "reference_value"),
            view.build_column(f"{view.title} on {row['split']}", table, "value"),
            view.build_column("Effect of its share", table, "mix_effect", signed=True),
            view.build_column("Effect of its errors", table, "rate_effect", signed=True),
        )
        is_long = table.height > _MAX_EXPANDED_ROWS
        blocks += [
            Figure(f"change: {view.metric.name}", "The change, step by step", caption, plot),
            Table(f"The change by {row['column']}", columns, table, is_collapsed=is_long),
        ]
    if (table := view.filter_table("degraded_segments")).height:
        sentences.append(
            f"{view.name} got worse by more than chance or mix in "
            f"{format_count(table.height, 'segment')}."
        )
        suffix = pl.when("reweighted").then(pl.lit(" (at an equal mix)")).otherwise(pl.lit(""))
        degraded_columns = (
            ("Segment", tuple(map(Cell, table.select(pl.col("segment") + suffix).to_series()))),
            build_text_column("Split", table["split"]),
            build_text_column("Rows", table["n"]),
            view.build_column(view.title, table, "value"),
            view.build_column(f"On {reference}", table, "reference_value"),
            view.build_column("Difference", table, "diff", signed=True),
        )
        export = view.results.row_sql.restrict_table(table)
        blocks.append(Table("Segments that got worse", degraded_columns, export))
    elif "degraded_segments" in view.tables:
        sentences.append(f"No segment of {view.name} was shown to have got worse at an equal mix.")
    return section([Paragraph(" ".join(sentences), "lead"), *blocks] if sentences else [])
