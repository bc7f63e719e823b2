"""Merging of sums and maxima across partitions and keys."""

from collections.abc import Collection, Iterable, Sequence

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors


def merge_tables(
    tables: Iterable[pl.DataFrame],
    key_names: Sequence[str],
    sum_names: Collection[str],
    max_names: Collection[str] = (),
) -> pl.DataFrame:
    """Combine the aggregates of disjoint sets of rows, or roll one table up to fewer keys."""
    aggregates = [pl.col(list(sum_names)).sum(), *(pl.col(name).nan_max() for name in max_names)]
    rows = pl.concat(tables, how="vertical_relaxed").lazy()
    merged = rows.group_by(key_names).agg(aggregates) if key_names else rows.select(aggregates)
    return merged.collect()


@ignore_float_errors
def merge_aggregates(total: Array, other: Array, sum_count: int, ids: Array | None = None) -> None:
    """Merge `other` into the leading groups of `total`, or into its groups at the distinct `ids`.

    Both have one row for each aggregate, with the `sum_count` sums before the maxima.
    """
    groups = slice(other.shape[1]) if ids is None else ids
    for index, (values, other_values) in enumerate(zip(total, other, strict=True)):
        values[groups] = (np.add if index < sum_count else np.maximum)(values[groups], other_values)


def join_new_columns(
    table: pl.DataFrame, other: pl.DataFrame, key_names: Sequence[str]
) -> pl.DataFrame:
    """Return `table`, in order, with the columns of `other` that it lacks, matched by key."""
    if not (new_names := [name for name in other.columns if name not in table]):
        return table
    other = other.select(*key_names, *new_names)
    if not key_names:
        return table.hstack(other)
    return table.join(other, on=key_names, how="left", nulls_equal=True, maintain_order="left")
