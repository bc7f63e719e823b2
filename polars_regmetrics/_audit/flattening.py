"""A result table as one flat dictionary, for experiment trackers."""

import hashlib
import re

import polars as pl

from polars_regmetrics._charts.formatting import list_key_names
from polars_regmetrics._core.errors import InputError

_MAX_NAME_LENGTH = 250  # MLflow's limit.
_DIGEST_LENGTH = 16
_UNSAFE_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
_DETAIL_NAMES = frozendict(segment=("where", "columns"), period=("partial",))
"""The columns that only describe a key."""


def _escape_part(value: object) -> str:
    """Return `value` in characters that any tracker takes. Distinct values stay distinct."""
    if value is None or value == "":
        return ".null" if value is None else ".empty"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return _UNSAFE_CHARACTER.sub(lambda m: "".join(f".{b:02X}" for b in m[0].encode()), text)


def _join_parts(*parts: object) -> str:
    name = "/".join(map(_escape_part, parts))
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{name[: _MAX_NAME_LENGTH - _DIGEST_LENGTH - 2]}.x{digest}"


def flatten_metrics(result: pl.DataFrame) -> dict[str, float]:
    """Return each number of a result under a name that MLflow and other trackers accept.

    A name is the model, each key's column and value, the metric if it is a column's value, and the
    column, joined by "/". Any character but ASCII letters, digits, "_" and "-" becomes "." and its
    UTF-8 bytes in hexadecimal. A name over 250 characters ends in a digest. Nulls are omitted.

    Args:
        result: A table from a method of `Audit`.

    Returns:
        A dictionary from name to float.

    Raises:
        InputError: `result` has no column `predicted`, or two of its rows have the same keys.

    Examples:
        >>> errors = pl.DataFrame({"region": ["north", "São Paulo"], "gbm": [1.2, -3.0]})
        >>> result = errors.reg.audit(error="gbm").evaluate("region", metrics="mae")
        >>> prm.flatten_metrics(result.select("region", "predicted", "mae"))
        {'gbm/region/S.C3.A3o.20Paulo/mae': 3.0, 'gbm/region/north/mae': 1.2}
    """
    if not isinstance(result, pl.DataFrame) or "predicted" not in result:
        raise InputError(
            "result must be a table with the column predicted, such as that of audit.evaluate()."
        )
    details = (names for key, names in _DETAIL_NAMES.items() if {key, *names} <= {*result.columns})
    result = result.drop(name for names in details for name in names)
    key_names = list_key_names(result)
    has_metric = "metric" not in key_names and result.schema.get("metric") == pl.String
    value_names = [
        column.name
        for column in result
        if column.name not in key_names
        and (column.dtype.is_numeric() or column.dtype == pl.Boolean)
    ]
    flat: dict[str, float] = {}
    for row in result.iter_rows(named=True):
        keys = [part for name in key_names for part in (name, row[name])]
        prefix = [row["predicted"], *keys, *([row["metric"]] if has_metric else [])]
        for column in (name for name in value_names if row[name] is not None):
            if (name := _join_parts(*prefix, column)) in flat:
                raise InputError(
                    f'Two rows of result give the name "{name}". Put the columns that tell them '
                    "apart before predicted."
                )
            flat[name] = float(row[column])
    return flat
