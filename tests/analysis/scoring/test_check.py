import math

import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import build_sample_frame

FRAME = pl.DataFrame(
    {
        "g": ["good", "bad", "nan", "skipped", "skipped", "unknown"],
        "y": [1, 1, 1, 1, 1, None],
        "p": [1.5, 9, math.nan, 1, None, 1],
    }
)


def list_passing_groups(require, **arguments):
    table = FRAME.reg.audit(actual="y", predicted="p").check(require, by="g", **arguments)
    return table.filter("passed")["g"].to_list()


def test_check_fails_groups_with_nan_null_or_unpredicted_values():
    assert list_passing_groups("mae <= 1 AND abs(bias) < 1") == ["good"]
    assert list_passing_groups("mae > 5 OR 1 = 1") == ["bad", "good"]
    assert list_passing_groups("mae_hi < 100") == []
    assert list_passing_groups("n >= 0") == ["bad", "good", "nan"]


def test_check_allows_unpredicted_rows_when_condition_names_them():
    assert list_passing_groups("mae <= 1 AND n_unpredicted <= 1") == ["good", "skipped"]


@pytest.mark.parametrize(("missing_count", "expected"), [(3, True), (4, False)])
def test_check_fails_when_most_actuals_are_missing(missing_count, expected):
    frame = pl.DataFrame({"y": [1, 2, 3, *[None] * missing_count], "p": 2})
    audit = frame.reg.audit(actual="y", predicted="p")
    assert audit.check("mae < 1")["passed"].item() is expected
    assert audit.check("mae < 1 AND n_missing < 5")["passed"].item()


def test_check_fails_on_null_error_or_mostly_null_scale():
    frame = pl.DataFrame({"e": [0.0, 0.0, None], "scale": [1.0, None, None]})
    assert not frame.reg.audit(error="e").check("mae < 1")["passed"].item()
    audit = frame.with_columns(y=1, p=1).reg.audit(actual="y", predicted="p")
    assert audit.check("mae < 1")["passed"].item()
    assert not audit.check('mae < 1 AND "mase:scale" < 1')["passed"].item()


def test_condition_accepts_keys_metric_arguments_and_aliases():
    assert list_passing_groups("mae <= 1 OR g = 'bad'") == ["bad", "good"]
    assert list_passing_groups('"pinball:0.9" < 0.1') == ["good"]
    assert list_passing_groups("worst < 1", metrics={"worst": prm.metrics.max_ae()}) == ["good"]


@pytest.mark.parametrize("by", [None, "g"])
def test_check_fails_on_empty_input(by):
    table = FRAME.clear().reg.audit(actual="y", predicted="p").check("mae < 1", by=by)
    assert table.select("predicted", "n", "passed").rows() == [("p", 0, False)]


def test_check_uses_interval_bounds_of_evaluate():
    audit = build_sample_frame().reg.audit(actual="y", predicted="p")
    upper_bound = audit.evaluate(ci=0.8)["mae_hi"].item()
    for margin, expected in [(1e-6, True), (-1e-6, False)]:
        assert audit.check(f"mae_hi < {upper_bound + margin}", ci=0.8)["passed"].item() is expected


@pytest.mark.parametrize(
    ("require", "message"),
    [
        ("mea < 1", 'Did you mean "mae"'),
        ("mae <", "Cannot read"),
        ("mae < 1 rmse", "Cannot read"),
        ("mae < 9, rmse < 0", "Cannot|not true or false"),
        ("mae", "not true or false"),
        ("1 = 1", "names no metric"),
        ("mae < max(mae) + 1", "each row"),
    ],
)
def test_invalid_condition_raises_input_error(require, message):
    with pytest.raises(prm.InputError, match=message):
        list_passing_groups(require)
