"""Intervals and paired verdicts on independent rows, on clusters and on days."""

import datetime as dt
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from scipy import stats

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import (
    Case,
    has_verdict,
    is_significant_clustered,
    is_significant_diebold_mariano,
    is_significant_mean,
)

METRICS = ["mae", "rmse", "bias", "wape", "r2", "pinball:0.9", "median_ae"]
ERROR_DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "Laplace": lambda rng, size: rng.laplace(size=size),
    "lognormal": lambda rng, size: rng.lognormal(0, 0.75, size) - np.exp(0.75**2 / 2),
}
CLUSTER_COUNT = 20
DAY_COUNT = 120
UNIT_EFFECT_STD = 0.5  # Of the error component that a cluster's or a day's rows share.


@dataclass(frozen=True)
class Scenario:
    distribution: str
    row_count: int
    is_weighted: bool = False
    dependence: str = "independent"

    def __str__(self):
        design = {
            "independent": f"n = {self.row_count:,}",
            "cluster": f"{CLUSTER_COUNT} unequal clusters",
            "time": f"{DAY_COUNT} days, AR(1) 0.6",
        }[self.dependence]
        return f"{self.distribution}, {design}{', weighted' if self.is_weighted else ''}"


SCENARIOS = [
    *(
        Scenario(distribution, row_count, is_weighted)
        for distribution in ERROR_DISTRIBUTIONS
        for row_count in (100, 1000)
        for is_weighted in (False, True)
    ),
    Scenario("normal", 1000, dependence="cluster"),
    Scenario("normal", 1200, dependence="time"),
]


def _assign_units(scenario, run_count, rng):
    """Return each row's cluster or day index, with one array row per run."""
    row_indices = np.arange(scenario.row_count)
    if scenario.dependence == "cluster":
        cumulative_sizes = rng.lognormal(0, 1, (run_count, CLUSTER_COUNT)).cumsum(axis=1)
        positions = (row_indices + 0.5) / scenario.row_count
        return np.array([np.searchsorted(run / run[-1], positions) for run in cumulative_sizes])
    return np.tile(row_indices * DAY_COUNT // scenario.row_count, (run_count, 1))


def _sample_errors(scenario, units, rng):
    errors = ERROR_DISTRIBUTIONS[scenario.distribution](rng, units.shape)
    if scenario.dependence == "independent":
        return errors
    autocorrelation = 0.6 if scenario.dependence == "time" else 0.0
    effects = sample_ar1(rng, (len(units), DAY_COUNT), autocorrelation)
    return errors + UNIT_EFFECT_STD * np.take_along_axis(effects, units, axis=1)


def simulate_audit(scenario, run_count, seed, error_ratio=1.0):
    """Return a frame with one group per run, and its audit.

    The errors of model "b" are `error_ratio` times as large as those of model "a".
    """
    rng = np.random.default_rng(seed)
    units = _assign_units(scenario, run_count, rng)
    actual = rng.normal(10, 3, units.shape)
    columns = {
        "run": np.repeat(np.arange(run_count), scenario.row_count),
        "unit": units,
        "y": actual,
        "a": actual - _sample_errors(scenario, units, rng),
        "b": actual - error_ratio * _sample_errors(scenario, units, rng),
        "w": rng.uniform(0.5, 2, units.shape),
    }
    frame = pl.DataFrame({name: column.ravel() for name, column in columns.items()})
    roles = {"weight": "w" if scenario.is_weighted else None}
    if scenario.dependence == "time":
        frame = frame.with_columns(day=dt.date(2024, 1, 1) + pl.duration(days="unit"))
    elif scenario.dependence == "cluster":
        roles["cluster"] = "unit"
    return frame, prm.audit(frame, actual="y", predicted=["a", "b"], **roles)


def compute_population_values(scenario):
    """Return each metric's population value, from NumPy on four million independent rows."""
    rng = np.random.default_rng(0)
    errors = ERROR_DISTRIBUTIONS[scenario.distribution](rng, 4_000_000)
    if scenario.dependence != "independent":
        errors += UNIT_EFFECT_STD * rng.normal(size=len(errors))
    mae, mse = float(np.abs(errors).mean()), float((errors**2).mean())
    return {
        "mae": mae,
        "rmse": mse**0.5,
        "bias": 0.0,
        "wape": mae / float(stats.foldnorm(10 / 3, scale=3).mean()),
        "r2": 1 - mse / 9,
        "pinball:0.9": float(np.maximum(0.9 * errors, -0.1 * errors).mean()),
        "median_ae": float(np.median(np.abs(errors))),
    }


def compute_coverage(table, population_values):
    """Return the share of rows whose interval holds each metric's value. Null is a miss."""
    return {
        name: ((table[f"{name}_lo"] <= value) & (table[f"{name}_hi"] >= value)).sum() / table.height
        for name, value in population_values.items()
    }


def measure_coverage(scenario, run_count, seed=1):
    """Return each metric's coverage."""
    _, audit = simulate_audit(scenario, run_count, seed)
    table = audit.evaluate("run", metrics=METRICS, ci=0.95).filter(predicted="a")
    return compute_coverage(table, compute_population_values(scenario))


def measure_dominant_coverage(cluster_count, sigma, run_count, seed):
    """Return the coverage where each cluster's 20 errors have a lognormal scale."""
    rng, clusters = np.random.default_rng(seed), np.arange(run_count * cluster_count).repeat(20)
    errors = rng.normal(0, rng.lognormal(0, sigma, run_count * cluster_count)[clusters])
    frame = pl.DataFrame({"run": clusters // cluster_count, "cluster": clusters, "e": errors})
    table = prm.audit(frame, error="e", cluster="cluster").evaluate("run", ci=0.95)
    mae = np.exp(sigma**2 / 2) * np.sqrt(2 / np.pi)
    return compute_coverage(table, {"mae": mae, "rmse": np.exp(sigma**2), "bias": 0.0})


def compare_models(scenario, metric, seed, factor):
    """Return whether `compare` and the standard test separate both models."""
    frame, audit = simulate_audit(scenario, 1, seed, factor)
    errors = [(frame["y"] - frame[model]).to_numpy() for model in "ab"]
    differences = np.subtract(*np.abs(errors) ** (2 if metric == "rmse" else 1))
    differences *= frame["w"].to_numpy() if scenario.is_weighted else 1
    units = frame["unit"].to_numpy()
    match scenario.dependence:
        case "independent":
            is_significant = is_significant_mean(differences)
        case "cluster":
            is_significant = is_significant_clustered(differences, units)
        case _:
            is_significant = is_significant_diebold_mariano(np.bincount(units, differences))
    return has_verdict(audit.compare("a", metric=metric)), is_significant


_STANDARD_TESTS = {"independent": "paired t", "cluster": "clustered OLS", "time": "Diebold-Mariano"}
CASES = [
    Case(
        str(scenario),
        f"compare, {metric}",
        partial(compare_models, scenario, metric),
        1.1 if scenario.row_count > 100 else 1.3,
        _STANDARD_TESTS[scenario.dependence],
    )
    for scenario, metric in [
        *((SCENARIOS[index], "mae") for index in (0, 7, 9, 12, 13)),
        *((SCENARIOS[index], "rmse") for index in (8, 12, 13)),
    ]
]
COVERAGE = {
    str(scenario): lambda count, seed, s=scenario: measure_coverage(s, 5 * count, seed)
    for scenario in SCENARIOS
} | {
    f"{size} clusters of lognormal scale, sigma {sigma}": lambda count, seed, n=size, s=sigma: (
        measure_dominant_coverage(n, s, 5 * count, seed)
    )
    for size, sigma in [(12, 1), (30, 1), (30, 1.5), (100, 1.5)]
}
