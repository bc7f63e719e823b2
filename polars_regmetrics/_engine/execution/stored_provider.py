"""The `AggregateProvider` that rolls up the cells of saved states."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.roles import SavedContents
from polars_regmetrics._engine.binning.time_periods import depends_on_exact_time
from polars_regmetrics._engine.execution.profiling import compute_time_profile
from polars_regmetrics._engine.execution.scan_provider import ScanProvider
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.row_expr import (
    InputColumn,
    RowExpr,
    ShiftedValue,
    build_input,
    build_row_expr,
    compute_key,
)
from polars_regmetrics._engine.planning.specs import (
    ROW_COUNT,
    AggregateSpec,
    DerivedValue,
    Maximum,
    Moment,
    RowCheck,
    Sum,
    Term,
    build_sum,
    wrap_input,
)
from polars_regmetrics._engine.state import cells
from polars_regmetrics._engine.state.aggregate_state import AggregateState

type _Shift = tuple[pl.Expr, list[AggregateSpec]]
"""A shift's value, and the aggregates that it reads."""

_STORED_PREFIXES = ("§sum ", "§max ", "§shift ")
_STORED_COUNT = build_sum(Term(factors=(wrap_input(pl.col(cells.ROWS)),)))


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredProvider(ScanProvider):
    """Scans cells in place of rows.

    A cell has its keys, and for each input a placeholder that is null, 0, 1 or NaN as its rows are.
    So a request's keys and conditions apply unchanged, and each product of terms becomes a column.
    """

    contents: SavedContents
    term_indices: Mapping[str, int]

    @property
    def is_cached(self) -> bool:
        return True

    @property
    def has_rows(self) -> bool:
        return False

    def open_rows(self, subject: str) -> Self:
        raise self.contents.build_error(f"{subject} needs the rows, which are")

    def get_schema(self) -> pl.Schema:
        schema = super().get_schema()
        return pl.Schema({n: schema[n] for n in schema if not n.startswith(_STORED_PREFIXES)})

    def cache_inputs(self, request: AggregateRequest) -> Self:
        return self

    def _require_keys(self, *expressions: pl.Expr) -> None:
        for name in (name for expr in expressions for name in expr.meta.root_names()):
            if name in self.contents.input_names:
                raise self.contents.build_error(f'The values of "{name.lstrip("§")}" are')

    def _require_resolution(self, expressions: Sequence[pl.Expr]) -> None:
        """Raise InputError if one of `expressions` can vary within the period of a cell."""
        for time, key in itertools.product(self.dataset.resolutions, expressions):
            if time in (names := key.meta.root_names()) and not key.meta.is_column():
                rows = self.dataset.source.frame.lazy().select(map(to_expr, set(names))).unique()
                profile = compute_time_profile(replace(self.dataset, row_filter=None), time, None)
                if depends_on_exact_time(profile, key, rows.collect()):
                    raise self.contents.build_error(
                        f'The exact times in "{time}", which a key divides its periods by, are'
                    )

    def cache_expressions(self, expressions: Sequence[pl.Expr]) -> tuple[Self, list[pl.Expr]]:
        self._require_resolution(expressions)
        return super().cache_expressions(expressions)

    def get_aggregates(
        self, request: AggregateRequest, base: AggregateState | None = None
    ) -> AggregateState:
        self._require_keys(*request.grouping.input_expressions)
        for key in request.grouping.input_expressions:
            # Binned keys look their labels up in a literal, which Polars counts as combining rows.
            is_binned = any(name.startswith("§") for name in key.meta.root_names())
            if not (is_binned or key.meta.is_row_separable(schema=self.dataset.source.schema)):
                raise self.contents.build_error(f"The rows, which the key {key} combines, are")
        self._require_resolution(request.grouping.input_expressions)
        specs: list[Sum | Maximum] = [_STORED_COUNT]
        shifts: dict[str, _Shift] = {}
        for spec in dict.fromkeys(request.specs):
            if not isinstance(spec, Sum | Maximum | Moment | RowCheck):
                raise self.contents.build_error("The rows, which this needs, are")
            if isinstance(spec, Sum | Maximum) and spec != ROW_COUNT:
                specs.append(self._translate_spec(spec, shifts, request))
        state = super().get_aggregates(replace(request, specs=tuple(specs)), base)
        count = _STORED_COUNT.column.alias(ROW_COUNT.key)
        units = None if state.unit_table is None else state.unit_table.with_columns(count)
        return replace(state, table=state.table.with_columns(count), unit_table=units)

    def _choose_shift(
        self, index: int, conditions: frozenset[RowExpr], *, is_shared: bool
    ) -> _Shift:
        """Return the mean of the cells' shifts of the term at `index`."""
        weights = Term(conditions, _STORED_COUNT.term.factors)
        count = build_sum(weights)
        total = build_sum(weights.with_factors(wrap_input(pl.col(cells.format_shift_name(index)))))
        mean = (total.column / count.column).fill_nan(0)
        if is_shared:
            # Filtered providers must agree on it, since their sums are added.
            whole = ScanProvider(replace(self.dataset, row_filter=None), self.resources)
            table = whole.get_aggregates(AggregateRequest((count, total))).table
            return pl.lit(table.select(mean).item(), pl.Float64), []
        derived = DerivedValue(compute_key("derived", mean), (count, total), mean)
        return derived.column, [derived]

    def _translate_spec[T: Sum | Maximum](
        self,
        spec: T,
        shifts: dict[str, _Shift],
        request: AggregateRequest,
    ) -> T:
        """Return an aggregate of cells with the key and the value of `spec`."""
        indices, term = self.term_indices, spec.term
        conditions = frozenset(node for node in term.conditions if node.key not in indices)
        others = [node for node in term.factors if cells.to_factor(node).key not in indices]
        leaves = [leaf for node in others for leaf in node.leaves]
        if not all(isinstance(leaf, InputColumn) for leaf in leaves):
            raise self.contents.build_error("The rows, which this needs, are")
        self._require_keys(*(leaf.expr for leaf in leaves if isinstance(leaf, InputColumn)))
        product = cells.to_product(spec, indices)
        if isinstance(spec, Maximum) and not product.factors:
            return spec
        targets, dependencies = {}, []
        for node in (node for node in term.factors if isinstance(node, ShiftedValue)):
            index = indices[node.shift.value.key]
            if node.shift.key not in shifts:
                is_shared = request.needs_shared_shifts
                shifts[node.shift.key] = self._choose_shift(index, conditions, is_shared=is_shared)
            own = build_input(pl.col(cells.format_shift_name(index)))
            targets[node.shift.value.key] = own.column - shifts[node.shift.key][0]
            dependencies += [own, *shifts[node.shift.key][1]]
        parts = []
        for lower, omitted in product.iterate_expansion():
            if (name := lower.format_name(indices) or "") not in self.dataset.source.schema:
                raise self.contents.build_error("The sums that this needs are")
            dependencies.append(stored := build_input(pl.col(name)))
            parts.append(math.prod((targets[key] for key in omitted), start=stored.column))
        value = build_row_expr(reduce(operator.add, parts), dict.fromkeys(dependencies))
        translated = Term(conditions).with_factors(value, *others)
        return replace(spec, dependencies=translated.nodes, term=translated)
