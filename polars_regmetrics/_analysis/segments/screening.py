"""Tests candidate segments, and keeps those that may be significant."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.dependence import is_ordered
from polars_regmetrics._analysis.segments.contrast import SegmentContrast
from polars_regmetrics._analysis.segments.grid import Windows
from polars_regmetrics._analysis.segments.unit_sums import UnitSums
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey
from polars_regmetrics._inference import testing
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.variance import Replicates, estimate_jackknife


@dataclass(frozen=True, eq=False)
class CandidateTests:
    """Candidates with their sums, and the least favorable test of each."""

    windows: Windows
    sums: Array
    distribution: SamplingDistribution
    p_values: Array

    def __len__(self) -> int:
        return len(self.p_values)

    def select_candidates(self, indices: Array) -> CandidateTests:
        """Return the candidates at `indices`."""
        return CandidateTests(
            self.windows.select_candidates(indices),
            self.sums.take(indices, axis=0),
            self.distribution.select_groups(indices),
            self.p_values[indices],
        )


class SegmentTester:
    """Tests `contrast` in segments of at least `min_rows` rows, at the level `alpha`.

    A candidate must pass on its own variance and on the pooled one, as either alone gives false
    positives, and under each kind of dependence. Each test filters the candidates for the next.
    """

    def __init__(
        self,
        contrast: SegmentContrast,
        cells: pl.DataFrame,
        unit_sums: UnitSums,
        total: Array,
        min_rows: int,
        alpha: float,
    ) -> None:
        self.contrast, self.total, self.alpha = contrast, total, alpha
        self._cells, self._unit_sums = cells, unit_sums
        self._min_statistic = max(NormalDist().inv_cdf(1 - alpha), 0)
        self._min_rows = max(min_rows, 2)
        self._delta_method = contrast.estimate.delta_method
        overall = self._estimate_overall()
        # The variance that one row contributes, if all rows were alike.
        self._row_variance = np.fmin.reduce(
            [d.standard_error**2 * d.effective_size for d in overall]
        )
        self._pooled_degrees = overall[0].degrees_of_freedom

    def _estimate_overall(self) -> list[SamplingDistribution]:
        sums, formulas = self.contrast.to_columns(self.total), self.contrast.tested_formulas
        return [self._delta_method.estimate_distribution(formula, sums) for formula in formulas]

    def compute_p_values(self, distribution: SamplingDistribution, excess: Array) -> Array:
        """Return one-sided p-values, doubled where the metric can be bad in either direction."""
        p_values = testing.compute_p_values(excess, distribution, is_two_sided=False)
        return p_values if self.contrast.metric.target is None else 2 * p_values

    def run_tests(self, windows: Windows) -> tuple[CandidateTests, int]:
        """Return the `windows` whose p-value is at most `alpha`, and how many were tested."""
        tests, test_count = self.run_pooled_tests(windows)
        return self.run_unit_tests(self.run_unpooled_tests(tests)), test_count

    def run_pooled_tests(self, windows: Windows) -> tuple[CandidateTests, int]:
        """Return the result of `run_tests` on the pooled variance alone."""
        contrast = self.contrast
        sums = windows.sum_cells(windows.grid.to_dense_array(self._cells, contrast.sum_keys))
        is_eligible, outside = self._is_eligible(sums), self.total - sums
        excess = contrast.compute_excess(*contrast.compute_with_reference(sums, outside))
        errors = self._compute_pooled_errors(sums, outside)
        # Most candidates fail here, so only the others get a distribution.
        indices = np.flatnonzero(is_eligible & np.isfinite(excess) & self._may_pass(excess, errors))
        pooled = self._build_pooled_distribution(errors[indices])
        p_values = self.compute_p_values(pooled, excess[indices])
        tests = CandidateTests(windows.select_candidates(indices), sums[indices], pooled, p_values)
        passed = tests.select_candidates(np.flatnonzero(p_values <= self.alpha))
        return passed, int(is_eligible.sum())

    def run_unpooled_tests(self, tests: CandidateTests) -> CandidateTests:
        """Return those of `tests` that also pass on their own variance."""
        return tests and self._filter_candidates(tests, self._estimate_unpooled(tests.sums))

    def run_unit_tests(self, tests: CandidateTests) -> CandidateTests:
        """Return those of `tests` that also pass under each kind of dependence."""
        if not tests or self._unit_sums.dependence.is_independent:
            return tests
        for distributions in zip(*self._estimate_dependent(tests, is_for_test=True), strict=True):
            tests = self._filter_candidates(tests, distributions, keeps_all=True)
        return tests.select_candidates(np.flatnonzero(tests.p_values <= self.alpha))

    def compute_half_width(self, tests: CandidateTests, level: float) -> Array:
        """Return half the width of the interval of each candidate's difference."""
        errors = self._compute_pooled_errors(tests.sums, self.total - tests.sums)
        distributions = [
            self._build_pooled_distribution(errors),
            self._estimate_unpooled(tests.sums)[0],
        ]
        if not self._unit_sums.dependence.is_independent:
            distributions += self._estimate_dependent(tests, is_for_test=False)[0]
        return np.asarray(
            np.fmax.reduce([each.compute_half_width(level) for each in distributions])
        )

    def _is_eligible(self, sums: Array) -> Array:
        row_counts, total = map(self.contrast.get_row_count, (sums, self.total))
        return np.asarray((row_counts >= self._min_rows) & (row_counts <= total / 2))

    def _may_pass(self, excess: Array, errors: Array) -> Array:
        # The t distribution is slow, and what fails under the normal one fails under it too.
        return np.asarray((excess > 0) & (excess >= errors * self._min_statistic))

    def _filter_candidates(
        self,
        tests: CandidateTests,
        distributions: Sequence[SamplingDistribution],
        *,
        keeps_all: bool = False,
    ) -> CandidateTests:
        contrast = self.contrast
        value, reference = contrast.compute_with_reference(tests.sums, self.total - tests.sums)
        excess = contrast.compute_excess(value, reference)
        statistics = [excess]
        if len(distributions) > 1:
            statistics = list(np.abs(testing.list_contrasts(contrast.metric, value, reference)))
        worst, p_values = tests.distribution, tests.p_values
        for statistic, distribution in zip(statistics, distributions, strict=True):
            # Rescale the test on the excess, so that it can be run again on a smaller one.
            error = distribution.standard_error * (excess / statistic)
            distribution = replace(distribution, standard_error=error)
            is_open = self._may_pass(excess, error)
            new_p_values = np.ones(len(tests))
            new_p_values[is_open] = self.compute_p_values(
                distribution.select_groups(is_open), excess[is_open]
            )
            is_worse = ~(new_p_values <= p_values)
            degrees = np.where(is_worse, distribution.degrees_of_freedom, worst.degrees_of_freedom)
            error = np.where(is_worse, error, worst.standard_error)
            worst = replace(worst, standard_error=error, degrees_of_freedom=degrees)
            p_values = np.maximum(np.where(np.isnan(new_p_values), 1.0, new_p_values), p_values)
        tests = replace(tests, distribution=worst, p_values=p_values)
        return (
            tests if keeps_all else tests.select_candidates(np.flatnonzero(p_values <= self.alpha))
        )

    def _compute_pooled_errors(self, inside: Array, outside: Array) -> Array:
        contrast, compute_size = self.contrast, self._delta_method.compute_effective_size
        inverse_size = 1 / compute_size(contrast.to_columns(inside))
        if contrast.baseline is None:
            inverse_size += 1 / compute_size(contrast.to_columns(outside))
        variance: Array = self._row_variance * inverse_size
        return np.asarray(np.sqrt(variance))

    def _build_pooled_distribution(self, errors: Array) -> SamplingDistribution:
        ones = np.ones(len(errors))
        return SamplingDistribution(errors, self._pooled_degrees * ones, ones * 0, ones)

    def _estimate_unpooled(self, sums: Array) -> list[SamplingDistribution]:
        contrast = self.contrast
        estimate = partial(self._delta_method.estimate_distribution, constant_error=0.0)
        if contrast.baseline is not None:
            return [estimate(x, contrast.to_columns(sums)) for x in contrast.tested_formulas]
        stacked = np.concatenate([sums, self.total - sums])
        both = estimate(contrast.model.formula, contrast.to_columns(stacked))
        inside, outside = map(both.select_groups, (slice(len(sums)), slice(len(sums), None)))
        return [inside.combine_independent(outside)]

    def _estimate_dependent(
        self, tests: CandidateTests, *, is_for_test: bool
    ) -> list[list[SamplingDistribution]]:
        """Return, for each contrast, its distribution under each kind of dependence."""
        dependence = self._unit_sums.dependence
        by_key = {k: self._compute_replicates(tests, k, is_for_test) for k in dependence.unit_keys}

        def estimate_by(index: int, key: SamplingUnitKey) -> tuple[SamplingDistribution, Array]:
            units = by_key[key][index]
            return estimate_jackknife(units, is_ordered=is_ordered([key])), units.unit_counts

        def list_distributions(index: int) -> list[SamplingDistribution]:
            base = None
            if dependence.time is not None:
                base, _ = estimate_by(index, dependence.blocks)
            elif dependence.needs_row_variance:
                # The rows were tested before.
                base = self._build_pooled_distribution(np.zeros(len(tests)))
            return dependence.list_distributions(
                base, partial(estimate_by, index), is_two_way=False
            )

        return list(map(list_distributions, range(len(by_key[dependence.unit_keys[0]]))))

    def _compute_replicates(
        self, tests: CandidateTests, unit_key: SamplingUnitKey, is_for_test: bool
    ) -> list[Replicates]:
        """Return each contrast of each candidate without one unit, inside and outside it."""
        contrast = self.contrast
        width = len(contrast.formula_sums)
        cells = self._unit_sums.get_cells(tests.windows.grid, unit_key, contrast.sum_keys[:width])
        unit_totals = cells.reshape(-1, *cells.shape[-2:]).sum(axis=0)
        units = np.flatnonzero(contrast.get_unit_weights(unit_totals))
        unit_sums = tests.windows.sum_cells(cells)[:, units]
        inside = tests.sums[:, None, :width] - unit_sums
        outside = self.total[:width] - unit_totals[units] - inside
        pair = contrast.compute_with_reference(
            inside.reshape(-1, width), outside.reshape(-1, width)
        )
        statistics = testing.list_contrasts(contrast.metric, *pair)
        if is_for_test and contrast.metric.to_distance(0.0) is not None:
            estimates = contrast.compute_with_reference(tests.sums, self.total - tests.sums)
            statistics = [testing.rescale_log_ratios(contrast.metric, pair, estimates)]
        groups, weights = (
            np.repeat(np.arange(len(tests)), len(units)),
            contrast.get_unit_weights(unit_sums),
        )
        # A standard error of 0 is valid here, since the pooled test has already passed.
        scales = np.full(len(tests), -1.0)
        return [Replicates(values, groups, weights.ravel(), scales) for values in statistics]
