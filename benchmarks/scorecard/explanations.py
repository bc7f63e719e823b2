"""False alarms and power of the methods that explain errors, and of metrics that are not means."""

from functools import cache, partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import (
    ALPHA,
    Case,
)
from benchmarks.scorecard.intervals import compute_coverage

POPULATION_SIZE = 1_000_000
NONLINEAR_METRICS = ("median_ape", "gini", "cod", "prb", "spearman", "d2_absolute_error")


def generate_periods(seed, *, factor=1.0, row_count=5000, has_days=False):
    """Return two periods. The mix of `region` and `size`, which both scale the errors, shifts.

    In the second period, the errors of region "b" are multiplied by `factor`.
    """
    rng, frames = np.random.default_rng(seed), []
    for period, shares in enumerate([(0.4, 0.3, 0.2, 0.1), (0.15, 0.2, 0.3, 0.35)]):
        region, device = rng.choice(4, row_count, p=shares), rng.integers(0, 3, row_count)
        size, day = rng.normal(0.5 * period, 1, row_count), rng.integers(0, 60, row_count)
        scale = np.array([1, 2, 4, 8])[region] * (1 + device / 2) * np.exp(0.3 * size)
        scale *= np.where(region == 1, factor**period, 1)
        columns = {"period": period, "region": np.array(list("abcd"))[region], "size": size}
        if has_days:
            scale *= np.exp(0.1 * sample_ar1(rng, 60, 0.3))[day]
            columns["day"] = np.datetime64("2026-01-01") + (day + 60 * period).astype("m8[D]")
        frames.append(pl.DataFrame(columns | {"device": device, "err": rng.normal(0, scale)}))
    return pl.concat(frames)


def generate_claims(seed, row_count=20_000, *, factor=1.0, intercept=-1.5):
    """Return Poisson counts `y`, their mean `p`, and its features. Region 4 has `factor` more."""
    rng = np.random.default_rng(seed)
    region, age = rng.integers(0, 8, row_count), rng.uniform(18, 80, row_count)
    power = rng.normal(size=row_count)
    mean = np.exp(intercept + 0.3 * region - 0.02 * (age - 50) + 0.3 * power)
    features = {"region": region.astype(str), "age": age, "power": power}
    return pl.DataFrame(
        features | {"y": rng.poisson(mean * np.where(region == 4, factor, 1)), "p": mean}
    )


def generate_houses(seed, row_count=5000, *, bad_error=0.21):
    """Return prices in 12 neighbourhoods. The cheapest has a mean error of `bad_error`, not 8%."""
    rng = np.random.default_rng(seed)
    area = rng.integers(0, 12, row_count)
    value = np.geomspace(1e5, 1.2e6, 12)[area] * rng.lognormal(0, 0.25, row_count)
    noise = np.where(area == 0, bad_error, 0.08) * np.sqrt(np.pi / 2) * rng.normal(size=row_count)
    features = {"area": np.char.add("n", area.astype(str)), "rooms": rng.integers(1, 7, row_count)}
    return pl.DataFrame(features | {"y": value * (1 + noise), "p": value})


def generate_valuations(seed, run_count, row_count, cluster_size=1):
    """Return `run_count` samples of two equally good models, with an effect for each `cluster`."""
    rng, total = np.random.default_rng(seed), run_count * row_count
    cluster, value = np.arange(total) // cluster_size, rng.lognormal(12, 0.5, total)
    columns = {"run": np.arange(total) // row_count, "cluster": cluster}
    for name in "ab":
        scale = 0.15 * rng.lognormal(0, 0.3, total // cluster_size)[cluster]
        columns[name] = value * rng.lognormal(0, scale)
    return pl.DataFrame(columns | {"y": value * rng.lognormal(0, 0.1, total)})


@cache
def compute_population_value(metric):
    population = prm.audit(generate_valuations(0, 1, POPULATION_SIZE), actual="y", predicted="a")
    return population.evaluate(metrics={"v": metric})["v"].item()


def measure_metric(metric, run_count, row_count, cluster_size, seed=1):
    """Return the coverage of the 95% interval, and the rate of verdicts on equal models."""
    frame = generate_valuations(seed, run_count, row_count, cluster_size)
    cluster = "cluster" if cluster_size > 1 else None
    audit = prm.audit(frame, actual="y", predicted=["a", "b"], cluster=cluster)
    table = audit.evaluate("run", metrics={"v": metric}, ci=0.95)
    p_values = audit.compare("a", by="run", metric=metric)["p_value"].fill_null(1)
    coverage = compute_coverage(table, {"v": compute_population_value(metric)})["v"]
    return coverage, (p_values <= ALPHA).mean()


def measure_nonlinear_coverage(size, run_count, seed):
    """Return each metric's coverage, and that of the difference of two equal models."""
    shares = {}
    for metric in NONLINEAR_METRICS:
        shares[metric], false_rate = measure_metric(metric, 2 * run_count, *size, seed)
        shares[f"difference in {metric}"] = 1 - false_rate
    return shares


def find_rate_effect(seed, factor):
    frame = generate_periods(seed, factor=factor)
    audit = prm.audit(frame, error=pl.col("err") / (0.3 * pl.col("size")).exp())
    return audit.decompose_change("period", 0, "region")["q_value"].min() <= ALPHA


def _is_first(segments, expected, factor):
    return len(segments) > 0 if factor == 1 else segments["segment"].first() == expected


def find_degraded(metric, has_days, seed, factor):
    audit = prm.audit(generate_periods(seed, factor=factor, has_days=has_days), error="err")
    return _is_first(audit.find_degraded_segments("period", 0, metric=metric), "region = b", factor)


def find_in_claims(metric, seed, factor):
    claims = generate_claims(seed, factor=factor, intercept=-1.5 if metric else -3.5)
    audit = prm.audit(claims, actual="y", predicted="p")
    return _is_first(
        audit.worst_segments(metric=metric, control_for="predicted"), "region = 4", factor
    )


def find_in_houses(seed, factor):
    audit = prm.audit(generate_houses(seed, bad_error=0.08 * factor), actual="y", predicted="p")
    return _is_first(audit.worst_segments(control_for="predicted"), "area = n0", factor)


_CONTROLLED, _DEGRADED = "worst_segments, controlled", "find_degraded_segments"
CASES = [
    Case(scenario, method, run, effect, run_share=0.25)
    for scenario, method, run, effect in [
        ("a shift of mix", "decompose_change", find_rate_effect, 1.2),
        ("a shift of mix", _DEGRADED, partial(find_degraded, None, False), 1.5),
        (
            "a shift of mix",
            f"{_DEGRADED}, median_ae",
            partial(find_degraded, "median_ae", False),
            None,
        ),
        ("a shift of mix, day effects", _DEGRADED, partial(find_degraded, None, True), 1.5),
        ("sparse Poisson counts", _CONTROLLED, partial(find_in_claims, None), 1.4),
        (
            "Poisson counts",
            f"{_CONTROLLED}, deviance",
            partial(find_in_claims, "poisson_deviance"),
            None,
        ),
        ("house prices", _CONTROLLED, find_in_houses, 2.6),
    ]
]
COVERAGE = {
    f"valuations, {name}": partial(measure_nonlinear_coverage, size)
    for name, size in {
        "100 rows": (100, 1),
        "1,000 rows": (1000, 1),
        "30 clusters": (600, 20),
    }.items()
}
