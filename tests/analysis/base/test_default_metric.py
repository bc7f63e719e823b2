"""The metric that an analysis chooses, and actuals that are mostly zero."""

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from benchmarks.scorecard import small_groups
from tests.helpers import FORECAST, build_sample_frame
from tests.report.page_text import get_summary_text


def list_default_metrics(audit, baseline):
    return {
        audit.compare(baseline)["metric"][0],
        *audit.worst_segments("g")["metric"].replace("actual_to_expected", "rmse"),
        *audit.report("g").tables["metrics"].columns[4:5],
    }


@pytest.mark.parametrize(("zero_count", "expected"), [(299, "mae"), (300, "rmse")])
def test_default_is_rmse_from_half_of_actuals_zero(zero_count, expected):
    frame = build_sample_frame(600).with_columns(
        y=pl.when(pl.int_range(600) < zero_count).then(0).otherwise("y"),
        p=pl.col("p") + 99 * (pl.col("g") == 1),
    )
    audit = prm.audit(frame.lazy(), actual="y", predicted=["p", "base"])
    assert list_default_metrics(audit, "base") == {expected}


def test_unpredicted_zeros_do_not_change_default():
    frame = pl.concat([build_sample_frame(), pl.DataFrame({"y": [0.0] * 99})], how="diagonal")
    assert prm.audit(frame, actual="y", predicted=["p", "base"]).compare("p")["metric"][0] == "mae"


def test_default_is_wis_for_quantile_forecasts():
    forecasts = {"a": prm.quantiles(FORECAST), "b": prm.quantiles(FORECAST | {0.5: "base"})}
    audit = prm.audit(build_sample_frame(600), actual="y", predicted=forecasts)
    assert list_default_metrics(audit, "b") == {"wis"}


def test_true_model_leads_report_on_claims():
    rng = np.random.default_rng(0)
    rate = rng.gamma(2, 0.1, 20_000)
    frame = pl.DataFrame({"y": rng.poisson(rate), "zero": 0.0, "true": rate})
    page = get_summary_text(prm.audit(frame, actual="y", predicted=["zero", "true"]).report())
    assert "Use “true”: it has the best RMSE, and the lead is real." in page
    assert "MAE would reward predicting 0" in page


def test_intervals_cover_groups_with_few_events():
    assert min(small_groups.measure_sparse_coverage(500).values()) >= 0.9


def test_group_without_events_has_interval_only_if_many_were_predicted():
    rng = np.random.default_rng(0)
    rates = np.repeat([0.05, 2.0, 0.3], 40) * rng.uniform(0.8, 1.2, 120)
    actual = np.r_[np.zeros(80), rng.poisson(0.3, 40)]
    frame = pl.DataFrame({"g": np.arange(120) // 40, "y": actual, "p": rates})
    table = prm.audit(frame, actual="y", predicted="p").evaluate("g", metrics="bias", ci=0.95)
    assert table["bias_hi"].is_null().to_list() == [True, False, False]
