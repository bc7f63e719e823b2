"""The variance of a formula over sums of independent rows."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, permutations

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.planning.specs import Sum, build_product_sum
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.formula import Sums, compute_gradient
from polars_regmetrics._inference.variance import MIN_RELATIVE_ERROR, compute_skewness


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
        is_constant = square_sum <= MIN_RELATIVE_ERROR * magnitude**2
        standard_error = np.where(is_constant, constant_error, np.sqrt(square_sum * n / (n - 1)))
        size = self.compute_effective_size(sums)
        degrees = np.where(size >= 2 - 1e-9, size - 1, np.nan)
        return SamplingDistribution(
            standard_error, degrees, compute_skewness(square_sum, cube_sum), size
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
        scale = np.sqrt(sums[self._count_key])
        return compute_gradient(formula, sums, {k: scale * x for k, x in norms.items()}), norms

    def _sum_powers(self, gradient: Sums, sums: Sums) -> list[Array]:
        power_sums = [np.zeros_like(sums[self._count_key]) for _ in range(4)]
        for keys, product_key in self._product_keys.items():
            coefficient = len(set(permutations(keys))) * math.prod(gradient[k] for k in keys)
            power_sums[len(keys)] += coefficient * sums[product_key]
        return power_sums
