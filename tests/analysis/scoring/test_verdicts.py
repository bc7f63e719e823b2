"""Verdicts agree with their intervals, and find large effects."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from benchmarks.scorecard import explanations, intervals, panels
from tests.helpers import match_approx

ROLES = [{"independent": True}, {}, {"cluster": "store"}, {"cluster": False}]
PANEL = panels.generate_panel(panels.Panel(12, 28, 0.1, 0.1, 1, items_per_store=40), seed=0)


@pytest.mark.parametrize("roles", ROLES)
@pytest.mark.parametrize("metric", ["mae", "rmse", "median_ae"])
def test_p_value_agrees_with_interval_of_ratio(roles, metric):
    audit = prm.audit(PANEL, error={"a": "a", "b": pl.col("b") * 1.2}, **roles)
    table = audit.compare("a", by="item", metric=metric)
    assert ((table["ratio_lo"] > 1) | (table["ratio_hi"] < 1)).equals(table["p_value"] < 0.05)
    assert table.select(
        pl.col("ratio").is_between("ratio_lo", "ratio_hi").all(ignore_nulls=False)
    ).item()


@pytest.mark.parametrize("roles", ROLES)
@pytest.mark.parametrize("split", panels.SPLITS)
def test_interval_of_split_ends_at_1_at_the_level_of_its_q_value(roles, split):
    frame = panels.split_panel(panels.Panel(12, 28, 0.1, 0.1, 1), split, 0, 1.3)
    audit = prm.audit(frame, error="a", **roles)
    q_value = audit.split_gap("split", reference=False)["q_value"].item()
    bounds = audit.split_gap("split", reference=False, ci=1 - q_value)["ratio_lo", "ratio_hi"].row(
        0
    )
    assert min(bounds, key=lambda bound: abs(bound - 1)) == match_approx(1, 1e-6)


def test_bounds_of_ratio_solve_the_paired_t_test():
    a, b = np.random.default_rng(0).exponential(size=(2, 50))
    table = prm.audit({"a": a, "b": a / 2 + b}, error=["a", "b"]).compare("a")
    for bound in table["ratio_lo", "ratio_hi"].row(0):
        assert stats.ttest_rel(a / 2 + b, bound * a).pvalue == match_approx(0.05, 1e-7)


def test_metric_with_a_target_has_no_ratio():
    table = prm.audit(PANEL, error=["a", "b"]).compare("a", metric="bias")
    assert table["ratio_lo", "ratio_hi"].row(0) == (None, None)


def test_exact_multiple_gets_verdict_despite_dominant_series():
    frame = panels.generate_panel(panels.Panel(20, 20, store_size_std=4), seed=0)
    table = prm.audit(frame, error={"a": "a", "b": pl.col("a") * 1.1}).compare("a")
    assert table["verdict"].item() == "worse"


@pytest.mark.parametrize("split", panels.SPLITS)
@pytest.mark.parametrize("name", ["14 days, AR(1) 0.6", "300 days, AR(1) 0.6"])
def test_tenfold_split_is_found(name, split):
    assert all(panels.compare_splits(panels.DAYS[name], split, seed, 10)[0] for seed in range(3))


def test_tenfold_difference_in_one_of_two_weeks_is_found():
    frame = panels.generate_panel(panels.DAYS["14 days, AR(1) 0.6"], seed=0)
    frame = frame.with_columns(is_late=panels.SPLITS["second half"])
    audit = prm.audit(frame, error={"a": "a", "b": pl.col("b") * (1 + 9 * pl.col("is_late"))})
    assert audit.compare("a", by="is_late")["verdict"].to_list() == ["unclear", "worse"]


def test_interval_covers_with_dominant_clusters():
    assert min(intervals.measure_dominant_coverage(30, 1.5, 500, seed=0).values()) >= 0.9


def test_default_search_finds_wrong_rate_of_sparse_counts():
    claims = explanations.generate_claims(0, factor=1.6, intercept=-3.5)
    first = prm.audit(claims, actual="y", predicted="p").worst_segments().row(0, named=True)
    assert (first["segment"], first["metric"]) == ("region = 4", "actual_to_expected")


def test_models_without_shared_rows_are_referred_to_split_gap(caplog):
    frame = pl.DataFrame({"a": [1.0, None] * 5, "b": [None, 2.0] * 5})
    assert prm.audit(frame, error=["a", "b"]).compare("a")["n"].item() == 0
    assert "split_gap" in caplog.text
