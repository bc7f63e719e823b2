"""Intervals, segments and the report, compared with other tools for the same tasks."""

import os
from functools import partial
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import polarbearings as pb
import polars as pl
from fairlearn.metrics import MetricFrame
from sklearn.metrics import mean_absolute_error
from sliceline import Slicefinder

from benchmarks import datasets, handwritten, peers, workloads
from benchmarks.datasets import SEARCH_COLUMNS
from benchmarks.handwritten import THREE_METRICS
from benchmarks.reporting import build_parser, emit_table, is_selected
from benchmarks.timing import assert_columns_close, measure_implementations, run_python

_BOOTSTRAP_GROUP_COUNT = 20
_REPORT_QUERY_COUNT = 50


def build_rows(label, timings):
    our_time = timings.pop("ours")
    return [(label, our_time, name, time, time / our_time) for name, time in timings.items()]


def _run_polarbearings_bootstrap(frame):
    table = pb.bootstrap_ci(frame, pb.mae, "y", "p", by="g")
    return table.rename({"low": "mae_lo", "high": "mae_hi"})


def _run_fairlearn_bootstrap(frame):
    metric_frame = MetricFrame(
        metrics=mean_absolute_error,
        y_true=frame["y"].to_numpy(),
        y_pred=frame["p"].to_numpy(),
        sensitive_features=frame["g"].to_numpy(),
        n_boot=200,
        ci_quantiles=[0.025, 0.975],
        random_state=0,
    )
    lower, upper = (bound.to_numpy() for bound in metric_frame.by_group_ci)
    return pl.DataFrame({"g": range(len(lower)), "mae_lo": lower, "mae_hi": upper})


def measure_bootstrap(peer_name, run_bootstrap, row_count):
    frame = datasets.generate_predictions(row_count, _BOOTSTRAP_GROUP_COUNT)
    implementations = {
        "ours": partial(workloads.evaluate_intervals, frame, "mae"),
        peer_name: partial(run_bootstrap, frame),
    }
    timings, results = measure_implementations(implementations, max_rounds=30)
    # A bootstrap's Monte Carlo error is proportional to the standard error.
    tolerance = (_BOOTSTRAP_GROUP_COUNT / row_count) ** 0.5
    assert_columns_close(*results.values(), ["mae_lo", "mae_hi"], sort_key="g", tolerance=tolerance)
    label = f"Intervals for MAE, {row_count:,} rows, {_BOOTSTRAP_GROUP_COUNT} groups"
    return build_rows(label, timings)


def measure_interval_overhead(row_count):
    frame, rows = datasets.generate_audit_frame(row_count), []
    for name, roles in workloads.DEPENDENCE_ROLES.items():
        implementations = {
            "ours": partial(workloads.evaluate_intervals, frame, **roles),
            "no intervals": partial(workloads.evaluate_with_audit, frame, None),
        }
        timings, _ = measure_implementations(implementations)
        rows += build_rows(f"Intervals for default metrics, {row_count:,} rows, {name}", timings)
    return rows


def measure_segments(row_count):
    frame = datasets.generate_search_frame(row_count)
    grouping_sets = [keys for depth in (1, 2) for keys in combinations(SEARCH_COLUMNS, depth)]
    # The peers get one-byte keys, on which they are fastest.
    encoded = frame.with_columns(pl.col(SEARCH_COLUMNS).to_physical().cast(pl.UInt8))
    aggregates = {name: handwritten.build_aggregates()[name] for name in THREE_METRICS}
    grouping = f"GROUPING SETS ({', '.join(f'({", ".join(keys)})' for keys in grouping_sets)})"
    connection = peers.load_duckdb_table(encoded)
    implementations = {
        "ours": partial(workloads.list_segments, frame),
        "DuckDB": partial(
            peers.evaluate_with_duckdb,
            connection,
            THREE_METRICS,
            ", ".join(SEARCH_COLUMNS),
            grouping,
        ),
        "Polars": partial(handwritten.aggregate_grouping_sets, encoded, grouping_sets, aggregates),
    }
    timings, results = measure_implementations(implementations, budget_seconds=4)
    for result in results.values():
        assert_columns_close(results["ours"].sort("mae"), result.sort("mae"), THREE_METRICS)
    return build_rows(f"`segments`, singles and pairs of 8 columns, {row_count:,} rows", timings)


def measure_segment_search(row_count):
    frame = datasets.generate_search_frame(row_count)
    codes = frame.select(pl.col(SEARCH_COLUMNS).to_physical()).to_numpy()
    losses = (frame["y"] - frame["p"]).abs().to_numpy()
    finder = Slicefinder(alpha=0.99, k=10, max_l=2, min_sup=30, verbose=False)
    implementations = {
        "ours": partial(workloads.search_segments, frame),
        "sliceline": partial(finder.fit, codes, losses),
    }
    timings, results = measure_implementations(implementations)
    assert results["ours"]["n"][0] == results["sliceline"].top_slices_statistics_[0]["slice_size"]
    return build_rows(f"`worst_segments`, 8 columns, {row_count:,} rows", timings)


def measure_report(row_count):
    frame = datasets.generate_audit_frame(row_count)
    reference = f"{_REPORT_QUERY_COUNT} `group_by` queries"
    implementations = {
        "ours": partial(workloads.render_report, frame),
        reference: partial(peers.evaluate_with_polars, frame, THREE_METRICS),
    }
    timings, _ = measure_implementations(implementations, budget_seconds=8)
    timings[reference] *= _REPORT_QUERY_COUNT
    return build_rows(f"`report`, one model, 6 columns, {row_count:,} rows", timings)


def measure_flights_report(evidently_python):
    if not datasets.FLIGHTS_PATH.exists() or evidently_python is None:
        print(f"Skipped the flights, which need --evidently-python and {datasets.FLIGHTS_PATH}.")
        return []
    os.environ["DO_NOT_TRACK"] = "1"  # Disables evidently's telemetry.
    with TemporaryDirectory() as directory:
        path = datasets.write_flights_test_split(Path(directory))
        arguments = [path, "actual", "ridge", path.with_suffix(".html")]
        implementations = {
            "ours": partial(workloads.run_flights_report, path),
            "evidently": partial(
                run_python,
                *("-m", "benchmarks.evidently_report", *arguments),
                executable=evidently_python,
            ),
        }
        # With three rounds, compiling bytecode in the first call affects neither minimum.
        timings, _ = measure_implementations(implementations, max_rounds=3, budget_seconds=60)
    return build_rows("`regmetrics report` on the flights, as a whole process", timings)


# Each workload's function and its row count. fairlearn needs minutes for 200,000 rows.
WORKLOADS = {
    "polarbearings": (
        partial(measure_bootstrap, "polarbearings", _run_polarbearings_bootstrap),
        200_000,
    ),
    "fairlearn": (partial(measure_bootstrap, "fairlearn", _run_fairlearn_bootstrap), 20_000),
    "intervals": (measure_interval_overhead, 10_000_000),
    "segments": (measure_segments, 5_000_000),
    "search": (measure_segment_search, 1_000_000),
    "report": (measure_report, 10_000_000),
}


def main():
    parser = build_parser(__doc__, has_filters=True)
    parser.add_argument("--evidently-python", help="an interpreter that has evidently installed")
    arguments = parser.parse_args()
    rows = []
    for name, (measure_workload, row_count) in WORKLOADS.items():
        if is_selected(name, arguments.filters):
            rows += measure_workload(round(row_count * arguments.size_factor))
    if is_selected("flights", arguments.filters):
        rows += measure_flights_report(arguments.evidently_python)
    table = pl.DataFrame(rows, ["workload", "ours, ms", "reference", "its ms", "×"], orient="row")
    emit_table("audits", table, write=arguments.write)


if __name__ == "__main__":
    main()
