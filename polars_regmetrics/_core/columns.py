"""Column references, and their conversion to expressions and to Float64."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce, wraps
from itertools import batched

import polars as pl
import polars.selectors as cs

from polars_regmetrics._core.errors import InputError

type Column = str | pl.Expr
type Columns = Column | Sequence[Column] | None
type Frame = pl.DataFrame | pl.LazyFrame

TICKS_PER_SECOND = frozendict(ms=1e3, us=1e6, ns=1e9)


def to_expr(column: Column) -> pl.Expr:
    """Return `column` as an expression. A string is a name, even if it looks like a pattern."""
    if isinstance(column, str):
        is_pattern = column == "*" or (column.startswith("^") and column.endswith("$"))
        return cs.by_name(column).as_expr() if is_pattern else pl.col(column)
    if isinstance(column, cs.Selector):
        return column.as_expr()
    if isinstance(column, pl.Expr):
        return column
    raise InputError(f"Expected a column's name or an expression, not {type(column).__name__}.")


def list_columns(columns: Columns) -> list[Column]:
    """Return no column, one column or a sequence of columns as a list."""
    if columns is None:
        return []
    return (
        list(columns)
        if isinstance(columns, Iterable) and not isinstance(columns, str)
        else [columns]
    )


def get_column_key(column: Column) -> Hashable:
    """Return a dictionary key that is equal for equal columns, since `==` builds an expression."""
    return column if isinstance(column, str) else column.meta


def to_float(column: pl.Expr, dtype: pl.DataType, name: str) -> pl.Expr:
    """Widen `column`, of type `dtype`, to Float64. A Duration becomes seconds."""
    if dtype == pl.Float64:
        return column
    if isinstance(dtype, pl.Duration):
        return column.to_physical() / TICKS_PER_SECOND[dtype.time_unit]
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.Float64)
    if isinstance(dtype, pl.Array) and dtype.size == 1:
        # Many models return predictions of shape (n, 1).
        return to_float(column.arr.first(), pl.Series(dtype=dtype.inner).dtype, name)
    hint = (
        "Subtract a start from it to get a Duration, which counts as seconds."
        if dtype.is_temporal()
        else f'Cast it first: pl.col("{name}").cast(pl.Float64).'
    )
    if isinstance(dtype, pl.List | pl.Array):
        hint = f'If it holds samples, pass prm.samples("{name}").'
    raise InputError(f'Column "{name}" is a {dtype.base_type()}, not a number. {hint}')


def with_float_columns(
    columns: Sequence[Column], build: Callable[[list[pl.Expr]], pl.Expr]
) -> pl.Expr:
    """Call `build` with `columns` as Float64, once the query planner knows their dtypes.

    The result takes the first column's name.
    """

    def build_from_dtypes(typed_columns: list[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
        names = [column.meta.output_name() for column, _ in typed_columns]
        floats = [to_float(*pair, name) for pair, name in zip(typed_columns, names, strict=True)]
        return build(floats).alias(names[0])

    return pl.pipe_with_dtype([to_expr(column) for column in columns], build_from_dtypes)


def raise_where(condition: pl.Expr, message: str) -> pl.Expr:
    """Return an expression that is 0, or raises `message` where `condition` is true.

    Polars has no assertion. A strict cast of the message raises, and still streams.
    """
    return pl.when(condition).then(pl.lit(message)).cast(pl.Float64).fill_null(0.0)


def map_indices(values: pl.Series, index: pl.Expr, *, is_in_memory: bool = False) -> pl.Expr:
    """Return `values[index]` for each row.

    `gather` is faster, but Polars does not treat it as elementwise, so it needs `is_in_memory`.
    """
    if is_in_memory:
        return pl.lit(values).gather(index)
    return pl.lit(values.to_list(), dtype=pl.List(values.dtype)).list.get(index.cast(pl.Int64))


def is_absolute_value(x: pl.Expr) -> bool:
    """Return whether `x` is `abs(...)`, optionally cast to Float64, and so never negative."""
    return any(
        inner.abs().meta.eq(x) or (inner.cast(pl.Float64).meta.eq(x) and is_absolute_value(inner))
        for inner in x.meta.pop()
    )


def cache_by_identity[T](function: Callable[[pl.Expr], T]) -> Callable[[pl.Expr], T]:
    """Cache `function` for as long as its argument lives. A result must not refer to that object.

    An expression is not hashable, but a repeated call has the same objects from a cached plan.
    """
    results: dict[int, T] = {}

    @wraps(function)
    def get_result(expr: pl.Expr) -> T:
        if id(expr) not in results:
            results[id(expr)] = function(expr)
            weakref.finalize(expr, results.pop, id(expr), None).atexit = False
        return results[id(expr)]

    return get_result


def build_series_label(names: Sequence[str]) -> pl.Expr:
    """Return the values of the key columns in `names` as one text."""
    parts = (to_expr(name).cast(pl.String).fill_null("null") for name in names)
    return pl.concat_str(parts, separator=" / ")


def reduce_balanced(
    combine: Callable[[pl.Expr, pl.Expr], pl.Expr], operands: Iterable[pl.Expr]
) -> pl.Expr:
    """Combine `operands` as a balanced tree. A chain of about 1,000 overflows Polars' stack."""
    nodes = list(operands)
    while len(nodes) > 1:
        nodes = [reduce(combine, pair) for pair in batched(nodes, 2, strict=False)]
    return nodes[0]


def combine_columns(columns: Sequence[Column]) -> pl.Expr:
    """Return the one key that `columns` form."""
    return to_expr(columns[0]) if len(columns) == 1 else pl.struct(map(to_expr, columns))
