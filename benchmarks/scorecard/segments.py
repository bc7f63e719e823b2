"""The false positive rate of `worst_segments`, and how well it recovers an injected segment."""

import datetime as dt
from functools import partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import (
    Case,
)

ROW_COUNT = 20_000
DAY_COUNT = 120
LABEL_CARDINALITIES = {"a": 5, "b": 10, "c": 3, "d": 20, "e": 8}
SEGMENT_COLUMNS = [*LABEL_CARDINALITIES, "x", "z", "k"]


def generate_features(rng):
    """Return five label columns, three numeric columns and the actuals `y`."""
    labels = {
        name: rng.integers(0, cardinality, ROW_COUNT).astype(str)
        for name, cardinality in LABEL_CARDINALITIES.items()
    }
    return pl.DataFrame(
        labels
        | {"x": rng.uniform(0, 100, ROW_COUNT), "z": rng.lognormal(0, 1, ROW_COUNT)}
        | {"k": rng.integers(0, 24, ROW_COUNT), "y": rng.normal(50, 5, ROW_COUNT)}
    )


def search_segments(frame, errors, baseline_errors=None, metric="mae"):
    """Return `worst_segments` of a model with `errors`, against a baseline if one is given."""
    models, baseline = {"p": frame["y"] - errors}, None
    if baseline_errors is not None:
        models["base"], baseline = frame["y"] - baseline_errors, "base"
    audit = prm.audit(frame.with_columns(**models), actual="y", predicted=list(models))
    return audit.worst_segments(SEGMENT_COLUMNS, metric=metric, baseline=baseline)


def _search_with_day_effects(rng):
    """Search errors whose scale is autocorrelated by day. Columns `a` and `x` depend on the day."""
    day_indices = rng.integers(0, DAY_COUNT, ROW_COUNT)
    effects = sample_ar1(rng, DAY_COUNT, 0.6)
    frame = generate_features(rng).with_columns(
        date=dt.date(2024, 1, 1) + pl.duration(days=pl.Series(day_indices)),
        a=rng.integers(0, 5, DAY_COUNT).astype(str)[day_indices],
        x=rng.uniform(0, 100, DAY_COUNT)[day_indices],
    )
    return search_segments(frame, rng.normal(size=ROW_COUNT) * np.exp(0.3 * effects[day_indices]))


def _build_normal_search(metric):
    return lambda rng: search_segments(
        generate_features(rng), rng.normal(size=ROW_COUNT), metric=metric
    )


# Each takes a random generator and searches data in which no segment differs.
NULL_SCENARIOS = {
    "normal errors": _build_normal_search("mae"),
    "heavy tails (t, 2.5 degrees)": lambda rng: search_segments(
        generate_features(rng), rng.standard_t(2.5, ROW_COUNT)
    ),
    "baseline=": lambda rng: search_segments(
        generate_features(rng), *rng.laplace(size=(2, ROW_COUNT))
    ),
    "rmse": lambda rng: search_segments(
        generate_features(rng), rng.laplace(size=ROW_COUNT), metric="rmse"
    ),
    **{metric: _build_normal_search(metric) for metric in ("bias", "r2", "within:1")},
    "day effects, AR(1) 0.6": _search_with_day_effects,
}


def measure_recovery(sample_condition, seed, factor=2):
    """Multiply the errors by `factor` where `sample_condition(rng)` holds, and search.

    Returns the Jaccard index of the first result and the injected segment, and the number of
    further results.
    """
    rng = np.random.default_rng(seed)
    frame = generate_features(rng)
    is_injected = frame.select(sample_condition(rng)).to_series()
    segments = search_segments(
        frame, rng.normal(size=ROW_COUNT) * (1 + (factor - 1) * is_injected.to_numpy())
    )
    if segments.is_empty():
        return 0.0, -1
    is_reported = frame.select(pl.sql_expr(segments["where"][0])).to_series()
    overlap = (is_reported & is_injected).sum() / (is_reported | is_injected).sum()
    return overlap, segments.height - 1


def sample_pair_condition(rng):
    return (pl.col("a") == str(rng.integers(5))) & (pl.col("b") == str(rng.integers(10)))


def sample_range_condition(rng):
    start = rng.uniform(0, 70)
    return pl.col("x").is_between(start, start + rng.uniform(10, 30))


def find_in_noise(name, seed, _factor=1):
    """Return whether the search of a null scenario reports any segment."""
    return NULL_SCENARIOS[name](np.random.default_rng(seed)).height > 0


def find_injected(sample_condition, seed, factor):
    """Return whether the first segment overlaps the injected one by 80% or, without one, exists."""
    overlap, extra_count = measure_recovery(sample_condition, seed, factor)
    return extra_count >= 0 if factor == 1 else overlap >= 0.8


CASES = [
    *(
        Case(f"8 columns, {name}", "worst_segments", partial(find_in_noise, name), run_share=0.25)
        for name in NULL_SCENARIOS
    ),
    *(
        Case(
            f"8 columns, {name}",
            "worst_segments",
            partial(find_injected, sample),
            2,
            run_share=0.25,
        )
        for name, sample in [
            ("a pair of 2%", sample_pair_condition),
            ("a range", sample_range_condition),
        ]
    ),
]
