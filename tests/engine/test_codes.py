"""Compiled bins, buckets and periods equal Polars' own."""

import datetime as dt
import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import polars_regmetrics as prm
from polars_regmetrics._core.columns import map_indices
from polars_regmetrics._engine.backends import llvm
from polars_regmetrics._engine.backends.llvm import batches, scan
from polars_regmetrics._engine.binning.histogram import (
    SymmetricBuckets,
    UniformBins,
    compute_adaptive_bucket,
)
from tests.helpers import FLIGHT_COLUMNS, build_synthetic_flights

_RNG = np.random.default_rng(0)
_EXTREMES = [0.0, -0.0, 1.0, math.inf, -math.inf, 1e308, 5e-324]
FRAME = pl.DataFrame(
    {
        "x": np.r_[_RNG.standard_t(2, 993), _EXTREMES],
        "with_nan": pl.Series(_RNG.normal(size=1000)).scatter([3], math.nan).scatter([4], None),
        "n": np.r_[_RNG.integers(-9, 9, 998), -(2**63), 2**63 - 1],
        "small": pl.Series(_RNG.integers(0, 256, 1000), dtype=pl.UInt8).scatter([5], None),
        "day": pl.Series(_RNG.integers(19_000, 19_020, 1000), dtype=pl.Int32).cast(pl.Date),
        "label": pl.Series(_RNG.choice(list("abc"), 1000), dtype=pl.Enum(list("cab"))),
    }
)[1:]
X, SMALL, TABLE = pl.col("x"), pl.col("small"), pl.Series([7, 3, 5], dtype=pl.UInt8)
LOWERED = {
    **{
        f"{count} float edges": X.bin_intervals(pl.Series(np.linspace(0, 1, count)), labels=False)
        for count in (1, 2, 3, 4, 87)
    },
    "NaN and null": pl.col("with_nan")
    .bin_intervals(pl.Series([0.0, 1.0]), labels=False)
    .fill_null(3),
    "integer edges": pl.col("n").bin_intervals(pl.Series([-3, 0, 5]), labels=False).cast(pl.UInt8),
    "uniform": UniformBins(-2.0, 0.25, 16).compute_code(X * 2 - 1),
    "symmetric": SymmetricBuckets(1.0, 50.0).compute_code(X),
    "adaptive": compute_adaptive_bucket(X, FRAME["x"]),
    "gather": map_indices(
        TABLE, pl.col("label").to_physical().clip(upper_bound=2), is_in_memory=True
    ),
    "null index": map_indices(TABLE, SMALL.clip(upper_bound=2)).fill_null(9),
    "period": map_indices(
        pl.Series(range(10), dtype=pl.Int32),
        pl.col("day").to_physical().clip(19_005, 19_014) - 19_005,
    ).cast(pl.Date),
}
NOT_LOWERED = {
    "index beyond the table": map_indices(TABLE, SMALL.fill_null(0), is_in_memory=True),
    "negative index": map_indices(TABLE, pl.col("n").clip(-1, 2)),
    "overflow": SMALL.fill_null(0) + 1,
    "narrowing cast": pl.col("n").cast(pl.Int8, strict=False).fill_null(0),
    "null result": SMALL.clip(0, 3),
    "unbounded float": X.cast(pl.Int32, strict=False).fill_null(0),
    "date arithmetic": pl.col("day") - dt.date(2022, 1, 1),
    "whole column": pl.col("n").rank("dense"),
    "text": pl.col("n").cast(pl.String),
}


@pytest.mark.parametrize("expr", LOWERED.values(), ids=LOWERED)
def test_compiled_code_equals_polars(expr, monkeypatch):
    monkeypatch.setattr(scan, "BATCH_ROW_COUNT", 100)
    expected = FRAME.select(expr).to_series()
    assert_series_equal(scan.compute_column(expr, FRAME), expected, check_names=False)


@pytest.mark.parametrize("expr", NOT_LOWERED.values(), ids=NOT_LOWERED)
def test_unsafe_expression_is_left_to_polars(expr):
    assert scan.compute_column(expr, FRAME) is None


def test_report_is_equal_on_each_backend(monkeypatch):
    for module in (batches, llvm):
        monkeypatch.setattr(module, "MIN_LARGE_ROW_COUNT", 1)
    frame, reports = build_synthetic_flights(4000), []
    for name in ("polars", "llvm"):
        monkeypatch.setenv("REGMETRICS_BACKEND", name)
        audit = prm.audit(frame, actual="actual", predicted=["ridge", "gbm"])
        reports.append(audit.report(FLIGHT_COLUMNS, split="split").tables)
    assert reports[0].keys() == reports[1].keys()
    for name, table in reports[0].items():
        assert_frame_equal(reports[1][name], table, rel_tol=1e-7)
