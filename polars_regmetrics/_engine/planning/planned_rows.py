"""`Rows` as aggregate specifications: a definition becomes a formula over mergeable aggregates."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

import polars as pl

from polars_regmetrics._core.columns import is_absolute_value
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.rows import MetricInputs, Rows
from polars_regmetrics._engine.planning import specs
from polars_regmetrics._engine.planning.row_expr import (
    InputColumn,
    Node,
    RowExpr,
    build_row_expr,
    compute_key,
)
from polars_regmetrics._engine.planning.specs import (
    AggregateSpec,
    DerivedValue,
    OrderStatistic,
    RowCheck,
    Sum,
    Term,
    WholeGroupAggregate,
)

# After the shift, a smaller ratio of variance to mean square is the rounding error of a constant.
_MIN_RELATIVE_VARIANCE = 1e-9
_NESTING_KINDS = ("two passes", "ranks")


@dataclass(frozen=True)
class PlannedInputs:
    """The input columns of one metric and model, and the `conditions` for a row to be used."""

    actual: InputColumn | None
    point: InputColumn | None
    weight: InputColumn | None
    quantiles: frozendict[float, InputColumn]
    extras: frozendict[Hashable, InputColumn]
    raw: tuple[InputColumn, ...]
    conditions: frozenset[RowExpr]
    checks: tuple[RowCheck, ...]
    is_ragged: bool = False
    weight_factors: tuple[RowExpr, ...] = ()
    """Those besides `weight`."""


@dataclass(frozen=True, eq=False)
class PlannedMetric:
    """One metric of one model, as a `formula` over the columns of its `specs`."""

    metric: Metric
    formula: pl.Expr
    specs: tuple[AggregateSpec, ...]
    sums: tuple[Sum, ...]
    """The sums whose sampling variation moves the formula."""
    row_count: Sum
    total_weight: Sum
    """Without weights, the same as `row_count`."""
    point: InputColumn | None = None
    pooled: PlannedMetric | None = None
    """For a mean over windows, the metric of one. The sums and counts above are then of windows."""
    inputs: PlannedInputs | None = None
    terms: tuple[RowExpr, ...] = ()
    """The per-row terms in the definition's order, by which saved states refer to them."""
    exact: PlannedMetric | None = None
    """Where the formula is the mean of pseudo-values, the metric that it stands for."""
    pseudo_value: pl.Expr | None = None

    @property
    def value(self) -> pl.Expr:
        """The formula of the value to report."""
        return (self.exact or self).formula

    @property
    def needs_linearization(self) -> bool:
        """Whether it varies between samples by more than its `sums` do."""
        metric = self.metric
        return not (metric.kind == "sums" or metric.definition.stationary or self.pooled)

    def list_loss_terms(self) -> dict[RowExpr, Sum]:
        """Return the factors that read more than the actual and the weight, each with its sum."""
        assert self.inputs is not None
        shared = (self.inputs.actual, self.inputs.weight)
        return {
            factor: spec
            for spec in reversed(self.sums)
            for factor in spec.term.factors
            if any(isinstance(leaf, InputColumn) and leaf not in shared for leaf in factor.leaves)
        }

    @property
    def loss_sum(self) -> Sum:
        """The first of `sums` that depends on the predictions."""
        has_terms = self.inputs is not None and self.exact is None
        candidates = self.list_loss_terms().values() if has_terms else ()
        return next((spec for spec in self.sums if spec in candidates), self.sums[0])

    @property
    def used_rows(self) -> Sum:
        """The number of the table's rows that it uses."""
        return (self.pooled or self).row_count


def plan_quantile_share(planned: PlannedMetric) -> tuple[OrderStatistic, PlannedMetric]:
    """Return the one quantile in `planned`, and the share of the weight at or below it."""
    quantile = next(spec for spec in planned.specs if isinstance(spec, OrderStatistic))
    is_below = (quantile.value.expr <= quantile.column).cast(pl.Float64)
    indicator = build_row_expr(is_below, [quantile.value, quantile])
    row_count = specs.build_sum(Term(quantile.weights.conditions))
    total, below = map(
        specs.build_sum, [quantile.weights, quantile.weights.with_factors(indicator)]
    )
    share = pl.when(row_count.column > 0).then(below.column / total.column)
    return quantile, PlannedMetric(
        planned.metric, share, (row_count, total, below), (below, total), row_count, total
    )


def _build_error_input(actual: InputColumn, point: InputColumn) -> InputColumn:
    # The error is an input because Polars shares only the outermost repeated subexpressions.
    has_names = actual.source_names and point.source_names
    return InputColumn(
        key=compute_key("error", actual.key, point.key),
        dependencies=(),
        expr=actual.expr - point.expr,
        source_names=actual.source_names + point.source_names if has_names else (),
        operands=frozenset([actual, point]),
    )


class PlannedRows(Rows):
    """Reducers that record a specification and return a formula over its column."""

    plans_whole_groups = True

    @classmethod
    def plan_definition(cls, metric: Metric, inputs: PlannedInputs) -> PlannedMetric:
        """Run the definition of `metric` on `inputs`."""
        rows = cls(metric, inputs)
        planned = rows.plan_metric()
        if metric.kind in _NESTING_KINDS:
            # Only the nested reducers are fixed, so that the other sums stay in the formula.
            planned = cls(metric, inputs, rows.nested_keys).plan_metric()
        return replace(planned, inputs=inputs)

    def __init__(
        self, metric: Metric, inputs: PlannedInputs, fixed_keys: Collection[str] | None = None
    ) -> None:
        """`fixed_keys` are the reducers to store as derived values: by default all, if nested."""
        self._metric, self._conditions, self._fixed_keys = metric, inputs.conditions, fixed_keys
        self._point = inputs.point
        self._flags = metric.get_flags(is_weighted=inputs.weight is not None)
        self._masks_root = not self._flags.has_nullable_terms
        self._nodes: dict[str, Node] = {column.key: column for column in inputs.raw}
        self._specs: dict[AggregateSpec, None] = dict.fromkeys(inputs.checks)
        self._sums: dict[Sum, None] = {}
        self._terms: list[RowExpr] = []
        self.nested_keys: set[str] = set()
        """The aggregates that a per-row expression reads."""
        actual, point, weight = inputs.actual, inputs.point, inputs.weight
        error = None if actual is None or point is None else _build_error_input(actual, point)
        super().__init__(
            MetricInputs(
                actual=None if actual is None else self._register_node(actual),
                point=None if point is None else self._register_node(point),
                quantiles={q: self._register_node(x) for q, x in inputs.quantiles.items()},
                extras={key: self._register_node(x) for key, x in inputs.extras.items()},
                weight=None if weight is None else self._register_node(weight),
                error=None if error is None else self._register_node(error),
                is_ragged=inputs.is_ragged,
            )
        )
        own = () if weight is None else (self._build_row_expr(weight.column),)
        self._weight_factors = (*own, *inputs.weight_factors)

    def plan_metric(self) -> PlannedMetric:
        """Run the definition."""
        metric = self._metric
        is_native = metric.kind == "ranks" and self.plans_whole_groups
        formula = self._plan_whole_group() if is_native else metric.apply_definition(self)
        roots = set(formula.meta.root_names())
        sums = tuple(spec for spec in self._sums if spec.key in roots)
        if self._flags.needs_nan_guard:
            formula = self._apply_nan_rule(formula)
        row_count = specs.build_sum(Term(self._conditions))
        formula = pl.when(row_count.column > 0).then(formula) if self._masks_root else formula
        total_weight = specs.build_sum(self._build_weights())
        required = (row_count, total_weight, *self._specs)
        return PlannedMetric(
            metric,
            formula.cast(pl.Float64),
            required,
            sums,
            row_count,
            total_weight,
            self._point,
            terms=tuple(self._terms),
        )

    def _register_node(self, node: Node) -> pl.Expr:
        self._nodes[node.key] = node
        if isinstance(node, AggregateSpec):
            self._specs[node] = None
        return node.column

    def _list_dependencies(self, expr: pl.Expr) -> tuple[Node, ...]:
        return tuple(self._nodes[name] for name in dict.fromkeys(expr.meta.root_names()))

    def _build_row_expr(self, expr: pl.Expr) -> RowExpr:
        dependencies = self._list_dependencies(expr)
        self.nested_keys |= {node.key for node in dependencies if isinstance(node, AggregateSpec)}
        self._terms.append(term := build_row_expr(expr, dependencies))
        return term

    def _build_value(self, x: pl.Expr) -> RowExpr:
        x = x.cast(pl.Float64)
        if not any(isinstance(node, InputColumn) for node in self._list_dependencies(x)):
            # A constant must be broadcast to the rows before it is summed.
            x = pl.when(self._inputs.value_columns[0].is_not_null()).then(x).otherwise(x)
        return self._build_row_expr(x)

    def _build_weights(self, *terms: pl.Expr) -> Term:
        """Return each row's weight, on the rows that a reducer of `terms` uses."""
        conditions = self._conditions
        if self._flags.has_nullable_terms:
            nullable = (x for x in terms if x.meta.root_names())
            conditions |= {self._build_row_expr(x.is_not_null()) for x in nullable}
        return Term(conditions, self._weight_factors)

    def _plan_whole_group(self) -> pl.Expr:
        inputs = self._inputs
        if inputs.weight is not None:
            # The row check reports a negative weight under the column's own name.
            inputs = replace(inputs, weight=inputs.weight.abs())
        expr = self._metric.evaluate_inputs(inputs)
        columns = tuple(node for node in self._nodes.values() if isinstance(node, InputColumn))
        key = compute_key("whole group", expr)
        return self._register_node(WholeGroupAggregate(key, columns, expr, self._metric.name))

    def _plan_sum(self, weights: Term, *factors: RowExpr) -> pl.Expr:
        spec = specs.build_sum(weights.with_factors(*factors))
        self._sums[spec] = None
        return self._register_node(spec)

    def _plan_mean(self, weights: Term, *factors: RowExpr) -> pl.Expr:
        mean = self._plan_sum(weights, *factors) / self._plan_sum(weights)
        return self._mask_empty_groups(weights, mean)

    def _mask_empty_groups(self, weights: Term, value: pl.Expr) -> pl.Expr:
        row_count = self._register_node(specs.build_sum(Term(weights.conditions)))
        # A formula repeats its reducers, so those on all used rows are masked once, at its root.
        return value if self._masks_root else pl.when(row_count > 0).then(value)

    def _build_derived(self, formula: pl.Expr) -> DerivedValue:
        key = compute_key("derived", formula)
        return DerivedValue(key, self._list_dependencies(formula), formula)

    def _store_if_nested(self, formula: pl.Expr) -> pl.Expr:
        """Compute a reducer's result once per group if rows may read it, instead of per row."""
        if self._metric.kind not in _NESTING_KINDS:
            return formula
        derived = self._build_derived(formula)
        is_fixed = self._fixed_keys is None or derived.key in self._fixed_keys
        return self._register_node(derived) if is_fixed else formula

    def _plan_shifted_value(self, x: pl.Expr, weights: Term, order: int) -> RowExpr:
        shifted, moment = specs.build_moment(self._build_value(x), weights, order)
        self._register_node(moment)
        return shifted

    def mean(self, x: pl.Expr) -> pl.Expr:
        return self._store_if_nested(self._plan_mean(self._build_weights(x), self._build_value(x)))

    def sum(self, x: pl.Expr) -> pl.Expr:
        return self._plan_sum(self._build_weights(x), self._build_value(x))

    def count(self, where: pl.Expr | None = None) -> pl.Expr:
        extra_conditions = set() if where is None else {self._build_row_expr(where)}
        return self._plan_sum(Term(self._conditions | extra_conditions))

    def moment(self, x: pl.Expr, order: int) -> pl.Expr:
        weights = self._build_weights(x)
        shifted = self._plan_shifted_value(x, weights, order)
        m1, m2, *higher = (self._plan_mean(weights, *[shifted] * k) for k in range(1, order + 1))
        moment = variance = m2 - m1 * m1
        if order == 3:
            moment = higher[0] - m1 * (3 * m2 - 2 * m1 * m1)
        elif order == 4:
            moment = higher[1] - m1 * (4 * higher[0] - m1 * (6 * m2 - 3 * m1 * m1))
        is_constant = variance - _MIN_RELATIVE_VARIANCE * m2 <= 0
        return self._store_if_nested(pl.when(is_constant).then(0.0).otherwise(moment))

    def cov(self, x: pl.Expr, y: pl.Expr) -> pl.Expr:
        weights = self._build_weights(x, y)
        a, b = (self._plan_shifted_value(value, weights, 2) for value in (x, y))
        product_mean = self._plan_mean(weights, a, b)
        mean_product = self._plan_mean(weights, a) * self._plan_mean(weights, b)
        return self._store_if_nested(product_mean - mean_product)

    def max(self, x: pl.Expr) -> pl.Expr:
        term = Term(self._build_weights(x).conditions, (self._build_value(x),))
        maximum = self._register_node(specs.build_maximum(term))
        return self._store_if_nested(self._mask_empty_groups(term, maximum))

    def quantile(self, x: pl.Expr, q: float) -> pl.Expr:
        statistic = specs.build_order_statistic(self._build_value(x), self._build_weights(x), q)
        return self._plan_order_statistic(x, statistic)

    def kth_largest(self, x: pl.Expr, k: pl.Expr) -> pl.Expr:
        unit_weights, rank = Term(self._build_weights(x).conditions), self._build_derived(k)
        statistic = specs.build_order_statistic(
            self._build_value(x), unit_weights, rank, is_rank=True
        )
        return self._plan_order_statistic(x, statistic)

    def _plan_order_statistic(self, x: pl.Expr, statistic: OrderStatistic) -> pl.Expr:
        # Sorting ranks NaN as a number. A sum propagates it, and is usually shared with the MAE.
        magnitude = self._build_value(x if is_absolute_value(x) else x.abs())
        nan_indicator = self._plan_sum(self._build_weights(x), magnitude)
        value = self._register_node(statistic)
        return pl.when(nan_indicator.is_nan()).then(math.nan).otherwise(value)

    def rank(self, x: pl.Expr) -> pl.Expr:
        raise AssertionError("A metric of ranks is planned as a whole-group aggregate.")

    def _reject_negative(self, x: pl.Expr, message: str) -> None:
        self._register_node(specs.build_row_check(self._build_row_expr(x < 0), message))
