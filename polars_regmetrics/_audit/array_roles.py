"""Roles that are given as arrays or Series, instead of as columns of the table."""

import sys
from collections.abc import Collection, Mapping, Sized
from typing import Any

import polars as pl
lazy import numpy as np

from polars_regmetrics._audit.arguments import RoleArguments
from polars_regmetrics._core.arrays import build_frame, check_index_alignment, is_pandas
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import QuantileForecast
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._expr.namespace import ForecastNamespace, QuantileNamespace
from polars_regmetrics._io.pandas_table import is_pandas_table
from polars_regmetrics._io.sources import PandasSource

_SINGLE_ROLES = ("cluster", "time", "cutoff", "model", "sample_id")
_MAX_KEY_COLUMNS = 5
_DATE_DTYPES = tuple(f"datetime64[{unit}]" for unit in "YMWD")
_NUMERIC_ROLES = ("actual", "predicted", "error", "weight")


def _is_array(value: Any) -> bool:
    """Return whether `value` holds a value for each row, instead of naming columns."""
    if isinstance(value, list | tuple | range):
        column_types = str | pl.Expr | ForecastNamespace
        return bool(value) and not any(isinstance(x, column_types | Sized) for x in value)
    if not (isinstance(value, Sized) and hasattr(value, "__array__")):
        return False
    is_pandas_index = hasattr(value, "get_loc")
    return not (is_pandas_index and all(isinstance(label, str) for label in value))  # type: ignore[attr-defined]


def _convert_keys(label: str, array: Any) -> pl.Series:
    """Return the labels or times in `array`, in their own dtype."""
    if getattr(array, "shape", ())[1:] == (1,):
        array = array.iloc[:, 0] if is_pandas_table(array) else np.asarray(array)[:, 0]
    if hasattr(array, "isna") and array.ndim == 1:
        table = sys.modules["pandas"].DataFrame({label: array}).reset_index(drop=True)
        return PandasSource(table).collect_rows().to_series()
    if isinstance(array, list | tuple | range) or getattr(array, "dtype", None) is np.dtype(object):
        return pl.Series(label, [None if x != x else x for x in array], strict=False)
    if isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind in "fiub":
        return pl.Series(label, array)
    column = build_frame({label: array}).to_series()
    return column.cast(pl.Date) if str(getattr(array, "dtype", "")) in _DATE_DTYPES else column


class ArrayRoles:
    """Collects the arrays among the roles, and names a column for each."""

    def __init__(self, data: Any, taken_names: Collection[str]) -> None:
        self._taken_names, self._has_table = set(taken_names), data is not None
        self._indexes = {"data": data.index} if is_pandas_table(data) else {}
        self.columns: dict[str, pl.Series] = {}
        self.first_series: Any = None
        """The first pandas Series, whose index can hold the time."""

    def _add_array(self, role: str, label: str, array: Any) -> str:
        if is_pandas(array):
            self._indexes[_find_unused_name(label, self._indexes)] = array.index
            self.first_series = array if self.first_series is None else self.first_series
        column = (
            build_frame({label: array}).to_series()
            if role in _NUMERIC_ROLES
            else _convert_keys(label, array)
        )
        name = label if role in ("predicted", "error") else _get_name(array) or label
        name = _find_unused_name(name, self._taken_names)
        self._taken_names.add(name)
        self.columns[name] = column.alias(name)
        return name

    def _resolve_column(self, role: str, value: Any) -> Any:
        """Return the name of the column for `value` if that is an array, and otherwise `value`."""
        is_sequence = isinstance(value, Sized) and not isinstance(value, str | tuple)
        is_array = _is_array(value) or (role in _SINGLE_ROLES and is_sequence and len(value) > 1)
        if role in ("cluster", "fold") and isinstance(value, list) and not _is_array(value):
            is_array = not self._are_columns(value)
        return self._add_array(role, role, value) if is_array else value

    def _are_columns(self, values: list[Any]) -> bool:
        """Return whether `values` name columns, since they could also be one label for each row."""
        names = [value for value in values if not isinstance(value, pl.Expr)]
        has_table = self._has_table and len(set(names)) == len(names)
        return has_table and (len(names) <= _MAX_KEY_COLUMNS or set(names) <= self._taken_names)

    def _resolve_models(self, role: str, models: Any) -> Any:
        """Return `models` with a column's name for each array."""
        if is_pandas_table(models):
            if models.columns.has_duplicates:
                raise InputError(f"{role}= has two columns with one name. Rename one of them.")
            models = dict(models.items())
        elif isinstance(models, pl.DataFrame):
            models = models.to_dict()
        elif _is_array(models) and np.ndim(models) and isinstance(next(iter(models), None), str):
            models = list(models)  # An array of names, such as a result's column.
        elif _is_array(models):
            models = {_get_name(models) or role: models}
        elif isinstance(models, list | tuple) and any(map(_is_array, models)):
            names = [m if isinstance(m, str) else _get_name(m) for m in models]
            if not all(names) or len(set(names)) < len(names):
                raise InputError(f'Name each array in {role}=, as in {{"a": array, "b": array}}.')
            models = dict(zip(names, models, strict=True))
        if isinstance(models, Mapping):
            return {name: self._resolve_model(role, str(name), m) for name, m in models.items()}
        return self._resolve_model(role, "quantiles", models)

    def _resolve_model(self, role: str, name: str, model: Any) -> Any:
        if isinstance(model, ForecastNamespace) and isinstance(model.model, QuantileForecast):
            by_level = model.model.columns_by_level
            return QuantileNamespace(
                {q: self._resolve_model(role, f"{name} {q}", x) for q, x in by_level.items()}
            )
        return self._add_array(role, name, model) if _is_array(model) else model

    def resolve_roles(self, columns: RoleArguments) -> RoleArguments:
        """Return `columns` with a column's name for each array, whose indexes must agree."""
        resolved = [
            self._resolve_models(role, value)
            if role in ("predicted", "error")
            else self._resolve_column(role, value)
            for role, value in columns._asdict().items()
        ]
        check_index_alignment(self._indexes)
        return RoleArguments(*resolved)

    def add_columns(self, source: TableSource) -> TableSource:
        """Return `source` with the arrays, which must have one value for each of its rows."""
        if not self.columns:
            return source
        frame = source.collect_rows()
        lengths = {"data": frame.height} if frame.width else {}
        lengths |= {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise InputError(f"Pass one value for each row in every array. Of rows, {found}.")
        extended = TableSource(
            pl.DataFrame([*frame.drop(self.columns, strict=False), *self.columns.values()])
        )
        extended.paths = source.paths
        return extended


def _find_unused_name(name: str, taken_names: Collection[str]) -> str:
    while name in taken_names:
        name += "'"
    return name


def _get_name(array: object) -> str | None:
    name = getattr(array, "name", None)
    return name if isinstance(name, str) and name else None
