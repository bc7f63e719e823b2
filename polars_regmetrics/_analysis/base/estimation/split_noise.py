"""The noise in a difference between two groups of different rows.

A cluster or a time block that both groups have is left out of both at once, so what it adds to both
cancels. Groups that lie in different times are the two levels of one series.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.dependence import BLOCK, is_ordered
from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._analysis.base.estimation.sampled_state import SampledState
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX
from polars_regmetrics._inference.contrasts import ContrastNoise
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT
from polars_regmetrics._inference.variance import Replicates, estimate_jackknife, estimate_step

_CONSTANT_TOLERANCE = 1e-5  # Constants with a smaller relative difference differ by rounding.


@dataclass(frozen=True, eq=False)
class SplitPairs:
    """Pairs of the groups of `sampled`, for the one metric of `estimate`."""

    sampled: SampledState
    estimate: Estimate
    row_estimate: Estimate | None
    """The estimate with the variance of independent rows, where the metric has one."""
    indices: Array
    """Two rows of group indices: of each current group, and of its reference."""

    def estimate_noise(self) -> ContrastNoise:
        """Return the distributions of the contrasts between both groups of each pair."""
        (planned,) = self.estimate.metrics
        metric, estimate = planned.metric, self._estimate_dependent
        count = 1 if metric.target is None else 2
        if not self.sampled.dependence.is_independent:
            log_ratio = estimate(planned.formula.log(), 1) if metric.is_positive_loss else ()
            # The sum of both values, which a metric with a target needs, has the same noise only
            # if the sides share no unit.
            signs = (1, -1)[:count]
            return ContrastNoise([estimate(planned.formula, sign) for sign in signs], log_ratio)
        (welch, pooled), side_errors = self._estimate_by_rows(planned.formula)
        differences = [self._apply_factors(each) for each in (welch, pooled)]
        return ContrastNoise([differences] * count, (), side_errors * metric.is_positive_loss)

    def _apply_factors(self, distribution: SamplingDistribution) -> SamplingDistribution:
        factors = self.sampled.get_error_factors(self.estimate)[self.indices].max(axis=0)
        return replace(distribution, standard_error=factors * distribution.standard_error)

    def _combine_sides(self, by_group: SamplingDistribution) -> SamplingDistribution:
        current, reference = map(by_group.select_groups, self.indices)
        return current.combine_independent(reference)

    @ignore_float_errors
    def _estimate_by_rows(
        self, formula: pl.Expr
    ) -> tuple[list[SamplingDistribution], list[list[Array]]]:
        """Return the Welch and the pooled distribution, and both sides' errors under each.

        A small group that lacks the rare large losses understates its variance as well as its
        mean, so Welch's test alone rejects too often.
        """
        estimate, sums = self.row_estimate, self.sampled.state.arrays
        assert estimate is not None
        # For a quantile or a rank, an unknown standard error does not imply constant rows.
        constant_error = 0.0 if estimate.metrics[0].metric.kind == "sums" else np.nan
        by_group = estimate.delta_method.estimate_distribution(
            formula, sums, constant_error=constant_error
        )
        errors, degrees, _, sizes = (x[self.indices] for x in vars(by_group).values())
        value, reference = evaluate_formula(formula, sums)[self.indices]
        row_variance = (degrees * sizes * errors**2).sum(axis=0) / degrees.sum(axis=0)
        # Two constants have only the variance between them, as in the score test of two rates.
        is_distinct = ~np.isclose(value, reference, rtol=_CONSTANT_TOLERANCE, atol=0)
        between = (value - reference) ** 2 * sizes.prod(axis=0) / sizes.sum(axis=0) ** 2
        row_variance = np.where(
            row_variance == 0, np.where(is_distinct, between, np.nan), row_variance
        )
        pooled_errors, welch = np.sqrt(row_variance / sizes), self._combine_sides(by_group)
        pooled = replace(
            welch, standard_error=np.hypot(*pooled_errors), degrees_of_freedom=degrees.sum(axis=0)
        )
        return [welch, pooled], [list(errors), list(pooled_errors)]

    @ignore_float_errors
    def _estimate_dependent(self, formula: pl.Expr, sign: int) -> list[SamplingDistribution]:
        """Return the distributions of the current `formula` less `sign` times the reference's."""
        dependence, base, shortfall = self.sampled.dependence, None, 0.0
        if self.row_estimate is not None:
            (welch, pooled), _ = self._estimate_by_rows(formula)
            base = welch if dependence.needs_row_variance else None
            # Equally many units can hold very different row counts, which only rows show.
            shortfall = (pooled.standard_error**2 - welch.standard_error**2).clip(min=0)
        if dependence.time is not None:
            base = self._estimate_by_time(formula, sign)
        estimate_by = partial(self._estimate_by_units, formula, sign)
        return [
            self._apply_factors(replace(d, standard_error=np.sqrt(d.standard_error**2 + shortfall)))
            for d in dependence.list_distributions(base, estimate_by, is_two_way=True)
        ]

    def _list_units(
        self, formula: pl.Expr, *keys: SamplingUnitKey
    ) -> tuple[Replicates, pl.DataFrame]:
        """Return the replicates by group, and a row for each pair, side and cell of `keys`."""
        replicates, table = self.sampled.compute_replicates(self.estimate, formula, *keys)
        totals = evaluate_formula(formula, self.sampled.state.arrays)
        units = table.select(
            GROUP_INDEX,
            *(key.name for key in keys),
            change=replicates.values - totals[replicates.groups],
            share=replicates.weights
            / replicates.sum_by_group(replicates.weights)[replicates.groups],
        )
        side, pair = np.indices(self.indices.shape).reshape(2, -1)
        sides = pl.DataFrame(
            {GROUP_INDEX: self.indices.ravel(), "pair": pair, "is_current": side == 0}
        ).cast({GROUP_INDEX: pl.UInt32})
        return replace(replicates, scales=np.abs(totals)), sides.join(units, GROUP_INDEX)

    def _build_replicates(self, units: pl.DataFrame, by_group: Replicates) -> Replicates:
        values, pairs, shares = (units[name].to_numpy() for name in ("change", "pair", "share"))
        scales = by_group.scales[self.indices].sum(axis=0)
        # The rows' variance tells whether units that all agree are evidence.
        scales = scales if self.row_estimate is None else np.full_like(scales, -1)
        return Replicates(values, pairs, shares, scales)

    def _estimate_by_units(
        self, formula: pl.Expr, sign: int, *keys: SamplingUnitKey
    ) -> tuple[SamplingDistribution, Array]:
        return self._leave_out_units(*self._list_units(formula, *keys), sign, keys)

    def _leave_out_units(
        self,
        by_group: Replicates,
        units: pl.DataFrame,
        sign: int,
        keys: tuple[SamplingUnitKey, ...],
    ) -> tuple[SamplingDistribution, Array]:
        """Return the jackknife that leaves each unit out of both sides, and the units' number."""
        change, names = pl.col("change"), ["pair", *(key.name for key in keys)]
        signed = pl.when("is_current").then(change).otherwise(-sign * change)
        units = units.with_columns(signed).group_by(names).agg(pl.sum("change", "share"))
        paired = self._build_replicates(units.sort(names) if is_ordered(keys) else units, by_group)
        distribution = estimate_jackknife(paired, is_ordered=is_ordered(keys))
        # A side of few or unequal units limits the degrees of freedom, and needs enough units.
        by_group = replace(by_group, scales=np.full_like(by_group.scales, -1))
        welch = self._combine_sides(estimate_jackknife(by_group, is_ordered=False))
        side_counts = by_group.unit_counts[self.indices].min(axis=0)
        degrees = np.minimum(distribution.degrees_of_freedom, welch.degrees_of_freedom)
        counts = np.where(side_counts < MIN_UNIT_COUNT, side_counts, paired.unit_counts)
        error = np.where(np.isnan(degrees), np.nan, distribution.standard_error)
        return replace(distribution, standard_error=error, degrees_of_freedom=degrees), counts

    def _estimate_by_time(self, formula: pl.Expr, sign: int) -> SamplingDistribution:
        blocks, (planned,) = self.sampled.dependence.blocks, self.estimate.metrics
        by_group, units = self._list_units(formula, blocks)
        distribution, _ = self._leave_out_units(by_group, units, sign, (blocks,))
        shared = units.group_by("pair", BLOCK).agg(pl.min("share") * (pl.len() - 1))
        overlaps = np.bincount(shared["pair"], shared["share"], self.indices.shape[1])
        if (is_apart := overlaps < 0.5).any():
            sums, units = self.sampled.state.arrays, units.sort("pair", BLOCK, "is_current")
            levels = np.ones(self.indices.shape)
            if formula is planned.formula and planned.metric.is_positive_loss:
                levels = evaluate_formula(formula, sums)[self.indices[::-1]]
                levels = np.where((levels > 0).all(axis=0), levels, 1.0)
            step = estimate_step(
                self._build_replicates(units, by_group),
                units["is_current"].to_numpy(),
                levels * [[sign], [1]],
                sums[planned.row_count.key][self.indices[::-1]],
            )
            distribution = distribution.replace_groups(is_apart, step)
        if (is_unknown := np.isnan(distribution.standard_error)).any():
            unknown = SamplingDistribution(*np.full((4, len(by_group.scales)), np.nan))
            borrowed = self.sampled.borrow_variance(unknown, self.estimate, formula)
            distribution = distribution.replace_groups(is_unknown, self._combine_sides(borrowed))
        return distribution
