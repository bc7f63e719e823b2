"""The rules that every built-in metric follows, as an expression and in an audit."""

import datetime as dt
import inspect
import math
import pickle

import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import (
    EVERY_METRIC,
    build_expression,
    build_sample_frame,
    compute_score,
    evaluate_metric,
    for_each_metric,
    for_each_weight,
    get_base_name,
    match_approx,
    replace_values,
)
from tests.metrics.references import compute_reference, list_input_columns

PREDICTIONS = ["p", "q10", "q90"]
# These metrics divide by a variance or a range, which is 0 for one row.
UNDEFINED_FOR_ONE_ROW = (
    *("error_skew", "error_kurtosis", "r2", "adjusted_r2", "explained_variance", "pearson"),
    *("spearman", "kge", "calibration_slope", "gini", "d2_pinball", "d2_absolute_error"),
    *("d2_tweedie", "nrmse:range", "nrmse:std", "nrmse:iqr", "prb"),
)
# One infinite prediction cannot make a quantile, a rate, a rank or a bounded loss infinite.
FINITE_FOR_INFINITE_PREDICTION = (
    *("median_error", "error_quantile", "median_ae", "quantile_ae", "median_ape", "maape"),
    *("within", "within_percent", "over_rate", "under_rate", "spearman", "gini"),
    *("coverage", "below_rate", "above_rate", "crossing_rate", "wis_underprediction"),
    *("mean_actual", "total_weight", "actual_to_expected", "median_ratio"),
)
WITHOUT_INTERVAL = ("error_skew", "error_kurtosis", "max_ae", "nrmse:range", "total_weight")
FRAME = build_sample_frame()
INTEGER_FRAME = build_sample_frame(20).select(pl.all().ceil())


def is_listed(metric, names):
    return metric.name in names or get_base_name(metric) in names


@for_each_metric
@for_each_weight
def test_row_with_null_input_is_excluded(metric, weight):
    columns, frame = list_input_columns(metric, weight), FRAME
    for row_index, column in enumerate(columns):
        frame = replace_values(frame, [column], [row_index], None)
    expected = FRAME[len(columns) :].select(build_expression(metric, weight)).item()
    assert compute_score(frame, metric, weight) == match_approx(expected)


@for_each_metric
@for_each_weight
def test_nan_in_any_input_gives_nan(metric, weight):
    for column in list_input_columns(metric, weight):
        frame = replace_values(FRAME, [column], [3], math.nan)
        assert math.isnan(compute_score(frame, metric, weight)), column


@for_each_metric
def test_nan_in_excluded_row_is_ignored(metric):
    frame = replace_values(replace_values(FRAME, ["y"], [0], None), PREDICTIONS, [0], math.nan)
    assert compute_score(frame, metric) == match_approx(compute_reference(FRAME[1:], metric))


@for_each_metric
@for_each_weight
def test_input_without_scored_rows_gives_null(metric, weight):
    assert compute_score(FRAME.clear(), metric, weight) is None
    assert compute_score(replace_values(FRAME[:3], ["y"], [0, 1, 2], None), metric, weight) is None


@for_each_metric
@for_each_weight
def test_single_row_gives_finite_value_unless_undefined(metric, weight):
    value = compute_score(FRAME[:1], metric, weight)
    assert math.isfinite(value) != is_listed(metric, UNDEFINED_FOR_ONE_ROW)


@for_each_metric
@for_each_weight
def test_infinite_prediction_gives_non_finite_value_unless_bounded(metric, weight):
    value = compute_score(replace_values(FRAME, PREDICTIONS, [3], math.inf), metric, weight)
    assert math.isfinite(value) == is_listed(metric, FINITE_FOR_INFINITE_PREDICTION)


@for_each_metric
def test_unsigned_and_boolean_inputs_match_float64(metric):
    expected = compute_reference(INTEGER_FRAME, metric, "w")
    assert compute_score(INTEGER_FRAME.cast(pl.UInt8), metric, "w") == match_approx(expected)
    booleans = INTEGER_FRAME.select(pl.all() > pl.all().median())
    expected = booleans.cast(pl.Float64).select(build_expression(metric)).item()
    assert compute_score(booleans, metric) == match_approx(expected)


@pytest.mark.parametrize(
    "dtype",
    [
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Int128, pl.UInt16, pl.UInt32, pl.UInt64),
        *(pl.Float16, pl.Float32, pl.Decimal(10, 2), pl.Duration("ms")),
    ],
    ids=str,
)
def test_numeric_dtype_matches_float64(dtype):
    # A Duration counts as seconds.
    frame = (INTEGER_FRAME * 1000).cast(pl.Int64) if dtype == pl.Duration else INTEGER_FRAME
    # Dtype conversion does not depend on the metric, so one metric per role and kind is enough.
    names = ("mae", "max_ae", "median_ae", "tail_share", "spearman", "mase", "relative_mae", "wis")
    for metric in (metric for metric in EVERY_METRIC if is_listed(metric, names)):
        expected = compute_reference(INTEGER_FRAME, metric, "w")
        assert compute_score(frame.cast(dtype), metric, "w") == match_approx(expected), metric


@for_each_metric
def test_row_with_zero_weight_is_excluded(metric):
    frame = replace_values(INTEGER_FRAME, ["w"], [0, 1], 0.0)
    frame = replace_values(frame, PREDICTIONS, [0], math.nan)
    expected = compute_reference(INTEGER_FRAME[2:], metric, "w")
    assert compute_score(frame, metric, "w") == match_approx(expected)
    assert compute_score(frame[:2], metric, "w") is None


@for_each_metric
def test_constant_weight_matches_unit_weight_reference(metric):
    frame = FRAME.with_columns(w=1.0)
    expected = compute_reference(frame, metric, "w")
    assert compute_score(frame, metric, "w") == match_approx(expected)


@for_each_metric
def test_negative_weight_error_names_column(metric):
    frame = replace_values(FRAME, ["w"], [5], -1.0)
    with pytest.raises(pl.exceptions.PolarsError, match="'w' has a negative weight"):
        frame.lazy().group_by("g").agg(build_expression(metric, "w")).collect()
    with pytest.raises(prm.InputError, match="'w' has a negative weight"):
        evaluate_metric(frame, metric, "w")


@for_each_metric
@for_each_weight
def test_expression_gives_same_value_in_every_context(metric, weight):
    frame = replace_values(FRAME, ["y"], [4, 9], None).sort("g")
    unscored_rows = replace_values(frame[:2], ["y"], [0, 1], None).with_columns(pl.col("g") + 3)
    frame = pl.concat([frame, unscored_rows])
    value = build_expression(metric, weight)
    expected = match_approx([group.select(value).item() for group in frame.partition_by("g")])
    dated = frame.with_columns(day=dt.date(2024, 1, 1) + pl.duration(days="g"))
    tables = {
        "in-memory": frame.lazy().group_by("g").agg(value).collect(engine="in-memory"),
        "streaming": frame.lazy().group_by("g").agg(value).collect(engine="streaming"),
        "over": frame.select("g", value.over("g")).unique("g"),
        "rolling": frame.rolling("g", period="1i").agg(value).unique("g"),
        "dynamic": dated.group_by_dynamic("day", every="1d").agg(value, pl.col("g").first()),
    }
    for context, table in tables.items():
        assert table.sort("g")["value"].to_list() == expected, context


@for_each_metric
@for_each_weight
def test_value_and_interval_are_within_bounds(metric, weight):
    minimum, maximum = getattr(prm.metrics, get_base_name(metric)).bounds
    table = evaluate_metric(build_sample_frame(300), metric, weight, "g", ci=0.95)
    assert table.height == 3
    for value, lower, upper in table.select("^value.*$").iter_rows():
        if is_listed(metric, WITHOUT_INTERVAL):
            assert minimum <= value <= maximum
            assert lower is upper is None
        else:
            assert minimum <= lower <= value <= upper <= maximum
            assert lower < upper


@for_each_metric
def test_metric_has_documentation_and_namespace_method(metric):
    name = get_base_name(metric)
    definition = getattr(prm.metrics, name)
    assert definition.formula
    assert ">>> " in definition.__doc__
    for parameter in inspect.signature(definition).parameters:
        assert f"  {parameter}: " in definition.__doc__
    forecast = prm.samples("p") if name == "crps" else prm.quantiles({0.5: "p"})
    assert getattr(forecast, name).__name__ == name


@for_each_metric
def test_metric_survives_pickling(metric):
    restored = pickle.loads(pickle.dumps(metric))
    value = FRAME.select(build_expression(restored)).item()
    assert value == match_approx(compute_reference(FRAME, metric))
