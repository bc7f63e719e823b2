"""What each row's segments predict for its loss, so that a shift in their mix is no incident."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.incidents.signals import Signal
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import map_indices
from polars_regmetrics._engine.binning.bins import Binning
from polars_regmetrics._engine.planning.row_expr import compute_key
from polars_regmetrics._engine.planning.specs import build_sum, wrap_input
from polars_regmetrics._inference.formula import Sums
from polars_regmetrics._inference.rises import CLEAR_STATISTIC

_SWEEP_COUNT = 10
# Relative to its squared mean. An incident inflates the effects, so the variance needs a floor.
_HALF_NORMAL_VARIANCE = math.pi / 2 - 1

type Cells = tuple[tuple[Array, ...], Sums]
"""The codes in each column of a set's occupied cells, and their sums."""


@ignore_float_errors
def fit_effects(
    signal: Signal, cells: Mapping[tuple[int, ...], Cells], sizes: Sequence[int], min_ratio: float
) -> dict[int, Array]:
    """Return the main effect of each bin, for the columns in which some bin clearly differs.

    They are factors for a positive loss, and otherwise terms. Each column's are fitted in turn,
    given its `cells` in pairs with the other columns.
    """
    is_log, means = signal.link == "log", {}
    for column, size in enumerate(sizes):
        (codes,), sums = cells[column,]
        totals, weights, counts = (
            np.bincount(codes, x, size)
            for x in (
                signal.combine_sums(sums),
                sums[signal.denominator.key],
                sums[signal.row_count.key],
            )
        )
        mean, scale = totals.sum() / weights.sum(), np.sqrt(signal.row_variance)
        if (mae := signal.error_size) is not None:
            scale *= sums[mae.loss_sum.key].sum() / weights.sum()
        # One row of prior keeps the factor of a bin without any loss above 0.
        deviations = (
            np.nan_to_num((totals / weights - mean) / (mean if is_log else 1))
            * counts
            / (counts + 1)
        )
        is_clear = abs(deviations) > CLEAR_STATISTIC * scale / np.sqrt(counts)
        if (is_clear & (abs(deviations) > (min_ratio - 1) / 2 * (1 if is_log else scale))).any():
            means[column] = deviations + is_log
    effects = {column: np.full(sizes[column], float(is_log)) for column in means}
    for column in [*means] * _SWEEP_COUNT:
        effect = means[column]
        for other in effects.keys() - {column}:
            pair, sums = cells[min(column, other), max(column, other)]
            own, theirs = pair if column < other else pair[::-1]
            weights = sums[signal.denominator.key]
            explained = np.bincount(own, weights * effects[other][theirs], sizes[column])
            explained = np.nan_to_num(
                explained / np.bincount(own, weights, sizes[column]), nan=is_log
            )
            effect = effect / explained if is_log else effect - explained
        effects[column] = effect
    return effects


def compute_row_variance(
    signal: Signal, effects: Mapping[int, Array], cells: Mapping[tuple[int, ...], Cells]
) -> float:
    """Return the variance of a row within its bins, as that of one store among unequal ones."""
    if signal.link != "log":
        return signal.row_variance
    # The mean square of a product of independent factors is the product of theirs.
    mean_square = 1 + signal.row_variance
    for column, effect in effects.items():
        (codes,), sums = cells[column,]
        moments = [sums[signal.denominator.key] @ effect[codes] ** power for power in range(3)]
        mean_square /= moments[0] * moments[2] / moments[1] ** 2
    return float(max(mean_square - 1, min(signal.row_variance, _HALF_NORMAL_VARIANCE)))


def add_expected(
    context: AnalysisContext,
    signal: Signal,
    effects: Mapping[int, Array],
    binnings: Sequence[Binning],
) -> tuple[AnalysisContext, Signal]:
    """Return the context with each row's combined `effects`, and `signal` with their sum."""
    if not effects:
        return context, signal
    is_in_memory = context.provider.is_in_memory
    # Rows whose feature went missing are no new part of the mix, but the old rows with a fault.
    effects = {
        column: np.where(
            [each.label == "is null" for each in binnings[column].bins],
            signal.link == "log",
            values,
        )
        for column, values in effects.items()
    }
    parts = [
        # A row outside the provider's filter can have any code.
        map_indices(
            pl.Series(values),
            binnings[column].code.clip(upper_bound=len(values) - 1),
            is_in_memory=is_in_memory,
        )
        for column, values in effects.items()
    ]
    combined = (
        math.prod(parts[1:], start=parts[0]) if signal.link == "log" else sum(parts[1:], parts[0])
    )
    name = compute_key("expected", signal.model, signal.name)
    expected = build_sum(signal.denominator.term.with_factors(wrap_input(pl.col(name))))
    provider = context.provider.with_column(combined.alias(name))
    return context.with_provider(provider), replace(signal, expected=expected)
