"""From a planned scan to a backend query, simplified by what is known about the data."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from weakref import WeakKeyDictionary

import polars as pl

from polars_regmetrics._core.columns import reduce_balanced
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.planning.plan import MergeableScan
from polars_regmetrics._engine.planning.row_expr import InputColumn, NullMask, RowExpr, ShiftedValue
from polars_regmetrics._engine.planning.specs import ROW_COUNT, Maximum, Term


@dataclass(frozen=True)
class TermSimplifier:
    """Removes the masks of `null_free` columns and the subtraction of `zero_shifts`."""

    inputs: tuple[InputColumn, ...]
    null_free: frozenset[InputColumn]
    zero_shifts: frozenset[str]

    def reduce_term(self, term: Term) -> Term:
        """Return an equivalent `term` that is cheaper to compute."""
        masked = {c.input_column for c in term.conditions if isinstance(c, NullMask)}
        masked -= self.null_free
        if len(masked) == 2:
            # One test of the error covers both the actual and the prediction.
            masked = next(({column} for column in self.inputs if column.operands == masked), masked)
        conditions = {c for c in term.conditions if not isinstance(c, NullMask)}
        factors = (
            x.shift.value if isinstance(x, ShiftedValue) and x.shift.key in self.zero_shifts else x
            for x in term.factors
        )
        return Term(frozenset(conditions | {c.null_mask for c in masked})).with_factors(*factors)


def combine_conditions(conditions: Iterable[RowExpr]) -> pl.Expr | None:
    """Return the conjunction of `conditions`, or None if there are none."""
    expressions = [condition.expr for condition in sorted(conditions, key=lambda c: c.key)]
    return reduce_balanced(operator.and_, expressions) if expressions else None


def _build_term_expr(term: Term, identity: float) -> pl.Expr:
    """Return the value of `term` on each row: Boolean for a count, and `identity` if excluded."""
    condition = combine_conditions(term.conditions)
    if not term.factors:
        assert condition is not None
        return condition
    product = reduce(operator.mul, (factor.expr for factor in term.factors))
    return product if condition is None else pl.when(condition).then(product).otherwise(identity)


type _BuiltQuery = tuple[ScanQuery, Mapping[str, str]]

_built_queries: WeakKeyDictionary[MergeableScan, dict[TermSimplifier, _BuiltQuery]] = (
    WeakKeyDictionary()
)


def build_query(scan: MergeableScan, simplifier: TermSimplifier) -> _BuiltQuery:
    """Return the query for `scan`, and for each spec that it omits, the key of an equal one."""
    by_simplifier = _built_queries.setdefault(scan, {})
    if simplifier not in by_simplifier:
        sums, maxima, aliases = {}, {}, {}
        keys = {(False, ROW_COUNT.term): ROW_COUNT.key}
        for spec in scan.specs:
            term, is_maximum = simplifier.reduce_term(spec.term), isinstance(spec, Maximum)
            if (key := keys.setdefault((is_maximum, term), spec.key)) != spec.key:
                aliases[spec.key] = key
            elif is_maximum:
                maxima[key] = _build_term_expr(term, -math.inf)
            elif spec != ROW_COUNT:
                sums[key] = _build_term_expr(term, 0.0)
        leaves = (leaf for _, term in keys for node in term.nodes for leaf in node.leaves)
        inputs = {leaf.key: leaf.expr for leaf in leaves if isinstance(leaf, InputColumn)}
        by_simplifier[simplifier] = ScanQuery(inputs, sums=sums, maxima=maxima), aliases
    return by_simplifier[simplifier]
