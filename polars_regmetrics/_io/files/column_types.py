"""Infer whether a text column holds numbers, dates, Booleans or labels.

A dtype is chosen only if every cell parses as it. An ambiguous column is a `ParseFailure`.
"""

import string
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_regmetrics._core.columns import raise_where, to_expr
from polars_regmetrics._io.files.dates import (
    DATE_NAME,
    UTC_OFFSET,
    DateFormats,
    infer_date_formats,
    is_date_like,
)
from polars_regmetrics._io.files.headers import is_unnamed
from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.time_zones import find_time_zone

MISSING_PATTERN = r"(?i)^(|na|n/a|#n/a|n\.a\.|<na>|null|none|nat|\\N|\u2013|\u2014)$"

_NON_FINITE = "(?i:nan|inf|infinity)"
_DIGIT_GAP = "[ \u00a0\u202f'\u2019]"
_CURRENCY = "[$€£¥]"


def _build_number_pattern(decimal_mark: str, thousands_mark: str) -> str:
    integer = rf"[0-9]+|[1-9][0-9]{{0,2}}(({thousands_mark}|{_DIGIT_GAP})[0-9]{{3}})+"
    digits = rf"(({integer})({decimal_mark}[0-9]*)?|{decimal_mark}[0-9]+)([eE][-+]?[0-9]+)?"
    currency = rf"({_CURRENCY}{_DIGIT_GAP}*)?"
    amount = rf"{currency}{digits}({_DIGIT_GAP}?{_CURRENCY})?"
    return rf"^{currency}([-+\u2212]?({amount}|{_NON_FINITE})|\({amount}\)|{digits}-)$"


_PATTERNS = {
    "integer": r"^-?[0-9]{1,18}$",
    "code": (
        r"^(\+[0-9]+|-?0[0-9]+.*|[0-9]{19,}|\([0-9]+\)|[0-9]+-"
        rf"|[-(]?{_CURRENCY}.*|.*{_CURRENCY}\)?)$"
    ),
    "boolean": r"(?i)^(true|false)$",
    "plain": rf"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|{_NON_FINITE})$",
    ".": _build_number_pattern(r"\.", ","),
    ",": _build_number_pattern(",", r"\."),
    # One mark followed by three digits can be a decimal mark or a thousands mark.
    "ambiguous,": r"^[^0-9.,]*[1-9][0-9]{0,2},[0-9]{3}[^0-9.,]*$",
    "ambiguous.": r"^[^0-9.,]*[1-9][0-9]{0,2}\.[0-9]{3}[^0-9.,]*$",
    "grouped,": r",[0-9]{3}[.,]",
    "grouped.": r"\.[0-9]{3}[.,]",
}
# Two different cells of this form never parse to the same Float64.
_CANONICAL_FLOAT = r"^(-?[1-9][0-9]*\.0|0\.0|-?(0|[1-9][0-9]*)\.[0-9]*[1-9])$"
# The no-break space, and full-width letters and digits.
_ASCII_EQUIVALENTS = {
    "\u00a0": " ",
    **{chr(ord(c) + 0xFEE0): c for c in string.ascii_letters + string.digits},
}
_SERIAL_DATE_RANGE = (20_000, 60_000)
_OTHER_MARK = {".": ",", ",": "."}
# A first field with this many values is the day of the month, not a two-digit year.
_MIN_DAY_COUNT = 28
_MIN_FALLBACK_DATE_RATE = 0.9


@dataclass(frozen=True, eq=False)
class ColumnParser:
    """Converts a text column. `value` raises on a cell that does not parse."""

    value: pl.Expr
    dtype: pl.DataType
    is_plain_float: bool = False
    """Whether the CSV reader's faster float parser gives the same result."""
    is_conclusive: bool = True
    """False if rows outside a sample could change the result without an error."""


@dataclass(frozen=True, eq=False)
class ParseFailure:
    """Why a column cannot be parsed, and which of its cells are the cause."""

    is_invalid: pl.Expr
    reason: str
    dtype: pl.DataType


type Parsers = Mapping[str, ColumnParser | ParseFailure]


def is_serial_date(column: pl.Series) -> bool:
    """Return whether a numeric `column` holds spreadsheet dates that lost their format."""
    is_named = column.dtype.is_numeric() and bool(DATE_NAME.search(column.name))
    return is_named and column.is_between(*_SERIAL_DATE_RANGE).all()


def _normalize_cell(name: str) -> pl.Expr:
    """Return the cell without surrounding whitespace, or null for a missing-value marker."""
    stripped = to_expr(name).str.strip_chars()
    return pl.when(~stripped.str.contains(MISSING_PATTERN)).then(stripped)


def _to_long_format(rows: pl.LazyFrame, names: Sequence[str]) -> pl.LazyFrame:
    """Unpivot `names`, so that the columns share each compiled pattern."""
    indexed = rows.select(to_expr(name).alias(str(index)) for index, name in enumerate(names))
    return indexed.unpivot()


def _infer_formats(
    rows: pl.LazyFrame, names: Sequence[str], date_format: str | None
) -> dict[str, DateFormats]:
    """Return the formats of each column that has a cell which resembles a date."""
    if not names:
        return {}
    cell = pl.col("cell")
    cells = _to_long_format(rows, names).select("variable", cell=pl.col("value").str.strip_chars())
    dates = cells.filter(is_date_like(cell, date_format))
    groups = dates.group_by("variable", cell.str.replace_all("[0-9]", "0").alias("layout"))
    layouts = groups.agg(least=cell.min(), greatest=cell.max(), count=pl.len())
    formats = {}
    for (index,), table in layouts.collect(engine="streaming").group_by("variable"):
        name = names[int(index)]
        if found := infer_date_formats(
            name, table["least", "greatest", "count"].rows(), date_format
        ):
            formats[name] = found
    return formats


def _count_matches(
    rows: pl.LazyFrame, names: Sequence[str], formats: Mapping[str, DateFormats]
) -> dict[str, Counter[str]]:
    """Count, for each column, the cells that pass each test."""
    cell, raw_cell = pl.col("cell"), pl.col("value")
    totals = {key: cell.str.contains(pattern).sum() for key, pattern in _PATTERNS.items()}
    totals |= {
        "filled": cell.count(),
        "changed": cell.ne_missing(raw_cell).sum(),
        "serial": cell.cast(pl.Float64, strict=False).is_between(*_SERIAL_DATE_RANGE).sum(),
    }
    for name, date_formats in formats.items():
        own_cell = pl.when(pl.col("variable") == str(names.index(name))).then(cell)
        for format in date_formats.candidates:
            totals[f"{name} {format}"] = date_formats.parse_cell(own_cell, format).count()
    aggregates = (total.alias(f"total {index}") for index, total in enumerate(totals.values()))
    table = (
        _to_long_format(rows, names)
        .with_columns(cell=_normalize_cell("value"))
        .group_by("variable")
        .agg(aggregates)
    )
    counts = {name: Counter[str]() for name in names}
    for index, *values in table.collect(engine="streaming").iter_rows():
        counts[names[int(index)]].update(dict(zip(totals, values, strict=True)))
    return counts


def _select_date_columns(
    formats: Mapping[str, DateFormats], counts: Mapping[str, Counter[str]], options: ReadOptions
) -> set[str]:
    """Choose the date columns. A fallback or unnamed one counts only if no other date varies."""
    names, fallback_names = set(), []
    for name in (name for name in counts if name in formats):
        filled_count = counts[name]["filled"]
        match_count = counts[name][f"{name} {formats[name].candidates[0]}"]
        if 2 * formats[name].cell_count <= filled_count or (
            formats[name].is_fallback and match_count < _MIN_FALLBACK_DATE_RATE * filled_count
        ):
            continue
        if name in options.required_names or not (formats[name].is_fallback or is_unnamed(name)):
            names.add(name)
        elif formats[name].is_varying:
            fallback_names.append(name)
    if any(formats[name].is_varying for name in names):
        return names
    return names.union(sorted(fallback_names, key=lambda name: formats[name].is_fallback)[:1])


def infer_parsers(
    rows: pl.LazyFrame,
    options: ReadOptions,
    *,
    untyped_names: Collection[str],
    has_semicolons: bool,
    has_typed_dates: bool,
) -> Parsers:
    """Read all `rows`, and choose a parser for each of their columns.

    Only `untyped_names` and numeric roles can become numbers: in a typed format, text stays text.
    """
    names = rows.collect_schema().names()
    other_names = [name for name in names if name not in options.numeric_names]
    formats = _infer_formats(rows, other_names, options.date_format)
    if has_typed_dates:
        formats = {
            n: f for n, f in formats.items() if not f.is_fallback or n in options.required_names
        }
    counts = _count_matches(rows, names, formats)
    date_names = _select_date_columns(formats, counts, options)
    marks = {
        mark
        for count in counts.values()
        for mark, other_mark in _OTHER_MARK.items()
        if count[mark] == count["filled"] > count[other_mark]
    }
    file_mark = marks.pop() if len(marks) == 1 else None if has_semicolons or marks else "."
    parsers: dict[str, ColumnParser | ParseFailure] = {}
    for name, count in counts.items():
        if name in date_names:
            parser = _infer_date_parser(rows, name, formats[name], count)
        elif name in options.numeric_names or name in untyped_names:
            parser = _infer_value_parser(name, count, options, file_mark)
        else:
            parser = build_label_parser(name)
        if isinstance(parser, ColumnParser) and parser.dtype == pl.String:
            # Dates can be the majority outside a sample in which they are a minority.
            has_few_dates = name in formats and 2 * formats[name].cell_count <= count["filled"]
            parser = replace(parser, is_conclusive=count["filled"] > 0 and not has_few_dates)
        parsers[name] = parser
    return parsers


def build_label_parser(name: str) -> ColumnParser:
    """Return the parser that keeps column `name` as text."""
    cell = to_expr(name)
    normalized = cell.str.normalize("NFC").str.replace_many(_ASCII_EQUIVALENTS)
    # Normalization is slow, and changes no ASCII text.
    is_ascii = cell.str.len_bytes() == cell.str.len_chars()
    label = pl.when(is_ascii).then(cell).otherwise(normalized).str.strip_chars()
    # "NA" can be Namibia or North America, so only an empty label is missing.
    return ColumnParser(label.replace("", None), pl.String())


def find_duplicate_spellings(rows: pl.LazyFrame, numbers: Mapping[str, pl.Expr]) -> set[str]:
    """Return the columns in which two cells give one of their `numbers`, as 1.1 and 1.10 do."""
    cells = {name: to_expr(name).str.strip_chars() for name in numbers}
    irregular_numbers = rows.select(
        number.filter(~cells[name].str.contains(_CANONICAL_FLOAT) & number.is_not_nan())
        .unique()
        .implode()
        .alias(name)
        for name, number in numbers.items()
    ).collect()
    # Only a number that has a non-canonical spelling can have two.
    candidates = [column for column in irregular_numbers if len(column.item())]
    spelling_counts = rows.select(
        cells[column.name].filter(numbers[column.name].is_in(column)).n_unique()
        for column in candidates
    ).collect()
    return {c.name for c in candidates if spelling_counts[c.name].item() > len(c.item())}


def _infer_value_parser(
    name: str, count: Counter[str], options: ReadOptions, file_mark: str | None
) -> ColumnParser | ParseFailure:
    filled_count = count["filled"]
    cell = _normalize_cell(name) if count["changed"] else to_expr(name)
    if filled_count and count["boolean"] == filled_count:
        text, values = _normalize_cell(name).str.to_lowercase(), {"true": True, "false": False}
        return ColumnParser(text.replace_strict(values, return_dtype=pl.Boolean), pl.Boolean())
    if name not in options.numeric_names:
        if not filled_count or count["code"] or max(count["."], count[","]) < filled_count:
            return build_label_parser(name)
        if count["serial"] == filled_count and DATE_NAME.search(name):
            reason = "looks like a spreadsheet's serial number for a date. Format it as a date"
            return ParseFailure(cell.is_not_null(), reason, pl.Date())
        if count["integer"] == filled_count:
            # A leading zero or plus sign outside the sample would make the column labels.
            integer = cell.cast(pl.Int64)
            is_code = (cell < "1") & (integer >= 0) & (cell != "0")
            return ColumnParser(integer + raise_where(is_code, "a code").cast(pl.Int64), pl.Int64())
    mark = options.decimal or _infer_decimal_mark(count, file_mark)
    if mark is None:
        pattern = _PATTERNS["ambiguous," if count["ambiguous,"] else "ambiguous."]
        reason = (
            "may have a decimal mark or a thousands mark. Name the decimal mark "
            'with --decimal "." or --decimal "," (decimal= in Python)'
        )
        return ParseFailure(cell.str.contains(pattern), reason, pl.Float64())
    is_number = cell.str.contains(_PATTERNS[mark])
    if count[mark] < filled_count:
        reason = "is not a number. Correct the cell, or leave it empty"
        return ParseFailure(~is_number, reason, pl.Float64())
    if mark == "." and count["plain"] == filled_count:
        return ColumnParser(cell.cast(pl.Float64), pl.Float64(), not count["changed"])
    digits = cell.str.replace_all(f"{_DIGIT_GAP}|{_CURRENCY}|[{_OTHER_MARK[mark]})]", "")
    plain = digits.str.replace_many(["\u2212", "(", mark], ["-", "-", "."])
    text = pl.when(is_number).then(plain.str.strip_suffix("-")).otherwise(cell + "?")
    sign = pl.when(cell.str.ends_with("-")).then(-1).otherwise(1)
    return ColumnParser(text.cast(pl.Float64) * sign, pl.Float64(), is_conclusive=False)


def _infer_decimal_mark(count: Counter[str], file_mark: str | None) -> str | None:
    """Return the column's decimal mark, or None if its cells are ambiguous."""
    if count["."] == count[","]:
        mark = file_mark or (None if count["ambiguous."] + count["ambiguous,"] else ".")
    else:
        mark = "." if count["."] > count[","] else ","
    if mark is None or count[mark] < count["filled"]:
        return mark
    # A thousands mark is accepted only if a cell of the same column proves it.
    other_mark = _OTHER_MARK[mark]
    return None if count[f"ambiguous{other_mark}"] and not count[f"grouped{other_mark}"] else mark


def _infer_date_parser(
    rows: pl.LazyFrame, name: str, formats: DateFormats, count: Counter[str]
) -> ColumnParser | ParseFailure:
    cell = _normalize_cell(name)
    hint = 'with --date-format, as in "%d/%m/%Y" (date_format= in Python)'
    best = max(formats.candidates, key=lambda format: count[f"{name} {format}"])
    valid_formats = [f for f in formats.candidates if count[f"{name} {f}"] == count["filled"]]
    parsed = formats.parse_cell(cell, best)
    is_invalid = cell.is_not_null() & parsed.is_null()
    if not valid_formats:
        reason = f"is not a date like the others. Correct the cell, or give the format {hint}"
        return ParseFailure(is_invalid, reason, formats.dtype)
    if len(valid_formats) > 1 and valid_formats[-1].startswith("%y"):
        first_fields = rows.select(cell.str.head(2).drop_nulls().n_unique()).collect().item()
        valid_formats = valid_formats[: -1 if first_fields >= _MIN_DAY_COUNT else None]
    if len(valid_formats) > 1:
        fields = [{"d": "day", "m": "month", "y": "year"}[format[1]] for format in valid_formats]
        reason = f"may have the {' or the '.join(fields)} first. Give the format {hint}"
        return ParseFailure(cell.is_not_null(), reason, formats.dtype)
    is_conclusive = True
    if isinstance(formats.dtype, pl.Datetime) and formats.dtype.time_zone:
        offsets = rows.select(cell.str.extract(UTC_OFFSET, 0).drop_nulls().unique()).collect()
        if is_conclusive := offsets.height == 1:
            is_invalid |= ~cell.str.ends_with(offsets.item())
        local_suffixes = [
            suffix.removesuffix("%#z").removesuffix(" UTC") for suffix in formats.time_suffixes
        ]
        local_formats = replace(formats, time_suffixes=local_suffixes, dtype=pl.Datetime("us"))
        local_format = best.partition("%z")[0].partition("%:z")[0].partition("%#z")[0].rstrip()
        local_time = local_formats.parse_cell(cell.str.replace(UTC_OFFSET, ""), local_format)
        parsed = parsed.dt.convert_time_zone(find_time_zone(rows, parsed, local_time))
    value = pl.when(raise_where(is_invalid, "not a date") == 0).then(parsed)
    return ColumnParser(value, formats.dtype, is_conclusive=is_conclusive)
