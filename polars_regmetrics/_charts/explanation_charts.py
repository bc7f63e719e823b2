"""Charts that explain the error: lift, the parts of a score, and the waterfall of a change."""

from typing import Any

import polars as pl

from polars_regmetrics._charts.drawing import (
    GRAY,
    MODEL_TOOLTIP,
    ROW_COUNT_TOOLTIP,
    ChartStyle,
    Spec,
    Tooltip,
    build_scale,
    draw_layer,
    encode_number,
    encode_rows,
    list_interval_tooltips,
)
from polars_regmetrics._charts.formatting import format_reference, get_metric_title
from polars_regmetrics._definition.metric import Metric

_MAX_WATERFALL_GROUPS = 5
_LABEL_ROOM = 0.35
_WORSE, _BETTER, _MIX = "#d63a4a", "#1b9e77", "#7b68d9"


def plot_lift(table: pl.DataFrame, style: ChartStyle, baseline: str | None = None) -> Spec:
    """Draw the mean actual of each bin as a dot, and the mean predictions as lines."""
    scale = build_scale(*table.select("^mean_.*$"), padding=8)
    order = "prediction" if baseline is None else f"ratio to {baseline}"
    x = encode_number(
        "bin",
        f"Bins of equal weight, by rising {order}",
        build_scale(table["bin"], nice=False, padding=14),
    )
    x["axis"] |= {"tickMinStep": 1, "grid": False}
    tooltips = [
        Tooltip("bin", "Bin"),
        Tooltip("mean_actual", "Mean actual"),
        *list_interval_tooltips("mean_actual"),
        Tooltip("mean_predicted", "Mean prediction"),
        *([] if baseline is None else [Tooltip("mean_baseline", "Mean baseline")]),
        ROW_COUNT_TOOLTIP,
    ]
    y = encode_number(
        "mean_predicted", style.format_title("Actual (dots), predicted (line)"), scale
    )
    line = {"type": "line", "point": {"size": 12}}
    rule = {"type": "rule", "color": GRAY, "strokeWidth": 2, "opacity": 0.6}
    dots = {"type": "circle", "color": GRAY, "size": 55, "opacity": 1}
    layers = [
        draw_layer(line, x=x, y=y, color=style.encode_color(table)),
        draw_layer(rule, x=x, y="mean_actual_lo", y2="mean_actual_hi"),
        draw_layer(dots, tooltips, x=x, y="mean_actual"),
    ]
    if baseline is not None:
        dashes = {"type": "line", "color": GRAY, "strokeDash": [4, 3]}
        layers.append(draw_layer(dashes, x=x, y="mean_baseline"))
    return style.combine_layers(table, *layers, is_per_model=True)


def _plot_waterfall(steps: pl.DataFrame, style: ChartStyle, title: str, unit: str) -> Spec:
    """Draw each model's `steps`, which have a `label`, a `value` and a `color`, in order.

    A step without a color is a total, drawn as a tick so that the axis need not include 0. The
    others continue from the step before.
    """
    value, is_total = pl.col("value"), pl.col("color").is_null()
    since_total = ["predicted", is_total.cum_sum()]
    rows, y, row_height = encode_rows(steps["label"])
    steps = steps.with_columns(end=value.cum_sum().over(since_total)).with_columns(
        rows,
        start=pl.col("end") - value * ~is_total,
        color=pl.col("color").fill_null(GRAY),
        position=pl.int_range(pl.len()).over("predicted"),
        format=pl.when(is_total).then(pl.lit("")).otherwise(pl.lit("+")),
    )
    low, high = (pl.col("end").min().over("predicted"), pl.col("end").max().over("predicted"))
    steps = steps.with_columns(limit=high + _LABEL_ROOM * (high - low))
    # Each model has its own steps, so the axis follows the selected one.
    y = {k: v for k, v in y.items() if k != "scale"} | {"sort": {"field": "position", "op": "min"}}
    x = encode_number("start", style.format_title(title, unit), {"zero": False, "padding": 6}, unit)
    color: dict[str, Any] = {"field": "color", "type": "nominal", "scale": None}
    tooltips = [MODEL_TOOLTIP, Tooltip("label", "Step", None), Tooltip("value", "Value", unit)]
    number_format = ".3~p" if unit == "fraction" else ",.3~r"
    texts = [
        {"calculate": f"format(datum.value, datum.format + '{number_format}')", "as": "text"},
        {"calculate": "max(datum.start, datum.end)", "as": "right"},
    ]
    layers = (
        draw_layer({"type": "bar", "size": 14}, (), x=x, x2="end", y=y, color=color),
        draw_layer(
            {"type": "tick", "size": 18, "thickness": 3, "opacity": 1},
            tooltips,
            x="end",
            y=y,
            color=color,
        ),
        draw_layer({"type": "point", "opacity": 0}, x="limit", y=y),
        draw_layer(
            {"type": "text", "align": "left", "dx": 6, "color": GRAY},
            transforms=texts,
            x="right",
            y=y,
            text={"field": "text", "type": "nominal"},
        ),
    )
    height = row_height * (1 + int(steps["position"].to_numpy().max(initial=1)))
    return style.combine_layers(steps, *layers, height=height, is_per_model=True)


def _to_steps(rows: list[tuple[str, str, float | None, str | None]]) -> pl.DataFrame:
    schema = {"predicted": pl.String, "label": pl.String, "value": pl.Float64, "color": pl.String}
    return pl.DataFrame(rows, schema, orient="row")


def plot_score_parts(table: pl.DataFrame, style: ChartStyle, metric: Metric) -> Spec:
    """Draw the way from the best constant's score to each model's."""
    steps = [
        (row["predicted"], *step)
        for row in table.to_dicts()
        for step in (
            ("Uncertainty", row["uncertainty"], None),
            ("Discrimination", row["discrimination"] and -row["discrimination"], _BETTER),
            ("Miscalibration", row["miscalibration"], _WORSE),
            ("Score", row["score"], None),
        )
    ]
    title = get_metric_title(metric.name)
    return _plot_waterfall(_to_steps(steps), style, title, metric.definition.unit)


def plot_change(
    table: pl.DataFrame,
    style: ChartStyle,
    metric: Metric,
    reference: object,
    *,
    is_relative: bool = False,
) -> Spec:
    """Draw the way from the reference's value to the split's: the mix, and the largest rates.

    If `is_relative`, the overall values are measured from the reference's.
    """
    steps = []
    for own in table.partition_by("predicted", maintain_order=True):
        first = own.row(0, named=True)
        start, end, mix = (
            first[f"overall_{name}"] for name in ("reference_value", "value", "mix_effect")
        )
        own = own.filter(pl.col("rate_effect") != 0).sort(-pl.col("rate_effect").abs())
        rates = [
            (f"{row['column']}: {row['segment']}", row["rate_effect"])
            for row in own.head(_MAX_WATERFALL_GROUPS).to_dicts()
        ]
        remainder = end - start - mix - sum(rate for _, rate in rates)
        if abs(remainder) > 1e-9 * abs(end):
            rates.append(("All other groups", remainder))
        # The level from which a metric with a best value, such as the bias, moves.
        level = (own["reference_value"] * own["reference_share"]).sum() if is_relative else start
        effects = (
            (label, x, _WORSE if metric.to_loss(level + x) > metric.to_loss(level) else _BETTER)
            for label, x in rates
        )
        steps += [
            (first["predicted"], *step)
            for step in (
                (f"On {format_reference(reference)}", start, None),
                (f"Mix of {first['column']}", mix, _MIX),
                *effects,
                (f"On {first['split']}", end, None),
            )
        ]
    title = ("Change in " if is_relative else "") + get_metric_title(metric.name)
    return _plot_waterfall(_to_steps(steps), style, title, metric.definition.unit)
