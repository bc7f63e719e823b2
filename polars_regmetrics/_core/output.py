"""Write a file atomically, and never over an input."""

import os
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from polars_regmetrics._core.errors import InputError

STDIN, STDOUT, STDERR = range(3)


def is_open_as(path: Path, descriptor: int) -> bool:
    """Return whether `path` is the regular file that `descriptor` is redirected to or from."""
    with suppress(OSError):
        status = path.stat()
        return stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.fstat(descriptor))
    return False


def check_path_type(path: object) -> None:
    """Raise InputError unless `path` is a string or a path."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path, not a {type(path).__name__}.")


def check_output_path(path: str | os.PathLike[str], inputs: Collection[Path]) -> Path:
    """Return `path` with `~` expanded, or raise `InputError` if it must not be written."""
    check_path_type(path)
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f'"{path}" is a directory. Name a file in it.')
    if not target.parent.is_dir():
        raise InputError(f'The directory "{target.parent}" does not exist. Create it first.')
    if target.is_file():
        if is_open_as(target, STDIN) or any(p.exists() and target.samefile(p) for p in inputs):
            raise InputError(f'"{path}" is an input, and would be lost. Choose another name.')
        # A rename ignores the permissions of the file that it replaces.
        if not os.access(target, os.W_OK):
            raise InputError(f'"{path}" is read-only. Choose another name.')
    return target


def _find_descriptor(target: Path) -> int | None:
    """Return the open descriptor that `target` refers to, as /dev/stdout and /dev/fd/3 do."""
    descriptors = [STDOUT, STDERR]
    if target.name.isdecimal() and target.parent.resolve() == Path("/dev/fd").resolve():
        descriptors.insert(0, int(target.name))
    return next((descriptor for descriptor in descriptors if is_open_as(target, descriptor)), None)


def write_atomically(
    path: str | os.PathLike[str], content: str | bytes, inputs: Collection[Path] = ()
) -> Path:
    """Write `content` to a temporary file and rename it to `path`, so a failure changes nothing.

    A device, a pipe or a redirected stream is written directly.
    """
    target = check_output_path(path, inputs)
    data = content.encode() if isinstance(content, str) else content
    if (descriptor := _find_descriptor(target)) is not None:
        # Reopening or replacing the file would discard what the stream already holds.
        sys.stdout.flush()
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    elif target.exists() and not target.is_file():
        target.write_bytes(data)
    else:
        resolved_path = target.resolve()
        temporary_path = resolved_path.with_name(f".{os.urandom(8).hex()}.part")
        try:
            with temporary_path.open("wb") as file:
                file.write(data)
                file.flush()
                # Otherwise a power failure can keep the rename and lose the data.
                os.fsync(file.fileno())
            if resolved_path.exists():
                temporary_path.chmod(resolved_path.stat().st_mode)
            temporary_path.replace(resolved_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    return target
