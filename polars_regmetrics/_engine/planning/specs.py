"""Aggregate specifications. Each names one value per group, by a digest of its definition."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._engine.planning.row_expr import (
    Node,
    RowExpr,
    Shift,
    ShiftedValue,
    build_input,
    build_row_expr,
    compute_key,
)


@dataclass(frozen=True)
class Term:
    """The product of `factors`, on the rows that meet all `conditions`."""

    conditions: frozenset[RowExpr] = frozenset()
    factors: tuple[RowExpr, ...] = ()

    def with_factors(self, *factors: RowExpr) -> Term:
        """Return the term multiplied by `factors`."""
        return Term(self.conditions, tuple(_sort_nodes([*self.factors, *factors])))

    def with_condition(self, condition: RowExpr) -> Term:
        """Return the term on the rows that meet `condition` too."""
        return Term(self.conditions | {condition}, self.factors)

    @property
    def nodes(self) -> tuple[RowExpr, ...]:
        """The conditions and the factors, in canonical order."""
        return (*_sort_nodes(self.conditions), *self.factors)

    def compute_key(self, reducer: str) -> str:
        """Return the key of the aggregate of this term by `reducer`."""
        return compute_key(reducer, len(self.conditions), [node.key for node in self.nodes])


def _sort_nodes(nodes: Iterable[RowExpr]) -> list[RowExpr]:
    return sorted(nodes, key=lambda node: node.key)


@dataclass(frozen=True, eq=False)
class AggregateSpec(Node):
    """One value per group. On its own, a parameter that the caller supplies."""


@dataclass(frozen=True, eq=False)
class Sum(AggregateSpec):
    """The sum of a term. Without factors, a row count."""

    term: Term


@dataclass(frozen=True, eq=False)
class Maximum(AggregateSpec):
    """The largest value of a term."""

    term: Term


@dataclass(frozen=True, eq=False)
class Moment(AggregateSpec):
    """Power sums of a shifted value, which the executor recomputes if they lose precision."""

    shift: Shift
    row_count: Sum
    power_sums: tuple[Sum, ...]
    """The weighted sums of the powers from 0 to the moment's order."""


@dataclass(frozen=True, eq=False)
class OrderStatistic(AggregateSpec):
    """The quantile at level `position` or, if `is_rank`, the `position`-th largest value."""

    value: RowExpr
    weights: Term
    position: float | AggregateSpec
    is_rank: bool


@dataclass(frozen=True, eq=False)
class DerivedValue(AggregateSpec):
    """A formula over other aggregates, which a later scan reads."""

    formula: pl.Expr


@dataclass(frozen=True, eq=False)
class WholeGroupAggregate(AggregateSpec):
    """A native aggregation that needs all rows of a group in memory, so it does not merge."""

    expr: pl.Expr
    metric_name: str


@dataclass(frozen=True, eq=False)
class RowCheck(AggregateSpec):
    """Raises InputError with `message` unless `invalid_count` is 0."""

    invalid_count: Sum
    message: str


ROW_COUNT = Sum("§rows", (), Term())


def build_sum(term: Term) -> Sum:
    """Return the sum of `term`."""
    if not (term.conditions or term.factors):
        return ROW_COUNT
    return Sum(term.compute_key("sum"), term.nodes, term)


def build_maximum(term: Term) -> Maximum:
    """Return the maximum of `term`."""
    return Maximum(term.compute_key("max"), term.nodes, term)


def build_product_sum(sums: Iterable[Sum]) -> Sum:
    """Return the sum of the row-wise product of the terms of `sums`."""
    terms = [spec.term for spec in sums]
    conditions = frozenset(condition for term in terms for condition in term.conditions)
    return build_sum(Term(conditions).with_factors(*(x for term in terms for x in term.factors)))


def build_moment(value: RowExpr, weights: Term, order: int) -> tuple[ShiftedValue, Moment]:
    """Return `value` minus a shift, and its power sums up to `order` under `weights`."""
    shift = Shift(compute_key("shift", value.key, weights.compute_key("sum")), (), value)
    shifted = ShiftedValue(
        compute_key("shifted", shift.key), (value, shift), value.expr - shift.column, shift
    )
    row_count = build_sum(Term(weights.conditions))
    sums = tuple(build_sum(weights.with_factors(*[shifted] * power)) for power in range(order + 1))
    key = compute_key("moment", shift.key, order)
    return shifted, Moment(key, (row_count, *sums), shift, row_count, sums)


def build_order_statistic(
    value: RowExpr, weights: Term, position: float | AggregateSpec, *, is_rank: bool = False
) -> OrderStatistic:
    """Return an order statistic of `value` under `weights`."""
    parameters = [position] if isinstance(position, AggregateSpec) else []
    position_key = position.key if isinstance(position, AggregateSpec) else float(position)
    key = compute_key("order", value.key, weights.compute_key("sum"), position_key, is_rank)
    dependencies = (value, *weights.nodes, *parameters)
    return OrderStatistic(key, dependencies, value, weights, position, is_rank)


def build_row_check(is_invalid: RowExpr, message: str) -> RowCheck:
    """Return a check that raises `message` if `is_invalid` is true on any row."""
    invalid_count = build_count(is_invalid)
    key = compute_key("check", invalid_count.key, message)
    return RowCheck(key, (invalid_count,), invalid_count, message)


def build_count(*conditions: RowExpr) -> Sum:
    """Return the number of rows that meet all `conditions`."""
    return build_sum(Term(frozenset(conditions)))


def wrap_input(expr: pl.Expr) -> RowExpr:
    """Return any `expr` on the user's columns as a factor or a condition."""
    column = build_input(expr)
    return build_row_expr(column.column, [column])
