"""What the report's first screen says."""

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import build_sample_frame, build_synthetic_flights, get_shared_path, match_approx
from tests.report.cases import build_flights_report, get_case_report
from tests.report.page_text import get_page_text, get_summary_text


def summarize_errors(errors, **options):
    return get_summary_text(
        pl.DataFrame(errors).reg.audit(error=list(errors)).report([], **options)
    )


def test_summary_states_injected_effects_and_row_counts():
    report = get_case_report("every section")
    test_rows = build_synthetic_flights().filter(split="test")
    scored = test_rows.drop_nulls("actual")
    errors = [(scored["actual"] - scored[name]).abs() for name in ("ridge", "gbm_mae", "gbm")]
    summary = get_summary_text(report)
    for text in [
        f"“ridge” scores {errors[0].mean():#.3g}",
        f"Average miss {errors[0].mean():#.3g} min",
        f"Worst tenth of misses {errors[0].quantile(0.9, 'linear'):#.3g} min or more",
        "Where distance >= 2000",
        "Across all rows, bias has been ",
        f"{scored.height:,} of 12,000 rows were used",
        f"{test_rows.height - scored.height} have no actual",
        "Rows that are close in “date” may go wrong together",
    ]:
        assert text in summary
    values = report.tables["leaderboard"]["value"].to_list()
    assert values == match_approx([error.mean() for error in errors])


def test_flights_report_states_reference_values(all_flights):
    report = build_flights_report(all_flights)
    summary = get_summary_text(report)
    for text in [
        "The data cannot separate “gbm_mae”, “ridge” and “gbm”.",
        "The best guess is “gbm_mae”.",
        "“ridge” leads instead",
        "Where dep_delay >= ",
        "Where distance >= ",
        "2.23 min too low",
        "109,619 of 131,866 rows were used",
        "2,247 have no actual",
    ]:
        assert text in summary
    assert "dep_delay >= -1 (" not in summary
    for number in ("81.12%", "39.69"):
        assert number in get_page_text(report)
    assert report.tables["leaderboard"]["value"].to_list() == match_approx(
        [12.066056, 12.158391, 12.214888], 1e-7
    )
    assert len(report.to_html().encode()) < 2_000_000


_RNG = np.random.default_rng(0)
_A, _B, _C = _RNG.normal(size=(3, 2000))


@pytest.mark.parametrize(
    ("errors", "baseline", "expected"),
    [
        ({"a": _A, "b": 2 * _B}, None, "Use “a”: it has the best MAE, and the lead is real."),
        ({"a": _A, "b": 2 * _B}, "a", "Keep “a”: it has the best MAE"),
        ({"a": _A, "b": _A, "c": 2 * _C}, None, "“a” and “b” tie for the lead"),
        ({"a": _A, "b": 0.999 * _A[::-1]}, None, "The data cannot separate “b” and “a”."),
        ({"a": _A, "b": 0.999 * _A[::-1]}, "a", "Keep “a”: no other model is shown to be better."),
        ({"a": _A, "b": 0.999 * _A[::-1]}, "a", "Size of the error: a"),
        ({"a": _A, "b": 0.999 * _A[::-1], "c": 2 * _C}, None, "Use “b” or “a”: the data cannot"),
        ({"a": _A, "b": _A / 2 + 20 * (np.arange(2000) < 20)}, None, "“a” leads instead, by more"),
        ({"a": _A - _A.mean() + 1.63}, None, "1.63 too low On average, and by more than chance"),
        ({"a": _A - _A.mean() - 0.01}, None, "too high On average, which could be chance"),
    ],
)
def test_decision_follows_evidence(errors, baseline, expected):
    assert expected in summarize_errors(errors, baseline=baseline)


def test_verdict_that_contradicts_its_interval_says_why():
    noise = (_B - _B.mean()) / _B.std()
    # The t statistic is 2.2 for "b", and 0 for the others.
    errors = {"a": 10 + _A / 9, "b": 10 + _A / 9 + noise + 2.2 / 2000**0.5}
    errors |= {f"c{i}": 10 + _A / 9 + np.roll(noise, i) for i in range(4)}
    report = pl.DataFrame(errors).reg.audit(error=list(errors)).report([], baseline="a")
    row = report.tables["leaderboard"].filter(predicted="b").row(0, named=True)
    assert (row["verdict"], row["diff_lo"] > 0) == ("unclear", True)
    assert "unclear after allowing for 5 comparisons" in get_page_text(report, "models")


def test_unpredicted_rows_are_counted_and_prevent_significant_verdict():
    report = get_case_report("NaN predictions")
    summary = get_summary_text(report)
    assert "“p” has no prediction for 2 rows and a NaN or infinite prediction for 40" in summary
    assert "not established" in summary
    assert report.tables["metrics"]["n"].to_list() == [1958, 1958]
    assert report.tables["rows"]["n"].sum() == 2000


def test_group_that_one_model_lacks_is_named():
    frame = build_sample_frame(900).with_columns(target=pl.format("target {}", "g"))
    frame = frame.drop("g").with_columns(base=pl.when(pl.col("target") != "target 1").then("base"))
    summary = get_summary_text(frame.reg.audit(actual="y", predicted=["p", "base"]).report())
    assert "says nothing about the rows where target is “target 1”" in summary


def test_relative_metric_leads_where_scales_differ():
    frame = build_sample_frame(3000, groups=4).with_columns(pl.col("y", "p") * 10 ** pl.col("g"))
    report = frame.reg.audit(actual="y", predicted="p").report("g")
    wape = (frame["y"] - frame["p"]).abs().sum() / frame["y"].sum()
    assert f"“p” misses by {wape:.1%} of the actuals." in get_summary_text(report)
    assert report.tables["worst_segments"].is_empty()
    scaled = frame.reg.audit(actual="y", predicted="p").report([], metric="mase:scale")
    assert "Judged by MASE, the average miss as a multiple" in get_summary_text(scaled)
    assert "mase:scale" not in get_page_text(scaled)


def test_quantile_forecasts_lead_with_wis_and_coverage_and_name_pooled_models():
    frame = pl.read_parquet(get_shared_path("data/covid_quantiles.parquet"))
    forecast = prm.quantiles({0.05: "q0.05", 0.5: "q0.5", 0.95: "q0.95"})
    report = frame.reg.audit(actual="observed", predicted=forecast).report()
    summary = get_summary_text(report)
    covered = frame.select(pl.col("observed").is_between("q0.05", "q0.95").mean()).item()
    assert summary.startswith("Judged by WIS")
    assert f"Actuals in its 90% range {covered:.1%}" in summary
    assert "These rows mix 4 models" in summary
    assert not report.tables["segments"]["column"].str.starts_with("q0.").any()


def test_many_models_are_ranked_and_leaders_are_detailed():
    errors = {f"m{index}": (30 - index) * np.roll(_A[:300], index) for index in range(20)}
    report = pl.DataFrame(errors).reg.audit(error=list(errors)).report([])
    assert "All 20 models are ranked. The 12 leading ones" in get_summary_text(report)
    assert report.tables["leaderboard"]["predicted"].to_list() == list(errors)[::-1]
    assert len({*report.tables["qq"]["predicted"]}) == 12
    assert {*report.tables["qq"]["predicted"]} >= {*list(errors)[-10:]}


def test_rising_error_is_stated_in_observed_values():
    time = np.arange(2000) // 20
    frame = pl.DataFrame({"t": time, "e": _A * np.exp(time / 20)})
    report = frame.reg.audit(error="e", time="t").report([])
    changes = report.tables["trends"].filter(metric="mae")
    assert changes.height
    assert changes.select(pl.min_horizontal("value", "reference_value").min()).item() > 0
    assert "Across all rows, MAE has been" in get_summary_text(report)


def test_summary_and_log_report_too_few_sampling_units(caplog):
    audit = (
        build_sample_frame(400)
        .with_columns(day=(pl.int_range(400) % 2).cast(pl.Date))
        .reg.audit(error="p")
    )
    assert 'Nothing can be tested: rows that share a "day"' in get_summary_text(audit.report("g"))
    caplog.clear()
    assert audit.worst_segments("g").is_empty()
    assert "Nothing can be tested" in caplog.text


def test_summary_reports_majority_segment_with_larger_errors():
    frame = build_sample_frame(3000).with_columns(
        web=pl.col("g") > 0, e=(pl.col("y") - 25) * (1 + (pl.col("g") > 0))
    )
    assert "Where web is true, which is most rows" in get_summary_text(
        frame.reg.audit(error="e").report("web")
    )


def test_summary_reports_dominant_outlier_and_constant_bias():
    assert "carries 100% of the squared error of “p”" in get_summary_text(
        get_case_report("extreme outlier")
    )
    offset = build_sample_frame().select(e=pl.col("w") + 10).reg.audit(error="e")
    assert "steady bias" in get_page_text(offset.report())


def test_trend_across_few_consecutive_clusters_is_not_significant():
    rng, row = np.random.default_rng(0), np.arange(1200)
    frame = pl.DataFrame({"c": row // 300, "day": pl.Series(row // 10).cast(pl.Date)})
    frame = frame.with_columns(e=row // 300 + rng.normal(size=1200))
    is_significant = [
        frame.reg.audit(error="e", **roles).report([]).tables["trends"]["q_value"].lt(0.05).any()
        for roles in ({}, {"cluster": "c"}, {"cluster": pl.int_range(1200) // 20})
    ]
    assert is_significant == [True, False, True]
