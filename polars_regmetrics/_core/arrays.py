"""NumPy arrays: their type alias, and their conversion to Polars."""

from collections.abc import Callable, Mapping
from functools import wraps
from itertools import combinations
from typing import Any

import polars as pl
lazy import numpy as np
lazy from numpy.typing import NDArray

from polars_regmetrics._core.errors import InputError

type Array = NDArray[Any]


def ignore_float_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Suppress NumPy's warnings in `function`, where NaN and infinity are valid results."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call_function


def build_nullable_series(name: str, values: Array) -> pl.Series:
    """Return `values` as a Float64 column with null in place of NaN."""
    return pl.Series(name, values, pl.Float64, nan_to_null=True)


def build_frame(arrays: Mapping[str, Any]) -> pl.DataFrame:
    """Return one-column array-likes as a frame. Masked elements and pandas' NaN become null."""
    check_index_alignment({name: data.index for name, data in arrays.items() if is_pandas(data)})
    columns = [_convert_array(name, data) for name, data in arrays.items()]
    if len({len(column) for column in columns}) > 1:
        lengths = ", ".join(f"{column.name} has {len(column)} rows" for column in columns)
        raise InputError(f"Pass one column of equal length for each array: {lengths}.")
    return pl.DataFrame(columns)


def _split_columns(data: Any) -> list[Any]:
    if isinstance(data, list | tuple) and data and isinstance(data[0], list | tuple | np.ndarray):
        data = np.asarray(data, dtype=object)
    shape: tuple[int, ...] = getattr(data, "shape", ())
    if len(shape) != 2 or shape[1] < 2:
        return [data]
    if isinstance(data, pl.DataFrame):
        return data.get_columns()
    table = data.iloc if is_pandas(data) else np.asanyarray(data)
    return [table[:, index] for index in range(shape[1])]


def pair_targets(y_true: Any, y_pred: Any) -> list[tuple[Any, Any]]:
    """Return the actuals and the predictions of each target, which is a column of 2D arrays."""
    actuals, predictions = _split_columns(y_true), _split_columns(y_pred)
    if len(actuals) != len(predictions):
        raise InputError(
            f"y_true has {len(actuals)} columns and y_pred has {len(predictions)}. Pass one "
            "column of equal length for each target in both."
        )
    names = [list(getattr(data, "columns", ())) for data in (y_true, y_pred)]
    if names[0] != names[1] and set(names[0]) == set(names[1]):
        raise InputError(
            f"y_true has the columns {names[0]} and y_pred has {names[1]}. Order them alike."
        )
    return list(zip(actuals, predictions, strict=True))


def is_pandas(data: object) -> bool:
    """Return whether `data` is a pandas Series or DataFrame."""
    return hasattr(data, "isna") and hasattr(data, "index")


def check_index_alignment(indexes: Mapping[str, Any]) -> None:
    """Raise InputError where pairing rows by position contradicts their pandas labels."""
    for (first_name, first), (name, index) in combinations(indexes.items(), 2):
        if len(index) != len(first) or index.equals(first):
            continue
        # A default index carries no labels, unless the other index is a permutation of it.
        has_default = any(np.array_equal(each, np.arange(len(each))) for each in (first, index))
        if not has_default or (index.isin(first).all() and first.isin(index).all()):
            raise InputError(
                f"{first_name} and {name} have different pandas indexes. Pair their rows by label "
                f"with {name}.reindex({first_name}.index), or by position with {name}.to_numpy()."
            )


def _convert_array(name: str, data: Any) -> pl.Series:
    if isinstance(data, pl.DataFrame) and data.width == 1:
        data = data.to_series()
    if isinstance(data, pl.Series) or hasattr(data, "null_count"):
        return pl.Series(name, data)
    values = np.asarray(data)
    if values.ndim == 0 or values.size != len(values):
        raise InputError(
            f"Pass one column of equal length for each array: {name} has shape {values.shape}."
        )
    is_missing = np.asarray(data.isna() if hasattr(data, "isna") else np.ma.getmask(data))
    values, is_missing = values.ravel(), np.broadcast_to(is_missing.ravel(), len(values))
    if values.dtype == object:
        return pl.Series(name, np.where(is_missing, None, values).tolist(), strict=False)  # type: ignore[call-overload]
    if values.dtype.kind == "m":
        values, is_missing = values / np.timedelta64(1, "s"), is_missing | np.isnat(values)
    elif values.dtype.kind in "fiub":
        values = values.astype(float, copy=False)
    elif values.dtype.kind == "M":
        values = values.astype("datetime64[us]")
    column = pl.Series(name, values)
    return column.set(pl.Series(is_missing), None) if is_missing.any() else column
