"""What identifies one forecast, in long tables, wide tables, joins and hierarchies."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm

ROWS = pl.DataFrame(
    {"id": np.arange(3).repeat(4), "ds": np.tile(range(4), 3), "y": np.arange(12.0)}
)
WIDE = ROWS.with_columns(cutoff=-1, a=pl.col("y") + 1, b=pl.col("y") + 3)
LONG = WIDE.unpivot(["a", "b"], index=["id", "ds", "y"], variable_name="model")
LONG_ROLES = {"actual": "y", "predicted": "value", "model": "model"}
WIDE_ROLES = {"actual": "y", "predicted": "a", "series": "id", "time": "ds"}
DESCRIPTIONS = {
    "row number": pl.int_range(pl.len()),
    "constant for each model": pl.col("model") + " v2",
    "on some rows of one model": pl.when(pl.col("model") == "a", pl.col("ds") > 1).then(
        pl.lit("x")
    ),
    "timestamp": pl.datetime(2024, 1, 1) + pl.duration(seconds=pl.int_range(pl.len())),
    "list": pl.concat_list("value"),
}


@pytest.mark.parametrize("roles", [{}, {"series": "id", "time": "ds"}])
@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_describing_column_is_no_key(name, roles):
    rows = LONG.select(DESCRIPTIONS[name].alias("first"), pl.all(), last=DESCRIPTIONS[name])
    row = prm.audit(rows, **LONG_ROLES, **roles).compare("a").row(0, named=True)
    assert (row["n"], row["n_unpredicted"], row["diff"]) == (12, 0, 2)


def test_key_stays_where_models_forecast_different_targets():
    rows = LONG.filter(pl.col("id") == pl.col("model").replace_strict({"a": 0, "b": 1}))
    assert prm.audit(rows, **LONG_ROLES).compare("a")["n"].item() == 0


def test_samples_numbered_through_table_stay_separate_forecasts():
    rows = pl.DataFrame({"origin": np.repeat([1, 2, 1, 2], 2), "y": np.repeat([0, 10], 4)})
    rows = rows.with_row_index("draw").with_columns(
        target="y", value=pl.col("y") + pl.col("origin")
    )
    audit = prm.audit(rows, actual="y", predicted="value", sample_id="draw")
    assert audit.evaluate(metrics="crps")["n", "crps"].row(0) == (4, 1.5)


@pytest.mark.parametrize("roles", [LONG_ROLES, {"actual": "y", "predicted": "value"}])
def test_actual_without_forecast_is_unpredicted_in_join(roles):
    predictions = LONG.filter(pl.col("id") == 0, model="a").drop("y")
    audit = prm.audit(predictions, actuals=ROWS, keys=["id", "ds"], **roles)
    assert audit.check("mae < 2")["n", "n_unpredicted", "passed"].row(0) == (4, 8, False)


def test_rows_of_actuals_reach_every_cutoff_and_earlier_ones_are_history():
    forecasts = pl.concat(LONG.filter(pl.col("ds") == 2).with_columns(cutoff=c) for c in (0, 1))
    rows = pl.concat([forecasts.drop("y"), ROWS], how="diagonal")
    audit = prm.audit(rows, **LONG_ROLES, series="id", time="ds", cutoff="cutoff")
    # Of the times without a forecast, 0 is known at the first cutoff, and 1 and 3 are not.
    assert audit.evaluate()["n", "n_missing", "n_unpredicted", "mae"].row(0) == (6, 0, 6, 1)


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.lazy])
@pytest.mark.parametrize("cutoff", [None, "cutoff"])
@pytest.mark.parametrize(
    "rows",
    [
        pl.concat([WIDE, WIDE]),
        pl.concat([WIDE, WIDE]).with_row_index(),
        pl.concat([WIDE, WIDE[:1].with_columns(a=9.0)]),
        pl.concat([WIDE, WIDE[:1].with_columns(y=9.0)]),
    ],
)
def test_duplicate_rows_of_wide_table_raise(rows, cutoff, convert):
    with pytest.raises(prm.InputError, match=r'several forecasts for id="0".* ds="0"'):
        prm.audit(convert(rows), **WIDE_ROLES, cutoff=cutoff)


def test_repeats_by_design_are_accepted_but_not_summed():
    scenarios = pl.concat(WIDE.with_columns(scenario=pl.lit(name)) for name in "xy")
    audit = prm.audit(scenarios, **WIDE_ROLES, cutoff="cutoff")
    assert audit.evaluate("scenario")["n"].to_list() == [12, 12]
    with pytest.raises(prm.InputError, match="several forecasts"):
        audit.evaluate_levels([[]])
    sales = pl.concat([WIDE, WIDE.with_columns(pl.col("y", "a") * 2)])
    assert prm.audit(sales, **WIDE_ROLES).evaluate_levels([["id"]])["mae"].item() == 3


def test_rows_of_weight_zero_are_neither_duplicates_nor_summed():
    rows = pl.concat(
        [WIDE.with_columns(w=1), WIDE.with_columns(w=0, a=1e6)], how="vertical_relaxed"
    )
    assert prm.audit(rows, **WIDE_ROLES, weight="w").evaluate_levels([[]])["mae"].item() == 3


def test_hierarchy_keeps_forecast_dates_apart():
    rows = pl.concat(LONG.with_columns(forecast_date=dt.date(2024, 1, day)) for day in (1, 2))
    rows = rows.with_columns(ds=pl.date(2024, 2, pl.col("ds") + 1))
    table = prm.audit(rows, **LONG_ROLES, series="id").evaluate_levels([[]])
    assert table["n", "mae"].rows() == [(8, 3), (8, 9)]


@pytest.mark.parametrize(
    ("own", "other"),
    [([0.5, 0.1 + 0.2], [0.5, 0.3]), (["a", "B "], ["a", "b"]), (["10", "7"], ["10", "007"])],
)
def test_partly_matching_keys_raise(own, other):
    tables = pl.DataFrame({"k": own, "p": 1}), pl.DataFrame({"k": other, "y": 1})
    with pytest.raises(prm.InputError, match="1 keys match only partly"):
        prm.audit(tables[0], actuals=tables[1], keys="k", actual="y", predicted="p")


def test_float32_keys_match_in_join_and_history():
    rows = WIDE.with_columns(pl.col("id") / 10)
    narrow = rows.cast({"id": pl.Float32})
    history = narrow.with_columns(pl.col("ds") - 4)
    audit = prm.audit(
        rows.drop("y"),
        actuals=narrow["id", "ds", "y"],
        keys=["id", "ds"],
        history=history,
        **WIDE_ROLES,
    )
    assert audit.evaluate(metrics="mase")["n", "mase"].row(0) == (12, 1)


def test_join_that_pairs_different_times_raises():
    predictions, actuals = WIDE.filter(ds=0).drop("y"), ROWS.filter(ds=1)
    with pytest.raises(prm.InputError, match='Add "ds" to keys='):
        prm.audit(predictions, actuals=actuals, keys="id", **WIDE_ROLES)


@pytest.mark.parametrize("spelling", ["NORTH", "north.", " north"])
def test_respelled_key_in_history_raises_unless_it_is_another_series(spelling):
    backtest = pl.DataFrame({"store": "north", "t": [4, 5], "y": [5.0, 6.0], "p": [7.0, 8.0]})
    history = pl.DataFrame({"store": "north", "t": [0, 1, 2, 3], "y": [1.0, 2.0, 3.0, 4.0]})
    roles = {"actual": "y", "predicted": "p", "series": "store", "time": "t"}
    respelled = history.with_columns(store=pl.Series([spelling, *["north"] * 3]))
    with pytest.raises(prm.InputError, match="only partly"):
        prm.audit(backtest, history=respelled, **roles).evaluate()
    other = history.with_columns(store=pl.lit(spelling), y=pl.col("y") * 9)
    audit = prm.audit(backtest, history=pl.concat([history, other]), **roles)
    assert audit.evaluate()["mase"].item() == 2


def test_hierarchy_sums_actual_without_forecast_into_each_forecast_of_its_total():
    wide = pl.DataFrame(
        {"s": [1, 2] * 2, "g": "x", "c": 0, "t": [1, 1, 2, 2], "y": 10.0, "p": [11, None, 12, 13]}
    )
    history = pl.DataFrame({"s": [1, 2] * 2, "t": [-1, -1, 0, 0], "y": [1.0, 1.0, 2.0, 2.0]})
    roles = {"actual": "y", "predicted": "p", "series": "s", "time": "t", "cutoff": "c"}
    joined = {"actuals": wide["s", "t", "y"], "keys": ["s", "t"]}
    for table, options in [(wide, {}), (wide.drop_nulls().drop("y"), joined)]:
        levels = prm.audit(table, history=history, **roles, **options).evaluate_levels([[], ["g"]])
        assert levels["n", "n_unpredicted", "mae", "mase"].rows() == [(1, 1, 5.0, 2.5)] * 2
    audit = prm.audit(wide.with_columns(q=9.0), **{**roles, "predicted": ["p", "q"]})
    assert audit.select_models("q").evaluate_levels([[]])["predicted", "mae"].rows() == [("q", 2)]


@pytest.mark.parametrize(
    "codes",
    [
        [100 * year + period for year in (2022, 2023, 2024) for period in range(1, 14)],
        [100 * year + quarter for year in (2022, 2023, 2024) for quarter in range(1, 5)],
        [100 * year + month for year in (22, 23, 24) for month in range(1, 13)],
        [100 * y + week for y in (112, 113, 114, 115) for week in range(1, 53 + (y == 113))],
        [100 * day + hour for day in (20240130, 20240131, 20240201) for hour in range(24)],
    ],
)
def test_codes_that_restart_are_consecutive_steps(codes):
    history = pl.DataFrame({"s": 0, "t": codes, "y": np.arange(len(codes)) * 2.0})
    start = max(i for i in range(1, len(codes)) if codes[i] - codes[i - 1] > 1)
    rows = history[start : start + 3].with_columns(c=codes[start - 1], p=pl.col("y") + 3)
    roles = {"actual": "y", "predicted": "p", "series": "s", "time": "t", "cutoff": "c"}
    table = prm.audit(rows, history=history, season=3, **roles).evaluate("horizon")
    assert table["horizon", "mase"].rows() == [(1, 0.5), (2, 0.5), (3, 0.5)]
