"""From the expressions of bins, buckets and periods to trees of integer operations.

Each node has a known range. An operation that could overflow its dtype or index outside its table
is not lowered, so a kernel needs no such check. Constants and tables become arguments, so that one
kernel serves all data.
"""

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.serialized import parse_expr
from polars_regmetrics._engine.backends.llvm.lowering import Node, QueryLowerer, find_operands
from polars_regmetrics._engine.backends.query import ScanQuery, UnsupportedScanError


@dataclass(frozen=True, eq=False)
class LoweredCode:
    """An integer expression of `dtype` on the frame's `columns`."""

    root: Node
    dtype: pl.DataType
    columns: tuple[str, ...]
    arguments: tuple[Array, ...]
    """For each parameter, a scalar or a table, with 8-byte elements."""


class _Bounded(NamedTuple):
    node: Node
    low: int
    high: int


def get_physical_dtype(dtype: pl.DataType) -> np.dtype[Any]:
    """Return the NumPy integer type that stores `dtype`, or raise UnsupportedScanError."""
    physical = pl.Series(dtype=dtype).to_physical().dtype
    if not physical.is_integer() or physical in (pl.Int128, pl.UInt128, pl.UInt64):
        raise UnsupportedScanError
    return np.dtype(str(physical).lower())


class _CodeLowerer(QueryLowerer):
    def __init__(self, query: ScanQuery, frame: pl.DataFrame) -> None:
        super().__init__(query, frame)
        self._empty_frame = frame.clear().lazy()
        self._arguments: list[Array] = []

    def lower_code(self, expr: pl.Expr) -> LoweredCode:
        root = self._lower_integer(expr, is_input=False).node
        names = [source for source, _ in self.columns.values() if isinstance(source, str)]
        if len(names) < len(self.columns) or self.parameters or not names:
            raise UnsupportedScanError
        dtype = self._get_dtype(expr, is_input=False)
        return LoweredCode(root, dtype, tuple(names), tuple(self._arguments))

    def _get_dtype(self, expr: pl.Expr, *, is_input: bool) -> pl.DataType:
        rows = self._empty_frame if is_input else self.empty_rows
        return rows.select(expr).collect_schema().dtypes()[0]

    def _add_argument(self, value: Array) -> int:
        self._arguments.append(value)
        return len(self._arguments) - 1

    def _add_integer(self, value: int) -> _Bounded:
        return _Bounded(
            Node("Integer", "narrow", payload=self._add_argument(np.array(value, np.int64))),
            value,
            value,
        )

    def _extract_constants(self, node: Node) -> Node:
        if node.operation == "Constant" and node.kind != "bool" and node.payload is not None:
            value = np.array(float.fromhex(str(node.payload)))
            return Node("Parameter", node.kind, payload=self._add_argument(value))
        return node._replace(operands=tuple(map(self._extract_constants, node.operands)))

    def _lower_other(self, expr: pl.Expr, kind: str, *, is_input: bool) -> Node:
        if (node := self.lower_expr(expr, is_input=is_input)) is None or node.kind != kind:
            raise UnsupportedScanError
        return self._extract_constants(node)

    def _lower_integer(self, expr: pl.Expr, *, is_input: bool) -> _Bounded:
        if expr.meta.is_column() and not is_input:
            if (
                name := expr.meta.output_name()
            ) not in self.query.inputs or name in self.query.derived:
                raise UnsupportedScanError
            return self._lower_integer(self.query.inputs[name], is_input=True)
        match parse_expr(expr):
            case {"Literal": {"Dyn": {"Int": int(value)}}} if abs(value) < 2**63:
                return self._add_integer(value)
            case {
                "BinaryExpr": {
                    "left": {"Function": {"function": {"Reinterpret": [None, "UInt64"]}}} as left,
                    "op": "FloorDivide",
                    "right": {"Literal": {"Dyn": {"Int": int(divisor)}}},
                }
            } if divisor > 1 and divisor.bit_count() == 1:
                (value_expr,) = _require_operands(expr, left)[0].meta.pop()
                operands = (
                    self._lower_other(value_expr, "float", is_input=is_input),
                    self._add_integer(divisor.bit_length() - 1).node,
                )
                return _Bounded(Node("ShiftBits", "narrow", operands), 0, (2**64 - 1) // divisor)
        dtype = get_physical_dtype(polars_dtype := self._get_dtype(expr, is_input=is_input))
        limits = np.iinfo(dtype)
        if expr.meta.is_column():
            name = expr.meta.output_name()
            column = self.add_column(name, pl.Series(np.zeros(0, dtype)).dtype)
            assert column is not None
            return _Bounded(column, limits.min, limits.max)
        if not (
            polars_dtype.is_integer() or (polars_dtype == pl.Date and "Cast" in parse_expr(expr))
        ):
            raise UnsupportedScanError
        result = self._lower_operation_on_integers(expr, is_input=is_input)
        if result.low < limits.min or result.high > limits.max:
            raise UnsupportedScanError
        return result

    def _lower_operation_on_integers(self, expr: pl.Expr, *, is_input: bool) -> _Bounded:
        def lower_operands(*serialized: Any) -> list[_Bounded]:
            return [
                self._lower_integer(x, is_input=is_input)
                for x in _require_operands(expr, *serialized)
            ]

        def build_node(name: str, *operands: _Bounded) -> Node:
            return Node(name, "narrow", tuple(operand.node for operand in operands))

        match parse_expr(expr):
            case {"Function": {"input": [operand], "function": "ToPhysical"}}:
                return lower_operands(operand)[0]
            case {"Cast": {"expr": operand, "dtype": {"Literal": str()}, "options": options}}:
                return self._lower_cast(
                    _require_operands(expr, operand)[0], options, is_input=is_input
                )
            case {"BinaryExpr": {"left": left, "op": "Plus" | "Minus" as name, "right": right}}:
                if not all(
                    self._get_dtype(x, is_input=is_input).is_integer() for x in expr.meta.pop()
                ):
                    raise UnsupportedScanError
                a, b = lower_operands(left, right)
                low, high = (b.low, b.high) if name == "Plus" else (-b.high, -b.low)
                return _Bounded(build_node(name, a, b), a.low + low, a.high + high)
            case {"Function": {"input": list(inputs), "function": {"Clip": {"has_min": has_min}}}}:
                result, *bounds = lower_operands(*inputs)
                for index, bound in enumerate(bounds):
                    name, limit = ("Maximum", max) if has_min and not index else ("Minimum", min)
                    if bound.node.operation != "Integer":
                        raise UnsupportedScanError
                    result = _Bounded(
                        build_node(name, result, bound),
                        limit(result.low, bound.low),
                        limit(result.high, bound.low),
                    )
                return result
            case {"Function": {"input": [first, second], "function": "FillNull"}}:
                a, b = lower_operands(first, second)
                return _Bounded(
                    build_node("FillNull", a, b), min(a.low, b.low), max(a.high, b.high)
                )
            case {"Ternary": {"predicate": predicate, "truthy": first, "falsy": second}}:
                condition = self._lower_other(
                    _require_operands(expr, predicate)[0], "bool", is_input=is_input
                )
                a, b = lower_operands(first, second)
                return _Bounded(
                    Node("Ternary", "narrow", (condition, a.node, b.node)),
                    min(a.low, b.low),
                    max(a.high, b.high),
                )
            case {
                "Gather": {
                    "expr": {"Literal": {"Series": _}} as table,
                    "idx": index,
                    "returns_scalar": False,
                }
            }:
                return self._lower_lookup(
                    pl.select(_require_operands(expr, table)).to_series(), *lower_operands(index)
                )
            case {
                "Function": {
                    "input": [{"Literal": {"Scalar": {"List": _}}} as table, index],
                    "function": {"ListExpr": {"Get": _}},
                }
            }:
                return self._lower_lookup(
                    pl.select(_require_operands(expr, table)).item(), *lower_operands(index)
                )
            case {
                "Function": {
                    "input": [operand],
                    "function": {
                        "Bin": {
                            "method": {
                                "Intervals": {"spec": {"Breaks": list(data)}, "right_closed": False}
                            },
                            "labels": None,
                            "include_intervals": False,
                        }
                    },
                }
            }:
                edges = pl.read_ipc_stream(io.BytesIO(bytes(data))).to_series()
                return self._lower_bins(
                    _require_operands(expr, operand)[0], edges, is_input=is_input
                )
        raise UnsupportedScanError

    def _lower_cast(self, operand: pl.Expr, options: str, *, is_input: bool) -> _Bounded:
        dtype = self._get_dtype(operand, is_input=is_input)
        if dtype.is_integer():
            return self._lower_integer(operand, is_input=is_input)
        match parse_expr(operand):
            case {
                "Function": {
                    "input": [
                        value,
                        {"Literal": {"Dyn": {"Int": int(low)}}},
                        {"Literal": {"Dyn": {"Int": int(high)}}},
                    ],
                    "function": {"Clip": _},
                }
            } if options == "NonStrict" and -(2**31) <= low <= high < 2**31:
                node = self._lower_other(
                    _require_operands(operand, value)[0], "float", is_input=is_input
                )
                bounds = (self._add_integer(bound).node for bound in (low, high))
                return _Bounded(Node("Truncate", "narrow", (node, *bounds)), low, high)
        raise UnsupportedScanError

    def _lower_lookup(self, table: pl.Series, index: _Bounded) -> _Bounded:
        if (
            not table.dtype.is_integer()
            or table.has_nulls()
            or index.low < 0
            or index.high >= len(table)
        ):
            raise UnsupportedScanError
        values = table.to_numpy().astype(np.int64)
        node = Node("Lookup", "narrow", (index.node,), self._add_argument(values))
        return _Bounded(node, int(values.min()), int(values.max()))

    def _lower_bins(self, operand: pl.Expr, edges: pl.Series, *, is_input: bool) -> _Bounded:
        dtype = self._get_dtype(operand, is_input=is_input)
        if (
            dtype != edges.dtype
            or not len(edges)
            or not (dtype.is_integer() or dtype == pl.Float64)
        ):
            raise UnsupportedScanError
        if dtype == pl.Float64:
            value, table = self._lower_other(operand, "float", is_input=is_input), edges.to_numpy()
        else:
            value, table = (
                self._lower_integer(operand, is_input=is_input).node,
                edges.to_numpy().astype(np.int64),
            )
        # A binary search reads 2 ** depth - 1 edges. A result in the padding is clipped.
        depth = len(edges).bit_length()
        padded = np.pad(table, (0, 2**depth - len(table)), mode="edge")
        operands = (
            value,
            Node("Depth", "narrow", payload=depth),
            self._add_integer(len(edges)).node,
        )
        return _Bounded(Node("Bin", "narrow", operands, self._add_argument(padded)), 0, len(edges))


def _require_operands(expr: pl.Expr, *serialized: Any) -> list[pl.Expr]:
    if (operands := find_operands(expr, serialized)) is None:
        raise UnsupportedScanError
    return operands


def lower_code(query: ScanQuery, frame: pl.DataFrame, expr: pl.Expr) -> LoweredCode | None:
    """Lower `expr` on the rows of `query`, or return None if a part of it is not supported."""
    try:
        return _CodeLowerer(query, frame).lower_code(expr)
    except UnsupportedScanError, pl.exceptions.PolarsError, ImportError:
        return None
