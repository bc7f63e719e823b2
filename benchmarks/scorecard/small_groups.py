"""The coverage of nominal 95% intervals in short periods, and in groups with few events."""

import datetime as dt

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.intervals import compute_coverage

DAY_COUNT = 182
SPARSE_GROUP_SIZE = 30
EVENT_RATE = 0.05
METRICS = ["mae", "rmse", "bias"]
PERIOD_SCENARIOS = {
    "weeks, 50 rows a day": ("1w", 50, 0.0, 0.0),
    "weeks, 50 rows a day, day effects": ("1w", 50, 0.5, 0.0),
    "weeks, 50 rows a day, AR(1) 0.6 day effects": ("1w", 50, 0.5, 0.6),
    "weeks, 1 row a day": ("1w", 1, 0.0, 0.0),
    "weeks, 1 row a day, AR(1) 0.6 day effects": ("1w", 1, 1.0, 0.6),
    "months, 50 rows a day, AR(1) 0.6 day effects": ("1mo", 50, 0.5, 0.6),
    "days, 50 rows a day, AR(1) 0.6 day effects": ("1d", 50, 0.5, 0.6),
}


def measure_period_coverage(every, rows_per_day, effect_std, autocorrelation, run_count, seed=0):
    """Return each metric's coverage over all periods of `run_count` audits of 26 weeks."""
    rng, tables = np.random.default_rng(seed), []
    day_indices = np.repeat(np.arange(DAY_COUNT), rows_per_day)
    days = pl.select(dt.date(2024, 1, 1) + pl.duration(days=pl.Series(day_indices))).to_series()
    for _ in range(run_count):
        effects = effect_std * sample_ar1(rng, DAY_COUNT, autocorrelation)
        frame = pl.DataFrame({"day": days, "err": rng.normal(effects[day_indices])})
        tables.append(prm.audit(frame, error="err").over_time(every, metrics=METRICS))
    std = np.hypot(1, effect_std)
    return compute_coverage(
        pl.concat(tables), {"mae": std * np.sqrt(2 / np.pi), "rmse": std, "bias": 0.0}
    )


def measure_sparse_coverage(group_count, seed=0):
    """Return each metric's coverage for Poisson counts that are predicted by their true rate.

    A group without an event may have a null interval. Any other null is a miss.
    """
    rng, row_count = np.random.default_rng(seed), group_count * SPARSE_GROUP_SIZE
    groups = np.arange(row_count) // SPARSE_GROUP_SIZE
    frame = pl.DataFrame({"g": groups, "y": rng.poisson(EVENT_RATE, row_count), "p": EVENT_RATE})
    table = prm.audit(frame, actual="y", predicted="p").evaluate("g", metrics=METRICS, ci=0.95)
    has_event = pl.Series(np.bincount(groups, frame["y"]) > 0)
    mae = 2 * EVENT_RATE * np.exp(-EVENT_RATE)
    return {
        name: compute_coverage(
            table.filter(has_event | table[f"{name}_lo"].is_not_null()), {name: value}
        )[name]
        for name, value in {"mae": mae, "rmse": EVENT_RATE**0.5, "bias": 0.0}.items()
    }


COVERAGE = {
    name: lambda count, seed, s=scenario: measure_period_coverage(*s, count // 4, seed)
    for name, scenario in PERIOD_SCENARIOS.items()
} | {"groups of 30 rows, 5% events": lambda count, seed: measure_sparse_coverage(10 * count, seed)}
