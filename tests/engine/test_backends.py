"""The compiled backend agrees with Polars on random expressions and memory layouts.

Set `FUZZ_SECONDS` to go on with further seeds for that long.
"""

import json
import logging
import math
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from itertools import count

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.backends import llvm, polars_engine
from polars_regmetrics._engine.backends.llvm import aggregation, batches, lowering
from polars_regmetrics._engine.backends.query import ScanQuery, UnsupportedScanError
from tests.helpers import build_sample_frame, evaluate_metric, for_each_metric, for_each_weight

SPECIAL_VALUES = [0.0, -0.0, 1.0, 2.5, -3.0, math.nan, math.inf, -math.inf]
NARROW_DTYPES = [pl.Int8, pl.UInt8, pl.Int16, pl.UInt32, pl.Int64, pl.UInt64, pl.Float32]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
COMPARISONS += [pl.Expr.eq_missing, pl.Expr.ne_missing]


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def draw_float_expr(rng, depth):
    if depth <= 0:
        widened = pl.col(choose_item(rng, ["n", "b"])).cast(pl.Float64)
        return choose_item(rng, [pl.col("x"), pl.col("y"), pl.col("difference"), widened])
    x, y = draw_float_expr(rng, depth - 1), draw_float_expr(rng, depth - 2)
    constant = choose_item(rng, [*SPECIAL_VALUES, 2, pl.col("n"), pl.col("b"), pl.col("shift")])
    builders = [
        *(lambda: x + y, lambda: x - constant, lambda: constant * x, lambda: x / y, lambda: -x),
        *(x.abs, x.sqrt, x.sign, lambda: x**2, lambda: x.clip(0), lambda: x.clip(upper_bound=1.5)),
        *(lambda: x.fill_null(y), lambda: x.fill_nan(constant), lambda: x.fill_nan(None)),
        lambda: pl.when(draw_bool_expr(rng, depth - 1)).then(x).otherwise(constant),
        lambda: pl.when(draw_bool_expr(rng, depth - 1)).then(x),
        lambda: x * pl.when(draw_bool_expr(rng, depth - 1)).then(math.inf).otherwise(-math.inf),
        lambda: x * pl.when(draw_bool_expr(rng, depth - 1)).then(0.5).otherwise(2),
        lambda: x + pl.col("n") * 3,
    ]
    return choose_item(rng, builders)()


def draw_bool_expr(rng, depth):
    x = draw_float_expr(rng, depth - 1)
    builders = [
        *(x.is_nan, x.is_not_nan, x.is_finite, x.is_infinite, x.is_null, x.is_not_null),
        lambda: choose_item(rng, COMPARISONS)(x, draw_float_expr(rng, depth - 1)),
        lambda: choose_item(rng, COMPARISONS)(x, choose_item(rng, SPECIAL_VALUES)),
        lambda: choose_item(rng, COMPARISONS)(pl.col("n"), 2),
        lambda: pl.col("b"),
    ]
    if depth > 0:
        a, b = (draw_bool_expr(rng, depth - 1) for _ in range(2))
        builders += [lambda: a & b, lambda: a | b, lambda: ~a, lambda: a.fill_null(b)] * 2
    return choose_item(rng, builders)()


def draw_key(rng, row_count):
    codes = pl.Series(rng.integers(0, choose_item(rng, [1, 3, 40, 5000]), row_count))
    # Lengths on both sides of the 12 bytes that a string view holds, differing only in the middle.
    padding = "é" * rng.integers(0, 16)
    text = padding + codes.cast(pl.String) + padding
    builders = [
        *(lambda: codes - 2, lambda: codes * 2**40, lambda: (codes % 200 - 100).cast(pl.Int8)),
        *(lambda: text, lambda: text.cast(pl.Categorical), lambda: codes % 2 == 0, codes.sort),
        *(lambda: codes.cast(pl.Date), lambda: codes.cast(pl.Datetime("ms", "Asia/Tokyo"))),
        lambda: codes.cast(pl.String).str.replace("^0$", "").str.replace_all("7", "seven thousand"),
    ]
    return choose_item(rng, builders)()


def draw_frame(rng, key_count):
    row_count = choose_item(rng, [1, 9, 300, 3000])
    # Sums of small multiples of a quarter are exact in any order.
    x, y = rng.integers(-12, 12, (2, row_count)) / 4
    x = np.where(
        rng.random(row_count) < choose_item(rng, [0, 0.1]), rng.choice(SPECIAL_VALUES, row_count), x
    )
    dtype = choose_item(rng, NARROW_DTYPES)
    narrow = pl.Series(rng.integers(0 if dtype.is_unsigned_integer() else -128, 128, row_count))
    columns = {"x": x, "y": y, "n": narrow.cast(dtype), "b": rng.random(row_count) < 0.5}
    frame = pl.DataFrame(columns | {f"key{i}": draw_key(rng, row_count) for i in range(key_count)})
    frame = frame.select(
        pl.when(pl.Series(rng.random(row_count) >= choose_item(rng, [0, 0, 0.01, 0.5, 1])))
        .then(name)
        .alias(name)
        for name in frame.columns
    )
    bounds = np.sort(rng.integers(0, row_count, (choose_item(rng, [1, 2, 9]), 2)))
    return pl.concat([frame[start : stop + 1] for start, stop in bounds], rechunk=False)


def assert_backends_agree(seed):
    rng = np.random.default_rng(seed)
    frame = draw_frame(rng, key_count := rng.integers(0, 4))
    query = ScanQuery(
        {name: pl.col(name) for name in frame.columns} | {"difference": pl.col("x") - pl.col("y")},
        row_filter=choose_item(rng, [None, None, None, pl.int_range(pl.len()) % 5 != 1]),
        constants={"shift": 0.25 * rng.integers(9)},
        keys={f"key{i}": pl.col(f"key{i}") for i in range(key_count)},
        sums={
            f"sum{i}": choose_item(rng, [draw_float_expr, draw_bool_expr])(rng, 3)
            for i in range(rng.integers(0, 7))
        },
        maxima={
            f"max{i}": draw_float_expr(rng, 2).fill_null(-math.inf) for i in range(rng.integers(3))
        },
    )
    actual = llvm.run_scan(query, choose_item(rng, [frame, frame, frame.lazy()]), is_forced=True)
    rows = query.select_rows(frame).collect().rechunk()
    terms = rows.with_columns(**query.sums, **query.maxima).with_columns(constant_key=0)
    expected = terms.group_by(*query.keys, "constant_key").agg(
        pl.len().cast(pl.Float64).alias("§rows"),
        *(pl.col(name).cast(pl.Float64).sum() for name in query.sums),
        *(pl.col(name).nan_max() for name in query.maxima),
    )
    assert_frame_equal(
        actual,
        expected.drop("constant_key"),
        check_row_order=False,
        rel_tol=1e-9,
        abs_tol=1e-9,
    )
    assert_ranks_agree(
        rng,
        replace(query, row_filter=None, sums={"value": draw_float_expr(rng, 2)}, maxima={}),
        frame,
    )


def assert_ranks_agree(rng, query, frame):
    rows = query.select_rows(frame).collect().rechunk().with_columns(**query.sums, constant_key=0)
    groups = rows.group_by(*query.keys, "constant_key").agg(
        pl.col("value").fill_nan(math.inf).drop_nulls().sort()
    )
    selector = llvm.open_selector(query, frame, [groups[key] for key in query.keys], is_forced=True)
    assert selector.row_counts.tolist() == groups["value"].list.len().to_list()
    if len(indices := np.flatnonzero(selector.row_counts).repeat(3)):
        ranks = rng.integers(selector.row_counts[indices])
        expected = groups["value"][indices].list.get(pl.Series(ranks))
        np.testing.assert_array_equal(selector.find_values(indices, ranks), expected)


@pytest.mark.parametrize("batch_row_count", [37, 2**19])
def test_backends_agree_on_random_queries(batch_row_count, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROW_COUNT", batch_row_count)
    deadline = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0)) / 2
    for index in count():
        if index >= 40 and time.monotonic() > deadline:
            break
        try:
            assert_backends_agree(batch_row_count * 10**6 + index)
        except Exception as error:
            error.add_note(f"The seed is {batch_row_count * 10**6 + index}.")
            raise
    print(f"{index} queries agreed.")


@for_each_metric
@for_each_weight
def test_metric_and_interval_are_equal_on_each_backend(metric, weight, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "polars_regmetrics")
    frame, tables = build_sample_frame(300).with_columns(pl.when(pl.col("w") > 0.6).then("p")), []
    for name in ("polars", "llvm"):
        monkeypatch.setenv("REGMETRICS_BACKEND", name)
        caplog.clear()
        tables.append(evaluate_metric(frame, metric, weight, "g", ci=0.95))
        assert caplog.messages[0] == f"Scan ran on the {name} backend."
    assert_frame_equal(*tables, rel_tol=1e-7)


def test_segments_are_equal_on_each_backend(monkeypatch):
    frame, tables = build_sample_frame(5000).with_columns(t=pl.int_range(5000) // 50), []
    for name in ("polars", "llvm"):
        monkeypatch.setenv("REGMETRICS_BACKEND", name)
        audit = prm.audit(frame, actual="y", predicted="p", time="t")
        tables.append(
            audit.segments(["g", "w", "scale"], depth=2, metrics=["r2", "max_ae"], ci=0.9)
        )
    assert_frame_equal(*tables, rel_tol=1e-7)


def test_unrecognized_serialized_form_falls_back_to_polars(monkeypatch):
    monkeypatch.setattr(json, "loads", lambda _: {"NewNodeType": {}})
    query = ScanQuery({"x": pl.col("x") * 7}, sums={"total": (pl.col("x") - 11).abs()})
    assert llvm.run_scan(query, pl.DataFrame({"x": [1.0, 2.0]}), is_forced=True).row(0) == (2, 7)


def test_five_metrics_need_no_computed_column():
    terms = [pl.col("e").abs(), pl.col("e") ** 2, pl.when(pl.col("e") != 0).then(pl.col("e") / 3)]
    query = ScanQuery(
        {"e": pl.col("y") - pl.col("p").cast(pl.Float64)}, sums=dict(zip("abc", terms, strict=True))
    )
    assert lowering.lower_terms(query, pl.DataFrame({"y": [1.0], "p": [1]})).columns == ("y", "p")


@pytest.mark.parametrize("code", [-1, 3, None])
def test_code_outside_cube_is_refused(code):
    query = ScanQuery({"c": pl.col("c")}, keys={"c": pl.col("c")})
    with pytest.raises(UnsupportedScanError):
        llvm.run_cubes(query, pl.DataFrame({"c": [0, code]}), [{"c": 3}], is_forced=True)


def test_long_sum_keeps_its_precision(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROW_COUNT", 1000)
    frame, query = (
        pl.DataFrame({"x": np.full(10**6, 0.1)}),
        ScanQuery({"x": pl.col("x")}, sums={"s": pl.col("x")}),
    )
    assert llvm.run_scan(query, frame, is_forced=True)["s"][0] == pytest.approx(1e5, rel=1e-13)


def test_repeated_scan_is_compiled_but_first_is_not(caplog):
    caplog.set_level(logging.DEBUG, "polars_regmetrics")
    query = ScanQuery({"x": pl.col("x")}, sums={"s": pl.col("x") * 0.123})
    for _ in range(150):
        assert backends.run_scan(query, pl.DataFrame({"x": np.zeros(10**5)})).row(0) == (10**5, 0)
    assert [caplog.messages[i].split()[4] for i in (0, -1)] == [polars_engine.NAME, llvm.NAME]


def test_small_audit_does_not_import_llvmlite():
    script = "import sys, polars_regmetrics as prm; prm.audit({'e': [1.0]}, error='e').evaluate()"
    subprocess.run(
        [sys.executable, "-c", f"{script}; sys.exit('llvmlite' in sys.modules)"], check=True
    )


def test_unknown_backend_name_raises_input_error(monkeypatch):
    monkeypatch.setenv("REGMETRICS_BACKEND", "numba")
    with pytest.raises(prm.InputError, match='REGMETRICS_BACKEND is "numba"'):
        prm.audit(build_sample_frame(), error="p").evaluate()


@pytest.fixture
def interrupt_signal():
    """Return a signal with the handler of SIGINT, which a background job inherits as ignored."""
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, previous)


def test_keyboard_interrupt_stops_every_thread(monkeypatch, interrupt_signal):
    monkeypatch.setattr(batches, "BATCH_ROW_COUNT", 1)
    add_batch, batch_counter = aggregation._GroupAggregator.add_batch, count()

    def add_batch_and_interrupt(*arguments):
        if next(batch_counter) == 10:
            signal.pthread_kill(threading.main_thread().ident, interrupt_signal)
        add_batch(*arguments)

    monkeypatch.setattr(aggregation._GroupAggregator, "add_batch", add_batch_and_interrupt)
    query = ScanQuery({"x": pl.col("x")}, sums={"s": pl.col("x")})
    with pytest.raises(KeyboardInterrupt):
        llvm.run_scan(query, pl.DataFrame({"x": np.ones(100_000)}), is_forced=True)
    assert next(batch_counter) < 50_000
