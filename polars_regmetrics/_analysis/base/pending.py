"""Times whose actuals have mostly not arrived yet."""

import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors


@ignore_float_errors
def is_pending(actual_counts: Array, row_counts: Array) -> Array:
    """Return for each time whether it has under half of the share of actuals that settled ones do.

    >>> is_pending(np.array([10, 9, 11, 2]), np.full(4, 100)).tolist()
    [False, False, False, True]
    """
    shares = actual_counts / row_counts
    known = shares[row_counts > 0]
    # Even the latest three quarters of the times may be waiting.
    return (
        np.asarray(shares < np.quantile(known, 0.75, method="higher") / 2)
        if len(known)
        else row_counts > 0
    )
