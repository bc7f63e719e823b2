"""The table that an audit was given: its schema, its partitions, and access to its columns."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from polars_regmetrics._core.columns import Frame

SAMPLE_ROW_COUNT = 20_000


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

    def read_head(self, names: Collection[str], row_count: int) -> Frame:
        """Return `convert_columns` on the first rows."""
        return self.frame.head(row_count)

    def collect_rows(self, key_names: Collection[str] = ()) -> pl.DataFrame:
        """Return the whole table in memory, with `key_names` read as keys."""
        source = self.with_key_columns(key_names)
        try:
            return source.convert_columns(source.schema.names()).lazy().collect()
        except pl.exceptions.PolarsError as error:
            if (reopened := source.reopen_after(error)) is None:
                raise
            return reopened.collect_rows(key_names)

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

    def reopen_after(self, error: BaseException) -> TableSource | None:
        """Return the same table, read in another way, if `error` came from how it was read."""
        return None
