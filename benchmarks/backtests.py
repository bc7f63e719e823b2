"""A backtest of the size of M5 against utilsforecast, and the CRPS against scoringrules."""

import datetime as dt
import resource
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from utilsforecast import losses
from utilsforecast.evaluation import evaluate

import polars_regmetrics as prm
from benchmarks.audits import build_rows
from benchmarks.reporting import build_parser, emit_table, write_section
from benchmarks.scale import MAXRSS_UNITS_PER_MEGABYTE, call_in_subprocess
from benchmarks.timing import (
    assert_columns_close,
    measure_call,
    measure_implementations,
    run_python,
)

ITEM_COUNT, STORE_COUNT, DAY_COUNT, HORIZON = 3049, 10, 1913, 28
MODELS = [f"m{index}" for index in range(5)]
_PRODUCTS, _PLACES = [[], ["category"], ["department"], ["item"]], [[], ["state"], ["store"]]
LEVELS = [product + place for product in _PRODUCTS for place in _PLACES]
_SAMPLE_VALUE_COUNT = 20_000_000


def generate_sales(item_count, first_day, day_count, seed):
    """Return daily counts for each item and store, sorted by series, with M5's long text ids."""
    series = pl.DataFrame({"item": np.arange(item_count).repeat(STORE_COUNT)}).with_columns(
        store=pl.int_range(pl.len()) % STORE_COUNT, department=pl.col("item") % 7
    )
    series = series.with_columns(
        unique_id=pl.format("HOUSEHOLD_{}_{}_CA_{}", "department", "item", "store"),
        category=pl.col("department") % 3,
        state=pl.col("store") % 3,
        rate=np.random.default_rng(0).lognormal(0, 1, series.height),
    )
    series = series if seed else series["unique_id", "rate"]
    days = pl.select(
        ds=dt.date(2011, 1, 29) + pl.duration(days=first_day + pl.int_range(day_count))
    )
    rows = series.join(days, how="cross", maintain_order="left_right")
    rows = rows.with_columns(y=np.random.default_rng(seed).poisson(rows["rate"]).astype(float))
    return (rows if seed else rows.drop("rate")).rechunk()


def generate_m5(item_count):
    """Return the backtest and the history."""
    rows, rng = generate_sales(item_count, DAY_COUNT, HORIZON, 1), np.random.default_rng(2)
    forecasts = {name: pl.col("rate") * rng.lognormal(0, 0.3, rows.height) for name in MODELS}
    return rows.with_columns(**forecasts).drop("rate"), generate_sales(item_count, 0, DAY_COUNT, 0)


def create_audit(backtest, history, **roles):
    roles |= {"actual": "y", "series": "unique_id", "time": "ds"}
    return prm.audit(backtest, predicted=MODELS, history=history, **roles)


def evaluate_with_utilsforecast(backtest, history, names=("mase", "rmsse"), season=1):
    """Return the mean over series of each metric, with a row for each model."""
    metrics = [
        partial(getattr(losses, name), seasonality=season)
        if name in ("mase", "rmsse")
        else getattr(losses, name)
        for name in names
    ]
    table = pl.DataFrame(evaluate(backtest, metrics, MODELS, train_df=history))
    means = table.group_by("metric", maintain_order=True).agg(pl.mean(MODELS))
    return means.transpose(column_names="metric")


def check_ragged_backtest():
    """Assert that both libraries agree on a rolling-origin backtest with ragged series."""
    rng, rows = np.random.default_rng(3), generate_sales(20, 0, 200, 1)
    starts, ends = (
        pl.lit(pl.Series(rng.integers(*bounds, 20))).gather("item")
        for bounds in [(0, 90), (170, 200)]
    )
    rows = rows.with_columns(
        day=pl.col("ds").rank("dense"), y=pl.col("y") + rng.random(rows.height)
    )
    history = rows.filter(pl.col("day").is_between(starts, ends))["unique_id", "ds", "y"]
    cutoffs = history["ds"].unique().sort()[150:190:10].to_frame("cutoff")
    days = (pl.col("ds") - pl.col("cutoff")).dt.total_days()
    backtest = history.join(cutoffs, how="cross").filter(days.is_between(1, 14))
    backtest = backtest.with_columns(
        **{m: pl.col("y") * rng.lognormal(0, 0.3, backtest.height) for m in MODELS}
    )
    names = ["mae", "rmse", "smape", "mase", "rmsse"]
    ours = create_audit(backtest, history, cutoff="cutoff", season=7).evaluate(metrics=names)
    # utilsforecast's sMAPE lacks the factor 2.
    expected = evaluate_with_utilsforecast(backtest, history, names, 7).with_columns(
        pl.col("smape") * 2
    )
    assert_columns_close(ours, expected, names, tolerance=1e-10)


def measure_scaled_metrics(item_count):
    backtest, history = generate_m5(item_count)
    narrow = backtest["unique_id", "ds", "y", *MODELS]
    implementations = {
        "ours": lambda: create_audit(backtest, history).evaluate(metrics=["mase", "rmsse"]),
        "utilsforecast, Polars": partial(evaluate_with_utilsforecast, narrow, history),
        "utilsforecast, pandas": partial(
            evaluate_with_utilsforecast, narrow.to_pandas(), history.to_pandas()
        ),
    }
    timings, results = measure_implementations(implementations, max_rounds=4, budget_seconds=12)
    for result in results.values():
        assert_columns_close(results["ours"], result, ["mase", "rmsse"])
    return build_rows(f"MASE and RMSSE, {history.height:,} rows of history", timings)


def write_m5(item_count, paths):
    for frame, path in zip(generate_m5(item_count), paths, strict=True):
        frame.write_parquet(path)


def measure_levels(paths):
    """Return the seconds and the peak megabytes of this process for all twelve levels."""
    seconds, table = measure_call(
        lambda: create_audit(*paths).evaluate_levels(LEVELS, metrics="rmsse")
    )
    assert table["rmsse"].is_finite().sum() == len(LEVELS) * len(MODELS)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_UNITS_PER_MEGABYTE


def measure_crps(sample_count, value_count, path, scoringrules_python):
    rng, row_count = np.random.default_rng(4), value_count // sample_count
    arrays = {"y": rng.normal(size=row_count), "x": rng.normal(size=(row_count, sample_count))}
    np.savez(path, **arrays)
    frame, expression = pl.DataFrame(arrays), prm.samples("x").against("y").crps()
    timings, results = measure_implementations({"ours": lambda: frame.select(expression).item()})
    output = run_python("-m", "benchmarks.scoringrules_crps", path, executable=scoringrules_python)
    timings["scoringrules"], expected = map(float, output.split())
    np.testing.assert_allclose(results["ours"], expected, rtol=1e-9)
    return build_rows(f"CRPS, {row_count:,} rows of {sample_count:,} samples", timings)


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--scoringrules-python", required=True, help="an interpreter that has it")
    arguments = parser.parse_args()
    item_count, rows = round(ITEM_COUNT * arguments.size_factor), []
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{name}.parquet") for name in ("backtest", "history")]
        # A child inherits its parent's peak memory, so this comes first.
        call_in_subprocess(write_m5, item_count, paths)
        seconds, megabytes = call_in_subprocess(measure_levels, paths)
        for sample_count in (100, 1000):
            value_count, path = (
                round(_SAMPLE_VALUE_COUNT * arguments.size_factor),
                Path(directory, "a.npz"),
            )
            rows += measure_crps(sample_count, value_count, path, arguments.scoringrules_python)
    check_ragged_backtest()
    rows = measure_scaled_metrics(item_count) + rows
    table = pl.DataFrame(rows, ["workload", "ours, ms", "reference", "its ms", "×"], orient="row")
    emit_table("backtests", table, write=arguments.write)
    print(
        text
        := f"RMSSE at all 12 levels, from Parquet, takes {seconds:.1f} s and {megabytes:,.0f} MB.\n"
    )
    if arguments.write:
        write_section("levels", text)


if __name__ == "__main__":
    main()
