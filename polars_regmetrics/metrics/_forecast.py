"""Scores of a whole quantile or sample forecast. Crossed quantiles are never sorted."""

# ruff: noqa: D417 (`rows` is not part of a metric's public signature)

import math
import operator
from collections.abc import Callable, Iterable
from itertools import pairwise

import polars as pl

from polars_regmetrics._core.columns import Column, reduce_balanced
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.roles import SAMPLE_SCORE_PREFIX, round_level
from polars_regmetrics._core.samples import ESTIMATORS
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import NON_NEGATIVE
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._arithmetic import compute_ratio
from polars_regmetrics.metrics._losses import compute_pinball_loss
from polars_regmetrics.metrics._scaled import get_scale

_ZERO_SCALE = "inf where only the scale is 0"


def _average_levels(rows: Rows, terms: Iterable[pl.Expr], factor: float = 1) -> pl.Expr:
    """Return `factor` times each row's mean of `terms`, over the levels that the row has."""
    if not rows.is_ragged:
        return reduce_balanced(operator.add, terms) * (factor / len(rows.levels))
    masks = [rows.forecast(level).is_not_null() for level in rows.levels]
    masked = (
        pl.when(mask).then(term.fill_null(math.nan)).otherwise(0.0)
        for mask, term in zip(masks, terms, strict=True)
    )
    count = reduce_balanced(operator.add, (mask.cast(pl.Float64) for mask in masks))
    return reduce_balanced(operator.add, masked) * factor / count


def _compute_quantile_loss(rows: Rows, factor: float = 2) -> pl.Expr:
    """Return `factor` times each row's mean pinball loss over all levels."""
    losses = (compute_pinball_loss(rows.actual - rows.forecast(q), q) for q in rows.levels)
    return _average_levels(rows, losses, factor)


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    formula="2 × mean pinball loss over all quantiles",
    title="WIS",
)
def wis(rows: Rows) -> pl.Expr:
    """Weighted interval score: the error over all quantiles, in the target's units.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.wis()).item()
        1.25
    """
    return rows.mean(_compute_quantile_loss(rows))


@metric(
    unit="fraction",
    bounds=NON_NEGATIVE,
    formula="WIS / mean |y|",
    undefined="inf where every y is 0 but not every quantile",
    title="WQL",
    pools=True,
)
def wql(rows: Rows) -> pl.Expr:
    """Weighted quantile loss: the error over all quantiles, as a share of total absolute actuals.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 8], "q25": [1, 3], "q75": [3, 7]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.wql()).item()
        0.25
    """
    return compute_ratio(rows.mean(_compute_quantile_loss(rows)), rows.mean(rows.actual.abs()))


@metric(unit="fraction", bounds=(0, 1), formula="share with a quantile above a higher one")
def crossing_rate(rows: Rows) -> pl.Expr:
    """Share of rows whose quantiles are out of order.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 2]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.crossing_rate()).item()
        0.5
    """
    quantiles = list(map(rows.forecast, rows.levels))
    if rows.is_ragged:
        return rows.mean(pl.concat_list(quantiles).list.drop_nulls().list.diff().list.min() < 0)
    crossings = [pl.lit(False), *(low > high for low, high in pairwise(quantiles))]
    return rows.mean(reduce_balanced(operator.or_, crossings))


@metric(
    bounds=NON_NEGATIVE,
    formula="mean pinball loss over all quantiles / scale",
    undefined=_ZERO_SCALE,
)
def scaled_pinball(rows: Rows, scale: Column | None = None) -> pl.Expr:
    """Scaled pinball loss, as in the M5 competition.

    Args:
        scale: As in `mase`.

    Raises:
        InputError: If there is neither a `scale` nor a history.

    Examples:
        >>> frame = pl.DataFrame({"y": [2, 9], "q25": [1, 4], "q75": [3, 8], "scale": 0.5})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.scaled_pinball("scale")).item()
        1.25
    """
    return rows.mean(compute_ratio(_compute_quantile_loss(rows, 1), get_scale(rows, scale)))


def _average_over_intervals(
    rows: Rows, compute_part: Callable[[float, pl.Expr, pl.Expr], pl.Expr]
) -> pl.Expr:
    """Return a part of the WIS, given that of one interval from its lower level and its bounds."""
    levels = rows.levels
    if any(round_level(a + b) != 1 for a, b in zip(levels, levels[::-1], strict=True)):
        raise InputError(
            "The parts of the WIS need levels that are symmetric around 0.5, not "
            f"{format_names(levels)}. Add or drop a quantile."
        )
    # Each interval occurs twice, and the median once.
    tails = (min(pair) for pair in zip(levels, levels[::-1], strict=True))
    parts = (compute_part(tail, rows.forecast(tail), rows.forecast(1 - tail)) for tail in tails)
    return rows.mean(_average_levels(rows, parts))


@metric(
    unit="target", formula="mean over levels of min(q, 1 − q) × (hi − lo)", title="WIS dispersion"
)
def wis_dispersion(rows: Rows) -> pl.Expr:
    """The part of the WIS that is due to the width of the intervals.

    Raises:
        InputError: If the levels are not symmetric around 0.5.

    Examples:
        >>> frame = pl.DataFrame({"y": [0, 10], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.wis_dispersion()).item()
        0.75
    """
    return _average_over_intervals(rows, lambda level, low, high: level * (high - low))


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    formula="mean over levels of max(lo − y, 0)",
    title="WIS overprediction",
)
def wis_overprediction(rows: Rows) -> pl.Expr:
    """The part of the WIS that is due to actuals below the intervals.

    Raises:
        InputError: If the levels are not symmetric around 0.5.

    Examples:
        >>> frame = pl.DataFrame({"y": [0, 10], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.wis_overprediction()).item()
        0.5
    """
    return _average_over_intervals(
        rows, lambda level, low, high: (low - rows.actual).clip(lower_bound=0)
    )


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    formula="mean over levels of max(y − hi, 0)",
    title="WIS underprediction",
)
def wis_underprediction(rows: Rows) -> pl.Expr:
    """The part of the WIS that is due to actuals above the intervals.

    Raises:
        InputError: If the levels are not symmetric around 0.5.

    Examples:
        >>> frame = pl.DataFrame({"y": [0, 10], "q25": [1, 4], "q75": [3, 8]})
        >>> forecast = prm.quantiles({0.25: "q25", 0.75: "q75"}).against("y")
        >>> frame.select(forecast.wis_underprediction()).item()
        1.0
    """
    return _average_over_intervals(
        rows, lambda level, low, high: (rows.actual - high).clip(lower_bound=0)
    )


@metric(
    unit="target",
    bounds=NON_NEGATIVE,
    needs_actual=True,
    propagates=True,
    formula="mean |x − y| − Σ|xi − xj| / (2m²) of m samples x",
    undefined='NaN for "fair" with one sample',
    title="CRPS",
)
def crps(rows: Rows, estimator: str = "empirical") -> pl.Expr:
    """Continuous ranked probability score of a sample forecast, in the target's units.

    Args:
        estimator: "empirical" scores the samples as they are. "fair" divides by 2m(m − 1), which
            estimates the score of the distribution that they were drawn from.

    Raises:
        InputError: If `estimator` is unknown, or the model is not a sample forecast.

    Examples:
        >>> frame = pl.DataFrame({"y": [2], "draws": [[1, 5]]})
        >>> frame.select(prm.samples("draws").against("y").crps()).item()
        1.0
    """
    if estimator not in ESTIMATORS:
        raise InputError(f"estimator must be one of {format_names(ESTIMATORS)}, not {estimator!r}.")
    return rows.mean(rows.column(SAMPLE_SCORE_PREFIX + estimator))
