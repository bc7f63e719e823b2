"""Detect rows of totals, subtotals and averages, which are not observations.

The first such row summarizes all rows above it, whatever its label. Because ordinary data can add
up by chance, a matching row is rejected only with further evidence.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import polars as pl

from polars_regmetrics._io.files.headers import LINE

_LABEL_PATTERN = (
    r"(?i)^\W*(all|overall|ø|(\w+\W+){0,2}((sub|grand)?total(s|e|es)?|totaal|(zwischen)?summe|sum"
    r"|gesamt(summe|ergebnis)?|suma|somme|average|avg|mean|mittelwert|durchschnitt|moyenne"
    r"|promedio|итого|[合总總小][计計]|平均)(\W.{0,20})?)\W*$"
)
_MAX_FOOTER_ROWS = 10
_MAX_CANDIDATE_ROWS = 100
_MAX_COMMON_LABELS = 10
_MIN_SUMMARIZED_ROWS = 3
# The cells are often rounded after their total was computed.
_SUM_TOLERANCE = 1e-3
_MEAN_PRECISION = 1e-4


@dataclass(frozen=True)
class _Cell:
    """A numeric cell, with statistics of the other cells that it could summarize."""

    value: float
    total: float
    count: int
    nonzero_count: int
    max_magnitude: float

    @property
    def resolution(self) -> float:
        """The unit of the last decimal in `value`."""
        return next((10.0**-d for d in range(9) if round(self.value, d) == self.value), 1e-9)

    @property
    def is_sum(self) -> bool:
        tolerance = self.resolution / 2 + _SUM_TOLERANCE * abs(self.value)
        return self.nonzero_count > 0 and abs(self.value - self.total) <= tolerance

    @property
    def is_mean(self) -> bool:
        return self.count > 1 and abs(self.value - self.total / self.count) <= 0.6 * self.resolution

    @property
    def evidence_count(self) -> int:
        """The number of properties, from 0 to 2, that a chance match is unlikely to have."""
        magnitude = abs(self.value)
        if self.nonzero_count < _MIN_SUMMARIZED_ROWS:
            return 0
        if self.is_sum:
            is_precise = self.resolution <= _SUM_TOLERANCE * magnitude
            is_extreme = magnitude > 3 * self.max_magnitude
            return (magnitude > self.max_magnitude) + (is_precise or is_extreme)
        spread = min(magnitude, self.max_magnitude - magnitude)
        return int(self.resolution <= _MEAN_PRECISION * spread)


def _is_summary(row: Mapping[str, Any], cells: Sequence[_Cell], *, is_last: bool) -> bool:
    """Judge one candidate `row`. `is_last` means that no observation follows it."""
    if not cells:
        return False
    is_match = all(cell.is_sum or cell.is_mean for cell in cells)
    if is_last and row["has_label"] and row["label_count"] == 1:
        is_large = all(abs(cell.value) > 3 * cell.max_magnitude > 0 for cell in cells)
        return is_match or is_large or row["has_first_null"] or any(c.is_sum for c in cells)
    is_sum = any(cell.is_sum for cell in cells)
    if not is_match or not (is_sum or is_last or row["has_first_null"]):
        return False
    evidence_count = row["has_first_null"] + sum(cell.evidence_count for cell in cells)
    if is_sum and max(cell.nonzero_count for cell in cells) > 1:
        # With a label, or an empty cell in the last row, two rows are enough to have a total.
        is_marked = row["has_label"] or (is_last and row["has_first_null"])
        is_largest = all(abs(cell.value) > cell.max_magnitude for cell in cells)
        evidence_count += row["has_label"] + (is_marked and is_largest)
    # The many rows in the middle of a file have more chances to match.
    is_ordinary = not (is_last or row["has_label"] or row["has_first_null"])
    return bool(evidence_count >= 2 + is_ordinary)


def find_summary_line(
    rows: pl.LazyFrame,
    numbers: Sequence[pl.Expr],
    labels: Sequence[pl.Expr],
    dates: Sequence[pl.Expr],
    *,
    is_small: bool,
) -> int | None:
    """Return the `LINE` of a row whose `numbers` summarize other rows, if there is one.

    A row that has `dates` can belong to an aggregate series, so it counts only in the footer.
    """
    has_label = pl.any_horizontal(False, *(label.str.contains(_LABEL_PATTERN) for label in labels))
    names = [f"number {index}" for index in range(len(numbers))]
    values = rows.select(
        LINE,
        *(number.cast(pl.Float64).alias(name) for name, number in zip(names, numbers, strict=True)),
        has_label=has_label.fill_null(False),
        has_date=pl.any_horizontal(False, *(date.is_not_null() for date in dates)),
        has_first_null=pl.any_horizontal(
            pl.all().is_null() & (pl.all().is_null().cum_sum() == 1) & (pl.row_index() > 0)
        ),
    )
    statistics, is_candidate = [], ~pl.col("has_date")
    for name in names:
        is_finite = pl.col(name).is_finite().fill_null(False)
        value = pl.when(is_finite).then(name).otherwise(0.0)
        statistics += [
            value.cum_sum().alias(f"{name} total"),
            is_finite.cum_sum().alias(f"{name} count"),
            (value != 0).cum_sum().alias(f"{name} nonzero_count"),
            value.abs().cum_max().shift(fill_value=0.0).alias(f"{name} max_magnitude"),
        ]
    value, total = pl.col(names[0]), pl.col(f"{names[0]} total")
    is_candidate &= (2 * value - total).abs() <= 0.5 + _SUM_TOLERANCE * value.abs()
    is_largest = value.abs() > pl.col(f"{names[0]} max_magnitude")
    is_candidate &= is_largest | pl.col("has_label") | pl.col("has_first_null")
    table = values.with_columns(*statistics, label_count=pl.col("has_label").cum_sum())
    if is_small:
        table = table.collect(engine="in-memory").lazy()
    queries = [
        table.head(1),
        table.filter(is_candidate).head(_MAX_CANDIDATE_ROWS),
        table.tail(_MAX_FOOTER_ROWS),
    ]
    results = pl.collect_all(queries, engine="in-memory" if is_small else "streaming")
    head, candidates, footer = (result.to_dicts() for result in results)
    for row in [*candidates, *footer]:
        later_rows = [other for other in footer if other[LINE] > row[LINE]]
        is_last = row[LINE] >= footer[0][LINE] and all(
            other["has_label"] or not _list_cells(other, names) for other in later_rows
        )
        if _is_summary(row, _list_cells(row, names), is_last=is_last):
            return int(row[LINE])
    if head and not head[0]["has_date"]:
        # A total above the data has the statistics of the whole file.
        row = {**footer[-1], **{name: head[0][name] for name in ("has_label", *names)}}
        row |= {"has_first_null": False, **{f"{name} max_magnitude": math.inf for name in names}}
        cells = _list_cells(row, names)
        if row["has_label"] and cells and all(c.is_sum and c.nonzero_count > 1 for c in cells):
            return int(head[0][LINE])
    return None


def _list_cells(row: Mapping[str, Any], names: Sequence[str]) -> list[_Cell]:
    """Return the finite cells of `row`, each removed from its cumulative statistics."""
    return [
        _Cell(
            value,
            row[f"{name} total"] - value,
            row[f"{name} count"] - 1,
            row[f"{name} nonzero_count"] - (value != 0),
            row[f"{name} max_magnitude"],
        )
        for name in names
        if (value := row[name]) is not None and math.isfinite(value)
    ]


def can_have_summary(
    first_rows: Sequence[Sequence[str]],
    last_rows: Sequence[Sequence[str]],
    numeric_indices: Collection[int],
) -> bool:
    """Return whether a file's first or last rows are unusual enough for `find_summary_line`."""
    rows = [*first_rows[1:], *last_rows, *first_rows[:1]]
    for index, cells in enumerate(zip_longest(*rows, fillvalue="")):
        body_cells = set(cells[: -_MAX_FOOTER_ROWS - 1])
        if not (new_cells := set(cells) - body_cells):
            continue
        if index in numeric_indices:
            if _get_max_magnitude(new_cells) > 3 * _get_max_magnitude(body_cells):
                return True
            continue
        labels = [cell for cell in new_cells if not cell[:1].isdigit()]
        is_rare_label = labels and len(body_cells) <= _MAX_COMMON_LABELS
        if "" in new_cells or is_rare_label or any(re.match(_LABEL_PATTERN, x) for x in labels):
            return True
    return False


def _get_max_magnitude(cells: Collection[str]) -> float:
    magnitude = 0.0
    for cell in cells:
        try:
            magnitude = max(magnitude, abs(float(cell)))
        except ValueError:
            # Under any decimal mark, the integer part ends at the last mark.
            integer = re.sub(r"[.,][0-9]*[^0-9]*$|[^0-9]", "", cell)
            magnitude = max(magnitude, float(integer or 0))
    return magnitude
