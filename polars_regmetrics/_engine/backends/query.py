"""One scan in the form that backends run: sums and maxima by key."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._core.columns import Frame
from polars_regmetrics._engine.planning.specs import ROW_COUNT
from polars_regmetrics._engine.state.merge import merge_tables

type Cube = Mapping[str, int]
"""Keys whose codes count from 0, each with its number of codes."""

_FILTER = "§filter"


class UnsupportedScanError(Exception):
    """A backend does not run a scan. Its arguments may be an equivalent query and frame."""


@dataclass(frozen=True)
class ScanQuery:
    """The stages of a scan, in execution order. Every result also has `ROW_COUNT`.

    Only `inputs` and `row_filter` see the user's columns, so no name in the data can collide with
    an internal one.
    """

    inputs: Mapping[str, pl.Expr] = frozendict()
    row_filter: pl.Expr | None = None
    constants: Mapping[str, float] = frozendict()
    derived: Mapping[str, pl.Expr] = frozendict()
    pre_join_filter: pl.Expr | None = None
    parameters: pl.DataFrame | None = None
    """Values per group, joined to the rows on `join_keys`. Rows of other groups are dropped."""
    join_keys: Sequence[str] = ()
    post_join_filter: pl.Expr | None = None
    keys: Mapping[str, pl.Expr] = frozendict()
    sums: Mapping[str, pl.Expr] = frozendict()
    maxima: Mapping[str, pl.Expr] = frozendict()
    """Float64 terms. The maximum of no values is minus infinity."""

    @property
    def aggregate_names(self) -> list[str]:
        """The result's columns after the keys."""
        return [ROW_COUNT.key, *self.sums, *self.maxima]

    @property
    def keeps_all_rows(self) -> bool:
        """Whether the query has no filter and no join."""
        return self.row_filter is None and self.pre_join_filter is None and self.parameters is None

    def is_row_separable(self, frame: Frame) -> bool:
        """Return whether any slice of `frame` can be evaluated alone, unlike `x - x.mean()`."""
        computed = [expr for expr in self.inputs.values() if not expr.meta.is_column()]
        schema = frame.collect_schema() if computed else None
        return all(expr.meta.is_row_separable(schema=schema) for expr in computed)

    def select_rows(self, frame: Frame) -> pl.LazyFrame:
        """Return the rows of `frame` to aggregate."""
        rows = frame.lazy()
        if self.row_filter is None:
            rows = rows.select(**self.inputs)
        elif self.is_row_separable(frame):
            rows = rows.filter(self.row_filter).select(**self.inputs)
        else:
            rows = rows.select(self.row_filter.alias(_FILTER), **self.inputs).filter(_FILTER)
        if self.constants:
            rows = rows.with_columns(
                pl.lit(x, pl.Float64).alias(name) for name, x in self.constants.items()
            )
        if self.derived:
            rows = rows.with_columns(**self.derived)
        if self.pre_join_filter is not None:
            rows = rows.filter(self.pre_join_filter)
        if (parameters := self.parameters) is None:
            return rows
        if self.join_keys:
            rows = rows.join(
                parameters.lazy(), on=self.join_keys, nulls_equal=True, build_side="force_right"
            )
        elif parameters.height == 1:
            rows = rows.with_columns(pl.lit(c[0], c.dtype).alias(c.name) for c in parameters)
        else:
            rows = rows.join(parameters.lazy(), how="cross")
        return rows if self.post_join_filter is None else rows.filter(self.post_join_filter)

    def merge_results(self, tables: Iterable[pl.DataFrame], keys: Sequence[str]) -> pl.DataFrame:
        """Merge the query's results on disjoint rows, by `keys`."""
        return merge_tables(tables, keys, [ROW_COUNT.key, *self.sums], self.maxima)
