import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from tests.helpers import build_sample_frame, match_approx
from tests.report.page_text import get_summary_text


def generate_errors(row_count=400, seed=0):
    return np.random.default_rng(seed).normal(size=row_count)


def get_verdict(model, baseline, metric="mae"):
    frame = pl.DataFrame({"y": generate_errors(len(model), 9) * 5}).with_columns(
        model=pl.col("y") - pl.Series(model, nan_to_null=True),
        base=pl.col("y") - pl.Series(baseline),
    )
    audit = frame.reg.audit(actual="y", predicted=["model", "base"])
    return audit.compare("base", metric=metric)["verdict"].item()


def test_compare_matches_paired_t_test_and_benjamini_hochberg():
    frame = build_sample_frame(300, groups=6).with_columns(p=pl.when(pl.col("w") > 0.7).then("p"))
    table = frame.reg.audit(actual="y", predicted=["p", "base"]).compare("base", by="g")
    for row, group in zip(
        table.to_dicts(), frame.drop_nulls().sort("g").partition_by("g"), strict=True
    ):
        test = stats.ttest_rel((group["y"] - group["p"]).abs(), (group["y"] - group["base"]).abs())
        assert row["n"] == group.height
        assert [row["diff_lo"], row["diff_hi"], row["p_value"]] == match_approx(
            [*test.confidence_interval(), test.pvalue], 1e-7
        )
    assert table["q_value"].to_list() == match_approx(
        list(stats.false_discovery_control(table["p_value"]))
    )


def compare_first_row(frame, baseline, **options):
    return frame.reg.audit(**options).compare(baseline).row(0, named=True)


def test_difference_from_daily_effects_is_significant_only_for_independent_rows():
    rng = np.random.default_rng(0)
    day = np.arange(60).repeat(100)
    effects = rng.normal(size=60)
    # The mean difference is 0.1: about 5 standard errors over rows, and under 1 over days.
    difference = 0.1 + (effects - effects.mean())[day] + rng.normal(size=6000)
    frame = pl.DataFrame({"date": pl.Series(day).cast(pl.Date), "a": 20 - difference, "b": 20.0})
    verdicts = [
        compare_first_row(frame, "b", error=["a", "b"], **roles)["verdict"]
        for roles in ({"independent": True}, {"cluster": "date"}, {})
    ]
    assert verdicts == ["better", "unclear", "unclear"]


def test_flights_comparison_matches_statsmodels_intervals(flights):
    detected, by_day, independent_row = (
        compare_first_row(
            flights, "ridge", actual="actual", predicted=["gbm_mae", "ridge"], **roles
        )
        for roles in ({}, {"cluster": "date"}, {"independent": True})
    )
    assert detected["verdict"] == by_day["verdict"] == "unclear"
    assert independent_row["verdict"] == "better"
    rounded = [round(independent_row[name], 3) for name in ("diff", "diff_lo", "diff_hi")]
    assert rounded == [-0.092, -0.131, -0.054]
    assert [by_day["diff_lo"], by_day["diff_hi"]] == pytest.approx([-0.252, 0.067], abs=0.002)


def test_verdict_follows_metric_direction():
    for metric in ("mae", "r2", "within:1"):
        assert get_verdict(generate_errors(), 2 * generate_errors(seed=1), metric) == "better"
        assert get_verdict(2 * generate_errors(), generate_errors(seed=1), metric) == "worse"


def test_bias_verdict_prefers_smaller_magnitude():
    assert get_verdict(generate_errors() + 1, generate_errors(seed=1) - 3, "bias") == "better"
    assert get_verdict(generate_errors() - 3, generate_errors(seed=1) + 1, "bias") == "worse"
    assert get_verdict(generate_errors(), generate_errors() + 2, "bias") == "better"
    assert get_verdict(generate_errors() + 1, generate_errors(seed=1) - 1, "bias") == "unclear"


@pytest.mark.parametrize("metric", ["mae", "rmse", "bias", "r2"])
def test_verdict_is_unclear_for_degenerate_differences(metric):
    assert get_verdict(generate_errors(), generate_errors(), metric) == "unclear"
    assert get_verdict(generate_errors(), generate_errors() * (1 + 1e-15), metric) == "unclear"
    assert get_verdict([1.0], [5.0], metric) == "unclear"
    assert get_verdict([0.1] * 50, [-0.1] * 50, metric) == "unclear"


def test_verdict_is_not_better_for_model_with_null_predictions():
    partial_errors = np.where(np.abs(generate_errors()) > 2, np.nan, generate_errors())
    assert get_verdict(partial_errors, 3 * generate_errors(seed=1)) == "incomplete"
    assert get_verdict(3 * partial_errors, generate_errors(seed=1)) == "worse"


@pytest.mark.parametrize("baseline", ["partial", "full"])
def test_winner_that_skips_rows_is_incomplete_on_either_side(baseline):
    errors = pl.DataFrame({"partial": generate_errors(), "full": 2 * generate_errors(seed=1)})
    errors = errors.with_columns(pl.when(pl.col("partial") < 1).then("partial"))
    audit = errors.reg.audit(error=["partial", "full"])
    assert audit.compare(baseline)["verdict"].item() == "incomplete"
    leaderboard = audit.report(baseline=baseline).tables["leaderboard"]
    assert leaderboard["verdict"].drop_nulls().item() == "incomplete"


def test_rows_that_both_models_skip_do_not_prevent_verdict():
    frame = pl.DataFrame({"y": 0.0, "a": generate_errors(), "b": 2 * generate_errors(seed=1)})
    frame = frame.with_columns(pl.when(pl.int_range(400) >= 50).then(pl.col("a", "b")))
    audit = frame.reg.audit(actual="y", predicted=["a", "b"])
    row = audit.compare("b", metric="mae").row(0, named=True)
    assert row["verdict"] == "better"
    assert row["ratio"] == match_approx(frame["a"].abs().mean() / frame["b"].abs().mean())
    assert "the lead is real" in get_summary_text(audit.report())


def test_wis_comparison_uses_shared_levels():
    frame = build_sample_frame()
    forecasts = {
        "wide": prm.quantiles({0.1: "q10", 0.5: "p", 0.9: "q90"}),
        "median": prm.quantiles({0.5: "base"}),
        "other": prm.quantiles({0.5: "p"}),
    }
    table = frame.reg.audit(actual="y", predicted=forecasts).compare("median")
    assert table["value"].to_list() == match_approx([(frame["y"] - frame["p"]).abs().mean()] * 2)


def test_pinball_scores_matching_quantile():
    frame = pl.DataFrame({"y": [4.0], "low": [6.0], "median": [9.0]})
    audit = frame.reg.audit(actual="y", predicted=prm.quantiles({0.25: "low", 0.5: "median"}))
    assert audit.evaluate(metrics="pinball:0.25")["pinball:0.25"].item() == 1.5
    with pytest.raises(prm.InputError, match=r"needs the quantile 0\.9"):
        audit.evaluate(metrics="pinball:0.9")


def test_split_gap_matches_welch_test():
    frame = pl.DataFrame(
        {
            "e": np.r_[generate_errors(), 2 * generate_errors(90, 1)],
            "s": ["train"] * 400 + ["test"] * 90,
        }
    )
    row = frame.reg.audit(error="e").split_gap("s", metric="mae").row(0, named=True)
    test, train = frame["e"][400:].abs(), frame["e"][:400].abs()
    welch = stats.ttest_ind(test, train, equal_var=False).confidence_interval()
    assert [row["diff_lo"], row["diff_hi"], row["ratio"]] == match_approx(
        [*welch, test.mean() / train.mean()], 1e-7
    )
    assert (row["split"], row["n"], row["verdict"]) == ("test", 90, "worse")


def test_split_gap_is_null_for_group_without_reference_rows():
    frame = pl.DataFrame({"e": generate_errors(90), "s": [0, 1, 1] * 30, "g": ["a", "a", "b"] * 30})
    table = frame.reg.audit(error="e").split_gap("s", reference=0, by="g")
    assert table.select("g", pl.col("diff", "diff_lo").is_null()).rows() == [
        ("a", False, False),
        ("b", True, True),
    ]


@pytest.mark.parametrize(
    ("run_analysis", "message"),
    [
        (lambda audit: audit.compare("ridge"), 'The models are "p", "base"'),
        (lambda audit: audit.split_gap("g"), 'no value "train". Its values are "0", "1", "2"'),
        (lambda audit: audit.compare("p", metric="max_ae"), "max_ae depends on one extreme"),
        (lambda audit: audit.worst_segments(metric="nrmse:range"), "depends on one extreme"),
    ],
)
def test_invalid_argument_error_names_valid_values_or_metric(run_analysis, message):
    with pytest.raises(prm.InputError, match=message):
        run_analysis(build_sample_frame().reg.audit(actual="y", predicted=["p", "base"]))


def test_split_gap_is_not_better_when_large_errors_are_unpredicted():
    frame = pl.DataFrame({"y": generate_errors(), "p": 0.0, "split": ["train", "test"] * 200})
    is_kept = (pl.col("split") == "train") | (pl.col("y").abs() < 0.5)
    audit = frame.with_columns(pl.when(is_kept).then("p")).reg.audit(actual="y", predicted="p")
    row = audit.split_gap("split").row(0, named=True)
    assert (row["diff_hi"] < 0, row["verdict"]) == (True, "incomplete")


def test_mostly_null_date_column_raises_input_error():
    refunded = pl.when(pl.int_range(400) % 5 == 0).then(pl.int_range(400).cast(pl.Date))
    audit = (
        pl.DataFrame({"e": generate_errors()}).with_columns(refunded=refunded).reg.audit(error="e")
    )
    with pytest.raises(prm.InputError, match='"refunded", is mostly null'):
        audit.evaluate(ci=0.95)


@pytest.mark.parametrize("day_count", [1, 5])
def test_few_days_against_long_reference_get_verdict(day_count):
    rng, days = np.random.default_rng(0), np.arange(90).repeat(40)
    is_recent = days >= 90 - day_count
    noise = rng.normal(size=(40, len(days))) * rng.lognormal(0, 0.1, (40, 90))[:, days]
    errors = {"worse": noise[0] * (1 + 2 * is_recent)} | {str(i): x for i, x in enumerate(noise)}
    audit = prm.audit(
        {"day": days, "is_recent": is_recent, **errors}, error=list(errors), time="day"
    )
    table = audit.split_gap("is_recent", reference=False, metric="mae")
    assert table["verdict"][0] == "worse"
    assert (table["diff_lo"] * table["diff_hi"] < 0)[1:].sum() >= 35
