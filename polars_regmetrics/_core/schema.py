"""Resolution of column references against a schema. Nothing here reads data."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import polars as pl

from polars_regmetrics._core.columns import Column, Columns, list_columns, to_expr, to_float
from polars_regmetrics._core.errors import InputError, build_name_error

_IDENTIFIER_NAME = re.compile(r"(?i:(^|[_ .-])(id|uuid|index|key))$|[a-z]I[dD]$|^(|Unnamed: 0)$")


def resolve_column(schema: pl.Schema, column: Column) -> tuple[str, pl.DataType]:
    """Return the output name and dtype of `column`, which must give exactly one column."""
    if isinstance(column, str):
        if column not in schema:
            raise build_name_error("column", column, (n for n in schema if not n.startswith("§")))
        return column, schema[column]
    outputs = _resolve_outputs(schema, column)
    if len(outputs) != 1:
        raise InputError(f"Expected one column, but {column} gives {len(outputs)}.")
    return next(iter(outputs.items()))


def _resolve_outputs(schema: pl.Schema, column: pl.Expr) -> pl.Schema:
    roots = dict(resolve_column(schema, name) for name in to_expr(column).meta.root_names())
    if not column.meta.has_multiple_outputs():
        # Building a frame takes time for each column, which adds up over a forecast's levels.
        with suppress(pl.exceptions.ColumnNotFoundError):
            return pl.LazyFrame(schema=roots).select(column).collect_schema()
    return pl.LazyFrame(schema=schema).select(column).collect_schema()


def expand_column(schema: pl.Schema, column: Column) -> dict[str, Column]:
    """Return each output of a name, a selector or an expression, by output name."""
    if isinstance(column, str):
        return {resolve_column(schema, column)[0]: column}
    names = _resolve_outputs(schema, column).names()
    if len(names) == 1 and not column.meta.has_multiple_outputs():
        return {names[0]: column}
    if column.meta.is_column_selection():
        return {name: name for name in names}
    return {name: pl.struct(column).struct[index] for index, name in enumerate(names)}


def resolve_names(schema: pl.Schema, parameter: str, columns: Columns) -> tuple[str, ...]:
    """Return the names of `columns`, which the caller passed as `parameter`."""
    for column in list_columns(columns):
        if isinstance(column, pl.Expr) and not column.meta.is_column_selection():
            raise InputError(
                f"{parameter}= takes columns of the table, and {column} is an expression. "
                "Add it to the data first, with with_columns."
            )
    return tuple(dict.fromkeys(n for c in list_columns(columns) for n in expand_column(schema, c)))


def resolve_float(schema: pl.Schema, column: Column) -> pl.Expr:
    """Return `column` as a Float64 expression."""
    name, dtype = resolve_column(schema, column)
    return to_float(to_expr(column), dtype, name)


def list_root_columns(schema: pl.Schema, expressions: Collection[pl.Expr]) -> list[str]:
    """Return the columns of `schema` that `expressions` read, or all where that is uncertain."""
    if any(expr.meta.has_multiple_outputs() for expr in expressions):
        return schema.names()
    roots = {name for expr in expressions for name in expr.meta.root_names()}
    projected = {name: dtype for name, dtype in schema.items() if name in roots}
    computed = [expr for expr in expressions if not expr.meta.is_column()]
    try:
        # An expression can need a column that is not among its roots, as `pl.dtype_of` does.
        if computed:
            aliased = (expr.alias(str(index)) for index, expr in enumerate(computed))
            pl.LazyFrame(schema=projected).select(aliased).collect_schema()
    except pl.exceptions.ColumnNotFoundError:
        return schema.names()
    return list(projected) or schema.names()[:1]


def has_identifier_name(name: str) -> bool:
    """Return whether the column `name` suggests identifiers, as "store_id" or "userId" do."""
    return bool(_IDENTIFIER_NAME.search(name))


def is_date_dtype(dtype: pl.DataType) -> bool:
    """Return whether `dtype` is Date or Datetime."""
    return isinstance(dtype, pl.Date | pl.Datetime)


def is_label_dtype(dtype: pl.DataType) -> bool:
    """Return whether values of `dtype` are categories rather than quantities."""
    return dtype.base_type() in (pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Null)


def unify_keys(keys: Sequence[pl.Series], is_guessed: Sequence[bool]) -> list[pl.Series] | None:
    """Return `keys` in one dtype, or None if their values are not comparable.

    `is_guessed` says for each whether its dtype was inferred from text.
    """
    # A reader can only guess the dtype of a column without values.
    known = {key.dtype for key in keys if key.count()} or {keys[0].dtype}
    texts = {dtype for dtype in known if isinstance(dtype, pl.String | pl.Categorical | pl.Enum)}
    zones = {getattr(dtype, "time_zone", None) for dtype in known}
    if len(known) == 1:
        dtype = known.pop()
    elif texts == known:
        dtype = pl.String()
    elif known == {pl.Float32, pl.Float64}:
        dtype = pl.Float32()  # Widened, its 0.1 would differ from the other's.
    elif all(d.is_numeric() for d in known) or (all(map(is_date_dtype, known)) and len(zones) == 1):
        frames = (pl.DataFrame(schema={"key": dtype}) for dtype in known)
        dtype = pl.concat(frames, how="vertical_relaxed").schema["key"]
    elif all(is_guessed) and texts and all(d.is_integer() for d in known - texts):
        dtype = pl.String()  # One file has only the labels that look like integers.
    else:
        return None
    return [key.cast(dtype) for key in keys]
