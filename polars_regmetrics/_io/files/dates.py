"""Infer the candidate formats of a text column of dates."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

DATE_NAME = re.compile(r"(?i)(^|[_ ])date($|[_ ])")
UTC_OFFSET = r" ?(Z|UTC|[-+][0-9]{2}(:?[0-9]{2})?)$"

_DAY, _MONTH_NAME, _YEAR = "[0-9]{1,2}", "[A-Za-z]{3,9}", "(19|20)[0-9]{2}"


def _list_numeric_formats(mark: str, year: str) -> list[str]:
    day_first, month_first = f"%d{mark}%m{mark}{year}", f"%m{mark}%d{mark}{year}"
    formats = [day_first] if mark == "." else [day_first, month_first]
    return [*formats, f"%y{mark}%m{mark}%d"] if year == "%y" else formats


_DAY_FORMATS = {
    **{rf"[0-9]{{4}}[{m}]{_DAY}[{m}]{_DAY}": [f"%Y{m}%m{m}%d"] for m in "-/."},
    **{rf"{_DAY}[{m}]{_DAY}[{m}][0-9]{{4}}": _list_numeric_formats(m, "%Y") for m in "-/."},
    **{rf"[0-9]{{2}}[{m}][0-9]{{2}}[{m}][0-9]{{2}}": _list_numeric_formats(m, "%y") for m in "-."},
    rf"{_DAY}/{_DAY}/[0-9]{{2}}": _list_numeric_formats("/", "%y"),
    **{rf"{_DAY}{m}{_MONTH_NAME}{m}[0-9]{{4}}": [f"%d{m}%B{m}%Y"] for m in " -"},
    rf"{_DAY}-{_MONTH_NAME}-[0-9]{{2}}": ["%d-%B-%y"],
    rf"{_MONTH_NAME} {_DAY}, [0-9]{{4}}": ["%B %d, %Y"],
}
# These also serve as labels or codes beside a full date, so they are only a fallback time column.
_COMPACT_FORMAT = "%Y%m%d"
_FALLBACK_FORMATS = {
    rf"{_YEAR}[01][0-9][0-3][0-9]": [_COMPACT_FORMAT],
    **{rf"{_YEAR}{m}[01][0-9]": [f"%Y{m}%m"] for m in "-/M"},
    **{rf"[01]?[0-9]{m}{_YEAR}": [f"%m{m}%Y"] for m in "-/"},
    **{rf"{_MONTH_NAME}{m}{_YEAR}": [f"%B{m}%Y"] for m in " -"},
    **{rf"{_YEAR}{m}Q[1-4]": [f"%Y{m}Q%m"] for m in ("", " ", "-")},
}
_FORMATS = {
    **{rf"^{pattern}($|[ T][0-9]{{1,2}}:)": formats for pattern, formats in _DAY_FORMATS.items()},
    **{rf"^{pattern}$": formats for pattern, formats in _FALLBACK_FORMATS.items()},
}
# A superset of `_FORMATS` that compiles much faster.
_DATE_LIKE = (
    r"^([0-9A-Za-z]+[-/. ][0-9A-Za-z]+,?[-/. ][0-9]"
    r"|(19|20)[0-9]{2}([-/ MQ]|[01][0-9]{3}$)|[0-9A-Za-z]+[-/ ](19|20)[0-9]{2}$)"
)
_QUARTER_MONTHS = {"Q1": "Q01", "Q2": "Q04", "Q3": "Q07", "Q4": "Q10"}
_CLOCK_FORMATS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"]
_NAIVE_SUFFIXES = ["", *(f"{gap}{clock}" for gap in " T" for clock in _CLOCK_FORMATS)]
_ZONED_SUFFIXES = [
    f"{gap}{clock}{zone}"
    for gap in " T"
    for clock in _CLOCK_FORMATS[:2]
    for zone in ("%#z", " UTC")
]


@dataclass(frozen=True)
class DateFormats:
    """The candidate formats of a column's date part, and the formats of the time after it."""

    candidates: Sequence[str]
    time_suffixes: Sequence[str]
    dtype: pl.Date | pl.Datetime
    is_fallback: bool = False
    cell_count: int = 0
    """The cells that resemble a date."""
    is_varying: bool = False

    def parse_cell(self, cell: pl.Expr, format: str) -> pl.Expr:
        """Parse `cell` with one of the `candidates`, giving null where it does not match."""
        if re.search("%-?[mbB]", format) and not re.search("%-?[de]", format):
            # Polars requires a day, so a month or a quarter is parsed as its first one.
            cell, format = "1 " + cell.str.replace_many(_QUARTER_MONTHS), "%d " + format
        parsed = pl.coalesce(
            cell.str.strptime(self.dtype, format + suffix, strict=False)
            for suffix in self.time_suffixes
        )
        # %Y also accepts two digits, as a year of the first century.
        return pl.when(parsed.dt.year() >= 100).then(parsed) if "%Y" in format[1:] else parsed


def is_date_like(cell: pl.Expr, date_format: str | None) -> pl.Expr:
    """Return whether `cell` can be in `date_format` or in a known format."""
    is_known = cell.str.contains(_DATE_LIKE)
    if date_format is None:
        return is_known
    return is_known | cell.str.to_datetime(date_format, strict=False).is_not_null()


def infer_date_formats(
    name: str, layouts: Sequence[tuple[str, str, int]], date_format: str | None
) -> DateFormats | None:
    """Return the most common date formats in column `name`, if there are any.

    `layouts` has the least cell, the greatest cell and the size of each group of cells that differ
    only in their digits.
    """
    examples = pl.DataFrame({"cell": [cell for *cells, _ in layouts for cell in cells]})
    counts = Counter[str]()
    for least, greatest, count in layouts:
        cells = pl.Series([least, greatest])
        if date_format and cells.str.to_datetime(date_format, strict=False).count():
            counts[date_format] += count
        elif pattern := next((p for p in _FORMATS for cell in cells if re.match(p, cell)), None):
            counts[pattern] += count
    if not counts:
        return None
    pattern = date_format if date_format and counts[date_format] else counts.most_common(1)[0][0]
    candidates = _FORMATS.get(pattern, [pattern])
    is_fallback = pattern in _FORMATS and candidates in _FALLBACK_FORMATS.values()
    cell_count, is_varying = counts.total(), examples["cell"].n_unique() > 1
    if candidates == [_COMPACT_FORMAT] and is_fallback and not DATE_NAME.search(name):
        return None
    has_clock = any(code in candidates[0] for code in ("%H", "%I", "%T", "%s"))
    groups = [([""] if "z" in candidates[0] else _ZONED_SUFFIXES, "UTC"), (_NAIVE_SUFFIXES, None)]
    if not any(":" in cell for cell in examples["cell"]) and "z" not in candidates[0]:
        groups = [([""], None)]
    for suffixes, time_zone in groups:
        dtype = pl.Datetime("us", time_zone)
        matches = examples.select(
            pl.any_horizontal(
                DateFormats(candidates, [suffix], dtype).parse_cell(pl.col("cell"), format).count()
                for format in candidates
            ).alias(str(index))
            for index, suffix in enumerate(suffixes)
        )
        if used := [
            suffix for suffix, is_used in zip(suffixes, matches.row(0), strict=True) if is_used
        ]:
            is_date = used == [""] and not has_clock
            return DateFormats(
                candidates,
                used,
                pl.Date() if is_date else dtype,
                is_fallback,
                cell_count,
                is_varying,
            )
    return None
