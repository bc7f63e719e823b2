"""Verdicts on days, and on panels whose series key is detected because no role names it."""

import datetime as dt
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import (
    ALPHA,
    Case,
    has_verdict,
    is_significant_clustered,
    is_significant_diebold_mariano,
)
from benchmarks.scorecard.intervals import compute_coverage


@dataclass(frozen=True)
class Panel:
    """Each model's error scale has its own effect for each store, and an AR(1) one for each day."""

    store_count: int = 60
    day_count: int = 120
    store_effect_std: float = 0.3
    day_effect_std: float = 0.0
    store_size_std: float = 0.0
    items_per_store: int = 1
    rows_per_item: int = 1
    autocorrelation: float = 0.6
    is_staggered: bool = False
    has_integer_ids: bool = False


PANELS = {
    "60 stores, 120 days": Panel(),
    "with day effects": Panel(day_effect_std=0.2),
    "staggered starts, 5% of rows absent": Panel(is_staggered=True),
    "integer ids": Panel(has_integer_ids=True),
    "20 stores with 8 items each": Panel(store_count=20, items_per_store=8),
    "store sizes lognormal, sigma 1.5": Panel(store_size_std=1.5),
    "12 stores": Panel(store_count=12),
    "200 stores, 12 days, with day effects": Panel(200, 12, day_effect_std=0.2),
}


def generate_panel(panel, seed):
    """Return `store`, `item`, `day`, and the errors `a` and `b` of two equally good models."""
    rng = np.random.default_rng(seed)
    shape = (panel.store_count, panel.items_per_store, panel.day_count)
    stores, items, days = np.indices(shape).reshape(3, -1).repeat(panel.rows_per_item, axis=1)
    errors, sizes = {}, rng.lognormal(0, panel.store_size_std, panel.store_count)[stores]
    for name in "ab":
        log_scale = panel.store_effect_std * rng.normal(size=panel.store_count)[stores]
        log_scale += (
            panel.day_effect_std * sample_ar1(rng, panel.day_count, panel.autocorrelation)[days]
        )
        errors[name] = rng.normal(0, sizes) * np.exp(log_scale)
    frame = pl.DataFrame({"store": stores, "item": items.astype(str), "day": days, **errors})
    if panel.is_staggered:
        first_days = rng.integers(0, panel.day_count // 2, panel.store_count)[stores]
        frame = frame.filter((days >= first_days) & (rng.random(len(days)) > 0.05))
    return frame.with_columns(
        pl.col("store").cast(pl.Int64 if panel.has_integer_ids else pl.String),
        day=dt.date(2024, 1, 1) + pl.duration(days="day"),
    )


def _compute_losses(frame, name):
    return frame[name].abs().to_numpy()


def compare_models(panel, seed, factor):
    """Return whether `compare` and the standard test separate `a` from `factor` times `b`."""
    frame = generate_panel(panel, seed).with_columns(pl.col("b") * factor)
    differences = _compute_losses(frame, "b") - _compute_losses(frame, "a")
    if panel.store_count > 1:
        is_significant = is_significant_clustered(differences, frame["store"].to_numpy())
    else:
        days = frame["day"].rank("dense").to_numpy() - 1
        is_significant = is_significant_diebold_mariano(np.bincount(days, differences))
    return has_verdict(prm.audit(frame, error=["a", "b"]).compare("a")), is_significant


_DAY_INDEX = pl.col("day").rank("dense") - 1
SPLITS = {
    "second half": _DAY_INDEX.max() / 2 - 0.1 < _DAY_INDEX,
    "last 7 days": _DAY_INDEX.max() - 7 < _DAY_INDEX,
    "random rows": pl.int_range(pl.len()).shuffle(0) % 2 == 0,
}


def split_panel(panel, split, seed, factor):
    """Return the panel with a Boolean `split`, inside which `a` is multiplied by `factor`."""
    frame = generate_panel(panel, seed).with_columns(split=SPLITS[split])
    return frame.with_columns(pl.col("a") * (1 + (factor - 1) * pl.col("split"))).drop("b")


def compare_splits(panel, split, seed, factor):
    """Return whether `split_gap` and OLS, clustered by store or else by day, find the effect."""
    frame = split_panel(panel, split, seed, factor)
    clusters = frame["store" if panel.store_count > 1 else "day"].to_numpy()
    table = prm.audit(frame, error="a").split_gap("split", reference=False, metric="mae")
    losses, regressor = _compute_losses(frame, "a"), frame["split"].to_numpy()
    return has_verdict(table), is_significant_clustered(losses, clusters, regressor)


def find_rate_effect(panel, seed, factor):
    """Return whether `decompose_change` finds a rate effect in any item."""
    audit = prm.audit(split_panel(panel, "second half", seed, factor), error="a")
    return (audit.decompose_change("split", False, "item")["q_value"] <= ALPHA).any()


def find_degraded_item(panel, seed, factor):
    """Return whether the search finds the item that degrades or, if none does, anything."""
    frame = split_panel(panel, "second half", seed, 1)
    frame = frame.with_columns(
        pl.col("a") * (1 + (factor - 1) * (pl.col("split") & (pl.col("item") == "0")))
    )
    segments = prm.audit(frame, error="a").find_degraded_segments("split", False, "item")["segment"]
    return len(segments) > 0 if factor == 1 else "item = 0" in segments


def find_level_change(panel, seed, factor):
    """Return whether `detect_changes` finds a step or a trend."""
    audit = prm.audit(split_panel(panel, "second half", seed, factor), error="a")
    return audit.detect_changes()["kind"].is_in(["step", "trend"]).any()


def find_store(panel, seed, factor):
    """Return whether `worst_segments` finds a store with `factor` times the others' mean error."""
    frame = generate_panel(
        replace(panel, store_effect_std=panel.store_effect_std * (factor > 1)), seed
    )
    is_bad, magnitude = (
        pl.col("store").cast(pl.Int64) == seed % panel.store_count,
        pl.col("a").abs(),
    )
    if factor > 1:
        scale = factor * magnitude.filter(~is_bad).mean() / magnitude.filter(is_bad).mean()
        frame = frame.with_columns(pl.col("a") * pl.when(is_bad).then(scale).otherwise(1))
    conditions = prm.audit(frame, error="a").worst_segments("store")["where"]
    masks = (frame.select(pl.sql_expr(where) == is_bad).to_series() for where in conditions)
    return any(factor == 1 or mask.all() for mask in masks)


def measure_ratio_coverage(panel, run_count, first_seed):
    """Return how often the interval of the ratio holds its true value of 2."""
    tables = {"ratio of compare": [], "ratio of split_gap": []}
    for seed in range(first_seed, first_seed + run_count):
        audit = prm.audit(generate_panel(panel, seed), error={"a": "a", "b": pl.col("b") * 2})
        tables["ratio of compare"].append(audit.compare("a"))
        audit = prm.audit(split_panel(panel, "second half", seed, 2), error="a")
        tables["ratio of split_gap"].append(audit.split_gap("split", reference=False, metric="mae"))
    return {n: compute_coverage(pl.concat(x), {"ratio": 2})["ratio"] for n, x in tables.items()}


def _build_days(day_count, autocorrelation):
    return Panel(
        1, day_count, 0, 0.2, items_per_store=4, rows_per_item=10, autocorrelation=autocorrelation
    )


DAYS = {
    f"{count} days, {f'AR(1) {rho}' if rho else 'independent'}": _build_days(count, rho)
    for count, rho in [
        (14, 0),
        (14, 0.6),
        (30, 0),
        (30, 0.6),
        (60, 0),
        (60, 0.6),
        (300, 0),
        (300, 0.6),
        (120, 0.9),
    ]
}
_ITEMS = PANELS["20 stores with 8 items each"]
CASES = [
    *(
        Case(
            name,
            "compare",
            partial(compare_models, panel),
            round(1 + 1.2 / panel.store_count**0.5, 2),
            "clustered OLS",
        )
        for name, panel in PANELS.items()
    ),
    *(
        Case(
            name,
            "split_gap, second half",
            partial(compare_splits, PANELS[name], "second half"),
            effect,
            "clustered OLS",
            0.5,
        )
        for name, effect in [
            ("60 stores, 120 days", 1.05),
            ("with day effects", 1.25),
            ("store sizes lognormal, sigma 1.5", 1.15),
        ]
    ),
    Case(
        "20 stores with 8 items each",
        "decompose_change",
        partial(find_rate_effect, _ITEMS),
        1.1,
        run_share=0.5,
    ),
    Case(
        "20 stores with 8 items each",
        "find_degraded_segments",
        partial(find_degraded_item, _ITEMS),
        1.2,
        run_share=0.25,
    ),
    *(
        Case(name, "worst_segments", partial(find_store, PANELS[name]), 2, run_share=0.5)
        for name in ("with day effects", "12 stores")
    ),
    *(
        Case(name, "detect_changes", partial(find_level_change, PANELS[name]), 1.3, run_share=0.5)
        for name in ("staggered starts, 5% of rows absent", "store sizes lognormal, sigma 1.5")
    ),
]
for name, panel in DAYS.items():
    # About three standard errors.
    effect = round(math.exp(1.4 * (1 + 1.3 * panel.autocorrelation) / panel.day_count**0.5), 2)
    CASES += [
        Case(
            name,
            "compare",
            partial(compare_models, panel),
            round(effect**0.75, 2),
            "Diebold-Mariano",
        ),
        Case(
            name,
            "split_gap, second half",
            partial(compare_splits, panel, "second half"),
            effect,
            "clustered OLS",
        ),
    ]
for name in ("14 days, independent", "60 days, AR(1) 0.6", "300 days, AR(1) 0.6"):
    panel = DAYS[name]
    effect = round(1 + 0.75 / panel.day_count**0.5, 2)
    CASES += [
        Case(
            name,
            "split_gap, random rows",
            partial(compare_splits, panel, "random rows"),
            effect,
            "clustered OLS",
        ),
        Case(
            name,
            "split_gap, last 7 days",
            partial(compare_splits, panel, "last 7 days"),
            1.5,
            "clustered OLS",
        ),
        Case(name, "decompose_change", partial(find_rate_effect, panel), 1.5, run_share=0.5),
        Case(
            name, "find_degraded_segments", partial(find_degraded_item, panel), 1.5, run_share=0.5
        ),
        Case(name, "detect_changes", partial(find_level_change, panel), 2, run_share=0.5),
    ]
COVERAGE = {
    name: partial(measure_ratio_coverage, (PANELS | DAYS)[name])
    for name in ("store sizes lognormal, sigma 1.5", "30 days, AR(1) 0.6")
}
