"""Interleaved timing of several implementations, and the check that their results agree."""

import subprocess
import sys
import time

import numpy as np
import polars as pl

# A first call this long is dominated by computation, not by imports or cold caches.
_MIN_UNREPEATED_SECONDS = 5.0


def measure_call(function, *arguments):
    """Return the seconds that `function(*arguments)` takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def run_rounds(timers, max_rounds, budget_seconds):
    """Return the minimum in milliseconds of each of `timers`, which return a duration in seconds.

    The timers alternate, so that they share any system noise. Each is called twice, and then
    until it reaches `max_rounds` calls or `budget_seconds` in total.
    """
    durations = {name: [timer()] for name, timer in timers.items()}
    for _ in range(max_rounds - 1):
        for name, timer in timers.items():
            samples = durations[name]
            needs_warm_call = len(samples) == 1 and samples[0] < _MIN_UNREPEATED_SECONDS
            if needs_warm_call or sum(samples) < budget_seconds:
                samples.append(timer())
    return {name: 1000 * min(samples) for name, samples in durations.items()}


def measure_implementations(implementations, max_rounds=7, budget_seconds=2.0):
    """Return the best milliseconds and the result of each function in `implementations`."""
    results = {}

    def build_timer(name):
        def measure_seconds():
            seconds, results[name] = measure_call(implementations[name])
            return seconds

        return measure_seconds

    timers = {name: build_timer(name) for name in implementations}
    return run_rounds(timers, max_rounds, budget_seconds), results


def run_python(*arguments, executable=sys.executable):
    """Run `executable` with `arguments` in a new process, and return its standard output."""
    process = subprocess.run([executable, *arguments], capture_output=True)
    if process.returncode:
        raise RuntimeError(f"{process.args} failed:\n{process.stderr.decode()}")
    return process.stdout


def assert_columns_close(actual, expected, columns, *, sort_key=None, tolerance=1e-7):
    """Assert that two tables agree in `columns`, after sorting both by `sort_key`."""
    if sort_key is not None:
        key = pl.col(sort_key).cast(pl.String)
        actual, expected = actual.sort(key), expected.sort(key)
    for column in columns:
        left, right = (table[column].cast(pl.Float64).to_numpy() for table in (actual, expected))
        is_finite = np.isfinite(left) & np.isfinite(right)
        assert is_finite.mean() > 0.9, f"At most 90% of {column} is finite in both tables."
        np.testing.assert_allclose(
            left[is_finite], right[is_finite], rtol=tolerance, atol=tolerance, err_msg=column
        )
