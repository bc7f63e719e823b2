"""Which levels are scored, and the columns in which forecasting libraries write them."""

import pickle
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import match_approx

ACTUALS = np.random.default_rng(0).normal(size=60)
FEW, MANY = (0.25, 0.5, 0.75), (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
LONG_ROLES = {"actual": "y", "predicted": "value", "model": "model", "quantile_level": "level"}


def compute_row_wis(levels, mean=0.0, actuals=ACTUALS):
    errors = [(q, actuals - NormalDist(mean).inv_cdf(q)) for q in levels]
    return 2 * np.mean([np.maximum(q * e, (q - 1) * e) for q, e in errors], axis=0)


def build_rows(model, levels, mean=0.0, target="x"):
    rows = pl.DataFrame({"id": range(60), "y": ACTUALS, "target": target, "model": model})
    return pl.concat(rows.with_columns(level=q, value=NormalDist(mean).inv_cdf(q)) for q in levels)


@pytest.mark.parametrize("series", [None, "id"])
def test_every_ranking_figure_uses_shared_levels(series):
    audit = prm.audit(
        pl.concat([build_rows("a", FEW), build_rows("b", MANY, 0.6)]), **LONG_ROLES, series=series
    )
    a, b = compute_row_wis(FEW), compute_row_wis(FEW, 0.6)
    assert compute_row_wis(MANY, 0.6).mean() < a.mean() < b.mean()
    table = audit.rank_models()
    assert table["predicted"].to_list() == ["a", "b"]
    assert table["value"].to_list() == match_approx([a.mean(), b.mean()])
    assert table["win_rate"][0] == match_approx(np.mean(a < b))
    leaderboard = audit.report([]).tables["leaderboard"]
    assert leaderboard["value"].to_list() == match_approx([a.mean(), b.mean()])


def test_series_wins_use_shared_rows():
    rows = pl.DataFrame({"id": 0, "y": [0, 1], "a": [1, 101], "b": [2, None]})
    table = rows.reg.audit(actual="y", predicted=["a", "b"], series="id").rank_models("mae")
    assert table["predicted", "win_rate"].rows() == [("a", 1), ("b", 0)]


@pytest.mark.parametrize("levels", [FEW, (0.5, 0.95, 0.99)], ids=["intervals", "one side"])
def test_each_target_scores_its_own_levels(levels, tmp_path):
    rows = pl.concat([build_rows("a", levels, target="few"), build_rows("a", MANY, target="many")])
    audit = prm.audit(rows, **LONG_ROLES)
    expected = [compute_row_wis(each).mean() for each in (levels, MANY)]
    for each in (audit, prm.load_state(audit.save_state(tmp_path / "s.parquet", by="target"))):
        table = each.evaluate("target", metrics="wis", ci=0.9)
        assert table["n", "wis"].rows() == [(60, match_approx(value)) for value in expected]
    assert audit.evaluate("target", metrics="crossing_rate")["crossing_rate"].to_list() == [0, 0]
    assert audit.report([], metric="wis").tables["metrics"]["wis"].item() == match_approx(
        np.mean(expected)
    )


def test_parts_of_wis_add_up_on_each_target():
    rows = pl.concat([build_rows("a", FEW, target="few"), build_rows("a", MANY, target="many")])
    parts = ["wis_dispersion", "wis_overprediction", "wis_underprediction"]
    table = prm.audit(rows, **LONG_ROLES).evaluate("target", metrics=parts)
    expected = [compute_row_wis(levels).mean() for levels in (FEW, MANY)]
    assert table[parts].sum_horizontal().to_list() == match_approx(expected)


def test_level_that_one_forecast_lacks_leaves_it_unpredicted():
    rows = build_rows("a", MANY).remove(id=3, level=0.99)
    assert prm.audit(rows, **LONG_ROLES).evaluate()["n", "n_unpredicted"].row(0) == (59, 1)


def test_metric_is_null_for_model_without_its_levels():
    audit = prm.audit(pl.concat([build_rows("a", FEW), build_rows("b", MANY)]), **LONG_ROLES)
    assert audit.evaluate(metrics="coverage:0.9")["coverage:0.9"].is_null().to_list() == [
        True,
        False,
    ]
    assert audit.evaluate().columns[-2:] == ["wis", "coverage:0.5"]
    with pytest.raises(prm.InputError, match=r"needs the quantile 0\.1 and 0\.9"):
        audit.evaluate(metrics="coverage:0.8")


LOW, HIGH = (NormalDist().inv_cdf(q) for q in (0.1, 0.9))
WIDE_LAYOUTS = {
    "statsforecast": ({"M": 0, "M-lo-80": LOW, "M-hi-80": HIGH}, "M", 0),
    "neuralforecast": ({"M-median": 0, "M-lo-80.0": LOW, "M-hi-80.0": HIGH}, "M", 0),
    "its median": ({"M-median": 0, "M-lo-80": LOW, "M-hi-80": HIGH}, "M-median", 0),
    "its mean": ({"M": 2, "M-median": 0, "M-lo-80": LOW, "M-hi-80": HIGH}, "M", 2),
    "its levels": ({"M_ql0.1": LOW, "M_ql0.5": 0, "M_ql0.9": HIGH}, "M", 0),
    "AutoGluon": ({"mean": 2, "0.1": LOW, "0.5": 0, "0.9": HIGH}, "mean", 2),
    "Prophet": ({"yhat": 0, "yhat_lower": LOW, "yhat_upper": HIGH}, "yhat", 0),
}


@pytest.mark.parametrize("form", ["name", "selector", "CSV", "long"])
@pytest.mark.parametrize("layout", WIDE_LAYOUTS)
def test_columns_of_libraries_are_quantiles(layout, form, tmp_path):
    columns, name, point = WIDE_LAYOUTS[layout]
    data = pl.DataFrame({"id": range(60), "y": ACTUALS}).with_columns(**columns)
    roles = {"predicted": pl.exclude("id", "y") if form == "selector" else name}
    roles |= {"interval_level": 0.8} if layout == "Prophet" else {}
    if form == "CSV":
        data.write_csv(data := tmp_path / "rows.csv")
    elif form == "long":
        data, roles["model"] = data.with_columns(model=pl.lit("m")), "model"
    table = prm.audit(data, actual="y", **roles).evaluate()
    covered = np.mean(np.abs(ACTUALS) <= HIGH)
    expected = [np.abs(ACTUALS - point).mean(), compute_row_wis((0.1, 0.5, 0.9)).mean(), covered]
    assert [list(row) for row in table["mae", "wis", "coverage:0.8"].rows()] == [
        match_approx(expected)
    ]


@pytest.mark.parametrize("form", ["frame", "CSV"])
@pytest.mark.parametrize("roles", [{}, {"quantile_level": "output_type_id"}])
def test_hubverse_file_scores_quantiles_and_mean(roles, form, tmp_path):
    rows = build_rows("a", FEW).rename({"level": "output_type_id"}).cast({"output_type_id": str})
    others = [("mean", "NA", 2.0), ("median", None, 0.0), ("pmf", "low", 0.3), ("cdf", "0.5", 0.7)]
    data = pl.concat(
        [
            rows.with_columns(output_type=pl.lit("quantile")),
            *(
                rows[:60].with_columns(
                    output_type_id=pl.lit(key, str), value=x, output_type=pl.lit(kind)
                )
                for kind, key, x in others
            ),
        ]
    )
    if form == "CSV":
        data.write_csv(data := tmp_path / "rows.csv")
    table = prm.audit(data, actual="y", predicted="value", model="model", **roles).evaluate()
    expected = [60, 0, np.abs(ACTUALS - 2).mean(), compute_row_wis(FEW).mean()]
    assert list(table["n", "n_unpredicted", "mae", "wis"].row(0)) == match_approx(expected)


def test_invalid_levels_raise():
    rows = build_rows("a", FEW).with_columns(level=pl.format("q{}", "level"))
    with pytest.raises(prm.InputError, match=r'has the value "q0\.25"'):
        prm.audit(rows, **LONG_ROLES)
    with pytest.raises(prm.InputError, match='needs columns such as "value_lower"'):
        prm.audit(rows, actual="y", predicted="value", interval_level=0.8)
    with pytest.raises(prm.InputError, match="2,001 quantile levels, and the limit is 2,000"):
        prm.quantiles({(index + 1) / 2002: "value" for index in range(2001)})


def test_wis_scores_999_levels_and_audit_pickles():
    levels = [index / 1000 for index in range(1, 1000)]
    frame = pl.DataFrame({"y": ACTUALS} | {str(q): NormalDist().inv_cdf(q) for q in levels})
    forecast, expected = prm.quantiles({q: str(q) for q in levels}), compute_row_wis(levels).mean()
    audit = prm.audit(frame, actual="y", predicted=forecast)
    assert frame.select(forecast.against("y").wis()).item() == match_approx(expected)
    assert audit.evaluate(metrics="wis")["wis"].item() == match_approx(expected)
    assert pickle.loads(pickle.dumps(audit)).evaluate(metrics="mae")["n"].item() == 60


def test_counts_describe_rows_that_any_metric_scores():
    levels = {"case": [0.1, 0.5, 0.9], "death": [0.05, 0.1, 0.5, 0.9, 0.95]}
    rows = pl.DataFrame(
        {"id": index, "target": target, "y": 0.5, "level": level, "value": level}
        for index in range(5)
        for target in levels
        for level in levels[target]
    )
    audit = prm.audit(rows, actual="y", predicted="value", quantile_level="level")
    table = audit.evaluate("target", metrics=["wis", "coverage:0.9"])
    assert table["n", "n_unpredicted", "coverage:0.9"].rows() == [(5, 0, None), (5, 0, 1.0)]
    assert audit.evaluate(metrics="coverage:0.9")["n"].item() == 5
