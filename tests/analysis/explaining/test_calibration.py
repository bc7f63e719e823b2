"""`compute_calibration` and `decompose_score`."""

import math

import numpy as np
import polars as pl
import pytest
from scipy import optimize, sparse, stats
from sklearn import metrics as sk
from sklearn.isotonic import IsotonicRegression

import polars_regmetrics as prm
from polars_regmetrics._analysis.explaining import compute_calibration
from polars_regmetrics._inference.isotonic import sort_columns
from polars_regmetrics._report.sections import calibration
from tests.helpers import build_sample_frame, for_each_weight, match_approx, replace_values

PARTS = ["score", "miscalibration", "discrimination", "uncertainty"]
FRAME = build_sample_frame(600)
TIED_FRAME = FRAME[:150].with_columns((pl.col("p") / 3).round() * 3, pl.col("y").round())


def create_audit(frame, weight=None, predicted="p"):
    return frame.reg.audit(actual="y", predicted=predicted, weight=weight)


def test_bins_match_deciles_and_student_interval():
    table = create_audit(FRAME).compute_calibration()
    y, p = (FRAME.sort("p")[name].to_numpy().reshape(10, 60) for name in "yp")
    assert table["bin", "n", "weight"].rows() == [(k, 60, 60.0) for k in range(1, 11)]
    assert table["mean_actual"].to_list() == match_approx(y.mean(axis=1).tolist())
    assert table["mean_predicted"].to_list() == match_approx(p.mean(axis=1).tolist())
    widths = 2 * stats.t.ppf(0.975, 59) * stats.sem(y, axis=1)
    assert list(table["mean_actual_hi"] - table["mean_actual_lo"]) == pytest.approx(
        widths, rel=0.02
    )


def test_bins_hold_equal_weight():
    frame = FRAME.with_columns(w=pl.col("p") ** 3)
    weights = create_audit(frame, "w").compute_calibration(bin_count=4)["weight"]
    assert weights.to_list() == pytest.approx([frame["w"].sum() / 4] * 4, abs=frame["w"].max())


@pytest.mark.parametrize("counts", [(30, 70), (95, 5), (5, 95), (10, 80, 10), (100,)])
@pytest.mark.parametrize("bin_count", [10, 3])
def test_ties_stay_together_and_apart_from_other_values(counts, bin_count):
    frame = pl.DataFrame({"p": np.arange(len(counts)).repeat(counts), "y": 0})
    table = create_audit(frame).compute_calibration(bin_count=bin_count)
    assert table["bin", "mean_predicted", "n"].rows() == [
        (i + 1, i, n) for i, n in enumerate(counts)
    ]


@pytest.mark.parametrize("max_table_size", [2**22, 0])
def test_each_group_has_own_bins(max_table_size, monkeypatch):
    monkeypatch.setattr(compute_calibration, "_MAX_TABLE_SIZE", max_table_size)
    frame = replace_values(FRAME, ["g"], list(range(40)), None).with_columns(h=pl.col("w") > 1)
    frame = replace_values(frame.with_columns(pl.col("p") + 50 * pl.col("h")), ["y"], [0], None)
    table = create_audit(frame, "w").compute_calibration(["g", "h"], bin_count=3)
    for key, rows in frame.group_by("g", "h"):
        own = table.filter(pl.col("g").eq_missing(key[0]), h=key[1]).drop("g", "h")
        expected = create_audit(rows, "w").compute_calibration(bin_count=3)
        assert own.row(1)[1:] == pytest.approx(expected.row(1)[1:])


def test_double_lift_is_cut_on_ratio_of_shared_rows():
    frame = replace_values(FRAME, ["base"], list(range(100)), None)
    table = create_audit(frame, None, ["p", "base"]).compute_calibration(
        baseline="base", bin_count=5
    )
    rows = FRAME[100:].sort(pl.col("p") / pl.col("base"))
    assert table["predicted"].unique().to_list() == ["p"]
    for column, name in {"mean_baseline": "base", "mean_actual": "y"}.items():
        expected = rows[name].to_numpy().reshape(5, -1).mean(axis=1)
        assert table[column].to_list() == match_approx(expected.tolist())


def test_mse_matches_published_parts():
    frame = pl.DataFrame({"y": [0, 0, 0, 1, 1, 1], "p": [0.4, 0.3, 0.2, 0.1, 0.5, 0.9]})
    expected = (0.2266667, 0.1016667, 0.125, 0.25)
    assert create_audit(frame).decompose_score()[PARTS].row(0) == pytest.approx(expected, abs=1e-7)


@for_each_weight
@pytest.mark.parametrize("frame", [FRAME, TIED_FRAME], ids=["distinct", "tied"])
@pytest.mark.parametrize("power", [0, 1, 1.5, 2])
def test_deviance_parts_match_scikit_learn(frame, weight, power):
    table = create_audit(frame, weight).decompose_score(f"tweedie_deviance:{power}", by="g")
    for parts, rows in zip(table[PARTS].rows(), frame.sort("g").partition_by("g"), strict=True):
        y, p, w = rows["y"], rows["p"], weight and rows[weight]
        fit = IsotonicRegression().fit(p, y, w).predict(p)
        score, recalibrated, constant = (
            sk.mean_tweedie_deviance(y, x, sample_weight=w, power=power)
            for x in (p, fit, np.full(len(y), np.average(y, weights=w)))
        )
        assert list(parts) == match_approx(
            [score, score - recalibrated, constant - recalibrated, constant]
        )


def solve_pinball_program(y, codes, weights, level):
    """Return the least pinball loss of values that increase with the integer `codes`."""
    n, k = len(y), codes.max() + 1
    selection = sparse.coo_array((np.ones(n), (np.arange(n), codes)), (n, k))
    order = sparse.eye_array(k - 1, k + 2 * n) - sparse.eye_array(k - 1, k + 2 * n, k=1)
    return optimize.linprog(
        np.r_[np.zeros(k), level * weights, (1 - level) * weights] / weights.sum(),
        *((order, np.zeros(k - 1)) if k > 1 else (None, None)),
        sparse.hstack([selection, sparse.eye_array(n), -sparse.eye_array(n)]),
        y,
        [(None, None)] * k + [(0, None)] * (2 * n),
    ).fun


@for_each_weight
@pytest.mark.parametrize("frame", [FRAME[:200], TIED_FRAME], ids=["distinct", "tied"])
@pytest.mark.parametrize(("metric", "level", "factor"), [("mae", 0.5, 2), ("pinball:0.9", 0.9, 1)])
def test_quantile_parts_match_linear_program(frame, weight, metric, level, factor):
    table = create_audit(frame, weight).decompose_score(metric, by="g")
    for row, rows in zip(table.to_dicts(), frame.sort("g").partition_by("g"), strict=True):
        y, codes = rows["y"].to_numpy(), np.unique(rows["p"], return_inverse=True)[1]
        weights = rows[weight].to_numpy() if weight else np.ones(len(y))
        recalibrated, constant = (
            factor * solve_pinball_program(y, each, weights, level) for each in (codes, 0 * codes)
        )
        assert row["score"] - row["miscalibration"] == pytest.approx(recalibrated, rel=1e-9)
        assert row["uncertainty"] == pytest.approx(constant, rel=1e-9)


def test_poisson_deviance_allows_blocks_and_groups_without_claims():
    frame = pl.DataFrame(
        {"y": [0, 0, 2, 2, 0, 0], "p": [0.5, 0.5, 1, 3, 1, 2], "g": [0] * 4 + [1] * 2}
    )
    first, second = create_audit(frame).decompose_score("poisson_deviance", by="g")[PARTS].rows()
    # The recalibrated predictions are exact, and the constant is 1.
    assert list(first) == match_approx([first[0], first[0], 2 * math.log(2), 2 * math.log(2)])
    assert second == (3, 3, 0, 0)


def test_nan_and_missing_rows_affect_only_their_group():
    frame = FRAME[:9].with_columns(g=pl.int_range(9) // 3)
    frame = replace_values(replace_values(frame, ["p"], [0], math.nan), ["y"], [3, 4, 5], None)
    for metric in ("mse", "mae"):
        nan, empty, finite = create_audit(frame).decompose_score(metric, by="g")[PARTS].rows()
        assert all(map(math.isnan, nan))
        assert empty == (None,) * 4
        assert finite == pytest.approx(
            create_audit(frame[6:]).decompose_score(metric)[PARTS].row(0)
        )
        assert create_audit(frame.clear()).decompose_score(metric)[PARTS].row(0) == (None,) * 4


def test_sort_orders_values_that_share_leading_bits():
    rng = np.random.default_rng(0)
    values = rng.choice([-1e9, -1.0, 0.0, 1.0, 1e9], 5000) * (
        1 + rng.integers(0, 900, 5000) * 2e-16
    )
    ordered, indices = sort_columns(values, np.arange(5000))
    assert ordered.tolist() == np.sort(values).tolist() == values[indices].tolist()


def test_report_of_large_table_approximates_parts(monkeypatch):
    audit = create_audit(build_sample_frame(5000), "w")
    monkeypatch.setattr(calibration, "_MAX_SORTED_ROWS", 0)
    actual, exact = audit.report([]).tables["score_decomposition"], audit.decompose_score()
    assert actual[PARTS].row(0) == pytest.approx(exact[PARTS].row(0), abs=0.005 * exact["score"][0])


@pytest.mark.parametrize(
    ("run_analysis", "message"),
    [
        (lambda: create_audit(FRAME).decompose_score("mape"), "mape is not one"),
        (lambda: create_audit(FRAME).compute_calibration(bin_count=0), "bin_count must be"),
        (lambda: create_audit(FRAME).compute_calibration(baseline="x"), 'No baseline named "x"'),
        (lambda: prm.audit(FRAME, error="p").compute_calibration(), "needs actuals"),
        (lambda: prm.audit(FRAME, error="p").decompose_score(), "needs actuals"),
    ],
)
def test_invalid_argument_raises(run_analysis, message):
    with pytest.raises(prm.InputError, match=message):
        run_analysis()
