"""`Rows` as native Polars aggregations, which the expression API uses."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import polars as pl

from polars_regmetrics._core import quantile_rule
from polars_regmetrics._core.columns import raise_where
from polars_regmetrics._core.validity import format_negative_weight, is_valid_row
from polars_regmetrics._definition.rows import MetricInputs, Rows


class EvaluationFlags(NamedTuple):
    """The properties of a definition that decide which masks and guards it needs."""

    propagates_nulls: bool
    """Every reduced term is null wherever an input is."""
    has_nullable_terms: bool
    """A reduced term may be null on a valid row, which excludes that row from the reducer."""
    needs_nan_guard: bool
    reads_raw_columns: bool


class PolarsRows(Rows):
    """Reducers that are native aggregations, so a metric works wherever `mean()` does."""

    def __init__(self, inputs: MetricInputs, flags: EvaluationFlags) -> None:
        super().__init__(inputs)
        self._flags = flags
        self._checks: list[pl.Expr] = []
        self._fields: dict[str, pl.Expr] = {}
        self._is_valid = is_valid_row(inputs.value_columns, inputs.weight)
        if inputs.weight is not None:
            message = format_negative_weight(inputs.weight.meta.output_name())
            self._reject_negative(inputs.weight, message)

    def evaluate_definition(self, definition: Callable[[Rows], pl.Expr]) -> pl.Expr:
        """Return `definition` on these rows as one expression."""
        value = definition(self)
        if self._fields and not self._flags.reads_raw_columns:
            # It ranks: run it again on a struct that holds each sort and each input.
            rows = _StructRows(self._inputs.map_columns(self._add_field), self._flags)
            return self.apply_rules(quantile_rule.aggregate_fields(self._fields, definition(rows)))
        return self.apply_rules(value, needs_nan_guard=self._flags.needs_nan_guard)

    def apply_rules(self, value: pl.Expr, *, needs_nan_guard: bool = True) -> pl.Expr:
        """Return `value` under the rules for no rows, NaN and negative inputs."""
        value = value.cast(pl.Float64)
        guarded = self._apply_nan_rule(value) if needs_nan_guard else value
        return reduce(operator.add, self._checks, guarded)

    def _add_field(self, x: pl.Expr) -> pl.Expr:
        name = str(len(self._fields))
        self._fields[name] = x
        return quantile_rule.get_field(name)

    def _register_sort(self, sort: pl.Expr) -> pl.Expr:
        self._add_field(sort)
        return sort

    def _mask_value(self, x: pl.Expr) -> pl.Expr:
        """Return `x` as Float64, and null on invalid rows."""
        value = x.cast(pl.Float64)
        if self._inputs.weight is None and (self._flags.propagates_nulls or self._is_error(x)):
            return value
        return pl.when(self._is_valid).then(value)

    def _is_error(self, x: pl.Expr) -> bool:
        """Return whether `x` is a form of the error, which is null wherever any input is.

        Without a mask, Polars shares its aggregates with other metrics, as R² does with RMSE.
        """
        inputs = self._inputs
        if inputs.point is None or inputs.quantiles or inputs.extras:
            return False
        return any(x.meta.eq(form) for form in (self.error, self.error.abs(), self.error**2))

    def _mask_weight(self, x: pl.Expr) -> pl.Expr | None:
        """Return the weight, and null on the rows that a reducer of `x` excludes."""
        if self._inputs.weight is None:
            return None
        if self._flags.has_nullable_terms:
            return pl.when(self._is_valid & x.is_not_null()).then(self._inputs.weight)
        return pl.when(self._is_valid).then(self._inputs.weight)

    def mean(self, x: pl.Expr) -> pl.Expr:
        if (weight := self._mask_weight(x)) is None:
            return self._mask_value(x).mean()
        return pl.when(weight.sum() != 0).then(self.sum(x) / weight.sum())

    def sum(self, x: pl.Expr) -> pl.Expr:
        weight = self._mask_weight(x)
        return (self._mask_value(x) if weight is None else weight * x).sum()

    def count(self, where: pl.Expr | None = None) -> pl.Expr:
        return (self._is_valid if where is None else self._is_valid & where).sum().cast(pl.Float64)

    def moment(self, x: pl.Expr, order: int) -> pl.Expr:
        masked = self._mask_value(x)
        if order == 2:
            moment = masked.var(ddof=0) if self._inputs.weight is None else self.cov(x, x)
        elif self._inputs.weight is None:
            # Unlike a mean inside a mean, these stay on the streaming engine.
            standardized = masked.skew() if order == 3 else masked.kurtosis(fisher=False)
            moment = standardized * masked.var(ddof=0) ** (order / 2)
        else:
            moment = self.mean((x - self.mean(x)) ** order)
        # Rounding leaves a constant with a variance such as 8e-34.
        return pl.when(masked.nan_max() - masked.min() == 0).then(0.0).otherwise(moment)

    def cov(self, x: pl.Expr, y: pl.Expr) -> pl.Expr:
        if (weight := self._mask_weight(x + y)) is None:
            return pl.cov(self._mask_value(x), self._mask_value(y), ddof=0)
        y = self._mask_value(y)
        # This form of the weighted covariance streams, and is stable at large offsets.
        scaled = pl.cov(weight * x, y, ddof=0) - self.mean(x) * pl.cov(weight, y, ddof=0)
        return scaled / weight.mean()

    def max(self, x: pl.Expr) -> pl.Expr:
        return self._mask_value(x).nan_max()

    def quantile(self, x: pl.Expr, q: float) -> pl.Expr:
        masked = self._mask_value(x)
        value = quantile_rule.compute_quantile(masked, self._mask_weight(x), q)
        return pl.when(masked.is_nan().any()).then(math.nan).otherwise(value)

    def kth_largest(self, x: pl.Expr, k: pl.Expr) -> pl.Expr:
        return quantile_rule.compute_kth_largest(self._mask_value(x), k)

    def rank(self, x: pl.Expr) -> pl.Expr:
        masked, weight = self._mask_value(x), self._mask_weight(x)
        return quantile_rule.compute_mid_ranks(masked, weight, self._register_sort)

    def _reject_negative(self, x: pl.Expr, message: str) -> None:
        self._checks.append(raise_where(x.min() < 0, message))


class _StructRows(PolarsRows):
    """The second run of a definition, which requests the first run's sorts in the same order."""

    def _register_sort(self, sort: pl.Expr) -> pl.Expr:
        return self._add_field(sort)
