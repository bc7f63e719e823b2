"""Reads Polars' serialized form of an expression, which may change between releases.

Callers leave to Polars what they do not recognize, so a change costs speed and never correctness.
"""

import json
from typing import Any

import polars as pl

_CLIP_NAMES = frozendict({(True, False): "ClipMin", (False, True): "ClipMax"})


def parse_expr(expr: pl.Expr) -> Any:
    """Return the serialized form of `expr`. It has None for NaN and for both infinities."""
    return json.loads(expr.meta.serialize(format="json"))


def split_node(node: Any) -> tuple[str, list[Any]]:
    """Return the operation at the root of the serialized `node`, or "", and its operands.

    The operation of a literal is "float", "bool" or, if it takes its sibling's type, "untyped".
    """
    match node:
        case {"BinaryExpr": {"left": left, "op": str(name), "right": right}}:
            return name, [left, right]
        case {"Ternary": {"predicate": predicate, "truthy": truthy, "falsy": falsy}}:
            return "Ternary", [predicate, truthy, falsy]
        case {"Cast": {"expr": operand, "dtype": {"Literal": "Float64"}}}:
            return "Cast", [operand]
        case {"Literal": {"Dyn": {"Int": _} | {"Float": _}} | {"Scalar": {"Null": "Null"}}}:
            return "untyped", []
        case {"Literal": {"Scalar": {"Float64": _}}}:
            return "float", []
        case {"Literal": {"Scalar": {"Boolean": _}}}:
            return "bool", []
        case {
            "Function": {
                "input": [base, {"Literal": {"Dyn": {"Int": 2}}}],
                "function": {"Pow": "Generic"},
            }
        }:
            return "Multiply", [base, base]
        case {"Function": {"input": list(operands), "function": function}}:
            match function:
                case str(name) | {"Boolean": str(name)} | {"Pow": "Sqrt" as name}:
                    return name, operands
                case {"Clip": {"has_min": has_min, "has_max": has_max}}:
                    return _CLIP_NAMES.get((has_min, has_max), ""), operands
    return "", []
