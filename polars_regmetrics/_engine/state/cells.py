"""The columns of a saved state: for each cell of rows, sums of products of per-row terms."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import polars as pl

from polars_regmetrics._engine.planning.row_expr import RowExpr, ShiftedValue
from polars_regmetrics._engine.planning.specs import Maximum, Sum

ROWS = "§n"
FINGERPRINT = "§fingerprint"
FIRST_TICK = "§first tick"
STATUS_PREFIX, VALUE_PREFIX = "§status ", "§value "
SERIES_PREFIX, REPEAT_PREFIX = "§series ", "§repeat "
"""Before the name of a key whose labels are hashed."""
NULL, FINITE, ZERO, NON_FINITE = range(4)
"""The status of an input in a cell. All rows of a cell have the same."""

_NAN_STAND_IN = 1.2345e308
_MIXING_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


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
        names = (f"{index}c" if is_centered else str(index) for index, is_centered in parts)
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


def build_row_hash(*values: pl.Expr) -> pl.Expr:
    """Return 24 bits for each row from the Float64 `values`, whose sum is a cell's fingerprint.

    Polars' own hashes change between releases. The mixing is the finalizer of SplitMix64.
    """
    state: pl.Expr = pl.lit(0, pl.UInt64)
    for value in values:
        # Adding zero turns -0.0 into 0.0, and NaN has many bit patterns.
        number = (value + 0.0).fill_nan(_NAN_STAND_IN).fill_null(-_NAN_STAND_IN)
        state = state + number.reinterpret(dtype=pl.UInt64)
        for shift, factor in _MIXING_STEPS:
            state = state.xor(state // 2**shift) * pl.lit(factor, pl.UInt64)
    # A sum of 2^29 of these is exact in Float64.
    return (state // 2**40).cast(pl.Float64)
