import datetime as dt

import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.helpers import FORECAST, build_sample_frame


def test_evaluate_counts_excluded_rows_by_reason():
    frame = pl.DataFrame(
        {
            "y": [1, 1, None, None, 1, 1],
            "p": [0, None, 0, None, 0, None],
            "w": [1, 1, 1, 1, None, 0],
        }
    )
    for rows in (frame, frame.lazy()):
        table = rows.reg.audit(actual="y", predicted="p", weight="w").evaluate()
        assert table.select("^n.*$", "mae").to_dicts() == [
            {"n": 1, "n_missing": 3, "n_unpredicted": 1, "mae": 1}
        ]


def test_evaluate_sorts_groups_and_keeps_model_order():
    frame = pl.DataFrame({"g": ["b", None, "a"], "z": [1, 2, 3], "a": [4, 5, 6]})
    table = frame.reg.audit(error=["z", "a"]).evaluate("g")
    assert table.columns[-3:] == ["mae", "rmse", "bias"]
    assert table.select("g", "predicted", "mae").rows() == [
        ("a", "z", 3),
        ("a", "a", 6),
        ("b", "z", 1),
        ("b", "a", 4),
        (None, "z", 2),
        (None, "a", 5),
    ]


@pytest.mark.parametrize(
    "predicted",
    [cs.by_name("p", "base"), pl.col("p", "base") * 1, {"p": "p", "base": pl.col("base")}],
)
def test_predicted_accepts_selectors_expressions_and_mappings(predicted):
    expected = build_sample_frame().reg.audit(actual="y", predicted=["p", "base"]).evaluate("g")
    assert_frame_equal(
        build_sample_frame().reg.audit(actual="y", predicted=predicted).evaluate("g"), expected
    )


def test_pandas_and_arrow_inputs_match_polars_input():
    frame = build_sample_frame().with_columns(
        pl.when(pl.col("w") > 1).then("y"), pl.col("g").cast(pl.String)
    )
    expected = frame.reg.audit(actual="y", predicted="p").evaluate("g")
    for data in (frame.to_pandas(), frame.to_pandas().set_index("g"), frame.to_arrow()):
        assert_frame_equal(prm.audit(data, actual="y", predicted="p").evaluate("g"), expected)


def test_point_model_gets_null_forecast_metric_beside_forecast():
    models = {"point": "p", "forecast": prm.quantiles(FORECAST)}
    table = (
        build_sample_frame()
        .reg.audit(actual="y", predicted=models)
        .evaluate(metrics=["mae", "wis"])
    )
    mae = build_sample_frame().select((pl.col("y") - pl.col("p")).abs().mean()).item()
    assert table["mae"].to_list() == pytest.approx([mae, mae])
    assert table["wis"].is_null().to_list() == [True, False]
    with pytest.raises(prm.InputError, match="wis scores a quantile forecast"):
        build_sample_frame().reg.audit(actual="y", predicted="p").evaluate(metrics="wis")


SPECIAL_NAMES = [
    "*",
    "^.*$",
    "",
    "§1",
    "§rows",
    "§key0",
    "§unit",
    "§0",
    "n",
    "value",
    "a.b",
    'it\'s "x"',
    "row",
]
ROLE_COLUMNS = ["y", "p", "w", "g", "t", "base"]
DATED_FRAME = build_sample_frame(900).with_columns(
    p=pl.col("p") + 9 * (pl.col("g") == 1),
    t=dt.date(2024, 1, 1) + pl.duration(days=pl.int_range(900) % 90),
)


def run_analyses(frame, actual, model, weight, key, time, baseline, *, with_report):
    models = {"a": model, "b": baseline}
    audit = frame.reg.audit(actual=actual, predicted=models, weight=weight, time=time)
    by = cs.by_name(key).alias("key")
    tables = [
        audit.evaluate(by, metrics=["r2", "median_ae"], ci=0.9),
        audit.compare("b", by=by),
        audit.over_time("1mo"),
        audit.worst_rows(2).drop("row"),
        audit.segments(key).drop("segment", "where", "columns"),
        audit.worst_segments(key).drop("segment", "where", "columns"),
    ]
    return tables + ([audit.report([key]).tables["leaderboard"]] if with_report else [])


@pytest.fixture(scope="module")
def plain_results():
    return run_analyses(DATED_FRAME, *ROLE_COLUMNS, with_report=True)


@pytest.mark.parametrize("offset", range(len(SPECIAL_NAMES)))
def test_special_column_names_do_not_change_results(offset, plain_results):
    names = dict(zip(ROLE_COLUMNS, (SPECIAL_NAMES * 2)[offset:], strict=False))
    results = run_analyses(DATED_FRAME.rename(names), *names.values(), with_report=offset < 3)
    for renamed_table, expected_table in zip(results, plain_results, strict=False):
        assert expected_table.height > 0
        assert_frame_equal(renamed_table, expected_table)


@pytest.mark.parametrize(
    ("run_analysis", "message"),
    [
        (lambda frame: frame.reg.audit(actual="y", predicted="bse"), 'Did you mean "base"'),
        (lambda frame: frame.reg.audit(actual="y"), "Name either"),
        (lambda frame: frame.reg.audit(actual="y", predicted="p", error="p"), "Name either"),
        (lambda frame: frame.reg.audit(actual="y", predicted=["p", "p"]), "Two models"),
        (
            lambda frame: frame.reg.audit(actual="y", predicted="n"),
            'Column "n" is a String.*Cast it first',
        ),
        (lambda frame: frame.reg.audit(error="p", time="n"), "not a date or a number"),
        (lambda frame: frame.reg.audit(error="p").evaluate(metrics="r2"), "needs actuals"),
        (lambda frame: frame.reg.audit(error="p").evaluate("G"), 'Did you mean "g"'),
        (lambda frame: frame.reg.audit(error="p").evaluate("n"), r'pl.col\("n"\).alias'),
        (lambda frame: frame.reg.audit(error="p").evaluate(ci=95), "pass 0.95"),
        (lambda frame: prm.audit(3, error="p"), "Cannot audit"),
    ],
)
def test_input_error_names_parameter_and_hint(run_analysis, message):
    with pytest.raises(prm.InputError, match=message):
        run_analysis(build_sample_frame().with_columns(n=pl.lit("x")))


def test_audit_constructor_does_not_execute_lazy_frame():
    def raise_on_read(_):
        raise AssertionError("read too early")

    audit = (
        build_sample_frame().lazy().map_batches(raise_on_read).reg.audit(actual="y", predicted="p")
    )
    with pytest.raises(AssertionError, match="too early"):
        audit.evaluate()


@pytest.mark.parametrize("models", [["p", "base", "q10"], ["y", "p"], ["p", "y"]])
@pytest.mark.parametrize("weight", [None, "w"])
def test_models_in_one_audit_equal_separate_audits(models, weight):
    frame = build_sample_frame().with_columns(pl.when(pl.col("g") > 0).then("p"))
    metrics = ["mae", "r2", "median_ae", "pearson", "tail_share", "relative_mae:base", "gini"]

    def evaluate_models(names):
        audit = prm.audit(frame, actual="y", predicted=names, weight=weight)
        return audit.evaluate("g", metrics=metrics, ci=0.9)

    expected = pl.concat(evaluate_models([name]) for name in models).sort("g", maintain_order=True)
    assert_frame_equal(evaluate_models(models), expected)
