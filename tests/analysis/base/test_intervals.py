import datetime as dt

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

import polars_regmetrics as prm
from benchmarks.scorecard import intervals
from tests.helpers import build_sample_frame, match_approx


def compute_interval(errors, metric, **columns):
    roles = {role: role for role in columns}
    audit = pl.DataFrame({"e": errors, **columns}).reg.audit(error="e", **roles)
    return list(audit.evaluate(metrics={"m": metric}, ci=0.95).select("m_lo", "m_hi").row(0))


def test_interval_of_symmetric_errors_matches_student_t():
    half = np.random.default_rng(0).normal(size=20)
    errors = 3 + np.r_[half, -half]
    assert compute_interval(errors, "bias") == match_approx(
        list(stats.ttest_1samp(errors, 0).confidence_interval()), 1e-7
    )


def test_interval_of_skewed_errors_solves_hall_equation():
    errors = np.random.default_rng(0).lognormal(size=80)
    a = stats.skew(errors) / 3 / 80**0.5
    t = (errors.mean() - np.array(compute_interval(errors, "mae"))) / stats.sem(errors)
    assert list(t + a * t**2 + a**2 * t**3 / 3 + a / 2) == match_approx(
        list(stats.t.ppf([0.975, 0.025], 79)), 1e-6
    )


@pytest.mark.parametrize("success_count", [0, 1, 17, 40])
def test_rate_interval_matches_wilson_interval(success_count):
    errors = [0.0] * success_count + [9.0] * (40 - success_count)
    assert compute_interval(errors, "within:1") == match_approx(
        list(proportion_confint(success_count, 40, method="wilson"))
    )


def test_median_interval_matches_woodruff_interval():
    errors = np.random.default_rng(0).exponential(size=400)
    half = stats.norm.ppf(0.975) * 0.5 / 20
    assert compute_interval(errors, "median_ae") == match_approx(
        list(np.quantile(errors, [0.5 - half, 0.5 + half]))
    )


def test_equal_size_clusters_match_cluster_robust_standard_error():
    rng = np.random.default_rng(0)
    units = np.arange(15).repeat(8)
    a = 10 + rng.normal(size=15)[units] + rng.normal(size=120)
    audit = pl.DataFrame({"a": a, "b": 9.0, "u": units}).reg.audit(error=["a", "b"], cluster="u")
    fit = sm.OLS(a - 9, np.ones(120)).fit(
        cov_type="cluster", cov_kwds={"groups": units}, use_t=True
    )
    for metric, count in (("mae", 2), ("bias", 3)):
        result = audit.compare("b", metric=metric)["diff_lo", "diff_hi", "p_value"].row(0)
        assert list(result[:count]) == match_approx(
            [*fit.conf_int()[0], fit.pvalues[0]][:count], 1e-7
        )


@pytest.mark.parametrize("metric", ["mae", "rmse", "bias", "median_ae", "error_std"])
def test_interval_is_null_for_degenerate_samples(metric):
    errors = np.random.default_rng(0).normal(size=300)
    assert compute_interval([1.5], metric) == [None, None]
    assert compute_interval([0.1] * 300, metric) == [None, None]
    assert compute_interval([0.1] * 300, metric, cluster=np.arange(300) % 20) == [None, None]
    assert compute_interval(errors, metric, cluster=[1] * 300) == [None, None]
    assert compute_interval(errors, metric, time=[dt.date(2024, 1, 1)] * 300) == [None, None]
    assert compute_interval(errors, metric, weight=[1e9] + [1.0] * 299) == [None, None]
    assert compute_interval(np.r_[errors, np.nan], metric) == [None, None]


def test_interval_is_null_for_maximum_and_extreme_quantile():
    errors = np.arange(30.0)
    assert (
        compute_interval(errors, "max_ae")
        == compute_interval(errors, "quantile_ae:0.99")
        == [None, None]
    )


def test_interval_with_cluster_and_time_contains_both_intervals():
    rng = np.random.default_rng(0)
    units = {"cluster": rng.integers(0, 12, 600), "time": np.arange(600)}
    errors = rng.normal(size=600) + rng.normal(size=12)[units["cluster"]]
    lower_bounds, upper_bounds = zip(
        *(compute_interval(errors, "bias", **{role: units[role]}) for role in units), strict=True
    )
    low, high = compute_interval(errors, "bias", **units)
    assert low <= min(lower_bounds) + 1e-9
    assert high >= max(upper_bounds) - 1e-9


def test_two_way_interval_matches_two_way_cluster_robust_variance():
    rng, (clusters, steps) = np.random.default_rng(1), np.indices((12, 30)).reshape(2, -1)
    # Alternating effects have a negative correlation, which the variance takes as none.
    block_effects = (-1.0) ** np.arange(30) * rng.uniform(0.8, 1.2, 30)
    a = 20 + rng.normal(size=12)[clusters] + block_effects[steps] + rng.normal(size=360)
    frame = pl.DataFrame({"a": a, "b": 9.0, "c": clusters, "t": steps})
    row = prm.audit(frame, error=["a", "b"], cluster="c", time="t").compare("b").row(0, named=True)
    fit = sm.OLS(a, np.ones(360)).fit(
        cov_type="cluster", cov_kwds={"groups": np.c_[clusters, steps]}
    )
    critical_value = (row["diff_hi"] - row["diff"]) / fit.bse[0]
    assert stats.t.ppf(0.975, 11 + 29) <= critical_value <= stats.t.ppf(0.975, 11)


def test_single_varying_date_column_is_detected_as_time():
    days = dt.date(2024, 1, 1) + pl.duration(days=pl.int_range(600) // 5)
    frame = build_sample_frame(600).with_columns(day=days, loaded=dt.date(2025, 1, 1))

    def compute_upper_bound(rows, **roles):
        return round(rows.reg.audit(error="p", **roles).evaluate(ci=0.95)["mae_hi"].item(), 6)

    assert '"day"' in repr(frame.reg.audit(error="p"))
    assert "independent" in repr(frame.reg.audit(error="p", independent=True))
    assert (
        compute_upper_bound(frame)
        == compute_upper_bound(frame, time="day")
        != compute_upper_bound(frame, independent=True)
    )
    assert compute_upper_bound(
        frame.with_columns(pl.col("day").cast(pl.Datetime("ns")))
    ) == compute_upper_bound(frame)
    two_date_frame = frame.with_columns(loaded=days)
    assert two_date_frame.reg.audit(error="p").evaluate().height == 1
    with pytest.raises(prm.InputError, match='several date columns: "day", "loaded"'):
        compute_upper_bound(two_date_frame)


@pytest.mark.parametrize("scenario", [intervals.SCENARIOS[i] for i in (0, 5, 9, 12, 13)], ids=str)
def test_intervals_reach_nominal_coverage_and_false_positive_rate(scenario):
    shares = intervals.measure_coverage(scenario, run_count=400)
    _, audit = intervals.simulate_audit(scenario, 400, seed=1)
    for metric in ("mae", "rmse", "bias"):
        assert (audit.compare("a", by="run", metric=metric)["p_value"] <= 0.05).sum() <= 36
    for name, share in shares.items():
        assert 0.89 <= share <= 0.995, name
