"""Opens the tables that `audit` was given, and combines them with its arrays."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import polars as pl

from polars_regmetrics._audit.arguments import RoleArguments, list_names
from polars_regmetrics._audit.array_roles import ArrayRoles
from polars_regmetrics._core.arrays import is_pandas
from polars_regmetrics._core.columns import list_columns, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._core.schema import resolve_names
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._io.sources import FileSource, convert_text_dates, is_path_input, open_table
lazy from polars_regmetrics._io.files import FileTable, ReadOptions, find_files
lazy from polars_regmetrics._io.preparation.actuals import join_actuals


def _to_table(data: Any) -> Any:
    """Return a pandas Series as a table of one column, and any other `data` as it is."""
    return data.to_frame() if is_pandas(data) and data.ndim == 1 else data


class TableOpener:
    """The table `data`, any `actuals`, and the `columns` that their roles have."""

    def __init__(
        self, data: Any, actuals: Any, columns: RoleArguments, read_options: Mapping[str, Any]
    ) -> None:
        self._data, self._actuals, self._read_options = data, actuals, read_options
        self._table: TableSource | None = None
        is_file = data is not None and is_path_input(data)
        if data is not None and not is_file:
            self._table = open_table(data, columns.time, columns.cutoff)
            columns = RoleArguments(*map(self._table.resolve_labels, columns))
        self._arrays = arrays = ArrayRoles(data, self._table.schema if self._table else ())
        self.columns = arrays.resolve_roles(columns)
        if data is None:
            if not arrays.columns:
                raise InputError("Pass a table or paths as data, or an array for each role.")
            # A pandas index can hold the time.
            series = arrays.first_series
            index_table = {} if series is None else _to_table(series).iloc[:, :0]
            self._table = open_table(index_table, columns.time)
        self.has_actuals = actuals is not None
        self.reads_files = is_file and actuals is None and not arrays.columns

    def _open_files(
        self, paths: Any, numbers: tuple[str, ...], others: tuple[str, ...], **sheet_hints: Any
    ) -> TableSource:
        options = ReadOptions((*numbers, *others), numbers, **self._read_options, **sheet_hints)
        return FileSource(FileTable(find_files(paths), options))

    def _open_other(self, parameter: str, table: Any, *names: object) -> TableSource:
        """Open the `table` of `parameter`, which has the actual and the columns among `names`."""
        if is_path_input(table):
            return self._open_files(
                table,
                list_names(self.columns.actual),
                list_names(*names),
                parameter=parameter,
                predicted_names=list_names(*(entry for _, entry in self.columns.entries)),
            )
        source = open_table(_to_table(table), self.columns.time)
        return convert_text_dates(source, source.schema) if parameter == "history" else source

    def open_history(self, history: Any) -> TableSource:
        """Return the table of past actuals."""
        return self._open_other(
            "history", history, *list_columns(self.columns.series), self.columns.time
        )

    @cached_property
    def _actual_table(self) -> TableSource | None:
        keys = list_columns(self.columns.keys)
        return None if self._actuals is None else self._open_other("actuals", self._actuals, *keys)

    def open_data(self) -> TableSource:
        """Return the table of predictions."""
        if self._table is not None:
            return self._table
        c, keys = self.columns, list_columns(self.columns.keys)
        numbers = list_names(c.actual, *(e for _, e in c.entries), c.weight)
        others = list_names(
            *(name for role in (c.series, c.cluster, c.fold) for name in list_columns(role)),
            c.time,
            c.cutoff,
            *c.long_index.values(),
            *keys,
        )
        elsewhere = self.list_added_names() - {*list_names(*keys)}
        numbers, others = (
            tuple(n for n in each if n not in elsewhere) for each in (numbers, others)
        )
        return self._open_files(self._data, numbers, others)

    def list_added_names(self) -> set[str]:
        """Return the columns of the arrays and of the actuals, which a selector must not match."""
        joined_names = () if self._actual_table is None else self._actual_table.schema
        return {*self._arrays.columns, *joined_names}

    def list_array_dtypes(self) -> dict[str, pl.DataType]:
        """Return the dtype of the column of each array."""
        return {name: column.dtype for name, column in self._arrays.columns.items()}

    def extend_table(self, source: TableSource, *, is_long: bool) -> TableSource:
        """Return the table of predictions in `source` with the arrays and the actuals."""
        source, columns = self._arrays.add_columns(source), self.columns
        if self._actual_table is None:
            return source
        series = list_columns(columns.series)
        is_backtest = bool(series) or columns.cutoff is not None
        return join_actuals(
            source,
            self._actual_table,
            resolve_names(source.schema, "keys", columns.keys),
            to_expr(columns.actual).meta.root_names(),
            list_names(*(entry for _, entry in columns.entries)),
            forecast_names=None if is_long else (*list_names(columns.cutoff), HORIZON),
            identity_names=list_names(*series, columns.time if is_backtest else None),
        )
