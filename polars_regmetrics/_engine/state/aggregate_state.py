"""The result of a request."""

from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.columns import map_indices
from polars_regmetrics._engine.planning.grouping import GroupKeys

GROUP_INDEX = "§group"


@dataclass(frozen=True, eq=False)
class AggregateState:
    """A `table` with one row per group, sorted by `key_names`, and one column per aggregate."""

    key_names: tuple[str, ...]
    table: pl.DataFrame
    unit_table: pl.DataFrame | None = None
    """The sums by group key and unit key, in no order, if the request had unit keys."""
    shifts: frozendict[str, float] = frozendict()
    """The shifts that all groups share. A column of `table` with the same key overrides one."""
    is_partial: bool = False
    """Whether `table` lists only some of the groups, to which a further request is limited."""

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The aggregates as NumPy arrays, by key."""
        return to_arrays(self.table)

    @cached_property
    def indexed_unit_table(self) -> pl.DataFrame:
        """`unit_table` with `GROUP_INDEX`, a row index of `table`, instead of the group keys."""
        assert self.unit_table is not None
        if not self.key_names:
            return self.unit_table.with_columns(pl.lit(0, pl.UInt32).alias(GROUP_INDEX))
        indices = self.table.select(self.key_names).with_row_index(GROUP_INDEX)
        joined = self.unit_table.join(indices, on=self.key_names, nulls_equal=True)
        return joined.drop(self.key_names)

    def filter_groups(self, mask: Array) -> AggregateState:
        """Return the state of the groups where `mask` is true."""
        return replace(self, table=self.table.filter(mask), unit_table=None, is_partial=True)

    def select_keys(self, mask: Array) -> AggregateState | None:
        """Return a base that limits a request to the groups where `mask` is true, if not all."""
        if mask.all():
            return None
        return AggregateState(
            self.key_names, self.table.select(self.key_names).filter(mask), is_partial=True
        )

    def build_group_index(self, grouping: GroupKeys) -> pl.Expr:
        """Return the index in `table` of each row's group, by the `grouping` that gave `table`."""
        index, indices = pl.lit(0, pl.Int64), pl.zeros(self.table.height, pl.Int64, eager=True)
        for position, (name, key) in enumerate(grouping.expressions.items()):
            index = index * self.table.height + _encode_values(key, self.table[name])
            codes = _encode_values(pl.col(name), self.table[name])
            indices = indices * self.table.height + self.table.select(codes).to_series()
            if position:
                # Codes of the combinations that occur keep the next product small.
                index, codes = (_encode_values(x, indices) for x in (index, pl.lit(indices)))
                indices = pl.select(codes).to_series()
        return index

    def gather_values(self, values: Array) -> pl.Expr:
        """Return each row's element of `values`, given the column `GROUP_INDEX`."""
        if len(values) <= 1:
            return pl.lit(float(values[0]) if len(values) else None, pl.Float64)
        return map_indices(pl.Series(values, dtype=pl.Float64), pl.col(GROUP_INDEX))

    def with_parameters(self, *columns: pl.Series) -> AggregateState:
        """Return the state with more per-group `columns`, which a further request can read."""
        return replace(self, table=self.table.with_columns(columns))


def _encode_values(x: pl.Expr, values: pl.Series) -> pl.Expr:
    """Return the index of `x` among the distinct `values`, or 0 on a row that a filter drops."""
    distinct = values.unique(maintain_order=True)
    codes = pl.int_range(len(distinct), eager=True)
    if values.dtype == pl.UInt8 and not values.has_nulls():
        # Bin codes index a lookup table, which is faster than hashing.
        table = pl.zeros(2**8, pl.Int64, eager=True).scatter(distinct, codes)
        return map_indices(table, x.fill_null(0))
    return x.replace_strict(distinct, codes, default=0, return_dtype=pl.Int64)


def to_arrays(table: pl.DataFrame) -> dict[str, Array]:
    """Return the Float64 columns of `table` as NumPy arrays, by name."""
    return {column.name: column.to_numpy() for column in table if column.dtype == pl.Float64}
