"""Real errors, rearranged so that nothing is to be found. They need the shared data."""

import datetime as dt
from functools import cache, partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import FLIGHTS_PATH, FLIGHTS_SEGMENT_COLUMNS
from benchmarks.scorecard.cases import Case, has_verdict, is_significant_clustered

_DAY_INDEX = (pl.col("date") - pl.col("date").min()).dt.total_days()
_LAST_DAY_COUNT = 30


@cache
def read_flights():
    """Return the test flights, with the errors `a` of ridge and `b` of gbm."""
    flights = pl.read_parquet(FLIGHTS_PATH).filter(split="test").drop_nulls("actual").sort("date")
    errors = {"a": pl.col("actual") - pl.col("ridge"), "b": pl.col("actual") - pl.col("gbm")}
    return flights.select(
        "date", *FLIGHTS_SEGMENT_COLUMNS, **errors, day=_DAY_INDEX, week=_DAY_INDEX // 7
    )


@cache
def read_covid():
    """Return the errors `a` of the hub's ensemble and `b` of its baseline, for their medians."""
    forecasts = pl.read_parquet(FLIGHTS_PATH.with_name("covid_quantiles.parquet"))
    table = forecasts.select(
        "model",
        "horizon",
        series=pl.col("location") + pl.col("target_type"),
        date=pl.col("forecast_date").dt.round("1w") + pl.duration(weeks="horizon"),
        error=pl.col("observed") - pl.col("q0.5"),
    ).pivot("model", values="error")
    errors = {"a": "EuroCOVIDhub-ensemble", "b": "EuroCOVIDhub-baseline"}
    return table.select("series", "date", "horizon", **errors, week=_DAY_INDEX // 7).drop_nulls()


def compare_swapped(read_errors, unit, roles, seed, factor):
    """Return whether the models differ, once they are swapped at random in each `unit`."""
    frame = read_errors()
    units = frame[unit].rank("dense").to_numpy()
    is_swapped = np.random.default_rng(seed).random(units.max() + 1)[units] < 0.5
    a, b = (np.where(is_swapped, frame[x], frame[y]) for x, y in ("ab", "ba"))
    audit = prm.audit(frame.select("date", unit, a=a, b=factor * b), error=["a", "b"], **roles)
    return has_verdict(audit.compare("a")), is_significant_clustered(
        factor * abs(b) - abs(a), units
    )


def permute_weeks(seed, factor):
    """Return gbm's errors with the weeks in random order, and the last days' times `factor`."""
    flights = read_flights()
    order = np.random.default_rng(seed).permutation(flights["week"].max() + 1)[flights["week"]]
    days = pl.Series(order * 7 + flights["day"].to_numpy() % 7).rank("dense").cast(pl.Int64) - 1
    is_late = days > days.max() - _LAST_DAY_COUNT
    dates = flights["date"].min() + pl.duration(days=days)
    return flights.select(
        date=dates,
        is_late=is_late,
        error=pl.col("b") * (1 + (factor - 1) * is_late.cast(pl.Float64)),
    )


def find_change(is_dated, seed, factor):
    """Return whether there is a level change or, if `is_dated`, a step within 3 days."""
    frame = permute_weeks(seed, factor)
    changes = prm.audit(frame, error="error").detect_changes()
    if factor == 1 or not is_dated:
        return changes["kind"].is_in(["step", "trend"]).any()
    distances = (changes.filter(kind="step")["start"] - frame.filter("is_late")["date"].min()).abs()
    return (distances <= dt.timedelta(days=3)).any()


def compare_last_days(seed, factor):
    frame = permute_weeks(seed, factor)
    table = prm.audit(frame, error="error").split_gap("is_late", reference=False, metric="mae")
    columns = frame.select(pl.col("error").abs(), _DAY_INDEX // 7, "is_late")
    return has_verdict(table), is_significant_clustered(*(c.to_numpy() for c in columns))


def compare_weeks(seed, factor):
    """Return whether two random weeks differ, as the 14 days of one table."""
    weeks = np.random.default_rng(seed).choice(read_flights()["week"].max(), 2, replace=False)
    is_second = pl.col("week") == weeks[1]
    frame = read_flights().filter(pl.col("week").is_in(weeks.tolist()))
    frame = frame.select(
        is_second=is_second,
        day=pl.col("day") % 7 + 7 * is_second,
        error=pl.col("b") * (1 + (factor - 1) * is_second),
    )
    audit = prm.audit(frame, error="error", time="day")
    return has_verdict(audit.split_gap("is_second", reference=False, metric="mae"))


@cache
def list_pairs():
    """Return the condition of each carrier and origin that holds 3 to 11% of the flights."""
    shares = (
        read_flights().group_by("carrier", "origin").agg(share=pl.len() / read_flights().height)
    )
    pairs = shares.filter(pl.col("share").is_between(0.03, 0.11)).sort("carrier", "origin").rows()
    return [
        (pl.col("carrier") == carrier) & (pl.col("origin") == origin)
        for carrier, origin, _ in pairs
    ]


def find_pair(seed, factor):
    """Return whether a pair whose shuffled errors are scaled ranks first or, without one, any."""
    is_injected = list_pairs()[seed % len(list_pairs())]
    errors = pl.col("b").shuffle(seed) * (1 + (factor - 1) * is_injected)
    frame = (
        read_flights()
        .sample(30_000, seed=seed)
        .select("date", *FLIGHTS_SEGMENT_COLUMNS, err=errors)
    )
    conditions = prm.audit(frame, error="err").worst_segments(FLIGHTS_SEGMENT_COLUMNS)["where"]
    if factor == 1 or conditions.is_empty():
        return len(conditions) > 0
    is_found = pl.sql_expr(conditions[0])
    return (
        frame.select((is_found & is_injected).sum() / (is_found | is_injected).sum()).item() >= 0.8
    )


_PERMUTED = "flights, weeks permuted"
CASES = (
    [
        *(
            Case(
                f"{name}, models swapped by {unit}",
                "compare",
                partial(compare_swapped, read, unit, roles),
                effect,
                "clustered OLS",
            )
            for name, read, unit, roles, effect in [
                ("flights", read_flights, "day", {}, 1.01),
                ("flights", read_flights, "week", {}, 1.02),
                ("flights", read_flights, "dest", {"cluster": "dest"}, 1.01),
                ("COVID", read_covid, "week", {}, 1.8),
                ("COVID", read_covid, "series", {"cluster": "series"}, 3),
            ]
        ),
        Case(_PERMUTED, "detect_changes, last 30 days", partial(find_change, False), 1.3),
        Case(_PERMUTED, "detect_changes, dated step", partial(find_change, True), 3, run_share=0.5),
        Case(_PERMUTED, "split_gap, last 30 days", compare_last_days, 1.2, "clustered OLS"),
        Case("flights, week against week", "split_gap", compare_weeks, 2),
        Case("flights, errors shuffled", "worst_segments", find_pair, 1.25, run_share=0.25),
    ]
    if FLIGHTS_PATH.exists()
    else []
)
