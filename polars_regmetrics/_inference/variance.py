"""Variance estimators for formulas over sums: the delta method and the jackknife."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, combinations_with_replacement, permutations

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.planning.specs import Sum, build_product_sum
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.formula import Sums, differentiate_formula, evaluate_formula

MIN_UNIT_COUNT = 3

_RELATIVE_STEP = 1e-6
_MIN_RELATIVE_ERROR = 1e-10  # A smaller standard error is the rounding error of a constant.
_MAX_VALUES_PER_CALL = 50_000


class DeltaMethod:
    """The variance of each row's influence on a formula, from sums of products of its terms."""

    def __init__(self, sums: Sequence[Sum], row_count: Sum, total_weight: Sum, order: int) -> None:
        """`order` is 2 for a variance, 3 for a skewness too, and 0 for only the sample size."""
        self._sum_keys = [spec.key for spec in sums]
        self._count_key, self._weight_key = row_count.key, total_weight.key
        squared_weight = build_product_sum([total_weight, total_weight])
        products = {
            tuple(spec.key for spec in factors): build_product_sum(factors)
            for size in range(1, order + 1)
            for factors in combinations_with_replacement(sums, size)
        }
        self._squared_weight_key = squared_weight.key
        self._product_keys = {keys: spec.key for keys, spec in products.items()}
        self.specs = (squared_weight, *products.values())

    @ignore_float_errors
    def compute_effective_size(self, sums: Sums) -> Array:
        """Return Kish's effective number of rows."""
        return np.asarray(sums[self._weight_key] ** 2 / sums[self._squared_weight_key])

    @ignore_float_errors
    def estimate_distribution(
        self, formula: pl.Expr, sums: Sums, *, constant_error: float = np.nan
    ) -> SamplingDistribution:
        """Assume independent rows. Where none varies, the standard error is `constant_error`."""
        n = sums[self._count_key]
        gradient, norms = self._compute_linearization(formula, sums)
        power_sums = self._sum_powers(gradient, sums)
        mean = power_sums[1] / n
        square_sum = power_sums[2] - n * mean**2
        cube_sum = power_sums[3] - 3 * mean * power_sums[2] + 2 * n * mean**3
        magnitude = sum(np.abs(gradient[key]) * norm for key, norm in norms.items())
        is_constant = square_sum <= _MIN_RELATIVE_ERROR * magnitude**2
        standard_error = np.where(is_constant, constant_error, np.sqrt(square_sum * n / (n - 1)))
        size = self.compute_effective_size(sums)
        degrees = np.where(size >= 2 - 1e-9, size - 1, np.nan)
        return SamplingDistribution(
            standard_error, degrees, _compute_skewness(square_sum, cube_sum), size
        )

    @ignore_float_errors
    def sum_influence(
        self, formula: pl.Expr, sums: Sums, unit_sums: Sums, groups: Array
    ) -> tuple[Array, Array]:
        """Return the sums of the rows' influence and of its square, in units of `groups`."""
        gradient, _ = self._compute_linearization(formula, sums)
        power_sums = self._sum_powers({key: g[groups] for key, g in gradient.items()}, unit_sums)
        return power_sums[1], power_sums[2]

    def _compute_linearization(self, formula: pl.Expr, sums: Sums) -> tuple[Sums, Sums]:
        """Return the derivative by each sum, and the Euclidean norm of each sum's terms."""
        norms = {key: np.sqrt(sums[self._product_keys[key, key]]) for key in self._sum_keys}
        scale = _RELATIVE_STEP * np.sqrt(sums[self._count_key])
        return compute_gradient(formula, sums, {k: scale * x for k, x in norms.items()}), norms

    def _sum_powers(self, gradient: Sums, sums: Sums) -> list[Array]:
        power_sums = [np.zeros_like(sums[self._count_key]) for _ in range(4)]
        for keys, product_key in self._product_keys.items():
            coefficient = len(set(permutations(keys))) * math.prod(gradient[k] for k in keys)
            power_sums[len(keys)] += coefficient * sums[product_key]
        return power_sums


def compute_gradient(formula: pl.Expr, sums: Sums, steps: Sums) -> dict[str, Array]:
    """Return the derivative of `formula` by each sum in `steps`: exact, or by those steps."""
    if (exact := differentiate_formula(formula, sums)) is not None:
        return {key: np.where(step == 0, 0.0, exact.get(key, 0.0)) for key, step in steps.items()}
    roots, group_count = set(formula.meta.root_names()), len(next(iter(sums.values())))
    # For few groups the overhead of a call dominates, so one call computes many differences.
    chunk_size = max(_MAX_VALUES_PER_CALL // max(group_count, 1), 1)
    gradient = {}
    for chunk in batched(steps, chunk_size, strict=False):
        perturbed = {key: sums[key][None].repeat(2 * len(chunk), 0) for key in {*roots, *chunk}}
        for index, key in enumerate(chunk):
            perturbed[key][2 * index] += steps[key]
            perturbed[key][2 * index + 1] -= steps[key]
        values = evaluate_formula(formula, {key: perturbed[key].ravel() for key in roots})
        for index, (upper, lower) in enumerate(values.reshape(len(chunk), 2, group_count)):
            key = chunk[index]
            distance = perturbed[key][2 * index] - perturbed[key][2 * index + 1]
            gradient[key] = np.where(steps[key] == 0, 0.0, (upper - lower) / distance)
    return gradient


def _compute_skewness(square_sum: Array, cube_sum: Array) -> Array:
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
    is_known = has_enough_units & (standard_error > _MIN_RELATIVE_ERROR * replicates.scales)
    # A large cluster's share of the variance exceeds its share of the rows. Without the exponent
    # 1.25, intervals on 20 unequal clusters with strong effects covered only 0.89.
    leverage_count = size
    if not is_ordered:
        leverage = weights * np.sqrt(np.sqrt(weights))
        leverage_count = sum_by_group(leverage) ** 2 / sum_by_group(leverage**2)
    return SamplingDistribution(
        np.where(is_known, standard_error, np.nan),
        np.where(has_enough_units, leverage_count - 1, np.nan),
        _compute_skewness(square_sum, sum_by_group(squares * influence)),
        size,
    )
