"""Worked examples, published values, and inputs from bug reports of other libraries."""

import decimal
import json
import math

import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import FLIGHT_MODELS, ROOT, compute_score, get_shared_path, match_approx


def score_values(name, y, p, w=None):
    frame = pl.DataFrame({"y": y, "p": p} | ({} if w is None else {"w": w}), strict=False)
    return compute_score(frame, name, None if w is None else "w")


def score_errors(name, errors):
    return score_values(name, errors, [0.0] * len(errors))


def test_metrics_match_worked_examples():
    y, p = [250, 300, 350, 400, 450], [260, 290, 340, 420, 440]
    assert [score_values("mae", y, p), score_values("rmse", y, p)] == match_approx(
        [12, 12.649], 1e-5
    )
    y, p = [100, 150, 200, 250, 300], [130, 170, 220, 260, 325]
    names = ["mae", "mse", "rmse", "bias", "rmsle:10", "rmsle"]
    expected = [21, 485, 22.02271555, -21, 0.061418977, 0.141422]
    assert [score_values(name, y, p) for name in names] == match_approx(expected, 5e-6)
    assert score_values("pinball:0.5", y, p) == 21 / 2
    assert score_values("error_std", y, p) ** 2 + 21**2 == match_approx(485)


def test_outlier_increases_mse_more_than_mae():
    errors, errors_with_outlier = [2, 3, 2, 3], [2, 3, 2, 3, 50]
    assert [
        score_errors(m, e) for m in ("mae", "mse") for e in (errors, errors_with_outlier)
    ] == match_approx([2.5, 12, 6.5, 505.2])
    assert [
        score_errors(f"tail_share:0.2,{k}", errors_with_outlier) for k in (1, 2)
    ] == match_approx([0.833, 0.990], 1e-3)


@pytest.mark.parametrize("error", [1e-9, 1e-3, 0.0099, 0.0101, 1.0, 25.0, 1e6])
def test_smooth_losses_match_high_precision_values(error):
    with decimal.localcontext(prec=60):
        e = decimal.Decimal(error)
        exact = {
            "log_cosh": e + (1 + (-2 * e).exp()).ln() - decimal.Decimal(2).ln(),
            "pseudo_huber": (1 + e * e).sqrt() - 1,
            "linex:-1": (-e).exp() + e - 1,
        }
    for name, expected in exact.items():
        assert score_errors(name, [error]) == pytest.approx(float(expected), rel=1e-11, abs=0), name


@pytest.mark.parametrize("name", ["huber", "pseudo_huber", "log_cosh", "mae", "max_ae"])
def test_linear_tails_do_not_overflow(name):
    assert score_errors(name, [1e300]) == match_approx(1e300)
    assert score_errors(name, [-math.inf]) == math.inf


@pytest.mark.parametrize(
    ("name", "y", "p", "expected"),
    [
        ("mape", [0, 2], [0, 1], 0.25),
        ("wape", [0, 0], [0, 0], 0),
        ("wape", [0, 0], [0, 1], math.inf),
        ("msle", [-1, 1], [0, 1], math.nan),
        ("poisson_deviance", [0, 1], [0, 1], math.nan),
        ("gamma_deviance", [0, 1], [1, 1], math.nan),
        ("adjusted_r2:2", [1, 2, 3], [1, 2, 4], math.nan),
        ("median_ape", [0, 0, 1], [1, 1, 1], math.inf),
        ("median_error", [0, 0], [math.inf, 1], -math.inf),
        ("calibration_slope", [1, 2, 3], [0.1] * 3, math.nan),
        *(
            (name, [0.1] * 3, [0.2, 0.1, 0.4], math.nan)
            for name in ("explained_variance", "pearson", "spearman", "gini", "kge", "d2_tweedie:1")
        ),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_degenerate_inputs_give_documented_values(name, y, p, expected, weighted):
    assert score_values(name, y, p, [0.3] * len(y) if weighted else None) == match_approx(expected)


def test_flights_metrics_match_reference_values(flights):
    table = flights.reg.audit(actual="actual", predicted=FLIGHT_MODELS).evaluate()
    assert table.select("n", "n_missing").row(0) == (111_866 - 2247, 2247)
    assert table["mae"].to_list() == match_approx([12.158391, 12.214888, 12.066056], 1e-7)
    assert table["rmse"].to_list() == match_approx([16.306426, 17.097495, 17.303782], 1e-7)
    assert table["bias"].to_list() == match_approx([-0.203265, -0.074519, 2.233485], 1e-5)
    mae = pl.col(FLIGHT_MODELS).reg.against("actual").mae().round(2)
    assert flights.filter(pl.col("distance") > 2000).select(mae).row(0) == (15.14, 15.24, 15.32)
    assert flights.filter(pl.col("dep_delay") > 300).select(mae).row(0) == (16.87, 71.71, 80.78)
    forecast = prm.quantiles({0.1: "q10", 0.5: "q50", 0.9: "q90"}).against("actual")
    assert round(flights.select(forecast.coverage(0.8)).item(), 4) == 0.8112
    assert round(flights.select(forecast.interval_width(0.8)).item(), 2) == 39.69


def test_solubility_metrics_match_published_values():
    y, p, w = pl.read_csv(get_shared_path("data/solubility.csv"))
    names = ["rmse", "mae", "r2", "huber", "pseudo_huber", "smape"]
    published = [0.722, 0.545, 0.879, 0.234, 0.199, 0.367]
    assert [round(score_values(name, y, p), 3) for name in names] == published
    expected = [0.5682938341166234, 0.7538961785445598, 0.87379334808769]
    assert [score_values(name, y, p, w) for name in ("mae", "rmse", "r2")] == match_approx(expected)
    assert score_values("mape", y, p, w) == math.inf
    assert score_values("mape", *(x.filter(y != 0) for x in (y, p, w))) == match_approx(
        0.690548435572035
    )


@pytest.mark.parametrize(
    ("dataset", "r2", "squared_errors"),
    [
        ("Norris", 0.999993745883712, 26.6173985294224),
        ("Pontius", 0.999999900178537, 1.55761768796992e-06),
        ("Longley", 0.995479004577296, 836424.055505915),
        ("Filip", 0.996727416185620, 7.95851382172941e-04),
        ("Wampler5", 0.00224668921574940, 8.3554268e15),
    ],
)
def test_nist_metrics_match_certified_values(dataset, r2, squared_errors):
    frame = pl.read_csv(get_shared_path("data/nist_regression.csv")).filter(dataset=pl.lit(dataset))
    assert score_values("r2", frame["y"], frame["fitted"]) == match_approx(r2)
    assert score_values("mse", frame["y"], frame["fitted"]) * frame.height == match_approx(
        squared_errors, 1e-8
    )


@pytest.mark.parametrize(
    ("model", "target", "expected"),
    [
        ("EuroCOVIDhub-ensemble", "Cases", (17900, 0.391, 0.805, 24100)),
        ("EuroCOVIDhub-baseline", "Cases", (28500, 0.328, 0.820, 38500)),
        ("EuroCOVIDhub-ensemble", "Deaths", (41.4, 0.875, 1.000, 53.1)),
        ("UMass-MechBayes", "Deaths", (52.7, 0.461, 0.875, 78.5)),
    ],
)
def test_covid_forecast_metrics_match_published_values(model, target, expected):
    frame = pl.read_parquet(get_shared_path("data/covid_quantiles.parquet"))
    forecast = prm.quantiles({float(name[1:]): name for name in frame.columns if name[0] == "q"})
    names = ["wis", "coverage:0.5", "coverage:0.9", "mae"]
    table = frame.reg.audit(actual="observed", predicted=forecast).evaluate(
        ["model", "target_type"], metrics=names
    )
    row = table.filter(pl.col("model") == model, pl.col("target_type") == target)
    assert row.select(pl.col(names).round_sig_figs(3)).row(0) == pytest.approx(expected)


def load_reported_cases():
    path = ROOT.parent / "shared" / "cases" / "reports.json"
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="needs the cases in ../shared"))]
    return [pytest.param(case, id=case["name"]) for case in json.loads(path.read_text())]


def build_column(name, values, dtype):
    parametric_dtypes = {"Decimal(18,2)": pl.Decimal(18, 2), "Duration(ms)": pl.Duration("ms")}
    if name == "g":
        return pl.Series(name, values)
    if dtype in parametric_dtypes:
        return pl.Series(name, values).cast(parametric_dtypes[dtype])
    return pl.Series(name, [None if v is None else float(v) for v in values]).cast(
        getattr(pl, dtype)
    )


@pytest.mark.parametrize("case", load_reported_cases())
@pytest.mark.parametrize("route", ["expression", "polars", "llvm"])
def test_reported_cases_match_expected_values(case, route, monkeypatch):
    dtypes, by = case.get("dtypes", {}), case.get("by")
    frame = pl.DataFrame(
        [build_column(n, v, dtypes.get(n, "Float64")) for n, v in case["columns"].items()]
    )
    frame = frame[pl.int_range(len(frame) * case.get("repeat", 1), eager=True) % len(frame)]
    metric = getattr(prm.metrics, case["metric"])(*case.get("args", []))
    model = "p" if "p" in frame else prm.quantiles({0.1: "q10", 0.5: "q50", 0.9: "q90"})
    weight = "w" if "w" in frame else None

    def compute_result():
        if route != "expression":
            monkeypatch.setenv("REGMETRICS_BACKEND", route)
            audit = frame.reg.audit(actual="y", predicted=model, weight=weight)
            return audit.evaluate(by, metrics={"value": metric})
        scorer = (prm.reg("p") if model == "p" else model).against("y")
        result = (scorer.weighted("w") if weight else scorer).metric(metric).alias("value")
        return frame.group_by(by).agg(result) if by else frame.select(result)

    if case["expect"] == "raises":
        with pytest.raises((prm.InputError, pl.exceptions.PolarsError), match="negative weight"):
            compute_result()
    elif by:
        values = dict(compute_result().select(by, "value").iter_rows())
        assert values == {key: match_approx(expected) for key, expected in case["expect"]}
    else:
        assert compute_result()["value"].item() == match_approx(
            float(case["expect"]), case.get("rel", 1e-9)
        )
