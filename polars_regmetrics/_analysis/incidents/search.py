"""Finds one model's incidents: the strongest, and then the next among the remaining rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.incidents.signals import Signal
from polars_regmetrics._analysis.incidents.slot_cells import SlotCells
from polars_regmetrics._analysis.incidents.space import IncidentOptions, SearchSpace, sum_slots
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.incident_schema import ALL_ROWS
from polars_regmetrics._inference import rises
from polars_regmetrics._inference.formula import Sums
from polars_regmetrics._inference.rises import Rises, SlotNoise, SlotSeries

# A window on the coarse grid keeps at least about this share of the best window's z².
_SCREENED_SHARE = 2 / 3
# The gain that each further column must add: about a chance fit at the 5% level.
_COLUMN_PENALTY = 4
_MASKING_SHARE = 0.03  # A third of the least rise that is reported by default.
# The rest of a segment shares an incident if its loss rose by this share of the segment's rise.
_SHARED_EXCESS = 1 / 4
_NARROWER_COUNT = 3  # Each costs a pass.
_POOLED_COUNT = 10  # Smaller candidates add more sampling noise than information.


@dataclass(frozen=True, eq=False)
class Incident:
    """The rows of a segment in the slots from `start` to before `stop`."""

    signal: Signal
    label: str
    sql: str | None
    columns: list[str]
    condition: pl.Expr
    start: int
    stop: int
    q_value: float


class _Finding(NamedTuple):
    score: float
    incident: Incident
    series: SlotSeries

    def compute_rise(self) -> float:
        return self.series.compute_rise(self.incident.start, self.incident.stop)


def _sum_windows(sums: Sums, starts: Array | int, stops: Array) -> Sums:
    slots = np.arange(len(next(iter(sums.values()))))[:, None]
    is_inside = (slots >= starts) & (slots < stops)
    return {key: np.einsum("ij,ij->j", is_inside, values) for key, values in sums.items()}


class ModelSearch:
    """The search for the `signals` of one model."""

    def __init__(
        self, space: SearchSpace, signals: Sequence[Signal], options: IncidentOptions
    ) -> None:
        self._space, self._signals, self._options = space, signals, options
        self._specs = tuple(dict.fromkeys(spec for signal in signals for spec in signal.specs))
        self._slot_count, self._remaining = len(space.timeline), pl.lit(True)
        self._totals = space.read_slots(space.total_table, self._specs)
        self._cells = SlotCells(space.candidates, list(self._totals), self._slot_count)
        self._cells.add_rows(space.cell_table)
        self._pending_chunks = set(self._cells.list_chunks())
        self._exclusions: list[tuple[pl.Expr, int, int]] = []

    def exclude_rows(self, condition: pl.Expr, start: int, stop: int) -> None:
        """Take a segment's rows in some slots out of every candidate, and out of the other rows."""
        is_inside = (condition & self._space.timeline.select_rows(start, stop)).fill_null(False)
        cells, totals = self._space.sum_cells(self._specs, is_inside & self._remaining)
        self._remaining &= ~is_inside
        self._exclusions.append((condition, start, stop))
        self._cells.add_rows(cells, np.subtract)
        removed = self._space.read_slots(totals, self._specs)
        totals_before = self._totals
        self._totals = {key: values - removed[key] for key, values in totals_before.items()}
        for signal in self._signals:
            # Among the other rows, a large incident can have hidden a second one.
            if signal.is_material(totals_before, self._totals, 1 + _MASKING_SHARE).any():
                self._pending_chunks = set(self._cells.list_chunks())

    def build_series(self, signal: Signal, sums: Sums, *, is_relative: bool) -> SlotSeries:
        """Return the series of `sums`, without the slots that cannot be judged."""
        series = signal.build_series(sums, self._totals if is_relative else None)
        return replace(series, sizes=series.sizes * self._space.get_usable_slots(signal)[:, None])

    def _estimate_noise(self, signal: Signal, grid_index: int | None, window: Rises) -> SlotNoise:
        """Return the noise of a grid's largest candidates. All rows are tested on their own."""
        if grid_index is None:
            return SlotNoise(correlation=0)
        largest = np.argsort(-self._space.candidates[grid_index].row_counts, kind="stable")
        sums = self._cells.sum_candidates(grid_index, largest[:_POOLED_COUNT])
        return self.build_series(signal, sums, is_relative=True).estimate_noise(*map(int, window))

    def _count_tests(self, windows: Rises) -> Array:
        factor = len(self._signals)
        is_repeated = self._options.is_repeated
        return factor * rises.count_equivalent_windows(
            windows, self._slot_count, is_repeated=is_repeated
        )

    def _test_series(
        self, signal: Signal, sums: Sums, shares: Array, grid_index: int | None
    ) -> Iterator[tuple[int, float, SlotSeries, Rises, float]]:
        """Yield the best lasting and the best ended finding: index, score, series, window and q.

        `shares` are each candidate's share of the error rate. All rows have no `grid_index`.
        """
        is_relative = grid_index is not None
        options, all_series = (
            self._options,
            self.build_series(signal, sums, is_relative=is_relative),
        )
        # Other rows of the same slots reduce the effective size, so the rows are counted later.
        min_size = options.min_rows * _SCREENED_SHARE
        thresholds = -2 * _SCREENED_SHARE * np.log(options.fdr * shares)
        lasting = rises.list_windows(self._slot_count)[0]
        least_penalty = 2 * _SCREENED_SHARE * np.log(self._count_tests(lasting).min())
        kept = np.flatnonzero(all_series.bound_statistics(min_size) > thresholds + least_penalty)
        if not len(kept):
            return
        all_series = all_series.select_series(kept)
        for windows in filter(lambda each: len(each.starts), rises.list_windows(self._slot_count)):
            penalties = 2 * _SCREENED_SHARE * np.log(self._count_tests(windows))
            best, scores = all_series.screen_windows(windows, penalties, min_size)
            if not len(passed := np.flatnonzero(scores > thresholds[kept])):
                continue
            series, indices = all_series.select_series(passed), kept[passed]
            found = series.refine_windows(Rises(*(bounds[passed] for bounds in best)), min_size)
            gains = series.compute_gains(found)
            strongest = Rises(*(bounds[gains.argmax()] for bounds in found))
            series = replace(series, noise=self._estimate_noise(signal, grid_index, strongest))
            own = {key: values[:, indices] for key, values in sums.items()}
            observed = self.build_series(replace(signal, expected=None), own, is_relative=False)
            p_values = series.compute_p_values(found, observed)
            if not is_relative and signal.link != "arcsine":
                p_values = np.maximum(p_values, series.compute_single_p_value(found))
            q_values = p_values * self._count_tests(found) / shares[indices]
            inside, before = _sum_windows(own, *found), _sum_windows(own, 0, found.starts)
            is_found = (q_values <= options.fdr) & signal.is_material(
                inside, before, options.min_ratio
            )
            is_found &= inside[signal.row_count.key] >= options.min_rows
            if is_found.any():
                one = np.where(is_found, gains, -np.inf).argmax(keepdims=True)
                window = Rises(*(bounds[one] for bounds in found))
                yield (
                    int(indices[one[0]]),
                    gains[one[0]],
                    series.select_series(one),
                    window,
                    q_values[one[0]],
                )

    def _list_segment_findings(self) -> Iterator[_Finding]:
        space = self._space
        chunks, self._pending_chunks = sorted(self._pending_chunks), set()
        for chunk in chunks:
            grid_index, indices = chunk[0], np.arange(*chunk[1:])
            sums = self._cells.sum_candidates(grid_index, slice(*chunk[1:]))
            candidates, shares = space.candidates[grid_index], space.get_shares(grid_index)[indices]
            for signal in self._signals:
                for index, gain, series, window, q_value in self._test_series(
                    signal, sums, shares, grid_index
                ):
                    self._pending_chunks.add(chunk)
                    label, sql, columns = candidates.describe_candidate(indices[index])
                    condition = candidates.build_condition(indices[index])
                    bounds = int(window.starts[0]), int(window.stops[0])
                    incident = Incident(
                        signal, label, sql, columns, condition, *bounds, float(q_value)
                    )
                    yield _Finding(gain - _COLUMN_PENALTY * len(columns), incident, series)

    def _list_overall_findings(self) -> Iterator[_Finding]:
        shares = np.array([self._space.overall_share])
        for signal in self._signals:
            for _, gain, series, window, q_value in self._test_series(
                signal, self._totals, shares, None
            ):
                bounds = int(window.starts[0]), int(window.stops[0])
                incident = Incident(
                    signal, ALL_ROWS, None, [], pl.lit(True), *bounds, float(q_value)
                )
                yield _Finding(gain, incident, series)

    @ignore_float_errors
    def find_incidents(self, max_count: int) -> list[Incident]:
        """Return up to `max_count` incidents, each of which the others do not explain."""
        incidents: list[Incident] = []
        for _ in range(2 * max_count):
            findings = [*self._list_segment_findings(), *self._list_overall_findings()]
            if not findings or len(incidents) == max_count:
                break
            _, incident, series = self._choose_finding(findings)
            window = Rises(np.array([incident.start]), np.array([incident.stop]))
            stop = series.find_end(window, self._options.min_rows * _SCREENED_SHARE)
            incident = replace(incident, start=series.trim_start(incident.start, stop), stop=stop)
            parts = self._sum_parts(incident, incident.condition & self._remaining)
            if incident.signal.is_shared(*parts) and self._is_separate(incident):
                incidents = [*(x for x in incidents if not self._is_part(x, incident)), incident]
            self.exclude_rows(incident.condition, incident.start, incident.stop)
        return incidents

    def _sum_parts(self, incident: Incident, condition: pl.Expr) -> tuple[Sums, Sums]:
        """Return the sums on the rows of `condition` in the incident's slots, and before them."""
        sums = self._space.sum_segment(incident.signal, condition)
        return sum_slots(sums, incident.start, incident.stop), sum_slots(sums, 0, incident.start)

    @ignore_float_errors
    def _compute_excess(self, incident: Incident, condition: pl.Expr) -> float:
        """Return the rise of the loss on the rows of `condition`."""
        signal, (inside, before) = incident.signal, self._sum_parts(incident, condition)
        excess = np.nan_to_num(signal.compute_loss(inside) - signal.compute_loss(before))
        return float(excess.item())

    def is_confined(self, incident: Incident, rows: pl.Expr, condition: pl.Expr) -> bool:
        """Return whether the `rows` outside `condition` have little of the incident's rise."""
        total, rest = (
            self._compute_excess(incident, each)
            for each in (rows, rows & ~condition.fill_null(False))
        )
        return rest < _SHARED_EXCESS * total

    def _is_separate(self, incident: Incident) -> bool:
        """Return whether the rise remains when the reference also lacks the excluded segments."""
        excluded = [
            condition.fill_null(False)
            for condition, start, stop in self._exclusions
            if start < incident.stop and incident.start < stop
        ]
        if not excluded:
            return True
        parts = self._sum_parts(incident, incident.condition & ~pl.any_horizontal(excluded))
        has_rows = all(part[incident.signal.row_count.key].item() for part in parts)
        return not has_rows or incident.signal.is_material(*parts, self._options.min_ratio).item()

    @ignore_float_errors
    def _is_part(self, part: Incident, whole: Incident) -> bool:
        """Return whether `part` is within `whole`, at its dates, and like the rest of it."""
        offset = max(abs(part.start - whole.start), abs(part.stop - whole.stop))
        if whole.sql is None or offset > _SHARED_EXCESS * (part.stop - part.start):
            return False
        is_inside, is_whole = (each.condition.fill_null(False) for each in (part, whole))
        outside, _ = self._sum_parts(part, is_inside & ~is_whole)
        if outside[part.signal.row_count.key].item():
            return False
        own, rest = (
            np.divide(*map(part.signal.compute_loss, self._sum_parts(part, rows))).item()
            for rows in (is_inside, is_whole & ~is_inside)
        )
        return bool(own < 2 * rest)

    def _choose_finding(self, findings: Sequence[_Finding]) -> _Finding:
        """Return the best finding, or a segment that holds its excess or stands out from it."""
        best, *others = sorted(findings, key=lambda finding: -finding.score)
        if best.incident.signal.link == "arcsine":
            return best
        # Excluding all rows would hide what else went wrong in those slots.
        segment = next((each for each in others if each.incident.sql), None)
        if best.incident.sql is None and segment and self._exceeds_others(segment.incident):
            best = segment
        # A few rows with very large errors raise every segment that has them.
        signal, start, stop = best.incident.signal, best.incident.start, best.incident.stop
        steeper = {
            each.incident.sql: each
            for each in reversed(others)
            if each.incident.signal is signal
            and each.incident.sql != best.incident.sql
            and max(start, each.incident.start) < min(stop, each.incident.stop)
            and each.compute_rise() > best.compute_rise()
        }
        rows = best.incident.condition & self._remaining
        for each in sorted(
            steeper.values(), key=lambda each: (-round(each.compute_rise(), 9), -each.score)
        )[:_NARROWER_COUNT]:
            if self.is_confined(best.incident, rows, each.incident.condition):
                return each
        return best

    def _exceeds_others(self, incident: Incident) -> bool:
        """Return whether a segment's loss rose by more than the other rows', in absolute terms."""
        is_inside = incident.condition.fill_null(False)
        segment, other = (
            self._compute_excess(incident, rows & self._remaining)
            for rows in (is_inside, ~is_inside)
        )
        return segment > self._options.min_ratio * other
