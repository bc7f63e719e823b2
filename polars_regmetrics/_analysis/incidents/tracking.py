"""Turns incidents into result rows, and carries known ones forward."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._analysis.incidents.search import Incident, ModelSearch
from polars_regmetrics._analysis.incidents.signals import Signal
from polars_regmetrics._analysis.incidents.space import IncidentOptions, SearchSpace, sum_slots
from polars_regmetrics._core.arrays import ignore_float_errors
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._engine.planning.specs import ROW_COUNT
from polars_regmetrics._inference.rises import MIN_REFERENCE_SLOTS, Rises

type Row = dict[str, Any]

NEW, ONGOING, RESOLVED = "new", "ongoing", "resolved"


def read_rows(incidents: pl.DataFrame, dtype: pl.DataType, parameter: str) -> list[Row]:
    """Return the rows of `incidents` with times of `dtype`. JSON and CSV store them as text."""
    if incidents.is_empty():
        return []
    times = pl.col("start", "end")
    if incidents.schema["start"] == pl.String and not dtype.is_numeric():
        times = times.cast(pl.String).str.to_datetime(
            time_unit="us", time_zone=getattr(dtype, "time_zone", None)
        )
    try:
        return incidents.with_columns(times.cast(dtype)).to_dicts()
    except pl.exceptions.PolarsError:
        raise InputError(
            f"{parameter} has times of type {incidents.schema['start']}, and the data's are "
            f"{dtype}. Pass the result of find_incidents on the same table."
        ) from None


def carry_row(row: Row) -> Row:
    """Return a known incident that these rows say nothing new about."""
    return row | {"status": ONGOING if row["end"] is None else RESOLVED}


def _compute_id(*parts: str) -> str:
    return f"inc-{hashlib.sha256(repr(parts).encode()).hexdigest()[:8]}"


class IncidentTracker:
    """Finds the incidents in the `signals` of one model, given the `known` ones as rows."""

    def __init__(
        self, space: SearchSpace, signals: Sequence[Signal], options: IncidentOptions
    ) -> None:
        self._space, self._options, self._timeline = space, options, space.timeline
        self._signals = {signal.name: signal for signal in signals}
        self._search = ModelSearch(space, signals, options)

    def update_incidents(self, known: Sequence[Row]) -> list[Row]:
        """Return the `known` incidents as they are now, and up to k others."""
        rows, lasting = [], []
        for row in known:
            incident = self._parse_row(row)
            if incident is not None and row["end"] is None:
                lasting.append((row, incident))
                continue
            rows.append(carry_row(row))
            if incident is not None:
                self._search.exclude_rows(incident.condition, incident.start, incident.stop)
        others, refined = [], dict[str, Incident]()
        for incident in self._search.find_incidents(2 * self._options.k + len(lasting)):
            matches = [each for each in lasting if self._is_same(incident, each[1])]
            if matches:
                row, old = min(matches, key=lambda each: each[1].sql != incident.sql)
                if self._is_refinement(incident, old):
                    refined.setdefault(row["incident_id"], incident)
            # The search saw only the rows outside earlier incidents.
            elif (row := self._describe(incident))["impact"] > 0:
                while any(row["incident_id"] == each["incident_id"] for each in known):
                    row["incident_id"] = _compute_id(row["incident_id"])
                others.append(row)
        rows += (self._follow_up(row, refined.get(row["incident_id"], old)) for row, old in lasting)
        others.sort(key=lambda row: (row["end"] is not None, -row["impact"]))
        return [*rows, *others[: self._options.k]]

    def _parse_row(self, row: Row) -> Incident | None:
        """Return the incident of `row`, or None if its metric is not searched."""
        if (signal := self._signals.get(row["metric"])) is None:
            return None
        timeline = self._timeline
        try:
            sql = timeline.parse_segment(row["where"])
            condition = pl.lit(True) if sql is None else pl.sql_expr(sql)
            pl.LazyFrame(schema=self._space.context.schema).filter(condition).collect_schema()
        except ValueError, pl.exceptions.PolarsError:
            raise InputError(
                f"previous has the incident {row['incident_id']}, whose rows {row['where']} are "
                f'not those of a segment of this data over "{timeline.time.name}". Pass the '
                "result of find_incidents on the same columns."
            ) from None
        start, stop = timeline.find_bounds(row["start"], row["end"])
        return Incident(
            signal, row["segment"], sql, row["columns"], condition, start, stop, row["q_value"]
        )

    def _is_same(self, found: Incident, known: Incident) -> bool:
        """Return whether `found` refines either the dates or the segment of `known`."""
        shared_slots = min(found.stop, known.stop) - max(found.start, known.start)
        if shared_slots <= 0 or (found.signal.planned is None) != (known.signal.planned is None):
            return False
        first, second, both = (
            self._space.sum_segment(found.signal, condition)[ROW_COUNT.key].sum()
            for condition in (found.condition, known.condition, found.condition & known.condition)
        )
        has_same_dates = abs(found.start - known.start) <= max(shared_slots, 1)
        return bool(2 * both >= (min(first, second) if has_same_dates else first + second - both))

    def _is_refinement(self, found: Incident, known: Incident) -> bool:
        """Return whether `found` is the better description. Added rows must share the excess."""
        if known.start < MIN_REFERENCE_SLOTS:
            return False
        return len(found.columns) >= len(known.columns) or not self._search.is_confined(
            found, found.condition, known.condition
        )

    @ignore_float_errors
    def _follow_up(self, row: Row, incident: Incident) -> Row:
        """Return a known incident as it is now. Only its own errors resolve it."""
        signal, slot_count, options = incident.signal, len(self._timeline), self._options
        if incident.start == slot_count:
            return carry_row(row)
        sums = self._space.sum_segment(signal, incident.condition)
        if incident.start >= MIN_REFERENCE_SLOTS:
            bounds = 0, incident.start, (stop := incident.stop), slot_count
            before, inside, after = (
                signal.compute_loss(sum_slots(sums, *x)) for x in pairwise(bounds)
            )
            # The search also ends an incident where the other rows rise to its level.
            if not (2 * after < before + inside).item():
                series = self._search.build_series(signal, sums, is_relative=False)
                window = Rises(np.array([incident.start]), np.array([slot_count]))
                stop = series.find_end(window, options.min_rows)
            return carry_row(
                self._describe(replace(incident, stop=stop)) | {"incident_id": row["incident_id"]}
            )
        # The data no longer has the reference, so the latest slots are held against the stored one.
        stop = max(slot_count - MIN_REFERENCE_SLOTS, 1)
        tail = sum_slots(sums, stop, slot_count)
        value = signal.compute_value(tail).item()
        reference = row["reference_value"] if signal.planned else 0
        is_back = 4 * abs(value - reference) < abs(row["value"] - reference)
        if not (is_back and tail[signal.row_count.key].item() >= options.min_rows):
            return carry_row(row)
        return carry_row(row | {"end": self._timeline.starts[stop - 1]})

    @ignore_float_errors
    def _describe(self, incident: Incident) -> Row:
        """Return the result row of `incident`, with the observed values of its rows."""
        space, timeline, signal = self._space, self._timeline, incident.signal
        start, stop, is_lasting = incident.start, incident.stop, incident.stop == len(timeline)
        sums = space.sum_segment(signal, incident.condition)
        inside, before = sum_slots(sums, start, stop), sum_slots(sums, 0, start)
        weight = signal.planned.total_weight if signal.planned else signal.row_count
        total = sum_slots(space.read_slots(space.total_table, [weight]), start, stop)[weight.key]
        excess = signal.compute_loss(inside) - signal.compute_loss(before)
        missing = [c for c in space.context.row_conditions if c not in (incident.sql or "")]
        where = timeline.format_condition(
            start, stop, " AND ".join(filter(None, [incident.sql, *missing]))
        )
        return {
            "incident_id": _compute_id(
                signal.model, signal.name, incident.label, str(timeline.starts[start])
            ),
            "predicted": signal.model,
            "metric": signal.name,
            "segment": incident.label,
            "columns": incident.columns,
            "where": where,
            "start": timeline.starts[start],
            "end": None if is_lasting else timeline.starts[stop - 1],
            "status": (NEW if self._options.is_repeated else ONGOING) if is_lasting else RESOLVED,
            "n": int(inside[signal.row_count.key].item()),
            "value": signal.compute_value(inside).item(),
            "reference_value": signal.compute_value(before).item(),
            "impact": (excess * inside[weight.key] / total).item(),
            "q_value": incident.q_value,
        }
