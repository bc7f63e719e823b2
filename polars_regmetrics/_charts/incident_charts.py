"""The chart of an incident: its segment and the other rows over time."""

import polars as pl

from polars_regmetrics._charts import drawing
from polars_regmetrics._charts.drawing import ChartStyle, Spec, Tooltip, draw_layer, escape_text
from polars_regmetrics._charts.formatting import format_time
from polars_regmetrics._charts.metric_charts import encode_period, to_position

_OTHER_ROWS = "Other rows"


def plot_history(
    table: pl.DataFrame, style: ChartStyle, title: str, unit: str, height: int = drawing.HEIGHT
) -> Spec:
    """Plot the `value` of both kinds of rows by `period`, with the incident's dates shaded."""
    name, segment, start, end = table["predicted", "segment", "start", "end"].row(0)
    dtype, x = table.schema["period"], encode_period(table["period"])
    labels = [escape_text(segment), _OTHER_ROWS][: table["inside"].n_unique()]
    colors = [drawing.get_model_color(style.models.index(name)), drawing.GRAY]
    legend = {"title": None, "orient": "top", "labelLimit": 280, "symbolType": "stroke"}
    color = {"field": "rows", "type": "nominal", "scale": {"domain": labels, "range": colors}}
    span = table.select(
        period=to_position("start", dtype).first(),
        end=pl.coalesce(to_position("end", dtype).first(), to_position("period", dtype).max()),
        label=pl.lit(
            f"Since {format_time(start)}"
            if end is None
            else " to ".join(dict.fromkeys(map(format_time, (start, end))))
        ),
    )
    is_late = span["period"].item() > table.select(to_position("period", dtype).median()).item()
    points = table.sort("inside", "period").select(
        "predicted",
        "n",
        "value",
        rows=pl.when("inside").then(pl.lit(segment)).otherwise(pl.lit(_OTHER_ROWS)),
        period=to_position("period", dtype),
        label=pl.col("period").cast(str),
    )
    scale = drawing.build_scale(points["value"], include=0, padding=4)
    y = drawing.encode_number("value", style.format_title(title, unit), scale, unit)
    tooltips = [
        Tooltip("label", "From", None),
        Tooltip("rows", "Rows of", None),
        Tooltip("value", title, unit),
        drawing.ROW_COUNT_TOOLTIP,
    ]
    text = {
        "type": "text",
        "align": "right" if is_late else "left",
        "dx": -5 if is_late else 5,
        "baseline": "top",
    }
    marks = [
        draw_layer({"type": "rect", "color": colors[0], "opacity": 0.1}, x=x, x2="end"),
        draw_layer({"type": "rule", "color": colors[0], "strokeDash": [4, 3]}, x=x),
        draw_layer(
            text | {"color": drawing.GRAY},
            x=x,
            y={"value": 2},
            text={"field": "label", "type": "nominal"},
        ),
    ]
    return style.combine_layers(
        points,
        draw_layer(
            {"type": "line", "strokeWidth": 1.6}, x=x, y=y, color=color | {"legend": legend}
        ),
        draw_layer(
            {"type": "circle", "size": 16 if points.height < 80 else 7, "opacity": 1},
            tooltips,
            x=x,
            y=y,
            color=color,
        ),
        *(mark | {"data": drawing.to_chart_data(span)} for mark in marks),
        height=height,
    )
