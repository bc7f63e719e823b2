"""How rows depend on each other, and the sampling distributions that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.binning.time_blocks import choose_blocks
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.variance import Replicates, estimate_jackknife

BLOCK = "§block"
MIN_SERIES_COUNT = 10
"""Fewer series are treated as fixed: as clusters they would leave a test almost no power."""

_FINE_BLOCKS_PER_BLOCK = 4


def build_time_key(name: str, time: TimeProfile, starts: Array) -> SamplingUnitKey:
    """Return the key of the blocks that begin at the steps `starts`, and one for undated rows."""
    return SamplingUnitKey(name, time.compute_block(starts), max(len(starts), 1) + 1)


@dataclass(frozen=True, eq=False)
class DependenceModel:
    """Rows are independent, or correlated within `clusters`, when near in `time`, or both."""

    clusters: tuple[SamplingUnitKey, ...] = ()
    time: TimeProfile | None = None
    reference_time: tuple[pl.Expr, TimeProfile] | None = None
    """A condition on rows that get blocks of their own, and their time."""

    @property
    def is_independent(self) -> bool:
        """Whether rows are independent."""
        return not self.clusters and self.time is None

    @cached_property
    def blocks(self) -> SamplingUnitKey:
        """The time blocks."""
        return self._build_blocks(BLOCK, 1)

    @cached_property
    def fine_blocks(self) -> SamplingUnitKey:
        """Shorter time blocks, which can add degrees of freedom."""
        return self._build_blocks("§fine block", _FINE_BLOCKS_PER_BLOCK)

    def _build_blocks(self, name: str, subdivision_count: int) -> SamplingUnitKey:
        assert self.time is not None
        key = build_time_key(name, self.time, choose_blocks(self.time, subdivision_count))
        if self.reference_time is None:
            return key
        condition, time = self.reference_time
        other = build_time_key(name, time, choose_blocks(time, subdivision_count))
        assert key.size and other.size
        block = pl.when(condition).then(other.expr + key.size).otherwise(key.expr)
        return SamplingUnitKey(name, block, key.size + other.size)

    @property
    def unit_keys(self) -> tuple[SamplingUnitKey, ...]:
        """The keys by which a request must split its sums."""
        return self.clusters if self.time is None else (*self.clusters, self.blocks)

    def plan_estimate(self, *metrics: PlannedMetric, needs_skewness: bool = False) -> Estimate:
        """Return the estimate of `metrics`, which must use the same rows."""
        return build_estimate(metrics, (3 if needs_skewness else 2) if self.is_independent else 0)

    def estimate_by_time(
        self, replicates: Replicates, fine_replicates: Replicates | None = None
    ) -> SamplingDistribution:
        """Return the distribution from leaving out each block, and each fine block if given."""
        coarse = estimate_jackknife(replicates, is_ordered=True)
        if fine_replicates is None:
            return coarse
        # Ten blocks leave the variance so uncertain that no rare segment could pass a search of
        # thousands. Shorter blocks add degrees of freedom, if adjacent ones are uncorrelated.
        fine, naive = (estimate_jackknife(fine_replicates, is_ordered=f) for f in (True, False))
        degrees = fine.degrees_of_freedom * (naive.standard_error / fine.standard_error) ** 4
        return replace(
            coarse,
            standard_error=np.maximum(coarse.standard_error, fine.standard_error),
            degrees_of_freedom=np.maximum(coarse.degrees_of_freedom, degrees),
        )

    def list_distributions(
        self,
        by_time: SamplingDistribution | None,
        cluster_replicates: Sequence[Replicates],
        get_cell_replicates: Callable[[SamplingUnitKey], Replicates] | None = None,
    ) -> list[SamplingDistribution]:
        """Return the distribution under each kind of dependence. The widest holds.

        `get_cell_replicates` leaves out each pair of a cluster and a block, for two-way clustering.
        """
        distributions = [] if by_time is None else [by_time]
        for key, replicates in zip(self.clusters, cluster_replicates, strict=True):
            found = [estimate_jackknife(replicates, is_ordered=False)]
            if by_time is not None and key.kind == "cutoff":
                found = [_widen_by_cutoffs(by_time, found[0])]
            elif by_time is not None and get_cell_replicates is not None:
                by_cell = estimate_jackknife(get_cell_replicates(key), is_ordered=False)
                found.append(_combine_two_way(found[0], by_time, by_cell))
            if by_time is not None and key.kind == "series":
                # A group within few series is a statement about those series, such as one store.
                counts = np.bincount(
                    replicates.groups, replicates.weights > 0, len(replicates.scales)
                )
                found = [by_time.replace_groups(counts >= MIN_SERIES_COUNT, each) for each in found]
            distributions += found
        return distributions


@ignore_float_errors
def _widen_by_cutoffs(
    by_time: SamplingDistribution, by_cutoff: SamplingDistribution
) -> SamplingDistribution:
    """Return the larger variance. A few cutoffs cost degrees of freedom only for their excess."""
    time_share = np.fmin((by_time.standard_error / by_cutoff.standard_error) ** 2, 1)
    inverse_degrees = time_share**2 / by_time.degrees_of_freedom
    inverse_degrees += np.nan_to_num((1 - time_share**2) / by_cutoff.degrees_of_freedom)
    error = by_time.standard_error / np.sqrt(time_share)
    return replace(by_time, standard_error=error, degrees_of_freedom=1 / inverse_degrees)


@ignore_float_errors
def _combine_two_way(
    by_cluster: SamplingDistribution, by_time: SamplingDistribution, by_cell: SamplingDistribution
) -> SamplingDistribution:
    """Add the cluster and the time variance, less the cell variance that both contain."""
    cluster, time, cell = (each.standard_error**2 for each in (by_cluster, by_time, by_cell))
    larger = by_time.replace_groups(cluster > time, by_cluster)
    combined, minimum = cluster + time - cell, np.maximum(cluster, time)
    variance = np.fmax(combined, minimum)
    degrees = by_cluster.combine_independent(by_time).degrees_of_freedom
    return replace(larger, standard_error=np.sqrt(variance), degrees_of_freedom=degrees)
