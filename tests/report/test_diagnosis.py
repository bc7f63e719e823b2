"""The decision and the findings tell what was planted, once."""

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.report.page_text import get_page_text, get_summary_text

DAY = pl.col("t")


def build_errors(day_count, **models):
    """Return 30 rows a day in three warehouses. Each of `models` maps noise to its errors."""
    rng, days = np.random.default_rng(0), np.arange(day_count).repeat(30)
    frame = pl.DataFrame({"t": days, "warehouse": ["Leeds", "Lyon", "Porto"] * (10 * day_count)})
    errors = {
        name: transform(pl.lit(pl.Series(rng.normal(0, 10, len(days)))))
        for name, transform in models.items()
    }
    return frame.select("warehouse", day=pl.date(2024, 1, 1) + pl.duration(days=DAY), **errors)


def report_errors(frame, **options):
    return frame.reg.audit(error=frame.columns[2:]).report(**options)


@pytest.mark.parametrize("is_saved", [False, True])
def test_incident_is_told_once_with_its_warehouse_date_and_size(is_saved, tmp_path):
    is_broken = (pl.col("warehouse") == "Lyon") & (DAY >= 800)
    audit = build_errors(900, a=lambda noise: noise + 25 * is_broken).reg.audit(error="a")
    if is_saved:
        audit.save_state(tmp_path / "state.parquet", by="warehouse")
        audit = prm.load_state(tmp_path)
    report = audit.report()
    findings = get_summary_text(report).partition("Where it fails")[2].partition("The data")[0]
    assert findings.startswith(": a Where warehouse = Lyon, bias has been 2")
    assert "since 2026-03-11 (1,000 rows)" in findings
    assert findings.count("See ") + findings.count("Open ") == 1
    assert report.tables["incidents"]["value"].to_list() == [pytest.approx(25, abs=1)]
    assert prm.report.plot_incident(report.tables["incident_history"]).to_dict()["layer"]


@pytest.mark.parametrize(("scale", "length"), [(1, 150), (0.7, 15)])
def test_model_that_broke_is_not_recommended(scale, length):
    factor = pl.when(300 - length <= DAY).then(4).otherwise(scale)
    frame = build_errors(300, old=lambda noise: noise, new=lambda noise: noise * factor)
    report = report_errors(frame)
    summary = get_summary_text(report)
    assert "Use “old”" in summary
    assert "“new”" not in summary.partition("Where it fails")[2]
    if scale < 1:
        assert f"the best MAE since {frame['day'][-30 * length]}" in summary
        expected = frame.tail(30 * length).select(pl.col("old", "new").abs().mean()).row(0)
        assert report.tables["recent_leaderboard"]["value"].to_list() == pytest.approx(expected)


def test_improvement_is_good_news():
    frame = build_errors(200, a=lambda noise: noise * (3 - 2 * (DAY >= 120)))
    summary = get_summary_text(report_errors(frame))
    assert "Good news: the MAE of “a” has been" in summary
    assert "since 2024-04-30, down from" in summary
    assert "See it over time" not in summary


def test_models_that_are_worse_than_a_constant_are_not_recommended():
    rng = np.random.default_rng(0)
    y, noise = rng.normal(size=(2, 500))
    frame = pl.DataFrame({"y": y, "a": y + 2 * noise, "b": y + 3 * noise})
    summary = get_summary_text(prm.audit(frame, actual="y", predicted=["a", "b"]).report())
    assert "No model has a lower RMSE than always predicting the average." in summary
    assert "Use “a”" not in summary


def test_worst_horizon_and_short_series_are_named():
    series, step = np.indices((6, 8)).reshape(2, -1)
    frame = pl.DataFrame({"id": series, "cutoff": 0, "t": step + 1, "y": 10.0})
    frame = frame.with_columns(p=11 + 5 * (DAY == 6) + (pl.col("id") == 2))
    audit = prm.audit(frame, actual="y", predicted="p", series="id", time="t", cutoff="cutoff")
    text = get_page_text(audit.report(metric="mae"), "backtest")
    assert "Its worst is 6.17 at horizon 6. Its worst series is “2”" in text


def test_audit_shows_roles_as_text_in_a_notebook():
    audit = pl.DataFrame({"<y>": [1.0, 2.0], "p": [1.0, 3.0]}).reg.audit(
        actual="<y>", predicted="p"
    )
    text = audit._repr_html_()
    assert "&lt;y&gt;" in text
    assert "<y>" not in text
    assert "<th>assumptions</th>" in text
