"""The table of incidents that a daily job keeps between its runs: Parquet, JSON or CSV."""

import io
import json
import os
from collections.abc import Collection
from pathlib import Path

import polars as pl

from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.incident_schema import build_incident_schema
from polars_regmetrics._core.output import write_atomically

_SCHEMA = build_incident_schema(pl.String())
_REQUIRED_NAMES = ("incident_id", "predicted", "metric", "segment", "where", "start", "q_value")


def _read_file(path: Path) -> pl.DataFrame:
    # Polars would read a path as a glob.
    content = io.BytesIO(path.read_bytes())
    match path.suffix.lower():
        case ".json":
            return pl.read_json(content, infer_schema_length=None)
        case ".csv":
            table = pl.read_csv(content, infer_schema=False, null_values="")
            table = table.filter(pl.any_horizontal(pl.all().is_not_null()))
            return table.with_columns(pl.col("columns").str.json_decode(_SCHEMA["columns"]))
    return pl.read_parquet(content)


def read_incidents(previous: object, parameter: str = "previous") -> pl.DataFrame:
    """Return the incidents in the table or the file `previous`. A file may not exist yet."""
    subject = parameter
    try:
        if isinstance(previous, str | os.PathLike):
            path, subject = Path(previous).expanduser(), f'"{os.fspath(previous)}"'
            table = _read_file(path) if path.exists() else pl.DataFrame()
        elif isinstance(previous, pl.DataFrame | pl.LazyFrame):
            table = previous.lazy().collect()
        else:
            raise InputError(
                f"{parameter} has type {type(previous).__name__}. Pass the last result of "
                "find_incidents, or its path."
            )
        if table.is_empty() and (subject == parameter or not table.width):
            return table
        if missing := [name for name in _SCHEMA if name not in table]:
            problem = f"lacks {format_names(missing)}"
        else:
            dtypes = {
                name: dtype for name, dtype in _SCHEMA.items() if name not in ("start", "end")
            }
            table = table[_SCHEMA.names()].cast(pl.Schema(dtypes))
            if not any(table[name].has_nulls() for name in _REQUIRED_NAMES):
                return table
            problem = f"has nulls among {format_names(_REQUIRED_NAMES)}"
    except pl.exceptions.PolarsError, pl.exceptions.PanicException, IsADirectoryError:
        problem = "is damaged or of another kind"
    raise InputError(
        f"{subject} is not a table of incidents: it {problem}. Restore the last result of "
        "find_incidents, or name a new file."
    )


def write_incidents(table: pl.DataFrame, path: str, inputs: Collection[Path]) -> None:
    """Write `table` in the format of the extension of `path`, whole or not at all."""
    content = io.BytesIO()
    match Path(path).suffix.lower():
        case ".json":
            table.write_json(content)
        case ".csv":
            names = pl.Series(
                "columns", list(map(json.dumps, table["columns"].to_list())), pl.String
            )
            table.with_columns(names).write_csv(content)
        case _:
            table.write_parquet(content)
    write_atomically(path, content.getvalue(), inputs)
