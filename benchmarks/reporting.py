"""The benchmarks' shared command line, and their tables in docs/benchmarks.md."""

import argparse
import re
from pathlib import Path

PAGE_PATH = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def build_parser(description, *, has_filters=False):
    """Return a parser of `--write`, `--size-factor` and, if `has_filters`, name filters."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--size-factor", type=float, default=1.0, help="multiply each row or run count by this"
    )
    # A filtered run must not replace a complete table.
    exclusive = parser.add_mutually_exclusive_group()
    exclusive.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    if has_filters:
        exclusive.add_argument("filters", nargs="*", help="run the names that contain every filter")
    return parser


def is_selected(name, filters):
    """Return whether `name` contains every string in `filters`."""
    return all(substring in name for substring in filters)


def _format_cell(value, digits):
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else digits}f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else value


def format_table(table, digits=2):
    """Return `table` as Markdown, with `digits` decimals for floats under 100."""
    body = [[_format_cell(value, digits) for value in row] for row in table.iter_rows()]
    rows = [table.columns, ["---"] * table.width, *body]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write_section(marker, text):
    """Replace the text between `<!-- marker -->` and `<!-- end -->` in docs/benchmarks.md."""
    pattern = rf"(?s)(<!-- {marker} -->\n).*?(?=<!-- end -->)"
    page = PAGE_PATH.read_text(encoding="utf-8")
    page, match_count = re.subn(pattern, lambda match: match[1] + text, page)
    if match_count != 1:
        raise LookupError(f"{PAGE_PATH} has {match_count} markers <!-- {marker} -->, expected 1.")
    PAGE_PATH.write_text(page, encoding="utf-8")


def emit_table(marker, table, *, write, digits=2):
    """Print `table` and, if `write`, store it at `marker` in docs/benchmarks.md."""
    text = format_table(table, digits)
    print(text)
    if write:
        write_section(marker, text)
