"""The caller's options for reading files."""

import codecs
from dataclasses import dataclass

from polars_regmetrics._core.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """How to read files, and the columns that the caller named."""

    required_names: tuple[str, ...] = ()
    numeric_names: tuple[str, ...] = ()
    """Those of `required_names` that must be numbers."""
    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    parameter: str | None = None
    """The parameter that gave these files, if they are not the table of predictions."""
    predicted_names: tuple[str, ...] = ()
    """Then the columns that mark a sheet as that table."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(
                f'No encoding named "{self.encoding}". Try utf-8, cp1252 or utf-16.'
            ) from None
