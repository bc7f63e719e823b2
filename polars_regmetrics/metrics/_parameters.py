"""Validation of the metric parameters that are fractions."""

from numbers import Real

from polars_regmetrics._core.errors import InputError, check_number


def check_fraction(
    name: str, value: float, *, allows_zero: bool = True, allows_one: bool = True
) -> None:
    """Raise `InputError` unless `value` is from 0 to 1. For a percentage, give the fraction."""
    try:
        check_number(
            name,
            value,
            at_least=0 if allows_zero else None,
            above=None if allows_zero else 0,
            at_most=1 if allows_one else None,
            below=None if allows_one else 1,
        )
    except InputError as error:
        if isinstance(value, Real) and (1 < value < 100 or (value == 100 and allows_one)):
            raise InputError(f"{error} For {value:g}%, pass {value / 100:g}.") from None
        raise
