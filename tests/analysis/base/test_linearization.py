"""Intervals and tests of metrics that are not formulas over sums."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from benchmarks.scorecard.explanations import generate_houses, generate_valuations, measure_metric
from tests.helpers import EVERY_METRIC, build_sample_frame, for_each_weight, get_model, match_approx

FRAME = build_sample_frame(400, groups=2)


@prm.metric(best="high")
def top_share(rows):
    quantile = rows.rank(rows.predicted) / rows.sum(pl.lit(1.0))
    return rows.mean(quantile**2 * rows.actual) / rows.mean(rows.actual)


@for_each_weight
@pytest.mark.parametrize("metric", ["gini", "spearman", "cod", "prb", "d2_pinball:0.7", top_share])
def test_paired_standard_error_matches_jackknife(metric, weight):
    frame = FRAME[:150]
    samples = frame.with_row_index().join(pl.DataFrame({"omitted": range(150)}), how="cross")
    samples = samples.filter(pl.col("index") != pl.col("omitted"))
    audit, replicated = (
        rows.reg.audit(actual="y", predicted=["p", "base"], weight=weight)
        for rows in (frame, samples)
    )
    values = replicated.evaluate("omitted", metrics={"v": metric})["v"].to_numpy()
    row = audit.compare("base", metric=metric).row(0, named=True)
    error = (row["diff_hi"] - row["diff"]) / stats.t.ppf(0.975, 149)
    assert error == pytest.approx(np.std(values[::2] - values[1::2]) * 149**0.5, rel=0.06)


@pytest.mark.parametrize("metric", ["median_ape", "gini", "cod"])
def test_clustered_interval_covers_and_gives_few_false_verdicts(metric, monkeypatch):
    monkeypatch.setattr("benchmarks.scorecard.explanations.POPULATION_SIZE", 200_000)
    coverage, false_share = measure_metric(metric, 250, 300, 10)
    assert coverage >= 0.9
    assert false_share <= 0.08


@pytest.mark.parametrize(
    "metric",
    [m for m in EVERY_METRIC if m.kind not in ("sums", "extremes") and get_model(m) == "p"],
    ids=lambda metric: metric.name,
)
def test_comparisons_report_exact_values(metric):
    audit = FRAME.reg.audit(actual="y", predicted=["p", "base"])
    values = audit.evaluate("g", metrics={"v": metric})["v"].to_list()
    compared = audit.compare("base", by="g", metric=metric)
    assert compared["value", "baseline_value"].to_numpy().ravel().tolist() == match_approx(values)
    assert compared["p_value"].null_count() == 0
    gaps = audit.split_gap("g", reference=0, metric=metric)
    assert [*gaps["reference_value"], *gaps["value"]] == match_approx(values)


def test_tied_medians_that_differ_get_verdict():
    rng = np.random.default_rng(0)
    errors = {name: rng.poisson(mean, 5000) for name, mean in {"a": 1.2, "b": 3.2}.items()}
    table = prm.audit(errors, error=["a", "b"]).compare("b", metric="median_ae")
    assert table["diff", "verdict"].row(0) == (-2, "better")


def test_small_group_has_value_but_no_test():
    table = FRAME[:3].reg.audit(error=["p", "base"]).compare("base", metric="median_ae")
    assert table["value", "p_value", "verdict"].row(0) == (FRAME["p"][:3].median(), None, "unclear")


@pytest.mark.parametrize("metric", ["median_ape", "cod", "gini"])
def test_rank_models_puts_noisy_model_last(metric):
    frame = generate_valuations(0, 1, 2000).with_columns(c=pl.col("a") ** 2 / pl.col("b"))
    table = frame.reg.audit(actual="y", predicted=["c", "a", "b"]).rank_models(metric)
    assert table["predicted", "in_best_set"].row(-1) == ("c", False)


@pytest.mark.parametrize("metric", ["median_ape", "cod"])
def test_segment_search_reports_exact_values(metric):
    frame = generate_houses(0)
    audit = prm.audit(frame.lazy(), actual="y", predicted="p")
    expected = audit.evaluate(pl.col("area") == "n0", metrics=metric)[metric].to_list()
    row = audit.worst_segments(metric=metric).row(0, named=True)
    assert row["segment"] == "area = n0"
    assert [row["reference_value"], row["value"]] == match_approx(expected)


def test_segment_with_shifted_but_equally_dispersed_ratios_is_not_worse_in_cod():
    frame = generate_houses(1, bad_error=0.08)
    frame = frame.with_columns(pl.col("p") * pl.when(area="n3").then(1.3).otherwise(1))
    assert prm.audit(frame, actual="y", predicted="p").worst_segments(metric="cod").is_empty()


def test_report_and_changes_take_median():
    frame = generate_houses(0, 3000).with_columns(
        day=dt.date(2026, 1, 1) + pl.duration(days=pl.int_range(3000) // 30)
    )
    is_late = pl.col("day") >= dt.date(2026, 3, 12)
    frame = frame.with_columns(pl.col("p") * pl.when(is_late).then(1.3).otherwise(1))
    audit = prm.audit(frame, actual="y", predicted="p")
    expected = audit.evaluate(is_late, metrics="median_ape")["median_ape"].to_list()
    (row,) = (
        audit.report(metric="median_ape").tables["trends"].filter(metric="median_ape").to_dicts()
    )
    assert (row["kind"], row["start"]) == ("step", dt.date(2026, 3, 12))
    assert [row["reference_value"], row["value"]] == match_approx(expected)


def test_metric_that_bypasses_reducers_is_refused():
    @prm.metric
    def step_size(rows):
        return rows.mean(rows.error.diff().abs())

    with pytest.raises(prm.InputError, match="combines rows without the reducers"):
        FRAME.reg.audit(error=["p", "base"]).compare("p", metric=step_size)
