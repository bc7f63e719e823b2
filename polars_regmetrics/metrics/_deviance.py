"""Deviances of the Tweedie family, for counts and for skewed amounts."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import polars as pl

from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import mask_undefined
from polars_regmetrics.metrics._fit import AT_MOST_ONE, r2
from polars_regmetrics.metrics._losses import compute_mean_actual

_TWEEDIE_DOMAIN = "p ≤ 0 (unless power is 0); y < 0 from power 1; y ≤ 0 from power 2"


def _compute_unit_deviance(y: pl.Expr, p: pl.Expr, power: float) -> pl.Expr:
    """Return each row's deviance. `power` must not be 0, and `p` must be above 0."""
    check_number("power", power)
    if 0 < power < 1:
        raise InputError(f"power must be at most 0 or at least 1, not {power!r}.")
    # The NaN of an out-of-domain `y` propagates, unless `p` is null and the row is excluded.
    if power >= 1:
        y = mask_undefined(y > 0 if power >= 2 else y >= 0, y)
    if power == 1:
        return 2 * (y.x_log_y(y / p) + (p - y))
    if power == 2:
        return 2 * ((y / p - 1) - (y / p).log())
    y_term = y.clip(lower_bound=0) ** (2 - power) / ((1 - power) * (2 - power))
    return 2 * (y_term + p ** (1 - power) * (p / (2 - power) - y / (1 - power)))


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean Tweedie unit deviance",
    undefined=_TWEEDIE_DOMAIN,
    best_constant=compute_mean_actual,
    elicits=lambda **_: "mean",
    quadratic=True,
)
def tweedie_deviance(rows: Rows, power: float = 0.0) -> pl.Expr:
    """Mean Tweedie deviance: MSE at power 0, Poisson at 1, gamma at 2.

    Args:
        power: The exponent of the variance function. Between 1 and 2 it allows zero actuals.

    Raises:
        InputError: If `power` is not finite, or is strictly between 0 and 1.

    Examples:
        At power 3, the unit deviance is (y - p)² / (y·p²).

        >>> prm.metrics.tweedie_deviance(3)([4], [2])
        0.25
    """
    if power == 0:
        return rows.mean((rows.actual - rows.predicted) ** 2)
    p = rows.predicted
    return rows.mean(_compute_unit_deviance(rows.actual, mask_undefined(p > 0, p), power))


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean 2(y·log(y / p) − y + p)",
    undefined="y < 0 or p ≤ 0",
    best_constant=compute_mean_actual,
    elicits=lambda **_: "mean",
    quadratic=True,
)
def poisson_deviance(rows: Rows) -> pl.Expr:
    """Mean Poisson deviance, for counts.

    Examples:
        >>> prm.metrics.poisson_deviance()([0, 2], [3, 2])
        3.0
    """
    return tweedie_deviance.function(rows, 1)


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean 2(log(p / y) + y / p − 1)",
    undefined="y or p ≤ 0",
    best_constant=compute_mean_actual,
    elicits=lambda **_: "mean",
    quadratic=True,
)
def gamma_deviance(rows: Rows) -> pl.Expr:
    """Mean gamma deviance, for positive amounts. It depends only on y / p.

    Examples:
        >>> round(prm.metrics.gamma_deviance()([2, 1], [1, 2]), 9)
        0.5
    """
    return tweedie_deviance.function(rows, 2)


@metric(
    best="high",
    bounds=AT_MOST_ONE,
    formula="1 − deviance / deviance of y's mean",
    undefined=f"constant y; {_TWEEDIE_DOMAIN}",
    quadratic=True,
    stationary=True,
    pools=True,
)
def d2_tweedie(rows: Rows, power: float = 0.0) -> pl.Expr:
    """Relative reduction in Tweedie deviance, compared with the mean of the actuals.

    Args:
        power: As in `tweedie_deviance`. At 0 the result is `r2`.

    Raises:
        InputError: If `power` is not finite, or is strictly between 0 and 1.

    Examples:
        >>> round(prm.metrics.d2_tweedie(3)([1, 3], [1, 2]), 9)
        0.75
    """
    if power == 0:
        return r2.function(rows)
    y = rows.actual
    null_deviance = rows.mean(_compute_unit_deviance(y, rows.mean(y), power))
    score = 1 - tweedie_deviance.function(rows, power) / null_deviance
    return mask_undefined((rows.max(y) > rows.min(y)) & (rows.mean(y) > 0), score)
