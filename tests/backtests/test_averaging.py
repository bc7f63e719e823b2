"""Metrics that are computed for each series and cutoff, and then averaged."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from benchmarks.scorecard import backtests
from tests.backtests.samples import BACKTEST, compute_window_scores, create_audit
from tests.helpers import match_approx

AUDIT = create_audit()
ERRORS = (BACKTEST["y"] - BACKTEST["a"]).to_numpy()


@pytest.mark.parametrize("ci", [None, 0.95])
def test_metrics_equal_means_over_series_and_cutoffs(ci):
    names = compute_window_scores(BACKTEST, "a").columns
    for row in AUDIT.evaluate("region", metrics=names, ci=ci).to_dicts():
        rows = BACKTEST.filter(region=row["region"])
        expected = compute_window_scores(rows, row["predicted"]).mean().row(0)
        assert [row[name] for name in names] == match_approx(list(expected))
        assert (row["n"], row["n_series"]) == (rows.height, 4)


def test_every_method_reports_averaged_value():
    def compute_expected(rows, model="a"):
        return match_approx(compute_window_scores(rows, model)["rmsse"].mean())

    in_region, is_early = BACKTEST.filter(region="r1"), pl.col("cutoff").dt.month() == 3
    row = AUDIT.compare("b", metric="rmsse").row(0, named=True)
    assert (row["value"], row["n"], row["n_series"]) == (
        compute_expected(BACKTEST),
        len(ERRORS),
        12,
    )
    assert (row["baseline_value"], row["verdict"]) == (compute_expected(BACKTEST, "b"), "better")
    segments = AUDIT.segments("region", metrics="rmsse", ci=0.9).filter(segment="region = r1")
    assert segments["rmsse"][0] == compute_expected(in_region)
    months = AUDIT.over_time("1mo", metrics="rmsse")
    assert months["rmsse"][0] == compute_expected(BACKTEST.filter(pl.col("ds").dt.month() == 3))
    gap = AUDIT.split_gap(is_early, reference=False, metric="rmsse")
    assert gap["value"][0] == compute_expected(BACKTEST.filter(is_early))
    gate = AUDIT.check("rmsse < 100 AND n_series = 12")
    assert (gate["rmsse"][0], gate["passed"][0]) == (compute_expected(BACKTEST), True)
    assert AUDIT.report([]).tables["leaderboard"]["value"][0] == match_approx(
        AUDIT.evaluate()["mase"][0]
    )
    assert AUDIT.diagnose()["rmse"][0] == match_approx(np.sqrt(np.mean(ERRORS**2)))
    assert AUDIT.worst_rows(1)["row"].struct.fields == [*BACKTEST.columns, "horizon"]


def test_worst_segments_reports_averaged_values_of_bad_series():
    is_bad = pl.col("id") == "s3"
    rows = BACKTEST.with_columns(a=pl.col("a") + 9 * is_bad * (pl.col("a") - pl.col("y")))
    row = create_audit(rows, predicted="a").worst_segments(metric="rmsse").row(0, named=True)
    expected = [
        compute_window_scores(rows.filter(x), "a")["rmsse"].mean() for x in (is_bad, ~is_bad)
    ]
    assert row["segment"] == "id = s3"
    assert [row["value"], row["reference_value"]] == match_approx(expected)


def test_ratios_extremes_and_fit_are_pooled():
    y = BACKTEST["y"].to_numpy()
    expected = [
        abs(ERRORS).sum() / y.sum(),
        ERRORS.sum(),
        max(abs(ERRORS)),
        1 - np.mean(ERRORS**2) / y.var(),
    ]
    names = ["wape", "total_error", "max_ae", "r2"]
    assert list(AUDIT.evaluate(metrics=names)[names].row(0)) == match_approx(expected)
    pooled = create_audit(average="rows").evaluate(metrics="rmse")
    assert pooled["rmse", "n_series"].row(0) == (match_approx(np.sqrt(np.mean(ERRORS**2))), 12)


@pytest.mark.parametrize("ci", [None, 0.95])
def test_group_with_one_row_per_window_is_pooled(ci):
    step = pl.col("horizon").clip(upper_bound=2)
    table = AUDIT.evaluate(step, metrics=["rmse", "median_ae"], ci=ci).filter(predicted="a")
    is_first = (BACKTEST["ds"] - BACKTEST["cutoff"]).dt.total_days() == 1
    first, later = ERRORS[is_first], compute_window_scores(BACKTEST.filter(~is_first), "a").mean()
    assert table["rmse"].to_list() == match_approx([np.sqrt(np.mean(first**2)), later["rmse"][0]])
    assert table["median_ae"].to_list() == match_approx(
        [np.median(abs(first)), later["median_ae"][0]]
    )


@pytest.mark.parametrize(("by", "tolerance"), [("horizon", 1e-9), (pl.col("horizon") + 0, 0.25)])
def test_pooled_group_has_interval_of_pooled_rows(by, tolerance):
    averaged, pooled = (
        create_audit(average=average).evaluate(by, metrics="rmse", ci=0.95)
        for average in ("series", "rows")
    )
    assert abs(averaged["rmse_hi"] / pooled["rmse_hi"] - 1).median() <= tolerance


def test_series_weighs_its_total_weight():
    weight, error = pl.col("w"), pl.col("y") - pl.col("a")
    rmse = ((weight * error**2).sum() / weight.sum()).sqrt()
    windows = BACKTEST.group_by("id", "cutoff").agg(weight.sum(), rmse=rmse)
    value = create_audit(weight="w").evaluate(metrics="rmse", ci=0.9)["rmse"][0]
    assert value == match_approx(np.average(windows["rmse"], weights=windows["w"]))


def test_comparison_without_time_is_paired_t_test_over_series():
    rows = BACKTEST.with_columns(cutoff=pl.lit(0))
    scores = [rows.group_by("id").agg(prm.reg(m).against("y").rmse()).sort("id")[m] for m in "ab"]
    audit = rows.drop("ds", "cutoff").reg.audit(actual="y", predicted=["a", "b"], series="id")
    expected = stats.ttest_rel(*scores).confidence_interval(0.95)
    assert list(audit.compare("b", metric="rmse")["diff_lo", "diff_hi"].row(0)) == match_approx(
        list(expected)
    )


def test_time_blocks_within_series_widen_interval_under_shared_shocks():
    rng, (day, store) = np.random.default_rng(0), np.indices((100, 30)).reshape(2, -1)
    errors = rng.normal(size=3000) * np.exp(rng.normal(size=10))[day // 10]
    frame = pl.DataFrame({"day": day, "store": store, "e": errors})
    averaged, pooled = (
        frame.reg.audit(error="e", series="store", time="day", average=average).evaluate(ci=0.95)
        for average in ("series", "rows")
    )
    assert averaged["mae_hi"][0] == match_approx(pooled["mae_hi"][0], 1e-6)
    assert averaged["rmse_hi"][0] == match_approx(pooled["rmse_hi"][0], 0.1)


def test_equal_models_get_few_verdicts_and_gain_is_found():
    scenario = backtests.Scenario(series_count=40)
    audits = (backtests.simulate_audit(scenario, seed) for seed in range(40))
    p_values = pl.concat(audit.compare("a")["p_value"] for audit in audits)
    assert (p_values <= 0.05).mean() <= 0.125
    assert all(backtests.compare_models(backtests.Scenario(), seed, 1.15) for seed in range(2))


def test_repr_states_average_and_dependence():
    assert 'near in time "ds"' in repr(AUDIT)
    assert 'so are rows near in "cutoff"' in repr(AUDIT)
    assert "for each series and cutoff, then averaged" in repr(AUDIT)
    assert "pool the rows" in repr(create_audit(average="rows"))


def test_ratios_of_sums_pool():
    y, other = BACKTEST["y"].to_numpy(), (BACKTEST["y"] - BACKTEST["b"]).to_numpy()
    rmse = np.sqrt(np.mean(ERRORS**2))
    expected = {
        "percent_bias": ERRORS.sum() / y.sum(),
        "relative_mae:b": abs(ERRORS).sum() / abs(other).sum(),
        "relative_rmse:b": rmse / np.sqrt(np.mean(other**2)),
        "nrmse": rmse / y.mean(),
    }
    row = AUDIT.evaluate(metrics=list(expected))[list(expected)].row(0)
    assert list(row) == match_approx(list(expected.values()))
