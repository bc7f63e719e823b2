"""The rows with the largest absolute value."""

from functools import partial

import polars as pl

from polars_regmetrics._core.columns import Frame
from polars_regmetrics._engine.execution.dataset import Dataset


def select_top_rows(dataset: Dataset, value: pl.Expr, count: int) -> pl.DataFrame:
    """Return `value` and the struct `row` for the top `count` rows. Ties keep the input order."""
    if dataset.row_filter is not None:
        value = pl.when(dataset.row_filter).then(value)
    candidates = pl.concat(dataset.map_partitions(partial(_select_in_partition, value, count)))
    ranked = candidates.sort(pl.col("value").abs(), descending=True, maintain_order=True)
    return ranked.head(count).drop("index")


def _select_in_partition(value: pl.Expr, count: int, frame: Frame) -> pl.DataFrame:
    rows = frame.lazy().select(value=value, row=pl.struct(pl.exclude(pl.Object))).with_row_index()
    sort_keys = [pl.col("value").abs(), pl.col("index")]
    largest = rows.drop_nulls("value").top_k(count, by=sort_keys, reverse=[False, True])
    return largest.sort("index").collect(engine="streaming")
