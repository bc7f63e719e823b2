"""The kernel that computes a lowered integer expression for each row."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.backends.llvm import jit
from polars_regmetrics._engine.backends.llvm.code_lowering import LoweredCode, get_physical_dtype
from polars_regmetrics._engine.backends.llvm.group_table import to_physical
from polars_regmetrics._engine.backends.llvm.lowering import Node
from polars_regmetrics._engine.backends.llvm.terms import TermEmitter, Value

_FIRST_PARAMETER = 1
_OPERATORS = frozendict(
    Plus="add i64 {}, {}",
    Minus="sub i64 {}, {}",
    Maximum="call i64 @llvm.smax.i64(i64 {}, i64 {})",
    Minimum="call i64 @llvm.smin.i64(i64 {}, i64 {})",
)


class _CodeEmitter(TermEmitter):
    """Even under a null, a node's data stays in its range, so a lookup is always in bounds."""

    def _load_parameter(self, node: Node, llvm_type: str) -> str:
        assert isinstance(node.payload, int)
        return self.builder.load_argument(_FIRST_PARAMETER + node.payload, llvm_type)

    def emit_integer(self, node: Node) -> Value:
        """Return `node` as an `i64`."""
        emit, builder = self.builder.emit_value, self.builder
        match node.operation:
            case "Integer":
                return Value(self._load_parameter(node, "i64"), "true")
            case "Column":
                assert isinstance(node.payload, int)
                layout = self.layouts[node.payload]
                data, is_valid = builder.load_row(node.payload, layout)
                return Value(
                    builder.widen_integer(
                        data, layout.element_type, is_signed=layout.dtype.is_signed_integer()
                    ),
                    is_valid,
                )
            case "Lookup":
                index, is_valid = self.emit_integer(node.operands[0])
                return Value(
                    builder.load_element(self._load_parameter(node, "ptr"), index, "i64"), is_valid
                )
            case "ShiftBits":
                data, is_valid = self.emit_float(node.operands[0])
                bits, shift = (
                    emit(f"bitcast double {data} to i64"),
                    self.emit_integer(node.operands[1]).data,
                )
                return Value(emit(f"lshr i64 {bits}, {shift}"), is_valid)
            case "Truncate":
                return self._emit_truncation(node)
            case "Bin":
                return self._emit_search(node)
        first, second = map(self.emit_integer, node.operands[-2:])
        if node.operation in _OPERATORS:
            data = emit(_OPERATORS[node.operation].format(first.data, second.data))
            return Value(data, self.emit_and(first.is_valid, second.is_valid))
        return self.emit_choice(node, first, second, "i64")

    def _emit_truncation(self, node: Node) -> Value:
        emit, (data, is_valid) = self.builder.emit_value, self.emit_float(node.operands[0])
        is_valid = self.emit_and(is_valid, emit(f"fcmp ord double {data}, 0.0"))
        for predicate, operand in zip(("oge", "ole"), node.operands[1:], strict=True):
            bound = emit(f"sitofp i64 {self.emit_integer(operand).data} to double")
            data = self.emit_select(emit(f"fcmp {predicate} double {data}, {bound}"), data, bound)
        return Value(emit(f"fptosi double {data} to i64"), is_valid)

    def _emit_search(self, node: Node) -> Value:
        """Return the number of edges up to the value. NaN is above every edge."""
        emit, (value, depth, edge_count) = self.builder.emit_value, node.operands
        is_float, index = value.kind == "float", "0"
        data, is_valid = self.emit_float(value) if is_float else self.emit_integer(value)
        llvm_type, comparison = ("double", "fcmp uge") if is_float else ("i64", "icmp sge")
        assert isinstance(depth.payload, int)
        for level in reversed(range(depth.payload)):
            probe = emit(f"add i64 {index}, {2**level - 1}")
            edge = self.builder.load_element(self._load_parameter(node, "ptr"), probe, llvm_type)
            is_above = emit(f"zext i1 {emit(f'{comparison} {llvm_type} {data}, {edge}')} to i64")
            index = emit(f"add i64 {index}, {emit(f'shl i64 {is_above}, {level}')}")
        return Value(
            emit(_OPERATORS["Minimum"].format(index, self.emit_integer(edge_count).data)), is_valid
        )


@lru_cache(maxsize=256)
def _build_kernel(
    root: Node, layouts: Sequence[jit.ColumnLayout], parameter_count: int, bit_count: int
) -> jit.Kernel:
    """Compile the kernel whose arguments are the output and the parameters. A null ends it."""
    builder = jit.LoopBuilder(_FIRST_PARAMETER + parameter_count)
    emit, element_type = builder.emit_value, f"i{bit_count}"
    data, is_valid = _CodeEmitter(builder, layouts, _FIRST_PARAMETER).emit_integer(root)
    builder.require_condition(is_valid, "%exit")
    data = data if bit_count == 64 else emit(f"trunc i64 {data} to {element_type}")
    address = emit(f"getelementptr {element_type}, ptr {builder.load_argument(0, 'ptr')}, i64 %row")
    builder.emit_lines(f"store {element_type} {data}, ptr {address}")
    return jit.compile_kernel(builder.build_module())


def allocate_codes(code: LoweredCode, row_count: int) -> Array:
    """Return an array for `write_codes`."""
    return np.empty(row_count, get_physical_dtype(code.dtype))


def write_codes(code: LoweredCode, frame: pl.DataFrame, output: Array) -> bool:
    """Write `code` of each row of `frame` into `output`. Return False if one is null."""
    assert output.flags.c_contiguous
    columns = [to_physical(frame.get_column(name)) for name in code.columns]
    layouts = tuple(jit.ColumnLayout(column.dtype, column.has_nulls()) for column in columns)
    buffers = jit.ColumnBuffers(columns, layouts, len(output))
    words = (jit.get_address(x) if x.ndim else int(x.view(np.uint64)) for x in code.arguments)
    arguments = np.array([jit.get_address(output), *words, *buffers.words], np.uint64)
    kernel = _build_kernel(code.root, layouts, len(code.arguments), 8 * output.itemsize)
    return kernel.run_rows(0, len(output), arguments) == len(output)


def to_series(code: LoweredCode, values: Array) -> pl.Series:
    """Return the `values` of `write_codes` with the dtype of `code`."""
    series = pl.Series(values)
    return series if series.dtype == code.dtype else series.cast(code.dtype)
