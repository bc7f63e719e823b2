import datetime as dt

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.io.samples import build_table, create_audit, evaluate_groups, for_each_size, write_file


def write_dates(directory, cells, header="when"):
    return write_file(directory, f"{header},y,p\n" + "".join(f"{cell},1,2\n" for cell in cells))


def list_periods(path, every="1d", **options):
    return create_audit(path, **options).over_time(every, ci=None)["period"].to_list()


@pytest.mark.parametrize(
    "cells",
    [
        ["2023-10", "2024-01"],
        ["2023/10", "2024/01"],
        ["10/2023", "1/2024"],
        ["Oct 2023", "January 2024"],
        ["2023M10", "2024M01"],
        ["2023Q4", "2024Q1"],
        ["20231001", "20240101"],
    ],
)
def test_months_quarters_and_compact_dates_are_time(cells, tmp_path):
    path = write_dates(tmp_path, cells, "date")
    assert list_periods(path) == [dt.date(2023, 10, 1), dt.date(2024, 1, 1)]


def test_month_beside_full_date_stays_label(tmp_path):
    table = build_table(200).with_columns(month=pl.col("day").dt.to_string("%Y-%m"))
    path = write_file(tmp_path, table.write_csv())
    results = [create_audit(data).evaluate("month", ci=0.9) for data in (path, table)]
    assert_frame_equal(*results)
    assert list_periods(path, time="month") == [dt.date(2024, month, 1) for month in (1, 2, 3)]


@pytest.mark.parametrize("cells", [["2010-11", "2011-12", "2012-13"], ["20240101", "20240102"]])
def test_codes_that_resemble_dates_are_not_dates(cells, tmp_path):
    keys = create_audit(write_dates(tmp_path, cells, "code")).evaluate("code")["code"]
    assert keys.cast(pl.String).to_list() == cells


@pytest.mark.parametrize("marker", ["", "NA"])
def test_dates_between_missing_values_are_time(marker, tmp_path):
    table = build_table(12_000).with_columns(
        day=pl.when(pl.int_range(pl.len()).is_between(1500, 10_500)).then("day")
    )
    path = write_file(tmp_path, table.write_csv(null_value=marker))
    assert_frame_equal(evaluate_groups(path), evaluate_groups(table))


def test_text_before_dates_is_rejected(tmp_path):
    path = write_dates(tmp_path, ["unknown"] * 1100 + ["2024-01-01", "2024-01-02"] * 2000)
    with pytest.raises(prm.InputError, match='"unknown" is not a date'):
        create_audit(path).evaluate(ci=0.9)


def test_time_format_outside_sample_is_parsed(tmp_path):
    path = write_dates(
        tmp_path, ["2024-01-01"] * 2000 + ["2024-01-02 06:30"] + ["2024-01-03"] * 2000
    )
    assert list_periods(path, "1h")[1] == dt.datetime(2024, 1, 2, 6)


def test_ambiguous_date_is_rejected_only_where_it_is_used(tmp_path):
    path = write_file(tmp_path, "day,e\n03/04/2024,1\n05/06/2024,3\n")
    audit = prm.audit(path, error="e")
    assert audit.evaluate()["mae"].item() == 2
    for query in (lambda: audit.evaluate("day"), lambda: audit.evaluate(ci=0.9), audit.report):
        with pytest.raises(prm.InputError, match=r'"day", line 2 .* "03/04/2024" may have the day'):
            query()
    audit = prm.audit(path, error="e", date_format="%d/%m/%Y")
    assert audit.evaluate("day")["day"][0] == dt.date(2024, 4, 3)


@pytest.mark.parametrize("mark", "-/.")
def test_two_digit_year_needs_format_where_it_can_be_first(mark, tmp_path):
    path = write_dates(tmp_path, [mark.join(["25", "06", day]) for day in ("17", "18")])
    with pytest.raises(prm.InputError, match="the day or the year first"):
        list_periods(path)
    expected = [dt.date(2025, 6, 17), dt.date(2025, 6, 18)]
    assert list_periods(path, date_format=mark.join(["%y", "%m", "%d"])) == expected


def test_two_digit_year_among_four_digit_years_is_rejected(tmp_path):
    with pytest.raises(prm.InputError, match='"15/01/24" is not a date'):
        list_periods(write_dates(tmp_path, ["13/01/2024", "14/01/2024", "15/01/24"]))


@for_each_size
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Asia/Kathmandu", "America/New_York", "UTC"])
def test_times_with_offsets_have_local_periods(zone, row_count, tmp_path):
    start = pl.lit(dt.datetime(2024, 3, 8)).dt.replace_time_zone(zone)
    table = pl.select(at=start + pl.duration(hours=pl.int_range(row_count)), y=1, p=2)
    path = write_file(tmp_path, table.write_csv(datetime_format="%Y-%m-%d %H:%M:%S%:z"))
    actual, expected = (create_audit(data).over_time("1d", ci=None) for data in (path, table))
    assert actual["period", "n"].rows() == expected["period", "n"].rows()


def test_offsets_of_several_time_zones_give_utc_periods(tmp_path):
    path = write_dates(tmp_path, ["2024-01-02T03:00:00+09:00", "2024-01-01T22:00:00-05:00"])
    assert list_periods(path) == [dt.datetime(2024, 1, day, tzinfo=dt.UTC) for day in (1, 2)]
