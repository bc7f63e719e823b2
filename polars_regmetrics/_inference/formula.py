"""A formula over sums and its gradient, in NumPy, since a call into Polars costs about 0.2 ms."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import cache_by_identity
from polars_regmetrics._core.serialized import parse_expr, split_node

type Sums = Mapping[str, Array]

RELATIVE_STEP = 1e-6
_MAX_VALUES_PER_CALL = 50_000


def _is_at_most(x: Array, y: Array) -> Any:
    """Compare as Polars does: NaN equals NaN, and is above every number."""
    return (x <= y) | np.isnan(y)


def _is_equal(x: Array, y: Array) -> Any:
    return _is_at_most(x, y) & _is_at_most(y, x)


# By operation and operand count. Each result is null wherever an operand is.
_FUNCTIONS: Mapping[tuple[str, int], Callable[..., Any]] = frozendict(
    {
        ("Plus", 2): partial(np.add, dtype=float),
        ("Minus", 2): partial(np.subtract, dtype=float),
        ("Multiply", 2): partial(np.multiply, dtype=float),
        ("TrueDivide", 2): np.divide,
        ("Negate", 1): np.negative,
        ("Abs", 1): np.abs,
        ("Sqrt", 1): np.sqrt,
        ("Log", 2): lambda x, base: np.log(x) / np.log(base),
        ("Cast", 1): partial(np.asarray, dtype=float),
        ("IsNan", 1): np.isnan,
        ("Eq", 2): _is_equal,
        ("LtEq", 2): _is_at_most,
        ("Gt", 2): lambda x, y: ~_is_at_most(x, y),
    }
)
# The partial derivatives by each operand, from the result and the operands.
_DERIVATIVES: Mapping[str, Callable[..., tuple[Any, ...]]] = frozendict(
    Plus=lambda *_: (1, 1),
    Minus=lambda *_: (1, -1),
    Multiply=lambda _, x, y: (y, x),
    TrueDivide=lambda result, _, y: (1 / y, -result / y),
    Negate=lambda *_: (-1,),
    Abs=lambda _, x: (np.sign(x),),
    Sqrt=lambda result, _: (0.5 / result,),
    Log=lambda result, x, base: (1 / (x * np.log(base)), -result / (base * np.log(base))),
    Cast=lambda *_: (1,),
)


class _Step(NamedTuple):
    """An `operation` on the results of the earlier steps at `operands`."""

    operation: str
    operands: tuple[int, ...] = ()
    payload: str = ""
    """A column's name, or a constant in hexadecimal."""


class _UnsupportedFormulaError(Exception):
    pass


def _add_steps(node: Any, steps: dict[_Step, int]) -> int:
    """Add the missing `steps` of the serialized `node`, and return the index of its result."""
    match node:
        case {"Column": str(name)}:
            step = _Step("Column", payload=name)
        case {"Literal": {"Scalar": {"Null": "Null"}}}:
            step = _Step("Null")
        case {"Literal": {"Dyn": {"Int": value} | {"Float": value}}}:
            step = _Step("Constant", payload=float(math.nan if value is None else value).hex())
        case _:
            operation, operands = split_node(node)
            if (operation, len(operands)) not in (
                *(("Ternary", 3), ("Replace", 3), ("IsNotNull", 1)),
                *_FUNCTIONS,
            ):
                raise _UnsupportedFormulaError
            step = _Step(operation, tuple(_add_steps(operand, steps) for operand in operands))
    return steps.setdefault(step, len(steps))


def _has_infinite_literal(expr: pl.Expr) -> bool:
    if operands := expr.meta.pop():
        return any(map(_has_infinite_literal, operands))
    return expr.meta.is_literal() and any(expr.meta.eq(pl.lit(x)) for x in (math.inf, -math.inf))


@cache_by_identity
def _compile_formula(formula: pl.Expr) -> list[_Step] | None:
    """Return the steps of `formula`, or None if Polars must evaluate it."""
    steps: dict[_Step, int] = {}
    try:
        _add_steps(parse_expr(formula), steps)
    except _UnsupportedFormulaError, pl.exceptions.PolarsError, ImportError:
        return None
    # An infinity is serialized as NaN is.
    is_ambiguous = _Step("Constant", payload="nan") in steps and _has_infinite_literal(formula)
    return None if is_ambiguous or not formula.meta.root_names() else list(steps)


@ignore_float_errors
def _run_steps(steps: list[_Step], sums: Sums) -> tuple[Array, list[Any], dict[int, Any]]:
    """Return the result, each step's value, and where each choice took its first alternative."""
    choices = {}
    values: list[Any] = []
    masks: list[Any] = []  # Where each value is not null, or True for everywhere.
    for operation, operands, payload in steps:
        data, valid = [values[i] for i in operands], [masks[i] for i in operands]
        value: Any
        mask: Any = True
        match operation:
            case "Column":
                value = sums[payload]
            case "Constant":
                value = np.float64.fromhex(payload)
            case "Null":
                value, mask = np.float64(math.nan), np.False_
            case "IsNotNull":
                value = np.broadcast_to(valid[0], np.shape(data[0]))
            case "Ternary" | "Replace":
                if operation == "Ternary":
                    condition, chosen = np.logical_and(data[0], valid[0]), (1, 2)
                else:
                    is_match = _is_equal(*data[:2]) & valid[0] & valid[1]
                    condition, chosen = is_match | ~np.logical_or(*valid[:2]), (2, 0)
                choices[len(values)] = condition
                value = np.where(condition, *(data[i] for i in chosen))
                if any(valid[i] is not True for i in chosen):
                    mask = np.where(condition, *(valid[i] for i in chosen))
            case _:
                value = _FUNCTIONS[operation, len(data)](*data)
                mask = reduce(np.logical_and, [x for x in valid if x is not True] or [True])
        values.append(value)
        masks.append(mask)
    result = np.asarray(value if mask is True else np.where(mask, value, math.nan))
    return result, values, choices


def evaluate_formula(formula: pl.Expr, sums: Sums) -> Array:
    """Return the value of `formula` for each group of `sums`, with NaN for null."""
    if (steps := _compile_formula(formula)) is not None:
        return _run_steps(steps, sums)[0]
    frame = pl.DataFrame([pl.Series(name, sums[name]) for name in set(formula.meta.root_names())])
    return frame.select_seq(formula).to_series().to_numpy()


@ignore_float_errors
def _differentiate_formula(formula: pl.Expr, sums: Sums) -> dict[str, Array] | None:
    """Return the exact derivative by each sum that `formula` varies with, or None if unknown."""
    if (steps := _compile_formula(formula)) is None:
        return None
    result, values, choices = _run_steps(steps, sums)
    # A branch for one exact value, such as an error of 0, hides the slope around it.
    if any(step.operation == "Eq" and np.any(x) for step, x in zip(steps, values, strict=True)):
        return None
    adjoints: dict[int, Array] = {len(steps) - 1: np.ones_like(result)}
    gradient = {}
    for index, (operation, operands, payload) in reversed(list(enumerate(steps))):
        if (adjoint := adjoints.get(index)) is None:
            continue
        partials: tuple[Any, ...] = ()
        if operation == "Column":
            gradient[payload] = np.where(np.isfinite(result), adjoint, np.nan)
        elif index in choices:
            first, second = choices[index], ~choices[index]
            partials = (0, first, second) if operation == "Ternary" else (second, 0, first)
        elif operation in _DERIVATIVES:
            partials = _DERIVATIVES[operation](values[index], *(values[i] for i in operands))
        for operand, partial_derivative in zip(operands, partials, strict=False):
            is_zero = (adjoint == 0) | (partial_derivative == 0)
            product = np.where(is_zero, 0.0, adjoint * partial_derivative)
            adjoints[operand] = adjoints.get(operand, 0) + product
    return gradient


@ignore_float_errors
def compute_gradient(formula: pl.Expr, sums: Sums, magnitudes: Sums) -> dict[str, Array]:
    """Return the derivative of `formula` by each sum in `magnitudes`, and 0 where that is 0.

    It is exact if the formula's operations allow that. Otherwise it is a central difference, over
    `RELATIVE_STEP` times the sum's magnitude.
    """
    gradient = _differentiate_formula(formula, sums)
    if gradient is None:
        gradient = _compute_differences(formula, sums, magnitudes)
    return {key: np.where(x == 0, 0.0, gradient.get(key, 0.0)) for key, x in magnitudes.items()}


def _compute_differences(formula: pl.Expr, sums: Sums, magnitudes: Sums) -> dict[str, Array]:
    roots, group_count = set(formula.meta.root_names()), len(next(iter(sums.values())))
    # For few groups the overhead of a call dominates, so one call computes many differences.
    chunk_size = max(_MAX_VALUES_PER_CALL // max(group_count, 1), 1)
    gradient = {}
    for chunk in batched(magnitudes, chunk_size, strict=False):
        perturbed = {key: sums[key][None].repeat(2 * len(chunk), 0) for key in {*roots, *chunk}}
        for index, key in enumerate(chunk):
            perturbed[key][2 * index] += RELATIVE_STEP * magnitudes[key]
            perturbed[key][2 * index + 1] -= RELATIVE_STEP * magnitudes[key]
        values = evaluate_formula(formula, {key: perturbed[key].ravel() for key in roots})
        for index, (upper, lower) in enumerate(values.reshape(len(chunk), 2, group_count)):
            ends = perturbed[chunk[index]][2 * index : 2 * index + 2]
            gradient[chunk[index]] = (upper - lower) / (ends[0] - ends[1])
    return gradient
