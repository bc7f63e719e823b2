"""The jackknife over clusters or blocks of time."""

from dataclasses import dataclass

import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._inference.distribution import SamplingDistribution

MIN_UNIT_COUNT = 3

MIN_RELATIVE_ERROR = 1e-10  # A smaller standard error is the rounding error of a constant.


def compute_skewness(square_sum: Array, cube_sum: Array) -> Array:
    """Return the skewness of a sum, from the power sums of its centered terms."""
    return np.asarray(np.nan_to_num(cube_sum / square_sum**1.5).clip(-1, 1))


@dataclass(frozen=True)
class Replicates:
    """Leave-one-out estimates, with one element for each group and unit. Blocks are sorted."""

    values: Array
    groups: Array
    units: Array | None
    weights: Array
    scales: Array
    """For each group, the magnitude against which a standard error is only rounding error."""


@ignore_float_errors
def estimate_jackknife(replicates: Replicates, *, is_ordered: bool) -> SamplingDistribution:
    """Return the cluster jackknife. If `is_ordered`, consecutive units may be correlated."""
    groups, weights, group_count = replicates.groups, replicates.weights, len(replicates.scales)

    def sum_by_group(values: Array | None) -> Array:
        return np.bincount(groups, values, group_count)

    unit_count = sum_by_group(None)
    influence = (sum_by_group(replicates.values) / unit_count)[groups] - replicates.values
    squares = influence**2
    square_sum = sum_by_group(squares)
    variance = square_sum * (unit_count - 1) / unit_count
    if is_ordered:
        assert replicates.units is not None
        # Adjacent blocks are still correlated. Their covariance can only widen the interval.
        is_adjacent = (np.diff(groups) == 0) & (np.diff(replicates.units) == 1)
        products = np.zeros(len(groups))
        products[1:] = np.where(is_adjacent, influence[1:] * influence[:-1], 0.0)
        variance += 2 * sum_by_group(products).clip(min=0)
    size = sum_by_group(weights) ** 2 / sum_by_group(weights**2)
    has_enough_units = (sum_by_group(weights > 0) >= MIN_UNIT_COUNT) & (size >= 2)
    standard_error = np.sqrt(variance)
    is_known = has_enough_units & (standard_error > MIN_RELATIVE_ERROR * replicates.scales)
    # A large cluster's share of the variance exceeds its share of the rows. Without the exponent
    # 1.25, intervals on 20 unequal clusters with strong effects covered only 0.89.
    leverage_count = size
    if not is_ordered:
        leverage = weights * np.sqrt(np.sqrt(weights))
        leverage_count = sum_by_group(leverage) ** 2 / sum_by_group(leverage**2)
    return SamplingDistribution(
        np.where(is_known, standard_error, np.nan),
        np.where(has_enough_units, leverage_count - 1, np.nan),
        compute_skewness(square_sum, sum_by_group(squares * influence)),
        size,
    )
