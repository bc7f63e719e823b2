"""`Metric`: a definition with its parameters bound."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, update_wrapper
from typing import Any, Concatenate, Literal

import polars as pl
lazy from numpy.typing import ArrayLike

from polars_regmetrics._core.arrays import build_frame, pair_targets
from polars_regmetrics._core.columns import Column, with_float_columns
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.roles import (
    HISTORY_SCALES,
    SAMPLE_SCORE_PREFIX,
    Model,
    PointPrediction,
    QuantileForecast,
    SampleForecast,
    round_level,
)
from polars_regmetrics._definition.polars_rows import EvaluationFlags, PolarsRows
from polars_regmetrics._definition.rows import MetricInputs, Rows
from polars_regmetrics._definition.tracing import Kind, trace_definition

type Best = Literal["low", "high", "zero"] | float | Callable[..., float]
type Formula[**P] = Callable[Concatenate[Rows, P], pl.Expr]

NON_NEGATIVE = (0.0, math.inf)

REGISTRY: dict[str, MetricDefinition[...]] = {}


@dataclass(eq=False, repr=False)
class MetricDefinition[**P]:
    """A metric's formula and the options of `@metric`. Calling it returns a `Metric`."""

    function: Formula[P]
    best: Best = "low"
    unit: str = "number"
    bounds: tuple[float, float] = (-math.inf, math.inf)
    needs_actual: bool = False
    interval: bool = True
    propagates: bool = False
    formula: str = ""
    undefined: str = ""
    title: str = ""
    gradient: Callable[..., pl.Expr] | None = None
    best_constant: Callable[..., pl.Expr] | None = None
    point_level: Callable[..., float] | None = None
    stationary: bool = False
    quadratic: bool = False
    pools: bool = False
    elicits: Callable[..., float | Literal["mean"]] | None = None

    def __post_init__(self) -> None:
        self.name = self.function.__name__
        update_wrapper(self, self.function, updated=())
        signature = inspect.signature(self.function)
        self.__signature__ = signature.replace(
            parameters=list(signature.parameters.values())[1:], return_annotation="Metric"
        )
        self.is_builtin = (self.function.__module__ or "").startswith("polars_regmetrics.")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Metric:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            names = list(self.__signature__.parameters)
            hint = f'Write it as "{self.name}{":" if names else ""}{",".join(names).upper()}".'
            if len(args) > len(names):
                hint = (
                    f'Actuals go in .against("y").{self.name}(), '
                    f"and arrays in prm.metrics.{self.name}()(y_true, y_pred)."
                )
            raise InputError(f"Metric {self.name}({', '.join(names)}): {error}. {hint}") from None
        suffix = ",".join(map(_format_argument, bound.arguments.values()))
        bound.apply_defaults()
        return Metric(self, bound.arguments, f"{self.name}:{suffix}" if suffix else self.name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The decorator rebinds the function's name, so pickle cannot find the function by it.
        return (_get_builtin, (self.name,)) if self.is_builtin else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<metric {self.name}({', '.join(self.__signature__.parameters)})>"


def _get_builtin(name: str) -> MetricDefinition[...]:
    return REGISTRY[name]


def _format_argument(value: object) -> str:
    if isinstance(value, pl.Expr):
        return value.meta.output_name()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


class Metric:
    """A metric with its parameters bound, from `prm.metrics.NAME(...)` or `@prm.metric`.

    It pickles, and is a scoring function for scikit-learn.

    Attributes:
        name: The name and arguments, as in "pinball:0.75".
        parameters: The arguments by parameter name.

    Examples:
        >>> prm.metrics.pinball(0.75)([10, 4], [8, 8])
        1.25
    """

    def __init__(
        self, definition: MetricDefinition[...], parameters: Mapping[str, Any], name: str
    ) -> None:
        self.definition = definition
        self.parameters = dict(parameters)
        self.name = self.__name__ = name
        try:
            self.trace = trace_definition(self._call_definition)
        except InputError as error:
            raise InputError(f"Metric {definition.name}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Metric, (self.definition, self.parameters, self.name)

    def __repr__(self) -> str:
        return f"<Metric {self.name}>"

    def __call__(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the metric of arrays, under the same rules as an audit.

        Args:
            y_true: The observed values. Masked elements, None and pandas' NaN are missing.
            y_pred: The predictions, in the same order.
            sample_weight: Each row's weight.

        Returns:
            The metric, or NaN if no row can be scored. For arrays with a column for each of
            several targets, the mean of the targets' metrics.

        Raises:
            InputError: The arrays differ in shape or in their pandas index, or are not numeric.

        Examples:
            >>> prm.metrics.mae()([10, 20, None], [12, 16, 30], sample_weight=[3, 1, 1])
            2.5
        """
        values = self.evaluate_targets(y_true, y_pred, sample_weight)
        return sum(values) / len(values)

    def evaluate_targets(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None
    ) -> list[float]:
        """Return the metric of each column of the arrays."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        expression = self.build_expression(
            PointPrediction("y_pred"), "y_true", next(iter(weights), None)
        )
        values = (
            build_frame({"y_true": actual, "y_pred": predicted, **weights})
            .select(expression)
            .item()
            for actual, predicted in pair_targets(y_true, y_pred)
        )
        return [math.nan if value is None else float(value) for value in values]

    def _call_definition(self, rows: Rows) -> pl.Expr:
        result = self.definition.function(rows, **self.parameters)
        if not isinstance(result, pl.Expr):
            raise InputError("its definition must return an expression, such as rows.mean(...).")
        return result

    def apply_definition(self, rows: Rows) -> pl.Expr:
        """Return the definition's formula on `rows`."""
        try:
            return self._call_definition(rows)
        except (IndexError, ValueError) as error:
            if isinstance(error, InputError) or not self.trace.reads_all_levels:
                raise
            raise InputError(
                f"Metric {self.name} fails on rows.levels = {rows.levels}: {error}. "
                "Pass a forecast with the quantiles that its definition expects."
            ) from error

    @property
    def kind(self) -> Kind:
        """The most expensive class of reducer that the definition uses."""
        return self.trace.kind

    @property
    def needs_forecast(self) -> bool:
        """Whether it scores a quantile or a sample forecast."""
        return bool(self.trace.levels) or self.trace.reads_all_levels or self.needs_samples

    @cached_property
    def needs_samples(self) -> bool:
        """Whether it scores a sample forecast."""
        return any(str(key).startswith(SAMPLE_SCORE_PREFIX) for key in self.trace.extra_columns)

    @property
    def is_pooled(self) -> bool:
        """Whether a backtest computes it on all rows together, instead of averaging it."""
        return self.definition.pools or self.kind == "extremes"

    def is_equivalent(self, other: Metric) -> bool:
        """Return whether `other` has the same definition and parameters, under any name."""
        first, second = (
            [x.meta if isinstance(x, pl.Expr) else x for x in m.parameters.values()]
            for m in (self, other)
        )
        return self.definition is other.definition and first == second

    def _accepts_type(self, model: Model) -> bool:
        if self.needs_samples or self.trace.reads_all_levels:
            return isinstance(model, SampleForecast if self.needs_samples else QuantileForecast)
        return not (self.needs_forecast and isinstance(model, PointPrediction))

    def _find_point(self, model: QuantileForecast) -> Column | None:
        if self.definition.point_level is None:
            return model.point_column
        return model.columns_by_level.get(self.point_level)

    def _list_absent_levels(self, model: Model) -> list[float]:
        if not isinstance(model, QuantileForecast):
            return []
        lacks_point = self.trace.reads_point and self._find_point(model) is None
        levels = self.trace.levels - model.columns_by_level.keys()
        return sorted(levels | ({self.point_level} if lacks_point else set()))

    def can_score(self, model: Model) -> bool:
        """Return whether `model` is of a type that the metric takes, and has its levels."""
        return self._accepts_type(model) and not self._list_absent_levels(model)

    def get_presence(self, model: Model) -> Column | None:
        """Return the `presence` of `model`, if the metric scores each row on its own levels."""
        is_tolerant = self.trace.reads_all_levels and self.definition.is_builtin
        return model.presence if is_tolerant and isinstance(model, QuantileForecast) else None

    def select_extras(
        self, model: Model, actual: Column | None, *, has_history: bool = False
    ) -> dict[Hashable, Column]:
        """Return the other columns that the metric reads for `model`."""
        extras = dict(self.trace.extra_columns)
        for key in (key for key in extras if isinstance(key, str)):
            if key in HISTORY_SCALES and not has_history:
                raise InputError(
                    f"{self.name} needs a scale. Pass history= (--history) to the audit, or name a "
                    "column from prm.naive_scale as the metric's scale."
                )
            if key.startswith(SAMPLE_SCORE_PREFIX) and isinstance(model, SampleForecast):
                extras[key] = model.get_statistic(key.removeprefix(SAMPLE_SCORE_PREFIX), actual)
        return extras

    @property
    def needs_actual(self) -> bool:
        """Whether the error alone is insufficient."""
        return self.definition.needs_actual or self.trace.reads_actual

    @cached_property
    def is_rate(self) -> bool:
        """Whether it is the share of rows on which a condition is true."""
        return self.trace.is_rate()

    @property
    def has_delta_interval(self) -> bool:
        """Whether the variance of its sums gives its standard error."""
        definition = self.definition
        return definition.interval and (self.kind == "sums" or definition.stationary)

    @property
    def is_linearizable(self) -> bool:
        """Whether each row has an influence on it, which an extreme value rules out."""
        has_extreme = "max" in self.trace.reducers and not self.definition.stationary
        return not (has_extreme or self.trace.is_opaque)

    @property
    def target(self) -> float | None:
        """The best value, for a metric that can deviate from it in either direction."""
        best = self.definition.best
        if isinstance(best, str):
            return 0.0 if best == "zero" else None
        return best(**self.parameters) if callable(best) else best

    @property
    def point_level(self) -> float:
        """The quantile of a forecast that serves as `rows.predicted`."""
        get_level = self.definition.point_level
        return 0.5 if get_level is None else round_level(get_level(**self.parameters))

    def to_loss(self, value: Any) -> Any:
        """Transform a number, array or expression of metric values so that higher is worse."""
        if self.target is not None:
            return abs(value - self.target)
        return -value if self.definition.best == "high" else value

    def to_distance(self, value: Any) -> Any:
        """Return how far `value` is from the perfect score, or None if no bound is perfect."""
        low, high = self.definition.bounds
        if self.definition.best == "low" and math.isfinite(low):
            return value - low
        return high - value if self.definition.best == "high" and math.isfinite(high) else None

    @property
    def is_positive_loss(self) -> bool:
        """Whether 0 is perfect and higher is worse, so that a ratio compares two values."""
        definition = self.definition
        # A user's loss rarely declares its bounds. A value that is not positive gets no ratio.
        is_undeclared = not definition.is_builtin and definition.bounds[0] == -math.inf
        is_positive = definition.bounds[0] == 0 or is_undeclared
        return definition.best == "low" and is_positive and not self.is_rate

    def get_flags(self, *, is_weighted: bool) -> EvaluationFlags:
        """Return the masks and guards that the definition needs."""
        propagates = self.definition.propagates
        return EvaluationFlags(
            propagates_nulls=propagates,
            has_nullable_terms=not self.definition.is_builtin,
            needs_nan_guard=not propagates or (is_weighted and self.kind != "sums"),
            reads_raw_columns=bool(self.trace.raw_columns),
        )

    def select_columns(
        self, model: Model, *, has_actual: bool
    ) -> tuple[Column | None, dict[float, Column]]:
        """Return the point column and the quantile columns of `model` that the metric reads."""
        name, trace = self.definition.name, self.trace
        if self.needs_samples and not self._accepts_type(model):
            raise InputError(
                f'{name} scores a sample forecast. Name its samples: prm.samples("draws"), or '
                "sample_id= (--sample-id) for a long table."
            )
        if not self._accepts_type(model):
            raise InputError(
                f"{name} scores a quantile forecast. Name its columns: "
                'prm.quantiles({0.1: "q10", 0.5: "q50", 0.9: "q90"}), or --quantile 0.1=q10. '
                'Columns such as "yhat_lower" need interval_level= (--interval-level).'
            )
        if isinstance(model, PointPrediction):
            if self.needs_actual and not has_actual:
                raise InputError(
                    f"{name} needs actuals, not only an error. Start from the prediction: "
                    f'pl.col("pred").reg.against("y").{name}(), '
                    'audit(actual="y", predicted="pred"), or --actual with --predicted.'
                )
            return model.point_column, {}
        if not has_actual and (self.needs_actual or trace.reads_point):
            factory = "samples" if isinstance(model, SampleForecast) else "quantiles"
            raise InputError(f'{name} needs actuals: prm.{factory}(...).against("y").{name}().')
        if isinstance(model, SampleForecast):
            model = model.to_quantiles({*trace.levels, self.point_level})
        columns = model.columns_by_level
        levels = trace.levels | set(columns if trace.reads_all_levels else ())
        if missing := self._list_absent_levels(model):
            raise InputError(
                f"{self.name} needs the quantile {' and '.join(map(str, missing))}, which the "
                f"forecast lacks. It has {format_names(columns)}. Add it, or use the metric wis."
            )
        point = self._find_point(model) if trace.reads_point else None
        return point, {level: columns[level] for level in sorted(levels)}

    def bind_inputs(
        self,
        model: Model,
        actual: Column | None,
        weight: Column | None,
        build: Callable[[MetricInputs], pl.Expr],
    ) -> pl.Expr:
        """Call `build` with the columns that the metric reads. The result has the model's name."""
        point, quantiles = self.select_columns(model, has_actual=actual is not None)
        extras = self.select_extras(model, actual)
        columns = [point, *quantiles.values(), *extras.values(), actual, weight]

        def build_from_floats(floats: list[pl.Expr]) -> pl.Expr:
            remaining = iter(floats)
            inputs = MetricInputs(
                point=None if point is None else next(remaining),
                quantiles={level: next(remaining) for level in quantiles},
                extras={key: next(remaining) for key in self.trace.extra_columns},
                actual=None if actual is None else next(remaining),
                weight=None if weight is None else next(remaining),
            )
            return build(inputs)

        return with_float_columns([c for c in columns if c is not None], build_from_floats)

    def evaluate_inputs(
        self, inputs: MetricInputs, rows_type: type[PolarsRows] = PolarsRows
    ) -> pl.Expr:
        """Return the metric of `inputs` as one native expression."""
        rows = rows_type(inputs, self.get_flags(is_weighted=inputs.weight is not None))
        return rows.evaluate_definition(self.apply_definition)

    def build_expression(
        self, model: Model, actual: Column | None, weight: Column | None
    ) -> pl.Expr:
        """Return the metric of `model` as one native expression."""
        return self.bind_inputs(model, actual, weight, self.evaluate_inputs)
