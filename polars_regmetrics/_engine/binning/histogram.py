"""Histograms: logarithmic buckets from a float's leading bits, and bins of equal width."""

import math
from dataclasses import dataclass

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.columns import is_absolute_value
lazy from polars_regmetrics._engine.binning.edges import round_up_width

MANTISSA_BITS = 52

_EXPONENT_BIAS = 1023
_MIN_COARSE_EXPONENT = -24
_MAX_BUCKETS_PER_SIGN = 2048
_EXPONENTS_BELOW_TYPICAL = 10


def _get_power_bucket(exponent: int, bit_shift: int) -> int:
    """Return the bucket that starts at 2 ** `exponent`."""
    return (exponent + _EXPONENT_BIAS) << (MANTISSA_BITS - bit_shift)


def _compute_magnitude_bucket(x: pl.Expr, bit_shift: int, min_bucket: int | None) -> pl.Expr:
    """Return the bits of |x| above `bit_shift`, counted from `min_bucket` if that is given."""
    bits = (x if is_absolute_value(x) else x.abs()).reinterpret(dtype=pl.UInt64) // (1 << bit_shift)
    if min_bucket is None:
        return bits.cast(pl.Int64, wrap_numerical=True)
    return (bits.cast(pl.Int32, wrap_numerical=True) - min_bucket).clip(lower_bound=0)


def compute_bucket(x: pl.Expr, bit_shift: int, min_bucket: int | None = None) -> pl.Expr:
    """Return an integer that increases with `x`. Each bucket lies within one of a larger shift."""
    bucket = _compute_magnitude_bucket(x, bit_shift, min_bucket)
    return bucket if is_absolute_value(x) else pl.when(x < 0).then(-1 - bucket).otherwise(bucket)


def compute_coarse_bucket(x: pl.Expr, bit_shift: int) -> pl.Expr:
    """Return `compute_bucket` as a small integer, with one bucket for |x| below 2 ** -24."""
    return compute_bucket(x, bit_shift, _get_power_bucket(_MIN_COARSE_EXPONENT, bit_shift))


def compute_adaptive_bucket(x: pl.Expr, sample: pl.Series) -> pl.Expr:
    """Return buckets of `x` that span about a thousandth of the distance from `sample`'s center."""
    numbers = sample.cast(pl.Float64).to_numpy()
    lower, median, upper = np.quantile(np.unique(numbers[np.isfinite(numbers)]), [0.25, 0.5, 0.75])
    quartile_range = float(upper - lower) or 1.0
    offset = float(median) if abs(median) > 5 * quartile_range else 0.0
    scaled = (x.cast(pl.Float64) - offset) * 2.0 ** -(math.frexp(quartile_range)[1] + 8)
    return compute_coarse_bucket(scaled, MANTISSA_BITS - 10)


class SymmetricBuckets:
    """Logarithmic buckets from far below a `typical` magnitude up to `maximum`, of either sign."""

    def __init__(self, typical: float, maximum: float) -> None:
        self._maximum = maximum = maximum or 1.0
        min_exponent = max(math.frexp(typical or maximum)[1] - _EXPONENTS_BELOW_TYPICAL, -1000)
        exponent_count = max(math.frexp(maximum)[1] - min_exponent, 1)
        mantissa_bits = min(int(math.log2(_MAX_BUCKETS_PER_SIGN / exponent_count)), 7)
        self._bit_shift = MANTISSA_BITS - mantissa_bits
        self._zero_bucket = _get_power_bucket(min_exponent, self._bit_shift) - 1
        self._center = exponent_count << mantissa_bits
        self.size = 2 * self._center + 1

    def compute_code(self, x: pl.Expr) -> pl.Expr:
        """Return the bucket of `x`, counting from 0. The central one holds values near zero."""
        distance = _compute_magnitude_bucket(x, self._bit_shift, self._zero_bucket)
        distance = distance.clip(upper_bound=self._center)
        return pl.when(x < 0).then(self._center - distance).otherwise(self._center + distance)

    def compute_midpoints(self, codes: Array) -> Array:
        """Return the value in the middle of each bucket in `codes`."""
        distance = codes.astype(np.int64) - self._center
        bits = (np.abs(distance) + self._zero_bucket) << self._bit_shift
        midpoints = (bits + (1 << (self._bit_shift - 1))).view(np.float64)
        return np.asarray(np.sign(distance) * midpoints.clip(max=self._maximum))


@dataclass(frozen=True)
class Histogram:
    """Sorted `values`, and the weight at each."""

    values: Array
    weights: Array

    def estimate_quantiles(self, levels: Array | list[float]) -> Array:
        """Return the quantiles at `levels`, interpolated between the values."""
        cumulative = np.cumsum(self.weights)
        # A row spans its own weight, so a value that many rows share spans a range of levels.
        row_weight = self.weights.min()
        knots = np.column_stack([cumulative - self.weights, cumulative - row_weight]).ravel()
        targets = np.asarray(levels) * (cumulative[-1] - row_weight)
        return np.asarray(np.interp(targets, knots, np.repeat(self.values, 2)))

    def to_absolute(self) -> Histogram:
        """Return the histogram of the absolute values."""
        magnitudes, indices = np.unique(np.abs(self.values), return_inverse=True)
        return Histogram(magnitudes, np.bincount(indices, self.weights))


@dataclass(frozen=True)
class UniformBins:
    """`size` bins of equal `width`. The first and the last also hold all values beyond them."""

    start: float
    width: float
    size: int

    @classmethod
    def from_range(cls, low: float, high: float, max_count: int) -> UniformBins:
        """Return up to about `max_count` round bins over the range, and one more on each side."""
        width = (high - low) / max_count or abs(low) / max_count or 1 / max_count
        width = round_up_width(max(width, abs(low) * 1e-12), (1, 2, 2.5, 5))
        first, last = math.floor(low / width) - 1, math.floor(high / width) + 1
        return cls(first * width, width, last - first + 1)

    def compute_code(self, x: pl.Expr) -> pl.Expr:
        """Return the bin of `x`, counting from 0."""
        # The epsilon puts a value on an edge in the upper bin, however the division rounds.
        index = (x - self.start) / self.width + 1e-9
        return index.clip(0, self.size - 1).cast(pl.Int32, strict=False)

    def compute_edges(self, code: pl.Expr, name: str) -> list[pl.Expr]:
        """Return the columns `<name>_from` and `<name>_to` of the bin `code`."""
        start = self.start + code * self.width
        return [start.alias(f"{name}_from"), (start + self.width).alias(f"{name}_to")]
