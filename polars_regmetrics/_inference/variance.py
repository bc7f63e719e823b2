"""The jackknife over clusters or blocks of time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT, estimate_contrast_variance

MIN_RELATIVE_ERROR = 1e-10  # A smaller standard error is the rounding error of a constant.

# A cluster's variance grows with its rows to a power between 1 and 2. With 1, intervals on 20
# unequal clusters with strong effects cover only 0.89.
_LEVERAGE_EXPONENT = 1.25
DOMINANCE_FACTOR = 2
"""A few units dominate if their effective number by loss is this many times below that by rows.
Even exponential losses, one for each unit, reach it."""
# The weight of a pooled variance against a side's own, as in Smyth's (2004) moderated t-test.
PRIOR_DEGREES = 4


def compute_skewness(square_sum: Array, cube_sum: Array) -> Array:
    """Return the skewness of a sum, from the power sums of its centered terms."""
    return np.asarray(np.nan_to_num(cube_sum / square_sum**1.5).clip(-1, 1))


@dataclass(frozen=True)
class Replicates:
    """Leave-one-out estimates, with one element for each group and unit. Blocks are sorted."""

    values: Array
    groups: Array
    weights: Array
    scales: Array
    """For each group, the magnitude against which a standard error is only rounding error."""
    losses: Array | None = None
    """Each unit's share of the loss. A few that hold most leave few degrees of freedom."""

    def sum_by_group(self, values: Array | None) -> Array:
        """Return the sum of `values` in each group or, for None, its number of elements."""
        return np.bincount(self.groups, values, len(self.scales))

    def count_effective_units(self, sizes: Array) -> Array:
        """Return Kish's effective number of units with these `sizes`, in each group."""
        return np.asarray(self.sum_by_group(sizes) ** 2 / self.sum_by_group(sizes**2))

    @cached_property
    def unit_counts(self) -> Array:
        """The number of units that have rows, in each group."""
        return self.sum_by_group(self.weights > 0)

    @cached_property
    def influence(self) -> Array:
        """How far each unit raises its group's estimate."""
        means = self.sum_by_group(self.values) / self.sum_by_group(None)
        return np.asarray(means[self.groups] - self.values)

    def iterate_series(self, min_length: int) -> Iterator[tuple[Array, Array]]:
        """Yield groups that have equally many blocks, and a row of their elements for each."""
        lengths = self.sum_by_group(None)
        starts = np.cumsum(lengths) - lengths
        for length in np.unique(lengths[lengths >= min_length]):
            groups = np.flatnonzero(lengths == length)
            yield groups, starts[groups, None] + np.arange(length)


@ignore_float_errors
def estimate_jackknife(replicates: Replicates, *, is_ordered: bool) -> SamplingDistribution:
    """Return the cluster jackknife. If `is_ordered`, the units are blocks with AR(1) noise."""
    influence, weights = replicates.influence, replicates.weights
    counts, square_sum = replicates.sum_by_group(None), replicates.sum_by_group(influence**2)
    variance, size = square_sum * (counts - 1) / counts, replicates.count_effective_units(weights)
    degrees = replicates.count_effective_units(weights**_LEVERAGE_EXPONENT) - 1
    if replicates.losses is not None:
        degrees = np.fmin(
            degrees, DOMINANCE_FACTOR * replicates.count_effective_units(replicates.losses)
        )
    for groups, elements in replicates.iterate_series(MIN_UNIT_COUNT) if is_ordered else ():
        coefficients = np.full(length := elements.shape[1], 1 - 1 / length)
        variance[groups], limits = estimate_contrast_variance(influence[elements], coefficients)
        degrees[groups] = np.fmin(degrees[groups], limits)
    has_enough_units = (replicates.unit_counts >= MIN_UNIT_COUNT) & (size >= 2)
    standard_error = np.sqrt(variance)
    is_known = has_enough_units & (standard_error > MIN_RELATIVE_ERROR * replicates.scales)
    return SamplingDistribution(
        np.where(is_known, standard_error, np.nan),
        np.where(has_enough_units, degrees, np.nan),
        compute_skewness(square_sum, replicates.sum_by_group(influence**3)),
        size,
    )


@ignore_float_errors
def estimate_step(
    blocks: Replicates, is_current: Array, levels: Array, row_counts: Array
) -> SamplingDistribution:
    """Return the distribution of the difference between two sides that lie in different blocks.

    `blocks` has the replicates of each block's own side. `levels` and `row_counts` have a row for
    each side, the reference first: the scale of its noise, and its number of rows. The sides share
    one correlation, and a short side borrows the variance of the other.
    """
    sides = is_current.astype(np.intp), blocks.groups
    cells = sides[0] * len(blocks.scales) + blocks.groups

    def sum_by_side(values: Array | None) -> Array:
        return np.bincount(cells, values, levels.size).reshape(levels.shape)

    counts = sum_by_side(None)
    influence = (sum_by_side(blocks.values) / counts)[sides] - blocks.values
    residuals = np.where(counts[sides] > 1, influence * ((counts - 1) / levels)[sides], 0.0)
    square_sums, degrees = sum_by_side(residuals**2), counts - 1 + PRIOR_DEGREES
    # A side with fewer rows in each block may be noisier by as much.
    sparsity = row_counts.sum(axis=0) / counts.sum(axis=0) / (row_counts / counts)
    priors = square_sums.sum(axis=0) / (counts.sum(axis=0) - 2) * sparsity.clip(min=1)
    deviations = np.sqrt((square_sums + PRIOR_DEGREES * priors) / degrees)
    residuals = np.where(deviations[sides] == 0, 0.0, residuals / deviations[sides])
    coefficients = deviations * levels / counts * [[-1], [1]]
    parts = coefficients**2 * counts
    uncertainty = (counts - 1 + PRIOR_DEGREES**2 / (counts.sum(axis=0) - 2)) / degrees**2
    welch_degrees = parts.sum(axis=0) ** 2 / (parts**2 * uncertainty).sum(axis=0)
    variance, limits = np.full((2, len(blocks.scales)), np.nan)
    for groups, elements in blocks.iterate_series(MIN_UNIT_COUNT + 1):
        variance[groups], limits[groups] = estimate_contrast_variance(
            residuals[elements], coefficients[sides][elements], 1.0 * is_current[elements]
        )
    error = np.sqrt(np.where((parts == 0).all(axis=0) & (limits > 0), 0.0, variance))
    error = np.where(error > MIN_RELATIVE_ERROR * blocks.scales, error, np.nan)
    return SamplingDistribution(
        error, np.fmin(welch_degrees, limits), np.zeros(len(error)), counts.sum(axis=0)
    )
