"""How a request groups the rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import polars as pl

from polars_regmetrics._core.columns import Column, to_expr

CELL = "§cell"


@dataclass(frozen=True, eq=False)
class GroupKeys:
    """One group for each combination of `expressions` on the user's columns, by key name."""

    expressions: frozendict[str, pl.Expr] = frozendict()

    @property
    def key_names(self) -> list[str]:
        """The key columns of the result."""
        return list(self.expressions)

    @property
    def input_expressions(self) -> Sequence[pl.Expr]:
        """The expressions that the keys read."""
        return list(self.expressions.values())


@dataclass(frozen=True, eq=False)
class GroupingSets:
    """One group, or cell, for each combination of codes in each of several `sets` of columns.

    Column i has the codes 0 to `sizes[i]` - 1. A row is in one cell per set. The key `CELL` numbers
    the cells set after set, in row-major order within each.
    """

    input_expressions: Sequence[pl.Expr]
    sizes: Sequence[int]
    sets: Sequence[tuple[int, ...]]

    @property
    def key_names(self) -> list[str]:
        """The key columns of the result."""
        return [CELL]

    @cached_property
    def offsets(self) -> list[int]:
        """The first cell of each set, followed by the total number of cells."""
        return [0, *accumulate(map(self.count_cells, self.sets))]

    def count_cells(self, columns: Sequence[int]) -> int:
        """Return the number of code combinations of `columns`."""
        return math.prod(self.sizes[column] for column in columns)

    def compute_cell(self, set_index: int, codes: Sequence[pl.Expr]) -> pl.Expr:
        """Return the cell in the set at `set_index`, given the `codes` of all columns."""
        first, *others = self.sets[set_index]
        cell = codes[first].cast(pl.Int64)
        for column in others:
            cell = cell * self.sizes[column] + codes[column]
        return cell + self.offsets[set_index]

    def split_sets(self) -> list[GroupKeys]:
        """Return the grouping by each set alone."""
        return [self.get_set_keys(index) for index in range(len(self.sets))]

    def get_set_keys(self, set_index: int) -> GroupKeys:
        """Return the grouping by the one set at `set_index`."""
        return GroupKeys(frozendict({CELL: self.compute_cell(set_index, self.input_expressions)}))


type Grouping = GroupKeys | GroupingSets


@dataclass(frozen=True, eq=False)
class SamplingUnitKey:
    """A further key that splits each group's sums, such as its clusters or its time blocks."""

    name: str
    expr: pl.Expr
    size: int | None = None
    """The number of codes, where the key counts from 0."""
    kind: Literal["cluster", "series", "repeat", "fold", "cutoff"] = "cluster"
    """How its variance combines with that by time. See `DependenceModel.list_distributions`."""


def group_by_keys(**expressions: pl.Expr) -> GroupKeys:
    """Return the grouping by `expressions`, with the keywords as key names."""
    return GroupKeys(frozendict(expressions))


def group_by_columns(columns: Iterable[Column], prefix: str = "§key") -> GroupKeys:
    """Return the grouping by `columns`, whose key names are `prefix` and an index."""
    return GroupKeys(frozendict({f"{prefix}{i}": to_expr(c) for i, c in enumerate(columns)}))
