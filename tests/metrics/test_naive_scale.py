import datetime as dt
import math

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest

import polars_regmetrics as prm
from tests.helpers import match_approx


def build_times(start, periods, freq, tz=None):
    return pl.Series(pd.date_range(start, periods=periods, freq=freq, tz=tz))


def build_trading_times(first_time, last_time, freq, tz=None):
    times = pd.date_range("2024-02-26", "2024-03-23", freq=freq, tz=tz)
    times = times[times.day_of_week < 5]
    return pl.Series(times[times.indexer_between_time(first_time, last_time)])


JITTER = pl.Series(np.random.default_rng(0).integers(0, 3_600_000, 60)).cast(pl.Duration("ms"))
# Each calendar is complete, so its lag by position is the expected lag by time.
CALENDARS = {
    "days": build_times("2024-01-01", 60, "D").dt.date(),
    "days before 1970": build_times("1969-12-01", 60, "D").dt.date(),
    "days with jitter": build_times("2024-01-01 03:00", 60, "D") + JITTER,
    "days across daylight saving": build_times("2024-03-01", 60, "D", "America/New_York"),
    "business days": build_times("2024-01-01", 60, "B").dt.date(),
    "three weekdays": build_times("2024-01-01", 60, pd.offsets.CDay(weekmask="Mon Wed Fri")),
    "two days": build_times("2024-01-01", 60, "2D").dt.date(),
    "weeks": build_times("2024-01-01", 60, "W").dt.date(),
    "four weeks": build_times("2024-01-01", 60, "28D").dt.date(),
    "month starts": build_times("2020-01-01", 60, "MS").dt.date(),
    "month ends": build_times("2020-01-01", 60, "ME", "Europe/Berlin"),
    "business month ends": build_times("2020-01-01", 60, "BME").dt.date(),
    "quarter ends": build_times("2000-01-01", 60, "QE").dt.date(),
    "years": build_times("1960-01-01", 60, "YS").dt.date(),
    "hours": build_times("2024-01-01", 200, "h").dt.cast_time_unit("ns"),
    "hours across spring transition": build_times("2024-03-07", 200, "h", "America/New_York"),
    "hours across autumn transition": build_times("2024-10-30", 200, "h", "America/New_York"),
    "hours at half-hour offset": build_times("2024-01-01", 200, "h", "Asia/Kolkata"),
    "six local hours": build_times("2024-03-01", 90, "6h").dt.replace_time_zone("America/New_York"),
    "five hours": build_times("2024-01-01", 200, "5h"),
    "36 hours": build_times("2024-01-01", 60, "36h"),
    "90 minutes": build_times("2024-01-01", 200, "90min"),
    "minutes": build_times("2024-01-01 23:00", 200, "min").dt.cast_time_unit("ms"),
    "office hours": build_trading_times("09:00", "17:00", "h"),
    "trading half hours": build_trading_times("09:30", "16:00", "30min", "America/New_York"),
    "durations": pl.Series(range(0, 600, 10)).cast(pl.Duration("ms")),
    "times of day": build_times("2024-01-01", 60, "15min").dt.time(),
}
DAYS = CALENDARS["days"]


def compute_scale(times, actuals, **options):
    frame = pl.DataFrame({"t": times, "y": pl.Series(actuals, dtype=pl.Float64)})
    return frame.select(prm.naive_scale("y", order_by="t", **options)).item()


def build_history(times, seed):
    """Return shuffled rows with four absent timestamps, and the full actuals with NaN for those."""
    rng = np.random.default_rng(seed)
    actuals = rng.normal(size=len(times))
    actuals[rng.choice(len(times), 4, replace=False)] = np.nan
    frame = pl.DataFrame({"t": times, "y": actuals}).drop_nans("y")
    return frame.sample(fraction=1, shuffle=True, seed=seed), actuals


def compute_expected(actuals, season, power=1):
    return np.nanmean(np.abs(actuals[season:] - actuals[:-season]) ** power)


@pytest.mark.parametrize("calendar", CALENDARS)
def test_temporal_order_skips_pairs_with_absent_end(calendar):
    for seed, (season, power) in enumerate([(1, 1), (5, 2), (12, 1)]):
        frame, actuals = build_history(CALENDARS[calendar], seed)
        scale = frame.select(prm.naive_scale("y", season, power, order_by="t")).item()
        assert scale == match_approx(compute_expected(actuals, season, power)), season


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("us")], ids=str)
def test_each_group_uses_its_own_calendar(dtype):
    names = ["days", "business days", "month starts", "weeks"]
    histories = [build_history(CALENDARS[name].cast(dtype), 0) for name in names]
    frames = [frame for frame, _ in histories]
    frames += [frames[0][:1], frames[0].with_columns(t=pl.lit(None, dtype))]
    panel = pl.concat(frame.with_columns(id=i) for i, frame in enumerate(frames))
    panel = panel.sample(fraction=1, shuffle=True, seed=0)
    expected = [compute_expected(actuals, 5) for _, actuals in histories] + [None, None]
    scale = prm.naive_scale("y", 5, order_by="t")
    tables = [
        panel.group_by("id").agg(scale),
        panel.lazy().group_by("id").agg(scale).collect(engine="streaming"),
        panel.select("id", scale.over("id")).unique("id"),
    ]
    for table in tables:
        assert table.sort("id")["y"].to_list() == match_approx(expected)


def test_timestamp_between_steps_forms_no_pair():
    times = CALENDARS["hours"]
    extra_time = times[30:31].dt.offset_by("17m")
    assert compute_scale(pl.concat([times, extra_time]), [*range(200), 999], season=24) == 24


def test_sparse_daily_rows_are_not_treated_as_monthly():
    rng = np.random.default_rng(0)
    actuals = np.where(rng.random(1000) < 0.1, rng.normal(size=1000), np.nan)
    frame = pl.DataFrame({"t": build_times("2020-01-01", 1000, "D"), "y": actuals}).drop_nans("y")
    assert compute_scale(frame["t"], frame["y"]) == match_approx(compute_expected(actuals, 1))
    assert compute_scale(DAYS.gather([0, 1, 37]), [1, 3, 50]) == 2


def test_null_actuals_keep_their_weekdays_as_steps():
    actuals = [i if day.weekday() < 5 else None for i, day in enumerate(DAYS)]
    assert compute_scale(DAYS, actuals, season=7) == 7


def test_null_timestamp_is_excluded_and_nan_actual_propagates():
    assert compute_scale([None, *DAYS[:3]], [99, 1, 3, 7]) == 3
    assert math.isnan(compute_scale(DAYS[:3], [1, math.nan, 7]))


@pytest.mark.parametrize("calendar", ["days", "hours"])
@pytest.mark.parametrize("row_count", [0, 1, 3])
def test_series_of_at_most_one_season_gives_null(calendar, row_count):
    assert compute_scale(CALENDARS[calendar][:row_count], range(row_count), season=3) is None


def test_identical_duplicate_rows_count_once():
    assert compute_scale(DAYS.gather([0, 1, 1, 1, 2, 0]), [1, 3, 3, 3, 7, 1]) == 3


def test_timestamp_with_conflicting_actuals_is_absent():
    assert compute_scale(DAYS.gather([0, 1, 2, 2, 3, 4]), [1, 3, 50, 60, 4, 8]) == 3


def test_ungrouped_panel_error_names_order_by():
    with pytest.raises(pl.exceptions.PolarsError, match="order_by='t' has duplicate timestamps"):
        compute_scale(pl.concat([DAYS, DAYS]), range(120))


@pytest.mark.parametrize(
    ("order_by", "expected"),
    [
        ("t", 2),
        (["t"], 2),
        (cs.date(), 2),
        ("step", 5),
        (pl.col("t").rank(), 5),
        (["t", "step"], 5),
        ([pl.col("t").dt.month(), pl.col("t").dt.day()], 5),
        (None, 6),
    ],
)
def test_only_one_temporal_column_lags_by_time(order_by, expected):
    days = [dt.date(2024, 1, day) for day in (2, 1, 16)]
    frame = pl.DataFrame({"t": days, "step": [2, 1, 16], "y": [3, 1, 11]}).cast({"y": pl.UInt8})
    assert frame.select(prm.naive_scale("y", order_by=order_by)).item() == expected


def test_each_actual_column_keeps_its_name():
    frame = pl.DataFrame({"t": DAYS[:3], "a": [1, 2, 3], "b": [0, 5, 10]})
    scales = frame.select(prm.naive_scale(pl.col("a", "b"), order_by="t"))
    assert scales.to_dicts() == [{"a": 1, "b": 5}]


@pytest.mark.parametrize("options", [{"season": 0}, {"season": 1.5}, {"power": 0}], ids=str)
def test_invalid_argument_error_names_parameter(options):
    with pytest.raises(prm.InputError, match=f"{next(iter(options))} must be"):
        prm.naive_scale("y", **options)
