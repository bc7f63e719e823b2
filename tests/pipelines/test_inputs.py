"""Arrays as roles, and actuals in another table."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._cli import main
from tests.helpers import FORECAST, build_sample_frame

FRAME = build_sample_frame(90)
CONVERSIONS = {
    "NumPy": lambda column: column.to_numpy(),
    "column vector": lambda column: column.to_numpy()[:, None],
    "list": lambda column: column.to_list(),
    "Polars": lambda column: column,
    "pandas": lambda column: column.to_pandas(),
    "Arrow": lambda column: column.to_arrow(),
}
TABLES = {
    "none": lambda: None,
    "Polars with the same names": lambda: FRAME.with_columns(pl.col("y", "p") * 0),
    "lazy": lambda: FRAME.lazy().select("g"),
    "pandas": lambda: FRAME[["g"]].to_pandas(),
    "NumPy": lambda: FRAME["g", "scale"].to_numpy(),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("create_table", TABLES.values(), ids=TABLES)
def test_arrays_match_columns(convert, create_table):
    y, p, w = (convert(FRAME[name]) for name in "ypw")
    audit = prm.audit(create_table(), actual=y, predicted={"p": p}, weight=w)
    expected = FRAME.reg.audit(actual="y", predicted="p", weight="w").evaluate(ci=0.95)
    assert_frame_equal(audit.evaluate(ci=0.95), expected)


def test_arrays_serve_as_every_other_role():
    frame = FRAME.with_columns(shop=(pl.int_range(90) % 15).cast(str), step=pl.int_range(90) // 9)
    forecast = prm.quantiles({q: frame[name].to_numpy() for q, name in FORECAST.items()})
    arrays = {"cluster": frame["shop"].to_list(), "time": frame["step"].to_numpy()}
    audit = prm.audit(frame[["g"]], actual=frame["y"], predicted={"m": forecast}, **arrays)
    columns = frame.reg.audit(
        actual="y", predicted={"m": prm.quantiles(FORECAST)}, cluster="shop", time="step"
    )
    assert_frame_equal(*(a.evaluate("g", metrics="wis", ci=0.9) for a in (audit, columns)))


def test_models_are_named_after_series_or_role():
    def list_models(**roles):
        return prm.audit(**roles).evaluate()["predicted"].to_list()

    assert list_models(actual=[1, 2], predicted=[1, 3]) == ["predicted"]
    assert list_models(error=np.ones(3)) == ["error"]
    assert list_models(actual=FRAME["y"], predicted=[FRAME["p"], FRAME["base"]]) == ["p", "base"]
    assert list_models(actual=FRAME["y"], predicted=FRAME["p", "base"].to_pandas()) == ["p", "base"]
    assert list_models(data=FRAME, actual="y", predicted=pl.Series(["base"])) == ["base"]


def test_feature_matrix_gives_segments_and_arrays_do_not():
    features = np.repeat([[0, 5], [1, 5]], 50, axis=0)
    audit = prm.audit(features, actual=np.arange(100), predicted=np.zeros(100))
    assert audit.segments()["segment", "mae"].rows() == [("x0 = 0", 24.5), ("x0 = 1", 74.5)]


def test_date_index_of_series_is_the_time():
    y = pd.Series(np.arange(60.0), pd.date_range("2026-01-01", periods=60))
    y.iloc[0] = np.nan
    table = prm.audit(actual=y, predicted=np.zeros(60)).over_time("1mo")
    assert table["n", "n_missing"].rows() == [(30, 1), (28, 0), (1, 0)]


def test_array_extends_file(tmp_path):
    FRAME.drop("p").write_csv(path := tmp_path / "rows.csv")
    audit = prm.audit(path, actual="y", predicted={"p": FRAME["p"].to_numpy()})
    assert_frame_equal(
        audit.evaluate("g"), FRAME.reg.audit(actual="y", predicted="p").evaluate("g")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": FRAME, "actual": "y", "predicted": np.ones(5)}, "data has 90, predicted has 5"),
        ({"actual": [1, 2], "predicted": [1]}, "actual has 2, predicted has 1"),
        ({"actual": [1, 2], "predicted": np.ones((2, 3))}, r"shape \(2, 3\)"),
        ({"actual": [1, 2], "predicted": [np.ones(2), np.ones(2)]}, "Name each array"),
        ({"actual": "y", "predicted": "p"}, "Pass a table or paths"),
        (
            {"data": FRAME.to_pandas(), "actual": FRAME["y"].to_pandas()[::-1], "predicted": "p"},
            "different pandas indexes",
        ),
    ],
)
def test_mismatched_arrays_raise(arguments, message):
    with pytest.raises(prm.InputError, match=message):
        prm.audit(**arguments)


PREDICTIONS = pl.DataFrame({"id": [3, 1, 2, None], "p": [30, 10, 20, 9], "g": list("abaa")})
LABELS = pl.DataFrame(
    {
        "id": pl.Series([1, 3, 4, 5, None], dtype=pl.Int16),
        "y": [11, 33, 0, 0, 9],
        "g": list("baccc"),
    }
)
ROLES = {"keys": ["id"], "actual": "y", "predicted": "p"}


@pytest.mark.parametrize("route", ["frame", "lazy", "pandas", "file"])
def test_unmatched_rows_of_both_tables_are_counted(route, tmp_path):
    def convert_table(table, name):
        table.write_csv(tmp_path / name)
        options = {"frame": table, "lazy": table.lazy(), "pandas": table.to_pandas()}
        return options.get(route, tmp_path / name)

    labels = convert_table(LABELS, "labels.csv")
    audit = prm.audit(convert_table(PREDICTIONS, "predictions.csv"), actuals=labels, **ROLES)
    assert audit.evaluate("g")["g", "n", "n_missing", "n_unpredicted", "mae"].rows() == [
        ("a", 1, 2, 0, 3.0),
        ("b", 1, 0, 0, 1.0),
        ("c", 0, 0, 3, None),
    ]


def test_file_without_actuals_leaves_every_prediction_missing(tmp_path):
    LABELS.clear().write_csv(path := tmp_path / "labels.csv")
    assert prm.audit(PREDICTIONS, actuals=path, **ROLES).evaluate()["n", "n_missing"].row(0) == (
        0,
        4,
    )


def test_long_table_and_cutoffs_may_repeat_a_key():
    for role, name in (("model", "model"), ("cutoff", "cutoff")):
        rows = pl.concat(PREDICTIONS[:2].with_columns(pl.lit(k).alias(name)) for k in (-2, -1))
        audit = prm.audit(rows, actuals=LABELS[:2], time="id", **ROLES, **{role: name})
        assert audit.evaluate()["n"].sum() == 4


@pytest.mark.parametrize(
    ("predictions", "labels", "message"),
    [
        (PREDICTIONS[[0, 1, 0]], LABELS, 'predictions has 2 rows with a duplicate key.*id="3"'),
        (PREDICTIONS, LABELS[[0, 0]], 'actuals= has 2 rows with a duplicate key.*id="1"'),
        (PREDICTIONS.cast({"id": str}), LABELS, '"id" is a String .* but a Int16'),
        (PREDICTIONS, LABELS.drop("id"), 'No column named "id"'),
        (PREDICTIONS.with_columns(y=1), LABELS.drop("y"), 'No column named "y"'),
    ],
)
def test_invalid_join_raises(predictions, labels, message):
    with pytest.raises(prm.InputError, match=message):
        prm.audit(predictions, actuals=labels, **ROLES)


def test_command_joins_actuals_and_never_overwrites_them(tmp_path):
    PREDICTIONS.write_csv(predictions := tmp_path / "predictions.csv")
    LABELS.write_csv(labels := tmp_path / "labels.csv")
    arguments = ["evaluate", str(predictions), "--actuals", str(labels), "--keys", "id"]
    arguments += ["--actual", "y", "--predicted", "p", "--metric", "mae"]
    result = CliRunner().invoke(main, [*arguments, "--format", "csv"])
    assert result.stdout.splitlines()[1] == "p,2,2,3,2.0"
    assert "is an input" in CliRunner().invoke(main, [*arguments, "-o", str(labels)]).stderr


KEY_VALUES = ["a", None, "b"] * 30
DAYS = np.datetime64("2026-01") + (np.arange(90) % 3).astype("m8[M]")


@pytest.mark.parametrize(
    ("role", "array"),
    [
        ("cluster", pd.Categorical(KEY_VALUES)),
        ("cluster", pd.array(KEY_VALUES)),
        ("cluster", pd.array([1, None, 2] * 30)),
        ("cluster", pd.DataFrame({"k": KEY_VALUES})),
        ("cluster", np.array(["a", np.nan, "b"] * 30, object)),
        ("cluster", np.array([[1], [2], [3]] * 30)),
        ("cluster", [1, "a", 2.5] * 30),
        ("time", DAYS),
        ("time", DAYS.astype("datetime64[s]")),
        ("time", DAYS.astype("datetime64[D]").astype(object)),
        ("time", pd.array(DAYS.astype("datetime64[ns]"))),
    ],
)
def test_key_arrays_of_any_type_are_read(role, array):
    audit = prm.audit(actual=FRAME["y"], predicted=FRAME["p"], **{role: array})
    assert audit.evaluate(role)["n"].to_list() == [30] * 3


def test_ambiguous_pandas_arrays_raise():
    first, second = (pd.Series([1.0, 2.0], index) for index in ([7, 8], [8, 7]))
    with pytest.raises(prm.InputError, match="different pandas indexes"):
        prm.audit(pd.DataFrame({"g": [0, 0]}), actual=first, predicted=second)
    with pytest.raises(prm.InputError, match="different pandas indexes"):
        prm.audit(actual=first, predicted={"weight": second}, weight=first)
    with pytest.raises(prm.InputError, match="two columns with one name"):
        prm.audit(actual=first, predicted=pd.concat([first, first], axis=1, keys=["p", "p"]))


def test_actuals_are_never_scored_as_predictions():
    actuals = pl.DataFrame({"id": [1, 2], "y": [1.0, 2.0], "p": [1.0, 2.0], "other": 0.0})
    predictions, options = pl.DataFrame({"id": [1], "p": [4.0]}), {"actuals": actuals, "keys": "id"}
    for predicted in ("p", pl.selectors.float()):
        options["actuals"] = actuals if isinstance(predicted, str) else actuals.drop("p")
        table = prm.audit(predictions, actual="y", predicted=predicted, **options).evaluate()
        assert table["predicted", "n", "n_unpredicted", "mae"].rows() == [("p", 1, 1, 3)]
    with pytest.raises(prm.InputError, match="both the actual and a prediction"):
        prm.audit(predictions.rename({"p": "y"}), actual="y", predicted="y", **options)
    audit = prm.audit(FRAME[["p"]], actual=FRAME["y"], predicted=pl.all())
    assert audit.evaluate()["predicted"].to_list() == ["p"]


def test_actuals_as_series_and_one_column_tables():
    actuals = pd.Series([1.0, 2.0], pd.Index([5, 6], name="id"), name="y")
    predictions = pd.DataFrame({"id": [6, 5], "p": [3.0, 4.0]})
    audit = prm.audit(predictions, actual="y", predicted="p", actuals=actuals, keys="id")
    assert audit.evaluate()["mae"].item() == 2
    assert prm.audit(actual=actuals.to_frame(), predicted=[4, 3]).evaluate()["mae"].item() == 2
