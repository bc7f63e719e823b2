"""Long tables, interval columns and sample forecasts."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.helpers import FORECAST, build_sample_frame, get_shared_path, match_approx

HUB_ROLES = {"actual": "observed", "predicted": "predicted", "model": "model"}
WIS_PARTS = ["wis_overprediction", "wis_underprediction", "wis_dispersion"]
WIDE = build_sample_frame(40).with_row_index("id")
LONG = pl.concat(
    WIDE.select("id", "g", "y", model=pl.lit(name), level=level, value=pl.col(column) + shift)
    for (name, shift), (level, column) in product([("a", 0), ("b", 1)], FORECAST.items())
).sample(fraction=1, shuffle=True, seed=0)
LONG_ROLES = {"actual": "y", "predicted": "value", "model": "model", "quantile_level": "level"}


def test_hub_quantiles_meet_published_figures():
    path = get_shared_path("data/covid_quantiles_long.parquet")
    audit = prm.audit(path, **HUB_ROLES, quantile_level="quantile_level")
    table = audit.evaluate("target_type", metrics=["wis", *WIS_PARTS])
    rounded = table.select("predicted", "target_type", pl.col("^wis.*$").round_sig_figs(3)).rows()
    assert ("EuroCOVIDhub-ensemble", "Cases", 17900, 10000, 4240, 3660) in rounded
    assert ("EuroCOVIDhub-baseline", "Deaths", 159, 65.9, 2.1, 91.4) in rounded
    assert ("epiforecasts-EpiNow2", "Deaths", 66.6, 18.9, 15.9, 31.9) in rounded
    cases = audit.rank_models(by="target_type").filter(target_type="Cases")
    assert cases["relative_skill"].to_list() == match_approx(
        [0.8156514, 0.9469157, 1.2947445, None], 1e-6
    )
    assert cases["predicted", "n", "n_unpredicted", "rank"].row(-1) == (
        "UMass-MechBayes",
        0,
        128,
        None,
    )


def test_hub_samples_meet_published_figures():
    path = get_shared_path("data/covid_samples_long.parquet")
    table = prm.audit(path, **HUB_ROLES, sample_id="sample_id").evaluate(
        metrics=["crps", "crps:fair"]
    )
    assert table["crps"].to_list() == match_approx(
        [15309.68627, 9876.95886, 60.19018, 11901.43354], 1e-7
    )
    assert table["crps:fair"][1] == match_approx(9742.39053, 1e-8)


@pytest.mark.parametrize("form", ["frame", "Float32 levels", "pandas", "CSV"])
def test_long_table_equals_wide_table(form, tmp_path):
    LONG.write_csv(tmp_path / "a.csv")
    forms = {
        "frame": LONG,
        "Float32 levels": LONG.cast({"level": pl.Float32}),
        "pandas": LONG.to_pandas(),
    }
    models = {
        n: prm.quantiles({q: pl.col(c) + s for q, c in FORECAST.items()})
        for n, s in [("a", 0), ("b", 1)]
    }
    tables = (
        audit.evaluate("g", metrics=["wis", "mae", "coverage:0.8"], ci=0.9)
        for audit in (
            prm.audit(forms.get(form, tmp_path / "a.csv"), **LONG_ROLES),
            WIDE.reg.audit(actual="y", predicted=models),
        )
    )
    assert_frame_equal(*tables, check_dtypes=False)


def test_models_on_different_rows_and_rows_with_only_an_actual():
    points = LONG.filter(pl.col("level") == 0.5, (pl.col("model") == "a") | (pl.col("id") < 30))
    actuals = pl.concat(
        [WIDE["id", "g", "y"], WIDE["id", "g", "y"].with_columns(pl.col("id") + 100)]
    )
    rows = pl.concat([points.drop("level", "y"), actuals], how="diagonal")
    audit = prm.audit(rows, actual="y", predicted="value", model="model")
    errors = (WIDE["y"] - WIDE["p"]).to_numpy()
    table = audit.evaluate(metrics="bias")
    assert table["n", "n_missing", "n_unpredicted"].rows() == [(40, 0, 40), (30, 0, 50)]
    assert table["bias"].to_list() == match_approx([errors.mean(), errors[:30].mean() - 1])
    assert audit.compare("a", metric="bias")["n", "diff"].row(0) == (30, match_approx(-1))


def test_keys_ignore_column_that_varies_within_forecast():
    rows = LONG.with_row_index("runtime")
    table = prm.audit(rows, **LONG_ROLES, keys="id").evaluate("g", metrics="wis")
    assert_frame_equal(table, prm.audit(LONG, **LONG_ROLES).evaluate("g", metrics="wis"))


_ROW = LONG.filter(id=7, model="b", level=0.9)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            pl.concat([LONG, _ROW]),
            {},
            r'several forecasts for id="7", g="\d", model="b", level="0.9"',
        ),
        (
            pl.concat([LONG, _ROW.with_columns(model=pl.lit("c"), y=0.0)]),
            {},
            'conflicting values for id="7"',
        ),
        (LONG, {"quantile_level": None, "keys": "id"}, "several forecasts"),
        (LONG.with_columns(pl.col("level") * 100), {}, "Divide percentages by 100"),
        (LONG, {"sample_id": "id"}, "contradicts"),
        (LONG, {"predicted": ["value", "y"]}, "one column of predictions"),
        (LONG, {"model": None, "quantile_level": None, "keys": "id"}, "keys= is for a long table"),
        (LONG, {"model": "modle"}, 'Did you mean "model"'),
    ],
)
def test_invalid_long_table_raises_input_error(rows, options, message):
    with pytest.raises(prm.InputError, match=message):
        prm.audit(rows, **LONG_ROLES | options)


def test_models_without_shared_rows_are_reported_and_have_no_skill(caplog):
    rows = LONG.filter((pl.col("model") == "a") == (pl.col("id") < 20))
    table = prm.audit(rows, **LONG_ROLES).rank_models()
    assert "No two models have a forecast for the same" in caplog.text
    assert table["relative_skill"].to_list() == [None, None]


def test_forecast_that_lacks_levels_is_reported(caplog):
    prm.audit(LONG.join(_ROW, on=LONG.columns, how="anti"), **LONG_ROLES)
    assert '1 forecasts of "b" lack some of its 3 levels' in caplog.text


@pytest.mark.parametrize("predicted", ["ets", pl.selectors.starts_with("ets")])
def test_interval_columns_become_quantiles(predicted):
    frame = WIDE.rename({"p": "ets", "q10": "ets-lo-80", "q90": "ets-hi-80"})
    audits = (
        frame.reg.audit(actual="y", predicted=predicted),
        WIDE.reg.audit(actual="y", predicted={"ets": prm.quantiles(FORECAST)}),
    )
    assert_frame_equal(
        *(audit.evaluate(metrics=["wis", "coverage:0.8", "mae"]) for audit in audits)
    )


def test_parts_of_wis_add_up_and_need_symmetric_levels():
    forecast = prm.quantiles(FORECAST).against("y")
    total = sum(forecast.metric(name) for name in WIS_PARTS)
    assert WIDE.select(total).item() == match_approx(WIDE.select(forecast.wis()).item())
    with pytest.raises(prm.InputError, match="symmetric"):
        WIDE.reg.audit(actual="y", predicted=prm.quantiles({0.1: "q10", 0.5: "p"})).evaluate(
            metrics=WIS_PARTS
        )


def compute_crps(samples, actual, is_fair):
    x = np.array([value for value in samples if value is not None], float)
    return abs(x - actual).mean() - abs(x[:, None] - x).sum() / (2 * len(x) * (len(x) - is_fair))


DRAWS = WIDE["p"].to_numpy()[:, None] + np.random.default_rng(0).normal(size=(40, 9)).round()


@pytest.mark.parametrize("estimator", ["empirical", "fair"])
@pytest.mark.parametrize("form", ["Array", "List", "ragged", "columns", "selector"])
def test_crps_equals_sum_over_all_pairs(form, estimator):
    draws = (
        [[*row[: 2 + index % 7], None] for index, row in enumerate(DRAWS)]
        if form == "ragged"
        else DRAWS.tolist()
    )
    frame = WIDE.with_columns(
        x=DRAWS if form == "Array" else pl.Series(draws), **{f"d{i}": DRAWS[:, i] for i in range(9)}
    )
    columns = {
        "columns": [f"d{i}" for i in range(9)],
        "selector": pl.selectors.starts_with("d"),
    }.get(form, "x")
    scores = [
        compute_crps(*pair, estimator == "fair") for pair in zip(draws, WIDE["y"], strict=True)
    ]
    forecast, metric = prm.samples(columns), prm.metrics.crps(estimator)
    assert frame.select(forecast.against("y").loss(metric)).to_series().to_list() == match_approx(
        scores
    )
    expected = match_approx(np.average(scores, weights=WIDE["w"]))
    assert frame.select(forecast.against("y").weighted("w").crps(estimator)).item() == expected
    for data in (frame, frame.lazy()):
        table = prm.audit(data, actual="y", predicted=forecast, weight="w").evaluate(
            metrics={"v": metric}
        )
        assert table["v"].item() == expected
    grouped = (
        frame.lazy().group_by("g").agg(v=forecast.against("y").crps(estimator)).sort("g").collect()
    )
    assert grouped["v"].to_list() == match_approx(
        [np.mean(np.array(scores)[WIDE["g"] == g]) for g in range(3)]
    )


def test_samples_give_median_and_quantiles_and_follow_null_rules():
    audit = WIDE.with_columns(x=DRAWS).reg.audit(actual="y", predicted=prm.samples("x"))
    low, median, high = np.quantile(DRAWS, [0.1, 0.5, 0.9], axis=1)
    names = ["mae", "interval_width:0.8"]
    expected = [abs(WIDE["y"].to_numpy() - median).mean(), (high - low).mean()]
    assert list(audit.evaluate(metrics=names)[names].row(0)) == match_approx(expected)
    frame = pl.DataFrame(
        {"y": [1, None, 1, 1, 1], "x": [[0.0, 4.0], [1.0], [], None, [0.0, np.nan, 1.0]]}
    )
    table = (
        frame.with_row_index()
        .reg.audit(actual="y", predicted=prm.samples("x"))
        .evaluate("index", metrics=["crps", *names])
    )
    assert table["crps"].to_list() == match_approx([1.0, None, None, None, np.nan])
    assert table["n_unpredicted"].to_list() == [0, 0, 1, 1, 0]
    assert table[names][4].to_numpy().ravel().tolist() == match_approx([np.nan] * 2)
    with pytest.raises(prm.InputError, match="not a List or an Array"):
        WIDE.reg.audit(actual="y", predicted=prm.samples("p"))
    with pytest.raises(prm.InputError, match="scores a sample forecast"):
        WIDE.reg.audit(actual="y", predicted="p").evaluate(metrics="crps")


def test_pit_histogram_is_flat_only_for_calibrated_counts():
    draws = np.random.default_rng(0).poisson(1.0, (20_000, 21))
    frame = pl.DataFrame({"y": draws[:, 0], "true": draws[:, 1:], "high": draws[:, 1:] + 2})
    audit = frame.reg.audit(actual="y", predicted=[prm.samples("true"), prm.samples("high")])
    tables = audit.report([]).tables
    assert tables["leaderboard"]["predicted"][0] == "true"
    np.testing.assert_allclose(
        tables["pit_histogram"].filter(predicted="true")["density"], 1, atol=0.06
    )
    assert tables["pit_histogram"].filter(predicted="high")["share"][0] > 0.7
    quantiles = WIDE.with_columns(q10=pl.col("p") - 2, q90=pl.col("p") + 2)
    table = (
        quantiles.reg.audit(actual="y", predicted=prm.quantiles(FORECAST))
        .report([])
        .tables["pit_histogram"]
    )
    counts, _ = np.histogram(WIDE["y"] - WIDE["p"], [-np.inf, -2, 0, 2, np.inf])
    assert table["share"].to_list() == match_approx(list(counts / 40))
