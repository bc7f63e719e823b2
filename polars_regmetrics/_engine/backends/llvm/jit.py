"""Kernels: loops over a range of rows, written as LLVM IR and compiled for this processor.

A kernel is `kernel(start, stop, arguments)`, and returns the first row that it did not process.
`arguments` is an array of 64-bit words: its own, followed by `COLUMN_WORDS` for each column.
"""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import nanoarrow
import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._engine.backends.query import UnsupportedScanError

PREFETCH_DISTANCE = 40
COLUMN_WORDS = 4
"""The addresses of the values and of the validity bitmap, the offset, and a string's buffers."""

# By physical dtype: the Arrow format, and the LLVM type of an element.
_LAYOUTS: Mapping[object, tuple[str, str]] = {
    pl.Int8: ("c", "i8"),
    pl.UInt8: ("C", "i8"),
    pl.Int16: ("s", "i16"),
    pl.UInt16: ("S", "i16"),
    pl.Int32: ("i", "i32"),
    pl.UInt32: ("I", "i32"),
    pl.Int64: ("l", "i64"),
    pl.UInt64: ("L", "i64"),
    pl.Float32: ("f", "float"),
    pl.Float64: ("g", "double"),
    pl.Boolean: ("b", "i1"),
    pl.String: ("vu", "<2 x i64>"),
}
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_INTRINSICS = (
    "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
    *(f"declare double @llvm.{name}.f64(double)" for name in ("fabs", "sqrt")),
    *(f"declare i64 @llvm.{name}.i64(i64, i64)" for name in ("smax", "smin", "umin")),
)
_compile_lock = threading.Lock()


class ColumnLayout(NamedTuple):
    """What a kernel assumes of one column."""

    dtype: pl.DataType
    is_nullable: bool
    is_inline: bool = False
    """Whether all strings fit into their views."""

    @property
    def element_type(self) -> str:
        """The LLVM type of one value."""
        return _LAYOUTS[self.dtype.base_type()][1]


class ColumnBuffers:
    """The argument `words` of `columns`, whose memory this object keeps alive."""

    def __init__(
        self, columns: Sequence[pl.Series], layouts: Sequence[ColumnLayout], row_count: int
    ) -> None:
        self.words: list[int] = []
        self.has_text_buffers: list[bool] = []
        self._owners: list[Any] = []
        for column, layout in zip(columns, layouts, strict=True):
            array = next(iter(nanoarrow.c_array_stream(column.rechunk())))
            is_expected = array.schema.format == _LAYOUTS[layout.dtype.base_type()][0]
            if (
                not is_expected
                or array.length != row_count
                or (array.null_count and not layout.is_nullable)
            ):
                raise UnsupportedScanError
            validity, values, *data_buffers = array.buffers
            self._owners.append(array)
            # The last buffer of a string column only lists the sizes of the others.
            self.has_text_buffers.append(len(data_buffers) > 1)
            if layout.is_nullable and not validity:
                validity = self._keep_array(
                    np.full((array.offset + row_count) // 8 + 1, 255, np.uint8)
                )
            table = self._keep_array(np.array(data_buffers, np.uint64)) if data_buffers else 0
            self.words += (values, validity, array.offset, table)

    def _keep_array(self, array: Array) -> int:
        self._owners.append(array)
        return get_address(array)


def get_address(array: Array) -> int:
    """Return the address of the first element of `array`."""
    return int(array.ctypes.data)


def allocate_zeros(row_count: int, width: int, dtype: type = np.float64) -> Array:
    """Return a matrix of 8-byte zeros that starts on a cache line."""
    memory: Array = np.zeros(row_count * width + 8, dtype)
    start = -get_address(memory) % 64 // 8
    return memory[start : start + row_count * width].reshape(row_count, width)


class LoopBuilder:
    """Writes a kernel. Its loop's counter is `%row`, and it has `word_count` own arguments."""

    def __init__(self, word_count: int) -> None:
        self._word_count = word_count
        self._entry: dict[str, str] = {}
        self._registers: dict[str, str] = {}
        self._lines: list[str] = []
        self._counter = count()

    def emit_value(self, instruction: str) -> str:
        """Return the register of a pure `instruction`, which is emitted only once."""
        if instruction not in self._registers:
            self._registers[instruction] = register = f"%v{next(self._counter)}"
            self._lines.append(f"{register} = {instruction}")
        return self._registers[instruction]

    def emit_lines(self, *lines: str) -> None:
        """Append `lines` to the loop."""
        self._lines += lines

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Emit code that may not run, so that later code does not reuse its registers."""
        outer_registers = self._registers.copy()
        yield
        self._registers = outer_registers

    def require_condition(self, condition: str, other_label: str) -> None:
        """Continue where `condition` is true, and otherwise jump to `other_label`."""
        label = f"block{next(self._counter)}"
        self.emit_lines(f"br i1 {condition}, label %{label}, label {other_label}", f"{label}:")

    def emit_branches(
        self, condition: str, emit_true: Callable[[], str], emit_false: Callable[[], str]
    ) -> str:
        """Return the `i64` of whichever branch `condition` selects."""
        name, sources = f"branch{next(self._counter)}", []
        self.emit_lines(f"br i1 {condition}, label %{name}.0, label %{name}.1")
        for index, emit_branch in enumerate((emit_true, emit_false)):
            self.emit_lines(f"{name}.{index}:")
            with self.open_scope():
                sources.append(f"[{emit_branch()}, %{name}.{index}.end]")
            self.emit_lines(
                f"br label %{name}.{index}.end", f"{name}.{index}.end:", f"br label %{name}"
            )
        self.emit_lines(f"{name}:")
        return self.emit_value(f"phi i64 {', '.join(sources)}")

    def widen_integer(self, value: str, llvm_type: str, *, is_signed: bool = False) -> str:
        """Return `value` as an `i64`."""
        cast = "sext" if is_signed else "zext"
        return (
            value if llvm_type == "i64" else self.emit_value(f"{cast} {llvm_type} {value} to i64")
        )

    def load_id(self, argument: int, distance: int = 0) -> str:
        """Return the 32-bit id in the array `argument`, up to `distance` rows ahead."""
        row, emit = "%row", self.emit_value
        if distance:
            bounds = f"i64 {emit(f'add i64 %row, {distance}')}, i64 {emit('sub i64 %stop, 1')}"
            row = emit(f"call i64 @llvm.umin.i64({bounds})")
        return self.widen_integer(
            self.load_element(self.load_argument(argument, "ptr"), row, "i32"), "i32"
        )

    def store_id(self, argument: int, value: str) -> None:
        """Store the low 32 bits of `value` at the current row of the array `argument`."""
        ids, emit = self.load_argument(argument, "ptr"), self.emit_value
        address = emit(f"getelementptr i32, ptr {ids}, i64 %row")
        self.emit_lines(f"store i32 {emit(f'trunc i64 {value} to i32')}, ptr {address}")

    def prefetch_address(self, address: str) -> None:
        """Start to load the cache line at `address`."""
        self.emit_lines(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 3, i32 1)")

    def load_argument(self, index: int, llvm_type: str) -> str:
        """Return the argument word at `index`, which is loaded before the loop."""
        register = f"%argument{index}"
        self._entry[register] = (
            f"{register}.address = getelementptr i64, ptr %arguments, i64 {index}\n"
            f"{register} = load {llvm_type}, ptr {register}.address"
        )
        return register

    def load_element(self, base: str, index: str | int, llvm_type: str) -> str:
        """Return the element at `index` of the array at `base`, as it is when first loaded."""
        address = self.emit_value(f"getelementptr {llvm_type}, ptr {base}, i64 {index}")
        return self.emit_value(f"load {llvm_type}, ptr {address}, align 1")

    def load_column_word(self, column: int, word: int, llvm_type: str) -> str:
        """Return one of the `COLUMN_WORDS` of the column at index `column`."""
        return self.load_argument(self._word_count + COLUMN_WORDS * column + word, llvm_type)

    def get_position(self, column: int) -> str:
        """Return the current row's index in the buffers of the column at index `column`."""
        return self.emit_value(f"add i64 %row, {self.load_column_word(column, 2, 'i64')}")

    def _load_bit(self, column: int, word: int) -> str:
        position, bitmap = self.get_position(column), self.load_column_word(column, word, "ptr")
        byte = self.load_element(bitmap, self.emit_value(f"lshr i64 {position}, 3"), "i8")
        shift = self.emit_value(f"and i64 {position}, 7")
        bits = self.emit_value(f"zext i8 {byte} to i64")
        return self.emit_value(f"trunc i64 {self.emit_value(f'lshr i64 {bits}, {shift}')} to i1")

    def load_row(self, column: int, layout: ColumnLayout) -> tuple[str, str]:
        """Return the current row's value in the column at index `column`, and its validity."""
        is_valid = self._load_bit(column, 1) if layout.is_nullable else "true"
        if (element_type := layout.element_type) == "i1":
            return self._load_bit(column, 0), is_valid
        # The offset is added before the loop, which saves a register for each column.
        values, offset = (self.load_column_word(column, *word) for word in ((0, "ptr"), (2, "i64")))
        first = f"%first{column}"
        self._entry[first] = f"{first} = getelementptr {element_type}, ptr {values}, i64 {offset}"
        return self.load_element(first, "%row", element_type), is_valid

    def build_module(self, functions: Iterable[str] = ()) -> str:
        """Return the IR of the kernel and of `functions`. A branch to `%exit` ends it early."""
        return "\n".join(
            [
                "define i64 @kernel(i64 %start, i64 %stop, ptr %arguments) {",
                *("entry:", *self._entry.values(), "br label %head"),
                *("head:", "%row = phi i64 [%start, %entry], [%next, %latch]"),
                *(
                    "%has_row = icmp slt i64 %row, %stop",
                    "br i1 %has_row, label %body, label %exit",
                ),
                *("body:", *self._lines, "br label %latch"),
                *("latch:", "%next = add nsw i64 %row, 1", "br label %head"),
                *("exit:", "ret i64 %row", "}", *_INTRINSICS, *functions),
            ]
        )


class Kernel:
    """The machine code of the IR `module`. A call releases the GIL."""

    def __init__(self, module: str) -> None:
        with _compile_lock:
            target, cpu, features = _get_host_target()
            # An engine owns its target machine, and the code that it compiled.
            machine = target.create_target_machine(cpu=cpu, features=features, opt=2)
            parsed = llvm.parse_assembly(module)
            parsed.verify()
            self._engine = llvm.create_mcjit_compiler(parsed, machine)
            self._engine.finalize_object()
            self._function = _SIGNATURE(self._engine.get_function_address("kernel"))

    def run_rows(self, start: int, stop: int, arguments: Array) -> int:
        """Process the rows from `start` to before `stop`, and return the first that remains."""
        return int(self._function(start, stop, get_address(arguments)))


@cache
def _get_host_target() -> tuple[Any, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple(), llvm.get_host_cpu_name(), features


compile_kernel = lru_cache(maxsize=256)(Kernel)
