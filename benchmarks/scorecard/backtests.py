"""How often `compare` and `rank_models` separate the models of a simulated backtest."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import (
    ALPHA,
    Case,
)

_HISTORY_LENGTH = 30


@dataclass(frozen=True)
class Scenario:
    """Three models forecast `horizon` steps from every step, so that their windows overlap."""

    series_count: int = 200
    cutoff_count: int = 30
    horizon: int = 6
    gain: float = 0.0
    """By how much the errors of the model "b" are smaller."""
    series_effect: float = 0.2
    shock_effect: float = 0.05
    cutoff_effect: float = 0.0


SCENARIOS = {
    "30 cutoffs": Scenario(),
    "30 cutoffs, 20 series": Scenario(series_count=20),
    "30 cutoffs, strong shocks": Scenario(shock_effect=0.2),
    "30 cutoffs, cutoff effects": Scenario(cutoff_effect=0.2),
    "100 cutoffs, strong shocks": Scenario(50, cutoff_count=100, shock_effect=0.2),
    "12 cutoffs": Scenario(cutoff_count=12),
    "12 cutoffs, strong shocks": Scenario(cutoff_count=12, shock_effect=0.2),
}


def simulate_audit(scenario, seed):
    """Return a backtest whose errors accumulate the innovations between cutoff and time."""
    rng, series_count = np.random.default_rng(seed), scenario.series_count
    time_count = scenario.cutoff_count + scenario.horizon
    series, cutoff, step = np.indices(
        (series_count, scenario.cutoff_count, scenario.horizon)
    ).reshape(3, -1)
    time, sizes = cutoff + step + 1, rng.lognormal(0, 0.5, series_count)
    shared = rng.normal(size=(series_count, time_count)) + 0.5 * rng.normal(size=time_count)
    predictions = {}
    for name in "abc":
        walks = (shared + 0.5 * rng.normal(size=shared.shape)).cumsum(axis=1)
        effects = rng.normal(0, scenario.series_effect, series_count)[series]
        effects += scenario.shock_effect * rng.normal(size=time_count)[time]
        effects += scenario.cutoff_effect * rng.normal(size=scenario.cutoff_count)[cutoff]
        errors = (walks[series, time] - walks[series, cutoff]) * sizes[series] * np.exp(effects)
        predictions[name] = errors * (1 - scenario.gain * (name == "b"))
    past = sample_ar1(rng, (series_count, _HISTORY_LENGTH), 0.5) * sizes[:, None]
    past_series, past_time = np.indices(past.shape).reshape(2, -1)
    return prm.audit(
        pl.DataFrame({"id": series, "cutoff": cutoff, "t": time, "y": 0.0, **predictions}),
        actual="y",
        predicted=list(predictions),
        series="id",
        time="t",
        cutoff="cutoff",
        history=pl.DataFrame({"id": past_series, "t": -past_time, "y": past.ravel()}),
    )


def compare_models(scenario, seed, factor):
    """Return whether "b", whose errors are `factor` times smaller, differs from "a" in MASE."""
    audit = simulate_audit(replace(scenario, gain=1 - 1 / factor), seed)
    # The adjustment for two challengers would flatter the rate of one.
    return audit.compare("a", metric="mase")["p_value"][0] <= ALPHA


def exclude_model(scenario, seed, factor):
    """Return whether "a" is outside the best set."""
    table = simulate_audit(replace(scenario, gain=1 - 1 / factor), seed).rank_models()
    return not table.filter(predicted="a")["in_best_set"][0]


CASES = [
    *(
        Case(
            f"backtest, {name}", "compare", partial(compare_models, scenario), 1.15, run_share=0.25
        )
        for name, scenario in SCENARIOS.items()
    ),
    Case(
        "backtest, 30 cutoffs",
        "rank_models",
        partial(exclude_model, Scenario()),
        1.15,
        run_share=0.25,
    ),
]
