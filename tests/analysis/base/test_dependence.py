"""Time blocks, short periods and the series of a panel."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from benchmarks.scorecard import panels, small_groups
from tests.helpers import build_synthetic_flights, match_approx

PANEL = panels.generate_panel(panels.Panel(store_count=30, day_count=60), seed=0)


def get_interval(frame, **roles):
    table = prm.audit(frame, error="a", **roles).evaluate(metrics="mae", ci=0.95)
    return list(table["mae_lo", "mae_hi"].row(0))


@pytest.mark.parametrize("interface", [pl.DataFrame, pl.LazyFrame])
def test_unscored_rows_do_not_change_interval(interface):
    frame = PANEL.select("day", "a")
    history = frame.with_columns(pl.col("day").dt.offset_by("-3y"), a=pl.lit(None, pl.Float64))
    assert get_interval(interface(pl.concat([history, frame]))) == match_approx(get_interval(frame))


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ms")])
@pytest.mark.parametrize("sentinel", [dt.date(1, 1, 1), dt.date(1900, 1, 1), dt.date(9999, 12, 31)])
def test_sentinel_date_barely_changes_interval_and_segments(sentinel, dtype):
    frame = PANEL.select("day", "a")
    extended = pl.concat([frame, frame.head(1).with_columns(day=sentinel)]).cast({"day": dtype})
    assert get_interval(extended) == match_approx(get_interval(frame), 0.02)
    segments = prm.audit(extended, error="a").segments("day")
    counts = [extended.filter(pl.sql_expr(where)).height for where in segments["where"]]
    assert segments["n"].to_list() == counts


def test_thousandfold_segment_is_found_in_few_time_steps():
    rng, steps = np.random.default_rng(0), np.repeat(np.arange(12), 90)
    is_large = np.arange(len(steps)) % 3 == 0
    scale = np.where(is_large, 1000 * rng.lognormal(0, 0.8, 12)[steps], 1)
    frame = pl.DataFrame({"t": steps, "large": is_large, "e": rng.normal(0, scale)})
    found = prm.audit(frame, error="e", time="t").worst_segments("large")
    assert found["segment"].to_list() == ["large = true"]


@pytest.mark.parametrize("name", list(small_groups.PERIOD_SCENARIOS)[2:5:2])
def test_weekly_intervals_reach_nominal_coverage(name):
    shares = small_groups.measure_period_coverage(
        *small_groups.PERIOD_SCENARIOS[name], run_count=10
    )
    assert all(0.9 <= share <= 0.995 for share in shares.values()), shares


def test_weekly_intervals_do_not_depend_on_interface(tmp_path):
    PANEL.write_parquet(path := tmp_path / "panel.parquet")
    expected, *others = (
        prm.audit(data, error="a").over_time("1w", metrics=["mae", "median_ae"])
        for data in (PANEL, PANEL.lazy(), path, PANEL.sample(fraction=1, shuffle=True, seed=0))
    )
    assert expected["mae_lo"].null_count() == 0
    for table in others:
        assert_frame_equal(table, expected)


@pytest.mark.parametrize("name", panels.PANELS)
def test_series_key_is_detected(name):
    frame = panels.generate_panel(panels.PANELS[name], seed=0)
    assert 'same series, "store"' in repr(prm.audit(frame, error="a"))


@pytest.mark.parametrize(
    "frame",
    [
        PANEL.select("day", "a", firm=pl.col("store").cast(pl.Int32)),
        PANEL.select("day", "a", StoreID=pl.col("store").cast(pl.Float64)),
        PANEL.sample(fraction=0.6, seed=0),
        PANEL.with_columns(
            pl.col("day").cast(pl.Datetime("ns"))
            + pl.duration(nanoseconds=pl.int_range(pl.len()) * 1_000_000_007)
        ),
    ],
    ids=["integer", "float", "absent rows", "jitter"],
)
def test_series_key_is_detected_in_irregular_panel(frame):
    assert "same series" in repr(prm.audit(frame, error="a"))


def test_ratio_that_holds_in_every_series_gets_verdict():
    frame = panels.generate_panel(panels.Panel(store_effect_std=0, store_size_std=2.5), seed=0)
    audit = prm.audit(frame, error={"a": "a", "b": pl.col("b") / 2})
    assert audit.compare("a")["verdict"].item() == "better"


def test_labels_of_unrelated_rows_are_not_series():
    assert "series" not in repr(prm.audit(build_synthetic_flights(), error="ridge"))


def test_flights_have_no_series(flights):
    assert "series" not in repr(prm.audit(flights, actual="actual", predicted="ridge"))


def test_detected_series_equal_named_cluster():
    assert get_interval(PANEL) == match_approx(get_interval(PANEL, cluster="store", time="day"))


def test_cluster_false_treats_series_as_fixed():
    by_time = get_interval(PANEL.drop("store"))
    assert get_interval(PANEL, cluster=False) == match_approx(by_time)
    assert np.ptp(get_interval(PANEL)) > 1.5 * np.ptp(by_time)


def test_few_series_are_treated_as_fixed():
    frame = PANEL.filter(pl.col("store").str.len_chars() == 1, pl.col("store") < "5")
    assert 'the 5 series of "store" are treated as fixed' in repr(prm.audit(frame, error="a"))
    assert get_interval(frame) == match_approx(get_interval(frame.drop("store")))


def test_panel_gives_few_false_verdicts_and_keeps_power():
    panel = panels.PANELS["staggered starts, 5% of rows absent"]
    assert sum(panels.compare_models(panel, seed, 1)[0] for seed in range(30)) <= 3
    assert all(panels.compare_models(panel, seed, 1.4)[0] for seed in range(5))


@pytest.mark.parametrize("name", ["with day effects", "integer ids"])
def test_one_bad_store_is_found(name):
    assert all(panels.find_store(panels.PANELS[name], seed, 2) for seed in range(4))
