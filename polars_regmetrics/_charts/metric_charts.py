"""Charts of a metric by group or by period, with intervals."""

from typing import Any

import polars as pl

from polars_regmetrics._charts.drawing import (
    MODEL_TOOLTIP,
    ROW_COUNT_TOOLTIP,
    ChartStyle,
    Spec,
    Tooltip,
    build_scale,
    draw_layer,
    draw_reference_line,
    encode_number,
    encode_rows,
    to_chart_data,
)

_MAX_DRAWN_LABELS = 40
_VALUE_TITLES = frozendict(value="Value", value_lo="Interval from", value_hi="Interval to")


def select_worst_labels(
    table: pl.DataFrame, loss: pl.Expr, adjective: str = "worst"
) -> tuple[pl.DataFrame, Spec]:
    """Return the segments to draw, and a title if those are only the ones of largest `loss`."""
    if (count := table["segment"].n_unique()) <= _MAX_DRAWN_LABELS:
        return table, {}
    largest = loss.fill_nan(None).max().over("segment")
    table = table.sort(largest, descending=True, nulls_last=True, maintain_order=True)
    table = table.filter(pl.col("segment").is_first_distinct().cum_sum() <= _MAX_DRAWN_LABELS)
    return table, {"title": f"The {_MAX_DRAWN_LABELS} {adjective} of {count:,} segments"}


def _list_tooltips(
    table: pl.DataFrame, label: str, unit: str, title: str = "Value"
) -> list[Tooltip]:
    titles = _VALUE_TITLES | {"value": title}
    values = (Tooltip(field, name, unit) for field, name in titles.items())
    tooltips = [Tooltip("label", label, None), MODEL_TOOLTIP, *values, ROW_COUNT_TOOLTIP]
    return [tooltip for tooltip in tooltips if tooltip.field in table.columns]


def _encode_value(
    table: pl.DataFrame, style: ChartStyle, title: str, unit: str, reference: float | None
) -> Spec:
    """Return a channel whose scale covers every value, every interval and `reference`."""
    columns = (table[name] for name in _VALUE_TITLES if name in table.columns)
    scale = build_scale(*columns, include=reference, padding=8, nice=False)
    return encode_number("value", style.format_title(title, unit), scale, unit)


def plot_dots(
    table: pl.DataFrame, style: ChartStyle, title: str, unit: str, reference: float | None = None
) -> Spec:
    """Draw a row for each `segment`, with a dot and an interval for each model."""
    rows, y, row_height = encode_rows(table["segment"])
    # Vega-Lite omits a null or non-finite value, so it is drawn as text.
    value = pl.col("value")
    note = pl.when(~value.is_finite().fill_null(False)).then(value.cast(str).fill_null("no figure"))
    table = table.select("predicted", "^(value(_lo|_hi)?|n)$", rows, label="segment", note=note)
    is_labeled = (table["label"] == table["predicted"]).all()
    color = style.encode_color(table, has_legend=not is_labeled)
    channels: dict[str, Any] = {"y": y, "color": color}
    if has_offsets := rows.n_unique() < table.height:
        scale = {"domain": color["scale"]["domain"], "paddingOuter": 0.8}
        channels["yOffset"] = {"field": "predicted", "type": "nominal", "scale": scale}
        row_height = max(row_height, 6 * len(scale["domain"]) + 3)
    dots = draw_layer(
        {"type": "circle", "size": 40 if has_offsets else 64},
        _list_tooltips(table, "Group", unit, style.format_title(title, unit)),
        x=_encode_value(table, style, title, unit, reference),
        opacity=style.encode_emphasis(),
        **channels,
    )
    layers = [dots]
    if "value_lo" in table.columns:
        rule = {"type": "rule", "strokeWidth": 2, "opacity": 0.5}
        layers.append(draw_layer(rule, x="value_lo", x2="value_hi", **channels))
    if table["note"].count():
        mark, text = {"type": "text", "align": "left"}, {"field": "note", "type": "nominal"}
        filters = [{"filter": "isValid(datum.note)"}]
        layers.append(draw_layer(mark, (), filters, x={"value": 4}, text=text, **channels))
    if reference is not None:
        layers.append(draw_reference_line("x", reference))
    return style.combine_layers(table, *layers, height=row_height * max(rows.n_unique(), 2))


def to_position(name: str, dtype: pl.DataType) -> pl.Expr:
    """Return the column `name`, a number or a time, as a position on an axis."""
    if dtype.is_numeric():
        return pl.col(name)
    # Local time is drawn as UTC, so that the browser's time zone cannot shift it.
    return (
        pl.col(name)
        .cast(pl.Datetime if dtype == pl.Date else dtype)
        .dt.replace_time_zone(None)
        .dt.epoch("ms")
    )


def encode_period(periods: pl.Series, *other_times: pl.Series) -> Spec:
    """Return the channel of the field `period`, whose scale also covers `other_times`."""
    positions = (
        x.to_frame().select(to_position(x.name, x.dtype)).to_series()
        for x in (periods, *other_times)
    )
    x = encode_number("period", None, build_scale(*positions, nice=False, padding=14))
    if periods.dtype.is_integer():
        x["axis"] |= {"tickMinStep": 1}
    elif not periods.dtype.is_numeric():
        axis = {"title": None, "tickCount": min(periods.n_unique(), 6)}
        x |= {"type": "temporal", "axis": axis, "scale": x["scale"] | {"type": "utc"}}
        del x["scale"]["zero"]
    return x


def _draw_changes(changes: pl.DataFrame, style: ChartStyle, unit: str, **channels: Any) -> Spec:
    """Return a thick line at the value of each step and spike, from its start to its end."""
    dtype = changes.schema["start"]
    table = changes.select(
        "predicted",
        "value",
        "n",
        period=to_position("start", dtype),
        end=to_position("end", dtype),
        label=pl.format(
            "{} from {} to {}", "kind", pl.col("start").cast(str), pl.col("end").cast(str)
        ),
    )
    mark = {"type": "rule", "strokeWidth": 6, "strokeCap": "round", "opacity": 0.7}
    tooltips, filters = _list_tooltips(table, "Change", unit), style.list_page_filters()
    return draw_layer(mark, tooltips, filters, x2="end", **channels) | {
        "data": to_chart_data(table)
    }


def plot_lines(
    table: pl.DataFrame,
    style: ChartStyle,
    title: str,
    unit: str,
    reference: float | None = None,
    changes: pl.DataFrame | None = None,
) -> Spec:
    """Draw a line over `period` for each model, and `changes`. Partial periods are unfilled."""
    table = table.drop_nulls("period").sort("period", maintain_order=True)
    dtype = table.schema["period"]
    x = encode_period(table["period"], *([] if changes is None else changes["start", "end"]))
    table = table.select(
        "predicted",
        "^(value(_lo|_hi)?|n|partial)$",
        period=to_position("period", dtype),
        label=pl.col("period").cast(str),
    )
    values = table if changes is None else pl.concat([table, changes[["value"]]], how="diagonal")
    y, filters = _encode_value(values, style, title, unit, reference), style.list_page_filters()
    color = style.encode_color(table, has_legend=True)
    fill = {"condition": {"test": "datum.partial", "value": 0}, "value": 1}
    points = draw_layer(
        {"type": "point", "size": 45, "opacity": 1, "strokeWidth": 1.5},
        _list_tooltips(table, "Period", unit, style.format_title(title, unit)),
        filters,
        x=x,
        y=y,
        color=color,
        fill=color | {"legend": None},
        fillOpacity=fill,
    )
    line = {"type": "line", "strokeWidth": 1.6}
    layers = [draw_layer(line, x=x, y=y, color=color, opacity=style.encode_emphasis()), points]
    if "value_lo" in table.columns:
        band = {"type": "area", "opacity": 0.14}
        layers.insert(
            0, draw_layer(band, (), filters, x=x, y="value_lo", y2="value_hi", color=color)
        )
    if changes is not None and changes.height:
        layers.append(_draw_changes(changes, style, unit, x=x, y=y, color=color))
    if reference is not None:
        layers.append(draw_reference_line("y", reference))
    return style.combine_layers(table, *layers)
