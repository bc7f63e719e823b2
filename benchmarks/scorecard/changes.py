"""How often `detect_changes` finds a change, or a false one."""

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import (
    Case,
)

DAYS = pl.date_range(dt.date(2022, 1, 1), dt.date(2024, 6, 30), eager=True)
STEP_DAY, OUTAGE_DAY = dt.date(2024, 4, 1), dt.date(2023, 5, 17)
MAX_DATE_ERROR = dt.timedelta(days=3)


@dataclass(frozen=True)
class Scenario:
    """Errors over 30 months. A day's rows share a scale and an offset, each an AR(1) shock."""

    rows_per_day: int = 20
    autocorrelation: float = 0.6
    shock_std: float = 0.3
    days_per_shock: int = 1
    day_count: int = len(DAYS)
    shock_degrees: float | None = None
    """The degrees of freedom of independent t-distributed shocks, instead of AR(1) ones."""
    sample_noise: Callable = np.random.Generator.standard_normal


_DAY = pl.col("day")
_CHANGES = {
    "step": (lambda factor: 1 + (factor - 1) * (_DAY >= STEP_DAY), STEP_DAY),
    "spike": (lambda factor: 1 + (factor - 1) * (_DAY == OUTAGE_DAY), OUTAGE_DAY),
    "trend": (lambda factor: 1 + (factor - 1) * _DAY.rank("dense") / len(DAYS), None),
}
SCENARIOS = {
    "independent day shocks": Scenario(autocorrelation=0),
    "AR(1) 0.6": Scenario(),
    "AR(1) 0.6, one row a day": Scenario(rows_per_day=1),
    "AR(1) 0.6 by month": Scenario(days_per_shock=30),
    "AR(1) 0.9": Scenario(autocorrelation=0.9),
    "AR(1) 0.9 by month": Scenario(autocorrelation=0.9, days_per_shock=30),
    "heavy-tailed rows (t, 3 degrees)": Scenario(
        sample_noise=lambda rng, size: rng.standard_t(3, size)
    ),
    "true spikes (t shocks, 3 degrees)": Scenario(shock_degrees=3),
}


def simulate_audit(scenario, kind, seed, factor):
    """Return the audit of one run of `scenario`, with a change of `kind` by `factor`."""
    rng = np.random.default_rng(seed)
    shocks = sample_ar1(rng, (2, len(DAYS)), scenario.autocorrelation)
    if scenario.shock_degrees:
        shocks = rng.standard_t(scenario.shock_degrees, shocks.shape)
    day_indices = np.repeat(np.arange(scenario.day_count), scenario.rows_per_day)
    log_scale, offset = scenario.shock_std * shocks[:, day_indices // scenario.days_per_shock]
    errors = (scenario.sample_noise(rng, len(day_indices)) + offset) * np.exp(log_scale)
    regions = rng.choice(["north", "east", "south", "west"], len(errors))
    frame = pl.DataFrame({"day": DAYS[day_indices], "region": regions, "err": errors})
    return prm.audit(frame.with_columns(pl.col("err") * _CHANGES[kind][0](factor)), error="err")


def find_change(scenario, kind, seed, factor):
    """Return whether the change is found with its `kind` and date or, without one, anything."""
    changes = simulate_audit(scenario, kind, seed, factor).detect_changes()["kind", "start"].rows()
    day, tolerance = _CHANGES[kind][1], MAX_DATE_ERROR * (kind == "step")
    return any(
        factor == 1 or (found == kind and (day is None or abs(start - day) <= tolerance))
        for found, start in changes
    )


CASES = [
    Case(
        f"30 months, {name}",
        f"detect_changes, {kind}",
        partial(find_change, SCENARIOS[name], kind),
        effect,
        run_share=0.5,
    )
    for name, kind, effect in [
        *((name, "step", 3) for name in SCENARIOS),
        ("AR(1) 0.6", "spike", 10),
        ("AR(1) 0.6", "trend", 2),
    ]
] + [
    Case(
        f"60 days, AR(1) {rho}",
        "detect_changes, any kind",
        partial(find_change, Scenario(autocorrelation=rho, day_count=60), "step"),
    )
    for rho in (0.6, 0.9)
]
