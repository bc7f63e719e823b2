"""Scorers for scikit-learn, names for trackers, and Markdown."""

import pickle
import re

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import polars_regmetrics as prm
from polars_regmetrics._cli import main
from tests.helpers import build_sample_frame

LABELS = [
    *("a/b", "a", "a.2Fb", "a b", "a_b", "..", ".", "", None, "null", ".null", "é", "a:b", "/"),
    *("x" * 300, "x" * 301),
]


@pytest.mark.parametrize(("name", "scoring"), [("mae", "neg_mean_absolute_error"), ("r2", "r2")])
def test_scorer_matches_scikit_learn(name, scoring):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 20))
    y = x[:, 0] + rng.normal(size=60)
    scorer, grid = pickle.loads(pickle.dumps(prm.make_scorer(name))), {"alpha": [0.1, 30, 1e4]}
    ours, theirs = (GridSearchCV(Ridge(), grid, scoring=s).fit(x, y) for s in (scorer, scoring))
    assert ours.cv_results_["mean_test_score"] == pytest.approx(
        theirs.cv_results_["mean_test_score"]
    )
    assert ours.best_params_ == theirs.best_params_


@pytest.mark.parametrize("name", ["bias", "actual_to_expected"])
def test_scorer_prefers_value_nearest_to_target(name):
    model, grid = DummyRegressor(strategy="constant"), {"constant": [1, 9, 30]}
    search = GridSearchCV(model, grid, scoring=prm.make_scorer(name), cv=2)
    assert search.fit(np.zeros((8, 1)), np.full(8, 10)).best_params_ == {"constant": 9}


def test_scorer_takes_weights_and_refuses_forecast_metric():
    model = DummyRegressor(strategy="constant", constant=0).fit([[0]], [0])
    assert prm.make_scorer("mae")(model, [[0], [0]], [1, 5], sample_weight=[3, 1]) == -2
    with pytest.raises(prm.InputError, match="needs a forecast"):
        prm.make_scorer("wis")


def test_flattened_names_are_distinct_and_valid_for_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    frame = pl.DataFrame({"k/1": LABELS, "m (v2)": range(len(LABELS))})
    table = frame.reg.audit(error="m (v2)").evaluate("k/1", metrics="pinball:0.5")
    flat = prm.flatten_metrics(table.drop("n", "n_missing", "n_unpredicted"))
    assert sorted(flat.values()) == [index / 2 for index in range(len(LABELS))]
    client = MlflowClient(tmp_path.as_uri())
    run_id = client.create_run(client.create_experiment("test")).info.run_id
    for name, value in flat.items():
        client.log_metric(run_id, name, value)
    assert client.get_run(run_id).data.metrics == flat


def test_each_result_flattens_under_its_keys():
    frame = build_sample_frame(400).with_columns(s=pl.int_range(400) % 2, t=pl.int_range(400) // 40)
    audit = frame.reg.audit(actual="y", predicted=["p", "base"], time="t")
    results = {
        "p/mae": audit.evaluate(),
        "p/g/1/mae_hi": audit.evaluate("g", ci=0.95),
        "p/baseline/base/mae/diff": audit.compare("base"),
        "p/period/5/rmse": audit.over_time(5),
        "p/segment/g.20.3D.201/mae": audit.segments("g"),
        "p/split/1/rmse/ratio": audit.split_gap("s", reference=0),
        "p/split/1/g/2/mae/mix_effect": audit.decompose_change("s", 0, "g"),
        "p/bin/10/mean_actual": audit.compute_calibration(),
        "p/mse/uncertainty": audit.decompose_score(),
        "p/passed": audit.check("mae < 9"),
    }
    for name, result in results.items():
        assert name in prm.flatten_metrics(result)
    with pytest.raises(prm.InputError, match='Two rows of result give the name "p/n"'):
        prm.flatten_metrics(audit.evaluate("g").drop("g"))


def test_markdown_keeps_labels_as_text(tmp_path):
    labels = ["a|b", "<b>x</b>", "*c* _d_", "[e](f)", "@team", "g\nh", "snake_case"]
    pl.DataFrame({"g": labels, "e": 1.5}).write_parquet(path := tmp_path / "rows.parquet")
    arguments = ["evaluate", str(path), "--error", "e", "--by", "g", "--metric", "mae"]
    lines = CliRunner().invoke(main, [*arguments, "--format", "markdown"]).stdout.splitlines()
    assert lines[:2] == [
        "| g | predicted | n | n_missing | n_unpredicted | mae |",
        "| --- | --- | ---: | ---: | ---: | ---: |",
    ]
    assert {re.split(r" \| ", line[2:])[0] for line in lines[2:]} == {
        *(r"a\|b", r"\<b\>x\</b\>", r"\*c\* \_d\_", r"\[e\](f)"),
        *(r"\@&#8288;team", r"g\\nh", "snake_case"),
    }
    CliRunner().invoke(main, [*arguments, "-o", str(output := tmp_path / "result.md")])
    assert output.read_text(encoding="utf-8").splitlines() == lines
