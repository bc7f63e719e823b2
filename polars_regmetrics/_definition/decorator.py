"""The `@metric` decorator."""

import math
from collections.abc import Callable
from typing import Literal, overload

import polars as pl

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import REGISTRY, Best, Formula, MetricDefinition


@overload
def metric[**P](function: Formula[P], /) -> MetricDefinition[P]: ...
@overload
def metric[**P](
    *,
    best: Best = ...,
    unit: str = ...,
    bounds: tuple[float, float] = ...,
    needs_actual: bool = ...,
    interval: bool = ...,
    propagates: bool = ...,
    formula: str = ...,
    undefined: str = ...,
    title: str = ...,
    gradient: Callable[..., pl.Expr] | None = ...,
    best_constant: Callable[..., pl.Expr] | None = ...,
    point_level: Callable[..., float] | None = ...,
    stationary: bool = ...,
    quadratic: bool = ...,
    pools: bool = ...,
    elicits: Callable[..., float | Literal["mean"]] | None = ...,
) -> Callable[[Formula[P]], MetricDefinition[P]]: ...
def metric[**P](
    function: Formula[P] | None = None,
    /,
    *,
    best: Best = "low",
    unit: str = "number",
    bounds: tuple[float, float] = (-math.inf, math.inf),
    needs_actual: bool = False,
    interval: bool = True,
    propagates: bool = False,
    formula: str = "",
    undefined: str = "",
    title: str = "",
    gradient: Callable[..., pl.Expr] | None = None,
    best_constant: Callable[..., pl.Expr] | None = None,
    point_level: Callable[..., float] | None = None,
    stationary: bool = False,
    quadratic: bool = False,
    pools: bool = False,
    elicits: Callable[..., float | Literal["mean"]] | None = None,
) -> MetricDefinition[P] | Callable[[Formula[P]], MetricDefinition[P]]:
    """Define a metric from a function of `Rows`. Its other arguments are the metric's parameters.

    Each option that is a function also receives the metric's parameters, as keywords.

    Args:
        function: The definition, where the decorator is used without options.
        best: "low", "high", "zero", the best value, or a function that returns it.
        unit: "target", "squared", "fraction" (displayed as percent) or "number".
        bounds: The metric's range. Intervals stay inside it.
        needs_actual: Reject an audit of errors, even if the definition reads only `rows.error`.
        interval: False where no interval would be valid.
        propagates: True if every reduced term is null, or NaN, wherever an input is. This saves
            a mask.
        formula: The formula in the index of metrics.
        undefined: When it is NaN or infinite, for the index of metrics.
        title: The name in charts and reports. By default, the function's name.
        gradient: A function of the error that returns the exact derivative of the loss with
            respect to the prediction. By default, a central difference.
        best_constant: A function of `Rows` that returns the constant prediction which minimises
            the metric. By default, a numerical search.
        point_level: A function that returns the quantile of a forecast to score as its point
            prediction. By default, the median.
        stationary: True if the derivative with respect to each nested reducer is 0, which gives
            a two-pass metric an interval.
        quadratic: True if the loss grows with the square of the error or faster. Its interval
            then extends further on the worse side.
        pools: True if a backtest computes it on all rows together, instead of for each series.
        elicits: A function that returns "mean", or the level of the quantile, that minimises this
            mean loss. `decompose_score` needs it.

    Returns:
        A definition. Call it with the parameters to get a `Metric`, or pass its name as a string.

    Raises:
        InputError: `best` is an unknown string.

    Examples:
        >>> @prm.metric(best="low", unit="target")
        ... def shortfall(rows):
        ...     return rows.mean(rows.error.clip(lower_bound=0))
        >>> pl.DataFrame({"err": [4, -2]}).select(pl.col("err").reg.metric(shortfall())).item()
        2.0
    """
    if isinstance(best, str) and best not in ("low", "high", "zero"):
        raise InputError(f'best must be "low", "high", "zero" or a number, not {best!r}.')

    def register_definition(function: Formula[P]) -> MetricDefinition[P]:
        definition = MetricDefinition(
            function,
            best=best,
            unit=unit,
            bounds=bounds,
            needs_actual=needs_actual,
            interval=interval,
            propagates=propagates,
            formula=formula,
            undefined=undefined,
            title=title,
            gradient=gradient,
            best_constant=best_constant,
            point_level=point_level,
            stationary=stationary,
            quadratic=quadratic,
            pools=pools,
            elicits=elicits,
        )
        if definition.name not in REGISTRY or not REGISTRY[definition.name].is_builtin:
            REGISTRY[definition.name] = definition
        return definition

    return register_definition if function is None else register_definition(function)
