"""Format a result as an aligned table, Markdown, CSV or JSON."""

import json
import math
import re
import unicodedata
from collections.abc import Callable

import polars as pl

from polars_regmetrics._charts.formatting import format_number, list_key_names

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_TABLE_DIGITS = 5
# Parallel sums differ between runs in their last bits.
_EXPORT_DIGITS = 12
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$!#@:]|(?<![^\W_])_|_(?![^\W_])")


def escape_control_characters(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)


def _round_results(table: pl.DataFrame) -> pl.DataFrame:
    def round_value(value: float | None) -> float | None:
        return None if value is None else float(f"{value:.{_EXPORT_DIGITS}g}")

    key_names = list_key_names(table)
    return table.with_columns(
        pl.Series(column.name, list(map(round_value, column.to_list())), pl.Float64)
        for column in table
        if column.dtype.is_float() and column.name not in key_names
    )


def _format_value(value: object) -> str:
    return "; ".join(map(str, value)) if isinstance(value, list) else str(value)


def _measure_width(text: str) -> int:
    wide_count = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide_count - sum(bool(unicodedata.combining(c)) for c in text)


def _format_column(column: pl.Series, *, is_key: bool) -> list[str]:
    def format_cell(value: object) -> str:
        if value is None or isinstance(value, bool):
            return json.dumps(value)
        if isinstance(value, float) and not is_key:
            return format_number(value, digits=_TABLE_DIGITS)
        return f"{value:,}" if isinstance(value, int) and not is_key else _format_value(value)

    return list(map(escape_control_characters, [column.name, *map(format_cell, column.to_list())]))


def format_table(table: pl.DataFrame) -> str:
    """Return aligned columns, with results to `_TABLE_DIGITS` significant digits."""
    key_names = list_key_names(table)
    columns = []
    for column in table:
        cells = _format_column(column, is_key=column.name in key_names)
        width = max(map(_measure_width, cells))
        paddings = [" " * (width - _measure_width(cell)) for cell in cells]
        pairs = (paddings, cells) if column.dtype.is_numeric() else (cells, paddings)
        aligned = [left + right for left, right in zip(*pairs, strict=True)]
        columns.append([aligned[0], "-" * width, *aligned[1:]])
    return "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))


def _escape_markdown(text: str) -> str:
    """Return `text` so that it renders as itself: no markup, HTML, link, emoji or mention."""
    escaped = _MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], text)
    # GitHub finds mentions after it has removed the backslashes.
    return escaped.replace("@", "@&#8288;")


def format_markdown(table: pl.DataFrame) -> str:
    """Return a GitHub table, with the digits of `format_table`."""
    key_names, columns = list_key_names(table), []
    for column in table:
        name, *cells = map(
            _escape_markdown, _format_column(column, is_key=column.name in key_names)
        )
        columns.append([name, "---:" if column.dtype.is_numeric() else "---", *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would evaluate `text` as a formula."""
    return "'" + text if _FORMULA.match(text) else text


def format_csv(table: pl.DataFrame) -> str:
    """Return CSV in which no text can run as a formula."""
    columns = []
    for column in _round_results(table):
        dtype = column.dtype.base_type()
        if dtype in (pl.String, pl.Categorical, pl.Enum, pl.Duration) or dtype.is_nested():
            texts = [
                v if v is None else _escape_formula(_format_value(v)) for v in column.to_list()
            ]
            column = pl.Series(column.name, texts, pl.String)
        columns.append(column.alias(_escape_formula(column.name)))
    return pl.DataFrame(columns).write_csv()


def format_json(table: pl.DataFrame) -> str:
    """Return an array of row objects. JSON has no NaN or infinity, so those are strings."""

    def convert_cell(value: object) -> object:
        return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value

    rows = [
        {name: convert_cell(value) for name, value in row.items()}
        for row in _round_results(table).to_dicts()
    ]
    return json.dumps(rows, indent=2, default=str, ensure_ascii=False) + "\n"


FORMATTERS: frozendict[str, Callable[[pl.DataFrame], str]] = frozendict(
    table=format_table, csv=format_csv, json=format_json, markdown=format_markdown
)
