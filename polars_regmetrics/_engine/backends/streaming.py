"""The rows of a lazy query as batches of a bounded size."""

import threading
from collections.abc import Generator
from queue import SimpleQueue

import polars as pl

MAX_BATCH_BYTES = 2**24

_STOP_TIMEOUT_SECONDS = 0.5  # A query sees the request to stop only at its next morsel.


def stream_batches(
    rows: pl.LazyFrame, max_row_count: int, max_byte_count: int = 0
) -> Generator[pl.DataFrame]:
    """Yield `rows`. Closing or dropping the generator stops the query.

    `LazyFrame.collect_batches` sizes its batches in rows, queues several, and cannot be stopped.
    """
    results = SimpleQueue[pl.DataFrame | BaseException | None]()
    capacity, is_closed = threading.Semaphore(1), threading.Event()
    parts: list[pl.DataFrame] = []
    max_byte_count = max_byte_count or MAX_BATCH_BYTES
    row_count = byte_count = 0

    def send_batch() -> None:
        nonlocal row_count, byte_count
        if not is_closed.is_set():
            capacity.acquire()
        results.put(pl.concat(parts))
        parts.clear()
        row_count = byte_count = 0

    def receive_morsel(morsel: pl.DataFrame) -> bool:
        nonlocal row_count, byte_count
        for part in morsel.iter_slices(max_row_count):
            size = int(part.estimated_size())
            if parts and (
                row_count + part.height > max_row_count or byte_count + size > max_byte_count
            ):
                send_batch()
            parts.append(part)
            row_count, byte_count = row_count + part.height, byte_count + size
        return is_closed.is_set()

    def run_query() -> None:
        try:
            rows.sink_batches(receive_morsel, engine="streaming")
            if parts:
                send_batch()
            results.put(None)
        except BaseException as error:
            results.put(error)

    (thread := threading.Thread(target=run_query, daemon=True)).start()
    try:
        while isinstance(result := results.get(), pl.DataFrame):
            capacity.release()
            yield result
        if result is not None:
            raise result
    finally:
        is_closed.set()
        capacity.release()
        thread.join(_STOP_TIMEOUT_SECONDS)
