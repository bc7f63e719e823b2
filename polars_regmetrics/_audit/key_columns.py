"""Pass the key columns of a call to the source, before the analysis runs."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import polars as pl

_KEY_PARAMETERS = ("by", "columns", "segments", "split", "control_for")


def _iterate_names(columns: object) -> Iterator[str]:
    for column in columns if isinstance(columns, list | tuple) else [columns]:
        if isinstance(column, str):
            yield column
        elif isinstance(column, pl.Expr) and column.meta.is_column():
            yield column.meta.output_name()


def with_key_columns[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a `function` that takes an `Audit` first, and key columns after it.

    A pandas label such as 0 becomes a column name, and a file keeps the keys 1.1 and 1.10 distinct.
    """
    # `inspect.signature` would evaluate the annotations, and with them the lazy imports.
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> T:
        # Positional arguments are keyed by their index, and keyword arguments by their name.
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if (audit := values.get(0, values.get(parameters[0]))) is None:
            return function(*args, **kwargs)
        key_names: list[str] = []
        for key, parameter in [*enumerate(parameters[: len(args)]), *((k, k) for k in kwargs)]:
            if parameter in (*_KEY_PARAMETERS, "baseline"):
                values[key] = audit._runner.source.resolve_labels(values[key])
            if parameter in _KEY_PARAMETERS:
                key_names += _iterate_names(values[key])
        for index, name in enumerate(parameters):
            if name in ("columns", "segments") and values.get(index, values.get(name)) is None:
                key_names += audit._runner.source.list_code_names()
        with audit._runner.with_key_names(key_names):
            return function(*[values.pop(index) for index in range(len(args))], **values)

    return call_function
