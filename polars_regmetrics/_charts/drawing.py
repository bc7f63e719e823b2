"""What all charts share: their data, scales, colors and model selector.

A chart is written as a plain specification. Importing Altair and building its objects would take
longer than the analysis of a small table, and the page needs neither.
"""

import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl
lazy import altair as alt

type Spec = dict[str, Any]

# Medium lightness keeps each color visible on a light and on a dark background.
_PALETTE = (
    "#1f7fc4", "#d95f02", "#1b9e77", "#c2569b", "#b58900", "#7b68d9",
    "#00a3b5", "#d63a4a", "#6b8e23", "#a0704a", "#6f8296", "#e07b91",
)  # fmt: skip
_GOLDEN_ANGLE = 137.5
_MAX_LINE_LENGTH = 22
_LINE_HEIGHT = 13
_LABEL_LINES = "split(datum.value, '\\n')"

GRAY = "#858b94"
WIDTH, HEIGHT = 520, 250
JOINER = "\u2060"
IS_SELECTED = "datum.predicted === model"


class Tooltip(NamedTuple):
    """One `field` in the description of a mark. With a `unit`, it is a number."""

    field: str
    title: str
    unit: str | None = "number"


MODEL_TOOLTIP = Tooltip("predicted", "Model", None)
ROW_COUNT_TOOLTIP = Tooltip("n", "Rows", "count")
_NUMBER_FORMATS = frozendict(fraction=".3~p", count=",")


def list_interval_tooltips(field: str) -> list[Tooltip]:
    """Return the tooltips of the interval of `field`."""
    return [Tooltip(f"{field}_lo", "Interval from"), Tooltip(f"{field}_hi", "Interval to")]


def get_model_color(index: int) -> str:
    """Return the color of the model at `index`, which no other index has."""
    if index < len(_PALETTE):
        return _PALETTE[index]
    return f"hsl({index * _GOLDEN_ANGLE % 360:.1f}, 55%, {40 + index % 19}%)"


def escape_text(value: object) -> str:
    """Return `value` as text, with `JOINER` inserted so that it cannot close a script element."""
    return re.sub("<(?=[/!])", "<" + JOINER, "null" if value is None else str(value))


def _to_json_value(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.10g}") if math.isfinite(value) else None
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    return value if value is None or isinstance(value, int) else escape_text(value)


def to_chart_data(table: pl.DataFrame) -> Spec:
    """Return `table` as inline data. Vega-Lite reads a column name such as `a.b` as a path."""
    names = table.columns
    rows = (zip(names, map(_to_json_value, row), strict=True) for row in table.iter_rows())
    return {"values": list(map(dict, rows))}


def list_models(table: pl.DataFrame) -> list[str]:
    """Return the distinct model names of `table`, in order of appearance."""
    return table["predicted"].unique(maintain_order=True).to_list()


def build_scale(*columns: pl.Series, include: float | None = None, **options: object) -> Spec:
    """Return a scale that covers all of `columns`, whichever model is selected."""
    values = pl.concat(
        [*(c.cast(pl.Float64) for c in columns), pl.Series([include], dtype=pl.Float64)]
    )
    finite = values.filter(values.is_finite()).to_numpy()
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    margin = 0.0 if high > low else abs(low) / 10 or 1.0
    return {"domain": [low - margin, high + margin], "zero": False, "nice": True, **options}


def encode_number(field: str, title: str | None, scale: Spec, unit: str = "number") -> Spec:
    """Return a position channel. An axis' `title`, unlike a field's, is never parsed by Vega."""
    axis = {"title": None if title is None else escape_text(title)}
    axis |= {"format": "~%"} if unit == "fraction" else {}
    return {"field": field, "type": "quantitative", "axis": axis, "scale": scale}


def wrap_label(label: object) -> str:
    """Return `label` in short lines, so that it is shown whole."""
    lines = textwrap.wrap(escape_text(label), _MAX_LINE_LENGTH, drop_whitespace=False)
    return "\n".join(lines)


def encode_rows(labels: pl.Series) -> tuple[pl.Series, Spec, int]:
    """Return the column `row` for `labels`, its y channel, and the height that one row needs."""
    rows = pl.Series("row", list(map(wrap_label, labels)), pl.String)
    domain = rows.unique(maintain_order=True).to_list()
    offset = f"(1 - length({_LABEL_LINES})) * {_LINE_HEIGHT / 2}"
    axis: Spec = {"title": None, "labelExpr": _LABEL_LINES, "labelOffset": {"expr": offset}}
    axis |= {"labelLimit": 0, "labelLineHeight": _LINE_HEIGHT, "labelOverlap": False}
    line_count = 1 + max((row.count("\n") for row in domain), default=0)
    channel = {"field": "row", "type": "nominal", "axis": axis, "scale": {"domain": domain}}
    return rows, channel, line_count * _LINE_HEIGHT + 9


def draw_layer(
    mark: Spec, tooltips: Sequence[Tooltip] = (), transforms: Sequence[Spec] = (), **channels: Any
) -> Spec:
    """Return a layer. A channel may be a field's name. `tooltips` also describe each mark."""
    encoding: Spec = {
        name: {"field": x, **({} if name.endswith("2") else {"type": "quantitative"})}
        if isinstance(x, str)
        else x
        for name, x in channels.items()
    }
    if not tooltips:
        return {"mark": mark | {"aria": False}, "encoding": encoding, "transform": [*transforms]}
    entries, parts = [], list[str]()
    for field, name, unit in tooltips:
        # A title can hold a user's text, and Vega-Lite writes it into an expression.
        title = re.sub(r"[^\w%²$€£¥₹()\[\].,:/\u2019-]+", " ", name.replace("'", "\u2019"))
        entry, text = {"field": field, "title": title, "type": "nominal"}, f"datum.{field}"
        if unit is not None:
            entry |= {"type": "quantitative", "format": _NUMBER_FORMATS.get(unit, ",.4~r")}
            text = f"format({text}, '{entry['format']}')"
        entries.append(entry)
        parts.append(f"(isValid(datum.{field}) ? '{'; ' if parts else ''}{title}: ' + {text} : '')")
    description = {"calculate": " + ".join(parts), "as": "description"}
    encoding |= {"tooltip": entries, "description": {"field": "description", "type": "nominal"}}
    return {"mark": mark, "encoding": encoding, "transform": [*transforms, description]}


def draw_reference_line(channel: str, value: float = 0) -> Spec:
    """Return a dashed line at `value` of the `channel` "x" or "y"."""
    mark = {"type": "rule", "color": GRAY, "strokeDash": [4, 3], "clip": True}
    return draw_layer(mark, (), (), **{channel: {"datum": value}}) | {"data": {"values": [{}]}}


def draw_diagonal(low: float, high: float) -> Spec:
    """Return the dashed line y = x from `low` to `high`."""
    mark = {"type": "line", "color": GRAY, "strokeDash": [4, 3], "strokeWidth": 1.2}
    return draw_layer(mark, x="end", y="end") | {"data": {"values": [{"end": low}, {"end": high}]}}


@dataclass(frozen=True)
class ChartStyle:
    """What the charts of one audit have in common."""

    models: Sequence[str]
    """All models. A model's index gives its color in every chart."""
    unit: str | None = None
    is_page: bool = False
    """The page has its own legends, and sets the parameter `model` of every chart."""

    def format_title(self, title: str, metric_unit: str = "target") -> str:
        """Return the axis `title`, with the target's unit if that is the `metric_unit`."""
        return f"{title}, {self.unit}" if self.unit and metric_unit == "target" else title

    def encode_color(self, table: pl.DataFrame, *, has_legend: bool = False) -> Spec:
        """Return the color channel of the models in `table`."""
        names = sorted(list_models(table), key=self.models.index)
        colors = [get_model_color(self.models.index(name)) for name in names]
        domain, legend = list(map(escape_text, names)), None
        if has_legend and len(names) > 1 and not self.is_page:
            column_count = max(min(4, 70 // (5 + max(map(len, domain)))), 1)
            legend = {"title": None, "orient": "top", "columns": column_count, "labelLimit": 0}
            legend |= {"symbolOpacity": 1, "symbolType": "circle"}
        scale = {"domain": domain, "range": colors}
        return {"field": "predicted", "type": "nominal", "scale": scale, "legend": legend}

    def encode_emphasis(self) -> Spec:
        """Return the opacity channel that fades all but the page's selected model."""
        condition = {"test": IS_SELECTED, "value": 1}
        return {"condition": condition, "value": 0.4} if self.is_page else {"value": 1}

    def list_page_filters(self) -> list[Spec]:
        """Return the transforms that keep only the page's selected model."""
        return [{"filter": IS_SELECTED}] if self.is_page else []

    def combine_layers(
        self, table: pl.DataFrame, *layers: Spec, height: int = HEIGHT, is_per_model: bool = False
    ) -> Spec:
        """Return one chart of `layers` on `table`. If `is_per_model`, it shows one at a time."""
        spec: Spec = {"width": WIDTH, "height": height, "data": to_chart_data(table)}
        names = list(map(escape_text, list_models(table)))
        if is_per_model or self.is_page:
            spec["params"] = [{"name": "model", "value": names[0] if names else None}]
        if is_per_model and len(names) > 1 and not self.is_page:
            spec["params"][0]["bind"] = {"input": "select", "options": names, "name": "Model "}
            # An image has no control to say which model it shows.
            spec["title"] = {"text": {"expr": "model"}}
        filters = [{"filter": IS_SELECTED}] if is_per_model else []
        return spec | {
            "layer": [
                layer if "data" in layer else layer | {"transform": filters + layer["transform"]}
                for layer in layers
            ]
        }


def to_altair_chart(spec: Mapping[str, Any]) -> alt.LayerChart:
    """Return `spec` as an Altair chart."""
    # Converting the data too would validate each of its values.
    chart = alt.LayerChart.from_dict({**spec, "data": {"values": []}}, validate=False)
    chart.data = spec["data"]
    return chart


def to_page_json(value: object) -> str:
    """Return `value` as JSON that is safe in a script element, with users' text unchanged."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<" + JOINER, "<").replace("<", "\\u003c")
