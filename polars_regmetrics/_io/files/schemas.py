"""Give several files the same column names and dtypes."""

import re
from collections.abc import Collection, Sequence

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, build_name_error, format_names
from polars_regmetrics._core.quantile_names import list_quantile_columns
from polars_regmetrics._io.files.file_scan import FileScan
from polars_regmetrics._io.files.headers import is_unnamed
from polars_regmetrics._io.files.read_errors import build_empty_file_error

_NUMBER_NAME = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")


def _check_required_names(scan: FileScan, required_names: Collection[str]) -> None:
    names = [name for name in scan.schema if not is_unnamed(name) or name in required_names]
    missing_names = [
        name for name in required_names if not (name in names or list_quantile_columns(names, name))
    ]
    if not missing_names:
        return
    if not scan.is_typed and any(_NUMBER_NAME.fullmatch(name.partition(" ")[0]) for name in names):
        raise InputError(
            f'"{scan.file.name}" has no header with a column "{missing_names[0]}": its first row '
            f"is {format_names(names)}. If that row is data, add a header row above it."
        )
    raise InputError(
        f'In "{scan.file.name}": {build_name_error("column", missing_names[0], names)}'
    )


def align_columns(scans: Sequence[FileScan], required_names: Collection[str]) -> list[FileScan]:
    """Spell each file's columns as in the first file, and require the same named columns."""
    # An empty JSON array or worksheet has no columns to compare.
    if not (filled_scans := [s for s in scans if s.schema.keys() - s.partition_values.keys()]):
        raise build_empty_file_error(scans[0].file.name)
    first, *others = filled_scans
    aligned = [first, *(scan.rename_like(first.schema) for scan in others)]
    for scan in aligned:
        _check_required_names(scan, required_names)
        if names := sorted(
            n for n in first.schema.keys() ^ scan.schema.keys() if not is_unnamed(n)
        ):
            raise InputError(
                f'"{scan.file.name}" has other columns than "{first.file.name}": only one of them '
                f"has {format_names(names)}. Leave it out, or make the columns match."
            )
    return aligned


def _get_dtype_family(dtype: pl.DataType) -> object:
    """Return a value that is equal for dtypes which can be concatenated without loss."""
    if isinstance(dtype, pl.Datetime):
        return dtype.time_zone
    if isinstance(dtype, pl.Struct):
        return list(dtype.to_schema())
    if dtype.base_type() in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    return "number" if dtype.is_numeric() else dtype.base_type()


def cast_to_common_schema(frames: dict[str, pl.LazyFrame]) -> dict[str, pl.LazyFrame]:
    """Widen dtypes that differ between the files in `frames`, or raise `InputError`."""
    schemas = {file_name: frame.collect_schema() for file_name, frame in frames.items()}
    first_schema = next(iter(schemas.values()))
    if all(schema == first_schema for schema in schemas.values()):
        return frames
    text_casts = []
    for name in first_schema:
        dtypes = [
            (file, schema[name]) for file, schema in schemas.items() if schema[name] != pl.Null
        ]
        (first_file, first_dtype), *others = dtypes or [("", pl.Null())]
        for file, dtype in others:
            if _get_dtype_family(dtype) != _get_dtype_family(first_dtype):
                raise InputError(
                    f'Column "{name}" has dtype {dtype} in "{file}", but {first_dtype} in '
                    f'"{first_file}". Save the files with the same dtypes.'
                )
        if _get_dtype_family(first_dtype) == "text" and any(t != first_dtype for _, t in others):
            text_casts.append(to_expr(name).cast(pl.String))
    frames = {file: frame.with_columns(text_casts) for file, frame in frames.items()}
    common_schema = pl.concat(frames.values(), how="vertical_relaxed").collect_schema()
    return {file: frame.cast(common_schema) for file, frame in frames.items()}
