"""Compare the speed or the results of the working tree with those of another checkout.

Each checkout's package runs in its own worker process, on the same interpreter and libraries.
The exit status is 1 if a case is more than 10% slower, fails, or gives a different result.
"""

import argparse
import compileall
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import polars_regmetrics as prm
from benchmarks import regression_results, regression_timings
from benchmarks.reporting import format_table, is_selected

MAX_RATIO = 1.10
_WORKING_TREE = Path(__file__).parents[1]
_PACKAGE = "polars_regmetrics"
_MIN_ROUNDS, _MAX_ROUNDS = 2, 50
_CASE_BUDGET_SECONDS = 0.25  # For both workers together.
_RETRY_BUDGET_SECONDS = 2.0


def _set_working_directory(directory):
    """Make `directory` the location of this worker's files and of its subprocesses' package."""
    if not Path(prm.__file__).is_relative_to(directory):
        raise ImportError(f"The worker imported {prm.__file__}, expected a path in {directory}.")
    os.chdir(directory)
    os.environ["PYTHONPATH"] = directory


@contextmanager
def start_workers(checkouts):
    """Yield one single-process executor for each path in `checkouts`."""
    with ExitStack() as stack:
        workers = []
        for checkout in checkouts:
            # A copy is not affected by later edits, and leaves no bytecode in the checkout.
            directory = stack.enter_context(TemporaryDirectory())
            shutil.copytree(checkout / _PACKAGE, Path(directory, _PACKAGE))
            compileall.compile_dir(directory, quiet=1)  # As pip does on installation.
            context = multiprocessing.get_context("spawn")
            workers.append(stack.enter_context(ProcessPoolExecutor(1, context)))
            # A spawned process inherits sys.path as it is at the first submit.
            sys.path.insert(0, directory)
            try:
                workers[-1].submit(_set_working_directory, directory).result()
            finally:
                sys.path.remove(directory)
        yield workers


def call_workers(workers, function, name):
    """Run `function(name)` in all `workers` concurrently, and return their results."""
    return [future.result() for future in [worker.submit(function, name) for worker in workers]]


def measure_case(workers, name, budget_seconds):
    """Return each worker's best milliseconds for case `name`. The workers alternate."""
    call_workers(workers, regression_timings.prepare_case, name)
    durations = {worker: [] for worker in workers}
    deadline = time.monotonic() + budget_seconds
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.monotonic() > deadline:
            break
        for worker in reversed(workers) if round_index % 2 else workers:
            durations[worker].append(worker.submit(regression_timings.measure_case, name).result())
    return [1000 * min(samples) for samples in durations.values()]


def compare_timings(checkouts, filters, timeout_seconds):
    """Print the time ratio of each selected case, worst first. Return whether all passed."""
    deadline = time.monotonic() + timeout_seconds
    names = [name for name in regression_timings.get_cases() if is_selected(name, filters)]
    timings, pass_counts, failures = {}, dict.fromkeys(names, 0), {}

    def compute_ratio(name):
        return timings[name][1] / timings[name][0]

    pending_names = names
    for budget_seconds in (_CASE_BUDGET_SECONDS, _RETRY_BUDGET_SECONDS, _RETRY_BUDGET_SECONDS):
        # Each pass has new workers, because a process's memory layout can bias all its timings.
        with start_workers(checkouts) as workers:
            for name in pending_names:
                if name in timings and time.monotonic() > deadline:
                    break
                try:
                    latest = measure_case(workers, name, budget_seconds)
                except Exception as error:
                    failures[name] = error
                    continue
                timings[name] = list(map(min, latest, timings.get(name, latest), strict=True))
                pass_counts[name] += 1
                print(f"{compute_ratio(name):.2f} {name}", file=sys.stderr)
        sorted_names = sorted(timings, key=compute_ratio, reverse=True)
        pending_names = [name for name in sorted_names if compute_ratio(name) > MAX_RATIO]
        if not pending_names:
            break
    rows = [(compute_ratio(name), name, *timings[name], pass_counts[name]) for name in sorted_names]
    columns = ["ratio", "case", "other, ms", "working tree, ms", "passes"]
    print(format_table(pl.DataFrame(rows, columns, orient="row")))
    for name, error in failures.items():
        print(f"Failed: {name}: {type(error).__name__}: {error}")
    print(f"{len(pending_names)} of {len(names)} cases have a ratio above {MAX_RATIO:.2f}.")
    return bool(names) and not pending_names and not failures


def compare_results(checkouts, filters):
    """Print how the results of each selected case differ. Return whether all are equal."""
    names = [name for name in regression_results.get_cases() if is_selected(name, filters)]
    different_count = error_count = 0
    with start_workers(checkouts) as workers:
        for name in names:
            old, new = call_workers(workers, regression_results.run_case, name)
            if differences := regression_results.list_differences(old, new):
                different_count += 1
                print(name, *differences, sep="\n    ", flush=True)
            elif isinstance(new, str):
                error_count += 1
                print(f"Both raise: {name}: {new}", file=sys.stderr)
    print(f"{different_count} of {len(names)} cases differ, and {error_count} raise in both.")
    return bool(names) and not different_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root directory of the other checkout")
    parser.add_argument("filters", nargs="*", help="run the cases that contain every filter")
    parser.add_argument("--results", action="store_true", help="compare results instead of speed")
    parser.add_argument(
        "--timeout", type=float, default=280, help="the seconds after which no case is re-measured"
    )
    arguments = parser.parse_intermixed_args()
    if not (arguments.checkout / _PACKAGE).is_dir():
        parser.error(f"checkout={arguments.checkout} has no directory {_PACKAGE}.")
    checkouts = [arguments.checkout, _WORKING_TREE]
    if arguments.results:
        has_passed = compare_results(checkouts, arguments.filters)
    else:
        has_passed = compare_timings(checkouts, arguments.filters, arguments.timeout)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
