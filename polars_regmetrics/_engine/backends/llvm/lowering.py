"""From a query's Polars expressions to trees of the few operations that a kernel has.

Polars computes any subexpression that is not recognized.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import polars as pl

from polars_regmetrics._core.serialized import parse_expr, split_node
from polars_regmetrics._engine.backends.query import ScanQuery, UnsupportedScanError

type Kind = Literal["float", "bool", "narrow", "untyped"]
"""Float64; Boolean; an integer or Float32; or a literal that takes its sibling's type."""

_OPERATIONS: Mapping[str, tuple[str, int]] = frozendict(
    {
        **dict.fromkeys(("Plus", "Minus", "Multiply", "TrueDivide"), ("arithmetic", 2)),
        **dict.fromkeys(("Eq", "NotEq", "Lt", "LtEq", "Gt", "GtEq"), ("comparison", 2)),
        **dict.fromkeys(("EqValidity", "NotEqValidity"), ("comparison", 2)),
        **dict.fromkeys(("Abs", "Negate", "Sqrt"), ("arithmetic", 1)),
        **dict.fromkeys(("IsNan", "IsNotNan", "IsFinite", "IsInfinite"), ("comparison", 1)),
        **dict.fromkeys(("And", "Or"), ("logic", 2)),
        **dict.fromkeys(("IsNull", "IsNotNull"), ("nullness", 1)),
        **dict.fromkeys(("ClipMin", "ClipMax"), ("bound", 2)),
        "Not": ("logic", 1),
        "Cast": ("cast", 1),
        "FillNull": ("choice", 2),
        "Ternary": ("choice", 3),
    }
)


class Node(NamedTuple):
    """An `operation` on `operands`. A leaf's `payload` is an index, or a float in hexadecimal."""

    operation: str
    kind: Kind
    operands: tuple[Node, ...] = ()
    payload: int | str | None = None


@dataclass(frozen=True, eq=False)
class LoweredTerms:
    """The `sums` and `maxima` of a query, and the `columns` and `parameters` that they read."""

    sums: tuple[Node, ...]
    maxima: tuple[Node, ...]
    columns: tuple[str | pl.Expr, ...]
    """The name of a column of the frame, or an expression on the query's rows."""
    dtypes: tuple[pl.DataType, ...]
    parameters: tuple[str, ...]


def get_kind(dtype: pl.DataType) -> Kind | None:
    """Return the kind of a column of `dtype`, or None if a kernel cannot read it."""
    if dtype == pl.Float64:
        return "float"
    if dtype == pl.Boolean:
        return "bool"
    is_narrow = dtype == pl.Float32 or (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128))
    return "narrow" if is_narrow else None


def find_operands(expr: pl.Expr, serialized_operands: Sequence[Any]) -> list[pl.Expr] | None:
    """Return the operands of `expr` in the serialized order, or None if that is ambiguous."""
    children = [(parse_expr(x), x) for x in expr.meta.pop()]
    operands: list[pl.Expr] = []
    for serialized in serialized_operands:
        # JSON writes NaN and both infinities as null, so different operands can look alike.
        matches = {x.meta.serialize(): x for form, x in children if form == serialized}
        if len(matches) != 1:
            return None
        operands += matches.values()
    return operands


def _infer_kind(category: str, operands: Sequence[Node]) -> Kind | None:
    """Return the kind of an operation's result, or None unless Polars computes it in Float64."""
    kinds = [operand.kind for operand in operands]
    match category:
        case "arithmetic" | "comparison" if "float" in kinds:
            return "float" if category == "arithmetic" else "bool"
        case "bound" if kinds == ["float", "untyped"] and operands[1].operation == "Constant":
            return "float" if operands[1].payload not in (None, "nan") else None
        case "logic" if set(kinds) == {"bool"}:
            return "bool"
        case "nullness":
            return "bool"
        case "cast":
            return "float"
        case "choice" if kinds[:-2] in ([], ["bool"]):
            if "float" in kinds[-2:]:
                return "float"
            if kinds[-2] == kinds[-1] != "narrow":
                return kinds[-1]
    return None


class QueryLowerer:
    """Lowers expressions on the rows of `query`, and collects the `columns` that they read."""

    def __init__(self, query: ScanQuery, frame: pl.DataFrame) -> None:
        self.query, self._schema = query, frame.schema
        self.empty_rows = query.select_rows(frame.clear())
        self.columns: dict[str | bytes, tuple[str | pl.Expr, pl.DataType]] = {}
        self.parameters: list[str] = []
        self._nodes: dict[tuple[bytes, bool], Node | None] = {}

    def lower_terms(self) -> LoweredTerms:
        """Lower the sums and the maxima."""
        query = self.query
        sums, maxima = (
            tuple(map(self._lower_rows, x.values())) for x in (query.sums, query.maxima)
        )
        # An operand's column is not read if the operation itself was left to Polars.
        indices: dict[int | str | None, int] = {}

        def renumber_columns(node: Node) -> Node:
            if node.operation == "Column":
                return node._replace(payload=indices.setdefault(node.payload, len(indices)))
            return node._replace(operands=tuple(map(renumber_columns, node.operands)))

        sums, maxima = (tuple(map(renumber_columns, nodes)) for nodes in (sums, maxima))
        by_index = dict[int | str | None, Any](enumerate(self.columns.values()))
        used = [by_index[index] for index in indices]
        columns, dtypes = tuple(pair[0] for pair in used), tuple(pair[1] for pair in used)
        return LoweredTerms(sums, maxima, columns, dtypes, tuple(self.parameters))

    def add_column(self, source: str | pl.Expr, dtype: pl.DataType) -> Node | None:
        """Return the node that reads `source`, or None if a kernel cannot read `dtype`."""
        if (kind := get_kind(dtype)) is None:
            return None
        key = source if isinstance(source, str) else source.meta.serialize()
        self.columns.setdefault(key, (source, dtype))
        return Node("Column", kind, payload=list(self.columns).index(key))

    def _lower_rows(self, expr: pl.Expr) -> Node:
        """Lower a term on the query's rows."""
        if (node := self.lower_expr(expr, is_input=False)) is None:
            raise UnsupportedScanError
        return node

    def lower_expr(self, expr: pl.Expr, *, is_input: bool) -> Node | None:
        """Lower `expr`, which reads the frame's columns if `is_input`, and else the query's."""
        if (key := (expr.meta.serialize(), is_input)) not in self._nodes:
            self._nodes[key] = self._lower_new_expr(expr, is_input=is_input)
        return self._nodes[key]

    def _lower_new_expr(self, expr: pl.Expr, *, is_input: bool) -> Node | None:
        if not expr.meta.is_column():
            node = self._lower_operation(expr, is_input=is_input)
        elif is_input:
            name = expr.meta.output_name()
            node = self.add_column(name, self._schema[name]) if name in self._schema else None
        else:
            node = self._lower_reference(expr.meta.output_name())
        if node is not None or is_input:
            return node
        return self.add_column(expr, self.empty_rows.select(expr).collect_schema().dtypes()[0])

    def _lower_reference(self, name: str) -> Node | None:
        if name in self.query.derived:
            return None
        if name in self.query.constants:
            self.parameters += [name] * (name not in self.parameters)
            return Node("Parameter", "float", payload=self.parameters.index(name))
        return self.lower_expr(self.query.inputs[name], is_input=True)

    def _lower_operation(self, expr: pl.Expr, *, is_input: bool) -> Node | None:
        name, serialized_operands = split_node(parse_expr(expr))
        if name == "untyped" or name == "float" or name == "bool":
            value = pl.select(expr).item()
            return Node("Constant", name, payload=None if value is None else float(value).hex())  # type: ignore[arg-type]
        category, operand_count = _OPERATIONS.get(name, ("", -1))
        if operand_count != len(serialized_operands):
            return None
        lowered = (
            self.lower_expr(x, is_input=is_input)
            for x in find_operands(expr, serialized_operands) or ()
        )
        operands = tuple(node for node in lowered if node is not None)
        if len(operands) != operand_count or (kind := _infer_kind(category, operands)) is None:
            return None
        return Node(name, kind, operands)


def lower_terms(query: ScanQuery, frame: pl.DataFrame) -> LoweredTerms:
    """Lower the sums and maxima of `query`, whose inputs read a `frame` with this schema."""
    return QueryLowerer(query, frame).lower_terms()
