"""CSV and TSV: find the header and the separator from the columns that the caller named."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._io.files.data_file import DataFile
from polars_regmetrics._io.files.headers import (
    LINE,
    MAX_HEADER_ROWS,
    normalize_header,
    score_header,
)
from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.files.read_errors import build_empty_file_error

OVERFLOW = "§overflow"
"""The internal column that holds a row's first cell beyond the header."""

_HEAD_BYTES = 2**20
_SAMPLE_ROWS = 50
_CHUNK_BYTES = 2**18
_SEPARATORS = ",;\t|"
# R's write.table separates by spaces. Only its quotes distinguish that from a title.
_SPACE_SEPARATED_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\n')
_INDEX_NAME = re.compile(r"(?i).*(id|index|row|no|nr|#)\.?")


class _HeaderRow(NamedTuple):
    score: tuple[int, int]
    line: int
    separator: str
    cells: list[str]


@dataclass(frozen=True)
class DelimitedFile:
    """The layout of a delimited text file."""

    file: DataFile
    separator: str
    line_terminator: str
    header_line: int
    """The last line of the header, counting from 1."""
    header: Sequence[str]
    first_rows: Sequence[Sequence[str]]
    cell_count: int
    """The cells in a row: one more than in `header` if rows end in a separator."""

    def _scan_csv(
        self, schema: Mapping[str, type[pl.DataType]], *, is_strict: bool
    ) -> pl.LazyFrame:
        return pl.scan_csv(
            self.file.content,
            has_header=False,
            separator=self.separator,
            eol_char=self.line_terminator,
            skip_lines=self.header_line,
            schema=schema,
            missing_columns="insert",
            extra_columns="raise" if is_strict else "ignore",
            truncate_ragged_lines=not is_strict,
            glob=False,
        )

    def scan_cells(self, float_names: Collection[str] = ()) -> pl.LazyFrame:
        """Scan the header's columns and `OVERFLOW`, as text except for `float_names`."""
        names = [*self.header, OVERFLOW]
        schema = {name: pl.Float64 if name in float_names else pl.String for name in names}
        return self._scan_csv(schema, is_strict=False)

    def scan_numbered_cells(self) -> pl.LazyFrame:
        """Scan the cells as text, with each row's `LINE`."""
        return self.scan_cells().with_row_index(LINE, self.header_line + 1)

    def read_last_rows(self) -> list[list[str]]:
        """Parse the non-blank rows among approximately the last `_SAMPLE_ROWS`."""
        row_bytes = max((len("_".join(row).encode()) for row in self.first_rows), default=0)
        max_bytes = _SAMPLE_ROWS * (row_bytes + 3 * self.cell_count)
        with self.file.open_stream() as stream:
            if not self.file.is_gzipped:
                stream.seek(max(self.file.byte_count - max_bytes, 0))
            tail = b""
            while chunk := stream.read(_CHUNK_BYTES):
                tail = (tail + chunk[-max_bytes:])[-max_bytes:]
            offset = stream.tell() - len(tail)
        lines = _split_lines(tail.decode(errors="replace"), self.line_terminator)
        # The tail starts inside a line, and can include the header.
        rows = _parse_rows(lines[1 if offset else self.header_line :], self.separator)
        return [cells for cells, _ in rows if any(cells)]

    def has_expected_separator_count(self) -> bool:
        """Return whether the file has exactly the separators that full rows would give."""
        separator_count = line_count = 0
        terminator = last_byte = ord(self.line_terminator)
        with self.file.open_stream() as stream:
            for _ in range(self.header_line):
                stream.readline()
            for chunk in iter(partial(stream.read, _CHUNK_BYTES), b""):
                codes, last_byte = np.frombuffer(chunk, np.uint8), chunk[-1]
                separator_count += int(np.count_nonzero(codes == ord(self.separator)))
                line_count += int(np.count_nonzero(codes == terminator))
        line_count += last_byte != terminator
        return line_count > 0 and separator_count == line_count * (self.cell_count - 1)

    def check_cell_counts(self) -> None:
        """Raise `InputError` for a row with more cells than the header, even empty ones."""
        names = [*self.header, OVERFLOW][: self.cell_count]
        cells = self._scan_csv(dict.fromkeys(names, pl.String), is_strict=True)
        has_overflow = (pl.col(OVERFLOW).str.strip_chars() != "").any()
        # Polars counts a row's cells only if it reads every column.
        with suppress(pl.exceptions.ComputeError, pl.exceptions.SchemaError):
            summary = cells.select(
                pl.all().null_count(),
                (has_overflow if OVERFLOW in names else pl.lit(False)).alias(LINE),
            )
            if not summary.collect()[LINE].item():
                return
        with io.TextIOWrapper(self.file.open_stream(), "utf-8-sig", newline="") as lines:
            for row, line in _parse_rows(lines, self.separator):
                is_long = len(row) > self.cell_count or "".join(row[len(self.header) :]).strip()
                if is_long and line > self.header_line and any(row):
                    raise InputError(
                        f'Line {line} of "{self.file.name}" has more cells than the header. '
                        f'Put quotes around any cell that contains "{self.separator}".'
                    )


def _split_lines(text: str, terminator: str, max_count: int | None = None) -> list[str]:
    lines = text.split(terminator, max_count or -1)[:max_count]
    return [line.rstrip("\r") + "\n" for line in lines]


def _parse_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[list[str], int]]:
    """Yield each row's cells and last line number, up to the first row that is not CSV."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in reader:
            yield cells, reader.line_num


def _has_row_names(
    header: Sequence[str], rows: Sequence[Sequence[str]], first_line: str, options: ReadOptions
) -> bool:
    """Return whether rows start with a name that the header omits, as R writes them."""
    labels = [row[0] for row in rows]
    if len(set(labels)) < len(labels) or not any(row[-1].strip() for row in rows):
        return False
    if score_header(header[:1], options.numeric_names)[0] and all(s[:1].isalpha() for s in labels):
        return True
    is_counter = any(labels == [str(start + i) for i in range(len(rows))] for start in (0, 1))
    is_index = is_counter and len(rows) > 2 and not _INDEX_NAME.fullmatch(header[0])
    return is_index or first_line.startswith('"')


def _find_header(lines: Sequence[str], required_names: Collection[str]) -> _HeaderRow | None:
    """Return the first row, under any separator, that has the most `required_names`."""
    separators = _SEPARATORS + (" " if _SPACE_SEPARATED_HEADER.fullmatch(lines[0]) else "")
    best_row = None
    for line_count in (1, MAX_HEADER_ROWS):
        rows = (
            _HeaderRow(score_header(cells, required_names), line, separator, cells)
            for separator in separators
            for cells, line in _parse_rows(lines[:line_count], separator)
        )
        best_row = max(rows, key=lambda row: (row.score, -row.line), default=None)
        # The first line is usually the header, unless a quoted name continues on the next.
        match_count, cell_count = best_row.score if best_row else (0, 0)
        if (
            match_count == len(required_names) > 0
            and cell_count > 1
            and lines[0].count('"') % 2 == 0
        ):
            break
    return best_row


def detect_layout(file: DataFile, options: ReadOptions) -> DelimitedFile:
    """Find the separator, the header and the row width of `file`."""
    file = file.convert_to_utf8(options.encoding)
    content = file.read_bytes(_HEAD_BYTES)
    head = codecs.getincrementaldecoder("utf-8-sig")().decode(content)
    if not head.strip():
        raise build_empty_file_error(file.name)
    terminator = "\r" if "\n" not in head.rstrip("\n") and "\r" in head.rstrip() else "\n"
    lines = _split_lines(head, terminator, MAX_HEADER_ROWS + _SAMPLE_ROWS)
    if (header_row := _find_header(lines, options.required_names)) is None:
        raise InputError(f'"{file.name}" is not a delimited text file. Check its extension.')
    _, line, separator, cells = header_row
    rows = [row for row, _ in _parse_rows(lines[line:][:_SAMPLE_ROWS], separator) if any(row)]
    if len(content) == _HEAD_BYTES or len(lines) > line + _SAMPLE_ROWS:
        # The sample can end inside its last row.
        rows = rows[:-1]
    has_extra_cell = bool(rows) and all(len(row) == len(cells) + 1 for row in rows)
    cell_count = len(cells) + has_extra_cell
    if has_extra_cell and _has_row_names(cells, rows, lines[line], options):
        cells = ["", *cells]
    header = normalize_header(cells, options.required_names, file.name)
    return DelimitedFile(file, separator, terminator, line, header, rows, cell_count)
