"""The columns of a saved state: for each cell of rows, sums of products of per-row terms."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

from polars_regmetrics._planner.row_expr import RowExpr, ShiftedValue
from polars_regmetrics._planner.specs import Maximum, Sum

ROWS = "§n"
STATUS_PREFIX = "§status "
NULL, FINITE, ZERO, NON_FINITE = range(4)
"""The status of an input in a cell. All rows of a cell have the same."""


class Factor(NamedTuple):
    """A per-row term, by its key. If `is_centered`, less its shift in each cell."""

    key: str
    is_centered: bool = False


@dataclass(frozen=True)
class Product:
    """The sum or the maximum of the product of `factors` over a cell's rows."""

    reducer: Literal["sum", "max"]
    factors: tuple[Factor, ...]

    def format_name(self, indices: Mapping[str, int]) -> str | None:
        """Return the name of its column, given the terms' `indices`, or None if one has none."""
        if not all(factor.key in indices for factor in self.factors):
            return None
        parts = sorted((indices[key], is_centered) for key, is_centered in self.factors)
        names = (f"{index}{'c' * is_centered}" for index, is_centered in parts)
        return " ".join([f"§{self.reducer}", *names]) if parts else ROWS

    def iterate_expansion(self) -> Iterator[tuple[Product, list[str]]]:
        """Yield each product without some centered factors, and the keys of those.

        Under other shifts, the sum is that of each, times the changes in the omitted shifts.
        """
        centered = [index for index, factor in enumerate(self.factors) if factor.is_centered]
        for count in range(len(centered) + 1):
            for omitted in combinations(centered, count):
                rest = tuple(x for index, x in enumerate(self.factors) if index not in omitted)
                yield Product(self.reducer, rest), [self.factors[index].key for index in omitted]


def format_shift_name(index: int) -> str:
    """Return the name of the column with each cell's shift of the term at `index`."""
    return f"§shift {index}"


def to_factor(node: RowExpr) -> Factor:
    """Return the term that `node` computes."""
    return (
        Factor(node.shift.value.key, True) if isinstance(node, ShiftedValue) else Factor(node.key)
    )


def to_product(spec: Sum | Maximum, term_keys: Collection[str]) -> Product:
    """Return the part of `spec` that consists of the terms in `term_keys`."""
    factors = (factor for factor in map(to_factor, spec.term.nodes) if factor.key in term_keys)
    return Product("sum" if isinstance(spec, Sum) else "max", tuple(sorted(factors)))
