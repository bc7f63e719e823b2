"""Charts of forecasts: their PIT histogram, and one series against its actuals."""

import polars as pl

from polars_regmetrics._charts.drawing import (
    GRAY,
    ChartStyle,
    Spec,
    Tooltip,
    build_scale,
    draw_layer,
    draw_reference_line,
    encode_number,
)
from polars_regmetrics._charts.metric_charts import encode_period, to_position


def plot_pit(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw the density of the actuals' levels in their forecasts. It is flat if calibrated."""
    tooltips = [
        Tooltip("level_from", "From quantile", "fraction"),
        Tooltip("level_to", "To quantile", "fraction"),
        Tooltip("share", "Share of actuals", "fraction"),
    ]
    bars = draw_layer(
        {"type": "rect", "opacity": 0.85, "stroke": GRAY, "strokeWidth": 0.5},
        tooltips,
        x=encode_number("level_from", "Quantile of the forecast", {"domain": [0, 1]}, "fraction"),
        x2="level_to",
        y=encode_number(
            "density",
            "Actuals, as a multiple of those expected",
            build_scale(table["density"], include=0),
        ),
        y2={"datum": 0},
        color=style.encode_color(table),
    )
    return style.combine_layers(table, bars, draw_reference_line("y", 1), is_per_model=True)


def plot_forecast(table: pl.DataFrame, style: ChartStyle) -> Spec:
    """Draw one series for each model: its `forecast` in color, and its `actual` in gray."""
    x, dtype = encode_period(table["period"]), table.schema["period"]
    # Each model has another series, so the axes follow the selected one.
    del x["scale"]["domain"]
    table = table.select(
        "predicted",
        "actual",
        "^(forecast|low|high)$",
        period=to_position("period", dtype),
        label=pl.col("period").cast(str),
    )
    tooltips = [
        Tooltip("label", "Time", None),
        Tooltip("actual", "Actual"),
        Tooltip("forecast", "Forecast"),
    ]
    layers = []
    if "low" in table:
        y = encode_number("low", style.format_title("Actual and forecast"), {"zero": False})
        band = {"type": "area", "opacity": 0.2}
        layers.append(draw_layer(band, x=x, y=y, y2="high", color=style.encode_color(table)))
    for field, color in [("actual", {"value": GRAY}), ("forecast", style.encode_color(table))]:
        y = encode_number(field, style.format_title("Actual and forecast"), {"zero": False})
        point = {"type": "circle" if field == "forecast" else "square", "opacity": 1}
        layers.append(draw_layer({"type": "line", "strokeWidth": 1.6}, x=x, y=y, color=color))
        own_tooltips = tooltips if field == "forecast" else []
        layers.append(draw_layer(point, own_tooltips, x=x, y=y, color=color))
    return style.combine_layers(table, *layers, height=170, is_per_model=True)
