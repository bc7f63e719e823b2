"""ISO 8601 dates in a text column, as SQLite and JSON hold them."""

import re

import polars as pl

from polars_regmetrics._core.columns import to_expr

_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_OFFSET = r"(Z|[-+]\d\d(:?\d\d)?)"


def list_text_names(schema: pl.Schema) -> list[str]:
    """Return the user's columns of text."""
    return [
        name
        for name, dtype in schema.items()
        if isinstance(dtype, pl.String | pl.Categorical | pl.Enum) and not name.startswith("§")
    ]


def parse_text_dates(sample: pl.DataFrame) -> dict[str, pl.Expr]:
    """Return the time of each text column of `sample` in which most cells are ISO 8601 dates.

    >>> sample = pl.DataFrame({"day": ["2026-01-31", ""], "store": ["a", "b"]})
    >>> sample.select(**parse_text_dates(sample)).rows()
    [(datetime.date(2026, 1, 31),), (None,)]
    """
    found = {}
    for column in sample:
        cells = column.drop_nulls().head(100).cast(pl.String).to_list()
        cells = [cell for cell in cells if cell]
        matches = [
            m for cell in cells if (m := re.fullmatch(f"{_DATE}({_CLOCK}{_OFFSET}?)?", cell))
        ]
        if 2 * len(matches) <= len(cells):
            continue
        text = to_expr(column.name).cast(pl.String)
        if not any(match[1] for match in matches):
            found[column.name] = text.str.head(10).str.to_date("%F", strict=False)
            continue
        has_offset = any(match[4] for match in matches)
        formats = [f"%FT{clock}{'%#z' * has_offset}" for clock in ("%T%.f", "%R")]
        found[column.name] = pl.coalesce(
            text.str.replace(" ", "T", literal=True).str.to_datetime(
                each, time_unit="us", time_zone="UTC" if has_offset else None, strict=False
            )
            for each in (*formats, "%F")
        )
    return found
