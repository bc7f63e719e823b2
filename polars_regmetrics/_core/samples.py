"""The statistics of each row's samples. NumPy sorts short rows many times faster than Polars."""

from collections.abc import Sequence
from functools import partial
lazy from concurrent.futures import ThreadPoolExecutor

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Column, to_expr, to_float
from polars_regmetrics._core.errors import InputError

ESTIMATORS = ("empirical", "fair")
STATISTICS = ("median", *ESTIMATORS, "pit_low", "pit_high")
"""The median, the CRPS by each estimator, and the range of the actual's rank among the samples."""

_CHUNK_VALUE_COUNT = 2**18  # Smaller chunks make the threads wait for the GIL.


def _combine_samples(typed_columns: list[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
    ((columns, struct),) = typed_columns
    assert isinstance(struct, pl.Struct)
    schema = pl.Schema(struct.to_schema())
    fields = [(columns.struct[i], dtype, name) for i, (name, dtype) in enumerate(schema.items())]
    if len(fields) > 1:
        return pl.concat_arr(to_float(*field) for field in fields)
    ((column, dtype, name),) = fields
    if not (isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric()):
        raise InputError(
            f'Column "{name}" is a {dtype}, not a List or an Array of numbers. Pass such a column '
            "to prm.samples, or one column for each sample."
        )
    return column


def build_sample_list(columns: Sequence[Column]) -> pl.Expr:
    """Return the samples in `columns` as one List or Array."""
    # A selector expands inside a struct, but would repeat any other expression.
    return pl.pipe_with_dtype([pl.struct(map(to_expr, columns))], _combine_samples)


def build_sample_quantile(columns: Sequence[Column], level: float) -> pl.Expr:
    """Return the linear quantile at `level` of each row's samples, or NaN if one is NaN."""
    samples = pl.element()
    quantile = samples.quantile(level, "linear") + 0 * samples.nan_max().clip(0, 0)
    return build_sample_list(columns).cast(pl.List(pl.Float64)).list.agg(quantile)


def build_sample_statistics(
    columns: Sequence[Column], actual: pl.Expr, names: Sequence[str]
) -> pl.Expr:
    """Return a struct of the `STATISTICS` in `names`. Each is null for a row without samples."""
    rows = pl.struct(samples=build_sample_list(columns), actual=actual)
    dtype = pl.Struct(dict.fromkeys(names, pl.Float64))
    return rows.map_batches(partial(_compute_statistics, names), dtype, is_elementwise=True)


def _compute_statistics(names: Sequence[str], rows: pl.Series) -> pl.Series:
    samples, actual = rows.struct.unnest()
    values, actuals = np.zeros((len(names), len(rows))), actual.cast(pl.Float64).to_numpy()
    has_nulls = samples.has_nulls() or samples.explode().has_nulls()
    if isinstance(samples.dtype, pl.Array) and not has_nulls:
        counts = np.full(len(rows), samples.dtype.size)
    else:
        samples = samples.cast(pl.List(pl.Float64))
        samples = samples.list.drop_nulls() if has_nulls else samples
        counts = samples.list.len().fill_null(0).to_numpy()
    for count in map(int, np.unique(counts[counts > 0])):
        is_selected = counts == count
        selected = samples if is_selected.all() else samples.filter(is_selected)
        matrix = selected.explode().to_numpy().reshape(-1, count)
        starts = range(0, len(matrix), chunk_length := max(_CHUNK_VALUE_COUNT // count, 1))
        chunks = ([x[i : i + chunk_length] for i in starts] for x in (matrix, actuals[is_selected]))
        with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
            results = executor.map(partial(_compute_chunk, names), *chunks)
            values[:, is_selected] = np.hstack(list(results))
    columns = (
        pl.when(pl.Series(counts > 0), name == "median" or actual.is_not_null())
        .then(pl.Series(column))
        .alias(name)
        for name, column in zip(names, values, strict=True)
    )
    return pl.select(columns).to_struct()


@ignore_float_errors
def _compute_chunk(names: Sequence[str], samples: Array, actuals: Array) -> Array:
    count, found = samples.shape[1], {}
    if "median" in names:
        samples = np.sort(samples).astype(float, copy=False)
        median = (samples[:, (count - 1) // 2] + samples[:, count // 2]) / 2
        found["median"] = np.where(np.isnan(samples[:, -1]), np.nan, median)
        samples -= actuals[:, None]
    else:
        # The subtraction makes the copy that the sort needs.
        samples = np.subtract(samples, actuals[:, None], dtype=float)
        samples.sort()
    if "pit_low" in names:
        found["pit_low"] = (samples < 0).sum(axis=1) / (count + 1)
        found["pit_high"] = ((samples <= 0).sum(axis=1) + 1) / (count + 1)
    # Of sorted samples, this is the sum of the distances between all unordered pairs.
    spread = np.vecdot(samples, np.arange(1.0 - count, count, 2))
    distance = np.vecdot(np.abs(samples, out=samples), np.ones(count)) / count
    found["empirical"] = distance - spread / count**2
    found["fair"] = distance - spread / (count * (count - 1))
    return np.array([found[name] for name in names])
