"""Significance: p-values, false-discovery control and verdicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, build_nullable_series, ignore_float_errors
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._inference.distribution import SamplingDistribution


def list_contrasts(metric: Metric, value: Any, reference: Any) -> list[Any]:
    """Return the quantities that must all differ from zero for one value to beat the other.

    Biases of +1 and -1 differ, yet neither is nearer to zero: their sum must differ from it too.
    """
    if metric.target is None:
        return [value - reference]
    return [value - reference, value + reference - 2 * metric.target]


@ignore_float_errors
def rescale_log_ratios(
    metric: Metric, replicates: tuple[Array, Array], estimates: tuple[Array, Array]
) -> Array:
    """Return replicates of a difference that give it the t statistic of the log ratio.

    A difference's own standard error grows with the effect, so even a huge effect has a small t.
    Both arguments hold values and references. `replicates` has equally many for each estimate.
    """
    log_ratios, estimated = (
        np.log(metric.to_distance(value) / metric.to_distance(reference))
        for value, reference in (replicates, estimates)
    )
    shape = (len(estimated), -1)
    scaled = log_ratios.reshape(shape) * ((estimates[0] - estimates[1]) / estimated)[:, None]
    differences = (replicates[0] - replicates[1]).reshape(shape)
    return np.where(np.isfinite(scaled).all(axis=1, keepdims=True), scaled, differences).ravel()


def compute_p_values(
    difference: Array, distribution: SamplingDistribution, *, is_two_sided: bool = True
) -> Array:
    """Return the p-value of `difference`. One-sided, only a positive one is evidence."""
    if is_two_sided:
        return np.asarray(2 * distribution.compute_upper_tail(np.abs(difference)))
    return distribution.compute_upper_tail(difference)


@ignore_float_errors
def compute_contrast_p_values(
    contrasts: Sequence[Array], distributions: Sequence[Sequence[SamplingDistribution]]
) -> Array:
    """Return the largest two-sided p-value over `contrasts` and the distributions of each."""
    p_values = [
        np.max([compute_p_values(contrast, each) for each in alternatives], axis=0)
        for contrast, alternatives in zip(contrasts, distributions, strict=True)
    ]
    if len(p_values) == 1:
        return np.asarray(p_values[0])
    # A constant offset between two models is certain, and leaves only the sum to test.
    is_offset = np.isnan(p_values[0]) & (np.abs(contrasts[0]) > 1e-9 * np.abs(contrasts[1]))
    largest: Array = np.maximum(p_values[0], p_values[1])
    return np.where(is_offset, p_values[1], largest)


def compute_q_values(p_values: Array, test_count: int | None = None) -> Array:
    """Return Benjamini-Hochberg q-values. `test_count` includes tests that were filtered out."""
    tested = np.flatnonzero(~np.isnan(p_values))
    order = tested[np.argsort(p_values[tested])]
    scaled = p_values[order] * (test_count or len(order)) / np.arange(1, len(order) + 1)
    q_values = np.full(len(p_values), np.nan)
    q_values[order] = np.minimum.accumulate(scaled[::-1])[::-1].clip(max=1)
    return q_values


def compute_family_q_values(families: Sequence[Sequence[float]]) -> list[Array]:
    """Return q-values that count each family as one test, by its smallest p-value.

    >>> [q_values.tolist() for q_values in compute_family_q_values([[0.01, 0.1], []])]
    [[0.02, 0.2], []]
    """
    smallest = np.array([min(family, default=1.0) for family in families])
    factors = compute_q_values(smallest + 1e-300) / (smallest + 1e-300)
    return [
        np.multiply(family, factor).clip(max=1)
        for family, factor in zip(families, factors, strict=True)
    ]


def find_p_value_threshold(p_values: Array, test_count: int, fdr: float) -> float:
    """Return the largest of `p_values` that is a discovery at `fdr`, or -1 if there is none."""
    return float(p_values[compute_q_values(p_values, test_count) <= fdr].max(initial=-1))


def add_q_values(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with `q_value`, from its `p_value` over all of its rows."""
    q_values = compute_q_values(table["p_value"].to_numpy())
    return table.with_columns(build_nullable_series("q_value", q_values))


def is_significant(level: float) -> pl.Expr:
    """Return whether a row's `q_value` passes at the confidence `level`."""
    return (pl.col("q_value") <= 1 - level).fill_null(False)


def assign_verdict(
    loss_difference: pl.Expr, level: float, *, can_win: pl.Expr, can_lose: pl.Expr
) -> pl.Expr:
    """Return the verdict of rows that have a `q_value`.

    It is "incomplete" where the side that would win is not allowed to, because it skipped rows.
    """
    is_better = loss_difference < 0
    return (
        pl.when(~is_significant(level) | (loss_difference == 0))
        .then(pl.lit("unclear"))
        .when(pl.when(is_better).then(~can_win).otherwise(~can_lose))
        .then(pl.lit("incomplete"))
        .when(is_better)
        .then(pl.lit("better"))
        .otherwise(pl.lit("worse"))
    )


def select_discoveries[K](
    families: Mapping[K, Sequence[float] | Array], fdr: float
) -> dict[K, list[bool]]:
    """Control `fdr` over families of tests, given the q-values within each (Benjamini-Bogomolov).

    >>> select_discoveries({"a": [0.001, 0.04], "b": [0.04], "c": []}, 0.05)
    {'a': [True, False], 'b': [False], 'c': []}
    """
    smallest = np.array([np.fmin.reduce([1.0, *q_values]) for q_values in families.values()])
    threshold = fdr * np.sum(compute_q_values(smallest) <= fdr) / max(len(families), 1)
    return {key: [bool(0 < threshold >= q) for q in values] for key, values in families.items()}
