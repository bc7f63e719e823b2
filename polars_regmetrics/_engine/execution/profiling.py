"""The scans that profile a column or a time."""

import math
from dataclasses import replace

import polars as pl

from polars_regmetrics._core.columns import TICKS_PER_SECOND, Column, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._core.schema import (
    is_date_dtype,
    is_label_dtype,
    resolve_column,
    resolve_float,
)
from polars_regmetrics._core.validity import is_present, is_valid_row
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.binning.histogram import compute_adaptive_bucket
from polars_regmetrics._engine.binning.periods import choose_calendar_period
from polars_regmetrics._engine.binning.profile import ColumnProfile, supports_segments
from polars_regmetrics._engine.binning.sql import format_identifier, format_time, protect_nan
from polars_regmetrics._engine.binning.time_periods import fit_resolution
from polars_regmetrics._engine.binning.time_profile import TimeProfile, choose_step_width, to_ticks
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.planning.specs import ROW_COUNT

_MAX_EXACT_NUMBERS = 2000  # With more distinct numbers in the sample, values are bucketed.
_MAX_PERIOD_COUNT = 18
_MIN_RESOLVED_STEPS = 1024


def compute_column_profile(dataset: Dataset, name: str, column: pl.Expr) -> ColumnProfile:
    """Return the profile of the column `name`, reading it through the equivalent `column`."""
    dtype, sql, unit = dataset.source.schema[name], format_identifier(name), ""
    if not supports_segments(dtype):
        raise InputError(
            f'Column "{name}" is a {dtype.base_type()}, which has no segments. '
            "Make a column of text, numbers or dates from it first."
        )
    if is_label_dtype(dtype):
        profile = _count_values(dataset, column)
        has_codes = profile.values.dtype.base_type() in (pl.Categorical, pl.Enum)
        # A Categorical's codes hold within one process, while `values` keeps its mapping alive.
        is_stable = has_codes and dataset.is_local
        return replace(
            profile,
            kind="labels",
            name=name,
            sql=sql,
            has_stable_codes=is_stable,
            is_in_memory=dataset.is_in_memory,
        )
    if is_date_dtype(dtype):
        return _compute_period_profile(dataset, name)
    if dtype == pl.Time:
        sql, column, unit = f"EXTRACT(HOUR FROM {sql})", column.dt.hour(), " h"
    elif isinstance(dtype, pl.Duration):
        sql, unit = f"CAST({sql} AS BIGINT) / {TICKS_PER_SECOND[dtype.time_unit]:e}", " s"
        column = pl.sql_expr(sql)
    elif not (dtype.is_integer() or dtype == pl.Float64):
        sql, column = f"CAST({sql} AS DOUBLE)", column.cast(pl.Float64)
    is_single_precision = dtype in (pl.Float32, pl.Float16)
    profile = compute_numeric_profile(dataset, column)
    sql = protect_nan(sql) if profile.has_nan else sql
    return replace(profile, name=name, sql=sql, unit=unit, is_single_precision=is_single_precision)


def compute_numeric_profile(dataset: Dataset, values: pl.Expr) -> ColumnProfile:
    """Return the profile of the numeric expression `values`."""
    sample, value = dataset.get_sample([values]).to_series(), pl.col("value")
    if sample.n_unique() <= _MAX_EXACT_NUMBERS:
        return _count_values(dataset, values)
    query = ScanQuery(
        {"value": values},
        keys={"bucket": compute_adaptive_bucket(value, sample)},
        maxima={"value": -value.cast(pl.Float64).fill_null(math.inf)},
    )
    minimum = pl.when(pl.col("bucket").is_not_null()).then(-value)
    table = dataset.count_rows(query).with_columns(value=minimum)
    # The largest integers round up, out of their dtype, on the way through a float.
    restored = value.cast(sample.dtype, strict=False)
    table = table.filter(restored.is_not_null() | value.is_null()).with_columns(restored)
    return _build_profile(values, table, is_exact=False)


def _count_values(dataset: Dataset, values: pl.Expr) -> ColumnProfile:
    table = dataset.count_rows(ScanQuery({"value": values}, keys={"value": pl.col("value")}))
    return _build_profile(values, table, is_exact=True)


def _build_profile(value: pl.Expr, table: pl.DataFrame, *, is_exact: bool) -> ColumnProfile:
    has_null = table["value"].has_nulls()
    has_nan = table["value"].dtype.is_float() and bool(table["value"].is_nan().any())
    table = (table.drop_nans("value") if has_nan else table).drop_nulls("value").sort("value")
    return ColumnProfile(value, table["value"], table[ROW_COUNT.key], has_null, has_nan, is_exact)


def _compute_period_profile(dataset: Dataset, name: str) -> ColumnProfile:
    time = compute_time_profile(dataset, name, None)
    dtype, (first, last) = time.dtype, time.core_range
    span_days = (last - first) / (time.ticks_per_day or 1)
    period = choose_calendar_period(span_days, 1 if dtype == pl.Date else 0, _MAX_PERIOD_COUNT)
    period = fit_resolution(time, period)
    sql = format_time(name, dtype)
    profile = _count_values(dataset, time.compute_period(period))
    return replace(profile, kind="periods", name=name, sql=sql, value=to_expr(name), period=period)


def _build_scored_mask(dataset: Dataset, roles: Roles) -> pl.Expr | None:
    """Return whether a row has an actual, a weight and a prediction, or None if all rows do."""

    def list_nullable(*columns: Column | None) -> list[pl.Expr]:
        named = (c for c in columns if c is not None)
        return [to_expr(c) for c in named if not (isinstance(c, str) and dataset.is_null_free([c]))]

    conditions = [is_present(column) for column in list_nullable(roles.actual)]
    if roles.weight is not None:
        conditions.append(is_valid_row([], resolve_float(dataset.source.schema, roles.weight)))
    predictions = list_nullable(*(model.required_columns[0] for model in roles.models.values()))
    if len(predictions) == len(roles.models):
        conditions.append(pl.any_horizontal(map(is_present, predictions)))
    return pl.all_horizontal(conditions) if conditions else None


def _count_steps(
    dataset: Dataset, ticks: pl.Expr, is_scored: pl.Expr | None, width: float | None
) -> pl.DataFrame:
    """Return the `first` and `last` tick and the `scored` rows of each step of `width`, sorted."""
    tick, inputs = (
        pl.col("tick"),
        {"tick": ticks} if is_scored is None else {"tick": ticks, "scored": is_scored},
    )
    sums = {} if is_scored is None else {"scored": pl.col("scored")}
    if width is None:
        table = dataset.count_rows(ScanQuery(inputs, keys={"step": tick}, sums=sums))
        table = table.with_columns(
            first=-pl.col("step").cast(pl.Float64), last=pl.col("step").cast(pl.Float64)
        )
    else:
        maxima = {"first": -tick.cast(pl.Float64), "last": tick.cast(pl.Float64)}
        table = dataset.count_rows(
            ScanQuery(inputs, keys={"step": tick // width}, sums=sums, maxima=maxima)
        )
    scored = ROW_COUNT.column if is_scored is None else pl.col("scored")
    return table.select("step", "last", first=-pl.col("first"), scored=scored).sort("step")


def _find_steps(
    dataset: Dataset, ticks: pl.Expr, dtype: pl.DataType, is_scored: pl.Expr | None
) -> pl.DataFrame:
    if dtype == pl.Date:
        return _count_steps(dataset, ticks, is_scored, None)
    tick = pl.col("tick").cast(pl.Float64)
    extremes = dataset.count_rows(ScanQuery({"tick": ticks}, maxima={"last": tick, "first": -tick}))
    span, width = max(extremes["last"][0] + extremes["first"][0], 0.0), math.inf
    # A sentinel such as 9999-12-31 inflates the span. The steps then show how much is occupied.
    while (finer_width := choose_step_width(span, dtype)) < width / 4:
        width = finer_width
        steps = _count_steps(dataset, ticks, is_scored, width)
        span = (steps["last"] - steps["first"]).clip(lower_bound=0).sum()
        if not span or steps.height > _MIN_RESOLVED_STEPS:
            break
    return steps


def compute_time_profile(dataset: Dataset, column: Column, roles: Roles | None) -> TimeProfile:
    """Return the steps of the time `column`, on the rows that `roles` can score, or on all."""
    name, dtype = resolve_column(dataset.source.schema, column)
    is_scored = None if roles is None else _build_scored_mask(dataset, roles)
    # A date is its own key, which a compiled scan reads in place.
    ticks = to_expr(column) if dtype == pl.Date else to_ticks(to_expr(column), dtype)
    table = _find_steps(dataset, ticks, dtype, is_scored)
    dated = table.drop_nulls("step")
    tick_range = (dated["first"][0], dated["last"][-1]) if dated.height else (0.0, 0.0)
    steps = dated.filter(pl.col("scored") > 0)
    firsts, lasts, row_counts = (steps[key].to_numpy() for key in ("first", "last", "scored"))
    undated_count = float(table["scored"].sum()) - float(dated["scored"].sum())
    return TimeProfile(
        name,
        dtype,
        to_expr(column),
        tick_range,
        firsts,
        lasts,
        row_counts,
        undated_count,
        dataset.resolutions.get(name),
    )
