"""Peak memory and time on Parquet input of two sizes, the second ten times the first."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.datasets import generate_audit_frame
from benchmarks.reporting import build_parser, emit_table
from benchmarks.timing import measure_call
from benchmarks.workloads import SCALE_WORKLOADS

ROWS_PER_FILE = 1_250_000
SMALL_FILE_COUNT, LARGE_FILE_COUNT = 4, 40
MAXRSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


def write_files(paths, rows_per_file):
    for seed, path in enumerate(paths):
        generate_audit_frame(rows_per_file, seed).write_parquet(path)


def measure_workload(name, paths):
    """Return this process's peak megabytes, and the seconds that workload `name` takes."""
    seconds, _ = measure_call(SCALE_WORKLOADS[name], paths)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_UNITS_PER_MEGABYTE, seconds


def call_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main():
    arguments = build_parser(__doc__).parse_args()
    rows_per_file = round(ROWS_PER_FILE * arguments.size_factor)
    file_counts, rows = (SMALL_FILE_COUNT, LARGE_FILE_COUNT), []
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.parquet") for index in range(LARGE_FILE_COUNT)]
        # A child inherits its parent's peak memory, so the parent must hold no data.
        call_in_subprocess(write_files, paths, rows_per_file)
        for name in SCALE_WORKLOADS:
            memory, seconds = zip(
                *(call_in_subprocess(measure_workload, name, paths[:n]) for n in file_counts),
                strict=True,
            )
            rows.append((name, *memory, *seconds))
    sizes = [f"{count * rows_per_file / 1e6:g}M rows" for count in file_counts]
    columns = ["workload", *(f"{size}, {unit}" for unit in ("MB", "s") for size in sizes)]
    emit_table("scale", pl.DataFrame(rows, columns, orient="row"), write=arguments.write, digits=1)


if __name__ == "__main__":
    main()
