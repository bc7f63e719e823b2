"""One metric over time slots, and the changes in it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.time_blocks import MAX_BLOCK_COUNT, split_balanced
from polars_regmetrics._inference import level_changes
from polars_regmetrics._inference.cycles import estimate_cycle
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.formula import evaluate_formula
from polars_regmetrics._inference.spikes import MIN_SHARING_ROWS, find_spikes
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT

_MIN_ONGOING_SLOTS = 3
_MIN_ROW_T_STATISTICS = (1.2, 2.2)
_LOG_FLOOR = 0.3
_MIN_NOISE_MULTIPLE = 4
_NESTED_TEST_FACTOR = 4
_WEEK_LENGTH = 7
_MIN_WIDE_SLOT_COUNT = 20


class Change(NamedTuple):
    """A change in the slots at `indices`, against those at `reference_indices`."""

    kind: str
    span: tuple[int, int]
    indices: Array
    reference_indices: Array
    p_value: float


@dataclass(frozen=True, eq=False)
class MetricSeries:
    """One group's sums for one `estimate`, in each time slot that has rows."""

    estimate: Estimate
    sums: Mapping[str, Array]
    bounds: Array
    """The first and the last tick of each slot."""
    expected: Array | None = None
    """What each slot's series alone predict, if values are to be adjusted to an equal mix."""

    @property
    def metric(self) -> Metric:
        """The metric."""
        return self.estimate.metrics[0].metric

    def get_bounds(self, indices: Array | tuple[int, int]) -> tuple[float, float]:
        """Return the first and the last tick of the slots at the sorted `indices`."""
        return self.bounds[indices[0], 0], self.bounds[indices[-1], 1]

    def describe_change(self, change: Change) -> tuple[str | float, ...]:
        """Return the metric's name, the kind, the bounds, the row count and both values."""
        first, last = change.span
        values = (self.compute_values(i)[0] for i in (change.indices, change.reference_indices))
        row_count = self.row_counts[first : last + 1].sum()
        return self.metric.name, change.kind, *self.get_bounds(change.span), row_count, *values

    @property
    def row_counts(self) -> Array:
        """The number of rows in each slot."""
        return self.sums[self.estimate.row_count.key]

    def sum_slots(self, indices: Array, starts: Array | None = None) -> dict[str, Array]:
        """Return the sums of the slots at `indices`, in runs that begin at `starts`."""
        starts = np.zeros(1, int) if starts is None else starts
        return {key: np.add.reduceat(values[indices], starts) for key, values in self.sums.items()}

    def compute_values(self, indices: Array, starts: Array | None = None) -> Array:
        """Return the metric of each run of `sum_slots`, adjusted for any `expected` values."""
        values = evaluate_formula(self.estimate.metrics[0].formula, self.sum_slots(indices, starts))
        if self.expected is None:
            return values
        expected = self._average_slots(self.expected, indices, starts)
        if self.metric.is_positive_loss and (self.expected > 0).all():
            return np.asarray(values / expected * self.expected.mean())
        return np.asarray(values - expected + self.expected.mean())

    def _average_slots(self, values: Array, indices: Array, starts: Array | None = None) -> Array:
        """Return the mean over rows of each slot's `values`, in the runs of `sum_slots`."""
        starts, counts = np.zeros(1, int) if starts is None else starts, self.row_counts[indices]
        totals: Array = np.add.reduceat(values[indices] * counts, starts)
        return np.asarray(totals / np.add.reduceat(counts, starts))

    @cached_property
    def _cycle(self) -> tuple[Array, bool]:
        """Each slot's recurring offset, and whether that is on the log scale."""
        indices = np.arange(len(self.row_counts))
        scaled, is_logarithmic = _to_test_scale(self.metric, self.compute_values(indices, indices))
        offsets, is_finite = np.zeros(len(indices)), np.isfinite(scaled)
        offsets[is_finite] = estimate_cycle(scaled[is_finite], self.bounds[is_finite, 0])
        return offsets, is_logarithmic

    def _compute_test_values(
        self, indices: Array, starts: Array, floor: float = 0.0
    ) -> tuple[Array, bool]:
        """Return `_to_test_scale` of `compute_values`, without the cycle."""
        scaled, is_logarithmic = _to_test_scale(
            self.metric, self.compute_values(indices, starts), floor
        )
        offsets, is_cycle_logarithmic = self._cycle
        if is_logarithmic == is_cycle_logarithmic:
            scaled = scaled - self._average_slots(offsets, indices, starts)
        return scaled, is_logarithmic

    def find_changes(self, fdr: float, expected: Array | None) -> list[list[Change]]:
        """Return the level changes and the spikes. Any below the level `fdr` are included.

        With `expected` values, those are at an equal mix, and a change of the mix is its own kind.
        """
        families = self._find_families(fdr)
        if expected is None:
            return families

        def is_mix(change: Change) -> bool:
            parts = change.indices, change.reference_indices
            observed = np.subtract(*map(self.compute_values, parts))
            return bool(
                np.subtract(*(self._average_slots(expected, p) for p in parts)) / observed > 0.5
            )

        adjusted = replace(self, expected=expected)._find_families(fdr)
        return [
            [*own, *(change._replace(kind="mix") for change in pooled if is_mix(change))]
            for own, pooled in zip(adjusted, families, strict=True)
        ]

    def _find_families(self, fdr: float) -> list[list[Change]]:
        indices = np.arange(len(self.row_counts))
        spikes = self._find_spikes(indices, 1)
        if len(indices) >= _MIN_WIDE_SLOT_COUNT * _WEEK_LENGTH:
            spikes = _merge_spikes(spikes, self._find_spikes(indices, _WEEK_LENGTH), fdr)
        absorbed: list[Change] = []
        masks_ongoing = False
        while True:
            # A significant spike would inflate the variance against which a step is tested.
            masked = [
                s.indices
                for s in spikes
                if s.p_value <= fdr and (masks_ongoing or not self._is_ongoing(s))
            ]
            levels = self._find_level_changes(
                np.setdiff1d(indices, np.concatenate([[], *masked])), fdr
            )
            steps = [change for change in levels if change.kind == "step" and change.p_value <= fdr]
            is_step = [any(_overlaps_step_start(spike, step) for step in steps) for spike in spikes]
            has_trend = any(change.kind == "trend" for change in levels)
            if has_trend and not masks_ongoing and any(map(self._is_ongoing, spikes)):
                # A step too recent for the level test would pass for a slope.
                masks_ongoing = True
            elif not any(is_step):
                break
            absorbed += compress(spikes, is_step)
            spikes = list(compress(spikes, np.logical_not(is_step)))
        for index, change in enumerate(levels):
            p_values = [spike.p_value for spike in absorbed if _overlaps_step_start(spike, change)]
            levels[index] = change._replace(p_value=min([change.p_value, *p_values]))
        return [levels, [s._replace(kind="step") if self._is_ongoing(s) else s for s in spikes]]

    def _is_ongoing(self, spike: Change) -> bool:
        slot_count = len(self.row_counts)
        min_length = min(_MIN_ONGOING_SLOTS, max(slot_count // 4, 2))
        return spike.span[1] == slot_count - 1 and len(spike.indices) >= min_length

    def _find_spikes(self, indices: Array, slot_length: int) -> list[Change]:
        """Return the spikes in the sums of each `slot_length` of the slots at `indices`."""
        # The last sum is complete, since the latest slots matter most.
        indices = indices[len(indices) % slot_length :]
        if not len(indices):
            return []
        starts = np.arange(0, len(indices), slot_length)
        scaled, is_logarithmic = self._compute_test_values(indices, starts)
        parts = indices.reshape(-1, slot_length)[np.isfinite(scaled)]
        spikes = find_spikes(
            scaled[np.isfinite(scaled)],
            self.row_counts[parts].sum(axis=1),
            is_logarithmic=is_logarithmic,
            is_rate=self.metric.is_rate,
            is_two_sided=self.metric.target is not None,
            is_averaged=slot_length > 1,
        )
        found, outlying = [], [i for start, stop, _ in spikes for i in parts[start:stop].ravel()]
        for start, stop, p_value in spikes:
            radius = max(4 * (stop - start), 14 // slot_length)
            before, after = (
                parts[max(start - radius, 0) : start].ravel(),
                parts[stop : stop + radius].ravel(),
            )
            inside = parts[start:stop].ravel()
            if slot_length > 1 and len(before) + len(after):
                before, inside, after = self._refine_spike(before, inside, after, slot_length)
            around = np.setdiff1d(np.r_[before, after], outlying)
            if len(inside) and len(around) and self._exceeds_sampling_error(inside, around):
                found.append(Change("spike", (inside[0], inside[-1]), inside, around, p_value))
        return found

    def _refine_spike(self, before: Array, inside: Array, after: Array, radius: int) -> list[Array]:
        """Move each end of the slots `inside` by up to `radius`, and return the three parts."""
        reference, peak = (self.compute_values(part)[0] for part in (np.r_[before, after], inside))
        indices, bounds = np.r_[before, inside, after], []
        for index, levels in (
            (len(before), (reference, peak)),
            (len(before) + len(inside), (peak, reference)),
        ):
            first = max(index - radius, 0)
            bounds.append(first + self._locate_step(indices[first : index + radius], *levels))
        return np.split(indices, [bounds[0], max(bounds)])

    def _locate_step(self, indices: Array, before: float, after: float) -> int:
        """Return the offset in `indices` at which the level moves from `before` to `after`."""
        values = self.compute_values(indices, np.arange(len(indices)))
        scaled, _ = _to_test_scale(self.metric, np.r_[before, after, values])
        return level_changes.find_step_index(scaled[2:], self.row_counts[indices], *scaled[:2])

    def _estimate_rows(self, indices: Array) -> SamplingDistribution:
        """Return the distribution of the metric on the slots at `indices`, as independent rows."""
        return self.estimate.delta_method.estimate_distribution(
            self.estimate.metrics[0].formula, self.sum_slots(indices), constant_error=0.0
        )

    def _exceeds_sampling_error(self, inside: Array, around: Array) -> bool:
        """Return whether the excess `inside` is beyond sampling noise, and not one outlying row."""
        own, reference = map(self._estimate_rows, (inside, around))
        excess = np.abs(self.compute_values(inside) - self.compute_values(around))
        noise = reference.standard_error * np.sqrt(reference.effective_size / own.effective_size)
        # An excess that one row carries has a t statistic of 1.
        min_statistic = np.interp(own.effective_size, (MIN_SHARING_ROWS, 10), _MIN_ROW_T_STATISTICS)
        is_shared = (
            own.effective_size < MIN_SHARING_ROWS or excess >= min_statistic * own.standard_error
        )
        return bool(is_shared and not excess < _MIN_NOISE_MULTIPLE * noise)

    def _test_level(self, indices: Array, fdr: float) -> tuple[level_changes.Shape, float]:
        """Return the most likely shape, in offsets of `indices`, and its p-value."""
        if len(indices) <= MIN_UNIT_COUNT:
            return level_changes.Shape(), np.nan
        row_counts = self.row_counts[indices]
        # Over years, a month's own level is noise, so blocks of weeks are twice as long.
        block_count = MAX_BLOCK_COUNT // (1 + (len(indices) > _WEEK_LENGTH * MAX_BLOCK_COUNT))
        starts = split_balanced(row_counts, min(block_count, len(indices)))
        # The logarithm of one or two errors has a long lower tail.
        floor = _LOG_FLOOR * (len(starts) / row_counts.sum()) ** 2
        values, is_logarithmic = self._compute_test_values(indices, starts, floor)
        if not np.isfinite(values).all() or np.ptp(values) <= 1e-9 * np.abs(values).max():
            return level_changes.Shape(), 1.0 if np.isfinite(values).all() else np.nan
        row_error = self._estimate_rows(indices).standard_error[0] * np.sqrt(len(starts))
        if is_logarithmic:
            row_error /= self.metric.to_distance(self.compute_values(indices)[0])
        scaled, p_value = level_changes.find_level_change(values, row_error, fdr)
        shape, *others = level_changes.list_best_shapes(scaled)
        if p_value <= fdr and shape.slopes and scaled is values:
            # A step inside a block leaves a level between both, and passes for a slope.
            steps = next(each for each in others if each.boundaries)
            for offset in self._locate_steps(indices, starts, steps.boundaries):
                starts[1 + abs(starts[1:] - offset).argmin()] = offset
            shape, *_ = level_changes.list_best_shapes(
                self._compute_test_values(indices, starts, floor)[0]
            )
        bounds = np.r_[starts, len(indices)]
        slopes = tuple((bounds[first], bounds[stop]) for first, stop in shape.slopes)
        offsets = self._locate_steps(indices, starts, shape.boundaries)
        return level_changes.Shape(offsets, slopes), p_value

    def _locate_steps(
        self, indices: Array, starts: Array, boundaries: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Return the offset in `indices` of each step, which is near a block in `boundaries`."""
        bounds, offsets = np.r_[starts, len(indices)], set()
        levels = map(np.median, np.split(self.compute_values(indices, starts), boundaries))
        for block, (before, after) in zip(boundaries, pairwise(levels), strict=True):
            first, stop = bounds[block - 2], bounds[block + 2]
            offset = first + self._locate_step(indices[first:stop], before, after)
            offsets.add(int(np.clip(offset, 1, len(indices) - 1)))
        return tuple(sorted(offsets))

    def _find_level_changes(self, indices: Array, fdr: float) -> list[Change]:
        """Split the series at each significant step, and test the parts again."""
        steps: dict[int, float] = {}
        found, pending = [], [(0, len(indices), np.nan)]
        while pending:
            start, stop, parent_p_value = pending.pop()
            (offsets, slopes), p_value = self._test_level(indices[start:stop], fdr)
            if not np.isnan(parent_p_value):
                p_value = np.maximum(_NESTED_TEST_FACTOR * p_value, parent_p_value)
            if np.isnan(p_value) or (p_value > fdr and stop - start < len(indices)):
                continue
            for slope in slopes:
                first, *_, last = np.array_split(indices[start:stop][slice(*slope)], 4)
                found.append(Change("trend", (first[0], last[-1]), last, first, p_value))
            steps |= dict.fromkeys((start + offset for offset in offsets), p_value)
            if offsets and p_value <= fdr:
                pending += (
                    (start + a, start + b, p_value)
                    for a, b in pairwise([0, *offsets, stop - start])
                )
        levels = pairwise(np.split(indices, sorted(steps)))
        for offset, (before, after) in zip(sorted(steps), levels, strict=True):
            found.append(Change("step", (after[0], after[-1]), after, before, steps[offset]))
        return found


def _overlaps_step_start(spike: Change, step: Change) -> bool:
    margin = 1 + len(spike.indices) // 2
    return spike.span[0] - margin <= step.span[0] <= spike.span[1] + 1


def _merge_spikes(narrow: list[Change], wide: list[Change], fdr: float) -> list[Change]:
    """Add the `wide` spikes that are long and moderate, in place of the `narrow` ones in them."""
    for spike in wide:
        is_inside = [np.isin(each.indices, spike.indices).any() for each in narrow]
        parts = [each for each in compress(narrow, is_inside) if each.p_value <= fdr / 2]
        p_value = min([2 * spike.p_value, *(each.p_value for each in parts)])
        is_long = len(spike.indices) >= _WEEK_LENGTH - 2
        if (
            is_long
            and p_value <= fdr
            and all(2 * len(each.indices) < len(spike.indices) for each in parts)
        ):
            narrow = [*compress(narrow, np.logical_not(is_inside)), spike._replace(p_value=p_value)]
    return narrow


def _to_test_scale(metric: Metric, values: Array, floor: float = 0.0) -> tuple[Array, bool]:
    """Return `values` so that higher is worse, and whether they are logarithms.

    `floor` times the median is added before the logarithm.
    """
    distances = metric.to_distance(values)
    if distances is not None and not metric.is_rate and not (distances <= 0).any():
        # The noise of a loss grows with its level.
        return np.log(distances + (floor and floor * np.median(distances))), True
    return (values if metric.target is not None else metric.to_loss(values)), False
