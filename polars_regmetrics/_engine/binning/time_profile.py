"""The time steps that a column covers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import polars as pl
lazy import numpy as np

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.columns import map_indices
from polars_regmetrics._engine.binning.periods import PERIODS, choose_calendar_period

MAX_STEP_COUNT = 2**15

_MICROSECONDS_PER_DAY = 86_400e6
_MAX_SENTINEL_COUNT = 3
_MIN_SENTINEL_DISTANCE = 5  # In spans of the other steps.
_MIN_DAY_COUNT = 14


def to_ticks(time: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return `time` as a number: days for a Date, microseconds for a Datetime."""
    if dtype == pl.Datetime:
        return time.dt.epoch("us")
    if dtype == pl.Date:
        return time.to_physical()
    if dtype.is_integer():
        return time
    return pl.when(time.cast(pl.Float64).is_finite()).then(time.cast(pl.Float64))


def from_ticks(ticks: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return the Float64 `ticks` as times of `dtype`."""
    if isinstance(dtype, pl.Datetime):
        return ticks.cast(pl.Int64).cast(pl.Datetime("us", dtype.time_zone)).cast(dtype)
    return (ticks.cast(pl.Int32) if dtype == pl.Date else ticks).cast(dtype)


def choose_step_width(span: float, dtype: pl.DataType) -> float:
    """Return a width in ticks that cuts `span` into at most about `MAX_STEP_COUNT` steps."""
    width = span / MAX_STEP_COUNT
    if dtype.is_float() or dtype.is_decimal():
        return width or 1.0
    if dtype == pl.Datetime and width > 1e6:
        # A calendar unit keeps a step from straddling midnight.
        period = choose_calendar_period(span / _MICROSECONDS_PER_DAY, 0, MAX_STEP_COUNT)
        width = PERIODS[period].day_count * _MICROSECONDS_PER_DAY
    return max(round(width), 1)


def get_local_calendar_zone(dtype: pl.DataType, every: str) -> str | None:
    """Return the time zone of `dtype` if periods of length `every` start at its midnights."""
    zone = dtype.time_zone if isinstance(dtype, pl.Datetime) else None
    return zone if zone != "UTC" and every.endswith(("d", "w", "mo", "q", "y")) else None


def _truncate_time(time: pl.Expr, dtype: pl.DataType, every: str) -> pl.Expr:
    start = time.dt.truncate(every)
    if not (zone := get_local_calendar_zone(dtype, every)):
        return start
    # Where clocks go back to midnight, it occurs twice, and Polars would split the day.
    return start.dt.replace_time_zone(None).dt.replace_time_zone(zone, ambiguous="earliest")


@dataclass(frozen=True, eq=False)
class TimeProfile:
    """The steps of a time column: its distinct times or, if those are very many, short intervals.

    Only steps with a scored row are listed, so rows without an actual or a prediction change no
    interval.
    """

    name: str
    dtype: pl.DataType
    time: pl.Expr
    tick_range: tuple[float, float]
    """The first and the last tick of all rows, or zeros if none has a time."""
    steps: Array
    """The first tick of each step."""
    step_ends: Array
    """The last tick of each step."""
    row_counts: Array
    undated_row_count: float
    resolution: str | float | None = None
    """In a saved state, the length of the period that each time stands for."""

    @property
    def ticks(self) -> pl.Expr:
        """Each row's time as a number."""
        return to_ticks(self.time, self.dtype)

    @property
    def ticks_per_day(self) -> float | None:
        """None for a time that is a plain number."""
        if self.dtype.is_numeric():
            return None
        return 1 if self.dtype == pl.Date else _MICROSECONDS_PER_DAY

    @cached_property
    def core_range(self) -> tuple[float, float]:
        """The first and the last tick, without sentinels such as 9999-12-31."""
        steps, count = self.steps, len(self.steps)
        if count < 2:
            return self.tick_range
        # A sentinel is one of the outermost steps, and far beyond all the inner ones.
        margin = min(_MAX_SENTINEL_COUNT, (count - 2) // 4)
        inner_first, inner_last = steps[margin], steps[count - 1 - margin]
        limit = _MIN_SENTINEL_DISTANCE * (inner_last - inner_first)
        indices = np.flatnonzero((steps >= inner_first - limit) & (steps <= inner_last + limit))
        return float(steps[indices[0]]), float(self.step_ends[indices[-1]])

    @cached_property
    def day_starts(self) -> Array:
        """The index of each local day's first step. Over a few days, or in numbers, every index."""
        if self.dtype == pl.Datetime and len(self.steps):
            days = self.to_times(self.steps).dt.date().to_physical().to_numpy()
            if len(starts := np.flatnonzero(np.diff(days, prepend=days[0] - 1))) >= _MIN_DAY_COUNT:
                return starts
        return np.arange(len(self.steps))

    def to_times(self, ticks: Array) -> pl.Series:
        """Return `ticks` as values of the time column."""
        return from_ticks(pl.Series(ticks, dtype=pl.Float64), self.dtype)

    def is_within_steps(self, first: int, last: int) -> pl.Expr:
        """Return whether a row's time is in the steps from `first` to `last`, inclusive."""
        # A tick is a whole microsecond, so nanoseconds can lie beyond the last one.
        margin = isinstance(self.dtype, pl.Datetime) and self.dtype.time_unit == "ns"
        bounds = pl.lit(self.to_times(np.array([self.steps[first], self.step_ends[last] + margin])))
        return self.time.is_between(bounds.first(), bounds.last())

    def is_within_ticks(self, first: float, last: float) -> pl.Expr:
        """Return whether a row's time is from the tick `first` to before the step after `last`."""
        stop = self.steps[self.steps > last].min(initial=np.inf)
        return self.ticks.cast(pl.Float64).is_between(first, stop, "left")

    def _map_ticks(self, build_code: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
        """Return the integer `build_code` of each row's tick. For dates it runs once a day."""
        first, last = map(int, self.tick_range)
        if self.dtype != pl.Date or last - first >= MAX_STEP_COUNT:
            return build_code(self.ticks)
        codes = pl.select(build_code(pl.int_range(first, last + 1, dtype=pl.Int32))).to_series()
        return map_indices(codes, self.ticks.clip(first, last) - first)

    def compute_period(self, every: str) -> pl.Expr:
        """Return the start of each row's calendar period of length `every`."""
        if self.dtype != pl.Date:
            return _truncate_time(self.time, self.dtype, every)
        starts = self._map_ticks(lambda days: days.cast(pl.Date).dt.truncate(every).to_physical())
        return starts.cast(pl.Date)

    def compute_block(self, starts: Array) -> pl.Expr:
        """Return each row's block, given each block's first step. Undated rows form one more."""
        dtype = pl.Int32 if self.dtype == pl.Date else pl.Float64
        edges = pl.Series(self.steps[starts[1:]], dtype=pl.Float64).cast(dtype)
        block_dtype = pl.Int16 if len(starts) < 2**15 else pl.Int32
        block = self._map_ticks(
            lambda ticks: ticks.cast(dtype).bin_intervals(edges, labels=False).cast(block_dtype)
        )
        return block.fill_null(max(len(starts), 1))
