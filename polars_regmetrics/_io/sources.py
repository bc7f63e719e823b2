"""The table that an audit was given: its schema, its partitions, and access to its columns."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.columns import Frame
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._io.pandas_table import PandasTable, is_pandas_table
lazy from polars_regmetrics._io.files import FileTable


class TableSource:
    """A Polars frame."""

    paths: Collection[Path] = ()
    text_byte_count = 0
    """Approximately how much text one scan must parse."""
    needs_conversion = False
    """Whether `frame` holds only the schema, so that rows must come from `convert_columns`."""

    def __init__(self, frame: Frame, partitions: Mapping[str, Frame] = frozendict()) -> None:
        self.frame, self.partitions = frame, partitions
        self.schema = frame.collect_schema()

    def convert_columns(self, names: Collection[str]) -> Frame:
        """Return a frame that has at least the columns in `names`."""
        return self.frame

    def collect_rows(self, key_names: Collection[str] = ()) -> pl.DataFrame:
        """Return the whole table in memory, with `key_names` read as keys."""
        source = self.with_key_columns(key_names)
        try:
            return source.convert_columns(source.schema.names()).lazy().collect()
        except pl.exceptions.PolarsError:
            if (reinferred := source.reinfer_schema()) is None:
                raise
            return reinferred.collect_rows(key_names)

    def map_frames(self, transform: Callable[[Frame], Frame]) -> TableSource:
        """Return the table with the columns that `transform` adds to any subset of its rows."""
        partitions = {name: transform(rows) for name, rows in self.partitions.items()}
        source = TableSource(transform(self.frame), partitions)
        source.paths, source.text_byte_count = self.paths, self.text_byte_count
        return source

    def resolve_labels(self, columns: Any) -> Any:
        """Return `columns`, with the column name for each label that is not a string."""
        return columns

    def with_key_columns(self, names: Collection[str]) -> TableSource:
        """Return the same table, in which distinct cells of `names` are distinct values."""
        return self

    def list_code_names(self) -> list[str]:
        """Return the columns to read as keys where segments are chosen by default."""
        return []

    def list_spellings(self, names: Collection[str]) -> dict[str, list[tuple[Any, Any]]]:
        """Return pairs of a value and its cell, for each of `names` that was parsed from text."""
        return {}

    def resolve_header(self, name: str) -> TableSource | None:
        """Return the same table with a column respelled as `name`, if it has a similar one."""
        return None

    def reinfer_schema(self) -> TableSource | None:
        """After a failed scan, return the table with types inferred from all rows, if not done."""
        return None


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

    def resolve_header(self, name: str) -> TableSource | None:
        files = self._files.resolve_header(name)
        return None if files is None else FileSource(files)

    def reinfer_schema(self) -> TableSource | None:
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
