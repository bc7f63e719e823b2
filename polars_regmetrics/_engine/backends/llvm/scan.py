"""Passes a query's batches, as the arguments of kernels, to every thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._engine.backends.llvm import codes, jit, lowering
from polars_regmetrics._engine.backends.llvm.batches import (
    BATCH_ROW_COUNT,
    Batches,
    QuerySignature,
)
from polars_regmetrics._engine.backends.llvm.code_lowering import LoweredCode, lower_code
from polars_regmetrics._engine.backends.query import ScanQuery

MAX_THREAD_COUNT = 16


class Batch(NamedTuple):
    """The `keys` of some rows, and the `words` with which a kernel computes their `terms`."""

    row_count: int
    keys: list[pl.Series]
    terms: lowering.LoweredTerms
    layouts: tuple[jit.ColumnLayout, ...]
    words: list[int]
    """The parameters' bits, followed by the words of the columns."""
    buffers: jit.ColumnBuffers


@lru_cache(maxsize=256)
def _get_lowered_terms(signature: QuerySignature) -> lowering.LoweredTerms:
    return lowering.lower_terms(*signature.release_query())


def _compute_codes(code: LoweredCode | None, frame: pl.DataFrame) -> pl.Series | None:
    if code is None or not codes.write_codes(
        code, frame, values := codes.allocate_codes(code, frame.height)
    ):
        return None
    return codes.to_series(code, values)


def _read_batch(
    batches: Batches,
    terms: lowering.LoweredTerms,
    key_codes: Sequence[LoweredCode | None],
    frame: pl.DataFrame,
) -> Batch:
    query, sources = batches.query, [*batches.key_sources, *terms.columns]
    found = [
        frame.get_column(source) if isinstance(source, str) else _compute_codes(code, frame)
        for source, code in zip_longest(sources, key_codes)
    ]
    if computed := {f"§column{i}": x for i, x in enumerate(sources) if found[i] is None}:
        rows = query.select_rows(frame).with_columns(**computed).select(list(computed))
        results = iter(rows.collect(engine="in-memory"))
    series = [next(results) if column is None else column for column in found]
    keys, columns = [key.rechunk() for key in series[: len(query.keys)]], series[len(query.keys) :]
    is_nullable = batches.list_nullable(terms.columns, columns)
    layouts = tuple(map(jit.ColumnLayout, terms.dtypes, is_nullable, strict=True))
    buffers = jit.ColumnBuffers(columns, layouts, frame.height)
    parameters = np.array([query.constants[name] for name in terms.parameters], float)
    words = [*parameters.view(np.uint64).tolist(), *buffers.words]
    return Batch(frame.height, keys, terms, layouts, words, buffers)


def fold_batches[T](
    batches: Batches,
    create_state: Callable[[], T],
    add_batch: Callable[[T, Batch], None],
    max_thread_count: int = MAX_THREAD_COUNT,
) -> list[T]:
    """Add each batch to the state of a thread, and return the states that had a batch."""
    terms, frames = _get_lowered_terms(batches.signature), iter(batches)
    key_codes = [
        lower_code(batches.query, batches.first_frame, source)
        if batches.is_large and not isinstance(source, str)
        else None
        for source in batches.key_sources
    ]
    lock, is_cancelled = threading.Lock(), threading.Event()

    def run_thread() -> list[T]:
        states: list[T] = []
        try:
            while not is_cancelled.is_set():
                with lock:
                    frame = next(frames, None)
                if frame is None:
                    break
                states = states or [create_state()]
                add_batch(states[0], _read_batch(batches, terms, key_codes, frame))
        except BaseException:
            is_cancelled.set()
            raise
        return states

    thread_count = min(pl.thread_pool_size(), max_thread_count, batches.max_count)
    return [state for states in run_jobs([run_thread] * thread_count) for state in states]


def compute_column(expr: pl.Expr, frame: pl.DataFrame) -> pl.Series | None:
    """Return the integer `expr` on `frame`, or None if it cannot be lowered or has a null."""
    if (code := lower_code(ScanQuery({"code": expr}), frame, pl.col("code"))) is None:
        return None
    columns, output = frame[list(code.columns)], codes.allocate_codes(code, frame.height)
    starts = range(0, frame.height, BATCH_ROW_COUNT)
    thread_count = min(pl.thread_pool_size(), MAX_THREAD_COUNT)

    def write_batches(thread: int) -> bool:
        rows = (slice(start, start + BATCH_ROW_COUNT) for start in starts[thread::thread_count])
        return all(codes.write_codes(code, columns[batch], output[batch]) for batch in rows)

    is_complete = all(run_jobs([partial(write_batches, thread) for thread in range(thread_count)]))
    return codes.to_series(code, output) if is_complete else None


def run_jobs[T](jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run each of `jobs` in its own thread, and return their results."""
    if len(jobs) == 1:
        return [jobs[0]()]
    # The calling thread takes part, so Ctrl-C reaches it after at most one batch.
    with ThreadPoolExecutor(len(jobs) - 1) as executor:
        futures = [executor.submit(job) for job in jobs[1:]]
        return [jobs[0](), *(future.result() for future in futures)]
