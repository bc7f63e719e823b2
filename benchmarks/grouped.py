"""Grouped metrics, compared with other libraries, DuckDB and hand-written Polars."""

import os
import platform
from functools import partial
from importlib.metadata import version

import polars as pl

from benchmarks import datasets, peers, workloads
from benchmarks.handwritten import FIVE_METRICS
from benchmarks.reporting import build_parser, emit_table, write_section
from benchmarks.timing import assert_columns_close, measure_implementations

ROW_COUNT = 10_000_000
_MAX_SKLEARN_GROUPS = 100  # One Python call per group and metric takes minutes at 100,000.
_LIBRARIES = ["polars", "numpy", "duckdb", "polarbearings", "polars-ds", "scikit-learn"]
_LIBRARIES += ["fairlearn", "sliceline"]


def measure_row(label, implementations, metric_names, max_rounds):
    """Return a table row: the time of "ours", and each other time as a multiple of it."""
    timings, results = measure_implementations(implementations, max_rounds)
    for result in results.values():
        assert_columns_close(results["ours"], result, metric_names, sort_key="g")
    our_time = timings.pop("ours")
    ratios = {f"{name}, ×": peer_time / our_time for name, peer_time in timings.items()}
    return {"workload": label, "ours, ms": our_time} | ratios


def measure_evaluate(label, frame, metric_names, max_rounds=7):
    implementations = {
        "ours": partial(workloads.evaluate_with_audit, frame, metric_names),
        "Polars": partial(peers.evaluate_with_polars, frame, metric_names),
        "DuckDB": partial(peers.evaluate_with_duckdb, peers.load_duckdb_table(frame), metric_names),
        "polarbearings": partial(peers.evaluate_with_polarbearings, frame, metric_names),
        "polars-ds": partial(peers.evaluate_with_polars_ds, frame, metric_names),
    }
    if frame["g"].n_unique() <= _MAX_SKLEARN_GROUPS:
        implementations["pandas + scikit-learn"] = partial(
            peers.evaluate_with_sklearn, frame.to_pandas(), metric_names
        )
    if "median_ae" in metric_names:
        implementations["Polars, two queries"] = partial(peers.evaluate_with_separate_median, frame)
    return measure_row(label, implementations, metric_names, max_rounds)


def measure_expression(label, frame):
    implementations = {
        "ours": partial(workloads.evaluate_with_expressions, frame, ["mae"]),
        "Polars": partial(peers.evaluate_with_polars, frame, ["mae"]),
    }
    return measure_row(label, implementations, ["mae"], max_rounds=15)


def describe_environment():
    versions = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    system = f"{platform.system()} {platform.machine()} with {os.process_cpu_count()} cores"
    return f"{system}, Python {platform.python_version()}, {versions}.\n"


def main():
    arguments = build_parser(__doc__).parse_args()
    row_count = round(ROW_COUNT * arguments.size_factor)
    large_group_count = row_count // 100
    rows = []
    for group_count in (100, large_group_count):
        frame = datasets.generate_predictions(row_count, group_count)
        groups = f"{group_count:,} groups"
        rows += [
            measure_evaluate(f"five metrics, {groups}", frame, FIVE_METRICS),
            measure_evaluate(f"with the median, {groups}", frame, [*FIVE_METRICS, "median_ae"]),
            measure_expression(f"`.reg.mae()`, {groups}", frame),
        ]
    frame = datasets.generate_categorical_predictions(row_count, large_group_count)
    label = f"five metrics, {large_group_count:,} categories"
    rows.append(measure_evaluate(label, frame, FIVE_METRICS))
    frame = datasets.generate_predictions(1000, 10)
    rows.append(measure_evaluate("five metrics, 1,000 rows", frame, FIVE_METRICS, max_rounds=300))
    emit_table("grouped", pl.DataFrame(rows), write=arguments.write)
    if arguments.write:
        write_section("environment", describe_environment())


if __name__ == "__main__":
    main()
