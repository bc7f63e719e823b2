"""The model confidence set of Hansen, Lunde and Nason (2011), with the range statistic."""

import numpy as np
lazy from scipy.special import ndtr, ndtri

from polars_regmetrics._core.arrays import Array, ignore_float_errors

_GRID = np.linspace(-8, 8, 129)


def compute_range_p_values(p_values: Array, model_counts: Array) -> Array:
    """Return the probability that some pair among `model_counts` equal models has `p_values`.

    That is the tail of the range of so many normal variables, as in Tukey's test.

    >>> compute_range_p_values(np.array([0.05, 0.01]), np.array([2, 5])).round(3).tolist()
    [0.05, 0.075]
    """
    ranges, counts = -ndtri(p_values[:, None] / 2) * np.sqrt(2), model_counts[:, None]
    densities = np.exp(-(_GRID**2) / 2)
    is_within = counts * (ndtr(_GRID + ranges) - ndtr(_GRID)) ** (counts - 1)
    return np.asarray(1 - is_within @ densities / densities.sum())


@ignore_float_errors
def select_best_set(losses: Array, p_values: Array, alpha: float) -> Array:
    """Return by group and model whether it remains once every clearly worse model is removed.

    Both arrays are by group, model and other model. `losses` are the first's, on shared rows.
    """
    is_kept = ~np.isnan(losses.diagonal(axis1=1, axis2=2))
    p_values = np.where(losses > losses.transpose(0, 2, 1), np.nan_to_num(p_values, nan=1), 1)
    groups = np.arange(len(losses))
    while len(groups := groups[is_kept[groups].sum(axis=1) > 1]):
        kept = is_kept[groups]
        smallest = np.where(kept[:, :, None] & kept[:, None], p_values[groups], 1).min(axis=2)
        is_rejected = compute_range_p_values(smallest.min(axis=1), kept.sum(axis=1)) < alpha
        is_kept[groups[is_rejected], smallest.argmin(axis=1)[is_rejected]] = False
        groups = groups[is_rejected]
    return np.asarray(is_kept)
