"""Joins predictions to actuals that are in another table, keeping the unmatched rows of both."""

from collections.abc import Sequence

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, format_key
from polars_regmetrics._core.schema import resolve_column, unify_keys
from polars_regmetrics._io.sources import TableSource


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


def join_actuals(
    predictions: TableSource,
    actuals: TableSource,
    keys: Sequence[str],
    actual_names: Sequence[str],
    forecast_names: Sequence[str],
    predicted_names: Sequence[str],
) -> TableSource:
    """Return the full join on `keys`. `forecast_names` tell several forecasts of one key apart.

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
    others = [name for name in dict.fromkeys(forecast_names) if name in left and name not in keys]
    _check_unique(left, "The table of predictions", keys, others)
    _check_unique(right, "actuals=", keys, [])
    left = left.drop([name for name in actual_names if name not in keys], strict=False)
    shared = {name: f"§{name}" for name in right.columns if name in left and name not in keys}
    joined = left.join(
        right.rename(shared), on=keys, how="full", coalesce=True, maintain_order="left_right"
    )
    filled = (
        to_expr(name).fill_null(to_expr(other).cast(left.schema[name], strict=False))
        for name, other in shared.items()
        if not (left.schema[name].is_nested() or right.schema[name].is_nested())
    )
    source = TableSource(joined.with_columns(filled).drop(shared.values()))
    source.paths = [*predictions.paths, *actuals.paths]
    return source
