import datetime as dt

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.analysis.incidents.samples import DAY, IN_PAIR, ROLES, build_panel, build_rows, to_date
from tests.helpers import match_approx


def list_incidents(frame, *columns, **options):
    roles = ROLES | options.pop("roles", {})
    table = prm.audit(frame.drop("t"), **roles).find_incidents(*columns, **options)
    return [
        (segment, *(None if x is None else (x - to_date(0)).days for x in (start, end)))
        for segment, start, end in table["segment", "start", "end"].rows()
    ]


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (1, []),
        (1 + 2 * (IN_PAIR & (DAY >= 50)), [("region = north & plan = pro", 50, None)]),
        (1 + 999 * (IN_PAIR & (DAY == 59)), [("region = north & plan = pro", 59, None)]),
        (1 + 2 * (IN_PAIR & DAY.is_between(20, 24)), [("region = north & plan = pro", 20, 24)]),
        (1 + 2 * ((pl.col("plan") == "free") & (DAY >= 30)), [("plan = free", 30, None)]),
        (1 + 2 * ((pl.col("age") >= 60) & (DAY >= 40)), [("age >= 60", 40, None)]),
        (1 + 2 * (DAY >= 45), [("all rows", 45, None)]),
        (1 + 9 * (DAY == 33), [("all rows", 33, 33)]),
        (1 + 2 * (DAY < 30), []),
        (1 + 4 * IN_PAIR, []),
        (1 + 2 * (DAY % 7 < 2), []),
        (1 - 0.8 * ((pl.col("plan") == "free") & (DAY >= 30)), []),
        (1 + 900 * (pl.row_index() == 20_000), []),
        (
            (1 + 2 * (DAY >= 45)) * (1 + 3 * (IN_PAIR & (DAY >= 52))),
            [("all rows", 45, None), ("region = north & plan = pro", 52, None)],
        ),
        (
            1 + 2 * (IN_PAIR & DAY.is_between(10, 14)) + 2 * (IN_PAIR & (DAY >= 55)),
            [("region = north & plan = pro", 55, None), ("region = north & plan = pro", 10, 14)],
        ),
    ],
)
def test_planted_incidents_are_found_once_with_their_dates(scale, expected):
    assert list_incidents(build_rows(scale)) == expected


@pytest.mark.parametrize("offset", [-25, 0.6])
def test_shift_is_an_incident_in_the_bias(offset):
    frame = build_rows(offset=offset * ((pl.col("region") == "west") & (DAY >= 40)))
    table = prm.audit(frame.drop("t"), **ROLES).find_incidents()
    assert table["segment", "metric", "start"].rows() == [("region = west", "bias", to_date(40))]


@pytest.mark.parametrize(
    "metric", ["mae", "rmse", "wape", "r2", "within:1", "pinball:0.9", "poisson_deviance"]
)
@pytest.mark.parametrize("weight", [None, "age"])
def test_values_are_those_of_the_selected_rows(metric, weight):
    frame = build_rows(1 + 3 * (IN_PAIR & DAY.is_between(40, 49)))
    audit = prm.audit(frame, **ROLES, weight=weight)
    (row,) = audit.find_incidents(["region", "plan"], metric=metric).to_dicts()
    rows, before = frame.filter(pl.sql_expr(row["where"])), frame.filter(IN_PAIR, DAY < 40)
    assert_frame_equal(rows, frame.filter(IN_PAIR, DAY.is_between(40, 49)))
    value, reference = (
        prm.audit(x, **ROLES, weight=weight).evaluate(metrics={"v": metric})["v"][0]
        for x in (rows, before)
    )
    assert [row["n"], row["value"], row["reference_value"]] == match_approx(
        [rows.height, value, reference]
    )
    if metric == "mae" and weight is None:
        assert row["impact"] == match_approx((value - reference) * rows.height / (10 * 600))


@pytest.mark.parametrize("columns", [None, ["plan"]])
def test_shift_in_the_mix_is_no_incident(columns):
    frame = build_rows(1 + 4 * (pl.col("region") == "north"))
    frame = frame.filter((pl.col("region") != "north") | (DAY >= 30))
    assert (
        list_incidents(frame, columns, roles={"series": "region", "keys": "id"} if columns else {})
        == []
    )


def test_pending_actuals_are_partial_and_no_incident():
    # The first actuals to arrive are those of the hardest rows.
    is_pending = (DAY >= 57) & ((pl.col("y") - pl.col("p")).abs() < 1.2)
    frame = build_rows().with_columns(y=pl.when(~is_pending).then("y"))
    assert list_incidents(frame) == []
    periods = prm.audit(frame, **ROLES).over_time("1d", ci=None)
    assert periods.filter("partial")["period"].to_list() == list(map(to_date, (57, 58, 59)))


@pytest.mark.parametrize(
    ("is_lost", "segment"), [(IN_PAIR, "region = north & plan = pro"), (pl.lit(True), "all rows")]
)
def test_lost_predictions_are_an_incident(is_lost, segment):
    frame = build_rows().with_columns(p=pl.when(~(is_lost & (DAY >= 58))).then("p"))
    table = prm.audit(frame.drop("t"), **ROLES).find_incidents()
    expected = (segment, "n_unpredicted", to_date(58), None, frame["p"].null_count())
    assert table["segment", "metric", "start", "end", "value"].rows() == [expected]


@pytest.mark.parametrize(
    "time",
    [
        pl.col("day").cast(pl.String),
        pl.col("day").cast(pl.Datetime("ms")) + pl.duration(minutes=pl.row_index() % 600),
        (
            pl.col("day").cast(pl.Datetime) + pl.duration(minutes=pl.row_index() % 600)
        ).dt.replace_time_zone("Asia/Tokyo"),
    ],
    ids=["text", "datetime", "zoned"],
)
def test_where_selects_the_rows_for_any_time(time):
    is_broken = IN_PAIR & DAY.is_between(40, 49)
    frame = build_rows(1 + 3 * is_broken).with_columns(day=time)
    (where,) = prm.audit(frame, **ROLES).find_incidents(["region", "plan"])["where"]
    assert_frame_equal(frame.filter(pl.sql_expr(where)), frame.filter(is_broken))


@pytest.mark.parametrize("weight", [None, "age"])
def test_states_and_scans_give_the_result_of_rows(weight, tmp_path):
    frame = build_rows((1 + (pl.col("region") == "east")) * (1 + 2 * (IN_PAIR & (DAY >= 50))))
    frame = frame.filter((DAY >= 40) | (pl.col("plan") != "free") | (pl.col("id") % 2 == 0))
    frame, roles, keys = (
        frame.drop("id").with_columns(is_late=DAY >= 50),
        ROLES | {"weight": weight},
        ["region", "plan"],
    )
    for index, part in enumerate(frame.iter_slices(11_000)):
        prm.audit(part, **roles).save_state(tmp_path / f"{index}.parquet", by=[*keys, "is_late"])
    rows, *others = (
        prm.audit(frame, **roles),
        prm.audit(frame.lazy(), **roles),
        prm.load_state(tmp_path),
    )
    for analyze in (
        lambda a: a.find_incidents(keys),
        lambda a: a.find_degraded_segments("is_late", False, keys),
    ):
        expected = analyze(rows)
        assert expected["segment"].to_list() == ["region = north & plan = pro"]
        for audit in others:
            assert_frame_equal(analyze(audit), expected)


def test_carrier_is_found_in_real_flights(flights):
    audit = prm.audit(flights, actual="actual", predicted="ridge")
    table = audit.find_incidents(["carrier", "origin", "dest", "hour"])
    assert ("carrier = VX", dt.date(2013, 10, 28)) in table["segment", "start"].rows()


def test_few_dates_give_an_empty_table():
    for day_count in (1, 5):
        assert list_incidents(build_rows().filter(day_count > DAY)) == []


def test_chart_has_both_kinds_of_rows():
    audit = prm.audit(build_rows(1 + 2 * (IN_PAIR & (DAY >= 50))).drop("t"), **ROLES)
    points = pl.DataFrame(prm.report.plot_incident(audit).data["values"])
    means = (
        points.filter(pl.col("label") >= str(to_date(50))).group_by("rows").agg(pl.mean("value"))
    )
    assert dict(means.rows()) == pytest.approx(
        {"region = north & plan = pro": 2.4, "Other rows": 0.8}, 0.15
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "median_ae"}, "built from means"),
        ({"min_ratio": 0.5}, "min_ratio"),
        ({"columns": ["day"]}, 'has the time "day"'),
        ({"previous": 3}, "previous has type int"),
        ({"previous": pl.DataFrame({"a": [1]})}, 'lacks "incident_id"'),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises(prm.InputError, match=message):
        prm.audit(build_rows(), **ROLES).find_incidents(**options)


def test_search_past_the_limit_is_refused():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.normal(size=(4000, 60))).with_row_index("t")
    with pytest.raises(prm.InputError, match="Lower depth"):
        prm.audit(frame, error="column_0", time="t").find_incidents()


@pytest.mark.parametrize("factor", [5, 100])
@pytest.mark.parametrize("rank", [30, 59])
def test_incident_in_one_of_many_unequal_stores_names_the_store(rank, factor):
    frame = build_panel(1 + (factor - 1) * ((pl.col("rank") == rank) & (DAY >= 45)))
    ((segment, start, end),) = list_incidents(frame)
    assert (segment, end) == (f"store = s{rank}", None)
    assert abs(start - 45) <= 2


def test_region_is_named_although_one_store_holds_most_of_its_loss():
    frame = build_panel(1 + 3 * ((pl.col("region") == "west") & (DAY >= 45)))
    frame = frame.with_columns(pl.col("y", "p") * (1 + 19 * (pl.col("store") == "s59")))
    assert [row[0] for row in list_incidents(frame)] == ["region = west"]


def test_rows_whose_label_turns_null_are_no_shift_in_the_mix():
    is_broken = (pl.col("region") == "west") & (DAY >= 40)
    frame = build_rows(1 + 9 * is_broken).with_columns(region=pl.when(~is_broken).then("region"))
    assert list_incidents(frame) == [("all rows", 40, None)]


def test_excluded_range_leaves_no_incident_in_the_other_rows():
    age = pl.col("age")
    frame = build_rows(age * age * (1 + 2 * (age.is_between(30, 44) & (DAY >= 45))) / 1000)
    assert [row[1:] for row in list_incidents(frame)] == [(45, None)]


def test_missing_predictions_are_dated_by_their_first_day():
    frame = build_panel(1).filter(DAY <= 40)
    frame = frame.with_columns(p=pl.when((pl.col("region") != "west") | (DAY < 40)).then("p"))
    assert list_incidents(frame) == [("region = west", 40, None)]
