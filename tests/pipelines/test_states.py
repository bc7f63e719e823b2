"""Saved states answer as their rows do, and nothing in them is lost or counted twice."""

import datetime as dt
import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._cli import main
from tests.backtests.samples import BACKTEST, create_audit
from tests.helpers import (
    EVERY_METRIC,
    FLIGHT_MODELS,
    FORECAST,
    ROOT,
    build_sample_frame,
    build_synthetic_flights,
    get_base_name,
    replace_values,
)

KEYS = ["carrier", "origin", "split"]
ANALYSES = {
    "evaluate": lambda audit: audit.evaluate(ci=0.95),
    "evaluate by keys": lambda audit: audit.evaluate(["origin", "carrier"], ci=0.95),
    "compare": lambda audit: audit.compare("ridge", by="origin"),
    "compare by r2": lambda audit: audit.compare("gbm", by="split", metric="r2"),
    "over_time": lambda audit: audit.over_time("1w", by="origin"),
    "detect_changes": lambda audit: audit.detect_changes(),
    "check": lambda audit: audit.check("mae_hi < 12 AND r2 > 0", by="carrier"),
    "split_gap": lambda audit: audit.split_gap("split", by="origin"),
    "segments": lambda audit: audit.segments(KEYS, depth=2, ci=0.95),
    "decompose_change": lambda audit: audit.decompose_change(
        "split", "train", "carrier", metric="r2"
    ),
}
FIXTURE_PATH = ROOT / "tests" / "pipelines" / "state_v1.parquet"


def assert_tables_match(actual, expected):
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=1e-11)


def save_parts(parts, directory, roles, **options):
    paths = [directory / f"{index}.parquet" for index in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        prm.audit(part, **roles).save_state(path, **options)
    return paths


@pytest.fixture(scope="module", params=["plain", "weights and offset"])
def state_and_rows(request, tmp_path_factory):
    frame = replace_values(build_synthetic_flights(6000), ["gbm"], list(range(0, 6000, 7)), None)
    roles = {"actual": "actual", "predicted": FLIGHT_MODELS}
    if request.param != "plain":
        frame = frame.with_columns(pl.col("actual", *FLIGHT_MODELS) + 1e9, w=pl.col("hour") % 4)
        roles["weight"] = "w"
    is_late = pl.col("date") > dt.date(2013, 7, 1)
    frame = frame.drop("tailnum", "dest").with_columns(pl.col("ridge") + 30 * is_late)
    # The parts share cells, and their rows differ.
    parts = [frame[:1500], frame[1500:4000], frame[4000:]]
    paths = save_parts(parts, tmp_path_factory.mktemp("states"), roles, by=KEYS)
    return prm.load_state(paths[::-1]), prm.audit(frame, **roles)


@pytest.mark.parametrize("name", ANALYSES)
def test_state_matches_rows(state_and_rows, name):
    actual, expected = map(ANALYSES[name], state_and_rows)
    assert expected.height
    assert_tables_match(actual, expected)


def test_report_of_state_matches_rows_and_names_omitted_sections(state_and_rows):
    actual, expected = (a.report(KEYS[:2], split="split", metric="mae") for a in state_and_rows)
    for name in ("rows", "leaderboard", "segments", "over_time", "split_gap", "change"):
        # The rows can add WAPE as a secondary metric, where the state does not hold it.
        columns = pl.exclude("where", "^wape.*$")
        assert_tables_match(
            actual.tables[name].select(columns), expected.tables[name].select(columns)
        )
    assert "omits the sections that need rows: Errors" in actual.to_html()
    assert "§" not in actual.to_html().partition("<script")[0]


def test_flights_by_day_match_rows(flights, tmp_path):
    frame = flights.filter(pl.col("date") < dt.date(2013, 9, 29))
    roles = {"actual": "actual", "predicted": FLIGHT_MODELS[:2]}
    save_parts(frame.partition_by("date"), tmp_path, roles, by=KEYS)
    state, rows = prm.load_state(tmp_path), prm.audit(frame, **roles)
    for name in ("evaluate by keys", "compare", "over_time", "check"):
        assert_tables_match(ANALYSES[name](state), ANALYSES[name](rows))


def build_fixture_audit(days=(0,)):
    """Return an audit of every type of model, with the same rows again after each of `days`."""
    index = pl.int_range(48, eager=True)
    frame = pl.DataFrame({"g": index % 2, "y": 10 + index * 7 % 13, "w": 1 + index % 3})
    frame = frame.with_columns(
        day=dt.date(2026, 1, 1) + pl.duration(days=index // 8),
        p=pl.col("y") + (index * 5 % 7 - 2.5),
        base=pl.col("y") + (index * 3 % 11 - 4),
        scale=1 + index % 4,
    ).with_columns(q10=pl.col("p") - 2, q90=pl.col("p") + index % 5)
    frame = pl.concat(frame.with_columns(pl.col("day") + dt.timedelta(count)) for count in days)
    models = {"forecast": prm.quantiles(FORECAST), "base": "base"}
    return frame.reg.audit(actual="y", predicted=models, weight="w")


def test_version_1_file_opens_with_every_metric():
    state, rows = prm.load_state(FIXTURE_PATH), build_fixture_audit()
    table = state.evaluate("g", ci=0.95)
    names = [name for name in table.columns[5:] if not name.endswith(("_lo", "_hi"))]
    assert len(names) == 75
    assert_tables_match(table, rows.evaluate("g", metrics=names, ci=0.95))
    for name in ("mae", "r2", "pearson"):
        assert_tables_match(*(audit.compare("base", metric=name) for audit in (state, rows)))


def test_every_mergeable_metric_round_trips(tmp_path):
    metrics = [
        metric
        for metric in EVERY_METRIC
        if metric.kind in ("sums", "extremes") and get_base_name(metric) != "crps"
    ]
    frame = replace_values(build_sample_frame(90), ["scale", "base"], [3], None)
    frame = replace_values(replace_values(frame, ["p"], [4], np.nan), ["q10"], [5], None)
    rows = frame.reg.audit(actual="y", predicted={"m": prm.quantiles(FORECAST)})
    state = prm.load_state(rows.save_state(tmp_path / "s.parquet", by="g", metrics=metrics))
    assert_tables_match(state.evaluate("g"), rows.evaluate("g", metrics=metrics))


def test_user_metric_with_conditions_round_trips_and_must_be_defined(tmp_path):
    @prm.metric
    def large_share(rows, limit):
        large = pl.when(rows.error > limit).then(rows.error)
        return rows.mean(large) * rows.count(rows.actual > 20) / rows.count()

    rows = build_sample_frame(300).reg.audit(actual="y", predicted=["p", "base"], weight="w")
    path = rows.save_state(tmp_path / "s.parquet", by="g", metrics={"v": large_share(1)})
    expected = rows.evaluate("g", metrics={"v": large_share(1)}, ci=0.95)
    assert_tables_match(prm.load_state(path).evaluate("g", ci=0.95), expected)
    del prm._definition.metric.REGISTRY["large_share"]
    with pytest.raises(prm.InputError, match='metric "large_share", which is not defined'):
        prm.load_state(path)


def test_cluster_samples_and_backtest_round_trip(tmp_path):
    frame = build_sample_frame(600).with_columns(shop=pl.int_range(600) % 40)
    models = {"s": prm.samples(["p", "q10", "q90"]), "t": prm.samples(["base", "q10", "q90"])}
    clustered = frame.reg.audit(actual="y", predicted=models, cluster="shop")
    for rows in (clustered, create_audit(BACKTEST)):
        state = prm.load_state(rows.save_state(tmp_path / "s.parquet"))
        assert_tables_match(state.evaluate(ci=0.95), rows.evaluate(ci=0.95))
        baseline = rows.evaluate()["predicted"][0]
        assert_tables_match(state.compare(baseline), rows.compare(baseline))


def test_detected_series_key_is_saved(tmp_path):
    rng, (shops, days) = np.random.default_rng(0), np.indices((20, 30)).reshape(2, -1)
    errors = rng.normal(0, rng.lognormal(0, 0.5, 20)[shops])
    frame = pl.DataFrame({"shop": shops.astype(str), "day": days, "e": errors})
    rows = frame.reg.audit(error="e", time="day")
    state = prm.load_state(rows.save_state(tmp_path / "s.parquet"))
    assert "same series" in repr(state)
    assert_tables_match(state.evaluate(ci=0.95), rows.evaluate(ci=0.95))


def test_time_is_truncated_to_every(tmp_path):
    times = pl.datetime(2026, 3, 20, time_zone="Europe/Paris") + pl.duration(
        hours=pl.int_range(900)
    )
    frame = build_sample_frame(900).with_columns(at=times)
    state = prm.load_state(frame.reg.audit(error="p").save_state(tmp_path / "s.parquet"))
    rows = frame.with_columns(pl.col("at").dt.truncate("1d")).reg.audit(error="p")
    assert_tables_match(state.over_time("1w"), rows.over_time("1w"))
    with pytest.raises(prm.InputError, match=r"exact times .* are not in the saved state"):
        state.over_time("1h")


DAY = build_sample_frame(50).with_columns(day=dt.date(2026, 1, 1), g=pl.col("g").cast(str))
NEXT_DAY = DAY.with_columns(day=dt.date(2026, 1, 2))


def save_day(path, frame=DAY, *, by="g", every=None, metrics=None, **roles):
    audit = frame.reg.audit(**{"actual": "y", "predicted": "p"} | roles)
    return audit.save_state(path, by=by, every=every, metrics=metrics)


def test_rerun_raises_whatever_its_name_or_values(tmp_path):
    first = save_day(tmp_path / "a.parquet")
    rerun = save_day(tmp_path / "b.parquet", DAY.reverse().with_columns(p="base"))
    for paths in ([first, rerun], [first, first], [first, shutil.copy(first, tmp_path / "c")]):
        with pytest.raises(prm.InputError, match="same cells and row counts"):
            prm.load_state(paths)


def test_empty_states_add_nothing(tmp_path):
    for name, frame in {"a": DAY, "b": DAY.clear(), "c": DAY.clear()}.items():
        save_day(tmp_path / f"{name}.parquet", frame)
    assert prm.load_state(tmp_path).evaluate()["n"].to_list() == [50]


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("actual", {"actual": "base"}),
        ("computed_roles", {"actual": pl.col("y").log()}),
        ("weight", {"weight": "w"}),
        ("cluster", {"cluster": "g"}),
        ("by", {"by": None}),
        ("every", {"every": "1w"}),
        ("metrics", {"metrics": "mae"}),
        ("predicted", {"predicted": {"p": prm.quantiles(FORECAST)}}),
        ('the dtype of the key "g"', {"by": pl.col("g").cast(int)}),
    ],
)
def test_differing_states_raise_and_name_field(tmp_path, field, options):
    save_day(tmp_path / "a.parquet"), save_day(tmp_path / "b.parquet", NEXT_DAY, **options)
    with pytest.raises(prm.InputError, match=f"differ in {field}"):
        prm.load_state(tmp_path)


def test_later_model_is_unpredicted_earlier_and_label_dtypes_merge(tmp_path):
    save_day(tmp_path / "b.parquet")
    later = NEXT_DAY.cast({"g": pl.Enum(["2", "1", "0"])})
    save_day(tmp_path / "a.parquet", later, predicted=["base", "p"])
    state = prm.load_state(tmp_path)
    frame = pl.concat([DAY.with_columns(base=pl.lit(None, pl.Float64)), NEXT_DAY])
    rows = frame.reg.audit(actual="y", predicted=["p", "base"])
    assert state.evaluate()["n", "n_unpredicted"].rows() == [(100, 0), (50, 50)]
    assert_tables_match(state.compare("p", by="g"), rows.compare("p", by="g"))


@pytest.mark.parametrize(
    "run_analysis",
    [
        lambda audit: audit.evaluate(metrics="mape"),
        lambda audit: audit.evaluate("scale"),
        lambda audit: audit.evaluate("y"),
        lambda audit: audit.compare("p", metric="median_ae"),
        lambda audit: audit.check("mape < 1"),
        lambda audit: audit.worst_rows(),
        lambda audit: audit.diagnose(),
        lambda audit: audit.rank_models(),
        lambda audit: audit.compute_calibration(),
        lambda audit: audit.decompose_score(),
        lambda audit: audit.find_degraded_segments("g", "0", "scale"),
        lambda audit: audit.evaluate_levels([[]]),
        lambda audit: audit.save_state("never.parquet"),
        prm.report.qq,
    ],
)
def test_what_was_not_saved_raises_and_lists_contents(tmp_path, run_analysis):
    state = prm.load_state(save_day(tmp_path / "s.parquet", predicted=["p", "base"]))
    with pytest.raises(prm.InputError, match='"mae", "rmse", "bias", "r2" by the keys "g", "day"'):
        run_analysis(state)


@pytest.mark.parametrize("metric", ["median_ae", "gini", "cod", "d2_tweedie:1"])
def test_metric_that_does_not_merge_is_refused_and_writes_nothing(tmp_path, metric):
    with pytest.raises(prm.InputError, match="cannot be saved"):
        save_day(tmp_path / "s.parquet", metrics=metric)
    assert list(tmp_path.iterdir()) == []


def test_damaged_foreign_and_future_files_raise(tmp_path):
    path = save_day(tmp_path / "s.parquet")
    content, cells, metadata = (
        path.read_bytes(),
        pl.read_parquet(path),
        pl.read_parquet_metadata(path),
    )
    flipped = (
        content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in range(0, len(content), 97)
    )
    for damaged in (*(content[:size] for size in (0, 3, 9, len(content) - 1)), *flipped, b"y,p\n"):
        path.write_bytes(damaged)
        with pytest.raises(prm.InputError, match=r"damaged|not a saved state|format version"):
            prm.load_state(path)
    DAY.write_parquet(path)
    with pytest.raises(prm.InputError, match="is not a saved state"):
        prm.load_state(path)
    key = "polars_regmetrics.manifest"
    future = json.dumps(json.loads(metadata[key]) | {"format_version": 3})
    cells.write_parquet(path, metadata={key: future})
    with pytest.raises(prm.InputError, match=r"format version 3, .* Upgrade"):
        prm.load_state(path)


def test_process_killed_while_saving_leaves_earlier_file(tmp_path):
    path = save_day(tmp_path / "s.parquet")
    code = (
        "import os, sys, polars as pl, polars_regmetrics;"
        "os.fsync = lambda _: os._exit(9);"
        "pl.DataFrame({'e': [1]}).reg.audit(error='e').save_state(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 9
    assert prm.load_state(tmp_path).evaluate()["n"].to_list() == [50]


def test_commands_save_and_read_states(tmp_path):
    def run_command(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    roles, states = ["--actual", "y", "--predicted", "p"], [tmp_path / f"{n}.parquet" for n in "ab"]
    for frame, state in zip((DAY, NEXT_DAY), states, strict=True):
        frame.write_csv(rows := state.with_suffix(".csv"))
        assert run_command("save-state", rows, *roles, "--by", "g", "-o", state).exit_code == 0
    expected = run_command("evaluate", tmp_path / "*.csv", *roles, "--by", "g").stdout
    assert run_command("evaluate", "--state", *states, "--by", "g").stdout == expected != ""
    assert run_command("check", "--state", states[0], "--require", "mae < 1").exit_code == 1
    assert "contradicts --state" in run_command("evaluate", "--state", states[0], *roles).stderr
    assert "is an input" in run_command("evaluate", "--state", states[0], "-o", states[0]).stderr
    assert "is an input" in run_command("save-state", rows, *roles, "-o", rows).stderr


@pytest.mark.parametrize("key", ["cutoff", "time"])
def test_backtest_saved_in_parts_keeps_horizons_and_dependence_of_cutoffs(tmp_path, key):
    rng, (cutoffs, steps, series) = (
        np.random.default_rng(0),
        np.indices((12, 14, 12)).reshape(3, -1),
    )
    frame = pl.DataFrame({"cutoff": cutoffs, "time": cutoffs + steps + 1, "u": series, "y": 0.0})
    errors = rng.normal(5, 1, (2, len(steps)))
    frame = frame.with_columns(old=errors[0], new=errors[1] + rng.normal(size=12)[cutoffs])
    frame = frame.filter(pl.col("time").is_between(2, 24))
    roles = {"actual": "y", "predicted": ["old", "new"], "series": "u"}
    roles |= {"time": "time", "cutoff": "cutoff"}
    state = prm.load_state(save_parts(frame.partition_by(key), tmp_path, roles))
    rows = prm.audit(frame, **roles)
    assert_tables_match(state.compare("old"), rows.compare("old"))
    assert_tables_match(state.evaluate("horizon"), rows.evaluate("horizon"))


def test_daily_csv_files_merge_despite_guessed_dtypes(tmp_path):
    contents = [
        "2026-03-28T12:00+01:00,7,1\n2026-03-28T13:00+01:00,7,1",
        "2026-03-30T12:00+02:00,7,3\n2026-03-30T13:00+02:00,x,5",
        "",
    ]
    paths = [tmp_path / f"{index}.csv" for index in range(3)]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(f"at,shop,e\n{content}")
    state = prm.load_state(save_parts(paths, tmp_path, {"error": "e"}, by="shop"))
    assert state.evaluate("shop")["shop", "n"].rows() == [("7", 3), ("x", 1)]
    assert state.evaluate(pl.col("at").dt.day())["at", "mae"].rows() == [(28, 1), (30, 4)]


def test_default_metrics_include_that_of_compare(tmp_path):
    other = FORECAST | {0.5: "base"}
    models = {"a": prm.quantiles(FORECAST), "b": prm.quantiles(other)}
    state = prm.load_state(save_day(tmp_path / "s.parquet", predicted=models))
    assert_tables_match(
        state.compare("a"), DAY.reg.audit(actual="y", predicted=models).compare("a")
    )


def test_constant_second_date_and_numpy_parameter_are_saved(tmp_path):
    frame = pl.concat([DAY, NEXT_DAY]).with_columns(run=dt.date(2026, 5, 1))
    path = save_day(tmp_path / "s.parquet", frame, metrics=prm.metrics.within(np.int64(5)))
    assert prm.load_state(path).over_time("1d")["n"].to_list() == [50, 50]


def test_key_that_cells_cannot_represent_raises(tmp_path):
    for key in (pl.col("day").dt.weekday(), pl.col("g").alias("§n")):
        with pytest.raises(prm.InputError, match="Give it an alias"):
            save_day(tmp_path / "s.parquet", by=key)
    with pytest.raises(prm.InputError, match="not in the saved state"):
        prm.load_state(save_day(tmp_path / "s.parquet")).evaluate(pl.len().over("g") > 9)
    for use_path in (prm.load_state, save_day):
        with pytest.raises(prm.InputError, match="Expected a path, not a NoneType"):
            use_path(None)
