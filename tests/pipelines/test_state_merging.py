"""Merged states give the answer of their rows, or refuse."""

import datetime as dt
import json
import pickle

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from polars_regmetrics._io.state_files import MANIFEST_KEY
from tests.pipelines.test_states import (
    FIXTURE_PATH,
    assert_tables_match,
    build_fixture_audit,
    save_parts,
)

ROLES = {"actual": "y", "predicted": "p"}
ROWS = pl.DataFrame({"y": np.random.default_rng(0).normal(size=2400)}).with_columns(
    day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(2400) // 10),
    g=pl.int_range(2400) % 2,
    p=0.0,
    q=1.0,
)


@pytest.mark.parametrize(
    "run_analysis",
    [
        lambda audit: audit.over_time("1mo"),
        lambda audit: audit.over_time("10d"),
        lambda audit: audit.evaluate(pl.col("day").dt.month()),
        lambda audit: audit.evaluate(pl.col("day").dt.weekday() == 3),
        lambda audit: audit.split_gap(pl.col("day") >= dt.date(2024, 2, 1), reference=False),
    ],
)
def test_weekly_state_refuses_what_divides_a_week(run_analysis, tmp_path):
    state = prm.load_state(save_parts([ROWS], tmp_path, ROLES, every="1w"))
    with pytest.raises(prm.InputError, match="not in the saved state"):
        run_analysis(state)


def test_weekly_state_answers_in_whole_weeks(tmp_path):
    state = prm.load_state(save_parts([ROWS], tmp_path, ROLES, every="1w"))
    rows, is_late = prm.audit(ROWS, **ROLES), pl.col("day") >= dt.date(2024, 2, 5)
    assert_tables_match(state.evaluate(is_late), rows.evaluate(is_late))
    assert state.over_time()["n"].to_list() == rows.over_time("1w")["n"].to_list()
    for where, count in state.segments("day")["where", "n"].rows():
        assert ROWS.filter(pl.sql_expr(where)).height == count
    assert state.report().tables["over_time"]["n"].max() == 70


def test_state_of_mondays_answers_by_month(tmp_path):
    mondays = ROWS.filter(pl.col("day").dt.weekday() == 1)
    state = prm.load_state(save_parts([mondays], tmp_path, ROLES, every="1w"))
    assert_tables_match(state.over_time("1mo"), prm.audit(mondays, **ROLES).over_time("1mo"))


@pytest.mark.parametrize(
    "labels",
    [
        ["1.1", "1.10"],
        ["2", "2.0"],
        ["1.50", "x"],
        ["TRUE", "maybe"],
        ["7", "007"],
        ["1.5", "2.50"],
    ],
)
def test_labels_of_daily_files_are_those_of_all_files(labels, tmp_path):
    paths = [tmp_path / f"{index}.csv" for index in range(2)]
    for day, (path, label) in enumerate(zip(paths, labels, strict=True), 1):
        path.write_text(f"day,k,y,p\n2024-01-0{day},{label},1,{day}\n2024-01-0{day},,1,1\n")
    state = prm.load_state(save_parts(paths, tmp_path, ROLES, by="k"))
    assert_tables_match(state.evaluate("k"), prm.audit(paths, **ROLES).evaluate("k"))


RERUNS = {
    "corrected predictions": ROWS.with_columns(p=pl.when(g=0).then("q")),
    "other order and dtypes": ROWS.reverse().cast({"day": pl.Datetime("ns"), "g": pl.Int8}),
    "some days": ROWS[100:200],
    "one group": ROWS.filter(g=1),
    "overlapping days": pl.concat(
        [ROWS[2300:], ROWS.with_columns(pl.col("day").dt.offset_by("1y"))]
    ),
}


@pytest.mark.parametrize("name", RERUNS)
def test_rerun_raises(name, tmp_path):
    paths = save_parts([ROWS, RERUNS[name]], tmp_path, ROLES, by="g")
    with pytest.raises(prm.InputError, match="as after a rerun"):
        prm.load_state(paths)


def test_equal_counts_of_other_times_or_actuals_are_no_rerun(tmp_path):
    day = ROWS[:10]
    parts = [day, day.with_columns(day=dt.date(2024, 1, 2)), day.with_columns(-pl.col("y"))]
    state = prm.load_state(save_parts(parts, tmp_path, ROLES, every="1w"))
    assert pickle.loads(pickle.dumps(state)).evaluate()["n"].item() == 30


def test_fingerprint_is_that_of_format_version_2(tmp_path):
    def hash_row(*values):
        state = 0
        for value in values:
            state = (state + np.float64(value).view(np.uint64).item()) % 2**64
            for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
                state = (state ^ state >> shift) * factor % 2**64
        return state >> 40

    (path,) = save_parts([ROWS[:10]], tmp_path, ROLES)
    expected = sum(hash_row(19_723, actual) for actual in ROWS["y"][:10])
    assert pl.read_parquet(path)["§fingerprint"].item() == expected


def test_models_saved_separately_count_each_row_once(tmp_path):
    rows = ROWS.with_columns(pl.when(pl.int_range(2400) >= 5).then("y"), pl.when(g=1).then("q"))
    for name in "pq":
        prm.audit(rows, actual="y", predicted=name).save_state(tmp_path / f"{name}.parquet")
    state, audit = prm.load_state(tmp_path), prm.audit(rows, actual="y", predicted=["p", "q"])
    assert_tables_match(state.evaluate(), audit.evaluate())
    with pytest.raises(prm.InputError, match="Save both models in one state"):
        state.compare("p")
    audit.save_state(tmp_path / "q.parquet")
    with pytest.raises(prm.InputError, match="as after a rerun"):
        prm.load_state(tmp_path)


def test_version_1_merges_with_version_2_and_still_detects_rerun(tmp_path):
    manifest = json.loads(pl.read_parquet_metadata(FIXTURE_PATH)[MANIFEST_KEY])
    options = {"by": "g", "metrics": list(manifest["metrics"])}
    later = build_fixture_audit(days=[6]).save_state(tmp_path / "later.parquet", **options)
    state, rows = prm.load_state([FIXTURE_PATH, later]), build_fixture_audit(days=[0, 6])
    metrics = ["mae", "r2", "wis", "coverage:0.8"]
    assert_tables_match(*(audit.evaluate("g", metrics=metrics, ci=0.9) for audit in (state, rows)))
    rerun = build_fixture_audit().save_state(tmp_path / "rerun.parquet", **options)
    with pytest.raises(prm.InputError, match="as after a rerun"):
        prm.load_state([FIXTURE_PATH, rerun])


def test_states_with_default_metrics_merge_on_shared_ones(tmp_path):
    models = {"p": "p", "f": prm.quantiles({0.1: "p", 0.5: "q", 0.9: "q"})}
    prm.audit(ROWS[:10], **ROLES).save_state(tmp_path / "a.parquet")
    prm.audit(ROWS[10:], actual="y", predicted=models).save_state(tmp_path / "b.parquet")
    assert prm.load_state(tmp_path).evaluate().columns[-4:] == ["mae", "rmse", "bias", "r2"]


def test_states_without_any_key_add_up(tmp_path):
    rows = ROWS.drop("day")
    state = prm.load_state(save_parts([rows[:50], rows[50:100]], tmp_path, ROLES))
    assert_tables_match(state.evaluate(), prm.audit(rows[:100], **ROLES).evaluate())


BACKTEST = pl.DataFrame(
    {"s": s, "c": 0, "t": t, "y": 10.0 * s + t, "a": 1.0, "b": 2.0}
    for s in range(20)
    for t in range(1, 6)
)


def load_backtest_parts(directory, *parts):
    for index, (rows, model) in enumerate(parts):
        audit = prm.audit(rows, actual="y", predicted=model, series="s", time="t", cutoff="c")
        audit.save_state(directory / f"{index}.parquet")
    return prm.load_state(directory)


@pytest.mark.parametrize(
    "rerun",
    [
        BACKTEST.head(5),
        BACKTEST.with_columns(pl.col("y").replace(1.0, 1.5)),
        BACKTEST.with_columns(pl.when(pl.col("t") < 2).then("y")),
    ],
)
def test_forecast_in_two_states_raises(rerun, tmp_path):
    with pytest.raises(prm.InputError, match="count twice"):
        load_backtest_parts(tmp_path, (BACKTEST, "a"), (rerun, "a"))


@pytest.mark.parametrize(("slices", "skipped_count"), [([(0, 50), (50, 50)], 0), ([(0, 99)], 1)])
def test_models_saved_in_different_parts_count_each_forecast_once(slices, skipped_count, tmp_path):
    parts = [(BACKTEST.slice(*bounds), "b") for bounds in slices]
    table = load_backtest_parts(tmp_path, (BACKTEST, "a"), *parts).evaluate()
    assert table["n", "n_unpredicted"].rows() == [(100, 0), (100 - skipped_count, skipped_count)]
