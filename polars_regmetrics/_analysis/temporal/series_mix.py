"""How a metric would move over time if only the mix of series changed."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.assumptions import list_series_columns
from polars_regmetrics._analysis.base.estimation.dependence import BLOCK, DependenceModel
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import GroupKeys, SamplingUnitKey, group_by_columns
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT, Sum, build_sum, wrap_input
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState

_SWEEP_COUNT = 20  # Series that share most of their time converge in under ten.


@ignore_float_errors
def fit_series_effects(sums: Array, weights: Array, series: Array, times: Array) -> Array:
    """Return each series' mean at an average time, from `sums` by series and time.

    The mean is a series effect times a time effect or, if a sum is negative, plus one.

    >>> sums, series, times = np.array([[1, 2, 8], [0, 0, 1], [0, 1, 1]])
    >>> effects = fit_series_effects(sums, np.ones(3), series, times)
    >>> round(float(effects[1] / effects[0]), 3)
    4.0
    """

    def fit_effects(indices: Array, others: Array) -> Array:
        parts = (sums - weights * others, weights) if is_additive else (sums, weights * others)
        return np.nan_to_num(np.bincount(indices, parts[0]) / np.bincount(indices, parts[1]))

    is_additive = bool((sums < 0).any())
    effects = fit_effects(series, np.full(len(sums), 0.0 if is_additive else 1.0))
    for _ in range(_SWEEP_COUNT):
        effects = fit_effects(series, fit_effects(times, effects[series])[times])
    return effects


class SeriesMix:
    """The sums of `estimates` by group, series or cluster, and block of `time`."""

    def __init__(
        self,
        context: AnalysisContext,
        time: TimeProfile,
        grouping: GroupKeys,
        estimates: Sequence[Estimate],
    ) -> None:
        self._context, self._grouping, self._estimates = context, grouping, estimates
        cluster = context.roles.cluster
        columns = list_series_columns(context) if cluster is None else [cluster]
        keys = group_by_columns(columns, "§series").expressions
        self._by_series, self._state = GroupKeys(grouping.expressions | keys), None
        self.is_panel = False
        """Whether most rows are of series that last long enough to be told apart from the time."""
        if not columns:
            return
        specs = (ROW_COUNT, *(spec for estimate in estimates for spec in estimate.metrics[0].specs))
        blocks = DependenceModel(time=time).blocks
        request = AggregateRequest(specs, self._by_series, (blocks,), needs_shared_shifts=True)
        self._state = state = context.get_aggregates(request)
        cells = state.indexed_unit_table
        block_counts = np.bincount(cells[GROUP_INDEX])
        self.is_panel = bool(
            2 * np.average(block_counts, weights=state.arrays[ROW_COUNT.key])
            > cells[BLOCK].n_unique()
        )

    def sum_expected(self, slots: SamplingUnitKey) -> pl.DataFrame | None:
        """Return the expected sums by group and slot, or None if the mix is constant."""
        if (state := self._state) is None or not self.is_panel:
            return None
        names = self._grouping.key_names
        cells = state.indexed_unit_table
        cells = cells.hstack(state.table[names][cells[GROUP_INDEX]]) if names else cells
        times = cells.select(pl.struct(*names, BLOCK).rank("dense") - 1).to_series().to_numpy()
        series, expected = cells[GROUP_INDEX].to_numpy(), dict[str, Sum]()
        if all(
            _is_balanced(cells[e.total_weight.key].to_numpy(), series, times)
            for e in self._estimates
        ):
            return None
        for estimate in self._estimates:
            weight = estimate.total_weight
            expected |= {spec.key: spec for spec in (estimate.row_count, weight)}
            for spec in (spec for spec in estimate.sums if spec.key not in expected):
                sums, weights = (cells[s.key].to_numpy() for s in (spec, weight))
                effects = state.gather_values(fit_series_effects(sums, weights, series, times))
                expected[spec.key] = build_sum(weight.term.with_factors(wrap_input(effects)))
        index = state.build_group_index(self._by_series).alias(GROUP_INDEX)
        request = AggregateRequest(tuple(expected.values()), self._grouping, (slots,))
        result: AggregateState = self._context.provider.with_column(index).get_aggregates(request)
        return result.indexed_unit_table.select(
            GROUP_INDEX, slots.name, **{key: spec.column for key, spec in expected.items()}
        )


def _is_balanced(weights: Array, series: Array, times: Array) -> bool:
    """Return whether each series has the same share of the weight at all times of its group."""
    shares = weights / np.bincount(times, weights)[times]
    return bool(np.allclose(shares, (np.bincount(series, shares) / np.bincount(series))[series]))
