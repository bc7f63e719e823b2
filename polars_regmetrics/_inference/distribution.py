"""The sampling distribution of an estimate. NaN means unknown."""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from polars_regmetrics._core.arrays import Array, ignore_float_errors

type Interval = tuple[Array, Array]


@dataclass(frozen=True)
class SamplingDistribution:
    """A scaled t distribution with an estimated skewness, for each group."""

    standard_error: Array
    degrees_of_freedom: Array
    skewness: Array
    effective_size: Array
    """The effective number of independent units."""

    def compute_critical_value(self, level: float) -> Array:
        """Return how many standard errors a two-sided interval at `level` spans on each side."""
        # Inverting the t distribution is slow, and many groups have equal degrees of freedom.
        distinct, indices = np.unique(self.degrees_of_freedom, return_inverse=True)
        return np.asarray(stdtrit(distinct, (1 + level) / 2)[indices])

    @ignore_float_errors
    def compute_half_width(self, level: float) -> Array:
        """Return half the width of Student's interval at `level`."""
        return np.asarray(self.compute_critical_value(level) * self.standard_error)

    @ignore_float_errors
    def compute_upper_tail(self, difference: Array) -> Array:
        """Return the probability of at least `difference`, if the true difference is 0."""
        return np.asarray(stdtr(self.degrees_of_freedom, -difference / self.standard_error))

    @ignore_float_errors
    def compute_hall_interval(self, value: Array, level: float) -> Interval:
        """Return Hall's (1992) interval, which removes the skewness of the t statistic."""
        critical_value, a = self.compute_critical_value(level), self.skewness / 3

        def compute_bound(t: Array) -> Array:
            shifted = t - a / 2
            root = np.cbrt(1 + 3 * a * shifted)
            return np.asarray(value - self.standard_error * 3 * shifted / (root * root + root + 1))

        return compute_bound(critical_value), compute_bound(-critical_value)

    @ignore_float_errors
    def compute_wide_interval(self, value: Array, level: float) -> Interval:
        """Return Student's interval, widened by up to half for a skewness from few units."""
        limit = 0.7 / self.compute_critical_value(level)
        clipped = replace(self, skewness=np.clip(self.skewness, -limit, limit))
        low, high = clipped.compute_hall_interval(value, level)
        half_width = self.compute_half_width(level)
        student_low, student_high = value - half_width, value + half_width
        return np.minimum(low, student_low), np.maximum(high, student_high)

    @ignore_float_errors
    def combine_independent(self, other: SamplingDistribution) -> SamplingDistribution:
        """Return the distribution of the difference from the independent `other`, by Welch."""
        first, second = self.standard_error**2, other.standard_error**2
        degrees = (first + second) ** 2 / (
            first**2 / self.degrees_of_freedom + second**2 / other.degrees_of_freedom
        )
        degrees = np.where(first + second == 0, self.degrees_of_freedom, degrees)
        standard_error = np.sqrt(first + second)
        return SamplingDistribution(
            standard_error, degrees, np.zeros_like(degrees), self.effective_size
        )

    def select_groups(self, indices: Array | slice) -> SamplingDistribution:
        """Return the distribution of the groups at `indices`."""
        return SamplingDistribution(*(values[indices] for values in vars(self).values()))

    def replace_groups(self, mask: Array, other: SamplingDistribution) -> SamplingDistribution:
        """Return `other` for the groups where `mask` is true, and this distribution elsewhere."""
        return self.update_groups(mask, other.select_groups(mask))

    def update_groups(self, indices: Array, update: SamplingDistribution) -> SamplingDistribution:
        """Return a copy in which the groups at `indices` have the distribution `update`."""
        fields = {name: values.astype(float) for name, values in vars(self).items()}
        for name, values in vars(update).items():
            fields[name][indices] = values
        return SamplingDistribution(**fields)
