"""The same metrics from other libraries, each called in the fastest way that its docs describe."""

import duckdb
import polarbearings as pb
import polars as pl
import polars_ds as pds
from sklearn import metrics as sk

from benchmarks.handwritten import (
    FIVE_METRICS,
    aggregate_groups,
    build_aggregates,
    format_output_name,
)

_POLARBEARINGS_FUNCTIONS = {
    "mae": pb.mae,
    "rmse": pb.rmse,
    "mape": pb.mape,
    "r2": pb.r2_score,
    "max_ae": pb.max_error,
    "median_ae": pb.median_absolute_error,
}
_SKLEARN_FUNCTIONS = {
    "mae": sk.mean_absolute_error,
    "rmse": sk.root_mean_squared_error,
    "mape": sk.mean_absolute_percentage_error,
    "r2": sk.r2_score,
    "max_ae": sk.max_error,
    "median_ae": sk.median_absolute_error,
}
_SQL_AGGREGATES = {
    "mae": "avg(abs(y - p))",
    "rmse": "sqrt(avg((y - p) * (y - p)))",
    "mape": "avg(abs((y - p) / y))",
    "r2": "1 - avg((y - p) * (y - p)) / var_pop(y)",
    "max_ae": "max(abs(y - p))",
    "median_ae": "median(abs(y - p))",
}


def evaluate_with_polars(frame, metric_names):
    aggregates = build_aggregates()
    return aggregate_groups(frame, {name: aggregates[name] for name in metric_names})


def evaluate_with_separate_median(frame):
    """Compute the median in a second query, so that the other metrics keep streaming."""
    medians = evaluate_with_polars(frame, ["median_ae"])
    return evaluate_with_polars(frame, FIVE_METRICS).join(medians, on="g")


def evaluate_with_polarbearings(frame, metric_names):
    aggregates = {name: _POLARBEARINGS_FUNCTIONS[name]("y", "p") for name in metric_names}
    return aggregate_groups(frame, aggregates)


def evaluate_with_polars_ds(frame, metric_names):
    aggregates = {
        "mae": pds.query_l1("y", "p"),
        "rmse": pds.query_l2("y", "p").sqrt(),
        "mape": pds.query_mape("y", "p"),
        "r2": pds.query_r2("y", "p"),
        "max_ae": pds.query_l_inf("y", "p"),
        "median_ae": build_aggregates()["median_ae"],  # polars-ds has no median error.
    }
    return aggregate_groups(frame, {name: aggregates[name] for name in metric_names})


def evaluate_with_sklearn(pandas_frame, metric_names):
    actual, predicted = pandas_frame["y"].to_numpy(), pandas_frame["p"].to_numpy()
    rows = []
    for key, indices in pandas_frame.groupby("g").indices.items():
        arrays = actual[indices], predicted[indices]
        rows.append({"g": key} | {name: _SKLEARN_FUNCTIONS[name](*arrays) for name in metric_names})
    return pl.DataFrame(rows)


def load_duckdb_table(frame):
    """Return a connection with `frame` in DuckDB's own format, so that loading is not timed."""
    connection = duckdb.connect()
    connection.from_arrow(frame.to_arrow()).create("predictions")
    return connection


def evaluate_with_duckdb(connection, metric_names, keys="g", grouping="g", models=("p",)):
    aggregates = ", ".join(
        f"{_SQL_AGGREGATES[name].replace('- p', f'- {model}')} AS {format_output_name(name, model)}"
        for model in models
        for name in metric_names
    )
    return connection.sql(f"SELECT {keys}, {aggregates} FROM predictions GROUP BY {grouping}").pl()
