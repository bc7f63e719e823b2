"""Tasks that run in step."""

import signal
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress

import pytest

from polars_regmetrics._engine.scheduler import PassScheduler


def create_scheduler(passes):
    """Return a scheduler whose jobs are numbers to double. It appends each pass to `passes`."""

    def run_pass(submissions, _):
        passes.append([job for job, _ in submissions])
        for job, future in submissions:
            future.set_result(2 * job)

    return PassScheduler(run_pass)


def test_nested_tasks_share_passes_in_fixed_order():
    scheduler = create_scheduler(passes := [])
    submit = scheduler.submit_job
    results = scheduler.run_tasks(
        lambda: submit(submit(1)),
        lambda: sum(scheduler.map_tasks(submit, [10, 20])),
        lambda: submit(submit(submit(100))),
    )
    assert results == [4, 60, 800]
    assert passes == [[1, 100, 10, 20], [2, 200], [400]]


def test_lock_is_held_across_passes():
    scheduler = create_scheduler(passes := [])

    def submit_with_lock(job):
        with scheduler.hold_lock("key"):
            return scheduler.submit_job(job)

    assert scheduler.map_tasks(submit_with_lock, [1, 2]) == [2, 4]
    assert passes == [[1], [2]]


def test_error_of_first_task_is_raised_even_if_it_fails_last():
    scheduler = create_scheduler([])
    with pytest.raises(KeyError):
        scheduler.run_tasks(lambda: {}[scheduler.submit_job(1)], lambda: 1 / 0)


def test_interruption_stops_every_task():
    def run_pass(submissions, check_cancelled):
        signal.raise_signal(signal.SIGINT)
        with suppress(CancelledError):
            for _ in range(500):
                check_cancelled()
                time.sleep(0.01)
            for _, future in submissions:
                future.set_result(None)

    scheduler, threads = PassScheduler(run_pass), set(threading.enumerate())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            scheduler.map_tasks(scheduler.submit_job, range(5))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(threading.enumerate()) <= threads
