"""The model of noise over time: AR(1) errors around the effect that is being tested.

The cosine transform makes AR(1) noise uncorrelated (Whittle's approximation), so a generalized
least squares fit is a weighted sum. The correlation is unknown. Each value on a grid is weighted by
its restricted likelihood, with even prior odds that the blocks are independent.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors

MIN_UNIT_COUNT = 3
"""Two units leave one degree of freedom, and none once an effect is fitted."""

# Nearer to 1, the noise would absorb a lasting change. Lazarus and others (2018) design for 0.7.
MAX_CORRELATION = 0.8
# Fewer blocks cannot show their correlation, and allowing for all of it would halve the power.
_FULL_LENGTH = 20
_GRID_SIZE = 8


class CorrelationGrid(NamedTuple):
    """The correlations that a series may have, on the first axis."""

    spectra: Array
    """The variance at each frequency, from 0, for innovations of variance 1."""
    log_priors: Array
    """The log prior, less half the log determinant of the covariance without its mean."""


def get_max_correlation(length: Array | int) -> Array:
    """Return the largest correlation that a series of `length` blocks is given."""
    return np.asarray(MAX_CORRELATION * np.minimum(length / _FULL_LENGTH, 1))


@cache
def get_correlation_grid(length: int) -> CorrelationGrid:
    """Return the correlations of a series of `length` blocks."""
    rho = np.linspace(0, get_max_correlation(length), _GRID_SIZE + 1)[:, None]
    spectra = 1 / (1 - 2 * rho * np.cos(np.pi * np.arange(length) / length) + rho**2)
    priors = np.r_[_GRID_SIZE, np.ones(_GRID_SIZE)]
    return CorrelationGrid(spectra, np.log(priors) - np.log(spectra[:, 1:]).sum(axis=1) / 2)


def transform_series(values: Array) -> Array:
    """Return the orthonormal discrete cosine transform along the last axis.

    >>> transform_series(np.array([3.0, 3.0, 1.0, 1.0])).round(3).tolist()
    [4.0, 1.848, 0.0, -0.765]
    """
    length = values.shape[-1]
    phases = np.exp(-0.5j * np.pi * np.arange(length) / length) * np.sqrt(2 / length)
    phases[0] /= np.sqrt(2)
    return np.asarray((np.fft.rfft(values, 2 * length)[..., :length] * phases).real)


def weigh_correlations(log_priors: Array, square_sums: Array, degrees: int) -> Array:
    """Return the posterior of each correlation, on the last axis, given the whitened residuals."""
    log_weights = log_priors - degrees / 2 * np.log(square_sums.clip(min=np.finfo(float).tiny))
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


@ignore_float_errors
def estimate_contrast_variance(
    residuals: Array, coefficients: Array, effects: Array | None = None
) -> tuple[Array, Array]:
    """Return the variance of the noise times `coefficients`, summed, and its degrees of freedom.

    Each row of `residuals` is a series. A constant is fitted, and so is its row of `effects`. The
    degrees of freedom allow for the uncertain correlation, by Satterthwaite's method.
    """
    length = residuals.shape[1]
    (spectra, log_priors), degrees = get_correlation_grid(length), length - 1
    precisions, y = 1 / spectra[:, 1:].T, transform_series(residuals)[:, 1:]
    square_sums = y**2 @ precisions
    if effects is not None:
        x = transform_series(effects)[:, 1:]
        norms = x**2 @ precisions
        square_sums = (square_sums - ((x * y) @ precisions) ** 2 / norms).clip(min=0)
        log_priors, degrees = log_priors - np.log(norms) / 2, degrees - 1
    weights = weigh_correlations(log_priors, square_sums, degrees)
    logs = np.log(square_sums / degrees * (transform_series(coefficients) ** 2 @ spectra.T))
    mean = np.vecdot(weights, logs)
    spread = np.nan_to_num(np.vecdot(weights, (logs - mean[:, None]) ** 2))
    return np.exp(mean), 1 / (1 / np.float64(degrees) + spread / 2)
