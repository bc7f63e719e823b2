"""Materialization of columns that several scans read."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
lazy from tempfile import TemporaryDirectory

import polars as pl
import polars.selectors as cs

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.execution.dataset import Dataset

_MAX_CACHED_BYTES = 2**27
_MIN_CELL_BYTES = 8
_SAMPLE_ROW_COUNT = 1000
_MAX_CACHED_TEXT_BYTES = 2**28


def materialize_columns(
    dataset: Dataset, names: Sequence[str], resources: ExitStack, *, is_reused: bool
) -> Dataset:
    """Return the cheapest form of `dataset` that has the columns in `names`.

    `is_reused` says that several scans will read it. `resources` owns any temporary file.
    """
    source = dataset.source
    if source.needs_conversion:
        return dataset.with_frame(source.convert_columns(names))
    if not (is_reused and dataset.is_local and isinstance(source.frame, pl.LazyFrame)):
        return dataset
    rows = source.frame.select(map(to_expr, names))
    if source.text_byte_count > _MAX_CACHED_TEXT_BYTES:
        # Parsing costs far more than any scan, so text too large for memory is parsed to disk.
        directory = TemporaryDirectory(prefix="regmetrics-", ignore_cleanup_errors=True)
        path = Path(resources.enter_context(directory), "columns.arrow")
        with suppress(OSError):
            rows.sink_ipc(path, compression="uncompressed")
            rows = pl.scan_ipc(path, glob=False, hive_partitioning=False)
        return dataset.with_frame(rows)
    if not source.text_byte_count:
        row_count = source.frame.select(pl.len()).collect().item()
        byte_count = row_count * len(names) * _MIN_CELL_BYTES
        if byte_count <= _MAX_CACHED_BYTES:
            byte_count += row_count * _estimate_text_bytes(rows)
        if byte_count > _MAX_CACHED_BYTES:
            return dataset
    return dataset.with_frame(rows.collect())


def _estimate_text_bytes(rows: pl.LazyFrame) -> float:
    """Return the bytes of text and lists in one of `rows`, judged by the first ones."""
    variable = rows.select(cs.string() | cs.binary() | cs.nested())
    if not len(variable.collect_schema()):
        return 0
    sample = variable.head(_SAMPLE_ROW_COUNT).collect()
    return sample.estimated_size() / max(sample.height, 1)


def materialize_filter(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Apply the filter of an in-memory `dataset` once, keeping the columns in `names`."""
    if dataset.row_filter is None or not dataset.is_in_memory:
        return dataset
    rows = dataset.source.frame.lazy().filter(dataset.row_filter).select(map(to_expr, names))
    return replace(dataset.with_frame(rows.collect()), row_filter=None)


def materialize_expressions(
    dataset: Dataset, expressions: Sequence[pl.Expr]
) -> tuple[Dataset, list[pl.Expr]]:
    """Store `expressions` as hidden columns of an in-memory `dataset`, and refer to those."""
    frame = dataset.source.frame
    if not (expressions and isinstance(frame, pl.DataFrame)):
        return dataset, list(expressions)
    prefix = "§"
    while any(name.startswith(prefix) for name in frame.columns):
        prefix += "§"
    hidden = {f"{prefix}{index}": expr for index, expr in enumerate(expressions)}
    extended = frame.hstack(backends.compute_columns(hidden, frame))
    return dataset.with_frame(extended), [pl.col(name) for name in hidden]
