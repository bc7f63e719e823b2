"""Reads a backtest's history into matrices of series by time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.calendars import Calendar, TimeSample
from polars_regmetrics._core.columns import Frame
from polars_regmetrics._core.errors import InputError, format_key
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.backends.streaming import stream_batches
from polars_regmetrics._io.preparation.identity import normalize_key
from polars_regmetrics._io.preparation.timeline import TIME, Timeline

MAX_MATRIX_CELLS = 2**26
NULL_ACTUAL = -np.inf
ACTUAL, SERIES_INDEX = "§actual", "§series"

_BATCH_ROW_COUNT = 2**19
_SAMPLE_CELL_COUNT = 2**17
_MAX_CELLS_PER_ROW = 50
_MAX_LOOKUP_LENGTH = 2**22


class HistoryBlock(NamedTuple):
    """The `values` of the series at `series_indices`, from the time at `start`.

    An absent row is NaN, a null actual is `NULL_ACTUAL`, and a non-finite one is infinity.
    """

    series_indices: Array
    start: int
    values: Array

    def sample_times(self, times: pl.Series) -> TimeSample:
        """Return the times of the actuals of some of the series, given all `times`."""
        sample = self.values[:: 1 + self.values.size // _SAMPLE_CELL_COUNT]
        sequences, positions = np.nonzero(~np.isnan(sample))
        return TimeSample(sequences, times.gather(positions + self.start))


class History:
    """The rows of `frame` that belong to the distinct keys in `series`.

    `time` and `actual` are expressions on `frame`. `is_needed` selects the earlier `TIME` values.
    """

    def __init__(
        self, frame: Frame, series: pl.DataFrame, time: pl.Expr, actual: pl.Expr, is_needed: pl.Expr
    ) -> None:
        self._frame, self._names, self._time, self._actual = frame, series.columns, time, actual
        schema, self.series_count = frame.collect_schema(), series.height
        self._key_dtypes = {
            name: _choose_key_dtype(dtype, schema[name])
            for name, dtype in series.schema.items()
            if dtype != schema[name]
        }
        self._series = self._cast_keys(series.lazy()).with_row_index(SERIES_INDEX).collect()
        counts = backends.run_scan(ScanQuery({TIME: time}, keys={TIME: pl.col(TIME)}), frame)
        self._row_count = float(counts.to_series(1).sum())
        self.times = counts.filter(is_needed)[TIME].sort()

    def _cast_keys(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.with_columns(pl.col(name).cast(t) for name, t in self._key_dtypes.items())

    def _select_rows(self) -> pl.LazyFrame:
        return self._frame.lazy().select(*self._names, **{TIME: self._time, ACTUAL: self._actual})

    def _join_series(self, rows: pl.LazyFrame, series: pl.DataFrame) -> pl.LazyFrame:
        """Add the index of each row's series, or null."""
        if not self._names:
            return rows.with_columns(pl.lit(0, pl.UInt32).alias(SERIES_INDEX))
        return self._cast_keys(rows).join(
            series.lazy(), self._names, "left", nulls_equal=True, maintain_order="left"
        )

    def iterate_blocks(self) -> Iterator[HistoryBlock]:
        """Yield blocks of at most `MAX_MATRIX_CELLS` cells, each from one scan of the rows."""
        for indices, start, stop in self._partition_series() if len(self.times) else ():
            values = np.full((len(indices), stop - start), np.nan)
            rows = pl.Series(SERIES_INDEX, range(len(indices)), pl.UInt32)
            series = self._series[indices].with_columns(rows) if self._names else self._series
            write_batch = partial(self._write_batch, series, self.times[start:stop], values)
            with ThreadPoolExecutor(thread_count := pl.thread_pool_size()) as executor:
                results = list(
                    executor.map(write_batch, self._iterate_batches(), buffersize=thread_count)
                )
            if sum(count for count, _, _ in results) > np.count_nonzero(values == values):
                self._check_duplicates()
            if unmatched := [keys for _, _, keys in results if keys.height]:
                self._check_near_matches(pl.concat(unmatched))
            for _, cells, _ in results:
                values.ravel()[cells] = np.fmax(values.ravel()[cells], NULL_ACTUAL)
            yield HistoryBlock(indices, start, values)

    def read_calendar(self, timeline: Timeline) -> tuple[Calendar, Iterator[HistoryBlock]]:
        """Return the calendar of the history and of `timeline`, and `iterate_blocks`."""
        blocks = self.iterate_blocks()
        if (first := next(blocks, None)) is None:
            return timeline.infer_calendar(), blocks
        calendar = timeline.infer_calendar(first.sample_times(self.times), self.times)
        # Unlike a list, its iterator releases the block once that is consumed.
        return calendar, chain(iter([first]), blocks)

    def _partition_series(self) -> list[tuple[Array, int, int]]:
        """Return each block's series and range of times. Series with similar spans share one."""
        time_count, series_count = len(self.times), max(self.series_count, 1)
        if series_count * time_count <= MAX_MATRIX_CELLS:
            return [(np.arange(series_count), 0, time_count)]
        time = pl.col(TIME)
        spans = self._select_rows().group_by(self._names).agg(first=time.min(), last=time.max())
        table = self._join_series(spans, self._series).drop_nulls().sort("last", "first").collect()
        starts = self.times.search_sorted(table["first"]).to_numpy().astype(int)
        stops = self.times.search_sorted(table["last"], "right").to_numpy().astype(int)
        blocks, first = [], 0
        while first < table.height:
            lows = np.minimum.accumulate(starts[first:])
            sizes = np.arange(1, len(lows) + 1) * (stops[first:] - lows)
            count = max(int(sizes.searchsorted(MAX_MATRIX_CELLS, "right")), 1)
            indices = table[SERIES_INDEX][first : first + count].to_numpy()
            blocks.append((indices, int(lows[count - 1]), int(stops[(first := first + count) - 1])))
        cell_count = sum(len(indices) * (stop - start) for indices, start, stop in blocks)
        if cell_count > max(_MAX_CELLS_PER_ROW * self._row_count, 4 * MAX_MATRIX_CELLS):
            raise InputError(
                f"history has {time_count:,} distinct times that few series share. Aggregate it to "
                "regular steps, such as days, or compute a scale column with prm.naive_scale."
            )
        return [block for block in blocks if block[2] > block[1]]

    def _iterate_batches(self) -> Iterator[pl.DataFrame]:
        if isinstance(self._frame, pl.DataFrame):
            return self._select_rows().collect(engine="in-memory").iter_slices(_BATCH_ROW_COUNT)
        return stream_batches(self._select_rows(), _BATCH_ROW_COUNT)

    def _write_batch(
        self, series: pl.DataFrame, times: pl.Series, values: Array, batch: pl.DataFrame
    ) -> tuple[int, Array, pl.DataFrame]:
        """Write the actuals of `batch` into `values`.

        Return their number, the null cells, and the keys that are not in `series`.
        """
        if not (is_inside := batch[TIME].is_between(*times[[0, -1]])).all(ignore_nulls=False):
            batch = batch.filter(is_inside)
        if batch.is_empty():
            return 0, np.zeros(0, int), batch
        # A history is usually sorted by series, so only the first row of each run is looked up.
        is_first = np.zeros(batch.height, bool)
        for key in map(batch.get_column, self._names):
            is_first[1:] |= key[1:].ne_missing(key[:-1]).to_numpy()
        starts = np.r_[0, np.flatnonzero(is_first)]
        runs = self._join_series(batch[starts].lazy(), series).select(SERIES_INDEX)
        rows = runs.collect(engine="in-memory").to_series().cast(pl.Int64).fill_null(-1).to_numpy()
        cells = (rows * values.shape[1]).repeat(np.diff(starts, append=batch.height))
        cells += _locate_times(times, batch[TIME])
        actuals = batch[ACTUAL].to_numpy()
        null_cells = cells[:0]
        if rows.min() < 0 or not np.isfinite(actuals).all():
            is_null = batch[ACTUAL].is_null().to_numpy()
            null_cells, is_kept = cells[is_null & (cells >= 0)], ~is_null & (cells >= 0)
            cells, actuals = (
                cells[is_kept],
                np.where(np.isfinite(actuals), actuals, np.inf)[is_kept],
            )
        values.ravel()[cells] = actuals
        return len(cells), null_cells, batch[self._names][starts[rows < 0]].unique()

    def _check_near_matches(self, unmatched: pl.DataFrame) -> None:
        """Raise InputError if one of the `unmatched` keys continues a series, respelled."""
        names, known = self._names, self._series.lazy().select(self._names)
        key = pl.struct(normalize_key(name, self._series.schema[name]) for name in names)
        others = self._cast_keys(unmatched.lazy()).join(known, names, "anti", nulls_equal=True)
        near = others.join(known, key, "semi").unique().collect()
        if near.is_empty():
            return
        rows = self._cast_keys(self._select_rows()).join(near.lazy(), key, "semi")
        # Two spellings with an actual at the same time are two series.
        counts = rows.group_by(key.alias("§key"), TIME).agg(pl.struct(names).n_unique().alias("§n"))
        if counts.select(pl.max("§n") == 1).collect().item():
            raise InputError(
                f"history has {format_key(near.sort(names))}, which matches a series of the "
                "backtest only partly. Write the keys alike in both tables."
            )

    def check_overlap(self) -> None:
        """Raise InputError if no row has any of the series."""
        keys = self._frame.lazy().select(self._names or pl.len()).unique().collect()
        if (
            self._names
            and self._join_series(keys.lazy(), self._series)
            .drop_nulls(SERIES_INDEX)
            .collect()
            .is_empty()
        ):
            found = f"It has {format_key(keys)}" if keys.height else "It has no rows"
            raise InputError(
                "history has none of the backtest's series, such as "
                f"{format_key(self._series[self._names])}. {found}. Use the same keys in both."
            )

    def _check_duplicates(self) -> None:
        """Raise InputError if a series has two different actuals at one time."""
        keys, actual = [*self._names, TIME], pl.col(ACTUAL)
        rows = self._join_series(self._select_rows(), self._series).drop_nulls(SERIES_INDEX)
        rows = rows.filter(pl.col(TIME) <= pl.lit(self.times).max())
        conflicts = (
            rows.group_by(keys).agg(is_conflict=actual.min() < actual.max()).filter("is_conflict")
        )
        if (first := conflicts.select(keys).sort(keys).head(1).collect()).height:
            key = format_key(first.rename({TIME: self._time.meta.output_name()}))
            raise InputError(
                f"history has conflicting actuals for {key}. Keep one row for each series and "
                "time, and name every column that identifies a series in series=."
            )


def _choose_key_dtype(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    """Return the dtype in which to compare keys that two tables store differently."""
    if first.is_integer() and second.is_integer():
        return pl.Int128()
    if {first, second} == {pl.Float32, pl.Float64}:
        return pl.Float32()
    return pl.Float64() if first.is_numeric() and second.is_numeric() else pl.String()


def _locate_times(times: pl.Series, values: pl.Series) -> Array:
    """Return the index of each of `values` in the sorted `times`, which has them all."""
    ticks, queries = times.to_physical().to_numpy(), values.to_physical().to_numpy()
    if times.dtype.is_float():
        return np.asarray(ticks.searchsorted(queries))
    offsets = ticks.astype(np.int64) - int(ticks[0])
    unit = max(int(np.gcd.reduce(offsets)), 1)
    if offsets[-1] // unit >= _MAX_LOOKUP_LENGTH:
        return np.asarray(ticks.searchsorted(queries))
    steps = np.subtract(queries, ticks[0], dtype=np.int64)
    steps = steps // unit if unit > 1 else steps
    if offsets[-1] // unit == len(ticks) - 1:
        return np.asarray(steps)
    return np.asarray(offsets.searchsorted(np.arange(0, offsets[-1] + 1, unit))[steps])
