"""How rows depend on each other, and the sampling distributions that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.binning.time_blocks import MAX_BLOCK_COUNT, choose_blocks
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._inference.distribution import SamplingDistribution

BLOCK = "§block"
MIN_SERIES_COUNT = 10
"""Fewer series are treated as fixed: as clusters they would leave a test almost no power."""

type UnitEstimator = Callable[..., tuple[SamplingDistribution, Array]]
"""From unit keys to the jackknife that leaves out each of their cells, and the cells' number."""


def build_time_key(name: str, time: TimeProfile, starts: Array) -> SamplingUnitKey:
    """Return the key of the blocks that begin at the steps `starts`, and one for undated rows."""
    return SamplingUnitKey(name, time.compute_block(starts), max(len(starts), 1) + 1)


def is_ordered(keys: Sequence[SamplingUnitKey]) -> bool:
    """Return whether the cells of `keys` are consecutive blocks of time."""
    return len(keys) == 1 and (keys[0].name == BLOCK or keys[0].kind == "cutoff")


@dataclass(frozen=True, eq=False)
class DependenceModel:
    """Rows are independent, or correlated within `clusters`, when near in `time`, or both."""

    clusters: tuple[SamplingUnitKey, ...] = ()
    time: TimeProfile | None = None
    max_block_count: int = MAX_BLOCK_COUNT
    fold_count: float = 0
    """With a cluster of the kind "fold", the k of k-fold cross-validation."""

    @property
    def is_independent(self) -> bool:
        """Whether rows are independent."""
        return not self.clusters and self.time is None

    @property
    def needs_row_variance(self) -> bool:
        """Whether some groups may be judged as independent rows."""
        return self.time is None and all(key.kind in ("repeat", "fold") for key in self.clusters)

    @cached_property
    def blocks(self) -> SamplingUnitKey:
        """The time blocks."""
        assert self.time is not None
        return build_time_key(BLOCK, self.time, choose_blocks(self.time, self.max_block_count))

    @property
    def unit_keys(self) -> tuple[SamplingUnitKey, ...]:
        """The keys by which a request must split its sums."""
        return self.clusters if self.time is None else (*self.clusters, self.blocks)

    def plan_estimate(self, *metrics: PlannedMetric, needs_skewness: bool = False) -> Estimate:
        """Return the estimate of `metrics`, which must use the same rows."""
        order = 3 if needs_skewness and self.is_independent else 2
        return build_estimate(metrics, order if self.needs_row_variance else 0)

    def list_distributions(
        self, base: SamplingDistribution | None, estimate_by: UnitEstimator, *, is_two_way: bool
    ) -> list[SamplingDistribution]:
        """Return the distribution under each kind of dependence. The widest holds.

        `base` is that by time or, if `needs_row_variance`, that of independent rows.
        """
        by_time = None if self.time is None else base
        distributions = [] if by_time is None else [by_time]
        for key in self.clusters:
            by_cluster, counts = estimate_by(key)
            found = [by_cluster]
            if key.kind == "fold":
                # The training sets overlap (Nadeau and Bengio, 2003).
                factor = np.sqrt(1 + counts / (self.fold_count - 1))
                found = [replace(by_cluster, standard_error=by_cluster.standard_error * factor)]
            elif by_time is not None and key.kind == "cutoff":
                found = [_widen_by_cutoffs(by_time, by_cluster)]
            elif by_time is not None and is_two_way:
                by_cell, _ = estimate_by(key, self.blocks)
                found.append(_combine_two_way(by_cluster, by_time, by_cell))
            if base is not None and key.kind in ("series", "repeat", "fold"):
                # A group within few series, or one id or fold, is a statement about just those.
                is_sample = counts >= (MIN_SERIES_COUNT if key.kind == "series" else 2)
                found = [base.replace_groups(is_sample, each) for each in found]
            distributions += found
        return distributions or ([] if base is None else [base])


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
