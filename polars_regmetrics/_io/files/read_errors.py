"""Errors that name the file which could not be read."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from polars.exceptions import PanicException, PolarsError

from polars_regmetrics._core.errors import InputError, get_first_line


def build_encoding_error(file_name: str, encoding: str) -> InputError:
    """Return the error for bytes that are invalid in `encoding`."""
    return InputError(
        f'"{file_name}" is not {encoding} text. Name its encoding, as in --encoding cp1252 '
        "(encoding= in Python); Excel's Unicode text is utf-16."
    )


def build_empty_file_error(file_name: str) -> InputError:
    """Return the error for a file without content."""
    return InputError(f'"{file_name}" is empty. Export it again.')


@contextmanager
def wrap_read_errors(file_name: str, encoding: str = "utf-8") -> Iterator[None]:
    """Convert I/O, decoding and parser errors to an `InputError` that names `file_name`."""
    try:
        yield
    except UnicodeError:
        raise build_encoding_error(file_name, encoding) from None
    except (PolarsError, PanicException, OSError, EOFError, zlib.error) as error:
        if "utf8" in str(error).lower().replace("-", ""):
            raise build_encoding_error(file_name, encoding) from None
        raise InputError(f'Cannot read "{file_name}": {get_first_line(error)}') from None
