"""What changed between the splits: the mix, the groups' errors, and the degraded segments."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from polars_regmetrics._analysis.base.row_selection import RowSelection
from polars_regmetrics._analysis.base.row_sql import RowSql, build_row_sql
from polars_regmetrics._analysis.explaining.binned_change import BinnedChange
from polars_regmetrics._analysis.explaining.decompose_change import is_decomposable
from polars_regmetrics._analysis.scoring.evaluate import evaluate_metrics
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._analysis.segments.find_degraded_segments import search_splits
from polars_regmetrics._analysis.segments.search import SearchOptions
from polars_regmetrics._charts import (
    explanation_charts,
)
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.sql import format_literal
from polars_regmetrics._report.blocks import (
    Block,
    Cell,
    Figure,
    Paragraph,
    Table,
)
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.finding_selection import MIN_MAIN_SHARE
from polars_regmetrics._report.inputs import ReportInputs, run_once
from polars_regmetrics._report.options import CONFIDENCE_LEVEL
from polars_regmetrics._report.view import (
    View,
    build_text_column,
    format_count,
    quote_name,
)

_MAX_SEARCHED_SPLITS = 3
_MAX_SEGMENT_COUNT = 3
_MAX_EXPANDED_ROWS = 12
_MAX_ALIKE_RATIO = 1.25


@run_once
def _profile_columns(inputs: ReportInputs) -> candidates.SegmentColumns:
    """Return the segment columns, on the reference rows too."""
    columns = candidates.build_named_profiles(inputs.with_reference, inputs.segment_names, 1)
    return replace(columns, context=columns.context.with_models(inputs.context.roles.models))


@run_once
def _list_comparable_metrics(inputs: ReportInputs) -> tuple[list[Metric], int]:
    """Return the metrics that are finite on each large split, and the number of those splits."""
    options, context = (
        inputs.options,
        inputs.with_reference.with_models(inputs.context.roles.models),
    )
    assert options.split is not None and inputs.rows.in_reference is not None
    keys = [to_expr(options.split).alias("split"), inputs.rows.in_reference.alias("is_reference")]
    table = evaluate_metrics(context, keys, inputs.metrics, None)
    table = table.filter((pl.col("n") >= options.min_rows) | pl.col("is_reference"))
    finite = [m for n, m in inputs.metrics.items() if table[n].is_finite().all(ignore_nulls=False)]
    split_count = table.filter(~pl.col("is_reference"))["split"].n_unique()
    has_reference = table["is_reference"].any()
    return finite if split_count and has_reference else [], split_count


@run_once
def _choose_groups(inputs: ReportInputs) -> BinnedChange:
    columns, options = _profile_columns(inputs), inputs.options
    assert options.split is not None
    return BinnedChange(
        columns.context,
        options.split,
        options.reference,
        columns.profiles,
        inputs.choice.leading,
        options.min_rows,
    )


@run_once
def _find_segments(inputs: ReportInputs) -> pl.DataFrame:
    columns, options = _profile_columns(inputs), inputs.options
    assert options.split is not None
    return search_splits(
        columns.context,
        options.split,
        options.reference,
        columns.profiles,
        metrics=_list_comparable_metrics(inputs)[0],
        options=SearchOptions(2, None, _MAX_SEGMENT_COUNT, options.min_searched_rows),
    )


@run_once
def _build_row_sql(inputs: ReportInputs) -> RowSql:
    """Return the SQL of the complete rows of all splits."""
    context = inputs.rows.context.with_models(inputs.all_models.roles.models)
    if inputs.rows.is_complete is None:
        return RowSql(context.row_conditions, ())
    return build_row_sql(RowSelection(context))


def _compute_effects(inputs: ReportInputs, metric: Metric) -> list[PageTable]:
    if not is_decomposable(inputs.context.with_pooled_rows(), metric):
        return []
    compute = partial(_choose_groups(inputs).compute_effects, metric, CONFIDENCE_LEVEL)
    effects, mix = inputs.context.run_tasks(compute, partial(compute, is_mix=True))
    return [PageTable("change", effects), *[PageTable("change_mix", mix)] * (mix.height > 0)]


def _list_degraded_segments(
    inputs: ReportInputs, metric: Metric, split_count: int
) -> list[PageTable]:
    if split_count > _MAX_SEARCHED_SPLITS:
        return []
    call = inputs.format_call(
        inputs.context,
        "find_degraded_segments",
        split=inputs.options.split,
        reference=inputs.options.reference,
        columns=inputs.segment_names,
        metric=metric,
        k=_MAX_SEGMENT_COUNT,
        min_rows=inputs.options.min_searched_rows,
    )
    table, row_sql = inputs.context.run_tasks(
        partial(_find_segments, inputs), partial(_build_row_sql, inputs)
    )
    return [PageTable("degraded_segments", table.filter(metric=pl.lit(metric.name)), call, row_sql)]


def compute_tables(inputs: ReportInputs, metric: Metric) -> Iterator[PageTable]:
    """Yield the effects and the degraded segments, if the report has a split and segments."""
    if not (inputs.has_reference and inputs.segment_names):
        return
    (metrics, split_count), _ = inputs.context.run_tasks(
        partial(_list_comparable_metrics, inputs), partial(_profile_columns, inputs)
    )
    if metric in metrics:
        effects, segments = inputs.context.run_tasks(
            partial(_compute_effects, inputs, metric),
            partial(_list_degraded_segments, inputs, metric, split_count),
        )
        yield from effects + segments


def describe_mix(view: View, split: object) -> str:
    """Return a clause if a changed mix is most of the selected model's change on `split`."""
    if not (row := view.get_row("change")) or row["split"] != split:
        return ""
    change = row["overall_value"] - row["overall_reference_value"]
    if not change or row["overall_mix_effect"] / change < MIN_MAIN_SHARE:
        return ""
    return f"mostly because the mix of {row['column']} changed"


def _is_everywhere(view: View) -> bool:
    """Return whether every group rose, and no degraded segment by much more than all rows."""
    groups, degraded = map(view.filter_table, ("change", "degraded_segments"))
    if not (groups.height > 1 and degraded.height and view.metric.is_positive_loss):
        return False
    overall = groups["overall_value"] / groups["overall_reference_value"]
    ratio = pl.col("value") / pl.col("reference_value")
    is_alike = degraded.select((ratio <= _MAX_ALIKE_RATIO * overall[0]).all()).item()
    return bool(is_alike and groups.select((ratio**2 >= overall).all()).item())


def render_blocks(view: View) -> Sequence[Block]:
    """Return the change between the splits as a waterfall, and the degraded segments."""
    reference = view.results.options.reference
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
        top = table.sort(pl.col("rate_effect").abs(), nulls_last=False).row(-1, named=True)
        if top["rate_effect"] and top["rate_effect"] * (change - mix) > (change - mix) ** 2 / 2:
            sentences.append(
                f"Of that, {view.format_value(top['rate_effect'])} is where {row['column']} is "
                f"{top['segment']}."
            )
        if other := view.get_row("change_mix"):
            sentences.append(
                f"Grouped by {other['column']} instead, the changed mix accounts for "
                f"{view.format_value(other['overall_mix_effect'])}."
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
            Figure("change", "The change, step by step", caption, plot, (), view.metric.name),
            Table(f"The change by {row['column']}", columns, table, is_collapsed=is_long),
        ]
    if _is_everywhere(view):
        sentences.append("It got worse everywhere, and no segment stands out from the others.")
    elif (table := view.filter_table("degraded_segments")).height:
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
        export = view.selected.exported_tables["degraded_segments"]
        export = export.filter(pl.col("predicted") == view.model)
        if (name := view.results.split_sql) is not None:
            conditions = [f"{name} = {format_literal(label)}" for label in export["split"]]
            export = export.with_columns(pl.col("where") + " AND " + pl.Series(conditions))
        blocks.append(Table("Segments that got worse", degraded_columns, export))
    elif "degraded_segments" in view.tables:
        sentences.append(f"No segment of {view.name} was shown to have got worse at an equal mix.")
    return [Paragraph(" ".join(sentences), "lead"), *blocks] if sentences else []
