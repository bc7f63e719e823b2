"""Charts of the errors' distribution, each drawn from its table."""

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
    draw_diagonal,
    draw_layer,
    draw_reference_line,
    encode_number,
    encode_rows,
    list_interval_tooltips,
)
from polars_regmetrics._charts.metric_charts import select_worst_labels

_ERROR_TITLE = "Error (actual − predicted)"
_BOX_FIELDS = ("p05", "p25", "p50", "p75", "p95")
_SHARE_SCALE = {"domain": [0, 1]}
# The points are invisible. They carry the values of a line.
_HOVER_TARGET = {"type": "circle", "opacity": 0, "size": 70, "clip": True}


def plot_histogram(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw the error histogram on a square-root scale, which keeps the tails visible."""
    low, high = (pl.col(edge).round_sig_figs(8) for edge in ("error_from", "error_to"))
    is_lowest = pl.col("error_from") < (pl.col("error_from").min() + pl.col("error_from").max()) / 2
    span = (
        pl.when(~pl.col("is_open"))
        .then(pl.format("{} to {}", low, high))
        .when(is_lowest)
        .then(pl.format("all under {}", high))
        .otherwise(pl.format("all from {}", low))
    )
    x_scale = build_scale(table["error_from"], table["error_to"], nice=False)
    y_scale = build_scale(table["share"], include=0, type="sqrt")
    bars = draw_layer(
        {"type": "rect", "xOffset": 0.25, "x2Offset": -0.25},
        [Tooltip("span", "Error", None), ROW_COUNT_TOOLTIP, Tooltip("share", "Share", "fraction")],
        x=encode_number("error_from", style.format_title(_ERROR_TITLE), x_scale),
        x2="error_to",
        y=encode_number("share", "Share of rows (root scale)", y_scale, "fraction"),
        y2={"datum": 0},
        color=style.encode_color(table) | {"condition": {"test": "datum.is_open", "value": GRAY}},
    )
    table = table.rename({"rows": "n"}).with_columns(span=span)
    return style.combine_layers(table, bars, draw_reference_line("x"), is_per_model=True)


def plot_cumulative(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw the cumulative distribution of the absolute error."""
    # A long tail must not compress the rest of the curve.
    percentile_80 = table.filter(pl.col("share") < 0.81)["absolute_error"].to_numpy().max(initial=0)
    x_limit = min(table["absolute_error"].to_numpy().max(), 8 * percentile_80 or float("inf"))
    x_scale = {"domain": [0, float(x_limit) or 1]}
    channels: dict[str, Any] = {
        "x": encode_number("absolute_error", style.format_title("Size of the miss"), x_scale),
        "y": encode_number("share", "Share of rows within it", _SHARE_SCALE, "fraction"),
        "color": style.encode_color(table, has_legend=True),
    }
    lines = draw_layer(
        {"type": "line", "clip": True}, order="share", opacity=style.encode_emphasis(), **channels
    )
    tooltips = [
        MODEL_TOOLTIP,
        Tooltip("share", "Share of rows", "fraction"),
        Tooltip("absolute_error", "Within"),
    ]
    filters = [*style.list_page_filters(), {"filter": {"field": "absolute_error", "lte": x_limit}}]
    points = draw_layer(_HOVER_TARGET, tooltips, filters, **channels)
    return style.combine_layers(table, lines, points)


def plot_qq(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw the error quantiles against those of a normal distribution."""
    x = encode_number("z", "Normal quantile (standard deviations)", build_scale(table["z"]))
    y_scale = {"zero": False}  # It fits the selected model, whatever another's extreme is.
    points = draw_layer(
        {"type": "circle", "size": 34, "opacity": 0.9},
        [Tooltip("level", "Quantile"), Tooltip("error", "Error"), Tooltip("normal", "If normal")],
        x=x,
        y=encode_number("error", style.format_title(_ERROR_TITLE), y_scale),
        color=style.encode_color(table),
    )
    line = draw_layer({"type": "line", "color": GRAY, "strokeWidth": 1.2}, x=x, y="normal")
    return style.combine_layers(table, points, line, is_per_model=True)


def plot_concentration(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw the cumulative share of the loss, with rows in descending order of error."""
    table = table.unpivot(["squared", "absolute"], index=["predicted", "largest"])
    table = table.with_columns(loss=pl.col("variable") + " error").drop("variable")
    channels: dict[str, Any] = {
        "x": encode_number("largest", "Share of rows, largest first", _SHARE_SCALE, "fraction"),
        "y": encode_number("value", "Share of the total", _SHARE_SCALE, "fraction"),
        "color": style.encode_color(table),
    }
    dashes = {"domain": ["squared error", "absolute error"], "range": [[1, 0], [2, 2]]}
    legend = {"title": None, "orient": "top", "symbolStrokeColor": GRAY, "symbolSize": 400}
    dash = {"field": "loss", "type": "nominal", "scale": dashes, "legend": legend}
    tooltips = [
        Tooltip("largest", "Largest errors", "fraction"),
        Tooltip("loss", "Total of", None),
        Tooltip("value", "Share", "fraction"),
    ]
    return style.combine_layers(
        table,
        draw_layer({"type": "line"}, strokeDash=dash, **channels),
        draw_layer(_HOVER_TARGET, tooltips, **channels),
        draw_diagonal(0, 1),
        is_per_model=True,
    )


def _draw_boxes(
    style: ChartStyle, scale: Spec, label: Tooltip, transforms: list[Spec], **channels: Any
) -> list[Spec]:
    """Return the layers of box plots, with whiskers at percentiles 5 and 95."""
    tooltips = [label, *(Tooltip(name, f"{int(name[1:])}th percentile") for name in _BOX_FIELDS)]
    x = encode_number("p05", style.format_title(_ERROR_TITLE), scale)
    box = {"type": "bar", "size": 11, "opacity": 0.45}
    median = {"type": "tick", "thickness": 2.5, "size": 15, "opacity": 1}
    return [
        draw_reference_line("x"),
        draw_layer({"type": "rule"}, (), transforms, x=x, x2="p95", **channels),
        draw_layer(box, tooltips, transforms, x="p25", x2="p75", **channels),
        draw_layer(median, (), transforms, x="p50", **channels),
    ]


def plot_boxes(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw a box plot of each segment's errors."""
    width = pl.max_horizontal(pl.col("p05", "p95").abs())
    table, title = select_worst_labels(table.select("predicted", "segment", *_BOX_FIELDS), width)
    rows, y, row_height = encode_rows(table["segment"])
    scale = build_scale(table["p05"], table["p95"], include=0)
    label = Tooltip("segment", "Segment", None)
    layers = _draw_boxes(style, scale, label, [], y=y, color=style.encode_color(table))
    height = row_height * rows.n_unique()
    spec = style.combine_layers(table.with_columns(rows), *layers, height=height, is_per_model=True)
    if title and "title" in spec:
        spec["title"]["subtitle"] = title["title"]
    return title | spec


def plot_model_boxes(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw each model's errors in one segment, whose index is the parameter `segment`."""
    table = table.group_by("predicted", maintain_order=True).agg(
        pl.col(_BOX_FIELDS).round_sig_figs(4).name.suffix("s")
    )
    rows, y, row_height = encode_rows(table["predicted"])
    transforms = [{"calculate": f"datum.{name}s[segment]", "as": name} for name in _BOX_FIELDS]
    color = style.encode_color(table)
    layers = _draw_boxes(style, {"zero": True}, MODEL_TOOLTIP, transforms, y=y, color=color)
    spec = style.combine_layers(table.with_columns(rows), *layers, height=row_height * table.height)
    return spec | {"params": [{"name": "segment", "value": 0}]}


def plot_density(table: pl.DataFrame, style: ChartStyle, y_variable: str) -> Spec:
    """Draw a 2D histogram of the prediction and `y_variable`, which is "actual" or "error"."""
    x, x2, y, y2 = (table[f"{v}_{e}"] for v in ("prediction", y_variable) for e in ("from", "to"))
    x_scale, y_scale = build_scale(x, x2, nice=False), build_scale(y, y2, nice=False)
    line, y_title = draw_reference_line("y"), _ERROR_TITLE
    if y_variable == "actual":
        x_scale = y_scale = build_scale(x, x2, y, y2, nice=False)
        line, y_title = draw_diagonal(*x_scale["domain"]), "Actual"
    max_count = max(int(table["rows"].to_numpy().max()), 2)
    legend: Spec = {"title": "Rows", "titleOrient": "left", "orient": "top", "format": "~s"}
    legend |= {"symbolFillColor": GRAY, "symbolType": "square", "columnPadding": 6}
    powers = [10**power for power in range(0, len(str(max_count)), 1 + (max_count > 1e6))]
    legend["values"] = powers if len(powers) > 2 else [1, max_count]
    opacity_scale = {"type": "log", "domain": [1, max_count], "range": [0.28, 1]}
    cells = draw_layer(
        {"type": "rect"},
        [
            Tooltip("x", "Predicted from"),
            Tooltip("y", f"{y_variable.title()} from"),
            ROW_COUNT_TOOLTIP,
        ],
        [
            {"flatten": ["n", "x", "y"]},
            {"calculate": f"datum.x + {x2[0] - x[0]!r}", "as": "x2"},
            {"calculate": f"datum.y + {y2[0] - y[0]!r}", "as": "y2"},
        ],
        x=encode_number("x", style.format_title("Predicted"), x_scale),
        y=encode_number("y", style.format_title(y_title), y_scale),
        x2="x2",
        y2="y2",
        color=style.encode_color(table),
        opacity={"field": "n", "type": "quantitative", "scale": opacity_scale, "legend": legend},
    )
    # One list per field keeps the page small.
    columnar = table.group_by("predicted", maintain_order=True).agg(n="rows", x=x.name, y=y.name)
    return style.combine_layers(columnar, cells, line, height=300, is_per_model=True)


def add_bias(table: pl.DataFrame) -> pl.DataFrame:
    """Return `compute_calibration` with `bias`, and the mean actual's interval around that."""
    ends = pl.col("mean_actual", "mean_actual_lo", "mean_actual_hi") - pl.col("mean_predicted")
    return table.with_columns(ends.name.replace("mean_actual", "bias"))


def plot_calibration(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw the bias in each bin of the prediction. It is zero for a calibrated model."""
    table = add_bias(table).select("predicted", "n", "^bias.*$", prediction="mean_predicted")
    x_scale = build_scale(table["prediction"], padding=8)
    y_scale = build_scale(table["bias"], table["bias_lo"], table["bias_hi"], include=0)
    x = encode_number("prediction", style.format_title("Mean prediction"), x_scale)
    y = encode_number("bias", style.format_title("Bias (actual − predicted)"), y_scale)
    tooltips = [
        Tooltip("prediction", "Mean prediction"),
        Tooltip("bias", "Bias"),
        *list_interval_tooltips("bias"),
        ROW_COUNT_TOOLTIP,
    ]
    color, rule = style.encode_color(table), {"type": "rule", "opacity": 0.55, "strokeWidth": 2}
    return style.combine_layers(
        table,
        draw_layer({"type": "line", "strokeWidth": 1.2}, x=x, y=y, color=color),
        draw_layer(rule, x=x, y="bias_lo", y2="bias_hi", color=color),
        draw_layer({"type": "circle", "opacity": 1}, tooltips, x=x, y=y, color=color),
        draw_reference_line("y"),
        is_per_model=True,
    )


def plot_coverage(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw each quantile's observed coverage against its nominal level."""
    table = table.filter(kind="quantile").select("predicted", "level", "^observed.*$")
    channels: dict[str, Any] = {
        "x": encode_number("level", "Quantile", _SHARE_SCALE, "fraction"),
        "color": style.encode_color(table, has_legend=True),
    }
    points = draw_layer(
        {"type": "circle", "size": 50},
        [
            MODEL_TOOLTIP,
            Tooltip("level", "Quantile", "fraction"),
            Tooltip("observed", "Observed", "fraction"),
        ],
        y=encode_number("observed", "Share of actuals up to it", _SHARE_SCALE, "fraction"),
        opacity=style.encode_emphasis(),
        **channels,
    )
    rule, filters = {"type": "rule", "strokeWidth": 2, "opacity": 0.6}, style.list_page_filters()
    intervals = draw_layer(rule, (), filters, y="observed_lo", y2="observed_hi", **channels)
    return style.combine_layers(table, points, intervals, draw_diagonal(0, 1))
