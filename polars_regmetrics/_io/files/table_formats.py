"""Directories in which a log says which files hold the table: Delta, Iceberg and Hudi."""

from importlib.util import find_spec
from pathlib import Path

import polars as pl
lazy import deltalake.exceptions

from polars_regmetrics._core.errors import InputError, get_first_line
from polars_regmetrics._io.files.data_file import DataFile


def detect_table_format(directory: Path) -> str | None:
    """Return the name of the table format whose root is `directory`, if it is one."""
    if (directory / "_delta_log").is_dir():
        return "Delta"
    if (directory / ".hoodie").is_dir():
        return "Hudi"
    return "Iceberg" if any((directory / "metadata").glob("*.metadata.json*")) else None


def build_table_error(path: Path, root: Path, format_name: str) -> InputError:
    """Return the error that `path` would read the files of the table at `root` without its log."""
    fixes = {
        "Delta": f'Pass "{root}" itself',
        "Iceberg": "Pass pl.scan_iceberg(table) instead",
        "Hudi": "Export its current snapshot",
    }
    return InputError(
        f'"{path}" has files of the {format_name} table "{root}", which also keeps deleted and '
        f"overwritten rows. {fixes[format_name]}."
    )


def check_outside_tables(path: Path) -> None:
    """Raise InputError if `path` is inside a table, as a partition or a pattern can be."""
    for directory in path.absolute().parents:
        if format_name := detect_table_format(directory):
            raise build_table_error(path, directory, format_name)


def scan_delta_table(file: DataFile) -> pl.LazyFrame:
    """Scan the current version of a Delta table."""
    if not find_spec("deltalake"):
        raise InputError(
            f'"{file.name}" is a Delta table, which needs the "delta" extra: pip install deltalake.'
        )
    assert isinstance(file.content, Path)
    try:
        # A fixed version keeps the scans of one audit consistent while a writer commits.
        return pl.scan_delta(file.content, version=deltalake.DeltaTable(file.content).version())
    except deltalake.exceptions.DeltaError as error:
        reason = get_first_line(error)
        raise InputError(f'Cannot read the Delta table "{file.name}": {reason}') from None
