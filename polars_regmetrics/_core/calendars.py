"""The calendar of a backtest: what one step of its time is. It comes from the actuals' times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core import time_indices
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.schema import is_date_dtype
from polars_regmetrics._core.time_encodings import find_local_zone, list_period_codes

MIN_REGULAR_SHARE = 2 / 3
_MIN_MONTH_DAYS = 25  # A month of business days can start this soon after the one before.
_WORKDAYS = frozenset(range(1, 6))


class TimeSample(NamedTuple):
    """Some `times`, in increasing order within each of their `sequences`, such as series."""

    sequences: Array
    times: pl.Series

    def compute_differences(self, indices: Array) -> Array:
        """Return the differences of consecutive `indices` of the times, within sequences."""
        return np.asarray(np.diff(indices)[np.diff(self.sequences) == 0])


@dataclass(frozen=True, eq=False)
class Calendar:
    """Numbers times, so that those of consecutive steps differ by `step`."""

    times: pl.Series
    """The sorted, distinct times of the actuals."""
    codes: pl.DataFrame | None
    zone: str | None
    kind: str = "rank"
    """A candidate of `time_indices`, or "rank" where each of `times` is one step."""
    step: int = 1
    regular_share: float = 1.0
    """The share of a series' consecutive times that are one step apart."""
    month_offset: int = 0
    """The first month of a step of several months, in the backtest's way of dating it."""

    @property
    def is_positional(self) -> bool:
        """Whether the series share no steps, so that each one's own times are its steps."""
        return self.kind == "rank" and self.regular_share < MIN_REGULAR_SHARE

    def decode_times(self, times: pl.Series) -> pl.Series:
        """Return period codes as dates, and times in the zone of their steps."""
        if self.codes is not None:
            indices = self.codes["code"].search_sorted(times.cast(pl.Int64), "right")
            return self.codes["date"].gather(indices.clip(1) - 1)
        if self.zone is not None:
            return times.dt.replace_time_zone("UTC").dt.convert_time_zone(self.zone)
        return times.cast(pl.Int64, strict=False) if times.dtype.is_float() else times

    def list_candidates(self, times: pl.Series, kinds: Sequence[str] = ()) -> dict[str, Array]:
        """Return the indices of `times` in each of the calendars `kinds`, or in all."""
        known = self.decode_times(self.times)
        indices = time_indices.list_candidate_indices(pl.col("time"), pl.lit(known), known.dtype)
        table = (
            self.decode_times(times)
            .to_frame("time")
            .select(**{kind: indices[kind] for kind in kinds or indices})
        )
        return {column.name: column.to_numpy() for column in table}

    def compute_indices(self, times: pl.Series) -> Array:
        """Return the index of each of `times`. One between two steps lies between their indices."""
        if self.kind == "rank":
            return self.times.search_sorted(times, "right").to_numpy().astype(np.int64)
        indices = self.list_candidates(times, [self.kind])[self.kind]
        if self.kind != "month" or self.step == 1:
            return indices
        # Another table may date a quarter or a year by its other end.
        dates = self.decode_times(times).dt.date()
        signs = (dates.dt.day() == 1).cast(int) - (dates == dates.dt.month_end()).cast(int)
        moved = indices + signs.to_numpy() * (self.step - 1)
        return np.where((moved - self.month_offset) % self.step == 0, moved, indices)

    def locate_cutoffs(self, cutoffs: pl.Series, first_targets: pl.Series) -> Array:
        """Return the last index that each of `cutoffs` knows, given its first later target.

        A cutoff at the start of a month or a day stands for all of it, unless that is a target.
        """
        indices = self.compute_indices(cutoffs)
        local = self.decode_times(cutoffs)
        if self.kind in ("rank", "active time", "active suffix", "elapsed") or not len(cutoffs):
            return indices
        is_target = self.compute_indices(first_targets.fill_null(cutoffs)) == indices
        is_target &= first_targets.is_not_null().to_numpy()
        known = self.compute_indices(self.times)
        firsts = known.searchsorted(indices).clip(max=len(known) - 1)
        is_ahead = (known[firsts] == indices) & (self.times.gather(firsts) > cutoffs).to_numpy()
        is_start = local == local.dt.truncate("1mo" if self.kind == "month" else "1d")
        return np.asarray(indices - (is_target | (is_ahead & ~is_start.to_numpy())))


def _list_eligible_kinds(calendar: Calendar, differences: dict[str, Array]) -> list[str]:
    """Return the candidates that the times are evidence for, in the order that breaks a tie."""
    times, kinds = calendar.decode_times(calendar.times), list(differences)
    if not is_date_dtype(times.dtype):
        return kinds
    if np.median(differences["day"]) < _MIN_MONTH_DAYS:
        kinds.remove("month")
    weekdays = set(times.dt.weekday())
    if weekdays == _WORKDAYS:
        return kinds
    # The gaps between other weekdays close only if that makes the steps more regular.
    active = [kind for kind in ("active day", "active time") if kind in kinds]
    has_pattern = len(times) > len(weekdays) or {1, 5} <= weekdays <= _WORKDAYS
    return [kind for kind in kinds if kind not in active] + (active if has_pattern else [])


def _fit_step(differences: Array) -> tuple[int, int, bool]:
    """Return the score of a calendar with `differences`, its step, and whether it is irregular."""
    x = pl.col("x")
    step = time_indices.compute_step(x)
    fit = pl.DataFrame({"x": differences}).select(
        score=time_indices.score_regularity(x, step),
        step=step.fill_null(1),
        is_irregular=time_indices.is_irregular(x, step),
    )
    score, size, is_irregular = fit.row(0)
    return score, size, is_irregular


def infer_calendar(
    times: pl.Series, samples: Sequence[TimeSample], targets: pl.Series, cutoffs: pl.Series | None
) -> Calendar:
    """Return the calendar of the sorted, distinct `times`, of which `targets` are forecast.

    The first of `samples` that has two times in a sequence chooses the calendar, and the last
    gives its step.
    """
    # Spreadsheets and pandas store whole numbers as floats.
    is_whole = not times.dtype.is_float() or (times.cast(pl.Int64, strict=False) == times).all(
        ignore_nulls=False
    )
    numbers = times.cast(pl.Int64) if times.dtype.is_float() and is_whole else times
    calendar = Calendar(times, list_period_codes(numbers, cutoffs), find_local_zone(times))
    usable = [sample for sample in samples if (np.diff(sample.sequences) == 0).any()]
    if not usable:
        return calendar
    first, last = usable[0], usable[-1]
    if is_whole:
        candidates = calendar.list_candidates(times)
        positions = [times.search_sorted(sample.times).to_numpy() for sample in (first, last)]
        differences = {k: first.compute_differences(x[positions[0]]) for k, x in candidates.items()}
        kind = max(
            _list_eligible_kinds(calendar, differences),
            key=lambda kind: _fit_step(differences[kind])[0],
        )
        _, step, is_irregular = _fit_step(last.compute_differences(candidates[kind][positions[1]]))
        if not is_irregular:
            offset = int(candidates[kind][int(times.search_sorted(targets.tail(1)).sum())]) % step
            calendar = replace(calendar, kind=kind, step=step, month_offset=offset)
    indices = calendar.compute_indices(times)[times.search_sorted(last.times).to_numpy()]
    return replace(
        calendar, regular_share=np.mean(last.compute_differences(indices) == calendar.step)
    )
