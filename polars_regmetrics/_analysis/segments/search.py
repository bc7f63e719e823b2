"""The search for the segments where a model fails."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.estimation.dependence import DependenceModel
from polars_regmetrics._analysis.base.estimation.sampling import is_total, require_finite
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._analysis.segments.contrast import SegmentContrast
from polars_regmetrics._analysis.segments.grid import Grid, Windows, list_initial_ranges
from polars_regmetrics._analysis.segments.listing import DESCRIPTION_SCHEMA
from polars_regmetrics._analysis.segments.screening import CandidateTests, SegmentTester
from polars_regmetrics._analysis.segments.selection import SegmentSelector, SelectedSegment
from polars_regmetrics._analysis.segments.unit_sums import UnitSums, fold_clusters
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._core.progress import wrap_with_progress
from polars_regmetrics._core.schema import has_identifier_name
from polars_regmetrics._engine.binning.bins import Binning, build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import Sum
from polars_regmetrics._inference.contrasts import RATIO_COLUMNS

_VALUE_COLUMNS = ("value", "reference_value", "diff", "diff_lo", "diff_hi", "impact", "q_value")
RESULT_SCHEMA = pl.Schema(
    {"predicted": pl.String(), "rank": pl.Int64(), **DESCRIPTION_SCHEMA, "n": pl.Int64()}
    | dict.fromkeys(_VALUE_COLUMNS, pl.Float64())
    | {"metric": pl.String()}
    | dict.fromkeys(RATIO_COLUMNS, pl.Float64())
)

_COMBINED_BIN_COUNT = 20
_MAX_SINGLE_BIN_COUNT = 80
_MIN_ROWS_PER_BIN = 200


@dataclass(frozen=True)
class SearchOptions:
    """The arguments of `Audit.worst_segments`, validated before any data is read."""

    depth: int
    baseline: str | None
    k: int
    min_rows: int
    fdr: float = 0.05
    control_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_number("k", self.k, at_least=1, whole=True)
        check_number("min_rows", self.min_rows, at_least=1, whole=True)
        check_number("fdr", self.fdr, above=0, below=1)
        if self.control_names and self.baseline is not None:
            raise InputError(
                "control_for= contradicts baseline=, which is scored on the same rows. Pass one."
            )


def _describe_segment(
    tester: SegmentTester, segment: SelectedSegment, metric_name: str
) -> tuple[Any, ...]:
    """Return the values of `RESULT_SCHEMA` after the rank."""
    contrast, total, binnings = tester.contrast, tester.total, segment.grid.binnings
    parts = [b.describe_range(*bounds) for b, bounds in zip(binnings, segment.bounds, strict=True)]
    labels, conditions = zip(*parts, strict=True)
    sums = segment.test.sums[0]
    (value,), (reference,) = contrast.compute_with_reference(sums, total - sums)
    difference, half_width = (
        value - reference,
        tester.compute_half_width(segment.test, 0.95)[0],
    )
    improved = contrast.compute_value(total - sums + contrast.remove_excess_loss(sums, total))
    impact = contrast.compute_excess(contrast.compute_value(total), improved)[0]
    values = (
        value,
        reference,
        difference,
        difference - half_width,
        difference + half_width,
        impact,
    )
    description = (" & ".join(labels), " AND ".join(conditions), [b.name for b in binnings])
    ratios: list[float | None] = [None, None]
    if contrast.metric.is_positive_loss and min(value, reference) > 0:
        # These bounds have the t statistic of the least favorable test (Miettinen, 1976).
        margin = segment.test.distribution.compute_half_width(0.95)[0] / difference
        ratios = [float((value / reference) ** (1 + sign * margin)) for sign in (-1, 1)]
    row_count = int(contrast.get_row_count(sums))
    return (*description, row_count, *map(float, values), segment.q_value, metric_name, *ratios)


def label_identifiers(
    context: AnalysisContext, profiles: Sequence[ColumnProfile]
) -> list[ColumnProfile]:
    """Treat integer ids as labels, since a range of them would blur one bad series."""
    return [
        replace(p, kind="labels")
        if p.kind == "numbers"
        and p.is_exact
        and p.values.dtype.is_integer()
        and (has_identifier_name(p.name) or p.name in assumptions.list_series_columns(context))
        else p
        for p in profiles
    ]


def _choose_binnings(
    profiles: Sequence[ColumnProfile], options: SearchOptions
) -> tuple[list[Binning], list[tuple[int, ...]]]:
    """Return the binnings, and the sets of them to search, with the single columns first."""
    binnings = [
        build_binning(profile, bin_count=_COMBINED_BIN_COUNT, min_label_rows=options.min_rows)
        for profile in profiles
    ]
    depth = min(options.depth, len(profiles))
    candidates.check_search_size([len(list_initial_ranges(b, depth)) for b in binnings], depth)
    sets = candidates.list_column_sets(len(profiles), depth)
    for index, profile in enumerate(profiles):
        # Searched alone, a numeric column can afford finer bins, and so tighter ranges.
        bin_count = int(
            min(float(profile.row_counts.sum()) / _MIN_ROWS_PER_BIN, _MAX_SINGLE_BIN_COUNT)
        )
        is_binned = profile.kind == "numbers" and binnings[index].ordered_count < len(
            profile.values
        )
        if is_binned and bin_count > _COMBINED_BIN_COUNT:
            sets[index] = (len(binnings),)
            binnings.append(build_binning(profile, bin_count=bin_count))
    return binnings, sets


type Row = dict[str, Any]
type TargetKey = tuple[str, str]
"""The names of a model and of a metric."""


class SearchTarget(NamedTuple):
    """One model's and metric's `contrast`, and how to get the exact values of what it finds."""

    contrast: SegmentContrast
    recompute_segment: Callable[[Row], Row | None] = dict
    can_reject: bool = False
    """Whether `recompute_segment` can return None, so that more segments must be screened."""


class _ScreenedModel(NamedTuple):
    """A model's candidates that pass as independent rows, and the number tested at each depth."""

    tester: SegmentTester
    tests: Mapping[Grid, CandidateTests]
    test_counts: Counter[int]


class SegmentSearch:
    """The sums of every cell, which the searches of all `targets` share."""

    def __init__(
        self,
        context: AnalysisContext,
        profiles: Sequence[ColumnProfile],
        options: SearchOptions,
        targets: Mapping[TargetKey, SearchTarget],
        tester_type: type[SegmentTester] = SegmentTester,
        dependence: DependenceModel | None = None,
    ) -> None:
        binnings, sets = _choose_binnings(label_identifiers(context, profiles), options)
        self._options, self._targets, self._tester_type = options, targets, tester_type
        contrasts = {key: target.contrast for key, target in targets.items()}
        self._context, self._binnings = candidates.cache_codes(context, binnings)
        grouping = candidates.group_by_cells(self._binnings, sets)
        self._grids = [
            Grid(columns, [self._binnings[column] for column in columns], offset)
            for columns, offset in zip(sets, grouping.offsets, strict=False)
        ]
        specs = tuple(spec for contrast in contrasts.values() for spec in contrast.specs)
        request = AggregateRequest(specs, grouping, needs_shared_shifts=True)
        state, dependence = context.run_tasks(
            partial(self._context.get_aggregates, request),
            lambda: fold_clusters(context, dependence or assumptions.choose_dependence(context)),
        )
        self._cells = state.table.rechunk()
        sums = dict.fromkeys(
            spec for contrast in contrasts.values() for spec in contrast.formula_sums
        )
        self._unit_sums = UnitSums(self._context, dependence, grouping, list(sums), state)

    def _screen_model(self, key: TargetKey) -> _ScreenedModel | None:
        name, contrast, options = key[0], self._targets[key].contrast, self._options
        total = self._grids[0].to_dense_array(self._cells, contrast.sum_keys).sum(axis=0)
        sums = contrast.to_columns(total)
        if not all(sums[planned.row_count.key].any() for planned in contrast.estimate.metrics):
            return None
        if contrast.model.exact and np.isnan(total).any():
            return None  # The rows are too few to have pseudo-values.
        _check_total(name, contrast, total)
        tester = self._tester_type(
            contrast, self._cells, self._unit_sums, total, options.min_rows, options.fdr
        )
        screened, test_counts = [], Counter[int]()
        for grid in wrap_with_progress(self._grids, f"Testing {name}"):
            ranges = [list_initial_ranges(binning, len(grid.columns)) for binning in grid.binnings]
            tests, test_count = tester.run_pooled_tests(Windows(grid, ranges))
            test_counts[len(grid.columns)] += test_count
            screened += [tests] if tests else []
        # Further tests only raise p-values, so what is no discovery now never becomes one.
        discoveries = self._create_selector(tester, screened, test_counts).discoveries
        screened = list(map(tester.run_unpooled_tests, discoveries))
        discoveries = self._create_selector(tester, screened, test_counts).discoveries
        return _ScreenedModel(
            tester, {tests.windows.grid: tests for tests in discoveries}, test_counts
        )

    def _create_selector(
        self, tester: SegmentTester, tests: Sequence[CandidateTests], test_counts: Mapping[int, int]
    ) -> SegmentSelector:
        compute_overlap = partial(self._compute_overlap, tester.contrast.model.total_weight)
        return SegmentSelector(tester, tests, test_counts, compute_overlap)

    def find_segments(self) -> list[Row]:
        """Return each model's distinct significant segments, the best first, as result rows."""
        models = {key: model for key in self._targets if (model := self._screen_model(key))}
        grids = [grid for grid in self._grids if any(grid in m.tests for m in models.values())]
        passed: dict[TargetKey, list[CandidateTests]] = {key: [] for key in models}
        for grid in self._unit_sums.iterate_loaded(grids):
            for key, model in models.items():
                if grid in model.tests:
                    passed[key].append(model.tester.run_unit_tests(model.tests[grid]))
        by_target = self._context.map_tasks(
            lambda key: self._confirm_segments(key, models[key], passed[key]), models
        )
        return [row for rows in by_target for row in rows]

    def _confirm_segments(
        self, key: TargetKey, model: _ScreenedModel, tests: Sequence[CandidateTests]
    ) -> list[Row]:
        """Return up to k of the segments in `tests`, with their exact values and their ranks."""
        target, k = self._targets[key], self._options.k
        selector = self._create_selector(model.tester, tests, model.test_counts)
        pending = [
            dict(
                zip(
                    RESULT_SCHEMA,
                    (key[0], 0, *_describe_segment(model.tester, x, key[1])),
                    strict=True,
                )
            )
            for x in selector.select_segments(2 * k if target.can_reject else k)
        ]
        rows: list[Row] = []
        while pending and (count := k - len(rows)):
            rows += filter(None, self._context.map_tasks(target.recompute_segment, pending[:count]))
            del pending[:count]
        return [row | {"rank": rank} for rank, row in enumerate(rows, start=1)]

    def _compute_overlap(
        self, weight: Sum, segment: SelectedSegment, grids: Sequence[Grid]
    ) -> dict[Grid, Array]:
        grouping = candidates.group_by_cells(self._binnings, [grid.columns for grid in grids])
        provider = self._context.provider.filter_rows(segment.condition)
        table = provider.get_aggregates(AggregateRequest((weight,), grouping)).table.rechunk()
        return {
            grid: replace(grid, offset=offset).to_dense_array(table, [weight.key])
            for grid, offset in zip(grids, grouping.offsets, strict=False)
        }


def _check_total(name: str, contrast: SegmentContrast, total: Array) -> None:
    metric = contrast.metric
    require_finite(name, metric, [*total, *contrast.compute_value(total)], "segment")
    if contrast.baseline is None and is_total(contrast.model):
        raise InputError(
            f"{metric.name} is a total, so it grows with a segment. Use a mean, such as bias."
        )
