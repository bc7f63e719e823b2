"""Each chart function draws the result table of its analysis."""

from functools import cache

import polars as pl
import pytest

import polars_regmetrics as prm
from polars_regmetrics import report
from tests.charts.test_chart_functions import render_svg
from tests.helpers import match_approx
from tests.report.test_calls import create_forecast_audit, create_point_audit

AUDIT = create_point_audit()
CALLS = {
    "worst_segments": ({}, lambda: AUDIT.worst_segments()),
    "calibration": ({}, lambda: AUDIT.compute_calibration()),
    "plot_lift": ({"baseline": "m1"}, lambda: AUDIT.compute_calibration(baseline="m1")),
    "plot_score_decomposition": ({}, lambda: AUDIT.decompose_score()),
    "leaderboard": ({}, lambda: AUDIT.compare("m0")),
    "segment_chart": ({"by": "shop"}, lambda: AUDIT.segments("shop", ci=0.95)),
    "drift": ({}, lambda: AUDIT.over_time()),
    "split_gap": ({"split": "split"}, lambda: AUDIT.split_gap("split")),
    "plot_degraded_segments": (
        {"split": "split", "reference": "train"},
        lambda: AUDIT.find_degraded_segments("split", "train"),
    ),
}


@cache
def get_page_tables():
    return {**create_forecast_audit().report().tables, **AUDIT.report(split="split").tables}


@pytest.mark.parametrize("name", CALLS)
def test_audit_is_shorthand_for_public_call(name):
    (arguments, analyze), draw_chart = CALLS[name], getattr(report, name)
    expected = draw_chart(AUDIT, **arguments).data["values"]
    assert expected
    assert draw_chart(analyze()).data["values"] == list(map(pytest.approx, expected))


@pytest.mark.parametrize(
    ("function_name", "table_name"),
    [
        *((n, n) for n in ("error_distribution", "cumulative_error", "qq", "loss_concentration")),
        *((n, n) for n in ("actual_vs_predicted", "error_vs_predicted", "calibration")),
        *((n, n) for n in ("leaderboard", "worst_segments", "split_gap")),
        ("error_distribution", "error_distribution: shop"),
        ("segment_chart", "segments: shop"),
        ("drift", "over_time"),
        ("quantile_coverage", "coverage"),
        ("plot_pit_histogram", "pit_histogram"),
        ("plot_change_waterfall", "change"),
        ("plot_degraded_segments", "degraded_segments"),
    ],
)
def test_table_of_page_is_drawn(function_name, table_name):
    chart = getattr(report, function_name)(get_page_tables()[table_name])
    assert chart.data["values"]
    assert "role-mark" in render_svg(chart)


def test_chart_shows_only_given_rows():
    table = AUDIT.worst_segments()
    labels = [row["label"] for row in report.worst_segments(table.head(2)).data["values"]]
    assert labels == table["segment"].head(2).to_list()
    assert "role-axis" in render_svg(report.worst_segments(table.clear()))


def test_alias_is_not_said_to_rank_worst_segments():
    table = pl.DataFrame({"g": range(60), "e": range(60)}).reg.audit(error="e").evaluate("g")
    assert report.segment_chart(table).to_dict()["title"] == "The 40 worst of 60 segments"
    assert "40 highest" in report.segment_chart(table.rename({"mae": "fit"})).to_dict()["title"]


def test_image_of_one_model_names_it():
    charts = report.plot_score_decomposition(AUDIT.decompose_score()) | report.qq(AUDIT)
    assert render_svg(charts).count(">m0<") == 2


def test_tail_of_cumulative_errors_is_drawn():
    table = get_page_tables()["cumulative_error"].filter(pl.col("share") > 0.9)
    assert len(report.cumulative_error(table).data["values"]) == table.height


def test_groups_of_result_become_series():
    chart = report.drift(AUDIT.over_time(by="shop", metrics={"miss": "rmse"}, ci=None))
    names = {row["predicted"] for row in chart.data["values"]}
    assert names == {f"m{index}, {shop}" for index in range(3) for shop in "abcd"}
    assert ">miss<" in render_svg(chart)


def test_waterfall_of_effects_ends_at_overall_change():
    effects = AUDIT.decompose_change("split", "train", "shop", metric="rmse")
    steps = pl.DataFrame(report.plot_change_waterfall(effects).data["values"])
    expected = AUDIT.split_gap("split").filter(split="test")["diff"].to_list()
    assert steps.filter(label="On test")["value"].to_list() == match_approx(expected, 1e-8)


@pytest.mark.parametrize(
    ("draw_chart", "message"),
    [
        (lambda: report.worst_segments(AUDIT.evaluate()), 'lacks "segment".*worst_segments'),
        (lambda: report.qq([1, 2]), "has type list"),
        (
            lambda: report.drift(AUDIT.over_time(), metric="wape"),
            'the table has "mae"',
        ),
        (lambda: report.segment_chart(AUDIT), "by is None"),
        (lambda: report.leaderboard(pl.concat(map(AUDIT.compare, ["m0", "m1"]))), "one result"),
        (lambda: report.calibration(AUDIT.compute_calibration(baseline="m0")), "plot_lift"),
    ],
)
def test_wrong_input_raises(draw_chart, message):
    with pytest.raises(prm.InputError, match=message):
        draw_chart()
