"""Emits the IR that computes a lowered term on one row."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from polars_regmetrics._engine.backends.llvm import jit
from polars_regmetrics._engine.backends.llvm.lowering import Node

_ARITHMETIC = frozendict(Plus="fadd", Minus="fsub", Multiply="fmul", TrueDivide="fdiv")
_INTRINSICS = frozendict(Abs="llvm.fabs.f64", Sqrt="llvm.sqrt.f64")


def _format_float(value: float) -> str:
    return f"0x{struct.pack('>d', value).hex().upper()}"


ZERO, ONE, INFINITY, NEGATIVE_INFINITY = map(_format_float, (0, 1, math.inf, -math.inf))


class Value(NamedTuple):
    """Two registers or constants: the value, and whether it is not null."""

    data: str
    is_valid: str


class TermEmitter:
    """Emits nodes without branches, by Polars' rules for null and NaN."""

    def __init__(
        self, builder: jit.LoopBuilder, layouts: Sequence[jit.ColumnLayout], first_parameter: int
    ) -> None:
        self._first_parameter = first_parameter
        self.builder, self.layouts, self._emit = builder, layouts, builder.emit_value

    def emit_select(
        self, condition: str, first: str, second: str, llvm_type: str = "double"
    ) -> str:
        if condition in ("true", "false") or first == second:
            return second if condition == "false" else first
        return self._emit(f"select i1 {condition}, {llvm_type} {first}, {llvm_type} {second}")

    def emit_and(self, first: str, second: str) -> str:
        if "true" in (first, second) or first == second:
            return second if first == "true" else first
        return "false" if "false" in (first, second) else self._emit(f"and i1 {first}, {second}")

    def _emit_not(self, operand: str) -> str:
        return {"true": "false", "false": "true"}.get(operand) or self._emit(
            f"xor i1 {operand}, true"
        )

    def _emit_or(self, first: str, second: str) -> str:
        return self._emit_not(self.emit_and(self._emit_not(first), self._emit_not(second)))

    def _emit_comparison(self, name: str, left: str, right: str) -> str:
        """In Polars, NaN equals itself and exceeds every number."""
        if name in ("Gt", "GtEq"):
            return self._emit_comparison(name.replace("G", "L"), right, left)
        if name == "Lt":
            return self._emit_not(self._emit_comparison("LtEq", right, left))
        if name == "NotEq":
            return self._emit_not(self._emit_comparison("Eq", left, right))
        is_left_nan, is_right_nan = (self._emit(f"fcmp uno double {x}, 0.0") for x in (left, right))
        if name == "LtEq":
            return self._emit_or(self._emit(f"fcmp ole double {left}, {right}"), is_right_nan)
        is_equal = self._emit(f"fcmp oeq double {left}, {right}")
        return self._emit_or(is_equal, self.emit_and(is_left_nan, is_right_nan))

    def _emit_leaf(self, node: Node) -> Value:
        if node.operation == "Constant":
            value = float.fromhex(str(node.payload or 0))
            data = str(bool(value)).lower() if node.kind == "bool" else _format_float(value)
            return Value(data, str(node.payload is not None).lower())
        assert isinstance(node.payload, int)
        if node.operation == "Parameter":
            return Value(
                self.builder.load_argument(self._first_parameter + node.payload, "double"), "true"
            )
        layout = self.layouts[node.payload]
        data, is_valid = self.builder.load_row(node.payload, layout)
        if node.kind == "narrow":
            integer_cast = "sitofp" if layout.dtype.is_signed_integer() else "uitofp"
            cast = "fpext" if layout.dtype.is_float() else integer_cast
            data = self._emit(f"{cast} {layout.element_type} {data} to double")
        return Value(data, is_valid)

    def emit_float(self, node: Node) -> Value:
        """Return `node` as a `double`."""
        data, is_valid = self._emit_node(node)
        return Value(self.emit_select(data, ONE, ZERO) if node.kind == "bool" else data, is_valid)

    def emit_choice(self, node: Node, first: Value, second: Value, llvm_type: str) -> Value:
        """Return the Ternary or the FillNull `node`, given its last two operands."""
        is_ternary = node.operation == "Ternary"
        condition = (
            self.emit_and(*self._emit_node(node.operands[0])) if is_ternary else first.is_valid
        )
        return Value(
            self.emit_select(condition, first.data, second.data, llvm_type),
            self.emit_select(condition, first.is_valid, second.is_valid, "i1"),
        )

    def _emit_logic(self, node: Node) -> Value:
        """One known operand can decide the result, whether or not the other is null."""
        left, right = map(self._emit_node, node.operands)
        is_and = node.operation == "And"
        is_valid = self.emit_and(left.is_valid, right.is_valid)
        for data, is_known in (left, right):
            is_decisive = self.emit_and(is_known, self._emit_not(data) if is_and else data)
            is_valid = self._emit_or(is_valid, is_decisive)
        return Value((self.emit_and if is_and else self._emit_or)(left.data, right.data), is_valid)

    def _emit_node(self, node: Node) -> Value:
        match node.operation:
            case "Constant" | "Parameter" | "Column":
                return self._emit_leaf(node)
            case "Ternary" | "FillNull":
                emit_branch = self._emit_node if node.kind == "bool" else self.emit_float
                first, second = map(emit_branch, node.operands[-2:])
                return self.emit_choice(
                    node, first, second, "i1" if node.kind == "bool" else "double"
                )
            case "And" | "Or":
                return self._emit_logic(node)
            case "Not":
                data, is_valid = self._emit_node(node.operands[0])
                return Value(self._emit_not(data), is_valid)
            case "IsNull" | "IsNotNull" as name:
                is_valid = self._emit_node(node.operands[0]).is_valid
                return Value(self._emit_not(is_valid) if name == "IsNull" else is_valid, "true")
        first, last = self.emit_float(node.operands[0]), self.emit_float(node.operands[-1])
        is_valid = self.emit_and(first.is_valid, last.is_valid)
        if not node.operation.endswith("Validity"):
            return Value(
                self._emit_float_operation(node.operation, first.data, last.data), is_valid
            )
        are_null = self._emit_not(self._emit_or(first.is_valid, last.is_valid))
        is_equal = self.emit_and(is_valid, self._emit_comparison("Eq", first.data, last.data))
        is_equal = self._emit_or(is_equal, are_null)
        return Value(
            is_equal if node.operation == "EqValidity" else self._emit_not(is_equal), "true"
        )

    def _emit_float_operation(self, name: str, x: str, y: str) -> str:
        if name in _ARITHMETIC:
            return self._emit(f"{_ARITHMETIC[name]} double {x}, {y}")
        if name in _INTRINSICS:
            return self._emit(f"call double @{_INTRINSICS[name]}(double {x})")
        match name:
            case "Cast":
                return x
            case "Negate":
                return self._emit(f"fneg double {x}")
            case "IsNan" | "IsNotNan":
                return self._emit(f"fcmp {'uno' if name == 'IsNan' else 'ord'} double {x}, 0.0")
            case "IsFinite" | "IsInfinite":
                magnitude = self._emit_float_operation("Abs", x, x)
                predicate = "olt" if name == "IsFinite" else "oeq"
                return self._emit(f"fcmp {predicate} double {magnitude}, {INFINITY}")
            case "ClipMin" | "ClipMax":
                predicate = "olt" if name == "ClipMin" else "ogt"
                return self.emit_select(self._emit(f"fcmp {predicate} double {x}, {y}"), y, x)
        return self._emit_comparison(name, x, y)

    def emit_term(self, node: Node, identity: str) -> str:
        """Return the `double` of `node`, or `identity` where it is null."""
        data, is_valid = self.emit_float(node)
        return self.emit_select(is_valid, data, identity)
