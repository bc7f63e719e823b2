"""One column, partitioned into bins that each have a code, a label and a SQL condition."""

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._core.columns import map_indices
from polars_regmetrics._engine.binning import sql
from polars_regmetrics._engine.binning.edges import DEFAULT_BIN_COUNT, choose_edges
from polars_regmetrics._engine.binning.periods import get_label_format
from polars_regmetrics._engine.binning.profile import ColumnProfile

_MAX_EXACT_VALUES = 31
_MAX_LOOKUP_SIZE = 2**17


@dataclass(frozen=True)
class Bin:
    """One bin. An ordered bin also has bounds, from which a range of bins is described."""

    label: str
    """The text that follows the column's name."""
    where: str
    first_label: str = ""
    last_label: str = ""
    lower_condition: str | None = None
    upper_condition: str | None = None


OTHER_BIN = Bin("= other", "")


@dataclass(frozen=True, eq=False)
class Binning:
    """A column's bins. A row's `code` is its bin's index. The first `ordered_count` increase."""

    name: str
    code: pl.Expr
    bins: Sequence[Bin]
    ordered_count: int = 0

    def describe_range(self, low: int, high: int) -> tuple[str, str]:
        """Return the label and the condition of the bins from `low` to `high`, inclusive."""
        bins = self.bins
        merged = bins[low] if low == high else _merge_bins(bins[low], bins[high], self.name)
        return f"{self.name} {merged.label}", merged.where

    def select_bins(self, indices: Sequence[int], *, is_in_memory: bool) -> Binning:
        """Return only the bins at `indices`, followed by `OTHER_BIN` for the remaining bins."""
        if list(indices) == list(range(len(self.bins))):
            return Binning(self.name, self.code, self.bins)
        bins = [*(self.bins[index] for index in indices), OTHER_BIN]
        codes = _build_code_table(len(self.bins), pl.Series(indices, dtype=pl.UInt32), bins)
        index = self.code.clip(upper_bound=len(self.bins) - 1)  # It shows a kernel the range.
        return Binning(self.name, map_indices(codes, index, is_in_memory=is_in_memory), bins)


def _choose_code_dtype(bins: Sequence[Bin]) -> pl.DataType:
    # Null and NaN may each add a bin later.
    return pl.UInt8() if len(bins) < 254 else pl.UInt32()


def _build_code_table(size: int, indices: pl.Series, bins: Sequence[Bin]) -> pl.Series:
    """Return a table that maps `indices` to 0, 1, ... and every other index to the next code."""
    codes = pl.repeat(len(indices), size, dtype=pl.UInt32, eager=True)
    if len(indices):
        codes = codes.scatter(indices, range(len(indices)))
    return codes.cast(_choose_code_dtype(bins))


def _merge_bins(first: Bin, last: Bin, name: str) -> Bin:
    lower, upper = first.lower_condition, last.upper_condition
    where = " AND ".join(condition for condition in (lower, upper) if condition is not None)
    start, end = first.first_label, last.last_label
    if start:
        label = f"{start} to {end}" if end else f">= {start}"
    else:
        limit = end.removeprefix("under ")
        label = f"< {limit}" if limit != end else f"<= {limit}" if limit else "is a number"
    return Bin(
        label, where or f"{sql.format_identifier(name)} IS NOT NULL", start, end, lower, upper
    )


def build_binning(
    profile: ColumnProfile, *, bin_count: int = DEFAULT_BIN_COUNT, min_label_rows: int = 1
) -> Binning:
    """Bin a column. Numbers get about `bin_count` bins of equal size, and more for the tails.

    Labels with fewer than `min_label_rows` rows share `OTHER_BIN`, which has no condition.
    """
    if profile.kind == "labels":
        binning = _build_label_bins(profile, min_label_rows)
    elif profile.kind == "periods":
        binning = _build_period_bins(profile)
    elif profile.is_exact and len(profile.values) <= _MAX_EXACT_VALUES:
        binning = _build_value_bins(profile)
    else:
        binning = _build_range_bins(profile, bin_count)
    code, bins = binning.code, list(binning.bins)
    if profile.has_nan:
        code = pl.when(profile.value.is_nan()).then(len(bins)).otherwise(code)
        bins.append(Bin("is NaN", f"{profile.sql} = {sql.NAN}"))
    if profile.has_null or not bins:
        code = code.fill_null(len(bins))
        bins.append(Bin("is null", f"{sql.format_identifier(profile.name)} IS NULL"))
    return replace(binning, code=code.cast(_choose_code_dtype(bins)), bins=bins)


def _format_comparison(profile: ColumnProfile, operator: str, value: object) -> str:
    return f"{profile.sql} {operator} {sql.format_literal(value)}"


def _build_label_bins(profile: ColumnProfile, min_label_rows: int) -> Binning:
    labels, value = profile.values.filter(profile.row_counts >= min_label_rows), profile.value
    bins = [
        Bin(f"= {_format_label(label)}", _format_comparison(profile, "=", label))
        for label in labels.to_list()
    ]
    has_other = len(labels) < len(profile.values)
    if has_other:
        bins.append(OTHER_BIN)
    if profile.values.dtype == pl.Boolean or profile.has_stable_codes:
        max_code = int(_to_codes(profile.values).to_numpy().max(initial=0))
        if max_code < _MAX_LOOKUP_SIZE:
            codes = _build_code_table(max_code + 1, _to_codes(labels), bins)
            # Rows outside the provider's filter may have other labels.
            index = value.to_physical().cast(pl.UInt32).clip(upper_bound=max_code)
            code = map_indices(
                codes, index, is_in_memory=profile.has_stable_codes and profile.is_in_memory
            )
            return Binning(profile.name, code, bins)
    text = value.cast(pl.String)
    code = text.cast(pl.Enum(labels.cast(pl.String)), strict=False).to_physical().cast(pl.UInt32)
    if has_other:
        code = pl.when(text.is_not_null()).then(code.fill_null(len(labels)))
    return Binning(profile.name, code, bins)


def _to_codes(labels: pl.Series) -> pl.Series:
    return labels.to_physical().cast(pl.UInt32)


def _format_label(label: object) -> str:
    if isinstance(label, bool):
        return str(label).lower()
    text = str(label)
    return f'"{text}"' if not text or text != text.strip() else text


def _format_number(profile: ColumnProfile, number: float) -> str:
    is_float32 = profile.is_single_precision and float(np.float32(number)) == number
    # Adding zero turns -0.0 into 0.0.
    return str(np.float32(number) if is_float32 else number + 0).removesuffix(".0") + profile.unit


def _compute_code(value: pl.Expr, edges: Sequence[Any], dtype: pl.DataType) -> pl.Expr:
    return value.bin_intervals(pl.Series(edges, dtype=dtype), labels=False)


def _build_value_bins(profile: ColumnProfile) -> Binning:
    values, bins = profile.values.to_list(), []
    for value in values:
        label = _format_number(profile, value)
        where, lower, upper = (_format_comparison(profile, op, value) for op in ("=", ">=", "<="))
        bins.append(Bin(f"= {label}", where, label, label, lower, upper))
    code = _compute_code(profile.value, values[1:], profile.values.dtype)
    return Binning(profile.name, code, bins, len(bins))


def _choose_profile_edges(profile: ColumnProfile, bin_count: int) -> list[float]:
    values, dtype = profile.values, profile.values.dtype
    # Neighboring integers beyond 2^53 are all one float, but their offsets are not.
    origin = values[0] if dtype.is_integer() and values[0] > 2**53 else 0
    offsets = pl.select(pl.lit(values) - pl.lit(origin, dtype)).to_series().cast(pl.Float64)
    is_finite = offsets.is_finite()
    edges = choose_edges(
        offsets.filter(is_finite).to_numpy(),
        profile.row_counts.filter(is_finite).to_numpy(),
        bin_count,
    )
    if not dtype.is_integer():
        return edges
    return sorted({min(max(math.ceil(edge) + origin, values[0]), values[-1]) for edge in edges})


def _build_range_bins(profile: ColumnProfile, bin_count: int) -> Binning:
    dtype, edges = profile.values.dtype, _choose_profile_edges(profile, bin_count)
    bins = []
    for low, high in zip([None, *edges], [*edges, None], strict=True):
        start = "" if low is None else _format_number(profile, low)
        lower = None if low is None else _format_comparison(profile, ">=", low)
        if high is None:
            # NaN sorts above every number, so the last bin must exclude it.
            end, upper = "", f"{profile.sql} <> {sql.NAN}" if profile.has_nan else None
        elif dtype.is_integer():
            end, upper = _format_number(profile, high - 1), _format_comparison(profile, "<", high)
        else:
            end = f"under {_format_number(profile, high)}"
            upper = _format_comparison(profile, "<", high)
        bounds = Bin("", "", start, end, lower, upper)
        merged = _merge_bins(bounds, bounds, profile.name)
        bins.append(replace(merged, label=f"= {end}") if end and start == end else merged)
    return Binning(profile.name, _compute_code(profile.value, edges, dtype), bins, len(bins))


def _build_period_bins(profile: ColumnProfile) -> Binning:
    starts = profile.values
    labels = starts.dt.to_string(get_label_format(profile.period))
    has_time_zone = isinstance(starts.dtype, pl.Datetime) and starts.dtype.time_zone is not None
    # Daylight saving can lengthen a period, so with a time zone it ends where the next starts.
    ends = starts.shift(-1) if has_time_zone else starts.dt.offset_by(profile.period)
    # The period of a sentinel such as 9999-12-31 ends beyond the range of a Python date.
    ends = pl.select(pl.when(ends.dt.year() <= dt.MAXYEAR).then(ends)).to_series()
    bins = []
    for start, end, label in zip(starts, ends, labels, strict=True):
        lower = _format_comparison(profile, ">=", start)
        upper = None if end is None else _format_comparison(profile, "<", end)
        where = lower if upper is None else f"{lower} AND {upper}"
        bins.append(Bin(f"= {label}", where, label, label, lower, upper))
    physical = starts.to_physical()
    code = _compute_code(profile.value.to_physical(), physical[1:].to_list(), physical.dtype)
    return Binning(profile.name, code, bins, len(bins))
