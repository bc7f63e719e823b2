"""Each feature through each interface, and many input shapes, compared with hand-written Polars.

It prints every case and then two summaries.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks import datasets, handwritten, workloads
from benchmarks.reporting import build_parser, emit_table, format_table, is_selected
from benchmarks.timing import assert_columns_close, measure_implementations, run_python

ROW_COUNTS = [1000, 1_000_000, 10_000_000]
MAX_CSV_ROWS = 1_000_000
_COLUMNS = ["case", "interface", "rows", "ours, ms", "Polars, ms"]


def measure_pair(our_function, polars_function, result_column, tolerance=1e-7):
    """Return the milliseconds of both functions, after checking `result_column` of both."""
    implementations = {"ours": our_function, "Polars": polars_function}
    timings, results = measure_implementations(implementations, budget_seconds=0.4)
    tables = [
        pl.read_csv(result) if isinstance(result, bytes) else result for result in results.values()
    ]
    if "predicted" in tables[0].columns:
        tables[0] = tables[0].filter(predicted="p")
    tables = [table.sort(result_column) for table in tables]
    assert_columns_close(*tables, [result_column], tolerance=tolerance)
    return timings.values()


def run_handwritten_query(feature_name, interface, data):
    """Open `data`, the input of `interface`, and run the hand-written query of a feature."""
    extra_columns = workloads.FEATURES[feature_name].extra_columns
    match interface:
        case "command line":
            return run_python("-m", "benchmarks.handwritten", feature_name, data)
        case "Parquet":
            data = pl.scan_parquet(data)
        case "CSV":
            data = pl.scan_csv(data, schema_overrides={"day": pl.Date})
        case "pandas":
            data = pl.from_pandas(
                data if extra_columns is None else data[["y", "p", *extra_columns]]
            )
    return handwritten.QUERIES[feature_name](data)


def measure_features(row_count, interfaces, filters, directory):
    frame = datasets.generate_sweep_frame(row_count)
    for interface in interfaces:
        runners = workloads.select_feature_runners(interface)
        names = [name for name in runners if is_selected(f"{name}, {interface}", filters)]
        data = workloads.convert_input(frame, interface, directory) if names else None
        for name in names:
            timings = measure_pair(
                partial(runners[name], data),
                partial(run_handwritten_query, name, interface, data),
                workloads.FEATURES[name].result_column,
            )
            yield name, interface, row_count, *timings


def measure_shapes(row_count, filters):
    def evaluate_sorted_expressions(frame, **arguments):
        # `evaluate` and the hand-written query both sort their result.
        table = workloads.evaluate_with_expressions(frame, **arguments)
        return table.sort(arguments.get("by", "g"))

    evaluators = {
        "shapes, `evaluate`": workloads.evaluate_with_audit,
        "shapes, expressions": evaluate_sorted_expressions,
    }
    for name, shape in workloads.SHAPES.items():
        interfaces = [key for key in evaluators if is_selected(f"{name}, {key}", filters)]
        frame = shape.generate_frame(row_count) if interfaces else None
        for interface in interfaces:
            timings = measure_pair(
                partial(evaluators[interface], frame, **shape.arguments),
                partial(handwritten.evaluate_metrics, frame, **shape.arguments),
                "mae",
                tolerance=1e-4,  # The hand-written query sums Float32 input in Float32.
            )
            yield name, interface, row_count, *timings


def pivot_row_counts(cells, index):
    """Return the text in column "cell" of `cells`, with one column per row count."""
    headers = pl.Series([f"{row_count:,} rows" for row_count in cells["rows"]])
    return cells.with_columns(rows=headers).pivot("rows", index=index, values="cell")


def summarize_features(cases):
    """Return each feature's time and ratio on a DataFrame."""
    cases = cases.filter(interface="DataFrame")
    cells = [f"{time:,.0f} ms, {ratio:.2f}×" for time, ratio in cases["ours, ms", "×"].rows()]
    return pivot_row_counts(cases.select("rows", feature="case", cell=pl.Series(cells)), "feature")


def summarize_interfaces(cases):
    """Return the median and the range of the ratios of each interface."""
    groups = cases.group_by("interface", "rows", maintain_order=True).agg("×")
    cells = [f"{x.median():.2f}× ({x.min():.2f} to {x.max():.2f})" for x in groups["×"]]
    return pivot_row_counts(groups.with_columns(cell=pl.Series(cells)), "interface")


def main():
    parser = build_parser(__doc__, has_filters=True)
    parser.add_argument("--rows", type=int, action="append", help="a row count, CSV included")
    arguments = parser.parse_args()
    default_row_counts = sorted({max(round(n * arguments.size_factor), 1000) for n in ROW_COUNTS})
    rows = []
    for row_count in arguments.rows or default_row_counts:
        has_csv = arguments.rows or row_count <= MAX_CSV_ROWS
        interfaces = [name for name in workloads.INTERFACES if has_csv or name != "CSV"]
        with TemporaryDirectory() as directory:
            rows += measure_features(row_count, interfaces, arguments.filters, Path(directory))
        rows += measure_shapes(row_count, arguments.filters)
    if not rows:
        parser.error(f"No case contains all of filters={arguments.filters}.")
    cases = pl.DataFrame(rows, _COLUMNS, orient="row")
    cases = cases.with_columns((pl.col("Polars, ms") / pl.col("ours, ms")).alias("×"))
    print(format_table(cases.sort("×")))
    if not arguments.filters:
        emit_table("features", summarize_features(cases), write=arguments.write)
        emit_table("interfaces", summarize_interfaces(cases), write=arguments.write)


if __name__ == "__main__":
    main()
