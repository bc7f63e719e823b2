"""Weights under which two splits have the same mix of rows, so that only errors can differ."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.special import chdtri

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import map_indices
from polars_regmetrics._engine.binning.bins import build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import CELL, GroupingSets
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import Term, build_product_sum, build_sum, wrap_input

_BALANCE = "§balance"
_BIN_COUNT = 20
_MAX_ROUND_COUNT = 24
_MAX_PAIR_CELLS = 2**20
_MIN_OVERLAP = 0.1
_MIN_SUPPORT = 0.5
_MIN_CELL_SIZE = 10
_ALPHA = 0.05


def _sum_sides(
    context: AnalysisContext,
    grouping: GroupingSets,
    weights: Term,
    in_reference: pl.Expr,
    balance: pl.Expr | None,
) -> list[Array]:
    """Return for each set, by cell: both sides' weight, and then both sides' squared weight."""
    weights = weights if balance is None else weights.with_factors(wrap_input(balance))
    sums = [build_sum(weights.with_condition(wrap_input(x))) for x in (~in_reference, in_reference)]
    sums += [build_product_sum([spec, spec]) for spec in sums]
    state = context.get_aggregates(AggregateRequest(tuple(sums), grouping))
    cells = np.zeros((len(sums), grouping.offsets[-1]))
    cells[:, state.table[CELL].to_numpy()] = [state.arrays[spec.key] for spec in sums]
    return [cells[:, start:stop] for start, stop in pairwise(grouping.offsets)]


def _has_overlap(cells: Array) -> bool:
    """Return False for a column that nearly determines the split, as the month does."""
    shares = cells[:2] / cells[:2].sum(axis=1, keepdims=True)
    is_shared = (cells[:2] ** 2 / cells[2:] >= _MIN_CELL_SIZE).all(axis=0)
    support = shares[:, is_shared].sum(axis=1).min()
    return bool(shares.min(axis=0).sum() >= _MIN_OVERLAP or support >= _MIN_SUPPORT)


def _compute_imbalance(cells: Array, alpha: float) -> float:
    """Return the chi-squared statistic of equal shares, as a multiple of its critical value."""
    cells = cells[:, cells[:2].any(axis=0)]
    if cells.shape[1] < 2 or not _has_overlap(cells):
        return 0.0
    totals = cells[:2].sum(axis=1)
    differences = cells[0] / totals[0] - cells[1] / totals[1]
    variances = cells[2:].sum(axis=0) / totals.prod()
    return float((differences**2 / variances).sum() / chdtri(cells.shape[1] - 1, alpha))


def _find_imbalanced_set(by_set: Sequence[Array], single_count: int) -> int | None:
    """Return the index of the most imbalanced single column or, without one, pair."""
    for indices in (range(single_count), range(single_count, len(by_set))):
        imbalances = [_compute_imbalance(by_set[i], _ALPHA / len(indices)) for i in indices]
        if max(imbalances, default=0) > 1:
            return indices[int(np.argmax(imbalances))]
    return None


@ignore_float_errors
def balance_splits(
    context: AnalysisContext,
    profiles: Sequence[ColumnProfile],
    weights: Term,
    in_reference: pl.Expr,
) -> tuple[AnalysisContext, pl.Expr | None, list[bool]]:
    """Return the factor for each row's weight, if any, and whether each column has an overlap.

    Each round takes the column, or later the pair, whose shares differ most, and gives each side
    the other's share of every cell. These overlap weights are bounded, and are 0 in a cell that
    only one side has.
    """
    context, binnings = candidates.cache_codes(
        context, [build_binning(profile, bin_count=_BIN_COUNT) for profile in profiles]
    )
    singles = candidates.group_by_cells(binnings, candidates.list_column_sets(len(binnings), 1))
    pairs = candidates.list_column_sets(len(binnings), 2)[len(binnings) :]
    pairs.sort(key=singles.count_cells)
    pairs = pairs[: np.searchsorted(np.cumsum([*map(singles.count_cells, pairs)]), _MAX_PAIR_CELLS)]
    everything = candidates.group_by_cells(binnings, [*singles.sets, *pairs])
    balance, grouping = None, everything
    by_set = _sum_sides(context, grouping, weights, in_reference, balance)
    has_overlap = list(map(_has_overlap, by_set[: len(binnings)]))
    for _ in range(_MAX_ROUND_COUNT):
        if (index := _find_imbalanced_set(by_set, len(binnings))) is not None:
            cells = by_set[index][:2]
            factors = pl.Series(np.nan_to_num(cells[::-1] / cells.sum(axis=0)).ravel())
            cell = grouping.compute_cell(index, grouping.input_expressions)
            offset = in_reference.cast(pl.Int64) * cells.shape[1] - grouping.offsets[index]
            # A row outside the provider's filter can have any code.
            factor = map_indices(factors, (cell + offset).clip(0, len(factors) - 1))
            column = factor if balance is None else balance * factor
            context = context.with_provider(context.provider.with_column(column.alias(_BALANCE)))
            balance, grouping = pl.col(_BALANCE), singles
        elif grouping is singles and pairs:
            grouping = everything
        else:
            break
        by_set = _sum_sides(context, grouping, weights, in_reference, balance)
    return context, balance, has_overlap
