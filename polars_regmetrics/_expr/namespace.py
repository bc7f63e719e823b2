"""The `.reg` namespace of expressions, and its counterparts for quantile and sample forecasts."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Concatenate, Self

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._core.columns import Column, Columns, list_columns, to_expr
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._core.roles import (
    Model,
    PointPrediction,
    QuantileForecast,
    SampleForecast,
    round_level,
)
from polars_regmetrics._definition.metric import MetricDefinition
from polars_regmetrics._definition.naming import MetricLike, resolve_metric
from polars_regmetrics._expr.best_constant import build_best_constant
from polars_regmetrics._expr.per_row import build_gradient, build_loss


def build_method[**P](
    definition: MetricDefinition[P],
) -> Callable[Concatenate[MetricNamespace, P], pl.Expr]:
    """Return a namespace method with the signature and docstring of `definition`."""

    def compute_metric(self: MetricNamespace, /, *args: P.args, **kwargs: P.kwargs) -> pl.Expr:
        return self.metric(definition(*args, **kwargs))

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [receiver, *definition.__signature__.parameters.values()]
    vars(compute_metric)["__signature__"] = inspect.Signature(parameters, return_annotation=pl.Expr)
    compute_metric.__name__, compute_metric.__doc__ = definition.name, definition.__doc__
    return compute_metric


class MetricNamespace:
    """Metrics of one model, as native expressions that keep the model's name."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._actual: Column | None = None
        self._weight: Column | None = None

    def against(self, actual: Column) -> Self:
        """Treat the receiver as a prediction instead of an error.

        Args:
            actual: The observed values.

        Returns:
            The same namespace, with actuals.

        Raises:
            InputError: `actual` is neither a name nor an expression.

        Examples:
            >>> frame = pl.DataFrame({"y": [10, 20], "pred": [12, 16]})
            >>> frame.select(pl.col("pred").reg.against("y").bias()).item()
            1.0
        """
        namespace = copy.copy(self)
        namespace._actual = to_expr(actual)
        return namespace

    def weighted(self, weight: Column) -> Self:
        """Weight the rows.

        Args:
            weight: Each row's weight. A row of weight 0 is absent, and a negative weight fails
                the query.

        Returns:
            The same namespace, with weights.

        Raises:
            InputError: `weight` is neither a name nor an expression.

        Examples:
            >>> frame = pl.DataFrame({"err": [2, -6], "w": [3, 1]})
            >>> frame.select(pl.col("err").reg.weighted("w").mae()).item()
            3.0
        """
        namespace = copy.copy(self)
        namespace._weight = to_expr(weight)
        return namespace

    def metric(self, metric: MetricLike) -> pl.Expr:
        """Compute any metric, including one of your own.

        Args:
            metric: A name such as "pinball:0.9", or a `Metric`.

        Returns:
            An aggregation that keeps the receiver's name.

        Raises:
            InputError: The metric is unknown, or needs actuals or quantiles that were not given.

        Examples:
            >>> pl.DataFrame({"err": [4, -4]}).select(pl.col("err").reg.metric("huber:2")).item()
            6.0
        """
        return resolve_metric(metric).build_expression(self.model, self._actual, self._weight)

    def loss(self, metric: MetricLike) -> pl.Expr:
        """Compute each row's loss, before weights.

        Args:
            metric: A metric that is the mean of a loss.

        Returns:
            One value per row, and null where an input is null.

        Raises:
            InputError: `metric` is not the mean of a loss.

        Examples:
            >>> pl.DataFrame({"err": [3, -1]}).select(pl.col("err").reg.loss("mse")).rows()
            [(9.0,), (1.0,)]
        """
        return build_loss(resolve_metric(metric), self.model, self._actual)

    mae = build_method(metrics.mae)
    mse = build_method(metrics.mse)
    rmse = build_method(metrics.rmse)
    bias = build_method(metrics.bias)
    mbe = build_method(metrics.mbe)
    total_error = build_method(metrics.total_error)
    tracking_signal = build_method(metrics.tracking_signal)
    power_error = build_method(metrics.power_error)
    huber = build_method(metrics.huber)
    pseudo_huber = build_method(metrics.pseudo_huber)
    log_cosh = build_method(metrics.log_cosh)
    pinball = build_method(metrics.pinball)
    expectile = build_method(metrics.expectile)
    asymmetric_mae = build_method(metrics.asymmetric_mae)
    epsilon_insensitive = build_method(metrics.epsilon_insensitive)
    linex = build_method(metrics.linex)
    error_std = build_method(metrics.error_std)
    error_skew = build_method(metrics.error_skew)
    error_kurtosis = build_method(metrics.error_kurtosis)
    median_error = build_method(metrics.median_error)
    error_quantile = build_method(metrics.error_quantile)
    median_ae = build_method(metrics.median_ae)
    quantile_ae = build_method(metrics.quantile_ae)
    max_ae = build_method(metrics.max_ae)
    within = build_method(metrics.within)
    over_rate = build_method(metrics.over_rate)
    under_rate = build_method(metrics.under_rate)
    outlier_rate = build_method(metrics.outlier_rate)
    tail_share = build_method(metrics.tail_share)
    mape = build_method(metrics.mape)
    median_ape = build_method(metrics.median_ape)
    rmspe = build_method(metrics.rmspe)
    maape = build_method(metrics.maape)
    within_percent = build_method(metrics.within_percent)
    mpe = build_method(metrics.mpe)
    percent_bias = build_method(metrics.percent_bias)
    wape = build_method(metrics.wape)
    smape = build_method(metrics.smape)
    nrmse = build_method(metrics.nrmse)
    msle = build_method(metrics.msle)
    rmsle = build_method(metrics.rmsle)
    mase = build_method(metrics.mase)
    msse = build_method(metrics.msse)
    rmsse = build_method(metrics.rmsse)
    relative_mae = build_method(metrics.relative_mae)
    relative_rmse = build_method(metrics.relative_rmse)
    r2 = build_method(metrics.r2)
    adjusted_r2 = build_method(metrics.adjusted_r2)
    explained_variance = build_method(metrics.explained_variance)
    pearson = build_method(metrics.pearson)
    spearman = build_method(metrics.spearman)
    ccc = build_method(metrics.ccc)
    kge = build_method(metrics.kge)
    calibration_slope = build_method(metrics.calibration_slope)
    gini = build_method(metrics.gini)
    d2_pinball = build_method(metrics.d2_pinball)
    d2_absolute_error = build_method(metrics.d2_absolute_error)
    tweedie_deviance = build_method(metrics.tweedie_deviance)
    poisson_deviance = build_method(metrics.poisson_deviance)
    gamma_deviance = build_method(metrics.gamma_deviance)
    d2_tweedie = build_method(metrics.d2_tweedie)
    actual_to_expected = build_method(metrics.actual_to_expected)
    cod = build_method(metrics.cod)
    mean_actual = build_method(metrics.mean_actual)
    mean_predicted = build_method(metrics.mean_predicted)
    median_ratio = build_method(metrics.median_ratio)
    prb = build_method(metrics.prb)
    prd = build_method(metrics.prd)
    total_weight = build_method(metrics.total_weight)


@pl.api.register_expr_namespace("reg")
class ExprNamespace(MetricNamespace):
    """`Expr.reg`: metrics of an error column or, after `against`, of a prediction.

    Examples:
        >>> frame = pl.DataFrame({"y": [10, 20], "pred": [12, 16]})
        >>> frame.select(pl.col("pred").reg.against("y").mae()).item()
        3.0
    """

    def __init__(self, column: Column) -> None:
        self._column = to_expr(column)
        super().__init__(PointPrediction(self._column))

    def gradient(self, metric: MetricLike) -> pl.Expr:
        """Compute the derivative of each row's `loss` with respect to the prediction.

        Args:
            metric: A metric that is the mean of a loss.

        Returns:
            One value per row, and null where an input is null.

        Raises:
            InputError: `metric` is a rate, or is not the mean of a loss.

        Examples:
            >>> pl.DataFrame({"err": [3, -1]}).select(pl.col("err").reg.gradient("mse")).rows()
            [(-6.0,), (2.0,)]
        """
        return build_gradient(resolve_metric(metric), self.model, self._actual)

    def best_constant(self, metric: MetricLike) -> pl.Expr:
        """Find the constant prediction of the receiver that minimises a mean loss.

        Args:
            metric: A metric that is the mean of a loss.

        Returns:
            An aggregation that keeps the receiver's name.

        Raises:
            InputError: `metric` is not the mean of a loss, or `against` was called.

        Examples:
            >>> actuals = pl.DataFrame({"y": [10, 12, 11, 13, 12, 100]})
            >>> actuals.select(pl.col("y").reg.best_constant("mae")).item()
            12.0
        """
        if self._actual is not None:
            raise InputError(
                'Call best_constant on the actuals: pl.col("y").reg.best_constant(...).'
            )
        return build_best_constant(resolve_metric(metric), self._column, self._weight)


class ForecastNamespace(MetricNamespace):
    """Metrics of the central intervals of a forecast."""

    coverage = build_method(metrics.coverage)
    below_rate = build_method(metrics.below_rate)
    above_rate = build_method(metrics.above_rate)
    interval_width = build_method(metrics.interval_width)
    interval_score = build_method(metrics.interval_score)
    msis = build_method(metrics.msis)


class SampleNamespace(ForecastNamespace):
    """Metrics of a sample forecast. Point metrics score its median, and others its quantiles."""

    def __init__(self, columns: Columns) -> None:
        if not (entries := tuple(list_columns(columns))):
            raise InputError('Name the samples: prm.samples("draws"), or prm.samples(["a", "b"]).')
        super().__init__(SampleForecast(entries))

    crps = build_method(metrics.crps)


class QuantileNamespace(ForecastNamespace):
    """Metrics of a quantile forecast. `pinball` scores its level, and other point metrics 0.5."""

    def __init__(self, columns: Mapping[float, Column]) -> None:
        for level in columns:
            check_number("A quantile's level", level, above=0, below=1)
        by_level = frozendict({round_level(level): columns[level] for level in sorted(columns)})
        if not columns or len(by_level) < len(columns):
            raise InputError('Give each level once: prm.quantiles({0.1: "q10", 0.9: "q90"}).')
        super().__init__(QuantileForecast(by_level))

    wis = build_method(metrics.wis)
    scaled_pinball = build_method(metrics.scaled_pinball)
    wis_dispersion = build_method(metrics.wis_dispersion)
    wis_overprediction = build_method(metrics.wis_overprediction)
    wis_underprediction = build_method(metrics.wis_underprediction)
    wql = build_method(metrics.wql)
    crossing_rate = build_method(metrics.crossing_rate)


def reg(column: Column) -> ExprNamespace:
    """Return `pl.col(column).reg` in a form that type checkers can see.

    Args:
        column: An error column or, followed by `against`, a prediction.

    Returns:
        The namespace, with one method for each metric.

    Raises:
        InputError: `column` is neither a name nor an expression.

    Examples:
        >>> pl.DataFrame({"err": [1, -3]}).select(prm.reg("err").mae()).item()
        2.0
    """
    return ExprNamespace(column)


def quantiles(columns: Mapping[float, Column]) -> QuantileNamespace:
    """Name the columns of a quantile forecast, to score directly or to audit as a model.

    Args:
        columns: The column of each level.

    Returns:
        A namespace like that of `reg`, with the metrics of quantile forecasts too.

    Raises:
        InputError: A level is repeated or is not between 0 and 1, or there is none.

    Examples:
        >>> frame = pl.DataFrame({"y": [1, 9], "q10": [0, 0], "q90": [5, 5]})
        >>> frame.select(prm.quantiles({0.1: "q10", 0.9: "q90"}).against("y").coverage(0.8)).item()
        0.5
    """
    return QuantileNamespace(columns)


def samples(columns: Columns) -> SampleNamespace:
    """Name the draws of a sample forecast, to score directly or to audit as a model.

    Args:
        columns: One List or Array column, or a column for each draw. A null draw is left out.

    Returns:
        A namespace like that of `reg`, with `crps` and the metrics of central intervals too.

    Raises:
        InputError: There is no column.

    Examples:
        >>> frame = pl.DataFrame({"y": [2], "draws": [[1, 4, 7]]})
        >>> frame.select(prm.samples("draws").against("y").mae()).item()
        2.0
    """
    return SampleNamespace(columns)
