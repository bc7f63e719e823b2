import math

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from tests.helpers import match_approx

RNG = np.random.default_rng(0)
LIGHT_TAILED, HEAVY_TAILED = RNG.uniform(-1, 1, 500), RNG.standard_t(2, 500)
SYMMETRIC, SKEWED = RNG.normal(size=500), RNG.lognormal(size=500)


def get_diagnosis(y, errors, **options):
    audit = pl.DataFrame({"y": y, "p": y - errors}).reg.audit(actual="y", predicted="p")
    return audit.diagnose(**options).row(0, named=True)


def test_diagnose_statistics_match_numpy_and_scipy():
    row, absolute_errors = get_diagnosis(SKEWED, HEAVY_TAILED), np.sort(np.abs(HEAVY_TAILED))
    expected = {
        "rmse_over_mae": np.sqrt((absolute_errors**2).mean()) / absolute_errors.mean(),
        "p95_ae": np.quantile(absolute_errors, 0.95),
        "outlier_rate": (absolute_errors > 3 * HEAVY_TAILED.std()).mean(),
        "top10_share_mse": (absolute_errors[-50:] ** 2).sum() / (absolute_errors**2).sum(),
        "top10_share_mae": absolute_errors[-50:].sum() / absolute_errors.sum(),
        "error_kurtosis": stats.kurtosis(HEAVY_TAILED),
        "actual_skew": stats.skew(SKEWED),
    }
    assert [row[name] for name in expected] == match_approx(list(expected.values()))
    assert f"{100 * expected['top10_share_mse']:.1f}%" in row["reasons"][0]


@pytest.mark.parametrize(
    ("y", "errors", "options", "recommended", "expected_text"),
    [
        (
            SKEWED,
            HEAVY_TAILED,
            {"large_errors_catastrophic": True, "outliers_are_noise": True},
            "rmse",
            "catastrophic",
        ),
        (SYMMETRIC, HEAVY_TAILED, {"outliers_are_noise": True}, "mae", "Huber"),
        (SKEWED, HEAVY_TAILED, {"outliers_are_noise": False}, "rmse", "real"),
        (SKEWED, HEAVY_TAILED, {}, "both", "Are the large errors real"),
        (SKEWED, LIGHT_TAILED, {"outliers_are_noise": False}, "mae", "skewed"),
        (SYMMETRIC, LIGHT_TAILED, {"needs_plain_units": True}, "mae", "units"),
        (SYMMETRIC, LIGHT_TAILED, {}, "rmse", "MAE and RMSE"),
        (SYMMETRIC, LIGHT_TAILED * 0, {}, "rmse", "MAE and RMSE"),
        (SYMMETRIC, LIGHT_TAILED * math.nan, {}, None, "NaN"),
    ],
)
def test_diagnose_applies_recommendation_rules_in_priority_order(
    y, errors, options, recommended, expected_text
):
    row = get_diagnosis(y, errors, **options)
    assert row["recommended"] == recommended
    assert expected_text in row["reasons"][-1]


def test_diagnose_accepts_errors_without_actuals():
    row = pl.DataFrame({"e": HEAVY_TAILED}).reg.audit(error="e").diagnose().row(0, named=True)
    assert (row["actual_skew"], row["recommended"]) == (None, "both")


def test_worst_rows_returns_largest_scored_errors_with_nan_first():
    frame = pl.DataFrame(
        {"id": range(6), "e": [3, -5, None, math.nan, 5, 99], "w": [1, 1, 1, 1, 1, 0]}, strict=False
    )
    table = frame.reg.audit(error="e", weight="w").worst_rows(3)
    assert table.columns == ["predicted", "error", "row"]
    assert table["row"].struct["id"].to_list() == [3, 1, 4]


@pytest.mark.parametrize(
    ("draw_actuals", "expected", "reason"),
    [
        (lambda rng, p: rng.poisson(p), "poisson_deviance", "are counts"),
        (lambda rng, p: rng.poisson(40 * p) / 40, "both", "real, or noise"),
        (lambda rng, p: rng.gamma(rng.poisson(p), 1), "tweedie_deviance:1.5", "zero-inflated"),
        (
            lambda rng, p: rng.poisson(4 * p) * (rng.random(len(p)) < 0.25),
            "tweedie_deviance:1.5",
            "zero-inflated",
        ),
        (lambda rng, p: p * rng.lognormal(0, 0.2, len(p)), "mape", "multiplicative"),
    ],
)
def test_error_family_is_recognised(draw_actuals, expected, reason):
    rng = np.random.default_rng(0)
    p = rng.lognormal(0, 0.8, 4000)
    row = prm.audit(actual=draw_actuals(rng, p), predicted=p).diagnose().row(0, named=True)
    assert row["recommended"] == expected
    assert reason in row["reasons"][-1]
