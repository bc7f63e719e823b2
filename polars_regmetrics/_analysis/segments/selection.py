"""From many overlapping significant segments to a few distinct ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_regmetrics._analysis.segments.grid import Grid, Windows, list_all_ranges
from polars_regmetrics._analysis.segments.screening import CandidateTests, SegmentTester
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._inference.testing import compute_q_values, find_p_value_threshold

_MAX_JACCARD_INDEX = 0.5
_MAX_CONTAINED_SHARE = 0.7


@dataclass(frozen=True, eq=False)
class SelectedSegment:
    """One segment, with its test on the unadjusted data."""

    test: CandidateTests
    q_value: float

    @property
    def grid(self) -> Grid:
        """The set of columns."""
        return self.test.windows.grid

    @property
    def bounds(self) -> list[Array]:
        """The range of bins in each column."""
        return self.test.windows.get_bounds(0)

    @property
    def condition(self) -> pl.Expr:
        """Whether a row is in the segment."""
        pairs = zip(self.grid.binnings, self.bounds, strict=True)
        return pl.all_horizontal(b.code.is_between(int(low), int(high)) for b, (low, high) in pairs)


class SegmentSelector:
    """Selects the best segment, removes its excess loss, tests the others again, and repeats.

    Args:
        tester: Tests further windows.
        candidates: The candidates with a small p-value, for each grid.
        test_counts: How many candidates were tested, by their number of columns.
        compute_overlap: Returns each cell's weight inside a segment, for some grids.
    """

    def __init__(
        self,
        tester: SegmentTester,
        candidates: Sequence[CandidateTests],
        test_counts: Mapping[int, int],
        compute_overlap: Callable[[SelectedSegment, Sequence[Grid]], dict[Grid, Array]],
    ) -> None:
        self._tester, self._contrast, self._compute_overlap = (
            tester,
            tester.contrast,
            compute_overlap,
        )
        self._test_count = sum(test_counts.values())
        # Single columns, pairs and triples each get an equal share of the false discovery rate,
        # or the many pairs would mask the few single columns.
        family_count = sum(count > 0 for count in test_counts.values())
        self._p_value_factors = {
            depth: count * family_count / max(self._test_count, 1)
            for depth, count in test_counts.items()
        }
        p_values = [self._scale_p_values(tests, tests.p_values) for tests in candidates]
        self._p_values = np.sort(np.concatenate([[], *p_values]))
        self._q_values = compute_q_values(self._p_values, self._test_count)
        self._max_p_value = self._find_threshold(self._p_values)
        self.discoveries = [
            tests.select_candidates(indices)
            for tests, scaled in zip(candidates, p_values, strict=True)
            if len(indices := np.flatnonzero(scaled <= self._max_p_value))
        ]
        # For each selected segment: its excess sums per unit of weight, its weight and its excess.
        self._excess_sums = np.zeros((0, len(self._contrast.formula_sums)))
        self._weights, self._excesses = np.zeros(0), np.zeros(0)
        self._overlaps: dict[Grid, Array] = {}
        self._selected_columns: set[str] = set()

    def _find_threshold(self, p_values: Array) -> float:
        return find_p_value_threshold(p_values, self._test_count, self._tester.alpha)

    def _scale_p_values(self, tests: CandidateTests, p_values: Array) -> Array:
        return p_values * self._p_value_factors[tests.windows.depth]

    def select_segments(self, max_count: int) -> list[SelectedSegment]:
        """Return up to `max_count` segments, the best first."""
        segments: list[SelectedSegment] = []
        while len(segments) < max_count and (segment := self._select_best()) is not None:
            for index, earlier in enumerate(segments):
                if merged := self._merge_adjacent(earlier, segment):
                    segments[index] = merged
                    break
            else:
                segments.append(segment)
            if len(segments) < max_count:
                self._remove_excess(segment)
        return segments

    def _merge_adjacent(
        self, first: SelectedSegment, second: SelectedSegment
    ) -> SelectedSegment | None:
        """Return one range for two that touch, unless that halves the score of `first`."""
        if first.grid is not second.grid:
            return None
        a, b = np.array(first.bounds), np.array(second.bounds)
        low, high = np.minimum(a, b)[:, 0], np.maximum(a, b)[:, 1]
        axis, *other_axes = np.flatnonzero((a != b).any(axis=1))
        is_adjacent = max(a[axis, 0], b[axis, 0]) <= min(a[axis, 1], b[axis, 1]) + 1
        if (
            other_axes
            or not is_adjacent
            or high[axis] >= first.grid.binnings[int(axis)].ordered_count
        ):
            return None
        union, _ = self._tester.run_tests(
            Windows(first.grid, list(np.column_stack([low, high])[:, None]))
        )
        sums = np.concatenate([first.test.sums, union.sums])
        scores, _ = self._compute_scores(sums, self._tester.total - sums)
        return (
            SelectedSegment(union, first.q_value) if union and scores[1] >= scores[0] / 2 else None
        )

    def _adjust_sums(self, candidates: Sequence[CandidateTests]) -> tuple[Array, Array, Array]:
        """Return the sums inside and outside, less the selected excess, and the shared weights."""
        width = self._excess_sums.shape[1]
        shared_weights = np.concatenate(
            [
                tests.windows.sum_cells(self._overlaps[tests.windows.grid])
                if len(self._weights)
                else np.zeros((len(tests), 0))
                for tests in candidates
            ]
        )
        inside = np.concatenate([tests.sums[:, :width] for tests in candidates])
        inside = inside - shared_weights @ self._excess_sums
        total = self._tester.total[:width] - self._weights @ self._excess_sums
        return inside, total - inside, shared_weights

    def _compute_scores(self, inside: Array, outside: Array) -> tuple[Array, Array]:
        """Return how much of the variation in loss each segment explains, and its excess."""
        contrast = self._contrast
        value, reference = contrast.compute_with_reference(inside, outside)
        excess = contrast.compute_excess(value, reference)
        share = contrast.get_weight(inside) / contrast.get_weight(self._tester.total)
        if contrast.baseline is not None:
            return share * contrast.scale_excess(value, reference) ** 2, excess
        overall = contrast.compute_value(inside[0] + outside[0])
        return share / (1 - share) * (value - overall) ** 2, excess

    def _score_candidates(self, candidates: Sequence[CandidateTests]) -> tuple[Array, Array]:
        """Return each candidate's score, or NaN if it is redundant, and its scaled p-value."""
        inside, outside, shared = self._adjust_sums(candidates)
        (scores, excess), weights = (
            self._compute_scores(inside, outside),
            self._contrast.get_weight(inside),
        )
        sizes = list(map(len, candidates))
        depths = np.repeat([tests.windows.depth for tests in candidates], sizes)
        scores *= self._contrast.depth_penalty**depths
        p_values = [
            self._scale_p_values(
                tests,
                np.maximum(tests.p_values, self._tester.compute_p_values(tests.distribution, part)),
            )
            for tests, part in zip(candidates, np.split(excess, np.cumsum(sizes)[:-1]), strict=True)
        ]
        weights, is_milder = weights[:, None], excess[:, None] < self._excesses
        is_duplicate = shared > _MAX_JACCARD_INDEX * (weights + self._weights - shared)
        # A subset of a selected segment is distinct only if it is twice as bad.
        is_subset = (shared > _MAX_CONTAINED_SHARE * weights) & is_milder
        # The selected columns in a new combination, mostly on covered rows, add no information.
        has_same_columns = [
            self._selected_columns >= t.windows.grid.column_names for t in candidates
        ]
        is_covered = (1 - shared / weights).prod(axis=1) < 1 - _MAX_CONTAINED_SHARE
        is_recombination = (
            np.repeat(has_same_columns, sizes) & is_covered & ((shared > 0) & is_milder).any(axis=1)
        )
        is_redundant = (is_duplicate | is_subset).any(axis=1) | is_recombination
        return np.where(is_redundant, np.nan, scores), np.nan_to_num(
            np.concatenate(p_values), nan=np.inf
        )

    def _select_best(self) -> SelectedSegment | None:
        if not self.discoveries:
            return None
        scores, p_values = self._score_candidates(self.discoveries)
        ends = np.cumsum(list(map(len, self.discoveries)))
        thresholds = np.full(len(p_values), self._max_p_value)
        if len(self._weights):
            # Hundreds of near duplicates of a true segment raise the threshold enough to admit
            # noise in other columns. So after the first segment, each set of columns has one.
            by_grid = np.split(np.where(np.isnan(scores), np.inf, p_values), ends[:-1])
            thresholds = np.concatenate([np.full(len(p), self._find_threshold(p)) for p in by_grid])
        scores[p_values > thresholds] = np.nan
        if np.isnan(scores).all():
            return None
        index = int(np.nanargmax(scores))
        grid_index = int(np.searchsorted(ends, index, side="right"))
        tests = self.discoveries[grid_index]
        best = tests.select_candidates(np.array([index - ends[grid_index] + len(tests)]))
        rank = np.searchsorted(self._p_values, self._scale_p_values(best, best.p_values)[0])
        q_value = float(self._q_values[min(int(rank), len(self._q_values) - 1)])
        return SelectedSegment(self._adjust_bounds(best, scores[index], thresholds[index]), q_value)

    def _adjust_bounds(
        self, best: CandidateTests, score: float, max_p_value: float
    ) -> CandidateTests:
        """Move the ends of the ranges of `best`, one column at a time, while its score rises."""
        grid = best.windows.grid
        ordered_axes = [axis for axis, b in enumerate(grid.binnings) if b.ordered_count > 1]
        for axis in ordered_axes * len(ordered_axes):
            ranges = [bounds[None] for bounds in best.windows.get_bounds(0)]
            low, high = ranges[axis][0]
            ranges[axis] = list_all_ranges(grid.binnings[axis])
            tests, _ = self._tester.run_tests(Windows(grid, ranges))
            if not tests:
                continue
            scores, p_values = self._score_candidates([tests])
            # Including a still worse tail adds variance. A range that contains a significant one
            # need only pass its own test, or the worst rows of all would be cut off.
            bounds = ranges[axis][tests.windows.indices]
            is_superset = (bounds[:, 0] <= low) & (bounds[:, 1] >= high)
            own_threshold = self._scale_p_values(best, np.array(self._tester.alpha))
            is_significant = p_values <= np.where(is_superset, own_threshold, max_p_value)
            scores = np.where(is_significant, np.nan_to_num(scores), 0)
            if scores.max() > score * (1 + 1e-9):
                best, score = (
                    tests.select_candidates(np.array([scores.argmax()])),
                    float(scores.max()),
                )
        return best

    def _remove_excess(self, segment: SelectedSegment) -> None:
        contrast = self._contrast
        inside, outside, _ = self._adjust_sums([segment.test])
        excess = contrast.compute_excess(*contrast.compute_with_reference(inside, outside))
        excess_sums = inside[0] - contrast.remove_excess_loss(inside[0], outside[0])
        weight = contrast.get_weight(inside[0])
        self._selected_columns |= segment.grid.column_names
        self._excess_sums = np.vstack([self._excess_sums, excess_sums / weight])
        self._weights = np.append(self._weights, weight)
        self._excesses = np.append(self._excesses, excess)
        grids = [tests.windows.grid for tests in self.discoveries]
        for grid, cells in self._compute_overlap(segment, grids).items():
            earlier = [self._overlaps[grid]] if grid in self._overlaps else []
            self._overlaps[grid] = np.concatenate([*earlier, cells], axis=-1)
