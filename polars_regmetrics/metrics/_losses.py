"""Mean losses and signed totals that depend only on the error."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import polars as pl

from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import compute_ratio
from polars_regmetrics.metrics._parameters import check_fraction


def compute_pinball_loss(error: pl.Expr, tau: float) -> pl.Expr:
    """Return the pinball loss of each `error` at the quantile level `tau`."""
    return error * pl.when(error > 0).then(float(tau)).otherwise(tau - 1.0)


def compute_mean_actual(rows: Rows, **_: object) -> pl.Expr:
    """Return the mean actual, which is the best constant under every Bregman loss."""
    return rows.mean(rows.actual)


def _compute_linear_gradient(error: pl.Expr, under: float, over: float) -> pl.Expr:
    return -error.sign() * pl.when(error > 0).then(float(under)).otherwise(float(over))


def _compute_cost_level(under: float, over: float) -> float:
    return under / (under + over) if under + over else 0.5


def _find_cost_quantile(rows: Rows, under: float, over: float) -> pl.Expr:
    return rows.minimiser(rows.actual, _compute_cost_level(under, over))


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean |e|",
    gradient=lambda error: -error.sign(),
    best_constant=lambda rows: rows.median(rows.actual),
    title="MAE",
    elicits=lambda: 0.5,
)
def mae(rows: Rows) -> pl.Expr:
    """Mean absolute error.

    Examples:
        >>> prm.metrics.mae()([10, 20], [12, 16])
        3.0
    """
    return rows.mean(rows.error.abs())


@metric(
    unit="squared",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean e²",
    gradient=lambda error: -2 * error,
    best_constant=compute_mean_actual,
    title="MSE",
    elicits=lambda: "mean",
    quadratic=True,
)
def mse(rows: Rows) -> pl.Expr:
    """Mean squared error.

    Examples:
        >>> prm.metrics.mse()([10, 20], [12, 16])
        10.0
    """
    return rows.mean(rows.error**2)


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="√(mean e²)",
    best_constant=compute_mean_actual,
    title="RMSE",
    quadratic=True,
)
def rmse(rows: Rows) -> pl.Expr:
    """Root mean squared error.

    Examples:
        >>> prm.metrics.rmse()([10, 20], [11, 13])
        5.0
    """
    return rows.mean(rows.error**2).sqrt()


@metric(
    best="zero",
    unit="target",
    propagates=True,
    formula="mean e",
    gradient=lambda error: pl.lit(-1.0),
    best_constant=compute_mean_actual,
)
def bias(rows: Rows) -> pl.Expr:
    """Mean error. It is negative where the model over-predicts.

    Examples:
        >>> prm.metrics.bias()([10, 20], [12, 16])
        1.0
    """
    return rows.mean(rows.error)


@metric(
    best="zero",
    unit="target",
    propagates=True,
    formula="mean e",
    gradient=lambda error: pl.lit(-1.0),
    best_constant=compute_mean_actual,
    title="MBE",
)
def mbe(rows: Rows) -> pl.Expr:
    """Mean bias error: an alias of `bias`.

    Examples:
        >>> prm.metrics.mbe()([10, 20], [12, 16])
        1.0
    """
    return bias.function(rows)


@metric(best="zero", unit="target", formula="Σe", pools=True)
def total_error(rows: Rows) -> pl.Expr:
    """Sum of the errors. It is proportional to the weights.

    Examples:
        >>> prm.metrics.total_error()([10, 20], [12, 16])
        2.0
    """
    return rows.sum(rows.error)


@metric(best="zero", propagates=True, formula="Σe / MAE", pools=True)
def tracking_signal(rows: Rows) -> pl.Expr:
    """Total error in units of MAE. It is proportional to the weights.

    Examples:
        >>> prm.metrics.tracking_signal()([10, 20], [11, 17])
        1.0
    """
    mean_absolute_error = rows.mean(rows.error.abs())
    return pl.when(mean_absolute_error.is_not_null()).then(
        compute_ratio(rows.sum(rows.error), mean_absolute_error)
    )


@metric(unit="target", bounds=NON_NEGATIVE, propagates=True, formula="(mean |e|^power)^(1/power)")
def power_error(rows: Rows, power: float) -> pl.Expr:
    """Power mean of the absolute errors: MAE at 1, RMSE at 2.

    Args:
        power: The exponent. A larger value gives large errors more influence.

    Raises:
        InputError: If `power` is not a finite number above 0.

    Examples:
        >>> prm.metrics.power_error(0.5)([10, 20], [11, 11])
        4.0
    """
    check_number("power", power, above=0)
    return rows.mean(rows.error.abs() ** power) ** (1 / power)


@metric(
    unit="squared",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean of e²/2 where |e| ≤ delta, else delta·(|e| − delta/2)",
    gradient=lambda error, delta: -error.clip(-delta, delta),
)
def huber(rows: Rows, delta: float = 1.0) -> pl.Expr:
    """Huber loss: quadratic up to `delta`, linear beyond it.

    Args:
        delta: The absolute error at which the loss becomes linear, in the target's units.

    Raises:
        InputError: If `delta` is not a finite number above 0.

    Examples:
        >>> prm.metrics.huber(2)([10, 20], [12, 16])
        4.0
    """
    check_number("delta", delta, above=0)
    absolute_error = rows.error.abs()
    clipped_error = absolute_error.clip(upper_bound=delta)
    return rows.mean(clipped_error * (absolute_error - clipped_error * 0.5))


@metric(
    unit="squared",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean delta²·(√(1 + (e/delta)²) − 1)",
    gradient=lambda error, delta: -delta * (error / delta).arctan().sin(),
)
def pseudo_huber(rows: Rows, delta: float = 1.0) -> pl.Expr:
    """Pseudo-Huber loss: a smooth approximation of the Huber loss.

    Args:
        delta: The asymptotic slope, in the target's units.

    Raises:
        InputError: If `delta` is not a finite number above 0.

    Examples:
        >>> prm.metrics.pseudo_huber(4)([10], [7])
        4.0
    """
    check_number("delta", delta, above=0)
    absolute_error = rows.error.abs()
    # This form avoids cancellation for small errors. The clip prevents overflow in the square.
    scaled = (absolute_error / delta).clip(upper_bound=1e100)
    return rows.mean(delta * absolute_error * (scaled / (1 + (1 + scaled**2).sqrt())))


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean log cosh e",
    gradient=lambda error: -error.tanh(),
)
def log_cosh(rows: Rows) -> pl.Expr:
    """Log-cosh loss: quadratic for small errors, linear for large errors.

    Examples:
        A large error has the loss |e| - log 2, without overflow.

        >>> round(prm.metrics.log_cosh()([1000], [0]), 4)
        999.3069
    """
    absolute_error, squared_error = rows.error.abs(), rows.error**2
    # cosh overflows for large errors. For small errors it rounds to 1, so a Taylor series is used.
    closed_form = absolute_error + ((-2 * absolute_error).exp() * 0.5 + 0.5).log()
    series = squared_error * (1 / 2 - squared_error * (1 / 12 - squared_error * (1 / 45)))
    return rows.mean(pl.when(absolute_error < 0.01).then(series).otherwise(closed_form))


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean of tau·|e| where e > 0, else (1 − tau)·|e|",
    gradient=lambda error, tau: _compute_linear_gradient(error, tau, 1 - tau),
    best_constant=lambda rows, tau: rows.minimiser(rows.actual, tau),
    point_level=lambda tau: tau,
    elicits=lambda tau: tau,
)
def pinball(rows: Rows, tau: float = 0.5) -> pl.Expr:
    """Quantile loss. Under-prediction has weight `tau`, and over-prediction 1 - `tau`.

    Args:
        tau: The quantile level that minimizes the loss.

    Raises:
        InputError: If `tau` is not between 0 and 1.

    Examples:
        >>> prm.metrics.pinball(0.75)([10, 20], [12, 16])
        1.75
    """
    check_fraction("tau", tau)
    return rows.mean(compute_pinball_loss(rows.error, tau))


@metric(
    unit="squared",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean of tau·e² where e > 0, else (1 − tau)·e²",
    gradient=lambda error, tau: 2 * error.abs() * _compute_linear_gradient(error, tau, 1 - tau),
    quadratic=True,
)
def expectile(rows: Rows, tau: float = 0.5) -> pl.Expr:
    """Asymmetric squared loss. Under-prediction has weight `tau`.

    Args:
        tau: The expectile level that minimizes the loss. At 0.5 the loss is half the MSE.

    Raises:
        InputError: If `tau` is not between 0 and 1.

    Examples:
        >>> prm.metrics.expectile(0.75)([10, 20], [12, 16])
        6.5
    """
    check_fraction("tau", tau)
    return rows.mean(compute_pinball_loss(rows.error, tau) * rows.error.abs())


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean of under·|e| where e > 0, else over·|e|",
    gradient=_compute_linear_gradient,
    best_constant=_find_cost_quantile,
    elicits=_compute_cost_level,
)
def asymmetric_mae(rows: Rows, under: float, over: float) -> pl.Expr:
    """Mean cost, given the cost per unit of under- and of over-prediction.

    Args:
        under: The cost per unit by which the prediction is below the actual.
        over: The cost per unit by which the prediction is above the actual.

    Raises:
        InputError: If `under` or `over` is negative or not finite.

    Examples:
        >>> prm.metrics.asymmetric_mae(under=3, over=1)([10, 20], [12, 16])
        7.0
    """
    check_number("under", under, at_least=0)
    check_number("over", over, at_least=0)
    return rows.mean(rows.error * pl.when(rows.error > 0).then(float(under)).otherwise(-over))


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean max(|e| − epsilon, 0)",
    gradient=lambda error, epsilon: -error.sign() * (error.abs() > epsilon),
)
def epsilon_insensitive(rows: Rows, epsilon: float) -> pl.Expr:
    """Mean absolute error in excess of `epsilon`.

    Args:
        epsilon: The largest absolute error with a loss of 0, in the target's units.

    Raises:
        InputError: If `epsilon` is negative or not finite.

    Examples:
        >>> prm.metrics.epsilon_insensitive(3)([10, 20], [12, 16])
        0.5
    """
    check_number("epsilon", epsilon, at_least=0)
    return rows.mean((rows.error.abs() - epsilon).clip(lower_bound=0))


@metric(
    bounds=NON_NEGATIVE,
    propagates=True,
    formula="mean exp(a·e) − a·e − 1",
    gradient=lambda error, a: -2 * a * (a * error / 2).exp() * (a * error / 2).sinh(),
    quadratic=True,
)
def linex(rows: Rows, a: float = 1.0) -> pl.Expr:
    """Linear-exponential loss. With `a` above 0, under-prediction is the exponential side.

    Args:
        a: The asymmetry, per unit of the target.

    Raises:
        InputError: If `a` is 0 or not finite.

    Examples:
        An error of 1 has the loss exp(1) - 2.

        >>> round(prm.metrics.linex()([1], [0]), 4)
        0.7183
    """
    check_number("a", a)
    if a == 0:
        raise InputError("a must not be 0, which makes every loss 0. Pass a nonzero value.")
    # exp overflows from 710 anyway, and the clip prevents inf - inf for an infinite error.
    x = (a * rows.error).clip(upper_bound=1000)
    series = x**2 * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return rows.mean(pl.when(x.abs() < 0.01).then(series).otherwise(x.exp() - 1 - x))
