"""JSON Lines, and a JSON array of row objects."""

import codecs
import json
from typing import Any

import polars as pl

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._io.files.data_file import DataFile
from polars_regmetrics._io.files.headers import LINE
from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.files.read_errors import build_empty_file_error


def read_json(file: DataFile, options: ReadOptions) -> pl.LazyFrame:
    """Read the rows of `file`, with each row's `LINE`."""
    content = file.convert_to_utf8(options.encoding).read_bytes().removeprefix(codecs.BOM_UTF8)
    if not content.strip():
        raise build_empty_file_error(file.name)
    is_array = content.lstrip().startswith(b"[")
    try:
        table = (pl.read_json if is_array else pl.read_ndjson)(content, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        # Python writes NaN and Infinity, which Polars rejects. Its parser also reports the line.
        rows: list[Any] = []
        for index, text in enumerate([content] if is_array else content.splitlines()):
            try:
                rows += json.loads(text) if is_array else [json.loads(text)] if text.strip() else []
            except json.JSONDecodeError as error:
                location = f'Line {index + error.lineno} of "{file.name}"'
                raise InputError(f"{location} is not JSON: {error.msg}. Correct it.") from None
        if not all(isinstance(row, dict) for row in rows):
            raise InputError(f'"{file.name}" must have one JSON object for each row.') from None
        table = pl.from_dicts(rows, infer_schema_length=None, strict=False)
    return table.lazy().with_row_index(LINE, 1)
