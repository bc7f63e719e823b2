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

    def exclude_rows(self, condition: pl.Expr, start: int, stop: int) -> None:
        """Take a segment's rows in some slots out of every candidate, and out of the other rows."""
        is_inside = (condition & self._space.timeline.select_rows(start, stop)).fill_null(False)
        cells, totals = self._space.sum_cells(self._specs, is_inside & self._remaining)
        self._remaining &= ~is_inside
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
            incident = replace(
                incident, stop=series.find_end(window, self._options.min_rows * _SCREENED_SHARE)
            )
            sums = self._space.sum_segment(incident.signal, incident.condition & self._remaining)
            parts = (
                sum_slots(sums, a, b)
                for a, b in ((incident.start, incident.stop), (0, incident.start))
            )
            if incident.signal.is_shared(*parts):
                incidents.append(incident)
            self.exclude_rows(incident.condition, incident.start, incident.stop)
        return incidents

    def _choose_finding(self, findings: Sequence[_Finding]) -> _Finding:
        """Return the best finding, but a segment that stands out before the rise of all rows."""
        best = max(findings, key=lambda finding: finding.score)
        if best.incident.sql is not None or best.incident.signal.link == "arcsine":
            return best
        # Excluding all rows would hide what else went wrong in those slots.
        segments = sorted((f for f in findings if f.incident.sql), key=lambda f: -f.score)
        return next((each for each in segments[:1] if self._exceeds_others(each.incident)), best)

    def _exceeds_others(self, incident: Incident) -> bool:
        """Return whether a segment's loss rose by more than the other rows', in absolute terms."""
        signal, bounds = incident.signal, ((incident.start, incident.stop), (0, incident.start))
        own = self._space.sum_segment(signal, incident.condition & self._remaining)
        others = {key: values - own[key] for key, values in self._totals.items() if key in own}
        segment, other = (
            np.subtract(*(signal.compute_loss(sum_slots(sums, a, b)) for a, b in bounds)).item()
            for sums in (own, others)
        )
        return bool(segment > self._options.min_ratio * other)
