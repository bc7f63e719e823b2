"""A saved state as a Parquet file, with a manifest and a checksum in its metadata."""

import io
import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import polars as pl

from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.output import write_atomically
from polars_regmetrics._io.files.paths import Paths, list_matching_files
from polars_regmetrics._io.files.read_errors import wrap_read_errors

MANIFEST_KEY = "polars_regmetrics.manifest"
_CHECKSUM_KEY = "polars_regmetrics.checksum"
_BLANK_CHECKSUM = "crc32:00000000"
_MAGIC = b"PAR1"


class StateFile(NamedTuple):
    """One file's `content`, and the `manifest` in it as JSON."""

    name: str
    path: Path | None
    content: bytes
    manifest: str
    checksum: str

    def build_damage_error(self) -> InputError:
        """Return the error for a file that was cut short or changed."""
        return _build_damage_error(self.name)

    def read_cells(self) -> pl.DataFrame:
        """Return the table, or raise InputError unless the file is as it was written."""
        blank = _replace_last(self.content, self.checksum, _BLANK_CHECKSUM)
        if _compute_checksum(blank) != self.checksum:
            raise self.build_damage_error()
        return pl.read_parquet(io.BytesIO(self.content), parallel="none")


def _build_damage_error(name: str) -> InputError:
    return InputError(
        f'"{name}" is damaged: it was cut short or changed after it was saved. Save it again from '
        "the rows, or restore a copy."
    )


def _compute_checksum(content: bytes) -> str:
    return f"crc32:{zlib.crc32(content):08x}"


def _replace_last(content: bytes, old: str, new: str) -> bytes:
    head, _, tail = content.rpartition(old.encode() or b" ")
    return head + new.encode() + tail


def write_state(
    path: str | os.PathLike[str], cells: pl.DataFrame, manifest: str, inputs: Collection[Path]
) -> Path:
    """Write `cells` and `manifest` whole or not at all, and never over one of `inputs`."""
    buffer = io.BytesIO()
    metadata = {MANIFEST_KEY: manifest, _CHECKSUM_KEY: _BLANK_CHECKSUM}
    cells.write_parquet(buffer, metadata=metadata, statistics=False)
    # Parquet's pages have no checksum, so a changed byte would otherwise change a sum unnoticed.
    content = buffer.getvalue()
    content = _replace_last(content, _BLANK_CHECKSUM, _compute_checksum(content))
    return write_atomically(path, content, inputs)


def open_states(paths: Paths) -> list[StateFile]:
    """Return each file that `paths` refers to. One that is named twice is listed twice."""
    states = []
    for file in list_matching_files(paths):
        path = file.content if isinstance(file.content, Path) else None
        with wrap_read_errors(file.name):
            content = file.content.read_bytes() if isinstance(file.content, Path) else file.content
        metadata = {}
        if content.startswith(_MAGIC) or not content:
            try:
                metadata = pl.read_parquet_metadata(io.BytesIO(content))
            except pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError:
                raise _build_damage_error(file.name) from None
        if MANIFEST_KEY not in metadata:
            raise InputError(
                f'"{file.name}" is not a saved state. Write one with save_state (save-state), or '
                "read rows with prm.audit."
            )
        checksum = metadata.get(_CHECKSUM_KEY, "")
        states.append(StateFile(file.name, path, content, metadata[MANIFEST_KEY], checksum))
    return states
