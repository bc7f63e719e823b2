"""One input file: its format, compression and Hive partition values."""

import codecs
import gzip
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal, Self, cast
from urllib.parse import unquote

from polars_regmetrics._io.files.read_errors import wrap_read_errors

type Format = Literal["parquet", "arrow", "arrow stream", "delimited", "json", "excel", "delta"]

_FORMAT_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys([".parquet", ".pq", ".parq"], "parquet"),
    **dict.fromkeys([".arrow", ".ipc", ".feather"], "arrow"),
    ".arrows": "arrow stream",
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], "delimited"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "excel"),
}
_FORMAT_BY_SIGNATURE: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow stream",
    b"{": "json",
    b"[{": "json",
    b"PK\3\4": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
}
_GZIP_SIGNATURE = b"\x1f\x8b"
_SIGNATURE_BYTES = 64
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class DataFile:
    """A file on disk, the directory of a Delta table, or the content of a pipe."""

    name: str
    content: Path | bytes
    format: Format = "delimited"
    is_gzipped: bool = False
    partition_values: frozendict[str, str | None] = frozendict()

    @property
    def byte_count(self) -> int:
        """The size as stored."""
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def open_stream(self) -> BinaryIO:
        """Open the uncompressed bytes for reading."""
        source = io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content
        if self.is_gzipped:
            return cast("BinaryIO", gzip.open(source))
        return source.open("rb") if isinstance(source, Path) else source

    def read_bytes(self, max_count: int = -1) -> bytes:
        """Return the first `max_count` uncompressed bytes, or all of them."""
        with self.open_stream() as stream:
            return stream.read(max_count)

    def load_content(self) -> Self:
        """Return this file with its uncompressed content in memory."""
        return replace(self, content=self.read_bytes(), is_gzipped=False)

    def convert_to_utf8(self, encoding: str) -> Self:
        """Return this file in UTF-8, the only encoding that Polars reads."""
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            return self
        return replace(self, content=self.read_bytes().decode(encoding).encode(), is_gzipped=False)


def get_format(path: Path) -> Format | None:
    """Return the format that the suffix of `path` implies, if any."""
    return _FORMAT_BY_SUFFIX.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _detect_format(file: DataFile, suffix_format: Format | None) -> DataFile:
    with wrap_read_errors(file.name):
        file = replace(file, is_gzipped=file.read_bytes(2) == _GZIP_SIGNATURE)
        start = b"".join(file.read_bytes(_SIGNATURE_BYTES).removeprefix(codecs.BOM_UTF8).split())
    formats = (
        format for prefix, format in _FORMAT_BY_SIGNATURE.items() if start.startswith(prefix)
    )
    return replace(file, format=suffix_format or next(formats, "delimited"))


def create_stream_file(name: str, content: bytes) -> DataFile:
    """Describe the `content` of a pipe, detecting its format from its first bytes."""
    return _detect_format(DataFile(name, content), None)


def create_path_file(path: Path) -> DataFile:
    """Describe the file at `path`. Every `key=value` directory in `path` is a Hive partition."""
    pairs = (directory.split("=", 1) for directory in path.parts[:-1] if "=" in directory)
    values = {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
    file = DataFile(str(path), path.absolute(), partition_values=frozendict(values))
    format = "delta" if path.is_dir() else get_format(path)
    if format is None or path.suffix.lower() == ".gz":
        return _detect_format(file, format)
    return replace(file, format=format)
