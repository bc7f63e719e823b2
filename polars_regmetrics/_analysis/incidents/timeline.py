"""The slots of time that incidents are dated in, and their SQL."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.assumptions import require_time
from polars_regmetrics._analysis.base.estimation.autocorrelation import MAX_SLOT_COUNT, SLOT
from polars_regmetrics._analysis.base.estimation.dependence import build_time_key
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.roles import PointPrediction
from polars_regmetrics._core.schema import is_label_dtype
from polars_regmetrics._engine.binning import sql
from polars_regmetrics._engine.binning.time_profile import TimeProfile, to_ticks
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey

_MAX_HOUR_COUNT = 14 * 24


@dataclass(frozen=True, eq=False)
class Timeline:
    """Days or, in a time that has too few of those, its steps. Undated rows are in no slot."""

    time: TimeProfile
    is_text: bool

    @classmethod
    def from_context(cls, context: AnalysisContext) -> Timeline:
        """Return the slots of all rows, since some may lack their actuals or their predictions."""
        if not context.get_time_profiles() and len(candidates := context.time_candidates) == 1:
            # The first run of a daily job has one date.
            scored = context.provider.get_time_profile(candidates[0], context.roles)
        else:
            scored = require_time(context, "find_incidents")
        column = scored.name if scored.time.meta.is_column() else scored.time
        roles = replace(
            context.roles, actual=None, weight=None, models={"": PointPrediction(column)}
        )
        time = context.provider.get_time_profile(column, roles)
        return cls(
            time, scored.name in context.schema and is_label_dtype(context.schema[scored.name])
        )

    @property
    def _has_days(self) -> bool:
        return len(self.time.day_starts) < len(self.time.steps)

    @cached_property
    def _first_steps(self) -> Array:
        starts, has_hours = (
            self.time.day_starts,
            self.time.dtype == pl.Datetime and not self._has_days,
        )
        span = np.ptp(self.time.core_range) / (self.time.ticks_per_day or 1)
        limit = _MAX_HOUR_COUNT if has_hours and span < _MAX_HOUR_COUNT / 24 else MAX_SLOT_COUNT
        return starts[:: 1 + (len(starts) - 1) // limit] if len(starts) else starts

    @cached_property
    def key(self) -> SamplingUnitKey:
        """Each row's slot."""
        return build_time_key(SLOT, self.time, self._first_steps)

    @cached_property
    def starts(self) -> pl.Series:
        """The time at which each slot starts."""
        times = self.time.to_times(self.time.steps[self._first_steps])
        if not self._has_days:
            return times
        days = replace(self.time, time=pl.lit(times)).compute_period("1d")
        return pl.select(days).to_series()

    def __len__(self) -> int:
        return len(self._first_steps)

    def is_sentinel(self) -> Array:
        """Return for each slot whether it is a time such as 9999-12-31."""
        ticks, (first, last) = self.time.steps[self._first_steps], self.time.core_range
        return np.asarray((ticks < first) | (ticks > last))

    def find_slot(self, time: Any) -> int:
        """Return the index of the first slot that starts at `time` or later."""
        ticks = pl.select(to_ticks(pl.lit(self.starts), self.time.dtype)).to_series()
        tick = pl.select(to_ticks(pl.lit(time, self.time.dtype), self.time.dtype)).item()
        return int(np.searchsorted(ticks.to_numpy(), tick))

    def find_bounds(self, start: Any, end: Any) -> tuple[int, int]:
        """Return the slot of an incident's `start`, and the one after its `end`, if it has any."""
        stop = len(self) if end is None else int((self.starts <= end).sum())
        return self.find_slot(start), stop

    def select_rows(self, start: int, stop: int) -> pl.Expr:
        """Return whether a row is in the slots from `start` to before `stop`."""
        return self.key.expr.is_between(start, stop, "left")

    @cached_property
    def _sql(self) -> str:
        if not self.is_text:
            return sql.format_time(self.time.name, self.time.dtype)
        # ISO 8601 text sorts as its time does.
        name = sql.format_identifier(self.time.name)
        return name if self.time.dtype == pl.Date else f"REPLACE({name}, 'T', ' ')"

    def _format_bound(self, slot: int) -> str:
        time = self.starts[slot]
        text = str(time).removesuffix("+00:00").removesuffix(" 00:00:00")
        return sql.format_literal(text if self.is_text else time)

    def format_condition(self, start: int, stop: int, segment: str | None) -> str:
        """Return the SQL for the rows of `segment` in the slots from `start` to before `stop`."""
        bounds = [(">=", start), *[("<", stop)] * (stop < len(self))]
        parts = [f"{self._sql} {op} {self._format_bound(i)}" for op, i in bounds]
        return " AND ".join([*parts, *filter(None, [segment])])

    def parse_segment(self, where: str) -> str | None:
        """Return the segment of a `format_condition`, or raise ValueError if it is not one."""
        time, literal = (
            re.escape(self._sql),
            r"(?:(?:EXTRACT\(EPOCH FROM )?(?:\w+ )?'[^']*'\)?|[-+.\w]+)",
        )
        pattern = rf"(?s){time} >= {literal}(?: AND {time} < {literal})?(?: AND (.+))?"
        if (match := re.fullmatch(pattern, where)) is None:
            raise ValueError(where)
        return match[1]
