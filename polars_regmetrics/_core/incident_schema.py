"""The columns of a table of incidents."""

import polars as pl

ALL_ROWS = "all rows"


def build_incident_schema(time_dtype: pl.DataType) -> pl.Schema:
    """Return the schema of `find_incidents` on a time of `time_dtype`."""
    return pl.Schema(
        dict.fromkeys(["incident_id", "predicted", "metric", "segment"], pl.String())
        | {"columns": pl.List(pl.String), "where": pl.String()}
        | {"start": time_dtype, "end": time_dtype, "status": pl.String(), "n": pl.Int64()}
        | dict.fromkeys(["value", "reference_value", "impact", "q_value"], pl.Float64())
    )
