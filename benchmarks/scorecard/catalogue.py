"""Every row of the scorecard, and how one is measured."""

import sys
import time

import numpy as np
import polars as pl

from benchmarks.scorecard import (
    backtests,
    best_sets,
    changes,
    explanations,
    folds,
    incidents,
    intervals,
    panels,
    placebos,
    segments,
    small_groups,
    stories,
)

CASES = [
    case
    for module in (
        intervals,
        panels,
        backtests,
        best_sets,
        folds,
        changes,
        segments,
        explanations,
        placebos,
    )
    for case in module.CASES
]
COVERAGE = intervals.COVERAGE | small_groups.COVERAGE | panels.COVERAGE | explanations.COVERAGE


def measure_case(index, run_count, first_seed):
    """Return the row of the case at `index`. Power has half the runs, and tenfold an eighth."""
    case, start = CASES[index], time.perf_counter()

    def measure_rates(factor, share):
        seeds = range(first_seed, first_seed + max(round(run_count * share * case.run_share), 1))
        rates = np.mean([np.atleast_1d(case.run(seed, factor)) for seed in seeds], axis=0)
        return [*map(float, rates), None][:2]

    false_rate, standard_false_rate = measure_rates(1, 1)
    power, standard_power = measure_rates(case.effect, 1 / 2) if case.effect else (None, None)
    row = {
        "scenario": case.scenario,
        "method": case.method,
        "false": false_rate,
        "effect": case.effect and f"×{case.effect:g}",
        "power": power,
        "×10": case.effect and measure_rates(10, 1 / 8)[0],
        "standard test": case.standard,
        "its false": standard_false_rate,
        "its power": standard_power,
    }
    print(f"{time.perf_counter() - start:.0f} s", *row.values(), sep=" | ", file=sys.stderr)
    return row


def measure_coverage(name, run_count, first_seed):
    """Return the row of the scenario `name`, with the metric that is covered least."""
    shares = COVERAGE[name](run_count, first_seed)
    least, most = min(shares, key=shares.get), max(shares.values())
    return {"scenario": name, "least": shares[least], "metric": least, "most": most}


def measure_scenario(name, run_count, first_seed):
    """Return the row of the scenario `name`, with the mean of each of its outcomes."""
    measure, share = (incidents.SCENARIOS | stories.SCENARIOS)[name]
    seeds = range(first_seed, first_seed + max(round(run_count * share), 1))
    means = pl.DataFrame(list(map(measure, seeds))).mean().row(0, named=True)
    result = "; ".join(f"{outcome}: {mean:.2f}" for outcome, mean in means.items())
    print(name, result, sep=" | ", file=sys.stderr)
    return {"scenario": name, "runs": len(seeds), "mean of each outcome": result}
