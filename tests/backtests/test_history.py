"""Scales from a history, horizons, and the levels of a hierarchy."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._io.preparation import history as history_module
from polars_regmetrics._io.preparation import levels
from tests.backtests.samples import BACKTEST, HISTORY, START, compute_window_scores, create_audit
from tests.helpers import match_approx

METRICS = ["mase", "rmsse"]
EXPECTED = create_audit().evaluate("cutoff", metrics=METRICS)


def test_history_after_cutoff_changes_no_figure_of_that_cutoff():
    is_late = pl.col("ds") > EXPECTED["cutoff"][2]
    for actual in (pl.col("y") * 50, pl.lit(np.nan), pl.lit(None)):
        history = HISTORY.with_columns(y=pl.when(is_late).then(actual).otherwise("y"))
        table = create_audit(history=history).evaluate("cutoff", metrics=METRICS)
        assert_frame_equal(table[:4], EXPECTED[:4], rel_tol=1e-12)
        assert (table["mase"] != EXPECTED["mase"]).fill_null(True)[4:].all()


def test_scale_without_cutoff_stops_before_first_scored_time():
    rows = BACKTEST.filter(cutoff=START + dt.timedelta(80))
    table = create_audit(rows.drop("cutoff"), cutoff=None).evaluate(metrics="mase")
    rows = rows.with_columns(cutoff=pl.col("ds").min().over("id") - dt.timedelta(1))
    assert table["mase"][0] == match_approx(compute_window_scores(rows, "a")["mase"].mean())


HISTORY_FORMS = {
    "shuffled": lambda _: HISTORY.sample(fraction=1, shuffle=True, seed=0),
    "repeated rows": lambda _: pl.concat([HISTORY, HISTORY]),
    "other series": lambda _: pl.concat([HISTORY.with_columns(id=pl.col("id") + "x"), HISTORY]),
    "lazy": lambda _: HISTORY.lazy(),
    "pandas": lambda _: HISTORY.to_pandas(),
    "other dtypes": lambda _: HISTORY.cast({"id": pl.Categorical, "ds": pl.Datetime("ns")}),
    "CSV": lambda path: HISTORY.write_csv(path / "a.csv") or path / "a.csv",
    "Parquet": lambda path: HISTORY.write_parquet(path / "a.parquet") or path / "a.parquet",
}


@pytest.mark.parametrize("form", HISTORY_FORMS)
def test_form_of_history_changes_nothing(form, tmp_path):
    audit = create_audit(history=HISTORY_FORMS[form](tmp_path))
    assert_frame_equal(audit.evaluate("cutoff", metrics=METRICS), EXPECTED, rel_tol=1e-12)


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_pandas])
def test_form_of_backtest_changes_nothing(convert):
    table = create_audit(convert(BACKTEST)).evaluate("cutoff", metrics=METRICS)
    assert_frame_equal(table.drop("cutoff"), EXPECTED.drop("cutoff"), rel_tol=1e-12)


def test_blocks_and_batches_change_nothing(monkeypatch):
    expected_levels = create_audit().evaluate_levels([[], ["region"], ["id"]])
    monkeypatch.setattr(history_module, "_BATCH_ROW_COUNT", 100)
    for module in (history_module, levels):
        monkeypatch.setattr(module, "MAX_MATRIX_CELLS", 300)
    assert_frame_equal(create_audit().evaluate("cutoff", metrics=METRICS), EXPECTED, rel_tol=1e-12)
    assert_frame_equal(create_audit().evaluate_levels([[], ["region"], ["id"]]), expected_levels)


def list_times(start, every, count=40):
    return pl.select(pl.lit(start).dt.offset_by(pl.format(every, pl.int_range(count)))).to_series()


_DAYS, _MIDNIGHT = list_times(START, "{}d", 56), dt.datetime(2024, 3, 30)
CALENDARS = {
    "integers": [pl.Series(range(0, 400, 10))] * 2,
    "business days": [_DAYS.filter(_DAYS.dt.weekday() < 6)] * 2,
    "weeks on different weekdays": [list_times(day, "{}w") for day in _DAYS[:3]],
    "month starts and ends": [list_times(dt.date(2020, 1, day), "{}mo") for day in (1, 31)],
    "hours across a clock change": [
        list_times(_MIDNIGHT, "{}h")
        .dt.replace_time_zone("UTC")
        .dt.convert_time_zone("Europe/Paris")
    ],
}


@pytest.mark.parametrize("name", CALENDARS)
def test_lag_and_horizon_follow_calendar(name):
    history = pl.concat(
        pl.DataFrame(
            {"id": index, "ds": times, "y": np.arange(40.0) ** 2, "cutoff": times[[29] * 40]}
        )
        for index, times in enumerate(CALENDARS[name])
    )
    rows = history.filter(pl.col("ds") > pl.col("cutoff")).with_columns(a=pl.col("y") + 1)
    table = create_audit(rows, history, predicted="a", season=3).evaluate("horizon", metrics="mase")
    scale = np.mean([t**2 - (t - 3) ** 2 for t in range(3, 30)])
    assert table["horizon"].to_list() == list(range(1, 11))
    assert table["mase"].to_list() == match_approx([1 / scale] * 10)


def test_horizon_of_single_step_and_existing_column():
    rows = pl.DataFrame({"cutoff": _DAYS[:20], "ds": _DAYS[7:27], "e": 1.0})
    assert rows.reg.audit(error="e", cutoff="cutoff").evaluate("horizon")["horizon"].item() == 7
    named = rows.with_columns(horizon=pl.lit("week")).reg.audit(error="e", cutoff="cutoff")
    assert named.evaluate("horizon")["horizon"].item() == "week"


_HOURS = list_times(_MIDNIGHT, "{}h", 80)


@pytest.mark.parametrize(
    ("times", "leads", "has_history"),
    [
        *((times, [3, 4, 5], has) for times in (_DAYS, _HOURS) for has in (True, False)),
        *(
            (times, leads, True)
            for times in (_DAYS, pl.Series(range(56)))
            for leads in ([3], [2, 4, 6], [1, 3, 7])
        ),
    ],
)
def test_horizon_counts_skipped_steps(times, leads, has_history):
    rows = pl.DataFrame(
        {"ds": times[[28 + lead for lead in leads]], "cutoff": times[28], "y": 1, "a": 2}
    )
    history = pl.DataFrame({"ds": times, "y": range(len(times))}) if has_history else None
    table = create_audit(rows, history, predicted="a", series=None, season=1).evaluate("horizon")
    assert table["horizon"].to_list() == leads
    assert not has_history or table["mase"].to_list() == [1] * len(leads)


def test_null_in_history_is_null_in_sums_and_absent_row_is_zero():
    history = pl.DataFrame(
        {"id": [*"aaaabbbb"], "ds": [1, 2, 3, 4] * 2, "y": [1, 2, 3, 4, 9, None, 9, 9]}
    )
    rows = pl.DataFrame({"id": [*"ab"], "ds": 5, "cutoff": 4, "y": [5, 9], "a": [4, 9]})
    for past, scale in [(history, 1), (history.drop_nulls(), (8 + 10 + 1) / 3)]:
        table = create_audit(rows, past, predicted="a", season=1).evaluate_levels([[]])
        assert table["mase"].item() == match_approx(1 / scale)


def test_large_integer_keys_and_narrow_times_match_other_dtypes():
    ids = pl.Series([2**60, 2**60 + 1])
    rows = pl.DataFrame({"id": ids, "ds": 5, "cutoff": 4, "y": 0, "a": [1, 2]}).cast(
        {"ds": pl.Int8}
    )
    history = pl.DataFrame({"id": ids.cast(pl.UInt64), "k": [1, 2]}).join(
        pl.DataFrame({"ds": range(300)}), how="cross"
    )
    audit = create_audit(
        rows, history.with_columns(y=pl.col("k") * pl.col("ds")), predicted="a", season=1
    )
    assert audit.evaluate("id")["mase"].to_list() == [1, 1]


def test_null_cutoff_and_irregular_history_are_logged(caplog):
    create_audit(BACKTEST.with_columns(cutoff=pl.when(pl.col("id") != "s4").then("cutoff")))
    assert 'rows whose cutoff is null: "s4"' in caplog.text
    assert "one step apart" not in caplog.text
    create_audit(history=HISTORY.sample(fraction=0.5, seed=0))
    assert "one step apart" in caplog.text


def test_pandas_periods_serve_as_time_and_cutoff():
    months = pd.period_range("2020-01", periods=30, freq="M")
    history = pd.DataFrame({"id": "a", "ds": months, "y": range(30)})
    rows = history[25:].assign(cutoff=months[24], a=lambda frame: frame["y"] + 6)
    table = create_audit(rows, history, predicted="a", season=12).evaluate("horizon")
    assert table["horizon", "mase"].rows() == [(step, 0.5) for step in range(1, 6)]


def test_series_without_scale_are_counted_and_named(caplog):
    history = HISTORY.filter(pl.col("id") != "s1")
    history = history.with_columns(y=pl.when(id="s2").then(0).otherwise("y"))
    audit, scaled = (
        create_audit(history=history),
        BACKTEST.filter(~pl.col("id").is_in(["s1", "s2"])),
    )
    row = audit.evaluate(metrics="mase").row(0, named=True)
    assert (row["n_series"], row["n_missing"]) == (10, BACKTEST.height - scaled.height)
    assert row["mase"] == match_approx(compute_window_scores(scaled, "a")["mase"].mean())
    for text in (caplog.text, repr(audit), audit.report([]).to_html().replace("&#34;", '"')):
        assert 'constant history: "s2"' in text
        assert 'or NaN in it: "s1"' in text


def test_default_metric_is_scaled():
    assert create_audit().compare("a")["metric"].item() == "mase"
    sparse = BACKTEST.with_columns(y=pl.col("y") * (pl.col("w") > 1.2))
    assert create_audit(sparse).rank_models()["metric"][0] == "rmsse"


def test_levels_equal_audits_of_summed_tables():
    table = create_audit().evaluate_levels(
        [[], ["region"], ["region", "id"]], metrics=["rmsse", "mae"]
    )
    assert table["level", "n_series"][::2].rows() == [
        ("total", 1),
        ("region", 3),
        ("region/id", 12),
    ]
    for index, key in enumerate([pl.lit("all"), pl.col("region"), pl.col("id")]):
        rows = BACKTEST.group_by("cutoff", "ds", id=key).agg(pl.sum("y", "a"))
        history = HISTORY.group_by("ds", id=key).agg(pl.sum("y"))
        expected = compute_window_scores(rows, "a", history).mean()["rmsse", "mae"].row(0)
        assert list(table["rmsse", "mae"].row(2 * index)) == match_approx(list(expected))


def test_level_with_skipped_member_is_unpredicted():
    rows = pl.DataFrame({"id": ["a", "b"] * 2, "ds": [1, 1, 2, 2], "y": 5, "p": [4, None, 4, 4]})
    table = rows.reg.audit(actual="y", predicted="p", series="id", time="ds").evaluate_levels([[]])
    assert table["n", "n_unpredicted", "mae"].row(0) == (1, 1, 2.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": HISTORY.drop("y")}, 'history: No column named "y"'),
        ({"history": HISTORY.with_columns(ds=1)}, '"ds" of history is a Int32'),
        (
            {"history": HISTORY.with_columns(id=pl.col("id") + "x")},
            'series, such as id="s0". It has id="s',
        ),
        ({"history": HISTORY.clear()}, "It has no rows"),
        ({"season": 500}, "season=500 steps apart"),
        (
            {"history": pl.concat([HISTORY, HISTORY[5].with_columns(y=0.0)])},
            f'id="s0", ds="{HISTORY["ds"][5]}"',
        ),
        ({"history": None}, "season=7 needs history="),
        ({"season": 0}, "season must be"),
        ({"average": "mean"}, 'average must be "series" or "rows"'),
        ({"series": pl.col("id") + "x"}, "is an expression"),
        ({"cutoff": "region"}, 'The cutoff column "region" is a String'),
    ],
)
def test_invalid_role_raises_input_error(options, message):
    with pytest.raises(prm.InputError, match=message):
        create_audit(**options)


def test_invalid_call_raises_input_error():
    with pytest.raises(prm.InputError, match="Pass history="):
        create_audit(history=None, season=1).evaluate(metrics="mase")
    with pytest.raises(prm.InputError, match="needs a scale"):
        prm.reg("a").against("y").rmsse()
    with pytest.raises(prm.InputError, match='several values for id="s0"'):
        create_audit().evaluate_levels([["horizon"]])
    with pytest.raises(prm.InputError, match="sums point predictions"):
        create_audit().evaluate_levels([[]], metrics="wis")
    with pytest.raises(prm.InputError, match="needs series="):
        BACKTEST.reg.audit(error="a").evaluate_levels([[]])


def test_quantile_forecasts_default_to_scaled_loss():
    models = {name: prm.quantiles({0.5: name, 0.9: pl.col(name) + 1}) for name in "ab"}
    assert create_audit(predicted=models).compare("a")["metric"].item() == "scaled_pinball"


def test_cutoff_inside_month_does_not_know_that_month():
    months = list_times(dt.date(2023, 1, 1), "{}mo", 6).dt.month_end()
    history = pl.DataFrame({"ds": months, "y": [0, 1, 2, 50, 50, 50]})
    for first in (3, 4):
        rows = history[first:].with_columns(cutoff=dt.date(2023, 4, 15), a=pl.col("y") + 1)
        table = create_audit(rows, history, predicted="a", series=None, season=1).evaluate(
            "horizon"
        )
        assert table["horizon", "mase"].rows() == [(step, 1) for step in range(first - 2, 4)]


def test_series_without_shared_steps_lag_by_their_own_rows():
    seconds = np.random.default_rng(0).integers(1, 10**6, (5, 20)).cumsum(axis=1).ravel()
    history = pl.DataFrame({"id": np.arange(5).repeat(20), "y": np.tile(range(0, 40, 2), 5)})
    history = history.with_columns(ds=pl.from_epoch(pl.Series(seconds)))
    rows = history.with_columns(cutoff=pl.col("ds").get(16).over("id"), a=pl.col("y") + 1)
    table = create_audit(rows.filter(pl.col("y") > 32), history, predicted="a", season=1)
    assert table.evaluate("horizon")["horizon", "n", "mase"].rows() == [
        (h, 5, 0.5) for h in (1, 2, 3)
    ]


def test_hierarchy_refuses_months_that_are_dated_differently():
    rows = pl.concat(
        pl.DataFrame({"id": index, "ds": times, "y": 1, "a": 2})
        for index, times in enumerate(CALENDARS["month starts and ends"])
    )
    with pytest.raises(prm.InputError, match="dates one step as both 2020-01-01 and 2020-01-31"):
        prm.audit(rows, actual="y", predicted="a", series="id", time="ds").evaluate_levels([[]])
