"""Each call that the page prints returns the page's table."""

import html
import re
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.backtests.samples import create_audit
from tests.helpers import FORECAST, build_sample_frame, replace_values
from tests.report.cases import MARKUP_TEXT
from tests.report.page_text import get_page_text


@cache
def build_frame(row_count=3000, model_count=3):
    """Return errors that grow with the prediction, a bad area, a step and a degraded shop."""
    rng = np.random.default_rng(5)
    size, area = rng.lognormal(3, 0.6, row_count), rng.integers(0, 8, row_count)
    shop, day = rng.choice(list("abcd"), row_count), rng.integers(0, 200, row_count)
    split = rng.choice(["train", "test", "holdout"], row_count)
    scale = size / 10 * (1 + (area == 3) + (day > 150) + 2 * ((shop == "a") & (split == "test")))
    columns = {"y": size + scale * rng.normal(size=row_count), "area": area, "shop": shop}
    columns |= {
        f"m{i}": size * rng.lognormal(0, 0.02 * (i + 1), row_count) for i in range(model_count)
    }
    return pl.DataFrame(columns).with_columns(
        day=pl.date(2024, 1, 1) + pl.duration(days=pl.Series(day)),
        split=split,
        w=rng.uniform(0.5, 2, row_count),
    )


def create_point_audit(frame=None, **roles):
    frame = build_frame() if frame is None else frame
    return prm.audit(frame, actual="y", predicted=pl.selectors.matches(r"^m\d+$"), **roles)


def create_incomplete_audit():
    frame = replace_values(build_frame(), ["m1"], range(50), np.nan)
    frame = replace_values(frame, ["y"], range(100, 130), None)
    return create_point_audit(frame.with_columns(m2=pl.lit(None, pl.Float64)), weight="w")


def create_forecast_audit():
    models = {"p": prm.quantiles(FORECAST), "base": "base"}
    return build_sample_frame(900).reg.audit(actual="y", predicted=models)


CASES = {
    "plain": (create_point_audit, {"baseline": "m1"}),
    "split": (
        create_point_audit,
        {"segments": ["area", "shop"], "split": "split", "min_rows": 150},
    ),
    "incomplete": (
        create_incomplete_audit,
        {"segments": "shop", "split": "split", "metric": "median_ae"},
    ),
    "many models": (lambda: create_point_audit(build_frame(600, 13)), {"segments": ()}),
    "markup": (
        lambda: create_point_audit(build_frame(900).rename({"shop": f'"{MARKUP_TEXT}\\'})),
        {},
    ),
    "backtest": (create_audit, {"segments": "region"}),
    "forecast": (create_forecast_audit, {"metric": "pinball:0.9"}),
}


@pytest.mark.parametrize("case", CASES)
def test_printed_call_returns_table_of_page(case):
    create, options = CASES[case]
    report = create().report(**options)
    printed = re.findall(r'<code data-name="(.*?)">(.*?)</code>', report.to_html())
    assert report.calls.items() <= {(name, html.unescape(call)) for name, call in printed}
    assert {"metrics", "diagnosis", "lift"} <= report.calls.keys()
    for name, call in report.calls.items():
        assert_frame_equal(
            eval(call, {"audit": create(), "pl": pl}), report.tables[name], rel_tol=1e-7
        )


def test_calls_of_other_metrics_return_their_tables():
    audit = create_point_audit(build_frame(900, 1))
    page = html.unescape(audit.report(split="split").to_html())
    report = audit.report(split="split", metric="rmse")
    for name in ("worst_segments", "trends", "split_gap", "degraded_segments"):
        assert f'<code data-name="{name}">{report.calls[name]}</code>' in page


def test_page_says_where_it_controls_for_size():
    report = create_point_audit().report()
    assert 'control_for="predicted"' in report.calls["worst_segments"]
    assert "compared with rows of the same size" in get_page_text(report, "worst-segments")


def test_complete_rows_equal_filtered_table():
    frame = replace_values(build_frame(), ["m1"], range(50), np.nan)
    audit = create_point_audit(frame).select_complete_rows("split").select_models(["m2", "m0"])
    rows = frame.slice(50).filter(pl.col("split") != "train")
    expected = prm.audit(rows, actual="y", predicted=["m2", "m0"])
    assert_frame_equal(audit.evaluate("shop", ci=0.9), expected.evaluate("shop", ci=0.9))
    segments = audit.segments()
    assert {*segments["columns"].list.first()} == {"area", "shop", "day", "w"}
    for where, row_count in segments["where", "n"].rows():
        assert frame.filter(pl.sql_expr(where)).height == row_count
    with pytest.raises(prm.InputError, match='No model named "m00"'):
        create_point_audit().select_models("m00")
