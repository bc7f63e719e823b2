import datetime as dt
import subprocess
import sys

import polars as pl
import polars.selectors as cs
import pytest

import polars_regmetrics as prm
from tests.helpers import build_expression, build_sample_frame

FRAME = pl.DataFrame(
    {"y": [10, 20], "a": [12.0, 16.0], "b": [10.0, 21.0], "w": [3, 1], "s": ["x", "y"]}
)


def test_output_keeps_receiver_name():
    for receiver in (pl.col("a", "b"), cs.float()):
        result = FRAME.select(receiver.reg.against("y").weighted("w").mae().name.suffix("_mae"))
        assert result.to_dicts() == [{"a_mae": 2.5, "b_mae": 0.25}]


def test_receiver_is_error_without_against_and_prediction_with_it():
    assert FRAME.select((pl.col("y") - pl.col("a")).reg.bias()).item() == 1
    assert FRAME.select(prm.reg("a").against(pl.col("y") * 2).bias()).item() == 16


def test_metric_without_required_actuals_raises_on_construction():
    with pytest.raises(prm.InputError, match=r'\.against\("y"\)\.mape\(\)'):
        pl.col("a").reg.mape()


@pytest.mark.parametrize("value", ["1.5", dt.date(2024, 1, 1), [1.0]])
def test_non_numeric_column_error_names_column(value):
    frame = pl.DataFrame({"other": [value], "x": [1.0]})
    for scorer in (prm.reg("other"), prm.reg("x").against("other"), prm.reg("x").weighted("other")):
        with pytest.raises(prm.InputError, match=r'Column "other" is a .*, not a number'):
            frame.select(scorer.mae())


@pytest.mark.parametrize("name", ["*", "^a.*$", "", "a.b[0]", "§1"])
def test_string_argument_is_literal_column_name(name):
    assert FRAME.rename({"y": name}).select(prm.reg("a").against(name).mae()).item() == 3
    assert FRAME.rename({"a": name}).select(prm.reg(name).against("y").mae()).to_dicts() == [
        {name: 3}
    ]


@pytest.mark.parametrize("name", ["mae", "r2", "pearson", "wape", "max_ae", "within"])
@pytest.mark.parametrize("weight", [None, "w"])
def test_sum_metrics_run_on_streaming_engine(name, weight):
    def has_in_memory_fallback(value):
        query = build_sample_frame().lazy().group_by("g").agg(value)
        plan = query.show_graph(raw_output=True, plan_stage="physical", engine="streaming")
        return "in-memory-map" in plan

    metric = getattr(prm.metrics, name)(*([1] if name == "within" else []))
    assert has_in_memory_fallback(pl.col("y").median())
    assert not has_in_memory_fallback(build_expression(metric, weight))


def test_forecast_metric_ignores_nulls_in_unused_quantiles():
    frame = pl.DataFrame({"y": [1, 9], "lo": [0, 0], "mid": [None, 5], "hi": [5, 5]})
    forecast = prm.quantiles({0.1: "lo", 0.5: "mid", 0.9: "hi"})
    assert frame.select(forecast.against("y").coverage(0.8)).item() == 0.5
    assert frame.select(forecast.against("y").mae()).item() == 4
    assert frame.select(forecast.interval_width(0.8)).item() == 5


def test_missing_quantile_error_names_level():
    with pytest.raises(prm.InputError, match=r"quantile 0\.05 and 0\.95"):
        prm.quantiles({0.1: "a", 0.9: "b"}).against("y").coverage(0.9)
    with pytest.raises(prm.InputError, match=r"quantile 0\.5,"):
        prm.quantiles({0.1: "a", 0.9: "b"}).against("y").mae()
    with pytest.raises(prm.InputError, match="level must be"):
        prm.quantiles({10: "a"})


def test_negative_scale_error_names_column():
    frame = FRAME.with_columns(size=pl.Series([1, -1]))
    with pytest.raises(pl.exceptions.PolarsError, match="'size' has a negative scale"):
        frame.select(prm.reg("a").against("y").mase("size"))
    with pytest.raises(prm.InputError, match="'size' has a negative scale"):
        frame.reg.audit(actual="y", predicted="a").evaluate(metrics="mase:size")


def test_package_import_does_not_load_heavy_dependencies():
    heavy_modules = {"altair", "scipy", "click", "jinja2", "tqdm", "vl_convert", "pandas", "dask"}
    code = f"import sys, polars_regmetrics; print(sorted({heavy_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
