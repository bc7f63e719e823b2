"""Recognises counts, zero-inflated amounts and multiplicative errors."""

from collections.abc import Callable

import polars as pl

from polars_regmetrics._definition.metric import Metric, MetricDefinition
from polars_regmetrics._definition.rows import Rows

type Rule = tuple[pl.Expr, str, pl.Expr]
"""A condition, the metric that it recommends, and the reason."""

_MIN_ROW_COUNT = 30
_MIN_T_STATISTIC = 3
_MIN_INFLATED_SHARE = 0.2
_MIN_COUNT_ZERO_SHARE = 0.05
_MIN_EXCESS_ZERO_SHARE = 0.1
_PROPORTIONAL_ELASTICITIES = (0.75, 1.5)
_MIN_COUNT_ELASTICITY = 0.25
_MIN_COUNT_SKEWNESS = 0.5
_POISSON_DISPERSIONS = (0.8, 1.25)
_MIN_POISSON_T_STATISTIC = 2.5  # Lower, because a dispersion near 1 is evidence too.
_MAX_COUNT_DISPERSION = 100  # A larger ratio of MSE to mean indicates an amount in small units.
_COUNT_TOLERANCE = 0.01  # Stored frequencies and exposures are often rounded.
_MAX_RECOMMENDED_MAPE = 0.2  # At this value, MAPE is minimized about 9% below the mean.


def _define_statistic(formula: Callable[[Rows, pl.Expr, pl.Expr], pl.Expr]) -> Metric:
    def compute_statistic(rows: Rows) -> pl.Expr:
        return formula(rows, rows.actual, rows.predicted)

    return MetricDefinition(compute_statistic)()


def _compute_elasticity(rows: Rows, _: pl.Expr, p: pl.Expr) -> pl.Expr:
    """Return the percentage by which the absolute error grows with 1% more prediction."""
    size = rows.error.abs()
    return rows.cov(size, p) / rows.var(p) * rows.mean(p) / rows.mean(size)


def _compute_growth_statistic(rows: Rows, _: pl.Expr, p: pl.Expr) -> pl.Expr:
    size = rows.error.abs()
    return rows.cov(size, p) / (rows.std(size) * rows.std(p)) * rows.count().sqrt()


def _list_exposures(rows: Rows) -> list[pl.Expr]:
    """Return the factors that can convert an actual to a count: 1, and the weight if any."""
    # `Rows` has no public weight, because its reducers apply it.
    weight = rows._inputs.weight
    return [pl.lit(1.0)] if weight is None else [pl.lit(1.0), weight]


def _is_count(rows: Rows, values: pl.Expr) -> pl.Expr:
    """Return whether all `values` are integers and some are odd, unlike rounded prices."""
    nearest = values.round()
    is_fraction = (values - nearest).abs() > _COUNT_TOLERANCE * nearest.clip(upper_bound=1)
    return (rows.mean(is_fraction) == 0) & (rows.mean(nearest % 2 == 1) > 0)


def _compute_poisson_zero_share(rows: Rows, y: pl.Expr, p: pl.Expr) -> pl.Expr:
    """Return the expected share of zeros, or null unless `y` is a count or a count per weight."""
    return pl.max_horizontal(
        pl.when(_is_count(rows, y * exposure)).then(rows.mean((-p.abs() * exposure).exp()))
        for exposure in _list_exposures(rows)
    )


def _compute_dispersion(rows: Rows, y: pl.Expr, _: pl.Expr) -> pl.Expr:
    """Return the counts' MSE over their mean, or null unless `y` is a count or one per weight."""
    return pl.coalesce(
        pl.when(_is_count(rows, y * exposure)).then(
            rows.mean(exposure * rows.error**2) / rows.mean(y)
        )
        for exposure in _list_exposures(rows)
    )


FAMILY_STATISTICS = frozendict(
    (f"§{name}", _define_statistic(formula))
    for name, formula in {
        "min_actual": lambda rows, y, _: rows.min(y),
        "min_prediction": lambda rows, _, p: rows.min(p),
        "mean_actual": lambda rows, y, _: rows.mean(y),
        "zero_share": lambda rows, y, _: rows.mean(y == 0),
        "poisson_zero_share": _compute_poisson_zero_share,
        "dispersion": _compute_dispersion,
        "mape": lambda rows, y, _: rows.mean((rows.error / y).abs()),
        "elasticity": _compute_elasticity,
        "growth_statistic": _compute_growth_statistic,
    }.items()
)


def _get_statistic(name: str) -> pl.Expr:
    return pl.col(f"§{name}")


def _has_poisson_errors() -> pl.Expr:
    """Return whether the errors are as large as Poisson counts', and grow or are skewed too."""
    elasticity, growth = _get_statistic("elasticity"), _get_statistic("growth_statistic")
    upper_elasticity = elasticity + _MIN_T_STATISTIC * elasticity / growth
    skewness_statistic = pl.col("error_skew").fill_nan(None) * (pl.col("n") / 6).sqrt()
    return (
        _get_statistic("dispersion").is_between(*_POISSON_DISPERSIONS)
        & (upper_elasticity >= _MIN_COUNT_ELASTICITY).fill_null(True)
        & (pl.max_horizontal(growth, skewness_statistic) > _MIN_POISSON_T_STATISTIC)
    )


def list_family_rules() -> list[Rule]:
    """Return the rules, in priority order, on `FAMILY_STATISTICS` with null for NaN."""
    min_actual, zeros, expected_zeros = map(
        _get_statistic, ("min_actual", "zero_share", "poisson_zero_share")
    )
    allows_deviance = _get_statistic("min_prediction") > 0
    is_amount = (
        (pl.col("n") >= _MIN_ROW_COUNT) & (min_actual >= 0) & (_get_statistic("mean_actual") > 0)
    )
    has_growth = _get_statistic("growth_statistic") > _MIN_T_STATISTIC
    elasticity = pl.when(has_growth).then(_get_statistic("elasticity")).otherwise(0)
    is_proportional = is_amount & elasticity.is_between(*_PROPORTIONAL_ELASTICITIES)
    is_skewed = pl.col("actual_skew").fill_nan(None) > _MIN_COUNT_SKEWNESS
    is_integer = is_amount & (_get_statistic("dispersion") <= _MAX_COUNT_DISPERSION)
    is_integer = is_integer.fill_null(False)
    is_inflated = is_amount & (zeros >= _MIN_INFLATED_SHARE)
    is_inflated &= ~is_integer | (zeros > expected_zeros + _MIN_EXCESS_ZERO_SHARE)
    is_count = is_integer & (
        ((zeros >= _MIN_COUNT_ZERO_SHARE) & (is_skewed | (zeros >= _MIN_INFLATED_SHARE)))
        | elasticity.is_between(_MIN_COUNT_ELASTICITY, _PROPORTIONAL_ELASTICITIES[0])
        # The errors of strongly overdispersed counts are proportional to their mean.
        | (is_proportional & (min_actual == 0))
        | (_has_poisson_errors() & allows_deviance)
    )
    inflated = pl.format(
        "The actuals are zero-inflated: {}% are 0, so MAE would reward predicting 0.",
        (100 * zeros).round(1),
    )
    counts = pl.lit("The actuals are counts, whose variance grows with their mean.")
    unfit = pl.lit(" A deviance would suit them, but it needs predictions above 0.")
    multiplicative = pl.format(
        "The errors are multiplicative: they grow by {}% with each 1% of the prediction, so in "
        "absolute terms the largest rows would decide.",
        elasticity.round(1),
    )
    rules = [
        (
            is_inflated & allows_deviance,
            "tweedie_deviance:1.5",
            inflated + " The Tweedie deviance rewards the mean, and allows for the zeros.",
        ),
        (is_inflated, "rmse", inflated + unfit),
        (
            is_count & allows_deviance,
            "poisson_deviance",
            counts + " The Poisson deviance allows for that, and rewards the mean.",
        ),
        (is_count, "rmse", counts + unfit),
        (
            is_proportional & (min_actual > 0) & (_get_statistic("mape") <= _MAX_RECOMMENDED_MAPE),
            "mape",
            multiplicative + " MAPE weighs all sizes alike, but slightly favors low predictions.",
        ),
        (
            is_proportional & allows_deviance & (min_actual > 0),
            "gamma_deviance",
            multiplicative + " The gamma deviance weighs all sizes alike, and rewards the mean, "
            "where MAPE would reward predictions that are too low.",
        ),
        (
            is_proportional & allows_deviance,
            "tweedie_deviance:1.5",
            multiplicative + " The Tweedie deviance rewards the mean, and allows for the zeros.",
        ),
        (is_proportional, "rmse", multiplicative + unfit),
    ]
    return [(condition.fill_null(False), name, text) for condition, name, text in rules]
