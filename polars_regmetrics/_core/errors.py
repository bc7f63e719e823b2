"""The error raised for bad input, and the helpers that format its messages."""

import math
from collections.abc import Iterable
from numbers import Real
lazy import difflib

import polars as pl

_MAX_LISTED_NAMES = 20


class InputError(ValueError):
    """The data or an argument is invalid. The message names the parameter, its value and the fix.

    Examples:
        >>> try:
        ...     prm.reg("err").metric("rsme")
        ... except prm.InputError as error:
        ...     print(error)
        No metric named "rsme". Did you mean "rmse"?
    """


class UnknownNameError(InputError):
    """No column, metric or sheet (the `kind`) has the given `name`."""

    kind = ""
    name = ""


def format_names(names: Iterable[object]) -> str:
    """Return `names` quoted and comma-separated, truncated to `_MAX_LISTED_NAMES`.

    >>> format_names(["a", "b"])
    '"a", "b"'
    """
    quoted = [f'"{name}"' for name in names]
    omitted_count = len(quoted) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted[:_MAX_LISTED_NAMES]) + suffix


def build_name_error(kind: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown `name`, which suggests the closest of `valid_names`.

    >>> print(build_name_error("metric", "rsme", ["mae", "rmse"]))
    No metric named "rsme". Did you mean "rmse"?
    """
    valid_names = list(valid_names)
    by_casefold = {candidate.casefold(): candidate for candidate in valid_names}
    query = str(name).casefold()
    # Transpositions are the most common typo, and difflib scores them like substitutions.
    anagrams = [candidate for candidate in by_casefold if sorted(candidate) == sorted(query)]
    if matches := difflib.get_close_matches(query, anagrams or by_casefold, n=1):
        hint = f'Did you mean "{by_casefold[matches[0]]}"?'
    else:
        hint = f"Use one of {format_names(valid_names)}."
    error = UnknownNameError(f'No {kind} named "{name}". {hint}')
    error.kind, error.name = kind, str(name)
    return error


def check_number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    whole: bool = False,
) -> None:
    """Raise InputError unless the parameter `name` has a finite `value` within the limits."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if (
            math.isfinite(number)
            and (not whole or number.is_integer())
            and (above is None or number > above)
            and (at_least is None or number >= at_least)
            and (below is None or number < below)
            and (at_most is None or number <= at_most)
        ):
            return
    limits = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    constraint = " and".join(f" {op} {limit}" for op, limit in limits.items() if limit is not None)
    kind = "a whole number" if whole else "a finite number"
    raise InputError(f"{name} must be {kind}{constraint}, not {value!r}.")


def get_first_line(error: BaseException) -> str:
    """Return the message of `error` without the query plan that Polars appends."""
    return str(error).strip().partition("\n")[0]


def format_key(rows: pl.DataFrame) -> str:
    """Return the first of `rows` with its column names.

    >>> format_key(pl.DataFrame({"shop": ["a"], "week": [3]}))
    'shop="a", week="3"'
    """
    return ", ".join(f'{name}="{value}"' for name, value in rows.row(0, named=True).items())
