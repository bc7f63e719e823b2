"""Aggregates by group and sampling unit, and the distribution of any formula over them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.autocorrelation import ShortGroups
from polars_regmetrics._analysis.base.estimation.dependence import DependenceModel, is_ordered
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState, to_arrays
from polars_regmetrics._engine.state.merge import merge_tables
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.variance import Replicates, estimate_jackknife

# A sample mostly lacks the rare rows that move a skewness or a kurtosis, and so understates its
# standard error. The factor is calibrated on lognormal errors.
_HIGH_MOMENT_FACTOR = 2


@dataclass(frozen=True, eq=False)
class SampledState:
    """A `state` whose sums are split by the unit keys of `dependence`."""

    dependence: DependenceModel
    state: AggregateState
    get_short_groups: Callable[[], ShortGroups | None] = lambda: None
    uninformative_groups: Mapping[tuple[PlannedMetric, ...], Array] = frozendict()
    """For each estimate's metrics, whether a group's rows say nothing about its variance."""
    _unit_tables: dict[tuple[str, ...], pl.DataFrame] = field(default_factory=dict)

    def get_unit_table(self, *keys: SamplingUnitKey) -> pl.DataFrame:
        """Return the sums by `GROUP_INDEX` and `keys`, sorted if those are blocks of time."""
        if (names := tuple(key.name for key in keys)) not in self._unit_tables:
            table = self.state.indexed_unit_table
            if len(keys) < len(all_keys := self.dependence.unit_keys):
                sums = table.drop(GROUP_INDEX, *(key.name for key in all_keys)).columns
                table = merge_tables([table], [GROUP_INDEX, *names], sums)
            self._unit_tables[names] = (
                table.sort(GROUP_INDEX, *names) if is_ordered(keys) else table
            )
        return self._unit_tables[names]

    def estimate_distributions(
        self, estimate: Estimate, formula: pl.Expr, *, can_be_constant: bool = False
    ) -> list[SamplingDistribution]:
        """Return the distribution of `formula` under each kind of dependence. The widest holds.

        Units that all agree give an unknown standard error or, with `can_be_constant`, one of 0.
        """

        def estimate_by(*keys: SamplingUnitKey) -> tuple[SamplingDistribution, Array]:
            replicates, _ = self.compute_replicates(estimate, formula, *keys)
            if can_be_constant:
                replicates = replace(replicates, scales=np.full_like(replicates.scales, -1))
            return estimate_jackknife(
                replicates, is_ordered=is_ordered(keys)
            ), replicates.unit_counts

        dependence, base = self.dependence, None
        if dependence.time is not None:
            base = self.borrow_variance(estimate_by(dependence.blocks)[0], estimate, formula)
        elif dependence.needs_row_variance:
            base = estimate.delta_method.estimate_distribution(formula, self.state.arrays)
        distributions = dependence.list_distributions(base, estimate_by, is_two_way=True)
        factor = self.get_error_factors(estimate)
        return [replace(d, standard_error=factor * d.standard_error) for d in distributions]

    def borrow_variance(
        self, by_time: SamplingDistribution, estimate: Estimate, formula: pl.Expr
    ) -> SamplingDistribution:
        """Return `by_time` with a variance from the whole span for each group of few blocks."""
        groups = self.get_short_groups()
        return by_time if groups is None else groups.update_distribution(by_time, estimate, formula)

    def get_error_factors(self, estimate: Estimate) -> Array:
        """Return the multiple of each group's standard error, which is NaN where it has none."""
        factor = 1 if estimate.metrics[0].metric.definition.interval else _HIGH_MOMENT_FACTOR
        is_uninformative = self.uninformative_groups.get(estimate.metrics, False)
        return np.where(is_uninformative, np.nan, np.full(self.state.table.height, factor))

    @ignore_float_errors
    def compute_replicates(
        self, estimate: Estimate, formula: pl.Expr, *keys: SamplingUnitKey
    ) -> tuple[Replicates, pl.DataFrame]:
        """Return `formula` without each cell of `keys` in turn, and the table of those cells."""
        totals = self.state.arrays
        table = self.get_unit_table(*keys).filter(estimate.row_count.column > 0)
        unit_sums, groups = to_arrays(table), table[GROUP_INDEX].to_numpy().astype(np.intp)
        remainder = {key: totals[key][groups] for key in set(formula.meta.root_names())}
        for key in remainder.keys() & {spec.key for spec in estimate.sums}:
            remainder[key] = remainder[key] - unit_sums[key]
        values = [evaluate_formula(planned.formula, totals) for planned in estimate.metrics]
        weights, scales = unit_sums[estimate.total_weight.key], np.abs(values).sum(axis=0)
        shares = [unit_sums[s.key] / totals[s.key][groups] for s in estimate.loss_sums]
        losses = np.abs(shares).sum(axis=0) if shares else None
        replicates = Replicates(
            evaluate_formula(formula, remainder), groups, weights, scales, losses
        )
        return replicates, table
