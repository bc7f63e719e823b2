"""A row of the scorecard, and the standard tests that its power is held against."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA = 0.05


class Case(NamedTuple):
    """`run(seed, factor)` plants an effect of that size, or none at 1, and returns the findings.

    It returns whether `method` found it and, with a `standard` test, whether that did.
    """

    scenario: str
    method: str
    run: Callable
    effect: float | None = None
    """The factor at which power is measured."""
    standard: str = ""
    run_share: float = 1.0
    """The share of the scorecard's runs that a slow case gets."""


def is_significant_mean(values):
    """Return the decision of the one-sample t-test."""
    return bool(stats.ttest_1samp(values, 0).pvalue <= ALPHA)


def is_significant_diebold_mariano(differences, horizon=None):
    """Return the decision with Bartlett's weights, and Harvey and others' (1997) correction."""
    count, centered = len(differences), differences - differences.mean()
    horizon = horizon or round(count ** (1 / 3))
    covariances = [centered[lag:] @ centered[: count - lag] / count for lag in range(horizon)]
    weights = np.r_[1, 2 * (1 - np.arange(1, horizon) / horizon)]
    correction = (count + 1 - 2 * horizon + horizon * (horizon - 1) / count) / count
    statistic = differences.mean() * np.sqrt(correction * count / (weights @ covariances))
    return bool(2 * stats.t.sf(abs(statistic), count - 1) <= ALPHA)


def is_significant_clustered(values, clusters, regressor=None):
    """Return the decision of cluster-robust OLS on the mean, or on the slope of `regressor`."""
    x = np.ones(len(values)) if regressor is None else regressor - np.mean(regressor)
    slope = x @ values / (x @ x)
    residuals = values - slope * x - (0 if regressor is None else np.mean(values))
    scores = np.bincount(np.unique(clusters, return_inverse=True)[1], x * residuals)
    error = np.sqrt(scores @ scores * len(scores) / (len(scores) - 1)) / (x @ x)
    return bool(2 * stats.t.sf(abs(slope) / error, len(scores) - 1) <= ALPHA)


def has_verdict(table):
    """Return whether the first row of `table` has a verdict."""
    return table["verdict"][0] != "unclear"
