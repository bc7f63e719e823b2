"""`Rows`: the interface that a metric's definition is written against."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._core.columns import Column, get_column_key, reduce_balanced, to_expr
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.roles import round_level
from polars_regmetrics._core.validity import format_negative_scale


@dataclass(frozen=True)
class MetricInputs:
    """The Float64 columns that one metric reads for one model."""

    actual: pl.Expr | None = None
    point: pl.Expr | None = None
    """The prediction or, where there are no actuals, the error."""
    quantiles: Mapping[float, pl.Expr] = frozendict()
    extras: Mapping[Hashable, pl.Expr] = frozendict()
    weight: pl.Expr | None = None
    error: pl.Expr | None = None
    """Actual minus predicted, where it is computed once for all metrics."""
    is_ragged: bool = False

    @property
    def value_columns(self) -> list[pl.Expr]:
        """Every input except the weight."""
        present = [column for column in (self.actual, self.point) if column is not None]
        return [*present, *self.quantiles.values(), *self.extras.values()]

    def map_columns(self, transform: Callable[[pl.Expr], pl.Expr]) -> MetricInputs:
        """Return the same roles with `transform` applied to each column."""
        scalars = (self.actual, self.point, self.weight)
        actual, point, weight = (None if c is None else transform(c) for c in scalars)
        quantiles = {level: transform(column) for level, column in self.quantiles.items()}
        extras = {key: transform(column) for key, column in self.extras.items()}
        return MetricInputs(actual, point, quantiles, extras, weight)


class Rows(ABC):
    """The rows of one group: input columns, and reducers that aggregate them to one value.

    Every member but `levels` and `is_ragged` returns a `pl.Expr`. The reducers apply the weights,
    exclude rows with a null input or a weight of 0, and propagate NaN. Each takes one value per
    row.

    Examples:
        >>> @prm.metric
        ... def error_range(rows: prm.Rows) -> pl.Expr:
        ...     return rows.max(rows.error) - rows.min(rows.error)
        >>> error_range()([10, 20], [12, 16])
        6.0
    """

    def __init__(self, inputs: MetricInputs) -> None:
        self._inputs = inputs

    @property
    def actual(self) -> pl.Expr:
        """The observed value."""
        assert self._inputs.actual is not None
        return self._inputs.actual

    @property
    def predicted(self) -> pl.Expr:
        """The prediction; of a quantile forecast, its median."""
        assert self._inputs.point is not None
        return self._inputs.point

    @property
    def error(self) -> pl.Expr:
        """Actual minus predicted."""
        if self._inputs.error is not None:
            return self._inputs.error
        return self.predicted if self._inputs.actual is None else self.actual - self.predicted

    @property
    def levels(self) -> list[float]:
        """All levels of a quantile forecast, in increasing order."""
        return sorted(self._inputs.quantiles)

    @property
    def is_ragged(self) -> bool:
        """Whether a used row's quantile can be null. It is true only in built-in metrics."""
        return self._inputs.is_ragged

    def forecast(self, level: float) -> pl.Expr:
        """Return the quantile at `level` of a quantile forecast."""
        if (quantile := self._inputs.quantiles.get(round_level(level))) is None:
            raise InputError(
                f"rows.forecast({level}) needs a quantile that the forecast lacks. "
                f"It has {format_names(self.levels)}."
            )
        return quantile

    def column(self, column: Column) -> pl.Expr:
        """Return another numeric `column` of the data, such as a baseline's predictions."""
        return self._inputs.extras[get_column_key(column)]

    def scale(self, column: Column) -> pl.Expr:
        """Return another numeric `column` of the data, in which a negative value raises."""
        scale = self.column(column)
        self._reject_negative(scale, format_negative_scale(to_expr(column).meta.output_name()))
        return scale

    @abstractmethod
    def mean(self, x: pl.Expr) -> pl.Expr:
        """Return the weighted mean of `x`. The mean of a condition is a rate."""

    @abstractmethod
    def sum(self, x: pl.Expr) -> pl.Expr:
        """Return the weighted sum of `x`."""

    @abstractmethod
    def count(self, where: pl.Expr | None = None) -> pl.Expr:
        """Return the unweighted number of rows, or of those on which `where` is true."""

    @abstractmethod
    def moment(self, x: pl.Expr, order: int) -> pl.Expr:
        """Return the weighted central moment of `x`, of `order` 2, 3 or 4."""

    def var(self, x: pl.Expr) -> pl.Expr:
        """Return the weighted variance of `x`, dividing by n. It is exactly 0 for a constant."""
        return self.moment(x, 2)

    def std(self, x: pl.Expr) -> pl.Expr:
        """Return the square root of `var(x)`."""
        return self.var(x).sqrt()

    @abstractmethod
    def cov(self, x: pl.Expr, y: pl.Expr) -> pl.Expr:
        """Return the weighted covariance of `x` and `y`, dividing by n."""

    @abstractmethod
    def max(self, x: pl.Expr) -> pl.Expr:
        """Return the largest value of `x`."""

    def min(self, x: pl.Expr) -> pl.Expr:
        """Return the smallest value of `x`."""
        return -self.max(-x)

    @abstractmethod
    def quantile(self, x: pl.Expr, q: float) -> pl.Expr:
        """Return the `q`-quantile of `x`: linear, or the averaged inverted CDF if weighted."""

    def median(self, x: pl.Expr) -> pl.Expr:
        """Return the 0.5 quantile of `x`."""
        return self.quantile(x, 0.5)

    def minimiser(self, x: pl.Expr, tau: float) -> pl.Expr:
        """Return a constant that minimises the pinball loss of `x` at level `tau`."""
        if self._inputs.weight is not None:
            return self.quantile(x, tau)
        # An interpolated quantile is not a minimiser.
        count = self.count()
        return self.kth_largest(x, count + 1 - (count * tau).ceil().clip(lower_bound=1))

    @abstractmethod
    def kth_largest(self, x: pl.Expr, k: pl.Expr) -> pl.Expr:
        """Return the `k`-th largest value of `x`, counting unweighted rows from 1."""

    @abstractmethod
    def rank(self, x: pl.Expr) -> pl.Expr:
        """Return each row's mid-rank in `x`: the weight below it, plus half the weight at it."""

    @abstractmethod
    def _reject_negative(self, x: pl.Expr, message: str) -> None: ...

    def _apply_nan_rule(self, value: pl.Expr) -> pl.Expr:
        """Return `value`, null without rows, and NaN if an input is, which a comparison hides."""
        inputs = self._inputs
        quantiles = (x.fill_null(0.0) if inputs.is_ragged else x for x in inputs.quantiles.values())
        columns = [*quantiles, *inputs.extras.values()]
        if inputs.point is not None:
            columns.append(self.error)
        elif inputs.actual is not None:
            columns.append(inputs.actual)
        # Absolute values keep opposite infinities from adding up to NaN.
        nan_indicator = self.mean(
            reduce_balanced(operator.add, (column.abs() for column in columns))
        )
        is_nan, has_rows = nan_indicator.is_nan(), nan_indicator.is_not_null()
        return pl.when(is_nan).then(math.nan).when(has_rows).then(value)
