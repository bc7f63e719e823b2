"""Excel workbooks: find the sheet and the header from the columns that the caller named."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from importlib.util import find_spec

import polars as pl
lazy import fastexcel

from polars_regmetrics._core.errors import InputError, build_name_error, format_names
from polars_regmetrics._io.files.column_types import is_serial_date
from polars_regmetrics._io.files.data_file import DataFile
from polars_regmetrics._io.files.headers import (
    LINE,
    MAX_HEADER_ROWS,
    normalize_header,
    normalize_name,
    score_header,
)
from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.files.read_errors import build_empty_file_error

_ERROR_CELL = re.compile(r"'Error\((\w+)\)'$")


def read_excel(file: DataFile, options: ReadOptions) -> pl.LazyFrame:
    """Read the table in `file`, with each row's `LINE`."""
    if not (find_spec("fastexcel") and find_spec("pyarrow")):
        raise InputError(
            'Reading Excel needs the "excel" extra: pip install "fastexcel[pyarrow]", '
            "or save the file as CSV."
        )
    if not file.byte_count:
        raise build_empty_file_error(file.name)
    try:
        return _read_table(fastexcel.read_excel(file.content), file.name, options)
    except fastexcel.FastExcelError as error:
        raise InputError(f'Cannot read "{file.name}": {error}') from None


def _find_header(
    workbook: fastexcel.ExcelReader, file_name: str, options: ReadOptions
) -> tuple[str, int, list[str]]:
    """Return the sheet name, row index and cells of the row with the most required names."""
    sheet_names = workbook.sheet_names
    if options.sheet is not None and options.parameter is None:
        if options.sheet not in sheet_names:
            raise build_name_error("sheet", options.sheet, sheet_names)
        sheet_names = [options.sheet]
    score_row = partial(score_header, required_names=options.required_names)
    headers = []
    for name in sheet_names:
        head = workbook.load_sheet(
            name, header_row=None, skip_rows=0, n_rows=MAX_HEADER_ROWS, dtypes="string"
        )
        rows = [[cell or "" for cell in row] for row in pl.DataFrame(head).iter_rows()] or [[]]
        cells = max(rows, key=score_row)
        headers.append((name, rows.index(cells), cells))

    def score_sheet(header: tuple[str, int, list[str]]) -> tuple[int, bool, bool, bool]:
        """One workbook can hold the predictions, and a history or actuals with fewer columns."""
        name, _, cells = header
        return (
            score_row(cells)[0],
            normalize_name(name) == options.parameter,
            not score_header(cells, options.predicted_names)[0],
            name == options.sheet,
        )

    best_score = max(map(score_sheet, headers))
    best_headers = [header for header in headers if score_sheet(header) == best_score]
    if len(best_headers) > 1 and best_score[0]:
        names = format_names(name for name, _, _ in best_headers)
        fix = "Choose one with --sheet (sheet= in Python)."
        if options.parameter is not None:
            fix = f'Name the one for {options.parameter}= "{options.parameter}".'
        raise InputError(f'Several sheets of "{file_name}" have the columns: {names}. {fix}')
    return best_headers[0]


def _read_table(
    workbook: fastexcel.ExcelReader, file_name: str, options: ReadOptions
) -> pl.LazyFrame:
    sheet_name, header_index, cells = _find_header(workbook, file_name, options)
    header = normalize_header(cells, options.required_names, file_name)
    load_body = partial(
        workbook.load_sheet, sheet_name, header_row=None, skip_rows=header_index + 1
    )
    sheet = load_body(schema_sample_rows=None)
    columns = dict(zip(header, pl.DataFrame(sheet), strict=False))
    numeric_names = [name for name in options.numeric_names if name in columns]
    if any(columns[name].has_nulls() for name in numeric_names):
        _check_error_cells(sheet, header, numeric_names, file_name)
    if mixed_names := [name for name in numeric_names if columns[name].dtype == pl.String]:
        # fastexcel rounds the numbers in a text column. Only a numeric cell loads as a Boolean.
        floats, booleans = (pl.DataFrame(load_body(dtypes=dtype)) for dtype in ("float", "boolean"))
        for name in mixed_names:
            is_number = booleans.to_series(header.index(name)).is_not_null()
            numbers = map(_format_number, floats.to_series(header.index(name)).filter(is_number))
            columns[name].scatter(is_number.arg_true(), pl.Series(list(numbers), dtype=pl.String))
    table = pl.DataFrame(
        _cast_to_narrow_dtype(column.alias(name)) for name, column in columns.items()
    )
    return table.lazy().with_row_index(LINE, header_index + 2)


def _check_error_cells(
    sheet: fastexcel.ExcelSheet, header: Sequence[str], names: Sequence[str], file_name: str
) -> None:
    """Raise `InputError` for a formula error in `names`. Only #N/A means a missing value."""
    _, report = sheet.to_arrow_with_errors()
    for error in report.errors if report else []:
        row_index, column_index = error.position
        match = _ERROR_CELL.search(error.detail)
        if match and match[1] != "NA" and header[column_index] in names:
            raise InputError(
                f'Column "{header[column_index]}", line {row_index + 1} of "{file_name}": the '
                f'formula error "{match[1]}" is not a number. Correct the cell, or leave it empty.'
            )


def _format_number(value: float) -> str:
    """Write `value` exactly and without a decimal mark, so that it parses under either mark."""
    sign, digits, exponent = Decimal(repr(value)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def _cast_to_narrow_dtype(column: pl.Series) -> pl.Series:
    """Undo Excel's storage of integers as floats and of dates as datetimes."""
    for narrow_dtype, wide_dtype in ((pl.Int64, pl.Float64), (pl.Date, pl.Datetime)):
        if column.dtype == wide_dtype:
            narrowed = column.cast(narrow_dtype, strict=False)
            column = narrowed if narrowed.cast(column.dtype).equals(column) else column
    # As text, serial dates get the same error as in a CSV file.
    return column.cast(pl.String) if is_serial_date(column) else column
