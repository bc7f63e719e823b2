"""`evaluate` on each kind of key and input, against DuckDB and hand-written Polars.

The first call is timed in a new process, so it includes any import and compilation.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import polars as pl

from benchmarks import datasets, handwritten, peers, workloads
from benchmarks.handwritten import FIVE_METRICS
from benchmarks.reporting import build_parser, emit_table, is_selected
from benchmarks.scale import call_in_subprocess
from benchmarks.timing import assert_columns_close, measure_call, measure_implementations

_KEY = pl.col("g")
_MODELS = {f"p{index}": pl.col("p") + index for index in range(19)}


@dataclass(frozen=True)
class Case:
    columns: dict = field(default_factory=dict)
    by: tuple[str, ...] = ("g",)
    metric_names: tuple[str, ...] = tuple(FIVE_METRICS)
    models: tuple[str, ...] = ("p",)
    null_share: float = 0.0
    is_parquet: bool = False

    def generate_frame(self, row_count, group_count):
        frame = datasets.generate_predictions(row_count, group_count).drop("w")
        if self.null_share:
            is_present = pl.Series(np.random.default_rng(5).random(row_count) >= self.null_share)
            frame = frame.with_columns(pl.when(is_present).then("y"))
        return frame.with_columns(**self.columns).rechunk()

    def run_ours(self, data):
        return workloads.evaluate_with_audit(data, self.metric_names, self.by, self.models)


CASES = {
    "integer keys": Case(),
    "short text keys": Case({"g": pl.format("s{}", _KEY)}),
    "long text keys": Case({"g": pl.format("warehouse-{}-north-east", _KEY)}),
    "two keys": Case({"g": _KEY // 10, "h": _KEY % 10}, by=("g", "h")),
    "5% nulls": Case(null_share=0.05),
    "with the median": Case(metric_names=(*FIVE_METRICS, "median_ae")),
    "20 models": Case(_MODELS, models=("p", *_MODELS)),
    "Parquet": Case(is_parquet=True),
}
SIZES = [(10_000_000, 100), (10_000_000, 100_000)]
SMALL_SIZES = [(1000, 10), (100_000, 100), (1_000_000, 100)]


def measure_first_call(name, row_count, group_count, path):
    data = path if CASES[name].is_parquet else CASES[name].generate_frame(row_count, group_count)
    return 1000 * measure_call(CASES[name].run_ours, data)[0]


def measure_case(name, row_count, group_count, path):
    case = CASES[name]
    data = frame = case.generate_frame(row_count, group_count)
    keys, implementations = ", ".join(case.by), {}
    if case.is_parquet:
        frame.write_parquet(data := path)
        frame, connection = pl.scan_parquet(path), duckdb.connect()
        connection.read_parquet(str(path)).create_view("predictions")
        implementations["decoding only"] = partial(pl.read_parquet, path)
    else:
        connection = peers.load_duckdb_table(frame)
    implementations |= {
        "ours": partial(case.run_ours, data),
        "DuckDB": partial(
            peers.evaluate_with_duckdb, connection, case.metric_names, keys, keys, case.models
        ),
        "Polars": partial(
            handwritten.aggregate_metrics, frame, case.by, case.models, None, case.metric_names
        ),
    }
    timings, results = measure_implementations(
        implementations, max_rounds=7 if row_count > 10**6 else 300
    )
    for peer in ("DuckDB", "Polars"):
        tables = (results["ours"].filter(predicted="p"), results[peer])
        assert_columns_close(*(table.sort(case.by) for table in tables), case.metric_names)
    our_time = timings.pop("ours")
    return {
        "case": name,
        "rows": row_count,
        "groups": group_count,
        "ours, ms": our_time,
        "first call, ms": call_in_subprocess(
            measure_first_call, name, row_count, group_count, path
        ),
    } | {f"{peer}, ×": timings[peer] / our_time for peer in reversed(timings)}


def main():
    arguments = build_parser(__doc__, has_filters=True).parse_args()
    cases = [(name, *size) for name in CASES for size in SIZES]
    cases += [("integer keys", *size) for size in SMALL_SIZES]
    with TemporaryDirectory() as directory:
        rows = [
            measure_case(
                name, round(rows * arguments.size_factor), groups, Path(directory, "a.parquet")
            )
            for name, rows, groups in cases
            if is_selected(f"{name}, {rows} rows, {groups} groups", arguments.filters)
        ]
    emit_table("shapes", pl.DataFrame(rows), write=arguments.write)


if __name__ == "__main__":
    main()
