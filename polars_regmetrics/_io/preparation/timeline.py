"""Places a backtest's rows in its calendar: each one's horizon, and where each history stops."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.calendars import (
    MIN_REGULAR_SHARE,
    Calendar,
    TimeSample,
    infer_calendar,
)
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._core.schema import is_date_dtype

TIME, CUTOFF = "§time", "§cutoff"

_MAX_SAMPLED_SERIES = 200


def cast_time(time: pl.Expr, dtype: pl.DataType, target: pl.DataType, label: str) -> pl.Expr:
    """Return `time`, of type `dtype`, as `target`. `label` names it in an error."""
    zone, target_zone = (getattr(each, "time_zone", None) for each in (dtype, target))
    if dtype == target or (dtype.is_numeric() and target.is_numeric()):
        return time.cast(target, strict=False)
    if is_date_dtype(dtype) and target == pl.Date:
        return time.dt.date()
    if dtype == pl.Date and isinstance(target, pl.Datetime):
        return time.cast(pl.Datetime(target.time_unit)).dt.replace_time_zone(target_zone)
    if dtype == pl.Datetime and target == pl.Datetime and bool(zone) == bool(target_zone):
        return time.cast(target)
    raise InputError(f"{label} is a {dtype}, but the time is a {target}. Cast one to the other.")


def _build_sample(rows: pl.DataFrame, names: Sequence[str]) -> TimeSample:
    """Return the distinct times of `rows`, with a sequence for each combination of `names`."""
    rows = rows[[*names, TIME]].unique().sort(*names, TIME)
    sequences = (
        rows[list(names)].to_struct().rle_id() if names else pl.zeros(rows.height, eager=True)
    )
    return TimeSample(sequences.to_numpy(), rows[TIME])


@dataclass(frozen=True, eq=False)
class Timeline:
    """A backtest's `rows`, with the columns `series_names`, `TIME` and `CUTOFF`."""

    rows: pl.LazyFrame
    series_names: Sequence[str]

    @cached_property
    def pairs(self) -> pl.DataFrame:
        """The distinct cutoffs and times. The cutoff can be null."""
        return self.rows.select(CUTOFF, TIME).unique().drop_nulls(TIME).collect()

    @cached_property
    def targets(self) -> pl.Series:
        """The sorted, distinct times."""
        return self.pairs[TIME].unique().sort()

    def _list_samples(self) -> list[TimeSample]:
        """Return the times by window, which skip no step between cutoffs, and by series."""
        names, rows = self.series_names, self.rows.drop_nulls(TIME)
        if names:
            series = rows.select(map(to_expr, names)).unique().sort(names).head(_MAX_SAMPLED_SERIES)
            rows = rows.join(series, names, "semi", nulls_equal=True)
        sample = rows.unique().collect()
        samples = [_build_sample(sample.drop_nulls(CUTOFF), [*names, CUTOFF])]
        if names and not sample[[*names, TIME]].unique()[list(names)].is_duplicated().any():
            names = []  # Each series has one time.
        return [*samples, _build_sample(sample, names)]

    def infer_calendar(
        self, history: TimeSample | None = None, past: pl.Series | None = None
    ) -> Calendar:
        """Return the calendar of the rows and of the `past` times, which `history` samples."""
        times = self.targets if past is None else pl.concat([past, self.targets]).unique().sort()
        cutoffs = self.pairs[CUTOFF].drop_nulls().unique()
        if history is not None and (np.diff(history.sequences) == 0).any():
            samples = [history]
        else:
            # With one time in all, only the cutoffs can show the step.
            times = pl.concat([times, cutoffs]).unique().sort() if len(times) == 1 else times
            is_single = len(self.targets) == 1
            samples = (
                [TimeSample(np.zeros(len(times)), times)] if is_single else self._list_samples()
            )
        calendar = infer_calendar(times, samples, self.targets, cutoffs)
        if history is not None and calendar.regular_share < MIN_REGULAR_SHARE:
            logging.getLogger("polars_regmetrics").warning(
                "Only %.0f%% of the history's consecutive times are one step apart, so %s. Add the "
                "absent rows, or number the periods with integers.",
                100 * calendar.regular_share,
                "each series' own times are its steps"
                if calendar.is_positional
                else "scales skip the other pairs",
            )
        return calendar

    def locate_cutoffs(self, calendar: Calendar, cutoffs: pl.Series) -> Array:
        """Return the last index in `calendar` that is known at each of `cutoffs`."""
        later = self.pairs.filter(pl.col(TIME) > pl.col(CUTOFF)).group_by(CUTOFF).min()
        table = cutoffs.unique().to_frame(CUTOFF).join(later, CUTOFF, "left").sort(CUTOFF)
        indices = calendar.locate_cutoffs(table[CUTOFF], table[TIME])
        return np.asarray(indices[table[CUTOFF].search_sorted(cutoffs).to_numpy()])

    def compute_horizons(self, calendar: Calendar) -> pl.DataFrame:
        """Return `HORIZON` with its keys: the cutoff, the time and, if it matters, the series."""
        time, cutoff = pl.col(TIME), pl.col(CUTOFF)
        if calendar.is_positional:
            is_later, names = time > cutoff, [*self.series_names, CUTOFF]
            later = pl.when(is_later).then(time).rank("dense").cast(pl.Int64)
            earlier = pl.when(~is_later).then(time).rank("dense", descending=True).cast(pl.Int64)
            horizon = pl.coalesce(later, 1 - earlier).over(names).alias(HORIZON)
            return self.rows.drop_nulls([CUTOFF, TIME]).unique().with_columns(horizon).collect()
        pairs = self.pairs.drop_nulls()
        targets = calendar.compute_indices(self.targets)[self.targets.search_sorted(pairs[TIME])]
        steps = pl.Series(
            -((self.locate_cutoffs(calendar, pairs[CUTOFF]) - targets) // calendar.step)
        )
        horizon = pl.when(time > cutoff).then(steps.clip(1)).otherwise(steps.clip(upper_bound=0))
        return pairs.with_columns(horizon.cast(pl.Int64).alias(HORIZON))
