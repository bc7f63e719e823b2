"""Several files as one lazy table."""

import copy
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._io.files.column_types import (
    ColumnParser,
    ParseFailure,
    Parsers,
    build_label_parser,
    find_duplicate_spellings,
    infer_parsers,
)
from polars_regmetrics._io.files.data_file import DataFile
from polars_regmetrics._io.files.file_scan import FileScan, scan_file
from polars_regmetrics._io.files.headers import LINE, is_unnamed, normalize_name
from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.files.read_errors import wrap_read_errors
from polars_regmetrics._io.files.schemas import align_columns, cast_to_common_schema

_SAMPLE_ROWS = 1000
_MAX_CODE_COUNT = 31  # Up to this many numbers are a segment each, as labels are.
_MIN_SAMPLE_ROWS_PER_FILE = 100


class FileTable:
    """Files with the same columns, as one `frame` and as `partitions` by file name.

    The dtypes of delimited text are inferred from its first and last rows, and enforced on the
    rest. A cell that does not parse fails the query, and `reinfer_schema` then reads every row.
    """

    def __init__(
        self, files: Sequence[DataFile], options: ReadOptions, *, is_full_scan: bool = False
    ) -> None:
        self._files, self._options = files, options
        self.paths = [file.content for file in files if isinstance(file.content, Path)]
        partition_keys = dict.fromkeys(key for file in files for key in file.partition_values)
        scans = []
        for file in files:
            with wrap_read_errors(file.name, options.encoding):
                scans.append(scan_file(file, options, partition_keys))
        self._scans = align_columns(scans, options.required_names)
        parsers = None if is_full_scan else self._infer_from_sample()
        self._is_full_scan = parsers is None
        self._drops_empty_rows = False
        self._is_label_by_key: dict[str, bool] = {}
        self._apply_parsers(self._infer_from_all_rows() if parsers is None else parsers)

    @property
    def text_byte_count(self) -> int:
        """An estimate of the delimited text that one scan parses."""
        return sum(scan.text_byte_count for scan in self._scans)

    def resolve_header(self, name: str) -> FileTable | None:
        """Return these files with a column spelled `name`, if only case or whitespace differs."""
        required_names = self._options.required_names
        candidates = (normalize_name(n) for n in self._names if n not in required_names)
        if name in self._names or normalize_name(name) not in candidates:
            return None
        options = replace(self._options, required_names=(*required_names, name))
        return FileTable(self._files, options, is_full_scan=self._is_full_scan)

    def reinfer_schema(self) -> FileTable | None:
        """After a query failed, infer dtypes from all rows, or raise for an unreadable file."""
        if not (self._is_full_scan or self._drops_empty_rows):
            # An empty row is the usual cause, and needs no new dtypes.
            table = copy.copy(self)
            table._drops_empty_rows = True
            table._apply_parsers(self._parsers)
            return table
        if not self._is_full_scan:
            return FileTable(self._files, self._options, is_full_scan=True)
        for scan in self._scans:
            with self._wrap_errors(scan):
                scan.rows.select(pl.all().hash().max()).collect()
        return None

    def with_key_columns(self, names: Collection[str]) -> FileTable:
        """Keep as text each of `names` in which two spellings parse to one number."""
        numbers = {
            name: parser.value
            for name in set(names) - {*self._is_label_by_key, *self._options.numeric_names}
            if isinstance(parser := self._parsers.get(name), ColumnParser)
            and parser.dtype == pl.Float64
        }
        if numbers:
            rows = self._combine_text_columns([scan for scan in self._scans if scan.text_names])
            label_names = find_duplicate_spellings(rows, numbers)
            self._is_label_by_key |= {name: name in label_names for name in numbers}
        labels = {n: build_label_parser(n) for n in names if self._is_label_by_key.get(n)}
        if not labels:
            return self
        table = copy.copy(self)
        table._apply_parsers({**self._parsers, **labels})
        return table

    def list_code_names(self) -> list[str]:
        """Return the columns of decimal numbers that have so few values that they may be codes."""
        names = [
            name
            for name, parser in self._parsers.items()
            if parser.dtype == pl.Float64 and name not in self._options.numeric_names
        ]
        scans = [scan for scan in self._scans if scan.text_names]
        if not names:
            return []
        head = self._combine_text_columns(scans).head(_SAMPLE_ROWS).collect()
        return [name for name in names if head[name].n_unique() <= _MAX_CODE_COUNT]

    def list_spellings(self, names: Collection[str]) -> dict[str, list[tuple[Any, Any]]]:
        """Return the values and the cells of those `names` that were read as numbers or Booleans.

        A value is listed only if one of its cells differs from it.
        """
        spellings = {}
        for name in names:
            parser = self._parsers.get(name)
            if isinstance(parser, ColumnParser) and (
                parser.dtype.is_numeric() or parser.dtype == pl.Boolean
            ):
                rows = self._combine_text_columns([s for s in self._scans if name in s.text_names])
                cells = rows.select(to_expr(name).unique()).collect()
                pairs = cells.select(
                    value=parser.value.cast(pl.String), cell=build_label_parser(name).value
                ).unique()
                is_respelled = pl.col("value").ne_missing(pl.col("cell")).any().over("value")
                spellings[name] = pairs.filter(is_respelled).sort(pl.all()).rows()
        return spellings

    def _wrap_errors(self, scan: FileScan) -> AbstractContextManager[None]:
        return wrap_read_errors(scan.file.name, self._options.encoding)

    @staticmethod
    def _combine_text_columns(scans: Sequence[FileScan]) -> pl.LazyFrame:
        frames = (scan.rows.select(map(to_expr, scan.text_names)) for scan in scans)
        return pl.concat(frames, how="diagonal")

    def _infer_parsers(self, rows: pl.LazyFrame) -> Parsers:
        scans = self._scans
        return infer_parsers(
            rows,
            self._options,
            untyped_names={name for scan in scans for name in scan.list_untyped_names()},
            has_semicolons=any(scan.layout and scan.layout.separator == ";" for scan in scans),
            has_typed_dates=any(t in (pl.Date, pl.Datetime) for t in scans[0].schema.values()),
        )

    def _infer_from_sample(self) -> Parsers | None:
        """Return parsers for large delimited files, or None if a sample is not conclusive."""
        scans = [scan for scan in self._scans if scan.text_names]
        if not any(s.layout for s in scans) or not all(s.layout or s.is_typed for s in self._scans):
            return None
        row_count = max(_SAMPLE_ROWS // len(scans), _MIN_SAMPLE_ROWS_PER_FILE)
        heads = []
        for scan in scans:
            with self._wrap_errors(scan):
                heads.append(scan.read_head(row_count))
        if all(head.height < row_count for head in heads):
            return None
        tails = []
        for scan in scans:
            with self._wrap_errors(scan):
                tails.append(scan.read_tail())
        sample = pl.concat([*heads, *(tail for tail in tails if tail.height)], how="diagonal")
        parsers = self._infer_parsers(sample.rechunk().lazy())
        if not all(isinstance(p, ColumnParser) and p.is_conclusive for p in parsers.values()):
            return None
        for scan in scans:
            with self._wrap_errors(scan):
                scan.check_sampled_cell_counts()
                try:
                    scan.check_summary_rows(
                        parsers, self._options.numeric_names, is_full_scan=False
                    )
                except pl.exceptions.PolarsError:
                    return None
        return parsers

    def _infer_from_all_rows(self) -> Parsers:
        for scan in self._scans:
            if scan.layout:
                with self._wrap_errors(scan):
                    scan.layout.check_cell_counts()
        scans = [scan for scan in self._scans if scan.text_names]
        try:
            parsers = self._infer_parsers(self._combine_text_columns(scans)) if scans else {}
        except pl.exceptions.PolarsError:
            self.reinfer_schema()
            raise
        for scan in self._scans:
            scan.check_summary_rows(parsers, self._options.numeric_names, is_full_scan=True)
        for name in self._options.required_names:
            if isinstance(failure := parsers.get(name), ParseFailure):
                raise InputError(self._format_failure(name, failure))
        return parsers

    def _format_failure(self, name: str, failure: ParseFailure) -> str:
        for scan in (scan for scan in self._scans if name in scan.text_names):
            for row in scan.rows.filter(failure.is_invalid).head(1).collect().to_dicts():
                location = f"line {row[LINE]} of " if LINE in row else ""
                location += f'"{scan.file.name}"'
                return f'Column "{name}", {location}: "{row[name].strip()}" {failure.reason}.'
        raise AssertionError("A ParseFailure has at least one invalid cell.")

    def _apply_parsers(self, parsers: Parsers) -> None:
        schema = self._scans[0].schema
        date_names = [
            name
            for name, dtype in schema.items()
            if (parsers[name].dtype if name in parsers else dtype) in (pl.Date, pl.Datetime)
            and all(name in scan.schema for scan in self._scans)
        ]
        # An unnamed column is a saved index, which matters only as the time column. Among text
        # columns, `infer_parsers` has already made that choice.
        is_chosen = all(name in parsers for name in date_names) or all(map(is_unnamed, date_names))
        kept_names = {*self._options.required_names, *(date_names if is_chosen else ())}
        self._names = [name for name in schema if not is_unnamed(name) or name in kept_names]
        self._parsers = parsers
        frames = {scan.file.name: self._parse_columns(scan) for scan in self._scans}
        self.partitions = cast_to_common_schema(frames)
        self.frame = pl.concat(self.partitions.values())

    def _parse_columns(self, scan: FileScan) -> pl.LazyFrame:
        parsers = {name: self._parsers[name] for name in scan.text_names if name in self._names}
        if scan.layout and not self._is_full_scan:
            float_names = [
                name
                for name in scan.layout.header
                if isinstance(parser := parsers.get(name), ColumnParser) and parser.is_plain_float
            ]
            rows = scan.scan_regular_rows(
                float_names, self._options.numeric_names, drops_empty_rows=self._drops_empty_rows
            )
            parsers = {name: parsers[name] for name in parsers if name not in float_names}
        else:
            rows = scan.filled_rows
        columns = {name: to_expr(name) for name in self._names}
        for name, parser in parsers.items():
            if isinstance(parser, ColumnParser):
                columns[name] = parser.value.alias(name)
            else:
                # The error is deferred, so that only a query which reads the column fails.
                callback = partial(_raise_input_error, self._format_failure(name, parser))
                columns[name] = columns[name].map_batches(
                    callback, parser.dtype, is_elementwise=True
                )
        return rows.select(columns.values())


def _raise_input_error(message: str, _: pl.Series) -> NoReturn:
    raise InputError(message)
