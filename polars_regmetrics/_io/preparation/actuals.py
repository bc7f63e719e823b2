"""Joins predictions to actuals that are in another table, keeping the unmatched rows of both."""

from collections.abc import Sequence

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, format_key
from polars_regmetrics._core.schema import is_label_dtype, resolve_column, unify_keys
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._io.preparation.identity import normalize_key


def _check_unique(
    rows: pl.DataFrame, parameter: str, keys: Sequence[str], others: Sequence[str]
) -> None:
    """Raise InputError if two of `rows` have the same `keys`, none null, and the same `others`."""
    keyed = rows[[*keys, *others]].drop_nulls(keys)
    if keyed.n_unique() < keyed.height:
        duplicates = keyed.filter(keyed.is_duplicated())
        raise InputError(
            f"{parameter} has {duplicates.height:,} rows with a duplicate key, the first with "
            f"{format_key(duplicates)}. A join would count them twice: remove the duplicates, or "
            "add a column to keys=."
        )


def _check_near_matches(left: pl.DataFrame, right: pl.DataFrame) -> None:
    """Raise InputError if most unmatched keys of one table are those of the other, respelled."""
    if not any(dtype.is_float() or is_label_dtype(dtype) for dtype in left.dtypes):
        return
    keys = left.columns
    own, other = (
        a.join(b, keys, "anti").drop_nulls().unique() for a, b in [(left, right), (right, left)]
    )
    normalized = [normalize_key(*item) for item in left.schema.items()]
    a, b = (rows.select(key=pl.struct(normalized), row=pl.struct(keys)) for rows in (own, other))
    pairs = a.join(b.unique("key"), "key").sort("key")
    if 2 * pairs.height > min(own.height, other.height):
        first, second = (format_key(pairs[name].struct.unnest()) for name in ("row", "row_right"))
        raise InputError(
            f"{pairs.height:,} keys match only partly, such as {first} in the predictions and "
            f"{second} in actuals=. Write them alike in both tables."
        )


def join_actuals(
    predictions: TableSource,
    actuals: TableSource,
    keys: Sequence[str],
    actual_names: Sequence[str],
    predicted_names: Sequence[str],
    *,
    forecast_names: Sequence[str] | None,
    identity_names: Sequence[str],
) -> TableSource:
    """Return the full join on `keys`, which must pair only rows with equal `identity_names`.

    `forecast_names` tell several forecasts of one key apart. None leaves that to a later pivot.
    A column of both tables is the predictions', filled from the actuals, unless in `actual_names`.
    No value of `predicted_names` is ever taken from the actuals.
    """
    left, right = (source.collect_rows(keys) for source in (predictions, actuals))
    for name in actual_names:
        resolve_column(right.schema, name)
        if name in predicted_names:
            raise InputError(
                f'"{name}" is both the actual and a prediction. Rename it in one of the tables.'
            )
    right = right.drop(n for n in predicted_names if n in left and n in right and n not in keys)
    is_guessed = [source.text_byte_count > 0 for source in (predictions, actuals)]
    for name in keys:
        sides = [rows[resolve_column(rows.schema, name)[0]] for rows in (left, right)]
        if not (unified := unify_keys(sides, is_guessed)):
            a, b = (f"a {x.dtype} (from {x.min()!r} to {x.max()!r})" for x in sides)
            raise InputError(
                f'The key "{name}" is {a} in the predictions, but {b} in actuals=. Correct any '
                "stray value, or cast one of them."
            )
        left, right = left.with_columns(unified[0]), right.with_columns(unified[1])
    if forecast_names is not None:
        others = [name for name in dict.fromkeys(forecast_names) if name in left]
        _check_unique(left, "The table of predictions", keys, [n for n in others if n not in keys])
    _check_unique(right, "actuals=", keys, [])
    _check_near_matches(left[list(keys)], right[list(keys)])
    left = left.drop([name for name in actual_names if name not in keys], strict=False)
    shared = {name: f"§{name}" for name in right.columns if name in left and name not in keys}
    joined = left.join(
        right.rename(shared), on=keys, how="full", coalesce=True, maintain_order="left_right"
    )
    for name in (name for name in identity_names if name in shared):
        pair = unify_keys([joined[name], joined[shared[name]]], is_guessed)
        if pair and (conflicts := joined.filter(pair[0] != pair[1])).height:
            raise InputError(
                f'keys= pairs {format_key(conflicts[[*keys, name]])} with an actual whose "{name}" '
                f'is "{conflicts[shared[name]][0]}". Add "{name}" to keys=.'
            )
    filled = (
        to_expr(name).fill_null(to_expr(other).cast(left.schema[name], strict=False))
        for name, other in shared.items()
        if not (left.schema[name].is_nested() or right.schema[name].is_nested())
    )
    source = TableSource(joined.with_columns(filled).drop(shared.values()))
    source.paths = [*predictions.paths, *actuals.paths]
    return source
