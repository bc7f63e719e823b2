"""The rows of one file in any format, before its text is parsed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import polars as pl

from polars_regmetrics._core.columns import raise_where, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._io.files.column_types import MISSING_PATTERN, ColumnParser, Parsers
from polars_regmetrics._io.files.data_file import DataFile
from polars_regmetrics._io.files.dates import DATE_NAME
from polars_regmetrics._io.files.delimited import OVERFLOW, DelimitedFile, detect_layout
from polars_regmetrics._io.files.excel import read_excel
from polars_regmetrics._io.files.headers import LINE, match_spelling, normalize_name
from polars_regmetrics._io.files.json_lines import read_json
from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.files.summary_rows import can_have_summary, find_summary_line
from polars_regmetrics._io.files.table_formats import scan_delta_table

_GZIP_RATIO = 8
_MAX_SMALL_FILE_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class FileScan:
    """A file's own columns in `cells`, and the Hive partition columns that `rows` adds."""

    file: DataFile
    cells: pl.LazyFrame
    layout: DelimitedFile | None
    partition_values: Mapping[str, str | None]

    @cached_property
    def rows(self) -> pl.LazyFrame:
        """All columns, with `LINE` in a format that has lines."""
        return self._add_partition_columns(self.cells)

    @cached_property
    def schema(self) -> dict[str, pl.DataType]:
        """The dtypes of `rows`, without internal columns."""
        return {n: t for n, t in self.rows.collect_schema().items() if n not in (LINE, OVERFLOW)}

    @property
    def is_typed(self) -> bool:
        """Whether the format stores every dtype, so that no cell needs parsing."""
        return self.file.format in ("parquet", "arrow", "arrow stream", "delta")

    @property
    def text_byte_count(self) -> int:
        """An estimate of the delimited text that one scan parses."""
        if self.layout is None:
            return 0
        return self.layout.file.byte_count * (_GZIP_RATIO if self.layout.file.is_gzipped else 1)

    @cached_property
    def text_names(self) -> list[str]:
        """The text columns that can represent another dtype."""
        keys = set(map(normalize_name, [*self.file.partition_values, *self.partition_values]))
        return [
            name
            for name, dtype in self.schema.items()
            if dtype == pl.String and (not self.is_typed or normalize_name(name) in keys)
        ]

    def list_untyped_names(self) -> list[str]:
        """Return those of `text_names` that can be numbers without having a numeric role."""
        if self.layout or self.is_typed:
            return self.text_names
        # In Excel and JSON, one missing-value marker turns a column of numbers into text.
        markers = self.rows.select(
            to_expr(name).str.contains(MISSING_PATTERN).any() for name in self.text_names
        ).collect()
        return [
            name
            for name in self.text_names
            if name in self.partition_values
            or markers[name].item()
            or (self.file.format == "excel" and DATE_NAME.search(name))
        ]

    def _add_partition_columns(self, cells: pl.LazyFrame) -> pl.LazyFrame:
        columns = [pl.lit(v, pl.String).alias(key) for key, v in self.partition_values.items()]
        return cells.with_columns(columns) if columns else cells

    def rename_like(self, expected_names: Collection[str]) -> Self:
        """Spell the columns as in `expected_names` where only case or whitespace differs."""
        names = dict(zip(self.schema, match_spelling([*self.schema], expected_names), strict=True))
        if all(old == new for old, new in names.items()):
            return self
        return replace(
            self,
            cells=self.cells.rename(names, strict=False),
            layout=self.layout
            and replace(self.layout, header=[names[n] for n in self.layout.header]),
            partition_values={names[key]: value for key, value in self.partition_values.items()},
        )

    @cached_property
    def filled_rows(self) -> pl.LazyFrame:
        """`rows` without those in which every cell is empty."""
        if self.is_typed:
            return self.rows
        is_filled = [
            to_expr(name).str.strip_chars() != ""
            if dtype == pl.String
            else to_expr(name).is_not_null()
            for name, dtype in self.schema.items()
            if name not in self.partition_values
        ]
        # The filter makes every query read all columns, so it is omitted where it has no effect.
        if self.rows.select(is_filled[0].all(ignore_nulls=False)).collect().item():
            return self.rows
        return self.rows.filter(pl.any_horizontal(is_filled))

    def read_head(self, row_count: int) -> pl.DataFrame:
        """Read the text columns of the first `row_count` rows."""
        return self.rows.select(map(to_expr, self.text_names)).head(row_count).collect()

    @cached_property
    def _last_rows(self) -> list[list[str]]:
        return self.layout.read_last_rows() if self.layout else []

    def read_tail(self) -> pl.DataFrame:
        """Read the last full rows of a delimited file, as text."""
        if self.layout is None:
            return pl.DataFrame()
        rows = [row for row in self._last_rows if len(row) == self.layout.cell_count]
        return pl.DataFrame(
            pl.Series(name, [row[index] or None for row in rows], pl.String)
            for index, name in enumerate(self.layout.header)
        )

    def check_sampled_cell_counts(self) -> None:
        """Count the cells of all rows if the first or last rows have an empty last cell."""
        if (layout := self.layout) is None:
            return
        # An unquoted separator moves an empty last cell to OVERFLOW, where it looks absent.
        index = len(layout.header) - 1
        rows = (*layout.first_rows, *self._last_rows)
        is_plausible = any(len(row) != layout.cell_count or not row[index] for row in rows)
        if is_plausible and not layout.has_expected_separator_count():
            layout.check_cell_counts()

    def check_summary_rows(
        self, parsers: Parsers, numeric_names: Collection[str], *, is_full_scan: bool
    ) -> None:
        """Raise `InputError` for a row of totals or averages.

        Delimited text is read in full only if it is small and `is_full_scan`, or if its first or
        last rows are unusual.
        """
        if self.is_typed:
            return
        is_small = self.layout is None or self.text_byte_count <= _MAX_SMALL_FILE_BYTES
        if self.layout and not (is_small and is_full_scan):
            indices = [i for i, name in enumerate(self.layout.header) if name in numeric_names]
            if not can_have_summary(self.layout.first_rows, self._last_rows, indices):
                return
        numbers, labels, dates = [], [], []
        for name, dtype in self.schema.items():
            parser = (
                parsers[name] if name in self.text_names else ColumnParser(to_expr(name), dtype)
            )
            if name in self.partition_values:
                continue
            if isinstance(parser, ColumnParser) and parser.dtype != pl.String:
                if name in numeric_names and parser.dtype.is_numeric():
                    numbers.append(parser.value)
                elif parser.dtype in (pl.Date, pl.Datetime):
                    dates.append(parser.value)
            elif dtype == pl.String:
                labels.append(to_expr(name))
        rows = self.filled_rows
        if numbers and (line := find_summary_line(rows, numbers, labels, dates, is_small=is_small)):
            raise InputError(
                f'Line {line} of "{self.file.name}" is a row of totals or averages, not data. '
                "Delete it."
            )

    def scan_regular_rows(
        self, float_names: Sequence[str], numeric_names: Collection[str], *, drops_empty_rows: bool
    ) -> pl.LazyFrame:
        """Scan only the columns that a query needs, and raise on a blank or overlong row.

        `drops_empty_rows` accepts rows without any cell, at the cost of reading every column.
        """
        assert self.layout is not None
        header = self.layout.header
        first, guarded_names = to_expr(header[0]), [n for n in header if n in numeric_names]
        # Text that is empty or starts with a space sorts before any other.
        lacks_first = first.is_null() if header[0] in float_names else (first < "!").fill_null(True)
        can_be_blank = pl.all_horizontal(
            lacks_first, *(to_expr(n).is_null() for n in guarded_names)
        )
        # A filter would prevent a slice of the first rows from being pushed down to the scan.
        is_regular = (
            raise_where(can_be_blank | pl.col(OVERFLOW).is_not_null(), "irregular row") == 0
        )
        cells = self.layout.scan_cells(float_names)
        if drops_empty_rows:
            cells = cells.filter(
                pl.any_horizontal(to_expr(n).is_not_null() for n in [*header, OVERFLOW])
            )
        cells = cells.with_columns(
            pl.when(is_regular).then(to_expr(name)).alias(name) for name in guarded_names or header
        )
        return self._add_partition_columns(cells)


def scan_file(file: DataFile, options: ReadOptions, partition_keys: Collection[str]) -> FileScan:
    """Open `file`, with nulls for `partition_keys` that are in neither its path nor its cells."""
    layout = None
    if file.is_gzipped and file.format != "delimited":
        file = file.load_content()
    match file.format:
        case "parquet":
            cells = pl.scan_parquet(file.content, glob=False, hive_partitioning=False)
        case "arrow":
            cells = pl.scan_ipc(file.content, glob=False, hive_partitioning=False)
        case "arrow stream":
            cells = pl.read_ipc_stream(file.content).lazy()
        case "delta":
            cells = scan_delta_table(file)
        case "excel":
            cells = read_excel(file, options)
        case "json":
            cells = read_json(file, options)
        case "delimited":
            layout = detect_layout(file, options)
            cells = layout.scan_numbered_cells()
    names = set(map(normalize_name, cells.collect_schema())) if partition_keys else set()
    values = {
        k: file.partition_values.get(k) for k in partition_keys if normalize_name(k) not in names
    }
    return FileScan(file, cells, layout, values).rename_like(options.required_names)
