"""Expand paths, globs and directories to a list of files."""

import glob
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.output import check_path_type
from polars_regmetrics._io.files.data_file import (
    DataFile,
    create_path_file,
    create_stream_file,
    get_format,
)
from polars_regmetrics._io.files.read_errors import wrap_read_errors
from polars_regmetrics._io.files.table_formats import (
    build_table_error,
    check_outside_tables,
    detect_table_format,
)

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_logger = logging.getLogger("polars_regmetrics")

# The commit markers and checksums of Hadoop and Spark, which never hold rows.
_MARKER_NAME = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|\..*\.crc")
_NON_DATA_NAME = re.compile(
    r"(?i)(\.|~\$).*|(readme|license)(\..*)?"
    r"|.*\.(md|rst|html|pdf|png|jpe?g|svg|ya?ml|toml|log|py|ipynb|sh|sql)"
)


def _is_data_path(path: Path) -> bool:
    if path.name.startswith("_"):
        # Writers reserve this prefix for metadata, but a partition or a table can have it too.
        return "=" in path.name or get_format(path) not in (None, "json")
    return path.name[0] != "." if path.is_dir() else not _NON_DATA_NAME.fullmatch(path.name)


def _list_files(
    entries: Iterable[Path], skipped_paths: list[Path], ancestors: frozenset[Path] = frozenset()
) -> Iterator[DataFile]:
    """Yield the files in or under `entries`, and append the others to `skipped_paths`."""
    for path in sorted(entries):
        if _MARKER_NAME.fullmatch(path.name):
            continue
        if not _is_data_path(path):
            skipped_paths.append(path)
        elif not path.is_dir():
            yield _create_file(path)
        elif path.resolve() not in ancestors:
            yield from _list_directory(path, skipped_paths, ancestors)


def _list_directory(
    path: Path, skipped_paths: list[Path], ancestors: frozenset[Path] = frozenset()
) -> Iterator[DataFile]:
    if (format_name := detect_table_format(path)) is None:
        yield from _list_files(path.iterdir(), skipped_paths, ancestors | {path.resolve()})
    elif format_name == "Delta":
        yield create_path_file(path)
    else:
        raise build_table_error(path, path, format_name)


def _create_file(path: Path) -> DataFile:
    if path.is_file():
        return create_path_file(path)
    with wrap_read_errors(str(path)):
        return create_stream_file(str(path), path.read_bytes())


def _expand_path(text: str) -> list[DataFile]:
    if text == "-":
        return [create_stream_file("standard input", sys.stdin.buffer.read())]
    path = Path(text).expanduser()
    skipped_paths: list[Path] = []
    with wrap_read_errors(text):
        if path.is_dir():
            check_outside_tables(path)
            files = list(_list_directory(path, skipped_paths))
        elif path.exists():
            files = [_create_file(path)]
        else:
            matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
            for match in {match.parent: match for match in matches}.values():
                check_outside_tables(match)
            if not path.name.endswith("*"):
                # A pattern such as *.log names its files explicitly.
                return [file for match in sorted(matches) for file in _expand_path(str(match))]
            files = list(_list_files(matches, skipped_paths))
    if skipped_paths:
        names = format_names(dict.fromkeys(skipped_paths))
        _logger.warning("Skipped %s: not named like data. Pass a file's path to read it.", names)
    return files


def list_matching_files(paths: Paths) -> list[DataFile]:
    """Return the files that each of `paths` refers to. "-" is standard input."""
    files = []
    for path in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        check_path_type(path)
        if not (matches := _expand_path(os.fspath(path))):
            raise InputError(f'No data file found at "{os.fspath(path)}". Check the path.')
        files += matches
    if not files:
        raise InputError("The list of paths is empty.")
    return files


def find_files(paths: Paths) -> list[DataFile]:
    """Return each of `list_matching_files` once."""
    files: dict[object, DataFile] = {}
    for file in list_matching_files(paths):
        files.setdefault(
            file.content.resolve() if isinstance(file.content, Path) else file.name, file
        )
    return list(files.values())
