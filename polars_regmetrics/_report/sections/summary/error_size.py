"""The tiles that say how wrong the selected model is."""

from collections.abc import Iterator

import polars as pl

from polars_regmetrics._report.blocks import Tile, Tiles
from polars_regmetrics._report.view import View, capitalize_text, quote_name

_PREFERRED_COVERAGE = 0.9


def render_error_size(view: View) -> Tiles:
    """Return the tiles that apply to the selected model."""
    builders = (_build_score, _build_coverage, _build_misses, _build_direction, _build_constant)
    return Tiles(tuple(tile for build_tiles in builders for tile in build_tiles(view)))


def _build_score(view: View) -> Iterator[Tile]:
    row = view.get_row("leaderboard")
    if row and view.metric.definition.name not in ("mae", "bias", "coverage"):
        low, high = (view.format_value(row[name]) for name in ("value_lo", "value_hi"))
        note = "" if row["value_lo"] is None else f"Allowing for chance, {low} to {high}."
        yield Tile(capitalize_text(view.title), view.format_value(row["value"]), note)


def _build_coverage(view: View) -> Iterator[Tile]:
    if (table := view.filter_table("coverage")).height:
        distance = (pl.col("level") - _PREFERRED_COVERAGE).abs()
        for row in table.filter(kind="interval").sort(distance, "level").head(1).to_dicts():
            level, width = f"{100 * row['level']:g}%", view.format_value(row["width"], "target")
            note = f"It should hold {level}. It is {width} wide on average."
            observed = view.format_value(row["observed"], "fraction")
            yield Tile(f"Actuals in its {level} range", observed, note)


def _build_misses(view: View) -> Iterator[Tile]:
    if row := view.get_row("diagnosis"):
        actual_name = None if view.unit else view.results.actual_name
        note = f", in the units of {quote_name(actual_name)}" if actual_name else ""
        yield Tile(
            "Average miss",
            view.format_value(view.get_row("metrics").get("mae", row["mae"]), "target"),
            f"In either direction (MAE){note}.",
        )
        largest = view.format_value(row["max_ae"], "target")
        tail = view.format_value(view.get_row("largest_errors")["p90_ae"], "target")
        yield Tile("Worst tenth of misses", f"{tail} or more", f"The largest is {largest}.")


def _build_direction(view: View) -> Iterator[Tile]:
    row = view.get_row("metrics")
    if row.get("bias") is None or not row.get("mae"):
        return
    if abs(row["bias"]) <= 1e-9 * row["mae"]:
        yield Tile("Direction", "none", "Its over- and under-predictions cancel out.")
        return
    note = {
        True: "On average, and by more than chance.",
        False: "On average, which could be chance.",
        None: "On average. There is too little data to test it.",
    }[view.selected.findings[view.model].is_bias_significant]
    size = view.format_value(abs(row["bias"]), "target")
    yield Tile("Direction (bias)", f"{size} too {'low' if row['bias'] > 0 else 'high'}", note)


def _build_constant(view: View) -> Iterator[Tile]:
    if (ratio := view.get_row("against_constant").get("rmse_ratio")) is None or ratio > 1e12:
        return
    value = f"{1 - ratio:.0%} less error" if ratio < 1 else f"{ratio:,.2f} times the error"
    note = "In RMSE, against always predicting the average."
    if view.results.choice.has_wide_scale:
        note += " That is easy where sizes differ widely."
    yield Tile("Against a constant", value, note)
