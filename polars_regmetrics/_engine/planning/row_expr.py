"""Immutable per-row expressions. Equal expressions have equal keys, so requests share them."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from polars_regmetrics._core.validity import is_present


def compute_key(*parts: object) -> str:
    """Return a column name that is a digest of `parts`."""
    digest = hashlib.blake2b(digest_size=10)
    for part in parts:
        if isinstance(part, pl.Expr):
            try:
                part = part.meta.serialize()
            except pl.exceptions.PolarsError, ImportError:
                # A Python function that cannot be pickled gets a unique key.
                part = os.urandom(32)
        digest.update(part if isinstance(part, bytes) else f"{part!r},".encode())
    return f"§{digest.hexdigest()}"


@dataclass(frozen=True, eq=False)
class Node:
    """A column of rows or of groups, named `key`, that is computed from its `dependencies`."""

    key: str
    dependencies: tuple[Node, ...]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.key == other.key

    @cached_property
    def column(self) -> pl.Expr:
        """A reference to the node's column."""
        return pl.col(self.key)

    @cached_property
    def leaves(self) -> tuple[Node, ...]:
        """The input columns and per-group values that the node reads, directly or per row."""
        nested = (
            node.leaves if isinstance(node, RowExpr) else [node] for node in self.dependencies
        )
        return tuple(dict.fromkeys(leaf for leaves in nested for leaf in leaves))

    @cached_property
    def is_cacheable(self) -> bool:
        """Whether a cache may keep the node. A user's expression can hold a Series of any size."""
        if isinstance(self, InputColumn):
            return bool(self.source_names)
        return all(node.is_cacheable for node in self.dependencies)


@dataclass(frozen=True, eq=False)
class InputColumn(Node):
    """An expression on the user's columns. All other nodes refer only to keys."""

    expr: pl.Expr
    source_names: tuple[str, ...] = ()
    """If known, the columns whose nulls are exactly this column's nulls."""
    operands: frozenset[InputColumn] = frozenset()
    """For an error, the actual and the prediction."""

    @cached_property
    def null_mask(self) -> NullMask:
        """The condition that the column is not null."""
        return NullMask(compute_key("mask", self.key), (self,), is_present(self.column), self)


@dataclass(frozen=True, eq=False)
class RowExpr(Node):
    """A value or a condition for each row."""

    expr: pl.Expr


@dataclass(frozen=True, eq=False)
class NullMask(RowExpr):
    """Whether `input_column` is not null. The executor drops it for a column without nulls."""

    input_column: InputColumn


@dataclass(frozen=True, eq=False)
class Shift(Node):
    """A constant that the executor chooses near the mean of `value`, possibly per group."""

    value: RowExpr


@dataclass(frozen=True, eq=False)
class ShiftedValue(RowExpr):
    """A value minus its `shift`, whose powers can be summed without catastrophic cancellation."""

    shift: Shift


def build_input(expr: pl.Expr) -> InputColumn:
    """Return an input column for any `expr` on the user's columns."""
    return InputColumn(compute_key("input", expr), (), expr)


def build_row_expr(expr: pl.Expr, dependencies: Iterable[Node]) -> RowExpr:
    """Return a node for `expr`, which reads the columns of `dependencies`."""
    return RowExpr(compute_key("row", expr), tuple(dependencies), expr)
