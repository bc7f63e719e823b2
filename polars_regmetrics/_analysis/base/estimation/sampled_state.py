"""Aggregates by group and sampling unit, and the distribution of any formula over them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.autocorrelation import ShortGroups
from polars_regmetrics._analysis.base.estimation.dependence import BLOCK, DependenceModel
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState, to_arrays
from polars_regmetrics._engine.state.merge import merge_tables
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.testing import compute_contrast_p_values
from polars_regmetrics._inference.variance import Replicates

_MIN_LOG_RATIO = 0.1
_MIN_REFINED_P_VALUE = 0.001
_SECOND_TEST_FACTOR = 4
# A sample mostly lacks the rare rows that move a skewness or a kurtosis, and so understates its
# standard error. The factor is calibrated on lognormal errors.
_HIGH_MOMENT_FACTOR = 2


@dataclass(frozen=True, eq=False)
class SampledState:
    """A `state` whose sums are split by the unit keys of `dependence`."""

    dependence: DependenceModel
    state: AggregateState
    short_groups: ShortGroups | None = None
    uninformative_groups: Mapping[tuple[PlannedMetric, ...], Array] = frozendict()
    """For each estimate's metrics, whether a group's rows say nothing about its variance."""
    _unit_tables: dict[tuple[str, ...], pl.DataFrame] = field(default_factory=dict)

    def get_unit_table(self, *unit_names: str) -> pl.DataFrame:
        """Return the sums by `GROUP_INDEX` and `unit_names`, sorted if those are the blocks."""
        if unit_names not in self._unit_tables:
            table, all_names = (
                self.state.indexed_unit_table,
                [k.name for k in self.dependence.unit_keys],
            )
            if len(unit_names) < len(all_names):
                sums = [name for name in table.columns if name not in (GROUP_INDEX, *all_names)]
                table = merge_tables([table], [GROUP_INDEX, *unit_names], sums)
            is_ordered = unit_names == (BLOCK,)
            self._unit_tables[unit_names] = table.sort(GROUP_INDEX, BLOCK) if is_ordered else table
        return self._unit_tables[unit_names]

    def estimate_distributions(
        self, estimate: Estimate, formula: pl.Expr
    ) -> list[SamplingDistribution]:
        """Return the distribution of `formula` under each kind of dependence. The widest holds."""
        dependence, by_time = self.dependence, None
        if dependence.is_independent:
            distributions = [
                estimate.delta_method.estimate_distribution(formula, self.state.arrays)
            ]
        else:
            if dependence.time is not None:
                by_time = dependence.estimate_by_time(
                    self._compute_replicates(estimate, formula, BLOCK)
                )
                if self.short_groups is not None:
                    by_time = self.short_groups.update_distribution(by_time, estimate, formula)
            distributions = dependence.list_distributions(
                by_time,
                [
                    self._compute_replicates(estimate, formula, key.name)
                    for key in dependence.clusters
                ],
                lambda key: self._compute_replicates(estimate, formula, key.name, BLOCK),
            )
        if not estimate.metrics[0].metric.definition.interval:
            distributions = [
                replace(each, standard_error=_HIGH_MOMENT_FACTOR * each.standard_error)
                for each in distributions
            ]
        if (is_uninformative := self.uninformative_groups.get(estimate.metrics)) is None:
            return distributions
        return [
            replace(each, standard_error=np.where(is_uninformative, np.nan, each.standard_error))
            for each in distributions
        ]

    @ignore_float_errors
    def refine_by_log_ratio(self, pair: Estimate, p_values: Array) -> Array:
        """Lower the `p_values` of the difference in `pair` where its log ratio is much clearer.

        Where a few units have most of the loss, even a ratio that all share gives a small t.
        """
        value, reference = (m.metric.to_distance(m.formula) for m in pair.metrics)
        if self.dependence.is_independent or value is None or reference is None:
            return p_values
        formula = (value / reference).log()
        log_ratios = evaluate_formula(formula, self.state.arrays)
        is_open = (np.abs(log_ratios) > _MIN_LOG_RATIO) & (p_values > _MIN_REFINED_P_VALUE)
        if not is_open.any():
            return p_values
        distributions = self.estimate_distributions(pair, formula)
        refined = _SECOND_TEST_FACTOR * compute_contrast_p_values([log_ratios], [distributions])
        return np.where(
            is_open, np.fmin(p_values, refined.clip(min=_MIN_REFINED_P_VALUE)), p_values
        )

    @ignore_float_errors
    def _compute_replicates(
        self, estimate: Estimate, formula: pl.Expr, *unit_names: str
    ) -> Replicates:
        totals = self.state.arrays
        table = self.get_unit_table(*unit_names).filter(estimate.row_count.column > 0)
        unit_sums, groups = to_arrays(table), table[GROUP_INDEX].to_numpy().astype(np.intp)
        remainder = {key: totals[key][groups] for key in set(formula.meta.root_names())}
        for key in remainder.keys() & {spec.key for spec in estimate.sums}:
            remainder[key] = remainder[key] - unit_sums[key]
        values = [evaluate_formula(planned.formula, totals) for planned in estimate.metrics]
        units = table[BLOCK].to_numpy() if unit_names == (BLOCK,) else None
        weights, scales = unit_sums[estimate.total_weight.key], np.abs(values).sum(axis=0)
        return Replicates(evaluate_formula(formula, remainder), groups, units, weights, scales)
