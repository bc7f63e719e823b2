"""The decision and the findings tell what was planted, once."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from benchmarks.scorecard import stories
from tests.helpers import get_shared_path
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


def build_targets(**scales):
    """Return the models "a" and "b" on each target, and "c" on the last one only."""
    rng, names = np.random.default_rng(0), np.repeat(list(scales), 200)
    y = np.repeat(list(scales.values()), 200) * rng.uniform(1, 2, len(names))
    models = {n: y * rng.normal(1, 0.1 * i, len(y)) for i, n in enumerate("abc", start=1)}
    frame = pl.DataFrame({"target": names, "y": y, **models})
    return frame.with_columns(c=pl.when(pl.col("target") == str(names[-1])).then("c"))


def test_targets_of_other_scales_and_models_are_not_pooled():
    frame = build_targets(cases=1000, deaths=10)
    audit = prm.audit(frame, actual="y", predicted=["a", "b", "c"])
    report, rows = audit.report(metric="mae"), frame.filter(target="deaths")
    expected = [(name, pytest.approx((rows["y"] - rows[name]).abs().mean())) for name in "abc"]
    assert report.tables["leaderboard"]["predicted", "value"].rows() == expected
    assert "target = cases Use “a”" in get_summary_text(report)
    for name, call in report.calls.items():
        assert_frame_equal(eval(call, {"audit": audit, "pl": pl}), report.tables[name])
    assert 'id="group"' not in audit.report(by=False).to_html()


def test_targets_without_a_common_model_or_of_one_scale():
    frame = build_targets(cases=1000, deaths=10)
    disjoint = frame.with_columns(a=pl.when(pl.col("c").is_null()).then("a"))
    summary = get_summary_text(prm.audit(disjoint, actual="y", predicted=["a", "c"]).report())
    assert "target = cases “a” misses" in summary
    assert "target = deaths “c” misses" in summary
    audit = prm.audit(build_targets(left=10, right=11), actual="y", predicted=["a", "c"])
    assert 'id="group"' not in audit.report().to_html()
    assert 'id="group"' in audit.report(by="target").to_html()


@pytest.mark.parametrize(
    ("by", "message"), [("y", "400 labels"), (pl.col("target"), "one column"), ("x", '"x"')]
)
def test_invalid_by_raises(by, message):
    with pytest.raises(prm.InputError, match=message):
        prm.audit(build_targets(a=1, b=2), actual="y", predicted="a").report(by=by)


def test_invalid_where_raises():
    audit = prm.audit(build_targets(a=1), actual="y", predicted="a")
    for where in ("nothing = 1", "y >", "y + 1"):
        with pytest.raises(prm.InputError, match="no SQL condition"):
            audit.select_rows(where).evaluate()


def test_hub_forecasts_are_ranked_for_each_target():
    roles = {"actual": "observed", "predicted": "predicted", "model": "model"}
    path = get_shared_path("data/covid_quantiles_long.parquet")
    audit = prm.audit(path, **roles, quantile_level="quantile_level", time="target_end_date")
    report = audit.report()
    leader = report.tables["ranking"]["predicted", "value"].row(0)
    assert leader == ("EuroCOVIDhub-ensemble", pytest.approx(41.4, abs=0.05))
    assert "“EuroCOVIDhub-ensemble” scores 17,944" in report.to_html()


def build_years(scale, reference_count=2000):
    rng, years = np.random.default_rng(0), [2025] * reference_count + [2026] * 2000
    frame = pl.DataFrame({"year": years, "shop": rng.choice(list("abcde"), len(years))})
    return frame.with_columns(e=pl.lit(pl.Series(rng.normal(size=len(years)))) * scale)


def report_years(frame):
    return frame.reg.audit(error="e").report("shop", split="year", reference=2025)


def test_errors_that_triple_on_all_rows_are_told_as_everywhere():
    report = report_years(build_years(1 + 2 * (pl.col("year") == 2026)))
    assert "It got worse everywhere" in get_page_text(report, "change")
    assert "overfit" not in get_page_text(report)
    assert "Train" not in get_page_text(report)


def test_effects_add_up_with_a_group_that_the_reference_hardly_has():
    is_new = (pl.row_index() < 4) | (pl.row_index() >= 3600)
    frame = build_years(1 + 3 * is_new).with_columns(
        shop=pl.when(~is_new).then("shop").otherwise(pl.lit("new"))
    )
    table = report_years(frame).tables["change"]
    before, after = (frame.filter(year=year)["e"].abs().mean() for year in (2025, 2026))
    assert table["mix_effect"].sum() + table["rate_effect"].sum() == pytest.approx(after - before)


def test_reference_of_one_row_is_not_disclosed():
    assert report_years(build_years(1, 1)).tables.keys().isdisjoint({"split_gap", "change"})


def test_calibration_states_the_ratio_and_no_gain():
    predicted = np.random.default_rng(0).uniform(1, 2, 500)
    audit = prm.audit(
        pl.DataFrame({"y": 1.35 * predicted, "p": predicted}), actual="y", predicted="p"
    )
    text = get_page_text(audit.report(), "calibration")
    assert "That is 35.0% above, which is more than chance." in text
    assert "could remove" not in text


@pytest.mark.parametrize("name", stories.SCENARIOS)
def test_first_screen_tells_the_planted_story(name):
    assert all(stories.SCENARIOS[name][0](0).values())


def test_wide_range_is_called_too_wide_and_drawn_with_the_worst_series():
    series, step = np.indices((40, 8)).reshape(2, -1)
    y = np.random.default_rng(0).normal(10, 1, len(step))
    frame = pl.DataFrame(
        {"id": series, "cutoff": 0, "t": step + 1, "y": y, "lo": 8.8, "mid": 10.0, "hi": 11.2}
    )
    models = {"p": prm.quantiles({0.3: "lo", 0.5: "mid", 0.7: "hi"})}
    report = prm.audit(
        frame, actual="y", predicted=models, series="id", time="t", cutoff="cutoff"
    ).report()
    assert "It is too wide." in get_page_text(report, "coverage")
    assert report.tables["worst_forecasts"]["low", "high"].unique().rows() == [
        pytest.approx((8.8, 11.2))
    ]
    assert "computed for each series within that horizon" in get_page_text(report, "backtest")


def test_undefined_value_is_not_the_worst_segment():
    frame = pl.DataFrame({"shop": list("abc") * 20, "y": [0, 10, 10] * 20, "p": [1, 11, 15] * 20})
    report = prm.audit(frame, actual="y", predicted="p").report(metric="wape")
    assert "does worst where shop = c" in get_page_text(report, "explorer")


def test_bias_view_names_the_other_model_and_a_biased_segment():
    is_biased = pl.row_index() < 110
    frame = build_errors(100, a=lambda noise: noise + 106 * is_biased, b=lambda noise: noise + 9)
    frame = frame.with_columns(
        day=None, warehouse=pl.when(is_biased).then(pl.lit("Oslo")).otherwise("warehouse")
    )
    summary = get_summary_text(report_errors(frame, metric="bias"))
    assert "for “b”" in summary
    assert "Where warehouse = Oslo (110 rows), bias is 10" in summary


def test_predictions_that_stopped_are_dated():
    frame = build_errors(60, a=lambda noise: noise, b=lambda noise: pl.when(DAY < 50).then(noise))
    audit = frame.with_columns(y=0.0).reg.audit(actual="y", predicted=["a", "b"])
    summary = get_summary_text(audit.report())
    assert "“b” lacks predictions since 2024-02-20: 300 rows." in summary


def test_ended_incident_that_causes_a_tie_is_named():
    factor = 0.8 + 5 * DAY.is_between(40, 44)
    frame = build_errors(100, a=lambda noise: noise, b=lambda noise: noise * factor)
    assert "“b” alone had an incident. Across all rows" in get_summary_text(report_errors(frame))


def test_one_store_of_a_weekly_panel_is_named():
    stores, weeks = np.indices((20, 60)).reshape(2, -1)
    errors = np.random.default_rng(0).normal(size=1200) * (1 + 7 * ((stores == 7) & (weeks >= 48)))
    frame = pl.DataFrame({"store": [f"s{x}" for x in stores], "t": weeks, "e": errors})
    report = frame.reg.audit(error="e", series="store", time="t").report()
    assert "Where store = s7, MAE has been" in get_summary_text(report)


def test_group_under_min_rows_is_left_out():
    frame = build_targets(a=1, b=2).head(201)
    text = get_summary_text(prm.audit(frame, actual="y", predicted="a").report(by="target"))
    assert "Where target = b: Under 10 rows can be scored" in text
