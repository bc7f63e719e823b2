"""Convert file paths to lazy frames."""

from polars_regmetrics._io.files.options import ReadOptions
from polars_regmetrics._io.files.paths import Paths, find_files
from polars_regmetrics._io.files.table import FileTable

__all__ = ["FileTable", "Paths", "ReadOptions", "find_files"]
