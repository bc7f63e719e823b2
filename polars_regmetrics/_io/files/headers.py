"""Find a header row, and match its cells to the caller's column names."""

import re
from collections.abc import Collection, Sequence

from polars_regmetrics._core.errors import InputError

MAX_HEADER_ROWS = 50
LINE = "§line"
"""The internal column that holds each row's line number."""

_UNNAMED = re.compile(r"(Unnamed: \d+|__UNNAMED__\d+|__index_level_\d+__)?")


def normalize_name(name: str) -> str:
    """Return `name` without differences in letter case and whitespace."""
    return " ".join(name.split()).casefold()


def is_unnamed(name: str) -> bool:
    """Return whether `name` is empty, or a writer's placeholder for an index column."""
    return bool(_UNNAMED.fullmatch(name))


def score_header(cells: Sequence[str], required_names: Collection[str]) -> tuple[int, int]:
    """Rank a candidate header by its required names, then by its non-empty cells."""
    matches = set(map(normalize_name, required_names)) & set(map(normalize_name, cells))
    return len(matches), sum(map(bool, cells))


def match_spelling(names: Sequence[str], expected_names: Collection[str]) -> list[str]:
    """Return `names`, spelled as in `expected_names` where only case or whitespace differs."""
    spellings = {normalize_name(name): name for name in expected_names if name not in names}
    return [
        name if name in expected_names else spellings.get(normalize_name(name), name)
        for name in names
    ]


def normalize_header(
    cells: Sequence[str], required_names: Collection[str], file_name: str
) -> list[str]:
    """Return a distinct, non-empty column name for each of the header's `cells`."""
    stripped = [cell if cell in required_names else cell.strip() for cell in cells]
    header: list[str] = []
    for index, name in enumerate(match_spelling(stripped, required_names)):
        if name in header and name in required_names:
            raise InputError(f'"{file_name}" has two columns named "{name}". Rename one of them.')
        name = name or f"Unnamed: {index}"
        header.append(f"{name} ({index + 1})" if name in header else name)
    return header
