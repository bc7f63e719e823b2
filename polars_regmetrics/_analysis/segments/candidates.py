"""Which columns to cut into segments, and the sets of them to search."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import Columns, to_expr
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._core.schema import (
    has_identifier_name,
    is_label_dtype,
    resolve_names,
)
from polars_regmetrics._engine.binning.bins import Binning
from polars_regmetrics._engine.binning.profile import ColumnProfile, supports_segments
from polars_regmetrics._engine.planning.grouping import GroupingSets

MAX_CANDIDATE_COUNT = 50_000_000
MAX_SET_COUNT = 25_000
MAX_LABEL_COUNT = 1000
"""A column with more labels is excluded, unless it is named."""

_MAX_LABEL_LENGTH = 60
_MAX_FEW_VALUES = 20
_NUMBER = re.compile(r"\d+([._]\d+)?")
_QUANTILE_NAME = re.compile(r"(?i)((q|quantile)[_ -]?)?0[._]\d+|yhat_(lower|upper)")

_logger = logging.getLogger("polars_regmetrics")


@dataclass(frozen=True, eq=False)
class SegmentColumns:
    """The `profiles` of the segment columns, and the `context` that their expressions read."""

    context: AnalysisContext
    profiles: list[ColumnProfile]
    exclusion_reasons: dict[str, str]

    def require_columns(self) -> SegmentColumns:
        """Return self, or raise InputError if there is no column."""
        if not self.profiles:
            raise InputError("No column is left to make segments of. Name some with columns=[...].")
        return self


def cache_codes(
    context: AnalysisContext, binnings: Sequence[Binning]
) -> tuple[AnalysisContext, list[Binning]]:
    """Compute the codes of `binnings` once, if the rows are in memory."""
    provider, codes = context.provider.cache_expressions([binning.code for binning in binnings])
    cached = [replace(binning, code=code) for binning, code in zip(binnings, codes, strict=True)]
    return context.with_provider(provider), cached


def list_column_sets(column_count: int, depth: int) -> list[tuple[int, ...]]:
    """Return every set of up to `depth` column indices, the smallest first."""
    sizes = range(1, min(depth, column_count) + 1)
    return [columns for size in sizes for columns in combinations(range(column_count), size)]


def group_by_cells(binnings: Sequence[Binning], sets: Sequence[tuple[int, ...]]) -> GroupingSets:
    """Return the grouping by every cell of each of the `sets` of `binnings`."""
    return GroupingSets([b.code for b in binnings], [len(b.bins) for b in binnings], sets)


def check_search_size(choice_counts: Sequence[int], depth: int) -> None:
    """Raise InputError if columns with `choice_counts` give too many candidates at `depth`."""
    depth = min(depth, len(choice_counts))
    counts_by_size = [1] + [0] * depth
    for choice_count in choice_counts:
        for size in range(depth, 0, -1):
            counts_by_size[size] += counts_by_size[size - 1] * choice_count
    candidate_count = sum(counts_by_size[1:])
    set_count = sum(math.comb(len(choice_counts), size) for size in range(1, depth + 1))
    if candidate_count > MAX_CANDIDATE_COUNT or set_count > MAX_SET_COUNT:
        raise InputError(
            f"{len(choice_counts)} columns at depth {depth} make about {candidate_count:,} "
            f"candidate segments in {set_count:,} sets of columns. The limits are "
            f"{MAX_CANDIDATE_COUNT:,} and {MAX_SET_COUNT:,}. Lower depth, name fewer columns, or "
            "omit those with the most values."
        )


def list_segment_names(schema: pl.Schema, columns: Columns) -> list[str]:
    """Return the names that the names and selectors in `columns` match, or all for None."""
    return schema.names() if columns is None else list(resolve_names(schema, "columns", columns))


def build_named_profiles(
    context: AnalysisContext, names: Sequence[str], depth: int
) -> SegmentColumns:
    """Profile the columns in `names`, all of which are used."""
    check_number("depth", depth, at_least=1, whole=True)
    # The first rows already reveal a search that is too large, before any full scan.
    samples = context.provider.get_sample(list(map(to_expr, names)))
    check_search_size([_count_min_choices(sample) for sample in samples], depth)
    provider, profiles = context.provider.get_profiles(names)
    return SegmentColumns(context.with_provider(provider), profiles, {})


def build_free_profiles(
    context: AnalysisContext,
    depth: int,
    *,
    ignored_names: Collection[str] = (),
    max_count: int | None = None,
) -> SegmentColumns:
    """Profile up to `max_count` of the columns that have no role and suit segments."""
    role_names = context.roles.unsegmented_names | context.ignored_names
    names = [name for name in context.schema if name not in {*role_names, *ignored_names}]
    names = [name for name in names if not name.startswith("§")]
    samples = {s.name: s for s in context.provider.get_sample(list(map(to_expr, names)))}
    reasons = {name: reason for name in names if (reason := _reject_by_sample(samples[name]))}
    reasons |= dict.fromkeys(_list_unused_quantiles(context, names), "an unused quantile")
    pending = [name for name in names if name not in reasons]
    if max_count is not None:
        # Labels come first: a column of floats is as likely to be another model as a feature.
        pending.sort(key=lambda name: samples[name].dtype.is_float())
    profiles: list[ColumnProfile] = []
    while pending and (count := len(names) if max_count is None else max_count - len(profiles)):
        batch, pending = build_named_profiles(context, pending[:count], depth), pending[count:]
        context = batch.context
        for profile in batch.profiles:
            if reason := _reject_by_profile(profile, samples[profile.name]):
                reasons[profile.name] = reason
            else:
                profiles.append(profile)
    reasons |= dict.fromkeys(pending, f"beyond the first {max_count}")
    return SegmentColumns(context, profiles, reasons)


def build_segment_profiles(
    context: AnalysisContext, columns: Columns, depth: int, ignored_names: Collection[str] = ()
) -> SegmentColumns:
    """Profile `columns` or, for None, every column that suits, and log the others."""
    if columns is not None:
        names = list_segment_names(context.schema, columns)
        return build_named_profiles(context, names, depth).require_columns()
    found = build_free_profiles(context, depth, ignored_names=ignored_names)
    log_exclusions(found)
    return found.require_columns()


def log_exclusions(columns: SegmentColumns) -> None:
    """Warn of the columns that were left out, if any."""
    if columns.exclusion_reasons:
        reasons = format_exclusions(columns.exclusion_reasons)
        _logger.warning("Left out of the segments: %s. Name a column to use it.", reasons)


def format_exclusions(exclusion_reasons: Mapping[str, str]) -> str:
    """Return each excluded column with its reason."""
    return ", ".join(f'"{name}" ({reason})' for name, reason in exclusion_reasons.items())


def _list_unused_quantiles(context: AnalysisContext, names: Sequence[str]) -> list[str]:
    """Return the numeric columns that are named like a quantile, or like those of a forecast."""
    used = (c for model in context.roles.forecasts.values() for c in model.columns)
    stems = {_NUMBER.sub("#", column) for column in used if isinstance(column, str)}
    return [
        name
        for name in names
        if context.schema[name].is_numeric()
        and (_NUMBER.sub("#", name) in stems or _QUANTILE_NAME.fullmatch(name))
    ]


def _count_min_choices(sample: pl.Series) -> int:
    if not supports_segments(sample.dtype):
        return 1
    return sample.n_unique() if is_label_dtype(sample.dtype) else min(sample.n_unique(), 10)


def _reject_by_sample(sample: pl.Series) -> str | None:
    """Return a reason to exclude the column that no further rows could overturn."""
    dtype = sample.dtype
    if not supports_segments(dtype):
        return f"a nested type, {dtype.base_type()}" if dtype.is_nested() else f"of type {dtype}"
    if is_label_dtype(dtype) and sample.n_unique() > MAX_LABEL_COUNT:
        return f"an identifier or free text, with over {MAX_LABEL_COUNT:,} values"
    return None


def _reject_by_profile(profile: ColumnProfile, sample: pl.Series) -> str | None:
    """Return the reason to exclude a column, judged on all of its rows."""
    values, row_count = profile.values, float(profile.row_counts.sum())
    if profile.distinct_count == 1:
        return "one value"
    if len(values) <= _MAX_FEW_VALUES:
        return None
    if profile.kind == "labels":
        lengths = values.cast(pl.String).str.len_chars() * profile.row_counts
        if float(lengths.sum()) > _MAX_LABEL_LENGTH * row_count:
            return "free text"
        if len(values) > row_count / 2:
            return "an identifier or free text: most of its values differ"
        if profile.distinct_count > MAX_LABEL_COUNT:
            return f"an identifier, with {profile.distinct_count:,} values"
    elif sample.dtype.is_integer():
        first_values = sample.drop_nulls()
        is_increasing = first_values.is_sorted() and first_values.is_unique().all()
        # A counter needs a range that can hold a distinct value for every row. Buckets shorten it.
        is_unique = (
            len(values) == row_count
            if profile.is_exact
            else values[-1] - values[0] >= 0.9 * row_count
        )
        if (is_increasing and is_unique) or (
            len(values) > 100 and has_identifier_name(profile.name)
        ):
            return "an identifier"
    return None
