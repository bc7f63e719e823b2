"""The chart functions of `prm.report`."""

import datetime as dt
import html
import re

import numpy as np
import polars as pl
import pytest
import vl_convert

import polars_regmetrics as prm
from polars_regmetrics import report
from tests.helpers import FORECAST, build_sample_frame
from tests.report.cases import MARKUP_TEXT


def render_svg(chart):
    return html.unescape(vl_convert.vegalite_to_svg(chart.to_dict()))


FRAME = build_sample_frame(3000).with_columns(
    p=pl.col("p") + 5 * (pl.col("g") == 1),
    base=pl.col("base") + 50 * (pl.int_range(3000) % 200 >= 180),
    day=dt.date(2024, 1, 1) + pl.duration(days=pl.int_range(3000) % 200),
)
ARGUMENTS = {
    "segment_chart": ["g"],
    "plot_change_waterfall": ["g", 0, "scale"],
    "plot_degraded_segments": ["g", 0],
    "split_gap": [pl.col("g").replace_strict({0: "train"}, default="test")],
}


@pytest.mark.parametrize("name", sorted(set(report.__all__) - {"Report", "metric_chart"}))
def test_chart_function_renders_marks(name):
    audit = FRAME.lazy().reg.audit(
        actual="y", predicted={"p": prm.quantiles(FORECAST), "base": "base"}
    )
    assert "role-mark" in render_svg(getattr(report, name)(audit, *ARGUMENTS.get(name, [])))


def test_error_distribution_accepts_expression_as_by():
    image = render_svg(report.error_distribution(FRAME.reg.audit(error="p"), by=pl.col("g") > 0))
    assert ">true<" in image


def test_metric_chart_renders_each_result_type():
    grouped_table = FRAME.group_by(pl.col("g").alias("a.b")).agg(
        prm.reg("p").against("y").mape().alias("x[0]")
    )
    assert render_svg(report.metric_chart(grouped_table, "x[0]")).count("x[0]: 0.") == 3
    audit = FRAME.reg.audit(actual="y", predicted=["p", "base"])
    assert "Interval from" in render_svg(report.metric_chart(audit.evaluate("g", ci=0.9), "mae"))
    assert "%<" in render_svg(report.metric_chart(audit.segments("g", metrics="wape"), "wape"))
    assert "Period: 2024-02-01" in render_svg(report.metric_chart(audit.over_time("1mo"), "bias"))
    non_finite_table = pl.DataFrame({"g": [MARKUP_TEXT, "b"], "mape": [np.inf, 1.0]})
    assert ">inf<" in render_svg(report.metric_chart(non_finite_table, "mape"))
    with pytest.raises(prm.InputError, match='Did you mean "mape"'):
        report.metric_chart(non_finite_table, "map")


def test_charts_concatenate_and_accept_duration_key():
    audit = (
        build_sample_frame()
        .with_columns(lag=pl.duration(days="g"))
        .reg.audit(actual="y", predicted="p")
    )
    combined_chart = report.qq(audit) | report.metric_chart(audit.evaluate("lag"), "mae")
    assert "2 days" in vl_convert.vegalite_to_svg(combined_chart.to_dict())


def test_segment_chart_shows_small_bad_label_and_whole_names():
    frame = build_sample_frame(20_000, groups=200).with_columns(
        g=pl.format("{} {}", pl.lit("a very long name of a store, number"), "g")
    )
    rare = frame.head(12).with_columns(g=pl.lit("rare"), p=pl.col("p") + 50)
    audit = pl.concat([frame, rare]).reg.audit(actual="y", predicted="p")
    image = render_svg(report.segment_chart(audit, "g"))
    labels = re.findall(r"<text.*?</text>", image)
    names = [re.sub("<.*?>", "", label) for label in labels if "store" in label]
    assert len(names) == len(set(names)) >= 30
    assert ">rare<" in image


def test_model_keeps_its_color_in_every_chart():
    audit = FRAME.reg.audit(actual="y", predicted=["base", "p"])
    charts = [report.cumulative_error(audit), report.drift(audit), report.segment_chart(audit, "g")]
    colors = [
        set(re.findall(r'Model: (\w+)[^>]*? (?:fill|stroke)="(#\w+)"', render_svg(chart)))
        for chart in charts
    ]
    assert len(colors[0]) == 2
    assert colors[0] == colors[1] == colors[2]
