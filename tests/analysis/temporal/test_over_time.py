import datetime as dt

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from benchmarks.scorecard import intervals
from tests.helpers import build_synthetic_flights, match_approx


def evaluate_over_time(times, every=None):
    errors = np.random.default_rng(0).normal(size=len(times))
    return pl.DataFrame({"t": times, "e": errors}).reg.audit(error="e", time="t").over_time(every)


def build_date_range(start, end, step="1d"):
    return pl.date_range(dt.date(*start), dt.date(*end), step, eager=True)


def test_flights_monthly_bias_matches_reference_values(flights):
    audit = flights.reg.audit(actual="actual", predicted="ridge")
    months = audit.over_time("1mo")
    assert months["bias"].round(2).gather([0, 3]).to_list() == [-4.96, 4.01]


def test_monthly_bias_matches_group_means_and_has_intervals():
    frame = build_synthetic_flights().sort("date")
    expected = frame.group_by_dynamic("date", every="1mo").agg(
        bias=(pl.col("actual") - pl.col("ridge")).mean()
    )
    audit = frame.reg.audit(actual="actual", predicted="ridge")
    months = audit.over_time("1mo")
    assert months["bias"].to_list() == match_approx(expected["bias"].to_list())
    assert not months["partial"].any()
    assert months["bias_lo"].null_count() == 0
    assert audit.over_time("1d")["bias_lo"].null_count() == 0


@pytest.mark.parametrize(
    ("times", "every", "partial"),
    [
        (build_date_range((2024, 1, 2), (2024, 3, 31)), "1mo", [True, False, False]),
        (build_date_range((2024, 1, 1), (2024, 3, 30)), "1mo", [False, False, True]),
        (build_date_range((2024, 1, 5), (2024, 3, 29), "1w"), "1mo", [False, False, False]),
        (build_date_range((2022, 1, 1), (2024, 11, 1), "1mo"), "1y", [False, False, True]),
        (pl.Series(range(5, 30)), 10, [True, False, False]),
    ],
)
def test_incomplete_first_or_last_period_is_partial(times, every, partial):
    assert evaluate_over_time(times, every)["partial"].to_list() == partial


@pytest.mark.parametrize(
    ("times", "period_count"),
    [
        (build_date_range((2024, 1, 1), (2024, 1, 20)), 20),
        (build_date_range((2024, 1, 1), (2024, 5, 1)), 18),
        (build_date_range((2022, 1, 1), (2023, 12, 31)), 24),
        (build_date_range((2010, 1, 1), (2023, 12, 31)), 14),
        (build_date_range((2024, 1, 1), (2024, 6, 1), "1mo"), 6),
    ],
)
def test_default_period_depends_on_time_span(times, period_count):
    assert evaluate_over_time(times).height == period_count


@pytest.mark.parametrize(
    ("zone", "start"), [("America/New_York", (2024, 3, 9)), ("America/Sao_Paulo", (2018, 11, 3))]
)
def test_daily_periods_follow_daylight_saving_transitions(zone, start):
    first = dt.datetime(*start)
    hours = pl.datetime_range(
        first, first + dt.timedelta(hours=71), "1h", time_zone=zone, eager=True
    )
    table = evaluate_over_time(hours, "1d")
    assert table["n"].to_list() == [24, 23, 24]
    assert not table["partial"].any()


def test_monthly_interval_covers_true_bias_under_autocorrelation():
    _, audit = intervals.simulate_audit(intervals.SCENARIOS[-1], run_count=150, seed=0)
    table = audit.over_time("1mo", by="run", metrics="bias").drop_nulls("bias_lo")
    assert table.height > 1000
    assert ((table["bias_lo"] < 0) & (table["bias_hi"] > 0)).mean() > 0.9


def test_invalid_every_or_missing_time_raises_input_error():
    with pytest.raises(prm.InputError, match="every must be"):
        evaluate_over_time(build_date_range((2024, 1, 1), (2024, 2, 1)), "weekly")
    with pytest.raises(prm.InputError, match="time="):
        pl.DataFrame({"e": [1]}).reg.audit(error="e").over_time()


@pytest.mark.parametrize("every", [3, "1q"])
def test_periods_of_month_codes_follow_calendar(every):
    rows = pl.DataFrame({"month": [202211, 202212, *range(202301, 202307)], "e": 1.0})
    table = rows.reg.audit(error="e", time="month").over_time(every, ci=None)
    assert table["period", "partial", "n"].rows() == [
        (202210, True, 2),
        (202301, False, 3),
        (202304, False, 3),
    ]


@pytest.mark.parametrize("zone", ["Europe/London", "Europe/Paris", "Australia/Sydney"])
def test_periods_of_local_days_stored_in_utc_are_local_months(zone, tmp_path):
    days = pl.datetime_range(dt.date(2023, 3, 1), dt.date(2023, 4, 30), time_zone=zone, eager=True)
    rows = pl.DataFrame({"at": days.dt.convert_time_zone("UTC"), "e": days.dt.month()})
    for index, part in enumerate(rows.iter_slices(9)):
        part.reg.audit(error="e").save_state(tmp_path / f"{index}.parquet")
    for audit in (rows.reg.audit(error="e"), prm.load_state(tmp_path)):
        table = audit.over_time("1mo", ci=None)
        assert table["partial", "n", "mae"].rows() == [(False, 31, 3), (False, 30, 4)]


@pytest.mark.parametrize(
    ("codes", "every", "expected"),
    [
        ([202311, 202312, 202401, 202402], "1q", [(202310, True, 2), (202401, True, 2)]),
        ([202312, 202401, 202402, 202403], "1q", [(202310, True, 1), (202401, False, 3)]),
        ([20231230, 20231231, 20240101], "1mo", [(20231201, True, 2), (20240101, True, 1)]),
        ([2024013123, 2024020100], "1d", [(2024013100, True, 1), (2024020100, True, 1)]),
    ],
)
def test_period_codes_are_cut_by_their_dates(codes, every, expected):
    audit = pl.DataFrame({"code": codes, "e": 1.0}).reg.audit(error="e", time="code")
    assert audit.over_time(every)["period", "partial", "n"].rows() == expected
    assert audit.over_time()["n"].sum() == len(codes)
    assert "<html" in audit.report(min_rows=1).to_html()
