"""Streams are bounded in bytes and can be stopped, and a scan needs no executable memory."""

import subprocess
import sys
import threading

import polars as pl
import pytest

from polars_regmetrics._engine.backends import streaming

BLOCK = pl.select(i=pl.int_range(50_000)).lazy()
DENIED_SCRIPT = """
import ctypes, os, sys
import numpy, polars as pl, polars_regmetrics
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit(77)
os.environ["REGMETRICS_BACKEND"] = "llvm"
rows = pl.select(g=pl.int_range(100_000) % 2, e=2.0)
for data in (rows, rows.lazy()):
    assert data.reg.audit(error="e").evaluate("g", metrics=["mae", "median_ae"])["mae"][0] == 2
"""


def test_batches_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_BATCH_BYTES", 2**23)
    rows = pl.concat([BLOCK] * 8).select(text=pl.lit("x" * 150) + pl.col("i").cast(str))
    batches = list(streaming.stream_batches(rows, 2**19))
    assert sum(batch.height for batch in batches) == 400_000
    assert max(batch.estimated_size() for batch in batches) <= 2**23


def test_closed_stream_stops_its_query():
    row_counts, threads = [], set(threading.enumerate())

    def count_rows(column):
        row_counts.append(len(column))
        return column

    counted = pl.col("i").map_batches(count_rows, pl.Int64, is_elementwise=True)
    stream = streaming.stream_batches(pl.concat([BLOCK] * 200).select(counted), 50_000)
    next(stream)
    own_threads = [t for t in set(threading.enumerate()) - threads if "run_query" in t.name]
    stream.close()
    (thread,) = own_threads
    thread.join(30)
    assert not thread.is_alive()
    assert sum(row_counts) < 50_000 * 100


def test_error_of_query_reaches_reader():
    with pytest.raises(pl.exceptions.InvalidOperationError):
        list(streaming.stream_batches(BLOCK.cast(pl.Int8), 10))


@pytest.mark.skipif(sys.platform != "linux", reason="It denies executable memory through prctl.")
def test_scan_runs_where_executable_memory_is_denied():
    status = subprocess.run([sys.executable, "-c", DENIED_SCRIPT], check=False).returncode
    if status == 77:
        pytest.skip("This kernel cannot deny executable memory.")
    assert status == 0
