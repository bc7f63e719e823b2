"""Opens frames, files and pandas tables as a `TableSource`."""

import os
from collections.abc import Collection, Container, Mapping
from typing import Any

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.columns import Frame, to_expr
from polars_regmetrics._core.errors import InputError, UnknownNameError
from polars_regmetrics._core.text_dates import list_text_names, parse_text_dates
from polars_regmetrics._engine.source import SAMPLE_ROW_COUNT, TableSource
from polars_regmetrics._io.pandas_table import PandasTable, is_pandas_table
lazy from polars_regmetrics._io.files import FileTable


class FileSource(TableSource):
    """Files, with one partition each."""

    def __init__(self, files: FileTable) -> None:
        super().__init__(files.frame, files.partitions)
        self._files, self.paths, self.text_byte_count = files, files.paths, files.text_byte_count

    def with_key_columns(self, names: Collection[str]) -> TableSource:
        files = self._files.with_key_columns(names)
        return self if files is self._files else FileSource(files)

    def list_code_names(self) -> list[str]:
        return self._files.list_code_names()

    def list_spellings(self, names: Collection[str]) -> dict[str, list[tuple[Any, Any]]]:
        return self._files.list_spellings(names)

    def reopen_after(self, error: BaseException) -> TableSource | None:
        files = None
        if isinstance(error, UnknownNameError) and error.kind == "column":
            files = self._files.resolve_header(error.name)
        elif isinstance(error, pl.exceptions.PolarsError | pl.exceptions.PanicException | OSError):
            files = self._files.reinfer_schema()
        return None if files is None else FileSource(files)


class PandasSource(TableSource):
    """A pandas table, of which only the requested columns are converted."""

    needs_conversion = True

    def __init__(self, table: Any, time: object = None, cutoff: object = None) -> None:
        self._table = PandasTable(
            table, *(x if isinstance(x, str) else None for x in (time, cutoff))
        )
        super().__init__(pl.LazyFrame(schema=self._table.schema))

    def convert_columns(self, names: Collection[str]) -> Frame:
        return self._table.read_columns(names)

    def read_head(self, names: Collection[str], row_count: int) -> Frame:
        return self._table.read_head(names, row_count)

    def resolve_labels(self, columns: Any) -> Any:
        return self._table.resolve_labels(columns)


def is_path_input(data: object) -> bool:
    """Return whether `data` is a path, or a list or tuple of paths."""
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def open_table(data: Any, time: object = None, cutoff: object = None) -> TableSource:
    """Return the source for the in-memory table `data`, with the roles `time` and `cutoff`."""
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return TableSource(data)
    if is_pandas_table(data):
        return PandasSource(data, time, cutoff)
    if isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__"):
        return TableSource(pl.DataFrame(data))
    if hasattr(data, "__array_interface__") and len(data.shape) in (1, 2):
        # The features of scikit-learn. Each column gets the name that it has there.
        columns = np.asarray(data).reshape(len(data), -1).T
        return TableSource(pl.DataFrame({f"x{i}": column for i, column in enumerate(columns)}))
    raise InputError(
        f"Cannot audit a {type(data).__name__}. Pass a Polars, pandas or Arrow table, an array, or "
        "paths."
    )


def convert_text_dates(source: TableSource, names: Container[str]) -> TableSource:
    """Return `source` with dates in those of the columns in `names` that hold them as ISO text."""
    if not (texts := [name for name in list_text_names(source.schema) if name in names]):
        return source
    sample = source.read_head(texts, SAMPLE_ROW_COUNT).lazy().select(map(to_expr, texts))
    if not (dates := parse_text_dates(sample.collect())):
        return source
    if source.needs_conversion:
        source = TableSource(source.collect_rows())
    return source.map_frames(lambda frame: frame.with_columns(dates.values()))
